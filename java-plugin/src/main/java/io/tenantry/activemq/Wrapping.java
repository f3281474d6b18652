package io.tenantry.activemq;

import java.io.DataOutputStream;
import java.io.IOException;
import java.nio.BufferUnderflowException;
import java.nio.ByteBuffer;
import java.util.HashMap;
import java.util.Map;
import java.util.function.Supplier;
import org.apache.activemq.command.ActiveMQBytesMessage;
import org.apache.activemq.command.ActiveMQMapMessage;
import org.apache.activemq.command.ActiveMQMessage;
import org.apache.activemq.command.ActiveMQObjectMessage;
import org.apache.activemq.command.ActiveMQStreamMessage;
import org.apache.activemq.command.ActiveMQTextMessage;
import org.apache.activemq.command.CommandTypes;
import org.apache.activemq.command.Message;
import org.apache.activemq.command.MessageId;
import org.apache.activemq.transport.stomp.Stomp;
import org.apache.activemq.util.ByteArrayOutputStream;
import org.apache.activemq.util.ByteSequence;
import org.apache.activemq.util.MarshallingSupport;

/**
 * Carries over an uplink what STOMP has no form for: typed properties, every kind of body,
 * compression and the message's id. They travel in the body of a bytes message, the wrapper, whose
 * layout {@code docs/formats.md} gives. The body inside is copied, and is never decoded or
 * inflated.
 */
final class Wrapping {
  /** The header of CONNECT and CONNECTED with which a broker says that it wraps messages. */
  static final String OFFER = "tenantry_wraps";

  static final byte VERSION = 1;

  /** The header that marks a wrapper, and names the kind of the message inside. */
  private static final String KIND = "tenantry_wrapped";

  private static final int MAX_ID_LENGTH = 1024;

  private enum Kind {
    BYTES("bytes", CommandTypes.ACTIVEMQ_BYTES_MESSAGE, ActiveMQBytesMessage::new),
    TEXT("text", CommandTypes.ACTIVEMQ_TEXT_MESSAGE, ActiveMQTextMessage::new),
    MAP("map", CommandTypes.ACTIVEMQ_MAP_MESSAGE, ActiveMQMapMessage::new),
    STREAM("stream", CommandTypes.ACTIVEMQ_STREAM_MESSAGE, ActiveMQStreamMessage::new),
    OBJECT("object", CommandTypes.ACTIVEMQ_OBJECT_MESSAGE, ActiveMQObjectMessage::new),
    NONE("none", CommandTypes.ACTIVEMQ_MESSAGE, ActiveMQMessage::new);

    final String label;
    final byte type;
    final Supplier<Message> blank;

    Kind(String label, byte type, Supplier<Message> blank) {
      this.label = label;
      this.type = type;
      this.blank = blank;
    }

    static Kind of(Message message) throws IOException {
      for (Kind kind : values()) {
        if (kind.type == message.getDataStructureType()) {
          return kind;
        }
      }
      throw new IOException("its kind has no wrapped form");
    }

    static Kind labelled(Object label) throws IOException {
      for (Kind kind : values()) {
        if (kind.label.equals(label)) {
          return kind;
        }
      }
      throw new IOException("this release does not know its kind");
    }
  }

  /** A wrapper cannot be read, so sending it again is of no use. */
  static final class Malformed extends Exception {
    private static final long serialVersionUID = 1L;

    Malformed(String why) {
      super("the wrapped message is malformed: " + why);
    }
  }

  private Wrapping() {}

  /** The wrapper of a message, which other consumers share and which is not changed. */
  static Message wrap(Message shared, PropertyRules rules) throws IOException {
    Message message = Presentation.copyOf(shared);
    message.storeContent();
    Message wrapper = withFieldsOf(message, new ActiveMQBytesMessage());
    Map<String, Object> typed = new HashMap<>(shared.getProperties());
    for (String name : rules.namesWhere(shared, rule -> rule.reserved)) {
      wrapper.setProperty(name, typed.remove(name));
    }
    wrapper.setProperty(KIND, Kind.of(message).label);
    // The STOMP adapter writes no header for these two fields.
    if (message.getGroupID() != null) {
      wrapper.setProperty("JMSXGroupID", message.getGroupID());
    }
    if (message.getGroupSequence() != 0) {
      wrapper.setProperty("JMSXGroupSeq", message.getGroupSequence());
    }

    ByteSequence content = message.getContent();
    ByteArrayOutputStream bytes =
        new ByteArrayOutputStream(256 + (content == null ? 0 : content.length));
    DataOutputStream out = new DataOutputStream(bytes);
    out.writeByte(VERSION);
    out.writeBoolean(message.isCompressed());
    MarshallingSupport.marshalPrimitive(out, message.getMessageId().toString());
    MarshallingSupport.marshalPrimitive(out, message.getCorrelationId());
    MarshallingSupport.marshalPrimitiveMap(typed, out);
    if (content != null) {
      out.write(content.data, content.offset, content.length);
    }
    wrapper.setContent(bytes.toByteSequence());
    return wrapper;
  }

  /**
   * The message inside a wrapper, which has yet to be checked and stamped. Any other message is
   * returned as it is.
   */
  static Message unwrap(Message wrapper, PropertyRules rules) throws Malformed {
    try {
      Object label = wrapper.getProperty(KIND);
      return label == null ? wrapper : read(wrapper, Kind.labelled(label), rules);
    } catch (BufferUnderflowException cutShort) {
      throw new Malformed("it ends within a value");
    } catch (IOException unreadable) {
      throw new Malformed(unreadable.getMessage());
    }
  }

  private static Message read(Message wrapper, Kind kind, PropertyRules rules) throws IOException {
    ByteSequence body = wrapper.getContent();
    if (wrapper.getDataStructureType() != Kind.BYTES.type || body == null) {
      throw new IOException("its frame has no body of bytes");
    }
    ByteBuffer input = ByteBuffer.wrap(body.data, body.offset, body.length);
    if (input.get() != VERSION) {
      throw new IOException("this release does not know its version");
    }
    boolean isCompressed = input.get() != 0;
    PrimitiveReader reader = new PrimitiveReader(input);
    Object id = reader.value();
    Object correlationId = reader.value();

    Message message = withFieldsOf(wrapper, kind.blank.get());
    for (Map.Entry<String, Object> property : reader.map().entrySet()) {
      message.setProperty(property.getKey(), property.getValue());
    }
    // What brokers write or check of a message travels in the frame's headers alone.
    for (String name : rules.namesWhere(message, rule -> rule.reserved)) {
      message.removeProperty(name);
    }
    message.removeProperty(Stomp.Headers.Send.REPLY_TO);
    for (Map.Entry<String, Object> header : wrapper.getProperties().entrySet()) {
      message.setProperty(header.getKey(), header.getValue());
    }
    message.removeProperty(KIND);

    message.setCorrelationId(
        correlationId instanceof String ? (String) correlationId : wrapper.getCorrelationId());
    // The sender's id is only what consumers see. The broker stores the message, and detects
    // duplicates, under the id that the uplink's own connection gave it.
    if (id instanceof String && !id.equals("") && ((String) id).length() <= MAX_ID_LENGTH) {
      message.setMessageId(withTextView(wrapper.getMessageId(), (String) id));
    }
    if (input.hasRemaining()) {
      // A slice would keep the encoded properties in memory too, where no limit counts them.
      byte[] content = new byte[input.remaining()];
      input.get(content);
      message.setContent(new ByteSequence(content));
      message.setCompressed(isCompressed);
    }
    // ActiveMQ counts properties towards a message's size only in their encoded form.
    message.beforeMarshall(null);
    return message;
  }

  /** A copy of an id that is shown as {@code text}, or as itself if that is null. */
  static MessageId withTextView(MessageId id, String text) {
    // MessageId.copy() would keep the text that the id has already been shown as.
    MessageId copy = new MessageId(id.getProducerId(), id.getProducerSequenceId());
    copy.setBrokerSequenceId(id.getBrokerSequenceId());
    copy.setTextView(text);
    return copy;
  }

  /** Gives {@code to} the fields that a message and its wrapper have in common. */
  private static Message withFieldsOf(Message from, Message to) {
    to.setCommandId(from.getCommandId());
    to.setResponseRequired(from.isResponseRequired());
    to.setProducerId(from.getProducerId());
    to.setMessageId(from.getMessageId());
    to.setTransactionId(from.getTransactionId());
    to.setDestination(from.getDestination());
    to.setOriginalDestination(from.getOriginalDestination());
    if (from.getRegionDestination() != null) {
      to.setRegionDestination(from.getRegionDestination());
    }
    to.setReplyTo(from.getReplyTo());
    to.setUserID(from.getUserID());
    to.setType(from.getType());
    to.setGroupID(from.getGroupID());
    to.setGroupSequence(from.getGroupSequence());
    to.setPersistent(from.isPersistent());
    to.setPriority(from.getPriority());
    to.setTimestamp(from.getTimestamp());
    to.setExpiration(from.getExpiration());
    to.setRedeliveryCounter(from.getRedeliveryCounter());
    return to;
  }
}
