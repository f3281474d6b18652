"""The processes of the mesh, each behind a relay and with a clock of its own.

       g1 <-------------- g2        An arrow points at the end that is dialled, and passes through a relay.
      ^  ^                ^
   east  hub             west       The hub has two servers on PostgreSQL, and writes every tenant's policy.
    ^     ^               ^
east-mq -> hub-mq <- west-mq        The hub's broker may be ActiveMQ. The others are standalone, with uplinks.
"""

import functools
import os
from urllib.parse import urlsplit

import tenantry
from mesh.relay import Relay

from harness.operator import Clock, scope
from harness.postgres import Postgres
from harness.processes import free_port, wait_until
from harness.replicas import Replica
from harness.trust import Global, Region

REGIONS = ("east", "hub", "west")
TENANTS = ("acme", "globex", "initech")
SERVICES = ("g1", "g2", "east", "west", "hub-0", "hub-1")
BROKERS = tuple(f"{region}-mq" for region in REGIONS)
LINKS = (*SERVICES, "east-uplink", "west-uplink")
LEAF_TTL = "1h"
PRICES = "/topic/T.acme.prices"


class Mesh:
    def __init__(self, world, activemq):
        self.world, self.has_activemq = world, activemq
        self.servers, self.relays, self.clocks, self.regions, self.brokers = {}, {}, {}, {}, {}
        self.postgres = world.own(Postgres())
        # SCRAM would cost each command of an unoptimised build most of its time.
        (self.postgres.dir / "pg_hba.conf").write_text("hostssl all all 127.0.0.1/32 password\n")
        self.postgres.start()
        g1, g2 = self._service(Global, "g1"), self._service(Global, "g2")
        for name in ("east", "west"):
            self.regions[name] = self._service(Region, name, "--leaf-ttl", LEAF_TTL)
            self.regions[name].run("set", "--policy-from", "hub")
        self.regions["hub"] = self._hub()
        self.start(*SERVICES)
        granted = ",".join(TENANTS)
        for inviter, member in [(g1, g2), (g1, self.regions["east"]), (g1, self.regions["hub"])]:
            inviter.admit(member, granted)
        g2.admit(self.regions["west"], granted)
        for region in self.regions.values():
            wait_until(lambda it=region: all(scope(it, name) for name in REGIONS if name != it.name), what="scopes")
        self._brokers()
        self.agents = {(tenant, region): self.enroll(region, tenant, "a1") for tenant in TENANTS for region in REGIONS}
        self.auditor = self.enroll("hub", "acme", "auditor", ["auditors"])
        # No global lets the west speak for this tenant.
        self.impostor = self.enroll("west", "umbrella", "impostor")

    def _add(self, name, server, has_clock=True):
        self.servers[name] = server
        if has_clock:
            self.clocks[name] = Clock(self.world.dir / f"{name}.clock")
            # Reading the clock's file at every call would take most of a broker's time.
            environment = {**os.environ, **self.clocks[name].env, "FAKETIME_CACHE_DURATION": "1"}
            del environment["FAKETIME_NO_CACHE"]
            server.spawn = functools.partial(server.spawn, env=environment)
        return server

    def _relay(self, name, target, port=None):
        self.relays[name] = self.world.closing(Relay(target, port))
        return self.relays[name].port

    def _service(self, kind, name, *flags):
        port = free_port()
        service = self.world.own(kind(self.world.dir / name, name, f"--listen=127.0.0.1:{port}", *flags))
        self._relay(name, port, urlsplit(service.url).port)
        return self._add(name, service)

    def _hub(self):
        hub = Region(self.world.dir / "hub", "hub", "--store", self.postgres.database(), "--leaf-ttl", LEAF_TTL)
        urls = []
        for number in range(2):
            server = self._add(f"hub-{number}", self.world.own(Replica(hub, number)))
            urls += ["--url", f"https://127.0.0.1:{self._relay(f'hub-{number}', server.port)}"]
        hub.run("set", *urls)
        return hub

    def _brokers(self):
        for region in REGIONS:
            is_activemq = self.has_activemq and region == "hub"
            make = self.world.activemq if is_activemq else self.world.standalone
            broker = make(self.regions[region], name=f"{region}-mq")
            self.brokers[region] = self._add(broker.name, broker, has_clock=not is_activemq)

        def each(*patterns):
            return [pattern.replace("*", tenant) for pattern in patterns for tenant in TENANTS]

        # The east names each tenant, and the west has patterns for all of them.
        routes = {
            "east": (each("/queue/T.*.to-hub", "/queue/T.*.to-west"), each("/queue/T.*.to-east", "/topic/T.*.events")),
            "west": (["/queue/T.*.to-hub", "/queue/T.*.to-east", "/topic/T.*.events"], ["/queue/T.*.to-west"]),
        }
        for region, (outbound, inbound) in routes.items():
            port = self._relay(f"{region}-uplink", self.brokers["hub"].stomp_port)
            self.brokers[region].uplink_to(
                port, region="hub", outbound=outbound, inbound=[*inbound, PRICES], heart_beat="2s"
            )

    def enroll(self, region, tenant, agent=None, groups=()):
        """Enrols an agent, whose directory the library then keeps fresh."""
        identity = self.regions[region].enroll(tenant, agent, groups)
        self.world.enter_context(tenantry.Node(identity.dir))
        return identity

    def start(self, *names):
        """Starts those of these servers that are not running."""
        stopped = [it for it in map(self.servers.get, names) if not it.process or it.process.poll() is not None]
        for server in [server.launch() for server in stopped]:
            server.ready()
