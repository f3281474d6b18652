"""The uplink, to another standalone broker and to ActiveMQ with the plugin."""

import contextlib
import socket
import threading

import pytest

from harness.processes import wait_until

PERSISTENT = {"persistent": "true"}
UP, DOWN = "/queue/T.acme.up", "/queue/T.acme.down"
NEWS = "/topic/T.acme.news"


class Cable:
    """A TCP relay on loopback that can be cut, or made to swallow everything."""

    def __init__(self, target):
        self._target = target
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._sockets = []
        self._swallowing = set()
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, far = self._listener.accept()[0], socket.socket()
                if far.connect_ex(("127.0.0.1", self._target)) != 0:
                    near.close()
                    far.close()
                    continue
                self._sockets += [near, far]
                for ends in [(near, far), (far, near)]:
                    threading.Thread(target=self._copy, args=ends, daemon=True).start()

    def _copy(self, source, sink):
        with source, contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if source not in self._swallowing:
                    sink.sendall(data)
        if source not in self._swallowing:
            self._end(sink)

    def _end(self, end):
        with contextlib.suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)

    def cut(self):
        for end in list(self._sockets):
            self._end(end)

    def swallow(self):
        self._swallowing.update(self._sockets)

    def close(self):
        self._end(self._listener)
        self._listener.close()
        self.cut()


def is_up(edge, tenant="acme"):
    directions = [direction for direction in ("outbound", "inbound") if edge.uplink.get(direction)]
    return all(edge.metric("broker_uplink_up", tenant=tenant, direction=it) for it in directions)


def collect(client, destination, wanted):
    """The first arrival of each text, in order, once all of `wanted` have come."""
    seen = {}
    while not seen.keys() >= set(wanted):
        message = client.receive()
        assert message.headers["destination"] == destination
        seen.setdefault(message.text, message)
    return seen


def first_in(client, queue):
    """What comes first from a queue after a marker has been added to it."""
    client.send(queue, "marker", **PERSISTENT)
    name = client.subscribe(queue)
    message = client.receive()
    client.request("UNSUBSCRIBE", {"id": name})
    return message.text


@pytest.mark.parametrize("kind", ["standalone", "activemq"])
def test_every_message_crosses_cuts_and_kills_and_no_other_tenants_does(world, region, standalone, wire, name, kind):
    hub, edge = getattr(world, kind)(region, name=f"hub-{name}").start(), standalone("edge")
    cable = world.closing(Cable(hub.stomp_port))
    out, back = "/topic/T.acme.out", "/topic/T.acme.back"
    edge.uplink_to(cable.port, outbound=[UP, f"{out}.>"], inbound=[back, DOWN])
    edge.start()
    readers = [(hub, out), (edge, back)]

    def reader(broker, topic):
        client = wire(broker, hello={"client-id": "reader"})
        client.subscribe(topic, {"activemq.subscriptionName": "all"})
        return client

    for broker, topic in readers:
        reader(broker, topic).request("DISCONNECT")
    # The inbound topic is collected from the uplink's first subscription on, which a message on DOWN shows.
    client = wire(edge)
    wire(hub).send(DOWN, "linked", **PERSISTENT)
    client.subscribe(DOWN)
    assert client.receive().text == "linked"
    client.request("DISCONNECT")

    texts = []
    for trouble in [cable.cut, edge.kill, cable.cut, hub.kill, cable.cut, edge.kill, cable.cut]:
        wait_until(lambda: is_up(edge), what="the uplink")
        batch = [str(number) for number in range(len(texts), len(texts) + 25)]
        texts += batch
        for broker, destinations in [(hub, (DOWN, back)), (edge, (UP, out))]:
            wire(broker, "globex").send(destinations[0].replace("acme", "globex"), "foreign", **PERSISTENT)
            wire(broker).send_all(",".join(destinations), batch, **PERSISTENT)
        trouble()
        for broker in (hub, edge):
            if broker.process.poll() is not None:
                broker.start()

    for broker, queue in [(hub, UP), (edge, DOWN)]:
        client = wire(broker)
        client.subscribe(queue)
        arrived = collect(client, queue, texts)
        assert [text for text in arrived if text != "linked"] == texts
        assert {message.stamps for message in arrived.values()} == {("acme|east|a1", "acme")}
        assert first_in(wire(broker, "globex"), queue.replace("acme", "globex")) == "marker"
    for broker, topic in readers:
        assert list(collect(reader(broker, topic), topic, texts)) == texts

    client = wire(hub)
    client.subscribe(f"{out}.live")
    asker = wire(edge)
    asker.subscribe("/temp-queue/r")
    asker.send(f"{out}.live", "question", **{"reply-to": "/temp-queue/r", "note": "kept", "priority": 7})
    headers = client.receive().headers
    assert (headers["note"], headers["priority"], headers["tenantry_path"]) == ("kept", "7", f"[east/{edge.name}]")
    client.send(headers["reply-to"], "answer")
    assert asker.receive().text == "answer"


@pytest.mark.parametrize("security", [True, "audit", False])
def test_a_topic_shared_both_ways_around_a_ring_comes_back_to_nobody(standalone, wire, security):
    ring = [standalone(label, broker_security_enabled=security) for label in ("a", "b_b", "c")]
    for broker, onward in zip(ring, ring[1:] + ring[:1]):
        broker.uplink_to(onward.stomp_port, outbound=[NEWS])
    spoke = standalone("spoke")
    spoke.uplink_to(ring[1].stomp_port, outbound=[NEWS], inbound=[NEWS, DOWN])
    clients = [wire(broker.start()) for broker in [*ring, spoke]]
    clients[1].send(DOWN, "linked")
    clients[3].subscribe(DOWN)
    assert clients[3].receive().text == "linked"
    for client in clients:
        client.subscribe(NEWS)
    for number, sender in enumerate(clients * 2):
        sender.send(NEWS, str(number), **PERSISTENT)
        assert [client.receive().text for client in clients] == [str(number)] * 4
    for broker in [*ring, spoke]:
        wait_until(lambda broker=broker: broker.metric("broker_held_messages", tenant="acme") == 0)


def test_a_queue_linked_both_ways_does_not_circle(standalone, wire):
    first, second = standalone("first"), standalone("second")
    first.uplink_to(second.stomp_port, outbound=[UP], inbound=[UP])
    second.uplink_to(first.stomp_port, outbound=[UP])
    wire(first.start()).send(UP, "out", **PERSISTENT)
    wire(second.start()).send(UP, "back", **PERSISTENT)
    wait_until(lambda: is_up(first) and is_up(second))
    for broker, text, origin in [(second, "out", first), (first, "back", second)]:
        client = wire(broker)
        client.subscribe(UP, selector="tenantry_path IS NOT NULL")
        message = client.receive()
        assert (message.text, message.headers["tenantry_path"]) == (text, f"[east/{origin.name}]")
    assert [broker.metric("broker_delivered_total", tenant="acme") for broker in (first, second)] == [1, 1]
    assert first.metric("broker_delivered_total", tenant="_uplink") == 1


def test_a_full_tenant_waits_in_order_and_holds_up_no_other(standalone, wire):
    hub, edge, other = standalone("hub", tenant_max_bytes=3000).start(), standalone("edge"), "/queue/T.globex.up"
    edge.uplink_to(hub.stomp_port, outbound=[UP, other])
    texts = [str(number).ljust(size) for number, size in enumerate([1000, 1000, 1500, 1])]
    wire(edge.start()).send_all(UP, texts, **PERSISTENT)
    edge.wait_for_log("tenant_max_bytes")
    wire(edge, "globex").send(other, "through", **PERSISTENT)
    for tenant, queue, expected in [("globex", other, ["through"]), ("acme", UP, texts)]:
        client = wire(hub, tenant)
        client.subscribe(queue)
        assert client.texts(len(expected)) == expected


def test_a_header_with_a_blank_name_does_not_stop_the_link(standalone, wire):
    hub, edge = standalone("hub").start(), standalone("edge")
    edge.uplink_to(hub.stomp_port, outbound=[UP])
    wire(edge.start()).send(UP, "through", **{" ": "blank"})
    client = wire(hub)
    client.subscribe(UP)
    assert client.receive().text == "through"


def test_each_end_narrows_the_tenants_with_bridge_tenants(standalone, wire):
    edge, queues = standalone("edge"), [f"/queue/T.{tenant}.up" for tenant in ("acme", "globex", "initech")]
    hub = standalone("hub", bridge_tenants=f"east/{edge.name}=acme,initech").start()
    edge.settings = {"bridge_tenants": "east=acme,globex"}
    edge.uplink_to(hub.stomp_port, outbound=queues, inbound=["/queue/T.globex.down"])
    wire(hub, "globex").send("/queue/T.globex.down", "stays at the hub")
    wire(edge.start(), "cresco-system").send(",".join(queues), "x", **PERSISTENT)
    root = wire(hub, "cresco-system")
    root.subscribe(queues[0])
    assert root.receive().stamps == ("cresco-system|east|a1", "acme")
    root.subscribe("/queue/ActiveMQ.Quarantine")
    assert root.receive().headers["original-destination"] == queues[1]
    edge.wait_for_log("DENY READ 'T.initech.up'")
    edge.wait_for_log("uplink globex/inbound is down")
    assert [first_in(root, queue) for queue in queues[1:]] == ["marker", "marker"]
    assert first_in(wire(edge, "initech"), queues[2]) == "x"
    assert first_in(wire(hub, "globex"), "/queue/T.globex.down") == "stays at the hub"


def test_a_silent_link_is_replaced_and_a_revoked_peer_is_dropped(world, region, standalone, wire):
    hub, edge = standalone("hub").start(), standalone("edge")
    cable = world.closing(Cable(hub.stomp_port))
    edge.uplink_to(cable.port, outbound=[UP], heart_beat="300ms")
    sender, receiver = wire(edge.start()), wire(hub)
    receiver.subscribe(UP)
    wait_until(lambda: is_up(edge))
    cable.swallow()
    sender.send(UP, "despite the silence", **PERSISTENT)
    assert receiver.receive().text == "despite the silence"
    wait_until(lambda: edge.metric("broker_held_messages", tenant="acme") == 0)
    region.revoke(hub.identity)
    edge.wait_for_log("is revoked")
    wait_until(lambda: not is_up(edge))
    assert first_in(sender, UP) == "marker"
