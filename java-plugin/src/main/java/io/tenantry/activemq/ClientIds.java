package io.tenantry.activemq;

import io.tenantry.Action;
import io.tenantry.internal.Native;
import io.tenantry.internal.Principal.Role;
import java.util.List;
import java.util.Map;
import java.util.UUID;
import java.util.concurrent.ConcurrentHashMap;
import java.util.stream.Stream;
import org.apache.activemq.broker.Broker;
import org.apache.activemq.broker.ConnectionContext;
import org.apache.activemq.broker.region.DurableTopicSubscription;
import org.apache.activemq.broker.region.RegionBroker;
import org.apache.activemq.broker.region.Subscription;
import org.apache.activemq.broker.region.TopicRegion;
import org.apache.activemq.command.ActiveMQDestination;
import org.apache.activemq.command.ConnectionId;
import org.apache.activemq.command.ConnectionInfo;
import org.apache.activemq.command.ConsumerId;
import org.apache.activemq.command.ConsumerInfo;
import org.apache.activemq.command.SessionId;
import org.apache.activemq.util.SubscriptionKey;

/** Keeps client ids, and the durable subscriptions that they name, apart by tenant. */
final class ClientIds {
  private final Guard guard;
  private final TopicRegion topics;

  /**
   * Tenants' clients whose id keeps no tenant prefix, so that they can resume a durable
   * subscription that was made before the plugin was installed.
   */
  private final Map<String, Client> unprefixed = new ConcurrentHashMap<>();

  ClientIds(Broker next, Guard guard) {
    this.guard = guard;
    topics = (TopicRegion) ((RegionBroker) next.getAdaptor(RegionBroker.class)).getTopicRegion();
  }

  /**
   * One that is older than the plugin's journal is known by the names that network bridges and
   * uplinks use.
   */
  boolean belongsToBridge(SubscriptionKey durable) {
    return Native.holderIsBridge(guard.journal.holderOf(durable))
        || !durable.getClientId().contains("|")
            && (durable.getSubscriptionName().startsWith("NC-DS_")
                || durable.getClientId().startsWith("uplink/"));
  }

  Map<SubscriptionKey, DurableTopicSubscription> durables() {
    return topics.getDurableSubscriptions();
  }

  /** What a durable subscription reads, or null if there is none. */
  ActiveMQDestination topicOf(String clientId, String name) {
    DurableTopicSubscription durable = durables().get(new SubscriptionKey(clientId, name));
    return durable == null ? null : durable.getConsumerInfo().getDestination();
  }

  /** Whether some durable subscription reads both of two destinations. */
  boolean shareDurable(ActiveMQDestination one, ActiveMQDestination other) {
    return one.isTopic()
        && other.isTopic()
        && durables().values().stream().anyMatch(it -> it.matches(one) && it.matches(other));
  }

  void scope(Client client, ConnectionContext context, ConnectionInfo info) throws Exception {
    String id = info.getClientId();
    if (id == null) {
      return;
    }
    Client holder = client.isLocal() ? unprefixed.get(id) : null;
    if (holder != null) {
      holder.connection.stop();
    }
    String scoped = client.who.scopeClientId(id);
    if (scoped.equals(id)) {
      return;
    }
    if (ownsOlderDurables(client, id)) {
      unprefixed.putIfAbsent(id, client);
      return;
    }
    info.setClientId(scoped);
    context.setClientId(scoped);
    Internals.setMqttClientId(client.connection.getTransport(), scoped);
  }

  /**
   * An offline durable subscription keeps its last consumer id, in a table that all clients share.
   * If a new consumer of any tenant has that id, the subscription is given a random one, so that
   * ActiveMQ does not take the one for the other.
   */
  void freeConsumerId(ConnectionContext context, ConsumerInfo newcomer) {
    Subscription holder = topics.getSubscriptions().get(newcomer.getConsumerId());
    if (holder instanceof DurableTopicSubscription) {
      DurableTopicSubscription durable = (DurableTopicSubscription) holder;
      SubscriptionKey key =
          new SubscriptionKey(context.getClientId(), newcomer.getSubscriptionName());
      if (!durable.isActive()
          && !(newcomer.isDurable() && key.equals(durable.getSubscriptionKey()))) {
        ConsumerId unused =
            new ConsumerId(new SessionId(new ConnectionId(UUID.randomUUID().toString()), 1), 1);
        durable.getConsumerInfo().setConsumerId(unused);
        topics.getSubscriptions().put(unused, durable);
        topics.getSubscriptions().remove(newcomer.getConsumerId(), durable);
      }
    }
  }

  void release(Client client, String clientId) {
    if (clientId != null) {
      unprefixed.remove(clientId, client);
    }
  }

  private boolean ownsOlderDurables(Client client, String id) {
    if (id.contains("|") || client.who.hasOwnClientIds) {
      return false;
    }
    List<DurableTopicSubscription> durables = topics.lookupSubscriptions(id);
    return !durables.isEmpty()
        && durables.stream().allMatch(durable -> mayTakeOver(client, durable));
  }

  /**
   * A guest may read an owner's topic, but the owner's subscriptions to it are never the guest's.
   */
  private boolean mayTakeOver(Client client, DurableTopicSubscription durable) {
    ActiveMQDestination topics = durable.getConsumerInfo().getDestination();
    return !belongsToBridge(durable.getSubscriptionKey())
        && client.decide(Action.READ, topics).allowed
        && (!client.is(Role.TENANT)
            || Stream.of(Client.members(topics))
                .allMatch(topic -> client.who.tenant.equals(client.stampFor(topic).tenant)));
  }
}
