package io.tenantry;

/** A sealed message, verified and opened. */
public final class Unsealed {
  private final byte[] body;
  private final Signer signer;

  Unsealed(byte[] body, Signer signer) {
    this.body = body;
    this.signer = signer;
  }

  /** The plain body. It is not copied, so the caller may wipe it. */
  public byte[] body() {
    return body;
  }

  /** Who sealed it. */
  public Signer signer() {
    return signer;
  }
}
