package io.tenantry.internal;

import java.net.Socket;
import java.security.cert.CertificateException;
import java.security.cert.X509Certificate;
import java.util.Objects;
import java.util.function.Consumer;
import javax.net.ssl.SSLEngine;
import javax.net.ssl.SSLSocket;
import javax.net.ssl.X509ExtendedTrustManager;

/** Hands every chain to the core. */
final class NodeTrustManager extends X509ExtendedTrustManager {
  private final Handle node;
  private final String serverRegion;
  private final Consumer<X509Certificate[]> clientCheck;

  NodeTrustManager(Handle node, String serverRegion, Consumer<X509Certificate[]> clientCheck) {
    this.node = node;
    this.serverRegion = serverRegion;
    this.clientCheck = clientCheck;
  }

  /** No issuer is listed, because the names of a large mesh's CAs would overflow the handshake. */
  @Override
  public X509Certificate[] getAcceptedIssuers() {
    return new X509Certificate[0];
  }

  @Override
  public void checkClientTrusted(X509Certificate[] chain, String type) throws CertificateException {
    try {
      clientCheck.accept(chain);
    } catch (RuntimeException refusal) {
      throw new CertificateException(refusal.getMessage(), refusal);
    }
  }

  @Override
  public void checkClientTrusted(X509Certificate[] chain, String type, Socket socket)
      throws CertificateException {
    checkClientTrusted(chain, type);
  }

  @Override
  public void checkClientTrusted(X509Certificate[] chain, String type, SSLEngine engine)
      throws CertificateException {
    checkClientTrusted(chain, type);
  }

  @Override
  public void checkServerTrusted(X509Certificate[] chain, String type) throws CertificateException {
    checkServer(chain, null);
  }

  @Override
  public void checkServerTrusted(X509Certificate[] chain, String type, Socket socket)
      throws CertificateException {
    checkServer(chain, ((SSLSocket) socket).getHandshakeSession().getPeerHost());
  }

  @Override
  public void checkServerTrusted(X509Certificate[] chain, String type, SSLEngine engine)
      throws CertificateException {
    checkServer(chain, engine.getPeerHost());
  }

  private void checkServer(X509Certificate[] chain, String host) throws CertificateException {
    byte[][] encoded = Tls.encode(chain);
    try {
      node.run(own -> Native.verifyServer(own, encoded, Objects.toString(host, ""), serverRegion));
    } catch (RuntimeException refusal) {
      String line =
          "refused the server with " + Native.describe(encoded[0]) + " : " + refusal.getMessage();
      // ActiveMQ shakes hands on a thread of its own, and its caller may see only a closed socket.
      Native.log(true, line);
      throw new CertificateException(line, refusal);
    }
  }
}
