package io.tenantry.activemq;

import io.tenantry.internal.Names;
import io.tenantry.internal.Rules;
import java.util.Objects;
import org.apache.activemq.DestinationDoesNotExistException;
import org.apache.activemq.broker.Broker;
import org.apache.activemq.command.ActiveMQDestination;
import org.apache.activemq.command.ActiveMQQueue;
import org.apache.activemq.command.Message;
import org.apache.activemq.command.MessageAck;
import org.apache.activemq.util.BrokerSupport;

/**
 * Refuses one message of a bridge, which then stays up. The sending broker keeps the message as a
 * dead letter, where it counts towards its tenant's limits until that tenant's producers are
 * refused.
 */
final class HandBack {
  /**
   * The only error that leaves a network bridge up is a missing destination whose name starts with
   * "temp-". OpenWire carries just the class and the message of an exception, so this prefix is how
   * brokers of every release recognise a hand-back. It must never change.
   */
  private static final String MARK = "temp-refusal by Tenantry: ";

  private HandBack() {}

  /** What the receiving broker throws. */
  static Exception refusal(String reason) {
    return new DestinationDoesNotExistException(MARK + reason);
  }

  static boolean isRefusal(Throwable cause) {
    return cause instanceof DestinationDoesNotExistException && cause.getMessage().startsWith(MARK);
  }

  /**
   * Limits a bridge's poison acknowledgement to one message. It would otherwise cover all earlier
   * messages in flight.
   */
  static void narrow(MessageAck rejection) {
    rejection.setFirstMessageId(rejection.getLastMessageId());
  }

  /**
   * Stores a refused message at the sending broker, and says whether it did. ActiveMQ's own path
   * would discard one that has been a dead letter before.
   */
  static boolean keep(Broker broker, Rules rules, Message refused, Throwable cause) {
    ActiveMQDestination place = Deliveries.placeOf(refused);
    String queue =
        place.isTemporary()
            ? rules.temporaryDeadLetterQueue(Objects.toString(Stamp.tenantOf(refused), ""))
            : rules.handBackQueue(place.getPhysicalName());
    if (!refused.isPersistent() || queue == null) {
      return false;
    }
    try {
      Message copy = refused.copy();
      copy.setExpiration(0);
      copy.setProperty(
          Names.CORE.failureCauseProperty, cause.getMessage().substring(MARK.length()));
      BrokerSupport.resendNoCopy(
          BrokerSupport.getConnectionContext(broker.getRoot()).copy(),
          copy,
          new ActiveMQQueue(queue));
      return true;
    } catch (Exception failure) {
      // The bridge fails, and the message stays where it is.
      throw new IllegalStateException("cannot keep a message that a bridge handed back", failure);
    }
  }
}
