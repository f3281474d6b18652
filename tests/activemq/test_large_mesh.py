import subprocess

import pytest

from harness.processes import OUT, tenantry, wait_until


@pytest.mark.long
def test_java_python_and_rust_clients_connect_to_a_broker_that_trusts_2000_regions(world):
    region = world.region()
    subprocess.run([OUT / "examples" / "crowd", region.dir, "2000"], check=True, capture_output=True, timeout=240)
    broker = world.activemq(region)

    def knows_them_all():
        broker.identity.refresh()
        return len(tenantry("status", "--dir", broker.identity.dir).splitlines()) > 2000

    wait_until(knows_them_all)
    broker.start()
    identity = region.enroll("acme")
    java, python = world.jms(broker, identity), world.stomp(broker, identity)
    java.subscribe("/queue/T.acme.x")
    python.send("/queue/T.acme.x", "from Python")
    assert java.receive().text == "from Python"
    rust = [OUT / "examples" / "load", "stomp", broker.stomp_port, identity.dir, "/topic/T.acme.x", "idle", 1]
    assert float(subprocess.check_output(list(map(str, rust)), stdin=subprocess.DEVNULL, timeout=60)) == 1
