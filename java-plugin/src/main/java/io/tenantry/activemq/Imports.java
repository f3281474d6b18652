package io.tenantry.activemq;

import io.tenantry.Action;
import io.tenantry.internal.Names;
import io.tenantry.internal.Property;
import io.tenantry.internal.RelayedStamp;
import io.tenantry.internal.Rules.Operation;
import io.tenantry.internal.Verdict;
import java.io.IOException;
import java.util.Objects;
import org.apache.activemq.broker.ConnectionContext;
import org.apache.activemq.broker.ProducerBrokerExchange;
import org.apache.activemq.command.ActiveMQDestination;
import org.apache.activemq.command.ActiveMQQueue;
import org.apache.activemq.command.Message;
import org.apache.activemq.util.BrokerSupport;

/** Checks the messages that bridges bring, and delivers, quarantines or hands back each one. */
final class Imports {
  private final ProducerFilter producers;
  private final Guard guard;
  private final Quotas quotas;
  private final Schedule schedule;

  Imports(ProducerFilter producers, Guard guard, Quotas quotas, Schedule schedule) {
    this.producers = producers;
    this.guard = guard;
    this.quotas = quotas;
    this.schedule = schedule;
  }

  /**
   * An uplink sends on without waiting for each receipt. Once it has been refused a message that it
   * will offer again, the rest of the connection's messages are refused too, so that none overtakes
   * that one.
   */
  void receive(Client bridge, ProducerBrokerExchange exchange, Message message) throws Exception {
    if (bridge.stalledBy != null) {
      throw bridge.stalledBy;
    }
    try {
      checkAndDeliver(bridge, exchange, message);
    } catch (Exception refusal) {
      // An uplink does not offer a refused reply again.
      if (guard.enforcing
          && bridge.isUplink()
          && !message.getDestination().isTemporary()
          && !Quotas.canNeverPass(refusal.getCause())) {
        bridge.stalledBy = refusal;
      }
      throw refusal;
    }
  }

  private void checkAndDeliver(Client bridge, ProducerBrokerExchange exchange, Message message)
      throws Exception {
    String claimed = Stamp.tenantOf(message);
    String denial = denialOf(bridge, message, claimed);
    if (!guard.enforcing) {
      producers.getNext().send(exchange, message);
      return;
    }
    try {
      if (denial != null) {
        quarantine(bridge, message, claimed, denial);
        return;
      }
      quotas.admitMessage(bridge, message);
      if (!message.getDestination().isComposite()) {
        deliver(bridge, exchange, message, claimed);
        return;
      }
      for (Message copy : ProducerFilter.copyForEachMember(exchange, message)) {
        deliver(bridge, exchange, copy, claimed);
      }
    } catch (SecurityException refusal) {
      if (!bridge.isNetworkBridge || !Quotas.isOverLimit(refusal)) {
        throw refusal;
      }
      // The peer waits for no answer to a non-persistent message, so that one can only be dropped.
      if (message.isResponseRequired()) {
        throw HandBack.refusal(refusal.getMessage());
      }
    }
  }

  /** Why a bridge may not deliver the message, or null. */
  private String denialOf(Client bridge, Message message, String claimed) throws IOException {
    ActiveMQDestination destination = message.getDestination();
    Verdict verdict;
    if (schedule.repeats(message)) {
      verdict =
          guard.rules.decide(bridge.who, Operation.SCHEDULE_REPEATS, destination.getPhysicalName());
    } else if (isAllowedAlready(bridge.answers(destination), claimed)) {
      return null;
    } else {
      verdict = guard.rules.decideImport(bridge.who, Client.uri(destination), claimed);
    }
    guard.report.decided(bridge, verdict, Action.WRITE, Client.uri(destination));
    if (verdict.allowed) {
      allow(bridge, destination, claimed);
    }
    return verdict.allowed ? null : verdict.reason;
  }

  private static boolean isAllowedAlready(Client.Answers answers, String claimed) {
    return answers.relayedStamp != null && Objects.equals(answers.claimedTenant, claimed);
  }

  /** Remembers that the core has allowed messages to a destination with this claim. */
  private Client.Answers allow(Client bridge, ActiveMQDestination destination, String claimed) {
    Client.Answers answers = bridge.answers(destination);
    if (!isAllowedAlready(answers, claimed)) {
      RelayedStamp stamp =
          guard.rules.relayedStamp(bridge.who, destination.getPhysicalName(), claimed);
      answers.claimedTenant = claimed;
      answers.keepsSender = stamp.keepsSender;
      answers.relayedStamp = new Stamp(stamp.tenant);
    }
    return answers;
  }

  private void deliver(
      Client bridge, ProducerBrokerExchange exchange, Message message, String claimed)
      throws Exception {
    ActiveMQDestination destination = message.getDestination();
    Client.Answers answers = allow(bridge, destination, claimed);
    String sender =
        bridge.isNetworkBridge
            ? message.getUserID()
            : Objects.toString(message.getProperty(Names.CORE.relayedSenderProperty), null);
    boolean vouchedFor =
        answers.keepsSender && sender != null && PropertyRules.isPlainValue(sender);
    answers.relayedStamp.applyToRelayed(message, vouchedFor ? sender : null, guard.properties);
    if (message.getReplyTo() != null
        && !bridge.decide(Action.WRITE, message.getReplyTo()).allowed) {
      message.setReplyTo(new ActiveMQQueue(Names.CORE.noReplyQueue));
    } else if (message.getReplyTo() != null && message.getReplyTo().isTemporary()) {
      ActiveMQDestination home = guard.linkNames.homeOf(bridge, message.getReplyTo());
      if (home == null) {
        guard.standIns.expect(message.getReplyTo());
      } else {
        message.setReplyTo(home);
      }
    }
    if (destination.isTemporary()) {
      exchange.setMutable(true);
      message.setDestination(
          Objects.requireNonNullElse(guard.linkNames.homeOf(bridge, destination), destination));
    }
    message.setDataStructure(null);
    try {
      producers.deliver(bridge, exchange, message);
    } catch (IOException | InterruptedException outage) {
      throw outage;
    } catch (Exception rejection) {
      // A reply that comes too late is dropped, as it would have been with its destination.
      if (destination.isTemporary() && !guard.standIns.exists(message.getDestination())) {
        return;
      }
      if (!bridge.isNetworkBridge
          || Quotas.isOverLimit(rejection)
          || producers.getBrokerService().isStopping()
          || bridge.closedBecause() != null) {
        throw rejection;
      }
      // The exception would close the bridge, which would then bring the same message again.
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

  /**
   * Keeps the message for the operator. Returning normally acknowledges it, so the bridge stays up.
   */
  private void quarantine(Client bridge, Message message, String claimed, String reason)
      throws Exception {
    quotas.admitToQuarantine(bridge, message);
    for (String name :
        guard.properties.namesWhere(message, rule -> rule.reserved && !rule.crossesBridges)) {
      message.removeProperty(name);
    }
    Schedule.cancel(message);
    String destination = Client.uri(message.getDestination());
    for (Property property :
        guard.rules.quarantineProperties(destination, claimed, bridge.who, reason)) {
      message.setProperty(property.name, property.value);
    }
    message.setUserID(bridge.identity());
    message.setReplyTo(null);
    message.setDataStructure(null);
    message.setPersistent(true);
    message.setExpiration(0);
    ConnectionContext context = BrokerSupport.getConnectionContext(producers.getRoot()).copy();
    BrokerSupport.resendNoCopy(context, message, Quotas.QUARANTINE);
    guard.report.quarantines.increment();
  }
}
