"""Tenant policy across a link between two brokers: ActiveMQ's bridge, and the uplink to either kind of broker."""

from types import SimpleNamespace

import pytest
from broker.wire import Wire

from harness.activemq import start_all
from harness.clients import Refused
from harness.processes import wait_until
from harness.world import World

LINKS = {
    "bridge": ("activemq", "activemq"),
    "uplink-to-activemq": ("standalone", "activemq"),
    "uplink-to-standalone": ("standalone", "standalone"),
}
# Each test has an owner of its own. The link carries these and the tenant `guest`, but not `uncarried`.
OWNERS = ("replying", "publishing", "hosting", "suspended", "purged", "limited")
POLICY = """
[groups.clerks]
read = ["/queue/ledger"]

[[share]]
with = ["guest", "uncarried"]
read = ["/topic/prices"]
write = ["/queue/requests"]
"""
INBOX = "/queue/T.guest.east_a1"


@pytest.fixture(scope="module", params=[pytest.param(it, marks=pytest.mark.xdist_group(it)) for it in LINKS])
def link(request, tmp_path_factory):
    """Requests go from `near` to `far`. Prices and answers come back."""
    with World(tmp_path_factory.mktemp(request.param)) as world:
        region, settings = world.region(), {"bridge_tenants": f"east=guest,{','.join(OWNERS)}"}
        near, far = (getattr(world, it)(region, settings, name) for it, name in zip(LINKS[request.param], "ab"))
        if request.param == "bridge":
            near.bridge_to(far, duplex="true")
        else:
            outbound = [f"/queue/T.{it}.requests" for it in OWNERS]
            near.uplink_to(far.stomp_port, outbound=outbound, inbound=[INBOX, "/topic/T.publishing.prices"])
        start_all(far)
        near.start()
        region.apply(dict.fromkeys(OWNERS, POLICY))
        yield SimpleNamespace(region=region, near=near, far=far, identities={})


@pytest.fixture
def join(world, link):
    def join(broker, tenant, agent="a1", groups=()):
        if (tenant, agent) not in link.identities:
            link.identities[tenant, agent] = link.region.enroll(tenant, agent, groups)
        return world.closing(Wire(broker, link.identities[tenant, agent]))

    return join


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
