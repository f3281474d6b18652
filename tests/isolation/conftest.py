"""The isolation suite runs each test on every broker, over every protocol that both speak.

To add a broker, give it a row in `BROKERS`: a function that makes it for a region and settings, and its protocols.
"""

import functools
import re
from dataclasses import dataclass

import pytest
from broker.wire import Wire

from harness.activemq import DEBIAN
from harness.websocket import WebWire
from harness.world import World


def activemq(version):
    def make(world, region, settings):
        extra = () if version == DEBIAN else ("amqp+ssl", "mqtt+ssl")
        listeners = ("ssl", "stomp+ssl", "nio+ssl", "stomp+nio+ssl", "auto+ssl", "auto+nio+ssl", "tcp", *extra)
        broker = world.activemq(region, settings, version=version, listeners=listeners)
        broker.attributes |= {"schedulerSupport": "true", "populateJMSXUserID": "true"}
        broker.other_plugins = "<statisticsBrokerPlugin/>"
        broker.advisories = True
        return broker

    return make


BROKERS = {
    "activemq-6.2.7": (activemq("6.2.7"), ("jms", "stomp")),
    "activemq-6.3.3": (activemq("6.3.3"), ("jms", "stomp")),
    "activemq-debian": (activemq(DEBIAN), ("jms", "stomp")),
    "standalone": (World.standalone, ("jms", "stomp")),
}
# A test that is marked `websocket` runs once more on these brokers, with its `wire` over a WebSocket.
WEBSOCKET_BROKERS = ("activemq-6.2.7", "standalone")
MARKS = {kind: [pytest.mark.xdist_group(kind)] for kind in BROKERS}
MARKS["activemq-6.3.3"].append(pytest.mark.long)

LIMITS = {"connections": 3, "subscriptions": 3, "destinations": 5, "bytes": 200_000, "rate": 50}
# The flags of the region and the settings of the broker. A test picks one with `pytest.mark.setup`.
SETUPS = {
    "default": ((), {}),
    # Only for the standalone broker. ActiveMQ takes tickets on one connector of its default set-up.
    "tickets": ((), {"tickets": True}),
    "short leaves": (("--leaf-ttl", "6s"), {}),
    "limited": ((), {f"tenant_max_{quota}": limit for quota, limit in LIMITS.items()}),
    # The tests of `named` enrol brokers that never run, so a change of policy there could not be waited for.
    "legacy names": ((), {"legacy_destinations": "acme=orders,billing.>"}),
    "named": (
        (),
        {
            "legacy_destinations": "acme=orders,billing.>,VirtualTopic.x,Consumer.A.>;"
            "globex=VirtualTopic.y,Consumer.B.>",
            "bridge_tenants": "east/peer=acme,initech",
            "broker_regions": "order",
        },
    ),
}


@dataclass
class Site:
    region: object
    broker: object

    def __post_init__(self):
        self._enroll = functools.cache(self.region.enroll)

    def identity(self, tenant, agent=None, groups=()):
        return self._enroll(tenant, agent, tuple(groups))


def pytest_generate_tests(metafunc):
    """`@pytest.mark.only("jms", "activemq-6")` keeps the cases whose id holds every one of the words.

    In a word, `|` separates alternatives. A test that uses no `kind` starts brokers of its own, and runs once.
    """
    if "kind" not in metafunc.fixturenames:
        return
    words = [word for mark in metafunc.definition.iter_markers("only") for word in mark.args]
    cases = [
        pytest.param(kind, protocol, id=f"{kind}-{protocol}", marks=MARKS[kind])
        for kind, (_, protocols) in BROKERS.items()
        for protocol in protocols
        if all(re.search(word, f"{kind}-{protocol}") for word in words)
    ]
    if metafunc.definition.get_closest_marker("websocket"):
        cases += [
            pytest.param(kind, "websocket", id=f"{kind}-websocket", marks=MARKS[kind])
            for kind in WEBSOCKET_BROKERS
            if any(case.values[0] == kind for case in cases)
        ]
    metafunc.parametrize(("kind", "protocol"), cases)


class Sites(World):
    """Starts the site of each kind and set-up at its first use."""

    def __init__(self, directories, jvm):
        super().__init__(None, jvm)
        self._directories, self._running = directories, {}

    def __call__(self, kind, setup):
        if (kind, setup) not in self._running:
            region_flags, settings = SETUPS[setup]
            world = self.enter_context(World(self._directories.mktemp(kind), self._jvm))
            region = world.region("east", *region_flags)
            broker = BROKERS[kind][0](world, region, settings)
            if setup == "default" and kind != "standalone":
                broker.add_websocket()
            self._running[kind, setup] = Site(region, broker.start())
            self.callback(self._running.pop, (kind, setup))
        return self._running[kind, setup]


SITES = pytest.StashKey[Sites]()


@pytest.fixture(scope="session")
def sites(request, tmp_path_factory, jvm):
    with Sites(tmp_path_factory, jvm) as sites:
        request.config.stash[SITES] = sites
        yield sites


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(item, nextitem):
    """A parallel worker runs all the cases of one kind in a row. Left idle after that, its sites slow every test."""

    def group(test):
        return [mark.args for mark in test.iter_markers("xdist_group")] if test else None

    if hasattr(item.config, "workerinput") and SITES in item.config.stash and group(item) != group(nextitem):
        item.config.stash[SITES].close()


@pytest.fixture
def site(request, sites, kind, protocol):
    setup = request.node.get_closest_marker("setup")
    return sites(kind, setup.args[0] if setup else "default")


@pytest.fixture
def own_site(world, kind, protocol):
    """A region and a broker for one test alone, which may stop them."""
    region = world.region()
    return Site(region, BROKERS[kind][0](world, region, {}).start())


@pytest.fixture
def owner(name):
    """A tenant that no other test uses, as is `guest`."""
    return f"owner-{name}"


@pytest.fixture
def guest(name):
    return f"guest-{name}"


@pytest.fixture
def dial(world, protocol):
    """Connects to a broker with an identity, over the protocol under test."""
    return world.jms if protocol == "websocket" else getattr(world, protocol)


@pytest.fixture
def connect(site, dial):
    """Connects an agent of a tenant to the site's broker."""

    def connect(tenant, agent="a1", groups=(), **options):
        return dial(site.broker, site.identity(tenant, agent, groups), **options)

    return connect


@pytest.fixture
def wire(world, site, protocol):
    """Like `connect`, for tests that write STOMP frames themselves. The keywords are the headers of CONNECT."""

    def connect(tenant="acme", agent="a1", groups=(), version="1.2", **hello):
        identity = site.identity(tenant, agent, groups)
        client = WebWire if protocol == "websocket" else Wire
        return world.closing(client(site.broker, identity, {"accept-version": version, **hello}))

    return connect
