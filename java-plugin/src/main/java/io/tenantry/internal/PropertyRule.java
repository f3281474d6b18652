package io.tenantry.internal;

/** How a broker treats the message properties of one name. */
public final class PropertyRule {
  /** Only brokers write it, so it is removed from a client's message. */
  public final boolean reserved;

  /** A bridge's message keeps it, although it is reserved. */
  public final boolean crossesBridges;

  /** A STOMP consumer cannot take it for any other header. */
  public final boolean fitsStomp;

  PropertyRule(boolean reserved, boolean crossesBridges, boolean fitsStomp) {
    this.reserved = reserved;
    this.crossesBridges = crossesBridges;
    this.fitsStomp = fitsStomp;
  }
}
