package io.tenantry.activemq;

import io.tenantry.internal.Rules;
import java.lang.ref.WeakReference;
import java.util.Collections;
import java.util.HashMap;
import java.util.Iterator;
import java.util.Map;
import java.util.Set;
import java.util.WeakHashMap;
import org.apache.activemq.broker.region.Destination;
import org.apache.activemq.command.CommandTypes;
import org.apache.activemq.command.Message;
import org.apache.activemq.command.MessageId;

/**
 * Keeps from an uplink, which is a bridge that speaks STOMP, the messages whose body it cannot
 * carry. They would arrive empty. For an uplink that has agreed to {@link Wrapping}, those are blob
 * messages alone.
 */
final class Uplinks {
  /** The messages that are held back in each queue. An entry goes when its queue does. */
  private final Map<Destination, Map<MessageId, WeakReference<Message>>> heldBack =
      new WeakHashMap<>();

  private final Set<Destination> reported = Collections.newSetFromMap(new WeakHashMap<>());

  private final Rules rules;

  Uplinks(Rules rules) {
    this.rules = rules;
  }

  static boolean canCarry(Client uplink, Message message) {
    byte type = message.getDataStructureType();
    if (uplink.wraps) {
      return type != CommandTypes.ACTIVEMQ_BLOB_MESSAGE;
    }
    return type == CommandTypes.ACTIVEMQ_TEXT_MESSAGE
        || type == CommandTypes.ACTIVEMQ_BYTES_MESSAGE
        || type == CommandTypes.ACTIVEMQ_MESSAGE;
  }

  /** The reason to give for a message that {@link #canCarry} turns down. */
  static String whyNotCarried(Message message) {
    return message.getDataStructureType() == CommandTypes.ACTIVEMQ_BLOB_MESSAGE
        ? "an uplink carries no blob messages; send the bytes, or consume this message at this"
            + " broker"
        : "this uplink carries only text and bytes messages; upgrade Tenantry at its broker, or"
            + " consume this message at this broker";
  }

  /**
   * Whether such a message stays in its queue for other consumers. If not, it is dispatched, and
   * {@link StompConnection} rejects it in the uplink's name, which makes it a dead letter.
   *
   * <p>A queue offers its consumers only one page of messages at a time, so what is held back may
   * take no more than half of that page, or of the queue's memory.
   */
  synchronized boolean holdsBack(Client uplink, Message message) {
    Destination place = (Destination) message.getRegionDestination();
    if (reported.add(place)) {
      Report.LOG.error(
          "Tenantry does not give {} a message on {}: {}",
          uplink.identity(),
          place.getActiveMQDestination(),
          whyNotCarried(message));
    }
    if (!place.getActiveMQDestination().isQueue()) {
      return false;
    }
    // A rejected dead letter returns to its queue, and would be offered again without end.
    if (rules.isDeadLetterQueue(place.getName())) {
      return true;
    }
    Map<MessageId, WeakReference<Message>> held =
        heldBack.computeIfAbsent(place, unused -> new HashMap<>());
    if (held.containsKey(message.getMessageId())) {
      return true;
    }
    long bytes = message.getSize();
    for (Iterator<WeakReference<Message>> all = held.values().iterator(); all.hasNext(); ) {
      Message earlier = all.next().get();
      // The queue gives up its reference to a message that another consumer has taken.
      if (earlier == null || earlier.getReferenceCount() == 0) {
        all.remove();
      } else {
        bytes += earlier.getSize();
      }
    }
    boolean fits =
        held.size() < place.getMaxPageSize() / 2 && bytes < place.getMemoryUsage().getLimit() / 2;
    if (fits) {
      held.put(message.getMessageId(), new WeakReference<>(message));
    }
    return fits;
  }
}
