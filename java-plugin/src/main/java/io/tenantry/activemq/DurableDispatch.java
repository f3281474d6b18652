package io.tenantry.activemq;

import io.tenantry.internal.DurableVerdict;
import io.tenantry.internal.Limit;
import java.io.IOException;
import java.util.ArrayList;
import java.util.Collections;
import java.util.HashSet;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.WeakHashMap;
import org.apache.activemq.broker.region.DurableTopicSubscription;
import org.apache.activemq.broker.region.MessageReference;
import org.apache.activemq.broker.region.Subscription;
import org.apache.activemq.broker.region.Topic;
import org.apache.activemq.broker.region.policy.DispatchPolicy;
import org.apache.activemq.filter.MessageEvaluationContext;
import org.apache.activemq.store.TopicMessageStore;
import org.apache.activemq.util.SubscriptionKey;

/**
 * Keeps a topic's messages from the durable subscriptions that may not collect them: those whose
 * holder lacks the right, and those of a guest that is at its limit on bytes. A topic calls its
 * dispatch policy once for each message, whether or not the subscribers are connected.
 */
final class DurableDispatch implements DispatchPolicy {
  /** What the core says about one subscription to this topic. */
  private static final class Permission {
    final long generation;
    final String holder;
    final boolean allowed;

    /**
     * The guest that the subscription's messages count against, or null if the topic's owner pays.
     */
    final Usage guest;

    Permission(long generation, String holder, boolean allowed, Usage guest) {
      this.generation = generation;
      this.holder = holder;
      this.allowed = allowed;
      this.guest = guest;
    }
  }

  private final Topic topic;
  private final DispatchPolicy next;
  private final Guard guard;
  private final Quotas quotas;
  private final Map<Subscription, Permission> permissions =
      Collections.synchronizedMap(new WeakHashMap<>());

  private DurableDispatch(Topic topic, Guard guard, Quotas quotas) {
    this.topic = topic;
    this.next = topic.getDispatchPolicy();
    this.guard = guard;
    this.quotas = quotas;
  }

  static void install(Topic topic, Guard guard, Quotas quotas) {
    if (of(topic) == null) {
      topic.setDispatchPolicy(new DurableDispatch(topic, guard, quotas));
    }
  }

  /** The one that is installed on a destination, or null. */
  static DurableDispatch of(Object destination) {
    Object policy = destination instanceof Topic ? ((Topic) destination).getDispatchPolicy() : null;
    return policy instanceof DurableDispatch ? (DurableDispatch) policy : null;
  }

  @Override
  public boolean dispatch(
      MessageReference message, MessageEvaluationContext evaluation, List<Subscription> subscribers)
      throws Exception {
    if (!guard.hasPolicies()) {
      return next.dispatch(message, evaluation, subscribers);
    }
    Set<Subscription> missing = null;
    for (Subscription subscriber : subscribers) {
      if (subscriber instanceof DurableTopicSubscription
          && !collects((DurableTopicSubscription) subscriber, message)) {
        // This tells the store that the subscription does not need the message.
        subscriber.unmatched(message);
        missing = missing == null ? new HashSet<>() : missing;
        missing.add(subscriber);
      }
    }
    if (missing == null) {
      return next.dispatch(message, evaluation, subscribers);
    }
    List<Subscription> rest = new ArrayList<>(subscribers);
    rest.removeAll(missing);
    return next.dispatch(message, evaluation, rest);
  }

  private boolean collects(DurableTopicSubscription durable, MessageReference message) {
    Permission permission = permissionOf(durable);
    Limit limit = permission.guest == null ? null : permission.guest.limits().bytes;
    if (!permission.allowed || limit == null) {
      return permission.allowed;
    }
    // The store already counts a persistent message as this subscription's.
    if (permission.guest.bytes.tryAdd(message.getSize(), limit.maximum, message.isPersistent())) {
      return true;
    }
    guard.report.missed(permission.holder, topic.getActiveMQDestination(), limit.refusal);
    return false;
  }

  private Permission permissionOf(DurableTopicSubscription durable) {
    String holder = guard.journal.holderOf(durable.getSubscriptionKey());
    long generation = guard.generation();
    Permission permission = permissions.get(durable);
    if (permission == null
        || permission.generation != generation
        || !permission.holder.equals(holder)) {
      DurableVerdict verdict = guard.rules.decideDurable(holder, topic.getName());
      String owner = guard.rules.owner(topic.getName());
      boolean isGuest = owner != null && verdict.account != null && !owner.equals(verdict.account);
      permission =
          new Permission(
              generation,
              holder,
              verdict.allowed,
              isGuest ? quotas.usageOfTenant(verdict.account) : null);
      permissions.put(durable, permission);
      if (isGuest) {
        permission.guest.asGuest.put(durable.getSubscriptionKey(), durable);
      }
    }
    return permission;
  }

  boolean isGuest(Subscription subscriber) {
    return subscriber instanceof DurableTopicSubscription
        && permissionOf((DurableTopicSubscription) subscriber).guest != null;
  }

  boolean hasGuests() {
    return guard.hasPolicies()
        && topic.getDurableTopicSubs().values().stream().anyMatch(this::isGuest);
  }

  /**
   * The longest backlog among the subscribers that the topic's owner pays for. They share their
   * messages.
   */
  long heldForOwner() throws IOException {
    long held = 0;
    for (Subscription subscriber : topic.getConsumers()) {
      if (!(subscriber instanceof DurableTopicSubscription)) {
        held =
            Math.max(
                held, subscriber.getPendingMessageSize() + subscriber.getInFlightMessageSize());
      }
    }
    TopicMessageStore store = (TopicMessageStore) topic.getMessageStore();
    for (DurableTopicSubscription durable : topic.getDurableTopicSubs().values()) {
      SubscriptionKey key = durable.getSubscriptionKey();
      if (!isGuest(durable)) {
        // A wildcard's own figure covers all of its topics, and the store's leaves out what is not
        // persistent.
        boolean single = topic.getActiveMQDestination().equals(durable.getActiveMQDestination());
        held =
            Math.max(
                held,
                single || store == null
                    ? durable.getPendingMessageSize()
                    : store.getMessageSize(key.getClientId(), key.getSubscriptionName()));
      }
    }
    return held;
  }
}
