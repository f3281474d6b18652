import java.lang.reflect.Proxy;
import java.nio.file.Path;
import java.util.List;
import java.util.Map;
import java.util.UUID;
import java.util.concurrent.ConcurrentHashMap;
import java.util.jar.JarEntry;
import java.util.jar.JarFile;
import javax.naming.Context;
import junit.framework.TestCase;
import junit.framework.TestSuite;
import junit.textui.TestRunner;
import org.apache.activemq.ActiveMQConnectionFactory;
import org.apache.activemq.command.ActiveMQQueue;
import org.apache.activemq.command.ActiveMQTopic;
import org.objectweb.jtests.jms.admin.Admin;

/**
 * Runs every JORAM JMS test against the broker at the URL that is its one argument. The tests make
 * an instance of this class to get their connection factories and destinations.
 */
public final class Joram implements Admin {
  private static final String TESTS = "org/objectweb/jtests/jms/conform/";
  private static final Map<String, Object> BOUND = new ConcurrentHashMap<>();
  private static String url;

  public Joram() {}

  public static void main(String[] arguments) throws Exception {
    if (arguments.length != 1) {
      System.err.println("usage: Joram BROKER_URL");
      System.exit(2);
    }
    url = arguments[0];
    TestSuite suite = new TestSuite();
    Path tests = Path.of(Admin.class.getProtectionDomain().getCodeSource().getLocation().toURI());
    try (JarFile jar = new JarFile(tests.toFile())) {
      for (String file : jar.stream().map(JarEntry::getName).sorted().toList()) {
        if (file.startsWith(TESTS) && file.endsWith("Test.class")) {
          Class<?> type = Class.forName(file.replace(".class", "").replace('/', '.'));
          suite.addTestSuite(type.asSubclass(TestCase.class));
        }
      }
    }
    System.exit(TestRunner.run(suite).wasSuccessful() ? 0 : 1);
  }

  /** The tests expect an empty destination each time, and the broker is not restarted for them. */
  private static String unused(String name) {
    return "joram." + name + "." + UUID.randomUUID();
  }

  @Override
  public String getName() {
    return url;
  }

  @Override
  public Context createContext() {
    return (Context)
        Proxy.newProxyInstance(
            Joram.class.getClassLoader(),
            new Class<?>[] {Context.class},
            (context, method, arguments) ->
                switch (method.getName()) {
                  case "lookup" -> BOUND.get(arguments[0].toString());
                  case "close" -> null;
                  default -> throw new UnsupportedOperationException(method.getName());
                });
  }

  @Override
  public void createConnectionFactory(String name) {
    ActiveMQConnectionFactory factory = new ActiveMQConnectionFactory(url);
    // By default the client takes nested maps, which JMS forbids, and reads back few classes.
    factory.setNestedMapAndListEnabled(false);
    factory.setTrustedPackages(List.of("java.lang", "java.util"));
    BOUND.put(name, factory);
  }

  @Override
  public void createQueueConnectionFactory(String name) {
    createConnectionFactory(name);
  }

  @Override
  public void createTopicConnectionFactory(String name) {
    createConnectionFactory(name);
  }

  @Override
  public void createQueue(String name) {
    BOUND.put(name, new ActiveMQQueue(unused(name)));
  }

  @Override
  public void createTopic(String name) {
    BOUND.put(name, new ActiveMQTopic(unused(name)));
  }

  @Override
  public void deleteQueue(String name) {
    BOUND.remove(name);
  }

  @Override
  public void deleteTopic(String name) {
    BOUND.remove(name);
  }

  @Override
  public void deleteConnectionFactory(String name) {
    BOUND.remove(name);
  }

  @Override
  public void deleteQueueConnectionFactory(String name) {
    BOUND.remove(name);
  }

  @Override
  public void deleteTopicConnectionFactory(String name) {
    BOUND.remove(name);
  }

  // The broker runs by itself, so there is nothing to start or stop.

  @Override
  public void startServer() {}

  @Override
  public void stopServer() {}

  @Override
  public void start() {}

  @Override
  public void stop() {}
}
