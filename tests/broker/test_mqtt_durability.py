"""What the broker has acknowledged to an MQTT client survives `kill -9`."""

import random

import pytest
from broker.packets import DUP, PUBACK, PUBCOMP, PUBREC, PUBREL, Packets

from harness.mqtt import SHUTTING_DOWN, Mqtt
from harness.processes import wait_until

in_both_versions = pytest.mark.parametrize("version", [3, 5])

TOPIC = "T/acme/x"


@pytest.fixture
def version():
    return 5


@pytest.fixture
def broker(standalone):
    return standalone().start()


@pytest.fixture
def mqtt(world, broker, agent, version):
    def connect(client_id, tenant="acme", **options):
        return world.closing(Mqtt(broker, agent(tenant), client_id, version=version, **options))

    return connect


@pytest.fixture
def bare(world, broker, agent, version):
    return lambda client_id: world.closing(Packets(broker, agent("acme"), version, client_id, clean=False))


def crash(broker):
    broker.kill()
    broker.start()


@in_both_versions
def test_sessions_and_their_subscriptions_and_messages_survive(broker, mqtt):
    device, worker, discarded = mqtt("device"), mqtt("worker"), mqtt("discarded")
    assert device.subscribe("T/acme/+", 2) and device.subscribe("T/acme/zero/0", 0) and device.subscribe("T/acme/old/#")
    device.unsubscribe("T/acme/old/#")
    assert worker.subscribe(f"$share/g/{TOPIC}") and discarded.subscribe(TOPIC)
    mqtt("discarded", clean=True)
    for client in (device, worker):
        client.close()
    sender = mqtt("sender", clean=True)
    for qos in (1, 2):
        sender.publish(TOPIC, str(qos), qos)
    crash(broker)
    mqtt("sender", clean=True).publish(TOPIC, "before its return", 2)
    crash(broker)

    assert not mqtt("discarded").is_resumed and not mqtt("device", "globex").is_resumed
    device, worker = mqtt("device"), mqtt("worker")
    for client in (device, worker):
        assert client.is_resumed and client.before(b"before its return") == [b"1", b"2"]
    for topic in ("T/acme/old/1", "T/acme/zero/0"):
        worker.publish(topic, topic)
    assert device.receive() == b"T/acme/zero/0"


@in_both_versions
def test_retained_messages_and_their_removal_survive(broker, mqtt):
    sender = mqtt("sender", clean=True)
    for topic, payload, qos in [("a", "0", 0), ("b", "old", 1), ("b", "2", 2), ("c", "gone", 1), ("c", "", 1)]:
        sender.publish(f"T/acme/{topic}", payload, qos, retain=True)
    crash(broker)
    reader = mqtt("reader", clean=True)
    assert reader.subscribe("T/acme/#", 2)
    messages = [reader.message() for _ in range(2)]
    assert [(it.payload, it.qos, it.retain) for it in messages] == [(b"0", 0, True), (b"2", 2, True)]
    reader.publish(TOPIC, "marker", 2)
    assert reader.receive() == b"marker"


@in_both_versions
def test_a_qos_2_publication_is_delivered_once_across_crashes(broker, mqtt, bare):
    reader = mqtt("reader")
    assert reader.subscribe(TOPIC, 2)
    reader.close()
    for flags in (0, DUP):
        sender = bare("sender")
        sender.publish(TOPIC, b"once", 2, number=7, flags=flags)
        assert sender.answer(PUBREC, 7) == 0
        crash(broker)
    sender = bare("sender")
    sender.acknowledge(PUBREL, 7)
    assert sender.answer(PUBCOMP, 7) == 0
    crash(broker)
    bare("sender").publish(TOPIC, b"the id is free again", 2, number=7)
    assert mqtt("reader").before(b"the id is free again") == [b"once"]


@in_both_versions
def test_a_qos_2_delivery_goes_on_from_where_each_crash_left_it(broker, mqtt, bare):
    reader = bare("reader")
    reader.subscribe(TOPIC, 2)
    mqtt("sender", clean=True).publish(TOPIC, "once", 2)
    first = reader.receive()
    crash(broker)
    reader = bare("reader")
    assert reader.receive() == first._replace(is_duplicate=True)
    reader.acknowledge(PUBREC, first.number)
    assert reader.answer(PUBREL, first.number) == 0
    crash(broker)
    reader = bare("reader")
    assert reader.answer(PUBREL, first.number) == 0
    reader.acknowledge(PUBCOMP, first.number)
    reader.ping()
    crash(broker)
    reader = bare("reader")
    mqtt("sender", clean=True).publish(TOPIC, "marker", 2)
    assert reader.receive().payload == b"marker"


def test_a_qos_1_delivery_comes_again_with_its_id_until_it_is_acknowledged(broker, mqtt, bare):
    reader = bare("reader")
    reader.subscribe(TOPIC, 1)
    mqtt("sender", clean=True).publish(TOPIC, "at least once")
    first = reader.receive()
    crash(broker)
    reader = bare("reader")
    assert reader.receive()[:3] == first[:3]
    reader.acknowledge(PUBACK, first.number)
    # The answer to this waits for the store, and so for the acknowledgement before it.
    reader.subscribe(f"{TOPIC}/other", 1)
    crash(broker)
    reader = bare("reader")
    mqtt("sender", clean=True).publish(TOPIC, "marker")
    assert reader.receive().payload == b"marker"


def test_a_session_expires_after_a_crash_and_a_clean_one_leaves_nothing(broker, mqtt):
    def held():
        return [broker.metric(f"broker_{it}", tenant="acme") for it in ("destinations", "subscriptions", "held_bytes")]

    brief, clean = mqtt("brief", SessionExpiryInterval=1), mqtt("clean", clean=True)
    assert brief.subscribe(TOPIC) and clean.subscribe(f"$share/g/{TOPIC}")
    assert held()[:2] == [1, 2]
    crash(broker)
    wait_until(lambda: held() == [0, 0, 0], what="the session to end")
    assert not mqtt("brief").is_resumed


def test_a_client_is_told_of_a_shutdown(broker, mqtt):
    device = mqtt("device")
    broker.stop()
    assert device.wait_closed() and device.ending.code == SHUTTING_DOWN
    broker.start()
    assert mqtt("device").is_resumed


class Publisher:
    """Publishes numbers at QoS 2, and keeps what a sender must keep from one connection to the next."""

    def __init__(self, count):
        self.unsent, self.unreceived, self.unreleased = list(range(count, 0, -1)), [], []

    def resume(self, client):
        self.client = client
        for number in self.unreleased:
            client.acknowledge(PUBREL, number)
        for number in self.unreceived:
            client.publish(TOPIC, b"%d" % number, 2, number=number, flags=DUP)

    def step(self):
        while self.unsent and len(self.unreceived) + len(self.unreleased) < 20:
            self.unreceived.append(number := self.unsent.pop())
            self.client.publish(TOPIC, b"%d" % number, 2, number=number)
        if not self.unreceived + self.unreleased:
            return
        kind, body = self.client.read()
        number = int.from_bytes(body[:2], "big")
        assert number == {PUBREC: self.unreceived, PUBCOMP: self.unreleased}[kind].pop(0)
        if kind == PUBREC:
            self.unreleased.append(number)
            self.client.acknowledge(PUBREL, number)


class Subscriber:
    """Takes a QoS 2 message when it is released, as paho does."""

    def __init__(self):
        self.client, self.unreleased, self.taken = None, {}, []

    def step(self):
        kind, body = self.client.read()
        if kind == PUBREL:
            number = int.from_bytes(body[:2], "big")
            self.taken += [self.unreleased.pop(number)] if number in self.unreleased else []
            self.client.acknowledge(PUBCOMP, number)
        else:
            message = self.client.publication(kind, body)
            assert self.unreleased.setdefault(message.number, int(message.payload)) == int(message.payload)
            self.client.acknowledge(PUBREC, message.number)


@pytest.mark.parametrize("tenants", [("acme", "acme"), ("acme", "globex"), ("globex", "acme")], ids="-to-".join)
def test_a_qos_2_stream_comes_exactly_once_and_in_order_across_crashes(world, tenants):
    def connect(tenant, client_id):
        return world.closing(Packets(broker, agents[tenant], 3, client_id, clean=False))

    def held():
        return [broker.metric("broker_held_bytes", tenant=it) for it in tenants]

    region, count, chance = world.region(), 300, random.Random(1)
    broker, agents = world.standalone(region).start(), {it: region.enroll(it) for it in tenants}
    region.apply({"acme": '[[share]]\nwith = ["globex"]\nread = ["/topic/x"]\nwrite = ["/topic/x"]\n'})
    publisher, subscriber = Publisher(count), Subscriber()
    assert connect(tenants[1], "reader").subscribe(TOPIC, 2) == 2
    idle = held()
    for goal in [*sorted(chance.sample(range(count - 50), 6)), count]:
        crash(broker)
        subscriber.client = connect(tenants[1], "reader")
        publisher.resume(connect(tenants[0], "sender"))
        while len(subscriber.taken) < goal:
            publisher.step()
            accepted = count - len(publisher.unsent) - len(publisher.unreceived)
            # The subscriber stays a little behind, so that each crash finds messages at every stage.
            while len(subscriber.taken) < accepted - (20 if accepted < count else 0):
                subscriber.step()
    assert subscriber.taken == list(range(1, count + 1))
    while publisher.unreceived + publisher.unreleased:
        publisher.step()
    wait_until(lambda: held() == idle, what="every finished exchange to be forgotten")
