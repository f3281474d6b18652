package io.tenantry;

import static java.nio.charset.StandardCharsets.UTF_8;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.ByteArrayInputStream;
import java.io.File;
import java.nio.file.Files;
import java.nio.file.Path;
import java.security.cert.CertificateException;
import java.security.cert.CertificateFactory;
import java.security.cert.X509Certificate;
import java.time.Duration;
import java.util.Locale;
import java.util.Map;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

/** Replays the vectors that every language shares. */
class VectorsTest {
  @Test
  void everyCaseGivesItsIdentityOrItsErrorKind(@TempDir Path dir) throws Exception {
    JsonNode vectors = new ObjectMapper().readTree(new File("../tests/vectors.json"));
    for (Map.Entry<String, JsonNode> file : vectors.get("directory").properties()) {
      Files.createDirectories(dir.resolve(file.getKey()).getParent());
      Files.writeString(dir.resolve(file.getKey()), file.getValue().asText());
    }
    assertTrue(vectors.get("cases").size() >= 10);
    try (Node node = Node.open(dir, Map.of("refresh", "false"))) {
      for (JsonNode vector : vectors.get("cases")) {
        String outcome;
        try {
          outcome = replay(node, vector).toString();
        } catch (TenantryException refusal) {
          outcome = refusal.kind();
        }
        assertEquals(
            vector.get(vector.has("error") ? "error" : "identity").asText(),
            outcome,
            vector.get("name").asText());
      }
    }
  }

  private static Identity replay(Node node, JsonNode vector) throws CertificateException {
    String destination = vector.get("dest").asText();
    switch (vector.get("op").asText()) {
      case "verify":
        byte[] body = hex(vector.get("body"));
        String signature = vector.get("signature").asText();
        return vector.has("max_age")
            ? node.verify(
                    body,
                    signature,
                    destination,
                    Duration.ofSeconds(vector.get("max_age").asLong()))
                .identity()
            : node.verify(body, signature, destination).identity();
      case "unseal":
        Unsealed opened = node.unseal(hex(vector.get("sealed")), destination);
        assertArrayEquals(hex(vector.get("body")), opened.body());
        return opened.signer().identity();
      case "authorize":
        X509Certificate leaf = certificate(vector.get("certificate").asText());
        node.authorize(
            leaf,
            Action.valueOf(vector.get("action").asText().toUpperCase(Locale.ROOT)),
            destination);
        return node.verifyChain(leaf);
      default:
        throw new AssertionError(vector.get("op"));
    }
  }

  static X509Certificate certificate(String pem) throws CertificateException {
    return (X509Certificate)
        CertificateFactory.getInstance("X.509")
            .generateCertificate(new ByteArrayInputStream(pem.getBytes(UTF_8)));
  }

  private static byte[] hex(JsonNode text) {
    byte[] bytes = new byte[text.asText().length() / 2];
    for (int i = 0; i < bytes.length; i++) {
      bytes[i] = (byte) Integer.parseInt(text.asText(), 2 * i, 2 * i + 2, 16);
    }
    return bytes;
  }
}
