"""What ActiveMQ does for a standalone broker's uplink, which is a bridge that speaks STOMP."""

from types import SimpleNamespace

import pytest
from broker.wire import Wire, frame

from harness.activemq import DEBIAN
from harness.processes import wait_until

VERSIONS = [pytest.param(it, marks=pytest.mark.xdist_group(f"uplinks-{it}")) for it in ("6.2.7", DEBIAN)]
SETTINGS = {"tenant_max_bytes": 200_000}


@pytest.fixture(scope="module")
def region(module_world):
    return module_world.region()


@pytest.fixture(scope="module", params=VERSIONS)
def hub(request, module_world, region):
    hub = module_world.activemq(region, SETTINGS, f"hub-{request.param[0]}", version=request.param).start()
    yield hub
    hub.kill()


@pytest.fixture
def tenant(world, region, hub, name):
    identity = region.enroll(name)
    return SimpleNamespace(identity=identity, jms=world.jms(hub, identity), queue=f"/queue/T.{name}.q")


@pytest.fixture
def uplink(world, region, hub):
    """Connects with a broker's certificate, as an uplink that does not wrap messages, to show the frames it gets."""
    identity = region.enroll("_broker")
    return lambda: world.closing(Wire(hub, identity))


def answers(wire, destination, sizes, **headers):
    """Sends without waiting, and returns the kind of each refusal, or "ok"."""
    for size in sizes:
        wire.write(
            frame("SEND", {"destination": destination, "persistent": "true", "receipt": size, **headers}, "x" * size)
        )
    frames = [wire.read() for _ in sizes]
    return ["ok" if command == "RECEIPT" else it.headers["tenantry_error"] for command, it in frames]


def test_no_message_overtakes_one_that_was_refused_for_now(tenant, uplink):
    assert answers(uplink(), tenant.queue, [150_000, 100_000, 10]) == ["ok", "denied", "denied"]
    assert tenant.jms.call("browse", destination=tenant.queue) == 1
    assert wait_until(lambda: answers(uplink(), tenant.queue, [10]) == ["ok"])


def test_a_message_that_can_never_fit_does_not_stop_the_rest(tenant, uplink):
    wire = uplink()
    assert answers(wire, tenant.queue, [300_000, 10]) == ["too_large", "ok"]


def test_a_message_that_finds_the_quarantine_full_does_not_stop_the_rest(tenant, uplink):
    wire = uplink()
    assert answers(wire, tenant.queue, [90_000] * 3, cresco_tenant="other") == ["ok", "ok", "too_large"]
    assert answers(wire, tenant.queue, [10]) == ["ok"]


@pytest.mark.parametrize("header", ["transformation", "tenantry_transformation"])
def test_an_uplinks_properties_neither_rewrite_a_body_nor_forge_a_stamp(tenant, uplink, name, header):
    tenant.jms.subscribe(tenant.queue)
    body = '{"map":[{"entry":[{"string":["a","b"]}]}]}'
    headers = {"cresco_tenant": name, "tenantry_user": "who", "JMS_AMQP_NATIVE": "true", " cresco_tenant": "forged"}
    uplink().send(tenant.queue, body, **{header: "jms-map-json"}, **headers)
    message = tenant.jms.receive()
    assert message.text == body
    expected = {
        "destination": tenant.queue,
        "transformation": "jms-map-json",
        "cresco_tenant": name,
        "JMSXUserID": "who",
    }
    assert message.headers == expected


def test_for_an_uplink_that_does_not_wrap_a_map_message_waits_and_text_crosses_whole(world, region, hub, tenant):
    far = world.stomp(hub, region.enroll("_broker"))
    far.subscribe(tenant.queue)
    tenant.jms.send(tenant.queue, "in a map", map=True, persistent=True)
    tenant.jms.send(tenant.queue, "a\0b \N{ROCKET}", persistent=True)
    assert far.receive().text == "a\0b \N{ROCKET}"
    hub.wait_for_log("this uplink carries only text and bytes messages")
    tenant.jms.subscribe(tenant.queue)
    assert tenant.jms.receive().text == "in a map"


def test_map_messages_become_dead_letters_before_they_block_their_queue(tenant, uplink):
    wire = uplink()
    wire.subscribe(tenant.queue, ack="client-individual")
    tenant.jms.send(tenant.queue, "in a map", map=True, persistent=True, times=103)
    tenant.jms.send(tenant.queue, "text", persistent=True)
    assert wire.receive().text == "text"
    tenant.jms.subscribe(f"{tenant.queue}.DLQ")
    for letter in [tenant.jms.receive() for _ in range(3)]:
        assert letter.text == "in a map" and "only text and bytes" in letter.headers["dlqDeliveryFailureCause"]


def test_a_map_message_for_an_uplinks_durable_subscription_becomes_a_dead_letter(world, region, hub, tenant, name):
    wire, topic = world.closing(Wire(hub, region.enroll("_broker"), {"client-id": name})), f"T.{name}.news"
    wire.subscribe(f"/topic/{topic}", {"activemq.subscriptionName": "uplink"}, ack="client-individual")
    tenant.jms.subscribe(f"/queue/{topic}.DLQ")
    tenant.jms.send(f"/topic/{topic}", "in a map", map=True, persistent=True)
    tenant.jms.send(f"/topic/{topic}", "text", persistent=True)
    assert (wire.receive().text, tenant.jms.receive().text) == ("text", "in a map")
