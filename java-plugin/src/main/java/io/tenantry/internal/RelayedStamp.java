package io.tenantry.internal;

/** The stamp of the messages that a bridge brings to one destination with one claimed tenant. */
public final class RelayedStamp {
  public final String tenant;

  /** Whether the peer vouches for the senders that those messages name. */
  public final boolean keepsSender;

  RelayedStamp(String tenant, boolean keepsSender) {
    this.tenant = tenant;
    this.keepsSender = keepsSender;
  }
}
