"""The plugin in a real BlazingMQ broker, with the real C++ SDK."""

import json
import re
import subprocess
import time

import pytest
import tenantry

from harness.blazingmq import AUDIENCE, BUILD, PREFIX, BlazingMQ, RawClient
from harness.processes import PATIENCE, ROOT, Exited, wait_until
from harness.signing import jose_sign, run

pytestmark = [
    pytest.mark.skipif(not PREFIX, reason="BLAZINGMQ_PREFIX is not set, so there is no BlazingMQ broker to test with"),
    pytest.mark.xdist_group("blazingmq"),
]
SESSION_SECONDS = 8
SLACK = 4
GENERIC = "the login was refused; the broker's log has the reason"


@pytest.fixture(scope="module")
def example():
    run("cmake", "--build", BUILD, "--target", "signed_queue")
    return BUILD / "signed_queue"


@pytest.fixture
def east(world):
    return world.region()


@pytest.fixture
def start(world, east):
    """Starts a broker, which must still be serving at the end of the test, and then shut down cleanly."""
    brokers = []

    def start(**options):
        options = {"session_seconds": SESSION_SECONDS, **options}
        brokers.append(world.own(BlazingMQ(world.dir / "bmq", east.enroll("_broker").dir, **options)).start())
        return brokers[-1]

    yield start
    for broker in brokers:
        assert broker.process.poll() is None, broker.log()
        broker.stop()
        assert broker.process.returncode == 0, broker.log()


def login(identity):
    return tenantry.Node(identity.dir, refresh=False).login(AUDIENCE)


def logged_in(broker, credential):
    client = RawClient(broker)
    assert client.authenticate(credential)["status"]["category"] == "E_SUCCESS"
    return client


def assert_refused(broker, credential, words):
    """The client learns nothing and is cut off, and the log gains the reason."""
    client, seen = RawClient(broker), len(broker.log())
    status = client.authenticate(credential)["status"]
    assert status["category"] == "E_REFUSED" and status["message"].endswith(f"error: {GENERIC}")
    assert client.read() is None
    line = f"refused a login from 127.0.0.1.*{re.escape(words)}"
    wait_until(lambda: re.search(line, broker.log()[seen:]), what=words)


class Sdk:
    def __init__(self, example, broker, identity):
        command = [example, identity.dir, broker.url, AUDIENCE, "bmq://T.acme/orders"]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.identity = identity

    def round_trip(self, text):
        print(text, file=self.process.stdin, flush=True)
        return f"{self.identity} signed: {text}\n" in iter(self.process.stdout.readline, "")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()


def test_the_plugin_exports_only_its_entry():
    symbols = run("nm", "--dynamic", "--defined-only", "--format=just-symbols", BUILD / "libtenantry_blazingmq.so")
    assert symbols.split() == ["instantiatePluginLibrary"]


def test_the_sdk_posts_and_consumes_on_one_connection_past_the_end_of_its_first_leaf(example, east, start):
    east.run("set", "--leaf-ttl", "24s")
    broker, client = start(), east.enroll("acme")
    first_end, began = client.leaf().not_valid_after_utc.timestamp(), time.monotonic()
    with Sdk(example, broker, client) as sdk:
        while time.time() < first_end + 2:
            assert sdk.round_trip(f"sent at {time.time()}")
            time.sleep(0.5)
        sdk.process.stdin.close()
        assert sdk.process.wait(PATIENCE) == 0
    ports = re.findall(rf"admitted {re.escape(str(client))} from \S+:(\d+) for", broker.log())
    assert len(set(ports)) == 1, "it reconnected"
    assert 3 <= len(ports) <= 2 + time.monotonic() - began, "it must log in again, and not spin"


def test_a_revoked_session_ends_within_one_lifetime(example, east, start):
    broker, victim, bystander = start(), east.enroll("acme"), east.enroll("acme")
    with Sdk(example, broker, victim) as sdk:
        assert sdk.round_trip("before")
        idle = logged_in(broker, login(victim))
        assert idle.negotiate()
        east.revoke(victim)
        deadline = time.monotonic() + SESSION_SECONDS + SLACK
        # One never logs in again, and its session runs out. The SDK does, and is refused.
        assert idle.read() is None
        broker.wait_for_log(f"{victim} is revoked")
        assert time.monotonic() < deadline
        assert not sdk.round_trip("after")
    assert_refused(broker, login(victim), "[revoked]")
    with Sdk(example, broker, bystander) as sdk:
        assert sdk.round_trip("still served")


def test_refusals(east, start, bad_logins):
    broker, client = start(), east.enroll("acme")
    assert not RawClient(broker).negotiate()
    assert RawClient(broker).authenticate(b"", "ANONYMOUS")["status"]["category"] == "E_REFUSED"
    for credential, words in bad_logins(client.dir):
        assert_refused(broker, credential, words)
    assert_refused(broker, login(east.enroll("globex")), "is not in allowed_tenants")

    credential = login(client)
    assert logged_in(broker, credential).negotiate()
    assert_refused(broker, credential, "already used")

    east.run("set", "--leaf-ttl", "2s")
    lapsed = east.enroll("acme")
    wait_until(lambda: time.time() > lapsed.leaf().not_valid_after_utc.timestamp() + 1)
    assert_refused(broker, jose_sign(lapsed.dir, "tenantry-login", aud=AUDIENCE), "expired at")
    assert logged_in(broker, login(client)).negotiate()
    assert credential[-86:] not in broker.log()


def test_a_login_stays_used_after_the_broker_is_killed(east, start):
    broker, client = start(), east.enroll("acme")
    from_a_fast_clock = jose_sign(client.dir, "tenantry-login", aud=AUDIENCE, iat=int(time.time()) + 55)
    unused = login(client)
    assert logged_in(broker, from_a_fast_clock).negotiate()
    broker.kill()
    assert_refused(broker.start(), from_a_fast_clock, "already used")
    assert logged_in(broker, unused).negotiate()


def test_only_a_superuser_gets_an_admin_session(east, start):
    broker, tenant = start(), east.enroll("acme")
    assert not logged_in(broker, login(tenant)).negotiate("E_TCPADMIN")
    broker.wait_for_log(f"refused connectAdmin: {tenant} is no superuser")
    admin = logged_in(broker, login(east.enroll("cresco-system")))
    assert admin.negotiate("E_TCPADMIN") and "DOMAINS" in admin.admin("HELP")


def test_a_broker_that_admits_anonymous_clients_starts_only_when_told_to(start):
    with pytest.raises(Exited, match="this broker admits anonymous clients"):
        start(anonymous=True)
    broker = start(anonymous=True, allow_anonymous=True)
    broker.wait_for_log("allow_anonymous=true: whoever reaches the port")
    assert RawClient(broker).negotiate() and not RawClient(broker).negotiate("E_TCPADMIN")


def test_bmqtool_posts_with_single_use_off(east, start):
    broker, client = start(single_use=False, authorizer=False), east.enroll("acme")
    broker.wait_for_log("no authorizer is configured")
    tool = [PREFIX / "bin" / "bmqtool.tsk", "--broker", broker.url, "--mode", "auto", "--queueflags", "write,ack"]
    tool += ["--queueuri", "bmq://T.acme/orders", "--eventscount", "1", "--shutdownGrace", "1"]
    credential = login(client)
    for _ in range(2):
        run(*tool, "--authnMechanism", "TENANTRY", "--authnData", credential, stdin=subprocess.DEVNULL)
    wait_until(lambda: broker.log().count(f"admitted {client} ") >= 2)


def test_the_configuration_in_the_manual_works(world, east):
    manual = re.search(r"```json\n(.*?)```", (ROOT / "docs" / "blazingmq.md").read_text(), re.DOTALL)[1]
    manual = manual.replace("/opt/blazingmq/plugins", str(BUILD)).replace("bmq-east-1", AUDIENCE)
    broker = world.own(BlazingMQ(world.dir / "bmq", None))
    broker.security = json.loads(manual.replace("/var/lib/tenantry/bmq", str(east.enroll("_broker").dir)))
    assert RawClient(broker.start()).authenticate(login(east.enroll("acme")))["lifetimeMs"] == 60_000
