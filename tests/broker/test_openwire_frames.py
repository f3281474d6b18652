"""OpenWire frames that no stock client writes, and the exact frames of a failover. They use the loose encoding."""

import itertools
import socket
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from broker.stores import QUEUE

from harness.processes import PATIENCE, wait_until
from harness.trust import tls_context

LIMIT = 100_000
NULL = b"\0"
REMOVE_INFO, CONNECTION_ERROR, RESPONSE, EXCEPTION_RESPONSE = 12, 16, 30, 31
OBJECT_MESSAGE, TEXT_MESSAGE = 26, 28


def string(text):
    return struct.pack(">BH", 1, len(text)) + text.encode()


def run(data):
    return struct.pack(">Bi", 1, len(data)) + data if data else NULL


def sized(frame):
    return struct.pack(">I", len(frame)) + frame


def nested_maps(depth):
    return b"\0\0\0\1\0\1m\x0b" * depth + b"\0\0\0\0"


class Client:
    def __init__(self, broker, identity, connection="ID:test", fails_over=False):
        plain = socket.create_connection(("127.0.0.1", broker.stomp_port), PATIENCE)
        context = tls_context(identity, identity.dir / "ca.pem")
        self.socket = context.wrap_socket(plain, server_hostname="127.0.0.1")
        self._input, self._ids, self._connection = self.socket.makefile("rb"), itertools.count(), connection
        self.socket.sendall(sized(b"\1ActiveMQ" + struct.pack(">i", 12) + NULL))
        assert [self.read()[0] for _ in range(2)] == [1, 2]
        assert self.ask(3, b"\1\x78" + string(connection) + NULL * 7 + bytes([fails_over]) + NULL * 2)[0] == RESPONSE

    def read(self):
        """The next frame's type and the rest of it, or None at the end."""
        if length := self._input.read(4):
            frame = self._input.read(int.from_bytes(length, "big"))
            return frame[0], frame[1:]
        return None

    def command(self, kind, fields):
        return struct.pack(">BiB", kind, next(self._ids), 1) + fields

    def ask(self, kind, fields):
        self.socket.sendall(sized(self.command(kind, fields)))
        return self.read()

    def message(self, number, content, properties=b"", is_compressed=False):
        """The fields of a persistent message."""
        producer = b"\1\x7b" + string(self._connection) + struct.pack(">qq", 1, 1)
        message_id = b"\1\x6e" + NULL + producer + struct.pack(">qq", number, 0)
        identity = producer + b"\1\x64" + string(QUEUE.removeprefix("/queue/")) + NULL * 2 + message_id + NULL
        headers = NULL + struct.pack(">iBBqBBqB", 0, 0, 1, 0, 4, 0, 0, 0)
        return identity + headers + run(content) + run(properties) + NULL * 2 + bytes([is_compressed])

    def send(self, number, text):
        return self.ask(TEXT_MESSAGE, self.message(number, sized(text.encode())))[0]

    def leave(self):
        assert self.ask(REMOVE_INFO, b"\1\x78" + string(self._connection) + bytes(8))[0] == RESPONSE

    def last_words(self):
        frames = list(iter(self.read, None))
        assert frames[-1][0] == CONNECTION_ERROR
        return frames[-1][1].decode(errors="replace")

    def close(self):
        self._input.close()
        self.socket.close()


@pytest.fixture
def dial(world, agent):
    return lambda broker, name="a1", **options: world.closing(Client(broker, agent("acme", name), **options))


def texts(messages):
    return [it.text for it in messages]


def test_a_bad_frame_closes_its_own_connection_with_the_reason(standalone, dial, wire):
    broker = standalone(max_body_bytes=LIMIT, frame_timeout="200ms").start()
    bystander = dial(broker, connection="ID:bystander")

    def message(client, *fields, **more):
        return sized(client.command(OBJECT_MESSAGE, client.message(1, *fields, **more)))

    faults = {
        "the limit is": lambda _: struct.pack(">I", 1 << 31),
        "it is empty": lambda _: sized(b""),
        "no command of type 99": lambda it: sized(it.command(99, b"")),
        "frame_timeout": lambda it: message(it, b"cut short")[:-5],
        "it ends within a value": lambda it: sized(message(it, b"cut short")[4:-5]),
        "objects are nested too deeply": lambda it: sized(it.command(4, b"\1\x6e\0" * 10_000)),
        "nested more than 32 deep": lambda it: message(it, b"", nested_maps(10_000)),
        "max_body_bytes": lambda it: message(it, zlib.compress(bytes(50 * LIMIT)), is_compressed=True),
        "cannot be inflated": lambda it: message(it, b"not zlib", is_compressed=True),
    }
    for number, (reason, make) in enumerate(faults.items()):
        client = dial(broker)
        client.socket.sendall(make(client))
        assert reason in client.last_words()
        assert bystander.send(number, reason) == RESPONSE
    # The largest and deepest that are allowed. No Java object looks like this, and the broker does not look.
    fields = bystander.message(99, zlib.compress(bytes(LIMIT)), nested_maps(32), is_compressed=True)
    assert bystander.ask(OBJECT_MESSAGE, fields)[0] == RESPONSE
    assert texts(wire(broker).rest_of(QUEUE)) == [*faults, ""]


def test_a_message_that_is_sent_again_after_a_failover_is_stored_once(standalone, dial, wire):
    broker = standalone().start()
    for has_crashed, numbers in [(False, [1, 2]), (False, [2, 3]), (True, [2, 3, 4])]:
        if has_crashed:
            broker.kill()
            broker.start()
        client = dial(broker, fails_over=True)
        assert [client.send(number, str(number)) for number in numbers] == [RESPONSE] * len(numbers)
    client.leave()
    # Another agent's message with the same id is no repeat.
    assert dial(broker, "a2", connection="ID:test", fails_over=True).send(4, "another's") == RESPONSE
    assert texts(wire(broker).rest_of(QUEUE)) == ["1", "2", "3", "4", "another's"]


def test_a_refused_message_is_not_taken_for_a_repeat(standalone, dial, wire):
    broker = standalone(tenant_max_bytes=1000).start()
    client, reader = dial(broker, fails_over=True), wire(broker)
    assert [client.send(number, "x" * 400) for number in (1, 2, 2)] == [RESPONSE, *[EXCEPTION_RESPONSE] * 2]
    reader.subscribe(QUEUE, ack="client")
    reader.ack(reader.receive())
    assert client.send(2, "room now") == RESPONSE and reader.receive().text == "room now"


def test_a_borrowed_id_does_not_make_a_stomp_consumer_settle_another_message(standalone, dial, wire):
    broker = standalone().start()
    for name in ("a1", "a2"):
        client = dial(broker, name)
        assert client.send(1, name) == RESPONSE
        client.leave()
    reader = wire(broker, hello={"accept-version": "1.1"})
    subscription = reader.subscribe(QUEUE, ack="client-individual")
    genuine, borrowed = reader.receive(), reader.receive()
    assert genuine.headers["message-id"] == "ID:test:1:1:1".replace(":", r"\c")
    reader.request("ACK", {"message-id": borrowed.headers["message-id"], "subscription": subscription})
    reader.disconnect()
    assert texts(wire(broker).rest_of(QUEUE)) == ["a1"]


def test_the_stock_client_fails_over_through_crashes_with_no_loss_and_no_repeat(world, standalone, agent, wire):
    broker, count = standalone().start(), 1500
    url = f"failover:({broker.url()})?maxReconnectDelay=50"
    client = world.jms(broker, agent("acme"), url=url)
    with ThreadPoolExecutor() as threads:
        sending = threads.submit(client.send, QUEUE, "one of many", persistent=True, times=count)
        for held in (100, 400, 700):
            wait_until(lambda least=held: broker.metric("broker_held_messages", tenant="acme") >= least)
            broker.kill()
            broker.start()
        sending.result()
    ids = [it.headers["message-id"] for it in wire(broker).rest_of(QUEUE)]
    assert len(ids) == len(set(ids)) == count
