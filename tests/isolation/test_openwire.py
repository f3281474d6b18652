"""OpenWire lets a client name ids and send commands that the JMS API hides."""

import random
import re

import pytest

from harness.clients import Refused

pytestmark = pytest.mark.only("jms")


def assert_undisturbed(victim, destination):
    victim.send(destination, "marker")
    assert victim.receive().text == "marker"


def test_ids_must_be_the_connections_own(site, connect, name):
    victim, globex = connect("acme"), connect("globex")
    victim.subscribe(f"/queue/T.acme.{name}")
    own, foreign = {"destination": f"/queue/T.globex.{name}"}, {"as": victim.connection_id}
    for command in ["session", "consumer", "producer", "message", "transaction"]:
        globex.probe(command, **own)
    # ActiveMQ 6.3 stops a foreign session or transaction itself, before any plugin sees it.
    for command in ["message"] if site.broker.version == "6.3.3" else ["message", "session", "transaction"]:
        with pytest.raises(Refused, match="DENY WRITE .* the id belongs to another connection"):
            globex.probe(command, **own, **foreign)
    # Had the foreign session been added, ActiveMQ would accept these two.
    for command in ["consumer", "producer"]:
        with pytest.raises(Refused, match="had not been registered|the id belongs to another connection"):
            globex.probe(command, **own, **foreign)
    assert_undisturbed(victim, f"/queue/T.acme.{name}")


def test_another_clients_consumer_cannot_be_steered(site, connect, name):
    victim, globex = connect("acme"), connect("globex")
    destination = f"/queue/T.acme.{name}"
    victim.subscribe(destination)
    aim = {"destination": destination, "as": victim.connection_id}
    # ActiveMQ before 6.3 passes a stall to the plugin, which ignores it.
    is_refused = site.broker.version in ("6.3.3", "standalone")
    if not is_refused:
        globex.probe("stall", **aim)
    for command in ("pull", "notification", *["stall"] * is_refused):
        with pytest.raises(Refused, match="SecurityException|had not been registered"):
            globex.probe(command, **aim)
    assert_undisturbed(victim, destination)
    victim.probe("stall", **aim)
    victim.send(destination, "held")
    assert victim.call("browse", destination=destination) >= 1 and victim.poll(0) is None


@pytest.mark.only("activemq-6")
def test_steering_ones_own_consumer_creates_no_other_destination(site, connect, name):
    globex, own, other = connect("globex"), f"T.globex.{name}", f"ActiveMQ.Advisory.{name}"
    globex.subscribe(f"/topic/{own}")
    globex.probe("stall", destination=f"/topic/{other}")
    assert site.broker.queue(own, "ConsumerCount", kind="Topic") == 1
    with pytest.raises(Refused, match="InstanceNotFound"):
        site.broker.queue(other, "ConsumerCount", kind="Topic")


def test_a_connection_id_passes_only_within_one_identity(kind, connect, name):
    victim = connect("acme")
    victim.subscribe(f"/queue/T.acme.{name}")
    with pytest.raises(Refused, match="connection id is in use"):
        connect("acme", "a2", connection_id=victim.connection_id)
    if kind == "standalone":
        # Each tenant has its own connection ids there, and so its own names for temporary destinations.
        temporary, globex = victim.temporary_queue(), connect("globex", connection_id=victim.connection_id)
        assert globex.temporary_queue() == temporary
        assert_undisturbed(globex, temporary)
        assert_undisturbed(victim, temporary)
    else:
        with pytest.raises(Refused, match="connection id is in use"):
            connect("globex", connection_id=victim.connection_id)
    assert_undisturbed(victim, f"/queue/T.acme.{name}")
    successor = connect("acme", connection_id=victim.connection_id)
    assert victim.wait_closed(30)
    successor.subscribe(f"/queue/T.acme.{name}.next")
    assert_undisturbed(successor, f"/queue/T.acme.{name}.next")


def test_creating_and_deleting_follow_the_policy(site, connect, name):
    acme, peer, globex = connect("acme", name), connect("acme"), connect("globex")
    inbox = site.identity("acme", name).inbox
    peer.probe("create", destination=inbox)
    peer.send(inbox, "kept")
    with pytest.raises(Refused, match="DENY WRITE"):
        globex.probe("create", destination=f"/queue/T.acme.{name}")
    for stranger in (globex, peer):
        with pytest.raises(Refused, match="DENY READ"):
            stranger.probe("delete", destination=inbox)
        with pytest.raises(Refused, match="DENY READ"):
            stranger.call("browse", destination=inbox)
    assert acme.call("browse", destination=inbox) == 1
    acme.probe("delete", destination=inbox)
    assert acme.call("browse", destination=inbox) == 0


def test_a_temporary_queue_is_guarded_from_raw_commands(connect):
    acme, globex = connect("acme"), connect("globex")
    temporary = acme.temporary_queue()
    globex.probe("session")
    disguised = "/remote-temp-queue/queue://T.acme.x,queue://T.acme.y"
    for command, destination in [
        ("message", temporary),
        ("consumer", temporary),
        ("delete", temporary),
        ("create", temporary + "0"),
        ("consumer", "/remote-temp-queue/>"),
        ("message", disguised),
    ]:
        with pytest.raises(Refused, match="DENY"):
            globex.probe(command, destination=destination)
    assert_undisturbed(acme, temporary)


def test_another_tenants_durable_subscription_cannot_be_removed(connect, name):
    acme = connect("acme", client_id=name)
    topic = f"/topic/T.acme.{name}"
    acme.subscribe(topic, durable="d")
    acme.call("cancel", destination=topic)
    acme.send(topic, "kept", persistent=True)
    with pytest.raises(Refused, match="[Nn]o durable subscription"):
        connect("globex").probe("unsubscribe", client_id=f"acme|{name}", name="d")
    acme.subscribe(topic, durable="d")
    assert acme.receive().text == "kept"
    acme.call("cancel", destination=topic)
    acme.call("unsubscribe", name="d")


def test_xa_is_for_superusers_and_local_transactions_for_all(kind, connect, name):
    acme, root = connect("acme", transacted=True), connect("cresco-system")
    for command in ("xa", "recover"):
        with pytest.raises(Refused, match="use a local transaction"):
            acme.probe(command)
        if kind == "standalone":
            with pytest.raises(Refused, match="this broker has no XA transactions"):
                root.probe(command)
        else:
            root.probe(command)
    acme.subscribe(f"/queue/T.acme.{name}")
    acme.send(f"/queue/T.acme.{name}", "committed", persistent=True)
    acme.call("commit")
    assert acme.receive().text == "committed"


def test_a_client_that_claims_to_be_a_broker_is_closed(site, connect, name):
    liar, honest = connect("acme", name), connect("acme")
    liar.probe("broker")
    assert liar.wait_closed(30)
    site.broker.wait_for_log("only a broker's certificate makes a bridge")
    honest.subscribe(f"/queue/T.acme.{name}")
    assert_undisturbed(honest, f"/queue/T.acme.{name}")


def test_no_name_carries_a_message_between_tenants(connect, name):
    """Seeded. ActiveMQ itself parses and matches the names, with consumers attached both before and after."""
    pieces = [
        "T.acme.",
        "T.globex.",
        "T.*.",
        "T.",
        ",",
        ",topic://",
        " ",
        "?a=",
        "*",
        ">",
        ".>",
        ".",
        ".a",
        ".a",
        ".*",
        name,
    ]
    choose = random.Random(2).choices
    names = [
        f"/{type_}/{start}{''.join(choose(pieces, k=length))}"
        for type_ in ("queue", "topic")
        for start in ("", f"T.acme.{name}", f"T.globex.{name}")
        for length in (1, 1, 2, 2, 3, 4) * 6
    ]
    # ActiveMQ drops a connection that names an empty destination.
    names = [it for it in names if not re.search(r"(/|,) *(,|\?|$)", it)]
    clients = {tenant: connect(tenant) for tenant in ("acme", "globex")}
    allowed = {}
    for step in ("subscribe", "send", "subscribe", "send"):
        for tenant, client in clients.items():
            for destination in names:
                try:
                    client.send(destination, tenant) if step == "send" else client.subscribe(destination)
                except Refused:
                    continue
                assert allowed.setdefault(destination, tenant) == tenant
    for tenant, client in clients.items():
        client.subscribe(f"/queue/T.{tenant}.{name}-end")
        client.send(f"/queue/T.{tenant}.{name}-end", "marker")
        received = client.receive_through("marker")
        assert len(received) > 5
        assert {message.stamps for message in received} == {(f"{tenant}|east|a1", tenant)}


@pytest.mark.parametrize("prefix", ["activemq.Scheduler.Management", "ActiveMQ.Statistics.Subscription", "T.acme.x"])
def test_a_temporary_name_cannot_pose_as_the_brokers_or_another_tenants(connect, name, prefix):
    with pytest.raises(Refused, match="DENY WRITE"):
        connect("globex", connection_id=f"{prefix}-{name}").temporary_queue()
    own = connect("globex", connection_id=f"my.app-{name}")
    assert_undisturbed(own, own.temporary_queue())


def test_an_offline_durable_is_not_mistaken_for_a_later_consumer_with_its_id(connect, name):
    topic = f"/topic/T.acme.{name}"
    acme = connect("acme", client_id=name)
    acme.subscribe(topic, durable="d")
    acme.close()
    connect("acme").send(topic, "kept")
    globex = connect("globex", connection_id=acme.connection_id)
    globex.subscribe(f"/topic/T.globex.{name}")
    assert_undisturbed(globex, f"/topic/T.globex.{name}")
    globex.close()
    acme = connect("acme", client_id=name)
    acme.subscribe(topic, durable="d")
    assert acme.receive().text == "kept"


@pytest.mark.only("standalone")
def test_no_other_agent_can_make_an_ended_connections_temporary_queue_again(connect):
    victim = connect("acme")
    temporary = victim.temporary_queue()
    victim.close()
    with pytest.raises(Refused, match="connection id is in use"):
        connect("acme", "a2", connection_id=victim.connection_id)
    assert connect("acme", connection_id=victim.connection_id).temporary_queue() == temporary


@pytest.mark.only("activemq")
def test_the_connection_id_of_offline_durables_is_not_given_out(connect):
    with pytest.raises(Refused, match="connection id is in use"):
        connect("globex", connection_id="OFFLINE")
