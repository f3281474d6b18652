"""Names that the settings give a meaning: `legacy_destinations`, and the inboxes of the region `order`."""

import pytest

from harness.clients import Refused

pytestmark = pytest.mark.setup("named")


@pytest.mark.parametrize("destination", ["/queue/orders", "/topic/orders", "/queue/billing", "/topic/billing.eu.x"])
def test_a_legacy_name_is_its_tenants_alone(connect, destination):
    acme, globex = connect("acme"), connect("globex")
    with pytest.raises(Refused, match="DENY READ"):
        globex.subscribe(destination)
    acme.subscribe(destination)
    with pytest.raises(Refused, match="DENY WRITE"):
        globex.send(destination, "intruder")
    acme.send(destination, "own")
    message = acme.receive()
    assert (message.text, message.stamps) == ("own", ("acme|east|a1", "acme"))


def test_a_legacy_name_covers_no_more_than_it_says(connect, name):
    acme = connect("acme")
    for beside in ("orders.eu", "orders2", "billing2.x", "orders.>", "*.eu"):
        with pytest.raises(Refused, match="DENY READ"):
            acme.subscribe(f"/queue/{beside}")
    acme.subscribe(f"/queue/billing.{name}.>")


def test_the_dead_letters_of_a_legacy_name_are_its_tenants(connect):
    acme, reader = connect("acme"), connect("acme", "a2")
    with pytest.raises(Refused, match="DENY READ"):
        connect("globex").subscribe("/queue/orders.DLQ")
    acme.subscribe("/queue/orders", reject=True)
    reader.subscribe("/queue/orders.DLQ")
    acme.send("/queue/orders", "poison", persistent=True)
    assert reader.receive().text == "poison"


@pytest.mark.parametrize("sender", ["acme", "cresco-system"])
def test_a_legacy_virtual_topic_feeds_only_its_own_tenants_queues(connect, sender):
    acme, globex = connect("acme"), connect("globex")
    acme.subscribe("/queue/Consumer.A.VirtualTopic.x")
    globex.subscribe("/queue/Consumer.B.VirtualTopic.x")
    connect(sender).send("/topic/VirtualTopic.x", "acme's", persistent=True)
    message = acme.receive()
    assert (message.text, message.stamps) == ("acme's", (f"{sender}|east|a1", "acme"))
    globex.send("/queue/Consumer.B.VirtualTopic.x", "marker", persistent=True)
    assert globex.receive().text == "marker"


def test_a_virtual_topic_of_no_tenant_feeds_no_tenants_queue(connect, name):
    acme, root = connect("acme"), connect("cresco-system")
    acme.subscribe(f"/queue/Consumer.A.VirtualTopic.{name}")
    root.subscribe(f"/queue/Consumer.C.VirtualTopic.{name}")
    root.send(f"/topic/VirtualTopic.{name}", "for superusers", persistent=True)
    assert root.receive().text == "for superusers"
    acme.send(f"/queue/Consumer.A.VirtualTopic.{name}", "marker", persistent=True)
    assert acme.receive().text == "marker"


def test_a_queue_that_is_named_like_an_inbox_is_refused_with_the_clash(connect):
    acme = connect("acme")
    with pytest.raises(Refused, match="'order' is a region, so this names its agent 'events'"):
        acme.subscribe("/queue/T.acme.order_events")
    for unlike in ("/topic/T.acme.order_events", "/queue/T.acme.orders_events", "/queue/T.acme.shop.order_events"):
        acme.subscribe(unlike)
