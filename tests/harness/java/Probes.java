import com.fasterxml.jackson.databind.JsonNode;
import java.io.IOException;
import java.nio.charset.StandardCharsets;
import org.apache.activemq.ActiveMQConnection;
import org.apache.activemq.command.ActiveMQTextMessage;
import org.apache.activemq.command.BrokerId;
import org.apache.activemq.command.BrokerInfo;
import org.apache.activemq.command.Command;
import org.apache.activemq.command.ConnectionId;
import org.apache.activemq.command.ConsumerControl;
import org.apache.activemq.command.ConsumerId;
import org.apache.activemq.command.ConsumerInfo;
import org.apache.activemq.command.DestinationInfo;
import org.apache.activemq.command.LocalTransactionId;
import org.apache.activemq.command.MessageDispatchNotification;
import org.apache.activemq.command.MessageId;
import org.apache.activemq.command.MessagePull;
import org.apache.activemq.command.ProducerId;
import org.apache.activemq.command.ProducerInfo;
import org.apache.activemq.command.RemoveSubscriptionInfo;
import org.apache.activemq.command.SessionId;
import org.apache.activemq.command.SessionInfo;
import org.apache.activemq.command.TransactionInfo;
import org.apache.activemq.command.XATransactionId;

/**
 * Single OpenWire commands that the JMS API does not offer. {@code as} is the connection id that
 * they claim.
 */
final class Probes {
  private Probes() {}

  static Object run(ActiveMQConnection connection, JsonNode request) throws Exception {
    Command command = command(connection.getConnectionInfo().getConnectionId(), request);
    if (command instanceof BrokerInfo) {
      connection.getTransport().oneway(command);
    } else {
      connection.syncSendPacket(command, 10_000);
    }
    return null;
  }

  private static Command command(ConnectionId own, JsonNode request) throws IOException {
    ConnectionId claimed = request.has("as") ? new ConnectionId(request.get("as").asText()) : own;
    var destination =
        request.has("destination")
            ? JmsClient.destination(request.get("destination").asText())
            : null;
    // The ids of a JmsClient's first subscription, and one that it leaves free in its first
    // session.
    ConsumerId first = new ConsumerId(new SessionId(claimed, 2), 1);
    ProducerId spare = new ProducerId(new SessionId(own, 1000), 1);
    switch (request.path("command").asText()) {
      case "session":
        return new SessionInfo(new SessionId(claimed, 1000));
      case "consumer":
        ConsumerInfo consumer = new ConsumerInfo(new ConsumerId(new SessionId(claimed, 1000), 1));
        consumer.setDestination(destination);
        return consumer;
      case "producer":
        ProducerInfo producer = new ProducerInfo(new ProducerId(new SessionId(claimed, 1000), 1));
        producer.setDestination(destination);
        return producer;
      case "message":
        ActiveMQTextMessage message = new ActiveMQTextMessage();
        message.setProducerId(spare);
        message.setMessageId(
            new MessageId(new ProducerId(new SessionId(claimed, 1000), 1), System.nanoTime()));
        message.setDestination(destination);
        for (var header : request.path("headers").properties()) {
          message.setProperty(header.getKey(), header.getValue().asText());
        }
        return message;
      case "pull":
        MessagePull pull = new MessagePull();
        pull.setConsumerId(first);
        pull.setDestination(destination);
        return pull;
      case "stall":
        ConsumerControl control = new ConsumerControl();
        control.setConsumerId(first);
        control.setDestination(destination);
        control.setPrefetch(0);
        return control;
      case "notification":
        MessageDispatchNotification notification = new MessageDispatchNotification();
        notification.setConsumerId(first);
        notification.setDestination(destination);
        return notification;
      case "create":
        return new DestinationInfo(own, DestinationInfo.ADD_OPERATION_TYPE, destination);
      case "delete":
        DestinationInfo removal =
            new DestinationInfo(own, DestinationInfo.REMOVE_OPERATION_TYPE, destination);
        removal.setTimeout(1);
        return removal;
      case "unsubscribe":
        RemoveSubscriptionInfo durable = new RemoveSubscriptionInfo();
        durable.setConnectionId(own);
        durable.setClientId(request.path("client_id").asText());
        durable.setSubscriptionName(request.path("name").asText());
        return durable;
      case "transaction":
        return new TransactionInfo(
            own, new LocalTransactionId(claimed, 1000), TransactionInfo.BEGIN);
      case "xa":
        XATransactionId xid = new XATransactionId();
        xid.setGlobalTransactionId(own.getValue().getBytes(StandardCharsets.UTF_8));
        xid.setBranchQualifier(new byte[] {1});
        return new TransactionInfo(own, xid, TransactionInfo.BEGIN);
      case "recover":
        return new TransactionInfo(own, null, TransactionInfo.RECOVER);
      case "broker":
        BrokerInfo broker = new BrokerInfo();
        broker.setBrokerId(new BrokerId("claimed"));
        broker.setBrokerName("claimed");
        broker.setNetworkConnection(true);
        return broker;
      default:
        throw new IllegalArgumentException(request.toString());
    }
  }
}
