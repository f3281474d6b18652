package io.tenantry.internal;

/** What one tenant may use of this broker. A limit is null if it is not set. */
public final class Limits {
  public static final Limits NONE = new Limits(null, null, null, null, null);

  public final Limit connections;
  public final Limit subscriptions;
  public final Limit destinations;
  public final Limit bytes;
  public final Limit rate;

  Limits(Limit connections, Limit subscriptions, Limit destinations, Limit bytes, Limit rate) {
    this.connections = connections;
    this.subscriptions = subscriptions;
    this.destinations = destinations;
    this.bytes = bytes;
    this.rate = rate;
  }
}
