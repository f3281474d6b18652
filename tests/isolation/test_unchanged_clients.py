"""Clients that are given only an address: that of `tenantry proxy`, or a `tenantry://` URL."""

import subprocess
from urllib.parse import quote

import pytest

from harness.activemq import DEBIAN_HOME
from harness.clients import Refused, denied
from harness.jms import JAR, QUICK, Jms
from harness.processes import PATIENCE, ROOT, free_port, wait_until
from harness.stomp_client import Stomp


def url(port, directory):
    return f"tenantry://127.0.0.1:{port}?identityDir={quote(str(directory))}"


def test_a_proxys_clients_are_its_agent_and_no_more(world, site, jvm, protocol, name):
    identity = site.identity("acme", name)
    proxy = world.proxy(identity, site.broker.ports["ssl" if protocol == "jms" else "stomp+ssl"])
    login = {"user": "globex|east|a1", "password": "guess"}
    client = Jms(jvm(), f"tcp://127.0.0.1:{proxy.port}", **login) if protocol == "jms" else Stomp(proxy.port, **login)
    world.closing(client).subscribe(f"/queue/T.acme.{name}")
    client.send(f"/queue/T.acme.{name}", "12 crates")
    assert client.receive().stamps == (str(identity), "acme")
    denied(client, write=[f"/queue/T.globex.{name}"], read=[f"/queue/T.globex.{name}"])
    site.region.revoke(identity)
    assert client.wait_closed(PATIENCE)
    proxy.wait_for_log(f"{identity} is revoked")


@pytest.mark.only("jms")
def test_a_url_connects_as_its_directory_alone_and_inside_failover(world, site, name):
    acme, globex = site.identity("acme", name), site.identity("globex")
    port, queue = site.broker.ports["ssl"], f"/queue/T.acme.{name}"
    direct = url(port, acme.dir) + "&wireFormat.maxInactivityDuration=60000&jms.prefetchPolicy.all=5"
    failover = f"failover:({url(free_port(), acme.dir)},{url(port, acme.dir)})?randomize=false"
    sender, receiver, other = (
        world.jms(site.broker, None, "tcp", url=it) for it in (direct, failover, url(port, globex.dir))
    )
    receiver.subscribe(queue)
    sender.send(queue, "12 crates")
    assert receiver.receive().stamps == (str(acme), "acme")
    denied(other, write=[queue], read=[queue])


@pytest.mark.only("jms", "6.2.7")
def test_a_url_that_cannot_work_says_why(world, site, name):
    identity, port = site.identity("acme", name), site.broker.ports["ssl"]

    def refusal(address):
        try:
            world.jms(site.broker, None, "tcp", url=address)
        except Refused as why:
            return str(why)
        return ""

    good = url(port, identity.dir)
    assert refusal(good + "&brokerRegion=east") == ""
    assert "has no identityDir" in refusal(f"tenantry://127.0.0.1:{port}")
    assert "has no host and port" in refusal(good.replace(f":{port}", ""))
    assert "holds no readable identity" in refusal(url(port, world.dir / "no such é"))
    assert "identitydir" in refusal(good + "&identitydir=x")
    assert refusal(good + "&brokerRegion=west")
    site.region.revoke(identity)
    wait_until(lambda: f"{identity} is revoked" in refusal(good))


@pytest.mark.only("jms", "debian")
def test_a_url_serves_the_javax_client_of_activemq_5(world, site, name):
    identity, port = site.identity("acme", name), site.broker.ports["ssl"]
    source = (ROOT / "tests/harness/java/RoundTrip.java").read_text()
    (world.dir / "RoundTrip.java").write_text(source.replace("jakarta.jms", "javax.jms"))
    addresses = [url(port, identity.dir), f"failover:({url(port, identity.dir)})"]
    command = ["java", *QUICK, "-cp", f"{JAR}:{DEBIAN_HOME}/lib/*", "RoundTrip.java", f"T.acme.{name}", *addresses]
    done = subprocess.run(command, capture_output=True, text=True, timeout=4 * PATIENCE, cwd=world.dir)
    assert done.stdout.splitlines() == [f"12 crates from {identity}"] * 2, done.stderr
