package io.tenantry.activemq;

import io.tenantry.Action;
import java.util.List;
import java.util.Map;
import java.util.UUID;
import java.util.concurrent.ConcurrentHashMap;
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
  private final TopicRegion topics;

  /**
   * Tenants' clients whose id keeps no tenant prefix, so that they can resume a durable
   * subscription that was made before the plugin was installed.
   */
  private final Map<String, Client> unprefixed = new ConcurrentHashMap<>();

  ClientIds(Broker next) {
    topics = (TopicRegion) ((RegionBroker) next.getAdaptor(RegionBroker.class)).getTopicRegion();
  }

  static boolean belongsToBridge(SubscriptionKey durable) {
    return !durable.getClientId().contains("|")
        && durable.getSubscriptionName().startsWith("NC-DS_");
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
   * It gets a new one before another consumer, which may be any tenant's, would be mistaken for it.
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
    if (id.contains("|")) {
      return false;
    }
    List<DurableTopicSubscription> durables = topics.lookupSubscriptions(id);
    return !durables.isEmpty()
        && durables.stream()
            .allMatch(
                durable ->
                    !belongsToBridge(durable.getSubscriptionKey())
                        && client.decide(Action.READ, durable.getConsumerInfo().getDestination())
                            .allowed);
  }
}
