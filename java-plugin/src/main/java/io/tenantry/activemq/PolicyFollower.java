package io.tenantry.activemq;

import io.tenantry.internal.Native;
import java.util.List;
import java.util.concurrent.ScheduledExecutorService;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicBoolean;

/**
 * Applies each change of tenant policy to what the broker already holds. Reviews and purges each
 * have a thread, so that a long purge delays neither the end of a subscription nor the closing of a
 * revoked connection.
 */
final class PolicyFollower {
  private static final long RETRY_SECONDS = 5;

  private interface Work {
    void run() throws Exception;
  }

  /**
   * Work that is done once for any number of changes that arrive before it starts, and again if it
   * fails.
   */
  private final class Task {
    final ScheduledExecutorService thread;
    private final String name;
    private final Work work;
    private final AtomicBoolean waiting = new AtomicBoolean();

    /** The policy cursor under which it last ran to its end. */
    private volatile long doneUpTo;

    Task(String name, Work work) {
      this.thread = Guard.daemonThread("Tenantry " + name);
      this.name = name;
      this.work = work;
    }

    void request() {
      if (!thread.isShutdown() && waiting.compareAndSet(false, true)) {
        thread.execute(this::run);
      }
    }

    void run() {
      waiting.set(false);
      long cursor = wanted;
      try {
        work.run();
        doneUpTo = cursor;
        reportProgress();
      } catch (Exception failure) {
        if (!thread.isShutdown()) {
          Report.LOG.warn(
              "Tenantry could not finish its {}, and will try again in {} s",
              name,
              RETRY_SECONDS,
              failure);
          thread.schedule(this::request, RETRY_SECONDS, TimeUnit.SECONDS);
        }
      }
    }
  }

  private final Guard guard;
  private final List<Task> tasks;

  /** The policy cursor up to which remembered decisions are forgotten and connections closed. */
  private volatile long wanted;

  PolicyFollower(Guard guard, Subscriptions subscriptions, Purges purges) {
    this.guard = guard;
    // Audit mode changes nothing that the broker holds.
    tasks =
        guard.enforcing
            ? List.of(
                new Task("review of subscriptions", subscriptions::reviewAll),
                new Task("purges", () -> purges.catchUp(null)))
            : List.of();
  }

  /** Applies the policy that the broker starts with, before it has any client. */
  void start() {
    wanted = guard.policyCursor();
    tasks.forEach(Task::run);
    reportProgress();
    if (guard.node != null) {
      guard.node.run(node -> Native.nodeReportEnforcement(node, guard.enforcing));
    }
  }

  void policyChanged(long cursor) {
    wanted = cursor;
    tasks.forEach(Task::request);
    reportProgress();
  }

  /**
   * The region hears of a policy only once all of it is in force, which is what {@code --wait}
   * waits for.
   */
  private synchronized void reportProgress() {
    long enforced = tasks.stream().mapToLong(task -> task.doneUpTo).min().orElse(wanted);
    if (guard.node != null) {
      guard.node.run(node -> Native.nodeReportEnforced(node, enforced));
    }
  }

  /** The threads are not interrupted, since that would close the store's files under them. */
  void stop() throws InterruptedException {
    for (Task task : tasks) {
      task.thread.shutdown();
      task.thread.awaitTermination(RETRY_SECONDS, TimeUnit.SECONDS);
    }
  }
}
