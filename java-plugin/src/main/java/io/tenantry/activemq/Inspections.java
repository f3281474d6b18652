package io.tenantry.activemq;

import io.tenantry.Action;
import io.tenantry.internal.InspectionRequest;
import io.tenantry.internal.Names;
import io.tenantry.internal.Native;
import io.tenantry.internal.Principal.Role;
import io.tenantry.internal.Verdict;
import java.util.ArrayList;
import java.util.Comparator;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.stream.Collectors;
import org.apache.activemq.ScheduledMessage;
import org.apache.activemq.broker.Broker;
import org.apache.activemq.broker.ProducerBrokerExchange;
import org.apache.activemq.broker.region.Destination;
import org.apache.activemq.broker.region.DestinationFilter;
import org.apache.activemq.broker.region.MessageReference;
import org.apache.activemq.broker.region.MessageReferenceFilter;
import org.apache.activemq.broker.region.Queue;
import org.apache.activemq.broker.region.QueueMessageReference;
import org.apache.activemq.command.ActiveMQDestination;
import org.apache.activemq.command.ActiveMQQueue;
import org.apache.activemq.command.ActiveMQTextMessage;
import org.apache.activemq.command.ConsumerId;
import org.apache.activemq.command.ConsumerInfo;
import org.apache.activemq.command.Message;
import org.apache.activemq.command.MessageDispatch;
import org.apache.activemq.command.MessageId;
import org.apache.activemq.command.ProducerInfo;
import org.apache.activemq.state.ProducerState;
import org.apache.activemq.util.BrokerSupport;

/**
 * Answers the requests to look inside the broker, which a STOMP client makes by subscribing to a
 * topic that does not exist. The core's denials hold for them in audit mode too.
 */
final class Inspections {
  private static final int MAX_OPEN = 1024;
  private static final int ROWS_PER_MESSAGE = 500;

  /** What ActiveMQ and the plugin write on a message as it becomes a dead letter. */
  private static final List<String> DEAD_LETTER_NOTES =
      List.of(
          Names.CORE.failureCauseProperty,
          Names.CORE.originalExpirationProperty,
          Names.CORE.originalMessageIdProperty,
          "originalDeliveryMode",
          "redeliveryDelay",
          ScheduledMessage.AMQ_SCHEDULED_ID);

  /** The broker behind the plugin's own filters. */
  private final Broker broker;

  private final Guard guard;
  private final Quotas quotas;

  Inspections(Broker broker, Guard guard, Quotas quotas) {
    this.broker = broker;
    this.guard = guard;
    this.quotas = quotas;
  }

  /** Carries out the request that a subscription makes. Returns false if it is an ordinary one. */
  boolean handle(Client client, ConsumerInfo consumer) throws Exception {
    ActiveMQDestination topic = consumer.getDestination();
    if (client.protocol != Protocol.STOMP
        || client.who == null
        || !topic.isTopic()
        || topic.isTemporary()) {
      return false;
    }
    InspectionRequest request = Native.inspectionRequest(topic.getPhysicalName());
    if (request == null) {
      return false;
    }
    if (client.consumers.inspections.size() >= MAX_OPEN) {
      throw new SecurityException(
          "this connection has " + MAX_OPEN + " answered requests; unsubscribe from them");
    }
    List<String> rows = answer(client, request);
    List<MessageDispatch> answer = new ArrayList<>();
    for (int from = 0; from < rows.size(); from += ROWS_PER_MESSAGE) {
      answer.add(
          messageFor(consumer, rows.subList(from, Math.min(rows.size(), from + ROWS_PER_MESSAGE))));
    }
    answer.add(messageFor(consumer, List.of()));
    client.consumers.inspections.put(consumer.getConsumerId(), answer);
    // The adapter holds the prefetch at 0 until it has sent the receipt, which must come first.
    if (consumer.getPrefetchSize() > 0) {
      sendAnswer(client, consumer.getConsumerId());
    }
    return true;
  }

  static void sendAnswer(Client client, ConsumerId id) {
    List<MessageDispatch> answer = client.consumers.inspections.replace(id, List.of());
    if (answer != null) {
      answer.forEach(client.connection::dispatchAsync);
    }
  }

  private static MessageDispatch messageFor(ConsumerInfo consumer, List<String> rows)
      throws Exception {
    ActiveMQTextMessage message = new ActiveMQTextMessage();
    message.setProperty("content-type", "application/json");
    message.setText("[" + String.join(",", rows) + "]");
    return new OwnDispatch(consumer.getConsumerId(), consumer.getDestination(), message);
  }

  private List<String> answer(Client client, InspectionRequest request) throws Exception {
    switch (request.kind) {
      case QUEUES:
        return queues(client);
      case CONNECTIONS:
        return connections(client);
      case PURGE:
        return List.of(purge(client, request.queue));
      case REPLAY:
        return List.of(replay(client, request.queue));
      default:
        throw new IllegalStateException("unknown request");
    }
  }

  private void require(Client client, Verdict verdict, Action action, String what) {
    guard.report.decided(client, verdict, action, what);
    if (!verdict.allowed) {
      throw new SecurityException(verdict.line);
    }
  }

  /** The broker's own queue of that name, with no filter around it, or null. */
  private Queue queue(String name) {
    ActiveMQQueue wanted = new ActiveMQQueue(name);
    return unwrapped(broker.getDestinationMap(wanted).get(wanted));
  }

  private static Queue unwrapped(Destination queue) {
    return queue instanceof DestinationFilter
        ? ((DestinationFilter) queue).getAdaptor(Queue.class)
        : (Queue) queue;
  }

  private List<String> queues(Client client) {
    if (client.is(Role.BRIDGE)) {
      require(client, guard.rules.decideConnections(client.who, null), Action.READ, null);
    }
    return broker.getDestinationMap(new ActiveMQQueue(">")).values().stream()
        .filter(queue -> guard.rules.decideList(client.who, queue.getName()).allowed)
        .sorted(Comparator.comparing(Destination::getName))
        .map(Inspections::unwrapped)
        .map(
            queue ->
                Native.queueRow(
                    queue.getName(),
                    queue.getDestinationStatistics().getMessages().getCount(),
                    Usage.heldBy(queue),
                    queue.getConsumers().size()))
        .collect(Collectors.toList());
  }

  private List<String> connections(Client client) {
    require(client, guard.rules.decideConnections(client.who, null), Action.READ, null);
    return guard.clients().stream()
        .filter(
            other ->
                other.who != null
                    && !other.isLocal()
                    && guard.rules.decideConnections(client.who, other.who).allowed)
        .sorted(Comparator.comparing(Client::identity))
        .map(
            other ->
                Native.connectionRow(
                    other.identity(),
                    Objects.toString(other.remote, "").replaceFirst("^[a-z+]+://", ""),
                    other.givenClientId,
                    other.consumers.open.values().stream()
                        .filter(it -> !Consumers.isImplicit(it))
                        .count()))
        .collect(Collectors.toList());
  }

  /**
   * A message that a consumer has been given, and has not yet settled, is left to that consumer.
   */
  private static boolean isWaiting(MessageReference message) {
    return !((QueueMessageReference) message).isDropped()
        && ((QueueMessageReference) message).getLockOwner() == null;
  }

  /** Takes no more messages than the queue has now, so that it ends even while others arrive. */
  private static int remove(Queue queue, MessageReferenceFilter filter) throws Exception {
    long count = queue == null ? 0 : queue.getDestinationStatistics().getMessages().getCount();
    return count <= 0
        ? 0
        : queue.removeMatchingMessages(filter, (int) Math.min(count, Integer.MAX_VALUE));
  }

  private String purge(Client client, String name) throws Exception {
    require(client, guard.rules.decidePurge(client.who, name), Action.DELETE, "queue://" + name);
    int dropped = remove(queue(name), (context, message) -> isWaiting(message));
    guard.report.changed(client, "purge", "queue://" + name, dropped + " messages");
    return Native.movedRow(dropped, 0, null);
  }

  private String replay(Client client, String name) throws Exception {
    require(
        client, guard.rules.decideReplay(client.who, name, null), Action.DELETE, "queue://" + name);
    long started = System.currentTimeMillis();
    Map<MessageId, String> left = new LinkedHashMap<>();
    int moved =
        remove(
            queue(name),
            (context, letter) -> {
              // A message that is rejected again during the replay comes back to this queue, and
              // must stay.
              if (!isWaiting(letter)
                  || letter.getMessage().getBrokerInTime() > started
                  || left.containsKey(letter.getMessageId())) {
                return false;
              }
              String refusal = sendBack(client, name, letter.getMessage());
              if (refusal != null) {
                left.put(letter.getMessageId(), refusal);
              }
              return refusal == null;
            });
    guard.report.changed(client, "replay", "queue://" + name, moved + " messages");
    return Native.movedRow(moved, left.size(), left.values().stream().findFirst().orElse(null));
  }

  /** Returns why a dead letter stays where it is, or null once it has been sent. */
  private String sendBack(Client client, String queue, Message letter) {
    ActiveMQDestination target = letter.getOriginalDestination();
    if (target == null) {
      return "the message was sent straight to this queue, so it has nowhere to go back to";
    }
    Verdict verdict = guard.rules.decideReplay(client.who, queue, Client.uri(target));
    if (!verdict.allowed) {
      guard.report.decided(client, verdict, Action.WRITE, Client.uri(target));
      return verdict.reason;
    }
    try {
      // A queue gains only what this one loses. A topic may make many copies.
      if (target.isTopic()) {
        quotas.admitCopiesOf(client, letter, target);
      }
      Message copy = letter.copy();
      for (String note : DEAD_LETTER_NOTES) {
        copy.removeProperty(note);
      }
      Schedule.cancel(copy);
      copy.setMessageId(OwnDispatch.newMessageId());
      copy.setOriginalDestination(null);
      copy.setOriginalTransactionId(null);
      copy.setTransactionId(null);
      copy.setDestination(target);
      copy.setRedeliveryCounter(0);
      copy.setExpiration(0);
      copy.setMemoryUsage(null);
      // The dead letter is removed next, so the copy must be on disk first.
      copy.setResponseRequired(true);
      ProducerBrokerExchange exchange = new ProducerBrokerExchange();
      exchange.setProducerState(new ProducerState(new ProducerInfo()));
      exchange.setConnectionContext(BrokerSupport.getConnectionContext(broker.getRoot()).copy());
      exchange.getConnectionContext().setProducerFlowControl(false);
      broker.getRoot().send(exchange, copy);
      return null;
    } catch (Exception refusal) {
      return Objects.toString(refusal.getMessage(), "the broker could not store the message");
    }
  }
}
