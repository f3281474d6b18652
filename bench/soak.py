"""Runs a bridged mesh with 60-second leaves and repeated CA rollovers, and fails on loss, refusal or growth.

Usage: soak.py [MINUTES]
"""

from __future__ import annotations

import os
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import tenantry
import tenantry.stomp

from harness.activemq import ActiveMQ, start_all
from harness.jms import Jms, Jvm
from harness.processes import Server, wait_until
from harness.trust import Identity, Region
from harness.world import World

ROTATE_EVERY = 150
# A heap of fixed size, touched from the start, so that a rise in resident memory is a native leak.
JVM = ["-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-Xms192m", "-Xmx192m", "-XX:+AlwaysPreTouch"]
# What each figure may rise by, as a share and then absolutely, between a quarter of the run and its end.
SLACK = {"resident MB": (0.1, 4), "threads": (0, 8), "descriptors": (0, 8), "live heap MB": (0.1, 4)}
GROWERS = 3


def heap(server: Server) -> Counter[str]:
    """The live bytes of each class, if it is a JVM."""
    if not isinstance(server, Jvm):
        return Counter()
    assert server.process
    table = subprocess.check_output(["jcmd", str(server.process.pid), "GC.class_histogram"], text=True)
    return Counter({name: int(size) for size, name in re.findall(r"^ *\d+: +\d+ +(\d+) +(\S+)", table, re.MULTILINE)})


def usage(server: Server) -> dict[str, float]:
    assert server.process
    process = Path(f"/proc/{server.process.pid}")
    figures: dict[str, float] = {}
    if isinstance(server, Jvm):
        figures["live heap MB"] = sum(heap(server).values()) / 1e6
    resident = re.findall(r"VmRSS:\s*(\d+)", (process / "status").read_text())[0]
    figures["resident MB"] = int(resident) * 1024 / 1e6
    figures["threads"] = len(os.listdir(process / "task"))
    figures["descriptors"] = len(os.listdir(process / "fd"))
    return figures


def mesh(world: World) -> tuple[list[Server], list[Region], list[ActiveMQ]]:
    g1, g2 = world.global_("g1"), world.global_("g2")
    regions = east, hub, west = [world.region(name, "--leaf-ttl", "60s") for name in ("east", "hub", "west")]
    for inviter, member in [(g1, g2), (g1, east), (g1, hub), (g2, hub), (g2, west)]:
        inviter.admit(member, "acme")
    brokers = [world.activemq(region) for region in regions]

    def trusts_all(identity: Identity) -> bool:
        identity.refresh()
        with tenantry.Node(identity.dir, refresh=False) as node:
            try:
                return all(node.verify_chain((it.identity.dir / "cert.pem").read_bytes()) for it in brokers)
            except tenantry.Error:
                return False

    for broker in brokers:
        broker.flags = JVM
        wait_until(lambda it=broker.identity: trusts_all(it))
    brokers[0].bridge_to(brokers[1], duplex="true")
    brokers[1].bridge_to(brokers[2])
    brokers[2].bridge_to(brokers[1])
    start_all(*brokers)
    return [g1, g2, *regions, *brokers], regions, brokers


def soak(world: World, minutes: float) -> list[str]:
    servers, regions, brokers = mesh(world)
    ends: list[Jms] = []
    for side in (0, 2):
        url = f"failover:({brokers[side].url()})?maxReconnectDelay=100"
        ends.append(world.jms(brokers[side], None, node=regions[side].enroll("acme").dir, url=url))
    for number, client in enumerate(ends):
        client.subscribe(f"/queue/T.acme.to-{number}")
    visitor = world.enter_context(tenantry.Node(regions[0].enroll("acme").dir))
    missing: set[str] = set()
    sent = visits = rollovers = 0
    early, heaps = None, []

    def collect(patience: float) -> None:
        for client in ends:
            while missing and (message := client.poll(patience)):
                missing.discard(message.text)

    start = time.monotonic()
    while (elapsed := time.monotonic() - start) < minutes * 60:
        if elapsed >= rollovers * ROTATE_EVERY:
            rollovers += 1
            for region in regions:
                region.run("rotate")
        if early is None and elapsed >= minutes * 15:
            early, heaps = [usage(server) for server in servers], [heap(broker) for broker in brokers]
        for _ in range(10):
            sent += 1
            missing.add(str(sent))
            ends[sent % 2].send(f"/queue/T.acme.to-{1 - sent % 2}", str(sent), persistent=True)
        collect(0)
        visits += 1
        side = visits % 3
        with tenantry.stomp.Client(visitor, "127.0.0.1", brokers[side].stomp_port, region=regions[side].name) as guest:
            guest.send("/topic/T.acme.visits", b"hello")
        time.sleep(0.25)
    collect(30)

    refused, closed = (sum(broker.status(count) for broker in brokers) for count in ("Refusals", "Closures"))
    print(f"{sent:,} persistent messages, {len(missing)} lost; {visits:,} new connections, {refused} refused")
    print(f"{rollovers} rollovers in each region; {closed} connections closed at expiry\n")
    faults = [f"{count} {what}" for count, what in [(len(missing), "lost"), (refused, "refused")] if count]
    print(f"| Process | {' | '.join(SLACK)} |\n|---|{'---|' * len(SLACK)}")
    for server, before in zip(servers, early or []):
        after = usage(server)
        cells = [f"{before[name]:.0f} to {after[name]:.0f}" if name in after else "" for name in SLACK]
        print(f"| {server.dir.name} | {' | '.join(cells)} |")
        grown = (name for name in after if after[name] > before[name] * (1 + SLACK[name][0]) + SLACK[name][1])
        faults += [f"{server.dir.name}'s {name} grew" for name in grown]
    for broker, classes in zip(brokers, heaps):
        most = (heap(broker) - classes).most_common(GROWERS)
        print(f"\n{broker.name}'s heap rose most in: {', '.join(f'{name} {size // 1000} kB' for name, size in most)}")
    return faults


def main(minutes: str = "20") -> None:
    with tempfile.TemporaryDirectory() as directory:
        clients = Jvm(Path(directory, "clients")).start()
        with World(Path(directory), lambda: clients) as world:
            world.own(clients)
            faults = soak(world, float(minutes))
    if faults:
        sys.exit("; ".join(faults))


if __name__ == "__main__":
    main(*sys.argv[1:])
