"""Two stock client libraries, stomp.py and stomp.js, behind one set of calls that each wait for the broker."""

import base64
import itertools
import json
import queue
import subprocess
import threading
from pathlib import Path

from harness.clients import Client, Message, Refused
from harness.processes import PATIENCE
from harness.stomp_client import Stomp

STOMPJS = Path(__file__).with_name("stompjs")


class Library(Client):
    _names = itertools.count()

    def request(self, command, headers, body=""):
        raise NotImplementedError

    def settle(self, command, message, headers):
        raise NotImplementedError

    def send(self, destination, body, headers=None, **more):
        self.request("SEND", {"destination": destination, **(headers or {}), **more}, body)

    def subscribe(self, destination, headers=None, **more):
        name = f"s{next(self._names)}"
        self.request("SUBSCRIBE", {"destination": destination, "id": name, **(headers or {}), **more})
        return name

    def ack(self, message, **headers):
        self.settle("ACK", message, headers)

    def nack(self, message, **headers):
        self.settle("NACK", message, headers)

    def transaction(self, command, name):
        self.request(command, {"transaction": name})

    def texts(self, count):
        return [self.receive().text for _ in range(count)]


class StompPy(Library):
    def __init__(self, broker, identity, client_id=None):
        self._client = Stomp(broker.stomp_port, identity, broker.identity.dir / "ca.pem", client_id=client_id)
        self.poll, self.close = self._client.poll, self._client.close

    def request(self, command, headers, body=""):
        counted = {"content-length": str(len(body))} if isinstance(body, bytes) else {}
        self._client.request(command, {**headers, **counted}, body)

    def settle(self, command, message, headers):
        self.request(command, {"id": message.headers["ack"], **headers})


class StompJs(Library):
    def __init__(self, broker, identity, client_id=None, version="1.2"):
        assert (STOMPJS / "node_modules").is_dir(), "run `make test` once, or `npm ci` in tests/broker/stompjs"
        files = [identity.dir / "key.pem", identity.dir / "cert.pem", broker.identity.dir / "ca.pem"]
        headers = {"client-id": client_id} if client_id else {}
        options = {"port": broker.stomp_port, "files": list(map(str, files)), "version": version, "headers": headers}
        command = ["node", STOMPJS / "client.js", json.dumps(options)]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self._answers, self._messages = queue.Queue(), queue.Queue()
        self._nowhere = f"/topic/T.{identity.tenant}.nowhere"
        threading.Thread(target=self._listen, daemon=True).start()
        assert self._answer()["version"] == version

    def _listen(self):
        with self._process.stdout as lines:
            for frame in map(json.loads, lines):
                message = Message(base64.b64decode(frame["body"]), frame["headers"])
                (self._messages if frame["command"] == "MESSAGE" else self._answers).put((frame["command"], message))
        self._answers.put(("ERROR", Message(b"the broker closed the connection", {})))

    def _answer(self):
        command, message = self._answers.get(timeout=PATIENCE)
        if command == "ERROR":
            raise Refused(f"{message.headers.get('message')}\n{message.text}")
        return message.headers

    def _write(self, command, headers, body=""):
        body = {"bytes": base64.b64encode(body).decode()} if isinstance(body, bytes) else {"text": body}
        print(json.dumps({"command": command, "headers": headers, "body": body}), file=self._process.stdin, flush=True)

    def request(self, command, headers, body=""):
        self._write(command, {**headers, "receipt": f"r{next(self._names)}"}, body)
        self._answer()

    def settle(self, command, message, headers):
        self.request(command, {"message": message.headers, **headers})

    def transaction(self, command, name):
        """stomp.js asks no receipt for these, so one for a later frame stands in."""
        self._write(command, {"transaction": name})
        try:
            self.send(self._nowhere, "")
        except Refused:
            self._answer()
            raise

    def poll(self, timeout):
        try:
            return self._messages.get(timeout=timeout)[1]
        except queue.Empty:
            return None

    def close(self):
        self._process.stdin.close()
        self._process.wait(PATIENCE)
