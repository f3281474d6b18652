"""The copies that ActiveMQ makes of a message: who reads each one, whose stamp it has, and whom it is charged to."""

import functools
from types import SimpleNamespace

import pytest

from harness.activemq import DEBIAN
from harness.clients import Refused
from harness.mqtt import Mqtt
from harness.processes import wait_until

SETTINGS = {
    "legacy_destinations": "acme=VirtualTopic.x,VirtualTopic.kept,Consumer.A.>,VirtualTopic.Mirror.T.acme.seen;"
    "globex=Consumer.B.>,VirtualTopic.Mirror.T.acme.unseen",
    "tenant_namespacing": "false",
    "broker_shared_destinations": "news,orders",
    "tenant_max_bytes": 200_000,
}
INTERCEPTORS = """<destinationInterceptors>
  <virtualDestinationInterceptor><virtualDestinations>
    <virtualTopic name="VirtualTopic.&gt;"/>
    <compositeQueue name="T.acme.announce"><forwardTo><topic physicalName="news"/></forwardTo></compositeQueue>
    <compositeQueue name="T.acme.parallel" concurrentSend="true">
      <forwardTo><queue physicalName="@archive.one"/><queue physicalName="@archive.two"/></forwardTo>
    </compositeQueue>
    <compositeQueue name="T.acme.astray"><forwardTo><queue physicalName="T.globex.astray"/></forwardTo></compositeQueue>
    <compositeTopic name="orders"><forwardTo><queue physicalName="T.initech.orders"/></forwardTo></compositeTopic>
  </virtualDestinations></virtualDestinationInterceptor>
  <mirroredQueue/>
</destinationInterceptors>"""
LARGE = "x" * 40_000
ACME = ("acme|east|a1", "acme")
VERSIONS = [pytest.param(it, marks=pytest.mark.xdist_group(f"copies-{it}")) for it in ("6.2.7", "6.3.3", DEBIAN)]


@pytest.fixture(scope="module")
def region(module_world):
    return module_world.region()


@pytest.fixture(scope="module")
def identity(region):
    return functools.cache(lambda tenant: region.enroll(tenant, "a1"))


@pytest.fixture(scope="module", params=VERSIONS)
def broker(request, module_world, region):
    listeners = ("ssl", "stomp+ssl", *(() if request.param == DEBIAN else ("mqtt+ssl",)))
    broker = module_world.activemq(
        region, SETTINGS, f"mq-{request.param[:3].replace('.', '')}", version=request.param, listeners=listeners
    )
    broker.attributes["schedulerSupport"] = "true"
    broker.extra = INTERCEPTORS
    yield broker.start()
    broker.kill()


@pytest.fixture
def connect(world, broker, identity):
    return SimpleNamespace(
        jms=lambda tenant, **options: world.jms(broker, identity(tenant), **options),
        stomp=lambda tenant, **options: world.stomp(broker, identity(tenant), **options),
    )


def assert_gets_nothing_before_a_marker(client, destination):
    client.send(destination, "marker")
    assert client.receive().text == "marker"


def accepted_before_the_limit(send):
    for count in range(20):
        try:
            send()
        except Refused as refusal:
            assert "tenant_max_bytes=200000" in str(refusal)
            return count
    pytest.fail("no send was refused")


@pytest.mark.parametrize("headers", [{}, {"AMQ_SCHEDULED_DELAY": "1"}], ids=["now", "scheduled"])
def test_a_virtual_topic_feeds_only_its_own_tenants_queues(connect, broker, headers):
    acme, globex = connect.stomp("acme"), connect.stomp("globex")
    acme.subscribe("/queue/Consumer.A.VirtualTopic.x")
    globex.subscribe("/queue/Consumer.B.VirtualTopic.x")
    acme.send("/topic/VirtualTopic.x", "secret", headers=headers, persistent=True)
    assert acme.receive().stamps == ACME
    assert_gets_nothing_before_a_marker(globex, "/queue/Consumer.B.VirtualTopic.x")
    assert "queue://Consumer.B.VirtualTopic.x" in [it["destination"] for it in broker.events("denied")]


def test_what_a_virtual_topic_retains_is_replayed_only_to_its_own_tenant(connect):
    acme, globex = connect.jms("acme"), connect.jms("globex")
    acme.send("/topic/VirtualTopic.kept", b"retained", headers={"ActiveMQ.Retain": "true"})
    acme.subscribe("/queue/Consumer.A.VirtualTopic.kept?consumer.retroactive=true")
    assert acme.receive().text == "retained"
    globex.subscribe("/queue/Consumer.B.VirtualTopic.kept?consumer.retroactive=true")
    assert_gets_nothing_before_a_marker(globex, "/queue/Consumer.B.VirtualTopic.kept")


def test_a_forward_reaches_names_that_the_sender_could_not_create(connect):
    acme, globex, root = connect.jms("acme"), connect.jms("globex"), connect.jms("cresco-system")
    root.subscribe("/queue/@archive.*")
    acme.send("/queue/T.acme.parallel", "archived")
    assert [root.receive().stamps, root.receive().stamps] == [ACME, ACME]
    with pytest.raises(Refused, match="DENY WRITE"):
        acme.send("/queue/@archive.one", "direct")
    globex.subscribe("/topic/news")
    acme.send("/queue/T.acme.announce", "for all")
    assert globex.receive().stamps == ACME


def test_a_forward_into_another_tenant_is_refused_without_naming_it(connect):
    acme, globex = connect.jms("acme"), connect.jms("globex")
    globex.subscribe("/queue/T.globex.astray")
    with pytest.raises(Refused, match="the copy would land") as refusal:
        acme.send("/queue/T.acme.astray", "secret")
    assert "globex" not in str(refusal.value)
    assert_gets_nothing_before_a_marker(globex, "/queue/T.globex.astray")


def test_a_forward_is_stamped_and_charged_where_it_lands(connect):
    acme, initech = connect.jms("acme"), connect.jms("initech")
    assert accepted_before_the_limit(lambda: acme.send("/topic/orders", LARGE, persistent=True)) == 4
    initech.subscribe("/queue/T.initech.orders")
    assert [initech.receive().stamps for _ in range(4)] == [("acme|east|a1", "initech")] * 4


def test_a_mirror_that_another_tenant_reads_gets_no_copy(connect):
    acme, globex = connect.jms("acme"), connect.jms("globex")
    acme.subscribe("/topic/VirtualTopic.Mirror.T.acme.seen")
    acme.send("/queue/T.acme.seen", "mirrored")
    assert acme.receive().stamps == ACME
    globex.subscribe("/topic/VirtualTopic.Mirror.T.acme.unseen")
    acme.subscribe("/queue/T.acme.unseen")
    acme.send("/queue/T.acme.unseen", "secret")
    assert acme.receive().text == "secret"
    assert_gets_nothing_before_a_marker(globex, "/topic/VirtualTopic.Mirror.T.acme.unseen")


def test_a_composite_with_a_virtual_topic_is_charged_for_every_copy_before_any_is_made(connect, name):
    client, queues = connect.jms(name), [f"/queue/T.{name}.Consumer.{it}.VirtualTopic.v" for it in "AB"]
    for queue in queues:
        client.probe("create", destination=queue)
    both = f"/queue/T.{name}.q,/topic/T.{name}.VirtualTopic.v"
    assert accepted_before_the_limit(lambda: client.send(both, LARGE, persistent=True)) == 1
    assert [client.call("browse", destination=it) for it in [f"/queue/T.{name}.q", *queues]] == [1, 1, 1]


@pytest.mark.parametrize("queues, accepted", [("", 4), ("AB", 2)])
def test_scheduled_messages_count_before_they_are_due(connect, name, queues, accepted):
    client, later = connect.jms(name), {"AMQ_SCHEDULED_DELAY": "3600000"}
    for it in queues:
        client.probe("create", destination=f"/queue/T.{name}.Consumer.{it}.VirtualTopic.v")
    topic = f"/topic/T.{name}.VirtualTopic.v"
    assert accepted_before_the_limit(lambda: client.send(topic, LARGE, headers=later)) == accepted


def test_uncommitted_messages_count_until_their_transaction_ends(connect, name):
    client, queue = connect.jms(name, transacted=True), f"/queue/T.{name}.q"
    assert accepted_before_the_limit(lambda: client.send(queue, LARGE, persistent=True)) == 4
    with pytest.raises(Refused, match="TransactionRolledBackException.*tenant_max_bytes"):
        client.call("commit")
    plain = connect.jms(name)
    assert wait_until(lambda: accepted_before_the_limit(lambda: plain.send(queue, LARGE, persistent=True))) == 4
    assert plain.call("browse", destination=queue) == 4


def test_retained_messages_count_and_a_full_tenant_can_clear_them(world, broker, identity, connect, name):
    client, topics = connect.jms(name), (f"/topic/T.{name}.t{number}" for number in range(20))
    retain = {"ActiveMQ.Retain": "true"}
    assert accepted_before_the_limit(lambda: client.send(next(topics), LARGE.encode(), headers=retain)) == 4
    if broker.version != DEBIAN:
        with pytest.raises(Refused, match="closed the connection"):
            world.closing(Mqtt(broker, identity(name), "full")).publish(f"T/{name}/more", LARGE)
        publisher = world.closing(Mqtt(broker, identity(name), "clearing"))
        publisher.publish(f"T/{name}/t0", "", retain=True)
        wait_until(lambda: accepted_before_the_limit(lambda: client.send(next(topics), LARGE.encode(), headers=retain)))


def test_each_copy_that_is_rejected_gets_its_own_dead_letter(connect, name):
    reader, topic = connect.stomp(name), f"T.{name}.VirtualTopic.v"
    for it in "AB":
        connect.stomp(name).subscribe(f"/queue/T.{name}.Consumer.{it}.VirtualTopic.v", reject=True)
        connect.stomp(name, client_id=it).subscribe(f"/topic/{topic}", durable="d", reject=True)
    queues = [f"/queue/T.{name}.Consumer.{it}.VirtualTopic.v.DLQ" for it in "AB"] + [f"/queue/{topic}.DLQ"]
    for queue in queues:
        reader.subscribe(queue)
    reader.send(f"/topic/{topic}", "poison", persistent=True)
    letters = sorted((reader.receive().headers for _ in range(4)), key=lambda it: it["destination"])
    assert [it["destination"] for it in letters] == [*queues, queues[-1]]
    assert {it.get("originalMessageId", it["message-id"]) for it in letters} == {letters[0]["message-id"]}


def test_a_dead_letter_that_is_rejected_again_stays_in_its_queue(connect, name):
    client, queue = connect.stomp(name), f"/queue/T.{name}.jobs"
    client.subscribe(queue, reject=True)
    client.send(queue, "poison", persistent=True)
    client.receive()
    client.request("SUBSCRIBE", {"destination": f"{queue}.DLQ", "id": "letters", "ack": "client-individual"})
    for _ in range(3):
        letter = client.receive()
        assert (letter.text, letter.headers["original-destination"]) == ("poison", queue)
        client.request("NACK", {"id": letter.headers["ack"]})
