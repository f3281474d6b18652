package io.tenantry.activemq;

import io.tenantry.Action;
import io.tenantry.internal.Principal.Role;
import io.tenantry.internal.Verdict;
import java.util.ArrayList;
import java.util.List;
import java.util.stream.Collectors;
import java.util.stream.Stream;
import org.apache.activemq.advisory.AdvisorySupport;
import org.apache.activemq.command.ActiveMQDestination;
import org.apache.activemq.command.ActiveMQMessage;
import org.apache.activemq.command.ConsumerInfo;
import org.apache.activemq.command.Message;
import org.apache.activemq.command.MessageDispatch;
import org.apache.activemq.filter.DestinationFilter;

/**
 * Narrows the demand that crosses a bridge to the tenants that it carries, both where it leaves and
 * where it arrives.
 */
final class Demand {
  private final Guard guard;

  Demand(Guard guard) {
    this.guard = guard;
  }

  /**
   * The subscription that a bridge gets in place of {@code wanted}. Its destination is null if the
   * bridge may read none of what it asked for.
   */
  ConsumerInfo arriving(Client bridge, ConsumerInfo wanted) {
    for (ActiveMQDestination member : Client.members(wanted.getDestination())) {
      Verdict verdict = bridge.decide(Action.READ, member);
      guard.report.decided(bridge, verdict, Action.READ, Client.uri(member));
    }
    bridge.wildcards |=
        wanted.getDestination().isPattern()
            && !AdvisorySupport.isAdvisoryTopic(wanted.getDestination());
    // A durable subscription's wildcard is not expanded for each tenant. Its destination would then
    // change with the bridge's tenants, and ActiveMQ drops the backlog when that happens.
    return guard.enforcing ? narrow(bridge, wanted, !wanted.isDurable()) : wanted;
  }

  /**
   * Narrows a consumer advisory on its way to a bridge, gives temporary destinations their link
   * names, and is the last check of a bridge's durable subscription.
   */
  void leaving(MessageDispatch dispatch) {
    if (dispatch.getMessage() != null && LinkNames.namesTemporary(dispatch.getMessage())) {
      Client reader = guard.client(dispatch.getConsumerId().getConnectionId());
      if (reader != null && reader.is(Role.BRIDGE)) {
        guard.linkNames.leaving(reader, dispatch);
      }
    }
    Message message = dispatch.getMessage();
    boolean advisory = message != null && message.getDataStructure() instanceof ConsumerInfo;
    if (!advisory
        && (message == null
            || !message.getDestination().isTopic()
            || message.isAdvisory() && AdvisorySupport.isAdvisoryTopic(message.getDestination()))) {
      return;
    }
    Client bridge = guard.client(dispatch.getConsumerId().getConnectionId());
    if (bridge == null || !bridge.is(Role.BRIDGE)) {
      return;
    }
    if (advisory) {
      ConsumerInfo listening = bridge.narrowed.get(dispatch.getConsumerId());
      if (listening != null) {
        Message copy = message.copy();
        copy.setDataStructure(
            announce(
                bridge, (ConsumerInfo) message.getDataStructure(), listening.getDestination()));
        dispatch.setMessage(copy);
      }
    } else if (!bridge.decide(Action.READ, Deliveries.placeOf(message)).allowed) {
      // The message was matched while the subscription was offline, under wider rights or with no
      // check.
      dispatch.setMessage(blank(message, bridge.narrowed.get(dispatch.getConsumerId())));
    }
  }

  /**
   * An empty stand-in for a message. Its broker path names the peer, so the bridge acknowledges it
   * and forwards nothing.
   */
  private static Message blank(Message withheld, ConsumerInfo subscription) {
    Message blank = new ActiveMQMessage();
    blank.setMessageId(withheld.getMessageId());
    blank.setProducerId(withheld.getProducerId());
    if (subscription != null) {
      blank.setDestination(subscription.getDestination());
      blank.setBrokerPath(subscription.getBrokerPath());
    }
    return blank;
  }

  /** What to tell a bridge of a consumer, given the advisory topics that it listens to. */
  private ConsumerInfo announce(Client bridge, ConsumerInfo consumer, ActiveMQDestination topics) {
    ConsumerInfo narrowed = narrow(bridge, consumer, true);
    ActiveMQDestination carried = narrowed.getDestination();
    if (carried == null) {
      return ignored(consumer);
    }
    if (carried.equals(consumer.getDestination())
        || hears(topics, carried.createDestination("any"))) {
      return narrowed;
    }
    // The connector lists its destinations, and would match no composite against that list.
    List<ActiveMQDestination> listed =
        Stream.of(Client.members(carried))
            .filter(member -> hears(topics, member))
            .collect(Collectors.toList());
    if (listed.size() != 1) {
      return listed.isEmpty() ? ignored(consumer) : consumer;
    }
    narrowed.setDestination(listed.get(0));
    return narrowed;
  }

  private static boolean hears(ActiveMQDestination topics, ActiveMQDestination single) {
    ActiveMQDestination topic = AdvisorySupport.getConsumerAdvisoryTopic(single);
    return Stream.of(Client.members(topics))
        .anyMatch(it -> DestinationFilter.parseFilter(it).matches(topic));
  }

  /** Marks a consumer as a browser, because a bridge creates no demand for one. */
  private static ConsumerInfo ignored(ConsumerInfo consumer) {
    ConsumerInfo browser = consumer.copy();
    browser.setBrowser(true);
    return browser;
  }

  private ConsumerInfo narrow(Client bridge, ConsumerInfo wanted, boolean spellOut) {
    List<ActiveMQDestination> kept = new ArrayList<>();
    boolean wildcard = false;
    for (ActiveMQDestination member : Client.members(wanted.getDestination())) {
      String[] names = guard.rules.narrowDemand(bridge.who, Client.uri(member));
      for (String name :
          spellOut || names.length == 0 ? names : new String[] {member.getPhysicalName()}) {
        kept.add(member.createDestination(name));
        wildcard |= guard.rules.owner(name) == null && member.isPattern();
      }
    }
    ConsumerInfo narrowed = wanted.copy();
    narrowed.setAdditionalPredicate(wanted.getAdditionalPredicate());
    // A wildcard also meets queues that the bridge may not read, and must not hold them.
    narrowed.setExclusive(wanted.isExclusive() && !wildcard);
    if (!kept.equals(List.of(Client.members(wanted.getDestination()))) || kept.isEmpty()) {
      narrowed.setDestination(join(wanted.getDestination(), kept));
    }
    return narrowed;
  }

  private static ActiveMQDestination join(
      ActiveMQDestination like, List<ActiveMQDestination> members) {
    if (members.size() <= 1) {
      return members.isEmpty() ? null : members.get(0);
    }
    ActiveMQDestination composite = like.createDestination(like.getPhysicalName());
    composite.setCompositeDestinations(members.toArray(new ActiveMQDestination[0]));
    return composite;
  }
}
