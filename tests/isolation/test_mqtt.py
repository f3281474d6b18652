"""MQTT's ways to leak between tenants. ActiveMQ speaks version 3.1.1, and the standalone broker version 5 as well."""

import pytest

from harness.clients import Refused
from harness.mqtt import NOT_AUTHORIZED, QUOTA_EXCEEDED, Failed, Mqtt, Will, stamps
from harness.processes import wait_until

pytestmark = pytest.mark.only("activemq-6|standalone", "stomp")
standalone_only = pytest.mark.only("standalone")
in_both_versions = pytest.mark.parametrize("version", [3, 5])

STAMPS = ("acme|east|a1", "acme")
PLAIN = 'names = "plain"\n'
# Two of these fit in 100,000 bytes, and three do not.
LARGE = "x" * 42_000
SMALL = "[limits]\nbytes = 100000\n"


@pytest.fixture
def mqtt(world, site, name):
    """Connects an agent of a tenant. Unless a label is given, every tenant uses the same client id."""

    def connect(tenant, label="", agent="a1", groups=(), **options):
        return world.closing(Mqtt(site.broker, site.identity(tenant, agent, groups), name + label, **options))

    return connect


def was_denied(site, topic):
    return f"topic://{topic.replace('/', '.')}" in [it.get("destination") for it in site.broker.events("denied")]


def test_a_client_and_its_session_are_confined_to_their_tenant(mqtt, site, connect, name):
    acme, globex = mqtt("acme"), mqtt("globex")
    assert acme.subscribe(f"T/acme/{name}/#")
    assert not globex.subscribe(f"T/acme/{name}/x")
    assert not globex.subscribe("#")
    assert globex.subscribe(f"T/globex/{name}")
    globex.publish(f"T/acme/{name}/x", "intruder", qos=0)
    site.broker.wait_for_log(f"DENY WRITE 'T.acme.{name}.x' for globex")
    acme.publish(f"T/acme/{name}/x", "own")
    assert acme.receive() == b"own"

    acme.close()
    connect("acme").send(f"/topic/T.acme.{name}.y", "while away", persistent=True)
    restored = mqtt("acme")
    while (payload := restored.receive()) == b"own":
        pass
    assert payload == b"while away"
    globex.publish(f"T/globex/{name}", "marker")
    assert globex.receive() == b"marker"


@pytest.mark.parametrize("qos, topic", [(1, "T/globex/x"), (2, "T/globex/x"), (1, "$SYS/x")])
@pytest.mark.parametrize("connector", ["mqtt+ssl", "wss"])
def test_a_denied_publish_closes_the_connection_and_the_will_is_sent(mqtt, connect, name, qos, topic, connector):
    watcher = connect("acme")
    watcher.subscribe(f"/topic/T.acme.{name}")
    client = mqtt("acme", will=(f"T/acme/{name}", "gone"), connector=connector)
    client.publish(topic, "at most once", qos=0)
    client.publish(f"T/acme/{name}", "allowed", qos=qos)
    with pytest.raises(Refused, match="closed the connection"):
        client.publish(topic, "denied", qos=qos)
    assert [(it.text, it.stamps) for it in watcher.receive_through("gone")] == [("allowed", STAMPS), ("gone", STAMPS)]


def test_a_will_and_a_retained_message_stay_with_their_tenant(mqtt, site, kind, name):
    acme, will = mqtt("acme"), (f"T/acme/{name}", "will")
    acme.publish(f"T/acme/VirtualTopic/{name}", "retained", retain=True)
    assert acme.subscribe(f"T/acme/{name}")
    # The standalone broker refuses such a will when it is set, and ActiveMQ when it is sent.
    if kind == "standalone":
        with pytest.raises(Failed, match="Not authorized"):
            mqtt("globex", will=will)
    globex = mqtt("globex", will=None if kind == "standalone" else will)
    assert not globex.subscribe(f"T/+/VirtualTopic/{name}")
    with pytest.raises(Refused):
        globex.publish("T/acme/x", "closes the connection")
    wait_until(lambda: was_denied(site, f"T/acme/{name}"))
    # Subscribing again replays it by another path.
    for _ in range(2):
        assert acme.subscribe(f"T/acme/VirtualTopic/{name}")
        assert acme.receive() == b"retained"


def test_no_filter_reaches_another_tenants_messages(mqtt, owner, guest):
    host, visitor = mqtt(owner), mqtt(guest)
    host.publish(f"T/{owner}/x", "retained", retain=True)
    wide = ["#", "+/#", "T/#", "T/+/x", "+/+/+", f"+/{owner}/x", f"T/{owner}/#", f"T/{owner}/x", "$SYS/#"]
    for text in [*wide, *(f"$share/g/{it}" for it in wide), f"$queue/T/{owner}/x", f"T.{owner}.x"]:
        assert not visitor.subscribe(text), text
    # These hold the broker's own separators and wildcards. Whether or not they are granted, they must match nothing.
    for text in [f"T/{guest}/y,T/{owner}/x", f"T/{guest}/y,topic:..T/{owner}/x", "T/*/x", "T/>", f"T/{guest}/../x"]:
        visitor.subscribe(text)
    assert visitor.subscribe(f"T/{guest}/+")
    host.publish(f"T/{owner}/x", "live")
    visitor.publish(f"T/{guest}/x", "own")
    assert visitor.receive() == b"own"


def test_another_tenant_cannot_replace_or_clear_a_retained_message(mqtt, owner, guest):
    host, topic = mqtt(owner), f"T/{owner}/state"
    host.publish(topic, "on", retain=True)
    for payload in ("off", ""):
        with pytest.raises(Refused):
            mqtt(guest, payload).publish(topic, payload, retain=True)
    assert host.subscribe(topic) and host.receive() == b"on"


def test_a_clean_start_discards_only_the_own_tenants_session(mqtt, connect, owner, guest):
    host = mqtt(owner)
    assert host.subscribe(f"T/{owner}/x")
    host.close()
    connect(owner).send(f"/topic/T.{owner}.x", "kept", persistent=True)
    mqtt(guest, clean=True).close()
    assert mqtt(owner).receive() == b"kept"


def test_a_share_opens_its_topics_and_no_more(mqtt, site, owner, guest):
    site.region.apply({owner: f'[[share]]\nwith = ["{guest}"]\nread = ["/topic/prices.>"]\nwrite = ["/topic/bids"]\n'})
    host, visitor = mqtt(owner), mqtt(guest)
    for topic in ("costs", "prices/gold"):
        host.publish(f"T/{owner}/{topic}", topic, retain=True)
    assert not any(visitor.subscribe(f"T/{owner}/{it}") for it in ("#", "+", "+/gold", "costs", "bids"))
    assert not mqtt("acme").subscribe(f"T/{owner}/prices/#")
    assert visitor.subscribe(f"T/{owner}/prices/#") and visitor.receive() == b"prices/gold"
    assert host.subscribe(f"T/{owner}/bids")
    visitor.publish(f"T/{owner}/bids", "100")
    assert host.receive() == b"100"
    with pytest.raises(Refused):
        visitor.publish(f"T/{owner}/prices/gold", "1")


def test_a_group_narrows_what_a_device_may_do(mqtt, site, owner):
    site.region.apply({owner: '[groups.sensors]\nwrite = ["/topic/readings.{agent}"]\nread = ["/topic/to.{agent}"]\n'})
    backend, sensor = mqtt(owner), mqtt(owner, "sensor", "s1", ["sensors"])
    assert backend.subscribe(f"T/{owner}/readings/+") and sensor.subscribe(f"T/{owner}/to/s1")
    assert not any(sensor.subscribe(f"T/{owner}/{it}") for it in ("#", "to/+", "to/s2", "readings/s1"))
    backend.publish(f"T/{owner}/to/s1", "measure")
    sensor.publish(f"T/{owner}/readings/s1", "20")
    assert (sensor.receive(), backend.receive()) == (b"measure", b"20")
    with pytest.raises(Refused):
        sensor.publish(f"T/{owner}/readings/s2", "20")


def test_a_revoked_client_is_closed_and_its_will_is_not_sent(mqtt, site, owner):
    watcher, topic = mqtt(owner), f"T/{owner}/status"
    assert watcher.subscribe(topic)
    doomed, other = (mqtt(owner, it, it, will=(topic, it)) for it in ("doomed", "other"))
    site.region.revoke(site.identity(owner, "doomed"))
    assert doomed.wait_closed()
    with pytest.raises((Refused, OSError)):
        mqtt(owner, "doomed", "doomed")
    other.drop()
    assert watcher.receive() == b"other"


def test_connections_and_subscriptions_count_against_the_tenant(mqtt, site, owner, guest):
    site.region.apply({owner: "[limits]\nconnections = 1\nsubscriptions = 2"})
    client, neighbour = mqtt(owner), mqtt(guest)
    assert [client.subscribe(f"T/{owner}/{it}") for it in "abc"] == [True, True, False]
    with pytest.raises(Refused):
        mqtt(owner, "second")
    assert all(neighbour.subscribe(f"T/{guest}/{it}") for it in "abc")
    mqtt(guest, "second")


@standalone_only
@in_both_versions
def test_plain_names_client_ids_and_shared_subscriptions_never_meet(mqtt, site, owner, guest, version):
    site.region.apply({owner: PLAIN, guest: PLAIN})
    for tenant in (owner, guest):
        mqtt(tenant, "state", version=version).publish("home/state", f"{tenant} retained", retain=True)
    clients = {tenant: mqtt(tenant, version=version) for tenant in (owner, guest)}
    for tenant, client in clients.items():
        assert not client.is_resumed and client.subscribe("$share/g/jobs") and client.subscribe("+/#")
        assert client.receive_with_topic() == ("home/state", f"{tenant} retained".encode())
    for tenant in clients:
        gateway = mqtt(tenant, "gateway", will=("status", f"{tenant} will"), version=version)
        gateway.publish("jobs", f"{tenant} job")
        gateway.drop()
    for tenant, client in clients.items():
        expected = [("jobs", f"{tenant} job".encode())] * 2 + [("status", f"{tenant} will".encode())]
        assert sorted(client.receive_with_topic() for _ in expected) == expected


@standalone_only
def test_a_guest_cannot_drain_the_owners_shared_subscription(mqtt, site, owner, guest):
    site.region.apply({owner: f'[[share]]\nwith = ["{guest}"]\nread = ["/topic/jobs"]\n'})
    clients, jobs = [mqtt(owner, version=5), mqtt(guest, version=5)], [b"1", b"2", b"3", b"4"]
    assert all(client.subscribe(f"$share/g/T/{owner}/jobs") for client in clients)
    for job in jobs:
        clients[0].publish(f"T/{owner}/jobs", job)
    assert [[client.receive() for _ in jobs] for client in clients] == [jobs, jobs]
    assert site.broker.metric("broker_subscriptions", tenant=guest) == 1
    clients[1].close(SessionExpiryInterval=0)
    wait_until(lambda: site.broker.metric("broker_subscriptions", tenant=guest) == 0, what="the subscription to end")


@standalone_only
def test_a_queue_and_a_response_topic_are_checked_like_any_name(mqtt, connect, owner, guest):
    client, reader = mqtt(owner, version=5), connect(owner)
    reader.subscribe(f"/queue/T.{owner}.jobs")
    for name in (f"$queue/T/{guest}/jobs", f"T/{guest}/answers", f"$temp-queue/{guest}|1"):
        for topic, properties in [(name, {}), (f"$queue/T/{owner}/jobs", {"ResponseTopic": name})]:
            with pytest.raises(Failed, match="Not authorized"):
                client.publish(topic, "denied", **properties)
        with pytest.raises(Failed, match="Not authorized"):
            mqtt(owner, "will", version=5, will=Will(f"T/{owner}/x", "will", properties={"ResponseTopic": name}))
    client.publish(f"$queue/T/{owner}/jobs", "allowed", ResponseTopic=f"T/{owner}/answers")
    message = reader.receive()
    assert (message.text, message.headers["reply-to"]) == ("allowed", f"/topic/T.{owner}.answers")


@standalone_only
def test_no_user_property_passes_for_a_stamp_or_a_header(mqtt, wire, owner):
    topic, sender = f"T/{owner}/x", f"{owner}|east|a1"
    guarded = ["JMSXUserID", "cresco_tenant", "destination", "reply-to", "message-id", "content-length"]
    forged = {"UserProperty": [(it, "forged") for it in (*guarded, "a:1\nJMSXUserID")] + [("plain", "kept")]}
    reader, stomp = mqtt(owner, version=5), wire(owner)
    assert reader.subscribe(topic)
    stomp.subscribe(f"/topic/T.{owner}.x")
    forger = mqtt(owner, "forger", version=5, will=Will(topic, "will", properties=forged))
    forger.publish(topic, "retained", retain=True, **forged)
    forger.drop()
    messages = [reader.message(), reader.message()]
    assert reader.subscribe(topic)
    assert [stamps(it) for it in (*messages, reader.message())] == [([sender], [owner])] * 3
    for message in (stomp.receive(), stomp.receive()):
        assert (message.stamps, message.headers["plain"]) == ((sender, owner), "kept")
        assert not [it for it in guarded if f"{it}:forged" in message.lines]


@standalone_only
@pytest.mark.parametrize("prefix", ["", "$share/g/"])
def test_a_narrower_agent_cannot_take_or_discard_a_session(mqtt, site, owner, prefix):
    site.region.apply({owner: '[groups.sensors]\nread = ["/topic/news"]\n'})
    backend = mqtt(owner, version=5)
    assert backend.subscribe(f"{prefix}T/{owner}/secrets")
    backend.close()
    mqtt(owner, "sender").publish(f"T/{owner}/secrets", "kept")
    for clean in (False, True):
        with pytest.raises(Failed, match="the client id has a session"):
            mqtt(owner, "", "s1", ["sensors"], version=5, clean=clean)
    assert mqtt(owner, "", "a2", version=5).receive() == b"kept"


@standalone_only
@pytest.mark.parametrize("is_connected", [True, False])
def test_a_session_gets_nothing_from_a_share_that_has_been_withdrawn(mqtt, site, owner, guest, is_connected):
    site.region.apply({owner: f'[[share]]\nwith = ["{guest}"]\nread = ["/topic/prices"]\n'})
    host, visitor, prices = mqtt(owner), mqtt(guest, version=5), f"T/{owner}/prices"
    assert all(visitor.subscribe(it) for it in (prices, f"$share/g/{prices}", f"T/{guest}/own"))
    host.publish(prices, "shared")
    assert [visitor.receive(), visitor.receive()] == [b"shared"] * 2
    if not is_connected:
        visitor.leave()
    site.region.apply({owner: ""})
    host.publish(prices, "withdrawn")
    visitor = visitor if is_connected else mqtt(guest, version=5)
    visitor.publish(f"T/{guest}/own", "marker")
    assert visitor.receive() == b"marker"
    assert visitor.grant(prices) == NOT_AUTHORIZED


@standalone_only
def test_a_will_is_checked_again_when_it_is_sent(mqtt, site, owner, guest):
    share = '[[share]]\nwith = ["%s"]\nwrite = [%s]\n'
    site.region.apply({owner: share % (guest, '"/topic/lost", "/topic/kept"')})
    host = mqtt(owner)
    assert host.subscribe(f"T/{owner}/+")
    lost, kept = (mqtt(guest, it, will=(f"T/{owner}/{it}", it)) for it in ("lost", "kept"))
    site.region.apply({owner: share % (guest, '"/topic/kept"')})
    lost.drop()
    wait_until(lambda: was_denied(site, f"T/{owner}/lost"), what="the denial")
    kept.drop()
    assert host.receive() == b"kept"


@standalone_only
def test_retained_messages_and_wills_count_against_the_tenants_bytes(mqtt, site, owner, guest):
    site.region.apply({owner: SMALL, guest: SMALL})
    client = mqtt(owner, version=5, clean=True)
    # One that replaces another needs no further room.
    for topic in "aaab":
        client.publish(f"T/{owner}/{topic}", LARGE, retain=True)
    with pytest.raises(Failed, match="Quota exceeded"):
        client.publish(f"T/{owner}/c", LARGE, retain=True)
    with pytest.raises(Failed, match="Quota exceeded"):
        mqtt(owner, "will", version=5, will=(f"T/{owner}/w", LARGE))
    mqtt(guest, version=5, will=(f"T/{guest}/w", LARGE)).publish(f"T/{guest}/c", LARGE, retain=True)

    client.publish(f"T/{owner}/a", "", retain=True)
    holder = mqtt(owner, "will", version=5, will=(f"T/{owner}/w", LARGE))
    with pytest.raises(Failed, match="Quota exceeded"):
        client.publish(f"T/{owner}/c", LARGE, retain=True)
    holder.close()
    wait_until(lambda: site.broker.metric("broker_connections", tenant=owner) == 1, what="the will to be given up")
    client.publish(f"T/{owner}/c", LARGE, retain=True)


@standalone_only
def test_sessions_and_their_messages_count_against_the_tenant(mqtt, site, owner, guest):
    site.region.apply({owner: f"{SMALL}destinations = 1\nsubscriptions = 1"})
    away, topic = mqtt(owner, "away", version=5), f"T/{owner}/x"
    assert away.subscribe(topic)
    assert away.grant(f"{topic}/more") == QUOTA_EXCEEDED
    away.close()
    with pytest.raises(Failed, match="Quota exceeded"):
        mqtt(owner, "second", version=5)
    sender = mqtt(owner, version=5, clean=True)
    for _ in range(2):
        sender.publish(topic, LARGE)
    with pytest.raises(Failed, match="Quota exceeded"):
        sender.publish(topic, LARGE)
    assert all(mqtt(guest, it).subscribe(f"T/{guest}/x") for it in ("away", "second"))

    mqtt(owner, "away", version=5, clean=True)
    assert mqtt(owner, "second", version=5).subscribe(topic)
    sender.publish(topic, LARGE)


@standalone_only
def test_a_purge_takes_a_tenants_sessions_retained_messages_and_wills(mqtt, site, owner, guest):
    for tenant in (owner, guest):
        client = mqtt(tenant, version=5, will=Will(f"T/{tenant}/will", "will", retain=True))
        client.publish(f"T/{tenant}/state", "secret", retain=True)
        assert client.subscribe(f"T/{tenant}/x") and client.subscribe(f"$share/g/T/{tenant}/x")
    site.region.tenant("remove", owner, "--purge", "--yes")

    def held(tenant):
        return [
            site.broker.metric(f"broker_{it}", tenant=tenant) for it in ("destinations", "subscriptions", "held_bytes")
        ]

    wait_until(lambda: not any(held(owner)), what="the purge")
    assert all(held(guest)) and mqtt(guest, version=5).is_resumed
