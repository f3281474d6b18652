import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import io.tenantry.Action;
import io.tenantry.Node;
import io.tenantry.TenantryException;
import java.io.BufferedReader;
import java.io.InputStream;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.lang.management.ManagementFactory;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.security.cert.CertificateFactory;
import java.security.cert.X509Certificate;
import java.util.Collections;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.stream.Collectors;
import java.util.stream.Stream;
import javax.management.JMException;
import javax.management.MBeanAttributeInfo;
import javax.management.MBeanServer;
import javax.management.ObjectName;
import javax.management.openmbean.CompositeData;
import javax.management.openmbean.TabularData;
import org.apache.activemq.broker.BrokerFactory;
import org.apache.activemq.broker.BrokerService;

/**
 * Runs Java clients for the tests: one JSON request a line, one JSON reply a line. Given an XML
 * file, it is that broker too.
 */
public final class Driver {
  private static final Map<String, JmsClient> CLIENTS = new HashMap<>();
  private static BrokerService broker;

  private Driver() {}

  public static void main(String[] arguments) throws Exception {
    PrintStream replies = new PrintStream(System.out, true, StandardCharsets.UTF_8);
    System.setOut(System.err);
    if (arguments.length > 0) {
      try {
        broker = BrokerFactory.createBroker("xbean:file:" + arguments[0], true);
      } catch (Exception | LinkageError failure) {
        failure.printStackTrace();
        Runtime.getRuntime().halt(1);
      }
    }
    ObjectMapper json = new ObjectMapper();
    BufferedReader requests =
        new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
    for (String line = requests.readLine(); line != null; line = requests.readLine()) {
      Map<String, Object> reply;
      try {
        reply = Collections.singletonMap("result", answer(json.readTree(line)));
      } catch (Exception error) {
        StringBuilder causes = new StringBuilder();
        for (Throwable cause = error; cause != null; cause = cause.getCause()) {
          causes.append(cause).append('\n');
        }
        reply = Map.of("error", causes.toString());
      }
      replies.println(json.writeValueAsString(reply));
    }
    System.exit(0);
  }

  private static Object answer(JsonNode request) throws Exception {
    String client = request.path("client").asText();
    switch (request.path("op").asText()) {
      case "connect":
        CLIENTS.put(client, new JmsClient(request));
        return CLIENTS.get(client).connection.getConnectionInfo().getConnectionId().getValue();
      case "amqp":
        return AmqpClient.run(request);
      case "authorize":
        return authorize(request);
      case "probe":
        return Probes.run(CLIENTS.get(client).connection, request);
      case "whole":
        return WholeMessages.run(CLIENTS.get(client).connection, request);
      case "attribute":
        Object value =
            ManagementFactory.getPlatformMBeanServer()
                .getAttribute(
                    new ObjectName(request.path("bean").asText()), request.path("name").asText());
        if (value instanceof ObjectName[] names) {
          return Stream.of(names).map(ObjectName::toString).toList();
        }
        return value instanceof TabularData table ? rowsOf(table) : value;
      case "move":
        return ManagementFactory.getPlatformMBeanServer()
            .invoke(
                new ObjectName(request.path("bean").asText()),
                "moveMatchingMessagesTo",
                new Object[] {"", request.path("to").asText()},
                new String[] {String.class.getName(), String.class.getName()});
      case "beans":
        return describeBeans(new ObjectName(request.path("pattern").asText()));
      case "add_bridge":
        broker.startNetworkConnector(
            broker.addNetworkConnector(request.path("uri").asText()), null);
        return null;
      case "restart_listener":
        broker.getConnectorByName(request.path("name").asText()).stop();
        broker.getConnectorByName(request.path("name").asText()).start();
        return null;
      case "add_listener":
        broker.startTransportConnector(broker.addConnector(request.path("uri").asText()));
        return null;
      default:
        return CLIENTS.get(client).run(request);
    }
  }

  /** Gives "allowed", or the reason for a denial. */
  private static String authorize(JsonNode request) throws Exception {
    Path asker = Path.of(request.path("asker").asText());
    try (Node node = Node.open(asker, Map.of("refresh", "false"));
        InputStream pem = Files.newInputStream(Path.of(request.path("peer").asText()))) {
      node.authorize(
          (X509Certificate) CertificateFactory.getInstance("X.509").generateCertificate(pem),
          Action.valueOf(request.path("action").asText()),
          request.path("destination").asText());
      return "allowed";
    } catch (TenantryException refusal) {
      if (!refusal.kind().equals("denied")) {
        throw refusal;
      }
      return refusal.getMessage();
    }
  }

  /** The names and attributes of the beans that match, as one text. */
  private static String describeBeans(ObjectName pattern) {
    MBeanServer server = ManagementFactory.getPlatformMBeanServer();
    StringBuilder text = new StringBuilder();
    for (ObjectName bean : server.queryNames(pattern, null)) {
      try {
        String[] names =
            Stream.of(server.getMBeanInfo(bean).getAttributes())
                .map(MBeanAttributeInfo::getName)
                .toArray(String[]::new);
        text.append(bean).append(server.getAttributes(bean, names)).append('\n');
      } catch (JMException gone) {
        text.append(bean).append('\n');
      }
    }
    return text.toString();
  }

  private static List<Map<String, Object>> rowsOf(TabularData table) {
    return table.values().stream()
        .map(CompositeData.class::cast)
        .map(
            row ->
                row.getCompositeType().keySet().stream()
                    .collect(Collectors.toMap(key -> key, row::get)))
        .toList();
  }
}
