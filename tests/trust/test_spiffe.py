"""Leaves as go-spiffe sees them."""

import subprocess
from pathlib import Path

from harness.company import Ca
from harness.kubernetes import tool
from harness.operator import judgement


def test_go_spiffe_accepts_a_leaf_as_an_svid_where_the_names_allow_it(world, east):
    program = world.dir / "verify"
    subprocess.run([tool("go"), "build", "-o", program], cwd=Path(__file__).with_name("spiffe"), check=True)

    def verify(node, cas=None):
        command = [program, node.dir, node.region.lower(), cas or node.dir / "ca.pem"]
        done = subprocess.run(command, capture_output=True, text=True)
        return (done.stdout + done.stderr).strip()

    agent, broker = east.enroll("Acme", "Order_Service-1", ["workers"]), east.enroll("_broker", "mq")
    assert [verify(it) for it in (agent, broker)] == ["spiffe://east/Acme/Order_Service-1", "spiffe://east/_broker/mq"]

    root = Ca(world.dir / "root", "rsa")
    assert "could not verify" in verify(agent, root.pem)
    (world.dir / "east.csr").write_text(east.run("csr"))
    east.run("adopt", root.sign(world.dir / "east.csr"))
    agent.refresh("--renew")
    assert verify(agent, root.pem) == verify(agent) == "spiffe://east/Acme/Order_Service-1"

    capital = world.region("West")
    node = capital.enroll("acme")
    assert "no URI SAN" in verify(node) and judgement(capital.enroll("_broker"), node) == "allowed"
