"""Each switch on and off, the settings file, and what an operator sees."""

import json
import re
import shutil
import subprocess
import time

import pytest
from broker.wire import Wire

from harness.clients import Refused
from harness.processes import PATIENCE, TENANTRY, Exited, Server, free_port, tenantry, wait_until
from harness.standalone import Standalone
from harness.trust import Identity

OWN, FOREIGN = "/queue/T.acme.q", "/queue/T.globex.q"


def round_trip(client, destination, **headers):
    name = client.subscribe(destination)
    client.send(destination, "there and back", **headers)
    message = client.receive()
    client.request("UNSUBSCRIBE", {"id": name})
    return message


def denied(client, destination):
    with pytest.raises(Refused, match="DENY WRITE"):
        client.send(destination, "")
    with pytest.raises(Refused, match="DENY READ"):
        client.subscribe(destination)
    return True


def restart(broker, **settings):
    broker.stop()
    broker.settings = settings
    return broker.start()


def events(broker, kind):
    lines = map(json.loads, broker.audit_log.read_text().splitlines())
    return [line for line in lines if line["event"] == kind]


def test_security_enforced_audited_and_off(world, standalone, wire):
    broker, stranger = standalone().start(), world.region("west").enroll("acme")
    assert denied(wire(broker), FOREIGN)
    with pytest.raises(Refused):
        Wire(broker, stranger)

    for mode in ("audit", False):
        restart(broker, broker_security_enabled=mode)
        for client in (wire(broker), world.closing(Wire(broker, stranger)), world.closing(Wire(broker, None))):
            assert round_trip(client, FOREIGN, cresco_tenant="as sent").stamps == (None, "as sent")
        assert broker.metric("broker_enforcing") == 0
        would_deny = [(it["identity"], it["action"]) for it in events(broker, "would_deny")]
        assert would_deny == [("acme|east|a1", "READ"), ("acme|east|a1", "WRITE")]
        assert len(events(broker, "would_refuse")) == 2
    assert "denials are only logged" in broker.log() and "nothing is enforced" in broker.log()
    assert "acme|east|a1" in tenantry("audit", "summarize", broker.audit_log)


def test_audit_mode_leaves_plain_names_as_they_are_and_reports_what_they_would_become(region, standalone, wire, name):
    broker = standalone(broker_security_enabled="audit").start()
    region.apply({name: 'names = "plain"'}, wait=False)
    client = wire(broker, name)

    def renamed():
        client.subscribe("/queue/orders")
        return events(broker, "would_rename")

    event = wait_until(renamed)[0]
    assert event["destination"] == "queue://orders"
    assert event["reason"] == f"enforcement stores it as queue://T.{name}.orders"
    wire(broker, "cresco-system").send("/queue/orders", "under its old name")
    assert client.receive().text == "under its old name"


def test_asserted_identities(world, standalone, wire):
    def asserting(user, password="s3cret"):
        return world.closing(Wire(broker, None, {"login": user, "passcode": password}))

    broker = standalone(broker_require_client_auth=False, broker_security_secret="s3cret").start()
    assert round_trip(asserting("acme|east|old"), OWN).stamps == ("acme|east|old", "acme")
    assert denied(asserting("acme|east|old"), FOREIGN)
    assert denied(wire(broker, hello={"login": "globex|east|a1", "passcode": "s3cret"}), FOREIGN)
    for user, password in [
        ("acme|east|old", "wrong"),
        ("cresco-system|east|x", "s3cret"),
        ("_broker|east|x", "s3cret"),
    ]:
        with pytest.raises(Refused):
            asserting(user, password)
    restart(broker, broker_security_secret="s3cret")
    with pytest.raises(Refused):
        asserting("acme|east|old")
    assert "s3cret" not in broker.log() + broker.audit_log.read_text()


def other_pki(directory):
    """An RSA CA made with openssl, and a function that issues identity directories under it."""

    def request(target, subject, *flags):
        target.mkdir(exist_ok=True)
        files = ["-keyout", target / "key.pem", "-out", target / "cert.pem"]
        command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", subject, *files, *flags]
        subprocess.run(command, check=True, capture_output=True)

    def issue(tenant, agent):
        target, ca = directory / agent, ["-CA", directory / "cert.pem", "-CAkey", directory / "key.pem"]
        extensions = ["-addext", "basicConstraints=CA:false", "-addext", "subjectAltName=IP:127.0.0.1"]
        request(target, f"/O={tenant}/OU=east/CN={agent}", *ca, *extensions)
        shutil.copy(directory / "cert.pem", target / "ca.pem")
        return Identity(target, tenant, "east", agent)

    request(directory, "/CN=Other CA", "-addext", "keyUsage=keyCertSign")
    return issue


def test_an_existing_pki_and_its_renewed_files(world, standalone, agent):
    issue = other_pki(world.dir / "pki")
    outsider, settings = issue("acme", "old"), {"security_regional_ca": False, "broker_regions": ["east", "west"]}
    broker = world.own(Standalone(world.dir / "mq", issue("_broker", "mq"), settings))
    for file in broker.identity.dir.iterdir():
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    ca = outsider.dir / "ca.pem"
    client = world.closing(Wire(broker.start(), outsider, ca=ca))
    assert round_trip(client, OWN).stamps == ("acme|east|old", "acme")
    assert denied(client, FOREIGN)
    with pytest.raises(Refused, match="peer's inbox"):
        client.subscribe("/queue/T.acme.west_b1")
    with pytest.raises(Refused):
        Wire(broker, agent("acme"), ca=ca)
    with pytest.raises(Refused):
        Wire(standalone().start(), outsider)

    def presented():
        return world.closing(Wire(broker, outsider, ca=ca)).socket.getpeercert()["serialNumber"]

    before, renewed = presented(), issue("_broker", "renewed")
    shutil.copy(renewed.dir / "key.pem", broker.identity.dir)
    broker.wait_for_log("the last good certificate stays in use")
    assert presented() == before
    shutil.copy(renewed.dir / "cert.pem", broker.identity.dir)
    wait_until(lambda: presented() != before)


def test_flat_names_and_shared_destinations(standalone, wire):
    flat = ["/queue/acme.jobs", "/queue/east_a1", "/topic/agent.event"]
    broker = standalone().start()
    assert all(denied(wire(broker), name) for name in flat)
    client = wire(restart(broker, tenant_namespacing=False))
    assert {round_trip(client, name).stamps for name in [*flat, OWN]} == {("acme|east|a1", "acme")}
    assert denied(client, "/queue/globex.jobs") and denied(client, "/topic/our.event")
    client = wire(restart(broker, tenant_namespacing=False, broker_shared_destinations=["our.event", "all.event.>"]))
    assert all(round_trip(client, f"/topic/all.event{shard}") for shard in ("", ".3"))
    assert denied(client, "/topic/our.event.3") and denied(client, "/topic/all.events")
    assert round_trip(client, "/topic/our.event") and denied(client, "/topic/agent.event")


def test_tenant_id_stamps_what_a_bridge_brings_for_no_tenant(world, region, standalone):
    broker, bridge = standalone(tenant_namespacing=False).start(), region.enroll("_broker")
    assert round_trip(world.closing(Wire(broker, bridge)), "/topic/agent.event").stamps[1] == "default"
    restart(broker, tenant_namespacing=False, tenant_id="site")
    assert round_trip(world.closing(Wire(broker, bridge)), "/topic/agent.event").stamps[1] == "site"


def test_superuser_tenants_and_regions(standalone, wire):
    broker = standalone().start()
    assert round_trip(wire(broker, "cresco-system"), FOREIGN) and denied(wire(broker, "ops"), FOREIGN)
    restart(broker, broker_superuser_tenants="ops")
    assert round_trip(wire(broker, "ops"), FOREIGN) and denied(wire(broker, "cresco-system"), FOREIGN)
    restart(broker, broker_superuser_regions="west")
    with pytest.raises(Refused, match="broker_superuser_regions"):
        wire(broker, "cresco-system")


def test_the_audit_log_has_allows_only_when_asked_and_folds_a_flood(standalone, wire):
    broker = standalone().start()
    client = wire(broker)
    round_trip(client, OWN)
    for _ in range(50):
        denied(client, FOREIGN)
    assert broker.metric("broker_denials_total") == 100
    restart(broker, broker_security_log_allow=True)
    denials = events(broker, "denied")
    assert len(denials) < 40 and sum(line.get("count", 1) for line in denials) == 100
    assert (denials[0]["identity"], denials[0]["destination"]) == ("acme|east|a1", "queue://T.globex.q")
    assert len(events(broker, "connected")) == 1 and "shutting down" in events(broker, "disconnected")[0]["reason"]
    assert not events(broker, "allowed") and "ALLOW" not in broker.log()
    round_trip(wire(broker), OWN)
    assert [line["action"] for line in events(broker, "allowed")] == ["READ", "WRITE"]
    assert "ALLOW WRITE 'T.acme.q' for acme|east|a1" in broker.log()


def test_a_bad_file_stops_start_up_and_says_what_to_do(standalone):
    broker, uplink = standalone(), '[uplink]\naddress = "127.0.0.1:1"\n'
    for text, advice in [
        ("tenant_max_conections = 5", "did you mean 'tenant_max_connections'"),
        ("max_body_byte = 5", "did you mean 'max_body_bytes'"),
        ('broker_security_enabled = "audti"', "did you mean 'audit'"),
        ("frame_timeout = 5", "give a time from"),
        ("broker_require_client_auth = false", "set broker_security_secret"),
        ("\nbroker_security_secret = s3cret", "line 2 is not TOML"),
        (uplink + "outbond = []", "did you mean 'outbound'"),
        (uplink + "tenant_max_rate = 5", "move it above"),
        (uplink, "it carries nothing"),
        (uplink + 'outbound = ["/queue/*.acme.x"]', "not within one tenant"),
        (uplink + 'outbound = ["/queue/T.acme.x", "/queue/T.*.x"]', "overlaps"),
        (uplink + 'inbound = ["/topic/T.a.>", "/topic/T.a.b"]', "overlaps"),
    ]:
        broker.file = text.encode()
        with pytest.raises(Exited, match=re.escape(advice)):
            broker.start()
        assert broker.process.returncode == 1
    broker.file = "tenant_max_rate = 5".encode("utf-16")
    with pytest.raises(Exited, match="not UTF-8"):
        broker.start()
    assert "s3cret" not in broker.log()


def test_a_file_as_users_save_it_in_a_folder_with_spaces_and_accents(world, region, wire, name):
    broker = world.own(Standalone(world.dir / "mes données", region.enroll("_broker", name)))
    lines = ["\ufeff# Réglages", "", "  tenant_max_connections = 1  # one", 'audit_log = "journal é.jsonl"', "", ""]
    broker.file = "\r\n".join(lines).encode()
    wire(broker.start())
    with pytest.raises(Refused, match="tenant_max_connections=1"):
        wire(broker)
    assert '"refused"' in (broker.dir / "journal é.jsonl").read_text()


def test_metrics_and_health_follow_the_traffic_and_the_region(world):
    region = world.region()
    broker, identity = world.standalone(region).start(), region.enroll("acme")
    client = world.closing(Wire(broker, identity))
    round_trip(client, OWN)
    client.send(OWN, "waiting")
    expected = {"connections": 1, "destinations": 1, "received_total": 2, "delivered_total": 1, "held_messages": 1}
    assert {name: broker.metric(f"broker_{name}", tenant="acme") for name in expected} == expected
    assert broker.metric("leaf_expiry_timestamp_seconds") == broker.identity.leaf().not_valid_after_utc.timestamp()
    assert broker.get("/healthz") == (200, "ok\n")
    region.kill()
    wait_until(lambda: broker.get("/healthz")[0] == 503)
    assert broker.metric("healthy") == 0
    assert round_trip(world.closing(Wire(broker, identity)), "/topic/T.acme.t")


def test_the_broker_renews_its_own_certificate(world):
    region = world.region("east", "--leaf-ttl", "4s")
    broker = world.standalone(region).start()
    first = broker.metric("leaf_expiry_timestamp_seconds")
    wait_until(lambda: time.time() > first + 1)
    assert broker.metric("leaf_expiry_timestamp_seconds") > first
    assert round_trip(world.closing(Wire(broker, region.enroll("acme"))), OWN)


def test_a_broker_enrols_at_first_start_and_an_agent_cannot_be_one(world, region, agent, name):
    broker = world.own(Server(world.dir / "mq"))
    (broker.dir / "token").write_text(region.token("--broker", "--host", "127.0.0.1", "--agent", name))
    command = [TENANTRY, "broker", "--listen", "127.0.0.1:0", "--data", broker.dir / "data", "--dir"]
    broker.spawn([*command, broker.dir / "id", "--token-file", broker.dir / "token"], "is listening on").ready().stop()
    with pytest.raises(Exited, match="enrol with a --broker token"):
        broker.spawn([*command, agent("acme").dir], "is listening on").ready()


def test_dev_prints_commands_that_work_and_keeps_its_directory(world):
    dev = world.own(Server(world.dir / "it's dev"))
    command = [TENANTRY, "dev", "--dir", dev.dir, "--listen", f"127.0.0.1:{free_port()}"]
    dev.spawn(command, "--token-file").ready().stop()
    assert dev.process.returncode == 0
    key = (dev.dir / "acme" / "key.pem").read_bytes()
    dev.spawn(command, "--token-file").ready()
    assert (dev.dir / "acme" / "key.pem").read_bytes() == key
    script = re.search(r"^  cd .*?ca\.pem$", dev.log(), re.MULTILINE | re.DOTALL)[0]
    with subprocess.Popen(
        ["sh", "-c", script.replace("timeout 2", f"timeout {PATIENCE}")], stdout=subprocess.PIPE
    ) as shell:
        output = b""
        while not (b"\nHello" in output and b"DENY READ" in output):
            output += (line := shell.stdout.readline())
            assert line, output
        dev.stop()
    enrol = re.search(r"^  tenantry token.*", dev.log(), re.MULTILINE)[0]
    dev.spawn(command, "--token-file").ready()
    subprocess.run(enrol, shell=True, check=True, cwd=world.dir, env={"PATH": str(TENANTRY.parent)})
    assert (world.dir / "a2" / "cert.pem").exists()
