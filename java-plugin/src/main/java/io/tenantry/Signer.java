package io.tenantry;

import io.tenantry.internal.Handle;
import java.time.Instant;
import java.util.function.Supplier;

/** Who signed a message that verified. */
public final class Signer {
  private final String[] fields;
  private final Supplier<Handle> proof;

  Signer(String description, Supplier<Handle> proof) {
    this.fields = description.split(" ", 3);
    this.proof = proof;
  }

  /** The signer's identity. */
  public Identity identity() {
    return new Identity(fields[0]);
  }

  /** When it says that it signed. */
  public Instant issuedAt() {
    return Instant.ofEpochSecond(Long.parseLong(fields[1]));
  }

  /** What the signer made unique to this message, for those who must detect a replay. */
  public String id() {
    return fields[2];
  }

  Handle proof() {
    return proof.get();
  }

  @Override
  public String toString() {
    return fields[0];
  }
}
