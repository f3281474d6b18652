package io.tenantry.activemq;

import java.util.ArrayList;
import java.util.HashMap;
import java.util.HashSet;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.stream.Collectors;
import org.apache.activemq.broker.ConnectionContext;
import org.apache.activemq.command.ActiveMQDestination;
import org.apache.activemq.command.ConsumerId;
import org.apache.activemq.command.TransactionId;

/** What the plugin knows about one connection's open transactions. */
final class Transactions {
  /** A message that a transaction has sent, and that counts against a quota until it ends. */
  private static final class Uncommitted {
    final StoredBytes account;
    final long size;
    final long delayMillis;

    Uncommitted(StoredBytes account, long size, long delayMillis) {
      this.account = account;
      this.size = size;
      this.delayMillis = delayMillis;
    }
  }

  private final ConnectionContext context;
  private final Map<TransactionId, Exception> refusals = new HashMap<>();
  private final Map<TransactionId, List<Uncommitted>> uncommitted = new HashMap<>();

  /**
   * Where each transaction has sent messages, with the generation under which that was first
   * allowed.
   */
  private final Map<TransactionId, Map<ActiveMQDestination, Long>> destinations = new HashMap<>();

  /** The consumers whose messages each transaction has acknowledged. */
  private final Map<TransactionId, Set<ConsumerId>> consumers = new HashMap<>();

  Transactions(ConnectionContext context) {
    this.context = context;
  }

  /** Only transactions that have begun get an entry, so that made-up ids take no memory. */
  private boolean isOpen(TransactionId id) {
    return id != null && context.getTransactions().containsKey(id);
  }

  /** Records that an operation in a transaction was refused, so that the commit is refused too. */
  synchronized void markRollbackOnly(TransactionId id, Exception refusal) {
    if (isOpen(id)) {
      refusals.putIfAbsent(id, refusal);
    }
  }

  synchronized void acknowledged(TransactionId id, ConsumerId consumer) {
    if (isOpen(id)) {
      consumers.computeIfAbsent(id, unused -> new HashSet<>()).add(consumer);
    }
  }

  /**
   * A consumer's messages have gone back to their queue, so no acknowledgement of them may commit.
   */
  synchronized void consumerEnded(ConsumerId consumer, Exception denial) {
    consumers.forEach(
        (id, acknowledged) -> {
          if (acknowledged.contains(consumer)) {
            markRollbackOnly(id, denial);
          }
        });
  }

  synchronized void sent(TransactionId id, ActiveMQDestination destination, long generation) {
    if (isOpen(id)) {
      destinations
          .computeIfAbsent(id, unused -> new HashMap<>())
          .putIfAbsent(destination, generation);
    }
  }

  /**
   * The destinations of a transaction's sends that were allowed under another generation than this
   * one.
   */
  synchronized List<ActiveMQDestination> allowedEarlier(TransactionId id, long generation) {
    return destinations.getOrDefault(id, Map.of()).entrySet().stream()
        .filter(it -> it.getValue() != generation)
        .map(Map.Entry::getKey)
        .collect(Collectors.toList());
  }

  /** The first refusal in a transaction, or null if it may commit. */
  synchronized Exception refusalIn(TransactionId id) {
    return refusals.get(id);
  }

  /** Reserves a message's bytes until its transaction ends. Returns false if none is open. */
  synchronized boolean reserve(TransactionId id, StoredBytes account, long size, long delayMillis) {
    if (!isOpen(id)) {
      return false;
    }
    account.reserve(size);
    uncommitted
        .computeIfAbsent(id, unused -> new ArrayList<>())
        .add(new Uncommitted(account, size, delayMillis));
    return true;
  }

  synchronized void end(TransactionId id, boolean committed) {
    refusals.remove(id);
    destinations.remove(id);
    consumers.remove(id);
    for (Uncommitted message : uncommitted.getOrDefault(id, List.of())) {
      if (committed && message.delayMillis > 0) {
        message.account.reserveFor(message.size, message.delayMillis);
      }
      message.account.release(message.size);
    }
    uncommitted.remove(id);
  }

  /** Ends every transaction of a connection that has closed. */
  synchronized void abandon() {
    List.copyOf(uncommitted.keySet()).forEach(id -> end(id, false));
    refusals.clear();
    destinations.clear();
    consumers.clear();
  }
}
