package io.tenantry.activemq;

import java.util.Arrays;
import java.util.regex.Matcher;
import java.util.regex.Pattern;
import org.apache.activemq.broker.Broker;
import org.apache.activemq.broker.ConnectionContext;
import org.apache.activemq.broker.region.CompositeDestinationInterceptor;
import org.apache.activemq.broker.region.Destination;
import org.apache.activemq.broker.region.DestinationInterceptor;
import org.apache.activemq.broker.region.RegionBroker;
import org.apache.activemq.broker.region.virtual.VirtualTopic;
import org.apache.activemq.broker.region.virtual.VirtualTopicInterceptor;
import org.apache.activemq.command.ActiveMQDestination;
import org.apache.activemq.command.ActiveMQQueue;

/**
 * Sees every destination come and go: counts it towards its tenant's limits, and makes tenants'
 * virtual topics fan out.
 */
final class Destinations implements DestinationInterceptor {
  private static final Pattern VIRTUAL_TOPIC =
      Pattern.compile("(T\\.[^.*>]+\\.)(VirtualTopic\\.[^*>]+)");

  private final Guard guard;
  private final Quotas quotas;
  private final boolean virtualTopics;

  private Destinations(Guard guard, Quotas quotas, boolean virtualTopics) {
    this.guard = guard;
    this.quotas = quotas;
    this.virtualTopics = virtualTopics;
  }

  static void install(Broker next, Guard guard, Quotas quotas) {
    RegionBroker regions = (RegionBroker) next.getAdaptor(RegionBroker.class);
    CompositeDestinationInterceptor all =
        (CompositeDestinationInterceptor) regions.getDestinationInterceptor();
    DestinationInterceptor[] interceptors =
        Arrays.copyOf(all.getInterceptors(), all.getInterceptors().length + 1);
    interceptors[interceptors.length - 1] =
        new Destinations(
            guard, quotas, guard.enforcing && next.getBrokerService().isUseVirtualTopics());
    all.setInterceptors(interceptors);
  }

  @Override
  public Destination intercept(Destination destination) {
    quotas.created(destination);
    if (guard.enforcing
        && destination.getActiveMQDestination().isQueue()
        && destination.getName().equals(guard.rules.deadLetterQueue(destination.getName()))) {
      return new DeadLetterQueue(destination, guard);
    }
    Matcher name = VIRTUAL_TOPIC.matcher(destination.getName());
    if (!virtualTopics
        || destination.getActiveMQDestination().getDestinationType()
            != ActiveMQDestination.TOPIC_TYPE
        || !name.matches()) {
      return destination;
    }
    VirtualTopic topic = new VirtualTopic();
    topic.setPrefix(name.group(1) + "Consumer.*.");
    ActiveMQQueue consumers = new ActiveMQQueue(topic.getPrefix() + name.group(2));
    return new VirtualTopicInterceptor(destination, topic) {
      @Override
      protected ActiveMQDestination getQueueConsumersWildcard(ActiveMQDestination original) {
        return consumers;
      }
    };
  }

  @Override
  public void remove(Destination destination) {
    quotas.removed(destination.getActiveMQDestination());
  }

  @Override
  public void create(Broker broker, ConnectionContext context, ActiveMQDestination destination) {}
}
