package io.tenantry.internal;

/** Whether a durable subscription may go on collecting messages from a topic. */
public final class DurableVerdict {
  public final boolean allowed;
  public final String reason;

  /** The tenant that those messages count against, or null. */
  public final String account;

  DurableVerdict(boolean allowed, String reason, String account) {
    this.allowed = allowed;
    this.reason = reason;
    this.account = account;
  }
}
