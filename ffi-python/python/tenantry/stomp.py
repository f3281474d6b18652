"""A stomp.py client that signs or seals what it sends, and verifies what it receives.

It needs the extra `tenantry[stomp]`.
"""

from __future__ import annotations

import contextlib
import itertools
import re
import select
import socket
import ssl
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from stomp.protocol import Protocol12
from stomp.transport import Transport

from . import SIGNATURE_PROPERTY, Error, Identity, Node, Signer, UnavailableError, VerificationError
from ._errors import of_broker

if TYPE_CHECKING:
    from typing_extensions import Buffer, Self

__all__ = ["Client", "Message"]

_T = TypeVar("_T")
_PIECE = 1 << 16
_STACK_FRAME = re.compile(r"^\tat ", re.MULTILINE)
_JAVA_KINDS = {
    "SecurityException": "denied",
    "IOException": "io",
    "InvalidDestinationException": "invalid_argument",
    "InvalidSelectorException": "invalid_argument",
    "ProtocolException": "invalid_argument",
}


@dataclass(frozen=True)
class Message:
    """A message that verified. The signature covers `body` and `destination`, and none of the `headers`."""

    body: bytes
    signer: Signer
    destination: str
    sealed: bool
    headers: Mapping[str, str]


@dataclass(frozen=True)
class _Refusal:
    kind: str
    reason: str


def _kind_of_error(frame: Any) -> str:
    """The kind that an ERROR frame names, or else the one that fits the Java exception behind it."""
    if "tenantry_error" in frame.headers:
        return str(frame.headers["tenantry_error"])
    # ActiveMQ sends a stack trace, which starts with the exception's class, for every error but a SecurityException.
    trace = bytes(frame.body).decode(errors="replace")
    if not _STACK_FRAME.search(trace):
        return "denied"
    return _JAVA_KINDS.get(trace.split(maxsplit=1)[0].rstrip(":").rpartition(".")[2], "unavailable")


class _Transport(Transport):  # type: ignore[misc]
    """stomp.py's own TLS takes no context, and does not notice when the broker closes the connection."""

    def __init__(self, connection: ssl.SSLSocket, address: tuple[str, int]) -> None:
        super().__init__([address], auto_decode=False)
        connection.setblocking(False)
        self.socket, self.current_host_and_port = connection, address
        self.failure: OSError | None = None
        self._connection = connection
        self._in_openssl, self._sending = threading.Lock(), threading.Lock()

    def _when_ready(self, operation: Callable[[Any], _T], argument: object) -> _T:
        """Lets one thread read while another writes, though OpenSSL admits one at a time."""
        while True:
            poll = select.poll()
            with self._in_openssl:
                try:
                    return operation(argument)
                except ssl.SSLWantReadError:
                    poll.register(self._connection, select.POLLIN)
                except ssl.SSLWantWriteError:
                    poll.register(self._connection, select.POLLOUT)
                except OSError as error:
                    self.failure = self.failure or error
                    raise
            poll.poll(500)

    def receive(self) -> bytes:
        return self._when_ready(self._connection.recv, _PIECE)

    def send(self, encoded_frame: bytes) -> None:
        rest = memoryview(encoded_frame)
        with self._sending:
            while rest:
                rest = rest[self._when_ready(self._connection.send, rest[:_PIECE]) :]

    def cleanup(self) -> None:
        with self._in_openssl:
            # The shutdown wakes the reader, which may be waiting in poll.
            with contextlib.suppress(OSError):
                socket.socket.shutdown(self._connection, socket.SHUT_RDWR)
            self._connection.close()


class _Events:
    """What the broker has said, as stomp.py's thread reports it."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.connected = False
        self.messages: deque[Any] = deque()
        self.receipts: set[str] = set()
        self.refusals: dict[str | None, _Refusal] = {}
        self.closed = False

    def _note(self, change: Callable[[], object]) -> None:
        with self.changed:
            change()
            self.changed.notify_all()

    def on_connected(self, _: Any) -> None:
        self._note(lambda: setattr(self, "connected", True))

    def on_disconnected(self) -> None:
        self._note(lambda: setattr(self, "closed", True))

    def on_message(self, frame: Any) -> None:
        self._note(lambda: self.messages.append(frame))

    def on_receipt(self, frame: Any) -> None:
        self._note(lambda: self.receipts.add(frame.headers["receipt-id"]))

    def on_error(self, frame: Any) -> None:
        refusal = _Refusal(_kind_of_error(frame), frame.headers.get("message", "no reason was given"))
        self._note(lambda: self.refusals.setdefault(frame.headers.get("receipt-id"), refusal))


class Client:
    """One STOMP connection over mutual TLS, to a broker of `region` or else of the node's own.

    Each call waits up to `timeout` seconds for the broker's receipt. A broker closes a connection when the certificate
    that opened it expires; calls then raise `UnavailableError`, and a new client uses the renewed certificate.

    A signature binds each name as it is given. With `plain_names`, for a tenant whose policy says `names = "plain"`, it
    binds the tenant-qualified name instead, and `Message.destination` is that name.
    """

    def __init__(
        self,
        node: Node,
        host: str,
        port: int,
        *,
        region: str | None = None,
        timeout: float = 30,
        plain_names: bool = False,
    ) -> None:
        self._node, self._timeout, self._plain_names = node, timeout, plain_names
        self._numbers = itertools.count(1)
        self._signed_for: dict[str, str | None] = {}
        self._events = _Events()
        context = node.ssl_context(region)
        try:
            connection = context.wrap_socket(socket.create_connection((host, port), timeout), server_hostname=host)
        except ssl.SSLCertVerificationError as error:
            kind = getattr(error.__cause__, "kind", "untrusted")
            raise VerificationError(kind, f"the broker at {host}:{port} is not trusted: {error}") from error
        except OSError as error:
            raise UnavailableError("unavailable", f"cannot connect to {host}:{port}: {error}") from error
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._transport = _Transport(connection, (host, port))
        self._transport.set_listener("tenantry", self._events)
        self._stomp = Protocol12(self._transport)
        self._transport.start()
        try:
            with contextlib.suppress(OSError):
                self._stomp.connect()
            self._wait(lambda: self._events.connected, timeout)
        except BaseException:
            self._transport.cleanup()
            raise

    def send(
        self,
        destination: str,
        body: Buffer,
        *,
        seal_to: Sequence[str | Buffer | Identity] | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        """Sends a persistent message to `/queue/NAME` or `/topic/NAME`: signed, or sealed to `seal_to`."""
        fields = {"persistent": "true", **(headers or {}), "destination": destination}
        if seal_to is None:
            body = memoryview(body).tobytes()
            fields[SIGNATURE_PROPERTY] = self._node.sign(body, self._signed_name(destination))
        else:
            body = self._node.seal(body, self._signed_name(destination), seal_to)
            fields.pop(SIGNATURE_PROPERTY, None)
        # Without a length, a broker ends the body at its first NUL byte, and may take it for text and recode it.
        self._request("SEND", {**fields, "content-length": str(len(body))}, body)

    def subscribe(
        self, destination: str, *, signed_for: str | None = None, headers: Mapping[str, str] | None = None
    ) -> None:
        """Subscribes. Messages must be signed for `destination`, or for `signed_for`, as dead letters are.

        Under a wildcard, each must be signed for the destination that the broker says it came from.
        """
        number = str(next(self._numbers))
        wildcard = any(mark in destination for mark in "*>,")
        self._signed_for[number] = signed_for or (None if wildcard else destination.partition("?")[0])
        fields = {**(headers or {}), "destination": destination, "id": number, "ack": "client-individual"}
        self._request("SUBSCRIBE", fields)

    def receive(self, timeout: float | None = None, *, ack: bool = True, max_age: int | None = None) -> Message:
        """The next message, verified or unsealed. With `ack=False`, call `ack` once it is dealt with.

        It raises `TimeoutError` if none comes. A message that does not verify raises `VerificationError`, and goes
        back to the broker with a NACK; the client stays usable.
        """
        with self._events.changed:
            self._wait(lambda: bool(self._events.messages) and not self._events.closed, timeout)
            frame = self._events.messages.popleft()
        try:
            message = self._open(frame.body, frame.headers, max_age)
        except VerificationError:
            self._request("NACK", {"id": frame.headers["ack"]})
            raise
        if ack:
            self.ack(message)
        return message

    def ack(self, message: Message) -> None:
        """Tells the broker that a message from `receive(ack=False)` is dealt with."""
        self._request("ACK", {"id": message.headers["ack"]})

    def close(self) -> None:
        """Disconnects. The broker takes back the messages that were not acknowledged."""
        with contextlib.suppress(Error, TimeoutError):
            self._request("DISCONNECT", {})
        self._transport.cleanup()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _signed_name(self, destination: str) -> str:
        return self._node.identity.signed_name(destination) if self._plain_names else destination

    def _open(self, body: bytes, headers: Mapping[str, str], max_age: int | None) -> Message:
        destination = self._signed_name(self._signed_for[headers["subscription"]] or headers["destination"])
        signature = headers.get(SIGNATURE_PROPERTY)
        if signature is not None:
            signer = self._node.verify(body, signature, destination, max_age=max_age)
        else:
            try:
                body, signer = self._node.unseal(body, destination, max_age=max_age)
            except Error as error:
                raise type(error)(error.kind, f"a message without {SIGNATURE_PROPERTY}: {error}") from None
        return Message(body, signer, destination, signature is None, headers)

    def _request(self, command: str, fields: dict[str, str], body: bytes = b"") -> None:
        if any(mark in name for name in fields for mark in ":\\\r\n\0") or any("\0" in it for it in fields.values()):
            raise ValueError("a header's name cannot hold ':', '\\' or a line end, and no header can hold NUL")
        receipt = str(next(self._numbers))
        # If the write fails, the reader learns why.
        with contextlib.suppress(OSError):
            self._stomp.send_frame(command, {**fields, "receipt": receipt}, body)
        with self._events.changed:
            self._wait(lambda: receipt in self._events.receipts, self._timeout, receipt)
            self._events.receipts.remove(receipt)

    def _wait(self, done: Callable[[], bool], timeout: float | None, receipt: str | None = None) -> None:
        events = self._events
        with events.changed:
            events.changed.wait_for(lambda: done() or events.closed or receipt in events.refusals, timeout)
            if done():
                return
            if receipt in events.refusals and (receipt is not None or not events.connected):
                refusal = events.refusals.pop(receipt)
                raise of_broker(refusal.kind, f"the broker refused: {refusal.reason}")
            if events.closed or None in events.refusals:
                last = events.refusals.get(None)
                reason = last.reason if last else self._transport.failure or "no reason was given"
                raise UnavailableError("unavailable", f"the connection has ended: {reason}")
        raise TimeoutError(f"the broker sent nothing in {timeout} s")
