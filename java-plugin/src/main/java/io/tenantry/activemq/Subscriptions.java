package io.tenantry.activemq;

import io.tenantry.Action;
import io.tenantry.internal.DurableVerdict;
import io.tenantry.internal.Native;
import io.tenantry.internal.Principal.Role;
import java.util.List;
import org.apache.activemq.broker.Broker;
import org.apache.activemq.broker.ConnectionContext;
import org.apache.activemq.broker.region.Destination;
import org.apache.activemq.broker.region.DurableTopicSubscription;
import org.apache.activemq.command.ActiveMQDestination;
import org.apache.activemq.command.ConnectionError;
import org.apache.activemq.command.ConsumerControl;
import org.apache.activemq.command.ConsumerId;
import org.apache.activemq.command.ConsumerInfo;
import org.apache.activemq.command.RemoveInfo;
import org.apache.activemq.command.RemoveSubscriptionInfo;
import org.apache.activemq.util.BrokerSupport;
import org.apache.activemq.util.SubscriptionKey;

/**
 * Ends the subscriptions that a change of policy no longer allows, and leaves their connections
 * open.
 */
final class Subscriptions {
  /** The broker behind the plugin's own filters. */
  private final Broker broker;

  private final Guard guard;
  private final ClientIds clientIds;
  private final Quotas quotas;

  Subscriptions(Broker broker, Guard guard, ClientIds clientIds, Quotas quotas) {
    this.broker = broker;
    this.guard = guard;
    this.clientIds = clientIds;
    this.quotas = quotas;
  }

  /** Decides every subscription again, offline durable ones included. */
  void reviewAll() throws Exception {
    for (Client client : guard.clients()) {
      review(client);
    }
    if (!guard.hasPolicies()) {
      return;
    }
    for (DurableTopicSubscription durable : List.copyOf(clientIds.durables().values())) {
      ActiveMQDestination topic = durable.getActiveMQDestination();
      String holder = guard.journal.holderOf(durable.getSubscriptionKey());
      DurableVerdict verdict = guard.rules.decideDurable(holder, topic.getPhysicalName());
      if (!verdict.allowed) {
        guard.report.endedDurable(holder, topic, verdict.reason);
        delete(durable, "the durable subscription has ended: " + verdict.reason);
      }
    }
  }

  /** A bridge's subscriptions stay, since each of its messages is decided by itself. */
  void review(Client client) throws Exception {
    if (!client.is(Role.TENANT) || client.closedBecause() != null) {
      return;
    }
    for (ConsumerInfo consumer : client.consumers.open.values()) {
      ActiveMQDestination destination = consumer.getDestination();
      try {
        client.require(Action.READ, destination);
      } catch (SecurityException denial) {
        end(client, consumer.getConsumerId(), denial.getMessage());
        continue;
      }
      // A wider right may have opened a queue whose messages are already waiting.
      if (destination.isPattern()) {
        wakeQueues(broker, destination);
      }
    }
  }

  /** Has each queue that a wildcard or a composite matches look for messages to dispatch. */
  static void wakeQueues(Broker broker, ActiveMQDestination pattern) {
    if (pattern.isQueue()) {
      broker.getDestinations(pattern).forEach(Destination::wakeup);
    }
  }

  /**
   * Takes a consumer from the broker, and tells its client in the protocol's own way. MQTT has
   * none.
   */
  private void end(Client client, ConsumerId id, String why) throws Exception {
    synchronized (client.consumers) {
      ConsumerInfo consumer = client.consumers.open.remove(id);
      if (consumer == null) {
        return;
      }
      client.consumers.ended.put(id, why);
      client.transactions.consumerEnded(id, new SecurityException(why));
      quotas.releaseConsumer(client, consumer);
      consumer.setLastDeliveredSequenceId(RemoveInfo.LAST_DELIVERED_UNKNOWN);
      broker.removeConsumer(client.context, consumer);
    }
    if (client.protocol == Protocol.OPENWIRE || client.protocol == Protocol.AMQP) {
      ConsumerControl close = new ConsumerControl();
      close.setConsumerId(id);
      close.setClose(true);
      client.connection.dispatchAsync(close);
    }
    // An error would close an AMQP or MQTT connection, or a network bridge.
    if (client.protocol == Protocol.STOMP
        || client.protocol == Protocol.OPENWIRE && !client.isNetworkBridge) {
      ConnectionError error = new ConnectionError();
      error.setException(new SecurityException(why));
      client.connection.dispatchAsync(error);
    }
  }

  /** Deletes a durable subscription and what it holds, whether or not its client is connected. */
  void delete(DurableTopicSubscription durable, String why) throws Exception {
    SubscriptionKey key = durable.getSubscriptionKey();
    Client client = guard.client(durable.getContext());
    if (client != null && durable.isActive()) {
      end(client, durable.getConsumerInfo().getConsumerId(), why);
    }
    if (clientIds.durables().get(key) != durable) {
      return;
    }
    RemoveSubscriptionInfo removal = new RemoveSubscriptionInfo();
    removal.setClientId(key.getClientId());
    removal.setSubscriptionName(key.getSubscriptionName());
    ConnectionContext context = BrokerSupport.getConnectionContext(broker.getRoot()).copy();
    context.setClientId(key.getClientId());
    broker.removeSubscription(context, removal);
    forget(key);
  }

  /** Called once the broker has deleted a durable subscription. */
  void forget(SubscriptionKey key) {
    quotas.releaseDurable(Native.holderTenant(guard.journal.holderOf(key)), key);
    guard.journal.forget(key);
  }
}
