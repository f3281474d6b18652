package io.tenantry.activemq;

import java.io.IOException;
import java.io.UncheckedIOException;
import java.util.Collection;
import java.util.TreeMap;
import org.apache.activemq.broker.region.Destination;
import org.apache.activemq.broker.region.DestinationStatistics;
import org.apache.activemq.command.Message;

/**
 * Estimates the bytes that a set of destinations holds. It is its own lock, and takes none of the
 * broker's locks while it holds that one.
 *
 * <p>Consumers are not watched. The estimate grows with each message, and the destinations are
 * measured only when it reaches the limit.
 */
final class StoredBytes {
  private static final long MEASURE_INTERVAL_NANOS = 50_000_000;

  /**
   * Keeps a reservation a little past its time, since the scheduler looks for due jobs twice a
   * second.
   */
  private static final long SCHEDULER_LAG_MILLIS = 1000;

  private final Collection<Destination> destinations;

  /**
   * The last measurement plus what has been added since. It starts high, to force a measurement.
   */
  private long estimate = Long.MAX_VALUE / 2;

  /**
   * Bytes that a measurement would miss: uncommitted and scheduled messages, and copies being made.
   */
  private long reserved;

  /** The part of {@link #reserved} that lapses by itself, by the time at which it does. */
  private final TreeMap<Long, Long> reservedUntil = new TreeMap<>();

  private long measuredAt;
  private boolean wasFull;

  /** The collection is a live view. */
  StoredBytes(Collection<Destination> destinations) {
    this.destinations = destinations;
  }

  /** Counts bytes that cannot be refused. */
  synchronized void add(long size) {
    estimate += size;
  }

  /** Counts the bytes and returns true, unless they would pass the limit. */
  boolean tryAdd(long size, long limit) {
    long now = System.nanoTime();
    long before;
    long reservedBefore;
    synchronized (this) {
      if (estimate + size <= limit) {
        estimate += size;
        return true;
      }
      if (wasFull && now - measuredAt < MEASURE_INTERVAL_NANOS) {
        return false;
      }
      before = estimate;
      releaseLapsed();
      reservedBefore = reserved;
    }
    long held = destinations.stream().mapToLong(StoredBytes::heldBy).sum();
    synchronized (this) {
      estimate = held + reservedBefore + Math.max(0, estimate - before);
      measuredAt = now;
      wasFull = estimate + size > limit;
      estimate += wasFull ? 0 : size;
      return !wasFull;
    }
  }

  /** Keeps bytes that have been added in the estimate until {@link #release}. */
  synchronized void reserve(long size) {
    reserved += size;
  }

  synchronized void release(long size) {
    reserved -= size;
  }

  /** Keeps a scheduled message's bytes in the estimate until it is due. */
  synchronized void reserveFor(long size, long delayMillis) {
    releaseLapsed();
    reserved += size;
    long due = System.currentTimeMillis() + Math.min(delayMillis, Long.MAX_VALUE / 2);
    reservedUntil.merge(due + SCHEDULER_LAG_MILLIS, size, Long::sum);
  }

  private void releaseLapsed() {
    long now = System.currentTimeMillis();
    while (!reservedUntil.isEmpty() && reservedUntil.firstKey() <= now) {
      reserved -= reservedUntil.pollFirstEntry().getValue();
    }
  }

  /**
   * Takes the largest of three views, since a backlog may be in memory, in the store or spooled to
   * disk.
   */
  private static long heldBy(Destination destination) {
    DestinationStatistics statistics = destination.getDestinationStatistics();
    long queued =
        destination.getActiveMQDestination().isQueue()
            ? (long)
                (statistics.getMessages().getCount() * statistics.getMessageSize().getAverageSize())
            : 0;
    Message retained = Internals.retainedBy(destination);
    try {
      long stored =
          destination.getMessageStore() == null
              ? 0
              : destination.getMessageStore().getMessageSize();
      long backlog = Math.max(destination.getMemoryUsage().getUsage(), Math.max(queued, stored));
      return backlog + (retained == null ? 0 : retained.getSize());
    } catch (IOException unreadable) {
      throw new UncheckedIOException(unreadable);
    }
  }
}
