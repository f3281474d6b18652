import jakarta.jms.BytesMessage;
import jakarta.jms.Connection;
import jakarta.jms.DeliveryMode;
import jakarta.jms.MessageProducer;
import jakarta.jms.Session;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.Scanner;
import java.util.concurrent.FutureTask;
import java.util.concurrent.Semaphore;
import org.apache.activemq.ActiveMQSslConnectionFactory;
import org.apache.activemq.command.ActiveMQDestination;

/**
 * For each line {@code PORT IDENTITY DESTINATION SECONDS PRODUCERS BATCH}, prints how many 256-byte
 * messages a second went from the producers to one consumer, each on a connection of its own. A
 * queue's messages are persistent. A batch is the size of each producer's transactions, or 0 for
 * none.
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
      System.out.println(
          rate(
              factory,
              ActiveMQDestination.createDestination(orders.next(), (byte) 0),
              orders.nextLong(),
              orders.nextInt(),
              orders.nextInt()));
    }
  }

  private static double rate(
      ActiveMQSslConnectionFactory factory,
      ActiveMQDestination destination,
      long seconds,
      int producers,
      int batch)
      throws Exception {
    List<Connection> connections = new ArrayList<>();
    while (connections.size() <= producers) {
      connections.add(factory.createConnection());
      connections.get(connections.size() - 1).start();
    }
    Semaphore window = new Semaphore(AHEAD);
    connections
        .get(0)
        .createSession(false, Session.DUPS_OK_ACKNOWLEDGE)
        .createConsumer(destination)
        .setMessageListener(message -> window.release());

    long start = System.nanoTime();
    long end = start + seconds * 1_000_000_000;
    List<FutureTask<Long>> tasks = new ArrayList<>();
    for (Connection connection : connections.subList(1, producers + 1)) {
      tasks.add(new FutureTask<>(() -> produce(connection, destination, batch, window, end)));
      new Thread(tasks.get(tasks.size() - 1)).start();
    }
    long sent = 0;
    for (FutureTask<Long> task : tasks) {
      sent += task.get();
    }
    window.acquire(AHEAD);
    double rate = sent * 1e9 / (System.nanoTime() - start);
    for (Connection connection : connections) {
      connection.close();
    }
    return rate;
  }

  private static long produce(
      Connection connection, ActiveMQDestination destination, int batch, Semaphore window, long end)
      throws Exception {
    Session session = connection.createSession(batch > 0, Session.AUTO_ACKNOWLEDGE);
    MessageProducer producer = session.createProducer(destination);
    producer.setDeliveryMode(
        destination.isQueue() ? DeliveryMode.PERSISTENT : DeliveryMode.NON_PERSISTENT);
    BytesMessage message = session.createBytesMessage();
    message.writeBytes(new byte[256]);
    long sent = 0;
    while (System.nanoTime() - end < 0) {
      for (int i = 0; i < Math.max(batch, 1); i++, sent++) {
        window.acquire();
        producer.send(message);
      }
      if (batch > 0) {
        session.commit();
      }
    }
    return sent;
  }
}
