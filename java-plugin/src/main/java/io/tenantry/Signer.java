package io.tenantry;

import static java.nio.charset.StandardCharsets.UTF_8;

import io.tenantry.internal.Claims;
import io.tenantry.internal.Handle;
import java.time.Instant;
import java.util.function.Supplier;

/** Who signed a message that verified. */
public final class Signer {
  private final Claims claims;
  private final Supplier<Handle> proof;

  Signer(Claims claims, Supplier<Handle> proof) {
    this.claims = claims;
    this.proof = proof;
  }

  /** The signer's identity. */
  public Identity identity() {
    return new Identity(toString());
  }

  /** When it says that it signed. */
  public Instant issuedAt() {
    return Instant.ofEpochSecond(claims.issuedAt);
  }

  /** What the signer made unique to this message, for those who must detect a replay. */
  public String id() {
    return new String(claims.id, UTF_8);
  }

  /** How it says that the body is to be read. */
  public BodyKind bodyKind() {
    return BodyKind.values()[claims.bodyKind];
  }

  Handle proof() {
    return proof.get();
  }

  @Override
  public String toString() {
    return new String(claims.identity, UTF_8);
  }
}
