package io.tenantry.internal;

/** What the core makes of a name that a client gives. */
public final class Resolution {
  /** The bare name under which the broker stores it. */
  public final String stored;

  /** Whether a subscription with this name sees plain names. */
  public final boolean isPlain;

  /** Whether it is a composite that also has members in the qualified form. */
  public final boolean isMixed;

  Resolution(String stored, boolean isPlain, boolean isMixed) {
    this.stored = stored;
    this.isPlain = isPlain;
    this.isMixed = isMixed;
  }
}
