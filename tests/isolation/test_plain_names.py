"""With `names = "plain"`, tenants use the same names and never meet, and each consumer sees the form that it used."""

import pytest

from harness.clients import Refused, denied

PLAIN = 'names = "plain"\n'
INDIVIDUAL = {"ack": "client-individual"}
ROOT = "cresco-system"
# The plugin resolves names in the same way on every version of ActiveMQ, which the first test shows.
one_version = pytest.mark.only("6.2.7|standalone")


@pytest.fixture
def tenants(site, owner, guest):
    site.region.apply({owner: PLAIN, guest: PLAIN})
    return owner, guest


@pytest.mark.parametrize("kind_of_name", ["queue", "topic"])
def test_two_tenants_keep_the_same_name_and_never_meet(connect, tenants, kind_of_name):
    orders, clients = f"/{kind_of_name}/orders", {tenant: connect(tenant) for tenant in tenants}
    for client in clients.values():
        client.subscribe(orders)
    for text in ("first", "second"):
        for tenant, client in clients.items():
            client.send(orders, f"{tenant}'s {text}", reply_to="/queue/answers")
    for tenant, client in clients.items():
        for text in ("first", "second"):
            message = client.receive()
            assert (message.text, message.stamps) == (f"{tenant}'s {text}", (f"{tenant}|east|a1", tenant))
            assert (message.headers["destination"], message.headers["reply-to"]) == (orders, "/queue/answers")


@one_version
def test_a_plain_name_opens_nothing_of_another_tenant(connect, tenants):
    own, other = tenants
    client, neighbour = connect(own), connect(other)
    theirs = f"/queue/T.{other}.orders"
    denied(client, write=[theirs, f"/queue/x,{theirs}"], read=[theirs, "/queue/T.>", "/topic/T.*.orders"])
    denied(connect("acme"), write=["/queue/orders"], read=["/queue/orders"])
    with pytest.raises(Refused, match="DENY WRITE"):
        client.send("/queue/orders", "misdirected", reply_to=theirs)
    client.subscribe("/topic/>")
    client.subscribe("/topic/*.*.prices")
    neighbour.send("/topic/prices", "theirs")
    client.send("/topic/prices", "own")
    assert client.receive_through("own")[0].headers["destination"] == "/topic/prices"
    client.send("/topic/end", "marker")
    assert client.receive().text == "marker"


@one_version
def test_one_message_reaches_each_consumer_in_the_form_that_it_subscribed(connect, tenants):
    tenant, stored = tenants[0], f"/topic/T.{tenants[0]}.prices"
    plain, qualified, root = connect(tenant), connect(tenant, "a2"), connect(ROOT)
    plain.subscribe("/topic/prices")
    qualified.subscribe(stored)
    root.subscribe(stored)
    answers = f"/queue/T.{tenant}.answers"
    for destination, reply_to in (("/topic/prices", "/queue/answers"), (stored, answers)):
        plain.send(destination, "100", reply_to=reply_to)
        seen = [client.receive().headers for client in (plain, qualified, root)]
        names = [(it["destination"], it["reply-to"]) for it in seen]
        assert names == [("/topic/prices", "/queue/answers"), (stored, answers), (stored, answers)]


@one_version
def test_virtual_topics_and_their_dead_letters_keep_their_names(connect, tenants):
    queue, workers = "/queue/Consumer.A.VirtualTopic.orders", {tenant: connect(tenant) for tenant in tenants}
    for worker in workers.values():
        worker.subscribe(queue, reject=True)
    for tenant, worker in workers.items():
        worker.send("/topic/VirtualTopic.orders", tenant, persistent=True)
    for tenant, worker in workers.items():
        copy = worker.receive()
        assert (copy.text, copy.headers["destination"]) == (tenant, queue)
        reader = connect(tenant, "a2")
        reader.subscribe(f"{queue}.DLQ")
        letter = reader.receive()
        assert (letter.text, letter.headers["destination"]) == (tenant, f"{queue}.DLQ")


@one_version
def test_rights_and_shares_apply_to_the_resolved_name(site, connect, owner, guest):
    rules = f"""
        [groups.clerks]
        read = ["/queue/ledger"]

        [[share]]
        with = ["{guest}"]
        write = ["/queue/requests"]
    """
    site.region.apply({owner: PLAIN + rules, guest: PLAIN})
    host, clerk, visitor = connect(owner), connect(owner, "clerk", ["clerks"]), connect(guest)
    denied(clerk, write=["/queue/ledger"], read=["/queue/requests", "/queue/>"])
    clerk.subscribe("/queue/ledger")
    host.send("/queue/ledger", "entry")
    assert clerk.receive().text == "entry"

    host.subscribe("/queue/requests")
    visitor.subscribe("/queue/east_a1")
    visitor.send("/queue/requests", "stays with the guest")
    visitor.send(f"/queue/T.{owner}.requests", "question", reply_to="/queue/east_a1")
    question = host.receive()
    assert (question.text, question.headers["destination"]) == ("question", "/queue/requests")
    assert question.headers["reply-to"] == f"/queue/T.{guest}.east_a1"
    host.send(question.headers["reply-to"], "answer")
    answer = visitor.receive()
    assert (answer.text, answer.headers["destination"]) == ("answer", "/queue/east_a1")


@one_version
def test_a_change_of_names_reaches_an_open_connection(site, connect, owner):
    client, stored = connect(owner), f"/queue/T.{owner}.orders"
    denied(client, write=["/queue/orders"])
    site.region.apply({owner: PLAIN})
    client.send("/queue/orders", "plain", persistent=True)
    site.region.apply({owner: ""})
    denied(client, write=["/queue/orders"], read=["/queue/orders"])
    assert [it.text for it in client.rest_of(stored)] == ["plain"]


@one_version
@pytest.mark.setup("legacy names")
def test_a_legacy_name_stays_as_it_is_and_is_still_its_tenants_alone(site, connect, guest, name):
    site.region.apply({"acme": PLAIN, guest: PLAIN})
    try:
        acme, other, root, queue = connect("acme"), connect(guest), connect(ROOT), f"/queue/billing.{name}"
        other.send(queue, "other's", persistent=True)
        acme.send(queue, "legacy", persistent=True)
        assert [it.text for it in root.rest_of(queue)] == ["legacy"]
        assert [it.text for it in root.rest_of(f"/queue/T.{guest}.billing.{name}")] == ["other's"]
    finally:
        site.region.apply({"acme": ""})


@one_version
@pytest.mark.setup("legacy names")
def test_a_guests_legacy_name_cannot_steer_an_answer_into_the_owners_own_queue(site, connect, owner):
    site.region.apply({owner: PLAIN + '[[share]]\nwith = ["acme"]\nwrite = ["/queue/requests"]'})
    host = connect(owner)
    host.subscribe("/queue/requests")
    connect("acme").send(f"/queue/T.{owner}.requests", "question", reply_to="/queue/orders")
    denied(host, write=[host.receive().headers["reply-to"]])
    assert host.rest_of("/queue/orders") == []


@one_version
@pytest.mark.only("stomp")
class TestStomp:
    def test_a_composite_is_resolved_and_presented_member_by_member(self, wire, tenants):
        client, members = wire(tenants[0]), ["/queue/a", f"/queue/T.{tenants[0]}.b"]
        client.subscribe(",".join(members))
        client.send(f"/queue/T.{tenants[0]}.a,/queue/b", "both")
        assert sorted(client.receive().headers["destination"] for _ in members) == sorted(members)

    def test_durable_subscriptions_and_client_ids_are_each_tenants_own(self, wire, tenants):
        def subscriber(tenant):
            client = wire(tenant, **{"client-id": "billing"})
            client.subscribe("/topic/events", {"activemq.subscriptionName": "audit"})
            return client

        for client in [subscriber(tenant) for tenant in tenants]:
            client.disconnect()
        for tenant in tenants:
            wire(tenant).send("/topic/events", tenant, persistent=True)
        for tenant in tenants:
            message = subscriber(tenant).receive()
            assert (message.text, message.headers["destination"]) == (tenant, "/topic/events")

    def test_a_durable_subscription_keeps_its_backlog_when_its_client_changes_form(self, wire, tenants):
        def subscriber(topic):
            client = wire(tenants[0], **{"client-id": "billing"})
            client.subscribe(topic, {"activemq.subscriptionName": "audit"})
            return client

        subscriber(f"/topic/T.{tenants[0]}.events").disconnect()
        wire(tenants[0]).send("/topic/events", "kept", persistent=True)
        message = subscriber("/topic/events").receive()
        assert (message.text, message.headers["destination"]) == ("kept", "/topic/events")

    def test_the_original_destination_is_presented(self, wire, tenants):
        client, prefix = wire(tenants[0]), f"/queue/T.{tenants[0]}."
        client.subscribe("/queue/orders", INDIVIDUAL)
        for name_of_letters, original in (("/queue/", "/queue/orders"), (prefix, f"{prefix}orders")):
            client.send("/queue/orders", "poison", persistent=True)
            client.request("NACK", {"id": client.receive().headers["ack"]})
            reader = wire(tenants[0], "a2")
            reader.subscribe(f"{name_of_letters}orders.DLQ")
            assert reader.receive().headers["original-destination"] == original
            reader.disconnect()

    def test_a_transaction_acknowledges_and_sends_under_plain_names(self, wire, tenants):
        client = wire(tenants[0])
        client.send("/queue/in", "job", persistent=True)
        client.subscribe("/queue/in", INDIVIDUAL)
        client.request("BEGIN", {"transaction": "t"})
        client.request("ACK", {"id": client.receive().headers["ack"], "transaction": "t"})
        client.send("/queue/out", "done", persistent=True, transaction="t")
        client.request("COMMIT", {"transaction": "t"})
        client.disconnect()
        assert wire(tenants[0]).rest_of("/queue/in") == []
        assert [it.text for it in wire(tenants[0]).rest_of("/queue/out")] == ["done"]

    def test_a_subscription_ends_by_its_plain_name(self, wire, tenants):
        client = wire(tenants[0], version="1.0")
        client.request("SUBSCRIBE", {"destination": "/queue/orders"})
        client.request("UNSUBSCRIBE", {"destination": "/queue/orders"})
        client.send("/queue/orders", "waits", persistent=True)
        assert [it.text for it in wire(tenants[0]).rest_of("/queue/orders")] == ["waits"]

    def test_a_reply_to_that_is_only_text_means_the_same_to_every_receiver(self, wire, tenants):
        client, root = wire(tenants[0]), wire(ROOT)
        client.subscribe("/topic/orders")
        root.subscribe(f"/topic/T.{tenants[0]}.orders")
        client.send("/topic/orders", "question", **{"reply-to": "answers"})
        # ActiveMQ spells out that a bare name is a queue.
        seen = [it.receive().headers["reply-to"].removeprefix("/queue/") for it in (client, root)]
        assert seen == ["answers", f"T.{tenants[0]}.answers"]

    def test_a_selector_sees_plain_names(self, wire, tenants):
        client = wire(tenants[0])
        client.subscribe("/topic/prices.*", selector="JMSDestination = 'topic://prices.gold'")
        for metal in ("tin", "gold"):
            client.send(f"/topic/prices.{metal}", metal)
        assert client.receive().text == "gold"
