package io.tenantry.activemq;

import io.tenantry.internal.Native;
import io.tenantry.internal.Rules.Operation;
import io.tenantry.internal.Verdict;
import java.io.IOException;
import java.security.cert.X509Certificate;
import java.util.UUID;
import org.apache.activemq.broker.BrokerService;
import org.apache.activemq.broker.BrokerServiceAware;
import org.apache.activemq.broker.Connection;
import org.apache.activemq.command.BrokerInfo;
import org.apache.activemq.command.ConnectionId;
import org.apache.activemq.command.ConnectionInfo;
import org.apache.activemq.transport.Transport;
import org.apache.activemq.transport.TransportFilter;

/**
 * Sees a socket's commands first, and checks the two that ActiveMQ acts on before any plugin runs.
 */
final class Gate extends TransportFilter implements BrokerServiceAware {
  /**
   * The connection id under which ActiveMQ files the durable subscriptions that it finds in its
   * store.
   */
  private static final String STORED_SUBSCRIPTIONS = "OFFLINE";

  private final Guard guard;
  private final Transport accepted;

  /** Null unless the socket's connector takes tickets. */
  private final Visitors.Visitor visitor;

  /** The ticket that was taken out of the command that is opening a connection, or null. */
  private volatile String ticket;

  private volatile boolean tookForeignId;
  private volatile boolean shut;

  Gate(Transport accepted, Guard guard, Visitors.Visitor visitor) {
    super(guard.enforcing ? new PlainNames(withProtocolRules(accepted, guard), guard) : accepted);
    this.guard = guard;
    this.accepted = accepted;
    this.visitor = visitor;
  }

  private static Transport withProtocolRules(Transport accepted, Guard guard) {
    switch (Protocol.of(accepted)) {
      case STOMP:
        return StompConnection.wrap(accepted, guard);
      case MQTT:
        return new MqttConnection(accepted);
      case AMQP:
        Internals.decodeAmqp(accepted);
        return accepted;
      default:
        return accepted;
    }
  }

  /** Null for a connection that came through none. */
  static Gate of(Connection connection) {
    return Origin.transport(connection).narrow(Gate.class);
  }

  /** Lifts the bounds on a client that had not logged in. */
  static void loggedIn(Client client) {
    Gate gate = of(client.connection);
    if (gate != null && gate.visitor != null) {
      gate.visitor.loggedIn(client);
    }
  }

  boolean takesTickets() {
    return visitor != null;
  }

  String takeTicket() {
    String taken = ticket;
    ticket = null;
    return taken;
  }

  /** ActiveMQ shows these fields in its log, JMX and advisories, and to other plugins. */
  private void hideTickets(ConnectionInfo info) {
    ticket = isTicket(info.getPassword()) ? info.getPassword() : null;
    if (ticket != null) {
      info.setPassword(null);
    }
    if (isTicket(info.getUserName())) {
      info.setUserName(null);
    }
    if (isTicket(info.getClientId())) {
      info.setClientId(UUID.randomUUID().toString());
    }
  }

  private static boolean isTicket(String text) {
    return text != null && Native.isTicket(text);
  }

  @Override
  public void stop() throws Exception {
    if (visitor != null) {
      visitor.stopped();
    }
    super.stop();
  }

  /** Throws unless the connection came through a gate that had nothing against it. */
  static void checkPassed(Connection connection) {
    Gate gate = of(connection);
    if (gate == null) {
      throw new SecurityException("the transport connector has only just started; connect again");
    }
    if (gate.tookForeignId) {
      throw new SecurityException("the connection id is in use");
    }
  }

  @Override
  public void onCommand(Object command) {
    if (command instanceof ConnectionInfo) {
      ConnectionInfo info = (ConnectionInfo) command;
      if (info.getTransportContext() == null) {
        info.setTransportContext(Internals.amqpWebSocketCertificates(accepted));
      }
      hideTickets(info);
      checkId(info);
    } else if (command instanceof BrokerInfo) {
      checkBroker();
    }
    if (!shut) {
      super.onCommand(command);
    }
  }

  /** A connection id changes hands only within one identity, as when a client fails over. */
  private void checkId(ConnectionInfo info) {
    String id = info.getConnectionId() == null ? null : info.getConnectionId().getValue();
    Client holder = guard.client(id);
    tookForeignId |= STORED_SUBSCRIPTIONS.equals(id);
    if (holder == null || Protocol.of(this) != Protocol.OPENWIRE) {
      return;
    }
    try {
      String newcomer =
          guard.identify(Guard.chainOf(info), info.getUserName(), info.getPassword()).identity;
      tookForeignId |=
          Origin.transport(holder.connection) == this || !newcomer.equals(holder.identity());
    } catch (RuntimeException unidentified) {
      tookForeignId = true;
    }
    if (tookForeignId && guard.enforcing) {
      // Under an id that nobody holds, the command goes on to be refused in the usual way.
      info.setConnectionId(new ConnectionId(UUID.randomUUID().toString()));
    }
  }

  private void checkBroker() {
    X509Certificate[] chain = getPeerCertificates();
    String reason;
    try {
      Verdict verdict =
          guard.rules.decide(
              guard.identify(chain, null, null), Operation.ACT_AS_BROKER, "a bridge");
      if (verdict.allowed) {
        return;
      }
      reason = verdict.reason;
    } catch (RuntimeException unidentified) {
      reason = "a bridge needs a broker's certificate: " + unidentified.getMessage();
    }
    guard.report.refused(chain, getRemoteAddress(), reason);
    if (guard.enforcing) {
      shut = true;
      onException(new IOException(reason));
    }
  }

  @Override
  public void setBrokerService(BrokerService service) {
    if (accepted instanceof BrokerServiceAware) {
      ((BrokerServiceAware) accepted).setBrokerService(service);
    }
  }
}
