package io.tenantry.activemq;

import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;
import org.apache.activemq.broker.ConnectionContext;
import org.apache.activemq.broker.region.Destination;
import org.apache.activemq.broker.region.DestinationFilter;
import org.apache.activemq.broker.region.Subscription;

/**
 * Keeps a dead-letter queue from a wildcard consumer that does not ask for dead letters. That
 * consumer would reject the same messages again, and the broker would then discard them.
 */
final class DeadLetterQueue extends DestinationFilter {
  private final Guard guard;
  private final Set<Subscription> skipped = ConcurrentHashMap.newKeySet();

  DeadLetterQueue(Destination next, Guard guard) {
    super(next);
    this.guard = guard;
  }

  @Override
  public void addSubscription(ConnectionContext context, Subscription subscription)
      throws Exception {
    Client client = guard.client(context);
    String pattern = subscription.getActiveMQDestination().getPhysicalName();
    if (client != null && guard.rules.skipsQueue(client.who, pattern, getName())) {
      skipped.add(subscription);
    } else {
      super.addSubscription(context, subscription);
    }
  }

  @Override
  public void removeSubscription(
      ConnectionContext context, Subscription subscription, long lastDelivered) throws Exception {
    if (!skipped.remove(subscription)) {
      super.removeSubscription(context, subscription, lastDelivered);
    }
  }
}
