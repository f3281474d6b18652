package io.tenantry.activemq;

import io.tenantry.Action;
import io.tenantry.internal.Principal.Role;
import io.tenantry.internal.Rules;
import io.tenantry.internal.Rules.CopyKind;
import org.apache.activemq.advisory.AdvisorySupport;
import org.apache.activemq.broker.ConnectionContext;
import org.apache.activemq.broker.region.Destination;
import org.apache.activemq.command.ActiveMQDestination;
import org.apache.activemq.command.ConnectionId;
import org.apache.activemq.command.ConnectionInfo;
import org.apache.activemq.command.ConsumerInfo;
import org.apache.activemq.command.DataStructure;
import org.apache.activemq.command.DestinationInfo;
import org.apache.activemq.command.Message;
import org.apache.activemq.command.ProducerInfo;
import org.apache.activemq.command.RemoveInfo;
import org.apache.activemq.security.MessageAuthorizationPolicy;

/**
 * Judges each message on its way to one client, so that no wildcard or advisory reaches past its
 * rights.
 */
final class Deliveries implements MessageAuthorizationPolicy {
  /** What stands for a comma in the name of an advisory topic. */
  private static final String COMMA = "&sbquo;";

  private final Guard guard;
  private final Rules rules;
  private final Client client;

  /** The operator's own policy, or null. */
  private final MessageAuthorizationPolicy next;

  Deliveries(Guard guard, Client client, MessageAuthorizationPolicy next) {
    this.guard = guard;
    this.rules = guard.rules;
    this.client = client;
    this.next = next;
  }

  /**
   * The destination that holds a message, which after a forward may differ from where it was sent.
   */
  static ActiveMQDestination placeOf(Message message) {
    Object place = message.getRegionDestination();
    return place instanceof Destination
        ? ((Destination) place).getActiveMQDestination()
        : message.getDestination();
  }

  /**
   * The destination that a topic such as {@code ActiveMQ.Advisory.Consumer.Queue.x} is about, or
   * null.
   */
  static ActiveMQDestination subjectOf(ActiveMQDestination topic) {
    String[] parts = topic.getPhysicalName().split("\\.", 5);
    if (parts.length < 5 || parts[4].isBlank() || !parts[3].matches("Queue|Topic")) {
      return null;
    }
    String type = parts[3].equals("Queue") ? "queue://" : "topic://";
    return ActiveMQDestination.createDestination(
        type + parts[4].replace(COMMA, ","), ActiveMQDestination.QUEUE_TYPE);
  }

  @Override
  public boolean isAllowedToConsume(ConnectionContext context, Message message) {
    try {
      ActiveMQDestination place = placeOf(message);
      boolean allowed =
          AdvisorySupport.isAdvisoryTopic(place)
              ? maySee(place, message.getDataStructure())
              : client.decide(Action.READ, place).allowed
                  && client.wouldForward(place)
                  && belongsAt(place, message);
      return allowed
          && (next == null || next.isAllowedToConsume(context, message))
          && (!client.isUplink()
              || Uplinks.canCarry(client, message)
              || !guard.uplinks.holdsBack(client, message));
    } catch (RuntimeException fault) {
      Report.LOG.debug("Tenantry withheld a message from {}", client.identity(), fault);
      return false;
    }
  }

  /** Checks the two kinds of message that reach a destination with no check on the way. */
  private boolean belongsAt(ActiveMQDestination place, Message message) {
    if (place.isTemporary()) {
      // A delayed message may come due after another tenant's connection has taken the name.
      String tenant = Stamp.tenantOf(message);
      return tenant == null || tenant.equals(client.stampFor(place).tenant);
    }
    // While a queue's first consumer subscribes, ActiveMQ hands it what a virtual topic has
    // retained.
    ActiveMQDestination source = message.getOriginalDestination();
    if (source == null
        || !source.isTopic()
        || !place.isQueue()
        || client.subscribingThread != Thread.currentThread()) {
      return true;
    }
    // A copy that the queue has stored was decided when it arrived, and has the queue's stamp.
    String queue = place.getPhysicalName();
    return client.stampFor(place).tenant.equals(Stamp.tenantOf(message))
        || rules.decideCopy(source.getPhysicalName(), queue, CopyKind.VIRTUAL_TOPIC, queue).allowed;
  }

  private boolean maySee(ActiveMQDestination topic, DataStructure about) {
    DataStructure subject =
        about instanceof RemoveInfo ? ((RemoveInfo) about).getObjectId() : about;
    if (subject instanceof ConnectionInfo) {
      subject = ((ConnectionInfo) subject).getConnectionId();
    }
    if (subject instanceof ConnectionId) {
      return maySee(guard.client(((ConnectionId) subject).getValue()));
    }
    if (subject instanceof ConsumerInfo) {
      return maySee(((ConsumerInfo) subject).getDestination(), false);
    }
    if (subject instanceof ProducerInfo) {
      return maySee(((ProducerInfo) subject).getDestination(), false);
    }
    if (subject instanceof DestinationInfo) {
      DestinationInfo info = (DestinationInfo) subject;
      return client.is(Role.BRIDGE) && info.getDestination().isTemporary()
          ? guard.linkNames.announces(client, info)
          : maySee(info.getDestination(), false);
    }
    // A NoConsumer advisory, which has no subject, is the message itself.
    return maySee(subjectOf(topic), subject == null || subject instanceof Message);
  }

  private boolean maySee(ActiveMQDestination subject, boolean message) {
    if (subject == null) {
      return false;
    }
    if (LinkNames.isLinkName(subject)) {
      return !message && client.is(Role.TENANT) && client.decide(Action.WRITE, subject).allowed;
    }
    return subject.isTemporary()
        ? !message && !subject.isComposite() && maySeeTemporaryOf(guard.creatorOf(subject))
        : rules.maySee(client.who, subject.isTopic(), subject.getPhysicalName(), message);
  }

  private boolean maySeeTemporaryOf(Client creator) {
    return creator != null && rules.maySeeTemporaryOf(client.who, creator.who);
  }

  private boolean maySee(Client other) {
    return other != null && rules.maySee(client.who, other.who);
  }
}
