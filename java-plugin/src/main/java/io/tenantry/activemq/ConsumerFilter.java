package io.tenantry.activemq;

import io.tenantry.Action;
import io.tenantry.internal.Principal.Role;
import org.apache.activemq.broker.Broker;
import org.apache.activemq.broker.ConnectionContext;
import org.apache.activemq.broker.ConsumerBrokerExchange;
import org.apache.activemq.broker.region.Subscription;
import org.apache.activemq.command.ActiveMQDestination;
import org.apache.activemq.command.ConsumerControl;
import org.apache.activemq.command.ConsumerId;
import org.apache.activemq.command.ConsumerInfo;
import org.apache.activemq.command.MessageDispatch;
import org.apache.activemq.command.MessageDispatchNotification;
import org.apache.activemq.command.MessagePull;
import org.apache.activemq.command.RemoveSubscriptionInfo;
import org.apache.activemq.command.Response;
import org.apache.activemq.state.ConnectionState;

/** Checks the commands that add, steer and remove consumers. */
final class ConsumerFilter extends ClientFilter {
  private final ClientIds clientIds;
  private final Quotas quotas;
  private final Demand demand;

  ConsumerFilter(Broker next, Guard guard, ClientIds clientIds, Quotas quotas) {
    super(next, guard);
    this.clientIds = clientIds;
    this.quotas = quotas;
    demand = new Demand(guard);
  }

  @Override
  public Subscription addConsumer(ConnectionContext context, ConsumerInfo info) throws Exception {
    Client client = client(context);
    boolean ownId = client != null && client.id.equals(info.getConsumerId().getConnectionId());
    if (guard.enforcing && ownId) {
      clientIds.freeConsumerId(context, info);
    }
    if (client == null || client.isLocal()) {
      return super.addConsumer(context, info);
    }
    // Even a bridge subscribes under its own ids, as subscriptions are keyed by them broker-wide.
    if (guard.enforcing && !ownId && client.is(Role.BRIDGE)) {
      throw new SecurityException("the consumer id belongs to another connection");
    }
    client.requireOwn(info.getConsumerId().getConnectionId());
    client.subscribingThread = Thread.currentThread();
    try {
      return client.is(Role.BRIDGE)
          ? addDemand(client, context, info)
          : subscribe(client, context, info);
    } finally {
      client.subscribingThread = null;
    }
  }

  private Subscription subscribe(Client client, ConnectionContext context, ConsumerInfo info)
      throws Exception {
    client.require(Action.READ, info.getDestination());
    if (guard.enforcing) {
      // Only a bridge may set these fields.
      info.setNetworkSubscription(false);
      info.setBrokerPath(null);
      info.getNetworkConsumerIds().clear();
      info.setClientId(info.getClientId() == null ? null : context.getClientId());
    }
    try {
      quotas.admitConsumer(client, context, info);
      return super.addConsumer(context, info);
    } catch (Exception refusal) {
      quotas.releaseConsumer(client, info);
      throw refusal;
    }
  }

  private Subscription addDemand(Client bridge, ConnectionContext context, ConsumerInfo info)
      throws Exception {
    if (!bridge.isNetworkBridge) {
      bridge.require(Action.READ, info.getDestination());
    }
    ConsumerInfo narrowed = demand.arriving(bridge, info);
    if (guard.enforcing
        && info.isDurable()
        && !mayUseDurable(bridge, context, info.getSubscriptionName())) {
      narrowed.setDestination(null);
    }
    bridge.narrowed.put(info.getConsumerId(), narrowed);
    return narrowed.getDestination() == null ? null : super.addConsumer(context, narrowed);
  }

  /**
   * A bridge's client id has no tenant prefix, so it could name an existing durable subscription to
   * a topic that the bridge may not read.
   */
  private boolean mayUseDurable(Client bridge, ConnectionContext context, String subscription) {
    ActiveMQDestination topic = clientIds.topicOf(context.getClientId(), subscription);
    return topic == null || bridge.decide(Action.READ, topic).allowed;
  }

  @Override
  public void removeConsumer(ConnectionContext context, ConsumerInfo info) throws Exception {
    Client client = guard.client(context);
    ConsumerInfo added = info;
    if (client != null) {
      quotas.releaseConsumer(client, info);
      added = client.narrowed.getOrDefault(info.getConsumerId(), info);
      client.narrowed.remove(info.getConsumerId());
    }
    if (added.getDestination() != null) {
      added.setLastDeliveredSequenceId(info.getLastDeliveredSequenceId());
      super.removeConsumer(context, added);
    }
  }

  @Override
  public void removeSubscription(ConnectionContext context, RemoveSubscriptionInfo info)
      throws Exception {
    Client client = guard.enforcing ? restricted(context) : null;
    if (client != null) {
      info.setClientId(context.getClientId());
      String name = info.getSubscriptionName();
      boolean neverAdded =
          client.isNetworkBridge && clientIds.topicOf(context.getClientId(), name) == null;
      if (neverAdded || client.is(Role.BRIDGE) && !mayUseDurable(client, context, name)) {
        return;
      }
    }
    super.removeSubscription(context, info);
  }

  @Override
  public void preProcessDispatch(MessageDispatch dispatch) {
    super.preProcessDispatch(dispatch);
    if (guard.enforcing) {
      demand.leaving(dispatch);
    }
  }

  @Override
  public Response messagePull(ConnectionContext context, MessagePull pull) throws Exception {
    Client client = restricted(context);
    if (client != null
        && guard.enforcing
        && !client.id.equals(pull.getConsumerId().getConnectionId())) {
      client.requireOwn(pull.getConsumerId().getConnectionId());
      return null;
    }
    return super.messagePull(context, pull);
  }

  @Override
  public void processConsumerControl(ConsumerBrokerExchange exchange, ConsumerControl control) {
    // The exchange is null if the command names a consumer of another connection.
    Client client = exchange == null ? null : guard.client(exchange.getConnectionContext());
    if (client == null) {
      if (!guard.enforcing) {
        super.processConsumerControl(exchange, control);
      }
      return;
    }
    if (guard.enforcing) {
      // The broker creates whichever destination the command names, so it may name only the
      // consumer's own.
      ConsumerId id = control.getConsumerId();
      ConnectionState connection = exchange.getConnectionContext().getConnectionState();
      control.setDestination(
          connection
              .getSessionState(id.getParentId())
              .getConsumerState(id)
              .getInfo()
              .getDestination());
    }
    client.changingPrefetch = true;
    try {
      super.processConsumerControl(exchange, control);
    } finally {
      client.changingPrefetch = false;
    }
  }

  /**
   * Refuses the command whoever sent it. It moves pending messages between consumers, and ActiveMQ
   * does not say which connection it came from, so it cannot be checked. No current client sends
   * it: it belonged to a form of master-slave replication that ActiveMQ has removed.
   */
  @Override
  public void processDispatchNotification(MessageDispatchNotification notification)
      throws Exception {
    if (guard.enforcing) {
      throw new SecurityException("dispatch notifications are refused");
    }
    super.processDispatchNotification(notification);
  }
}
