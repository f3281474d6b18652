package io.tenantry.activemq;

import io.tenantry.internal.Rules;
import java.io.IOException;
import java.io.UncheckedIOException;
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
final class DeadLetters implements DeadLetterStrategy {
  private final DeadLetterStrategy next;
  private final Rules rules;

  private DeadLetters(DeadLetterStrategy next, Rules rules) {
    this.next = next;
    this.rules = rules;
  }

  static void install(BaseDestination destination, Rules rules) {
    DeadLetterStrategy strategy = destination.getDeadLetterStrategy();
    if (strategy != null && !(strategy instanceof DeadLetters)) {
      destination.setDeadLetterStrategy(new DeadLetters(strategy, rules));
    }
  }

  @Override
  public ActiveMQDestination getDeadLetterQueueFor(Message message, Subscription subscription) {
    ActiveMQDestination place = Deliveries.placeOf(message);
    try {
      Object stamp = message.getProperty(Stamp.TENANT);
      String queue =
          rules.deadLetterQueue(
              place.isTemporary() && stamp != null
                  ? "T." + stamp + ".temporary"
                  : place.getPhysicalName());
      return queue == null
          ? next.getDeadLetterQueueFor(message, subscription)
          : new ActiveMQQueue(queue);
    } catch (IOException unreadable) {
      throw new UncheckedIOException(unreadable);
    }
  }

  @Override
  public boolean isSendToDeadLetterQueue(Message message) {
    return next.isSendToDeadLetterQueue(message);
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
