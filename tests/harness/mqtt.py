"""paho's MQTT client, made to wait for each answer."""

import contextlib
import queue
import socket
import threading
from typing import NamedTuple

import paho.mqtt.client as mqtt
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.subscribeoptions import SubscribeOptions

from harness.clients import Refused
from harness.processes import PATIENCE
from harness.trust import tls_context

FOR_EVER = 0xFFFFFFFF
# The reason codes of version 5.
FAILURE = 0x80
MALFORMED = 0x81
PROTOCOL_ERROR = 0x82
NOT_AUTHORIZED = 0x87
SHUTTING_DOWN = 0x8B
KEEP_ALIVE_TIMEOUT = 0x8D
TAKEN_OVER = 0x8E
FILTER_INVALID = 0x8F
TOPIC_INVALID = 0x90
ALIAS_INVALID = 0x94
TOO_LARGE = 0x95
QUOTA_EXCEEDED = 0x97
PAYLOAD_INVALID = 0x99


class Failed(Refused):
    """The broker answered with a reason code. paho gives those of version 3 as their like in version 5."""

    def __init__(self, code, properties):
        super().__init__(f"{code}: {getattr(properties, 'ReasonString', '')}")
        self.code = code.value


class Will(NamedTuple):
    topic: str
    payload: str
    qos: int = 1
    retain: bool = False
    properties: dict | None = None


def stamps(message):
    """Every value that a message of version 5 has for each stamp."""
    pairs = message.properties.UserProperty
    return tuple([value for name, value in pairs if name == stamp] for stamp in ("JMSXUserID", "cresco_tenant"))


class Mqtt:
    """The session is persistent unless it is `clean`. A `wss` connector is dialled as a WebSocket.

    Keywords with capitals are properties of version 5, as paho names them.
    """

    def __init__(
        self,
        broker,
        identity,
        client_id,
        will=None,
        connector="mqtt+ssl",
        password=None,
        version=3,
        clean=False,
        **more,
    ):
        self.version, self.messages = version, queue.Queue()
        # The reason code and the properties of the DISCONNECT, or paho's own code if there was none.
        self.ending = None
        self._answers, self._closed = queue.Queue(), threading.Event()
        self.client = mqtt.Client(
            mqtt.CallbackAPIVersion.VERSION2,
            client_id,
            clean_session=None if version == 5 else clean,
            protocol=mqtt.MQTTv5 if version == 5 else mqtt.MQTTv311,
            transport="websockets" if "wss" in connector else "tcp",
            reconnect_on_failure=False,
        )
        self.client.tls_set_context(tls_context(identity, (identity or broker.identity).dir / "ca.pem"))
        if password:
            self.client.username_pw_set("anyone", password)
        self.client.on_message = lambda _, __, message: self.messages.put(message)
        self.client.on_disconnect = self._on_disconnect
        self.client.on_socket_open = lambda _, __, it: self._socket(it).setsockopt(
            socket.IPPROTO_TCP, socket.TCP_NODELAY, 1
        )
        for event in ("connect", "subscribe", "unsubscribe", "publish"):
            setattr(self.client, f"on_{event}", lambda _, __, *answer: self._answers.put(answer))
        if will:
            *fields, properties = Will(*will)
            self.client.will_set(*fields, self._properties(PacketTypes.WILLMESSAGE, properties or {}))
        options = {}
        if version == 5:
            more = {"SessionExpiryInterval": 0 if clean else FOR_EVER, **more}
            options = {"clean_start": clean, "properties": self._properties(PacketTypes.CONNECT, more)}
        self.client.connect("127.0.0.1", broker.ports[connector], **options)
        self.client.loop_start()
        try:
            flags, code, self.connected = self._answer()
            if code.is_failure:
                raise Failed(code, self.connected)
        except Refused:
            self.close()
            raise
        self.is_resumed = flags.session_present

    @staticmethod
    def _socket(transport):
        return getattr(transport, "_socket", transport)

    def _properties(self, packet, values):
        if self.version != 5:
            assert not values, "only version 5 has properties"
            return None
        properties = Properties(packet)
        for name, value in values.items():
            setattr(properties, name, value)
        return properties

    def _on_disconnect(self, _, __, ___, code, properties):
        self.ending = self.ending or Failed(code, properties)
        self._closed.set()
        self._answers.put(None)

    def _answer(self):
        answer = self._answers.get(timeout=PATIENCE)
        if answer is None:
            self._answers.put(None)
            raise Refused("the broker closed the connection")
        return answer

    def grant(self, topic, qos=1, options=None, **properties):
        """Subscribes, and gives the code in the SUBACK. The options are the keywords of paho's `SubscribeOptions`."""
        wanted = {"options": SubscribeOptions(qos, **options)} if options else {"qos": qos}
        self.client.subscribe(topic, **wanted, properties=self._properties(PacketTypes.SUBSCRIBE, properties))
        return self._answer()[1][0].value

    def subscribe(self, topic, qos=1, options=None, **properties):
        return self.grant(topic, qos, options, **properties) < FAILURE

    def unsubscribe(self, topic):
        """Gives the codes in the UNSUBACK, which has none in version 3."""
        self.client.unsubscribe(topic)
        return [code.value for code in self._answer()[1]]

    def publish(self, topic, payload, qos=1, retain=False, **properties):
        """Raises if the broker refuses the message, or closes the connection rather than acknowledge it."""
        self.client.publish(topic, payload, qos, retain, self._properties(PacketTypes.PUBLISH, properties))
        _, code, answered = self._answer()
        if code.is_failure:
            raise Failed(code, answered)

    def message(self):
        return self.messages.get(timeout=PATIENCE)

    def receive(self):
        return self.message().payload

    def receive_with_topic(self):
        message = self.message()
        return message.topic, message.payload

    def before(self, marker):
        """The payloads that come before this one."""
        return list(iter(self.receive, marker))

    def drop(self):
        """Ends the connection with no DISCONNECT, so that the broker sends the will."""
        with socket.fromfd(self.client.socket().fileno(), socket.AF_INET, socket.SOCK_STREAM) as plain:
            plain.shutdown(socket.SHUT_RDWR)

    def wait_closed(self, timeout=PATIENCE):
        return self._closed.wait(timeout)

    def close(self, **properties):
        self.client.disconnect(properties=self._properties(PacketTypes.DISCONNECT, properties))
        self.client.loop_stop()

    def leave(self, **properties):
        """Disconnects once the broker has read the acknowledgements of the messages so far."""
        with contextlib.suppress(Refused):
            self.unsubscribe("no/such/filter")
        self.close(**properties)
