"""Programs of the previous release beside this one's. `make test-previous` builds them and runs this."""

import os
import shutil
import subprocess
import time

import pytest

from harness.clients import Refused
from harness.company import Ca
from harness.operator import attempt, judgement, refusal, scope
from harness.processes import PATIENCE, TENANTRY, tenantry, wait_until
from harness.standalone import Standalone
from harness.trust import Global, Identity, Region

PREVIOUS = os.environ.get("TENANTRY_PREVIOUS")
pytestmark = pytest.mark.skipif(not PREVIOUS, reason="TENANTRY_PREVIOUS does not name the previous release's command")

POLICY = 'tenant = "acme"\n[groups.sensors]\nwrite = ["/queue/readings"]\n'


def previous(*arguments, code=0):
    done = subprocess.run([PREVIOUS, *map(str, arguments)], capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == code, done.stderr
    return (done.stderr if code else done.stdout).strip()


def enroll(region, tenant, agent, *flags):
    """A node whose directory the previous release fills."""
    role = ["--broker", "--host", "127.0.0.1"] if tenant == "_broker" else ["--tenant", tenant]
    identity = Identity(region.dir.with_name(agent), tenant, region.name, agent)
    previous("enroll", "--dir", identity.dir, "--agent", agent, "--token", region.token(*role, *flags))
    return identity


def old_service(world, kind, name):
    """A region or global that the previous release has made, and serves."""
    service = world.own(kind(world.dir / name, name))
    shutil.rmtree(service.dir)
    previous(service.kind, "init", "--dir", service.dir, "--name", name, "--url", service.url)
    return service.spawn([PREVIOUS, service.kind, "serve", "--dir", service.dir], "is listening on").ready()


def apply(region, *flags):
    file = region.dir.with_name("acme.toml")
    file.write_text(POLICY)
    return attempt("tenant", "apply", "--dir", region.dir, file, *flags)


def start_previous_broker(world, identity):
    broker = world.own(Standalone(world.dir / "old-broker", identity))
    files = ["--dir", identity.dir, "--data", broker.data, "--listen", f"127.0.0.1:{broker.stomp_port}"]
    return broker.spawn([PREVIOUS, "broker", *files], "is listening on").ready()


def may_send(world, broker, who, name):
    try:
        world.stomp(broker, who).send(f"/queue/T.{who.tenant}.{name}", "x", persistent=True)
    except Refused:
        return False
    return True


def test_an_old_broker_and_old_clients_work_with_a_region_that_has_policies(world, east):
    assert apply(east).returncode == 0
    sensor, reader = enroll(east, "acme", "s1", "--group", "sensors"), enroll(east, "acme", "a1")
    old, new = start_previous_broker(world, enroll(east, "_broker", "old-mq")), world.standalone(east).start()
    for flag in "--renew", "--rekey":
        previous("refresh", "--dir", sensor.dir, flag)

    for broker in old, new:
        assert may_send(world, broker, sensor, "readings")
        client = world.stomp(broker, reader)
        client.subscribe("/queue/T.acme.readings")
        assert client.receive().stamps == (str(sensor), "acme")
    # The groups survive an old client's renewals. An old broker ignores them, so the region must name it.
    assert [may_send(world, broker, sensor, "other") for broker in (old, new)] == [True, False]
    wait_until(lambda: new.name not in attempt("status", "--dir", east.dir, "--check-brokers").stderr)
    for done in apply(east, "--wait", "1s"), attempt("status", "--dir", east.dir, "--check-brokers"):
        assert done.returncode == 1 and "old-mq" in done.stderr, done

    east.revoke(sensor)
    wait_until(lambda: not may_send(world, old, sensor, "readings"))
    assert "is revoked" in previous("refresh", "--dir", sensor.dir, "--renew", code=1)

    old.stop()
    old.start()
    assert apply(east, "--wait", f"{PATIENCE - 5}s").returncode == 0
    client = world.stomp(old, reader)
    client.subscribe("/queue/T.acme.other")
    assert client.receive().text == "x"


def test_a_directory_goes_back_and_forth_between_the_releases(east):
    apply(east)
    broker, sensor = east.enroll("_broker"), enroll(east, "acme", "s1", "--group", "sensors")
    plain = east.enroll("acme")
    tenantry("tenant", "suspend", "--dir", east.dir, "acme")
    previous("refresh", "--dir", broker.dir, "--rekey")
    broker.refresh()
    assert [judgement(broker, it) for it in (plain, sensor)] == ["tenant", "tenant"]
    tenantry("tenant", "resume", "--dir", east.dir, "acme")
    broker.refresh()
    assert [judgement(broker, it) for it in (plain, sensor)] == ["allowed", "rule"]


def test_sealed_messages_go_both_ways_and_a_groups_key_leaves_old_nodes_working(east):
    new, old = east.enroll("acme", "new", ["sensors"]), enroll(east, "acme", "old", "--group", "sensors")

    def run(program, command, node, body, *flags):
        line = [program, command, "--dir", node.dir, "--dest", "jobs", *flags, "-"]
        done = subprocess.run(line, input=body, capture_output=True, timeout=PATIENCE)
        return done.stderr if done.returncode else done.stdout

    # The record now lists a group's key, which the previous release has never heard of.
    east.revoke(east.enroll("acme", "gone", ["sensors"]))
    previous("refresh", "--dir", old.dir)
    assert run(TENANTRY, "unseal", new, run(PREVIOUS, "seal", old, b"job", "--to", "east/new")) == b"job"
    to_both = run(TENANTRY, "seal", new, b"job", "--to", "east/old", "--to-group", "sensors")
    assert run(PREVIOUS, "unseal", old, to_both) == b"job"
    to_group = run(TENANTRY, "seal", new, b"job", "--to-group", "sensors")
    assert b"did not seal this to" in run(PREVIOUS, "unseal", old, to_group)
    assert run(TENANTRY, "unseal", old, to_group) == b"job"


def test_the_old_command_opens_its_store_until_it_would_ignore_a_policy_in_it(world):
    east = old_service(world, Region, "east")
    node = east.enroll("acme")
    assert str(node) in previous("list", "--dir", east.dir)
    for feature in ["token", "create", "--admin"], ["region", "csr"]:
        assert "restart it with this release" in refusal(*feature, "--dir", east.dir)
    apply(east)
    assert "upgrade Tenantry" in previous("list", "--dir", east.dir, code=1)


def test_an_old_regions_nodes_and_tokens_follow_it_to_postgresql_and_to_new_addresses(world, postgres):
    east = old_service(world, Region, "east")
    standing = previous("token", "create", "--dir", east.dir, "--tenant", "acme", "--uses", "unlimited")
    node, gone = enroll(east, "acme", "a1"), enroll(east, "acme", "a2")
    broker = start_previous_broker(world, enroll(east, "_broker", "old-mq"))
    east.stop()
    east.start().run("move", "--store", postgres.database())
    east.run("set", "--url", east.url, "--url", "https://127.0.0.1:1")
    root = Ca(world.dir / "root", "rsa")
    (world.dir / "east.csr").write_text(east.run("csr"))
    east.run("adopt", root.sign(world.dir / "east.csr"))

    previous("enroll", "--dir", world.dir / "a3", "--agent", "a3", "--token", standing)
    previous("refresh", "--dir", node.dir, "--renew")
    joiner = enroll(east, "acme", "a4")
    assert may_send(world, broker, gone, "orders")
    east.revoke(gone)
    wait_until(lambda: not may_send(world, broker, gone, "orders"))
    assert may_send(world, broker, node, "orders") and may_send(world, broker, joiner, "orders")

    # The new release patches a record that the old one has stored, and the old one reads the result.
    east.revoke(joiner)
    node.refresh()
    previous("refresh", "--dir", node.dir, "--rekey")
    assert judgement(node, joiner) == "revocation"
    admin = Identity(world.dir / "admin", "acme", "east", "admin")
    previous("enroll", "--dir", admin.dir, "--agent", "admin", "--token", east.token("--admin", "--tenant", "acme"))
    with pytest.raises((Refused, OSError)):
        world.stomp(broker, admin)


def test_an_old_backup_restores_with_its_tokens_void(world):
    east = old_service(world, Region, "east")
    standing, node = east.token("--tenant", "acme", "--uses", "unlimited"), enroll(east, "acme", "a1")
    previous("region", "backup", "--dir", east.dir, world.dir / "backup")
    previous("token", "revoke", "--dir", east.dir, "--token", standing)
    east.stop()
    east.dir = world.dir / "restored"
    east.run("restore", world.dir / "backup")
    east.start().run("resume", "--from", node.dir)
    previous("refresh", "--dir", node.dir, "--renew")
    assert "unknown here" in refusal("enroll", "--dir", world.dir / "a2", "--agent", "a2", "--token", standing)


@pytest.mark.parametrize("old", ["g1", "west"])
def test_revocations_cross_a_mesh_in_which_one_service_is_old(world, east, old):
    hub = old_service(world, Global, "g1") if old == "g1" else world.global_("g1")
    west = old_service(world, Region, "west") if old == "west" else world.region("west")
    for region in east, west:
        hub.admit(region, "acme")
    assert apply(east).returncode == 0
    wait_until(lambda: scope(east, "west") and scope(west, "east"))

    for home, away in (east, west), (west, east):
        node, broker = home.enroll("acme"), away.enroll("_broker")
        assert judgement(broker, node) == "allowed"
        home.revoke(node)
        wait_until(lambda broker=broker, node=node: broker.refresh() or judgement(broker, node) == "revocation")


@pytest.mark.parametrize("old", ["region", "client"])
def test_a_connection_outlives_its_leaf_unless_the_region_is_old(world, old):
    east = old_service(world, Region, "east") if old == "region" else world.region()
    broker = world.standalone(east).start()
    east.run("set", "--leaf-ttl", "8s")
    node = enroll(east, "acme", "a1")
    client, end = world.stomp(broker, node), node.leaf().not_valid_after_utc.timestamp()
    east.run("set", "--leaf-ttl", "1h")
    previous("refresh", "--dir", node.dir, "--renew")
    assert client.wait_closed(end + 3 - time.time()) == (old == "region")
    assert time.time() >= end and ("cannot ask the region" in broker.log()) == (old == "region")
    assert may_send(world, broker, node, "orders")
