package io.tenantry.activemq;

import io.tenantry.internal.Limit;
import io.tenantry.internal.Limits;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.util.HashSet;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.atomic.LongAdder;
import org.apache.activemq.broker.region.Destination;
import org.apache.activemq.broker.region.DestinationStatistics;
import org.apache.activemq.broker.region.DurableTopicSubscription;
import org.apache.activemq.broker.region.Subscription;
import org.apache.activemq.command.ActiveMQDestination;
import org.apache.activemq.command.Message;
import org.apache.activemq.util.SubscriptionKey;

/**
 * What one tenant uses of the broker, and its limits. It is its own lock, and takes none of the
 * broker's locks while it holds that one.
 */
final class Usage {
  private static final long SECOND = 1_000_000_000;

  /** Null for the stand-ins that count what belongs to no tenant. */
  final String tenant;

  final Set<Client> connections = new HashSet<>();

  /** Consumer ids, and the keys of durable subscriptions, which count while offline too. */
  final Set<Object> subscriptions = new HashSet<>();

  /** The names of its destinations, and of those that are about to be created. */
  final Set<ActiveMQDestination> names = new HashSet<>();

  final Map<ActiveMQDestination, Destination> destinations = new ConcurrentHashMap<>();

  /** Its durable subscriptions to other tenants' topics. */
  final Map<SubscriptionKey, DurableTopicSubscription> asGuest = new ConcurrentHashMap<>();

  final StoredBytes bytes = new StoredBytes(this::measure);

  /** The messages that its clients have sent. */
  final LongAdder sent = new LongAdder();

  private final Guard guard;
  private volatile Limits limits = Limits.NONE;
  private volatile long limitsGeneration = -1;

  /** When the messages admitted so far would have been sent at the full rate. */
  private double spentUntil = System.nanoTime() - SECOND;

  Usage(Guard guard, String tenant) {
    this.guard = guard;
    this.tenant = tenant;
  }

  Limits limits() {
    if (tenant != null && limitsGeneration != guard.generation()) {
      readLimits();
    }
    return limits;
  }

  private synchronized void readLimits() {
    long generation = guard.generation();
    // Messages are not counted while there is no limit on them.
    if (limits.bytes == null) {
      bytes.forgetEstimate();
    }
    limits = guard.rules.limits(tenant);
    limitsGeneration = generation;
  }

  /**
   * Adds an item to one of this tenant's sets, unless that would pass a limit, which may be null.
   */
  synchronized <T> boolean add(Set<T> set, T item, Limit limit) {
    return set.contains(item) || (limit == null || set.size() < limit.maximum) && set.add(item);
  }

  /** Counts one message against the rate, which allows a burst of one second's worth. */
  synchronized boolean spend(Limit rate) {
    long now = System.nanoTime();
    double until = Math.max(spentUntil, now - SECOND) + (double) SECOND / rate.maximum;
    if (until > now + 1) {
      return false;
    }
    spentUntil = until;
    return true;
  }

  /** The bytes that its destinations and its subscriptions as a guest hold now. */
  long measure() {
    return destinations.values().stream().mapToLong(Usage::heldBy).sum()
        + asGuest.values().stream().mapToLong(Subscription::getPendingMessageSize).sum();
  }

  /** The bytes that one of the broker's own queues or topics holds for its owner. */
  static long heldBy(Destination destination) {
    Message retained = Internals.retainedBy(destination);
    try {
      return backlogOf(destination) + (retained == null ? 0 : retained.getSize());
    } catch (IOException unreadable) {
      throw new UncheckedIOException(unreadable);
    }
  }

  /**
   * Takes the largest of three views, since a backlog may be in memory, in the store or spooled to
   * disk.
   */
  private static long backlogOf(Destination destination) throws IOException {
    DurableDispatch durables = DurableDispatch.of(destination);
    if (durables != null && durables.hasGuests()) {
      return durables.heldForOwner();
    }
    DestinationStatistics statistics = destination.getDestinationStatistics();
    long queued =
        destination.getActiveMQDestination().isQueue()
            ? (long)
                (statistics.getMessages().getCount() * statistics.getMessageSize().getAverageSize())
            : 0;
    long stored =
        destination.getMessageStore() == null ? 0 : destination.getMessageStore().getMessageSize();
    return Math.max(destination.getMemoryUsage().getUsage(), Math.max(queued, stored));
  }
}
