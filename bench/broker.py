"""The standalone broker beside its peers, all under mutual TLS, with one load generator.

Usage: broker.py [topics] [persistent] [neighbour] [idle] [plain]

TENANTRY_BASELINE names another tenantry binary, such as an earlier release, to measure in `topics` and `persistent`
too. ROUNDS changes the number of rounds.
"""

from __future__ import annotations

import itertools
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TypeVar, Union

from peers import CURRENT_ACTIVEMQ, Artemis, BareActiveMQ, Mosquitto, Nats

from harness.activemq import ActiveMQ, start_all
from harness.processes import OUT
from harness.standalone import Standalone
from harness.trust import Identity, Region
from harness.world import World

ROUNDS = max(2, int(os.environ.get("ROUNDS", 5)))
SECONDS = 1
# Runs that do not count, for a JVM. One long run would not do: it compiles again once clients have come and gone.
WARM_UP = ROUNDS + 1
FLOOD_RATE = 100_000
# About what the store writes for one message.
RECORD = 400
IDLE_STEP = 2_500
# The tenant whose clients use plain names. Its name is as long as the other's, and so are their stamps.
PLAIN_TENANT = "bare"
PLAIN_ROUNDS = 21
OURS = "Tenantry"
_numbers = itertools.count()

Broker = Union[Standalone, ActiveMQ, Artemis, Mosquitto, Nats]
Figures = dict[str, list[float]]
Subject = TypeVar("Subject")


def command(broker: Broker, client: Identity, kind: str, *mode: object, protocol: str = "stomp") -> list[str]:
    """A broker that speaks only NATS or MQTT is spoken to in that."""
    if isinstance(broker, Nats):
        protocol, port = "nats", broker.nats_port
    elif isinstance(broker, Mosquitto):
        protocol, port = "mqtt", broker.ports["mqtt+ssl"]
    else:
        port = broker.ports["stomp+ssl"]
    prefix = "" if client.tenant == PLAIN_TENANT else f"T.{client.tenant}."
    destination = f"/{kind}/{prefix}bench{next(_numbers)}"
    return list(map(str, [OUT / "examples" / "load", protocol, port, client.dir, destination, *mode]))


def load(broker: Broker, client: Identity, kind: str, *mode: object, protocol: str = "stomp") -> float:
    return float(subprocess.check_output(command(broker, client, kind, *mode, protocol=protocol), timeout=120))


def spread(figures: list[float]) -> str:
    return f"{statistics.median(figures):,.0f} ({min(figures):,.0f} to {max(figures):,.0f})"


def ratio(ours: list[float], theirs: list[float]) -> str:
    """The median and the quartiles of the ratio within a round."""
    low, median, high = statistics.quantiles([a / b for a, b in zip(ours, theirs)], n=4, method="inclusive")
    return f"{median:.2f} ({low:.2f} to {high:.2f})"


def interleave(subjects: Mapping[str, Subject], measure: Callable[[Subject], float], rounds: int = ROUNDS) -> Figures:
    """Each round measures every subject once, in the opposite order to the round before."""
    figures: Figures = {name: [] for name in subjects}
    for number in range(rounds):
        for name in list(subjects)[:: (-1) ** number]:
            figures[name].append(measure(subjects[name]))
    return figures


def compare(title: str, subjects: Mapping[str, Callable[[], float]]) -> Figures:
    """Prints each subject's figures, and the ratio to them of the nearest of Tenantry's above it."""
    figures, ours = interleave(subjects, lambda measure: measure()), OURS
    print(title)
    for name, found in figures.items():
        ours = name if name.startswith(OURS) else ours
        print(f"  {name:32} {spread(found):42} {'' if name == ours else ratio(figures[ours], found)}", flush=True)
    return figures


def sync_rate(directory: Path) -> float:
    """The disk's own syncs a second at its best: one record after another, in a file that need not grow."""
    with tempfile.TemporaryFile(dir=directory, buffering=0) as file:
        for _ in range(pages := 2048):
            file.write(bytes(4096))
        os.fsync(file.fileno())
        count, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < SECONDS:
            os.pwrite(file.fileno(), b"x" * RECORD, count * RECORD % (pages * 4096 - RECORD))
            os.fdatasync(file.fileno())
            count += 1
    return count / elapsed


def tenantries(world: World, region: Region) -> dict[str, Standalone]:
    found = {OURS: world.standalone(region)}
    if program := os.environ.get("TENANTRY_BASELINE"):
        found["baseline"] = world.standalone(region, name="baseline")
        # The wrapper runs the other binary in place of the one that it is given.
        found["baseline"].wrapper = ["sh", "-c", 'shift; exec "$0" "$@"', program]
    start_all(*found.values())
    return found


def jvms(world: World, identity: Identity, warm_up: Callable[[Broker], object]) -> dict[str, Broker]:
    artemis = world.own(Artemis(world.dir / "artemis", identity, sync_rate(world.dir)))
    activemq = world.own(BareActiveMQ(world.dir / "activemq", identity, CURRENT_ACTIVEMQ))
    start_all(artemis, activemq)
    for broker in (artemis, activemq) * WARM_UP:
        warm_up(broker)
    return {f"Artemis {artemis.version}, {artemis.journal}": artemis, f"ActiveMQ {activemq.version}": activemq}


def topics(world: World, region: Region, client: Identity) -> None:
    ours = tenantries(world, region)
    identity = ours[OURS].identity
    nats = world.own(Nats(world.dir / "nats", identity, client)).start()
    mosquitto = world.own(Mosquitto(world.dir / "mosquitto", identity)).start()
    rivals: dict[str, Broker] = {**ours, (nats_name := f"nats-server {nats.version}"): nats}
    brokers = {**rivals, **jvms(world, identity, lambda it: load(it, client, "topic", "fan", SECONDS, 2))}
    for subscribers in (1, 10):
        mode = (client, "topic", "fan", SECONDS, subscribers)
        subjects = {name: partial(load, broker, *mode) for name, broker in brokers.items()}
        subjects[f"{OURS}, MQTT"] = partial(load, ours[OURS], *mode, protocol="mqtt")
        subjects[f"Mosquitto {mosquitto.version}"] = partial(load, mosquitto, *mode)
        rates = compare(f"Topic, one to {subscribers}: deliveries a second", subjects)
        for share in (0.1, 0.5):
            sends = max(1000, int(round(statistics.median(rates[nats_name]) * share / subscribers, -3)))
            paced = (client, "topic", "paced", SECONDS, subscribers, sends)
            title = f"  p99 in microseconds at {sends:,} sends a second, {share} of nats-server's rate"
            compare(title, {name: partial(load, broker, *paced) for name, broker in rivals.items()})


def persistent(world: World, region: Region, client: Identity) -> None:
    ours = tenantries(world, region)
    identity = ours[OURS].identity
    nats = world.own(Nats(world.dir / "jetstream", identity, client, jetstream=True)).start()
    peers = jvms(world, identity, lambda it: load(it, client, "queue", "persistent", SECONDS, 32, 4))
    peers[f"JetStream {nats.version}"] = nats
    for producers, window in ((1, 1), (100, 1), (1, 100)):
        mode = (client, "queue", "persistent", SECONDS, producers, window)
        subjects = {name: partial(load, broker, *mode) for name, broker in {**ours, **peers}.items()}
        if producers * window == 1:
            subjects["The disk's syncs"] = partial(sync_rate, world.dir)
        title = f"Persistent queue, {producers} producers with {window} unreceipted each: messages a second"
        rates = compare(title, subjects)
        best = [max(round_) for round_ in zip(*(rates[name] for name in peers))]
        print(f"  {'The best peer of each round':32} {spread(best):42} {ratio(rates[OURS], best)}", flush=True)


def neighbour(world: World, region: Region, client: Identity) -> None:
    """A flood on another broker shows how much of the delay comes from sharing cores, and not from sharing a broker."""
    flooder = region.enroll("globex")
    own, other = (world.standalone(region, name=name).start() for name in ("own", "other"))
    limited = world.standalone(region, {"tenant_max_rate": FLOOD_RATE}, name="limited").start()
    nats = [world.own(Nats(world.dir / it, own.identity, client, flooder)).start() for it in ("nats", "other-nats")]
    nats_name = f"nats-server {nats[0].version}"
    pairs = {protocol: (protocol, own, other) for protocol in ("stomp", "openwire", "mqtt", "websocket")}
    pairs[nats_name] = ("nats", nats[0], nats[1])
    # For each: the protocol of both tenants, the quiet one's broker, and the one that is flooded.
    cases: dict[str, tuple[str, Broker, Broker]] = {}
    for name, (protocol, broker, elsewhere) in pairs.items():
        cases |= {name: (protocol, broker, broker), f"{name}, flood elsewhere": (protocol, broker, elsewhere)}
    cases[f"stomp, limited to {FLOOD_RATE:,}"] = ("stomp", limited, limited)
    floods: Figures = {name: [] for name in cases}

    def measure(name: str) -> float:
        protocol, broker, flooded = cases[name]
        flood = command(flooded, flooder, "topic", "flood", protocol=protocol)
        with subprocess.Popen(flood, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as flooding:
            assert flooding.stdout
            flooding.stdout.readline()
            latency = load(broker, client, "topic", "latency", SECONDS, protocol=protocol)
            floods[name].append(float(flooding.communicate()[0]))
        return latency

    figures = interleave({name: name for name in cases}, measure, 2 * ROUNDS - 1)
    print("A quiet tenant beside a flood: the flood's rate, p99 in microseconds, and the ratios of that")
    for name, found in figures.items():
        line = f"  {name:36} {statistics.median(floods[name]):10,.0f}  {spread(found):26}"
        if apart := figures.get(f"{name}, flood elsewhere"):
            line += f" to elsewhere {ratio(found, apart)}"
        if nats_name not in name and "elsewhere" not in name:
            line += f" to nats-server {ratio(found, figures[nats_name])}"
        print(line, flush=True)


def idle(world: World, region: Region, client: Identity) -> None:
    """One tenant after another connects: to 100,000, or as far as the limit on open files and the ports allow."""
    first, last = map(int, Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split())
    room = min(resource.getrlimit(resource.RLIMIT_NOFILE)[1], last - first)
    # The broker keeps some files back, and lets no tenant take all that are left.
    counts = range(IDLE_STEP, min(100_000, room - 2_000) + 1, IDLE_STEP)
    clients = [client, *(region.enroll(f"t{count}") for count in counts[1:])]
    ours = world.standalone(region)
    nats = world.own(Nats(world.dir / "nats", ours.identity, *clients))

    def memory(broker: Broker) -> list[float]:
        with ExitStack() as holders:
            holders.callback(broker.start().kill)
            found = [broker.memory() / 1e6]
            for tenant in clients:
                opening = command(broker, tenant, "topic", "idle", IDLE_STEP)
                holder = holders.enter_context(subprocess.Popen(opening, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
                assert holder.stdout and int(holder.stdout.readline()) == IDLE_STEP
                found.append(broker.memory() / 1e6)
        return found

    rounds = [(memory(ours), memory(nats)) for _ in range(2)]
    print(f"Resident MB with idle connections, each subscribed: {OURS}, nats-server {nats.version}, and the ratio")
    for at, count in enumerate([0, *counts]):
        own, theirs = ([round_[side][at] for round_ in rounds] for side in (0, 1))
        print(f"  {count:7,} {spread(own):24} {spread(theirs):24} {ratio(own, theirs)}", flush=True)


def plain(world: World, region: Region, client: Identity) -> None:
    """A tenant with plain names against one with qualified names, on one broker."""
    region.apply({PLAIN_TENANT: 'names = "plain"', client.tenant: ""})
    broker, clients = world.standalone(region).start(), {"plain": region.enroll(PLAIN_TENANT), "qualified": client}
    print("Plain names, as a ratio to qualified ones")
    for title, kind, mode, *rest in (
        ("topic, one to one", "topic", "fan", 1),
        ("topic, one to ten", "topic", "fan", 10),
        ("persistent, 16 producers, 100 each", "queue", "persistent", 16, 100),
    ):
        subjects = {name: partial(load, broker, it, str(kind), mode, SECONDS, *rest) for name, it in clients.items()}
        rates = interleave(subjects, lambda measure: measure(), PLAIN_ROUNDS)
        print(f"  {title:36} {ratio(rates['plain'], rates['qualified'])}", flush=True)


def main() -> None:
    parts = {part.__name__: part for part in (topics, persistent, neighbour, idle, plain)}
    wanted = sys.argv[1:] or list(parts)
    if not set(wanted) <= set(parts):
        sys.exit(__doc__)
    for name in wanted:
        # Beside the build rather than in /tmp, which may be held in memory and so make syncing free.
        with tempfile.TemporaryDirectory(dir=OUT) as directory, World(Path(directory)) as world:
            region = world.region()
            parts[name](world, region, region.enroll("acme"))


if __name__ == "__main__":
    main()
