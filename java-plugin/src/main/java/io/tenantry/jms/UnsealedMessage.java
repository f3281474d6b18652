package io.tenantry.jms;

import io.tenantry.Signer;

/**
 * A sealed JMS message, verified and opened.
 *
 * @param <M> {@code jakarta.jms.Message} or {@code javax.jms.Message}
 */
public final class UnsealedMessage<M> {
  private final M message;
  private final Signer signer;

  /** Pairs a message with its signer. It checks nothing. */
  public UnsealedMessage(M message, Signer signer) {
    this.message = message;
    this.signer = signer;
  }

  /**
   * A new message with the body that was sealed. Its headers and properties are copied from the
   * received one, and nobody has signed them. To acknowledge it, acknowledge the received one.
   */
  public M message() {
    return message;
  }

  /** Who sealed it. */
  public Signer signer() {
    return signer;
  }
}
