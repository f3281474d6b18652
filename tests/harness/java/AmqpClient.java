import com.fasterxml.jackson.databind.JsonNode;
import java.nio.file.Path;
import java.util.List;
import java.util.Map;
import java.util.concurrent.TimeUnit;
import javax.net.ssl.SSLContext;
import org.apache.qpid.protonj2.client.Client;
import org.apache.qpid.protonj2.client.Connection;
import org.apache.qpid.protonj2.client.ConnectionOptions;
import org.apache.qpid.protonj2.client.Delivery;
import org.apache.qpid.protonj2.client.Message;
import org.apache.qpid.protonj2.client.Sender;
import org.apache.qpid.protonj2.client.Session;

/** Sends or receives one message with Qpid's AMQP 1.0 client. */
final class AmqpClient {
  private AmqpClient() {}

  static Object run(JsonNode request) throws Exception {
    Path identity = Path.of(request.path("identity").asText());
    SSLContext tls = SSLContext.getInstance("TLS");
    tls.init(Pem.keys(identity), Pem.trust(identity.resolve("ca.pem")), null);
    ConnectionOptions options = new ConnectionOptions().sslEnabled(true);
    options.sslOptions().sslContextOverride(tls);
    options.transportOptions().useWebSockets(request.path("websocket").asBoolean());
    String address = request.path("address").asText();
    try (Client client = Client.create();
        Connection connection =
            client.connect("127.0.0.1", request.path("port").asInt(), options)) {
      if (request.has("transaction")) {
        commit(connection.openSession(), request.get("transaction"));
        return null;
      }
      if (request.has("text")) {
        Message<String> message = Message.create(request.get("text").asText());
        for (Map.Entry<String, JsonNode> property : request.path("properties").properties()) {
          message.property(property.getKey(), property.getValue().asText());
        }
        message.correlationId(request.path("correlation_id").textValue());
        message.replyTo(request.path("reply_to").textValue());
        boolean anonymous = request.path("anonymous").asBoolean();
        message.to(anonymous ? address : null);
        return (anonymous ? connection.openAnonymousSender() : connection.openSender(address))
            .openFuture()
            .get()
            .send(message.property("cresco_tenant", "forged"))
            .awaitAccepted()
            .remoteSettled();
      }
      Delivery delivery =
          connection.openReceiver(address).openFuture().get().receive(20, TimeUnit.SECONDS);
      if (request.path("names").asBoolean()) {
        Message<Object> message = delivery.message();
        return List.of(message.body(), message.to(), message.replyTo());
      }
      return Map.of(
          "text",
          delivery.message().body(),
          "tenant",
          delivery.message().property("cresco_tenant"));
    }
  }

  /**
   * Sends a message for each reply-to address in one transaction, whatever becomes of each, and
   * commits.
   */
  private static void commit(Session session, JsonNode transaction) throws Exception {
    Sender sender = session.openSender(transaction.path("address").asText());
    session.beginTransaction();
    for (JsonNode replyTo : transaction.path("reply_to")) {
      sender.send(Message.create("in a transaction").replyTo(replyTo.asText())).awaitSettlement();
    }
    session.commitTransaction();
  }
}
