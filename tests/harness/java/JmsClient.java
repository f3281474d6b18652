import com.fasterxml.jackson.databind.JsonNode;
import io.tenantry.Node;
import io.tenantry.Recipient;
import io.tenantry.Unsealed;
import io.tenantry.jms.Messages;
import io.tenantry.jms.TenantryConnectionFactory;
import jakarta.jms.BytesMessage;
import jakarta.jms.DeliveryMode;
import jakarta.jms.Destination;
import jakarta.jms.JMSException;
import jakarta.jms.MapMessage;
import jakarta.jms.Message;
import jakarta.jms.MessageConsumer;
import jakarta.jms.MessageProducer;
import jakarta.jms.Queue;
import jakarta.jms.Session;
import jakarta.jms.TextMessage;
import jakarta.jms.Topic;
import java.io.IOException;
import java.nio.charset.StandardCharsets;
import java.nio.file.Path;
import java.util.Collections;
import java.util.Enumeration;
import java.util.HashMap;
import java.util.HexFormat;
import java.util.Map;
import java.util.Objects;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.LinkedBlockingQueue;
import java.util.concurrent.TimeUnit;
import org.apache.activemq.ActiveMQConnection;
import org.apache.activemq.ActiveMQConnectionFactory;
import org.apache.activemq.ActiveMQSslConnectionFactory;
import org.apache.activemq.command.ActiveMQDestination;
import org.apache.activemq.command.ActiveMQMessage;

/** One connection of the stock JMS client. Destinations are written as in STOMP. */
final class JmsClient {
  private static final Map<String, Byte> TYPES =
      Map.of(
          "/queue/",
          ActiveMQDestination.QUEUE_TYPE,
          "/topic/",
          ActiveMQDestination.TOPIC_TYPE,
          "/remote-temp-queue/",
          ActiveMQDestination.TEMP_QUEUE_TYPE,
          "/remote-temp-topic/",
          ActiveMQDestination.TEMP_TOPIC_TYPE);

  final ActiveMQConnection connection;
  private final Node node;
  private final Session session;
  private final MessageProducer anonymous;
  private final BlockingQueue<Message> received = new LinkedBlockingQueue<>();
  private final Map<String, MessageConsumer> consumers = new HashMap<>();
  private final BlockingQueue<String> denials = new LinkedBlockingQueue<>();
  private final CountDownLatch closed = new CountDownLatch(1);
  private Commands commands;

  JmsClient(JsonNode request) throws Exception {
    String url = request.path("url").asText();
    node = request.hasNonNull("node") ? Node.open(Path.of(request.get("node").asText())) : null;
    ActiveMQConnectionFactory factory =
        node == null ? stock(url, request) : new TenantryConnectionFactory(node, url);
    factory.setAlwaysSyncSend(!request.path("asynchronous").asBoolean());
    factory.getRedeliveryPolicy().setMaximumRedeliveries(0);
    connection =
        (ActiveMQConnection)
            factory.createConnection(
                request.path("user").textValue(), request.path("password").textValue());
    try {
      if (request.hasNonNull("connection_id")) {
        connection
            .getConnectionInfo()
            .getConnectionId()
            .setValue(request.get("connection_id").asText());
      }
      connection.setExceptionListener(
          error -> {
            // The broker reports an asynchronous denial this way, and leaves the connection open.
            if (error.getCause() instanceof SecurityException) {
              denials.add(error.getMessage());
            } else {
              closed.countDown();
            }
          });
      if (request.hasNonNull("client_id")) {
        connection.setClientID(request.get("client_id").asText());
      }
      connection.start();
      session =
          connection.createSession(
              request.path("transacted").asBoolean(), Session.AUTO_ACKNOWLEDGE);
      anonymous = session.createProducer(null);
    } catch (JMSException refusal) {
      connection.getTransport().stop();
      throw refusal;
    }
  }

  private static ActiveMQConnectionFactory stock(String url, JsonNode request) throws Exception {
    if (!request.hasNonNull("ca")) {
      return new ActiveMQConnectionFactory(url);
    }
    ActiveMQSslConnectionFactory factory = new ActiveMQSslConnectionFactory(url);
    factory.setKeyAndTrustManagers(
        request.hasNonNull("identity") ? Pem.keys(Path.of(request.get("identity").asText())) : null,
        Pem.trust(Path.of(request.get("ca").asText())),
        null);
    return factory;
  }

  static ActiveMQDestination destination(String name) {
    String prefix = name.substring(0, name.indexOf('/', 1) + 1);
    return ActiveMQDestination.createDestination(
        name.substring(prefix.length()).replaceAll(",/(queue|topic)/", ",$1://"),
        TYPES.get(prefix));
  }

  static String name(Destination destination) {
    ActiveMQDestination own = (ActiveMQDestination) destination;
    return (own.isTemporary() ? "/remote-temp-" : "/")
        + (own.isQueue() ? "queue/" : "topic/")
        + own.getPhysicalName();
  }

  Object run(JsonNode request) throws Exception {
    ActiveMQDestination destination =
        request.has("destination") ? destination(request.get("destination").asText()) : null;
    long timeout = (long) (request.path("timeout").asDouble() * 1000);
    switch (request.path("op").asText()) {
      case "send" -> send(destination, request);
      case "requests" -> {
        for (int i = 0; i < request.path("times").asInt(); i++) {
          Message message = session.createMessage();
          message.setJMSReplyTo(session.createTemporaryQueue());
          anonymous.send(
              destination, message, DeliveryMode.NON_PERSISTENT, Message.DEFAULT_PRIORITY, 0);
        }
      }
      case "subscribe" -> subscribe(destination, request);
      case "cancel" -> consumers.remove(name(destination)).close();
      case "unsubscribe" -> session.unsubscribe(request.path("name").asText());
      case "delete" -> connection.destroyDestination(destination);
      case "commit" -> session.commit();
      case "close" -> close();
      case "command" -> {
        commands = commands == null ? new Commands(connection) : commands;
        commands.request(
            request.get("command").asText(), request.get("headers"), request.get("body").asText());
      }
      case "delivery" -> {
        return commands.poll(timeout);
      }
      case "browse" -> {
        return Collections.list(
                (Enumeration<?>) session.createBrowser((Queue) destination).getEnumeration())
            .size();
      }
      case "pull" -> {
        try (MessageConsumer consumer = session.createConsumer(destination)) {
          ActiveMQMessage message = (ActiveMQMessage) consumer.receive(timeout);
          Map<String, Object> found = new HashMap<>(describe(message, false));
          Destination original = message.getOriginalDestination();
          found.put("original", original == null ? null : name(original));
          return found;
        }
      }
      case "temporary" -> {
        boolean topic = request.path("topic").asBoolean();
        return name(topic ? session.createTemporaryTopic() : session.createTemporaryQueue());
      }
      case "wait_denial" -> {
        return denials.poll(timeout, TimeUnit.MILLISECONDS);
      }
      case "wait_closed" -> {
        return closed.await(timeout, TimeUnit.MILLISECONDS);
      }
      case "receive" -> {
        Message message = received.poll(timeout, TimeUnit.MILLISECONDS);
        return message == null
            ? null
            : describe((ActiveMQMessage) message, request.path("check").asBoolean());
      }
      default -> throw new IllegalArgumentException(request.toString());
    }
    return null;
  }

  private void send(ActiveMQDestination destination, JsonNode request) throws JMSException {
    Message message;
    if (request.has("bytes")) {
      byte[] body = HexFormat.of().parseHex(request.get("bytes").asText());
      if (request.hasNonNull("seal_to")) {
        body =
            node.seal(
                body, destination.getPhysicalName(), Recipient.of(request.get("seal_to").asText()));
      }
      BytesMessage bytes = session.createBytesMessage();
      bytes.writeBytes(body);
      message = bytes;
    } else if (request.path("map").asBoolean()) {
      MapMessage map = session.createMapMessage();
      map.setString("text", request.path("text").asText());
      message = map;
    } else {
      message = session.createTextMessage(request.path("text").asText());
    }
    for (Map.Entry<String, JsonNode> header : request.path("headers").properties()) {
      message.setStringProperty(header.getKey(), header.getValue().asText());
    }
    if (request.hasNonNull("reply_to")) {
      message.setJMSReplyTo(destination(request.get("reply_to").asText()));
    }
    if (request.path("sign").asBoolean()) {
      Messages.sign(node, message, destination);
    }
    int mode =
        request.path("persistent").asBoolean()
            ? DeliveryMode.PERSISTENT
            : DeliveryMode.NON_PERSISTENT;
    MessageProducer producer =
        request.path("bound").asBoolean() ? session.createProducer(destination) : anonymous;
    for (int i = 0; i < request.path("times").asInt(1); i++) {
      producer.send(
          destination, message, mode, Message.DEFAULT_PRIORITY, request.path("ttl").asLong());
    }
  }

  private void subscribe(ActiveMQDestination destination, JsonNode request) throws JMSException {
    Session own = connection.createSession(false, Session.AUTO_ACKNOWLEDGE);
    String selector = request.path("selector").textValue();
    MessageConsumer consumer =
        request.hasNonNull("durable")
            ? own.createDurableSubscriber(
                (Topic) destination, request.get("durable").asText(), selector, false)
            : own.createConsumer(destination, selector);
    consumers.put(name(destination), consumer);
    consumer.setMessageListener(
        message -> {
          received.add(message);
          if (request.path("reject").asBoolean()) {
            throw new IllegalStateException("rejected");
          }
        });
  }

  private Map<String, Object> describe(ActiveMQMessage message, boolean check)
      throws JMSException, IOException {
    Map<String, String> headers = new HashMap<>();
    message.getProperties().forEach((name, value) -> headers.put(name, value.toString()));
    if (message.getUserID() != null) {
      headers.putIfAbsent("JMSXUserID", message.getUserID());
    }
    if (message.getReplyTo() != null) {
      headers.put("reply-to", name(message.getReplyTo()));
    }
    headers.put("destination", name(message.getDestination()));
    byte[] body =
        message instanceof TextMessage || message instanceof BytesMessage
            ? Messages.body(message)
            : Objects.toString(message.getDataStructure()).getBytes(StandardCharsets.UTF_8);
    if (message instanceof MapMessage map) {
      body = Objects.toString(map.getString("text")).getBytes(StandardCharsets.UTF_8);
    }
    if (check && headers.containsKey("tenantry_signature")) {
      headers.put("signer", Messages.verify(node, message, message.getDestination()).toString());
    } else if (check) {
      Unsealed opened = node.unseal(body, message.getDestination().getPhysicalName());
      body = opened.body();
      headers.put("signer", opened.signer().toString());
    }
    return Map.of("headers", headers, "bytes", HexFormat.of().formatHex(body));
  }

  private void close() throws Exception {
    try {
      connection.close();
    } catch (JMSException alreadyClosed) {
      connection.getTransport().stop();
    }
    if (node != null) {
      node.close();
    }
  }
}
