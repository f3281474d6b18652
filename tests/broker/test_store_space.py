"""Disk use follows what is stored, and all that a tenant can make is bounded by its limits."""

import re
from pathlib import Path

import pytest
from broker.stores import PERSISTENT, QUEUE, disk_use, drain, files
from broker.wire import frame

from harness.clients import Refused
from harness.processes import wait_until

MIB = 1 << 20


def send_binary(client, destination, size, count, **headers):
    client.send_all(destination, [b"x" * size] * count, **{"content-length": size, **PERSISTENT, **headers})


def subscribe_offline(client, topic, count):
    for first in range(0, count, 1000):
        numbers = range(first, min(count, first + 1000))
        durables = ({"destination": topic, "id": it, "activemq.subscriptionName": it} for it in numbers)
        client.write(b"".join(frame("SUBSCRIBE", headers) for headers in durables))
    client.request("DISCONNECT")


def test_space_comes_back_after_a_drain_though_some_old_messages_stay_unread(standalone, wire):
    broker = standalone().start()
    client = wire(broker)
    for number in range(100):
        send_binary(client, QUEUE, 253_000, 10)
        client.send("/queue/T.acme.unread", str(number), **PERSISTENT)
    assert disk_use(broker.data) > 253_000_000
    client.subscribe(QUEUE, {"activemq.prefetchSize": 10})
    assert all(len(client.receive().data) == 253_000 for _ in range(1000))
    wait_until(lambda: disk_use(broker.data) < 48 * MIB, 60, "the space to come back")
    broker.kill()
    assert drain(wire(broker.start()), "/queue/T.acme.unread") == [str(number) for number in range(100)]


@pytest.mark.parametrize("size", [4100, MIB])
def test_a_full_quota_takes_about_its_size_on_disk(standalone, wire, size):
    broker = standalone(tenant_max_bytes=100_000_000).start()
    client = wire(broker)
    with pytest.raises(Refused, match="tenant_max_bytes"):
        while True:
            send_binary(client, QUEUE, size, 2 * MIB // size)
    assert 90_000_000 < disk_use(broker.data) < 110_000_000


@pytest.mark.long
def test_a_body_for_many_subscriptions_is_written_once(standalone, wire):
    def written(broker):
        return int(re.search(r"wchar: (\d+)", Path(f"/proc/{broker.process.pid}/io").read_text())[1])

    for count in (1600, 16_000):
        broker = standalone(str(count)).start()
        subscribe_offline(wire(broker, hello={"client-id": "c"}), "/topic/T.acme.news", count)
        client, before = wire(broker), written(broker)
        for number in range(30):
            client.send("/topic/T.acme.news", f"<{number}>".ljust(200, "x"), **PERSISTENT)
        assert written(broker) - before < 30 * count * 64 + MIB
        assert sum(held.count(b"<29>xxx") for held in files(broker.data).values()) == 1
        client = wire(broker, hello={"client-id": "c"})
        client.subscribe("/topic/T.acme.news", {"activemq.subscriptionName": count - 1})
        assert client.texts(30)[-1].startswith("<29>")


def test_copies_for_virtual_topics_composites_and_dead_letters_share_the_body(standalone, wire):
    broker = standalone().start()
    client, queues = wire(broker), [f"/queue/T.acme.Consumer.{name}.VirtualTopic.v" for name in "AB"]
    for queue in queues:
        client.request("UNSUBSCRIBE", {"id": client.subscribe(queue)})
    client.send(f"/topic/T.acme.VirtualTopic.v,{QUEUE}", "precious", **PERSISTENT)
    client.subscribe(QUEUE, {"ack": "client-individual"})
    client.request("NACK", {"id": client.receive().headers["ack"]})
    broker.kill()
    assert sum(held.count(b"precious") for held in files(broker.data).values()) == 1
    client = wire(broker.start())
    for queue in [*queues, f"{QUEUE}.DLQ"]:
        client.subscribe(queue)
        message = client.receive()
        assert (message.text, message.headers["destination"]) == ("precious", queue)


def test_dead_letter_queues_take_at_most_half_of_a_tenants_destinations(standalone, wire):
    broker = standalone(tenant_max_destinations=100).start()
    subscribe_offline(wire(broker, hello={"client-id": "c"}), "/topic/T.acme.device.>", 1)
    client = wire(broker)
    headers = ({"destination": f"/topic/T.acme.device.{it}", "expires": 1, **PERSISTENT} for it in range(1000))
    client.write(b"".join(frame("SEND", it, "late") for it in headers))
    wait_until(lambda: broker.metric("broker_dead_letters_total", tenant="acme") == 1000, what="every dead letter")
    assert broker.metric("broker_destinations", tenant="acme") == 51
    assert drain(client, "/queue/T.acme.device.0.DLQ") == ["late"]
    client.subscribe("/queue/T.acme.overflow.DLQ")
    origins = {client.receive().headers["original-destination"] for _ in range(950)}
    assert origins == {f"/topic/T.acme.device.{number}" for number in range(50, 1000)}
    assert drain(client, "/queue/T.acme.new") == []


def test_open_transactions_are_bounded_by_the_tenants_limit(standalone, wire):
    broker = standalone(tenant_max_bytes=3_000_000).start()
    first, second, other = wire(broker), wire(broker), wire(broker, "globex")
    for client in (first, second, other):
        client.request("BEGIN", {"transaction": "t"})
    send_binary(first, QUEUE, 2_000_000, 1, transaction="t")
    with pytest.raises(Refused, match="tenant_max_bytes"):
        send_binary(second, QUEUE, 2_000_000, 1, transaction="t")
    send_binary(other, "/queue/T.globex.orders", 2_000_000, 1, transaction="t")
    first.request("ABORT", {"transaction": "t"})
    second.request("BEGIN", {"transaction": "again"})
    send_binary(second, QUEUE, 2_000_000, 1, transaction="again")
    second.request("COMMIT", {"transaction": "again"})


def test_empty_transactions_count_against_the_tenants_limit(standalone, wire):
    client = wire(standalone(tenant_max_bytes=2_000_000).start())
    client.write(b"".join(frame("BEGIN", {"transaction": number}) for number in range(7000)))
    client.request("ABORT", {"transaction": 0})
    client.write(b"".join(frame("BEGIN", {"transaction": number}) for number in range(7000, 8000)))
    with pytest.raises(Refused, match="tenant_max_bytes"):
        client.answer()
