"""The steps of docs/rollout.md, in its order, on two bridged brokers that hold a backlog throughout."""

import itertools

import pytest

from harness.activemq import DEBIAN, start_all
from harness.clients import Refused
from harness.processes import ROOT, free_port, tenantry, wait_until

# Queues that are not given to the tenant in `legacy_destinations`, and where enforcement stores each.
RENAMED = {"reports": "T.acme.reports", "jobs.": "T.acme.jobs.~", ".a..b": "T.acme.~.a.~.b"}
# What ActiveMQ accepts and a tenant with plain names may not do. The page must list each.
REFUSED = [
    ("send", "/queue/a*b"),
    ("subscribe", "/topic/a>b"),
    ("subscribe", "/topic/a.>.b"),
    ("send", "/topic/prices.*"),
    ("send", "/queue/a\tb"),
    ("send", "/queue/" + "x" * 1020),
    ("send", "/queue/T.shirts"),
    ("subscribe", "/queue/east_a2"),
    ("subscribe", "/queue/*.done"),
    ("subscribe", "/queue/ActiveMQ.DLQ"),
    ("send", "/queue/ActiveMQ.Statistics.Broker"),
    ("send", "/topic/ActiveMQ.Scheduler.Management"),
    ("send", "/topic/ActiveMQ.Advisory.Queue"),
    ("subscribe", "/topic/ActiveMQ.Advisory.MasterBroker"),
    ("send", "/topic/ActiveMQ.Tenantry.queues"),
]


def attempt(client, verb, destination):
    client.send(destination, "odd") if verb == "send" else client.subscribe(destination)


def logged(broker, kind):
    return {event["destination"].split("://")[1]: event["reason"] for event in broker.events(kind)}


def test_the_page_lists_each_refused_name():
    page = (ROOT / "docs" / "rollout.md").read_text()
    for name in [it.split("/", 2)[2] for _, it in REFUSED if len(it) < 100]:
        assert f"`{name}`".replace("\t", "\\t") in page


def test_from_no_plugin_to_enforced_plain_names_without_losing_a_message(world):
    region = world.region()
    region.apply({"acme": 'names = "plain"'}, wait=False)
    left = world.activemq(region, name="left", listeners=("tcp",))
    right = world.activemq(region, name="right", listeners=("tcp",), version=DEBIAN)
    brokers, numbers, sent = (left, right), itertools.count(), set()
    # The tenant `initech` has no policy, and only its legacy name.
    identity, without_policy = region.enroll("acme"), region.enroll("initech")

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
    early = connect(left)
    for queue in (*RENAMED, "archive"):
        early.send(f"/queue/{queue}", "backlog", persistent=True, headers={"note": "kept"})
    early.close()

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
        broker.settings["legacy_destinations"] = "acme=orders,billing.>;initech=archive"
        restart(broker)

    # 3. The clients move to TLS, until the audit log has nothing more to say.
    over_tls = True
    warnings = ("would_deny", "would_refuse", "would_rename")
    before = [broker.events(*warnings) for broker in brokers]
    produce()
    for broker, earlier in zip(brokers, before):
        new = broker.events(*warnings)[len(earlier) :]
        assert [event for event in new if "count" not in event] == []
    client = connect(left)
    for queue in RENAMED:
        client.send(f"/queue/{queue}", "backlog", persistent=True, headers={"note": "kept"})
    assert logged(left, "would_rename") == {it: f"enforcement stores it as queue://{RENAMED[it]}" for it in RENAMED}
    assert "would rename" in tenantry("audit", "summarize", left.audit_log)
    for verb, destination in REFUSED:
        attempt(client, verb, destination)
        name = destination.split("/", 2)[2]
        assert {name, f"T.acme.{name}"} & logged(left, "would_deny").keys(), name
    client.close()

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
    assert world.jms(left, without_policy).rest_of("/queue/archive")[0].text == "backlog"

    # 5. The backlogs that stayed behind follow their names.
    for queue, stored in RENAMED.items():
        assert left.move(queue, stored) == 2
        found = [(it.headers["destination"], it.headers["note"]) for it in connect(left).rest_of(f"/queue/{queue}")]
        assert found == [(f"/queue/{queue}", "kept")] * 2
    client = connect(left)
    for verb, destination in REFUSED:
        with pytest.raises(Refused, match="DENY"):
            attempt(client, verb, destination)
