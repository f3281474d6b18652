package io.tenantry.activemq;

import java.io.IOException;
import org.apache.activemq.advisory.AdvisorySupport;
import org.apache.activemq.command.ActiveMQDestination;
import org.apache.activemq.command.ConsumerInfo;
import org.apache.activemq.command.DataStructure;
import org.apache.activemq.command.DestinationInfo;
import org.apache.activemq.command.Message;
import org.apache.activemq.command.ProducerInfo;

/**
 * A message as one consumer sees it. Other consumers share the message, so each method returns a
 * copy if any name differs.
 */
final class Presentation {
  private Presentation() {}

  /** For a subscription that sees stored names. */
  static Message stored(Message message, Naming naming) throws IOException {
    ActiveMQDestination replyTo = naming.fence(message.getReplyTo());
    if (replyTo == message.getReplyTo()) {
      return message;
    }
    Message copy = copyOf(message);
    copy.setReplyTo(replyTo);
    return copy;
  }

  /** For a subscription that sees plain names. */
  static Message plain(Message message, Naming naming) throws IOException {
    ActiveMQDestination destination = naming.present(message.getDestination());
    ActiveMQDestination replyTo = naming.present(naming.fence(message.getReplyTo()));
    ActiveMQDestination original = naming.present(message.getOriginalDestination());
    DataStructure subject = subjectOf(message.getDataStructure(), naming);
    if (destination == message.getDestination()
        && replyTo == message.getReplyTo()
        && original == message.getOriginalDestination()
        && subject == message.getDataStructure()) {
      return message;
    }
    Message copy = copyOf(message);
    copy.setDestination(destination);
    copy.setReplyTo(replyTo);
    copy.setOriginalDestination(original);
    copy.setDataStructure(subject);
    // An advisory about a message also says, in a property, where that message lay.
    Object place =
        subject instanceof Message
            ? copy.getProperty(AdvisorySupport.MSG_PROPERTY_DESTINATION)
            : null;
    if (place != null) {
      ActiveMQDestination stored =
          ActiveMQDestination.createDestination(place.toString(), ActiveMQDestination.QUEUE_TYPE);
      copy.setProperty(
          AdvisorySupport.MSG_PROPERTY_DESTINATION, naming.present(stored).getQualifiedName());
    }
    return copy;
  }

  /** What an advisory is about, with plain names. Other messages have no subject. */
  private static DataStructure subjectOf(DataStructure subject, Naming naming) throws IOException {
    if (subject instanceof Message) {
      return plain((Message) subject, naming);
    }
    if (subject instanceof ConsumerInfo) {
      ConsumerInfo consumer = (ConsumerInfo) subject;
      ConsumerInfo copy = consumer.copy();
      copy.setDestination(naming.present(consumer.getDestination()));
      copy.setOptimizedAcknowledge(consumer.isOptimizedAcknowledge());
      copy.setNoRangeAcks(consumer.isNoRangeAcks());
      return copy;
    }
    if (subject instanceof ProducerInfo) {
      ProducerInfo producer = (ProducerInfo) subject;
      ProducerInfo copy = producer.copy();
      copy.setDestination(naming.present(producer.getDestination()));
      copy.setBrokerPath(producer.getBrokerPath());
      copy.setDispatchAsync(producer.isDispatchAsync());
      copy.setWindowSize(producer.getWindowSize());
      return copy;
    }
    if (subject instanceof DestinationInfo) {
      DestinationInfo change = (DestinationInfo) subject;
      DestinationInfo copy = change.copy();
      copy.setDestination(naming.present(change.getDestination()));
      copy.setTimeout(change.getTimeout());
      return copy;
    }
    return subject;
  }

  /** A copy that has the whole body and every property. */
  static Message copyOf(Message message) throws IOException {
    Message copy = message.copy();
    // Another consumer's thread may just have encoded a text body, and the copy then has neither
    // form.
    if (copy.getContent() == null && message.getContent() != null) {
      copy = message.copy();
    }
    // ActiveMQ leaves this property of a dead letter out of a copy.
    Object expiration =
        message.getOriginalDestination() == null
            ? null
            : message.getProperty(Message.ORIGINAL_EXPIRATION);
    if (expiration != null) {
      copy.setProperty(Message.ORIGINAL_EXPIRATION, expiration);
    }
    return copy;
  }
}
