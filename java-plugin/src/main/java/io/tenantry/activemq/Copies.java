package io.tenantry.activemq;

import io.tenantry.internal.Rules.CopyKind;
import io.tenantry.internal.Verdict;
import java.util.HashMap;
import java.util.LinkedHashSet;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;
import org.apache.activemq.broker.Broker;
import org.apache.activemq.broker.BrokerFilter;
import org.apache.activemq.broker.BrokerService;
import org.apache.activemq.broker.ConnectionContext;
import org.apache.activemq.broker.ProducerBrokerExchange;
import org.apache.activemq.broker.region.Destination;
import org.apache.activemq.broker.region.DestinationFilter;
import org.apache.activemq.broker.region.Topic;
import org.apache.activemq.broker.region.virtual.MirroredQueue;
import org.apache.activemq.broker.region.virtual.VirtualTopic;
import org.apache.activemq.broker.region.virtual.VirtualTopicInterceptor;
import org.apache.activemq.command.ActiveMQDestination;
import org.apache.activemq.command.Message;

/**
 * Decides, stamps and charges each copy that ActiveMQ makes for a virtual topic, a composite
 * destination or a mirrored queue.
 *
 * <p>ActiveMQ makes these copies behind all plugins. Wrapping every destination to catch them would
 * break the parts of ActiveMQ that expect a bare queue or topic. So only a destination that makes
 * copies is wrapped, as a {@link Source}, and whatever it then finds as a target is handed to it
 * inside a {@link Target}: a virtual topic finds its queues through {@link #filter}, a composite
 * destination through the producer's exchange, and a mirrored queue through {@link #mirroring}.
 */
final class Copies {
  private static final int MAX_CACHED_ROUTES = 10_000;

  private final Guard guard;
  private final Quotas quotas;

  /** The send that a source is copying on this thread, or null. */
  private final ThreadLocal<Copying> current = new ThreadLocal<>();

  Copies(Guard guard, Quotas quotas) {
    this.guard = guard;
    this.quotas = quotas;
  }

  Broker filter(Broker next) {
    return new QueueLookup(next);
  }

  /** An interceptor that does what the operator's does, and checks each copy for the mirror. */
  MirroredQueue mirroring(MirroredQueue configured, BrokerService service) {
    MirroredQueue checked =
        new MirroredQueue() {
          @Override
          protected Destination getMirrorDestination(Destination queue) throws Exception {
            return new Mirror(super.getMirrorDestination(queue));
          }
        };
    checked.setPrefix(configured.getPrefix());
    checked.setPostfix(configured.getPostfix());
    checked.setCopyMessage(configured.isCopyMessage());
    checked.setBrokerService(service);
    return checked;
  }

  /** What the core says about copies from one source to one target. */
  private final class Route {
    final long generation = guard.generation();
    final CopyKind kind;
    final Verdict verdict;
    final Usage owner;

    /** Null if the target belongs to no tenant, where a copy keeps its stamp. */
    final Stamp stamp;

    Route(ActiveMQDestination from, ActiveMQDestination to, CopyKind kind) {
      this.kind = kind;
      // The sender is told of a denied forward, and must not learn another tenant's names.
      String named = (kind == CopyKind.FORWARD ? from : to).getPhysicalName();
      verdict = guard.rules.decideCopy(from.getPhysicalName(), to.getPhysicalName(), kind, named);
      String tenant = guard.rules.owner(to.getPhysicalName());
      owner = quotas.usageOfTenant(tenant);
      stamp = tenant == null ? null : new Stamp(tenant);
      if (!verdict.allowed) {
        guard.report.deniedCopy(guard.ownIdentity, Client.uri(to), verdict);
      }
    }

    boolean isOpen() {
      return verdict.allowed || !guard.enforcing;
    }
  }

  /**
   * A destination that copies its messages. It extends VirtualTopicInterceptor only because that is
   * the one wrapper in which the MQTT adapter looks for a topic's retained message.
   */
  final class Source extends VirtualTopicInterceptor {
    /** The destination as the operator's interceptors left it. */
    final Destination configured;

    private final Map<ActiveMQDestination, Route> routes = new ConcurrentHashMap<>();

    Source(Destination copying, Destination configured) {
      super(copying, new VirtualTopic());
      this.configured = configured;
    }

    @Override
    public Topic getTopic() {
      return getAdaptor(Topic.class);
    }

    @Override
    public void send(ProducerBrokerExchange exchange, Message message) throws Exception {
      Copying outer = current.get();
      Copying copying = new Copying(this, exchange, message.getSize());
      current.set(copying);
      try {
        next.send(copying, message);
      } finally {
        current.set(outer);
        copying.releaseReserved();
      }
    }

    Route routeTo(Destination target, CopyKind kind) {
      ActiveMQDestination name = target.getActiveMQDestination();
      Route route = routes.get(name);
      if (route == null || route.kind != kind || route.generation != guard.generation()) {
        if (routes.size() >= MAX_CACHED_ROUTES) {
          routes.clear();
        }
        route = new Route(getActiveMQDestination(), name, kind);
        routes.put(name, route);
      }
      return route;
    }
  }

  /** Stands in for the producer's exchange while a source copies one message. */
  private final class Copying extends ProducerBrokerExchange {
    private final Source source;
    private final long size;

    /** Null if the broker itself is sending, as when a scheduled message comes due. */
    private final Client sender;

    private Map<Usage, Long> reserved = Map.of();

    Copying(Source source, ProducerBrokerExchange exchange, long size) {
      this.source = source;
      this.size = size;
      ConnectionContext context = exchange.getConnectionContext();
      sender = guard.client(context);
      if (sender == null && context.getBroker().getAdaptor(QueueLookup.class) == null) {
        // The scheduler's context leads to a broker behind the plugins.
        context = context.copy();
        context.setBroker(new QueueLookup(context.getBroker()));
      }
      setConnectionContext(context);
      setProducerState(exchange.getProducerState());
    }

    /** A composite destination calls this for each forward that it makes on another thread. */
    @Override
    public ProducerBrokerExchange copy() {
      return new Copying(source, super.copy(), size);
    }

    /**
     * The broker calls this with the target of a composite destination's forward, and then sends to
     * it.
     */
    @Override
    public void setRegionDestination(Destination target) {
      if (target == null) {
        super.setRegionDestination(null);
        return;
      }
      Route route = source.routeTo(target, CopyKind.FORWARD);
      if (!route.isOpen()) {
        // The forward may be the only copy, so dropping it quietly could lose the message.
        throw new SecurityException(route.verdict.line);
      }
      super.setRegionDestination(charged(target, route));
    }

    Target charged(Destination target, Route route) {
      quotas.charge(sender, route.owner, source.getActiveMQDestination(), size);
      return new Target(target, route, sender);
    }

    /** Leaves out the queues that may get no copy, and charges for the rest before any gets one. */
    Set<Destination> consumerQueues(Set<Destination> matching) {
      Set<Destination> targets = new LinkedHashSet<>();
      Map<Usage, Long> totals = new HashMap<>();
      for (Destination queue : matching) {
        Route route = source.routeTo(queue, CopyKind.VIRTUAL_TOPIC);
        if (route.isOpen()) {
          targets.add(new Target(queue, route, sender));
          if (quotas.countsBytes(route.owner)) {
            totals.merge(route.owner, size, Long::sum);
          }
        }
      }
      totals.forEach(this::reserve);
      return targets;
    }

    private void reserve(Usage owner, long bytes) {
      quotas.charge(sender, owner, source.getActiveMQDestination(), bytes);
      if (reserved.isEmpty()) {
        reserved = new HashMap<>();
      }
      owner.bytes.reserve(bytes);
      reserved.merge(owner, bytes, Long::sum);
    }

    void releaseReserved() {
      reserved.forEach((owner, bytes) -> owner.bytes.release(bytes));
    }
  }

  /** A destination that may receive one copy. */
  private final class Target extends DestinationFilter {
    private final Route route;
    private final Client sender;

    Target(Destination next, Route route, Client sender) {
      super(next);
      this.route = route;
      this.sender = sender;
    }

    @Override
    public void send(ProducerBrokerExchange exchange, Message copy) throws Exception {
      if (guard.enforcing && route.stamp != null) {
        route.stamp.applyToCopy(copy);
      }
      if (sender != null && quotas.countsBytes(route.owner) && getActiveMQDestination().isQueue()) {
        sender.transactions.reserve(copy.getTransactionId(), route.owner.bytes, copy.getSize(), 0);
      }
      next.send(exchange, copy);
    }
  }

  /**
   * The topic that mirrors a queue. A copy that it may not have is left out, and the queue keeps
   * the message.
   */
  private final class Mirror extends DestinationFilter {
    Mirror(Destination next) {
      super(next);
    }

    @Override
    public void send(ProducerBrokerExchange exchange, Message message) throws Exception {
      Copying copying = (Copying) exchange;
      // A temporary queue's name hides its tenant, so its mirror gets the stricter of the two
      // rules.
      boolean temporary = copying.source.getActiveMQDestination().isTemporary();
      Route route =
          copying.source.routeTo(next, temporary ? CopyKind.VIRTUAL_TOPIC : CopyKind.FORWARD);
      if (route.isOpen()) {
        // ActiveMQ passes the message itself, which goes on to the queue and must keep its stamp.
        copying.charged(next, route).send(exchange, message.copy());
      }
    }
  }

  /** A virtual topic asks the broker for its consumer queues each time that it gets a message. */
  private final class QueueLookup extends BrokerFilter {
    QueueLookup(Broker next) {
      super(next);
    }

    @Override
    public Set<Destination> getDestinations(ActiveMQDestination pattern) {
      Set<Destination> matching = super.getDestinations(pattern);
      Copying copying = current.get();
      return copying == null || !pattern.isQueue() ? matching : copying.consumerQueues(matching);
    }
  }
}
