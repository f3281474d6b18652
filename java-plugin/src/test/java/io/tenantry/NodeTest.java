package io.tenantry;

import static java.nio.charset.StandardCharsets.UTF_8;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertNotEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Duration;
import java.util.ArrayList;
import java.util.Base64;
import java.util.List;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.function.Executable;
import org.junit.jupiter.api.io.TempDir;

class NodeTest {
  private static final byte[] BODY = {0, 1, 2};
  private static final String DESTINATION = "T.acme.orders";

  @TempDir private Path dir;
  private final RegionCa ca = RegionCa.generate("east");

  @AfterEach
  void closeCa() {
    ca.close();
  }

  private Node enrol(String agent) {
    Path home = dir.resolve(agent);
    String leaf =
        ca.issue(Node.request(home), Identity.parse("acme|east|" + agent), Duration.ofHours(1));
    Node.install(home, leaf, ca.bundle(List.of()));
    return Node.open(home);
  }

  private static String kind(Executable refused) {
    return assertThrows(TenantryException.class, refused).kind();
  }

  @Test
  void namesFollowTheIdentity() {
    try (Node node = enrol("a1")) {
      Identity me = node.identity();
      assertEquals(List.of("acme", "east", "a1"), List.of(me.tenant(), me.region(), me.agent()));
      assertEquals(List.of("T.acme.x", "T.acme.east_a1"), List.of(me.qualify("x"), me.inbox()));
      assertEquals("invalid_argument", kind(() -> Identity.parse("acme|east")));
      assertEquals("invalid_argument", kind(() -> node.sslContext("*")));
    }
  }

  @Test
  void aTicketHasTheTermsThatItWasGiven() {
    try (Node node = enrol("web")) {
      String ticket = node.ticket("alice", Duration.ofMinutes(5), "viewers");
      String claims = new String(Base64.getUrlDecoder().decode(ticket.split("\\.")[1]), UTF_8);
      assertTrue(claims.contains("\"sub\":\"alice\",\"groups\":[\"viewers\"]"), claims);
      assertTrue(node.ticket(null, Duration.ofMinutes(5)).startsWith("tenantry_ticket_"));
      assertEquals("invalid_argument", kind(() -> node.ticket("alice", Duration.ofMinutes(61))));
      assertEquals("invalid_argument", kind(() -> node.ticket("alice", Duration.ofMinutes(-1))));
    }
  }

  @Test
  void eachSignatureOfABatchVerifiesItsOwnBodyAlone() {
    try (Node signer = enrol("a1");
        Node verifier = enrol("a2")) {
      List<byte[]> bodies = List.of(BODY, new byte[0]);
      List<String> signatures = signer.signBatch(bodies, DESTINATION);
      Signer first = verifier.verify(bodies.get(0), signatures.get(0), DESTINATION);
      Signer second = verifier.verify(bodies.get(1), signatures.get(1), DESTINATION);
      assertEquals(signer.identity(), second.identity());
      assertNotEquals(first.id(), second.id());
      assertEquals(
          "bad_signature", kind(() -> verifier.verify(BODY, signatures.get(1), DESTINATION)));
    }
  }

  @Test
  void aSignerCanBeSealedTo() throws Exception {
    try (Node asker = enrol("a1");
        Node answerer = enrol("a2")) {
      Signer signer = answerer.verify(BODY, asker.sign(BODY, DESTINATION), DESTINATION);
      byte[] answer = answerer.seal(BODY, DESTINATION, Recipient.of(signer));
      assertEquals("not_recipient", kind(() -> answerer.unseal(answer, DESTINATION)));
      Unsealed opened = asker.unseal(answer, DESTINATION);
      assertArrayEquals(BODY, opened.body());

      Recipient self = Recipient.of(Files.readString(dir.resolve("a1/cert.pem")));
      byte[] thanks = asker.seal(BODY, DESTINATION, Recipient.of(opened.signer()), self);
      assertArrayEquals(
          answerer.unseal(thanks, DESTINATION).body(), asker.unseal(thanks, DESTINATION).body());
    }
  }

  @Test
  void aStoredCaIssuesAgain() throws Exception {
    try (Node node = enrol("a1");
        RegionCa restored = RegionCa.fromPem("east", ca.toPem());
        RegionCa other = RegionCa.generate("east")) {
      String request = Node.request(dir.resolve("new"));
      Identity who = Identity.parse("acme|east|a3");
      assertEquals(ca.certificate(), restored.certificate());
      assertEquals(
          who,
          node.verifyChain(
              VectorsTest.certificate(restored.issue(request, who, Duration.ofHours(1)))));
      assertEquals(
          "untrusted",
          kind(
              () ->
                  node.verifyChain(
                      VectorsTest.certificate(other.issue(request, who, Duration.ofHours(1))))));
    }
  }

  @Test
  void eachLoginIsNew() {
    try (Node node = enrol("a1")) {
      assertNotEquals(node.login("bmq"), node.login("bmq"));
    }
  }

  @Test
  void badArgumentsThrow() {
    try (Node node = enrol("a1")) {
      assertThrows(NullPointerException.class, () -> node.sign(null, DESTINATION));
      assertThrows(NullPointerException.class, () -> node.sign(BODY, null));
      assertEquals("io", kind(() -> Node.open(dir.resolve("absent"))));
      assertEquals("malformed", kind(() -> Node.enroll(dir.resolve("new"), "not a token", "a9")));
    }
  }

  @Test
  void closingDuringUseEndsEveryThreadWithAnException() throws Exception {
    Node node = enrol("a1");
    ExecutorService threads = Executors.newFixedThreadPool(8);
    CountDownLatch working = new CountDownLatch(8);
    List<Future<IllegalStateException>> endings = new ArrayList<>();
    for (int i = 0; i < 8; i++) {
      endings.add(
          threads.submit(
              () ->
                  assertThrows(
                      IllegalStateException.class,
                      () -> {
                        node.sign(BODY, DESTINATION);
                        working.countDown();
                        while (true) {
                          node.verify(BODY, node.sign(BODY, DESTINATION), DESTINATION);
                        }
                      })));
    }
    working.await();
    node.close();
    node.close();
    for (Future<IllegalStateException> ending : endings) {
      assertTrue(ending.get().getMessage().contains("close()"));
    }
    threads.shutdown();
  }
}
