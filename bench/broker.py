"""The standalone broker beside nats-server and ActiveMQ, all under mutual TLS, with one load generator.

Usage: broker.py [topics] [persistent] [plain] [idle] [neighbour]

NATS_SERVER names the nats-server to use, which must be 2.15 or later for `persistent`. TENANTRY_BASELINE names another
tenantry binary, such as an earlier release, to measure in each row of `topics` and `persistent` too.
"""

from __future__ import annotations

import itertools
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Union

from harness.activemq import ActiveMQ
from harness.processes import OUT, Server, free_port
from harness.standalone import Standalone
from harness.trust import Identity, Region
from harness.world import World

ROUNDS = 5
SECONDS = 2
# Long enough for the JVM's compiler to settle.
WARM_UP = 10
FLOOD_RATE = 100_000
# The tenant whose clients use plain names. Its name is as long as the other's, and so are their stamps.
PLAIN_TENANT = "bare"
PLAIN_ROUNDS = 21
_numbers = itertools.count()


class Nats(Server):
    """With `jetstream`, it syncs every message before it acknowledges it."""

    def __init__(self, directory: Path, identity: Identity, jetstream: bool = False) -> None:
        super().__init__(directory)
        self.identity, self.jetstream = identity, jetstream
        self.nats_port = free_port()

    def launch(self) -> Server:
        program = shutil.which(os.environ.get("NATS_SERVER", "nats-server"), path=os.environ["PATH"] + ":/usr/sbin")
        assert program, "install nats-server, or name it in NATS_SERVER"
        version = subprocess.check_output([program, "--version"], text=True)
        is_recent = tuple(map(int, re.findall(r"\d+", version)[:2])) >= (2, 15)
        assert is_recent or not self.jetstream, f"name nats-server 2.15 or later in NATS_SERVER, not {version}"
        config = self.dir / "nats.conf"
        config.write_text(f'jetstream {{ store_dir: "{self.dir}", sync_interval: always }}')
        files = {"--tlscert": "cert.pem", "--tlskey": "key.pem", "--tlscacert": "ca.pem"}
        tls = [f"{flag}={self.identity.dir / name}" for flag, name in files.items()]
        options = ["--addr=127.0.0.1", f"--port={self.nats_port}", "--tlsverify", *tls]
        self.spawn([program, *options, *([f"--config={config}"] if self.jetstream else [])], "Server is ready")
        return self


class BareActiveMQ(ActiveMQ):
    """With no plugin, and its own defaults: KahaDB syncs every commit."""

    def __init__(self, directory: Path, identity: Identity) -> None:
        super().__init__(directory, identity, listeners=("stomp+ssl",))
        self.plugin, self.flags, self.journal, self.attributes = False, ["-Xmx2g"], "32mb", {"useJmx": "false"}
        keys, trust, pem = self.dir / "keys.p12", self.dir / "trust.p12", identity.dir
        export = ["openssl", "pkcs12", "-export", "-inkey", pem / "key.pem", "-in", pem / "cert.pem", "-out", keys]
        subprocess.run([*map(str, export), "-passout", "pass:benchmark"], check=True)
        add = ["keytool", "-importcert", "-noprompt", "-file", pem / "ca.pem", "-keystore", trust]
        subprocess.run([*map(str, add), "-storepass", "benchmark"], check=True, capture_output=True)
        stores = f'keyStore="{keys}" keyStorePassword="benchmark" trustStore="{trust}" trustStorePassword="benchmark"'
        self.extra = f"<sslContext><sslContext {stores}/></sslContext>"

    def url(self, scheme: str = "stomp+ssl") -> str:
        return f"{super().url(scheme)}?transport.needClientAuth=true"

    def _xml(self) -> str:
        xml: str = super()._xml().replace('prioritizedMessages="true"', "")
        return xml.replace('expireMessagesPeriod="500"', "")


Broker = Union[Standalone, ActiveMQ, Nats]


def command(broker: Broker, client: Identity, kind: str, *mode: object) -> list[str]:
    protocol, port = ("nats", broker.nats_port) if isinstance(broker, Nats) else ("stomp", broker.stomp_port)
    prefix = "" if client.tenant == PLAIN_TENANT else f"T.{client.tenant}."
    destination = f"/{kind}/{prefix}bench{next(_numbers)}"
    return list(map(str, [OUT / "examples" / "load", protocol, port, client.dir, destination, *mode]))


def load(broker: Broker, client: Identity, kind: str, *mode: object) -> float:
    return float(subprocess.check_output(command(broker, client, kind, *mode), timeout=120))


def spread(figures: list[float]) -> str:
    return f"{statistics.median(figures):,.0f} ({min(figures):,.0f} to {max(figures):,.0f})"


def compare(title: str, brokers: dict[str, Broker], client: Identity, kind: str, mode: str, *rest: int) -> None:
    """The first broker against each of the others, in interleaved rounds."""
    figures: dict[str, list[float]] = {name: [] for name in brokers}
    for _ in range(ROUNDS):
        for name, broker in brokers.items():
            figures[name].append(load(broker, client, kind, mode, SECONDS, *rest))
    print(title)
    ours = statistics.median(next(iter(figures.values())))
    for name, found in figures.items():
        print(f"  {name:12} {spread(found):42} {ours / statistics.median(found):6.2f}x", flush=True)


def throughput(world: World, region: Region, client: Identity, wanted: set[str]) -> None:
    ours = world.standalone(region).start()
    tenantries: dict[str, Broker] = {"tenantry": ours}
    if program := os.environ.get("TENANTRY_BASELINE"):
        baseline = world.standalone(region, name="baseline")
        # The wrapper runs the other binary in place of the one that it is given.
        baseline.wrapper = ["sh", "-c", 'shift; exec "$0" "$@"', program]
        tenantries["baseline"] = baseline.start()
    activemq = world.own(BareActiveMQ(world.dir / "activemq", ours.identity)).start()
    if "topics" in wanted:
        nats = world.own(Nats(world.dir / "nats", ours.identity)).start()
        load(activemq, client, "topic", "fan", WARM_UP, 2)
        brokers = {**tenantries, "nats-server": nats, "activemq": activemq}
        for subscribers in (1, 10):
            compare(f"Topic, one to {subscribers}: deliveries a second", brokers, client, "topic", "fan", subscribers)
    if "persistent" in wanted:
        jetstream = world.own(Nats(world.dir / "jetstream", ours.identity, jetstream=True)).start()
        load(activemq, client, "queue", "persistent", WARM_UP, 8, 100)
        brokers = {**tenantries, "jetstream": jetstream, "activemq": activemq}
        for producers, window in ((1, 1), (16, 1), (1, 100), (16, 100)):
            title = f"Persistent queue, {producers} producers with {window} unreceipted each: messages a second"
            compare(title, brokers, client, "queue", "persistent", producers, window)
    for broker in (*tenantries.values(), activemq):
        broker.kill()


def plain(world: World, client: Identity) -> None:
    """A tenant with plain names against one with qualified names, on one broker, in rounds of one second."""
    region = world.region("plain")
    region.apply({PLAIN_TENANT: 'names = "plain"', client.tenant: ""})
    broker = world.standalone(region, name="plain-broker").start()
    clients = [region.enroll(PLAIN_TENANT), region.enroll(client.tenant)]
    print("Plain names, as a ratio to qualified ones")
    for title, kind, mode, *rest in (
        ("topic, one to one", "topic", "fan", 1),
        ("topic, one to ten", "topic", "fan", 10),
        ("persistent, 16 producers, 100 each", "queue", "persistent", 16, 100),
    ):
        ratios = []
        for number in range(PLAIN_ROUNDS):
            rates = {it.tenant: load(broker, it, str(kind), mode, 1, *rest) for it in clients[:: (-1) ** number]}
            ratios.append(rates[PLAIN_TENANT] / rates[client.tenant])
        low, median, high = statistics.quantiles(ratios, n=4)
        print(f"  {title:36} {median:.2f} ({low:.2f} to {high:.2f})", flush=True)
    broker.kill()


def idle(world: World, region: Region, client: Identity) -> None:
    broker = world.standalone(region, name="idle").start()
    opening = command(broker, client, "topic", "idle", 10_000)
    with subprocess.Popen(opening, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as clients:
        assert clients.stdout
        count = int(clients.stdout.readline())
        assert broker.metric("broker_connections", tenant=client.tenant) == count
        print(f"{count:,} idle connections, each subscribed: {broker.memory('VmHWM') / 1e6:.0f} MB at the peak")
    broker.kill()


def neighbour(world: World, region: Region, client: Identity) -> None:
    """A flood on another broker shows how much of the delay comes from sharing cores, and not from sharing a broker."""
    flooder = region.enroll("globex")
    for rate in (FLOOD_RATE, "unlimited"):
        settings = {"tenant_max_rate": rate}
        broker, other = (world.standalone(region, settings, name=f"{name}-{rate}").start() for name in ("own", "other"))
        quiet, floods = [], []
        loud: dict[Broker, list[float]] = {broker: [], other: []}
        for _ in range(ROUNDS):
            quiet.append(load(broker, client, "topic", "latency", SECONDS))
            for flooded, figures in loud.items():
                flood = command(flooded, flooder, "topic", "fan", SECONDS + 1, 1)
                with subprocess.Popen(flood, stdout=subprocess.PIPE) as flooding:
                    figures.append(load(broker, client, "topic", "latency", SECONDS))
                    floods.append(float(flooding.communicate()[0]))
        print(f"One tenant's p99 latency in microseconds, with tenant_max_rate = {rate}")
        print(f"  quiet                   {spread(quiet)}")
        print(
            f"  flooded                 {spread(loud[broker])}, by {statistics.median(floods):,.0f} messages a second"
        )
        print(f"  another broker flooded  {spread(loud[other])}", flush=True)
        broker.kill()
        other.kill()


def main() -> None:
    parts = {"topics", "persistent", "plain", "idle", "neighbour"}
    wanted = set(sys.argv[1:]) or parts
    if not wanted <= parts:
        sys.exit(__doc__)
    # Beside the build rather than in /tmp, which may be held in memory and so make syncing free.
    with tempfile.TemporaryDirectory(dir=OUT) as directory, World(Path(directory)) as world:
        region = world.region()
        client = region.enroll("acme")
        if wanted & {"topics", "persistent"}:
            throughput(world, region, client, wanted)
        if "plain" in wanted:
            plain(world, client)
        if "idle" in wanted:
            idle(world, region, client)
        if "neighbour" in wanted:
            neighbour(world, region, client)


if __name__ == "__main__":
    main()
