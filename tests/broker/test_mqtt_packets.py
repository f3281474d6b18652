"""MQTT packet by packet: exchanges that are cut half-way, flow control, and bad input."""

import pytest
from broker.packets import (
    CONNACK,
    CONNECT,
    DISCONNECT,
    DUP,
    PINGREQ,
    PUBACK,
    PUBCOMP,
    PUBLISH,
    PUBREC,
    PUBREL,
    SUBSCRIBE,
    UNSUBSCRIBE,
    Packets,
    connect,
    length,
    listed,
    packet,
    publish,
    short,
    string,
)

from harness.mqtt import (
    ALIAS_INVALID,
    KEEP_ALIVE_TIMEOUT,
    MALFORMED,
    NOT_AUTHORIZED,
    PROTOCOL_ERROR,
    TOO_LARGE,
    TOPIC_INVALID,
    Mqtt,
)

pytestmark = pytest.mark.xdist_group("mqtt-packets")
in_both_versions = pytest.mark.parametrize("version", [3, 5])

MAX_BODY = 100_000
TOPIC = "T/acme/x"


@pytest.fixture(scope="module")
def broker(module_world, region):
    settings = {"max_body_bytes": MAX_BODY, "frame_timeout": "2s", "handshake_timeout": "2s"}
    broker = module_world.standalone(region, settings, name="mqtt-packets").start()
    yield broker
    assert "panicked" not in broker.log()


@pytest.fixture
def version():
    return 5


@pytest.fixture
def bare(world, broker, agent, version):
    return lambda client_id=None, **options: world.closing(
        Packets(broker, agent("acme"), version, client_id, **options)
    )


@pytest.fixture
def topic(name):
    return f"T/acme/{name}"


@pytest.fixture
def bystander(world, broker, agent, topic):
    """A client of the same tenant, which must still be served when the test ends."""
    client = world.closing(Mqtt(broker, agent("acme"), topic, clean=True))
    assert client.subscribe(topic, 2)
    yield client
    client.publish(topic, "still served")
    assert client.receive() == b"still served"


@in_both_versions
@pytest.mark.parametrize("clean", [True, False])
def test_a_repeated_qos_2_publication_is_delivered_once_until_it_is_released(bare, bystander, topic, name, clean):
    client = bare(name, clean=clean)
    for payload in (b"first", b"second"):
        for flags in (0, DUP):
            client.publish(topic, payload, 2, number=7, flags=flags)
            assert client.answer(PUBREC, 7) == 0
        client.acknowledge(PUBREL, 7)
        assert client.answer(PUBCOMP, 7) == 0
        assert bystander.receive() == payload


def test_a_refused_qos_2_publication_frees_its_id(bare, bystander, topic, name):
    client = bare(name, clean=False)
    client.publish("T/globex/x", b"denied", 2)
    assert client.answer(PUBREC, 1) == NOT_AUTHORIZED
    client.acknowledge(PUBREL, 1)
    assert client.answer(PUBCOMP, 1) == 0x92
    client.publish(topic, b"allowed", 2)
    assert (client.answer(PUBREC, 1), bystander.receive()) == (0, b"allowed")


@in_both_versions
@pytest.mark.parametrize("qos", [1, 2])
def test_an_unanswered_delivery_comes_again_with_its_id(bare, topic, name, qos):
    client, sender = bare(name, clean=False), bare(f"{name}-sender")
    assert client.subscribe(topic, qos) == qos
    sender.publish(topic, b"body", qos)
    first = client.receive()
    assert not first.is_duplicate
    # More often than a JMS message is redelivered.
    for _ in range(8):
        assert bare(name, clean=False).receive() == first._replace(is_duplicate=True)


def test_what_a_member_leaves_unanswered_goes_to_another(bare, topic, name):
    first, second, sender = (bare(name + it) for it in "abc")
    first.subscribe(f"$share/g/{topic}", 1)
    sender.publish(topic, b"job", 1)
    assert first.receive().payload == b"job"
    second.subscribe(f"$share/g/{topic}", 1)
    first.close()
    assert second.receive().payload == b"job"


def test_no_more_deliveries_are_unanswered_than_the_clients_receive_maximum(bare, topic, name):
    client, sender = bare(name, properties=b"\x21" + short(2)), bare(f"{name}-sender")
    for level in "ab":
        client.subscribe(f"{topic}/{level}", 1)
    for number, level in enumerate("aabb", 1):
        sender.publish(f"{topic}/{level}", b"", 1, number=number)
        sender.answer(PUBACK, number)
    for message in [client.receive(), client.receive()]:
        client.ping()
        client.acknowledge(PUBACK, message.number)
        client.receive()


def test_a_client_that_passes_the_brokers_receive_maximum_is_closed(bare, topic, name):
    client, numbers = bare(name), range(1, 4097)
    client.write(b"".join(publish(5, topic, b"", 2, number) for number in numbers))
    assert not any(client.answer(PUBREC, number) for number in numbers)
    client.publish(topic, b"", 2, number=5000)
    assert client.last_codes() == [0x93]


def test_a_reason_string_is_left_out_if_the_client_has_no_room_or_no_wish_for_it(bare, name):
    for properties, has_reason in [(b"", True), (b"\x27" + (30).to_bytes(4, "big"), False), (b"\x17\0", False)]:
        client = bare(name, properties=properties)
        client.publish("T/globex/x", b"", 1)
        body = client.expect(PUBACK)
        assert (body[2], b"DENY WRITE" in body) == (NOT_AUTHORIZED, has_reason)


@pytest.mark.parametrize("size", [1, 6])
def test_a_client_that_has_no_room_for_a_connack_is_closed(bare, bystander, name, size):
    client = bare()
    client.write(connect(5, name, properties=b"\x27" + size.to_bytes(4, "big")))
    assert client.last_codes() == [TOO_LARGE] * (size > 1)


def test_a_message_expiry_of_zero_is_taken(bare, bystander, topic, name):
    client = bare(name)
    client.publish(f"{topic}/unread", b"", 1, properties=b"\x26" + string("a") + string("b") + b"\x02\0\0\0\0")
    assert client.answer(PUBACK, 1) == 0


def test_a_disconnect_may_ask_for_the_will(bare, bystander, topic, name):
    bare(name, will=(topic, "asked for")).write(packet(DISCONNECT, b"\x04"))
    assert bystander.receive() == b"asked for"


@in_both_versions
def test_a_silent_client_is_closed_and_its_will_is_sent(bare, bystander, topic, name, version):
    patient, silent = bare(f"{name}-patient"), bare(name, keep_alive=1, will=(topic, "silent"))
    assert silent.last_codes() == [KEEP_ALIVE_TIMEOUT] * (version == 5)
    assert bystander.receive() == b"silent"
    patient.ping()


@in_both_versions
def test_packets_may_be_split_anywhere_and_need_not_wait_for_the_connack(bare, bystander, topic, name, version):
    data = connect(version, name) + publish(version, topic, b"x" * 200, 1) + packet(DISCONNECT)
    for size in (1, len(data)):
        client = bare()
        for at in range(0, len(data), size):
            client.write(data[at : at + size])
        client.expect(CONNACK)
        assert (client.answer(PUBACK, 1), client.last_codes(), bystander.receive()) == (0, [], b"x" * 200)


def bad_packets(version):
    """Each has the code that version 5 gives for it. Version 3 can only close the connection."""
    head, filters = short(1) + listed(version), string(TOPIC) + b"\0"
    yield "a reserved type", b"\0\0", MALFORMED
    yield "a length of five bytes", b"\x30\xff\xff\xff\xff\x01", MALFORMED
    yield "QoS 3", packet(PUBLISH | 6, string(TOPIC), head), MALFORMED
    yield "a packet id of 0", publish(version, TOPIC, b"", 1, 0), MALFORMED
    yield "a topic that passes the packet's end", packet(PUBLISH, short(100), b"T"), MALFORMED
    yield "a topic that is not UTF-8", publish(version, b"T/acme/\xff", b""), MALFORMED
    yield "wrong flags", packet(SUBSCRIBE & 0xF0, head, filters), MALFORMED
    yield "a filter with no options", packet(SUBSCRIBE, head, string(TOPIC)), MALFORMED
    yield "a PINGREQ with a body", packet(PINGREQ, b"x"), MALFORMED
    yield "a wildcard in a topic", publish(version, "T/acme/#", b""), TOPIC_INVALID
    yield "a NUL in a topic", publish(version, "T/acme/\0", b""), TOPIC_INVALID
    yield "an empty topic", publish(version, "", b""), TOPIC_INVALID
    yield "a second CONNECT", connect(version, "again"), PROTOCOL_ERROR
    yield "a server's packet", packet(0xD0), PROTOCOL_ERROR
    yield "a duplicate at QoS 0", publish(version, TOPIC, b"", flags=DUP), PROTOCOL_ERROR
    yield "no filter to subscribe to", packet(SUBSCRIBE, head), PROTOCOL_ERROR
    yield "no filter to unsubscribe from", packet(UNSUBSCRIBE, head), PROTOCOL_ERROR
    yield "too large a payload", publish(version, TOPIC, b"x" * (MAX_BODY + 1)), TOO_LARGE
    yield "the promise of a huge packet", bytes([PUBLISH]) + length(200 << 20), TOO_LARGE
    yield "too many filters", packet(SUBSCRIBE, head, filters * 1025), TOO_LARGE
    if version == 5:
        for what, properties, code in [
            ("an unknown property", b"\x7f\0", MALFORMED),
            ("a property that is cut short", b"\x26\0\x09a", MALFORMED),
            ("a NUL in a property", b"\x26" + string("a") + string("\0"), MALFORMED),
            ("too high an alias", b"\x23" + short(65), ALIAS_INVALID),
            ("a subscription identifier", b"\x0b\x01", PROTOCOL_ERROR),
            ("too many properties", b"\x26\0\0\0\0" * 2000, TOO_LARGE),
            ("too many bytes of properties", b"\x26\0\0\0\0" * 60_000, TOO_LARGE),
        ]:
            yield what, publish(5, TOPIC, b"", properties=properties), code
        yield "an unknown alias", publish(5, "", b"", properties=b"\x23" + short(1)), PROTOCOL_ERROR
        yield "a late session expiry", packet(DISCONNECT, b"\0", listed(5, b"\x11\0\0\0\x01")), PROTOCOL_ERROR


@in_both_versions
def test_a_bad_packet_closes_only_its_own_connection(bare, bystander, topic, name, version):
    found, expected = {}, {}
    for what, data, code in bad_packets(version):
        client = bare(name, will=(topic, what))
        client.write(data + publish(version, topic, b"after the bad packet"))
        found[what] = client.last_codes(), bystander.receive()
        expected[what] = [code] * (version == 5), what.encode()
    assert found == expected
    bare(name).publish(topic, b"x" * MAX_BODY)
    assert bystander.receive() == b"x" * MAX_BODY


def test_a_bad_connect_is_refused_with_its_code(bare, bystander, topic):
    for data, codes in [
        (connect(6, "a"), [1]),
        (connect(3, "a").replace(b"MQTT", b"MQXX"), [1]),
        (connect(3, "", clean=False), [2]),
        (connect(3, "a" * 3000), [2]),
        (connect(5, "a\0"), [0x85]),
        (connect(5, "a", properties=b"\x15" + string("SCRAM-SHA-1")), [0x8C]),
        (connect(5, "a", properties=b"\x7f"), [MALFORMED]),
        (connect(5, "a", will=("T/acme/#", "")), [TOPIC_INVALID]),
        (connect(5, "a", will=("T/globex/x", "")), [NOT_AUTHORIZED]),
        (connect(3, "a", will=("T/globex/x", "")), [5]),
        (packet(CONNECT, connect(3, "a")[2:-1]), []),
        (bytes([CONNECT]) + length(200 << 20), []),
    ]:
        client = bare()
        client.write(data + publish(3, topic, b"after the bad packet"))
        assert client.last_codes() == codes, data[:40]


def test_a_truncated_packet_is_never_delivered_and_does_not_hold_its_connection(bare, bystander, topic, name):
    stranger, stalled, gone = bare(), bare(name), bare(f"{name}-gone")
    stranger.write(connect(5, "a")[:-1])
    for client in (stalled, gone):
        client.write(publish(5, topic, b"truncated")[:-1])
    gone.close()
    assert (stranger.last_codes(), stalled.last_codes()) == ([], [0x83])


def test_a_qos_2_id_that_another_agent_left_open_hides_no_message(world, broker, agent, name):
    reader = world.closing(Mqtt(broker, agent("acme"), f"{name}-reader", clean=True))
    assert reader.subscribe(f"T/acme/{name}")
    for who, payload in [("a2", b"left open"), ("a1", b"new"), ("a1", b"a repeat")]:
        client = world.closing(Packets(broker, agent("acme", who), 3, name, clean=False))
        client.publish(f"T/acme/{name}", payload, 2)
        assert client.answer(PUBREC, 1) == 0
    reader.publish(f"T/acme/{name}", "marker")
    assert reader.before(b"marker") == [b"left open", b"new"]


def test_deliveries_that_wait_for_the_window_end_with_their_subscription(world, broker, agent, name):
    receive_maximum, topic = b"\x21" + short(1), f"T/acme/{name}"
    client = world.closing(Packets(broker, agent("acme"), 5, name, properties=receive_maximum))
    sender = world.closing(Packets(broker, agent("acme"), 5, f"{name}-sender"))
    before = broker.memory()
    for number in range(1000):
        assert client.subscribe(topic, 1) == 1
        sender.publish(topic, bytes(MAX_BODY), 1)
        assert sender.answer(PUBACK, 1) == 0
        if number == 0:
            client.receive()
        client.ping()
        client.write(packet(UNSUBSCRIBE, short(1), listed(5), string(topic)))
        client.read()
    assert broker.memory() - before < 1000 * MAX_BODY / 2
