package io.tenantry.jms;

import io.tenantry.TenantryException;
import io.tenantry.internal.Handle;
import io.tenantry.internal.Native;
import io.tenantry.internal.Tls;
import java.io.IOException;
import java.net.URI;
import java.net.URISyntaxException;
import java.nio.file.InvalidPathException;
import java.nio.file.Path;
import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;
import javax.net.ssl.SSLContext;
import org.apache.activemq.transport.Transport;
import org.apache.activemq.transport.TransportServer;
import org.apache.activemq.transport.tcp.SslTransport;
import org.apache.activemq.transport.tcp.SslTransportFactory;
import org.apache.activemq.util.URISupport;
import org.apache.activemq.wireformat.WireFormat;

/**
 * Serves ActiveMQ's client URL {@code tenantry://HOST:PORT?identityDir=DIR}, which is {@code ssl:}
 * with the certificate and the trust of an identity directory. ActiveMQ finds this class by itself.
 *
 * <p>It names no JMS type, so that it serves clients of both {@code javax.jms} and {@code
 * jakarta.jms}.
 */
public final class TenantryTransportFactory extends SslTransportFactory {
  private static final String IDENTITY_DIR = "identityDir";
  private static final String BROKER_REGION = "brokerRegion";
  private static final String FORM = "tenantry://HOST:PORT?identityDir=DIR";

  /**
   * One node for each directory, however many connections use it. Nodes stay open, so that a
   * directory is also renewed between connections.
   */
  private static final Map<Path, Handle> NODES = new ConcurrentHashMap<>();

  /** For ActiveMQ, which makes one when it first meets the scheme. */
  public TenantryTransportFactory() {}

  @Override
  public TransportServer doBind(URI location) throws IOException {
    throw new IOException("tenantry: is a URL for clients; a broker listens on ssl:");
  }

  /** ActiveMQ refuses a URL with any option that is left over after this. */
  @Override
  @SuppressWarnings("rawtypes")
  public Transport compositeConfigure(Transport transport, WireFormat format, Map options) {
    options.remove(IDENTITY_DIR);
    options.remove(BROKER_REGION);
    return super.compositeConfigure(transport, format, options);
  }

  @Override
  protected Transport createTransport(URI location, WireFormat format) throws IOException {
    try {
      Map<String, String> options = URISupport.parseParameters(location);
      String dir = options.get(IDENTITY_DIR);
      if (location.getHost() == null || location.getPort() < 1) {
        throw new IOException("the URL has no host and port; write " + FORM);
      }
      if (dir == null || dir.isBlank()) {
        throw new IOException(
            "the URL has no identityDir; write " + FORM + ", inside the brackets of a failover:");
      }
      SSLContext context = context(Path.of(dir), options.get(BROKER_REGION));
      return new SslTransport(format, context.getSocketFactory(), location, null, false);
    } catch (TenantryException | URISyntaxException | InvalidPathException failure) {
      throw new IOException(failure.getMessage(), failure);
    }
  }

  private static SSLContext context(Path dir, String brokerRegion) throws IOException {
    if (brokerRegion != null) {
      Native.checkRegion(brokerRegion);
    }
    Handle node =
        NODES.computeIfAbsent(
            dir.toAbsolutePath(), absolute -> Handle.node(absolute.toString(), Map.of()));
    checkLeaf(node);
    return Tls.context(
        node,
        brokerRegion,
        chain -> {
          throw new IllegalStateException("a client's TLS context accepts no clients");
        });
  }

  /**
   * A broker cannot say why it refuses a certificate, so the reason is found here first. An
   * application may start long after its leaf has expired, and that one is renewed on the spot.
   */
  private static void checkLeaf(Handle node) throws IOException {
    try {
      node.run(Native::nodeCheckOwnLeaf);
    } catch (TenantryException unusable) {
      if (unusable.kind().equals("revoked")) {
        throw unusable;
      }
      try {
        node.run(Native::nodeRefresh);
      } catch (TenantryException failure) {
        throw new IOException(
            unusable.getMessage() + ". Refreshing it failed too: " + failure.getMessage(), failure);
      }
    }
  }
}
