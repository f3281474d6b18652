package io.tenantry.activemq;

import io.tenantry.internal.Names;
import java.io.IOException;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import org.apache.activemq.command.ActiveMQTextMessage;
import org.apache.activemq.command.ConnectionError;
import org.apache.activemq.command.ConnectionInfo;
import org.apache.activemq.command.ConsumerId;
import org.apache.activemq.command.ConsumerInfo;
import org.apache.activemq.command.ExceptionResponse;
import org.apache.activemq.command.Message;
import org.apache.activemq.command.MessageAck;
import org.apache.activemq.command.MessageDispatch;
import org.apache.activemq.command.MessageId;
import org.apache.activemq.command.RemoveInfo;
import org.apache.activemq.transport.Transport;
import org.apache.activemq.transport.TransportFilter;
import org.apache.activemq.transport.stomp.Stomp;

/**
 * Sees the commands between the broker and ActiveMQ's STOMP adapter. It keeps a message's
 * properties from passing for the headers of a frame, since the adapter writes each property over
 * any header of the same name and does not escape names. It also keeps an uplink's bodies whole.
 */
final class StompConnection extends TransportFilter {
  private final Guard guard;
  private final StompFrames frames;

  private volatile String connectionId;

  private StompConnection(Transport next, Guard guard) {
    super(next);
    this.guard = guard;
    frames = StompFrames.install(next, this::client);
  }

  /**
   * Callers use this rather than the constructor, so that a broker with no STOMP adapter never
   * loads this class.
   */
  static Transport wrap(Transport accepted, Guard guard) {
    return new StompConnection(accepted, guard);
  }

  /** Null unless the connection has been admitted and is still open. */
  private Client client() {
    return guard.client(connectionId);
  }

  @Override
  public void onCommand(Object command) {
    if (command instanceof ConnectionInfo) {
      connectionId = ((ConnectionInfo) command).getConnectionId().getValue();
    } else if (command instanceof Message) {
      receive((Message) command);
      return;
    } else if (command instanceof RemoveInfo && ((RemoveInfo) command).isConsumerRemove()) {
      unsubscribing((ConsumerId) ((RemoveInfo) command).getObjectId());
    }
    super.onCommand(command);
  }

  private void receive(Message sent) {
    Client client = client();
    Message message;
    try {
      message = client != null && client.wraps ? Wrapping.unwrap(sent, guard.properties) : sent;
    } catch (Wrapping.Malformed malformed) {
      refuse(sent, malformed);
      return;
    }
    frames.restoreTransformation(message);
    super.onCommand(message);
  }

  /** Answers as the broker does when it refuses a message. */
  private void refuse(Message message, Exception why) {
    ExceptionResponse response = new ExceptionResponse(why);
    response.setCorrelationId(message.getCommandId());
    ConnectionError error = new ConnectionError();
    error.setException(why);
    try {
      oneway(message.isResponseRequired() ? response : error);
    } catch (IOException broken) {
      onException(broken);
    }
  }

  /**
   * An uplink unsubscribes from a stand-in when the real destination is gone. Further on, that
   * cannot be told from the end of its connection, after which it may come back.
   */
  private void unsubscribing(ConsumerId id) {
    Client client = client();
    ConsumerInfo info = client == null || !client.isUplink() ? null : client.consumers.open.get(id);
    try {
      if (info != null) {
        guard.standIns.withdrawn(client, info.getDestination());
      }
    } catch (Exception failure) {
      Report.LOG.warn("Tenantry could not remove {}", info.getDestination(), failure);
    }
  }

  @Override
  public void oneway(Object command) throws IOException {
    if (command instanceof MessageDispatch && ((MessageDispatch) command).getMessage() != null) {
      dispatch((MessageDispatch) command);
    } else if (command instanceof ExceptionResponse) {
      frames.reporting(((ExceptionResponse) command).getException(), next, command);
    } else if (command instanceof ConnectionError) {
      frames.reporting(((ConnectionError) command).getException(), next, command);
    } else {
      super.oneway(command);
    }
  }

  private void dispatch(MessageDispatch dispatch) throws IOException {
    Client client = client();
    if (client != null && client.closedBecause() != null) {
      // The message is not acknowledged, so it returns to its queue when the connection has closed.
      return;
    }
    Message message = dispatch.getMessage();
    if (client != null && client.isUplink()) {
      if (!Uplinks.canCarry(client, message)) {
        reject(dispatch, Uplinks.whyNotCarried(message));
        return;
      }
      try {
        message =
            client.wraps ? Wrapping.wrap(message, guard.properties) : withTextDecoded(message);
      } catch (IOException unwritable) {
        // The exception would close the uplink, which would then be given the same message again.
        reject(dispatch, "the message cannot be written to an uplink: " + unwritable.getMessage());
        return;
      }
    }
    dispatch.setMessage(withBrokersId(withoutHeaderLookalikes(message)));
    super.oneway(dispatch);
  }

  private void reject(MessageDispatch dispatch, String why) {
    MessageAck rejection = new MessageAck(dispatch, MessageAck.POISON_ACK_TYPE, 1);
    rejection.setFirstMessageId(rejection.getLastMessageId());
    rejection.setPoisonCause(new IllegalArgumentException(why));
    super.onCommand(rejection);
  }

  /**
   * ActiveMQ 5.17 writes a text body as Java encodes it, which is not UTF-8 for NUL or for
   * characters past U+FFFF, unless the text has been decoded.
   */
  private static Message withTextDecoded(Message message) throws IOException {
    if (!(message instanceof ActiveMQTextMessage)) {
      return message;
    }
    ActiveMQTextMessage copy = (ActiveMQTextMessage) copyWith(message, message.getProperties());
    try {
      copy.getText();
      return copy;
    } catch (Exception alreadyUtf8) {
      // That version stores a STOMP sender's text as UTF-8, which is what the frame needs.
      return message;
    }
  }

  /**
   * The adapter finds an acknowledged message by the text of its id, so it must not be given an id
   * that is shown as the sender's. A client that acknowledges by another header still sees that
   * one.
   */
  private Message withBrokersId(Message message) throws IOException {
    MessageId id = message.getMessageId();
    if (id == null || id.getTextView() == null) {
      return message;
    }
    Message copy = Presentation.copyOf(message);
    copy.setMessageId(Wrapping.withTextView(id, null));
    if (frames.hasAckHeaders()) {
      copy.setProperty(Stomp.Headers.Message.MESSAGE_ID, id.toString());
    }
    return copy;
  }

  private Message withoutHeaderLookalikes(Message message) throws IOException {
    // Many messages have no property but the stamp, and this spares them the search.
    Map<String, Object> properties = message.getProperties();
    if (properties.size() == 1 && properties.containsKey(Names.CORE.tenantProperty)) {
      return message;
    }
    List<String> withheld = guard.properties.namesWhere(message, rule -> !rule.fitsStomp);
    if (withheld.isEmpty()) {
      return message;
    }
    Map<String, Object> kept = new HashMap<>(properties);
    withheld.forEach(kept::remove);
    return copyWith(message, kept);
  }

  /**
   * Other consumers share a message, so only a copy may change. A plain copy would lose {@code
   * originalExpiration}.
   */
  private static Message copyWith(Message message, Map<String, Object> properties)
      throws IOException {
    Message copy = message.copy();
    copy.clearProperties();
    for (Map.Entry<String, Object> property : properties.entrySet()) {
      copy.setProperty(property.getKey(), property.getValue());
    }
    return copy;
  }
}
