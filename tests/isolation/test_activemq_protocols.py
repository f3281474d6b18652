"""What only ActiveMQ has of protocols: AMQP, and a STOMP adapter with errors of its own."""

import pytest
from broker.wire import frame
from isolation.test_between_protocols import FORGED, STAMPS, values_of

from harness.clients import Refused

pytestmark = pytest.mark.only("activemq", "jms")


@pytest.mark.websocket
def test_a_stomp_error_names_its_kind_only_if_it_is_the_plugins(wire, name):
    client = wire()
    client.write(frame("SEND", {"destination": f"/queue/T.globex.{name}"}))
    assert client.read()[1].headers["tenantry_error"] == "denied"
    client.write(frame("SUBSCRIBE", {"destination": f"/queue/T.acme.{name}", "id": 1, "selector": "(", "receipt": 1}))
    command, error = client.read()
    assert (command, error.headers.get("tenantry_error")) == ("ERROR", None)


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
