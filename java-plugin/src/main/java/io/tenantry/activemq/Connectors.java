package io.tenantry.activemq;

import io.tenantry.internal.Tls;
import java.io.IOException;
import java.net.URI;
import java.net.URISyntaxException;
import java.util.List;
import org.apache.activemq.broker.BrokerService;
import org.apache.activemq.broker.SslContext;
import org.apache.activemq.broker.TransportConnector;
import org.apache.activemq.transport.Transport;
import org.apache.activemq.transport.TransportAcceptListener;
import org.apache.activemq.transport.TransportServer;
import org.apache.activemq.transport.TransportServerFilter;
import org.apache.activemq.transport.TransportServerSupport;

/**
 * Gives the broker's listeners and bridges their TLS context, and puts a {@link Gate} on every
 * socket.
 */
final class Connectors {
  private static final String WEBSOCKET_PACKAGES = "org.apache.activemq.transport.ws";

  private final BrokerService service;
  private final Guard guard;
  private final SslContext original;
  private final TicketConnectors tickets;

  /** Audit mode keeps keys that the broker already has, as its clients still rely on them. */
  Connectors(BrokerService service, Guard guard, TicketConnectors tickets) {
    this.tickets = tickets;
    this.service = service;
    this.guard = guard;
    this.original = service.getSslContext();
    boolean hasKeys = original != null || System.getProperty("javax.net.ssl.keyStore") != null;
    if (guard.settings.regionalCa && (guard.enforcing || !hasKeys)) {
      SslContext context = new SslContext();
      context.setSSLContext(Tls.context(guard.node, Tls.ANY_REGION, guard::checkHandshake));
      service.setSslContext(context);
    }
  }

  void stop() {
    service.setSslContext(original);
  }

  /**
   * Gates the listeners that were added or restarted while the broker runs. Until then they admit
   * nobody.
   */
  void catchUp() {
    for (TransportConnector connector : service.getTransportConnectors()) {
      TransportServer server = Internals.serverOf(connector);
      Visitors visitors = tickets.visitorsOf(connector);
      if (visitors != null) {
        visitors.expire();
      }
      if (server != null && server.getClass().getName().startsWith(WEBSOCKET_PACKAGES)) {
        TransportAcceptListener listener = Internals.webSocketListenerOf(server);
        if (listener != null && !(listener instanceof Gating)) {
          Internals.setWebSocketListener(server, new Gating(listener, visitors));
          if (visitors != null) {
            visitors.watch(server, guard.report);
          }
        }
      } else if (server instanceof TransportServerSupport) {
        TransportAcceptListener listener = ((TransportServerSupport) server).getAcceptListener();
        if (listener != null && !(listener instanceof Gating)) {
          server.setAcceptListener(new Gating(listener, null));
        }
      }
    }
  }

  void start() throws IOException, URISyntaxException {
    tickets.check(service, guard);
    for (TransportConnector connector : service.getTransportConnectors()) {
      URI uri = connector.getUri();
      if ("vm".equals(uri.getScheme())) {
        continue;
      }
      connector.setBrokerService(service);
      Visitors visitors = tickets.visitorsOf(connector);
      if (visitors == null) {
        connector.setUri(
            askingForCertificates(uri, guard.enforcing && guard.settings.requireClientAuth));
      } else {
        // It asks for no certificate, because a browser would put that question to its user.
        tickets.bind(service, connector);
      }
      connector.setServer(gated(connector.getServer(), visitors));
    }
  }

  private static URI askingForCertificates(URI uri, boolean required) {
    String query = uri.getRawQuery();
    boolean tls =
        uri.getScheme().endsWith("ssl") || List.of("wss", "https").contains(uri.getScheme());
    if (!tls || query != null && query.matches(".*transport\\.(need|want)ClientAuth=.*")) {
      return uri;
    }
    // Only the option with this prefix reaches every kind of listener.
    boolean need = required || query != null && query.contains("needClientAuth=true");
    return URI.create(
        uri
            + (query == null ? "?" : "&")
            + "transport."
            + (need ? "need" : "want")
            + "ClientAuth=true");
  }

  private TransportServer gated(TransportServer server, Visitors visitors) {
    return new TransportServerFilter(server) {
      @Override
      public void setAcceptListener(TransportAcceptListener listener) {
        super.setAcceptListener(new Gating(listener, visitors));
      }

      @Override
      public void start() throws Exception {
        super.start();
        if (visitors != null) {
          visitors.watch(server, guard.report);
        }
      }
    };
  }

  private final class Gating implements TransportAcceptListener {
    private final TransportAcceptListener next;

    /** Null unless the connector takes tickets. */
    private final Visitors visitors;

    Gating(TransportAcceptListener next, Visitors visitors) {
      this.visitors = visitors;
      this.next = next;
    }

    @Override
    public void onAccept(Transport transport) {
      Visitors.Visitor visitor = visitors == null ? null : visitors.upgraded(transport);
      if (visitors != null && visitor == null) {
        // Jetty answers this by refusing the upgrade.
        throw new SecurityException("a connector that takes tickets speaks only STOMP and MQTT");
      }
      next.onAccept(new Gate(transport, guard, visitor));
    }

    @Override
    public void onAcceptError(Exception error) {
      next.onAcceptError(error);
    }
  }
}
