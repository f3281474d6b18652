package io.tenantry.internal;

/** The core's answer to one question. */
public final class Verdict {
  public final boolean allowed;

  public final String reason;

  /** For the log and the client: {@code DENY READ '<dest>' for <identity> : <reason>}. */
  public final String line;

  Verdict(boolean allowed, String reason, String line) {
    this.allowed = allowed;
    this.reason = reason;
    this.line = line;
  }
}
