import jakarta.jms.Connection;
import jakarta.jms.Queue;
import jakarta.jms.Session;
import jakarta.jms.TextMessage;
import org.apache.activemq.ActiveMQConnectionFactory;

/** Sends a message to a queue and receives it, once for each broker URL that follows its name. */
public final class RoundTrip {
  private RoundTrip() {}

  public static void main(String[] arguments) throws Exception {
    for (int at = 1; at < arguments.length; at++) {
      Connection connection = new ActiveMQConnectionFactory(arguments[at]).createConnection();
      try {
        connection.start();
        Session session = connection.createSession(false, Session.AUTO_ACKNOWLEDGE);
        Queue queue = session.createQueue(arguments[0]);
        session.createProducer(queue).send(session.createTextMessage("12 crates"));
        TextMessage message = (TextMessage) session.createConsumer(queue).receive();
        System.out.println(message.getText() + " from " + message.getStringProperty("JMSXUserID"));
      } finally {
        connection.close();
      }
    }
  }
}
