"""One message that cannot cross an uplink becomes a dead letter at its source, and the others go on in order."""

import pytest
from broker.test_uplink import PERSISTENT, UP, is_up

from harness.processes import wait_until

LIMIT = 20_000


def take(client, queue, count):
    client.subscribe(queue)
    return [client.receive() for _ in range(count)]


def first_arrivals(client, queue, last):
    """The texts up to `last`. A broken connection may repeat some."""
    client.subscribe(queue)
    texts = []
    while last not in texts:
        texts.append(client.receive().text)
    return list(dict.fromkeys(texts))


@pytest.mark.parametrize(
    ("limit", "body", "headers"),
    [
        ({"max_body_bytes": LIMIT}, "x" * 2_000_000, PERSISTENT),
        ({"max_body_bytes": LIMIT}, "x" * (LIMIT + 1), {"content-length": LIMIT + 1}),
        ({"max_header_bytes": 256}, "long header", {"note": "x" * 9000, **PERSISTENT}),
        ({"max_headers": 16}, "many headers", {f"h{number}": "" for number in range(100)}),
        ({"tenant_max_bytes": LIMIT}, "x" * LIMIT, PERSISTENT),
    ],
    ids=["text", "bytes", "header", "headers", "quota"],
)
@pytest.mark.parametrize("direction", ["outbound", "inbound"])
def test_a_message_over_the_other_sides_limit_is_a_dead_letter(standalone, wire, direction, limit, body, headers):
    source, target = standalone("source"), standalone("target", **limit)
    edge, hub = (source, target) if direction == "outbound" else (target, source)
    edge.uplink_to(hub.stomp_port, **{direction: [UP]})
    sender = wire(source.start())
    sender.send(UP, "before", **PERSISTENT)
    sender.send(UP, body, **headers)
    sender.send_all(UP, ["after", "last"], **PERSISTENT)
    assert first_arrivals(wire(target.start()), UP, "last") == ["before", "after", "last"]
    [letter] = take(sender, f"{UP}.DLQ", 1)
    assert (letter.text, letter.headers["original-destination"]) == (body, UP)
    [setting] = limit
    assert setting in edge.log()
    assert direction == "inbound" or setting in letter.headers["dlqDeliveryFailureCause"]


def test_a_dead_letter_that_cannot_cross_does_not_return_to_the_link(standalone, wire):
    hub, edge = standalone("hub", max_body_bytes=LIMIT).start(), standalone("edge")
    edge.uplink_to(hub.stomp_port, outbound=[UP, f"{UP}.DLQ"])
    client = wire(edge.start())
    client.send(UP, "x" * (LIMIT + 1), **PERSISTENT)
    assert len(take(client, f"{UP}.DLQ.DLQ", 1)[0].text) == LIMIT + 1
    client.send(f"{UP}.DLQ", "small")
    assert take(wire(hub), f"{UP}.DLQ", 1)[0].text == "small"


def test_a_full_quarantine_hands_a_message_back_and_the_link_goes_on(standalone, wire):
    edge, foreign = standalone("edge"), "/queue/T.globex.up"
    hub = standalone("hub", bridge_tenants="east=acme", tenant_max_bytes=5000).start()
    edge.uplink_to(hub.stomp_port, outbound=[foreign])
    sender = wire(edge.start(), "globex")
    sender.send_all(foreign, ["a" * 2000, "b" * 2000, "c"], **PERSISTENT)
    [letter] = take(sender, f"{foreign}.DLQ", 1)
    assert letter.text == "b" * 2000 and "is full" in letter.headers["dlqDeliveryFailureCause"]
    kept = take(wire(hub, "cresco-system"), "/queue/ActiveMQ.Quarantine", 2)
    assert [message.text[0] for message in kept] == ["a", "c"]


def test_activemq_takes_bodies_unaltered_and_its_frame_limit_stops_only_one_message(
    world, region, standalone, wire, name
):
    hub, edge = world.activemq(region, name=f"hub-{name}"), standalone("edge")
    hub.url = lambda scheme, plain=hub.url: f"{plain(scheme)}?wireFormat.maxDataLength={LIMIT}"
    edge.uplink_to(hub.stomp_port, outbound=[UP])
    hub.start()
    sender, odd = wire(edge.start()), [b"\xff\xfe not UTF-8", "é😀".encode()]
    wait_until(lambda: is_up(edge))
    sender.send_all(UP, ["before", "x" * 2_000_000, "after", "y" * (LIMIT + 100), "last"], **PERSISTENT)
    reader = wire(hub)
    assert first_arrivals(reader, UP, "last") == ["before", "after", "last"]
    assert [letter.text[0] for letter in take(sender, f"{UP}.DLQ", 2)] == ["x", "y"]

    sender.send_all(UP, odd)
    assert [reader.receive().data for _ in odd] == odd
    sender.send(UP, '{"map":""}', transformation="jms-map-json")
    assert reader.receive().text == '{"map":""}'
