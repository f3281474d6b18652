import subprocess

import pytest

from harness.clients import Refused
from harness.jms import JAR, QUICK
from harness.processes import ROOT


def test_the_example_runs_without_the_brokers_classes(world, jvm):
    region = world.region()
    broker, identity = world.activemq(region).start(), region.enroll("acme", "a1")
    jars = ROOT / "build" / "activemq-6.2.7"
    client = [next(jars.glob(f"{name}*.jar")) for name in ("activemq-client", "jakarta.jms", "hawtbuf", "slf4j-api")]
    path = ":".join(map(str, [ROOT / "build" / "java", JAR, *client]))
    command = ["java", *QUICK, "-cp", path, "SignedMessage", identity.dir, broker.url()]
    output = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    assert output == "12 crates, signed by acme|east|a1\n"

    with pytest.raises(Refused):
        world.jms(broker, None, node=identity.dir, url=broker.url().replace("127.0.0.1", "localhost"))
    jvm().wait_for_log("does not list the host 'localhost'")
    with pytest.raises(Refused):
        world.jms(broker, None, node=world.region("west").enroll("acme").dir)
    jvm().wait_for_log("not of region 'west'")
