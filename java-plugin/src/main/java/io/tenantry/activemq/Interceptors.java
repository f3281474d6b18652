package io.tenantry.activemq;

import java.util.ArrayList;
import java.util.List;
import org.apache.activemq.advisory.AdvisorySupport;
import org.apache.activemq.broker.Broker;
import org.apache.activemq.broker.BrokerService;
import org.apache.activemq.broker.ConnectionContext;
import org.apache.activemq.broker.region.BaseDestination;
import org.apache.activemq.broker.region.CompositeDestinationInterceptor;
import org.apache.activemq.broker.region.Destination;
import org.apache.activemq.broker.region.DestinationFilter;
import org.apache.activemq.broker.region.DestinationInterceptor;
import org.apache.activemq.broker.region.RegionBroker;
import org.apache.activemq.broker.region.Topic;
import org.apache.activemq.broker.region.virtual.CompositeDestinationFilter;
import org.apache.activemq.broker.region.virtual.MappedQueueFilter;
import org.apache.activemq.broker.region.virtual.MirroredQueue;
import org.apache.activemq.broker.region.virtual.VirtualTopic;
import org.apache.activemq.broker.region.virtual.VirtualTopicInterceptor;
import org.apache.activemq.command.ActiveMQDestination;
import org.apache.activemq.command.ActiveMQQueue;

/**
 * Sees every destination come and go. It counts each towards its tenant's limits, makes tenants'
 * virtual topics fan out, and has {@link Copies} watch every destination that makes copies.
 */
final class Interceptors {
  /**
   * ActiveMQ's own virtual topics feed queues with this prefix, if the operator has left them on.
   */
  private static final String STOCK_CONSUMER_QUEUES = new VirtualTopic().getPrefix();

  private final Guard guard;
  private final Quotas quotas;
  private final Copies copies;
  private final boolean virtualTopics;

  private Interceptors(Guard guard, Quotas quotas, Copies copies, boolean virtualTopics) {
    this.guard = guard;
    this.quotas = quotas;
    this.copies = copies;
    this.virtualTopics = virtualTopics;
  }

  /** Puts one interceptor before the operator's, and one after them. */
  static void install(Broker broker, Guard guard, Quotas quotas, Copies copies) {
    BrokerService service = broker.getBrokerService();
    Interceptors own =
        new Interceptors(guard, quotas, copies, guard.enforcing && service.isUseVirtualTopics());
    RegionBroker regions = (RegionBroker) broker.getAdaptor(RegionBroker.class);
    CompositeDestinationInterceptor all =
        (CompositeDestinationInterceptor) regions.getDestinationInterceptor();
    List<DestinationInterceptor> chain = new ArrayList<>();
    chain.add(own.new First());
    for (DestinationInterceptor configured : all.getInterceptors()) {
      boolean mirrors = configured.getClass() == MirroredQueue.class;
      chain.add(mirrors ? copies.mirroring((MirroredQueue) configured, service) : configured);
    }
    chain.add(own.new Last());
    all.setInterceptors(chain.toArray(new DestinationInterceptor[0]));
  }

  private final class First implements DestinationInterceptor {
    @Override
    public Destination intercept(Destination destination) {
      if (destination instanceof BaseDestination) {
        quotas.created(destination);
      }
      ActiveMQDestination name = destination.getActiveMQDestination();
      if (guard.enforcing
          && destination instanceof Topic
          && !name.isTemporary()
          && !AdvisorySupport.isAdvisoryTopic(name)) {
        DurableDispatch.install((Topic) destination, guard, quotas);
      }
      if (!(destination instanceof Copies.Source)) {
        return destination;
      }
      // The configuration is being reloaded. ActiveMQ drops the old forwards only if they are
      // outermost.
      Destination configured = ((Copies.Source) destination).configured;
      return configured instanceof CompositeDestinationFilter
          ? ((DestinationFilter) configured).getNext()
          : configured;
    }

    @Override
    public void remove(Destination destination) {
      ActiveMQDestination name = destination.getActiveMQDestination();
      quotas.removed(name);
      if (name.isTemporary()) {
        guard.replies.removed(name);
        guard.watches.removed(name);
      }
    }

    @Override
    public void create(Broker broker, ConnectionContext context, ActiveMQDestination destination) {}
  }

  private final class Last implements DestinationInterceptor {
    @Override
    public Destination intercept(Destination configured) {
      ActiveMQDestination name = configured.getActiveMQDestination();
      Destination destination = configured;
      if (guard.enforcing
          && name.isQueue()
          && guard.rules.isDeadLetterQueue(configured.getName())) {
        destination = new DeadLetterQueue(configured, guard);
      }
      String queues =
          virtualTopics && name.getDestinationType() == ActiveMQDestination.TOPIC_TYPE
              ? guard.rules.virtualTopicQueues(name.getPhysicalName())
              : null;
      if (queues != null && !queues.startsWith(STOCK_CONSUMER_QUEUES)) {
        return copies.new Source(feeding(destination, queues), configured);
      }
      return mayCopy(configured) ? copies.new Source(destination, configured) : destination;
    }

    @Override
    public void remove(Destination destination) {}

    @Override
    public void create(Broker broker, ConnectionContext context, ActiveMQDestination destination) {}
  }

  /**
   * Whether the operator's interceptors have wrapped a destination in anything but a consumer
   * queue's filter.
   */
  private static boolean mayCopy(Destination destination) {
    return destination instanceof MappedQueueFilter
        ? mayCopy(((DestinationFilter) destination).getNext())
        : destination instanceof DestinationFilter;
  }

  /** Makes a topic copy its messages to the queues that match a pattern. */
  private static Destination feeding(Destination topic, String pattern) {
    VirtualTopic virtual = new VirtualTopic();
    virtual.setPrefix(pattern);
    ActiveMQQueue queues = new ActiveMQQueue(pattern);
    return new VirtualTopicInterceptor(topic, virtual) {
      @Override
      protected ActiveMQDestination getQueueConsumersWildcard(ActiveMQDestination original) {
        return queues;
      }
    };
  }
}
