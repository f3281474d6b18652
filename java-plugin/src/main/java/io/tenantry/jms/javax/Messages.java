package io.tenantry.jms.javax;

import io.tenantry.Node;
import io.tenantry.Recipient;
import io.tenantry.Signer;
import io.tenantry.internal.jms.Signing;
import io.tenantry.jms.UnsealedMessage;
import javax.jms.BytesMessage;
import javax.jms.Destination;
import javax.jms.JMSException;
import javax.jms.Message;
import javax.jms.Queue;
import javax.jms.Session;
import javax.jms.Topic;

/**
 * {@link io.tenantry.jms.Messages} for {@code javax.jms}, with the same methods. It is a class of
 * its own because javac cannot choose among overloads unless both JMS packages are on the class
 * path.
 */
public final class Messages {
  private static final Signing<Message, JMSException> SIGNING =
      new Signing<>(Message.class, JMSException.class);

  private Messages() {}

  /** See {@link io.tenantry.jms.Messages#sign}. */
  public static void sign(Node node, Message message, Destination destination) throws JMSException {
    SIGNING.sign(node, message, destination);
  }

  /** See {@link io.tenantry.jms.Messages#verify}. */
  public static Signer verify(Node node, Message message, Destination destination)
      throws JMSException {
    return SIGNING.verify(node, message, destination);
  }

  /** See {@link io.tenantry.jms.Messages#seal}. */
  public static BytesMessage seal(
      Node node, Session session, Message message, Destination destination, Recipient... recipients)
      throws JMSException {
    return (BytesMessage) SIGNING.seal(node, session, message, destination, recipients);
  }

  /** See {@link io.tenantry.jms.Messages#unseal}. */
  public static UnsealedMessage<Message> unseal(
      Node node, Session session, Message sealed, Destination destination) throws JMSException {
    return SIGNING.unseal(node, session, sealed, destination);
  }

  /** See {@link io.tenantry.jms.Messages#qualified}. */
  public static Destination qualified(Node node, Destination destination) throws JMSException {
    String name = SIGNING.qualifiedName(node, destination);
    if (name == null) {
      return destination;
    }
    return destination instanceof Queue ? (Queue) () -> name : (Topic) () -> name;
  }

  /** See {@link io.tenantry.jms.Messages#body}. */
  public static byte[] body(Message message) throws JMSException {
    return SIGNING.body(message);
  }
}
