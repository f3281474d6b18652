package io.tenantry.internal;

/** A client's question about the broker's contents, or its order to change them. */
public final class InspectionRequest {
  /** What the client wants. */
  public enum Kind {
    QUEUES,
    CONNECTIONS,
    PURGE,
    REPLAY
  }

  public final Kind kind;

  /** The queue of a purge or a replay, or null. */
  public final String queue;

  InspectionRequest(String kind, String queue) {
    this.kind = Kind.valueOf(kind);
    this.queue = queue;
  }
}
