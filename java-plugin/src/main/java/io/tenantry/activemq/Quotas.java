package io.tenantry.activemq;

import io.tenantry.Action;
import io.tenantry.internal.Principal.Role;
import io.tenantry.internal.Settings;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.util.HashSet;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;
import org.apache.activemq.advisory.AdvisorySupport;
import org.apache.activemq.broker.ConnectionContext;
import org.apache.activemq.broker.region.Destination;
import org.apache.activemq.broker.region.DestinationStatistics;
import org.apache.activemq.command.ActiveMQDestination;
import org.apache.activemq.command.ConsumerInfo;
import org.apache.activemq.command.Message;
import org.apache.activemq.util.SubscriptionKey;

/**
 * Counts what each tenant uses, and refuses what is past a limit. Superusers and local clients are
 * never refused.
 */
final class Quotas {
  private static final long SECOND = 1_000_000_000;
  private static final long MEASURE_INTERVAL = SECOND / 20;

  /** One tenant's use. It is its own lock, and nothing of the broker's is locked under it. */
  static final class Usage {
    final Set<Client> connections = new HashSet<>();

    /** Consumer ids, and the keys of durable subscriptions, which count while offline too. */
    final Set<Object> subscriptions = new HashSet<>();

    final Set<ActiveMQDestination> names = new HashSet<>();
    final Map<ActiveMQDestination, Destination> destinations = new ConcurrentHashMap<>();

    /**
     * What was last measured, plus what has been admitted since. The first message has it measured.
     */
    long bytes = Long.MAX_VALUE / 2;

    long measuredAt;
    boolean wasFull;

    /** When the messages admitted so far would have been sent at the full rate. */
    double spentUntil = System.nanoTime() - SECOND;
  }

  private final Guard guard;
  private final Settings limits;
  private final ClientIds clientIds;
  private final Map<String, Usage> tenants = new ConcurrentHashMap<>();
  private final Map<ActiveMQDestination, Usage> owners = new ConcurrentHashMap<>();

  /** For the destinations of no tenant. It is never charged. */
  private final Usage nobody = new Usage();

  Quotas(Guard guard, ClientIds clientIds) {
    this.guard = guard;
    this.limits = guard.settings;
    this.clientIds = clientIds;
  }

  /** Counts what the store held. */
  void start() {
    clientIds
        .durables()
        .forEach(
            (key, durable) -> {
              Usage usage = ownerOf(Client.members(durable.getConsumerInfo().getDestination())[0]);
              if (usage != nobody && !ClientIds.isBridges(key)) {
                synchronized (usage) {
                  usage.subscriptions.add(key);
                }
              }
            });
  }

  void admitConnection(Client client) {
    if (limits.maxConnections > 0 && client.is(Role.TENANT)) {
      Usage usage = usage(client);
      if (!add(usage, usage.connections, client, limits.maxConnections)) {
        refuse(client, Action.WRITE, null, "tenant_max_connections", limits.maxConnections);
      }
    }
  }

  void releaseConnection(Client client) {
    if (limits.maxConnections > 0 && client.is(Role.TENANT)) {
      Usage usage = usage(client);
      synchronized (usage) {
        usage.connections.remove(client);
      }
    }
  }

  void admitConsumer(Client client, ConnectionContext context, ConsumerInfo info) {
    if (!client.is(Role.TENANT)) {
      return;
    }
    ActiveMQDestination wanted = info.getDestination();
    // Subscribing creates the topic, and the broker's own advisory topics are not counted
    // elsewhere.
    if (AdvisorySupport.isAdvisoryTopic(wanted)
        && !wanted.isComposite()
        && !wanted.isPattern()
        && Deliveries.subjectOf(wanted) != null) {
      reserve(client, usage(client), wanted);
    }
    // The JMS client opens this one by itself, in a session of its own.
    boolean implicit =
        wanted.equals(AdvisorySupport.TEMP_DESTINATION_COMPOSITE_ADVISORY_TOPIC)
            && info.getConsumerId().getSessionId() == -1
            && info.getConsumerId().getValue() == 1
            && !info.isDurable();
    if (limits.maxSubscriptions > 0 && !implicit) {
      Usage usage = usage(client);
      Object key =
          info.isDurable()
              ? new SubscriptionKey(context.getClientId(), info.getSubscriptionName())
              : info.getConsumerId();
      if (!add(usage, usage.subscriptions, key, limits.maxSubscriptions)) {
        synchronized (usage) {
          usage.subscriptions.removeIf(
              it -> it instanceof SubscriptionKey && !clientIds.durables().containsKey(it));
        }
        if (!add(usage, usage.subscriptions, key, limits.maxSubscriptions)) {
          refuse(client, Action.READ, wanted, "tenant_max_subscriptions", limits.maxSubscriptions);
        }
      }
    }
  }

  void releaseConsumer(Client client, ConsumerInfo info) {
    if (limits.maxSubscriptions > 0 && client.is(Role.TENANT)) {
      Usage usage = usage(client);
      synchronized (usage) {
        usage.subscriptions.remove(info.getConsumerId());
      }
    }
  }

  /**
   * Called before a client's command creates a destination. A bridge's demand may always create
   * one.
   */
  void admitDestination(Client client, ActiveMQDestination single) {
    if (limits.maxDestinations > 0 && client.is(Role.TENANT)) {
      reserve(client, usage(client, single), single);
    }
  }

  void admitMessage(Client client, Message message) {
    boolean tenant = client.is(Role.TENANT);
    if (limits.maxRate + limits.maxBytes + limits.maxDestinations == 0
        || !tenant && !client.is(Role.BRIDGE)) {
      return;
    }
    for (ActiveMQDestination member : Client.members(message.getDestination())) {
      Usage usage = usage(client, member);

      // The rate is charged where a message enters the mesh.
      if (tenant && limits.maxRate > 0 && !spend(usage == nobody ? usage(client) : usage)) {
        refuse(client, Action.WRITE, member, "tenant_max_rate", limits.maxRate);
      }
      if (usage != nobody && limits.maxBytes > 0 && !hold(usage, message.getSize())) {
        refuse(client, Action.WRITE, member, "tenant_max_bytes", limits.maxBytes);
      }
      if (!member.isTemporary()) {
        reserve(client, usage, member);
      }
    }
  }

  void created(Destination destination) {
    ActiveMQDestination name = destination.getActiveMQDestination();
    Usage usage =
        limits.maxDestinations + limits.maxBytes == 0
            ? nobody
            : owners.getOrDefault(name, ownerOf(name));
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

  private void reserve(Client client, Usage usage, ActiveMQDestination name) {
    if (limits.maxDestinations == 0 || usage == nobody || owners.containsKey(name)) {
      return;
    }
    if (add(usage, usage.names, name, limits.maxDestinations)
        || dropUnused(usage) && add(usage, usage.names, name, limits.maxDestinations)) {
      owners.put(name, usage);
    } else {
      refuse(client, Action.WRITE, name, "tenant_max_destinations", limits.maxDestinations);
    }
  }

  /** Frees the names that were reserved for a command that then failed. */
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

  /** Allows a burst of one second's worth. */
  private boolean spend(Usage usage) {
    long now = System.nanoTime();
    synchronized (usage) {
      double until = Math.max(usage.spentUntil, now - SECOND) + (double) SECOND / limits.maxRate;
      if (until > now + 1) {
        return false;
      }
      usage.spentUntil = until;
      return true;
    }
  }

  /** Measures only when the running total says that the limit is reached, and then not often. */
  private boolean hold(Usage usage, int size) {
    long now = System.nanoTime();
    long before;
    synchronized (usage) {
      if (usage.bytes + size <= limits.maxBytes) {
        usage.bytes += size;
        return true;
      }
      if (now - usage.measuredAt < MEASURE_INTERVAL && usage.wasFull) {
        return false;
      }
      before = usage.bytes;
    }
    long held = usage.destinations.values().stream().mapToLong(Quotas::held).sum();
    synchronized (usage) {
      usage.bytes = held + Math.max(0, usage.bytes - before);
      usage.measuredAt = now;
      usage.wasFull = usage.bytes + size > limits.maxBytes;
      usage.bytes += usage.wasFull ? 0 : size;
      return !usage.wasFull;
    }
  }

  /**
   * The largest of three views, since a backlog may be in memory, in the store or spooled to disk.
   */
  private static long held(Destination destination) {
    DestinationStatistics statistics = destination.getDestinationStatistics();
    long queued =
        destination.getActiveMQDestination().isQueue()
            ? (long)
                (statistics.getMessages().getCount() * statistics.getMessageSize().getAverageSize())
            : 0;
    try {
      long stored =
          destination.getMessageStore() == null
              ? 0
              : destination.getMessageStore().getMessageSize();
      return Math.max(destination.getMemoryUsage().getUsage(), Math.max(queued, stored));
    } catch (IOException unreadable) {
      throw new UncheckedIOException(unreadable);
    }
  }

  private Usage usage(Client client) {
    return tenants.computeIfAbsent(client.who.tenant(), unused -> new Usage());
  }

  private Usage usage(Client client, ActiveMQDestination single) {
    Client.Known known = client.known(single);
    if (known.usage == null) {
      known.usage = ownerOf(single);
    }
    return known.usage;
  }

  private Usage ownerOf(ActiveMQDestination single) {
    if (single.isTemporary()) {
      Client creator = guard.creatorOf(single);
      return creator != null && creator.is(Role.TENANT) ? usage(creator) : nobody;
    }
    String tenant = guard.rules.owner(single.getPhysicalName());
    return tenant == null ? nobody : tenants.computeIfAbsent(tenant, unused -> new Usage());
  }

  private void refuse(
      Client client, Action action, ActiveMQDestination what, String setting, long limit) {
    String reason = "the tenant is at its limit, " + setting + "=" + limit;
    String line = "LIMIT for " + client.identity() + " : " + reason;
    guard.report.denied(client, action, what == null ? null : Client.uri(what), reason, line);
    if (guard.enforcing) {
      throw new SecurityException(line);
    }
  }
}
