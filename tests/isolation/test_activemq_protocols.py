"""Messages that change protocol inside ActiveMQ, and refusals in each protocol's own terms."""

import pytest
from broker.wire import frame

from harness.clients import Refused
from harness.mqtt import Mqtt
from harness.processes import wait_until

pytestmark = pytest.mark.only("activemq", "jms")

STAMPS = ("acme|east|a1", "acme")
FORGED = "forged"


def values_of(message, header):
    """Every value that a reader which trims names and ignores their case could take for the header."""
    lines = (line.partition(":") for it in message.lines for line in it.split("\r"))
    return [value for name, _, value in lines if name.strip().lower() == header.lower()]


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


@pytest.mark.websocket
def test_a_stomp_error_names_its_kind_only_if_it_is_the_plugins(wire, name):
    client = wire()
    client.write(frame("SEND", {"destination": f"/queue/T.globex.{name}"}))
    assert client.read()[1].headers["tenantry_error"] == "denied"
    client.write(frame("SUBSCRIBE", {"destination": f"/queue/T.acme.{name}", "id": 1, "selector": "(", "receipt": 1}))
    command, error = client.read()
    assert (command, error.headers.get("tenantry_error")) == ("ERROR", None)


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
    with pytest.raises(Refused, match="the transaction was rolled back"):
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


@pytest.fixture
def amqp(site, jvm):
    port, identity = site.broker.ports["amqp+ssl"], site.identity("acme", "a1").dir
    return lambda **request: jvm().call("amqp", port=port, identity=identity, **request)


@pytest.mark.only("activemq-6")
def test_no_amqp_property_passes_for_a_stomp_header(amqp, wire, name):
    reader = wire(version="1.0")
    reader.subscribe(f"/queue/T.acme.{name}")
    properties = {"reply-to": "/queue/T.globex.x", "a:1\nJMSXUserID": FORGED, "JMSXUserID": FORGED}
    amqp(address=f"T.acme.{name}", text="body", properties=properties, correlation_id=f"1\nJMSXUserID:{FORGED}")
    message = reader.receive()
    assert [values_of(message, it) for it in ("JMSXUserID", "cresco_tenant", "reply-to")] == [[STAMPS[0]], ["acme"], []]


@pytest.mark.only("activemq-6")
def test_a_refused_amqp_send_rolls_its_transaction_back(amqp, connect, name):
    acme, address = connect("acme"), f"T.acme.{name}"
    acme.subscribe(f"/queue/{address}")
    with pytest.raises(Refused, match="the transaction was rolled back"):
        amqp(transaction={"address": address, "reply_to": ["T.acme.spoilt", "T.globex.x"]})
    amqp(transaction={"address": address, "reply_to": ["T.acme.clean"]})
    assert acme.receive().headers["reply-to"] == "/queue/T.acme.clean"


@pytest.mark.only("activemq-6")
@pytest.mark.parametrize("qos, topic", [(1, "T/globex/x"), (2, "T/globex/x"), (1, "$SYS/x")])
@pytest.mark.parametrize("connector", ["mqtt+ssl", "wss"])
def test_a_denied_mqtt_publish_closes_the_connection_and_the_will_is_sent(
    world, site, connect, name, qos, topic, connector
):
    watcher = connect("acme")
    watcher.subscribe(f"/topic/T.acme.{name}")
    will = (f"T/acme/{name}", "gone")
    client = world.closing(Mqtt(site.broker, site.identity("acme", "a1"), name, will, connector))
    client.publish(topic, "at most once", qos=0)
    client.publish(f"T/acme/{name}", "allowed", qos=qos)
    with pytest.raises(Refused, match="closed the connection"):
        client.publish(topic, "denied", qos=qos)
    assert [(it.text, it.stamps) for it in watcher.receive_through("gone")] == [("allowed", STAMPS), ("gone", STAMPS)]


@pytest.mark.only("activemq-6")
def test_a_will_and_a_retained_message_stay_with_their_tenant(world, site, name):
    acme = world.closing(Mqtt(site.broker, site.identity("acme", "a1"), name))
    acme.publish(f"T/acme/VirtualTopic/{name}", "retained", retain=True)
    globex = world.closing(Mqtt(site.broker, site.identity("globex", name), name, will=(f"T/acme/{name}", "will")))
    assert not globex.subscribe(f"T/+/VirtualTopic/{name}")
    assert acme.subscribe(f"T/acme/{name}")
    with pytest.raises(Refused):
        globex.publish("T/acme/x", "closes the connection")
    wait_until(lambda: f"topic://T.acme.{name}" in [it["destination"] for it in site.broker.events("denied")])
    # Subscribing again replays it by another path.
    for _ in range(2):
        assert acme.subscribe(f"T/acme/VirtualTopic/{name}")
        assert acme.receive() == b"retained"
