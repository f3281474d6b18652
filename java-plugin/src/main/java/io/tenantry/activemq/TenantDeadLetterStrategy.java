package io.tenantry.activemq;

import io.tenantry.internal.Rules;
import org.apache.activemq.broker.region.BaseDestination;
import org.apache.activemq.broker.region.Subscription;
import org.apache.activemq.broker.region.policy.DeadLetterStrategy;
import org.apache.activemq.command.ActiveMQDestination;
import org.apache.activemq.command.ActiveMQQueue;
import org.apache.activemq.command.Message;

/**
 * Sends a tenant's dead letters to {@code <destination>.DLQ}. The operator's strategy still says
 * which are kept.
 */
final class TenantDeadLetterStrategy implements DeadLetterStrategy {
  private final DeadLetterStrategy next;
  private final Rules rules;

  private TenantDeadLetterStrategy(DeadLetterStrategy next, Rules rules) {
    this.next = next;
    this.rules = rules;
  }

  static void install(BaseDestination destination, Rules rules) {
    DeadLetterStrategy strategy = destination.getDeadLetterStrategy();
    if (strategy != null && !(strategy instanceof TenantDeadLetterStrategy)) {
      destination.setDeadLetterStrategy(new TenantDeadLetterStrategy(strategy, rules));
    }
  }

  /** The name of a message's dead-letter queue, or null if its destination is no tenant's. */
  private String queueFor(Message message) {
    ActiveMQDestination place = Deliveries.placeOf(message);
    if (!place.isTemporary()) {
      return rules.deadLetterQueue(place.getPhysicalName());
    }
    // The stamp names the tenant even after the connection that made the destination has closed.
    String tenant = Stamp.tenantOf(message);
    return tenant == null ? null : rules.temporaryDeadLetterQueue(tenant);
  }

  @Override
  public ActiveMQDestination getDeadLetterQueueFor(Message message, Subscription subscription) {
    String queue = queueFor(message);
    return queue == null
        ? next.getDeadLetterQueueFor(message, subscription)
        : new ActiveMQQueue(queue);
  }

  /**
   * The operator's strategy, which many destinations share, refuses a message id that it has seen.
   * All copies of a message have one id, so it is made to forget that id.
   */
  @Override
  public boolean isSendToDeadLetterQueue(Message message) {
    if (message == null || queueFor(message) == null) {
      return next.isSendToDeadLetterQueue(message);
    }
    synchronized (next) {
      next.rollback(message);
      boolean keep = next.isSendToDeadLetterQueue(message);
      next.rollback(message);
      return keep;
    }
  }

  @Override
  public boolean isProcessExpired() {
    return next.isProcessExpired();
  }

  @Override
  public void setProcessExpired(boolean process) {
    next.setProcessExpired(process);
  }

  @Override
  public boolean isProcessNonPersistent() {
    return next.isProcessNonPersistent();
  }

  @Override
  public void setProcessNonPersistent(boolean process) {
    next.setProcessNonPersistent(process);
  }

  @Override
  public void rollback(Message message) {
    next.rollback(message);
  }

  @Override
  public void setExpiration(long expiration) {
    next.setExpiration(expiration);
  }

  @Override
  public long getExpiration() {
    return next.getExpiration();
  }
}
