"""What only ActiveMQ offers: advisories, management names, other listeners and other protocols."""

import pytest

from harness.clients import Refused

pytestmark = pytest.mark.only("activemq")


@pytest.mark.only("jms")
def test_advisories_show_only_the_own_tenant(connect, name):
    watcher = connect("acme", "a2")
    watcher.subscribe("/topic/ActiveMQ.Advisory.>")
    for tenant in ("globex", "acme"):
        client = connect(tenant, client_id=f"{name}-{tenant}")
        client.subscribe(f"/queue/T.{tenant}.{name}")
        client.send(f"/queue/T.{tenant}.{name}", "body", headers={"header": tenant})
        assert client.receive().text == "body"
        client.close()
    seen = watcher.receive_through(f"MessageConsumed.Queue.T.acme.{name}")
    assert any(f"{name}-acme" in message.text for message in seen)
    assert [message for message in seen if "globex" in message.text + str(message.headers)] == []
    with pytest.raises(Refused, match="DENY READ"):
        watcher.subscribe(f"/topic/ActiveMQ.Advisory.Consumer.Queue.T.globex.{name}")
    with pytest.raises(Refused, match="only the broker writes advisories"):
        watcher.send(f"/topic/ActiveMQ.Advisory.Consumer.Queue.T.acme.{name}", "forged")


@pytest.mark.only("jms")
def test_statistics_and_scheduler_names_are_for_superusers(connect, name):
    acme, root = connect("acme"), connect("cresco-system")
    replies = f"/queue/T.acme.{name}"
    acme.subscribe(replies)
    for management in ["/queue/ActiveMQ.Statistics.Broker", "/topic/activemq.scheduler.MANAGEMENT"]:
        with pytest.raises(Refused, match="DENY WRITE"):
            acme.send(management, "", reply_to=replies, headers={"AMQ_SCHEDULER_ACTION": "BROWSE"})
    acme.send(replies, "marker")
    assert acme.receive().text == "marker"
    root.send("/queue/ActiveMQ.Statistics.Broker", "", reply_to=replies)
    assert acme.receive().headers["destination"] == replies


def test_every_listener_takes_the_identity_from_the_certificate(site, dial, connect, protocol, name):
    for scheme in ["nio+ssl" if protocol == "jms" else "stomp+nio+ssl", "auto+ssl", "auto+nio+ssl"]:
        client = connect("acme", scheme=scheme)
        destination = f"/queue/T.acme.{name}.{scheme}"
        client.subscribe(destination)
        client.send(destination, scheme)
        assert client.receive().stamps == ("acme|east|a1", "acme")
        with pytest.raises(Refused):
            dial(site.broker, None, scheme=scheme)


@pytest.mark.only("jms")
def test_a_plain_listener_admits_nobody(site, dial):
    with pytest.raises(Refused, match="no certificate was presented"):
        dial(site.broker, None, scheme="tcp", user="acme|east|a1")


@pytest.mark.only("activemq-6", "jms")
def test_amqp(site, jvm, name):
    def amqp(tenant, **message):
        port, identity = site.broker.ports["amqp+ssl"], site.identity(tenant, "a1").dir
        return jvm().call("amqp", port=port, identity=identity, address=f"T.acme.{name}", **message)

    with pytest.raises(Refused, match="DENY WRITE"):
        amqp("globex", text="intruder")
    amqp("acme", text="own")
    with pytest.raises(Refused, match="DENY READ"):
        amqp("globex")
    assert amqp("acme") == {"text": "own", "tenant": "acme"}


@pytest.mark.only("stomp")
def test_a_durable_subscription_to_a_composite_gets_each_members_copy(connect, name):
    subscriber, sender = connect("acme", client_id=name), connect("acme")
    wanted = f"/topic/T.acme.{name}.a.>,/topic/T.acme.{name}.b"
    subscriber.subscribe(wanted, durable="d")
    sender.send(f"/topic/T.acme.{name}.a.x,/topic/T.acme.{name}.b", "both", persistent=True)
    first, second = subscriber.receive().headers, subscriber.receive().headers
    # ActiveMQ 6 orders a composite's members by their hashes.
    assert {first["destination"], second["destination"]} == {f"/topic/T.acme.{name}.a.x", f"/topic/T.acme.{name}.b"}
    assert second["originalMessageId"] == first["message-id"]
