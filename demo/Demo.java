import jakarta.jms.Connection;
import jakarta.jms.JMSSecurityException;
import jakarta.jms.MessageConsumer;
import jakarta.jms.Session;
import jakarta.jms.TextMessage;
import java.nio.file.Path;
import org.apache.activemq.ActiveMQSslConnectionFactory;
import org.apache.activemq.broker.BrokerFactory;
import org.apache.activemq.broker.BrokerService;

/**
 * Starts ActiveMQ from demo/activemq.xml, shows two stock JMS clients being allowed and denied, and
 * serves.
 */
public final class Demo {
  private static final Path HOME = Path.of(System.getProperty("demo.home"));
  private static final String URL = "ssl://127.0.0.1:" + System.getProperty("demo.openwire");

  private interface Attempt {
    void run() throws Exception;
  }

  private Demo() {}

  public static void main(String[] arguments) throws Exception {
    BrokerService broker = BrokerFactory.createBroker("xbean:file:demo/activemq.xml", true);
    try (Connection acmeConnection = connect("acme");
        Connection globexConnection = connect("globex")) {
      Session acme = acmeConnection.createSession(false, Session.AUTO_ACKNOWLEDGE);
      Session globex = globexConnection.createSession(false, Session.AUTO_ACKNOWLEDGE);
      show("acme sends to T.acme.orders", () -> send(acme, "T.acme.orders"));
      show("globex reads T.acme.orders", () -> receive(globex, "T.acme.orders"));
      show("globex sends to T.acme.orders", () -> send(globex, "T.acme.orders"));
      show("globex reads T.*.orders", () -> receive(globex, "T.*.orders"));
      show("acme reads T.acme.orders", () -> receive(acme, "T.acme.orders"));
    }
    System.out.println(arguments[0]);
    broker.waitUntilStopped();
  }

  private static Connection connect(String tenant) throws Exception {
    Path identity = HOME.resolve(tenant);
    ActiveMQSslConnectionFactory factory = new ActiveMQSslConnectionFactory(URL);
    factory.setKeyAndTrustManagers(Pem.keys(identity), Pem.trust(identity.resolve("ca.pem")), null);
    Connection connection = factory.createConnection();
    connection.start();
    return connection;
  }

  private static void show(String what, Attempt attempt) throws Exception {
    System.out.println(what);
    try {
      attempt.run();
    } catch (JMSSecurityException denial) {
      System.out.println("  denied:  " + denial.getMessage());
    }
  }

  private static void send(Session session, String queue) throws Exception {
    session.createProducer(session.createQueue(queue)).send(session.createTextMessage("12 crates"));
    System.out.println("  allowed");
  }

  private static void receive(Session session, String queue) throws Exception {
    try (MessageConsumer consumer = session.createConsumer(session.createQueue(queue))) {
      TextMessage message = (TextMessage) consumer.receive();
      System.out.printf(
          "  allowed: '%s' from %s%n", message.getText(), message.getStringProperty("JMSXUserID"));
    }
  }
}
