"""Groups narrow what an agent may do within its tenant. The token fixes them, and the policy gives their rights."""

import pytest

from harness.clients import Refused, denied

POLICY = """
[groups.sensors]
write = ["/topic/readings.{agent}.>"]
read = ["/queue/commands.{agent}"]

[groups.viewers]
read = ["/topic/readings.>", "/queue/Consumer.*.>", "/queue/*.DLQ"]

[groups.default]
read = ["/topic/news"]
"""


@pytest.fixture
def tenant(site):
    """A tenant that has the policy above, and that these tests share."""
    if "grouped" not in site.region.tenant("list", wait=False):
        site.region.apply({"grouped": POLICY})
    return "grouped"


def test_an_agent_has_its_groups_rights_for_its_own_name_and_no_more(connect, tenant, name):
    sensor, viewer = connect(tenant, name, ["sensors"]), connect(tenant, "viewer", ["viewers"])
    readings, commands = f"/topic/T.{tenant}.readings", f"/queue/T.{tenant}.commands"
    viewer.subscribe(f"{readings}.>")
    others = [f"{readings}.other.t", f"{readings}.{name}2.t", f"{readings}.{name}.t,{readings}.other.t"]
    denied(sensor, write=[*others, f"{commands}.{name}"], read=[f"{commands}.other", f"{commands}.*", f"{readings}.>"])
    denied(viewer, write=[f"{readings}.viewer.t"], read=[f"/topic/T.{tenant}.>", f"/queue/T.{tenant}.readings.x"])
    sensor.send(f"{readings}.{name}.t", "20")
    message = viewer.receive()
    assert (message.text, message.stamps) == ("20", (f"{tenant}|east|{name}", tenant))
    sensor.subscribe(f"{commands}.{name}")
    connect("cresco-system").send(f"{commands}.{name}", "restart")
    assert sensor.receive().text == "restart"


def test_an_agent_has_the_union_of_its_groups_and_not_the_default(connect, tenant, name):
    both, ungrouped = connect(tenant, name, ["sensors", "viewers"]), connect(tenant)
    reading, news = f"/topic/T.{tenant}.readings.{name}", f"/topic/T.{tenant}.news"
    both.subscribe(reading)
    both.send(reading, "own")
    assert both.receive().text == "own"
    denied(both, read=[news])
    denied(ungrouped, write=[news], read=[reading])
    ungrouped.subscribe(news)


@pytest.mark.parametrize("has_policy", [True, False])
def test_a_group_that_no_policy_defines_has_only_its_inbox_and_temporary_queues(
    site, connect, tenant, name, has_policy
):
    tenant = tenant if has_policy else name
    client, inbox = connect(tenant, name, ["unknown"]), site.identity(tenant, name, ["unknown"]).inbox
    elsewhere = [f"/topic/T.{tenant}.news", f"/queue/T.{tenant}.east_a1"]
    denied(client, write=elsewhere, read=elsewhere)
    client.subscribe(inbox)
    for own in (inbox, client.temporary_queue()):
        client.send(own, "own")
        assert client.receive().text == "own"


def test_a_reply_to_needs_a_right_too(connect, tenant, name):
    sensor, reading = connect(tenant, name, ["sensors"]), f"/topic/T.{tenant}.readings.{name}"
    with pytest.raises(Refused, match="DENY WRITE"):
        sensor.send(reading, "misdirected", reply_to=f"/queue/T.{tenant}.commands.other")
    sensor.send(reading, "request", reply_to=sensor.temporary_queue())


def test_a_copy_is_no_way_around_a_right(connect, tenant, name):
    """The viewers' wildcards match these queues, whose messages come from names that they may not read."""
    viewer, root = connect(tenant, "viewer", ["viewers"]), connect("cresco-system")
    copies = f"/queue/T.{tenant}.Consumer.A.VirtualTopic.{name}"
    denied(viewer, read=[copies])
    root.send(copies, "withheld", persistent=True)
    viewer.subscribe(f"/queue/T.{tenant}.Consumer.A.>")
    root.send(f"/queue/T.{tenant}.Consumer.A.{name}", "marker", persistent=True)
    assert viewer.receive().text == "marker"
    assert [it.text for it in root.rest_of(copies)] == ["withheld"]
    # This right spells out that it is for dead letters.
    viewer.subscribe(f"/queue/T.{tenant}.{name}.DLQ")


@pytest.mark.only("stomp")
def test_one_group_cannot_take_or_remove_anothers_durable_subscription(wire, tenant, name):
    reading, durable = f"/topic/T.{tenant}.readings.{name}", {"activemq.subscriptionName": "d"}

    def take_turn(agent, groups=()):
        return wire(tenant, agent, groups, **{"client-id": name})

    viewer = take_turn("viewer", ["viewers"])
    viewer.subscribe(reading, durable)
    viewer.disconnect()
    wire(tenant, name, ["sensors"]).send(reading, "kept", persistent=True)
    other = take_turn("a1")
    with pytest.raises(Refused, match="DENY READ"):
        other.subscribe(f"/topic/T.{tenant}.news", durable)
    with pytest.raises(Refused, match="DENY READ"):
        other.request("UNSUBSCRIBE", {"id": "none", **durable})
    other.disconnect()
    viewer = take_turn("viewer", ["viewers"])
    viewer.subscribe(reading, durable)
    assert viewer.receive().text == "kept"


def test_a_tenant_can_switch_inboxes_off(site, connect, owner):
    client, bystander, queue = connect(owner), connect("acme"), f"/queue/T.{owner}.east_events"
    client.send(queue, "event", persistent=True)
    with pytest.raises(Refused, match="inboxes = false"):
        client.subscribe(queue)
    site.region.apply({owner: "inboxes = false"})
    client.subscribe(f"/queue/T.{owner}.>")
    assert client.receive().text == "event"
    denied(bystander, read=["/queue/T.acme.east_events", "/queue/T.acme.>"])
