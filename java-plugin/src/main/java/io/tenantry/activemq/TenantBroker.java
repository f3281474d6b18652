package io.tenantry.activemq;

import io.tenantry.internal.Principal.Role;
import org.apache.activemq.broker.Broker;
import org.apache.activemq.broker.BrokerService;
import org.apache.activemq.broker.ConnectionContext;
import org.apache.activemq.command.ConnectionInfo;
import org.apache.activemq.command.MessageDispatch;
import org.apache.activemq.command.SessionInfo;

/**
 * The first of the plugin's filters. It starts and stops the plugin and admits connections. The
 * filters behind it each check one kind of command.
 */
final class TenantBroker extends ClientFilter {
  /** The broker behind all of the plugin's filters. */
  private final Broker behind;

  private final ClientIds clientIds;
  private final Quotas quotas;
  private final Purges purges;
  private final PolicyFollower follower;
  private final Status status;
  private final Connectors connectors;

  private TenantBroker(
      Broker next,
      Broker behind,
      Guard guard,
      ClientIds clientIds,
      Quotas quotas,
      Subscriptions subscriptions,
      Purges purges,
      TicketConnectors tickets) {
    super(next, guard);
    this.behind = behind;
    this.clientIds = clientIds;
    this.quotas = quotas;
    this.purges = purges;
    follower = new PolicyFollower(guard, subscriptions, purges);
    status = new Status(guard, quotas);
    connectors = new Connectors(next.getBrokerService(), guard, tickets);
  }

  /** Puts the plugin's filters in front of a broker. */
  static Broker install(Broker broker, Guard guard, TicketConnectors tickets) {
    ClientIds clientIds = new ClientIds(broker, guard);
    Quotas quotas = new Quotas(broker, guard, clientIds);
    Subscriptions subscriptions = new Subscriptions(broker, guard, clientIds, quotas);
    Purges purges = new Purges(broker, guard, clientIds, quotas, subscriptions);
    Copies copies = new Copies(guard, quotas);
    Interceptors.install(broker, guard, quotas, copies);
    Broker chain = copies.filter(broker);
    chain = new DeadLetterFilter(chain, guard);
    chain = new DestinationCommandFilter(chain, guard, quotas);
    chain =
        new ConsumerFilter(
            chain, guard, clientIds, quotas, subscriptions, new Inspections(broker, guard, quotas));
    chain = new ProducerFilter(chain, guard, clientIds, quotas);
    // This one comes before the producers' filter, so that it sees that filter's refusals.
    chain = new TransactionFilter(chain, guard);
    return new TenantBroker(
        chain, broker, guard, clientIds, quotas, subscriptions, purges, tickets);
  }

  @Override
  public void start() throws Exception {
    guard.standIns.start(behind);
    connectors.start();
    super.start();
    guard.journal.forgetAllBut(clientIds.durables().keySet());
    quotas.start();
    follower.start();
    guard.start(connectors::catchUp, follower::policyChanged);
    status.register(getBrokerService());
    Report.LOG.info("Tenantry guards broker '{}' as {}", getBrokerName(), guard.ownIdentity);
  }

  @Override
  public void stop() throws Exception {
    try {
      follower.stop();
      guard.standIns.stop();
      super.stop();
    } finally {
      connectors.stop();
      status.unregister();
      guard.stop();
    }
  }

  @Override
  public void addConnection(ConnectionContext context, ConnectionInfo info) throws Exception {
    Client client = guard.admit(context, info);
    try {
      if (guard.enforcing && client.is(Role.TENANT)) {
        // A later tenant of the same name must never meet what an earlier one left.
        purges.catchUp(client.who.tenant);
      }
      quotas.admitConnection(client);
      if (guard.enforcing) {
        clientIds.scope(client, context, info);
        if (client.is(Role.TENANT) || client.is(Role.BRIDGE)) {
          context.setMessageAuthorizationPolicy(
              new Deliveries(guard, client, context.getMessageAuthorizationPolicy()));
          Internals.passMqttDollarTopics(client.connection.getTransport());
        }
      }
      guard.register(client);
      super.addConnection(context, info);
      Gate.loggedIn(client);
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
    client.transactions.abandon();
    clientIds.release(client, context.getClientId());
    quotas.releaseConnection(client);
  }

  @Override
  public void addSession(ConnectionContext context, SessionInfo info) throws Exception {
    Client client = restricted(context);
    if (client != null) {
      client.requireOwn(info.getSessionId().getConnectionId());
    }
    super.addSession(context, info);
  }

  // The broker makes the calls below for every message. No filter checks them, so they skip the
  // chain.

  @Override
  public BrokerService getBrokerService() {
    return behind.getBrokerService();
  }

  @Override
  public void postProcessDispatch(MessageDispatch dispatch) {
    behind.postProcessDispatch(dispatch);
  }
}
