package io.tenantry.activemq;

import io.tenantry.internal.Native;
import java.util.HashMap;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.UUID;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.ScheduledExecutorService;
import java.util.concurrent.TimeUnit;
import org.apache.activemq.advisory.AdvisoryBroker;
import org.apache.activemq.broker.Broker;
import org.apache.activemq.broker.ConnectionContext;
import org.apache.activemq.broker.region.Destination;
import org.apache.activemq.broker.region.Topic;
import org.apache.activemq.broker.region.policy.FixedSizedSubscriptionRecoveryPolicy;
import org.apache.activemq.broker.region.policy.NoSubscriptionRecoveryPolicy;
import org.apache.activemq.command.ActiveMQDestination;
import org.apache.activemq.command.ActiveMQTempDestination;
import org.apache.activemq.command.BrokerId;
import org.apache.activemq.command.ConnectionId;
import org.apache.activemq.command.ConsumerId;
import org.apache.activemq.command.ConsumerInfo;
import org.apache.activemq.command.DataStructure;
import org.apache.activemq.command.DestinationInfo;
import org.apache.activemq.command.RemoveInfo;
import org.apache.activemq.command.SessionId;
import org.apache.activemq.util.BrokerSupport;

/**
 * Keeps a stand-in for each temporary destination of another broker that a link carries, and has
 * one link take its messages.
 *
 * <p>A link offers a way to the destination: a bridge with an advisory, and an uplink by
 * subscribing. A request may arrive before the offer, so it makes the stand-in too. The plugin
 * makes a bridge's demand itself, because a connector that lists its destinations hears of no
 * consumer on a temporary one.
 */
final class StandIns {
  private static final long WAIT_NANOS = TimeUnit.SECONDS.toNanos(Native.standInSeconds());
  private static final long MAX_FOR_TENANT = Native.maxStandIns();
  private static final long SWEEP_MILLIS = 500;

  /** The bytes of replies that a topic's stand-in keeps for a link that has yet to subscribe. */
  private static final int TOPIC_BACKLOG = 1 << 20;

  private static final SessionId SESSION =
      new SessionId(new ConnectionId("ID:" + UUID.randomUUID()), 1);

  private static final class StandIn {
    final ActiveMQDestination name;
    final String tenant;

    /** Each link that offers a way, with the brokers that its offer has passed. */
    final Map<Client, BrokerId[]> offers = new LinkedHashMap<>(2);

    Destination destination;

    /** The link that takes its messages, or null. */
    volatile Client route;

    /** The consumer that the route was told of, if the route is a bridge. */
    ConsumerId demand;

    /**
     * The length of the path with which it was announced to other brokers. It never takes a longer
     * route, since that might lead back through one of them.
     */
    int distance = Integer.MAX_VALUE;

    /** When it is removed unless it has a route by then. */
    long deadline = System.nanoTime() + WAIT_NANOS;

    StandIn(ActiveMQDestination name, String tenant) {
      this.name = name;
      // ActiveMQ makes no temporary destination without a connection, and finds none in a name that
      // the standalone broker chose.
      ((ActiveMQTempDestination) name).setConnectionId(SESSION.getConnectionId());
      this.tenant = tenant;
    }
  }

  private final Guard guard;
  private final Map<ActiveMQDestination, StandIn> all = new ConcurrentHashMap<>();
  private final Map<String, Integer> counts = new HashMap<>();

  /** Talks to bridges, whose own threads call this class while they hold their connection. */
  private final ScheduledExecutorService worker = Guard.daemonThread("Tenantry stand-ins");

  /** The broker behind the plugin's own filters. */
  private volatile Broker broker;

  private long lastDemand;

  StandIns(Guard guard) {
    this.guard = guard;
  }

  void start(Broker behind) {
    broker = behind;
    worker.scheduleWithFixedDelay(this::sweep, SWEEP_MILLIS, SWEEP_MILLIS, TimeUnit.MILLISECONDS);
  }

  void stop() {
    worker.shutdownNow();
  }

  /** Whether this broker has a temporary destination, of its own or as a stand-in. */
  boolean exists(ActiveMQDestination temporary) {
    return broker.getDestinationMap(temporary).containsKey(temporary);
  }

  boolean isRoute(Client link, ActiveMQDestination name) {
    StandIn standIn = all.get(name);
    return standIn != null && standIn.route == link;
  }

  /** Makes the stand-in for the reply-to of a request, so that it can be answered at once. */
  void expect(ActiveMQDestination name) throws Exception {
    if (!all.containsKey(name)) {
      synchronized (this) {
        open(name);
      }
    }
  }

  /** Takes a link's offer of a way to a destination that it may carry. */
  synchronized void offered(Client link, ActiveMQDestination name, BrokerId[] path)
      throws Exception {
    StandIn standIn = open(name);
    if (standIn != null) {
      standIn.offers.put(link, path == null ? new BrokerId[0] : path);
      reroute(standIn);
    }
  }

  /** Takes back a link's offer. If it was the last usable one, the destination is gone. */
  synchronized void withdrawn(Client link, ActiveMQDestination name) throws Exception {
    StandIn standIn = all.get(name);
    if (standIn != null && standIn.offers.remove(link) != null && standIn.route == link) {
      reroute(standIn);
      if (standIn.route == null) {
        close(standIn);
      }
    }
  }

  /** Called once the route has subscribed, and has been given what a topic had kept for it. */
  synchronized void subscribed(ActiveMQDestination name) {
    StandIn standIn = all.get(name);
    if (standIn != null && standIn.route != null && standIn.destination instanceof Topic) {
      ((Topic) standIn.destination)
          .setSubscriptionRecoveryPolicy(new NoSubscriptionRecoveryPolicy());
    }
  }

  /** The stand-in of this name, which is made if need be. It is null if its tenant has too many. */
  private StandIn open(ActiveMQDestination name) throws Exception {
    StandIn standIn = all.get(name);
    if (standIn != null) {
      return standIn;
    }
    standIn = new StandIn(name.createDestination(name.getPhysicalName()), LinkNames.tenantOf(name));
    if (counts.getOrDefault(standIn.tenant, 0) >= MAX_FOR_TENANT) {
      return null;
    }
    announce(standIn, null);
    standIn.destination = broker.addDestination(context(), standIn.name, false);
    keepBacklog(standIn);
    all.put(standIn.name, standIn);
    if (counts.merge(standIn.tenant, 1, Integer::sum) == MAX_FOR_TENANT) {
      Report.LOG.warn(
          "Tenantry carries {} temporary destinations of {} from other brokers, and takes no more",
          MAX_FOR_TENANT,
          standIn.tenant);
    }
    return standIn;
  }

  /** Creates the destination, or tells the advisory topic of it once more with a new path. */
  private void announce(StandIn standIn, BrokerId[] path) throws Exception {
    AdvisoryBroker advisories = (AdvisoryBroker) broker.getAdaptor(AdvisoryBroker.class);
    if (advisories != null) {
      advisories.getAdvisoryDestinations().remove(standIn.name);
    }
    DestinationInfo info =
        new DestinationInfo(
            SESSION.getParentId(), DestinationInfo.ADD_OPERATION_TYPE, standIn.name);
    info.setBrokerPath(path);
    broker.addDestinationInfo(context(), info);
  }

  private static void keepBacklog(StandIn standIn) throws Exception {
    if (standIn.destination instanceof Topic) {
      FixedSizedSubscriptionRecoveryPolicy backlog = new FixedSizedSubscriptionRecoveryPolicy();
      backlog.setMaximumSize(TOPIC_BACKLOG);
      backlog.start();
      ((Topic) standIn.destination).setSubscriptionRecoveryPolicy(backlog);
    }
  }

  /** Gives a stand-in a route if it has lost its own or has none, and a link offers one. */
  private void reroute(StandIn standIn) throws Exception {
    standIn.offers.keySet().removeIf(link -> guard.client(link.id) != link);
    if (standIn.route != null) {
      if (standIn.offers.containsKey(standIn.route)) {
        return;
      }
      if (standIn.demand != null) {
        tell(standIn.route, new RemoveInfo(standIn.demand));
      }
      standIn.route = null;
      standIn.demand = null;
      standIn.deadline = System.nanoTime() + WAIT_NANOS;
      keepBacklog(standIn);
    }
    for (Map.Entry<Client, BrokerId[]> offer : standIn.offers.entrySet()) {
      if (offer.getValue().length <= standIn.distance) {
        follow(standIn, offer.getKey(), offer.getValue());
        return;
      }
    }
  }

  private void follow(StandIn standIn, Client link, BrokerId[] path) throws Exception {
    // ActiveMQ lets only the connection that a temporary destination names consume from it.
    ((ActiveMQTempDestination) standIn.destination.getActiveMQDestination())
        .setConnectionId(link.id);
    standIn.route = link;
    if (link.bridge != null) {
      standIn.demand = new ConsumerId(SESSION, ++lastDemand);
      ConsumerInfo demand = new ConsumerInfo(standIn.demand);
      demand.setDestination(standIn.name.createDestination(standIn.name.getPhysicalName()));
      tell(link, demand);
    }
    if (standIn.distance == Integer.MAX_VALUE) {
      standIn.distance = path.length;
      announce(standIn, path);
    }
  }

  /** Tells a bridge of a consumer as if the broker at its other end had. */
  private void tell(Client link, DataStructure advisory) {
    if (!worker.isShutdown()) {
      worker.execute(() -> Internals.advise(link.bridge, advisory));
    }
  }

  private void close(StandIn standIn) throws Exception {
    all.remove(standIn.name);
    counts.compute(standIn.tenant, (tenant, count) -> count == 1 ? null : count - 1);
    // With a timeout of 0, ActiveMQ would refuse while the link's consumer is still there.
    broker.removeDestination(context(), standIn.name, 1);
  }

  /** Notices the links that have closed, and removes the stand-ins that no link has come for. */
  private synchronized void sweep() {
    for (StandIn standIn : List.copyOf(all.values())) {
      try {
        reroute(standIn);
        if (standIn.route == null && System.nanoTime() - standIn.deadline > 0) {
          expire(standIn);
        }
      } catch (Exception failure) {
        Report.LOG.warn("Tenantry could not look after {}", standIn.name, failure);
      }
    }
  }

  private void expire(StandIn standIn) throws Exception {
    long lost = standIn.destination.getDestinationStatistics().getMessages().getCount();
    if (lost > 0) {
      Report.LOG.warn(
          "Tenantry drops {} replies to {}, because no link has come for them", lost, standIn.name);
    }
    close(standIn);
    // Other brokers have now been told to forget it, so a longer route is safe again.
    for (Map.Entry<Client, BrokerId[]> offer : standIn.offers.entrySet()) {
      offered(offer.getKey(), standIn.name, offer.getValue());
    }
  }

  private ConnectionContext context() {
    return BrokerSupport.getConnectionContext(broker.getRoot()).copy();
  }
}
