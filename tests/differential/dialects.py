"""One connection in each protocol, behind one interface whose requests and deliveries are written in STOMP's terms."""

import queue
import re
from dataclasses import replace

import paho.mqtt.client as mqtt
from broker.wire import Wire, frame
from differential.cases import FORGED
from differential.steps import RemoveDurable, Send, Subscribe, Transaction, parts
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties

from harness.clients import Message, Refused
from harness.jms import Jms
from harness.processes import PATIENCE
from harness.trust import tls_context
from harness.websocket import WebWire

MARKER = "marker"
ESCAPES = {"\\": "\\\\", "\n": "\\n", "\r": "\\r", ":": "\\c"}
UNESCAPES = {escape: character for character, escape in ESCAPES.items()}


def escape(text):
    return text.translate(str.maketrans(ESCAPES))


def unescape(text):
    return re.sub(r"\\.", lambda found: UNESCAPES.get(found[0], found[0]), text) if "\\" in text else text


class Dialect:
    """`request` raises `Refused`. `pass_marker` has `poll` give a marker after all deliveries so far."""

    # Whether `poll` raises `Refused` for a subscription that has lost its right.
    reports_endings = True
    # Whether its marker needs a subscription, which counts against its tenant's limit.
    subscribes_to_marker = True
    # Whether it gets a STOMP `reply-to` that has no prefix, and so stays text.
    shows_bare_reply_to = True
    # Whether a temporary destination has the same name for its own tenant as for others.
    has_one_temporary_name = True

    @staticmethod
    def adapt(step, model):
        """The nearest step that the protocol can express, or None."""
        return step

    def listen_for_marker(self, topic):
        self._marker = topic
        self.request("SUBSCRIBE", {"destination": topic, "id": MARKER})

    def pass_marker(self):
        self.request("SEND", {"destination": self._marker}, MARKER)


def with_properties(headers, properties, text):
    """A delivery in a protocol that keeps properties apart from headers, where only a stamp's name is guarded."""
    stamps = ("JMSXUserID", "cresco_tenant", "tenantry_user")
    headers = {name: value for name, value in headers.items() if value is not None}
    # The plugin keeps a line break in a STOMP header's name as `\n`.
    kept = [(name.replace("\n", "\\n"), value) for name, value in properties if name in stamps or value != FORGED]
    lines = [*headers, *(name for name, _ in kept if name in stamps)]
    return Message(text.encode(), dict(kept) | headers, lines)


class Stomp(Dialect):
    wire = Wire

    def __init__(self, broker, identity, client_id, jvm):
        self._wire = self.wire(broker, identity, {"client-id": client_id} if client_id else {})
        self.disconnect, self.wait_closed, self.close = self._wire.disconnect, self._wire.last_words, self._wire.close

    def request(self, command, headers, body=""):
        self._wire.request(command, {escape(name): escape(it) for name, it in headers.items()}, body)

    def post(self, command, headers, body=""):
        """Asks for no receipt, so that `poll` raises a refusal."""
        self._wire.write(frame(command, {escape(name): escape(it) for name, it in headers.items()}, body))

    def pass_marker(self):
        self.post("SEND", {"destination": self._marker}, MARKER)

    def poll(self):
        message = self._wire.poll(PATIENCE)
        return message and replace(message, headers={unescape(k): unescape(it) for k, it in message.headers.items()})


class WebSocket(Stomp):
    wire = WebWire

    @staticmethod
    def adapt(step, model):
        """ActiveMQ's WebSocket connector closes a connection that sends 64 KiB at once."""
        return None if any(getattr(it, "oversized", False) for it in parts(step)) else step


class OpenWire(Dialect):
    reports_endings = has_one_temporary_name = False

    def __init__(self, broker, identity, client_id, jvm):
        self._jms = Jms(
            jvm, broker.url(), identity=identity.dir, ca=broker.identity.dir / "ca.pem", client_id=client_id
        )
        self._temporaries = {}
        self.disconnect = self.close = self._jms.close

    @staticmethod
    def adapt(step, model):
        if isinstance(step, Transaction):
            return replace(step, steps=tuple(OpenWire.adapt(it, model) for it in step.steps))
        if isinstance(step, Send) and not model.deployment.enforces:
            # While the plugin stands by, ActiveMQ gives a STOMP consumer a line break in a property's name as it is.
            step = replace(step, headers=tuple(it for it in step.headers if "\n" not in it[0]))
        return replace(step, spelling="plain") if isinstance(step, (Send, Subscribe)) else step

    def _name(self, name):
        if name.startswith("/temp-") and name not in self._temporaries:
            self._temporaries[name] = self._jms.call("temporary", topic=name.startswith("/temp-topic/"))
        return self._temporaries.get(name, name)

    def request(self, command, headers, body=""):
        named = {name: self._name(headers[name]) for name in ("destination", "reply-to") if name in headers}
        self._jms.call("command", command=command, headers=headers | named, body=body)

    def poll(self):
        if not (found := self._jms.call("delivery", timeout=PATIENCE)):
            return None
        own = {remote: name for name, remote in self._temporaries.items()}
        headers = {name: own.get(value, value) for name, value in found["headers"].items()}
        return with_properties(headers, found["properties"].items(), found["text"])

    def wait_closed(self):
        assert self._jms.wait_closed(PATIENCE)


class Mqtt(Dialect):
    """Version 5, which has the stamps. Its clients send to topics and queues, and read topics."""

    reports_endings = subscribes_to_marker = shows_bare_reply_to = False
    SWAP = str.maketrans("./*+>#", "/.+*#>")

    def __init__(self, broker, identity, client_id, jvm):
        self._answers, self._messages, self._filters = queue.Queue(), queue.Queue(), {}
        client = self._client = mqtt.Client(
            mqtt.CallbackAPIVersion.VERSION2, client_id, protocol=mqtt.MQTTv5, reconnect_on_failure=False
        )
        client.tls_set_context(tls_context(identity, broker.identity.dir / "ca.pem"))
        client.on_connect = client.on_publish = lambda *given: self._answers.put(given[-2])
        client.on_subscribe = client.on_unsubscribe = lambda *given: self._answers.put(given[-2][0])
        client.on_disconnect = lambda *_: self._answers.put(None)
        client.on_message = lambda *given: self._messages.put(given[-1])
        client.connect("127.0.0.1", broker.ports["mqtt+ssl"])
        client.loop_start()
        self._await_answer()

    @staticmethod
    def adapt(step, model):
        addresses = [it for part in parts(step) for it in (*getattr(part, "to", ()), getattr(part, "reply_to", None))]
        if isinstance(step, (Transaction, RemoveDurable)) or any(
            it and (it.creator or not it.is_well_formed) for it in addresses
        ):
            return None
        if isinstance(step, Send):
            headers = tuple((name, it) for name, it in step.headers if name == "n" or it == FORGED)
            is_named = not any(it and it.is_pattern for it in addresses)
            return (
                replace(step, to=step.to[:1], persistent=True, headers=headers, spelling="plain") if is_named else None
            )
        if isinstance(step, Subscribe):
            # A second subscription with the same filter would replace the first.
            is_new = all((it.request.actor, it.request.to) != (step.actor, step.to[:1]) for it in model.online)
            return Subscribe(step.actor, step.id, step.to[:1]) if step.to[0].kind == "topic" and is_new else None
        return step

    def _await_answer(self):
        code = self._answers.get(timeout=PATIENCE)
        if code is None or code.is_failure:
            raise Refused(str(code))

    def _topic(self, name):
        _, kind, rest = name.split("/", 2)
        return ("$queue/" if kind == "queue" else "") + rest.translate(self.SWAP)

    def _name(self, topic):
        kind, _, rest = topic[1:].partition("/") if topic.startswith("$") else ("topic", "", topic)
        return f"/{kind.replace('temp-', 'remote-temp-')}/{rest.translate(self.SWAP)}"

    def request(self, command, headers, body=""):
        if command == "SEND":
            properties = Properties(PacketTypes.PUBLISH)
            for name, value in headers.items():
                if name == "reply-to":
                    properties.ResponseTopic = self._topic(value)
                elif name not in ("destination", "persistent"):
                    properties.UserProperty = (name, value)
            self._client.publish(self._topic(headers["destination"]), body, qos=1, properties=properties)
        elif command == "SUBSCRIBE":
            properties = Properties(PacketTypes.SUBSCRIBE)
            self._filters[headers["id"]] = self._topic(headers["destination"])
            properties.SubscriptionIdentifier = len(self._filters)
            self._client.subscribe(self._filters[headers["id"]], qos=len(self._filters) % 3, properties=properties)
        else:
            self._client.unsubscribe(self._filters[headers["id"]])
        self._await_answer()

    def listen_for_marker(self, topic):
        pass

    def pass_marker(self):
        """The broker answers a request after the deliveries that it has already made."""
        self._client.unsubscribe(MARKER)
        self._await_answer()
        self._messages.put(None)

    def poll(self):
        try:
            message = self._messages.get(timeout=PATIENCE)
        except queue.Empty:
            return None
        if message is None:
            return Message(MARKER.encode(), {"subscription": MARKER})
        given = message.properties
        headers = {
            "subscription": list(self._filters)[given.SubscriptionIdentifier[0] - 1],
            "destination": self._name(message.topic),
            "reply-to": self._name(given.ResponseTopic) if hasattr(given, "ResponseTopic") else None,
        }
        return with_properties(headers, getattr(given, "UserProperty", ()), message.payload.decode())

    def wait_closed(self):
        assert self._answers.get(timeout=PATIENCE) is None

    def disconnect(self):
        self.close()

    def close(self):
        self._client.disconnect()
        self._client.loop_stop()


DIALECTS = {"stomp": Stomp, "websocket": WebSocket, "openwire": OpenWire, "mqtt": Mqtt}
