package io.tenantry.internal;

/** A node's leaf and its PKCS#8 key, as DER. */
final class Credential {
  final byte[] leaf;

  final byte[] key;

  Credential(byte[] leaf, byte[] key) {
    this.leaf = leaf;
    this.key = key;
  }
}
