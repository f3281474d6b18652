package io.tenantry.activemq;

import io.tenantry.Action;
import io.tenantry.internal.Principal.Role;
import java.util.stream.Stream;
import org.apache.activemq.broker.Broker;
import org.apache.activemq.broker.ConnectionContext;
import org.apache.activemq.broker.ConsumerBrokerExchange;
import org.apache.activemq.broker.region.DurableTopicSubscription;
import org.apache.activemq.broker.region.Subscription;
import org.apache.activemq.command.ActiveMQDestination;
import org.apache.activemq.command.ConsumerControl;
import org.apache.activemq.command.ConsumerId;
import org.apache.activemq.command.ConsumerInfo;
import org.apache.activemq.command.MessageAck;
import org.apache.activemq.command.MessageDispatch;
import org.apache.activemq.command.MessageDispatchNotification;
import org.apache.activemq.command.MessagePull;
import org.apache.activemq.command.RemoveSubscriptionInfo;
import org.apache.activemq.command.Response;
import org.apache.activemq.state.ConnectionState;
import org.apache.activemq.util.SubscriptionKey;

/** Checks the commands that add, steer and remove consumers. */
final class ConsumerFilter extends ClientFilter {
  private final ClientIds clientIds;
  private final Quotas quotas;
  private final Subscriptions subscriptions;
  private final Inspections inspections;
  private final Demand demand;

  ConsumerFilter(
      Broker next,
      Guard guard,
      ClientIds clientIds,
      Quotas quotas,
      Subscriptions subscriptions,
      Inspections inspections) {
    super(next, guard);
    this.clientIds = clientIds;
    this.quotas = quotas;
    this.subscriptions = subscriptions;
    this.inspections = inspections;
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
      return add(client, context, info);
    }
    if (inspections.handle(client, info)) {
      return null;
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
    long generation = guard.generation();
    client.require(Action.READ, info.getDestination());
    if (info.isDurable()) {
      requireExistingDurable(client, context, info.getSubscriptionName());
    }
    if (guard.enforcing) {
      // A wildcard may match queues that the client may not read, and must not hold them.
      if (info.isExclusive() && hasWildcardBeyondItsRights(client, info.getDestination())) {
        info.setExclusive(false);
      }
      // Only a bridge may set these fields.
      info.setNetworkSubscription(false);
      info.setBrokerPath(null);
      info.getNetworkConsumerIds().clear();
      info.setClientId(info.getClientId() == null ? null : context.getClientId());
    }
    Subscription subscription;
    try {
      quotas.admitConsumer(client, context, info);
      subscription = add(client, context, info);
    } catch (Exception refusal) {
      quotas.releaseConsumer(client, info);
      throw refusal;
    }
    // A review that ran since the decision did not yet know this consumer.
    if (guard.enforcing && generation != guard.generation()) {
      subscriptions.review(client);
    }
    return subscription;
  }

  private boolean hasWildcardBeyondItsRights(Client client, ActiveMQDestination destination) {
    return client.is(Role.TENANT)
        && Stream.of(Client.members(destination))
            .filter(ActiveMQDestination::isPattern)
            .anyMatch(
                it ->
                    !client.who.tenant.equals(guard.rules.owner(it.getPhysicalName()))
                        || !guard.rules.decideConnections(client.who, null).allowed);
  }

  /**
   * A tenant's agents share its client ids. So before one resumes, replaces or deletes a durable
   * subscription, it needs the right to read what that subscription holds.
   */
  private void requireExistingDurable(Client client, ConnectionContext context, String name) {
    ActiveMQDestination topic = clientIds.topicOf(context.getClientId(), name);
    if (topic != null && client.is(Role.TENANT) && guard.enforcing) {
      client.require(Action.READ, topic);
    }
  }

  /**
   * Hands the broker a consumer that has passed its checks. The client is null for the broker's
   * own.
   */
  private Subscription add(Client client, ConnectionContext context, ConsumerInfo info)
      throws Exception {
    if (client == null) {
      return super.addConsumer(context, info);
    }
    SubscriptionKey key =
        info.isDurable() && client.who != null
            ? new SubscriptionKey(context.getClientId(), info.getSubscriptionName())
            : null;
    DurableTopicSubscription existing = key == null ? null : clientIds.durables().get(key);
    // ActiveMQ refuses to hand over a subscription that is in use, unless links may be stolen.
    if (key != null
        && (existing == null || !existing.isActive() || context.isAllowLinkStealing())) {
      guard.journal.hold(key, client.who.asHolder(), existing == null);
    }
    try {
      Subscription subscription = super.addConsumer(context, info);
      client.consumers.open.put(info.getConsumerId(), info);
      return subscription;
    } catch (Exception refusal) {
      if (key != null && !clientIds.durables().containsKey(key)) {
        subscriptions.forget(key);
      }
      throw refusal;
    }
  }

  private Subscription addDemand(Client bridge, ConnectionContext context, ConsumerInfo info)
      throws Exception {
    if (!bridge.isNetworkBridge) {
      bridge.require(Action.READ, info.getDestination());
    }
    if (guard.enforcing && LinkNames.isLinkName(info.getDestination())) {
      return addForReplies(bridge, context, info);
    }
    ConsumerInfo narrowed = demand.arriving(bridge, info);
    if (guard.enforcing
        && info.isDurable()
        && !mayUseDurable(bridge, context, info.getSubscriptionName())) {
      narrowed.setDestination(null);
    }
    bridge.narrowed.put(info.getConsumerId(), narrowed);
    return narrowed.getDestination() == null ? null : add(bridge, context, narrowed);
  }

  /** Adds a link's consumer on a stand-in, if that link is the way to the real destination. */
  private Subscription addForReplies(Client link, ConnectionContext context, ConsumerInfo info)
      throws Exception {
    ActiveMQDestination name = info.getDestination();
    if (!link.isNetworkBridge && info.isBrowser()) {
      guard.watches.add(link, info);
      return null;
    }
    if (!link.isNetworkBridge && guard.linkNames.homeOf(link, name) == null) {
      guard.standIns.offered(link, name, null);
    }
    try {
      if (!guard.standIns.isRoute(link, name)) {
        throw new SecurityException("the temporary destination lies behind another link, or here");
      }
      info.setRetroactive(name.isTopic());
      Subscription subscription = add(link, context, info);
      guard.standIns.subscribed(name);
      return subscription;
    } catch (Exception refusal) {
      if (link.isNetworkBridge) {
        // The stand-in has gone or has another route, and an exception would close the bridge.
        return null;
      }
      guard.standIns.withdrawn(link, name);
      throw refusal;
    }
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
    if (client == null) {
      super.removeConsumer(context, info);
      return;
    }
    ConsumerId id = info.getConsumerId();
    if (client.is(Role.BRIDGE)) {
      guard.watches.forget(id);
    }
    synchronized (client.consumers) {
      quotas.releaseConsumer(client, info);
      client.narrowed.remove(id);
      client.consumers.ended.remove(id);
      client.consumers.inspections.remove(id);
      ConsumerInfo added = client.consumers.open.remove(id);
      if (added != null) {
        added.setLastDeliveredSequenceId(info.getLastDeliveredSequenceId());
        super.removeConsumer(context, added);
      }
      client.consumers.plain.remove(id);
    }
  }

  @Override
  public void acknowledge(ConsumerBrokerExchange exchange, MessageAck ack) throws Exception {
    Client client = guard.client(exchange.getConnectionContext());
    if (client != null && ack.isInTransaction()) {
      client.transactions.acknowledged(ack.getTransactionId(), ack.getConsumerId());
    }
    if (client == null || !client.consumers.isDetached(ack.getConsumerId())) {
      super.acknowledge(exchange, ack);
      return;
    }
    // The messages have gone back to their queue, so a client that waits for the outcome is
    // refused.
    String denial = client.consumers.ended.get(ack.getConsumerId());
    if (denial != null && (ack.isResponseRequired() || ack.isInTransaction())) {
      throw new SecurityException(denial);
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
      requireExistingDurable(client, context, name);
    }
    super.removeSubscription(context, info);
    subscriptions.forget(new SubscriptionKey(info.getClientId(), info.getSubscriptionName()));
  }

  @Override
  public void preProcessDispatch(MessageDispatch dispatch) {
    // The plugin's own messages lie on no destination, which the broker would need for its
    // statistics.
    if (dispatch instanceof OwnDispatch) {
      return;
    }
    super.preProcessDispatch(dispatch);
    if (guard.enforcing) {
      demand.leaving(dispatch);
      guard.replies.delivering(dispatch);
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
    return client != null && client.consumers.isDetached(pull.getConsumerId())
        ? null
        : super.messagePull(context, pull);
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
    if (client.consumers.isDetached(control.getConsumerId())) {
      Inspections.sendAnswer(client, control.getConsumerId());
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
    // ActiveMQ wakes only the destination that has the consumer's very name.
    ActiveMQDestination destination = control.getDestination();
    if (guard.enforcing && (destination.isPattern() || destination.isComposite())) {
      Subscriptions.wakeQueues(next, destination);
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
