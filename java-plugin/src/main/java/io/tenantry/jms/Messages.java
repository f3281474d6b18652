package io.tenantry.jms;

import io.tenantry.Node;
import io.tenantry.Recipient;
import io.tenantry.Signer;
import io.tenantry.internal.jms.Signing;
import jakarta.jms.BytesMessage;
import jakarta.jms.Destination;
import jakarta.jms.JMSException;
import jakarta.jms.Message;
import jakarta.jms.Queue;
import jakarta.jms.Session;
import jakarta.jms.Topic;

/**
 * Signs and seals the body of a {@code jakarta.jms} message of any kind. Headers and properties are
 * neither covered nor hidden. {@code io.tenantry.jms.javax.Messages} does the same for {@code
 * javax.jms}.
 */
public final class Messages {
  private static final Signing<Message, JMSException> SIGNING =
      new Signing<>(Message.class, JMSException.class);

  private Messages() {}

  /** Signs a message whose body is complete, for the destination that it is about to be sent to. */
  public static void sign(Node node, Message message, Destination destination) throws JMSException {
    SIGNING.sign(node, message, destination);
  }

  /**
   * Verifies that a message was signed for the destination that the caller expects. An unsigned one
   * is {@code malformed}. An object body is not deserialised.
   */
  public static Signer verify(Node node, Message message, Destination destination)
      throws JMSException {
    return SIGNING.verify(node, message, destination);
  }

  /**
   * A new message to send in place of {@code message}, whose body only the recipients can read. It
   * has the same properties, correlation id, reply-to and type.
   */
  public static BytesMessage seal(
      Node node, Session session, Message message, Destination destination, Recipient... recipients)
      throws JMSException {
    return (BytesMessage) SIGNING.seal(node, session, message, destination, recipients);
  }

  /** Verifies a sealed message, and opens it as a new message of the kind that was sealed. */
  public static UnsealedMessage<Message> unseal(
      Node node, Session session, Message sealed, Destination destination) throws JMSException {
    return SIGNING.unseal(node, session, sealed, destination);
  }

  /**
   * The destination to give the other methods under plain names: {@code orders} becomes {@code
   * T.<tenant>.orders}. A name that starts with {@code T.} and a temporary destination stay.
   */
  public static Destination qualified(Node node, Destination destination) throws JMSException {
    String name = SIGNING.qualifiedName(node, destination);
    if (name == null) {
      return destination;
    }
    return destination instanceof Queue ? (Queue) () -> name : (Topic) () -> name;
  }

  /**
   * The bytes that a signature covers. A bytes or stream message is left ready to be read from its
   * start.
   */
  public static byte[] body(Message message) throws JMSException {
    return SIGNING.body(message);
  }
}
