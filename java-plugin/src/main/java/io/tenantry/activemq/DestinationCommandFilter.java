package io.tenantry.activemq;

import io.tenantry.Action;
import io.tenantry.internal.Principal.Role;
import org.apache.activemq.advisory.AdvisorySupport;
import org.apache.activemq.broker.Broker;
import org.apache.activemq.broker.ConnectionContext;
import org.apache.activemq.broker.region.Destination;
import org.apache.activemq.broker.region.DestinationFilter;
import org.apache.activemq.command.ActiveMQDestination;
import org.apache.activemq.command.DestinationInfo;

/** Checks the creation and deletion of destinations. */
final class DestinationCommandFilter extends ClientFilter {
  /**
   * After a change of prefetch, ActiveMQ 5.17 looks up the consumer's destination to wake it, and
   * would create one that is literally named like the wildcard or composite. This stands in for it.
   */
  private static final Destination NOTHING_TO_WAKE =
      new DestinationFilter(null) {
        @Override
        public void wakeup() {}
      };

  private final Quotas quotas;

  DestinationCommandFilter(Broker next, Guard guard, Quotas quotas) {
    super(next, guard);
    this.quotas = quotas;
  }

  /**
   * The broker calls this whenever a client's command needs a destination that may not exist yet.
   */
  @Override
  public Destination addDestination(
      ConnectionContext context, ActiveMQDestination destination, boolean temporary)
      throws Exception {
    Client client = isAdvisory(destination) ? null : client(context);
    if (client == null) {
      return super.addDestination(context, destination, temporary);
    }
    if (guard.enforcing
        && client.changingPrefetch
        && (destination.isPattern() || destination.isComposite())) {
      return NOTHING_TO_WAKE;
    }
    if (guard.enforcing && LinkNames.isLinkName(destination)) {
      // Only a link's offer or request makes a stand-in.
      return super.addDestination(context, destination, false);
    }
    if (destination.isTemporary()) {
      // The command that names a temporary destination has been checked, so only the quota is left.
      if (temporary) {
        quotas.admitDestination(client, destination);
      }
    } else if (!client.isLocal() && !isRouting(client, context)) {
      // ActiveMQ files a durable subscription to a composite under a topic of that name, which gets
      // no messages. The client's right to read each member is enough for that.
      boolean filing =
          destination.isComposite() && client.subscribingThread == Thread.currentThread();
      if (guard.enforcing && !filing) {
        client.require(Action.CREATE, destination);
      }
      quotas.admitDestination(client, destination);
    }
    return super.addDestination(context, destination, temporary);
  }

  /**
   * Whether the broker is routing a message that has passed its checks. It then also creates the
   * targets of the operator's forwards, and uses a copy of the client's context if it forwards on
   * another thread.
   */
  private boolean isRouting(Client client, ConnectionContext context) {
    return client == guard.actingFor.get() || context != client.context;
  }

  @Override
  public void removeDestination(
      ConnectionContext context, ActiveMQDestination destination, long timeout) throws Exception {
    // The broker also calls this to clear up after a closed connection, which must not be refused.
    Client client = isAdvisory(destination) || context == null ? null : guard.client(context);
    if (client != null && !client.isLocal()) {
      if (client.isNetworkBridge
          && guard.enforcing
          && !client.decide(Action.DELETE, destination).allowed) {
        return;
      }
      client.require(Action.DELETE, destination);
    }
    super.removeDestination(context, destination, timeout);
  }

  private static boolean isAdvisory(ActiveMQDestination destination) {
    return !destination.isComposite() && AdvisorySupport.isAdvisoryTopic(destination);
  }

  @Override
  public void addDestinationInfo(ConnectionContext context, DestinationInfo info) throws Exception {
    Client link = linkBehind(context, info);
    if (link != null) {
      if (link.bridge != null && mayManage(context, Action.CREATE, info.getDestination())) {
        guard.standIns.offered(link, info.getDestination(), info.getBrokerPath());
      }
    } else if (mayManage(context, Action.CREATE, info.getDestination())) {
      super.addDestinationInfo(context, info);
    }
  }

  @Override
  public void removeDestinationInfo(ConnectionContext context, DestinationInfo info)
      throws Exception {
    Client link = linkBehind(context, info);
    if (link != null) {
      guard.standIns.withdrawn(link, info.getDestination());
    } else if (mayManage(context, Action.DELETE, info.getDestination())) {
      super.removeDestinationInfo(context, info);
    }
  }

  /** The bridge that tells of another broker's temporary destination with this command, or null. */
  private Client linkBehind(ConnectionContext context, DestinationInfo info) {
    Client client =
        guard.enforcing && LinkNames.isLinkName(info.getDestination()) ? client(context) : null;
    return client != null && client.is(Role.BRIDGE) ? client : null;
  }

  /** Throws a denial. For a network bridge, which an exception would close, it returns false. */
  private boolean mayManage(
      ConnectionContext context, Action action, ActiveMQDestination destination) {
    Client client = restricted(context);
    if (client == null) {
      return true;
    }
    try {
      client.require(action, destination);
      if (guard.enforcing && destination.isComposite()) {
        throw new SecurityException("create or delete one destination at a time");
      }
      if (action == Action.CREATE) {
        quotas.admitDestination(client, destination);
      }
      return true;
    } catch (SecurityException denial) {
      if (client.isNetworkBridge) {
        return false;
      }
      throw denial;
    }
  }
}
