"""A guest that may only read cannot make its owner's operations fail."""

import pytest
from broker.wire import Wire

from harness.clients import Refused
from harness.processes import tenantry

SHARE = '[[share]]\nwith = ["{}"]\nread = ["/topic/prices", "/queue/jobs.>"]\n'


@pytest.fixture
def region(world):
    """`apply` waits for every broker that a region has seen, so each test has a region of its own."""
    return world.region()


@pytest.fixture
def shared(world, region, standalone, name):
    """A broker, the name of an owner that shares with a guest, and a way to connect as either."""
    broker, owner, guest = standalone().start(), f"owner-{name}", f"guest-{name}"
    region.apply({owner: "[limits]\ndestinations = 4\n" + SHARE.format(guest)})
    identities = {"owner": region.enroll(owner), "guest": region.enroll(guest)}
    return broker, owner, lambda who, **hello: world.closing(Wire(broker, identities[who], hello))


def test_costly_selectors_and_many_copies_cost_only_the_guest(shared):
    broker, owner, connect = shared
    host, visitor, prices = connect("owner"), connect("guest", **{"client-id": "c"}), f"/topic/T.{owner}.prices"
    for number in range(110):
        subscription = visitor.subscribe(prices, {"activemq.subscriptionName": number})
        visitor.request("UNSUBSCRIBE", {"id": subscription})
    host.subscribe(prices)
    host.send(prices, "x" * 10_000_000, persistent=True)
    assert len(host.receive().data) == 10_000_000

    costly = f"'{'a' * 4000}'" + "+''" * 1300 + "='x'"
    for _ in range(20):
        visitor.subscribe(prices, selector=costly)
    host.send(prices, "still sent")
    assert host.receive().text == "still sent"
    assert broker.metric("broker_missed_total", tenant=owner.replace("owner", "guest")) == 1
    for _ in range(20):
        host.subscribe(prices, selector=costly)
    with pytest.raises(Refused, match="too much work"):
        host.send(prices, "refused for the owner's own selectors")


def test_a_guests_subscriptions_use_none_of_the_owners_destinations(shared):
    _, owner, connect = shared
    host, visitor = connect("owner"), connect("guest")
    for number in range(10):
        visitor.subscribe(f"/queue/T.{owner}.jobs.{number}")
    host.send(f"/queue/T.{owner}.own", "room for this")
    host.send(f"/queue/T.{owner}.jobs.9", "job")
    assert visitor.receive().text == "job"


def test_a_commit_is_refused_once_a_subscription_that_it_acknowledges_for_has_ended(shared, region):
    _, owner, connect = shared
    host, visitor, guest = connect("owner"), connect("guest"), owner.replace("owner", "guest")
    visitor.subscribe(f"/queue/T.{owner}.jobs.1", ack="client-individual")
    host.send(f"/queue/T.{owner}.jobs.1", "job")
    for transaction in ("with", "without"):
        visitor.request("BEGIN", {"transaction": transaction})
        visitor.send(f"/queue/T.{guest}.results", transaction, transaction=transaction)
    visitor.request("ACK", {"id": visitor.receive().headers["ack"], "transaction": "with"})
    region.apply({owner: ""})
    with pytest.raises(Refused, match="DENY READ"):
        visitor.answer()
    with pytest.raises(Refused, match="rolled back"):
        visitor.request("COMMIT", {"transaction": "with"})
    visitor.request("COMMIT", {"transaction": "without"})
    assert [it.text for it in visitor.rest_of(f"/queue/T.{guest}.results")] == ["without"]
    assert [it.text for it in host.rest_of(f"/queue/T.{owner}.jobs.1")] == ["job"]


def test_an_inboxs_dead_letter_never_goes_to_the_overflow_queue(world, region, standalone):
    broker = standalone(tenant_max_destinations=4).start()
    identities = [region.enroll("acme", name) for name in ("a1", "a2")]
    snooper, peer = (world.closing(Wire(broker, identity)) for identity in identities)
    for queue in ("overflow", "1"):
        snooper.subscribe(f"/queue/T.acme.{queue}.DLQ")
    inbox = identities[1].inbox
    peer.subscribe(inbox, ack="client-individual")
    snooper.send(inbox, "private", persistent=True)
    peer.request("NACK", {"id": peer.receive().headers["ack"]})
    peer.subscribe(f"{inbox}.DLQ")
    assert peer.receive().text == "private"


def test_a_guests_scheduled_message_costs_the_guest_and_goes_with_the_owners_purge(world, region, standalone):
    broker, queue = standalone().start(), "/queue/T.acme.jobs"
    region.apply({"acme": '[[share]]\nwith = ["globex"]\nwrite = ["/queue/jobs"]\n'})
    owner, guest = region.enroll("acme"), world.closing(Wire(broker, region.enroll("globex")))
    purges = [
        lambda: tenantry("queue", "purge", "--dir", owner.dir, "--broker", f"127.0.0.1:{broker.stomp_port}", queue),
        lambda: region.tenant("remove", "acme", "--purge", "--yes"),
    ]
    for purge in purges:
        guest.send(queue, "much later", persistent=True, AMQ_SCHEDULED_DELAY=9_000_000_000_000)
        assert [broker.metric("broker_held_messages", tenant=it) for it in ("acme", "globex")] == [0, 1]
        purge()
        assert broker.metric("broker_held_messages", tenant="globex") == 0
