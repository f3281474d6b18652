import java.io.InputStream;
import java.nio.file.Files;
import java.nio.file.Path;
import java.security.KeyFactory;
import java.security.KeyStore;
import java.security.cert.Certificate;
import java.security.cert.CertificateFactory;
import java.security.spec.PKCS8EncodedKeySpec;
import java.util.Base64;
import javax.net.ssl.KeyManager;
import javax.net.ssl.KeyManagerFactory;
import javax.net.ssl.TrustManager;
import javax.net.ssl.TrustManagerFactory;

/**
 * Reads an identity directory with the JDK alone, as a client that knows nothing of Tenantry would.
 */
final class Pem {
  private Pem() {}

  static KeyManager[] keys(Path identity) throws Exception {
    byte[] der =
        Base64.getMimeDecoder()
            .decode(
                Files.readString(identity.resolve("key.pem")).replaceAll("-----[A-Z ]+-----", ""));
    KeyStore store = emptyStore();
    store.setKeyEntry(
        "own",
        KeyFactory.getInstance("EC").generatePrivate(new PKCS8EncodedKeySpec(der)),
        new char[0],
        certificates(identity.resolve("cert.pem")));
    KeyManagerFactory factory = KeyManagerFactory.getInstance("SunX509");
    factory.init(store, new char[0]);
    return factory.getKeyManagers();
  }

  static TrustManager[] trust(Path cas) throws Exception {
    KeyStore store = emptyStore();
    for (Certificate ca : certificates(cas)) {
      store.setCertificateEntry("ca" + store.size(), ca);
    }
    TrustManagerFactory factory = TrustManagerFactory.getInstance("PKIX");
    factory.init(store);
    return factory.getTrustManagers();
  }

  private static Certificate[] certificates(Path file) throws Exception {
    try (InputStream pem = Files.newInputStream(file)) {
      return CertificateFactory.getInstance("X.509")
          .generateCertificates(pem)
          .toArray(new Certificate[0]);
    }
  }

  private static KeyStore emptyStore() throws Exception {
    KeyStore store = KeyStore.getInstance("JKS");
    store.load(null, null);
    return store;
  }
}
