package io.tenantry.activemq;

import java.util.UUID;
import java.util.concurrent.atomic.AtomicLong;
import org.apache.activemq.command.ActiveMQDestination;
import org.apache.activemq.command.ConnectionId;
import org.apache.activemq.command.ConsumerId;
import org.apache.activemq.command.Message;
import org.apache.activemq.command.MessageDispatch;
import org.apache.activemq.command.MessageId;
import org.apache.activemq.command.ProducerId;
import org.apache.activemq.command.SessionId;

/**
 * A message that the plugin itself makes and sends to one consumer. No destination ever holds it.
 */
final class OwnDispatch extends MessageDispatch {
  private static final ProducerId PRODUCER =
      new ProducerId(new SessionId(new ConnectionId("ID:" + UUID.randomUUID()), 1), 1);
  private static final AtomicLong SEQUENCE = new AtomicLong();

  OwnDispatch(ConsumerId consumer, ActiveMQDestination destination, Message message) {
    message.setProducerId(PRODUCER);
    message.setMessageId(newMessageId());
    message.setDestination(destination);
    setConsumerId(consumer);
    setDestination(destination);
    setMessage(message);
  }

  static MessageId newMessageId() {
    return new MessageId(PRODUCER, SEQUENCE.incrementAndGet());
  }
}
