import com.fasterxml.jackson.databind.JsonNode;
import io.tenantry.Node;
import io.tenantry.jms.Messages;
import jakarta.jms.BytesMessage;
import jakarta.jms.DeliveryMode;
import jakarta.jms.JMSException;
import jakarta.jms.MapMessage;
import jakarta.jms.Message;
import jakarta.jms.MessageConsumer;
import jakarta.jms.MessageEOFException;
import jakarta.jms.MessageProducer;
import jakarta.jms.Session;
import jakarta.jms.StreamMessage;
import jakarta.jms.TextMessage;
import java.io.IOException;
import java.io.Serializable;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.HexFormat;
import java.util.List;
import java.util.Map;
import java.util.TreeMap;
import org.apache.activemq.ActiveMQConnection;
import org.apache.activemq.command.ActiveMQBlobMessage;
import org.apache.activemq.command.ActiveMQDestination;
import org.apache.activemq.command.ActiveMQMapMessage;
import org.apache.activemq.command.ActiveMQMessage;
import org.apache.activemq.command.ActiveMQObjectMessage;
import org.fusesource.hawtbuf.UTF8Buffer;

/**
 * Sends messages that use every part of a JMS message, and describes sent and received messages
 * alike, with the type of each value.
 */
final class WholeMessages {
  private static final String TEXT = "a\0\u00e9\u20ac\ud83d\ude80";
  private static final byte[] BYTES = {0, -1, '\n', -128};
  private static final List<Object> SCALARS =
      List.of(true, (byte) -1, (short) 300, 'c', 7, Long.MIN_VALUE, 0.1f, 1e-300, " \u00e9:\\\n");

  /** No broker trusts this class, so none could deserialise it. */
  private record Parcel(String text) implements Serializable {}

  private WholeMessages() {}

  static List<Object> run(ActiveMQConnection connection, JsonNode request) throws Exception {
    ActiveMQDestination destination = JmsClient.destination(request.get("destination").asText());
    connection.setUseCompression(request.path("compress").asBoolean());
    connection.setTrustAllPackages(true);
    try (Session session = connection.createSession(false, Session.AUTO_ACKNOWLEDGE);
        Node node =
            request.hasNonNull("node")
                ? Node.open(Path.of(request.get("node").asText()), Map.of("refresh", "false"))
                : null) {
      return request.has("kinds")
          ? send(session, node, destination, request)
          : receive(session, node, destination, request);
    }
  }

  private static List<Object> send(
      Session session, Node node, ActiveMQDestination destination, JsonNode request)
      throws JMSException, IOException {
    List<Object> sent = new ArrayList<>();
    MessageProducer producer = session.createProducer(destination);
    for (JsonNode kind : request.get("kinds")) {
      Message message = create(session, kind.asText());
      setProperties(message);
      message.setJMSCorrelationID(request.path("correlation_id").textValue());
      message.setJMSType("order");
      if (request.hasNonNull("reply_to")) {
        message.setJMSReplyTo(JmsClient.destination(request.get("reply_to").asText()));
      }
      if (node != null) {
        Messages.sign(node, message, destination);
      }
      producer.send(message, DeliveryMode.PERSISTENT, 7, 600_000);
      // Like the copy that the client has sent, this one has its body encoded.
      ActiveMQMessage copy = (ActiveMQMessage) ((ActiveMQMessage) message).copy();
      copy.onSend();
      copy.storeContentAndClear();
      sent.add(describe(copy));
    }
    return sent;
  }

  private static List<Object> receive(
      Session session, Node node, ActiveMQDestination destination, JsonNode request)
      throws JMSException, IOException {
    List<Object> received = new ArrayList<>();
    MessageConsumer consumer =
        session.createConsumer(destination, request.path("selector").textValue());
    while (received.size() < request.get("count").asInt()) {
      Message message = consumer.receive(request.get("timeout").asLong() * 1000);
      if (message == null) {
        break;
      }
      Map<String, Object> description = describe((ActiveMQMessage) message);
      if (node != null) {
        description.put("signer", Messages.verify(node, message, destination).toString());
      }
      received.add(description);
    }
    return received;
  }

  private static Message create(Session session, String kind) throws JMSException {
    return switch (kind) {
      case "text" -> session.createTextMessage(TEXT);
      case "bytes" -> {
        BytesMessage message = session.createBytesMessage();
        message.writeBytes(BYTES);
        yield message;
      }
      case "map" -> {
        MapMessage message = session.createMapMessage();
        for (Object value : SCALARS) {
          message.setObject(value.getClass().getSimpleName(), value);
        }
        message.setBytes("bytes", BYTES);
        yield message;
      }
      case "stream" -> {
        StreamMessage message = session.createStreamMessage();
        for (Object value : SCALARS) {
          message.writeObject(value);
        }
        message.writeBytes(BYTES);
        yield message;
      }
      case "object" -> session.createObjectMessage(new Parcel(TEXT));
      case "none" -> session.createMessage();
      case "blob" -> {
        // The message only names this address, and nothing fetches it.
        ActiveMQBlobMessage message = new ActiveMQBlobMessage();
        message.setRemoteBlobUrl("file:blob");
        yield message;
      }
      case "empty text" -> session.createTextMessage("");
      case "null text" -> session.createTextMessage();
      case "empty bytes" -> session.createBytesMessage();
      case "empty map" -> session.createMapMessage();
      case "empty stream" -> session.createStreamMessage();
      case "null object" -> session.createObjectMessage();
      default -> throw new IllegalArgumentException(kind);
    };
  }

  private static void setProperties(Message message) throws JMSException, IOException {
    for (Object value : SCALARS) {
      message.setObjectProperty("a" + value.getClass().getSimpleName(), value);
    }
    message.setObjectProperty("nothing", null);
    message.setObjectProperty("nested", Map.of("list", List.of(1, "two", Map.of("three", 3L))));
    ((ActiveMQMessage) message).setProperty("bytes", BYTES);
    // STOMP could carry neither a header this long nor properties under these names.
    message.setStringProperty("long", "\u00e9".repeat(40_000));
    for (String name : List.of("priority", "destination", "type", "transformation", "a:b")) {
      message.setStringProperty(name, "jms-map-xml");
    }
    message.setStringProperty("JMSXGroupID", "group");
    message.setIntProperty("JMSXGroupSeq", 3);
  }

  private static Map<String, Object> describe(ActiveMQMessage message)
      throws JMSException, IOException {
    Map<String, Object> parts = new TreeMap<>();
    parts.put("class", message.getClass().getSimpleName());
    // Reading a text clears this flag, so it is read first.
    parts.put("compressed", message.isCompressed() && message.getContent() != null);
    parts.put("body", typed(bodyOf(message)));
    parts.put("properties", typed(message.getProperties()));
    parts.put("id", message.getJMSMessageID());
    parts.put("correlation_id", message.getJMSCorrelationID());
    parts.put("type", message.getJMSType());
    parts.put("group", message.getGroupID() + "/" + message.getGroupSequence());
    parts.put("priority", message.getJMSPriority());
    parts.put("persistent", message.isPersistent());
    parts.put("timestamp", message.getJMSTimestamp());
    parts.put("expiration", message.getJMSExpiration());
    parts.put("sender", message.getUserID());
    if (message.getReplyTo() != null) {
      parts.put("reply_to", message.getReplyTo().getPhysicalName());
    }
    return parts;
  }

  private static Object bodyOf(Message message) throws JMSException {
    if (message instanceof TextMessage text) {
      return text.getText();
    } else if (message instanceof BytesMessage) {
      return Messages.body(message);
    } else if (message instanceof ActiveMQMapMessage map) {
      return map.getContentMap();
    } else if (message instanceof ActiveMQObjectMessage object) {
      object.setTrustAllPackages(true);
      return object.getObject();
    } else if (message instanceof StreamMessage stream) {
      List<Object> values = new ArrayList<>();
      try {
        while (true) {
          values.add(stream.readObject());
        }
      } catch (MessageEOFException end) {
        return values;
      }
    }
    return null;
  }

  private static Object typed(Object value) {
    if (value instanceof Map<?, ?> map) {
      Map<Object, Object> entries = new TreeMap<>();
      map.forEach((name, entry) -> entries.put(name, typed(entry)));
      return entries;
    } else if (value instanceof List<?> list) {
      return list.stream().map(WholeMessages::typed).toList();
    } else if (value instanceof byte[] bytes) {
      return "bytes " + HexFormat.of().formatHex(bytes);
    } else if (value instanceof UTF8Buffer) {
      return typed(value.toString());
    }
    return value == null ? null : value.getClass().getSimpleName() + " " + value;
  }
}
