"""The applications in shop/ know nothing of Tenantry. Two tenants run them at once, with the same names and client ids,
for five leaf lifetimes. `make test-applications` builds them and runs this.

An order goes from stomp.py to Spring, to Camel, and from there both back to stomp.py and, by way of paho, to stomp.py
again.
"""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

from harness.jms import JAR, QUICK
from harness.processes import PATIENCE, ROOT, Server, wait_until

LIFETIME = int(os.environ.get("LEAF_SECONDS", 12))
TENANTS = ("acme", "globex")
SHOP = Path(__file__).with_name("shop")
BUILT = ROOT / "build" / "applications"
JAVA = ["java", *QUICK, "-cp", f"{BUILT}/classes:{BUILT}/lib/*:{JAR}"]


class Shop:
    """One tenant's applications. Each is an agent of its own, and is given only an address."""

    def __init__(self, world, region, broker, tenant):
        self.world, self.region, self.broker, self.tenant = world, region, broker, tenant
        self.programs, self.identities = {}, []

    def enroll(self, name):
        self.identities.append(self.region.enroll(self.tenant, name))
        return self.identities[-1]

    def launch(self, name, command, **options):
        program = self.world.own(Server(self.world.dir / f"{self.tenant}-{name}"))
        self.programs[name] = program.spawn(command, "ready\n", **options)

    def url(self, name):
        return f"tenantry://127.0.0.1:{self.broker.ports['ssl']}?identityDir={self.enroll(name).dir}"

    def python(self, name, scheme, *arguments):
        proxy = self.world.proxy(self.enroll(name), self.broker.ports[scheme])
        command = [sys.executable, SHOP / f"{name}.py", "127.0.0.1", proxy.port, *arguments]
        self.launch(name, command, stdin=subprocess.PIPE, bufsize=0)

    def lines(self, name, start):
        return sorted(re.findall(rf"^{re.escape(start)} (.*)\n", self.programs[name].log(), re.M))


def run_for_five_lifetimes(shops, broker, stops):
    """`stops` names each program that every order must reach exactly once, and the destination that it is to see."""
    for shop in shops:
        for program in shop.programs.values():
            program.ready()
    count, end = 0, time.monotonic() + 5 * LIFETIME
    while time.monotonic() < end:
        for shop in shops:
            shop.programs["till"].process.stdin.write(f"{shop.tenant}#{count}\n".encode())
        count += 1
        time.sleep(0.1)

    for shop in shops:
        for stop in stops:
            wait_until(
                lambda at=(shop, stop): len(at[0].lines(*at[1])) >= count, 2 * PATIENCE, f"every order at {stop}"
            )
    # A duplicate would follow the rollback that caused it within the client's redelivery delay of a second.
    time.sleep(3)
    for shop in shops:
        orders = sorted(f"{shop.tenant}#{number}" for number in range(count))
        for stop in stops:
            assert shop.lines(*stop) == orders, (shop.tenant, stop)
        for name, program in shop.programs.items():
            assert program.process.poll() is None, name
            assert not re.search("^(error|disconnected)|DENY", program.log(), re.M), name

    # `failover:` and paho would hide a disconnect, and the broker's audit log would not.
    events = [json.loads(line) for line in broker.audit_log.read_text().splitlines()]
    assert [event for event in events if event["event"] != "connected"] == []
    assert {event["identity"] for event in events} == {str(it) for shop in shops for it in shop.identities}
    print(f"{count} orders for each tenant, over {len(events)} connections")
    return count


@pytest.fixture
def region(world):
    region = world.region("east", "--leaf-ttl", f"{LIFETIME}s")
    region.apply({tenant: 'names = "plain"' for tenant in TENANTS}, wait=False)
    return region


@pytest.mark.timeout(600 + 5 * LIFETIME)
@pytest.mark.parametrize("kind", ["activemq", "standalone"])
def test_spring_camel_stomp_py_and_paho(world, region, kind):
    listeners = ("ssl", "stomp+ssl", "mqtt+ssl")
    broker = (world.standalone(region) if kind == "standalone" else world.activemq(region, listeners=listeners)).start()
    shops = [Shop(world, region, broker, tenant) for tenant in TENANTS]
    for shop in shops:
        spring = [
            f"--spring.activemq.broker-url=failover:({shop.url('billing')})",
            "--spring.activemq.pool.enabled=true",
        ]
        shop.launch("billing", [*JAVA, "shop.Billing", *spring])
        shop.launch("shipping", [*JAVA, "shop.Shipping", shop.url("shipping")])
        shop.python("printer", "mqtt+ssl")
        shop.python("till", "stomp+ssl", "/queue/shipments", "/topic/printers.done")
    stops = [
        ("billing", "got orders"),
        ("shipping", "got invoices"),
        ("printer", "got printers/labels"),
        ("till", "got /queue/shipments"),
        ("till", "got /topic/printers.done"),
    ]
    count = run_for_five_lifetimes(shops, broker, stops)
    for shop in shops:
        assert shop.lines("billing", "again orders") == sorted(f"{shop.tenant}#{it}" for it in range(49, count, 50))
