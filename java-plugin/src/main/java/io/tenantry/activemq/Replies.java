package io.tenantry.activemq;

import io.tenantry.internal.Principal;
import io.tenantry.internal.Principal.Role;
import java.util.Map;
import java.util.Objects;
import java.util.Optional;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;
import org.apache.activemq.advisory.AdvisorySupport;
import org.apache.activemq.command.ActiveMQDestination;
import org.apache.activemq.command.ActiveMQMessage;
import org.apache.activemq.command.ConnectionId;
import org.apache.activemq.command.ConsumerId;
import org.apache.activemq.command.ConsumerInfo;
import org.apache.activemq.command.DestinationInfo;
import org.apache.activemq.command.Message;
import org.apache.activemq.command.MessageDispatch;
import org.apache.activemq.command.SessionId;

/** Lets the owner of a shared destination answer a guest's request at its reply-to. */
final class Replies {
  private final Guard guard;
  private final Principal broker = Principal.local();

  /** The JMS clients that have been told of each guest's temporary destination. */
  private final Map<ActiveMQDestination, Set<Client>> told = new ConcurrentHashMap<>();

  Replies(Guard guard) {
    this.guard = guard;
  }

  /**
   * Whether a stamped message has a reply-to, and a sender that is not of its destination's tenant.
   */
  private boolean mayBeRequest(Message message) {
    if (message.getReplyTo() == null || message.getUserID() == null || !guard.hasPolicies()) {
      return false;
    }
    String owner = Stamp.tenantOf(message);
    return owner != null
        && !(message.getUserID().startsWith(owner)
            && message.getUserID().startsWith("|", owner.length()));
  }

  /** Called for each stamped message that a client or a bridge sends to a single destination. */
  void sent(Client client, Message message) {
    if (mayBeRequest(message) && !client.isLocal()) {
      grant(client.who, message.getDestination(), message);
    }
  }

  /**
   * Grants are not stored, so one is made again when a request is delivered, which may be much
   * later.
   */
  void delivering(MessageDispatch dispatch) {
    Message message = dispatch.getMessage();
    Client reader =
        message == null || !mayBeRequest(message)
            ? null
            : guard.client(dispatch.getConsumerId().getConnectionId());
    if (reader == null || !reader.is(Role.TENANT)) {
      return;
    }
    // A virtual topic's copy, or a dead letter, lies under another name than the shared one.
    ActiveMQDestination original = message.getOriginalDestination();
    boolean granted =
        grant(broker, message.getDestination(), message)
            || original != null && !original.isComposite() && grant(broker, original, message);
    if (granted && message.getReplyTo().isTemporary() && reader.mayReply(message.getReplyTo())) {
      announce(message.getReplyTo(), reader);
    }
  }

  private boolean grant(Principal from, ActiveMQDestination request, Message message) {
    ActiveMQDestination replyTo = message.getReplyTo();
    Client creator = replyTo.isTemporary() ? guard.creatorOf(replyTo) : null;
    return !replyTo.isComposite()
        && guard.rules.grantReply(
            from,
            message.getUserID(),
            Client.uri(request),
            Client.uri(replyTo),
            creator == null ? null : creator.who);
  }

  /**
   * The JMS client refuses to send to a temporary destination that no advisory has told it of, and
   * a tenant gets none about a guest's. So the reader is told just before it gets the request, and
   * so are its identity's other connections, since a pool may answer on any of them.
   */
  private void announce(ActiveMQDestination temporary, Client reader) {
    Set<Client> clients = told.computeIfAbsent(temporary, unused -> ConcurrentHashMap.newKeySet());
    if (!clients.add(reader)) {
      return;
    }
    advisoryFor(reader, DestinationInfo.ADD_OPERATION_TYPE, temporary)
        .ifPresent(reader.connection::dispatchSync);
    clients.removeIf(client -> guard.client(client.id) != client);
    for (Client other : guard.clients()) {
      if (other.identity().equals(reader.identity()) && clients.add(other)) {
        advisoryFor(other, DestinationInfo.ADD_OPERATION_TYPE, temporary)
            .ifPresent(other.connection::dispatchAsync);
      }
    }
    // The guest may have deleted it while its request waited.
    if (!reader.context.getBroker().getDestinationMap(temporary).containsKey(temporary)) {
      removed(temporary);
    }
  }

  /** The next temporary destination of this name may be another tenant's. */
  void removed(ActiveMQDestination temporary) {
    guard.rules.forgetGrantsFor(temporary.getPhysicalName());
    for (Client client : Objects.requireNonNullElse(told.remove(temporary), Set.<Client>of())) {
      advisoryFor(client, DestinationInfo.REMOVE_OPERATION_TYPE, temporary)
          .ifPresent(client.connection::dispatchAsync);
    }
  }

  /** Empty if the client does not watch temporary destinations. */
  private Optional<MessageDispatch> advisoryFor(
      Client client, byte operation, ActiveMQDestination temporary) {
    ConsumerId watcher = new ConsumerId(new SessionId(new ConnectionId(client.id), -1), 1);
    ConsumerInfo info = client.consumers.open.get(watcher);
    if (client.protocol != Protocol.OPENWIRE || info == null || !Consumers.isImplicit(info)) {
      return Optional.empty();
    }
    Message advisory = new ActiveMQMessage();
    advisory.setType(AdvisorySupport.ADIVSORY_MESSAGE_TYPE);
    advisory.setDataStructure(
        new DestinationInfo(new ConnectionId(client.id), operation, temporary));
    return Optional.of(
        new OwnDispatch(watcher, AdvisorySupport.getDestinationAdvisoryTopic(temporary), advisory));
  }
}
