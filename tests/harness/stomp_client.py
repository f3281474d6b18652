"""stomp.py, made to wait for each answer."""

import contextlib
import itertools
import queue
import socket
import ssl
import threading

import stomp

from harness.clients import Client, Message, Refused
from harness.processes import PATIENCE


class Stomp(Client, stomp.ConnectionListener):
    """With no `ca` it speaks plain TCP."""

    def __init__(self, port, identity=None, ca=None, user=None, password=None, client_id=None):
        address = [("127.0.0.1", port)]
        self._numbers = itertools.count()
        self._answers = queue.Queue()
        self._messages = queue.Queue()
        self._closed = threading.Event()
        self._rejecting = set()
        self.connection = stomp.Connection12(address, reconnect_attempts_max=1, auto_decode=False, timeout=PATIENCE)
        self.connection.set_listener("", self)
        if ca:
            files = {"key_file": identity.dir / "key.pem", "cert_file": identity.dir / "cert.pem"} if identity else {}
            self.connection.set_ssl(address, ca_certs=str(ca), **files)
            self._notice_the_end()
        try:
            self.connection.connect(user, password, headers={"client-id": client_id} if client_id else {})
        except (stomp.exception.StompException, OSError) as error:
            raise Refused("the connection failed") from error
        try:
            self._answer()
        except Refused:
            self.close()
            raise

    def _notice_the_end(self):
        """Over TLS, stomp.py 9.0 takes the end of the stream for a pause, and polls for ever."""
        transport = self.connection.transport

        def receive():
            try:
                data = transport.socket.recv(65536)
                # ActiveMQ holds back its next small write until this one is acknowledged, which Linux delays by 40 ms.
                transport.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
            except (ssl.SSLWantReadError, ssl.SSLWantWriteError):
                raise
            except (OSError, AttributeError):
                data = b""
            if not data:
                transport.running = False
                self.on_disconnected()
            return data

        transport.receive = receive

    def on_connected(self, frame):
        self._answers.put(None)

    def on_receipt(self, frame):
        self._answers.put(None)

    def on_error(self, frame):
        self._answers.put(f"{frame.headers.get('message')}\n{frame.body}")

    def on_disconnected(self):
        self._closed.set()
        self._answers.put("the broker closed the connection")

    def on_message(self, frame):
        if frame.headers["subscription"] in self._rejecting:
            self.connection.nack(frame.headers["ack"])
        self._messages.put(Message(frame.body or b"", frame.headers))

    def _answer(self):
        if (error := self._answers.get(timeout=PATIENCE)) is not None:
            raise Refused(error)

    def request(self, command, headers, body=""):
        """Sends a frame and waits for its receipt."""
        try:
            self.connection.send_frame(command, {**headers, "receipt": f"r{next(self._numbers)}"}, body)
        except (stomp.exception.NotConnectedException, OSError) as error:
            raise Refused("the broker closed the connection") from error
        self._answer()

    def send(self, destination, body, headers=None, reply_to=None, persistent=False):
        headers = {"destination": destination, "persistent": str(persistent).lower(), **(headers or {})}
        if reply_to:
            headers["reply-to"] = reply_to
        if isinstance(body, bytes):
            headers["content-length"] = str(len(body))
        self.request("SEND", headers, body)

    def subscribe(self, destination, durable=None, reject=False):
        headers = {"destination": destination, "id": f"s{next(self._numbers)}"}
        if durable:
            headers["activemq.subscriptionName"] = durable
        if reject:
            headers["ack"] = "client-individual"
            self._rejecting.add(headers["id"])
        self.request("SUBSCRIBE", headers)

    def temporary_queue(self):
        """Makes a temporary queue, subscribes to it, and returns its name."""
        name = f"/temp-queue/q{next(self._numbers)}"
        self.subscribe(name)
        return name

    def temporary_topic(self):
        name = f"/temp-topic/t{next(self._numbers)}"
        self.subscribe(name)
        return name

    def poll(self, timeout):
        try:
            return self._messages.get(timeout=timeout)
        except queue.Empty:
            return None

    def wait_closed(self, timeout):
        return self._closed.wait(timeout)

    def close(self):
        with contextlib.suppress(Refused):
            if not self._closed.is_set():
                self.request("DISCONNECT", {})
        # Only stomp.py's own thread may touch the TLS session. It cleans up when the TCP stream ends.
        if (stream := self.connection.transport.socket) is not None:
            with contextlib.suppress(OSError):
                socket.socket.shutdown(stream, socket.SHUT_RDWR)
        self.connection.transport.io_thread.join(PATIENCE)
