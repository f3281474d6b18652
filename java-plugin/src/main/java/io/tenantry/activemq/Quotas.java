package io.tenantry.activemq;

import io.tenantry.Action;
import io.tenantry.internal.Limit;
import io.tenantry.internal.Names;
import io.tenantry.internal.Principal.Quota;
import io.tenantry.internal.Principal.Role;
import io.tenantry.internal.Settings;
import java.io.IOException;
import java.util.HashMap;
import java.util.HashSet;
import java.util.Map;
import java.util.Optional;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;
import org.apache.activemq.advisory.AdvisorySupport;
import org.apache.activemq.broker.Broker;
import org.apache.activemq.broker.ConnectionContext;
import org.apache.activemq.broker.region.Destination;
import org.apache.activemq.broker.region.policy.RetainedMessageSubscriptionRecoveryPolicy;
import org.apache.activemq.command.ActiveMQDestination;
import org.apache.activemq.command.ActiveMQQueue;
import org.apache.activemq.command.ConsumerInfo;
import org.apache.activemq.command.Message;
import org.apache.activemq.command.TransactionId;
import org.apache.activemq.util.SubscriptionKey;

/** Counts what each tenant uses, and refuses what is past a limit to the clients that it binds. */
final class Quotas {
  static final ActiveMQQueue QUARANTINE = new ActiveMQQueue(Names.CORE.quarantineQueue);
  private static final long SECOND = 1_000_000_000;
  private static final Runnable NOTHING = () -> {};

  /**
   * One tenant's use. It is its own lock, and takes none of the broker's locks while it holds that
   * one.
   */
  static final class Usage {
    final Set<Client> connections = new HashSet<>();

    /** Consumer ids, and the keys of durable subscriptions, which count while offline too. */
    final Set<Object> subscriptions = new HashSet<>();

    /** The names of its destinations, and of those that are about to be created. */
    final Set<ActiveMQDestination> names = new HashSet<>();

    final Map<ActiveMQDestination, Destination> destinations = new ConcurrentHashMap<>();
    final StoredBytes bytes = new StoredBytes(destinations.values());

    /** When the messages admitted so far would have been sent at the full rate. */
    double spentUntil = System.nanoTime() - SECOND;
  }

  /**
   * The cause of a refusal at a limit. The refusal itself is a plain SecurityException, because an
   * OpenWire client must have the class of the exception that it is sent.
   */
  private static final class OverLimit extends Exception {
    private static final long serialVersionUID = 1L;

    /** Whether a bridge should give up on the message, rather than offer it again later. */
    final boolean permanent;

    OverLimit(Limit limit, boolean permanent) {
      super(limit.refusal, null, false, false);
      this.permanent = permanent;
    }
  }

  private final Broker broker;
  private final Guard guard;
  private final Settings limits;
  private final ClientIds clientIds;
  private final Schedule schedule;
  private final Map<String, Usage> tenants = new ConcurrentHashMap<>();
  private final Map<ActiveMQDestination, Usage> owners = new ConcurrentHashMap<>();
  private final Usage quarantine = new Usage();

  /** Stands for the owner of the destinations that belong to no tenant. It is never charged. */
  private final Usage nobody = new Usage();

  Quotas(Broker broker, Guard guard, ClientIds clientIds) {
    this.broker = broker;
    this.guard = guard;
    this.limits = guard.settings;
    this.clientIds = clientIds;
    this.schedule = new Schedule(broker.getBrokerService());
  }

  static boolean isOverLimit(Exception refusal) {
    return refusal.getCause() instanceof OverLimit;
  }

  /** Whether the cause of a refusal says that waiting would not help a bridge's message. */
  static boolean canNeverPass(Throwable cause) {
    return cause instanceof OverLimit && ((OverLimit) cause).permanent;
  }

  /** Counts the durable subscriptions that the broker has found in its store. */
  void start() {
    clientIds
        .durables()
        .forEach(
            (key, durable) -> {
              Usage usage = ownerOf(Client.members(durable.getConsumerInfo().getDestination())[0]);
              if (usage != nobody && !ClientIds.belongsToBridge(key)) {
                add(usage, usage.subscriptions, key, Long.MAX_VALUE);
              }
            });
  }

  void admitConnection(Client client) {
    if (limits.connections != null && client.isBoundBy(Quota.CONNECTIONS)) {
      Usage usage = usage(client);
      if (!add(usage, usage.connections, client, limits.connections.maximum)) {
        refuse(client, Action.WRITE, null, limits.connections);
      }
    }
  }

  void releaseConnection(Client client) {
    if (limits.connections != null && client.isBoundBy(Quota.CONNECTIONS)) {
      Usage usage = usage(client);
      synchronized (usage) {
        usage.connections.remove(client);
      }
    }
  }

  void admitConsumer(Client client, ConnectionContext context, ConsumerInfo info) {
    if (!client.isBoundBy(Quota.SUBSCRIPTIONS)) {
      return;
    }
    ActiveMQDestination wanted = info.getDestination();
    // Subscribing to an advisory topic creates it, and no other path counts advisory topics.
    if (AdvisorySupport.isAdvisoryTopic(wanted)
        && !wanted.isComposite()
        && !wanted.isPattern()
        && Deliveries.subjectOf(wanted) != null) {
      claimName(client, usage(client), wanted);
    }
    // The JMS client opens this consumer by itself on every connection, so it is not counted.
    boolean implicit =
        wanted.equals(AdvisorySupport.TEMP_DESTINATION_COMPOSITE_ADVISORY_TOPIC)
            && info.getConsumerId().getSessionId() == -1
            && info.getConsumerId().getValue() == 1
            && !info.isDurable();
    if (limits.subscriptions != null && !implicit) {
      Usage usage = usage(client);
      Object key =
          info.isDurable()
              ? new SubscriptionKey(context.getClientId(), info.getSubscriptionName())
              : info.getConsumerId();
      if (!add(usage, usage.subscriptions, key, limits.subscriptions.maximum)) {
        synchronized (usage) {
          usage.subscriptions.removeIf(
              it -> it instanceof SubscriptionKey && !clientIds.durables().containsKey(it));
        }
        if (!add(usage, usage.subscriptions, key, limits.subscriptions.maximum)) {
          refuse(client, Action.READ, wanted, limits.subscriptions);
        }
      }
    }
  }

  void releaseConsumer(Client client, ConsumerInfo info) {
    if (limits.subscriptions != null && client.isBoundBy(Quota.SUBSCRIPTIONS)) {
      Usage usage = usage(client);
      synchronized (usage) {
        usage.subscriptions.remove(info.getConsumerId());
      }
    }
  }

  /**
   * Called before a command other than a send creates a destination. A bridge is not refused here,
   * since its demand adds no message and a refusal would close it.
   */
  void admitDestination(Client client, ActiveMQDestination single) {
    if (limits.destinations != null && !client.is(Role.BRIDGE)) {
      claimName(client, usage(client, single), single);
    }
  }

  void admitMessage(Client client, Message message) throws IOException {
    if (limits.rate == null && limits.bytes == null && limits.destinations == null) {
      return;
    }
    ActiveMQDestination destination = message.getDestination();
    for (ActiveMQDestination member : Client.members(destination)) {
      Usage usage = usage(client, member);
      if (limits.rate != null
          && client.isBoundBy(Quota.RATE)
          && !spend(usage == nobody ? usage(client) : usage)) {
        refuse(client, Action.WRITE, member, limits.rate);
      }
      if (!member.isTemporary()) {
        claimName(client, usage, member);
      }
    }
    if (limits.bytes != null) {
      admitBytes(client, destination, message);
    }
  }

  /**
   * A virtual topic's copies are usually charged as they are made. They are charged in advance
   * where it would then be too late to refuse: for a scheduled message, and for a composite
   * destination, whose members get the message all or none.
   */
  private void admitBytes(Client client, ActiveMQDestination destination, Message message)
      throws IOException {
    if (!destination.isComposite()) {
      Usage usage = usage(client, destination);
      long size =
          schedule.delayMillis(message) > 0
              ? sizeWithCopies(client, message, destination)
              : message.getSize();
      charge(clearsRetained(usage, destination, message) ? null : client, usage, destination, size);
      return;
    }
    Map<Usage, Long> totals = new HashMap<>();
    for (ActiveMQDestination member : destination.getCompositeDestinations()) {
      totals.merge(usage(client, member), sizeWithCopies(client, message, member), Long::sum);
    }
    totals.forEach((usage, total) -> charge(client, usage, destination, total));
  }

  /** The bytes that a message takes at a destination, or in all the queues that it feeds. */
  private long sizeWithCopies(Client client, Message message, ActiveMQDestination single) {
    Optional<ActiveMQQueue> queues =
        single.isTopic() ? client.consumerQueuesOf(single) : Optional.empty();
    return Math.max(1L, queues.map(it -> broker.getDestinations(it).size()).orElse(0))
        * message.getSize();
  }

  /** A tenant at its limit may still send the empty message that frees a retained one. */
  private static boolean clearsRetained(Usage usage, ActiveMQDestination single, Message message)
      throws IOException {
    return single.isTopic()
        && message.getContent() != null
        && message.getContent().getLength() == 0
        && Boolean.TRUE.equals(
            message.getProperty(RetainedMessageSubscriptionRecoveryPolicy.RETAIN_PROPERTY))
        && Internals.retainedBy(usage.destinations.get(single)) != null;
  }

  /**
   * What to run once the broker has accepted a message, so that it counts while it waits in a
   * transaction or in the scheduler, where no destination holds it.
   */
  Runnable reservationFor(Client client, Message message) throws IOException {
    if (limits.bytes == null) {
      return NOTHING;
    }
    ActiveMQDestination single = message.getDestination();
    TransactionId transaction = message.getTransactionId();
    long delay = schedule.delayMillis(message);
    // A topic counts uncommitted messages as its own memory.
    if (delay == 0 && (transaction == null || single.isTopic())) {
      return NOTHING;
    }
    Usage usage = usage(client, single);
    long size = delay > 0 ? sizeWithCopies(client, message, single) : message.getSize();
    return () -> {
      if (usage != nobody
          && !client.transactions.reserve(transaction, usage.bytes, size, delay)
          && delay > 0) {
        usage.bytes.reserveFor(size, delay);
      }
    };
  }

  boolean countsBytes(Usage usage) {
    return limits.bytes != null && usage != nobody;
  }

  /** Counts bytes against a tenant. The client is null if nobody could be told of a refusal. */
  void charge(Client client, Usage usage, ActiveMQDestination sentTo, long size) {
    if (!countsBytes(usage)) {
      return;
    }
    if (client == null || !client.isBoundBy(Quota.BYTES)) {
      usage.bytes.add(size);
    } else if (!usage.bytes.tryAdd(size, limits.bytes.maximum)) {
      refuse(
          client,
          Action.WRITE,
          sentTo,
          limits.bytes,
          client.is(Role.BRIDGE) && size > limits.bytes.maximum);
    }
  }

  void admitToQuarantine(Client bridge, Message message) {
    if (!quarantine.bytes.tryAdd(message.getSize(), limits.quarantine.maximum)) {
      refuse(bridge, Action.WRITE, QUARANTINE, limits.quarantine, true);
    }
  }

  /** The destination is the broker's own queue or topic, with no filter around it. */
  void created(Destination destination) {
    ActiveMQDestination name = destination.getActiveMQDestination();
    Usage usage = nobody;
    if (name.equals(QUARANTINE)) {
      usage = quarantine;
    } else if (limits.destinations != null || limits.bytes != null) {
      usage = owners.getOrDefault(name, ownerOf(name));
    }
    if (usage != nobody) {
      add(usage, usage.names, name, Long.MAX_VALUE);
      usage.destinations.put(name, destination);
      owners.put(name, usage);
    }
  }

  void removed(ActiveMQDestination name) {
    Usage usage = owners.remove(name);
    if (usage != null) {
      synchronized (usage) {
        usage.names.remove(name);
        usage.destinations.remove(name);
      }
    }
  }

  /** Counts a destination that the client's command is about to create, unless it exists. */
  private void claimName(Client client, Usage usage, ActiveMQDestination name) {
    if (limits.destinations == null
        || usage == nobody
        || !client.isBoundBy(Quota.DESTINATIONS)
        || owners.containsKey(name)) {
      return;
    }
    long maximum = limits.destinations.maximum;
    if (add(usage, usage.names, name, maximum)
        || dropUnused(usage) && add(usage, usage.names, name, maximum)) {
      owners.put(name, usage);
    } else {
      refuse(client, Action.WRITE, name, limits.destinations);
    }
  }

  /** Frees the names that were claimed for a command that then failed. */
  private boolean dropUnused(Usage usage) {
    synchronized (usage) {
      return usage.names.size() > usage.destinations.size()
          && usage.names.removeIf(
              name -> !usage.destinations.containsKey(name) && owners.remove(name) != null);
    }
  }

  private static <T> boolean add(Usage usage, Set<T> set, T item, long limit) {
    synchronized (usage) {
      return set.contains(item) || set.size() < limit && set.add(item);
    }
  }

  /** Counts one message against the rate, which allows a burst of one second's worth. */
  private boolean spend(Usage usage) {
    long now = System.nanoTime();
    synchronized (usage) {
      double until =
          Math.max(usage.spentUntil, now - SECOND) + (double) SECOND / limits.rate.maximum;
      if (until > now + 1) {
        return false;
      }
      usage.spentUntil = until;
      return true;
    }
  }

  /** The tenant is null for a destination that has no owner. */
  Usage usageOfTenant(String tenant) {
    return tenant == null ? nobody : tenants.computeIfAbsent(tenant, unused -> new Usage());
  }

  private Usage usage(Client client) {
    return usageOfTenant(client.who.tenant);
  }

  private Usage usage(Client client, ActiveMQDestination single) {
    Client.Answers answers = client.answers(single);
    if (answers.usage == null) {
      answers.usage = ownerOf(single);
    }
    return answers.usage;
  }

  private Usage ownerOf(ActiveMQDestination single) {
    if (single.isTemporary()) {
      Client creator = guard.creatorOf(single);
      return creator != null && creator.is(Role.TENANT) ? usage(creator) : nobody;
    }
    return usageOfTenant(guard.rules.owner(single.getPhysicalName()));
  }

  private void refuse(Client client, Action action, ActiveMQDestination what, Limit limit) {
    refuse(client, action, what, limit, false);
  }

  private void refuse(
      Client client, Action action, ActiveMQDestination what, Limit limit, boolean permanent) {
    String line = "LIMIT for " + client.identity() + " : " + limit.refusal;
    guard.report.denied(
        client, action, what == null ? null : Client.uri(what), limit.refusal, line);
    if (guard.enforcing) {
      throw new SecurityException(line, new OverLimit(limit, permanent));
    }
  }
}
