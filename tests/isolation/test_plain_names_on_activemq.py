"""Plain names in what only ActiveMQ has: OpenWire's commands, advisories, AMQP, MQTT and WebSockets."""

import pytest

from harness.clients import Refused, denied
from harness.mqtt import Mqtt
from harness.processes import PATIENCE, wait_until
from harness.websocket import WebWire

pytestmark = pytest.mark.only("activemq", "jms")
with_adapters = pytest.mark.only("activemq-6")
one_version = pytest.mark.only("6.2.7")

PLAIN = 'names = "plain"\n'
ADVISORY = "/topic/ActiveMQ.Advisory."


@pytest.fixture
def tenants(site, owner, guest):
    site.region.apply({owner: PLAIN, guest: PLAIN})
    return owner, guest


def test_bound_producers_browsers_pulls_and_deletion(connect, tenants):
    own, other = map(connect, tenants)
    own.send("/queue/orders", "own", bound=True, persistent=True, times=3)
    other.send("/queue/orders", "other's", bound=True, persistent=True)
    assert [it.call("browse", destination="/queue/orders") for it in (own, other)] == [3, 1]
    pulled = own.call("pull", destination="/queue/orders?consumer.prefetchSize=0", timeout=PATIENCE)
    assert (pulled["headers"]["destination"], bytes.fromhex(pulled["bytes"])) == ("/queue/orders", b"own")
    wait_until(lambda: own.call("browse", destination="/queue/orders") == 2, what="the acknowledgement")
    own.call("delete", destination="/queue/orders")
    assert [it.call("browse", destination="/queue/orders") for it in (own, other)] == [0, 1]


@one_version
def test_a_transaction_commits_under_plain_names_or_not_at_all(connect, tenants):
    sender, reader = connect(tenants[0], transacted=True), connect(tenants[0])
    sender.send("/queue/orders", "rolled back", persistent=True)
    denied(sender, write=[f"/queue/T.{tenants[1]}.orders"])
    with pytest.raises(Refused, match="TransactionRolledBack"):
        sender.call("commit")
    sender.send("/queue/orders", "committed", persistent=True)
    sender.call("commit")
    assert [it.text for it in reader.rest_of("/queue/orders")] == ["committed"]


@one_version
def test_an_offline_durable_subscription_selects_by_plain_names(connect, tenants):
    def subscriber(tenant):
        client = connect(tenant, client_id="billing")
        selector = "JMSDestination IN ('topic://prices.gold') AND JMSReplyTo LIKE 'queue://answers.%'"
        client.call("subscribe", destination="/topic/prices.>", durable="ledger", selector=selector)
        return client

    for client in [subscriber(tenant) for tenant in tenants]:
        client.close()
    for tenant in tenants:
        sender = connect(tenant)
        for metal, reply_to in [("tin", "answers.1"), ("gold", "other"), ("gold", "answers.1")]:
            sender.send(f"/topic/prices.{metal}", tenant, reply_to=f"/queue/{reply_to}", persistent=True)
    for tenant in tenants:
        message = subscriber(tenant).receive()
        names = message.headers["destination"], message.headers["reply-to"]
        assert (message.text, *names) == (tenant, "/topic/prices.gold", "/queue/answers.1")


def test_a_dead_letter_keeps_its_notes_and_shows_where_it_was_sent(connect, tenants):
    client = connect(tenants[0])
    client.send("/queue/orders", "late", persistent=True, ttl=1)
    letter = client.call("pull", destination="/queue/orders.DLQ", timeout=PATIENCE)
    assert (letter["headers"]["destination"], letter["original"]) == ("/queue/orders.DLQ", "/queue/orders")
    assert "originalExpiration" in letter["headers"]
    with pytest.raises(Refused, match="dead letters go to `<destination>.DLQ`"):
        client.subscribe("/queue/ActiveMQ.DLQ")


def test_advisories_name_destinations_in_the_form_of_their_subscription(connect, tenants):
    own, prefix = tenants[0], f"T.{tenants[0]}."
    watchers = {}
    for event in ("Consumer", "Producer", "MessageConsumed"):
        for form in ("", prefix):
            watchers[event, form] = connect(own)
            watchers[event, form].subscribe(f"{ADVISORY}{event}.Queue.{form}orders")
    created = connect(own)
    created.subscribe(f"{ADVISORY}Queue")
    for tenant in reversed(tenants):
        client = connect(tenant)
        client.subscribe("/queue/orders")
        client.send("/queue/orders", "order", bound=True, reply_to="/queue/answers")
        client.receive()

    assert "destination = queue://orders," in created.receive_through("orders")[-1].text
    for (event, form), watcher in watchers.items():
        advisory = watcher.receive()
        assert advisory.headers["destination"] == f"{ADVISORY}{event}.Queue.{form}orders"
        assert f"destination = queue://{form}orders," in advisory.text
        if event == "MessageConsumed":
            assert advisory.headers["orignalDestination"] == f"queue://{form}orders"
            assert f"replyTo = queue://{form}answers," in advisory.text and own in advisory.text
        assert tenants[1] not in advisory.text


@one_version
def test_a_temporary_queue_carries_plain_names(connect, tenants):
    asker, service = connect(tenants[0]), connect(tenants[0], "a2")
    service.subscribe("/queue/requests")
    asker.send("/queue/requests", "question", reply_to=asker.temporary_queue())
    reply_to = service.receive().headers["reply-to"]
    service.send(reply_to, "answer", reply_to="/queue/requests")
    answer = asker.receive()
    assert (answer.headers["destination"], answer.headers["reply-to"]) == (reply_to, "/queue/requests")


@one_version
def test_a_subscription_keeps_its_form_when_the_policy_changes(site, connect, tenants):
    tenant = tenants[0]
    reader, sender = connect(tenant), connect(tenant, "a2")
    reader.subscribe("/queue/orders")
    site.region.apply({tenant: ""})
    denied(sender, write=["/queue/orders"])
    sender.send(f"/queue/T.{tenant}.orders", "after", persistent=True)
    assert reader.receive().headers["destination"] == "/queue/orders"
    wait_until(lambda: site.broker.queue(f"T.{tenant}.orders", "DequeueCount") == 1, what="the acknowledgement")


@one_version
@pytest.mark.setup("legacy names")
def test_a_guests_legacy_reply_to_does_not_pass_for_the_owners_name(site, connect, owner):
    site.region.apply({owner: f'{PLAIN}[[share]]\nwith = ["acme"]\nwrite = ["/queue/requests"]'})
    stored, visitor = f"/queue/T.{owner}.requests", connect("acme")
    for subscription in ("/queue/requests", stored):
        host = connect(owner)
        host.subscribe(subscription)
        visitor.send(stored, "question", reply_to="/queue/orders")
        denied(host, write=[host.receive().headers["reply-to"]])
        host.send("/queue/orders", "its own")
        host.close()


@with_adapters
@pytest.mark.parametrize("connector", ["amqp+ssl", "wss"])
def test_amqp(site, connect, jvm, tenants, connector):
    def amqp(tenant, address, **arguments):
        where = {"port": site.broker.ports[connector], "websocket": connector == "wss"}
        return jvm().call("amqp", identity=site.identity(tenant, "a1").dir, address=address, **where, **arguments)

    for tenant in tenants:
        amqp(tenant, "orders", text=f"{tenant} by a link", reply_to="answers")
        amqp(tenant, "queue://orders", text=f"{tenant} by address", reply_to="topic://answers", anonymous=True)
    for tenant in reversed(tenants):
        assert amqp(tenant, "orders", names=True) == [f"{tenant} by a link", "queue://orders", "queue://answers"]
        stored = [f"{tenant} by address", f"queue://T.{tenant}.orders", f"topic://T.{tenant}.answers"]
        assert amqp(tenant, f"T.{tenant}.orders", names=True) == stored
    amqp(tenants[0], "orders", text="stamped")
    assert amqp(tenants[0], "orders") == {"text": "stamped", "tenant": tenants[0]}
    with pytest.raises(Refused, match="DENY READ"):
        amqp(tenants[0], f"T.{tenants[1]}.orders")


@with_adapters
@pytest.mark.parametrize("connector", ["mqtt+ssl", "wss"])
class TestMqtt:
    @pytest.fixture
    def mqtt(self, world, site, connector):
        def connect(tenant, client_id, **options):
            identity = site.identity(tenant, "a1")
            return world.closing(Mqtt(site.broker, identity, client_id, connector=connector, **options))

        return connect

    def test_topics_sessions_and_wills_are_each_tenants_own(self, mqtt, connect, tenants):
        topics = ["home/lamp", "/home//lamp/", "~"]
        for tenant in tenants:
            device = mqtt(tenant, "device")
            assert device.subscribe("#") and not device.subscribe("T/+/home/lamp")
            device.close()
        for tenant in tenants:
            gateway = mqtt(tenant, "gateway", will=("status/gateway", tenant))
            for topic in topics:
                gateway.publish(topic, tenant)
            gateway.drop()
        for tenant in tenants:
            device, expected = mqtt(tenant, "device"), [*topics, "status/gateway"]
            assert sorted(device.receive_with_topic() for _ in expected) == sorted(
                (it, tenant.encode()) for it in expected
            )

    def test_a_retained_message_comes_once_for_each_subscription(self, mqtt, tenants):
        def marked(device):
            sender.publish("state/end", "marker")
            return list(iter(device.receive_with_topic, ("state/end", b"marker")))

        sender, retained = mqtt(tenants[0], "sender"), [("state/lamp", b"on")]
        sender.publish("state/lamp", "on", qos=0, retain=True)
        sender.publish("state/ready", "the message before has arrived")
        mqtt(tenants[1], "sender").publish("state/lamp", "another tenant's", retain=True)
        device = mqtt(tenants[0], "device")
        for _ in range(2):
            assert device.subscribe("state/+")
            assert marked(device) == retained
        device.close()
        # The broker restores the session, and the client subscribes again as most do.
        device = mqtt(tenants[0], "device")
        assert device.subscribe("state/+")
        assert [it for it in marked(device) if it[0] == "state/lamp"] == retained


@with_adapters
def test_stomp_over_a_websocket(world, site, connect, tenants):
    pages = {it: world.closing(WebWire(site.broker, site.identity(it, "a1"), {"client-id": "page"})) for it in tenants}
    qualified = connect(tenants[0])
    qualified.subscribe(f"/topic/T.{tenants[0]}.chat")
    for page in pages.values():
        page.subscribe("/topic/chat")
    for tenant, page in pages.items():
        page.send("/topic/chat", tenant, **{"reply-to": "answers"})
    for tenant, page in pages.items():
        message = page.receive()
        names = message.headers["destination"], message.headers["reply-to"]
        assert (message.text, *names) == (tenant, "/topic/chat", "/queue/answers")
    assert qualified.receive().headers["reply-to"] == f"/queue/T.{tenants[0]}.answers"
