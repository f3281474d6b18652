"""A peer with a broker's certificate, over STOMP. The broker lets it carry acme and initech, and not globex."""

import pytest

from harness.clients import Refused

pytestmark = [pytest.mark.only("stomp"), pytest.mark.setup("named")]

QUARANTINE = "/queue/ActiveMQ.Quarantine"
CLAIMED_SENDER = {"tenantry_user": "acme|west|b1"}


@pytest.fixture
def bridge(wire):
    return wire("_broker", "peer")


def test_a_stamped_message_keeps_its_stamp_and_its_sender(wire, bridge, name):
    queue = f"/queue/T.acme.{name}"
    bridge.send(queue, "with a sender", persistent=True, cresco_tenant="acme", **CLAIMED_SENDER)
    bridge.send(queue, "with none", persistent=True, cresco_tenant="acme")
    messages = wire().rest_of(queue)
    assert [it.stamps for it in messages] == [("acme|west|b1", "acme"), (None, "acme")]
    assert "tenantry_user" not in messages[0].headers


@pytest.mark.parametrize("header", ["tenantry_user", "JMSXUserID"])
def test_an_unstamped_message_gets_a_stamp_and_loses_the_sender_that_it_claims(wire, bridge, name, header):
    bridge.send(f"/queue/T.acme.{name}", "unstamped", persistent=True, **{header: "acme|west|b1"})
    [message] = wire().rest_of(f"/queue/T.acme.{name}")
    assert message.stamps == (None, "acme")
    assert "acme|west|b1" not in message.headers.values()


def test_a_tenant_cannot_speak_as_a_bridge(wire, name):
    claims = {**CLAIMED_SENDER, "tenantry_path": "[west/mq]"}
    wire().send(f"/queue/T.acme.{name}", "from a tenant", persistent=True, cresco_tenant="acme", **claims)
    [message] = wire().rest_of(f"/queue/T.acme.{name}")
    assert message.stamps == ("acme|east|a1", "acme") and not claims.keys() & message.headers.keys()


@pytest.mark.parametrize(
    ("tenant", "stamp", "reason"),
    [
        ("acme", "initech", "stamp disagrees with its destination"),
        ("globex", "globex", "does not carry"),
        ("globex", "acme", "does not carry"),
        ("globex", None, "does not carry"),
    ],
)
def test_what_a_bridge_may_not_deliver_is_quarantined_and_the_bridge_goes_on(wire, bridge, name, tenant, stamp, reason):
    root, queue = wire("cresco-system"), f"/queue/T.{tenant}.{name}"
    given = {"note": "kept", "expires": "1", "reply-to": "/queue/T.acme.replies", "tenantry_bridge": "forged"}
    bridge.send(queue, "refused", **given, **CLAIMED_SENDER, **({"cresco_tenant": stamp} if stamp else {}))
    bridge.send(f"/queue/T.initech.{name}", "honest", persistent=True, cresco_tenant="initech")
    assert [len(root.rest_of(it)) for it in (queue, f"/queue/T.initech.{name}")] == [0, 1]

    [kept] = root.rest_of(QUARANTINE)
    root.disconnect()
    expected = {
        "JMSXUserID": "_broker|east|peer",
        "cresco_tenant": None,
        "reply-to": None,
        "persistent": "true",
        "expires": "0",
        "note": "kept",
        "original-destination": queue,
        "tenantry_destination": f"queue\\c//T.{tenant}.{name}",
        "tenantry_claimed_tenant": stamp or "",
        "tenantry_bridge": "_broker|east|peer",
    }
    assert (kept.text, {header: kept.headers.get(header) for header in expected}) == ("refused", expected)
    assert reason in kept.headers["tenantry_reason"]


def test_only_superusers_read_the_quarantine(wire, bridge):
    for client in (wire(), bridge):
        with pytest.raises(Refused, match="DENY READ"):
            client.subscribe(QUARANTINE)
    wire("cresco-system").subscribe(QUARANTINE, browser="true")


def test_a_bridge_reads_only_the_tenants_that_it_carries(wire, bridge, name):
    root = wire("cresco-system")
    with pytest.raises(Refused, match="does not carry"):
        bridge.subscribe(f"/queue/T.globex.{name}")
    for kind in ("queue", "topic"):
        bridge.subscribe(f"/{kind}/T.*.{name}")
        for tenant in ("globex", "acme"):
            root.send(f"/{kind}/T.{tenant}.{name}", tenant, persistent=True)
        assert bridge.receive().text == "acme"
    assert [it.text for it in root.rest_of(f"/queue/T.globex.{name}")] == ["globex"]


@pytest.mark.parametrize(
    ("given", "delivered"),
    [
        ("/queue/T.acme.replies", "/queue/T.acme.replies"),
        ("/queue/T.globex.replies", "/queue/ActiveMQ.NoReplyAcrossBridge"),
        ("T.globex.replies", "/queue/ActiveMQ.NoReplyAcrossBridge"),
        ("/remote-temp-queue/elsewhere", "/queue/ActiveMQ.NoReplyAcrossBridge"),
    ],
)
def test_a_reply_to_that_the_bridge_may_not_use_is_replaced(wire, bridge, name, given, delivered):
    bridge.send(f"/queue/T.acme.{name}", "request", persistent=True, cresco_tenant="acme", **{"reply-to": given})
    assert [it.headers["reply-to"] for it in wire().rest_of(f"/queue/T.acme.{name}")] == [delivered]
