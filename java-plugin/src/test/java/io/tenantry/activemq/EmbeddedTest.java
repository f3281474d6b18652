package io.tenantry.activemq;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;

import io.tenantry.Identity;
import io.tenantry.Node;
import io.tenantry.RegionCa;
import io.tenantry.jms.TenantryConnectionFactory;
import jakarta.jms.Connection;
import jakarta.jms.JMSException;
import jakarta.jms.JMSSecurityException;
import jakarta.jms.MessageConsumer;
import jakarta.jms.Queue;
import jakarta.jms.Session;
import java.net.URI;
import java.nio.file.Path;
import java.time.Duration;
import java.util.List;
import org.apache.activemq.ActiveMQConnectionFactory;
import org.apache.activemq.broker.BrokerPlugin;
import org.apache.activemq.broker.BrokerService;
import org.apache.activemq.broker.TransportConnector;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

/** A host program that is its own CA and embeds the broker, with no XML and no region service. */
class EmbeddedTest {
  @TempDir private Path dir;

  private Path enrol(RegionCa ca, String identity, String... hosts) {
    Path home = dir.resolve(Identity.parse(identity).agent());
    Node.install(
        home,
        ca.issue(Node.request(home), Identity.parse(identity), Duration.ofHours(1), hosts),
        ca.bundle(List.of()));
    return home;
  }

  private static String senderOfRoundTrip(ActiveMQConnectionFactory factory, String name)
      throws JMSException {
    try (Connection connection = factory.createConnection()) {
      connection.start();
      Session session = connection.createSession(false, Session.AUTO_ACKNOWLEDGE);
      Queue queue = session.createQueue(name);
      MessageConsumer consumer = session.createConsumer(queue);
      session.createProducer(queue).send(session.createMessage());
      return consumer.receive(30_000).getStringProperty("JMSXUserID");
    }
  }

  @Test
  void tenantsAreConfinedAndLocalClientsAreNotAlsoAfterARestart() throws Exception {
    try (RegionCa ca = RegionCa.generate("east");
        Node acme = Node.open(enrol(ca, "acme|east|a1"))) {
      TenantryPlugin plugin = new TenantryPlugin();
      plugin.setIdentityDir(enrol(ca, "_broker|east|mq", "127.0.0.1").toString());
      BrokerService broker = new BrokerService();
      broker.setPersistent(false);
      broker.setUseJmx(false);
      broker.setDataDirectoryFile(dir.resolve("data").toFile());
      broker.setPlugins(new BrokerPlugin[] {plugin});
      TransportConnector connector = new TransportConnector();
      connector.setUri(URI.create("ssl://127.0.0.1:0"));
      broker.addConnector(connector);
      for (int run = 0; run < 2; run++) {
        broker.start(true);
        try {
          ActiveMQConnectionFactory remote =
              new TenantryConnectionFactory(
                  acme,
                  "ssl://127.0.0.1:"
                      + broker.getTransportConnectors().get(0).getConnectUri().getPort());
          assertEquals("acme|east|a1", senderOfRoundTrip(remote, "T.acme.x"));
          assertThrows(JMSSecurityException.class, () -> senderOfRoundTrip(remote, "T.globex.x"));
          assertEquals(
              "_broker|east|mq",
              senderOfRoundTrip(
                  new ActiveMQConnectionFactory(broker.getVmConnectorURI()), "T.globex.x"));
        } finally {
          broker.stop();
          broker.waitUntilStopped();
        }
      }
    }
  }
}
