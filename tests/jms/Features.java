import jakarta.jms.BytesMessage;
import jakarta.jms.Connection;
import jakarta.jms.DeliveryMode;
import jakarta.jms.Destination;
import jakarta.jms.InvalidClientIDException;
import jakarta.jms.InvalidDestinationException;
import jakarta.jms.JMSException;
import jakarta.jms.MapMessage;
import jakarta.jms.Message;
import jakarta.jms.MessageConsumer;
import jakarta.jms.MessageProducer;
import jakarta.jms.ObjectMessage;
import jakarta.jms.Queue;
import jakarta.jms.QueueBrowser;
import jakarta.jms.Session;
import jakarta.jms.StreamMessage;
import jakarta.jms.TemporaryQueue;
import jakarta.jms.TextMessage;
import jakarta.jms.Topic;
import java.lang.reflect.InvocationTargetException;
import java.lang.reflect.Method;
import java.lang.reflect.Modifier;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Collections;
import java.util.Enumeration;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.Set;
import java.util.concurrent.Callable;
import java.util.stream.IntStream;
import org.apache.activemq.ActiveMQConnection;
import org.apache.activemq.ActiveMQConnectionFactory;
import org.apache.activemq.ActiveMQSession;
import org.apache.activemq.command.ActiveMQMessage;
import org.apache.activemq.command.ActiveMQQueue;
import org.apache.activemq.command.ActiveMQTopic;

/**
 * What a JMS application expects of ActiveMQ. Each public method checks one feature, with the stock
 * client. The arguments are the broker's URL, and the start of the tenant's names.
 */
public final class Features {
  private static final long PATIENCE = 30_000;
  private static final String TEXT = "a\0é€😀".repeat(3);

  private final ActiveMQConnectionFactory factory;
  private final String subtree;
  private final String own;
  private final List<Connection> connections = new ArrayList<>();

  private Features(String url, String subtree, String own) {
    this.factory = new ActiveMQConnectionFactory(url);
    this.subtree = subtree;
    this.own = own;
    factory.setTrustedPackages(List.of("java.lang", "java.util"));
    factory.getRedeliveryPolicy().setInitialRedeliveryDelay(0);
    factory.getRedeliveryPolicy().setRedeliveryDelay(0);
  }

  public static void main(String[] arguments) throws Exception {
    for (Method check : Features.class.getDeclaredMethods()) {
      if (check.getModifiers() == Modifier.PUBLIC) {
        Features run = new Features(arguments[0], arguments[1], check.getName());
        try {
          check.invoke(run);
          System.out.println("passed " + check.getName());
        } catch (InvocationTargetException failure) {
          System.out.println("FAILED " + check.getName());
          failure.getCause().printStackTrace(System.out);
        }
        for (Connection connection : run.connections) {
          connection.close();
        }
      }
    }
  }

  public void everyKindOfBodyArrivesWholeWithOrWithoutCompression() throws Exception {
    for (boolean compresses : new boolean[] {false, true}) {
      factory.setUseCompression(compresses);
      Session session = session();
      MessageProducer producer = session.createProducer(queue(""));
      byte[] large = new byte[300_000];
      large[299_999] = 7;
      BytesMessage bytes = session.createBytesMessage();
      bytes.writeBytes(large);
      MapMessage map = session.createMapMessage();
      map.setObject("nested", Map.of("list", List.of(1L, "é")));
      StreamMessage stream = session.createStreamMessage();
      stream.writeDouble(0.5);
      stream.writeString(TEXT);
      ArrayList<String> object = new ArrayList<>(List.of(TEXT));
      List<String> texts = Arrays.asList(TEXT, "", null, "é".repeat(100_000));
      for (String text : texts) {
        producer.send(session.createTextMessage(text));
      }
      for (Message message :
          List.of(
              bytes, map, stream, session.createObjectMessage(object), session.createMessage())) {
        producer.send(message);
      }

      MessageConsumer consumer = session.createConsumer(queue(""));
      same(texts, texts(consumer, texts.size()));
      byte[] read = new byte[large.length + 1];
      same(large.length, ((BytesMessage) next(consumer)).readBytes(read));
      same(true, Arrays.equals(large, Arrays.copyOf(read, large.length)));
      same(
          Map.of("list", List.of(1L, "é")).toString(),
          ((MapMessage) next(consumer)).getObject("nested").toString());
      StreamMessage streamed = (StreamMessage) next(consumer);
      same(List.of(0.5, TEXT), List.of(streamed.readObject(), streamed.readObject()));
      same(object, ((ObjectMessage) next(consumer)).getObject());
      same(ActiveMQMessage.class, next(consumer).getClass());
      consumer.close();
    }
  }

  public void headersAndTypedPropertiesAreKeptAndSelected() throws Exception {
    Session session = session();
    Map<String, Object> properties =
        Map.of(
            "z", true, "b", (byte) -1, "s", (short) 2, "i", 3, "l", 4L, "f", 0.5f, "d", 0.25, "t",
            "3é");
    Message sent = session.createTextMessage("wanted");
    for (Map.Entry<String, Object> property : properties.entrySet()) {
      sent.setObjectProperty(property.getKey(), property.getValue());
    }
    sent.setJMSCorrelationID("c:é");
    sent.setJMSType("order");
    sent.setJMSReplyTo(topic(".answers"));
    Message decoy = session.createTextMessage("a string is no number");
    decoy.setStringProperty("i", "3");
    MessageProducer producer = session.createProducer(queue(""));
    producer.send(decoy);
    producer.send(sent, DeliveryMode.NON_PERSISTENT, 7, 600_000);

    String selector =
        "i = 3 AND (z IS NULL OR z AND f * 2 = 1 AND JMSType = 'order' AND t LIKE '3_')";
    Message got = next(session.createConsumer(queue(""), selector));
    for (Map.Entry<String, Object> property : properties.entrySet()) {
      same(property.getValue(), got.getObjectProperty(property.getKey()));
    }
    same(headers(sent), headers(got));
    same(1, got.getIntProperty("JMSXDeliveryCount"));
  }

  public void wildcardsCompositesAndVirtualTopicsRoute() throws Exception {
    Session session = session();
    MessageConsumer queues = session.createConsumer(queue(".q.*"));
    MessageConsumer topics = session.createConsumer(topic(".t.>"));
    Queue fed = new ActiveMQQueue(subtree + "Consumer.A.VirtualTopic." + own);
    session.createConsumer(fed).close();
    String name = subtree + own;
    send(
        session,
        new ActiveMQQueue(name + ".q.a," + name + ".q.b.c,topic://" + name + ".t.x.y"),
        "all");
    send(session, new ActiveMQTopic(subtree + "VirtualTopic." + own), "virtual");
    same(queue(".q.a"), next(queues).getJMSDestination());
    same(topic(".t.x.y"), next(topics).getJMSDestination());
    same(List.of("all"), texts(session.createConsumer(queue(".q.b.c")), 1));
    same(List.of("virtual"), texts(session.createConsumer(fed), 1));
  }

  public void aDurableSubscriptionCollectsUntilItIsRemoved() throws Exception {
    factory.setClientID(own);
    Session first = session();
    first.createDurableSubscriber(topic(""), "d", "JMSPriority = 4", false);
    fails(InvalidClientIDException.class, this::session);
    connections.get(0).close();
    Session second = session();
    send(second, topic(""), "kept");
    MessageConsumer again =
        second.createDurableSubscriber(topic(""), "d", "JMSPriority = 4", false);
    same(List.of("kept"), texts(again, 1));
    again.close();
    send(second, topic(""), "dropped");
    second.unsubscribe("d");
    again = second.createDurableSubscriber(topic(""), "d", "JMSPriority = 4", false);
    send(second, topic(""), "new");
    same(List.of("new"), texts(again, 1));
  }

  public void noLocalLeavesOutTheConnectionsOwnMessages() throws Exception {
    Session session = session();
    MessageConsumer consumer = session.createConsumer(topic(""), null, true);
    send(session, topic(""), "own");
    send(session(), topic(""), "another's");
    same(List.of("another's"), texts(consumer, 1));
  }

  public void aRequestIsAnsweredThroughATemporaryQueue() throws Exception {
    Session server = session();
    MessageConsumer requests = server.createConsumer(queue(""));
    Session client = session();
    TemporaryQueue answers = client.createTemporaryQueue();
    Message request = client.createTextMessage("ask");
    request.setJMSReplyTo(answers);
    client.createProducer(queue("")).send(request);
    Destination replyTo = next(requests).getJMSReplyTo();
    send(server, replyTo, "answer");
    MessageConsumer consumer = client.createConsumer(answers);
    same(List.of("answer"), texts(consumer, 1));
    fails(InvalidDestinationException.class, () -> server.createConsumer(replyTo));
    consumer.close();
    answers.delete();
    fails(JMSException.class, () -> send(client, answers, "too late"));
  }

  public void aClientAcknowledgesAllSoFarAndRecoversTheRest() throws Exception {
    Session session = session(Session.CLIENT_ACKNOWLEDGE);
    send(session, queue(""), "0", "1", "2", "3");
    MessageConsumer consumer = session.createConsumer(queue(""));
    next(consumer);
    next(consumer).acknowledge();
    next(consumer);
    session.recover();
    same(true, next(consumer).getJMSRedelivered());
    session.close();
    // The last was prefetched, but the application never saw it.
    consumer = session().createConsumer(queue(""));
    same(List.of("2 again", "3"), List.of(seen(next(consumer)), seen(next(consumer))));
  }

  public void anIndividualAcknowledgementCoversOneMessage() throws Exception {
    Session session = session(ActiveMQSession.INDIVIDUAL_ACKNOWLEDGE);
    send(session, queue(""), "0", "1", "2");
    MessageConsumer consumer = session.createConsumer(queue(""));
    next(consumer);
    next(consumer).acknowledge();
    closeAll();
    same(List.of("0", "2"), rest(queue("")));
  }

  public void lazyAcknowledgementsKeepPrefetchesFlowing() throws Exception {
    factory.getPrefetchPolicy().setAll(10);
    String[] sent = numbers(95);
    for (String mode : List.of("dups", "optimized", "client", "transacted")) {
      factory.setOptimizeAcknowledge(mode.equals("optimized"));
      Map<String, Integer> modes =
          Map.of(
              "dups",
              Session.DUPS_OK_ACKNOWLEDGE,
              "client",
              Session.CLIENT_ACKNOWLEDGE,
              "transacted",
              Session.SESSION_TRANSACTED);
      for (Destination destination : List.of(queue(mode), topic(mode))) {
        Session session = session(modes.getOrDefault(mode, Session.AUTO_ACKNOWLEDGE));
        MessageConsumer consumer = session.createConsumer(destination);
        Session sender = session(Session.SESSION_TRANSACTED);
        send(sender, destination, sent);
        sender.commit();
        same(List.of(sent).subList(0, 94), texts(consumer, 94));
        next(consumer).acknowledge();
        consumer.close();
        if (session.getTransacted()) {
          session.commit();
        }
        closeAll();
      }
      same(List.of(), rest(queue(mode)));
    }
  }

  public void aTransactionIsAllOrNothing() throws Exception {
    send(session(), queue(".in"), "order");
    Session session = session(Session.SESSION_TRANSACTED);
    MessageConsumer consumer = session.createConsumer(queue(".in"));
    same("order", seen(next(consumer)));
    send(session, queue(".out"), "rolled back");
    session.rollback();
    same("order again", seen(next(consumer)));
    send(session, queue(".out"), "committed");
    // Spring closes a consumer before it commits.
    consumer.close();
    session.commit();
    closeAll();
    same(
        List.of(List.of(), List.of("committed")), List.of(rest(queue(".in")), rest(queue(".out"))));
  }

  public void aMessageThatKeepsFailingBecomesADeadLetter() throws Exception {
    factory.getRedeliveryPolicy().setMaximumRedeliveries(2);
    send(session(), queue(""), "poison", "good");
    Session session = session(Session.SESSION_TRANSACTED);
    MessageConsumer consumer = session.createConsumer(queue(""));
    for (int count = 1; count <= 3; count++) {
      same(count, next(consumer).getIntProperty("JMSXDeliveryCount"));
      session.rollback();
    }
    same("good", seen(next(consumer)));
    ActiveMQMessage letter = (ActiveMQMessage) next(session().createConsumer(queue(".DLQ")));
    same("poison", ((TextMessage) letter).getText());
    same(true, letter.getOriginalDestination().getPhysicalName().endsWith(own));
    same(true, letter.getStringProperty("dlqDeliveryFailureCause").contains("redelivery policy"));
  }

  public void anExpiredMessageBecomesADeadLetter() throws Exception {
    Session session = session();
    Message sent = session.createTextMessage("stale");
    session.createProducer(queue("")).send(sent, DeliveryMode.PERSISTENT, 4, 200);
    Message letter = next(session.createConsumer(queue(".DLQ")));
    same(sent.getJMSExpiration(), letter.getLongProperty("originalExpiration"));
    same(List.of(), rest(queue("")));
  }

  public void aPrefetchOfZeroPullsAndOneOfOneShares() throws Exception {
    Session session = session(Session.CLIENT_ACKNOWLEDGE);
    MessageConsumer pulling = session.createConsumer(queue("?consumer.prefetchSize=0"));
    same(null, pulling.receiveNoWait());
    same(null, pulling.receive(50));
    session().createConsumer(queue("?consumer.prefetchSize=1"));
    send(session, queue(""), "0", "1", "2");
    same(List.of("1", "2"), texts(pulling, 2));
    same(null, pulling.receive(50));
  }

  public void aProducerWithAWindowIsNeverLeftWaiting() throws Exception {
    factory.setProducerWindowSize(5000);
    factory.setUseAsyncSend(true);
    Session session = session();
    send(session, queue(""), numbers(100));
    same(List.of(numbers(100)), texts(session.createConsumer(queue("")), 100));
  }

  public void higherPrioritiesComeFirst() throws Exception {
    Session session = session();
    for (int priority : new int[] {1, 9, 4, 5}) {
      Message message = session.createTextMessage("" + priority);
      session.createProducer(queue("")).send(message, DeliveryMode.PERSISTENT, priority, 0);
    }
    same(List.of("9", "5", "4", "1"), texts(session.createConsumer(queue("")), 4));
  }

  public void aScheduledMessageWaitsForItsTime() throws Exception {
    Session session = session();
    MessageConsumer consumer = session.createConsumer(queue(""));
    Message later = session.createTextMessage("later");
    later.setLongProperty("AMQ_SCHEDULED_DELAY", 700);
    session.createProducer(queue("")).send(later);
    same(List.of("later"), texts(consumer, 1));
    same(true, System.currentTimeMillis() >= later.getJMSTimestamp() + 700);
  }

  public void aGroupStaysWithOneConsumerUntilItLeaves() throws Exception {
    Session session = session();
    MessageConsumer first = session.createConsumer(queue(""));
    MessageConsumer second = session.createConsumer(queue(""));
    for (String group : List.of("a", "b", "b", "a", "a")) {
      Message message = session.createTextMessage(group);
      message.setStringProperty("JMSXGroupID", group);
      session.createProducer(queue("")).send(message);
    }
    Message opening = next(first);
    String group = opening.getStringProperty("JMSXGroupID");
    String other = group.equals("a") ? "b" : "a";
    same(true, opening.getBooleanProperty("JMSXGroupFirstForConsumer"));
    same(List.of(other, other), texts(second, 2));
    first.close();
    same(true, texts(second, 2).contains(group));
  }

  public void anExclusiveConsumerTakesAllUntilItLeaves() throws Exception {
    Session session = session();
    MessageConsumer plain = session.createConsumer(queue(""));
    MessageConsumer exclusive = session.createConsumer(queue("?consumer.exclusive=true"));
    send(session, queue(""), "0", "1", "2", "3");
    same(List.of("0", "1", "2"), texts(exclusive, 3));
    exclusive.close();
    same(List.of("3"), texts(plain, 1));
  }

  public void aBrowserShowsAQueueAndLeavesIt() throws Exception {
    factory.getPrefetchPolicy().setQueueBrowserPrefetch(10);
    Session session = session(Session.SESSION_TRANSACTED);
    send(session, queue(""), numbers(60));
    session.commit();
    for (Map.Entry<String, Integer> it :
        Set.of(Map.entry("", 60), Map.entry("JMSPriority > 4", 0))) {
      QueueBrowser browser = session().createBrowser(queue(""), it.getKey());
      same(it.getValue(), Collections.list((Enumeration<?>) browser.getEnumeration()).size());
      browser.close();
    }
    same(List.of(numbers(60)), rest(queue("")));
  }

  private Session session() throws JMSException {
    return session(Session.AUTO_ACKNOWLEDGE);
  }

  /** A session on a new connection. */
  private Session session(int mode) throws JMSException {
    ActiveMQConnection connection = (ActiveMQConnection) factory.createConnection();
    connections.add(connection);
    connection.start();
    return connection.createSession(mode == Session.SESSION_TRANSACTED, mode);
  }

  private void closeAll() throws JMSException {
    for (Connection connection : connections) {
      connection.close();
    }
  }

  private Queue queue(String ending) {
    return new ActiveMQQueue(subtree + own + ending);
  }

  private Topic topic(String ending) {
    return new ActiveMQTopic(subtree + own + ending);
  }

  /** What is left in a queue: the messages before a marker that is sent now. */
  private List<String> rest(Queue queue) throws JMSException {
    Session session = session();
    send(session, queue, "marker");
    MessageConsumer consumer = session.createConsumer(queue);
    List<String> found = new ArrayList<>();
    while (!found.remove("marker")) {
      found.addAll(texts(consumer, 1));
    }
    return found;
  }

  private static MessageProducer send(Session session, Destination to, String... texts)
      throws JMSException {
    MessageProducer producer = session.createProducer(to);
    for (String text : texts) {
      producer.send(session.createTextMessage(text));
    }
    return producer;
  }

  private static Message next(MessageConsumer consumer) throws JMSException {
    return Objects.requireNonNull(consumer.receive(PATIENCE), "no message arrived");
  }

  private static List<String> texts(MessageConsumer consumer, int count) throws JMSException {
    List<String> texts = new ArrayList<>();
    while (texts.size() < count) {
      texts.add(((TextMessage) next(consumer)).getText());
    }
    return texts;
  }

  private static String seen(Message message) throws JMSException {
    return ((TextMessage) message).getText() + (message.getJMSRedelivered() ? " again" : "");
  }

  private static List<Object> headers(Message it) throws JMSException {
    return List.of(
        it.getJMSMessageID(),
        it.getJMSCorrelationID(),
        it.getJMSType(),
        it.getJMSReplyTo(),
        it.getJMSDestination(),
        it.getJMSDeliveryMode(),
        it.getJMSPriority(),
        it.getJMSTimestamp(),
        it.getJMSExpiration());
  }

  private static String[] numbers(int count) {
    return IntStream.range(0, count).mapToObj(Integer::toString).toArray(String[]::new);
  }

  private static void same(Object expected, Object found) {
    if (!Objects.equals(expected, found)) {
      throw new AssertionError(String.format("expected %.300s, found %.300s", expected, found));
    }
  }

  private static void fails(Class<? extends Exception> expected, Callable<?> action) {
    try {
      action.call();
    } catch (Exception failure) {
      same(expected, expected.isInstance(failure) ? expected : failure);
      return;
    }
    throw new AssertionError("expected " + expected);
  }
}
