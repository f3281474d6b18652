"""Plays a plan on the mesh under traffic, and checks after each round that the mesh converges and has lost nothing."""

import contextlib
import time
from functools import partial

from broker.wire import Wire
from mesh.ledger import Ledger, Right, Violation
from mesh.topology import BROKERS, LEAF_TTL, PRICES, REGIONS, Mesh
from mesh.traffic import FAILURES, REQUESTS, Traffic

from harness.operator import attempt, status
from harness.processes import PATIENCE

# The clients do this many operations after each step, before the next.
OPERATIONS = 20
SUSPENDED = "initech"


def outcome(broker, identity, use=lambda client: None):
    """Whether a broker admits an agent and allows what it does. It is None if the broker cannot be reached."""
    try:
        with contextlib.closing(Wire(broker, identity)) as client:
            use(client)
    except (ConnectionRefusedError, TimeoutError):
        return None
    except FAILURES:
        return False
    return True


def has_ended(client):
    try:
        client.poll(0.01)
    except FAILURES:
        return True
    return False


class Run:
    def __init__(self, world, jvm=None):
        """With a JVM for its clients, the run has OpenWire in it, and the hub's broker is ActiveMQ."""
        self.mesh, self.ledger = Mesh(world, activemq=jvm is not None), Ledger()
        self.traffic = Traffic(self.mesh, self.ledger, jvm)
        # A node notices a forgotten connection only when its long poll runs out, and may back off for 30 s.
        self.patience = 4 * PATIENCE
        self.steps, self._began, self._killed = [], time.monotonic(), set()
        self._rights = {"share": Right(), "group": Right(), "suspension": Right()}
        self.ledger.rights = {
            ("globex", "read", PRICES): self._rights["share"],
            ("globex", "write", REQUESTS): self._rights["share"],
            (self.mesh.auditor, "read", PRICES): self._rights["group"],
            (SUSPENDED, "connect", None): self._rights["suspension"],
        }
        self._versions = {"acme": 0, SUSPENDED: 0}
        # Each region's newest agent is the one to be revoked, and has an idle connection to every broker.
        self._newcomers, self._idle, self._revoked = {}, {}, set()
        self._flowing_since = None

    @contextlib.contextmanager
    def reporting(self, name):
        """Adds the run's name, which has its seed, and the steps so far to any failure."""
        try:
            yield
        except Exception as error:
            steps = "\n".join(self.steps)
            raise Violation(f"{error}\n\n{name}, with its logs in {self.mesh.world.dir}, after:\n{steps}") from error

    def play(self, rounds, name):
        with self.reporting(name):
            self.begin()
            for steps in rounds:
                for step in steps:
                    self.take(*step)
                self.take("settle")
        print(name, dict(self.ledger.counts))

    def begin(self):
        for tenant in self._versions:
            self._apply(tenant)
        self.mesh.start("hub-mq")
        self.mesh.start(*BROKERS)
        self.mesh.world.closing(self.traffic).start()
        self._converge()
        # A topic is collected only from its first subscription on, so messages count once each flow has delivered one.
        self._await_flows(0)
        self._flowing_since = time.monotonic()

    def take(self, action, *arguments):
        self.steps.append(f"{time.monotonic() - self._began:6.1f} s  {action} {' '.join(map(str, arguments))}")
        print(self.steps[-1], flush=True)
        getattr(self, action)(*arguments)
        enough = self.ledger.counts["operations"] + OPERATIONS
        self._await(lambda: self.ledger.counts["operations"] < enough and "the clients are stuck")

    def _await(self, problem):
        """Waits until `problem` finds none. A violation, or a server that ends by itself, fails at once."""
        deadline = time.monotonic() + self.patience
        while True:
            found = problem()
            self.ledger.check()
            for name, server in self.mesh.servers.items():
                if name not in self._killed and server.process.poll() is not None:
                    raise Violation(f"{name} exited with {server.process.returncode}: {server.log()[-2000:]}")
            if not found:
                return
            if time.monotonic() > deadline:
                raise Violation(f"after {self.patience} s, {found}")
            time.sleep(0.1)

    def partition(self, link, how):
        getattr(self.mesh.relays[link], how)()

    def reconnect(self):
        for relay in self.mesh.relays.values():
            relay.heal()

    def kill(self, name):
        self._killed.add(name)
        self.mesh.servers[name].kill()

    def restart(self, name):
        self.kill(name)
        self.mesh.start(name)
        self._killed.remove(name)

    def crash_database(self):
        self.mesh.postgres.crash()
        self.mesh.postgres.start()

    def step_clock(self, name, seconds):
        self.mesh.clocks[name].set(seconds)

    def rotate(self, name):
        """A rollover waits for one leaf lifetime, so that is made short for the moment."""
        region = self.mesh.regions[name]
        region.run("set", "--leaf-ttl", "2s")
        region.run("rotate")
        region.run("set", "--leaf-ttl", LEAF_TTL)

    def replace_cas(self, name):
        self.mesh.regions[name].run("rotate", "--now")

    def renew(self, name):
        """Renews a region's broker and agents early. That fails if the region is out of reach."""
        identities = [self.mesh.brokers[name].identity, *(it for it in self.mesh.agents.values() if it.region == name)]
        for identity in identities:
            if attempt("refresh", "--dir", identity.dir, "--renew").returncode != 0:
                return

    def revoke(self, name):
        node = self._newcomers[name]
        if node not in self._revoked:
            self.mesh.regions[name].revoke(node)
            self._revoked.add(node)

    def toggle(self, name):
        right = self._rights[name]
        right.toggle()
        if name == "suspension":
            self.mesh.regions["hub"].tenant("resume" if right.is_granted else "suspend", SUSPENDED, wait=False)
        self._apply(SUSPENDED if name == "suspension" else "acme")

    def _apply(self, tenant):
        """Each version of a policy shares a topic of its own, by which a client can tell that a broker has it."""
        self._versions[tenant] += 1
        text = f'[[share]]\nwith = ["globex"]\nread = ["/topic/version.{self._versions[tenant]}"]\n'
        if tenant == "acme":
            if self._rights["share"].is_granted:
                text += '[[share]]\nwith = ["globex"]\nread = ["/topic/prices"]\nwrite = ["/queue/requests"]\n'
            text += f'[groups.auditors]\nread = ["/topic/{"prices" if self._rights["group"].is_granted else "none"}"]\n'
        self.mesh.regions["hub"].apply({tenant: text}, wait=False)

    def settle(self):
        self.reconnect()
        for clock in self.mesh.clocks.values():
            clock.set(0)
        self.mesh.start(*self._killed)
        self._killed.clear()
        self._converge()
        if not self._rights["suspension"].is_granted:
            self.take("toggle", "suspension")
            self._await_policies()
        self.check_delivery()

    def _expect(self, wanted, identity, what="connect", topic=None):
        """Waits until every broker gives the wanted answer."""

        def problem(broker):
            found = outcome(broker, identity, lambda client: topic and client.subscribe(topic))
            return found != wanted and f"convergence: at {broker.name}, whether {identity} may {what} is {found}"

        for broker in self.mesh.brokers.values():
            self._await(lambda broker=broker: problem(broker))

    def _await_policies(self):
        guest = self.mesh.agents["globex", "hub"]
        for tenant, version in self._versions.items():
            self._expect(True, guest, f"use {tenant}'s newest policy", f"/topic/T.{tenant}.version.{version}")
        for right in self._rights.values():
            right.converged()
        self._expect(self._rights["share"].is_granted, guest, "use the share", PRICES)
        self._expect(self._rights["group"].is_granted, self.mesh.auditor, "use its group's right", PRICES)
        self._expect(self._rights["suspension"].is_granted, self.mesh.agents[SUSPENDED, "hub"])

    def _await_command(self, *arguments):
        def problem():
            done = attempt(*arguments)
            return done.returncode != 0 and f"convergence: {' '.join(map(str, arguments))} says {done.stderr}"

        self._await(problem)

    def _converge(self):
        for region in self.mesh.regions.values():
            self._await(
                lambda it=region: (
                    any(ca["state"] == "next" for ca in status(it.dir)["cas"])
                    and f"convergence: {it.name} does not switch to its next CA"
                )
            )
            self._await_command("status", "--dir", region.dir, "--check", "--check-brokers")
        self._await_policies()
        # A new agent has a leaf of its region's newest CA. Its admission also shows that a refusal is no outage.
        for name in REGIONS:
            node = self._obtain(f"enrolling at {name}", partial(self.mesh.enroll, name, "acme"))
            self._newcomers[name], self._idle[node] = node, []
            for broker in self.mesh.brokers.values():
                client = self._obtain(f"connecting {node} to {broker.name}", partial(Wire, broker, node))
                self._idle[node].append(self.mesh.world.closing(client))
        self.check_revocations()

    def _obtain(self, what, make):
        """Tries until `make` gives something. The harness reports a command's failure as an assertion."""
        made = []

        def problem():
            try:
                made.append(make())
            except (AssertionError, *FAILURES) as error:
                return f"convergence: {what} fails: {error}"

        self._await(problem)
        return made[0]

    def check_revocations(self):
        for node in self._revoked:
            self._expect(False, node, "connect though it is revoked")
            self._await(
                lambda node=node: (
                    not all(map(has_ended, self._idle[node])) and f"revocation: {node} still has a connection"
                )
            )
            renewal = attempt("refresh", "--dir", node.dir, "--renew")
            if "revoked" not in renewal.stderr:
                raise Violation(f"revocation: the renewal of {node} gave {renewal}")

    def _await_flows(self, since):
        for flow in map(str, self.traffic.flows):
            self._await(lambda it=flow: not self.ledger.has_arrival(it, since) and f"delivery: {it} does not flow")

    def check_delivery(self):
        """First arrivals are in order, so once a later message has come, any that is still missing is lost."""
        now = time.monotonic()
        self._await_flows(now)
        for flow in map(str, self.traffic.flows):
            if missing := self.ledger.missing(flow, self._flowing_since, now):
                raise Violation(f"delivery: {len(missing)} acknowledged messages are lost, from {missing[:5]}")
