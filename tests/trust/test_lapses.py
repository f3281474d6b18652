"""Revocations, names and invitations stay ended when settings change, a region is restored or a pin is dropped."""

import json
import time

import jwt

from harness.operator import attempt, refusal, scope, status
from harness.processes import tenantry, wait_until
from harness.store import edit
from harness.trust import Identity

DAY = 86400
SHORT = ["--grace=0s", "--max-message-age=1s"]


def revocations(node):
    """What the region's newest record lists."""
    node.refresh()
    record = json.loads((node.dir / "bundle.json").read_text())["own_record"]
    return jwt.decode(record, options={"verify_signature": False})["revoked"]


def leaf_end(node):
    return node.leaf().not_valid_after_utc.timestamp()


def set_prune_time(region, time):
    """A running region does this once a minute."""
    with edit(region, "meta") as store:
        store.execute("UPDATE meta SET value = ? WHERE name = 'settled'", [time])


def restore(region, backup):
    region.stop()
    region.dir.rename(region.dir.with_name("lost"))
    region.run("restore", backup)


def test_a_revocation_is_listed_for_the_longest_grace_that_the_region_or_a_backup_has(world):
    east = world.region("east", "--grace=1d", "--max-message-age=1s")
    broker, first, second, other = map(east.enroll, ["_broker", "acme", "acme", "globex"])
    east.revoke(first)
    tenantry("revoke", "--dir", east.dir, "--tenant", "globex", "--all")
    assert max(revocations(broker)["nodes"].values()) < leaf_end(first) + 2 * DAY

    east.run("set", "--grace=30d")
    listed = revocations(broker)
    assert min(listed["nodes"].values()) >= leaf_end(first) + 30 * DAY
    assert listed["tenants"]["globex"]["until"] >= leaf_end(other) + 30 * DAY

    east.run("set", "--grace=1s")
    east.revoke(second)
    assert [it >= leaf_end(first) + 30 * DAY for it in revocations(broker)["nodes"].values()] == [True, True]


def test_raising_the_grace_revives_a_lapsed_node_but_no_revoked_one_and_no_name_that_was_given_away(world):
    east = world.region("east", "--grace=0s", "--max-message-age=1h")
    broker = east.enroll("_broker")
    east.run("set", "--leaf-ttl=2s")
    lapsed, replaced = east.enroll("acme", "lapsed"), east.enroll("acme", "replaced")
    successor = Identity(world.dir / "successor", "acme", "east", "replaced")
    enrol = ["enroll", "--dir", successor.dir, "--agent", "replaced", "--token", east.token("--tenant", "acme")]
    wait_until(lambda: attempt(*enrol).returncode == 0)
    assert "past its grace" in refusal("refresh", "--dir", lapsed.dir, "--renew")

    east.run("set", "--grace=1h", "--leaf-ttl=1h")
    assert "gone to another node" in refusal("refresh", "--dir", replaced.dir, "--renew")
    for node in lapsed, successor, broker:
        node.refresh("--renew")


def test_a_revocation_that_has_expired_holds_after_the_grace_is_raised_and_after_a_restore(world):
    east, backup = world.region("east", *SHORT), world.dir / "backup"
    broker = east.enroll("_broker")
    east.run("set", "--leaf-ttl=2s")
    revoked = east.enroll("acme")
    east.run("backup", backup)
    east.revoke(revoked)
    [(uid, until)] = revocations(broker)["nodes"].items()

    wait_until(lambda: time.time() > until + 1)
    set_prune_time(east, until + 1)
    east.revoke(east.enroll("globex"))
    assert uid not in revocations(broker)["nodes"]
    east.run("set", "--grace=1h")
    assert revocations(broker)["nodes"][uid] >= leaf_end(revoked) + 3600

    restore(east, backup)
    east.run("resume", "--without-record")
    east.run("set", "--grace=1h")
    east.start()
    assert "past its grace" in refusal("refresh", "--dir", revoked.dir, "--renew")
    east.enroll("acme").refresh("--renew")


def test_dropping_a_region_voids_its_invitations_and_no_others(world, east):
    hub, west = world.global_("g1"), world.region("west")
    hub.admit(east, "acme")
    spare, other = (hub.run("invite", "--region", name, "--tenants", "*") for name in ("east", "west"))
    hub.run("drop", "--region", "east")
    tenantry("region", "init", "--dir", world.dir / "new", "--name", "east", "--url", east.url)
    join = ["region", "join", "--dir", world.dir / "new", "--token"]
    assert "unknown" in refusal(*join, spare)
    west.run("join", "--token", other)
    tenantry(*join, hub.run("invite", "--region", "east", "--tenants", "acme"))


def test_an_older_invitation_cannot_widen_a_grant_again(world, east):
    hub = world.global_("g1")
    wide = hub.run("invite", "--region", "east", "--tenants", "*")
    hub.admit(east, "acme")
    assert "unknown" in refusal("region", "join", "--dir", east.dir, "--token", wide)
    assert [peer["tenants"] for peer in status(hub.dir)["peers"]] == ["acme"]
    hub.admit(east, "*")
    wait_until(lambda: scope(hub, "east") == "*")
