"""Suspending, removing and purging a tenant."""

import contextlib

import pytest
from broker.wire import Wire

from harness.clients import Refused
from harness.processes import PATIENCE, wait_until

DURABLE = {"activemq.subscriptionName": "d"}
OPEN_SHARE = '[[share]]\nwith = "*"\nread = ["/topic/prices"]\nwrite = ["/queue/requests"]'


def texts(messages):
    return [message.text for message in messages]


def test_suspending_closes_a_tenants_connections_and_keeps_its_messages(site, connect, owner, guest):
    site.region.apply({owner: OPEN_SHARE})
    host, visitor, requests = connect(owner, client_id="c"), connect(guest), f"/queue/T.{owner}.requests"
    host.subscribe(f"/topic/T.{owner}.news", durable="d")
    host.send(requests, "before", persistent=True)
    site.region.tenant("suspend", owner)
    assert host.wait_closed(PATIENCE)
    # A new policy does not end the suspension.
    site.region.apply({owner: f"inboxes = false\n{OPEN_SHARE}"})
    with pytest.raises(Refused):
        connect(owner)
    visitor.send(requests, "during", persistent=True)
    connect("cresco-system").send(f"/topic/T.{owner}.news", "collected", persistent=True)

    site.region.tenant("resume", owner)
    host = connect(owner, client_id="c")
    assert texts(host.rest_of(requests)) == ["before", "during"]
    host.subscribe(f"/topic/T.{owner}.news", durable="d")
    assert host.receive().text == "collected"


@pytest.mark.only("stomp")
def test_removing_ends_connections_and_shares_and_keeps_messages(site, wire, owner, guest):
    site.region.apply({owner: OPEN_SHARE})
    host, visitor, requests = wire(owner), wire(guest), f"/queue/T.{owner}.requests"
    visitor.subscribe(f"/topic/T.{owner}.prices")
    visitor.send(requests, "kept", persistent=True)
    site.region.tenant("remove", owner, "--yes")
    assert host.last_words()
    with pytest.raises(Refused):
        wire(owner)
    with pytest.raises(Refused, match="DENY READ"):
        visitor.receive()
    with pytest.raises(Refused, match="DENY WRITE"):
        visitor.send(requests, "too late")
    assert texts(wire("cresco-system").rest_of(requests)) == ["kept"]


@pytest.mark.only("stomp")
def test_a_later_tenant_of_the_same_name_is_no_guest_of_the_earlier_ones_hosts(site, wire, owner, guest):
    site.region.apply({owner: OPEN_SHARE.replace('"*"', f'["{guest}"]')})
    wire(guest).subscribe(f"/topic/T.{owner}.prices")
    site.region.tenant("remove", guest, "--yes")
    site.region.apply({guest: ""})
    successor = wire(guest, "b1")
    with pytest.raises(Refused, match="DENY READ"):
        successor.subscribe(f"/topic/T.{owner}.prices")
    successor.subscribe(f"/topic/T.{guest}.prices")


def fill(client, tenant, text):
    """Leaves a message in each kind of place where a tenant can keep one."""
    for destination, headers in [(f"/topic/T.{tenant}.news", DURABLE), (queues(tenant)[-1], {})]:
        client.request("UNSUBSCRIBE", {"id": client.subscribe(destination, headers)})
    for destination in (*queues(tenant)[:-1], f"/topic/T.{tenant}.VirtualTopic.x", f"/topic/T.{tenant}.news"):
        client.send(destination, text, persistent=True)
    client.disconnect()


def queues(tenant):
    return [f"/queue/T.{tenant}.{it}" for it in ("q", "q.DLQ", "east_a9", "Consumer.A.VirtualTopic.x")]


def left(client, root, tenant):
    """The messages that are in those places."""
    found = [message for queue in queues(tenant) for message in root.rest_of(queue)]
    client.subscribe(f"/topic/T.{tenant}.news", DURABLE)
    client.send(f"/topic/T.{tenant}.news", "marker", persistent=True)
    return texts(found + client.receive_through("marker")[:-1])


@pytest.mark.only("stomp")
def test_a_purge_deletes_all_of_one_tenant_and_nothing_of_another(site, wire, owner):
    neighbour, hello = f"{owner}2", {"client-id": "c"}
    for tenant in (owner, neighbour):
        fill(wire(tenant, **hello), tenant, "stored")
    site.region.tenant("remove", owner, "--purge", "--yes")
    site.region.apply({owner: ""})
    root = wire("cresco-system")
    assert left(wire(owner, "b1", **hello), root, owner) == []
    assert left(wire(neighbour, **hello), root, neighbour) == ["stored"] * 5


def is_on_disk(broker, text):
    """Whether the standalone broker's files hold the text. A file that goes while they are read counts as doing so."""
    with contextlib.suppress(FileNotFoundError):
        return any(text.encode() in file.read_bytes() for file in broker.data.rglob("*") if file.is_file())
    return True


@pytest.mark.only("stomp", "standalone")
def test_after_a_purge_the_standalone_brokers_files_hold_no_body_of_the_tenant(site, wire, owner):
    fill(wire(owner, **{"client-id": "c"}), owner, f"body of {owner}")
    assert is_on_disk(site.broker, f"body of {owner}")
    site.region.tenant("remove", owner, "--purge", "--yes")
    wait_until(lambda: not is_on_disk(site.broker, f"body of {owner}"), what="the bodies to be erased")


@pytest.mark.only("stomp", "6.2.7|standalone")
def test_a_broker_that_was_down_purges_once_and_spares_a_later_tenant_of_the_name(world, own_site, kind):
    region, broker = own_site.region, own_site.broker

    def connect(tenant, agent):
        return world.closing(Wire(broker, own_site.identity(tenant, agent), {"client-id": "c"}))

    def restart():
        broker.start()
        # Any change serves to wait until the broker has caught up with its region.
        region.apply({"globex": f"[limits]\nconnections = {broker.process.pid}"})

    fill(connect("acme", "a1"), "acme", "the earlier tenant's")
    broker.stop()
    region.tenant("remove", "acme", "--purge", "--yes", wait=False)
    region.apply({"acme": ""}, wait=False)
    restart()
    fill(connect("acme", "b1"), "acme", "later")
    if kind == "standalone":
        wait_until(lambda: not is_on_disk(broker, "the earlier tenant's"), what="the bodies to be erased")
    broker.stop()
    restart()
    assert left(connect("acme", "b1"), connect("cresco-system", "root"), "acme") == ["later"] * 5
