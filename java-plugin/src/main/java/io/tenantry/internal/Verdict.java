package io.tenantry.internal;

/** The core's answer to one question. */
public final class Verdict {
  public final boolean allowed;
  public final String reason;

  /** For the log and the client: {@code DENY READ '<dest>' for <identity> : <reason>}. */
  public final String line;

  Verdict(String[] answer) {
    allowed = Boolean.parseBoolean(answer[0]);
    reason = answer[1];
    line = answer[2];
  }
}
