package io.tenantry.activemq;

import io.tenantry.TenantryException;
import io.tenantry.internal.Native;
import java.lang.management.ManagementFactory;
import javax.management.JMException;
import javax.management.MBeanServer;
import javax.management.ObjectName;
import org.apache.activemq.broker.BrokerService;

final class Status implements StatusMBean {
  private final Guard guard;
  private ObjectName name;

  Status(Guard guard) {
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
    return guard.connections();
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
}
