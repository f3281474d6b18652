package io.tenantry.activemq;

import io.tenantry.Action;
import io.tenantry.internal.Limit;
import io.tenantry.internal.Names;
import io.tenantry.internal.Native;
import io.tenantry.internal.Principal.Quota;
import io.tenantry.internal.Principal.Role;
import java.io.IOException;
import java.util.Collection;
import java.util.HashMap;
import java.util.Map;
import java.util.Optional;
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
  private static final Runnable NOTHING = () -> {};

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
  private final ClientIds clientIds;
  private final Schedule schedule;
  private final Map<String, Usage> tenants = new ConcurrentHashMap<>();

  /** Whose limit on destinations each name counts against. */
  private final Map<ActiveMQDestination, Usage> payers = new ConcurrentHashMap<>();

  /** Whose bytes each existing destination holds. */
  private final Map<ActiveMQDestination, Usage> owners = new ConcurrentHashMap<>();

  private final Usage quarantine;

  /** Stands for the owner of the destinations that belong to no tenant. It has no limits. */
  private final Usage nobody;

  Quotas(Broker broker, Guard guard, ClientIds clientIds) {
    this.broker = broker;
    this.guard = guard;
    this.clientIds = clientIds;
    this.schedule = new Schedule(broker.getBrokerService());
    this.quarantine = new Usage(guard, null);
    this.nobody = new Usage(guard, null);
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
              Usage owner = ownerOf(Client.members(durable.getActiveMQDestination())[0]);
              String holder = Native.holderTenant(guard.journal.holderOf(key));
              Usage usage = holder == null ? owner : usageOfTenant(holder);
              if (usage != nobody && !clientIds.belongsToBridge(key)) {
                usage.add(usage.subscriptions, key, null);
              }
              for (Destination topic : durable.getDestinations()) {
                // Asking makes a guest's subscription count against that guest.
                Optional.ofNullable(DurableDispatch.of(topic)).ifPresent(it -> it.isGuest(durable));
              }
            });
  }

  Collection<Usage> tenants() {
    return tenants.values();
  }

  void admitConnection(Client client) {
    if (client.isBoundBy(Quota.CONNECTIONS)) {
      Usage usage = usage(client);
      Limit limit = usage.limits().connections;
      if (!usage.add(usage.connections, client, limit)) {
        refuse(client, Action.WRITE, null, limit);
      }
    }
  }

  void releaseConnection(Client client) {
    if (client.isBoundBy(Quota.CONNECTIONS)) {
      Usage usage = usage(client);
      synchronized (usage) {
        usage.connections.remove(client);
      }
    }
  }

  void admitConsumer(Client client, ConnectionContext context, ConsumerInfo info) {
    if (!client.isBoundBy(Quota.SUBSCRIPTIONS) || Consumers.isImplicit(info)) {
      return;
    }
    Usage usage = usage(client);
    ActiveMQDestination wanted = info.getDestination();
    // Subscribing to an advisory topic creates it, and no other path counts advisory topics.
    if (AdvisorySupport.isAdvisoryTopic(wanted)
        && !wanted.isComposite()
        && !wanted.isPattern()
        && Deliveries.subjectOf(wanted) != null) {
      claimName(client, usage, wanted);
    }
    Object key =
        info.isDurable()
            ? new SubscriptionKey(context.getClientId(), info.getSubscriptionName())
            : info.getConsumerId();
    Limit limit = usage.limits().subscriptions;
    if (!usage.add(usage.subscriptions, key, limit)) {
      dropDeletedDurables(usage);
      if (!usage.add(usage.subscriptions, key, limit)) {
        refuse(client, Action.READ, wanted, limit);
      }
    }
  }

  /** ActiveMQ has ways to delete a durable subscription that no plugin sees. */
  void dropDeletedDurables(Usage usage) {
    synchronized (usage) {
      usage.subscriptions.removeIf(
          it -> it instanceof SubscriptionKey && !clientIds.durables().containsKey(it));
    }
    usage.asGuest.entrySet().removeIf(it -> clientIds.durables().get(it.getKey()) != it.getValue());
  }

  void releaseConsumer(Client client, ConsumerInfo info) {
    if (client.isBoundBy(Quota.SUBSCRIPTIONS)) {
      Usage usage = usage(client);
      synchronized (usage) {
        usage.subscriptions.remove(info.getConsumerId());
      }
    }
  }

  /** The tenant is the holder's, or null. */
  void releaseDurable(String tenant, SubscriptionKey key) {
    Usage usage = usageOfTenant(tenant);
    usage.asGuest.remove(key);
    synchronized (usage) {
      usage.subscriptions.remove(key);
    }
  }

  /**
   * Called before a command other than a send creates a destination. A bridge is not refused here,
   * since its demand adds no message and a refusal would close it.
   */
  void admitDestination(Client client, ActiveMQDestination single) {
    if (client.is(Role.BRIDGE) || payers.containsKey(single)) {
      return;
    }
    Usage owner = usage(client, single);
    // A guest that only reads must not use up the owner's destinations. It pays until someone
    // writes there.
    boolean onlyReads =
        client.is(Role.TENANT)
            && owner != nobody
            && owner != usage(client)
            && !client.decide(Action.WRITE, single).allowed;
    if (onlyReads) {
      moveName(client, usage(client), single);
    } else {
      claimName(client, owner, single);
    }
  }

  /** The rate counts against the sender, and all else against each destination's owner. */
  void admitMessage(Client client, Message message) throws IOException {
    ActiveMQDestination destination = message.getDestination();
    if (destination.isComposite()) {
      admitToEach(client, destination, message);
      return;
    }
    spend(client, destination);
    Usage usage = usage(client, destination);
    if (!destination.isTemporary()) {
      claimName(client, usage, destination);
    }
    if (countsBytes(usage)) {
      // A scheduled message is charged for its copies now, since they cannot be refused later.
      long size =
          schedule.delayMillis(message) > 0
              ? sizeWithCopies(client, message, destination)
              : message.getSize();
      charge(clearsRetained(usage, destination, message) ? null : client, usage, destination, size);
    }
  }

  /**
   * Charges for every member and every copy in advance, so that all of them get the message or none
   * does.
   */
  private void admitToEach(Client client, ActiveMQDestination composite, Message message) {
    Map<Usage, Long> totals = new HashMap<>();
    for (ActiveMQDestination member : composite.getCompositeDestinations()) {
      spend(client, member);
      Usage usage = usage(client, member);
      if (!member.isTemporary()) {
        claimName(client, usage, member);
      }
      if (countsBytes(usage)) {
        totals.merge(usage, sizeWithCopies(client, message, member), Long::sum);
      }
    }
    totals.forEach((usage, total) -> charge(client, usage, composite, total));
  }

  /** Charges for a message that the broker is about to send to a topic at a client's request. */
  void admitCopiesOf(Client client, Message message, ActiveMQDestination topic) {
    charge(client, usage(client, topic), topic, sizeWithCopies(client, message, topic));
  }

  private void spend(Client client, ActiveMQDestination single) {
    if (client.isBoundBy(Quota.RATE)) {
      Usage sender = usage(client);
      Limit rate = sender.limits().rate;
      if (rate != null && !sender.spend(rate)) {
        refuse(client, Action.WRITE, single, rate);
      }
      sender.sent.increment();
    }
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
    ActiveMQDestination single = message.getDestination();
    TransactionId transaction = message.getTransactionId();
    long delay = schedule.delayMillis(message);
    // A topic counts uncommitted messages as its own memory.
    if (delay == 0 && (transaction == null || single.isTopic())) {
      return NOTHING;
    }
    Usage usage = usage(client, single);
    if (!countsBytes(usage)) {
      return NOTHING;
    }
    long size = delay > 0 ? sizeWithCopies(client, message, single) : message.getSize();
    return () -> {
      if (!client.transactions.reserve(transaction, usage.bytes, size, delay) && delay > 0) {
        usage.bytes.reserveFor(size, delay);
      }
    };
  }

  boolean countsBytes(Usage usage) {
    return usage.limits().bytes != null;
  }

  /**
   * Counts bytes against a tenant, and refuses them at its limit. With a null client, as when the
   * broker itself sends, the bytes are counted and never refused.
   */
  void charge(Client client, Usage usage, ActiveMQDestination sentTo, long size) {
    Limit limit = usage.limits().bytes;
    if (limit == null) {
      return;
    }
    if (client == null || !client.isBoundBy(Quota.BYTES)) {
      usage.bytes.add(size);
    } else if (!usage.bytes.tryAdd(size, limit.maximum)) {
      refuse(client, Action.WRITE, sentTo, limit, client.is(Role.BRIDGE) && size > limit.maximum);
    }
  }

  void admitToQuarantine(Client bridge, Message message) {
    Limit limit = guard.settings.quarantine;
    if (!quarantine.bytes.tryAdd(message.getSize(), limit.maximum)) {
      refuse(bridge, Action.WRITE, QUARANTINE, limit, true);
    }
  }

  /** The destination is the broker's own queue or topic, with no filter around it. */
  void created(Destination destination) {
    ActiveMQDestination name = destination.getActiveMQDestination();
    Usage owner = name.equals(QUARANTINE) ? quarantine : ownerOf(name);
    Usage payer = payers.getOrDefault(name, owner);
    if (payer != nobody) {
      // An advisory topic has no owner, and goes with the tenant that subscribed to it.
      Usage holder = owner == nobody ? payer : owner;
      holder.destinations.put(name, destination);
      owners.put(name, holder);
      // A stand-in's destination has been counted at its own broker.
      if (!LinkNames.isLinkName(name)) {
        payer.add(payer.names, name, null);
        payers.put(name, payer);
      }
    }
  }

  void removed(ActiveMQDestination name) {
    releaseName(payers.remove(name), name);
    Usage owner = owners.remove(name);
    if (owner != null) {
      owner.destinations.remove(name);
    }
  }

  private static void releaseName(Usage payer, ActiveMQDestination name) {
    if (payer != null) {
      synchronized (payer) {
        payer.names.remove(name);
      }
    }
  }

  /**
   * Counts a destination that the client's command may create, unless this tenant already pays for
   * it.
   */
  private void claimName(Client client, Usage usage, ActiveMQDestination name) {
    if (usage != nobody && client.isBoundBy(Quota.DESTINATIONS) && needsName(usage, name)) {
      moveName(client, usage, name);
    }
  }

  /**
   * With no limit there is nothing to claim in advance, but a guest may have to be relieved of the
   * name.
   */
  private boolean needsName(Usage usage, ActiveMQDestination name) {
    if (usage.limits().destinations != null) {
      return payers.get(name) != usage;
    }
    return guard.hasPolicies() && payers.getOrDefault(name, usage) != usage;
  }

  private void moveName(Client client, Usage usage, ActiveMQDestination name) {
    Limit limit = usage.limits().destinations;
    if (usage.add(usage.names, name, limit)
        || dropUnused(usage) && usage.add(usage.names, name, limit)) {
      Usage before = payers.put(name, usage);
      releaseName(before == usage ? null : before, name);
    } else {
      refuse(client, Action.WRITE, name, limit);
    }
  }

  /** Frees the names that were claimed for a command that then failed. */
  private boolean dropUnused(Usage usage) {
    synchronized (usage) {
      return usage.names.removeIf(name -> !owners.containsKey(name) && payers.remove(name) != null);
    }
  }

  /** The tenant is null for a destination that has no owner. */
  Usage usageOfTenant(String tenant) {
    return tenant == null
        ? nobody
        : tenants.computeIfAbsent(tenant, unused -> new Usage(guard, tenant));
  }

  private Usage usage(Client client) {
    if (client.usage == null) {
      client.usage = usageOfTenant(client.who.tenant);
    }
    return client.usage;
  }

  private Usage usage(Client client, ActiveMQDestination single) {
    Client.Answers answers = client.answers(single);
    if (answers.usage == null) {
      answers.usage = ownerOf(single);
    }
    return answers.usage;
  }

  private Usage ownerOf(ActiveMQDestination single) {
    if (LinkNames.isLinkName(single)) {
      return usageOfTenant(LinkNames.tenantOf(single));
    }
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
