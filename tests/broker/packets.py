"""A bare MQTT connection, for tests that need exact bytes or have to stop half-way through an exchange."""

import socket
import ssl
from typing import NamedTuple

from broker.wire import Closed

from harness.mqtt import FOR_EVER
from harness.processes import PATIENCE
from harness.trust import tls_context

# The first byte of each packet.
CONNECT, CONNACK, PUBLISH, PUBACK, PUBREC, PUBREL, PUBCOMP = 0x10, 0x20, 0x30, 0x40, 0x50, 0x62, 0x70
SUBSCRIBE, SUBACK, UNSUBSCRIBE, PINGREQ, PINGRESP, DISCONNECT = 0x82, 0x90, 0xA2, 0xC0, 0xD0, 0xE0
DUP = 0x08


def length(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + length(number >> 7)


def short(number):
    return number.to_bytes(2, "big")


def string(text):
    data = text.encode() if isinstance(text, str) else text
    return short(len(data)) + data


def packet(first, *parts):
    body = b"".join(parts)
    return bytes([first]) + length(len(body)) + body


def listed(version, properties=b""):
    """A list of properties, which only version 5 has."""
    return length(len(properties)) + properties if version == 5 else b""


def connect(version, client_id, clean=True, keep_alive=0, properties=b"", will=None):
    """The will is a topic and a payload."""
    expiry = b"" if clean else b"\x11" + FOR_EVER.to_bytes(4, "big")
    head = string("MQTT") + bytes([4 if version == 3 else version, clean << 1 | bool(will) << 2]) + short(keep_alive)
    last = listed(version) + b"".join(map(string, will)) if will else b""
    return packet(CONNECT, head, listed(version, expiry + properties), string(client_id), last)


def publish(version, topic, payload, qos=0, number=1, flags=0, properties=b""):
    head = string(topic) + (short(number) if qos else b"")
    return packet(PUBLISH | qos << 1 | flags, head, listed(version, properties), payload)


def tls_socket(broker, identity):
    plain = socket.create_connection(("127.0.0.1", broker.ports["mqtt+ssl"]), PATIENCE)
    plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return tls_context(identity, broker.identity.dir / "ca.pem").wrap_socket(plain, server_hostname="127.0.0.1")


class Publication(NamedTuple):
    payload: bytes
    qos: int
    number: int | None
    is_duplicate: bool


class Packets:
    """With no client id, it sends no CONNECT. The keywords are those of `connect`."""

    def __init__(self, broker, identity, version, client_id=None, **options):
        self.version, self.socket = version, tls_socket(broker, identity)
        if client_id is not None:
            self.write(connect(version, client_id, **options))
            body = self.expect(CONNACK)
            assert body[1] == 0, body
            self.is_resumed = body[0] == 1

    def write(self, data):
        self.socket.sendall(data)

    def _take(self, count):
        data = b""
        while len(data) < count:
            try:
                more = self.socket.recv(count - len(data))
            except (ConnectionError, ssl.SSLError) as error:
                raise Closed(error) from error
            if not more:
                raise Closed("the broker closed the connection")
            data += more
        return data

    def read(self):
        """The next packet's first byte, and its body."""
        first, digits = self._take(1)[0], self._take(1)
        while digits[-1] > 127:
            digits += self._take(1)
        return first, self._take(sum((digit & 127) << 7 * at for at, digit in enumerate(digits)))

    def expect(self, wanted):
        first, body = self.read()
        assert first == wanted, (hex(first), body)
        return body

    def answer(self, wanted, number):
        """The reason code of the next packet, which must be this acknowledgement."""
        body = self.expect(wanted)
        assert body[:2] == short(number)
        return body[2] if body[2:] else 0

    def acknowledge(self, kind, number):
        self.write(packet(kind, short(number)))

    def publish(self, topic, payload, qos=0, **options):
        self.write(publish(self.version, topic, payload, qos, **options))

    def subscribe(self, topic, qos):
        """Gives the code in the SUBACK."""
        self.write(packet(SUBSCRIBE, short(1), listed(self.version), string(topic), bytes([qos])))
        return self.expect(SUBACK)[-1]

    def receive(self):
        return self.publication(*self.read())

    def publication(self, first, body):
        assert first & 0xF0 == PUBLISH, (hex(first), body)
        qos, body = first >> 1 & 3, body[2 + int.from_bytes(body[:2], "big") :]
        number, body = (int.from_bytes(body[:2], "big"), body[2:]) if qos else (None, body)
        if self.version == 5:
            assert body[0] < 128, "the properties are too long for this client"
            body = body[1 + body[0] :]
        return Publication(body, qos, number, bool(first & DUP))

    def ping(self):
        """Returns once all before it has been stored, and fails if another packet comes first."""
        self.write(packet(PINGREQ))
        self.expect(PINGRESP)

    def last_codes(self):
        """The reason codes of the CONNACK and DISCONNECT packets between now and the end of the connection."""
        codes = []
        try:
            while True:
                first, body = self.read()
                assert first in (CONNACK, DISCONNECT), (hex(first), body)
                codes.append(body[first == CONNACK])
        except Closed:
            return codes

    def close(self):
        self.socket.close()
