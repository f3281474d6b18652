package io.tenantry;

import io.tenantry.internal.Native;

/** Who a node is. It prints as {@code tenant|region|agent}. */
public final class Identity {
  private final String text;

  Identity(String text) {
    this.text = text;
  }

  /**
   * Reads {@code tenant|region|agent}. That proves nothing about anyone; it is for building names.
   */
  public static Identity parse(String text) {
    Native.inbox(text);
    return new Identity(text);
  }

  /** The tenant, or {@code _broker}. */
  public String tenant() {
    return text.substring(0, text.indexOf('|'));
  }

  /** The region that issued the identity. */
  public String region() {
    return text.substring(text.indexOf('|') + 1, text.lastIndexOf('|'));
  }

  /** The node's name within its tenant and region. */
  public String agent() {
    return text.substring(text.lastIndexOf('|') + 1);
  }

  /** {@code T.<tenant>.<name>}. A name that is already there is kept. */
  public String qualify(String name) {
    return Native.qualify(text, name);
  }

  /** The queue that this identity's tenant may write and only this identity may read. */
  public String inbox() {
    return Native.inbox(text);
  }

  @Override
  public boolean equals(Object other) {
    return other instanceof Identity && text.equals(((Identity) other).text);
  }

  @Override
  public int hashCode() {
    return text.hashCode();
  }

  @Override
  public String toString() {
    return text;
  }
}
