"""A change of policy reaches what is already open, remembered or stored."""

import pytest
from broker.wire import Wire

from harness.clients import Refused

DURABLE = {"activemq.subscriptionName": "d"}
WIDE = '[groups.staff]\nread = ["/topic/>", "/queue/jobs.>"]\nwrite = ["/topic/>", "/queue/jobs.>"]'
NARROW = '[groups.staff]\nread = ["/topic/kept"]\nwrite = ["/topic/kept"]'


def share(guest):
    return f'[[share]]\nwith = ["{guest}"]\nread = ["/topic/prices.>"]\nwrite = ["/queue/requests"]'


def ended(client):
    """The ERROR frame that says that a subscription has been ended."""
    command, error = client.read()
    assert (command, "receipt-id" in error.headers) == ("ERROR", False)
    return error.headers["message"]


def test_a_remembered_right_to_write_is_forgotten_and_can_come_back(site, connect, owner, guest):
    site.region.apply({owner: f"{WIDE}\n{share(guest)}"})
    host, queues = connect(owner), [f"/queue/T.{owner}.jobs", f"/queue/T.{owner}.requests"]
    senders = list(zip([connect(owner, "staff", ["staff"]), connect(guest)], queues))
    for client, queue in senders:
        client.send(queue, "before", persistent=True)
    site.region.apply({owner: NARROW})
    for client, queue in senders:
        with pytest.raises(Refused, match="DENY WRITE"):
            client.send(queue, "between", persistent=True)
    site.region.apply({owner: f"{WIDE}\n{share(guest)}"})
    for client, queue in senders:
        client.send(queue, "after", persistent=True)
        assert [it.text for it in host.rest_of(queue)] == ["before", "after"]


@pytest.mark.only("stomp")
def test_a_narrowed_right_ends_its_subscriptions_and_the_connection_stays(site, wire, owner):
    site.region.apply({owner: WIDE})
    host, staff, jobs = wire(owner), wire(owner, "staff", ["staff"]), f"/queue/T.{owner}.jobs"
    staff.subscribe(f"/topic/T.{owner}.kept")
    lost = [f"/topic/T.{owner}.>", f"/topic/T.{owner}.secret", f"{jobs}.>"]
    for destination in lost:
        staff.subscribe(destination, ack="client")
    host.send(jobs, "unacknowledged", persistent=True)
    assert staff.receive().text == "unacknowledged"

    site.region.apply({owner: NARROW})
    assert all("DENY READ" in ended(staff) for _ in lost)
    for destination in (f"/topic/T.{owner}.secret", jobs):
        host.send(destination, "withheld", persistent=True)
    host.send(f"/topic/T.{owner}.kept", "marker")
    assert staff.receive().text == "marker"
    assert [it.text for it in host.rest_of(jobs)] == ["unacknowledged", "withheld"]

    site.region.apply({owner: WIDE})
    for topic in ("secret", "kept"):
        host.send(f"/topic/T.{owner}.{topic}", topic)
    assert staff.receive().text == "kept"


@pytest.mark.only("jms")
def test_a_narrowed_right_ends_a_jms_consumer_and_the_connection_stays(site, connect, owner):
    site.region.apply({owner: WIDE})
    host, staff, jobs = connect(owner), connect(owner, "staff", ["staff"]), f"/queue/T.{owner}.jobs"
    for destination in (jobs, f"/topic/T.{owner}.kept"):
        staff.subscribe(destination)
    site.region.apply({owner: NARROW})
    host.send(jobs, "withheld", persistent=True)
    assert [it.text for it in host.rest_of(jobs)] == ["withheld"]
    host.send(f"/topic/T.{owner}.kept", "marker")
    assert staff.receive().text == "marker"


@pytest.mark.only("stomp")
def test_a_narrowed_right_ends_offline_durable_subscriptions(site, wire, owner, guest):
    wide = f"{WIDE}\n{share(guest)}"
    site.region.apply({owner: wide})
    host, prices = wire(owner), f"/topic/T.{owner}.prices.gold"
    readers = {"unchanged": (owner, "a1"), "group": (owner, "staff", ["staff"]), "guest": (guest, "a1")}

    def resume(client_id):
        client = wire(*readers[client_id], **{"client-id": client_id})
        client.subscribe(prices, DURABLE)
        return client

    for client_id in readers:
        resume(client_id).disconnect()
    host.send(prices, "before", persistent=True)
    site.region.apply({owner: NARROW})
    host.send(prices, "between", persistent=True)
    site.region.apply({owner: wide})
    clients = {client_id: resume(client_id) for client_id in readers}
    host.send(prices, "marker", persistent=True)
    received = {who: [it.text for it in client.receive_through("marker")[:-1]] for who, client in clients.items()}
    assert received == {"unchanged": ["before", "between"], "group": [], "guest": []}


@pytest.mark.only("stomp")
def test_a_send_in_an_open_transaction_is_decided_again_at_the_commit(site, wire, owner, guest):
    site.region.apply({owner: share(guest)})
    host, visitor, requests = wire(owner), wire(guest), f"/queue/T.{owner}.requests"
    for client in (host, visitor):
        client.request("BEGIN", {"transaction": "t"})
        client.send(requests, "request", persistent=True, transaction="t")
    site.region.apply({owner: ""})
    with pytest.raises(Refused, match="DENY WRITE"):
        visitor.request("COMMIT", {"transaction": "t"})
    host.request("COMMIT", {"transaction": "t"})
    assert [it.stamps[0] for it in host.rest_of(requests)] == [f"{owner}|east|a1"]


@pytest.mark.only("stomp")
def test_switching_inboxes_on_ends_a_peers_subscription_to_one(site, wire, owner):
    site.region.apply({owner: "inboxes = false"})
    peer, inbox = wire(owner, "a2"), f"/queue/T.{owner}.east_a1"
    peer.subscribe(f"/queue/T.{owner}.>")
    site.region.apply({owner: ""})
    assert "DENY READ" in ended(peer)
    peer.send(inbox, "for a1", persistent=True)
    assert [it.text for it in wire(owner).rest_of(inbox)] == ["for a1"]


@pytest.mark.only("stomp", "6.2.7|standalone")
def test_a_broker_that_restarts_while_its_region_is_down_keeps_the_last_policy(world, own_site):
    region, broker = own_site.region, own_site.broker
    agents = [("acme", "a1"), ("acme", "staff", ["staff"]), ("globex", "a1"), ("initech", "a1")]
    host, staff, guest, suspended = (own_site.identity(*it) for it in agents)
    region.apply({"acme": WIDE})
    region.apply({"acme": f"{NARROW}\n{share('globex')}"})
    region.tenant("suspend", "initech")

    def connect(identity, **hello):
        return world.closing(Wire(broker, identity, hello))

    visitor = connect(guest, **{"client-id": "c"})
    visitor.subscribe("/topic/T.acme.prices", DURABLE)
    visitor.send("/queue/T.acme.requests", "question", persistent=True, **{"reply-to": guest.inbox})
    region.kill()
    broker.stop()
    broker.start()

    with pytest.raises(Refused, match="suspended"):
        connect(suspended)
    with pytest.raises(Refused, match="DENY READ"):
        connect(staff).subscribe("/topic/T.acme.secret")
    connect(staff).subscribe("/topic/T.acme.kept")
    owner = connect(host)
    [question] = owner.rest_of("/queue/T.acme.requests")
    owner.send(question.headers["reply-to"], "answer", persistent=True)
    assert [it.text for it in connect(guest).rest_of(guest.inbox)] == ["answer"]

    # The stored subscription still knows whose it is, so withdrawing the share ends it.
    owner.send("/topic/T.acme.prices", "withdrawn", persistent=True)
    region.start().apply({"acme": ""})
    region.apply({"acme": share("globex")})
    visitor = connect(guest, **{"client-id": "c"})
    visitor.subscribe("/topic/T.acme.prices", DURABLE)
    owner.send("/topic/T.acme.prices", "marker", persistent=True)
    assert visitor.receive().text == "marker"
