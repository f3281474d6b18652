"""Each switch turned from its default. The isolation suite covers each one left on."""

import subprocess

import pytest

from harness.activemq import ActiveMQ
from harness.clients import Refused
from harness.processes import Exited
from harness.trust import Identity

PLAIN = ("ssl", "stomp+ssl", "tcp")


def round_trip(client, destination, **options):
    client.subscribe(destination)
    client.send(destination, "there and back", **options)
    return client.receive()


@pytest.mark.parametrize("how", ["no bean", "disabled"])
def test_without_the_plugin_the_broker_is_unchanged(world, how):
    broker = world.activemq(world.region(), listeners=("tcp",))
    broker.plugin = how == "disabled"
    broker.properties = {"broker_security_enabled": "false"}
    client = world.jms(broker.start(), None, "tcp")
    assert round_trip(client, "/queue/T.acme.x", headers={"cresco_tenant": "mine"}).stamps == (None, "mine")
    assert ("nothing is enforced" in broker.log()) == broker.plugin
    assert not broker.audit_log.exists()


def test_audit_mode_admits_everyone_changes_nothing_and_logs_what_it_would_deny(world):
    region = world.region()
    broker = world.activemq(region, {"broker_security_enabled": "audit"}, listeners=PLAIN).start()
    assert "denials are only logged" in broker.log()
    stranger = world.region("elsewhere").enroll("acme")
    for client in [world.jms(broker, None, "tcp"), world.jms(broker, None), world.jms(broker, stranger)]:
        assert round_trip(client, f"/topic/{client.connection_id}").stamps == (None, None)
    globex = world.stomp(broker, region.enroll("globex", "g1"), client_id="own-id")
    assert round_trip(globex, "/queue/T.acme.x", headers={"cresco_tenant": "mine"}).stamps == (None, "mine")
    round_trip(globex, "/queue/T.globex.x")
    with pytest.raises(Refused, match="already connected"):
        world.jms(broker, None, "tcp", client_id="own-id")

    denied = {(it["action"], it["destination"]) for it in broker.events("would_deny") if "globex" in it["identity"]}
    assert denied == {("READ", "queue://T.acme.x"), ("WRITE", "queue://T.acme.x")}
    reasons = " ".join(event["reason"] for event in broker.events("would_refuse"))
    assert "no certificate" in reasons and "'elsewhere' is not trusted" in reasons
    assert broker.events("denied", "refused") == []


def test_asserted_identities_flat_names_and_legacy_names(world):
    region = world.region()
    settings = {"legacy_destinations": "acme=orders,billing.>", "tenant_id": "house", "tenant_namespacing": "true"}
    broker = world.activemq(region, settings, listeners=PLAIN)
    broker.properties = {
        "broker_require_client_auth": "false",
        "broker_security_secret": "s3cret",
        "tenant_namespacing": "false",
        "broker_shared_destinations": "news,global.event.>",
        "broker_superuser_tenants": "ops",
        "broker_security_log_allow": "true",
    }
    broker.start()
    assert "whoever has the shared secret" in broker.log() and "tenants share flat inboxes" in broker.log()

    for user, password in [("acme|east|a1", "wrong"), ("ops|east|root", "s3cret"), ("_broker|east|mq", "s3cret")]:
        with pytest.raises(Refused):
            world.jms(broker, None, "tcp", user=user, password=password)
    asserted = {"user": "acme|east|a1", "password": "s3cret"}
    acme = world.jms(broker, None, "tcp", **asserted)
    for own in ("orders", "billing.eu", "acme.x", "east_a1", "news", "global.event", "global.event.3", "T.acme.x"):
        assert round_trip(acme, f"/queue/{own}").stamps == ("acme|east|a1", "acme")
    for unshared in ("news.3", "global.events"):
        with pytest.raises(Refused, match="DENY WRITE"):
            acme.send(f"/queue/{unshared}", "intruder")
    assert round_trip(world.stomp(broker, None, **asserted), "/topic/acme").stamps == ("acme|east|a1", "acme")

    globex = world.jms(broker, region.enroll("globex", "g1"), **asserted)
    for foreign in ("orders", "billing.eu", "acme.x", "east_a1", "agent.event", "T.acme.x"):
        with pytest.raises(Refused, match=r"DENY READ .* for globex\|east\|g1"):
            globex.subscribe(f"/queue/{foreign}")
    globex.subscribe("/topic/news")
    world.closing(broker.local()).send("/topic/news", "from the house")
    assert globex.receive().stamps[1] == "house"

    world.jms(broker, region.enroll("ops")).subscribe("/topic/T.*.x")
    with pytest.raises(Refused, match="DENY READ"):
        world.jms(broker, region.enroll("cresco-system")).subscribe("/topic/T.*.x")
    assert "ALLOW WRITE 'orders' for acme|east|a1" in broker.log()
    assert "s3cret" not in broker.log() + broker.audit_log.read_text()


@pytest.fixture
def corporate(world):
    """Makes a CA of the operator's own, with a server's stores, and gives a client's identity."""

    def openssl(arguments, *more):
        subprocess.run(["openssl", *arguments.split(), *more], cwd=world.dir, check=True, capture_output=True)

    new_key = "req -x509 -days 1 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256"
    openssl(f"{new_key} -keyout ca.key -out ca.pem -subj /CN=corporate")
    for folder, subject in [("server", "/CN=mq"), ("client", "/O=acme/CN=a1/OU=west")]:
        (world.dir / folder).mkdir()
        extensions = "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
        files = f"-keyout {folder}/key.pem -out {folder}/cert.pem -CA ca.pem -CAkey ca.key"
        openssl(f"{new_key} {files} {extensions} -subj {subject}")
    openssl("pkcs12 -export -inkey server/key.pem -in server/cert.pem -out keys.p12 -passout pass:secret")
    trust = ["keytool", "-importcert", "-noprompt", "-file", "ca.pem", "-keystore", "trust.p12", "-storepass", "secret"]
    subprocess.run(trust, cwd=world.dir, check=True, capture_output=True)
    return Identity(world.dir / "client", "acme", "west", "a1")


def test_audit_mode_keeps_the_key_store_of_the_jvm_and_enforcement_does_not(world, corporate):
    broker, ca = world.activemq(world.region()), world.dir / "ca.pem"
    for kind, file in [("key", "keys"), ("trust", "trust")]:
        broker.properties[f"javax.net.ssl.{kind}Store"] = world.dir / f"{file}.p12"
        broker.properties[f"javax.net.ssl.{kind}StorePassword"] = "secret"
    broker.settings = {"broker_security_enabled": "audit"}
    assert round_trip(world.stomp(broker.start(), corporate, ca=ca), "/queue/x").text == "there and back"
    broker.stop()
    broker.settings = {}
    with pytest.raises(Refused):
        world.stomp(broker.start(), corporate, ca=ca)


def test_an_existing_pki_stays(world, corporate):
    broker = world.own(ActiveMQ(world.dir / "mq", None, {"security_regional_ca": "false", "broker_regions": "east"}))
    stores = " ".join(
        f'{kind}Store="file:{world.dir}/{file}.p12" {kind}StorePassword="secret"'
        for kind, file in [("key", "keys"), ("trust", "trust")]
    )
    broker.extra = f"<sslContext><sslContext {stores}/></sslContext>"
    broker.start()
    ca = world.dir / "ca.pem"
    client = world.stomp(broker, corporate, ca=ca)
    assert round_trip(client, "/queue/T.acme.x").stamps == ("acme|west|a1", "acme")
    for denied in ("T.globex.x", "T.acme.east_a1"):
        with pytest.raises(Refused, match="DENY READ"):
            client.subscribe(f"/queue/{denied}")
    for stranger in (world.region().enroll("acme"), Identity(world.dir / "server", "", "", "")):
        with pytest.raises(Refused):
            world.stomp(broker, stranger, ca=ca)


@pytest.mark.parametrize(
    ("bean", "properties", "advice"),
    [
        ({}, {"broker_securty_enabled": "false"}, "did you mean 'broker_security_enabled'"),
        ({"broker_security_enabled": "audti"}, {}, "did you mean 'audit'"),
        ({"tenant_namespaceing": "false"}, {}, "Did you mean 'tenant_namespacing'"),
    ],
)
def test_a_slip_stops_the_start_with_a_suggestion(world, bean, properties, advice):
    broker = world.activemq(world.region(), bean)
    broker.properties = properties
    with pytest.raises(Exited, match=advice):
        broker.start()
