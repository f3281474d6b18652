package io.tenantry.activemq;

import io.tenantry.internal.Principal.Role;
import org.apache.activemq.broker.Broker;
import org.apache.activemq.broker.ConnectionContext;
import org.apache.activemq.command.ConnectionInfo;
import org.apache.activemq.command.SessionInfo;

/**
 * The first of the plugin's filters. It starts and stops the plugin and admits connections. The
 * filters behind it each check one kind of command.
 */
final class TenantBroker extends ClientFilter {
  private final ClientIds clientIds;
  private final Quotas quotas;
  private final Status status;
  private final Connectors connectors;

  private TenantBroker(Broker next, Guard guard, ClientIds clientIds, Quotas quotas) {
    super(next, guard);
    this.clientIds = clientIds;
    this.quotas = quotas;
    status = new Status(guard);
    connectors = new Connectors(next.getBrokerService(), guard);
  }

  /** Puts the plugin's filters in front of a broker. */
  static Broker install(Broker broker, Guard guard) {
    ClientIds clientIds = new ClientIds(broker);
    Quotas quotas = new Quotas(broker, guard, clientIds);
    Copies copies = new Copies(guard, quotas);
    Interceptors.install(broker, guard, quotas, copies);
    Broker chain = copies.filter(broker);
    chain = new DeadLetterFilter(chain, guard);
    chain = new DestinationCommandFilter(chain, guard, quotas);
    chain = new ConsumerFilter(chain, guard, clientIds, quotas);
    chain = new ProducerFilter(chain, guard, quotas);
    // This one comes before the producers' filter, so that it sees that filter's refusals.
    chain = new TransactionFilter(chain, guard);
    return new TenantBroker(chain, guard, clientIds, quotas);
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
          Internals.passMqttDollarTopics(client.connection.getTransport());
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
}
