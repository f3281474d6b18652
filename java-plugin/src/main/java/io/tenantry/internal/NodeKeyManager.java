package io.tenantry.internal;

import java.io.ByteArrayInputStream;
import java.net.Socket;
import java.security.GeneralSecurityException;
import java.security.KeyFactory;
import java.security.Principal;
import java.security.PrivateKey;
import java.security.cert.CertificateFactory;
import java.security.cert.X509Certificate;
import java.security.spec.PKCS8EncodedKeySpec;
import java.util.Arrays;
import java.util.TreeMap;
import javax.net.ssl.SSLEngine;
import javax.net.ssl.X509ExtendedKeyManager;

/**
 * Presents the node's current leaf and its chain. An alias names one generation, so a handshake
 * never mixes two.
 */
final class NodeKeyManager extends X509ExtendedKeyManager {
  private static final int KEPT = 8;

  private static final class Decoded {
    final X509Certificate[] chain;
    final PrivateKey key;

    Decoded(Credential encoded) {
      try {
        CertificateFactory factory = CertificateFactory.getInstance("X.509");
        chain = new X509Certificate[encoded.chain.length];
        for (int i = 0; i < chain.length; i++) {
          chain[i] =
              (X509Certificate)
                  factory.generateCertificate(new ByteArrayInputStream(encoded.chain[i]));
        }
        key = KeyFactory.getInstance("EC").generatePrivate(new PKCS8EncodedKeySpec(encoded.key));
      } catch (GeneralSecurityException error) {
        throw new IllegalStateException("this JVM cannot use a P-256 key", error);
      } finally {
        Arrays.fill(encoded.key, (byte) 0);
      }
    }
  }

  private final Handle node;
  private final TreeMap<Long, Decoded> generations = new TreeMap<>();

  NodeKeyManager(Handle node) {
    this.node = node;
  }

  private synchronized String alias(String... keyTypes) {
    if (!Arrays.asList(keyTypes).contains("EC")) {
      return null;
    }
    Long generation = node.call(Native::nodeGeneration);
    generations.computeIfAbsent(
        generation, unused -> new Decoded(node.call(Native::nodeCredential)));
    if (generations.size() > KEPT) {
      generations.pollFirstEntry();
    }
    return generation.toString();
  }

  @Override
  public synchronized X509Certificate[] getCertificateChain(String alias) {
    Decoded credential = generations.get(Long.valueOf(alias));
    return credential == null ? null : credential.chain.clone();
  }

  @Override
  public synchronized PrivateKey getPrivateKey(String alias) {
    Decoded credential = generations.get(Long.valueOf(alias));
    return credential == null ? null : credential.key;
  }

  @Override
  public String[] getClientAliases(String keyType, Principal[] issuers) {
    String alias = alias(keyType);
    return alias == null ? null : new String[] {alias};
  }

  @Override
  public String[] getServerAliases(String keyType, Principal[] issuers) {
    return getClientAliases(keyType, issuers);
  }

  @Override
  public String chooseClientAlias(String[] keyTypes, Principal[] issuers, Socket socket) {
    return alias(keyTypes);
  }

  @Override
  public String chooseServerAlias(String keyType, Principal[] issuers, Socket socket) {
    return alias(keyType);
  }

  @Override
  public String chooseEngineClientAlias(String[] keyTypes, Principal[] issuers, SSLEngine engine) {
    return alias(keyTypes);
  }

  @Override
  public String chooseEngineServerAlias(String keyType, Principal[] issuers, SSLEngine engine) {
    return alias(keyType);
  }
}
