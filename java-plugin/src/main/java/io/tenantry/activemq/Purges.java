package io.tenantry.activemq;

import io.tenantry.internal.Native;
import io.tenantry.internal.Purge;
import java.util.List;
import java.util.stream.Stream;
import org.apache.activemq.broker.Broker;
import org.apache.activemq.broker.region.Destination;
import org.apache.activemq.broker.region.DurableTopicSubscription;
import org.apache.activemq.broker.region.Queue;
import org.apache.activemq.broker.region.Topic;
import org.apache.activemq.broker.scheduler.Job;
import org.apache.activemq.broker.scheduler.JobScheduler;
import org.apache.activemq.broker.scheduler.SchedulerBroker;
import org.apache.activemq.command.ActiveMQDestination;
import org.apache.activemq.command.Message;
import org.apache.activemq.openwire.OpenWireFormat;
import org.apache.activemq.util.BrokerSupport;
import org.apache.activemq.util.ByteSequence;
import org.apache.activemq.util.SubscriptionKey;

/** Deletes what the broker stores for a tenant that its region has removed with a purge. */
final class Purges {
  private static final long CLOSE_WAIT_MILLIS = 5000;

  /** The broker behind the plugin's own filters. */
  private final Broker broker;

  private final Guard guard;
  private final ClientIds clientIds;
  private final Quotas quotas;
  private final Subscriptions subscriptions;

  Purges(
      Broker broker, Guard guard, ClientIds clientIds, Quotas quotas, Subscriptions subscriptions) {
    this.broker = broker;
    this.guard = guard;
    this.clientIds = clientIds;
    this.quotas = quotas;
    this.subscriptions = subscriptions;
  }

  /**
   * Carries out one tenant's purge if that is still to be done, or every tenant's if it is null.
   */
  void catchUp(String tenant) throws Exception {
    for (Purge purge : guard.rules.purges(tenant)) {
      if (!guard.journal.hasCarriedOut(purge)) {
        carryOut(purge.tenant);
      }
    }
  }

  private synchronized void carryOut(String tenant) throws Exception {
    // Another thread may have done it while this one waited, or the name may have a later tenant by
    // now.
    for (Purge purge : guard.rules.purges(tenant)) {
      if (!guard.journal.hasCarriedOut(purge)) {
        awaitClosing(tenant);
        deleteJobs(purge);
        deleteDurables(purge);
        for (Destination destination :
            List.copyOf(quotas.usageOfTenant(tenant).destinations.values())) {
          delete(destination, purge);
        }
        guard.journal.carriedOut(purge);
        guard.report.purgedTenant(guard.ownIdentity, tenant);
      }
    }
  }

  /** A connection that is being closed may still be storing a message. */
  private void awaitClosing(String tenant) throws InterruptedException {
    long deadline = System.currentTimeMillis() + CLOSE_WAIT_MILLIS;
    for (Client client : guard.clients()) {
      if (client.who != null && tenant.equals(client.who.tenant)) {
        guard.recheck(client);
        while (client.closedBecause() != null
            && guard.client(client.id) == client
            && System.currentTimeMillis() < deadline) {
          Thread.sleep(10);
        }
      }
    }
  }

  private void deleteJobs(Purge purge) throws Exception {
    SchedulerBroker scheduling = (SchedulerBroker) broker.getAdaptor(SchedulerBroker.class);
    if (scheduling == null) {
      return;
    }
    JobScheduler scheduler = scheduling.getJobScheduler();
    OpenWireFormat format = new OpenWireFormat();
    format.setVersion(broker.getBrokerService().getStoreOpenWireVersion());
    for (Job job : scheduler.getAllJobs()) {
      Message message = (Message) format.unmarshal(new ByteSequence(job.getPayload()));
      ActiveMQDestination target = message.getDestination();
      String owner =
          target.isTemporary()
              ? Stamp.tenantOf(message)
              : guard.rules.owner(target.getPhysicalName());
      if (purge.tenant.equals(owner) && covers(purge, message, job.getStart())) {
        scheduler.remove(job.getJobId());
      }
    }
    if (purge.coversAll()) {
      quotas.usageOfTenant(purge.tenant).bytes.releaseScheduled();
    }
  }

  /** Deletes those that the tenant holds, and anyone's that read its topics alone. */
  private void deleteDurables(Purge purge) throws Exception {
    for (DurableTopicSubscription durable : List.copyOf(clientIds.durables().values())) {
      SubscriptionKey key = durable.getSubscriptionKey();
      boolean isTenants =
          purge.tenant.equals(Native.holderTenant(guard.journal.holderOf(key)))
              || Stream.of(Client.members(durable.getActiveMQDestination()))
                  .allMatch(
                      topic -> purge.tenant.equals(guard.rules.owner(topic.getPhysicalName())));
      if (isTenants && guard.journal.madeAt(key) < purge.before) {
        subscriptions.delete(
            durable, "the durable subscription has ended: its tenant has been removed");
      }
    }
  }

  /**
   * A destination that a later tenant of the same name is using loses only its earlier messages.
   */
  private void delete(Destination destination, Purge purge) throws Exception {
    ActiveMQDestination name = destination.getActiveMQDestination();
    if (name.isTemporary()) {
      return;
    }
    boolean inUse = !purge.coversAll() && !destination.getConsumers().isEmpty();
    if (destination instanceof Queue) {
      Queue queue = (Queue) destination;
      if (purge.coversAll()) {
        queue.purge();
      } else {
        queue.removeMatchingMessages(
            (context, message) ->
                covers(purge, message.getMessage(), message.getMessage().getBrokerInTime()),
            -1);
        inUse |= queue.getDestinationStatistics().getMessages().getCount() > 0;
      }
    }
    Message retained = Internals.retainedBy(destination);
    if (retained != null && !covers(purge, retained, retained.getBrokerInTime())) {
      inUse = true;
    } else if (retained != null) {
      Internals.dropRetained((Topic) destination);
    }
    if (!inUse) {
      // With a timeout other than 0, the broker removes a destination that still has consumers.
      broker.removeDestination(BrokerSupport.getConnectionContext(broker.getRoot()), name, 1);
    }
  }

  /** A message that was stored with no time of arrival goes by the time that ActiveMQ recorded. */
  private static boolean covers(Purge purge, Message message, long recorded) {
    return (message.getArrival() > 0 ? Math.min(message.getArrival(), recorded) : recorded)
        < purge.before;
  }
}
