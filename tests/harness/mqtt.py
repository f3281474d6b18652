"""paho's MQTT client, made to wait for each answer."""

import queue
import socket
import threading

import paho.mqtt.client as mqtt

from harness.clients import Refused
from harness.processes import PATIENCE, wait_until
from harness.trust import tls_context


class Mqtt:
    """The session is persistent. A will is a topic and a payload. A `wss` connector is dialled as a WebSocket."""

    def __init__(self, broker, identity, client_id, will=None, connector="mqtt+ssl", password=None):
        self.messages, self._granted, self._closed = queue.Queue(), queue.Queue(), threading.Event()
        self.client = mqtt.Client(
            mqtt.CallbackAPIVersion.VERSION2,
            client_id,
            clean_session=False,
            transport="websockets" if "wss" in connector else "tcp",
            reconnect_on_failure=False,
        )
        self.client.tls_set_context(tls_context(identity, (identity or broker.identity).dir / "ca.pem"))
        if password:
            self.client.username_pw_set("anyone", password)
        self.client.on_message = lambda _, __, message: self.messages.put(message)
        self.client.on_subscribe = lambda _, __, ___, codes, ____: self._granted.put(not codes[0].is_failure)
        self.client.on_disconnect = lambda *_: self._closed.set()
        if will:
            self.client.will_set(*will, qos=1)
        self.client.connect("127.0.0.1", broker.ports[connector])
        self.client.loop_start()
        wait_until(self.client.is_connected, what="the CONNACK")

    def subscribe(self, topic):
        self.client.subscribe(topic, qos=1)
        return self._granted.get(timeout=PATIENCE)

    def publish(self, topic, payload, qos=1, retain=False):
        """Raises if the broker closes the connection rather than acknowledge the message."""
        sent = self.client.publish(topic, payload, qos=qos, retain=retain)
        wait_until(lambda: self._closed.is_set() or sent.is_published(), what="an acknowledgement")
        if not sent.is_published():
            raise Refused("the broker closed the connection")

    def receive(self):
        return self.receive_with_topic()[1]

    def receive_with_topic(self):
        message = self.messages.get(timeout=PATIENCE)
        return message.topic, message.payload

    def drop(self):
        """Ends the connection with no DISCONNECT, so that the broker sends the will."""
        with socket.fromfd(self.client.socket().fileno(), socket.AF_INET, socket.SOCK_STREAM) as plain:
            plain.shutdown(socket.SHUT_RDWR)

    def wait_closed(self, timeout):
        return self._closed.wait(timeout)

    def close(self):
        self.client.disconnect()
        self.client.loop_stop()
