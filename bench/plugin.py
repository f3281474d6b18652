"""ActiveMQ with the plugin, beside the bare broker and ActiveMQ's own authorization, all under mutual TLS.

Usage: plugin.py [plugin] [plain] [policy]

`plain` compares a tenant that has plain names with one that has qualified names, on one broker. `policy` compares
the plugin with the bare broker, for a client that has plain names and whose group's right covers its topic.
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

from peers import CURRENT_ACTIVEMQ, BareActiveMQ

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
WARM_UP = 10
# The difference that is sought is a few hundredths, which takes more rounds to see.
PLAIN_REPEATS = 8
POLICY_FORKS, POLICY_REPEATS = 2, 6
PARTS = {"plugin", "plain", "policy"}
POLICY = """names = "plain"
[groups.apps]
write = ["/topic/bench", "/queue/orders.>"]
read = ["/topic/bench", "/queue/commands.{agent}"]
"""
AUTHORIZATION = """
<simpleAuthenticationPlugin anonymousAccessAllowed="true" anonymousGroup="acme"/>
<authorizationPlugin><map><authorizationMap><authorizationEntries>
  <authorizationEntry topic="ActiveMQ.Advisory.&gt;" read="acme" write="acme" admin="acme"/>{}
</authorizationEntries></authorizationMap></map></authorizationPlugin>"""

Round = dict[str, float]
# A broker, a client, and what that client calls its topic.
Route = tuple[ActiveMQ, Identity, str]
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


def rounds(running: dict[str, Subject], measure: Callable[[Subject], float], repeats: int) -> list[Round]:
    """`repeats` rounds in each order of the subjects."""
    orders = [tuple(running)] * WARM_UP + list(itertools.permutations(running)) * repeats
    return [{name: measure(running[name]) for name in order} for order in orders][WARM_UP:]


def in_both_protocols(routes: dict[str, Route], repeats: int) -> dict[str, list[Round]]:
    command = [*java(flags=[]), "OpenWireLoad"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as generator:

        def openwire(route: Route) -> float:
            assert generator.stdout
            broker, client, topic = route
            print(broker.ports["ssl"], client.dir, f"topic://{topic}", SECONDS, 1, 0, file=generator.stdin, flush=True)
            return float(generator.stdout.readline())

        found = {"OpenWire": rounds(routes, openwire, repeats)}

    def stomp(route: Route) -> float:
        broker, client, topic = route
        arguments = ["stomp", broker.stomp_port, client.dir, f"/topic/{topic}", "fan", SECONDS, 1]
        return float(subprocess.check_output([OUT / "examples" / "load", *map(str, arguments)], timeout=120))

    return {**found, "STOMP": rounds(routes, stomp, repeats)}


def fork() -> dict[str, list[Round]]:
    with tempfile.TemporaryDirectory() as directory, World(Path(directory)) as world:
        region = world.region()
        client = region.enroll("acme")
        running = brokers(world.dir, region.enroll("_broker"))
        start_all(*map(world.own, running.values()))
        return in_both_protocols({name: (broker, client, "T.acme.bench") for name, broker in running.items()}, 2)


def fork_with_plain_names() -> dict[str, list[Round]]:
    with tempfile.TemporaryDirectory() as directory, World(Path(directory)) as world:
        region = world.region()
        broker = world.own(BareActiveMQ(world.dir / "plugin", region.enroll("_broker")))
        broker.plugin, broker.ports["ssl"] = True, free_port()
        broker.start()
        region.apply({"acme": 'names = "plain"', "beta": ""})
        plain, qualified = (broker, region.enroll("acme"), "bench"), (broker, region.enroll("beta"), "T.beta.bench")
        return in_both_protocols({"plain": plain, "qualified": qualified}, PLAIN_REPEATS)


def fork_with_policy() -> dict[str, list[Round]]:
    with tempfile.TemporaryDirectory() as directory, World(Path(directory)) as world:
        region = world.region()
        identity = region.enroll("_broker")
        running = {name: BareActiveMQ(world.dir / name, identity, CURRENT_ACTIVEMQ) for name in ("plugin", "bare")}
        for name, broker in running.items():
            broker.plugin, broker.ports["ssl"] = name == "plugin", free_port()
        start_all(*map(world.own, running.values()))
        region.apply({"acme": POLICY})
        client = region.enroll("acme", groups=["apps"])
        return in_both_protocols({name: (broker, client, "bench") for name, broker in running.items()}, POLICY_REPEATS)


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
    if "policy" in wanted:
        forks = [fork_with_policy() for _ in range(POLICY_FORKS)]
        report(forks, "plugin", f"ActiveMQ {CURRENT_ACTIVEMQ} | Messages a second | The plugin's ratio")


if __name__ == "__main__":
    main()
