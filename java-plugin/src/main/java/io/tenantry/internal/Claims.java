package io.tenantry.internal;

/** What a signature that verified says. Text is UTF-8, which crosses JNI faster than a string. */
public final class Claims {
  public final byte[] identity;

  public final long issuedAt;

  public final byte[] id;

  public final int bodyKind;

  Claims(byte[] identity, long issuedAt, byte[] id, long bodyKind) {
    this.identity = identity;
    this.issuedAt = issuedAt;
    this.id = id;
    this.bodyKind = (int) bodyKind;
  }
}
