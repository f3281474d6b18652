"""Clients that send, consume and intrude without pause, and connect again whenever they fail."""

import contextlib
import itertools
import queue
import threading
import time
import traceback
from typing import NamedTuple

from broker.wire import Wire
from mesh.ledger import owner_of
from mesh.topology import PRICES, REGIONS, TENANTS

from harness.clients import Refused
from harness.jms import Jms
from harness.mqtt import Mqtt, stamps
from harness.processes import PATIENCE

REQUESTS = "/queue/T.acme.requests"
FAILURES = (Refused, OSError, queue.Empty)
# The seconds between a client's operations, and before it connects again.
PACE, RETRY = 0.2, 0.5


class Flow(NamedTuple):
    """Numbered persistent messages from one region's broker to another's. The sender is of `tenant`."""

    tenant: str
    destination: str
    source: str
    sends: str
    sink: str
    reads: str

    def __str__(self):
        return f"{self.destination} {self.source}>{self.sink}"


def flows(openwire):
    jms = "openwire" if openwire else "stomp"
    return [
        Flow("acme", "/queue/T.acme.to-west", "east", jms, "west", "stomp"),
        Flow("acme", "/topic/T.acme.events", "west", "mqtt", "east", "mqtt"),
        Flow("acme", "/queue/T.acme.local", "east", "stomp", "east", "stomp"),
        Flow("globex", "/queue/T.globex.to-east", "west", "stomp", "east", jms),
        Flow("globex", "/queue/T.globex.to-hub", "east", "stomp", "hub", "stomp"),
        Flow("globex", "/queue/T.globex.local", "west", jms, "west", "stomp"),
        Flow("initech", "/queue/T.initech.to-west", "hub", jms, "west", "stomp"),
        Flow("initech", "/queue/T.initech.to-hub", "west", "stomp", "hub", "stomp"),
        Flow("initech", "/topic/T.initech.events", "west", "stomp", "east", "mqtt"),
    ]


def mqtt_topic(destination):
    return destination.removeprefix("/topic/").replace(".", "/").replace("*", "+").replace(">", "#")


class Traffic:
    def __init__(self, mesh, ledger, jvm=None):
        self.mesh, self.ledger, self._jvm = mesh, ledger, jvm
        self.flows = flows(openwire=jvm is not None)
        self._wildcards = itertools.cycle(["/topic/T.*.events", "/topic/>"])
        self._over, self._threads = threading.Event(), []

    def start(self):
        agents, brokers = self.mesh.agents, self.mesh.brokers
        for flow in self.flows:
            self._keep(getattr(self, f"_consume_{flow.reads}"), flow, agents[flow.tenant, flow.sink])
            sender = agents[flow.tenant, flow.source]
            self._keep(self._produce, brokers[flow.source], sender, flow.sends, flow.destination, str(flow))
        self._keep(self._produce, brokers["hub"], agents["acme", "hub"], "stomp", PRICES, "prices")
        for region, broker in brokers.items():
            guest = agents["globex", region]
            self._keep(self._produce, broker, guest, "stomp", REQUESTS, f"requests at {region}")
            for reader, destination in (agents["acme", region], REQUESTS), (guest, PRICES), (self.mesh.auditor, PRICES):
                self._keep(self._listen, broker, reader, destination)
        intrusions = [itertools.cycle(self._intrusions(broker)) for broker in brokers.values()]
        self._keep(self._intrude, map(next, itertools.cycle(intrusions)))

    def close(self):
        self._over.set()
        for thread in self._threads:
            thread.join(PATIENCE)

    def _keep(self, work, *arguments):
        def run():
            pause = 0
            while not self._over.wait(pause):
                began = time.monotonic()
                try:
                    work(*arguments)
                except FAILURES:
                    self.ledger.count("refused or cut off")
                except Exception:
                    self.ledger.violations.append(f"a client failed: {traceback.format_exc()}")
                self.ledger.count("operations")
                # A client that was turned away at once waits for longer each time.
                is_short = work != self._intrude and time.monotonic() - began < RETRY
                pause = min(pause + RETRY, 4 * RETRY) if is_short else RETRY

        self._threads.append(threading.Thread(target=run, daemon=True))
        self._threads[-1].start()

    def _connect(self, broker, identity, protocol, name=None, clean=True):
        if protocol == "mqtt":
            client = Mqtt(broker, identity, name or "", version=5, clean=clean)
        elif protocol == "openwire":
            client = Jms(self._jvm, broker.url(), identity=identity.dir, ca=broker.identity.dir / "ca.pem")
        else:
            client = Wire(broker, identity)
        return contextlib.closing(client)

    def _send(self, client, broker, sender, destination, flow, **headers):
        sent = self.ledger.sending(sender, destination, flow)
        if isinstance(client, Mqtt):
            client.publish(mqtt_topic(destination), sent.text, UserProperty=[("flow", flow), *headers.items()])
        else:
            client.send(destination, sent.text, persistent=True, **headers)
        self.ledger.acknowledged(sent, broker)

    def _judge(self, reader, broker, message):
        if not hasattr(message, "topic"):
            return self.ledger.delivered(reader, broker, message.text, message.headers["destination"], message.stamps)
        destination, found = "/topic/" + message.topic.replace("/", "."), tuple(map(",".join, stamps(message)))
        return self.ledger.delivered(reader, broker, message.payload.decode(), destination, found)

    def _arrive(self, reader, broker, message):
        if sent := self._judge(reader, broker, message):
            self.ledger.arrived(sent)
        return sent

    def _produce(self, broker, sender, protocol, destination, flow):
        with self._connect(broker, sender, protocol) as client:
            # A sender slows down on a busy machine, so that no backlog grows there without end.
            took = 0
            while not self._over.wait(max(PACE, min(5 * took, 2))):
                began = time.monotonic()
                self._send(client, broker, sender, destination, flow)
                took = time.monotonic() - began
                self.ledger.count("operations")

    def _consume_stomp(self, flow, reader):
        broker = self.mesh.brokers[flow.sink]
        with self._connect(broker, reader, "stomp") as client:
            client.subscribe(flow.destination, ack="client-individual")
            while not self._over.is_set():
                if (message := client.poll(RETRY)) and (sent := self._arrive(reader, broker, message)):
                    client.ack(message)
                    sent.is_consumed = flow.source == flow.sink

    def _consume_openwire(self, flow, reader):
        broker = self.mesh.brokers[flow.sink]
        with self._connect(broker, reader, "openwire") as client:
            client.subscribe(flow.destination)
            is_closed = False
            # The client acknowledges by itself, so what it holds is still read after its connection has ended.
            while not is_closed and not self._over.wait(RETRY):
                is_closed = client.wait_closed(0)
                while message := client.poll(0):
                    self._arrive(reader, broker, message)

    def _consume_mqtt(self, flow, reader):
        broker = self.mesh.brokers[flow.sink]
        with self._connect(broker, reader, "mqtt", "consumer", clean=False) as client:
            if not client.is_resumed:
                client.subscribe(mqtt_topic(flow.destination))
            is_closed = False
            while not is_closed and not self._over.is_set():
                is_closed = client.wait_closed(PACE)
                while not client.messages.empty():
                    self._arrive(reader, broker, client.message())

    def _listen(self, broker, reader, destination):
        """Reads by a right that comes and goes. It subscribes again after a silence, in case the right was lost."""
        with self._connect(broker, reader, "stomp") as client:
            client.subscribe(destination)
            while not self._over.is_set() and (message := client.poll(4 * RETRY)):
                sent = self._judge(reader, broker, message)
                if sent and sent.sender.tenant != reader.tenant:
                    self.ledger.count("delivered by a share")

    def _intrusions(self, broker):
        """Each tenant, from each region in turn, tries the others' destinations and wildcards that cover them."""
        regions = itertools.cycle(REGIONS)
        for destination in [flow.destination for flow in self.flows]:
            for tenant in TENANTS:
                if tenant != owner_of(destination):
                    is_mqtt = broker.version == "standalone" and destination.startswith("/topic/")
                    for protocol in ["stomp", *["mqtt"] * is_mqtt, *["openwire"] * bool(self._jvm)]:
                        yield broker, self.mesh.agents[tenant, next(regions)], protocol, destination

    def _intrude(self, intrusions):
        broker, intruder, protocol, destination = next(intrusions)
        forged = {"cresco_tenant": owner_of(destination)}
        with contextlib.suppress(*FAILURES), self._connect(broker, intruder, protocol) as client:
            self.ledger.count("intrusions")
            self._send(client, broker, intruder, destination, "intrusion", **({} if protocol == "openwire" else forged))
        for name in destination, next(self._wildcards):
            with contextlib.suppress(*FAILURES), self._connect(broker, intruder, protocol) as client:
                self.ledger.count("intrusions")
                self._eavesdrop(client, broker, intruder, name, is_foreign=name == destination)
        if broker.identity.region != self.mesh.impostor.region:
            with self._connect(broker, self.mesh.impostor, "stomp"):
                self.ledger.violations.append(f"isolation: {broker.name} admitted {self.mesh.impostor} out of scope")

    def _eavesdrop(self, client, broker, intruder, name, is_foreign):
        if not isinstance(client, Mqtt):
            client.subscribe(name)
        elif not client.subscribe(mqtt_topic(name)):
            return
        if is_foreign:
            self.ledger.violations.append(f"isolation: {broker.name} let {intruder} subscribe to {name}")
        if message := client.messages.get(timeout=PACE) if isinstance(client, Mqtt) else client.poll(PACE):
            self._judge(intruder, broker, message)
