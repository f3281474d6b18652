"""The standalone broker beside ActiveMQ with the same Java client, and beside Mosquitto, all under mutual TLS.

Usage: protocols.py [jms] [mqtt] [stalls]

`stalls` measures how long one tenant's heaviest operations keep another tenant's messages waiting.
"""

from __future__ import annotations

import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Union

from peers import BareActiveMQ, Mosquitto

from broker import spread
from harness.jms import java
from harness.processes import OUT, free_port, tenantry, wait_until
from harness.standalone import Standalone
from harness.stomp_client import Stomp
from harness.trust import Identity, Region
from harness.world import World

ROUNDS = 7
SECONDS = 2
WARM_UP = 10
LOAD = OUT / "examples" / "load"
_numbers = itertools.count()


Broker = Union[Standalone, BareActiveMQ, Mosquitto]


def compare(title: str, ours: Broker, theirs: Broker, rate: Callable[[Broker], float]) -> None:
    """Both brokers in alternating rounds, with the processor time that each takes for a message."""
    rates: dict[Broker, list[float]] = {ours: [], theirs: []}
    costs: dict[Broker, list[float]] = {ours: [], theirs: []}
    for number in range(ROUNDS):
        for broker in (ours, theirs)[:: (-1) ** number]:
            before = broker.processor_seconds()
            rates[broker].append(rate(broker))
            costs[broker].append((broker.processor_seconds() - before) / (rates[broker][-1] * SECONDS) * 1e6)
    low, median, high = statistics.quantiles([a / b for a, b in zip(rates[ours], rates[theirs])], n=4)
    print(f"{title}: {median:.2f}x ({low:.2f} to {high:.2f})")
    for broker in (ours, theirs):
        cost = statistics.median(costs[broker])
        print(f"  {broker.dir.name:12} {spread(rates[broker]):36} {cost:7.2f} µs of the broker's time each", flush=True)


def jms(world: World, region: Region, client: Identity) -> None:
    ours = world.standalone(region, name="tenantry-jms").start()
    theirs = world.own(BareActiveMQ(world.dir / "activemq", ours.identity))
    theirs.ports["ssl"] = free_port()
    theirs.start()
    command = [*java(flags=[]), "OpenWireLoad"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as generator:

        def measure(title: str, kind: str, producers: int, batch: int) -> None:
            def rate(broker: Broker, seconds: int = SECONDS) -> float:
                assert generator.stdout
                order = (broker.ports["ssl"], client.dir, f"{kind}://T.acme.bench{next(_numbers)}", seconds)
                print(*order, producers, batch, file=generator.stdin, flush=True)
                return float(generator.stdout.readline())

            rate(theirs, WARM_UP)
            compare(title, ours, theirs, rate)
            peaks = [it.memory("VmHWM") / 1e6 for it in (ours, theirs)]
            print(f"  Memory at the peak so far: {peaks[0]:.0f} MB, and ActiveMQ {peaks[1]:.0f} MB", flush=True)

        measure("Topic, not persistent", "topic", 1, 0)
        measure("Persistent queue, 1 producer", "queue", 1, 0)
        measure("Persistent queue, 16 producers", "queue", 16, 0)
        measure("Persistent queue, 1 producer, transactions of 100", "queue", 1, 100)
    for broker in (ours, theirs):
        broker.kill()


def mqtt(world: World, region: Region, client: Identity) -> None:
    ours = world.standalone(region, name="tenantry-mqtt").start()
    theirs = world.own(Mosquitto(world.dir / "mosquitto", ours.identity)).start()

    def measure(title: str, mode: str, *numbers: int) -> None:
        def rate(broker: Broker) -> float:
            arguments = ["mqtt", broker.ports["mqtt+ssl"], client.dir, f"/topic/T.acme.bench{next(_numbers)}", mode]
            return float(subprocess.check_output([LOAD, *map(str, [*arguments, SECONDS, *numbers])], timeout=120))

        compare(title, ours, theirs, rate)

    measure("QoS 0, one to one", "fan", 1)
    measure("QoS 0, one to ten", "fan", 10)
    measure("QoS 1, clean session, 100 in flight", "clean", 100)
    measure("QoS 1, stored session, 100 in flight", "stored", 100)
    measure("QoS 1, stored session, 1,000 in flight", "stored", 1000)
    for broker in (ours, theirs):
        broker.kill()


def stalls(world: World, region: Region, client: Identity) -> None:
    broker = world.standalone(region, {"tenant_max_subscriptions": "unlimited"}, name="tenantry-stalls").start()
    heavy = region.enroll("globex")

    def load(identity: Identity, *arguments: object) -> list[str]:
        return list(map(str, [LOAD, "stomp", broker.stomp_port, identity.dir, *arguments]))

    @contextmanager
    def watched(title: str) -> Iterator[None]:
        commands = [load(client, f"/{kind}/T.acme.quiet", "longest") for kind in ("topic", "queue")]
        probes = [subprocess.Popen(it, stdin=subprocess.PIPE, stdout=subprocess.PIPE) for it in commands]
        wait_until(lambda: broker.metric("broker_connections", tenant="acme") == 4)
        yield
        time.sleep(1.5)
        topic, queue = (float(probe.communicate()[0]) / 1000 for probe in probes)
        print(f"  {title:60} {topic:6.1f} {queue:6.1f}", flush=True)

    @contextmanager
    def holding(title: str, *arguments: object) -> Iterator[None]:
        with subprocess.Popen(load(heavy, *arguments), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
            assert holder.stdout
            with watched(f"Making {title}"):
                holder.stdout.readline()
            yield
            with watched(f"Closing a connection with {title}"):
                holder.communicate()

    def fill(name: str) -> None:
        subprocess.run(load(heavy, f"/queue/T.globex.{name}", "fill", 1_000_000), check=True, stdout=subprocess.DEVNULL)

    print("Another tenant's longest wait in ms, for a topic's message and for a persistent one")
    with watched("Nothing"):
        time.sleep(2)
    with holding("100,000 subscriptions", "/topic/T.globex.t", "subscribed", 100_000):
        sender = world.closing(Stomp(broker.stomp_port, heavy, ca=heavy.dir / "ca.pem"))
        with watched("Sending to 100,000 subscriptions"):
            sender.send("/topic/T.globex.t", "to all")
    for number in range(1024):
        sender.subscribe(f"/queue/T.globex.q.{number}")
    with holding("1,023 wildcards over 1,024 queues", "/queue/T.globex.q.*", "subscribed", 1023):
        pass
    with watched("Storing a million messages"):
        fill("first")
    with watched("`tenantry queue purge` of them"):
        address = f"127.0.0.1:{broker.stomp_port}"
        tenantry("queue", "purge", "--dir", heavy.dir, "--broker", address, "/queue/T.globex.first")
    fill("second")
    with watched("Removing the tenant with --purge, and a million messages"):
        region.tenant("remove", "globex", "--purge", "--yes")
        time.sleep(3)
    assert broker.metric("broker_held_messages", tenant="globex") == 0 == broker.metric("broker_purging")
    broker.kill()


def main() -> None:
    parts = {"jms": jms, "mqtt": mqtt, "stalls": stalls}
    wanted = sys.argv[1:] or list(parts)
    if not set(wanted) <= set(parts):
        sys.exit(__doc__)
    # Beside the build rather than in /tmp, which may be held in memory and so make syncing free.
    with tempfile.TemporaryDirectory(dir=OUT) as directory, World(Path(directory)) as world:
        for name in wanted:
            region = world.region(name)
            parts[name](world, region, region.enroll("acme"))


if __name__ == "__main__":
    main()
