"""Two brokers of one region, whose bridge each end narrows in its own way."""

from types import SimpleNamespace

import pytest

from harness.activemq import start_all
from harness.processes import free_port, wait_until

pytestmark = pytest.mark.xdist_group("activemq-bridges")

PUSHED = """<staticallyIncludedDestinations>
  <queue physicalName="T.globex.pushed"/><queue physicalName="T.acme.pushed"/><queue physicalName="T.initech.pushed"/>
</staticallyIncludedDestinations>"""


@pytest.fixture(scope="module")
def pair(module_world):
    """`left` would export acme and globex. `right` would import acme and initech."""
    region = module_world.region()
    left = module_world.activemq(region, {"bridge_tenants": "east/right=acme,globex"}, "left")
    right = module_world.activemq(region, {"bridge_tenants": "east/left=acme,initech"}, "right")
    for broker in (left, right):
        broker.ports["tcp"] = free_port()
    right.attributes["schedulerSupport"] = "true"
    left.bridge_to(right, inside=PUSHED, duplex="true")
    start_all(left, right)
    return SimpleNamespace(region=region, left=left, right=right)


def test_a_local_wildcard_relays_the_tenants_that_both_ends_allow_and_pulls_no_other(pair, world, name):
    for near, far in [(pair.right, pair.left), (pair.left, pair.right)]:
        suffix = f"{name}.{near.name}"
        sender, relay = world.closing(far.local()), world.closing(near.local())
        for tenant in ("globex", "initech", "acme"):
            sender.send(f"/queue/T.{tenant}.{suffix}", tenant, persistent=True)
        relay.subscribe(f"/queue/T.*.{suffix}")
        assert relay.receive().text == "acme"
        sender.send(f"/queue/T.acme.{suffix}", "marker", persistent=True)
        assert relay.receive().text == "marker"
        for tenant in ("globex", "initech"):
            assert far.queue(f"T.{tenant}.{suffix}", "DispatchCount") == 0
            sender.subscribe(f"/queue/T.{tenant}.{suffix}")
            assert sender.receive().text == tenant


def test_a_catch_all_wildcard_pulls_only_what_the_exporter_allows(pair, world, name):
    sender, relay = world.closing(pair.left.local()), world.closing(pair.right.local())
    relay.subscribe(f"/queue/*.*.{name}")
    for destination in (f"T.initech.{name}", f"no.tenant.{name}", f"T.acme.{name}"):
        sender.send(f"/queue/{destination}", destination, persistent=True)
    assert relay.receive().text == f"T.acme.{name}"
    assert [pair.left.queue(f"{it}.{name}", "DispatchCount") for it in ("T.initech", "no.tenant")] == [0, 0]


def test_a_refused_message_is_quarantined_and_the_bridge_stays_up(pair, world):
    operator, sender = world.closing(pair.right.local()), world.closing(pair.left.local())
    operator.subscribe("/queue/ActiveMQ.Quarantine")
    for tenant in ("initech", "globex"):
        sender.send(f"/queue/T.{tenant}.pushed", tenant, persistent=True)
    kept = operator.receive()
    assert (kept.text, kept.headers["tenantry_destination"]) == ("globex", "queue://T.globex.pushed")
    assert (kept.headers["tenantry_bridge"], kept.stamps[1]) == ("_broker|east|left", None)
    tenant = world.jms(pair.left, pair.region.enroll("acme"))
    for command in ("session", "producer", "message"):
        tenant.probe(command, destination="/queue/T.acme.pushed", headers={"AMQ_SCHEDULED_DELAY": "unreadable"})
    assert "the broker rejected the message" in operator.receive().headers["tenantry_reason"]
    operator.subscribe("/queue/T.acme.pushed")
    sender.send("/queue/T.acme.pushed", "still up", persistent=True)
    assert operator.receive().text == "still up"
    wait_until(lambda: pair.left.queue("T.globex.pushed", "QueueSize") == 0)
    assert pair.left.queue("T.initech.pushed", "DispatchCount") == 0
    assert pair.right.events("disconnected") == []


def test_a_bridge_half_without_a_certificate_is_never_local(pair, world, name):
    pair.left.call("add_bridge", uri=f"static:({pair.right.url('tcp')})")
    pair.left.wait_for_log("a network or proxy connector must have the peer's certificate")
    relay, sender = world.closing(pair.right.local()), world.closing(pair.left.local())
    for tenant in ("initech", "acme"):
        relay.subscribe(f"/queue/T.{tenant}.{name}")
        sender.send(f"/queue/T.{tenant}.{name}", tenant)
    assert relay.receive().text == "acme"
    assert pair.left.queue(f"T.initech.{name}", "ConsumerCount") == 0


@pytest.mark.parametrize("carried", ["*", "acme,globex,initech"])
def test_one_connector_for_each_tenant_strands_nothing(world, carried):
    region = world.region()
    left, right = (world.activemq(region, {"bridge_tenants": f"east={carried}"}, it) for it in ("left", "right"))
    for tenant in ("acme", "globex"):
        only = (
            f'<dynamicallyIncludedDestinations><queue physicalName="T.{tenant}.>"/></dynamicallyIncludedDestinations>'
        )
        left.bridge_to(right, inside=only, name=tenant)
    start_all(left, right)
    sender, relay = world.closing(left.local()), world.closing(right.local())
    relay.subscribe("/queue/T.*.inbox")
    for tenant in ("initech", "acme", "globex"):
        sender.send(f"/queue/T.{tenant}.inbox", tenant, persistent=True, times=5)
    assert sorted(relay.receive().text for _ in range(10)) == ["acme"] * 5 + ["globex"] * 5
    assert left.queue("T.initech.inbox", "DispatchCount") == 0


def test_a_bridges_durable_wildcard_brings_only_its_tenants_after_an_outage(world):
    region = world.region()
    left = world.activemq(region, {"bridge_tenants": "east=acme"}, "left")
    right = world.activemq(region, name="right")
    left.bridge_to(right, prefetchSize="2")
    start_all(left, right)
    subscriber, sender = world.closing(right.local(client_id="relay")), world.closing(left.local())
    subscriber.subscribe("/topic/T.*.news", durable="d")
    wait_until(lambda: sender.send("/topic/T.acme.news", "warm-up") or subscriber.poll(0.2))
    for broker in (right, left):
        broker.stop()
    sender = world.closing(left.start().local())
    sender.send("/topic/T.globex.news", "globex", persistent=True, times=5)
    sender.send("/topic/T.acme.news", "acme", persistent=True)
    subscriber = world.closing(right.start().local(client_id="relay"))
    subscriber.subscribe("/topic/T.*.news", durable="d")
    received = [subscriber.receive()]
    while received[-1].text != "acme":
        received.append(subscriber.receive())
    sender.send("/topic/T.acme.news", "marker", persistent=True)
    assert {it.text for it in received + subscriber.receive_through("marker")} <= {"warm-up", "acme", "marker"}
