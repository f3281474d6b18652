"""An uplink carries every kind of body and every type of property whole, to either kind of broker."""

import struct
from types import SimpleNamespace

import pytest
from broker.wire import Wire, frame

from harness.activemq import DEBIAN
from harness.processes import PATIENCE, wait_until
from harness.world import World

HUBS = ("6.2.7", "6.3.3", DEBIAN, "standalone")
KINDS = ["text", "bytes", "map", "stream", "object", "none"]
EMPTY = ["empty text", "null text", "empty bytes", "empty map", "empty stream", "null object"]
WRAPS = {"tenantry_wraps": "1"}
NULL = b"\0"


@pytest.fixture(scope="module", params=[pytest.param(it, marks=pytest.mark.xdist_group(f"wrap-{it}")) for it in HUBS])
def link(request, tmp_path_factory, jvm):
    """The edge takes `up.>` to the hub and brings `down.>`. The hub has one JMS client, and so has the edge."""
    with World(tmp_path_factory.mktemp("wrapped"), jvm) as world:
        region = world.region()
        is_standalone = request.param == "standalone"
        hub = world.standalone(region, name="hub") if is_standalone else world.activemq(region, version=request.param)
        edge = world.standalone(region, name="edge")
        edge.uplink_to(hub.stomp_port, outbound=["/queue/T.acme.up.>"], inbound=["/queue/T.acme.down.>"])
        agent, peer = region.enroll("acme", "a1"), region.enroll("_broker", "peer")
        at_hub, at_edge = (world.jms(it.start(), agent) for it in (hub, edge))
        yield SimpleNamespace(region=region, hub=hub, edge=edge, agent=agent, peer=peer, at_hub=at_hub, at_edge=at_edge)


@pytest.fixture(params=["up", "down"])
def way(request, link, name):
    queue = f"/queue/T.acme.{request.param}.{name}"
    if request.param == "up":
        return SimpleNamespace(queue=queue, sender=link.at_edge, receiver=link.at_hub, start=link.edge, end=link.hub)
    return SimpleNamespace(queue=queue, sender=link.at_hub, receiver=link.at_edge, start=link.hub, end=link.edge)


@pytest.fixture
def queue(name):
    """A queue that stays at the hub."""
    return f"/queue/T.acme.{name}"


def send(client, destination, kinds, **options):
    return client.call("whole", destination=destination, kinds=kinds, **options)


def receive(client, destination, count=1, **options):
    messages = client.call("whole", destination=destination, count=count, timeout=PATIENCE, **options)
    assert len(messages) == count
    return messages


def as_sent(message):
    """Checks what the brokers have added to a message, and gives the rest."""
    properties = dict(message["properties"])
    assert (message["sender"], properties.pop("cresco_tenant")) == ("acme|east|a1", "String acme")
    assert properties.pop("tenantry_path", "String [").startswith("String [")
    return {**message, "sender": None, "properties": properties}


def counted(text):
    return struct.pack(">H", len(text)) + text.encode()


def string(text):
    return b"\x09" + counted(text)


def nested(depth):
    return b"\x0c\0\0\0\x01" * depth + NULL


def wrapper(properties=(), message_id="", text="inside"):
    """The frame's body for a text message. The properties' values are given encoded."""
    entries = b"".join(counted(name) + value for name, value in dict(properties).items())
    head = b"\x01\0" + string(message_id) + NULL + struct.pack(">I", len(properties))
    return head + entries + struct.pack(">I", len(text)) + text.encode()


def offer(wire, destination, body, **more):
    """Sends a wrapped message as an uplink does, and returns the kind of the refusal, or "ok"."""
    headers = {"destination": destination, "receipt": "r", "persistent": True, "content-length": len(body)}
    headers |= {"tenantry_wrapped": "text", "cresco_tenant": "acme", "tenantry_user": "acme|east|a1", **more}
    wire.write(frame("SEND", headers, body))
    command, answer = wire.read()
    assert answer.headers["receipt-id"] == "r"
    return "ok" if command == "RECEIPT" else answer.headers["tenantry_error"]


@pytest.mark.parametrize("compress", [False, True])
def test_every_kind_of_message_crosses_whole(way, compress):
    sent = send(way.sender, way.queue, KINDS + EMPTY, compress=compress, correlation_id=" a:\\b\n\0")
    assert [it["compressed"] for it in sent[:5]] == [compress] * 5
    assert [as_sent(it) for it in receive(way.receiver, way.queue, len(sent))] == sent


def test_a_signature_still_verifies_and_a_selector_sees_types_and_the_id(link, way):
    sent = send(way.sender, way.queue, KINDS, node=link.agent.dir)
    selector = f"aInteger > 6 AND aBoolean AND JMSMessageID = '{sent[0]['id']}'"
    received = receive(way.receiver, way.queue, node=link.agent.dir, selector=selector)
    received += receive(way.receiver, way.queue, len(sent) - 1, node=link.agent.dir)
    assert [(it["id"], it["signer"]) for it in received] == [(it["id"], "acme|east|a1") for it in sent]


def test_a_reply_through_a_temporary_queue_crosses_whole_and_names_its_request(way):
    temporary = way.sender.call("temporary")
    [asked] = send(way.sender, way.queue, ["map"], reply_to=temporary)
    [request] = receive(way.receiver, way.queue)
    replies = send(way.receiver, f"/remote-temp-queue/{request['reply_to']}", KINDS, correlation_id=request["id"])
    assert [as_sent(it) for it in receive(way.sender, temporary, len(KINDS))] == replies
    assert replies[0]["correlation_id"] == asked["id"]


@pytest.mark.parametrize("version", ["1.1", "1.2"])
def test_a_stomp_consumer_acknowledges_a_jms_message_that_has_crossed(world, link, way, version):
    way.sender.send(way.queue, "first", persistent=True, headers={"colour": "red"})
    [sent] = send(way.sender, way.queue, ["empty text"])
    wire = world.closing(Wire(way.end, link.agent, {"accept-version": version}))
    subscription = wire.subscribe(way.queue, ack="client-individual")
    messages = {it.text: it.headers for it in (wire.receive(), wire.receive())}
    assert (messages["first"]["colour"], messages[""]["aInteger"]) == ("red", "7")
    for headers in messages.values():
        by_id = {"subscription": subscription, "message-id": headers["message-id"]}
        wire.request("ACK", {"id": headers["ack"]} if version == "1.2" else by_id)
    if version == "1.2":
        assert messages[""]["message-id"].replace("\\c", ":") == sent["id"]
    wire.disconnect()
    assert way.receiver.call("browse", destination=way.queue) == 0


def test_a_message_crosses_two_uplinks_whole_and_leaves_the_hub(world, link, name):
    queue, other = f"/queue/T.acme.up.{name}", world.standalone(link.region, name="other")
    other.uplink_to(link.hub.stomp_port, inbound=[queue])
    sent = send(link.at_edge, queue, KINDS, compress=True)
    assert [as_sent(it) for it in receive(world.jms(other.start(), link.agent), queue, len(sent))] == sent
    wait_until(lambda: link.at_hub.call("browse", destination=queue) == 0, what="the acknowledgements")


def test_a_blob_message_waits_at_its_source_and_the_rest_cross(link, name):
    if link.hub.version == "standalone":
        pytest.skip("the standalone broker takes no blob messages")
    queue = f"/queue/T.acme.down.{name}"
    [blob] = send(link.at_hub, queue, ["blob"])
    # This one is in no group, since it would otherwise pin the blob's group to the uplink.
    link.at_hub.send(queue, "in a map", map=True, persistent=True)
    assert receive(link.at_edge, queue)[0]["body"] == {"text": "String in a map"}
    link.hub.wait_for_log("an uplink carries no blob messages")
    assert as_sent(receive(link.at_hub, queue)[0]) == blob


def test_a_wrapped_body_forges_no_stamp_and_no_checked_header(world, link, queue):
    forged = ["cresco_tenant", " CRESCO_tenant", "JMSXUserID", "tenantry_user", "tenantry_path", "tenantry_wrapped"]
    forged += ["dlqDeliveryFailureCause", "original-destination", "JMS_AMQP_NATIVE", "reply-to"]
    properties = {name: string("/queue/T.globex.x") for name in [*forged, "honest"]}
    assert offer(world.closing(Wire(link.hub, link.peer, WRAPS)), queue, wrapper(properties)) == "ok"
    [message] = receive(link.at_hub, queue)
    assert (message["body"], message.get("reply_to")) == ("String inside", None)
    assert as_sent(message)["properties"] == {"honest": "String /queue/T.globex.x"}


def test_a_wrapped_message_is_checked_like_any_other(world, link, queue):
    wire = world.closing(Wire(link.hub, link.peer, WRAPS))
    claim = {"cresco_tenant": string("acme")}
    assert offer(wire, queue, wrapper(claim, text="quarantined"), cresco_tenant="globex") == "ok"
    assert offer(wire, queue, wrapper(claim)) == "ok"
    assert receive(link.at_hub, queue)[0]["body"] == "String inside"


def test_a_senders_id_makes_no_other_message_a_duplicate(world, link, queue):
    [local] = send(link.at_hub, queue, ["none"])
    producer, _, number = local["id"].rpartition(":")
    ids = [local["id"], local["id"], f"{producer}:{int(number) + 1}"]
    wire = world.closing(Wire(link.hub, link.peer, WRAPS))
    assert [offer(wire, queue, wrapper(message_id=it)) for it in ids] == ["ok"] * 3
    assert [it["id"] for it in receive(link.at_hub, queue, 4)] == [local["id"], *ids]


def test_only_an_uplink_that_has_offered_to_wrap_is_unwrapped(world, link, queue):
    for identity, hello, wraps in [(link.agent, WRAPS, False), (link.peer, {}, False), (link.peer, WRAPS, True)]:
        wire, body = world.closing(Wire(link.hub, identity, hello)), wrapper({"honest": string("yes")})
        assert wire.connected.get("tenantry_wraps") == ("1" if wraps else None)
        assert offer(wire, queue, body) == "ok"
        [message] = receive(link.at_hub, queue)
        expected = ("String inside", {"honest": "String yes"}) if wraps else (f"bytes {body.hex()}", {})
        assert (message["body"], as_sent(message)["properties"]) == expected


def test_a_malformed_wrapper_is_refused_alone(world, link, queue):
    wire, whole = world.closing(Wire(link.hub, link.peer, WRAPS)), wrapper({"deep": nested(32)})
    values = [nested(33), b"\x0a\x7f\xff\xff\xff", b"\x0d\xff\xff\xff\xff", b"\x0b\x7f\xff\xff\xff", b"\x63"]
    for body in [b"", b"\x02" + whole[1:], whole[:20], *(wrapper({"bad": it}) for it in values)]:
        assert offer(wire, queue, body) == "malformed", body
    assert offer(wire, queue, whole, tenantry_wrapped="blob") == "malformed"
    assert offer(wire, queue, whole) == "ok"
    assert list(as_sent(receive(link.at_hub, queue)[0])["properties"]) == ["deep"]
    assert link.at_hub.call("browse", destination=queue) == 0
