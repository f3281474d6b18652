import com.fasterxml.jackson.databind.JsonNode;
import java.nio.file.Path;
import java.util.Map;
import java.util.concurrent.TimeUnit;
import javax.net.ssl.SSLContext;
import org.apache.qpid.protonj2.client.Client;
import org.apache.qpid.protonj2.client.Connection;
import org.apache.qpid.protonj2.client.ConnectionOptions;
import org.apache.qpid.protonj2.client.Delivery;
import org.apache.qpid.protonj2.client.Message;

/** Sends or receives one message with Qpid's AMQP 1.0 client. */
final class AmqpClient {
  private AmqpClient() {}

  static Object run(JsonNode request) throws Exception {
    Path identity = Path.of(request.path("identity").asText());
    SSLContext tls = SSLContext.getInstance("TLS");
    tls.init(Pem.keys(identity), Pem.trust(identity.resolve("ca.pem")), null);
    ConnectionOptions options = new ConnectionOptions().sslEnabled(true);
    options.sslOptions().sslContextOverride(tls);
    String address = request.path("address").asText();
    try (Client client = Client.create();
        Connection connection =
            client.connect("127.0.0.1", request.path("port").asInt(), options)) {
      if (request.has("text")) {
        return connection
            .openSender(address)
            .openFuture()
            .get()
            .send(Message.create(request.get("text").asText()).property("cresco_tenant", "forged"))
            .awaitAccepted()
            .remoteSettled();
      }
      Delivery delivery =
          connection.openReceiver(address).openFuture().get().receive(20, TimeUnit.SECONDS);
      return Map.of(
          "text",
          delivery.message().body(),
          "tenant",
          delivery.message().property("cresco_tenant"));
    }
  }
}
