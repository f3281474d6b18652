package io.tenantry;

/** What a client wants from a destination. */
public enum Action {
  /** Consume or browse. */
  READ,
  /** Send, or name as reply-to. */
  WRITE,
  /** Create, which follows write or read. */
  CREATE,
  /** Delete or purge, which follows read. */
  DELETE
}
