package io.tenantry.activemq;

import io.tenantry.Action;
import io.tenantry.internal.Principal;
import io.tenantry.internal.Principal.Role;
import io.tenantry.internal.Rules.Operation;
import io.tenantry.internal.Verdict;
import java.io.IOException;
import java.util.Map;
import java.util.Optional;
import java.util.concurrent.ConcurrentHashMap;
import org.apache.activemq.broker.ConnectionContext;
import org.apache.activemq.broker.TransportConnection;
import org.apache.activemq.command.ActiveMQDestination;
import org.apache.activemq.command.ConsumerId;
import org.apache.activemq.command.ConsumerInfo;
import org.apache.activemq.network.DemandForwardingBridgeSupport;

/**
 * One connection, and the core's answers about it, which it remembers so that steady traffic does
 * not cross JNI.
 */
final class Client {
  static final String UNIDENTIFIED = "unidentified";
  private static final int REMEMBERED = 256;

  /** What the core said about one single destination. */
  static final class Known {
    final Verdict[] verdicts = new Verdict[Action.values().length];

    /** Who made a temporary destination. Its name may pass to another connection. */
    final Client creator;

    boolean reported;
    Stamp stamp;

    /** The stamp that was last allowed on a bridge's message, which may have had none. */
    Optional<String> imported;

    Quotas.Usage usage;

    Known(Client creator) {
      this.creator = creator;
    }
  }

  private static final class Memory {
    final long generation;
    final Map<ActiveMQDestination, Known> known = new ConcurrentHashMap<>();

    Memory(long generation) {
      this.generation = generation;
    }
  }

  final String id;
  final String remote;
  final TransportConnection connection;

  /** Null only in audit mode, for a client that would have been refused. */
  final Principal who;

  /** Whether it is one of ActiveMQ's own bridges, which a single exception would tear down. */
  final boolean fragile;

  /** A bridge's consumers, as they were narrowed. One with no destination was left out. */
  final Map<ConsumerId, ConsumerInfo> narrowed = new ConcurrentHashMap<>(1);

  /** Whether it is a bridge that has subscribed to a wildcard. */
  volatile boolean wildcards;

  private final Guard guard;

  /** The bridge in this process that the connection is a half of, or null. */
  private final DemandForwardingBridgeSupport bridge;

  private volatile Memory memory = new Memory(-1);
  private volatile String closedBecause;

  Client(Guard guard, ConnectionContext context, Principal who) {
    this.guard = guard;
    this.id = context.getConnectionId().getValue();
    this.connection = (TransportConnection) context.getConnection();
    this.remote = connection.getRemoteAddress();
    this.who = who;
    this.bridge = Internals.bridgeOf(connection.getTransport());
    this.fragile = is(Role.BRIDGE) && !Origin.isTranslated(connection.getTransport());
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

  String identity() {
    return who == null ? UNIDENTIFIED : who.identity;
  }

  /** Why the plugin closed the connection, or null. */
  String closedBecause() {
    return closedBecause;
  }

  synchronized void close(String reason) {
    if (closedBecause == null) {
      closedBecause = reason;
      guard.report.closing(this, reason);
      if (guard.enforcing) {
        IOException cause = new IOException(reason);
        if (bridge != null) {
          // A bridge dials again after a failure, and stays down if its local half merely stops.
          bridge.serviceRemoteException(cause);
        }
        connection.stopAsync(cause);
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

  Known known(ActiveMQDestination single) {
    Memory current = memory;
    long generation = guard.generation();
    if (current.generation != generation || current.known.size() >= REMEMBERED) {
      current = new Memory(generation);
      memory = current;
    }
    Client creator = single.isTemporary() ? guard.creatorOf(single) : null;
    Known known = current.known.get(single);
    if (known == null || known.creator != creator) {
      known = new Known(creator);
      current.known.put(single, known);
    }
    return known;
  }

  /** The core's decision, for a client that has a principal. Nothing is reported. */
  Verdict decide(Action action, ActiveMQDestination single) {
    return decide(known(single), action, single);
  }

  private Verdict decide(Known known, Action action, ActiveMQDestination single) {
    Verdict verdict = known.verdicts[action.ordinal()];
    if (verdict == null) {
      Principal creator = known.creator == null ? null : known.creator.who;
      verdict =
          single.isTemporary() && !single.isComposite()
              ? guard.rules.decideTemporary(
                  who, action, single.getPhysicalName(), known.creator == this, creator)
              : guard.rules.decide(who, action, uri(single));
      known.verdicts[action.ordinal()] = verdict;
    }
    return verdict;
  }

  /** Reports a denial of any member, and throws it unless in audit mode. */
  void require(Action action, ActiveMQDestination destination) {
    if (destination.isComposite()) {
      // The core refuses a whole that is empty or too long. A bridge lists many advisory topics in
      // one name.
      if (!fragile || members(destination).length == 0) {
        require(known(destination), action, destination);
      }
      for (ActiveMQDestination member : members(destination)) {
        require(action, member);
      }
    } else {
      require(known(destination), action, destination);
    }
  }

  void require(Known known, Action action, ActiveMQDestination single) {
    if (who == null) {
      if (!known.reported) {
        known.reported = true;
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
    boolean fresh = known.verdicts[action.ordinal()] == null;
    Verdict verdict = decide(known, action, single);
    if (verdict.allowed
        ? fresh && guard.settings.logAllow
        : guard.enforcing || !known.reported || fresh) {
      known.reported = true;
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
    if (!id.equals(connectionId) && !isLocal() && !fragile) {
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
