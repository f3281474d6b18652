package io.tenantry.internal;

/** A node's certificates, leaf first, and its PKCS#8 key, as DER. */
final class Credential {
  final byte[][] chain;

  final byte[] key;

  Credential(byte[][] chain, byte[] key) {
    this.chain = chain;
    this.key = key;
  }
}
