"""The jar as a bundle in Apache Felix."""

import pytest

from harness.jms import JAR, JAVAX_CLIENT, QUICK
from harness.processes import ROOT
from harness.signing import run

ACTIVEMQ = "javax.jms,org.apache.activemq,org.apache.activemq.command,org.apache.activemq.util"


@pytest.mark.parametrize(
    ("exported", "signer"), [("", "no javax.jms.Message"), (ACTIVEMQ, "acme|east|w1")], ids=["alone", "with-jms"]
)
def test_another_bundle_seals_with_the_native_library_and_again_after_a_reinstall(tmp_path, east, exported, signer):
    worker = east.enroll("acme", "w1", ["workers"])
    path = [ROOT / "build" / "java", *(ROOT / "build").glob("org.apache.felix.framework-*.jar"), *JAVAX_CLIENT]
    output = run(
        "java", *QUICK, "-cp", ":".join(map(str, path)), "InFelix", JAR, tmp_path / "felix", worker.dir, exported
    )
    once = ["io.tenantry 0.1.0", "ok", "TLS", "wrong_destination", "no io.tenantry.internal.Native", signer]
    assert output.splitlines() == 2 * once
