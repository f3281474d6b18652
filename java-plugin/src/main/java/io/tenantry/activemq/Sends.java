package io.tenantry.activemq;

import io.tenantry.Action;
import io.tenantry.internal.Principal.Role;
import io.tenantry.internal.Rules.Operation;
import io.tenantry.internal.Verdict;
import java.io.IOException;
import java.util.Objects;
import java.util.Optional;
import org.apache.activemq.ScheduledMessage;
import org.apache.activemq.broker.Broker;
import org.apache.activemq.broker.ConnectionContext;
import org.apache.activemq.broker.ProducerBrokerExchange;
import org.apache.activemq.command.ActiveMQDestination;
import org.apache.activemq.command.ActiveMQQueue;
import org.apache.activemq.command.Message;
import org.apache.activemq.util.BrokerSupport;

/** Checks and stamps the messages that clients and bridges send. */
final class Sends {
  private static final String QUARANTINE = "ActiveMQ.Quarantine";
  private static final String NO_REPLY = "ActiveMQ.NoReplyAcrossBridge";

  private final Broker next;
  private final Guard guard;
  private final Quotas quotas;
  private final boolean scheduling;
  private final boolean brokerNamesSenders;

  Sends(Broker next, Guard guard, Quotas quotas) {
    this.next = next;
    this.guard = guard;
    this.quotas = quotas;
    this.scheduling = next.getBrokerService().isSchedulerSupport();
    this.brokerNamesSenders = guard.enforcing && next.getBrokerService().isPopulateJMSXUserID();
  }

  void send(Client client, ProducerBrokerExchange exchange, Message message) throws Exception {
    if (client.is(Role.BRIDGE)) {
      relay(client, exchange, message);
      return;
    }
    ActiveMQDestination destination = message.getDestination();
    if (!client.isLocal()) {
      check(client, message);
    }
    if (!guard.enforcing) {
      next.send(exchange, message);
    } else if (!destination.isComposite()) {
      stampAndSend(client, exchange, message);
    } else {
      // Each member gets its own stamp.
      exchange.setMutable(true);
      for (ActiveMQDestination member : destination.getCompositeDestinations()) {
        Message copy = message.copy();
        copy.setMemoryUsage(null);
        copy.setOriginalDestination(destination);
        copy.setDestination(member);
        stampAndSend(client, exchange, copy);
      }
    }
  }

  private void check(Client client, Message message) throws IOException {
    client.requireOwn(message.getProducerId().getConnectionId());
    client.requireOwn(message.getMessageId().getProducerId().getConnectionId());
    client.require(Action.WRITE, message.getDestination());
    if (message.getReplyTo() != null) {
      client.require(Action.WRITE, message.getReplyTo());
    }
    if (repeats(message)) {
      client.require(Operation.SCHEDULE_REPEATS, message.getDestination().getPhysicalName());
    }
    quotas.admitMessage(client, message);
    if (guard.enforcing) {
      // These fields are the broker's to write.
      message.setOriginalDestination(null);
      message.setOriginalTransactionId(null);
      message.setBrokerPath(null);
      message.setDataStructure(null);
      message.setTargetConsumerId(null);
    }
  }

  private boolean repeats(Message message) throws IOException {
    return scheduling
        && (message.getProperty(ScheduledMessage.AMQ_SCHEDULED_CRON) != null
            || !"0"
                .equals(
                    Objects.toString(
                        message.getProperty(ScheduledMessage.AMQ_SCHEDULED_REPEAT), "0")));
  }

  private void stampAndSend(Client client, ProducerBrokerExchange exchange, Message message)
      throws Exception {
    stamp(client, message.getDestination())
        .apply(message, client.isLocal() ? guard.ownIdentity : client.identity());
    deliver(exchange, message);
  }

  private Stamp stamp(Client client, ActiveMQDestination single) throws IOException {
    Client.Known known = client.known(single);
    if (known.stamp == null) {
      // A temporary destination is its creator's.
      Client owner = known.creator != null && known.creator.who != null ? known.creator : client;
      known.stamp =
          new Stamp(
              guard.rules.stamp(owner.who, single.isTemporary() ? "" : single.getPhysicalName()));
    }
    return known.stamp;
  }

  /**
   * A producer with a destination keeps its first target, whatever later messages name. The checked
   * name must win.
   */
  private void deliver(ProducerBrokerExchange exchange, Message message) throws Exception {
    if (exchange.getRegionDestination() != null
        && !exchange
            .getRegionDestination()
            .getActiveMQDestination()
            .equals(message.getDestination())) {
      exchange.setMutable(true);
    }
    if (brokerNamesSenders) {
      Internals.setUserName(exchange.getConnectionContext(), message.getUserID());
    }
    next.send(exchange, message);
  }

  /** Passes on what the broker itself sends, such as a dead letter, with the sender that it has. */
  void forward(ProducerBrokerExchange exchange, Message message) throws Exception {
    ConnectionContext shared = exchange.getConnectionContext();
    if (brokerNamesSenders && shared != null) {
      exchange.setConnectionContext(shared.copy());
      Internals.setUserName(exchange.getConnectionContext(), message.getUserID());
    }
    next.send(exchange, message);
  }

  private void relay(Client bridge, ProducerBrokerExchange exchange, Message message)
      throws Exception {
    ActiveMQDestination destination = message.getDestination();
    String claimed = Objects.toString(message.getProperty(Stamp.TENANT), null);
    String refusal = judge(bridge, message, claimed);
    if (!guard.enforcing) {
      next.send(exchange, message);
      return;
    }
    if (refusal != null) {
      quarantine(bridge, message, claimed, refusal);
      return;
    }
    try {
      quotas.admitMessage(bridge, message);
    } catch (SecurityException overLimit) {
      if (!bridge.fragile) {
        throw overLimit;
      }
      // Only a non-persistent message comes with nobody waiting for the answer.
      if (message.isResponseRequired()) {
        throw HandBack.refusal(overLimit.getMessage());
      }
      return;
    }
    if (claimed == null) {
      stamp(bridge, destination).adopt(message);
    } else if (!bridge.fragile) {
      message.setUserID(Objects.toString(message.getProperty(Stamp.RELAYED_USER), null));
      message.removeProperty(Stamp.RELAYED_USER);
    }
    if (message.getReplyTo() != null
        && !bridge.decide(Action.WRITE, message.getReplyTo()).allowed) {
      message.setReplyTo(new ActiveMQQueue(NO_REPLY));
    }
    message.setDataStructure(null);
    try {
      deliver(exchange, message);
    } catch (IOException | InterruptedException outage) {
      throw outage;
    } catch (Exception rejection) {
      // The bridge would fail, and bring the same message again.
      if (!bridge.fragile
          || next.getBrokerService().isStopping()
          || bridge.closedBecause() != null) {
        throw rejection;
      }
      Message copy = message.copy();
      copy.setDestination(destination);
      String reason = "the broker rejected the message: " + rejection.getClass().getSimpleName();
      guard.report.denied(
          bridge,
          Action.WRITE,
          Client.uri(destination),
          reason,
          "QUARANTINE from " + bridge.identity() + " : " + reason);
      quarantine(bridge, copy, claimed, reason);
    }
  }

  /** Why a bridge may not deliver the message, or null. */
  private String judge(Client bridge, Message message, String claimed) throws IOException {
    ActiveMQDestination destination = message.getDestination();
    Client.Known known = bridge.known(destination);
    Verdict verdict = null;
    if (repeats(message)) {
      verdict =
          guard.rules.decide(bridge.who, Operation.SCHEDULE_REPEATS, destination.getPhysicalName());
    } else if (!Optional.ofNullable(claimed).equals(known.imported)) {
      verdict = guard.rules.decideImport(bridge.who, Client.uri(destination), claimed);
      known.imported = verdict.allowed ? Optional.ofNullable(claimed) : null;
    }
    if (verdict == null) {
      return null;
    }
    guard.report.decided(bridge, verdict, Action.WRITE, Client.uri(destination));
    return verdict.allowed ? null : verdict.reason;
  }

  /**
   * Keeps the message for the operator. Returning normally acknowledges it, so the bridge stays up.
   */
  private void quarantine(Client bridge, Message message, String claimed, String reason)
      throws Exception {
    message.removeProperty(Stamp.TENANT);
    message.removeProperty(ScheduledMessage.AMQ_SCHEDULED_CRON);
    message.removeProperty(ScheduledMessage.AMQ_SCHEDULED_PERIOD);
    message.removeProperty(ScheduledMessage.AMQ_SCHEDULED_DELAY);
    message.setProperty("tenantry_claimed_tenant", Objects.toString(claimed, ""));
    message.setProperty("tenantry_destination", Client.uri(message.getDestination()));
    message.setProperty("tenantry_bridge", bridge.identity());
    message.setProperty("tenantry_reason", reason);
    message.setPersistent(true);
    message.setExpiration(0);
    ConnectionContext context = BrokerSupport.getConnectionContext(next).copy();
    BrokerSupport.resendNoCopy(context, message, new ActiveMQQueue(QUARANTINE));
    guard.report.quarantines.increment();
  }
}
