"""Each test drives a tenant of its own to one limit. Another tenant must then still be served."""

import contextlib
import time

import pytest
from broker.wire import frame

from harness.clients import Refused
from harness.processes import wait_until

pytestmark = pytest.mark.setup("limited")

# Four of these fit in `tenant_max_bytes`, and five do not.
LARGE = "x" * 42_000
FULL = "tenant_max_bytes=200000"


@pytest.fixture(autouse=True)
def _others_are_served(connect, name):
    yield
    other, queue = connect(f"other-{name}"), f"/queue/T.other-{name}.x"
    other.subscribe(queue)
    other.send(queue, LARGE)
    assert other.receive().text == LARGE


def succeeds(call, *arguments, **options):
    with contextlib.suppress(Refused):
        call(*arguments, **options)
        return True
    return False


def test_connections(connect, name):
    clients = [connect(name, agent) for agent in ("a1", "a1", "a2")]
    with pytest.raises(Refused, match="tenant_max_connections=3"):
        connect(name)
    clients[0].close()
    wait_until(lambda: succeeds(connect, name))


def test_subscriptions_count_offline_durables(connect, name, protocol):
    topic, away = f"/topic/T.{name}.x", connect(name, client_id="away")
    away.subscribe(topic, durable="d")
    away.close()
    client = connect(name)
    client.subscribe(topic)
    client.subscribe(f"/queue/T.{name}.x")
    with pytest.raises(Refused, match="tenant_max_subscriptions=3"):
        client.subscribe(topic)
    back = connect(name, client_id="away")
    if protocol == "jms":
        back.call("unsubscribe", name="d")
    else:
        back.request("UNSUBSCRIBE", {"id": "none", "activemq.subscriptionName": "d"})
    client.subscribe(topic)


def test_destinations_count_temporary_ones(connect, name):
    client = connect(name)
    client.temporary_queue()
    for number in range(4):
        client.send(f"/queue/T.{name}.q{number}", "m")
    one_more = f"/queue/T.{name}.q4"
    attempts = (lambda: client.send(one_more, "m"), lambda: client.subscribe(one_more), connect(name).temporary_queue)
    for attempt in attempts:
        with pytest.raises(Refused, match="tenant_max_destinations=5"):
            attempt()
    client.send(f"/queue/T.{name}.q0", "an old one still works")
    client.close()
    client = connect(name)
    wait_until(lambda: succeeds(client.send, one_more, "m"))


@pytest.mark.parametrize("persistent", [False, True])
def test_bytes_are_shared_by_the_tenants_destinations_and_freed_by_reading(connect, name, persistent):
    client = connect(name)
    for number in range(4):
        client.send(f"/queue/T.{name}.q.{number}", LARGE, persistent=persistent)
    with pytest.raises(Refused, match=FULL):
        client.send(f"/queue/T.{name}.q.0", LARGE, persistent=persistent)
    client.subscribe(f"/queue/T.{name}.q.*")
    wait_until(lambda: succeeds(client.send, f"/queue/T.{name}.q.0", LARGE, persistent=persistent))


def test_each_copy_of_a_virtual_topics_message_is_charged(connect, name):
    consumer, topic = connect(name), f"/topic/T.{name}.VirtualTopic.x"
    queues = [f"/queue/T.{name}.Consumer.{it}.VirtualTopic.x" for it in "ABC"]
    for queue in queues:
        consumer.subscribe(queue)
    consumer.close()
    client = connect(name)
    client.send(topic, LARGE, persistent=True)
    with pytest.raises(Refused, match=FULL):
        client.send(topic, LARGE, persistent=True)
    assert [len(connect("cresco-system").rest_of(queue)) for queue in queues] == [1, 1, 1]


def test_each_member_of_a_composite_is_charged(connect, name):
    client, queues = connect(name), [f"/queue/T.{name}.{it}" for it in "abc"]
    client.send(",".join(queues), LARGE, persistent=True)
    with pytest.raises(Refused, match=FULL):
        client.send(",".join(queues), LARGE, persistent=True)
    assert [len(connect("cresco-system").rest_of(queue)) for queue in queues] == [1, 1, 1]


def test_a_superuser_is_never_refused_and_its_bytes_count_against_the_owner(connect, name):
    client, queue = connect(name), f"/queue/T.{name}.q.0"
    client.send(queue, "there is room")
    root, *_ = [connect("cresco-system") for _ in range(4)]
    for number in range(6):
        root.subscribe(f"/topic/T.cresco-system.{name}.{number}")
        root.send(f"/queue/T.{name}.q.{number}", LARGE, persistent=True)
        root.send(f"/queue/T.cresco-system.{name}.{number}", LARGE, persistent=True)
    with pytest.raises(Refused, match=FULL):
        client.send(queue, "there is none")
    client.subscribe(f"/queue/T.{name}.q.*")
    wait_until(lambda: succeeds(client.send, queue, LARGE))


@pytest.mark.only("stomp")
def test_a_transaction_that_passes_a_limit_stores_nothing(wire, name):
    client, queue = wire(name), f"/queue/T.{name}.q"
    client.send(queue, LARGE, persistent=True)
    client.request("BEGIN", {"transaction": "t"})
    # ActiveMQ refuses the send that passes the limit. The standalone broker counts at the commit.
    for _ in range(4):
        succeeds(client.send, queue, LARGE, persistent=True, transaction="t")
    with pytest.raises(Refused, match=FULL):
        client.request("COMMIT", {"transaction": "t"})
    wait_until(lambda: succeeds(client.send, queue, LARGE, persistent=True))
    assert len(client.rest_of(queue)) == 2


@pytest.mark.only("stomp")
def test_the_rate_is_shared_by_a_tenants_connections(wire, name):
    """ActiveMQ refuses what comes too fast, after one second's worth. The standalone broker makes it wait."""
    clients, topic, accepted = [wire(name), wire(name, "a2")], f"/topic/T.{name}.x", 0
    began = time.monotonic()
    for client in clients:
        client.write(frame("SEND", {"destination": topic, "receipt": "r"}) * 50)
    for client in clients * 50:
        command, answer = client.read()
        assert command == "RECEIPT" or "tenant_max_rate=50" in answer.text
        accepted += command == "RECEIPT"
    assert 50 <= accepted <= 50 * (time.monotonic() - began + 1)
    wait_until(lambda: succeeds(clients[0].send, topic, "later"))


@pytest.mark.only("stomp")
@pytest.mark.parametrize("sender", ["cresco-system", "_broker"])
def test_the_rate_binds_no_superuser_and_no_bridge(wire, name, sender):
    """At the rate, these messages would take longer than the client waits for the last one's receipt."""
    wire(sender, "peer").send_all(f"/topic/T.{name}.x", [""] * 2000)
    client = wire(name)
    client.subscribe(f"/topic/T.{name}.x")
    client.send(f"/topic/T.{name}.x", "the tenant's own rate is untouched")
    assert client.receive().stamps == (f"{name}|east|a1", name)


@pytest.mark.only("stomp")
def test_what_a_bridge_brings_counts_against_the_owner(wire, name):
    bridge, queue = wire("_broker", "peer"), f"/queue/T.{name}.q"
    bridge.send_all(queue, [LARGE] * 4, persistent=True, cresco_tenant=name)
    for sender in (bridge, wire(name)):
        with pytest.raises(Refused, match=FULL):
            sender.send(queue, LARGE, persistent=True, cresco_tenant=name)
    assert len(wire("cresco-system").rest_of(queue)) == 4


@pytest.mark.only("stomp")
def test_a_full_quarantine_leaves_messages_with_their_sender(wire, name):
    def smuggle():
        wire("_broker", "peer").send(f"/queue/T.{name}.q", LARGE, cresco_tenant="globex")

    for _ in range(4):
        smuggle()
    with pytest.raises(Refused, match="ActiveMQ.Quarantine is full at 200000 bytes"):
        smuggle()
    wire("_broker", "peer").send(f"/queue/T.{name}.q", "honest", cresco_tenant=name)
    assert len(wire("cresco-system").rest_of("/queue/ActiveMQ.Quarantine")) == 4
    wait_until(lambda: succeeds(smuggle))
