package io.tenantry.internal;

/** A signature that verified. */
public final class Verified {
  /** The body's SHA-256. */
  public final byte[] digest;

  public final Claims claims;

  Verified(byte[] digest, Claims claims) {
    this.digest = digest;
    this.claims = claims;
  }
}
