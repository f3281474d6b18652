package io.tenantry.activemq;

import io.tenantry.Action;
import io.tenantry.internal.Principal.Role;
import io.tenantry.internal.Rules.Operation;
import java.io.IOException;
import java.util.ArrayList;
import java.util.List;
import java.util.stream.Collectors;
import java.util.stream.Stream;
import org.apache.activemq.broker.Broker;
import org.apache.activemq.broker.ConnectionContext;
import org.apache.activemq.broker.ProducerBrokerExchange;
import org.apache.activemq.broker.region.Destination;
import org.apache.activemq.command.ActiveMQDestination;
import org.apache.activemq.command.Message;
import org.apache.activemq.command.ProducerInfo;

/** Checks and stamps the messages that clients and bridges send. */
final class ProducerFilter extends ClientFilter {
  private static final String STOMP_REPLY_TO = "reply-to";

  private final ClientIds clientIds;
  private final Quotas quotas;
  private final Schedule schedule;
  private final Imports imports;

  /** Whether the broker has {@code populateJMSXUserID} on. */
  private final boolean brokerNamesSenders;

  ProducerFilter(Broker next, Guard guard, ClientIds clientIds, Quotas quotas) {
    super(next, guard);
    this.clientIds = clientIds;
    this.quotas = quotas;
    this.schedule = new Schedule(next.getBrokerService());
    this.imports = new Imports(this, guard, quotas, schedule);
    this.brokerNamesSenders = guard.enforcing && next.getBrokerService().isPopulateJMSXUserID();
  }

  @Override
  public void addProducer(ConnectionContext context, ProducerInfo info) throws Exception {
    Client client = restricted(context);
    if (client != null) {
      client.requireOwn(info.getProducerId().getConnectionId());
      if (info.getDestination() != null) {
        client.requireSend(info.getDestination());
      }
    }

    if (client != null && info.getDestination() != null && !info.getDestination().isTemporary()) {
      for (ActiveMQDestination member : Client.members(info.getDestination())) {
        quotas.admitDestination(client, member);
      }
    }
    // The broker now creates the destination. That needs no further right, since it may be a
    // guest's inbox, which the client may only answer to.
    Client outer = guard.actingFor.get();
    guard.actingFor.set(client == null || client.is(Role.BRIDGE) ? outer : client);
    try {
      super.addProducer(context, info);
    } finally {
      guard.actingFor.set(outer);
    }
  }

  @Override
  public void send(ProducerBrokerExchange exchange, Message message) throws Exception {
    Client client = client(exchange.getConnectionContext());
    Client outer = guard.actingFor.get();
    if (client == null || client == outer && !client.isLocal()) {
      sendForBroker(exchange, message);
      return;
    }
    guard.actingFor.set(client);
    try {
      if (client.protocol == Protocol.STOMP) {
        readBareReplyTo(client, message);
      }
      if (client.is(Role.BRIDGE)) {
        imports.receive(client, exchange, message);
      } else {
        sendForClient(client, exchange, message);
      }
    } finally {
      guard.actingFor.set(outer);
    }
  }

  /**
   * The STOMP adapter leaves a reply-to with no prefix such as "/queue/" as a property. A service
   * that answers to it reaches a queue of that name, so it is treated as that queue.
   */
  private void readBareReplyTo(Client client, Message message) throws IOException {
    Object bare = message.getProperty(STOMP_REPLY_TO);
    if (bare == null) {
      return;
    }
    ActiveMQDestination replyTo;
    try {
      replyTo = message.getReplyTo() == null ? readStompName(bare.toString()) : null;
    } catch (IllegalArgumentException unreadable) {
      // Audit mode refuses nothing.
      if (guard.enforcing) {
        throw unreadable;
      }
      return;
    }
    if (guard.enforcing) {
      // ActiveMQ caches a message's size, and counts properties only in their encoded form. A
      // change discards that form, so the size is computed first.
      message.getSize();
      message.removeProperty(STOMP_REPLY_TO);
      message.setReplyTo(replyTo == null ? message.getReplyTo() : client.naming().resolve(replyTo));
    } else if (replyTo != null) {
      client.require(Action.WRITE, replyTo);
    }
  }

  /** Reads a name as the STOMP adapter reads a destination header. A blank one gives null. */
  private static ActiveMQDestination readStompName(String text) {
    if (text.isBlank()) {
      return null;
    }
    String members =
        Stream.of(text.trim().split(","))
            .map(member -> member.replaceFirst("^/(queue|topic)/", "$1://"))
            .map(member -> member.contains("://") ? member : "queue://" + member)
            .collect(Collectors.joining(","));
    return ActiveMQDestination.createDestination(members, ActiveMQDestination.QUEUE_TYPE);
  }

  private void sendForClient(Client client, ProducerBrokerExchange exchange, Message message)
      throws Exception {
    if (!client.isLocal()) {
      check(client, message);
    }
    quotas.admitMessage(client, message);
    if (!guard.enforcing) {
      next.send(exchange, message);
    } else if (!message.getDestination().isComposite()) {
      stampAndDeliver(client, exchange, message);
    } else {
      for (Message copy : copyForEachMember(exchange, message)) {
        stampAndDeliver(client, exchange, copy);
      }
    }
  }

  /** Splits a message to a composite destination, since each member has its own stamp. */
  static List<Message> copyForEachMember(ProducerBrokerExchange exchange, Message message) {
    exchange.setMutable(true);
    List<Message> copies = new ArrayList<>();
    for (ActiveMQDestination member : message.getDestination().getCompositeDestinations()) {
      // A queue keeps one message of each id, and stalls on a second that is not persistent.
      if (member.isQueue() && copies.stream().anyMatch(it -> it.getDestination().equals(member))) {
        continue;
      }
      Message copy = message.copy();
      copy.setMemoryUsage(null);
      copy.setOriginalDestination(message.getDestination());
      copy.setDestination(member);
      copies.add(copy);
    }
    return copies;
  }

  private void check(Client client, Message message) throws IOException {
    client.requireOwn(message.getProducerId().getConnectionId());
    client.requireOwn(message.getMessageId().getProducerId().getConnectionId());
    long generation = guard.generation();
    client.requireSend(message.getDestination());
    if (message.getTransactionId() != null) {
      client.transactions.sent(message.getTransactionId(), message.getDestination(), generation);
    }
    if (message.getReplyTo() != null) {
      client.require(Action.WRITE, message.getReplyTo());
    }
    if (schedule.repeats(message)) {
      client.require(Operation.SCHEDULE_REPEATS, message.getDestination().getPhysicalName());
    }
    if (guard.enforcing) {
      // Only the broker may set these fields.
      message.setOriginalDestination(null);
      message.setOriginalTransactionId(null);
      message.setBrokerPath(null);
      message.setDataStructure(null);
      message.setTargetConsumerId(null);
      message.setRedeliveryCounter(0);
    }
  }

  private void stampAndDeliver(Client client, ProducerBrokerExchange exchange, Message message)
      throws Exception {
    String sender = client.isLocal() ? guard.ownIdentity : client.identity();
    client.stampFor(message.getDestination()).apply(message, sender, guard.properties);
    deliver(client, exchange, message);
  }

  /** Hands the broker a message for a single destination that has been checked and stamped. */
  void deliver(Client client, ProducerBrokerExchange exchange, Message message) throws Exception {
    // A producer with a destination keeps its first target, whatever later messages name. The name
    // that was checked must win.
    Destination remembered = exchange.getRegionDestination();
    if (remembered != null
        && !remembered.getActiveMQDestination().equals(message.getDestination())) {
      exchange.setMutable(true);
    }
    if (brokerNamesSenders) {
      Internals.setUserName(exchange.getConnectionContext(), message.getUserID());
    }
    // ActiveMQ's own time of arrival starts again when a message comes due or becomes a dead
    // letter.
    // A purge needs the first one, and this field is otherwise unused.
    boolean mayOutlast = message.isPersistent() || schedule.delayMillis(message) > 0;
    message.setArrival(mayOutlast ? System.currentTimeMillis() : 0);
    guard.replies.sent(client, message);
    if (message.isPersistent() && repeatsEarlierMember(message)) {
      DeadLetterFilter.giveOwnId(message, message.getDestination().toString());
    }
    Runnable reservation = quotas.reservationFor(client, message);
    next.send(exchange, message);
    reservation.run();
  }

  /**
   * Passes on what the broker itself sends, such as a dead letter or a message that an operator
   * moves. It keeps its sender, and is stamped and counted where it lands, but never refused.
   */
  private void sendForBroker(ProducerBrokerExchange exchange, Message message) throws Exception {
    ActiveMQDestination target = message.getDestination();
    if (guard.enforcing && !target.isTemporary() && !target.isComposite()) {
      String owner = guard.rules.owner(target.getPhysicalName());
      if (owner != null) {
        new Stamp(owner).applyToCopy(message);
        quotas.charge(null, quotas.usageOfTenant(owner), target, message.getSize());
      }
    }
    ConnectionContext shared = exchange.getConnectionContext();
    if (brokerNamesSenders && shared != null) {
      exchange.setConnectionContext(shared.copy());
      Internals.setUserName(exchange.getConnectionContext(), message.getUserID());
    }
    next.send(exchange, message);
  }

  /**
   * Whether this copy for a composite's member would reach a durable subscription that an earlier
   * member's copy reaches too. Under the same id, that subscription would drop it as a duplicate.
   */
  private boolean repeatsEarlierMember(Message copy) {
    ActiveMQDestination composite = copy.getOriginalDestination();
    ActiveMQDestination member = copy.getDestination();
    return composite != null
        && composite.isComposite()
        && copy.getBrokerPath() == null
        && Stream.of(composite.getCompositeDestinations())
            .takeWhile(it -> !it.equals(member))
            .anyMatch(earlier -> clientIds.shareDurable(earlier, member));
  }
}
