package io.tenantry.activemq;

import io.tenantry.internal.Handle;
import io.tenantry.internal.Native;
import io.tenantry.internal.Settings;
import io.tenantry.internal.Settings.Mode;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.TimeUnit;

/**
 * Keeps a broker's identity renewed while the broker waits for the lock on a shared store.
 *
 * <p>ActiveMQ calls no plugin until it has that lock, and a bean is not told when its last property
 * has been set. So the identity is opened here once the properties have stayed the same for a
 * moment, and closed when the plugin is installed and opens it for itself.
 */
final class Standby {
  private static final long SETTLE_SECONDS = 2;
  private static final long RETRY_SECONDS = 30;

  /**
   * Counts the calls of {@link #stop}, so that a start which was scheduled before one does nothing.
   */
  private long stops;

  private Handle node;

  /** The directory is null if none has been set, and {@code enabled} if the default applies. */
  synchronized void restart(String directory, Map<String, String> options, String enabled) {
    stop();
    if (directory != null) {
      schedule(SETTLE_SECONDS, directory, options, enabled);
    }
  }

  synchronized void stop() {
    stops++;
    if (node != null) {
      node.close();
      node = null;
    }
  }

  private void schedule(
      long seconds, String directory, Map<String, String> options, String enabled) {
    long expected = stops;
    CompletableFuture.delayedExecutor(seconds, TimeUnit.SECONDS)
        .execute(() -> open(expected, directory, options, enabled));
  }

  private synchronized void open(
      long expected, String directory, Map<String, String> options, String enabled) {
    if (stops != expected) {
      return;
    }
    try {
      if (enabled == null
          || Settings.of(Map.of("broker_security_enabled", enabled)).mode != Mode.OFF) {
        Native.logTo(Report::fromNode);
        node = Handle.node(directory, options);
        Report.LOG.info(
            "Tenantry keeps {} renewed until the broker starts",
            node.<String>call(Native::nodeIdentity));
      }
    } catch (RuntimeException | LinkageError failure) {
      Report.LOG.warn(
          "Tenantry cannot renew the identity of a broker that is waiting to start: {}",
          failure.getMessage());
      schedule(RETRY_SECONDS, directory, options, enabled);
    }
  }
}
