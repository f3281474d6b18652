package io.tenantry.activemq;

import io.tenantry.Action;
import io.tenantry.internal.Principal.Role;
import io.tenantry.internal.Rules.Operation;
import java.io.IOException;
import org.apache.activemq.advisory.AdvisorySupport;
import org.apache.activemq.broker.Broker;
import org.apache.activemq.broker.BrokerFilter;
import org.apache.activemq.broker.ConnectionContext;
import org.apache.activemq.broker.ConsumerBrokerExchange;
import org.apache.activemq.broker.ProducerBrokerExchange;
import org.apache.activemq.broker.SuppressReplyException;
import org.apache.activemq.broker.region.BaseDestination;
import org.apache.activemq.broker.region.Destination;
import org.apache.activemq.broker.region.MessageReference;
import org.apache.activemq.broker.region.Subscription;
import org.apache.activemq.command.ActiveMQDestination;
import org.apache.activemq.command.ConnectionInfo;
import org.apache.activemq.command.ConsumerControl;
import org.apache.activemq.command.ConsumerId;
import org.apache.activemq.command.ConsumerInfo;
import org.apache.activemq.command.DestinationInfo;
import org.apache.activemq.command.LocalTransactionId;
import org.apache.activemq.command.Message;
import org.apache.activemq.command.MessageAck;
import org.apache.activemq.command.MessageDispatch;
import org.apache.activemq.command.MessageDispatchNotification;
import org.apache.activemq.command.MessagePull;
import org.apache.activemq.command.ProducerInfo;
import org.apache.activemq.command.RemoveSubscriptionInfo;
import org.apache.activemq.command.Response;
import org.apache.activemq.command.SessionInfo;
import org.apache.activemq.command.TransactionId;

/** Puts each of the broker's operations to the core. */
final class TenantBroker extends BrokerFilter {
  private final Guard guard;
  private final ClientIds clientIds;
  private final Quotas quotas;
  private final Sends sends;
  private final Demand demand;
  private final Status status;
  private final Connectors connectors;

  /**
   * The client whose checked message this thread is handling. What the broker then does in its name
   * is the broker's doing.
   */
  private final ThreadLocal<Client> actingFor = new ThreadLocal<>();

  TenantBroker(Broker next, Guard guard) {
    super(next);
    this.guard = guard;
    clientIds = new ClientIds(next);
    quotas = new Quotas(guard, clientIds);
    sends = new Sends(next, guard, quotas);
    demand = new Demand(guard);
    status = new Status(guard);
    connectors = new Connectors(next.getBrokerService(), guard);
    Destinations.install(next, guard, quotas);
  }

  @Override
  public void start() throws Exception {
    connectors.start();
    super.start();
    quotas.start();
    guard.start(connectors::catchUp);
    status.register(getBrokerService());
    Report.LOG.info("Tenantry guards broker '{}' as {}", getBrokerName(), guard.ownIdentity);
  }

  @Override
  public void stop() throws Exception {
    try {
      super.stop();
    } finally {
      connectors.stop();
      status.unregister();
      guard.stop();
    }
  }

  /** The client behind a command, or null if the broker itself is acting. */
  private Client client(ConnectionContext context) {
    if (context == null || context.getConnection() == null) {
      return null;
    }
    Client client = guard.client(context);
    if (guard.enforcing && (client == null || client.closedBecause() != null)) {
      // With no reply, a client that fails over repeats the command under its new certificate.
      throw new SuppressReplyException(
          "the connection is closed", new IOException("closed by Tenantry"));
    }
    return client;
  }

  /** The client behind a command, or null if no rule applies to it. */
  private Client restricted(ConnectionContext context) {
    Client client = client(context);
    return client == null || client.isLocal() ? null : client;
  }

  private void requireOwn(ConnectionContext context, String connectionId) {
    Client client = restricted(context);
    if (client != null) {
      client.requireOwn(connectionId);
    }
  }

  @Override
  public void addConnection(ConnectionContext context, ConnectionInfo info) throws Exception {
    Client client = guard.admit(context, info);
    try {
      quotas.admitConnection(client);
      if (guard.enforcing) {
        clientIds.scope(client, context, info);

        if (client.is(Role.TENANT) || client.is(Role.BRIDGE)) {
          context.setMessageAuthorizationPolicy(
              new Deliveries(guard, client, context.getMessageAuthorizationPolicy()));
        }
      }
      guard.register(client);
      super.addConnection(context, info);
      guard.report.connected(client);
    } catch (Exception refusal) {
      release(client, context);
      throw refusal;
    }
  }

  @Override
  public void removeConnection(ConnectionContext context, ConnectionInfo info, Throwable error)
      throws Exception {
    Client client = guard.client(context);
    try {
      super.removeConnection(context, info, error);
    } finally {
      if (client != null) {
        release(client, context);
        guard.report.disconnected(client, client.closedBecause());
      }
    }
  }

  private void release(Client client, ConnectionContext context) {
    guard.unregister(client);
    clientIds.release(client, context.getClientId());
    quotas.releaseConnection(client);
  }

  @Override
  public void addSession(ConnectionContext context, SessionInfo info) throws Exception {
    requireOwn(context, info.getSessionId().getConnectionId());
    super.addSession(context, info);
  }

  @Override
  public void addProducer(ConnectionContext context, ProducerInfo info) throws Exception {
    Client client = restricted(context);
    if (client != null) {
      client.requireOwn(info.getProducerId().getConnectionId());
      if (info.getDestination() != null) {
        client.require(Action.WRITE, info.getDestination());
      }
    }
    super.addProducer(context, info);
  }

  @Override
  public void send(ProducerBrokerExchange exchange, Message message) throws Exception {
    Client client = client(exchange.getConnectionContext());
    Client outer = actingFor.get();
    if (client == null || client == outer && !client.isLocal()) {
      sends.forward(exchange, message);
      return;
    }
    checkTransaction(client, message.getTransactionId());
    actingFor.set(client);
    try {
      sends.send(client, exchange, message);
    } finally {
      actingFor.set(outer);
    }
  }

  @Override
  public Subscription addConsumer(ConnectionContext context, ConsumerInfo info) throws Exception {
    Client client = restricted(context);
    if (guard.enforcing
        && client(context) != null
        && client(context).id.equals(info.getConsumerId().getConnectionId())) {
      clientIds.makeRoom(context, info);
    }
    if (client == null) {
      return super.addConsumer(context, info);
    }
    // Even a bridge subscribes under its own ids, as subscriptions are keyed by them broker-wide.
    if (!client.id.equals(info.getConsumerId().getConnectionId())
        && guard.enforcing
        && client.is(Role.BRIDGE)) {
      throw new SecurityException("the consumer id belongs to another connection");
    }
    client.requireOwn(info.getConsumerId().getConnectionId());
    if (client.is(Role.BRIDGE)) {
      return addDemand(client, context, info);
    }
    client.require(Action.READ, info.getDestination());
    if (guard.enforcing) {
      // These fields are a bridge's to write.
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
    if (!bridge.fragile) {
      bridge.require(Action.READ, info.getDestination());
    }
    ConsumerInfo narrowed = demand.arriving(bridge, info);
    if (guard.enforcing
        && info.isDurable()
        && !mayTouch(bridge, context, info.getSubscriptionName())) {
      narrowed.setDestination(null);
    }
    bridge.narrowed.put(info.getConsumerId(), narrowed);
    return narrowed.getDestination() == null ? null : super.addConsumer(context, narrowed);
  }

  /**
   * A bridge's client id is not scoped, so it could name a durable subscription that is not its to
   * read.
   */
  private boolean mayTouch(Client bridge, ConnectionContext context, String subscription) {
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
      boolean leftOut = client.fragile && clientIds.topicOf(context.getClientId(), name) == null;
      if (leftOut || client.is(Role.BRIDGE) && !mayTouch(client, context, name)) {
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
  public void acknowledge(ConsumerBrokerExchange exchange, MessageAck ack) throws Exception {
    if (ack.isInTransaction()) {
      checkTransaction(exchange.getConnectionContext(), ack.getTransactionId());
    }
    if (HandBack.isRefusal(ack.getPoisonCause())) {
      HandBack.narrow(ack);
    }
    super.acknowledge(exchange, ack);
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

  /** There is no exchange for a consumer of another connection. */
  @Override
  public void processConsumerControl(ConsumerBrokerExchange exchange, ConsumerControl control) {
    if (guard.enforcing) {
      if (exchange == null) {
        return;
      }
      // The broker creates whichever destination the command names.
      ConsumerId id = control.getConsumerId();
      control.setDestination(
          exchange
              .getConnectionContext()
              .getConnectionState()
              .getSessionState(id.getParentId())
              .getConsumerState(id)
              .getInfo()
              .getDestination());
    }
    super.processConsumerControl(exchange, control);
  }

  /**
   * It comes with no word of its sender, and only a kind of replication that ActiveMQ has dropped
   * sent it.
   */
  @Override
  public void processDispatchNotification(MessageDispatchNotification notification)
      throws Exception {
    if (guard.enforcing) {
      throw new SecurityException("dispatch notifications are refused");
    }
    super.processDispatchNotification(notification);
  }

  /**
   * The broker calls this on a client's behalf, also for advisory topics and for the forwards that
   * it is set up with.
   */
  @Override
  public Destination addDestination(
      ConnectionContext context, ActiveMQDestination destination, boolean temporary)
      throws Exception {
    Client client = isAdvisory(destination) ? null : restricted(context);
    if (client != null) {
      // The right to use a temporary destination has just been checked, and creating one takes
      // more.
      if (guard.enforcing && !destination.isTemporary()) {
        client.require(Action.CREATE, destination);
      }
      if (temporary || !destination.isTemporary()) {
        quotas.admitDestination(client, destination);
      }
    }
    return super.addDestination(context, destination, temporary);
  }

  @Override
  public void removeDestination(
      ConnectionContext context, ActiveMQDestination destination, long timeout) throws Exception {
    // The broker also comes here to clear up after a closed connection.
    Client client = isAdvisory(destination) || context == null ? null : guard.client(context);
    if (client != null && !client.isLocal()) {
      if (client.fragile && guard.enforcing && !client.decide(Action.DELETE, destination).allowed) {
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
    if (mayManage(context, Action.CREATE, info.getDestination())) {
      super.addDestinationInfo(context, info);
    }
  }

  @Override
  public void removeDestinationInfo(ConnectionContext context, DestinationInfo info)
      throws Exception {
    if (mayManage(context, Action.DELETE, info.getDestination())) {
      super.removeDestinationInfo(context, info);
    }
  }

  /** Throws a denial, or returns false where a bridge would not survive that. */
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
      if (client.fragile) {
        return false;
      }
      throw denial;
    }
  }

  @Override
  public boolean sendToDeadLetterQueue(
      ConnectionContext context,
      MessageReference message,
      Subscription subscription,
      Throwable cause) {
    if (guard.enforcing
        && message != null
        && message.getRegionDestination() instanceof BaseDestination) {
      DeadLetters.install((BaseDestination) message.getRegionDestination(), guard.rules);
    }
    Client client = context == null ? null : guard.client(context);
    if (client != null
        && client.fragile
        && HandBack.isRefusal(cause)
        && HandBack.keep(next, guard.rules, message.getMessage(), cause)) {
      return true;
    }
    Client outer = actingFor.get();
    actingFor.set(client);
    try {
      return super.sendToDeadLetterQueue(context, message, subscription, cause);
    } finally {
      actingFor.set(outer);
    }
  }

  private void checkTransaction(ConnectionContext context, TransactionId id) {
    Client client = restricted(context);
    if (client != null && client != actingFor.get()) {
      checkTransaction(client, id);
    }
  }

  private static void checkTransaction(Client client, TransactionId id) {
    if (id instanceof LocalTransactionId) {
      client.requireOwn(((LocalTransactionId) id).getConnectionId().getValue());
    } else if (id != null && !client.isLocal()) {
      client.require(Operation.XA, "an XA transaction");
    }
  }

  @Override
  public void beginTransaction(ConnectionContext context, TransactionId id) throws Exception {
    checkTransaction(context, id);
    super.beginTransaction(context, id);
  }

  @Override
  public int prepareTransaction(ConnectionContext context, TransactionId id) throws Exception {
    checkTransaction(context, id);
    return super.prepareTransaction(context, id);
  }

  @Override
  public void commitTransaction(ConnectionContext context, TransactionId id, boolean onePhase)
      throws Exception {
    checkTransaction(context, id);
    super.commitTransaction(context, id, onePhase);
  }

  @Override
  public void rollbackTransaction(ConnectionContext context, TransactionId id) throws Exception {
    checkTransaction(context, id);
    super.rollbackTransaction(context, id);
  }

  @Override
  public void forgetTransaction(ConnectionContext context, TransactionId id) throws Exception {
    checkTransaction(context, id);
    super.forgetTransaction(context, id);
  }

  @Override
  public TransactionId[] getPreparedTransactions(ConnectionContext context) throws Exception {
    Client client = restricted(context);
    if (client != null) {
      client.require(Operation.XA, "an XA transaction");
    }
    return super.getPreparedTransactions(context);
  }
}
