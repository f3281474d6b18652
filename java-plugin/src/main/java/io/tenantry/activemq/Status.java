package io.tenantry.activemq;

import io.tenantry.TenantryException;
import io.tenantry.internal.Limit;
import io.tenantry.internal.Limits;
import io.tenantry.internal.Native;
import java.lang.management.ManagementFactory;
import java.util.Arrays;
import javax.management.JMException;
import javax.management.MBeanServer;
import javax.management.ObjectName;
import javax.management.openmbean.CompositeDataSupport;
import javax.management.openmbean.CompositeType;
import javax.management.openmbean.OpenDataException;
import javax.management.openmbean.OpenType;
import javax.management.openmbean.SimpleType;
import javax.management.openmbean.TabularData;
import javax.management.openmbean.TabularDataSupport;
import javax.management.openmbean.TabularType;
import org.apache.activemq.broker.BrokerService;

final class Status implements StatusMBean {
  private final Guard guard;
  private final Quotas quotas;
  private ObjectName name;

  Status(Guard guard, Quotas quotas) {
    this.quotas = quotas;
    this.guard = guard;
  }

  void register(BrokerService service) throws JMException {
    ObjectName wanted =
        new ObjectName(
            "io.tenantry:type=Plugin,broker=" + ObjectName.quote(service.getBrokerName()));
    if (service.isUseJmx() && !server().isRegistered(wanted)) {
      name = server().registerMBean(this, wanted).getObjectName();
    }
  }

  void unregister() throws JMException {
    if (name != null) {
      server().unregisterMBean(name);
      name = null;
    }
  }

  private static MBeanServer server() {
    return ManagementFactory.getPlatformMBeanServer();
  }

  @Override
  public String getMode() {
    return guard.settings.mode.name();
  }

  @Override
  public String getIdentity() {
    return guard.ownIdentity;
  }

  @Override
  public String getHealth() {
    try {
      if (guard.node != null) {
        guard.node.run(Native::nodeHealth);
      }
      return "ok";
    } catch (TenantryException problem) {
      return problem.getMessage();
    }
  }

  @Override
  public long getSecondsToExpiry() {
    return guard.node == null
        ? -1
        : Math.max(0, guard.node.call(Native::nodeNotAfter) - System.currentTimeMillis() / 1000);
  }

  @Override
  public int getConnections() {
    return guard.clients().size();
  }

  @Override
  public long getRefusals() {
    return guard.report.refusals.sum();
  }

  @Override
  public long getClosures() {
    return guard.report.closures.sum();
  }

  @Override
  public long getDenials() {
    return guard.report.denials.sum();
  }

  @Override
  public long getQuarantined() {
    return guard.report.quarantines.sum();
  }

  @Override
  public long getNativeDecisions() {
    return guard.rules.questions();
  }

  @Override
  public long getPolicyCursor() {
    return guard.rules.policyCursor();
  }

  @Override
  public TabularData getTenants() {
    String[] columns = {
      "Tenant",
      "Connections",
      "ConnectionsLimit",
      "Subscriptions",
      "SubscriptionsLimit",
      "Destinations",
      "DestinationsLimit",
      "Bytes",
      "BytesLimit",
      "Sent",
      "RateLimit"
    };
    OpenType<?>[] types = new OpenType<?>[columns.length];
    Arrays.fill(types, SimpleType.LONG);
    types[0] = SimpleType.STRING;
    try {
      CompositeType row =
          new CompositeType("Tenant", "One tenant's use and limits", columns, columns, types);
      TabularData table =
          new TabularDataSupport(
              new TabularType(
                  "Tenants", "Each tenant's use and limits", row, new String[] {"Tenant"}));
      for (Usage usage : quotas.tenants()) {
        table.put(new CompositeDataSupport(row, columns, figuresOf(usage)));
      }
      return table;
    } catch (OpenDataException impossible) {
      throw new IllegalStateException(impossible);
    }
  }

  private Object[] figuresOf(Usage usage) {
    quotas.dropDeletedDurables(usage);
    Limits limits = usage.limits();
    long bytes = usage.bytes.total();
    synchronized (usage) {
      return new Object[] {
        usage.tenant,
        (long) usage.connections.size(),
        maximum(limits.connections),
        (long) usage.subscriptions.size(),
        maximum(limits.subscriptions),
        (long) usage.names.size(),
        maximum(limits.destinations),
        bytes,
        maximum(limits.bytes),
        usage.sent.sum(),
        maximum(limits.rate)
      };
    }
  }

  private static long maximum(Limit limit) {
    return limit == null ? -1 : limit.maximum;
  }
}
