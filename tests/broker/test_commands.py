"""What the commands that talk to a broker say when they cannot do their job. Their results are in `isolation`."""

import datetime
import subprocess

import pytest

from harness.processes import PATIENCE, TENANTRY, free_port, tenantry, wait_until

pytestmark = pytest.mark.xdist_group("commands")


@pytest.fixture(scope="module")
def region(module_world):
    return module_world.region()


@pytest.fixture(scope="module")
def broker(module_world, region):
    return module_world.standalone(region, {"max_body_bytes": 1000}).start()


@pytest.fixture(scope="module")
def agent(region):
    return region.enroll("acme")


def run(identity, port, *arguments, stdin=b""):
    command = [TENANTRY, *arguments, "--dir", identity.dir, "--broker", f"127.0.0.1:{port}"]
    done = subprocess.run(command, input=stdin, capture_output=True, timeout=PATIENCE)
    return done.returncode, done.stderr.decode()


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ("queue purge T.acme.>", "no wildcard"),
        ("queue purge T.acme.a,T.acme.b", "one queue"),
        ("queue replay T.acme.a?b.DLQ", "one queue"),
        ("queue peek /topic/T.acme.a", "give a queue"),
        ("send /queues/T.acme.a", "/queue/NAME"),
        ("send /queue/", "/queue/NAME"),
        ("receive /temp-queue/a", "temporary"),
        ("receive T.acme.a --count 0", "--count"),
        ("receive T.acme.a --timeout 5", "with a unit"),
    ],
)
def test_a_bad_argument_is_a_usage_error(agent, broker, arguments, advice):
    code, error = run(agent, broker.stomp_port, *arguments.split())
    assert (code, advice in error) == (2, True), error


def test_a_wrong_port_is_named(agent, broker, region):
    ports = {
        free_port(): "cannot connect",
        broker.metrics_port: "does not speak TLS",
        region.url.rpartition(":")[2]: "is not a broker that this identity trusts",
    }
    for port, cause in ports.items():
        code, error = run(agent, port, "queue", "list")
        assert (code, cause in error, f"127.0.0.1:{port}" in error) == (1, True, True), error


def test_a_body_past_the_brokers_limit_is_refused_with_the_brokers_reason(agent, broker):
    assert run(agent, broker.stomp_port, "send", "T.acme.q", stdin=bytes(1000)) == (0, "")
    for size in (1001, 20 << 20):
        code, error = run(agent, broker.stomp_port, "send", "T.acme.q", stdin=bytes(size))
        assert (code, "max_body_bytes" in error) == (1, True), error


def test_an_expired_identity_is_renewed(region, broker):
    region.run("set", "--leaf-ttl", "2s")
    lapsed = region.enroll("acme")
    region.run("set", "--leaf-ttl", "24h")
    end = lapsed.leaf().not_valid_after_utc + datetime.timedelta(seconds=1)
    wait_until(lambda: datetime.datetime.now(datetime.timezone.utc) > end)
    code, error = run(lapsed, broker.stomp_port, "queue", "list")
    assert code == 0, error


def test_a_broker_that_does_not_know_the_requests_is_not_waited_for(world, region, agent):
    stock = world.activemq(region)
    store = world.dir / "stock.p12"
    tenantry("export", "--dir", stock.identity.dir, "--out", store, "--password", "secret")
    stock.plugin = False
    stock.properties = {"javax.net.ssl.keyStore": store, "javax.net.ssl.keyStorePassword": "secret"}
    stock.start()
    assert run(agent, stock.stomp_port, "send", "q") == (0, "")
    for port, cause in [(stock.stomp_port, "too old"), (stock.ports["ssl"], "not a broker's port for STOMP")]:
        code, error = run(agent, port, "queue", "purge", "q")
        assert (code, cause in error) == (1, True), error
