import jakarta.jms.BytesMessage;
import jakarta.jms.Connection;
import jakarta.jms.DeliveryMode;
import jakarta.jms.MessageProducer;
import jakarta.jms.Session;
import jakarta.jms.Topic;
import java.nio.file.Path;
import java.util.Scanner;
import java.util.concurrent.Semaphore;
import org.apache.activemq.ActiveMQSslConnectionFactory;

/**
 * For each line {@code PORT IDENTITY TOPIC SECONDS}, prints how many 256-byte messages a second
 * went from one client to another.
 */
public final class OpenWireLoad {
  private static final int AHEAD = 10_000;

  private OpenWireLoad() {}

  public static void main(String[] arguments) throws Exception {
    Scanner orders = new Scanner(System.in);
    while (orders.hasNext()) {
      ActiveMQSslConnectionFactory factory =
          new ActiveMQSslConnectionFactory("ssl://127.0.0.1:" + orders.next());
      Path identity = Path.of(orders.next());
      factory.setKeyAndTrustManagers(
          Pem.keys(identity), Pem.trust(identity.resolve("ca.pem")), null);
      System.out.println(rate(factory, orders.next(), orders.nextLong()));
    }
  }

  private static double rate(ActiveMQSslConnectionFactory factory, String name, long seconds)
      throws Exception {
    try (Connection sending = factory.createConnection();
        Connection receiving = factory.createConnection()) {
      Session session = sending.createSession(false, Session.AUTO_ACKNOWLEDGE);
      Topic topic = session.createTopic(name);
      Semaphore window = new Semaphore(AHEAD);
      receiving
          .createSession(false, Session.DUPS_OK_ACKNOWLEDGE)
          .createConsumer(topic)
          .setMessageListener(message -> window.release());
      receiving.start();
      MessageProducer producer = session.createProducer(topic);
      producer.setDeliveryMode(DeliveryMode.NON_PERSISTENT);
      BytesMessage message = session.createBytesMessage();
      message.writeBytes(new byte[256]);

      long start = System.nanoTime();
      long sent = 0;
      for (; System.nanoTime() - start < seconds * 1_000_000_000; sent++) {
        window.acquire();
        producer.send(message);
      }
      window.acquire(AHEAD);
      return sent * 1e9 / (System.nanoTime() - start);
    }
  }
}
