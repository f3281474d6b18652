"""A connection outlives its leaf if, and only if, the broker's own region says that its holder has renewed."""

import contextlib
import shutil
import time

import pytest

from harness.clients import Refused, denied
from harness.operator import judgement
from harness.processes import PATIENCE, tenantry, wait_until
from harness.stomp_client import Stomp
from harness.trust import Identity

pytestmark = [pytest.mark.only("stomp", "6.2.7|standalone"), pytest.mark.setup("short leaves")]


@contextlib.contextmanager
def leaves_of(region, lifetime):
    region.run("set", "--leaf-ttl", lifetime)
    try:
        yield
    finally:
        region.run("set", "--leaf-ttl", "6s")


def expiry(identity):
    return identity.leaf().not_valid_after_utc.timestamp()


def works(client, topic):
    client.send(topic, "still here")
    return client.receive().text == "still here"


def enrol_same_key(region, identity, group):
    """The same enrolment gets a leaf with another group, as when a node enrols again after a lost reply."""
    twin = Identity(identity.dir.with_name(f"{identity.dir.name}-twin"), identity.tenant, region.name, identity.agent)
    twin.dir.mkdir()
    shutil.copy(identity.dir / "key.pem", twin.dir)
    token = region.token("--tenant", identity.tenant, "--group", group)
    tenantry("enroll", "--dir", twin.dir, "--agent", twin.agent, "--token", token)
    assert twin.leaf().subject == identity.leaf().subject


def test_only_a_renewal_with_the_same_key_in_the_own_region_keeps_a_connection(world, site, kind, owner):
    region, broker, topic = site.region, site.broker, f"/topic/T.{owner}."
    groups = "".join(f'[groups.{it}]\nread = ["/topic/{it}"]\nwrite = ["/topic/{it}"]\n' for it in ("old", "new"))
    region.apply({owner: groups})
    hub, west = world.global_("hub"), world.region("west")
    for member in (region, west):
        hub.admit(member, owner)
    visitor = west.enroll(owner)
    wait_until(lambda: judgement(broker.identity, visitor) == "allowed")
    dials = [world.stomp] if kind == "standalone" else [world.stomp, world.jms]
    with leaves_of(region, "1h"):
        # A first connection starts the client's JVM, which must not use up the leaves under test.
        dials[-1](broker, region.enroll(owner)).close()

    west.run("set", "--leaf-ttl", "10s")
    with leaves_of(region, "10s"):
        who = {name: region.enroll(owner) for name in ("renewed", "rekeyed", "idle")}
        who |= {"regrouped": region.enroll(owner, groups=["old"]), "visitor": west.enroll(owner)}
    ends = {name: expiry(identity) for name, identity in who.items()}
    clients = {name: world.stomp(broker, identity) for name, identity in who.items()}
    kept = {f"{topic}kept{at}": dial(broker, who["renewed"]) for at, dial in enumerate(dials)}
    kept[f"{topic}old"] = regrouped = clients["regrouped"]
    for destination, client in kept.items():
        client.subscribe(destination)
        assert works(client, destination)
    del kept[f"{topic}old"]

    with leaves_of(region, "1h"):
        who["renewed"].refresh("--renew")
        who["rekeyed"].refresh("--rekey")
        enrol_same_key(region, who["regrouped"], "new")
    west.run("set", "--leaf-ttl", "1h")
    who["visitor"].refresh("--renew")

    for name in ("rekeyed", "idle", "visitor"):
        assert clients[name].wait_closed(PATIENCE) and time.time() >= ends[name], name
    wait_until(lambda: time.time() >= max(ends.values()) + 1.5, what="every first leaf to be over")
    assert all(works(client, destination) for destination, client in kept.items())

    # The subscription that only the old group allowed has ended, and so has the remembered right to send.
    with pytest.raises(Refused, match=f"DENY READ 'T.{owner}.old'"):
        regrouped._answer()
    denied(regrouped, write=[f"{topic}old"], read=[f"{topic}old"])
    regrouped.subscribe(f"{topic}new")
    assert works(regrouped, f"{topic}new")

    region.revoke(who["renewed"])
    assert all(client.wait_closed(PATIENCE) for client in kept.values())
    assert works(regrouped, f"{topic}new")


def test_with_no_answer_a_renewed_client_is_closed_at_expiry_and_its_proxy_gets_back_in(world, site, name):
    region, broker, topic = site.region, site.broker, f"/topic/T.acme.{name}"
    with leaves_of(region, "1h"):
        broker.identity.refresh("--renew")
    with leaves_of(region, "8s"):
        identity = region.enroll("acme")
    end, proxy = expiry(identity), world.proxy(identity, broker.stomp_port)
    client = world.closing(Stomp(proxy.port))
    with leaves_of(region, "1h"):
        identity.refresh("--renew")
        region.stop()
    try:
        assert client.wait_closed(PATIENCE) and time.time() >= end
        broker.wait_for_log("cannot ask the region which clients have renewed")
        client = world.closing(Stomp(proxy.port))
        client.subscribe(topic)
        assert works(client, topic)
    finally:
        region.start()
