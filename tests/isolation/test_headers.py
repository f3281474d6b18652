"""Nothing that a STOMP sender writes is read as a header that the broker sets or checks, in any version of STOMP."""

import pytest
from broker.wire import frame

from harness.clients import Refused

pytestmark = pytest.mark.only("stomp")

VERSIONS = ("1.0", "1.1", "1.2")
GUARDED = ("JMSXUserID", "cresco_tenant", "destination", "reply-to", "subscription", "message-id")
# Header lines as they are sent. `{}` stands for the name of a guarded header.
DISGUISES = [
    r"note:a\n{}\cforged",
    r"note:a\r\n{}\cforged",
    r"correlation-id:a\n{}:forged",
    r"type:a\n{}:forged",
    r"JMSCorrelationID:a\n{}:forged",
    r"a\c1\n{}:forged",
    r"{}\cforged\n:a",
    r"note:a\n\nforged",
    "{} :forged",
    "\t{}:forged",
    "{}\r:forged",
    "note:a\0{}:forged",
]


def read_leniently(message):
    """The values of each header, for a client that trims names."""
    values = {}
    for line in message.lines:
        header, _, value = line.partition(":")
        values.setdefault(header.strip(), []).append(value)
    return values


@pytest.mark.parametrize("sent_in", VERSIONS)
def test_no_header_passes_for_the_brokers(wire, name, sent_in):
    """Each disguise is refused, or else arrives as one message with the broker's own headers."""
    topic, readers, sender = f"/topic/T.acme.{name}", [wire(version=it) for it in VERSIONS], wire(version=sent_in)
    for reader in readers:
        reader.subscribe(topic)
    for line in sorted({disguise.format(header) for disguise in DISGUISES for header in GUARDED}):
        try:
            sender.write(f"SEND\ndestination:{topic}\nreceipt:r\n{line}\n\nbody\0".encode())
            sender.answer()
        except Refused:
            sender = wire(version=sent_in)
        sender.send(topic, "marker")
        for reader in readers:
            for message in reader.receive_through("marker")[:-1]:
                headers = read_leniently(message)
                assert message.text == "body", line
                assert (headers["JMSXUserID"], headers["cresco_tenant"]) == (["acme|east|a1"], ["acme"]), line
                assert [it for it in GUARDED if "forged" in headers.get(it, ())] == [], line


@pytest.mark.websocket
@pytest.mark.parametrize("sent_in", VERSIONS)
def test_an_escaped_value_arrives_whole_in_every_version(wire, name, sent_in):
    topic, readers = f"/topic/T.acme.{name}", {version: wire(version=version) for version in VERSIONS}
    for reader in readers.values():
        reader.subscribe(topic)
    wire(version=sent_in).send(topic, "body", note=r"a\cb\nc")
    received = {version: reader.receive().headers["note"] for version, reader in readers.items()}
    assert received == {"1.0": r"a:b\nc", "1.1": r"a\cb\nc", "1.2": r"a\cb\nc"}


@pytest.mark.websocket
def test_the_headers_that_brokers_write_are_removed_from_a_clients_message(wire, name):
    client, queue = wire(), f"/queue/T.acme.{name}"
    forged = ["original-destination", "dlqDeliveryFailureCause", "originalExpiration", "browser", "ack", "redelivered"]
    forged += ["tenantry_bridge", "tenantry_reason", "tenantry_destination", "tenantry_claimed_tenant", "jmsxuserid"]
    counts = {"JMSRedelivered": "true", "JMSXDeliveryCount": "5"}
    client.send(queue, "body", persistent=True, kept="yes", **dict.fromkeys(forged, "forged"), **counts)
    [message] = client.rest_of(queue)
    assert message.headers["kept"] == "yes"
    assert message.headers.keys() & {*forged, *counts} == set()


def test_a_senders_content_length_never_describes_another_body(wire, name):
    """ActiveMQ turns a text body that is not UTF-8 into a longer one."""
    client, queue = wire(), f"/queue/T.acme.{name}"
    client.send(queue, b"\xff\xfe", persistent=True, **{"amq-msg-type": "text", "content-length": 2})
    client.subscribe(queue)
    message = client.receive()
    assert int(message.headers.get("content-length", len(message.data))) == len(message.data)


@pytest.mark.parametrize(
    ("header", "spelling"),
    [
        ("reply-to", "T.{}.replies"),
        ("reply-to", " /queue/T.{}.replies"),
        ("reply-to", "/queue/T.acme.replies,T.{}.replies"),
        ("reply-to", "T.acme.replies,/topic/T.{}.replies"),
        ("JMSReplyTo", "T.{}.replies"),
        ("JMSReplyTo", r"topic\c//T.{}.replies"),
    ],
)
def test_a_reply_to_is_checked_however_it_is_spelt(wire, name, header, spelling):
    client, queue = wire(), f"/queue/T.acme.{name}"
    with pytest.raises(Refused, match="DENY WRITE"):
        client.send(queue, "misdirected", persistent=True, **{header: spelling.format("globex")})
    client.send(queue, "request", persistent=True, **{header: spelling.format("acme")})
    [request] = client.rest_of(queue)
    assert request.text == "request" and "T.acme.replies" in request.headers["reply-to"]


def test_an_ack_may_repeat_the_content_length_of_its_message(wire, name):
    client, queue = wire(), f"/queue/T.acme.{name}"
    client.send(queue, "twelve bytes", persistent=True, **{"content-length": 12})
    subscription = client.subscribe(queue, ack="client")
    headers = client.receive().headers
    client.write(frame("ACK", {"id": headers["ack"], **headers}))
    client.request("UNSUBSCRIBE", {"id": subscription})
    assert client.rest_of(queue) == []


@pytest.mark.parametrize(
    ("first_time", "again"),
    [("JMSXDeliveryCount = 1", "JMSXDeliveryCount = 2"), ("JMSRedelivered = FALSE", "JMSRedelivered = TRUE")],
)
def test_a_selector_tells_a_redelivery_from_a_first_delivery(wire, name, first_time, again):
    client, queue = wire(), f"/queue/T.acme.{name}"
    client.send(queue, "old")
    subscription = client.subscribe(queue, ack="client")
    client.receive()
    client.request("UNSUBSCRIBE", {"id": subscription})
    client.send(queue, "new")
    for selector, text in [(first_time, "new"), (again, "old")]:
        client.subscribe(queue, selector=selector)
        assert client.receive().text == text
