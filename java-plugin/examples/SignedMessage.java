import io.tenantry.Node;
import io.tenantry.jms.Messages;
import io.tenantry.jms.TenantryConnectionFactory;
import jakarta.jms.Connection;
import jakarta.jms.Queue;
import jakarta.jms.Session;
import jakarta.jms.TextMessage;
import java.nio.file.Path;

/**
 * Sends a signed message through a broker, and verifies it. Arguments: an identity directory and
 * {@code ssl://host:port}.
 */
public final class SignedMessage {
  private SignedMessage() {}

  public static void main(String[] arguments) throws Exception {
    try (Node node = Node.open(Path.of(arguments[0]));
        Connection connection =
            new TenantryConnectionFactory(node, "failover:(" + arguments[1] + ")")
                .createConnection()) {
      connection.start();
      Session session = connection.createSession(false, Session.AUTO_ACKNOWLEDGE);
      Queue orders = session.createQueue(node.identity().qualify("orders"));

      TextMessage order = session.createTextMessage("12 crates");
      Messages.sign(node, order, orders);
      session.createProducer(orders).send(order);

      TextMessage received = (TextMessage) session.createConsumer(orders).receive();
      System.out.println(
          received.getText() + ", signed by " + Messages.verify(node, received, orders));
    }
  }
}
