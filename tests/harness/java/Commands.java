import com.fasterxml.jackson.databind.JsonNode;
import jakarta.jms.JMSException;
import java.io.IOException;
import java.util.HashMap;
import java.util.Map;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.LinkedBlockingQueue;
import java.util.concurrent.TimeUnit;
import org.apache.activemq.ActiveMQConnection;
import org.apache.activemq.command.ActiveMQDestination;
import org.apache.activemq.command.ActiveMQTextMessage;
import org.apache.activemq.command.Command;
import org.apache.activemq.command.ConnectionId;
import org.apache.activemq.command.ConsumerId;
import org.apache.activemq.command.ConsumerInfo;
import org.apache.activemq.command.LocalTransactionId;
import org.apache.activemq.command.MessageAck;
import org.apache.activemq.command.MessageDispatch;
import org.apache.activemq.command.MessageId;
import org.apache.activemq.command.ProducerId;
import org.apache.activemq.command.ProducerInfo;
import org.apache.activemq.command.RemoveInfo;
import org.apache.activemq.command.RemoveSubscriptionInfo;
import org.apache.activemq.command.SessionId;
import org.apache.activemq.command.SessionInfo;
import org.apache.activemq.command.TransactionInfo;

/**
 * Makes one OpenWire command of each request that is written in STOMP's terms, and sends it on the
 * stock client's connection. Unlike JMS sessions, it keeps all deliveries in the order of the wire,
 * and lets any of them be settled in the connection's transaction.
 */
final class Commands {
  private final ActiveMQConnection connection;
  private final ConnectionId connectionId;
  private final SessionId session;
  private final ProducerId producer;
  private final Map<String, ConsumerInfo> consumers = new HashMap<>();
  private final Map<String, MessageDispatch> unsettled = new HashMap<>();
  private final BlockingQueue<Arrival> arrivals = new LinkedBlockingQueue<>();
  private LocalTransactionId transaction;
  private long number;

  private record Arrival(String subscription, boolean acknowledges, MessageDispatch dispatch) {}

  Commands(ActiveMQConnection connection) throws JMSException {
    this.connection = connection;
    connectionId = connection.getConnectionInfo().getConnectionId();
    session = new SessionId(connectionId, 1000);
    producer = new ProducerId(session, 1);
    send(new SessionInfo(session));
    send(new ProducerInfo(producer));
  }

  void request(String command, JsonNode headers, String body) throws JMSException, IOException {
    String id = headers.path("id").asText();
    String durable = headers.path("activemq.subscriptionName").textValue();
    switch (command) {
      case "SEND" -> send(message(headers, body));
      case "SUBSCRIBE" -> subscribe(id, durable, headers);
      case "UNSUBSCRIBE" -> send(durable == null ? cancel(id) : removal(durable));
      case "ACK" ->
          settle(unsettled.get(id), MessageAck.INDIVIDUAL_ACK_TYPE, headers.has("transaction"));
      case "NACK" ->
          settle(unsettled.get(id), MessageAck.POISON_ACK_TYPE, headers.has("transaction"));
      case "BEGIN" -> {
        transaction = new LocalTransactionId(connectionId, ++number);
        send(new TransactionInfo(connectionId, transaction, TransactionInfo.BEGIN));
      }
      case "COMMIT" ->
          send(new TransactionInfo(connectionId, transaction, TransactionInfo.COMMIT_ONE_PHASE));
      case "ABORT" ->
          send(new TransactionInfo(connectionId, transaction, TransactionInfo.ROLLBACK));
      default -> throw new IllegalArgumentException(command);
    }
  }

  /** The next delivery's headers and text, or null. */
  Map<String, Object> poll(long timeout) throws Exception {
    Arrival arrival = arrivals.poll(timeout, TimeUnit.MILLISECONDS);
    if (arrival == null) {
      return null;
    }
    ActiveMQTextMessage message = (ActiveMQTextMessage) arrival.dispatch.getMessage();
    Map<String, String> headers = new HashMap<>();
    headers.put("subscription", arrival.subscription);
    headers.put("destination", JmsClient.name(message.getDestination()));
    headers.put(
        "reply-to", message.getReplyTo() == null ? null : JmsClient.name(message.getReplyTo()));
    headers.put("JMSXUserID", message.getUserID());
    headers.put("correlation-id", message.getCorrelationId());
    headers.put("type", message.getType());
    headers.put("priority", "" + message.getPriority());
    headers.put("persistent", "" + message.isPersistent());
    headers.put("redelivered", arrival.dispatch.getRedeliveryCounter() > 0 ? "true" : null);
    if (arrival.acknowledges) {
      headers.put("ack", "" + ++number);
      unsettled.put("" + number, arrival.dispatch);
    }
    Map<String, String> properties = new HashMap<>();
    message.getProperties().forEach((name, value) -> properties.put(name, value.toString()));
    return Map.of("headers", headers, "properties", properties, "text", message.getText());
  }

  private void send(Command command) throws JMSException {
    connection.syncSendPacket(command, 30_000);
  }

  private ActiveMQTextMessage message(JsonNode headers, String body)
      throws JMSException, IOException {
    ActiveMQTextMessage message = new ActiveMQTextMessage();
    message.setText(body);
    message.setProducerId(producer);
    message.setMessageId(new MessageId(producer, ++number));
    message.setPriority((byte) 4);
    for (Map.Entry<String, JsonNode> header : headers.properties()) {
      String value = header.getValue().asText();
      switch (header.getKey()) {
        case "destination" -> message.setDestination(JmsClient.destination(value));
        case "reply-to" -> message.setReplyTo(JmsClient.destination(value));
        case "transaction" -> message.setTransactionId(transaction);
        case "persistent" -> message.setPersistent(true);
        case "priority" -> message.setPriority(Byte.parseByte(value));
        case "type" -> message.setType(value);
        case "correlation-id", "JMSCorrelationID" -> message.setCorrelationId(value);
        default -> message.setProperty(header.getKey(), value);
      }
    }
    return message;
  }

  private void subscribe(String id, String durable, JsonNode headers) throws JMSException {
    ConsumerInfo info = new ConsumerInfo(new ConsumerId(session, ++number));
    ActiveMQDestination destination = JmsClient.destination(headers.get("destination").asText());
    info.setDestination(destination);
    info.setPrefetchSize(1000);
    info.setSubscriptionName(durable);
    if (headers.has("selector")) {
      // A STOMP sender's numbers are strings.
      info.setSelector("convert_string_expressions:" + headers.get("selector").asText());
    }
    boolean acknowledges = headers.has("ack");
    connection.addDispatcher(
        info.getConsumerId(),
        dispatch -> {
          if (!acknowledges) {
            settleAtOnce(dispatch);
          }
          arrivals.add(new Arrival(id, acknowledges, dispatch));
        });
    send(info);
    consumers.put(id, info);
  }

  private RemoveInfo cancel(String id) {
    RemoveInfo removal = consumers.remove(id).createRemoveCommand();
    removal.setLastDeliveredSequenceId(RemoveInfo.LAST_DELIVERED_UNKNOWN);
    return removal;
  }

  private RemoveSubscriptionInfo removal(String durable) throws JMSException {
    RemoveSubscriptionInfo removal = new RemoveSubscriptionInfo();
    removal.setConnectionId(connectionId);
    removal.setClientId(connection.getClientID());
    removal.setSubscriptionName(durable);
    return removal;
  }

  private void settle(MessageDispatch dispatch, byte kind, boolean isInTransaction)
      throws JMSException {
    MessageAck ack = new MessageAck(dispatch, kind, 1);
    ack.setFirstMessageId(ack.getLastMessageId());
    ack.setTransactionId(isInTransaction ? transaction : null);
    send(ack);
  }

  /** It runs on the thread that reads the connection, which cannot wait for a response. */
  private void settleAtOnce(MessageDispatch dispatch) {
    MessageAck ack = new MessageAck(dispatch, MessageAck.STANDARD_ACK_TYPE, 1);
    ack.setFirstMessageId(ack.getLastMessageId());
    try {
      connection.asyncSendPacket(ack);
    } catch (JMSException closed) {
      throw new IllegalStateException(closed);
    }
  }
}
