"""A tenant's policy replaces the broker's limits for that tenant alone, and with no restart."""

import time

import pytest
from broker.wire import frame

from harness.clients import Refused
from harness.processes import wait_until

pytestmark = pytest.mark.only("stomp")

# Two of these fit in 100,000 bytes, and three do not.
LARGE = "x" * 42_000
FULL = "=100000"
SHARE = '[[share]]\nwith = "*"\nread = ["/topic/prices"]\nwrite = ["/queue/requests"]\n'


def test_a_lowered_limit_refuses_more_and_drops_nothing(site, wire, owner):
    client, second, queue = wire(owner), wire(owner), f"/queue/T.{owner}.q"
    for number in range(3):
        client.send(f"{queue}.{number}", LARGE, persistent=True)
        client.subscribe(f"/queue/T.{owner}.read.{number}")
    site.region.apply({owner: "[limits]\nconnections = 1\nsubscriptions = 2\nbytes = 100000"})
    with pytest.raises(Refused, match="connections=1"):
        wire(owner)
    with pytest.raises(Refused, match="subscriptions=2"):
        second.subscribe(f"{queue}.0")
    with pytest.raises(Refused, match=FULL):
        second.send(f"{queue}.0", "more")
    assert wire("acme").rest_of(f"/queue/T.acme.{owner}") == []

    root = wire("cresco-system")
    root.send(f"/queue/T.{owner}.read.2", "still subscribed")
    assert client.receive().text == "still subscribed"
    site.region.apply({owner: "[limits]\ndestinations = 2"})
    with pytest.raises(Refused, match="destinations=2"):
        second.send(f"{queue}.new", "more")
    assert [len(wire(owner).rest_of(f"{queue}.{number}")) for number in range(3)] == [1, 1, 1]


def test_the_policy_for_every_tenant_binds_those_that_have_none(site, wire, owner, guest):
    site.region.apply({"*": "[limits]\nconnections = 1", owner: "[limits]\nconnections = 2"})
    try:
        for tenant, limit in [(guest, 1), (owner, 2)]:
            for _ in range(limit):
                wire(tenant)
            with pytest.raises(Refused, match=f"connections={limit}"):
                wire(tenant)
    finally:
        site.region.tenant("unset", "*")
    wire(guest)


def test_a_guests_message_counts_against_the_owner(site, wire, owner, guest):
    site.region.apply({owner: f"[limits]\nbytes = 100000\n{SHARE}", guest: "[limits]\nbytes = 50000"})
    visitor, requests = wire(guest), f"/queue/T.{owner}.requests"
    visitor.send_all(requests, [LARGE] * 2, persistent=True)
    for sender in (visitor, wire(owner)):
        with pytest.raises(Refused, match=FULL):
            sender.send(requests, LARGE, persistent=True)
    visitor.send(f"/queue/T.{guest}.own", LARGE, persistent=True)


def test_a_guests_durable_subscription_counts_against_the_guest(site, wire, owner, guest):
    site.region.apply({owner: f"[limits]\nbytes = 100000\n{SHARE}", guest: "[limits]\nbytes = 100000"})
    host, visitor, durable = wire(owner), wire(guest, **{"client-id": "c"}), {"activemq.subscriptionName": "d"}
    prices = f"/topic/T.{owner}.prices"
    visitor.request("UNSUBSCRIBE", {"id": visitor.subscribe(prices, durable)})
    for number in range(5):
        host.send(prices, f"{number}{LARGE}", persistent=True)
    host.send(f"/queue/T.{owner}.own", LARGE, persistent=True)
    with pytest.raises(Refused, match=FULL):
        visitor.send(f"/queue/T.{guest}.own", LARGE, persistent=True)
    visitor.subscribe(prices, durable)
    assert [text[0] for text in visitor.texts(2)] == ["0", "1"]
    # The subscription missed the rest, which would have passed the guest's limit.
    assert wait_until(lambda: host.send(prices, "marker", persistent=True) or visitor.poll(0.1)).text == "marker"


def test_the_rate_is_the_senders(site, wire, owner, guest):
    site.region.apply({owner: f"[limits]\nrate = 1\n{SHARE}", guest: "[limits]\nrate = 20"})
    visitor, requests, began = wire(guest), f"/queue/T.{owner}.requests", time.monotonic()
    visitor.write(frame("SEND", {"destination": requests, "receipt": "r"}) * 45)
    accepted = [visitor.read()[0] for _ in range(45)].count("RECEIPT")
    assert 20 <= accepted <= 20 * (time.monotonic() - began + 1)
    wire(owner).send(requests, "the owner's own rate is untouched")
