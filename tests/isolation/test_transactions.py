"""A transaction is stored whole or not at all. One refused operation dooms it, even if the client does not notice."""

import pytest
from broker.wire import frame

from harness.clients import Refused

pytestmark = pytest.mark.only("stomp")

IN_IT = {"transaction": "t"}
REFUSED_SENDS = {
    "another tenant's queue": {"destination": "/queue/T.globex.x"},
    "a composite with a foreign member": {"destination": "/queue/T.acme.x,/queue/T.globex.x"},
    "a wildcard": {"destination": "/queue/T.acme.x.*"},
    "a foreign reply-to": {"destination": "/topic/T.acme.x", "reply-to": "/queue/T.globex.x"},
    "an unknown temporary queue": {"destination": "/remote-temp-queue/nobodys"},
}


def texts(messages):
    return [message.text for message in messages]


@pytest.mark.parametrize("refused", REFUSED_SENDS)
def test_a_refused_send_dooms_its_transaction_and_no_other(wire, name, refused):
    client, queue = wire(), f"/queue/T.acme.{name}"
    for transaction in ("t", "other"):
        client.request("BEGIN", {"transaction": transaction})
        client.send(queue, f"in {transaction}", persistent=True, transaction=transaction)
    with pytest.raises(Refused):
        client.request("SEND", {**REFUSED_SENDS[refused], **IN_IT})
    with pytest.raises(Refused, match="rolled back"):
        client.request("COMMIT", IN_IT)
    client.request("COMMIT", {"transaction": "other"})
    client.request("BEGIN", IN_IT)
    client.send(queue, "in the next of that name", persistent=True, **IN_IT)
    client.request("COMMIT", IN_IT)
    assert texts(client.rest_of(queue)) == ["in other", "in the next of that name"]


def test_a_refusal_that_the_client_has_not_read_yet_dooms_the_transaction(wire, name):
    client, queue = wire(), f"/queue/T.acme.{name}"
    sends = [frame("SEND", {"destination": it, "persistent": True, **IN_IT}) for it in (queue, "T.globex.x", queue)]
    client.write(b"".join([frame("BEGIN", IN_IT), *sends, frame("COMMIT", {**IN_IT, "receipt": "commit"})]))
    while (answer := client.read())[1].headers.get("receipt-id") != "commit":
        pass
    assert answer[0] == "ERROR"
    assert wire().rest_of(queue) == []


def test_a_doomed_transaction_acknowledges_nothing(wire, name):
    client, queue = wire(), f"/queue/T.acme.{name}"
    client.send(queue, "job", persistent=True)
    subscription = client.subscribe(queue, ack="client-individual")
    client.request("BEGIN", IN_IT)
    client.request("ACK", {"id": client.receive().headers["ack"], **IN_IT})
    with pytest.raises(Refused, match="DENY WRITE"):
        client.send("/queue/T.globex.results", "result", **IN_IT)
    with pytest.raises(Refused, match="rolled back"):
        client.request("COMMIT", IN_IT)
    client.request("UNSUBSCRIBE", {"id": subscription})
    assert texts(client.rest_of(queue)) == ["job"]


def test_a_doomed_transaction_can_be_aborted_and_a_refusal_outside_it_dooms_nothing(wire, name):
    client, queue = wire(), f"/queue/T.acme.{name}"
    for refused, end in [(IN_IT, "ABORT"), ({}, "COMMIT")]:
        client.request("BEGIN", IN_IT)
        client.send(queue, end, persistent=True, **IN_IT)
        with pytest.raises(Refused, match="DENY WRITE"):
            client.send("/queue/T.globex.x", "intruder", **refused)
        client.request(end, IN_IT)
    assert texts(client.rest_of(queue)) == ["COMMIT"]


@pytest.mark.parametrize(
    ("command", "headers"),
    [("ACK", {"id": "unknown"}), ("SEND", {}), ("SEND", {"destination": "/topic/T.acme.x", "amq-msg-type": "unknown"})],
    ids=["an unknown message", "no destination", "an unknown body type"],
)
def test_a_frame_that_makes_no_sense_dooms_its_transaction(wire, name, command, headers):
    client, queue = wire(), f"/queue/T.acme.{name}"
    client.request("BEGIN", IN_IT)
    client.send(queue, "lost with the rest", persistent=True, **IN_IT)
    for request in [(command, {**headers, **IN_IT}), ("COMMIT", IN_IT)]:
        with pytest.raises(Refused):
            client.request(*request)
    assert client.rest_of(queue) == []


def test_a_nack_in_a_transaction_takes_effect_or_dooms_it(wire, name):
    """ActiveMQ refuses such a NACK, and the standalone broker takes it."""
    client, queue = wire(), f"/queue/T.acme.{name}"
    client.send(queue, "job", persistent=True)
    subscription = client.subscribe(queue, ack="client-individual")
    client.request("BEGIN", IN_IT)
    client.send(f"{queue}.results", "result", persistent=True, **IN_IT)
    try:
        client.request("NACK", {"id": client.receive().headers["ack"], **IN_IT})
    except Refused:
        with pytest.raises(Refused, match="rolled back"):
            client.request("COMMIT", IN_IT)
        expected = [["job"], [], []]
    else:
        client.request("COMMIT", IN_IT)
        expected = [[], ["job"], ["result"]]
    client.request("UNSUBSCRIBE", {"id": subscription})
    assert [texts(client.rest_of(queue + it)) for it in ("", ".DLQ", ".results")] == expected
