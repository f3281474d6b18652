"""`T.*.` patterns in an uplink, and replies along a chain of uplinks. tests/isolation has both to either broker."""

import signal

import pytest

from harness.clients import Refused
from harness.processes import wait_until

PERSISTENT = {"persistent": "true"}
DURABLE = {"activemq.subscriptionName": "all"}


def wait_until_brought(hub_client, edge_client, queue):
    """The inbound patterns are subscribed to in order, so a message on the last one shows that all are."""
    hub_client.send(queue, "linked")
    edge_client.subscribe(queue)
    assert edge_client.receive().text == "linked"


def test_an_edge_that_carries_fewer_tenants_than_its_hub_leaves_the_others_where_they_are(standalone, wire):
    hub, edge = standalone("hub").start(), standalone("edge", bridge_tenants="east=acme,globex")
    edge.uplink_to(hub.stomp_port, outbound=["/queue/T.*.up", "/topic/T.*.out"], inbound=["/queue/T.*.down"])
    edge.start()
    for source, target, name in [(edge, hub, "up"), (hub, edge, "down")]:
        for tenant in ("initech", "acme", "globex"):
            wire(source, tenant).send(f"/queue/T.{tenant}.{name}", tenant, **PERSISTENT)
        for broker, tenant in [(target, "acme"), (target, "globex"), (source, "initech")]:
            client = wire(broker, tenant)
            client.subscribe(f"/queue/T.{tenant}.{name}")
            assert client.receive().stamps == (f"{tenant}|east|a1", tenant)
    edge.wait_for_log("uplink initech/outbound is down")
    wire(edge, "initech").send("/topic/T.initech.out", "is not collected", **PERSISTENT)
    assert edge.metric("broker_held_messages", tenant="initech") == 0
    assert [wire(it, "cresco-system").rest_of("/queue/ActiveMQ.Quarantine") for it in (hub, edge)] == [[], []]


def test_each_tenants_topics_wait_while_the_link_is_down_and_outlast_a_restart(standalone, wire):
    hub, edge, tenants = standalone("hub").start(), standalone("edge"), ("acme", "globex")
    edge.uplink_to(hub.stomp_port, outbound=["/topic/T.*.out"], inbound=["/topic/T.*.back", "/queue/T.*.down"])
    edge.start()

    def readers(broker, name):
        for tenant in tenants:
            client = wire(broker, tenant, hello={"client-id": "reader"})
            client.subscribe(f"/topic/T.{tenant}.{name}", DURABLE)
            yield client

    for client in [*readers(hub, "out"), *readers(edge, "back")]:
        client.disconnect()
    wait_until_brought(wire(hub), wire(edge), "/queue/T.acme.down")
    hub.stop()
    for tenant in tenants:
        wire(edge, tenant).send(f"/topic/T.{tenant}.out", tenant, **PERSISTENT)
    edge.kill()
    hub.start()
    for tenant in tenants:
        wire(hub, tenant).send(f"/topic/T.{tenant}.back", tenant, **PERSISTENT)
    edge.start()
    assert [it.receive().text for it in [*readers(hub, "out"), *readers(edge, "back")]] == [*tenants, *tenants]


def test_a_hub_that_drops_a_tenant_withholds_what_it_had_collected_of_it(standalone, wire):
    hub, edge = standalone("hub").start(), standalone("edge")
    edge.uplink_to(hub.stomp_port, inbound=["/topic/T.*.back", "/queue/T.*.down"])
    wait_until_brought(wire(hub), wire(edge.start()), "/queue/T.acme.down")
    reader = wire(edge, "cresco-system", hello={"client-id": "reader"})
    reader.subscribe("/topic/T.*.back", DURABLE)
    edge.stop()
    for tenant in ("globex", "acme"):
        wire(hub, tenant).send(f"/topic/T.{tenant}.back", tenant, **PERSISTENT)
    hub.stop()
    hub.settings = {"bridge_tenants": "east=acme"}
    hub.start()
    reader = wire(edge.start(), "cresco-system", hello={"client-id": "reader"})
    reader.subscribe("/topic/T.*.back", DURABLE)
    assert reader.receive().text == "acme"


@pytest.mark.parametrize("way", ["outbound", "inbound"])
def test_a_full_tenant_waits_in_order_and_holds_up_no_other(standalone, wire, way):
    source, target = standalone("source"), standalone("target", tenant_max_bytes=3000)
    edge, hub = (source, target) if way == "outbound" else (target, source)
    edge.uplink_to(hub.start().stomp_port, **{way: ["/queue/T.*.jobs"]})
    edge.start()
    texts = [str(number).ljust(size) for number, size in enumerate([1000, 1000, 1500, 1])]
    wire(source).send_all("/queue/T.acme.jobs", texts, **PERSISTENT)
    edge.wait_for_log("tenant_max_bytes")
    wire(source, "globex").send("/queue/T.globex.jobs", "through", **PERSISTENT)
    for tenant, expected in [("globex", ["through"]), ("acme", texts)]:
        client = wire(target, tenant)
        client.subscribe(f"/queue/T.{tenant}.jobs")
        assert client.texts(len(expected)) == expected


def test_a_full_tenants_inbound_topic_message_becomes_a_dead_letter_and_the_others_go_on(standalone, wire):
    hub, edge = standalone("hub").start(), standalone("edge", tenant_max_bytes=3000)
    edge.uplink_to(hub.stomp_port, inbound=["/topic/T.*.news", "/queue/T.*.down"])
    away, other = wire(edge.start(), hello={"client-id": "away"}), wire(edge, "globex")
    away.subscribe("/topic/T.acme.news", DURABLE)
    away.disconnect()
    other.subscribe("/topic/T.globex.news")
    wait_until_brought(wire(hub, "globex"), other, "/queue/T.globex.down")
    sender = wire(hub)
    sender.send_all("/topic/T.acme.news", ["fits".ljust(2000), "does not".ljust(2000)], **PERSISTENT)
    wire(hub, "globex").send("/topic/T.globex.news", "through")
    assert other.receive().text == "through"
    sender.subscribe("/queue/T.acme.news.DLQ")
    assert sender.receive().text.strip() == "does not"


def test_a_reply_crosses_three_uplinks_and_a_restart_of_the_hub_and_leaves_nothing_behind(standalone, wire):
    """edge -> middle -> hub <- other"""
    brokers = edge, middle, hub, other = [standalone(it) for it in ("edge", "middle", "hub", "other")]
    edge.uplink_to(middle.stomp_port, outbound=["/queue/T.*.ask"])
    middle.uplink_to(hub.stomp_port, outbound=["/queue/T.*.ask"])
    other.uplink_to(hub.stomp_port, inbound=["/queue/T.*.ask"])
    for broker in reversed(brokers):
        broker.start()
    requester, responder = wire(edge), wire(other)
    responder.subscribe("/queue/T.acme.ask")
    requester.subscribe("/temp-queue/r")
    requester.send("/queue/T.acme.ask", "question", **{"reply-to": "/temp-queue/r"})
    reply_to = responder.receive().headers["reply-to"]
    responder.send(reply_to, "answer")
    assert requester.receive().text == "answer"

    # A restarted hub knows of the destination again once `middle` is back, so `other` must not ask before that.
    other.process.send_signal(signal.SIGSTOP)
    hub.kill()
    hub.start()
    wait_until(lambda: hub.metric("broker_subscriptions", tenant=str(middle.identity)) == 1, what="the way back")
    other.process.send_signal(signal.SIGCONT)
    responder.send(reply_to, "again")
    assert requester.receive_through("again")

    requester.disconnect()
    responder.disconnect()
    for broker in brokers:
        wait_until(lambda it=broker: it.metric("broker_destinations", tenant="acme") <= 1, what="the removal")
        with pytest.raises(Refused, match="is gone"):
            wire(broker).send(reply_to, "too late")
