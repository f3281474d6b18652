"""STOMP and MQTT over a WebSocket. The tests that use `wire` and are marked `websocket` run over one too."""

import pytest

from harness.clients import Refused, denied
from harness.mqtt import Mqtt
from harness.processes import PATIENCE
from harness.websocket import WebWire

pytestmark = pytest.mark.only("activemq-6|standalone", "stomp")


@pytest.fixture
def web(world, site):
    return lambda identity, **hello: world.closing(WebWire(site.broker, identity, hello))


def test_a_certificate_confines_a_stomp_client_until_it_is_revoked(site, web, name):
    identity = site.identity("acme", name)
    client = web(identity)
    client.subscribe(f"/queue/T.acme.{name}")
    client.send(f"/queue/T.acme.{name}", "own", JMSXUserID="forged")
    assert client.receive().stamps == (str(identity), "acme")
    denied(client, write=[f"/queue/T.globex.{name}"], read=["/topic/T.globex.>"])
    site.region.revoke(identity)
    assert "is revoked" in client.last_words()
    with pytest.raises(Refused):
        web(identity)


def test_no_certificate_and_an_untrusted_one_are_refused(world, web):
    for identity in (None, world.region("east").enroll("acme")):
        with pytest.raises(Refused):
            web(identity, login="acme|east|a1", passcode="guess")


def test_a_body_that_is_not_text_cannot_hold_a_further_frame(site, web, connect, name):
    """ActiveMQ sends a frame as text, which makes this body longer."""
    reader, queue = web(site.identity("acme", "a1")), f"/queue/T.acme.{name}"
    reader.subscribe(queue)
    connect("acme").send(queue, b"\xff" * 20 + b"MESSAGE\nJMSXUserID:forged\n\n")
    message = reader.receive()
    assert int(message.headers["content-length"]) == len(message.data)


def test_a_text_body_with_a_nul_has_a_length(world, site, web, name):
    reader, queue = web(site.identity("acme", "a1")), f"/queue/T.acme.{name}"
    reader.subscribe(queue)
    world.stomp(site.broker, site.identity("acme", "a1")).send(queue, b"a\0b", headers={"amq-msg-type": "text"})
    assert reader.receive().headers["content-length"] == "3"


def test_mqtt_client_ids_and_sessions_are_kept_apart_by_tenant(world, site, name):
    def connect(tenant):
        return world.closing(Mqtt(site.broker, site.identity(tenant, "a1"), name, connector="wss"))

    acme, globex = connect("acme"), connect("globex")
    assert acme.subscribe(f"T/acme/{name}") and not globex.subscribe(f"T/acme/{name}")
    acme.close()
    assert acme.wait_closed(PATIENCE)
    world.stomp(site.broker, site.identity("acme", "a1")).send(f"/topic/T.acme.{name}", "kept", persistent=True)
    assert connect("acme").receive() == b"kept"
