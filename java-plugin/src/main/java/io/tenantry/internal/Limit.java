package io.tenantry.internal;

/** A limit that is set. */
public final class Limit {
  public final long maximum;

  /** What a client that reaches the limit is told. */
  public final String refusal;

  Limit(long maximum, String refusal) {
    this.maximum = maximum;
    this.refusal = refusal;
  }
}
