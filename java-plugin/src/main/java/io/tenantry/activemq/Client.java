package io.tenantry.activemq;

import io.tenantry.Action;
import io.tenantry.internal.Principal;
import io.tenantry.internal.Principal.Quota;
import io.tenantry.internal.Principal.Role;
import io.tenantry.internal.Rules.Operation;
import io.tenantry.internal.Verdict;
import java.io.IOException;
import java.util.Map;
import java.util.Optional;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.TimeUnit;
import org.apache.activemq.broker.ConnectionContext;
import org.apache.activemq.broker.TransportConnection;
import org.apache.activemq.command.ActiveMQDestination;
import org.apache.activemq.command.ActiveMQQueue;
import org.apache.activemq.command.ConnectionError;
import org.apache.activemq.command.ConsumerId;
import org.apache.activemq.command.ConsumerInfo;
import org.apache.activemq.network.DemandForwardingBridgeSupport;

/**
 * One connection, and the core's answers about it, which it remembers so that steady traffic does
 * not cross JNI.
 */
final class Client {
  static final String UNIDENTIFIED = "unidentified";
  private static final int MAX_CACHED_DESTINATIONS = 256;

  /** How long a STOMP connection that is being closed stays open for its last ERROR frame. */
  private static final long LAST_WORDS_MILLIS = 200;

  /** What the core said about one single destination. */
  static final class Answers {
    final Verdict[] verdicts = new Verdict[Action.values().length];

    /** Who made a temporary destination. The answers lapse if another connection takes its name. */
    final Client creator;

    /** For each action, whether its decision has been reported. */
    final boolean[] reported = new boolean[Action.values().length];

    Stamp stamp;

    /** The stamp of a bridge's last allowed message, or null before the first. */
    Stamp relayedStamp;

    /** The tenant that the bridge's last allowed message claimed, or null if it claimed none. */
    String claimedTenant;

    /** Whether the bridge vouches for the senders of messages with that claim. */
    boolean keepsSender;

    Usage usage;
    Optional<ActiveMQQueue> consumerQueues;

    Answers(Client creator) {
      this.creator = creator;
    }
  }

  private static final class Cache {
    final long generation;
    final Map<ActiveMQDestination, Answers> answers = new ConcurrentHashMap<>();

    Cache(long generation) {
      this.generation = generation;
    }
  }

  final String id;
  final String remote;
  final TransportConnection connection;

  /**
   * Null only in audit mode, for a client that would have been refused. A renewal replaces it with
   * one of the same identity and role.
   */
  volatile Principal who;

  /**
   * Whether it is one of ActiveMQ's own network bridges, rather than a broker that speaks STOMP. A
   * single exception closes such a bridge, so most of its refusals are not thrown.
   */
  final boolean isNetworkBridge;

  /**
   * A bridge's consumers, each with its destination reduced to the tenants that the bridge carries.
   * One with a null destination was never added to the broker.
   */
  final Map<ConsumerId, ConsumerInfo> narrowed = new ConcurrentHashMap<>(1);

  /** Whether it is a bridge that has subscribed to a wildcard. */
  volatile boolean wildcards;

  /** The thread that is adding one of this client's consumers, or null. */
  volatile Thread subscribingThread;

  /** Whether the broker is handling this client's change of a consumer's prefetch. */
  volatile boolean changingPrefetch;

  /**
   * The temporary refusal, such as a full quota, that an uplink has had, or null. Its later
   * messages get the same refusal, so that they do not overtake the refused one.
   */
  volatile Exception stalledBy;

  /** Whether it is an uplink that has agreed to {@link Wrapping}. */
  volatile boolean wraps;

  /** The client id as the client gave it, or null if the broker made one up. */
  final String givenClientId;

  /** Its tenant's use, which {@link Quotas} looks up once. */
  volatile Usage usage;

  final Consumers consumers = new Consumers();
  final ConnectionContext context;
  final Protocol protocol;
  final Transactions transactions;

  private final Guard guard;

  /** The network bridge in this process that uses this as its local connection, or null. */
  final DemandForwardingBridgeSupport bridge;

  private volatile Cache cache = new Cache(-1);
  private volatile Naming naming;
  private volatile String closedBecause;

  Client(Guard guard, ConnectionContext context, Principal who) {
    this.guard = guard;
    this.id = context.getConnectionId().getValue();
    this.connection = (TransportConnection) context.getConnection();
    this.remote = connection.getRemoteAddress();
    this.who = who;
    this.bridge = Internals.bridgeOf(connection.getTransport());
    this.context = context;
    this.givenClientId = id.equals(context.getClientId()) ? null : context.getClientId();
    this.protocol = Protocol.of(connection.getTransport());
    this.transactions = new Transactions(context);
    this.isNetworkBridge = is(Role.BRIDGE) && protocol == Protocol.OPENWIRE;
  }

  static ActiveMQDestination[] members(ActiveMQDestination destination) {
    return destination.isComposite()
        ? destination.getCompositeDestinations()
        : new ActiveMQDestination[] {destination};
  }

  static String uri(ActiveMQDestination single) {
    return (single.isTemporary() ? "temp-" : "")
        + (single.isQueue() ? "queue://" : "topic://")
        + single.getPhysicalName();
  }

  boolean is(Role role) {
    return who != null && who.role == role;
  }

  boolean isLocal() {
    return is(Role.LOCAL);
  }

  /** Whether it is a bridge that speaks STOMP, as a standalone broker's uplink does. */
  boolean isUplink() {
    return protocol == Protocol.STOMP && is(Role.BRIDGE);
  }

  boolean isBoundBy(Quota quota) {
    return who != null && who.isBoundBy(quota);
  }

  String identity() {
    return who == null ? UNIDENTIFIED : who.identity;
  }

  /** Why the plugin closed the connection, or null. */
  String closedBecause() {
    return closedBecause;
  }

  synchronized void close(RuntimeException lapse) {
    String reason = lapse.getMessage();
    if (closedBecause == null) {
      closedBecause = reason;
      guard.report.closing(this, reason);
      if (guard.enforcing) {
        IOException cause = new IOException(reason);
        if (bridge != null) {
          // A bridge dials again after a failure, and stays down if its local half merely stops.
          bridge.serviceRemoteException(cause);
        }
        if (protocol != Protocol.STOMP) {
          connection.stopAsync(cause);
          return;
        }
        // A STOMP client can be told why. Its commands are ignored from now on.
        ConnectionError error = new ConnectionError();
        error.setException(new SecurityException(reason, lapse));
        connection.dispatchAsync(error);
        CompletableFuture.delayedExecutor(LAST_WORDS_MILLIS, TimeUnit.MILLISECONDS)
            .execute(() -> connection.stopAsync(cause));
      }
    }
  }

  /**
   * False if the client is a bridge whose wildcard reaches a destination that its connector leaves
   * out.
   */
  boolean wouldForward(ActiveMQDestination single) {
    return !wildcards || bridge == null || Internals.forwards(bridge, single);
  }

  Naming naming() {
    Naming current = naming;
    if (current == null || current.generation != guard.generation()) {
      current = new Naming(guard, this);
      naming = current;
    }
    return current;
  }

  Answers answers(ActiveMQDestination single) {
    Cache current = cache;
    long generation = guard.generation();
    if (current.generation != generation || current.answers.size() >= MAX_CACHED_DESTINATIONS) {
      current = new Cache(generation);
      cache = current;
    }
    Client creator = single.isTemporary() ? guard.creatorOf(single) : null;
    Answers answers = current.answers.get(single);
    if (answers == null || answers.creator != creator) {
      answers = new Answers(creator);
      current.answers.put(single, answers);
    }
    return answers;
  }

  /** The stamp of this client's messages to a destination. A temporary one has its creator's. */
  Stamp stampFor(ActiveMQDestination single) {
    Answers answers = answers(single);
    if (answers.stamp == null) {
      Client owner =
          answers.creator != null && answers.creator.who != null ? answers.creator : this;
      String name = single.isTemporary() ? "" : single.getPhysicalName();
      String linked = LinkNames.tenantOf(single);
      answers.stamp = new Stamp(linked == null ? guard.rules.stamp(owner.who, name) : linked);
    }
    return answers.stamp;
  }

  /** The pattern of the queues that a topic feeds, if it is a virtual topic. */
  Optional<ActiveMQQueue> consumerQueuesOf(ActiveMQDestination topic) {
    Answers answers = answers(topic);
    if (answers.consumerQueues == null) {
      answers.consumerQueues =
          Optional.ofNullable(guard.rules.virtualTopicQueues(topic.getPhysicalName()))
              .map(ActiveMQQueue::new);
    }
    return answers.consumerQueues;
  }

  /** The core's decision, for a client that has a principal. Nothing is reported. */
  Verdict decide(Action action, ActiveMQDestination single) {
    return decide(answers(single), action, single);
  }

  private Verdict decide(Answers answers, Action action, ActiveMQDestination single) {
    Verdict verdict = answers.verdicts[action.ordinal()];
    if (verdict == null) {
      Principal creator = answers.creator == null ? null : answers.creator.who;
      verdict =
          single.isTemporary() && !single.isComposite()
              ? guard.rules.decideTemporary(
                  who, action, single.getPhysicalName(), answers.creator == this, creator)
              : guard.rules.decide(who, action, uri(single));
      answers.verdicts[action.ordinal()] = verdict;
    }
    return verdict;
  }

  /**
   * Whether a single destination that is otherwise denied may take this client's answer to a guest
   * just now.
   */
  boolean mayReply(ActiveMQDestination single) {
    return guard.hasPolicies() && is(Role.TENANT) && guard.rules.mayReply(who, uri(single)).allowed;
  }

  /** Like {@link #require} for writing, but also allows the answer to a guest's request. */
  void requireSend(ActiveMQDestination destination) {
    if (destination.isComposite()) {
      require(Action.WRITE, destination);
      return;
    }
    Answers answers = answers(destination);
    if (who == null
        || decide(answers, Action.WRITE, destination).allowed
        || !mayReply(destination)) {
      require(answers, Action.WRITE, destination);
    }
  }

  /** Reports a denial of any member, and throws it unless in audit mode. */
  void require(Action action, ActiveMQDestination destination) {
    if (destination.isComposite()) {
      // The core refuses a composite that is empty or too long. A network bridge is spared the
      // length check, because it lists many advisory topics in one name.
      if (!isNetworkBridge || members(destination).length == 0) {
        require(answers(destination), action, destination);
      }
      for (ActiveMQDestination member : members(destination)) {
        require(action, member);
      }
    } else {
      require(answers(destination), action, destination);
    }
  }

  private void require(Answers answers, Action action, ActiveMQDestination single) {
    boolean isFirst = !answers.reported[action.ordinal()];
    answers.reported[action.ordinal()] = true;
    if (who == null) {
      if (isFirst) {
        String reason = "the client would not be admitted";
        guard.report.denied(
            this,
            action,
            uri(single),
            reason,
            "DENY for " + UNIDENTIFIED + " " + remote + " : " + reason);
      }
      return;
    }
    // Audit mode renames nothing, and judges the name that enforcement would store.
    ActiveMQDestination stored = guard.enforcing ? single : naming().resolve(single);
    if (stored != single) {
      if (isFirst && !single.isComposite() && decide(action, stored).allowed) {
        guard.report.wouldRename(this, action, uri(single), uri(stored));
      }
      require(action, stored);
      return;
    }
    Verdict verdict = decide(answers, action, single);
    // Only an enforced denial is reported every time. Anything else is reported once.
    if (verdict.allowed ? isFirst && guard.settings.logAllow : isFirst || guard.enforcing) {
      enforce(verdict, action, uri(single));
    }
  }

  void require(Operation operation, String what) {
    if (who != null) {
      enforce(guard.rules.decide(who, operation, what), Action.WRITE, what);
    }
  }

  /** Refuses another connection's id, unless the core lets this client relay. */
  void requireOwn(String connectionId) {
    if (!id.equals(connectionId) && !isLocal() && !isNetworkBridge) {
      require(Operation.USE_FOREIGN_ID, "another connection's id");
    }
  }

  private void enforce(Verdict verdict, Action action, String what) {
    guard.report.decided(this, verdict, action, what);
    if (!verdict.allowed && guard.enforcing) {
      throw new SecurityException(verdict.line);
    }
  }
}
