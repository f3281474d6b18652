"""Two globals, three regions and three bridged brokers, each of another version.

    east (6.2.7) <--duplex--> hub (6.3.3) <--one-way each--> west (Debian's 5.17)
       g1: east, hub                              g2: hub, west

The hub is not granted globex, and carries it in transit. Only g1 knows initech.
"""

import time
from types import SimpleNamespace

import pytest
import tenantry
import tenantry.stomp

from harness.activemq import DEBIAN, start_all
from harness.clients import Refused, is_refused
from harness.processes import wait_until

pytestmark = pytest.mark.xdist_group("activemq-mesh")


@pytest.fixture(scope="module")
def mesh(module_world):
    world = module_world
    g1, g2 = world.global_("g1"), world.global_("g2")
    regions = {name: world.region(name) for name in ("east", "hub", "west")}
    g1.admit(g2, "acme,globex")
    g1.admit(regions["east"], "acme,globex,initech")
    g1.admit(regions["hub"], "acme,initech")
    g2.admit(regions["hub"], "acme")
    g2.admit(regions["west"], "acme,globex")
    transit = {"bridge_tenants": "hub=acme,globex"}
    east = world.activemq(regions["east"], transit)
    hub = world.activemq(regions["hub"], {"bridge_tenants": "east=acme,globex;west=acme,globex"}, version="6.3.3")
    west = world.activemq(regions["west"], transit, version=DEBIAN)
    agents = [region.enroll("acme") for region in regions.values()]
    for broker in (east, hub, west):
        # KahaDB would otherwise never write a message that is consumed at once, and a test reads the stores.
        broker.kahadb["concurrentStoreAndDispatchQueues"] = "false"
        wait_until(lambda it=broker.identity: accepts(it, agents), what="the gossip")
    east.bridge_to(hub, duplex="true")
    hub.bridge_to(west)
    west.bridge_to(hub)
    start_all(east, hub, west)
    return SimpleNamespace(regions=regions, east=east, hub=hub, west=west, brokers=(east, hub, west))


def accepts(identity, others):
    identity.refresh()
    with tenantry.Node(identity.dir, refresh=False) as node:
        try:
            return all(node.verify_chain((other.dir / "cert.pem").read_bytes()) for other in others)
        except tenantry.Error:
            return False


@pytest.fixture
def join(mesh, world):
    """Connects a new agent of a region to a broker, by default its region's."""

    def join(region, tenant, broker=None, protocol="jms", **options):
        identity = mesh.regions[region].enroll(tenant)
        client = getattr(world, protocol)(broker or getattr(mesh, region), identity, **options)
        client.identity = identity
        return client

    return join


def send_until_heard(sender, destination, receiver):
    """A topic keeps nothing, so this repeats until the demand has crossed the bridges."""

    def heard():
        sender.send(destination, "heard", persistent=True)
        return receiver.poll(0.2)

    return wait_until(heard, what=f"a message on {destination}")


def test_messages_cross_two_hops_with_their_stamps_and_nothing_is_denied(mesh, join, name):
    for tenant in ("acme", "globex"):
        east, west = join("east", tenant), join("west", tenant, protocol="stomp")
        for sender, receiver in [(east, west), (west, east)]:
            queue = f"/queue/T.{tenant}.{name}.{sender.identity.agent}"
            sender.send(queue, "across", persistent=True)
            receiver.subscribe(queue)
            assert receiver.receive().stamps == (str(sender.identity), tenant)
        west.subscribe(f"/topic/T.{tenant}.{name}")
        assert send_until_heard(east, f"/topic/T.{tenant}.{name}", west).stamps == (str(east.identity), tenant)
    assert [broker.events("denied", "refused") for broker in mesh.brokers] == [[], [], []]


def test_one_tenant_is_denied_the_other_at_every_broker_and_a_superuser_sees_both(mesh, join, name):
    queue = f"/queue/T.globex.{name}"
    for broker in mesh.brokers:
        acme = join("east", "acme", broker)
        with pytest.raises(Refused, match="DENY READ"):
            acme.subscribe(queue)
        with pytest.raises(Refused, match="DENY WRITE"):
            acme.send(queue, "intruder")
    root = join("west", "cresco-system")
    root.subscribe(f"/queue/T.*.{name}")
    for tenant in ("acme", "globex"):
        join("east", tenant).send(f"/queue/T.{tenant}.{name}", tenant, persistent=True)
    assert {(it.text, it.stamps[1]) for it in (root.receive(), root.receive())} == {("acme",) * 2, ("globex",) * 2}


def test_a_region_is_trusted_only_as_far_as_every_edge_carries_it(mesh, join, name):
    for tenant, brokers in [("acme", mesh.brokers), ("initech", (mesh.east, mesh.hub))]:
        for broker in brokers:
            join("east", tenant, broker).send(f"/topic/T.{tenant}.{name}", "accepted")
    refused = {"initech": mesh.west, "globex": mesh.hub, "umbrella": mesh.hub, "cresco-system": mesh.hub}
    for tenant, broker in refused.items():
        with pytest.raises(Refused):
            join("east", tenant, broker)
        broker.wait_for_log(f"region 'east' may not speak for tenant '{tenant}'")


@pytest.mark.parametrize(("near", "far"), [("east", "west"), ("west", "east")])
def test_a_reply_crosses_two_bridges_and_its_temporary_destination_leaves_nothing_behind(mesh, join, name, near, far):
    requester, responder, requests = join(near, "globex"), join(far, "globex"), f"/queue/T.globex.{name}"
    responder.subscribe(requests)
    for temporary in (requester.temporary_queue(), requester.temporary_topic()):
        requester.send(requests, "request", reply_to=temporary)
        reply_to = responder.receive().headers["reply-to"]
        responder.send(reply_to, "reply")
        reply = requester.receive()
        assert (reply.stamps, reply.headers["destination"]) == ((str(responder.identity), "globex"), temporary)
    requester.close()
    wait_until(lambda: is_refused(responder, reply_to), what="the removal")
    for broker in (mesh.east, mesh.hub):
        wait_until(lambda it=broker: not it.stand_ins(), what="the removal")


def test_a_reply_crosses_by_inbox(join, name):
    requester, responder = join("east", "acme"), join("west", "acme")
    responder.subscribe(f"/queue/T.acme.{name}")
    requester.subscribe(requester.identity.inbox)
    requester.send(f"/queue/T.acme.{name}", "request", reply_to=requester.identity.inbox)
    responder.send(responder.receive().headers["reply-to"], "reply")
    assert requester.receive().text == "reply"


def test_a_durable_subscription_collects_across_the_bridges(join, name):
    topic = f"/topic/T.acme.{name}"
    sender, subscriber = join("east", "acme"), join("west", "acme", client_id=name)
    subscriber.subscribe(topic, durable="d")
    send_until_heard(sender, topic, subscriber)
    subscriber.close()
    sender.send(topic, "while away", persistent=True)
    subscriber = join("west", "acme", client_id=name)
    subscriber.subscribe(topic, durable="d")
    assert subscriber.receive_through("while away")[-1].stamps == (str(sender.identity), "acme")
    subscriber.call("cancel", destination=topic)
    subscriber.call("unsubscribe", name="d")


@pytest.mark.parametrize("sealed", [False, True])
def test_python_and_java_verify_each_other_across_the_bridges(mesh, world, name, sealed):
    python, java = mesh.regions["east"].enroll("acme"), mesh.regions["west"].enroll("acme")
    body = b"\0binary\r\n:\\\0" + f"plain text {name}".encode()
    jms = world.jms(mesh.west, None, node=java.dir)
    node = world.enter_context(tenantry.Node(python.dir))
    stomp = world.enter_context(tenantry.stomp.Client(node, "127.0.0.1", mesh.east.stomp_port))
    there, back = f"/queue/T.acme.{name}.there", f"/queue/T.acme.{name}.back"
    to_java, to_python = ((it.dir / "cert.pem").read_text() if sealed else None for it in (java, python))

    jms.subscribe(there)
    stomp.send(there, body, seal_to=to_java and [to_java], headers={"persistent": "true"})
    message = jms.poll(30, check=True)
    assert (message.data, message.headers["signer"]) == (body, str(python))
    stomp.subscribe(back)
    jms.send(back, body, sign=not sealed, seal_to=to_python, persistent=True)
    message = stomp.receive(30)
    assert (message.body, str(message.signer), message.sealed) == (body, str(java), sealed)

    for broker in mesh.brokers:
        store = b"".join(file.read_bytes() for file in (broker.dir / "data" / "kahadb").glob("*.log"))
        assert there.removeprefix("/queue/").encode() in store
        assert (f"plain text {name}".encode() in store) != sealed


def test_a_revocation_closes_the_node_at_every_broker_within_two_seconds(mesh, world):
    identity = mesh.regions["east"].enroll("acme")
    clients = [world.stomp(broker, identity) for broker in mesh.brokers]
    mesh.regions["east"].revoke(identity)
    deadline = time.monotonic() + 2
    assert [client.wait_closed(deadline - time.monotonic()) for client in clients] == [True] * 3


def test_a_revoked_broker_loses_its_bridges(mesh, world, name):
    west, queue = mesh.regions["west"], f"T.acme.{name}"
    spur = world.activemq(west, {"bridge_tenants": "hub=acme"}, "spur")
    spur.bridge_to(mesh.hub, duplex="true")
    world.closing(spur.start().local()).subscribe(f"/queue/{queue}")
    mesh.hub.wait_for_demand(queue)
    west.revoke(spur.identity)
    mesh.hub.wait_for_log("_broker|west|spur is revoked")
    wait_until(lambda: mesh.hub.queue(queue, "ConsumerCount") == 0, what="the bridge to close")
