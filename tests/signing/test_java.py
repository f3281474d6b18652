"""What the Java API must have in common with C and Python, beyond the vectors."""

import time

from harness.jms import JAR, QUICK
from harness.processes import wait_until
from harness.signing import certificate, run

JUDGE = """
import io.tenantry.*;
import java.nio.file.*;
import java.security.cert.*;

public class Judge {
    public static void main(String[] directories) throws Exception {
        var pem = Files.newInputStream(Path.of(directories[0], "cert.pem"));
        var leaf = (X509Certificate) CertificateFactory.getInstance("X.509").generateCertificate(pem);
        for (String directory : directories) {
            try (Node node = Node.open(Path.of(directory))) {
                System.out.println(node.verifyChain(leaf));
            } catch (TenantryException refusal) {
                System.out.println(refusal.kind());
            }
        }
    }
}
"""


def test_a_node_whose_own_certificate_has_ended_judges_no_chain(tmp_path, host):
    current, ended = host.enroll("acme", "a1"), host.enroll("acme", "brief", lifetime=2)
    (tmp_path / "Judge.java").write_text(JUDGE)
    wait_until(lambda: time.time() > certificate(ended).not_valid_after_utc.timestamp() + 1)
    assert run("java", *QUICK, "-cp", JAR, tmp_path / "Judge.java", current, ended) == "acme|east|a1\nexpired\n"
