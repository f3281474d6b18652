"""What the manual's table of protocols promises for all of them."""

import pytest
import tenantry
from broker.wire import Wire

from harness.clients import Refused, denied
from harness.mqtt import Mqtt


def test_a_ticket_admits_a_jms_client_with_its_groups_rights_alone(world):
    region = world.region()
    broker = world.standalone(region, {"tickets": True}).start()
    region.apply({"acme": 'tickets = true\n[groups.viewers]\nread = ["/topic/chat"]\nwrite = ["/topic/chat"]'})
    with tenantry.Node(region.enroll("acme", "web").dir) as node:
        ticket = node.ticket("alice", groups=["viewers"], ttl=600)
    with pytest.raises(Refused):
        world.jms(broker, None, user="anyone", password=ticket[:-8])
    holder = world.jms(broker, None, user="anyone", password=ticket)
    denied(holder, write=["/topic/T.acme.other"], read=["/topic/T.globex.chat"])
    holder.subscribe("/topic/T.acme.chat")
    holder.send("/topic/T.acme.chat", "hello")
    assert holder.receive().stamps == ("acme|east|web~alice", "acme")


def test_only_a_retroactive_consumer_starts_with_the_retained_message(world, standalone, agent, wire):
    broker, topic = standalone().start(), "/topic/T.acme.state"
    late, retroactive = [(world.jms(broker, agent("acme")), wire(broker)) for _ in range(2)]
    late[0].send(topic, "retained", headers={"ActiveMQ.Retain": "true"})
    for client in late:
        client.subscribe(topic)
    retroactive[0].subscribe(f"{topic}?consumer.retroactive=true")
    retroactive[1].subscribe(topic, {"activemq.retroactive": True})
    assert [client.receive().text for client in retroactive] == ["retained"] * 2
    late[1].send(topic, "live")
    assert [client.receive().text for client in late] == ["live"] * 2


def test_a_brokers_certificate_is_admitted_over_stomp_alone(world, region, standalone, name):
    broker, peer = standalone().start(), region.enroll("_broker", f"peer-{name}")
    with pytest.raises(Refused, match="over STOMP alone"):
        world.jms(broker, peer)
    with pytest.raises(Refused, match="over STOMP alone"):
        Mqtt(broker, peer, name, version=5)
    assert world.closing(Wire(broker, peer)).connected["version"] == "1.2"
