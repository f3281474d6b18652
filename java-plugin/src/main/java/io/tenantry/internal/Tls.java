package io.tenantry.internal;

import java.security.GeneralSecurityException;
import java.security.cert.CertificateEncodingException;
import java.security.cert.X509Certificate;
import java.util.function.Consumer;
import javax.net.ssl.KeyManager;
import javax.net.ssl.SSLContext;
import javax.net.ssl.TrustManager;

/** TLS contexts that follow a node's renewals and bundle. */
public final class Tls {
  /** In place of a region's name: servers of any trusted region are accepted, as a bridge needs. */
  public static final String ANY_REGION = "*";

  private Tls() {}

  /**
   * @param serverRegion the region whose servers are accepted, or null for the node's own
   * @param clientCheck throws unless a client's chain is accepted
   */
  public static SSLContext context(
      Handle node, String serverRegion, Consumer<X509Certificate[]> clientCheck) {
    try {
      SSLContext context = SSLContext.getInstance("TLS");
      context.init(
          new KeyManager[] {new NodeKeyManager(node)},
          new TrustManager[] {new NodeTrustManager(node, serverRegion, clientCheck)},
          null);
      // A resumed session repeats the certificates that it began with, however old. 0 would mean
      // for ever.
      context.getClientSessionContext().setSessionTimeout(1);
      context.getServerSessionContext().setSessionTimeout(1);
      return context;
    } catch (GeneralSecurityException error) {
      throw new IllegalStateException("this JVM has no TLS", error);
    }
  }

  /** Each certificate's DER. */
  public static byte[][] encode(X509Certificate[] chain) {
    byte[][] encoded = new byte[chain.length][];
    try {
      for (int i = 0; i < chain.length; i++) {
        encoded[i] = chain[i].getEncoded();
      }
    } catch (CertificateEncodingException error) {
      throw new IllegalArgumentException("a certificate cannot be encoded", error);
    }
    return encoded;
  }
}
