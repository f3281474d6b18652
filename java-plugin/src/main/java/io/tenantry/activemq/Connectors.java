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

/**
 * Gives the broker's listeners and bridges their TLS context, and puts a {@link Gate} on every
 * socket.
 */
final class Connectors {
  private Connectors() {}

  /** Audit mode keeps a context that the broker already has, as its clients still rely on that. */
  static void supplyTls(BrokerService service, Guard guard) {
    if (guard.settings.regionalCa && (guard.enforcing || service.getSslContext() == null)) {
      SslContext context = new SslContext();
      context.setSSLContext(Tls.context(guard.node, Tls.ANY_REGION, guard::checkHandshake));
      service.setSslContext(context);
    }
  }

  static void guard(BrokerService service, Guard guard) throws IOException, URISyntaxException {
    for (TransportConnector connector : service.getTransportConnectors()) {
      URI uri = connector.getUri();
      if ("vm".equals(uri.getScheme())) {
        continue;
      }
      connector.setBrokerService(service);
      connector.setUri(
          askingForCertificates(uri, guard.enforcing && guard.settings.requireClientAuth));
      connector.setServer(gated(connector.getServer(), guard));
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

  private static TransportServer gated(TransportServer server, Guard guard) {
    return new TransportServerFilter(server) {
      @Override
      public void setAcceptListener(TransportAcceptListener listener) {
        super.setAcceptListener(
            new TransportAcceptListener() {
              @Override
              public void onAccept(Transport transport) {
                listener.onAccept(new Gate(transport, guard));
              }

              @Override
              public void onAcceptError(Exception error) {
                listener.onAcceptError(error);
              }
            });
      }
    };
  }
}
