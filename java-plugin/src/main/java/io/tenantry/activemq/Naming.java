package io.tenantry.activemq;

import io.tenantry.internal.Native;
import io.tenantry.internal.Principal.Role;
import io.tenantry.internal.Resolution;
import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;
import java.util.function.Function;
import org.apache.activemq.command.ActiveMQDestination;
import org.apache.activemq.command.ActiveMQQueue;
import org.apache.activemq.command.ActiveMQTopic;

/**
 * The core's answers about one client's plain names, under one generation of the policy. A method
 * returns the very destination that it was given if the name does not change.
 */
final class Naming {
  private static final int MAX_REMEMBERED = 256;

  /** A name as the client gave it, and what it means. */
  static final class Resolved {
    final ActiveMQDestination given;
    final ActiveMQDestination stored;

    /** Whether a subscription with this name sees plain names, in at least some messages. */
    final boolean isPlain;

    /** For a composite with members of both forms, the form of each destination. Otherwise null. */
    private final Map<ActiveMQDestination, Boolean> takenAsStored;

    private Resolved(ActiveMQDestination given, Resolution resolution) {
      this.given = given;
      this.stored = renamed(given, resolution.stored);
      this.isPlain = resolution.isPlain;
      this.takenAsStored = resolution.isMixed ? new ConcurrentHashMap<>() : null;
    }

    /** Whether a subscription with this name sees plain names in a message from this place. */
    boolean isPlainAt(ActiveMQDestination place) {
      return takenAsStored == null
          ? isPlain
          : !remembered(
              takenAsStored, place, it -> Native.takesAsStored(Client.uri(given), Client.uri(it)));
    }
  }

  final long generation;

  /** Whether the tenant's policy says {@code names = "plain"}. */
  final boolean isPlain;

  private final Guard guard;
  private final Client client;
  private final Map<ActiveMQDestination, Resolved> resolved = new ConcurrentHashMap<>(2);
  private final Map<ActiveMQDestination, ActiveMQDestination> shown = new ConcurrentHashMap<>(2);
  private final Map<ActiveMQDestination, ActiveMQDestination> fenced = new ConcurrentHashMap<>(2);

  Naming(Guard guard, Client client) {
    this.guard = guard;
    this.client = client;
    this.generation = guard.generation();
    this.isPlain =
        guard.hasPolicies() && client.is(Role.TENANT) && guard.rules.hasPlainNames(client.who);
  }

  /** The stored form of a name that the client gives, which may be null. */
  ActiveMQDestination resolve(ActiveMQDestination given) {
    if (!isPlain || given == null || given.isTemporary()) {
      return given;
    }
    Resolved answer = lookUp(given);
    return answer.stored == answer.given ? given : answer.stored;
  }

  Resolved lookUp(ActiveMQDestination given) {
    Resolved known = resolved.get(given);
    return known != null
        ? known
        : remembered(
            resolved,
            given,
            it -> new Resolved(it, guard.rules.resolve(client.who, Client.uri(it))));
  }

  String resolveSelector(ActiveMQDestination given, String selector) {
    return selector == null
        ? null
        : guard.rules.resolveSelector(client.who, Client.uri(given), selector);
  }

  /** The plain form of a stored name, which may be null. */
  ActiveMQDestination present(ActiveMQDestination stored) {
    if (stored == null || stored.isTemporary()) {
      return stored;
    }
    ActiveMQDestination plain = shown.get(stored);
    if (plain == null) {
      plain =
          remembered(
              shown, stored, it -> renamed(it, guard.rules.present(client.who, Client.uri(it))));
    }
    return plain.equals(stored) ? stored : plain;
  }

  /** Keeps a stored reply-to, which may be null, from passing for one of the client's own names. */
  ActiveMQDestination fence(ActiveMQDestination replyTo) {
    if (!isPlain || replyTo == null || replyTo.isTemporary()) {
      return replyTo;
    }
    ActiveMQDestination safe =
        remembered(
            fenced,
            replyTo,
            it -> renamed(it, guard.rules.fenceReplyTo(client.who, Client.uri(it))));
    return safe.equals(replyTo) ? replyTo : safe;
  }

  private static <T> T remembered(
      Map<ActiveMQDestination, T> answers,
      ActiveMQDestination name,
      Function<ActiveMQDestination, T> ask) {
    T answer = answers.get(name);
    if (answer == null) {
      if (answers.size() >= MAX_REMEMBERED) {
        answers.clear();
      }
      answer = ask.apply(name);
      answers.put(name, answer);
    }
    return answer;
  }

  /** ActiveMQ's own factory would take the type of a composite's first member for the whole's. */
  private static ActiveMQDestination renamed(ActiveMQDestination old, String name) {
    if (old.isTemporary() || name.equals(old.getPhysicalName())) {
      return old;
    }
    return old.isQueue() ? new ActiveMQQueue(name) : new ActiveMQTopic(name);
  }
}
