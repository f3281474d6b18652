"""Tenant policy in what only ActiveMQ has. The isolation suite covers the rest on every broker."""

import contextlib
import functools
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from broker.wire import Wire

from harness.activemq import DEBIAN
from harness.clients import Refused
from harness.mqtt import Mqtt
from harness.processes import Exited, wait_until

VERSIONS = [pytest.param(it, marks=pytest.mark.xdist_group(f"policy-{it}")) for it in ("6.2.7", DEBIAN)]
only_on_6 = pytest.mark.parametrize("site", VERSIONS[:1], indirect=True)
RETAIN = {"ActiveMQ.Retain": "true"}


@pytest.fixture(scope="module", params=VERSIONS)
def site(request, module_world):
    region = module_world.region(f"east{request.param[0]}")
    listeners = ("ssl", "stomp+ssl", *(() if request.param == DEBIAN else ("mqtt+ssl", "amqp+ssl")))
    broker = module_world.activemq(region, {"tenant_max_connections": 7}, version=request.param, listeners=listeners)
    broker.attributes["schedulerSupport"] = "true"
    broker.advisories = True
    yield SimpleNamespace(region=region, broker=broker.start(), identity=functools.cache(region.enroll))
    broker.kill()


@pytest.fixture
def connect(world, site):
    return lambda tenant, agent="a1", groups=(), **options: world.jms(
        site.broker, site.identity(tenant, agent, groups), **options
    )


def share(guest, **rights):
    return f'[[share]]\nwith = ["{guest}"]\n' + "".join(f'{key} = ["{name}"]\n' for key, name in rights.items())


def test_a_stock_jms_owner_answers_each_temporary_queue_from_any_of_its_connections(site, connect, name):
    guest, requests = f"guest-{name}", f"/queue/T.{name}.requests"
    site.region.apply({name: share(guest, write="/queue/requests")})
    reader, pooled, visitor = connect(name), connect(name), connect(guest)
    reader.subscribe(requests)
    visitor.send(requests, "question", reply_to=visitor.temporary_queue())
    reply_to = reader.receive().headers["reply-to"]
    reader.send(reply_to, "first", bound=True)
    pooled.call("temporary")
    pooled.send(reply_to, "second")
    assert [visitor.receive().text, visitor.receive().text] == ["first", "second"]

    # The JMS client acknowledges its advisories after 750, and that must not harm its connection.
    visitor.call("requests", destination=requests, times=800)
    for _ in range(800):
        last = reader.receive().headers["reply-to"]
    reader.send(last, "last")
    own = reader.temporary_queue()
    pooled.call("temporary")
    pooled.send(own, "advisories still arrive")
    assert reader.receive().text == "advisories still arrive"
    assert not reader.wait_closed(0)


def test_a_guest_and_a_narrow_group_hear_no_advisory_of_what_they_may_not_use(site, connect, name):
    guest = f"guest-{name}"
    narrow = '[groups.narrow]\nread = ["/queue/seen"]\n'
    site.region.apply({name: narrow + share(guest, read="/queue/work")})
    visitor, member, owner = connect(guest), connect(name, "m", ("narrow",)), connect(name, client_id="hidden")
    for watcher in (visitor, member):
        watcher.subscribe("/topic/ActiveMQ.Advisory.>")
    for queue in ("hidden", "work", "seen"):
        owner.subscribe(f"/queue/T.{name}.{queue}")
    visitor.subscribe(f"/queue/T.{guest}.marker")
    heard = [it.headers["destination"] + it.text for it in visitor.receive_through(f"Consumer.Queue.T.{guest}.marker")]
    assert [it for it in heard if f"T.{name}." in it or "hidden" in it] == []
    heard = [it.headers["destination"] + it.text for it in member.receive_through(f"Queue.T.{name}.seen")]
    assert [it for it in heard if ".hidden" in it or ".work" in it or "ConnectionInfo" in it and "hidden" in it] == []


def test_a_jms_client_is_told_why_its_consumer_has_ended(site, connect, name):
    guest = f"guest-{name}"
    site.region.apply({name: share(guest, read="/queue/work")})
    visitor = connect(guest)
    visitor.subscribe(f"/queue/T.{name}.work")
    site.region.apply({name: ""})
    assert f"DENY READ 'T.{name}.work'" in visitor.call("wait_denial", timeout=30)


def test_a_commit_is_refused_if_it_acknowledges_for_a_subscription_that_has_ended(world, site, connect, name):
    guest, queue = f"guest-{name}", f"/queue/T.{name}.work"
    site.region.apply({name: share(guest, read="/queue/work")})
    owner, visitor = connect(name), world.closing(Wire(site.broker, site.identity(guest, "a1")))
    visitor.subscribe(queue, ack="client-individual")
    owner.send(queue, "job", persistent=True)
    visitor.request("BEGIN", {"transaction": "t"})
    visitor.request("ACK", {"id": visitor.receive().headers["ack"], "transaction": "t"})
    site.region.apply({name: ""})
    assert visitor.read()[0] == "ERROR"
    with pytest.raises(Refused, match="rolled back.*DENY READ"):
        visitor.request("COMMIT", {"transaction": "t"})
    owner.subscribe(queue)
    assert owner.receive().text == "job"


@only_on_6
def test_a_guest_pays_for_the_destinations_that_it_makes_by_reading(site, connect, name):
    guest, limit = f"guest-{name}", "[limits]\ndestinations = 2\n"
    site.region.apply({name: limit + share(guest, read="/topic/news.>"), guest: limit})
    owner, visitor = connect(name), connect(guest)
    for topic in "ab":
        visitor.subscribe(f"/topic/T.{name}.news.{topic}")
    with pytest.raises(Refused, match="destinations=2"):
        visitor.subscribe(f"/topic/T.{name}.news.c")
    owner.send(f"/queue/T.{name}.own", "still room")
    owner.send(f"/topic/T.{name}.news.a", "now the owner's")
    assert visitor.receive().text == "now the owner's"
    visitor.subscribe(f"/topic/T.{name}.news.c")
    with pytest.raises(Refused, match="destinations=2"):
        owner.send(f"/topic/T.{name}.news.b", "one too many")


@only_on_6
def test_no_agent_takes_over_an_uplinks_durable_subscription_nor_a_guest_a_local_clients(world, site, connect, name):
    guest, topic = f"guest-{name}", f"/topic/T.{name}.news"
    site.region.apply({name: share(guest, read="/topic/news")})
    holders = {
        name: lambda: world.stomp(site.broker, site.broker.identity, client_id=f"by-{name}"),
        guest: lambda: world.closing(site.broker.local(client_id=f"by-{guest}")),
    }
    for intruder, dial in holders.items():
        holder = dial()
        holder.subscribe(topic, durable="d")
        holder.close()
        connect(name).send(topic, "kept", persistent=True)
        with pytest.raises(Refused, match="No durable subscription"):
            connect(intruder, client_id=f"by-{intruder}").call("unsubscribe", name="d")
        holder = dial()
        holder.subscribe(topic, durable="d")
        assert holder.receive().text == "kept"


@only_on_6
def test_an_mqtt_subscription_ends_and_its_connection_stays(world, site, connect, name):
    guest = f"guest-{name}"
    site.region.apply({name: share(guest, read="/topic/news")})
    owner, visitor = connect(name), world.closing(Mqtt(site.broker, site.identity(guest, "a1"), name))
    assert visitor.subscribe(f"T/{name}/news") and visitor.subscribe(f"T/{guest}/own")
    owner.send(f"/topic/T.{name}.news", "shared", persistent=True)
    assert visitor.receive() == b"shared"
    site.region.apply({name: ""})
    owner.send(f"/topic/T.{name}.news", "withdrawn", persistent=True)
    visitor.publish(f"T/{guest}/own", "marker")
    assert visitor.receive() == b"marker"


@only_on_6
def test_an_amqp_link_is_closed_when_its_share_ends(site, jvm, name):
    guest, queue = f"guest-{name}", f"T.{name}.work"
    site.region.apply({name: share(guest, read="/queue/work")})
    port, identity = site.broker.ports["amqp+ssl"], site.identity(guest, "a1").dir
    with ThreadPoolExecutor(1) as pool:
        receiving = pool.submit(jvm().call, "amqp", port=port, identity=identity, address=queue)
        site.broker.wait_for_demand(queue)
        site.region.apply({name: ""})
        with pytest.raises(Refused, match="ClientLinkRemotelyClosedException"):
            receiving.result()


def test_a_purge_takes_scheduled_and_retained_messages_of_that_tenant_alone(site, connect, name):
    tenants = (name, f"other-{name}")
    for tenant in tenants:
        client = connect(tenant)
        client.send(f"/queue/T.{tenant}.later", tenant, headers={"AMQ_SCHEDULED_DELAY": "3600000"})
        client.send(f"/topic/T.{tenant}.state", tenant.encode(), headers=RETAIN)
    site.region.tenant("remove", name, "--purge", "--yes")
    root = connect("cresco-system")
    root.subscribe("/topic/T.*.state?consumer.retroactive=true")
    replies = root.temporary_queue()
    root.send("/topic/ActiveMQ.Scheduler.Management", "", reply_to=replies, headers={"AMQ_SCHEDULER_ACTION": "BROWSE"})
    root.send(f"/topic/T.{tenants[1]}.state", "marker")
    root.send(replies, "marker")
    left = [it.text for it in root.receive_through("marker") + root.receive_through("marker")]
    assert sorted(left) == ["marker", "marker", tenants[1], tenants[1]]


@only_on_6
def test_jmx_shows_each_tenants_use_beside_its_limits(site, connect, name):
    site.region.apply({name: '[limits]\nbytes = "1 MB"\nsubscriptions = 4\n'})
    client = connect(name)
    client.subscribe(f"/topic/T.{name}.news")
    client.send(f"/queue/T.{name}.q", "x" * 50_000, times=2)
    (row,) = [it for it in site.broker.status("Tenants") if it["Tenant"] == name]
    assert 100_000 < row.pop("Bytes") < 110_000
    assert row == {
        "Tenant": name,
        "Connections": 1,
        "ConnectionsLimit": 7,
        "Subscriptions": 1,
        "SubscriptionsLimit": 4,
        "Destinations": 2,
        "DestinationsLimit": -1,
        "BytesLimit": 1_000_000,
        "Sent": 2,
        "RateLimit": -1,
    }


def test_the_store_remembers_who_holds_a_durable_subscription_and_lets_go_after_a_purge(world):
    region = world.region()
    broker, store = world.activemq(region), world.dir / "store"
    broker.store = (
        f'<kahaDB directory="{store}" journalMaxFileLength="1mb" cleanupInterval="200" checkpointInterval="200"/>'
    )
    broker.start()
    # An agent with no group could not read this topic, so the subscription survives only as the reader's.
    region.apply({"acme": '[groups.default]\nwrite = ["/topic/>"]\n[groups.readers]\nread = ["/topic/news"]\n'})
    reader, writer, topic = region.enroll("acme", "r", ["readers"]), region.enroll("acme"), "/topic/T.acme.news"
    client = world.jms(broker, reader, client_id="odd id %é")
    client.subscribe(topic, durable="d")
    client.close()
    broker.stop()
    journal = store / "tenantry-journal"
    whole = journal.read_text()
    journal.write_text(whole + "garbled\n")
    with pytest.raises(Exited, match="tenantry-journal is damaged"):
        broker.start()
    journal.write_text(whole + "durable unfini")
    world.jms(broker.start(), writer).send(topic, "a body of acme", persistent=True)
    client = world.jms(broker, reader, client_id="odd id %é")
    client.subscribe(topic, durable="d")
    assert client.receive().text == "a body of acme"

    def is_on_disk():
        try:
            return any(b"a body of acme" in file.read_bytes() for file in store.glob("*.log"))
        except FileNotFoundError:
            return True

    region.tenant("remove", "acme", "--purge", "--yes")
    assert is_on_disk()
    globex = world.jms(broker, region.enroll("globex"))
    globex.subscribe("/queue/T.globex.q")
    globex.send("/queue/T.globex.q", "x" * 500_000, persistent=True, times=5)
    wait_until(lambda: not is_on_disk(), what="KahaDB to delete the journal file")


def test_a_message_that_comes_due_before_a_missed_purge_does_not_reach_a_later_tenant(world):
    region = world.region()
    broker = world.activemq(region)
    broker.attributes["schedulerSupport"] = "true"
    earlier = world.jms(broker.start(), region.enroll("acme"))
    earlier.send("/queue/T.acme.q", "earlier", persistent=True, headers={"AMQ_SCHEDULED_DELAY": "2000"})
    broker.kill()
    region.tenant("remove", "acme", "--purge", "--yes", wait=False)
    region.apply({"acme": ""}, wait=False)
    region.stop()
    broker.start()

    def has_come_due():
        with contextlib.suppress(Refused):
            return broker.queue("T.acme.q", "QueueSize") == 1

    wait_until(has_come_due)
    region.start().apply({"globex": ""})
    later = world.jms(broker, region.enroll("acme"))
    later.subscribe("/queue/T.acme.q")
    later.send("/queue/T.acme.q", "marker", persistent=True)
    assert later.receive().text == "marker"


def test_a_broker_in_audit_mode_tells_its_region_that_it_does_not_enforce(world):
    region = world.region()
    broker = world.activemq(region, {"broker_security_enabled": "audit"}).start()
    region.apply({"acme": "[groups.default]\n"}, wait=False)
    with pytest.raises(AssertionError, match=broker.name):
        region.tenant("apply", world.dir / "east-policy-0.toml", "--wait", "1s", wait=False)
    wait_until(lambda: broker.status("PolicyCursor") > 0)
    client = world.jms(broker, region.enroll("acme"))
    client.send("/queue/T.acme.q", "only logged")
    assert [it["destination"] for it in broker.events("would_deny")] == ["queue://T.acme.q"]
