package io.tenantry.activemq;

import java.util.TreeMap;
import java.util.function.LongSupplier;

/**
 * Estimates the bytes that the broker holds for one tenant. It is its own lock, and takes none of
 * the broker's locks while it holds that one.
 *
 * <p>Consumers are not watched. The estimate grows with each message, and the destinations are
 * measured only when it reaches the limit.
 */
final class StoredBytes {
  private static final long UNKNOWN = Long.MAX_VALUE / 2;
  private static final long MEASURE_INTERVAL_NANOS = 50_000_000;

  /**
   * Keeps a reservation a little past its time, since the scheduler looks for due jobs twice a
   * second.
   */
  private static final long SCHEDULER_LAG_MILLIS = 1000;

  private final LongSupplier measure;

  /**
   * The last measurement plus what has been added since. It starts high, to force a measurement.
   */
  private long estimate = UNKNOWN;

  /**
   * Bytes that a measurement would miss: uncommitted and scheduled messages, and copies being made.
   */
  private long reserved;

  /** The part of {@link #reserved} that lapses by itself, by the time at which it does. */
  private final TreeMap<Long, Long> reservedUntil = new TreeMap<>();

  private long measuredAt;
  private boolean wasFull;

  StoredBytes(LongSupplier measure) {
    this.measure = measure;
  }

  /** Has the next message measure what is held. */
  synchronized void forgetEstimate() {
    estimate = UNKNOWN;
    wasFull = false;
  }

  /** What is held and reserved now. */
  long total() {
    long held = measure.getAsLong();
    synchronized (this) {
      releaseLapsed();
      return held + reserved;
    }
  }

  /** Counts bytes that cannot be refused. */
  synchronized void add(long size) {
    estimate += size;
  }

  /** Counts the bytes and returns true, unless they would pass the limit. */
  boolean tryAdd(long size, long limit) {
    return tryAdd(size, limit, false);
  }

  /** The same, for bytes that a measurement may already include. */
  boolean tryAdd(long size, long limit, boolean alreadyHeld) {
    long now = System.nanoTime();
    long before;
    long reservedBefore;
    synchronized (this) {
      if (estimate < UNKNOWN && estimate + size <= limit) {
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
    long held = Math.max(0, measure.getAsLong() - (alreadyHeld ? size : 0));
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

  /** Releases every scheduled message's bytes, because the jobs have been deleted. */
  synchronized void releaseScheduled() {
    reservedUntil.values().forEach(size -> reserved -= size);
    reservedUntil.clear();
  }
}
