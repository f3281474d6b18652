package io.tenantry.activemq;

import io.tenantry.internal.Names;
import io.tenantry.internal.Principal.Role;
import java.io.IOException;
import java.nio.charset.StandardCharsets;
import java.util.Objects;
import java.util.UUID;
import org.apache.activemq.broker.Broker;
import org.apache.activemq.broker.ConnectionContext;
import org.apache.activemq.broker.ConsumerBrokerExchange;
import org.apache.activemq.broker.ProducerBrokerExchange;
import org.apache.activemq.broker.region.BaseDestination;
import org.apache.activemq.broker.region.Destination;
import org.apache.activemq.broker.region.DurableTopicSubscription;
import org.apache.activemq.broker.region.MessageReference;
import org.apache.activemq.broker.region.Subscription;
import org.apache.activemq.command.ActiveMQDestination;
import org.apache.activemq.command.ConnectionId;
import org.apache.activemq.command.Message;
import org.apache.activemq.command.MessageAck;
import org.apache.activemq.command.MessageId;
import org.apache.activemq.command.ProducerId;
import org.apache.activemq.command.SessionId;
import org.apache.activemq.util.BrokerSupport;

/**
 * Keeps a tenant's dead letters with that tenant, those that a peer handed back included, and gives
 * each copy of a message its own.
 */
final class DeadLetterFilter extends ClientFilter {
  private static final String ORIGINAL_MESSAGE_ID = Names.CORE.originalMessageIdProperty;

  /** The subscription whose message this thread is turning into a dead letter. */
  private final ThreadLocal<Subscription> rejectedBy = new ThreadLocal<>();

  DeadLetterFilter(Broker next, Guard guard) {
    super(next, guard);
  }

  @Override
  public void acknowledge(ConsumerBrokerExchange exchange, MessageAck ack) throws Exception {
    if (HandBack.isRefusal(ack.getPoisonCause())) {
      HandBack.narrow(ack);
    }
    super.acknowledge(exchange, ack);
  }

  @Override
  public boolean sendToDeadLetterQueue(
      ConnectionContext context,
      MessageReference reference,
      Subscription subscription,
      Throwable cause) {
    if (guard.enforcing
        && reference != null
        && reference.getRegionDestination() instanceof BaseDestination) {
      TenantDeadLetterStrategy.install(
          (BaseDestination) reference.getRegionDestination(), guard.rules);
    }
    if (guard.enforcing && isGuestsOfTopic(reference, subscription)) {
      return false;
    }
    Client client = context == null ? null : guard.client(context);
    Client outerClient = guard.actingFor.get();
    Subscription outerSubscription = rejectedBy.get();
    guard.actingFor.set(client);
    rejectedBy.set(subscription);
    try {
      boolean handedBack = client != null && client.isNetworkBridge && HandBack.isRefusal(cause);
      return handedBack && HandBack.keep(next, guard.rules, reference.getMessage(), cause)
          || super.sendToDeadLetterQueue(context, reference, subscription, cause)
          || subscription != null && returnToDeadLetterQueue(reference.getMessage(), subscription);
    } finally {
      guard.actingFor.set(outerClient);
      rejectedBy.set(outerSubscription);
    }
  }

  /**
   * What a guest's subscription to a topic rejects is dropped, since a dead letter would count
   * against the owner.
   */
  private boolean isGuestsOfTopic(MessageReference reference, Subscription subscription) {
    DurableDispatch topic =
        reference == null || subscription == null
            ? null
            : DurableDispatch.of(reference.getRegionDestination());
    if (topic == null || !guard.hasPolicies()) {
      return false;
    }
    Client reader = guard.client(subscription.getContext());
    ActiveMQDestination name =
        ((Destination) reference.getRegionDestination()).getActiveMQDestination();
    return topic.isGuest(subscription)
        || reader != null
            && reader.is(Role.TENANT)
            && !reader.who.tenant.equals(reader.stampFor(name).tenant);
  }

  /**
   * ActiveMQ would discard a dead letter that is rejected again. It goes to the end of its queue
   * instead.
   */
  private boolean returnToDeadLetterQueue(Message rejected, Subscription subscription) {
    if (!guard.enforcing || !rejected.isPersistent() || rejected.isExpired()) {
      return false;
    }
    ActiveMQDestination queue = Deliveries.placeOf(rejected);
    if (!queue.isQueue() || !guard.rules.isDeadLetterQueue(queue.getPhysicalName())) {
      return false;
    }
    try {
      Message copy = rejected.copy();
      // The queue still holds the rejected message, under the old id.
      giveOwnId(copy, queue, subscription);
      // Resending records the message's destination as its original one.
      copy.setDestination(Objects.requireNonNullElse(rejected.getOriginalDestination(), queue));
      BrokerSupport.resendNoCopy(BrokerSupport.getConnectionContext(getRoot()).copy(), copy, queue);
      return true;
    } catch (Exception failure) {
      // The rejection fails, and the message stays where it is.
      throw new IllegalStateException("cannot return a dead letter to its queue", failure);
    }
  }

  @Override
  public void send(ProducerBrokerExchange exchange, Message message) throws Exception {
    Subscription subscription = rejectedBy.get();
    if (subscription != null && guard.enforcing && message.getDestination().isQueue()) {
      ActiveMQDestination source = Deliveries.placeOf(message);
      if (source.isTopic() || source.isTemporary()) {
        giveOwnId(message, source, subscription);
      }
    }
    super.send(exchange, message);
  }

  /**
   * A queue drops a second message with the same id, and the subscribers of one topic share a
   * dead-letter queue, as do a tenant's temporary destinations. The new id is the same whenever one
   * subscription rejects one message, so that a true duplicate is still dropped.
   */
  private static void giveOwnId(
      Message deadLetter, ActiveMQDestination source, Subscription subscription)
      throws IOException {
    Object subscriber =
        subscription instanceof DurableTopicSubscription
            ? ((DurableTopicSubscription) subscription).getSubscriptionKey()
            : subscription.getConsumerInfo().getConsumerId();
    giveOwnId(deadLetter, source + "\n" + subscriber);
  }

  /**
   * Gives a copy an id that follows from its old one and from what sets it apart from the other
   * copies.
   */
  static void giveOwnId(Message message, String distinction) throws IOException {
    MessageId original = message.getMessageId();
    String copy = original.getProducerId() + "\n" + distinction;
    ConnectionId connection =
        new ConnectionId("ID:" + UUID.nameUUIDFromBytes(copy.getBytes(StandardCharsets.UTF_8)));
    ProducerId producer = new ProducerId(new SessionId(connection, 1), 1);
    if (message.getProperty(ORIGINAL_MESSAGE_ID) == null) {
      message.setProperty(ORIGINAL_MESSAGE_ID, original.toString());
    }
    message.setMessageId(new MessageId(producer, original.getProducerSequenceId()));
  }
}
