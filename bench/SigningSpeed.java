import io.tenantry.Identity;
import io.tenantry.Node;
import io.tenantry.RegionCa;
import java.io.BufferedReader;
import java.io.PrintWriter;
import java.nio.file.Path;
import java.security.KeyPair;
import java.security.KeyPairGenerator;
import java.security.Signature;
import java.time.Duration;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.Callable;
import java.util.function.IntToDoubleFunction;
import java.util.stream.IntStream;

/**
 * Times 1 KiB bodies from Java, alternating with bare ring and the JDK. Arguments: ring_speed and
 * an empty folder.
 */
public final class SigningSpeed {
  private static final int WARM_UP = 10;
  private static final int ROUNDS = 81;
  private static final int COUNT = 512;
  private static final int BATCH = 256;
  private static final String DESTINATION = "T.acme.orders";
  private static final Map<String, double[]> TIMES = new LinkedHashMap<>();

  private SigningSpeed() {}

  public static void main(String[] arguments) throws Exception {
    List<byte[]> bodies = new ArrayList<>();
    for (int i = 0; i < BATCH; i++) {
      bodies.add(Arrays.copyOf(new byte[] {(byte) i}, 1024));
    }
    byte[] body = bodies.get(0);
    Process ring = new ProcessBuilder(arguments[0]).start();
    try (RegionCa ca = RegionCa.generate("east");
        Node sender = enrol(ca, Path.of(arguments[1], "a1"));
        Node receiver = enrol(ca, Path.of(arguments[1], "a2"));
        PrintWriter orders = new PrintWriter(ring.outputWriter(), true);
        BufferedReader answers = ring.inputReader()) {
      Map<String, Callable<Double>> timers = new LinkedHashMap<>();
      for (String operation : List.of("sign", "verify")) {
        timers.put(
            "ring " + operation,
            () -> {
              orders.println(operation + " " + COUNT);
              return Double.parseDouble(answers.readLine()) / 1000;
            });
      }
      timers.put("Java sign", timer(COUNT, 1, () -> sender.sign(body, DESTINATION)));
      timers.put(
          "Java verify",
          () -> {
            // Signatures differ in how long they take to verify, so each round has its own.
            String signature = sender.sign(body, DESTINATION);
            return timer(COUNT, 1, () -> receiver.verify(body, signature, DESTINATION)).call();
          });
      timers.put(
          "Java batch",
          timer(
              8,
              BATCH,
              () -> {
                List<String> signatures = sender.signBatch(bodies, DESTINATION);
                for (int i = 0; i < BATCH; i++) {
                  receiver.verify(bodies.get(i), signatures.get(i), DESTINATION);
                }
                return signatures;
              }));
      timers.put("JDK RSA-2048", timer(32, 1, jdk("RSA", 2048, "SHA256withRSA", body)));
      timers.put("JDK P-256", timer(32, 1, jdk("EC", 256, "SHA256withECDSA", body)));
      for (int round = -WARM_UP; round < ROUNDS; round++) {
        for (Map.Entry<String, Callable<Double>> timer : timers.entrySet()) {
          TIMES.computeIfAbsent(timer.getKey(), unused -> new double[ROUNDS])[Math.max(0, round)] =
              timer.getValue().call();
        }
      }
    }
    System.out.printf(
        "| Microseconds a message, JDK %s | Median | Quartiles |%n|---|---|---|%n",
        Runtime.version().feature());
    TIMES.forEach(
        (name, times) -> System.out.printf("| %s | %s |%n", name, spread(round -> times[round])));
    System.out.printf(
        "%n| Speed of | Against | Median | Quartiles | Target |%n|---|---|---|---|---|%n");
    compare("Java sign", "ring sign", 0.95);
    compare("Java verify", "ring verify", 0.95);
    compare("Java sign + Java verify", "JDK RSA-2048", 10);
    compare("Java sign + Java verify", "JDK P-256", 5);
    compare("Java batch", "Java sign + Java verify", 10);
  }

  private static Node enrol(RegionCa ca, Path dir) {
    Identity identity = Identity.parse("acme|east|" + dir.getFileName());
    Node.install(
        dir, ca.issue(Node.request(dir), identity, Duration.ofHours(1)), ca.bundle(List.of()));
    return Node.open(dir);
  }

  /** Signs and verifies. */
  private static Callable<Object> jdk(String type, int bits, String algorithm, byte[] body)
      throws Exception {
    KeyPairGenerator generator = KeyPairGenerator.getInstance(type);
    generator.initialize(bits);
    KeyPair keys = generator.generateKeyPair();
    Signature signer = Signature.getInstance(algorithm);
    Signature verifier = Signature.getInstance(algorithm);
    signer.initSign(keys.getPrivate());
    verifier.initVerify(keys.getPublic());
    return () -> {
      signer.update(body);
      verifier.update(body);
      return verifier.verify(signer.sign());
    };
  }

  private static Callable<Double> timer(int calls, int messagesEach, Callable<?> work) {
    return () -> {
      long start = System.nanoTime();
      for (int i = 0; i < calls; i++) {
        work.call();
      }
      return (System.nanoTime() - start) / 1000.0 / calls / messagesEach;
    };
  }

  private static double total(String names, int round) {
    return Arrays.stream(names.split(" \\+ ")).mapToDouble(name -> TIMES.get(name)[round]).sum();
  }

  private static void compare(String ours, String peer, double target) {
    System.out.printf(
        "| %s | %s | %s | %s |%n",
        ours, peer, spread(round -> total(peer, round) / total(ours, round)), target);
  }

  private static String spread(IntToDoubleFunction figure) {
    double[] sorted = IntStream.range(0, ROUNDS).mapToDouble(figure).sorted().toArray();
    return String.format(
        "%.2f | %.2f to %.2f", sorted[ROUNDS / 2], sorted[ROUNDS / 4], sorted[3 * ROUNDS / 4]);
  }
}
