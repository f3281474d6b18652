"""Each test drives a tenant of its own to one limit, and checks that another tenant is still served."""

import contextlib
from types import SimpleNamespace

import pytest

from harness.activemq import DEBIAN, start_all
from harness.clients import Refused
from harness.processes import wait_until

pytestmark = pytest.mark.xdist_group("activemq-limits")

LIMITS = {"connections": 3, "subscriptions": 3, "destinations": 5, "bytes": 200_000, "rate": 20}
LARGE = "x" * 40_000


@pytest.fixture(scope="module")
def site(module_world):
    region = module_world.region()
    limited = module_world.activemq(region, {f"tenant_max_{name}": value for name, value in LIMITS.items()}, "limited")
    feeder = module_world.activemq(region, name="feeder")
    pushed = '<staticallyIncludedDestinations><queue physicalName="T.*.pushed"/></staticallyIncludedDestinations>'
    feeder.bridge_to(limited, inside=pushed, staticBridge="true")
    start_all(limited, feeder)
    return SimpleNamespace(region=region, limited=limited, feeder=feeder)


@pytest.fixture
def connect(site, world, name):
    """Connects the test's own tenant. Afterwards, with those clients still connected, another tenant must work."""
    identity = site.region.enroll(name)
    yield lambda **options: world.jms(site.limited, identity, **options)
    other = world.jms(site.limited, site.region.enroll(f"other-{name}"))
    other.subscribe(f"/queue/T.other-{name}.x")
    other.send(f"/queue/T.other-{name}.x", LARGE)
    assert other.receive().text == LARGE


def succeeds(call):
    with contextlib.suppress(Refused):
        call()
        return True


def test_destinations(connect, name):
    client = connect()
    client.call("temporary")
    for number in range(4):
        client.send(f"/queue/T.{name}.q{number}", "m")
    one_more = f"/queue/T.{name}.q4"
    for attempt in (lambda: client.send(one_more, "m"), lambda: client.subscribe(one_more), client.temporary_queue):
        with pytest.raises(Refused, match="tenant_max_destinations=5"):
            attempt()
    client.send(f"/queue/T.{name}.q0", "an old one still works")
    client.call("delete", destination=f"/queue/T.{name}.q0")
    client.send(one_more, "m")


def test_rate(connect, name):
    client = connect()
    client.send(f"/topic/T.{name}.x", "m", times=20)
    with pytest.raises(Refused, match="tenant_max_rate=20"):
        client.send(f"/topic/T.{name}.x", "m", times=1000)
    wait_until(lambda: succeeds(lambda: client.send(f"/topic/T.{name}.x", "m")))


def test_a_full_tenant_does_not_block_a_shared_bridge(site, world):
    sender, operator = world.closing(site.feeder.local()), world.closing(site.limited.local())
    sender.send("/queue/T.full.pushed", LARGE, persistent=True, times=10)
    sender.send("/queue/T.full.pushed", LARGE, persistent=False)
    wait_until(lambda: site.feeder.queue("T.full.pushed", "QueueSize") == 0)
    sender.send("/queue/T.quiet.pushed", "through", persistent=True)
    operator.subscribe("/queue/T.quiet.pushed")
    assert operator.receive().text == "through"
    assert (site.limited.queue("T.full.pushed", "QueueSize"), site.limited.status("Quarantined")) == (4, 0)
    assert site.feeder.queue("T.full.pushed.DLQ", "QueueSize") == 6


@pytest.mark.parametrize("version, duplex", [("6.2.7", "true"), (DEBIAN, "false")])
def test_a_tenant_that_stalls_beyond_a_bridge_is_refused_where_it_sends(site, world, name, version, duplex):
    near = world.activemq(site.region, {"tenant_max_bytes": 400_000}, f"near-{name}")
    far = world.activemq(site.region, {"tenant_max_bytes": 200_000}, f"far-{name}", version=version)
    pushed = '<queue physicalName="T.*.jobs"/><queue physicalName="T.*.jobs.DLQ"/>'
    inside = f"<staticallyIncludedDestinations>{pushed}</staticallyIncludedDestinations>"
    near.bridge_to(far, inside=inside, staticBridge="true", duplex=duplex)
    start_all(near, far)
    identity, queue = site.region.enroll(name), f"T.{name}.jobs"
    sender, sent = world.jms(near, identity), []
    with pytest.raises(Refused, match="tenant_max_bytes=400000"):
        for number in range(30):
            sender.send(f"/queue/{queue}", f"{number} {LARGE}", persistent=True)
            sent.append(number)
            wait_until(lambda: near.queue(queue, "QueueSize") == 0)
    # The bridge offers the dead letters too, so each is handed back twice.
    wait_until(lambda: near.queue(f"{queue}.DLQ", "QueueSize") == 0)
    kept = near.queue(f"{queue}.DLQ.DLQ", "QueueSize")
    sender.subscribe(f"/queue/{queue}.DLQ.DLQ")
    returned = [sender.receive() for _ in range(kept)]
    assert all("tenant_max_bytes=200000" in it.headers["dlqDeliveryFailureCause"] for it in returned)
    assert returned[0].stamps == (str(identity), name)
    receiver = world.jms(far, identity)
    receiver.subscribe(f"/queue/{queue}")
    assert [int(it.text.split()[0]) for it in [receiver.receive() for _ in range(4)] + returned] == sent
    assert "shutdown due to" not in near.log()
