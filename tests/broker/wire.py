"""A bare STOMP connection, for tests that need exact bytes, pipelining or a client that does not read."""

import collections
import itertools
import socket
import ssl

from harness.clients import Client, Message, Refused
from harness.processes import PATIENCE
from harness.trust import tls_context


class Closed(Refused):
    """The broker ended the connection."""


def frame(command, headers=None, body=b""):
    lines = [command, *(f"{name}:{'true' if value is True else value}" for name, value in (headers or {}).items())]
    return "\n".join(lines).encode() + b"\n\n" + (body.encode() if isinstance(body, str) else body) + b"\0"


class Wire(Client):
    """Headers are neither escaped nor unescaped, and bodies hold no NUL. With `hello=None` it sends no CONNECT."""

    def __init__(self, broker, identity, hello=(), ca=None, port=None, inside=None):
        plain = socket.create_connection(("127.0.0.1", port or broker.stomp_port), PATIENCE)
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        context = tls_context(identity, ca or broker.identity.dir / "ca.pem")
        self.socket = context.wrap_socket(plain, server_hostname="127.0.0.1")
        if inside:
            self.socket = inside(self.socket, port)
        self._numbers = itertools.count()
        self._pieces = []
        self._frames = collections.deque()
        self._messages = collections.deque()
        if hello is not None:
            try:
                self.write(frame("CONNECT", {"accept-version": "1.2", **dict(hello)}))
                self.connected = self.answer()
            except Refused:
                self.close()
                raise

    def write(self, data):
        try:
            self.socket.sendall(data)
        except (ConnectionError, ssl.SSLError) as error:
            raise Closed(error) from error

    def read(self):
        """The next frame's command, and the rest of it."""
        while not self._frames:
            try:
                data = self.socket.recv(1 << 16)
            except (ConnectionError, ssl.SSLError) as error:
                raise Closed(error) from error
            # ActiveMQ holds back its next small write until this one is acknowledged, which Linux delays by 40 ms.
            self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
            if not data:
                raise Closed("the broker closed the connection")
            *ends, rest = data.split(b"\0")
            for end in ends:
                self._frames.append(b"".join([*self._pieces, end]))
                self._pieces.clear()
            self._pieces.append(rest)
        head, _, body = self._frames.popleft().lstrip(b"\n").partition(b"\n\n")
        command, *lines = head.decode().split("\n")
        return command, Message(body, dict(line.partition(":")[::2] for line in reversed(lines)), lines)

    def answer(self):
        """The headers of the next frame that is no MESSAGE. An ERROR is raised."""
        while True:
            command, message = self.read()
            if command == "ERROR":
                raise Refused(f"{message.headers['message']}\n{message.text}")
            if command != "MESSAGE":
                return message.headers
            self._messages.append(message)

    def request(self, command, headers=None, body=b""):
        receipt = f"r{next(self._numbers)}"
        self.write(frame(command, {**(headers or {}), "receipt": receipt}, body))
        assert self.answer()["receipt-id"] == receipt

    def send(self, destination, body, **headers):
        self.request("SEND", {"destination": destination, **headers}, body)

    def send_all(self, destination, bodies, **headers):
        """Only the last has a receipt, which stands for all."""
        *most, last = bodies
        for body in most:
            self.write(frame("SEND", {"destination": destination, **headers}, body))
        self.send(destination, last, **headers)

    def subscribe(self, destination, headers=None, **more):
        name = f"s{next(self._numbers)}"
        self.request("SUBSCRIBE", {"destination": destination, "id": name, **(headers or {}), **more})
        return name

    def ack(self, message):
        self.request("ACK", {"id": message.headers["ack"]})

    def poll(self, timeout):
        if self._messages:
            return self._messages.popleft()
        self.socket.settimeout(timeout)
        try:
            command, message = self.read()
        except socket.timeout:
            return None
        finally:
            self.socket.settimeout(PATIENCE)
        if command != "MESSAGE":
            raise Refused(f"{command}: {message.text}")
        return message

    def texts(self, count):
        return [self.receive().text for _ in range(count)]

    def last_words(self):
        """The text of the ERROR frames between now and the end of the connection."""
        words = ""
        try:
            while True:
                command, message = self.read()
                words += message.text if command == "ERROR" else ""
        except Closed:
            return words

    def disconnect(self):
        """Returns once the broker has closed its end, and so has forgotten the connection."""
        self.request("DISCONNECT")
        self.last_words()
        self.close()

    def close(self):
        self.socket.close()
