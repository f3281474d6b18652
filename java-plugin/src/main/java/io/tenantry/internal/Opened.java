package io.tenantry.internal;

/** A sealed message that was verified and opened. */
public final class Opened {
  public final byte[] body;
  public final Claims claims;
  public final Handle signer;

  Opened(byte[] body, Claims claims, long signer) {
    this.body = body;
    this.claims = claims;
    this.signer = new Handle(signer);
  }
}
