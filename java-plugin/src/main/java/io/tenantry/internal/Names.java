package io.tenantry.internal;

/** The names that the core defines. */
public final class Names {
  public static final Names CORE = Native.names();

  public final String tenantProperty;

  /** It holds the sender in a STOMP bridge's message, since ActiveMQ drops a JMSXUserID header. */
  public final String relayedSenderProperty;

  public final String failureCauseProperty;

  public final String originalExpirationProperty;

  public final String originalMessageIdProperty;

  public final String quarantineQueue;

  /** It replaces a reply-to that cannot cross a bridge. */
  public final String noReplyQueue;

  /** The characters that end a STOMP header or frame. */
  public final String frameBreaks;

  Names(
      String tenantProperty,
      String relayedSenderProperty,
      String failureCauseProperty,
      String originalExpirationProperty,
      String originalMessageIdProperty,
      String quarantineQueue,
      String noReplyQueue,
      String frameBreaks) {
    this.tenantProperty = tenantProperty;
    this.relayedSenderProperty = relayedSenderProperty;
    this.failureCauseProperty = failureCauseProperty;
    this.originalExpirationProperty = originalExpirationProperty;
    this.originalMessageIdProperty = originalMessageIdProperty;
    this.quarantineQueue = quarantineQueue;
    this.noReplyQueue = noReplyQueue;
    this.frameBreaks = frameBreaks;
  }
}
