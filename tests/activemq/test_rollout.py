"""The steps of docs/rollout.md, in its order, on two bridged brokers that hold a backlog throughout."""

import itertools

import pytest

from harness.activemq import DEBIAN, start_all
from harness.clients import Refused
from harness.processes import free_port, tenantry, wait_until


def test_from_no_plugin_to_full_enforcement_without_losing_a_message(world):
    region = world.region()
    left = world.activemq(region, name="left", listeners=("tcp",))
    right = world.activemq(region, name="right", listeners=("tcp",), version=DEBIAN)
    brokers, numbers, sent = (left, right), itertools.count(), set()
    identity = region.enroll("acme")

    def connect(broker, **options):
        return world.jms(broker, identity, **options) if over_tls else world.jms(broker, None, "tcp", **options)

    def produce():
        """Leaves a backlog in a queue at each broker, and in the durable subscription."""
        for broker in brokers:
            client, text = connect(broker), f"{broker.name} {next(numbers)}"
            for destination in ("/queue/orders", "/topic/billing.events"):
                client.send(destination, text, persistent=True)
                sent.add((destination, text))
            client.close()

    def restart(broker):
        broker.stop()
        broker.start()
        produce()

    over_tls = False
    for broker in brokers:
        broker.plugin = False
    left.bridge_to(right, "tcp", duplex="true")
    start_all(*brokers)
    subscriber = connect(right, client_id="billing")
    subscriber.subscribe("/topic/billing.events", durable="ledger")
    warm_up = connect(left)
    wait_until(lambda: warm_up.send("/topic/billing.events", "warm-up") or subscriber.poll(0.2))
    for client in (subscriber, warm_up):
        client.close()
    produce()

    # 1. The plugin in audit mode, and a TLS listener beside the plain one.
    for broker in brokers:
        broker.plugin = True
        broker.settings = {"broker_security_enabled": "audit"}
        broker.ports["ssl"] = free_port()
        restart(broker)
    summary = tenantry("audit", "summarize", left.audit_log)
    assert "orders" in summary and "billing.events" in summary

    # 2. The existing names go to their tenant, and the bridge moves to TLS.
    left.bridges = []
    left.bridge_to(right, duplex="true")
    for broker in (right, left):
        broker.settings["legacy_destinations"] = "acme=orders,billing.>"
        restart(broker)

    # 3. The clients move to TLS, until the audit log has nothing more to say.
    over_tls = True
    before = [broker.events("would_deny", "would_refuse") for broker in brokers]
    produce()
    for broker, earlier in zip(brokers, before):
        new = broker.events("would_deny", "would_refuse")[len(earlier) :]
        assert [event for event in new if "count" not in event] == []

    # 4. Enforcement.
    for broker in brokers:
        del broker.settings["broker_security_enabled"]
        restart(broker)

    with pytest.raises(Refused):
        world.jms(right, None, "tcp")
    intruder = world.jms(right, region.enroll("globex"), client_id="billing")
    for destination, durable in [("/queue/orders", None), ("/topic/billing.events", "ledger")]:
        with pytest.raises(Refused, match="DENY READ"):
            intruder.subscribe(destination, durable=durable)
    consumer = connect(right, client_id="billing")
    consumer.subscribe("/queue/orders")
    consumer.subscribe("/topic/billing.events", durable="ledger")
    while sent:
        message = consumer.receive()
        sent.discard((message.headers["destination"], message.text))
    assert right.events("denied") and all("globex" in event["identity"] for event in right.events("denied"))
    assert left.events("denied") == []
