package io.tenantry.activemq;

import io.tenantry.Action;
import io.tenantry.internal.Principal.Role;
import io.tenantry.internal.Verdict;
import java.util.ArrayList;
import java.util.List;
import org.apache.activemq.advisory.AdvisorySupport;
import org.apache.activemq.command.ActiveMQDestination;
import org.apache.activemq.command.ConsumerInfo;
import org.apache.activemq.command.Message;
import org.apache.activemq.command.MessageDispatch;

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
   * What a bridge may subscribe to in place of {@code wanted}. It has no destination if that is
   * nothing.
   */
  ConsumerInfo arriving(Client bridge, ConsumerInfo wanted) {
    for (ActiveMQDestination member : Client.members(wanted.getDestination())) {
      Verdict verdict = bridge.decide(Action.READ, member);
      guard.report.decided(bridge, verdict, Action.READ, Client.uri(member));
    }
    // A durable subscription loses its backlog if its name changes, as a spelt-out wildcard would
    // with the tenants.
    return guard.enforcing ? narrow(bridge, wanted, !wanted.isDurable()) : wanted;
  }

  /**
   * Narrows a consumer advisory on its way to a bridge, and is the last check of a bridge's durable
   * subscription.
   */
  void leaving(MessageDispatch dispatch) {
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
      ConsumerInfo narrowed = narrow(bridge, (ConsumerInfo) message.getDataStructure(), true);
      if (narrowed.getDestination() != null) {
        Message copy = message.copy();
        copy.setDataStructure(narrowed);
        dispatch.setMessage(copy);
      }
    } else if (!bridge.decide(Action.READ, Deliveries.placeOf(message)).allowed) {
      // It was matched while the subscription was offline, under wider rights or none.
      dispatch.setMessage(null);
    }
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
