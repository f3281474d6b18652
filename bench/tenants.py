"""Both brokers under 10,000 tenant policies, each with 10 groups and 10 shares, beside the same brokers under none.

Usage: tenants.py [standalone] [activemq]
"""

from __future__ import annotations

import contextlib
import re
import select
import socket
import socketserver
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Union

from broker import spread
from harness.activemq import ActiveMQ
from harness.clients import Refused
from harness.processes import OUT, TENANTRY, tenantry
from harness.standalone import Standalone
from harness.trust import Identity, Region
from harness.world import World

TENANTS = 10_000
GROUPS = SHARES = 10
ROUNDS = 21
SECONDS = 1
# Rounds that do not count, while the JVM compiles.
WARM_UP = {"standalone": 1, "activemq": 15}
CHANGES = 9
# The measured tenant uses the last of its groups, and the last share of its neighbour.
TENANT, OWNER, GROUP = f"t{SHARES}", "t0", f"g{GROUPS - 1}"
OWN_TOPIC, SHARED_TOPIC = f"/topic/T.{TENANT}.{GROUP}.a1.x", f"/topic/T.{OWNER}.s{SHARES - 1}.x"

Broker = Union[Standalone, ActiveMQ]


def policy(number: int, may_write: bool = True) -> str:
    lines = [f'tenant = "t{number}"', "[limits]", "connections = 500", 'bytes = "2 GiB"']
    for group in range(GROUPS):
        rights = f'["/topic/g{group}.{{agent}}.>", "/topic/T.t{(number - SHARES) % TENANTS}.s{SHARES - 1}.>"]'
        lines += [f"[groups.g{group}]", f"read = {rights}", f"write = {rights if may_write else []}"]
    for share in range(SHARES):
        rights = f'["/topic/s{share}.>"]'
        lines += ["[[share]]", f'with = ["t{(number + share + 1) % TENANTS}"]', f"read = {rights}", f"write = {rights}"]
    return "\n".join(lines) + "\n"


def apply(region: Region, policies: dict[int, str]) -> None:
    directory = region.dir.with_name("policies")
    directory.mkdir(exist_ok=True)
    for number, text in policies.items():
        (directory / f"{number}.toml").write_text(text)
    command = [str(TENANTRY), "tenant", "apply", "--dir", str(region.dir), *(f"{it}.toml" for it in policies)]
    subprocess.run(command, cwd=directory, check=True, stdout=subprocess.DEVNULL)


class Relay(socketserver.ThreadingTCPServer):
    """Counts the bytes that a region sends, TLS included."""

    daemon_threads = True

    def __init__(self, region: Region) -> None:
        super().__init__(("127.0.0.1", 0), socketserver.BaseRequestHandler)
        self.region = ("127.0.0.1", int(region.url.rpartition(":")[2]))
        self.received = 0
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def finish_request(self, request: socket.socket | tuple[bytes, socket.socket], _: object) -> None:
        assert isinstance(request, socket.socket)
        with contextlib.suppress(OSError), socket.create_connection(self.region) as region:
            other = {request: region, region: request}
            for end in other:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := (source := select.select(list(other), [], [])[0][0]).recv(1 << 16):
                self.received += len(data) if source is region else 0
                other[source].sendall(data)


def start(world: World, kind: str, region: Region) -> tuple[Broker, Relay]:
    """A broker that reaches its region through a relay of its own."""
    relay = world.enter_context(Relay(region))
    world.callback(relay.shutdown)
    region.run("set", "--url", f"https://127.0.0.1:{relay.server_address[1]}")
    broker = getattr(world, kind)(region)
    region.run("set", "--url", region.url)
    if kind == "activemq":
        broker.flags, broker.attributes = ["-Xmx2g"], {"useJmx": "false"}
    return broker.start(), relay


def resident(broker: Broker, field: str) -> float:
    assert broker.process
    found = re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{broker.process.pid}/status").read_text())
    assert found
    return int(found[1]) * 1024 / 1e6


def deliveries(broker: Broker, client: Identity, topic: str) -> float:
    command = [OUT / "examples" / "load", "stomp", broker.stomp_port, client.dir, topic, "fan", SECONDS, 1]
    return float(subprocess.check_output(list(map(str, command)), timeout=120))


def throughput(kind: str, cases: dict[str, tuple[Broker, Identity, str]]) -> None:
    """Each round runs every case, starting with another one. The first case is the one without a policy."""
    names, rounds = list(cases), []
    for number in range(WARM_UP[kind] + ROUNDS):
        order = names[number % len(names) :] + names[: number % len(names)]
        rounds.append({name: deliveries(*cases[name]) for name in order})
    rounds = rounds[WARM_UP[kind] :]
    for name in names:
        low, median, high = statistics.quantiles([it[name] / it[names[0]] for it in rounds], n=4)
        ratio = "" if name == names[0] else f", ratio {median:.2f} ({low:.2f} to {high:.2f})"
        print(f"  {name:24}{spread([it[name] for it in rounds])} deliveries a second{ratio}", flush=True)


def is_allowed(world: World, broker: Broker, client: Identity) -> bool:
    with contextlib.suppress(Refused), contextlib.closing(world.stomp(broker, client)) as connection:
        connection.send(OWN_TOPIC, "x")
        return True
    return False


def wait_until_allowed(world: World, broker: Broker, client: Identity) -> None:
    deadline = time.monotonic() + 300
    while not is_allowed(world, broker, client):
        assert time.monotonic() < deadline, "the policy never reached the broker"
        time.sleep(0.1)


def changes(world: World, region: Region, broker: Broker, relay: Relay, client: Identity) -> None:
    """Takes a right from an open connection, and times it from the start of the command to the first denial."""
    delays, sizes = [], []
    for _ in range(CHANGES):
        connection = world.stomp(broker, client)
        connection.send(OWN_TOPIC, "x")
        received, started = relay.received, time.monotonic()
        apply(region, {SHARES: policy(SHARES, may_write=False)})
        with contextlib.suppress(Refused):
            while True:
                connection.send(OWN_TOPIC, "x")
                assert time.monotonic() - started < 60, "the change was never enforced"
                time.sleep(0.002)
        delays.append((time.monotonic() - started) * 1000)
        sizes.append(float(relay.received - received))
        apply(region, {SHARES: policy(SHARES)})
        wait_until_allowed(world, broker, client)
    print(f"  {'one change':24}enforced after {spread(delays)} ms, with {spread(sizes)} bytes sent", flush=True)


def measure(world: World, kind: str, regions: tuple[Region, Region], clients: tuple[Identity, Identity]) -> None:
    (plain, _), (governed, relay) = (start(world, kind, region) for region in regions)
    for broker, client in zip((plain, governed), clients):
        wait_until_allowed(world, broker, client)
    more = [resident(governed, field) - resident(plain, field) for field in ("VmRSS", "VmHWM")]
    print(f"{kind}\n  {'memory':24}{more[0]:.0f} MB more, {more[1]:.0f} MB more at the peak")
    print(f"  {'all policies':24}{relay.received / 1e6:.1f} MB sent")
    cases = {
        "no policy": (plain, clients[0], OWN_TOPIC),
        "a group's right": (governed, clients[1], OWN_TOPIC),
        "a share": (governed, clients[1], SHARED_TOPIC),
    }
    throughput(kind, cases)
    changes(world, regions[1], governed, relay, clients[1])
    plain.kill()
    governed.kill()


def main() -> None:
    kinds = sys.argv[1:] or list(WARM_UP)
    if not set(kinds) <= set(WARM_UP):
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory(dir=OUT) as directory, World(Path(directory)) as world:
        # The names are of one length, because each message carries its sender's.
        plain, governed = world.region("plain"), world.region("ruled")
        policies, started = {number: policy(number) for number in range(TENANTS)}, time.monotonic()
        apply(governed, policies)
        print(f"{TENANTS:,} policies were written and applied in {time.monotonic() - started:.1f} s", flush=True)
        member = Identity(world.dir / "member", TENANT, governed.name, "a1")
        token = governed.token("--tenant", TENANT, "--group", GROUP)
        tenantry("enroll", "--dir", member.dir, "--agent", member.agent, "--token", token)
        clients = plain.enroll(TENANT, "a1"), member
        for kind in kinds:
            measure(world, kind, (plain, governed), clients)


if __name__ == "__main__":
    main()
