import static java.nio.charset.StandardCharsets.UTF_8;

import io.tenantry.Node;
import io.tenantry.Recipient;
import io.tenantry.Signer;
import io.tenantry.TenantryException;
import io.tenantry.jms.Messages;
import io.tenantry.jms.TenantryConnectionFactory;
import io.tenantry.jms.UnsealedMessage;
import jakarta.jms.BytesMessage;
import jakarta.jms.Connection;
import jakarta.jms.Destination;
import jakarta.jms.JMSException;
import jakarta.jms.MapMessage;
import jakarta.jms.Message;
import jakarta.jms.MessageConsumer;
import jakarta.jms.MessageEOFException;
import jakarta.jms.MessageProducer;
import jakarta.jms.ObjectMessage;
import jakarta.jms.Session;
import jakarta.jms.StreamMessage;
import jakarta.jms.TextMessage;
import java.io.IOException;
import java.io.ObjectInputStream;
import java.io.PrintStream;
import java.io.Serializable;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Collections;
import java.util.Enumeration;
import java.util.List;
import java.util.Map;
import java.util.TreeMap;
import org.apache.activemq.command.ActiveMQMessage;
import org.apache.activemq.util.ByteSequence;

/**
 * Sends every kind of body signed, sealed and altered, and then prints what it makes of its peer's.
 * The test also compiles it for {@code javax.jms}. Arguments: an identity directory, the broker's
 * URL, the queue to send to and the queue to read.
 */
public final class BodyKinds {
  private static final String SIGNATURE = "tenantry_signature";
  private static final List<String> KINDS =
      List.of("text", "bytes", "map", "stream", "object", "none");
  private static int deserialised;

  private final Node node;
  private final Session session;
  private final MessageProducer producer;

  private BodyKinds(Node node, Session session, String queue) throws JMSException {
    this.node = node;
    this.session = session;
    producer = session.createProducer(session.createQueue(queue));
  }

  /** Counts how often it is deserialised. */
  static final class Order implements Serializable {
    private static final long serialVersionUID = 1L;
    private final String item;

    Order(String item) {
      this.item = item;
    }

    private void readObject(ObjectInputStream in) throws IOException, ClassNotFoundException {
      deserialised++;
      in.defaultReadObject();
    }
  }

  public static void main(String[] arguments) throws Exception {
    Thread.currentThread().setContextClassLoader(BodyKinds.class.getClassLoader());
    System.setOut(new PrintStream(System.out, true, UTF_8));
    try (Node node = Node.open(Path.of(arguments[0]))) {
      TenantryConnectionFactory factory = new TenantryConnectionFactory(node, arguments[1]);
      factory.setTrustAllPackages(true);
      Connection connection = factory.createConnection();
      try {
        connection.start();
        Session session = connection.createSession(false, Session.AUTO_ACKNOWLEDGE);
        BodyKinds peer = new BodyKinds(node, session, arguments[2]);
        peer.sendAll(Messages.qualified(node, session.createQueue(arguments[2])));
        peer.receiveAll(session.createQueue(arguments[3]));
      } finally {
        connection.close();
      }
    }
  }

  private Message create(String kind, String item) throws JMSException {
    List<Object> values =
        Arrays.asList(
            item, null, true, (byte) -1, (short) 2, 'c', 3, 4L, 0.5f, -0.0, new byte[] {0, -1});
    switch (kind) {
      case "text":
        return session.createTextMessage(item);
      case "bytes":
        BytesMessage bytes = session.createBytesMessage();
        bytes.writeBytes(item.getBytes(UTF_8));
        return bytes;
      case "map":
        MapMessage map = session.createMapMessage();
        for (int at = values.size() - 1; at >= 0; at--) {
          map.setObject(Integer.toHexString(at), values.get(at));
        }
        map.setObject("nested", Map.of("list", List.of("x", 1)));
        return map;
      case "stream":
        StreamMessage stream = session.createStreamMessage();
        for (Object value : values) {
          stream.writeObject(value);
        }
        return stream;
      case "object":
        return session.createObjectMessage(new Order(item));
      case "empty text":
        return session.createTextMessage();
      case "empty bytes":
        return session.createBytesMessage();
      case "empty map":
        return session.createMapMessage();
      case "empty stream":
        return session.createStreamMessage();
      case "empty object":
        return session.createObjectMessage();
      default:
        return session.createMessage();
    }
  }

  private Message signed(Message message, Destination destination) throws JMSException {
    Messages.sign(node, message, destination);
    return message;
  }

  private void send(String label, Message message) throws JMSException {
    message.setJMSType(label);
    producer.send(message);
  }

  private void sendWithSignatureOf(Message original, String label, Message message)
      throws JMSException {
    message.setStringProperty(SIGNATURE, original.getStringProperty(SIGNATURE));
    send(label, message);
  }

  private void sendAll(Destination to) throws JMSException {
    String item = "12 crates \u00e9\ud83d\udce6";
    List<String> bodies = new ArrayList<>(KINDS);
    KINDS.subList(0, 5).forEach(kind -> bodies.add("empty " + kind));
    for (String kind : bodies) {
      send("signed " + kind, signed(create(kind, kind.equals("map") ? "\u00e9" : item), to));
      Message plain = create(kind, item);
      plain.setJMSType("sealed " + kind);
      plain.setJMSCorrelationID("c1");
      plain.setIntProperty("count", 7);
      producer.send(Messages.seal(node, session, plain, to, Recipient.group("workers")));
    }
    for (String kind : KINDS) {
      Message other = create(kind.equals("none") ? "text" : kind, "13 crates");
      sendWithSignatureOf(signed(create(kind, item), to), "altered " + kind, other);
    }
    // ActiveMQ's client reads a map's string back wrongly if it has a character past U+FFFF.
    send("garbled map", signed(create("map", item), to));
    send("unsigned object", create("object", item));
    send("sealed by nobody", create("object", item));
    send("for another queue", signed(create("object", item), session.createQueue("other")));

    // The bytes are the same, and only the kind differs.
    Message object = create("object", item);
    BytesMessage bytes = session.createBytesMessage();
    bytes.writeBytes(Messages.body(object));
    sendWithSignatureOf(signed(bytes, to), "bytes as object", object);
    byte[] sealedBytes =
        node.seal(Messages.body(object), queueName(to), Recipient.group("workers"));
    BytesMessage envelope = session.createBytesMessage();
    envelope.writeBytes(sealedBytes);
    send("sealed bytes that hold an object", envelope);

    // ActiveMQ's readBytes would hand out the start of a last value that is cut short.
    Message stream = session.createStreamMessage();
    ((ActiveMQMessage) stream).setContent(new ByteSequence(new byte[] {10, 0, 0, 0, 9, 'x'}));
    sendWithSignatureOf(signed(create("empty stream", item), to), "stream with a tail", stream);
    send("end", session.createMessage());
  }

  private static String queueName(Destination queue) throws JMSException {
    return ((jakarta.jms.Queue) queue).getQueueName();
  }

  private void receiveAll(Destination queue) throws JMSException {
    MessageConsumer consumer = session.createConsumer(queue);
    Destination signedFor = Messages.qualified(node, queue);
    for (Message message = consumer.receive();
        !message.getJMSType().equals("end");
        message = consumer.receive()) {
      System.out.println(message.getJMSType() + "\t" + judge(message, signedFor));
    }
  }

  private String judge(Message received, Destination queue) throws JMSException {
    deserialised = 0;
    Message message = received;
    Signer signer;
    try {
      if (received.getJMSType().startsWith("sealed")) {
        UnsealedMessage<Message> opened = Messages.unseal(node, session, received, queue);
        message = opened.message();
        signer = opened.signer();
      } else {
        signer = Messages.verify(node, received, queue);
      }
    } catch (TenantryException refusal) {
      return deserialised + "\t" + refusal.kind();
    } catch (JMSException refusal) {
      return deserialised + "\t" + refusal.getClass().getSimpleName();
    }
    boolean isSame = received.getJMSMessageID().equals(message.getJMSMessageID());
    String headers = message.getJMSCorrelationID() + " " + message.getObjectProperty("count");
    return deserialised + "\t" + signer + "\t" + describe(message) + "\t" + headers + " " + isSame;
  }

  private static String describe(Message message) throws JMSException {
    if (message instanceof TextMessage text) {
      return "text " + (text.getText() == null ? "" : text.getText());
    } else if (message instanceof BytesMessage bytes) {
      byte[] body = new byte[(int) bytes.getBodyLength()];
      bytes.readBytes(body);
      return "bytes " + (body.length > 40 ? "of some length" : new String(body, UTF_8));
    } else if (message instanceof MapMessage map) {
      Map<Object, String> entries = new TreeMap<>();
      for (Object name : Collections.list((Enumeration<?>) map.getMapNames())) {
        entries.put(name, show(map.getObject((String) name)));
      }
      return "map " + entries;
    } else if (message instanceof StreamMessage stream) {
      List<String> values = new ArrayList<>();
      try {
        while (true) {
          values.add(show(stream.readObject()));
        }
      } catch (MessageEOFException end) {
        return "stream " + values;
      }
    } else if (message instanceof ObjectMessage object) {
      Order order = (Order) object.getObject();
      return "object " + (order == null ? "" : order.item + " " + deserialised);
    }
    return "none";
  }

  private static String show(Object value) {
    if (value instanceof byte[] bytes) {
      return Arrays.toString(bytes);
    }
    boolean isTyped = value != null && !(value instanceof Map);
    return (isTyped ? value.getClass().getSimpleName() + ":" : "") + value;
  }
}
