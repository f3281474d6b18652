"""JMS clients, and messages that change protocol between JMS and STOMP."""

import pytest

from harness.clients import Refused

pytestmark = pytest.mark.only("jms")

STAMPS = ("acme|east|a1", "acme")
FORGED = "forged"


def values_of(message, header):
    """Every value that a reader which trims names and ignores their case could take for the header."""
    lines = (line.partition(":") for it in message.lines for line in it.split("\r"))
    return [value for name, _, value in lines if name.strip().lower() == header.lower()]


def test_fields_and_bodies_change_protocol_as_on_activemq(kind, connect, wire, name):
    # ActiveMQ 5.17 itself gives STOMP a character past U+FFFF in Java's encoding.
    words = "é€" if kind == "activemq-debian" else "é😀"
    jms, stomp, up, down = connect("acme"), wire(), f"/queue/T.acme.{name}.up", f"/queue/T.acme.{name}.down"
    jms.subscribe(up)
    stomp.subscribe(down)
    stomp.subscribe("/temp-queue/back")
    fields = {"JMSCorrelationID": "c", "JMSType": "order", "n": "1"}
    jms.send(down, words, headers=fields, persistent=True, reply_to=jms.temporary_queue())
    jms.send(down, b"\xff")
    jms.send(down, "STOMP has no form for this", map=True)
    text, data, mapped = (stomp.receive() for _ in range(3))
    assert text.headers.items() >= {"correlation-id": "c", "type": "order", "n": "1", "persistent": "true"}.items()
    assert [(it.data, it.headers.get("content-length")) for it in (text, data)] == [
        (words.encode(), None),
        (b"\xff", "1"),
    ]
    assert mapped.data == b""
    stomp.send(text.headers["reply-to"], words, n=2)
    answer = jms.receive()
    assert (answer.text, answer.headers["n"], answer.stamps) == (words, "2", STAMPS)
    stomp.send(up, b"\xff", **{"content-length": 1, "reply-to": "/temp-queue/back"})
    request = jms.receive()
    jms.send(request.headers["reply-to"], "back")
    assert (request.data, stomp.receive().text) == (b"\xff", "back")


@pytest.mark.websocket
@pytest.mark.parametrize("version", ["1.0", "1.1", "1.2"])
def test_no_jms_property_passes_for_a_stomp_header(connect, wire, name, version):
    sender, reader, queue = connect("acme"), wire(version=version), f"/queue/T.acme.{name}"
    reader.subscribe(queue)
    guarded = ["JMSXUserID", "cresco_tenant", "destination", "reply-to", "message-id", "content-length", "ack"]
    names = [f"{letter}:1\n{header}" for letter in "abcdefgh" for header in guarded]
    names += [it for header in guarded for it in (header, f" {header}", f"{header} ", f"{header}:x")]
    properties = {it: FORGED for it in names} | {"jmsxuserid": FORGED, "plain": "kept"}
    properties |= {f"value{number}": f"1{end}JMSXUserID:{FORGED}" for number, end in enumerate("\n\r\0")}
    sender.send(queue, "body", headers=properties | {"JMSType": "1\ncresco_tenant:x", "JMSCorrelationID": "1\n\nbody"})
    message = reader.receive()
    found = {header: values_of(message, header) for header in guarded}
    assert len(found.pop("message-id")) == 1 and message.headers["message-id"] != FORGED
    assert found == {
        "JMSXUserID": [STAMPS[0]],
        "cresco_tenant": [STAMPS[1]],
        "destination": [queue],
        "reply-to": [],
        "content-length": [],
        "ack": [],
    }
    assert (message.text, message.headers["plain"], message.headers["correlation-id"]) == ("body", "kept", r"1\n\nbody")


def test_jms_consumers_keep_the_properties_that_stomp_consumers_do_not_get(connect, wire, name):
    acme, reader, topic = connect("acme"), wire(), f"/topic/T.acme.{name}"
    reader.subscribe(topic)
    acme.subscribe(topic)
    harmless = {"priority": "urgent", "type": "order", "a:b": "c", "note": "two\nlines"}
    acme.send(topic, "body", headers=harmless)
    assert reader.receive().headers["priority"] == "4"
    assert acme.receive().headers.items() >= harmless.items()


def test_a_text_body_cannot_hold_a_further_stomp_frame(site, world, connect, name):
    reader, queue = world.stomp(site.broker, site.identity("acme", "a1")), f"/queue/T.acme.{name}"
    reader.subscribe(queue)
    body = "first\0MESSAGE\nsubscription:s0\nJMSXUserID:forged\n\nsecond"
    reader.send(queue, body.encode(), headers={"amq-msg-type": "text"})
    connect("acme").send(queue, body)
    reader.send(queue, "marker")
    messages = [reader.receive() for _ in range(3)]
    assert [it.stamps for it in messages] == [STAMPS] * 3
    assert (messages[0].text, messages[2].text) == (body, "marker")


@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_refused_jms_send_rolls_its_transaction_back(connect, name, asynchronous):
    acme, queue = connect("acme", transacted=True, asynchronous=asynchronous), f"/queue/T.acme.{name}"
    acme.subscribe(queue)
    acme.send(queue, "rolled back", persistent=True)
    if asynchronous:
        acme.send(f"/queue/T.globex.{name}", "denied")
    else:
        with pytest.raises(Refused, match="DENY WRITE"):
            acme.send(f"/queue/T.globex.{name}", "denied")
    with pytest.raises(Refused, match="TransactionRolledBackException.*DENY WRITE"):
        acme.call("commit")
    acme.send(queue, "committed", persistent=True)
    acme.call("commit")
    assert acme.receive().text == "committed"


@pytest.mark.websocket
@pytest.mark.parametrize("command, headers", [("SEND", {}), ("ACK", {"id": "unknown"})])
def test_a_frame_that_the_stomp_adapter_refuses_rolls_its_transaction_back(wire, name, command, headers):
    client, queue = wire(), f"/queue/T.acme.{name}"
    client.subscribe(queue)
    for transaction in ("spoilt", "clean"):
        client.request("BEGIN", {"transaction": transaction})
        client.send(queue, transaction, transaction=transaction)
    with pytest.raises(Refused):
        client.request(command, {**headers, "transaction": "spoilt"})
    with pytest.raises(Refused, match="the transaction (was|is) rolled back"):
        client.request("COMMIT", {"transaction": "spoilt"})
    client.request("COMMIT", {"transaction": "clean"})
    assert client.receive().text == "clean"


def test_what_stock_clients_do_by_themselves_is_not_denied(site, world, connect, wire, name):
    identity, queue = site.identity("acme", name), f"/queue/T.acme.{name}"
    client = connect("acme", name, url=f"failover:({site.broker.url()})?maxReconnectDelay=100")
    temporary = client.temporary_queue()
    client.subscribe(f"{queue}.jms.>")
    # Another connection with its id cuts this one, which then reconnects and takes the id back.
    assert connect("acme", name, connection_id=client.connection_id).wait_closed(30)
    for destination in (temporary, f"{queue}.jms.x"):
        client.send(destination, "after reconnecting")
        assert client.receive().text == "after reconnecting"
    client.send(f"{queue}.stomp.x", "waiting")
    stomp = world.stomp(site.broker, identity)
    stomp.subscribe(f"{queue}.stomp.*")
    assert stomp.receive().text == "waiting"
    assert [it for it in site.broker.events("denied") if it["identity"] == str(identity)] == []


def test_a_delayed_message_does_not_follow_a_temporary_name_to_another_tenant(connect, name):
    acme, later = connect("acme"), {"AMQ_SCHEDULED_DELAY": "1500"}
    temporary = acme.temporary_queue()
    acme.send(temporary, "secret", headers=later)
    acme.close()
    globex = connect("globex", connection_id=acme.connection_id)
    assert globex.temporary_queue() == temporary
    # The first has the same message id as acme's, so the queue may drop it.
    globex.send(temporary, "marker", headers=later, times=2)
    assert globex.receive().text == "marker"


def test_a_schedule_may_delay_but_not_repeat(connect, name):
    acme = connect("acme")
    acme.subscribe(f"/queue/T.acme.{name}")
    for repeating in [{"AMQ_SCHEDULED_PERIOD": "10", "AMQ_SCHEDULED_REPEAT": "5"}, {"AMQ_SCHEDULED_CRON": "* * * * *"}]:
        with pytest.raises(Refused, match="would outlive a revocation"):
            acme.send(f"/queue/T.acme.{name}", "again", headers=repeating)
    acme.send(f"/queue/T.acme.{name}", "later", headers={"AMQ_SCHEDULED_DELAY": "200"})
    later = acme.receive()
    assert (later.text, later.stamps) == ("later", ("acme|east|a1", "acme"))
