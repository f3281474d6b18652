"""ActiveMQ with the plugin, beside the bare broker and ActiveMQ's own authorization, all under mutual TLS.

Usage: plugin.py [plugin] [plain]

`plain` compares a tenant that has plain names with one that has qualified names, on one broker.
"""

from __future__ import annotations

import itertools
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from broker import BareActiveMQ, load
from harness.activemq import DEBIAN_HOME, ActiveMQ, start_all
from harness.jms import java
from harness.processes import OUT, free_port
from harness.trust import Identity
from harness.world import World

TENANTS = [f"t{number}" for number in range(9_999)] + ["acme"]
# Two JVMs compile the same code differently, so each broker is started afresh this often.
FORKS = 3
SECONDS = 1
# Rounds that do not count. One long run would not do: the JVM compiles again once clients have come and gone.
WARM_UP = 15
# The difference that is sought is a few hundredths, which takes more rounds to see.
PLAIN_REPEATS = 8
PARTS = {"plugin", "plain"}
AUTHORIZATION = """
<simpleAuthenticationPlugin anonymousAccessAllowed="true" anonymousGroup="acme"/>
<authorizationPlugin><map><authorizationMap><authorizationEntries>
  <authorizationEntry topic="ActiveMQ.Advisory.&gt;" read="acme" write="acme" admin="acme"/>{}
</authorizationEntries></authorizationMap></map></authorizationPlugin>"""

Round = dict[str, float]
Subject = TypeVar("Subject")


def brokers(directory: Path, identity: Identity) -> dict[str, ActiveMQ]:
    found = {name: BareActiveMQ(directory / name, identity) for name in ("plugin", "bare", "authorization")}
    for broker in found.values():
        broker.ports["ssl"] = free_port()
    found["plugin"].plugin = True
    found["plugin"].settings = {"legacy_destinations": ";".join(f"{it}=old-{it}.>" for it in TENANTS)}
    entries = (f'<authorizationEntry topic="T.{it}.&gt;" read="{it}" write="{it}" admin="{it}"/>' for it in TENANTS)
    found["authorization"].other_plugins = AUTHORIZATION.format("".join(entries))
    # It needs one class, GroupPrincipal, which Debian's package has.
    found["authorization"].flags.append(f"-Xbootclasspath/a:{DEBIAN_HOME}/lib/activemq-jaas.jar")
    return dict(found)


def rounds(running: dict[str, Subject], measure: Callable[[Subject], float], repeats: int = 2) -> list[Round]:
    """`repeats` rounds in each order of the subjects."""
    orders = [tuple(running)] * WARM_UP + list(itertools.permutations(running)) * repeats
    return [{name: measure(running[name]) for name in order} for order in orders][WARM_UP:]


def fork() -> dict[str, list[Round]]:
    with tempfile.TemporaryDirectory() as directory, World(Path(directory)) as world:
        region = world.region()
        client = region.enroll("acme")
        running = brokers(world.dir, region.enroll("_broker"))
        start_all(*map(world.own, running.values()))
        command = [*java(flags=[]), "OpenWireLoad"]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as generator:

            def openwire(broker: ActiveMQ) -> float:
                assert generator.stdout
                print(
                    broker.ports["ssl"],
                    client.dir,
                    "topic://T.acme.bench",
                    SECONDS,
                    1,
                    0,
                    file=generator.stdin,
                    flush=True,
                )
                return float(generator.stdout.readline())

            found = {"OpenWire": rounds(running, openwire)}
        found["STOMP"] = rounds(running, lambda broker: load(broker, client, "topic", "fan", SECONDS, 1))
        return found


def fork_with_plain_names() -> dict[str, list[Round]]:
    with tempfile.TemporaryDirectory() as directory, World(Path(directory)) as world:
        region = world.region()
        broker = world.own(BareActiveMQ(world.dir / "plugin", region.enroll("_broker")))
        broker.plugin, broker.ports["ssl"] = True, free_port()
        broker.start()
        region.apply({"acme": 'names = "plain"', "beta": ""})
        # The identity of each tenant, and what it calls its topic.
        tenants = {"plain": (region.enroll("acme"), "bench"), "qualified": (region.enroll("beta"), "T.beta.bench")}
        command = [*java(flags=[]), "OpenWireLoad"]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as generator:

            def openwire(tenant: tuple[Identity, str]) -> float:
                assert generator.stdout
                print(
                    broker.ports["ssl"],
                    tenant[0].dir,
                    f"topic://{tenant[1]}",
                    SECONDS,
                    1,
                    0,
                    file=generator.stdin,
                    flush=True,
                )
                return float(generator.stdout.readline())

            found = {"OpenWire": rounds(tenants, openwire, PLAIN_REPEATS)}

        def stomp(tenant: tuple[Identity, str]) -> float:
            arguments = ["stomp", broker.stomp_port, tenant[0].dir, f"/topic/{tenant[1]}", "fan", SECONDS, 1]
            return float(subprocess.check_output([OUT / "examples" / "load", *map(str, arguments)], timeout=120))

        found["STOMP"] = rounds(tenants, stomp, PLAIN_REPEATS)
        return found


def report(forks: list[dict[str, list[Round]]], ours: str, columns: str) -> None:
    print(f"| Protocol | {columns} | Quartiles |\n|---|---|---|---|---|")
    for protocol in forks[0]:
        found = [round_ for it in forks for round_ in it[protocol]]
        for name in found[0]:
            low, median, high = statistics.quantiles([it[ours] / it[name] for it in found], n=4)
            ratio = " | " if name == ours else f"{median:.2f} | {low:.2f} to {high:.2f}"
            print(f"| {protocol} | {name} | {statistics.median(it[name] for it in found):,.0f} | {ratio} |")


def main() -> None:
    wanted = set(sys.argv[1:]) or PARTS
    if wanted - PARTS:
        sys.exit(__doc__)
    if "plugin" in wanted:
        report([fork() for _ in range(FORKS)], "plugin", "Broker | Messages a second | The plugin's ratio")
    if "plain" in wanted:
        forks = [fork_with_plain_names() for _ in range(FORKS)]
        report(forks, "plain", "Names | Messages a second | The ratio of plain names")


if __name__ == "__main__":
    main()
