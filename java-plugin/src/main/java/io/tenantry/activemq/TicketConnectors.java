package io.tenantry.activemq;

import java.io.IOException;
import java.net.URI;
import java.net.URISyntaxException;
import java.util.HashMap;
import java.util.Map;
import org.apache.activemq.broker.BrokerService;
import org.apache.activemq.broker.SslContext;
import org.apache.activemq.broker.TransportConnector;

/** The transport connectors that take tickets. */
final class TicketConnectors {
  private final Map<String, Visitors> byName = new HashMap<>();

  /** What those connectors present in place of the broker's own certificate, or null. */
  private final SslContext context;

  /** The names are separated by commas. */
  TicketConnectors(String names, SslContext context) {
    this.context = context;
    for (String name : names.split(",")) {
      if (!name.isBlank()) {
        byName.put(name.strip(), new Visitors());
      }
    }
  }

  /** Throws unless a ticket could reach each of the connectors, and be judged there. */
  void check(BrokerService service, Guard guard) {
    if (context != null && byName.isEmpty()) {
      throw new IllegalArgumentException("ticketSslContext is set, so set ticketConnectors too");
    }
    for (String name : byName.keySet()) {
      TransportConnector connector = service.getConnectorByName(name);
      URI uri = connector == null ? null : connector.getUri();
      String problem = null;
      if (!guard.settings.regionalCa) {
        problem = "a ticket is checked against the bundle, so security_regional_ca must be true";
      } else if (uri == null) {
        problem = "no transportConnector has that name";
      } else if (!"wss".equals(uri.getScheme())) {
        problem = "only a wss:// connector takes tickets";
      } else if (uri.toString().contains("needClientAuth=true")) {
        problem = "a ticket's holder has no certificate, so remove needClientAuth from its URI";
      }
      if (problem != null) {
        throw new IllegalArgumentException("ticketConnectors names '" + name + "': " + problem);
      }
    }
  }

  /** Null unless the connector takes tickets. */
  Visitors visitorsOf(TransportConnector connector) {
    return byName.get(connector.getName());
  }

  /** Makes a connector's server, which takes the TLS context that the broker has at that moment. */
  void bind(BrokerService service, TransportConnector connector)
      throws IOException, URISyntaxException {
    SslContext usual = service.getSslContext();
    service.setSslContext(context == null ? usual : context);
    try {
      connector.getServer();
    } finally {
      service.setSslContext(usual);
    }
  }
}
