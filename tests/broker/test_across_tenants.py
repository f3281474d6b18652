"""Each tenant has a routing engine of its own. A superuser's requests reach several, and must still act as one."""

import pytest
from broker.stores import PERSISTENT
from broker.wire import frame

from harness.clients import Refused

ROOT = "cresco-system"


def texts(messages):
    return [it.text for it in messages]


def restart(broker):
    broker.kill()
    broker.start()


def test_a_wildcard_over_tenants_reaches_those_that_come_later_and_after_a_crash(standalone, wire):
    broker = standalone().start()
    durable = {"activemq.subscriptionName": "all", "ack": "client"}
    root = wire(broker, ROOT, hello={"client-id": "c"})
    root.subscribe("/queue/T.*.jobs")
    root.subscribe("/topic/T.*.news", durable)
    wire(broker, "acme").send("/queue/T.acme.jobs", "job")
    wire(broker, "globex").send("/topic/T.globex.news", "seen", **PERSISTENT)
    assert sorted(root.texts(2)) == ["job", "seen"]
    restart(broker)
    wire(broker, "initech").send("/topic/T.initech.news", "while away", **PERSISTENT)
    root = wire(broker, ROOT, hello={"client-id": "c"})
    name = root.subscribe("/topic/T.*.news", durable)
    assert sorted(root.texts(2)) == ["seen", "while away"]
    root.request("UNSUBSCRIBE", {"id": name, "activemq.subscriptionName": "all"})
    restart(broker)
    wire(broker, "hooli").send("/topic/T.hooli.news", "for nobody", **PERSISTENT)
    assert [broker.metric("broker_held_messages", tenant=it) for it in (ROOT, "globex", "initech", "hooli")] == [0] * 4


def test_a_commit_over_several_tenants_is_whole_or_nothing(standalone, wire):
    broker, queues = standalone().start(), [f"/queue/T.{tenant}.q" for tenant in ("acme", "globex")]
    root, gone = wire(broker, ROOT), "/remote-temp-queue/gone|initech"
    root.send("/queue/T.initech.in", "order", **PERSISTENT)
    root.subscribe("/queue/T.initech.in", ack="client")
    order = root.receive()
    for name, destinations in [("refused", [*queues, gone]), ("kept", queues)]:
        root.request("BEGIN", {"transaction": name})
        root.request("ACK", {"id": order.headers["ack"], "transaction": name})
        for destination in destinations:
            root.write(frame("SEND", {"destination": destination, "transaction": name, **PERSISTENT}, name))
        if name == "refused":
            with pytest.raises(Refused):
                root.request("COMMIT", {"transaction": name})
    root.write(frame("COMMIT", {"transaction": "kept", "receipt": "last"}))
    assert root.answer()["receipt-id"] == "last"
    restart(broker)
    found = [texts(wire(broker, ROOT).rest_of(it)) for it in (*queues, "/queue/T.initech.in")]
    assert found == [["kept"], ["kept"], []]


def test_receipts_keep_their_order_and_vouch_for_earlier_sends_to_other_tenants(standalone, wire):
    broker, tenants = standalone().start(), ["acme", "globex", "initech"]
    root = wire(broker, ROOT)
    for number in range(300):
        headers = {"destination": f"/queue/T.{tenants[number % 3]}.q", "persistent": number % 3 < 2 or "false"}
        root.write(frame("SEND", headers | ({"receipt": number} if number % 5 == 4 else {}), str(number)))
    assert [int(root.answer()["receipt-id"]) for _ in range(60)] == list(range(4, 300, 5))
    restart(broker)
    for first, tenant in enumerate(tenants[:2]):
        assert texts(wire(broker, tenant).rest_of(f"/queue/T.{tenant}.q")) == list(map(str, range(first, 300, 3)))


def test_a_scheduled_message_counts_against_its_tenant_and_outlives_a_crash(standalone, wire):
    broker, queue = standalone(tenant_max_bytes=2000).start(), "/queue/T.acme.later"
    acme, later = wire(broker), {"AMQ_SCHEDULED_DELAY": 1500, **PERSISTENT}
    acme.send(queue, "x" * 1000, **later)
    with pytest.raises(Refused, match="tenant_max_bytes"):
        acme.send(queue, "y" * 1000, **later)
    wire(broker, "globex").send("/queue/T.globex.later", "z" * 1000, **later)
    restart(broker)
    acme = wire(broker)
    acme.subscribe(queue, ack="client")
    message = acme.receive()
    assert (message.text, message.stamps) == ("x" * 1000, ("acme|east|a1", "acme"))
    acme.ack(message)
    restart(broker)
    assert broker.metric("broker_held_bytes", tenant="acme") == 0 and wire(broker).rest_of(queue) == []
