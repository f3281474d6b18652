"""Tenant policy across a link between two brokers: ActiveMQ's bridge, and the uplink to either kind of broker."""

from types import SimpleNamespace

import pytest
from broker.wire import Wire

from harness.activemq import ActiveMQ, start_all
from harness.clients import Refused, denied, is_refused
from harness.processes import wait_until
from harness.world import World

LINKS = {
    "bridge": ("activemq", "activemq"),
    "uplink-to-activemq": ("standalone", "activemq"),
    "uplink-to-standalone": ("standalone", "standalone"),
}
# Each test has an owner of its own. The link carries these and the tenant `guest`, but not `uncarried`.
OWNERS = ("replying", "publishing", "hosting", "suspended", "purged", "limited", "asking", "answering", "wide")
POLICY = """
[groups.clerks]
read = ["/queue/ledger"]

[[share]]
with = ["guest", "uncarried"]
read = ["/topic/prices"]
write = ["/queue/requests", "/queue/up.shared", "/queue/down.shared"]
"""
INBOX = "/queue/T.guest.east_a1"


@pytest.fixture(scope="module", params=[pytest.param(it, marks=pytest.mark.xdist_group(it)) for it in LINKS])
def link(request, tmp_path_factory):
    """Requests go from `near` to `far`. Prices and answers come back. So do `up.>` and `down.>` of any tenant."""
    with World(tmp_path_factory.mktemp(request.param)) as world:
        region, settings = world.region(), {"bridge_tenants": f"east=guest,{','.join(OWNERS)};east/narrow=answering"}
        near, far = (getattr(world, it)(region, settings, name) for it, name in zip(LINKS[request.param], "ab"))
        if request.param == "bridge":
            near.bridge_to(far, duplex="true")
        else:
            # Only the far end narrows the tenants, so the uplink's `T.*.` patterns cannot be spelt out.
            near.settings = {}
            outbound = [*(f"/queue/T.{it}.requests" for it in OWNERS), "/queue/T.*.up.>", "/topic/T.*.up.>"]
            inbound = [INBOX, "/topic/T.publishing.prices", "/topic/T.*.down.>", "/queue/T.*.down.>"]
            near.uplink_to(far.stomp_port, outbound=outbound, inbound=inbound)
        start_all(far)
        near.start()
        region.apply(dict.fromkeys(OWNERS, POLICY))
        yield SimpleNamespace(region=region, near=near, far=far, identities={})


def identity(link, tenant, agent="a1", groups=()):
    if (tenant, agent) not in link.identities:
        link.identities[tenant, agent] = link.region.enroll(tenant, agent, groups)
    return link.identities[tenant, agent]


@pytest.fixture
def join(world, link):
    return lambda broker, *who: world.closing(Wire(broker, identity(link, *who)))


@pytest.fixture(params=["up", "down"])
def way(request, world, link):
    """The two ends of a request, and `client`, which connects over either protocol."""

    def client(broker, tenant, protocol="stomp", **options):
        return getattr(world, protocol)(broker, identity(link, tenant), **options)

    start, end = (link.near, link.far) if request.param == "up" else (link.far, link.near)
    return SimpleNamespace(name=request.param, start=start, end=end, client=client)


def test_a_guests_request_crosses_and_is_answered_while_the_share_lasts(link, join):
    visitor, host, requests = join(link.near, "guest"), join(link.far, "replying"), "/queue/T.replying.requests"
    with pytest.raises(Refused, match="DENY WRITE"):
        join(link.near, "publishing").send(requests, "intruder")
    with pytest.raises(Refused, match="DENY WRITE"):
        host.send(INBOX, "unasked")
    host.subscribe(requests)
    visitor.subscribe(INBOX)
    visitor.send(requests, "question", persistent=True, **{"reply-to": INBOX})
    question = host.receive()
    assert (question.stamps, question.headers["reply-to"]) == (("guest|east|a1", "replying"), INBOX)
    with pytest.raises(Refused, match="DENY WRITE"):
        join(link.far, "replying", "clerk", ["clerks"]).send(INBOX, "intruder")
    host.send(INBOX, "answer", persistent=True)
    answer = visitor.receive()
    assert (answer.text, answer.stamps) == ("answer", ("replying|east|a1", "guest"))

    link.region.apply({"replying": ""})
    for client, destination in [(visitor, requests), (host, INBOX)]:
        with pytest.raises(Refused, match="DENY WRITE"):
            client.send(destination, "too late")


def test_a_link_that_carries_only_the_owner_brings_a_request_and_takes_no_answer(link, join):
    host, inbox = join(link.far, "hosting"), "/queue/T.uncarried.east_a1"
    host.subscribe("/queue/T.hosting.requests")
    join(link.near, "uncarried").send("/queue/T.hosting.requests", "question", persistent=True, **{"reply-to": inbox})
    question = host.receive()
    assert question.stamps == ("uncarried|east|a1", "hosting")
    assert question.headers["reply-to"] == "/queue/ActiveMQ.NoReplyAcrossBridge"
    with pytest.raises(Refused, match="DENY WRITE"):
        host.send(inbox, "answer")


def test_a_shared_topic_crosses_until_the_share_is_withdrawn(link, join):
    host, prices = join(link.far, "publishing"), "/topic/T.publishing.prices"
    visitor, own = join(link.near, "uncarried"), join(link.near, "publishing")
    with pytest.raises(Refused, match="DENY READ"):
        join(link.near, "publishing", "clerk", ["clerks"]).subscribe(prices)
    visitor.subscribe(prices)
    first = wait_until(lambda: host.send(prices, "early", persistent=True) or visitor.poll(0.1), what="the link")
    assert first.stamps == ("publishing|east|a1", "publishing")
    own.subscribe(prices)

    link.region.apply({"publishing": ""})
    with pytest.raises(Refused, match="DENY READ"):
        while visitor.receive().text == "early":
            pass
    wait_until(lambda: host.send(prices, "late", persistent=True) or getattr(own.poll(0.1), "text", "") == "late")
    visitor.subscribe("/topic/T.uncarried.x")
    visitor.send("/topic/T.uncarried.x", "marker")
    assert visitor.receive().text == "marker"


def test_a_suspension_closes_the_tenant_at_both_ends_and_its_messages_still_arrive(link, join):
    clients, requests = [join(it, "suspended") for it in (link.near, link.far)], "/queue/T.suspended.requests"
    link.region.tenant("suspend", "suspended")
    for client, broker in zip(clients, (link.near, link.far)):
        client.last_words()
        with pytest.raises(Refused, match="suspended"):
            join(broker, "suspended")
    join(link.near, "guest").send(requests, "meanwhile", persistent=True)
    link.region.tenant("resume", "suspended")
    host = join(link.far, "suspended")
    host.subscribe(requests)
    assert host.receive().text == "meanwhile"


def test_a_purge_clears_both_ends_and_the_link_goes_on(link, join):
    for broker in (link.near, link.far):
        join(broker, "purged").send("/queue/T.purged.kept", "earlier", persistent=True)
    link.region.tenant("remove", "purged", "--purge", "--yes")
    link.region.apply({"purged": ""})
    for broker in (link.near, link.far):
        client = join(broker, "purged", "b1")
        assert client.rest_of("/queue/T.purged.kept") == []
        client.disconnect()
    host = join(link.far, "purged", "b1")
    host.subscribe("/queue/T.purged.requests")
    join(link.near, "purged", "b1").send("/queue/T.purged.requests", "later", persistent=True)
    assert host.receive().text == "later"


def test_each_end_counts_a_tenants_limit_for_itself_and_the_link_is_not_counted(link, join):
    link.region.apply({"limited": "[limits]\nconnections = 1\nsubscriptions = 1"})
    sender, host = join(link.near, "limited"), join(link.far, "limited")
    for broker in (link.near, link.far):
        with pytest.raises(Refused, match="connections=1"):
            join(broker, "limited")
    host.subscribe("/queue/T.limited.requests")
    sender.send("/queue/T.limited.requests", "through", persistent=True)
    assert host.receive().text == "through"


@pytest.mark.parametrize("protocol", ["stomp", "jms"])
def test_a_temporary_destination_takes_replies_for_as_long_as_its_connection_lives(way, protocol, name):
    requester, responder = (way.client(it, "asking", protocol) for it in (way.start, way.end))
    requests, asked = f"/queue/T.asking.{way.name}.{name}", []
    responder.subscribe(requests)
    for temporary in (requester.temporary_topic(), requester.temporary_queue()):
        requester.send(requests, "question", reply_to=temporary)
        asked.append(responder.receive().headers["reply-to"])
        for text, persistent in [("first", False), ("second", True)]:
            responder.send(asked[-1], text, persistent=persistent)
            answer = requester.receive()
            assert (answer.text, answer.headers["destination"]) == (text, temporary)
            assert answer.stamps == ("asking|east|a1", "asking")

    # The answer has a temporary destination of its own, and the conversation goes on.
    responder.send(asked[-1], "and you?", reply_to=responder.temporary_queue())
    asked_back = requester.receive().headers["reply-to"]
    requester.send(asked_back, "fine")
    assert responder.receive().text == "fine"

    requester.close()
    for reply_to in asked:
        wait_until(lambda it=reply_to: is_refused(responder, it), what="the removal")
    responder.close()
    latecomer = way.client(way.start, "asking")
    wait_until(lambda: is_refused(latecomer, asked_back), what="the removal")
    for broker in (way.start, way.end):
        if isinstance(broker, ActiveMQ):
            wait_until(lambda it=broker: not it.stand_ins(), what="the removal")
    assert latecomer.rest_of("/queue/T.asking.temporary.DLQ") == []


def test_no_other_tenant_or_link_can_use_a_temporary_destination_that_has_crossed(world, link, way, name):
    requester, responder = (way.client(it, "asking") for it in (way.start, way.end))
    requests = f"/queue/T.asking.{way.name}.{name}"
    responder.subscribe(requests)
    requester.send(requests, "question", reply_to=requester.temporary_queue())
    reply_to = responder.receive().headers["reply-to"]
    responder.send(reply_to, "answer")
    assert requester.receive().text == "answer"

    for broker in (way.start, way.end):
        stranger = way.client(broker, "answering")
        denied(stranger, write=[reply_to], read=[reply_to])
        with pytest.raises(Refused, match="DENY WRITE"):
            stranger.send("/queue/T.answering.x", "bait", reply_to=reply_to)
        denied(way.client(broker, "asking"), read=[reply_to])
        # Another link cannot take the replies, although it carries the tenant.
        with pytest.raises(Refused, match="behind another link"):
            world.stomp(broker, identity(link, "_broker", "second")).subscribe(reply_to)
    narrow = world.stomp(link.far, identity(link, "_broker", "narrow"))
    with pytest.raises(Refused, match="does not carry"):
        narrow.subscribe(reply_to)
    with pytest.raises(Refused, match="does not carry"):
        narrow.request("SUBSCRIBE", {"destination": reply_to, "id": "watch", "browser": "true"})
    narrow.send(reply_to, "intruder", headers={"cresco_tenant": "asking"})
    if isinstance(way.end, ActiveMQ):
        connection_id = reply_to.removeprefix("/remote-temp-queue/").rpartition(":")[0] or "tenantry|asking|east|a1|x"
        with pytest.raises(Refused, match="DENY WRITE"):
            way.client(way.end, "answering", "jms", connection_id=connection_id).temporary_queue()
    responder.send(reply_to, "marker")
    assert requester.receive().text == "marker"


def test_only_its_tenant_hears_of_a_temporary_destination_that_has_crossed(world, link, join, name):
    if not isinstance(link.far, ActiveMQ):
        pytest.skip("the standalone broker has no advisories")
    watchers = [("asking",), ("answering",), ("_broker", "narrow")]
    own, *others = (world.jms(link.far, identity(link, *it)) for it in watchers)
    for client in (own, *others):
        for topic in ("TempQueue", "Consumer.Queue.>"):
            client.subscribe(f"/topic/ActiveMQ.Advisory.{topic}")
    own.subscribe(f"/queue/T.asking.up.{name}")
    join(link.near, "asking").send(f"/queue/T.asking.up.{name}", "question", **{"reply-to": "/temp-queue/r"})
    own.receive_through("Consumer.Queue.tenantry|asking|")
    others[0].subscribe(f"/queue/T.answering.{name}")
    for client in others:
        for advisory in client.receive_through(f"T.answering.{name}"):
            assert "tenantry|" not in advisory.text + str(advisory.headers)
            assert "Temp" not in advisory.headers["destination"]


def test_a_guests_temporary_destination_is_answered_only_if_the_link_carries_the_guest(way):
    host, requests = way.client(way.end, "answering", "jms"), f"/queue/T.answering.{way.name}.shared"
    host.subscribe(requests)
    visitor, uncarried = (way.client(way.start, it, "jms") for it in ("guest", "uncarried"))
    visitor.send(requests, "question", reply_to=visitor.temporary_queue())
    reply_to = host.receive().headers["reply-to"]
    denied(way.client(way.end, "asking"), write=[reply_to])
    host.send(reply_to, "answer")
    assert visitor.receive().stamps == ("answering|east|a1", "guest")

    uncarried.send(requests, "question", reply_to=uncarried.temporary_queue())
    with pytest.raises(Refused, match="does not carry its tenant"):
        host.send(host.receive().headers["reply-to"], "answer")


def test_a_pattern_for_every_tenant_takes_those_that_are_carried_and_leaves_the_others(way, name):
    def at(broker):
        return {tenant: way.client(broker, tenant) for tenant in ("uncarried", "wide", "guest")}

    senders, readers = at(way.start), at(way.end)
    for tenant, reader in readers.items():
        reader.subscribe(f"/topic/T.{tenant}.{way.name}.{name}")
        reader.subscribe(f"/queue/T.{tenant}.{way.name}.{name}")
    # A queue's message waits for the link, and shows that the demand for the topic has crossed too.
    for kind in ("queue", "topic"):
        for tenant, sender in senders.items():
            sender.send(f"/{kind}/T.{tenant}.{way.name}.{name}", kind, persistent=True)
        for tenant in ("wide", "guest"):
            message = readers[tenant].receive()
            assert (message.text, message.stamps) == (kind, (f"{tenant}|east|a1", tenant))
    stayed = f"/queue/T.uncarried.{way.name}.{name}"
    assert [it.text for it in senders["uncarried"].rest_of(stayed)] == ["queue"]
    readers["uncarried"].send(stayed, "marker")
    assert readers["uncarried"].receive().text == "marker"
