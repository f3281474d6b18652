package io.tenantry.jms;

import static java.nio.charset.StandardCharsets.UTF_8;

import io.tenantry.Node;
import io.tenantry.Signer;
import jakarta.jms.BytesMessage;
import jakarta.jms.Destination;
import jakarta.jms.JMSException;
import jakarta.jms.Message;
import jakarta.jms.MessageFormatException;
import jakarta.jms.Queue;
import jakarta.jms.TextMessage;
import jakarta.jms.Topic;
import java.util.Objects;

/**
 * Signs and verifies the body of a bytes message, or the UTF-8 of a text message. Headers and
 * properties are not covered.
 */
public final class Messages {
  private static final String SIGNATURE = "tenantry_signature";

  private Messages() {}

  /** Signs a message whose body is complete, for the destination that it is about to be sent to. */
  public static void sign(Node node, Message message, Destination destination) throws JMSException {
    message.setStringProperty(SIGNATURE, node.sign(body(message), name(destination)));
  }

  /**
   * Verifies that a message was signed for the destination that the caller expects. An unsigned one
   * is {@code malformed}.
   */
  public static Signer verify(Node node, Message message, Destination destination)
      throws JMSException {
    return node.verify(
        body(message),
        Objects.toString(message.getStringProperty(SIGNATURE), ""),
        name(destination));
  }

  /** The bytes that a signature covers. A bytes message is left ready to be read from its start. */
  public static byte[] body(Message message) throws JMSException {
    if (message instanceof TextMessage) {
      return Objects.toString(((TextMessage) message).getText(), "").getBytes(UTF_8);
    }
    if (!(message instanceof BytesMessage)) {
      throw new MessageFormatException("only a text or bytes message can be signed");
    }
    BytesMessage bytes = (BytesMessage) message;
    bytes.reset();
    byte[] body = new byte[Math.toIntExact(bytes.getBodyLength())];
    bytes.readBytes(body);
    bytes.reset();
    return body;
  }

  private static String name(Destination destination) throws JMSException {
    return destination instanceof Queue
        ? ((Queue) destination).getQueueName()
        : ((Topic) destination).getTopicName();
  }
}
