"""Random cases, each played on both brokers and held to a model of the invariant.

A seed fixes its case, and its batch fixes the settings. `make differential SEEDS=1234 PROTOCOLS=mqtt` plays one again.
ActiveMQ has no MQTT 5, and so shows an MQTT client no stamps. Those cases are played on the standalone broker alone.
"""

import functools
import os
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from xml.sax.saxutils import quoteattr

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.serialization import pkcs12
from differential.cases import Case
from differential.deployment import BROKER, REGION, Actor, Deployment
from differential.dialects import DIALECTS, Mqtt, OpenWire, Stomp, WebSocket
from differential.differences import LISTED
from differential.model import Delivery
from differential.player import Fault, Player

from harness.activemq import ActiveMQ, start_all
from harness.jms import Jvm
from harness.processes import ROOT
from harness.standalone import Standalone
from harness.world import World

pytestmark = pytest.mark.xdist_group("differential")

BATCH = 250
# With no tenant policy; with policies and flat names; in audit mode; and with policies.
QUICK_SEEDS = {
    "stomp": "0-39,250-279,500-519,1500-1549",
    "websocket": "1600-1614",
    "openwire": "80-94,1630-1654",
    "mqtt": "110-134,310-334,1680-1714",
}


def batches():
    """The seeds in the variable `SEEDS`, such as `7,100-199`, by batch, for each of the `PROTOCOLS`."""
    found = {}
    for protocol in (os.environ.get("PROTOCOLS") or " ".join(DIALECTS)).split():
        for span in (os.environ.get("SEEDS") or QUICK_SEEDS[protocol]).split(","):
            first, _, last = span.partition("-")
            for seed in range(int(first), int(last or first) + 1):
                found.setdefault((protocol, seed // BATCH), []).append(seed)
    return [pytest.param(*key, seeds, id=f"{key[0]}-{seeds[0]}-{seeds[-1]}") for key, seeds in found.items()]


class Site:
    """A region, whose brokers follow each other under one identity."""

    def __init__(self, world, is_governed):
        self.region = world.region(REGION)
        self.identity = functools.cache(lambda actor: self.region.enroll(actor.tenant, actor.agent, actor.groups))
        if is_governed:
            # A change of policy waits for every broker of the region, so the bridge's identity needs one that reports.
            world.own(Standalone(world.dir / "peer", self.identity(Actor(BROKER, "peer")))).start()


def site_maker(world):
    """Where policies change, each kind of broker has a region of its own, so that neither waits for the other."""

    @functools.cache
    def site(kind, is_governed):
        return Site(world.enter_context(World(world.dir / f"{kind}-{is_governed}")), is_governed)

    return site


@pytest.fixture(scope="module")
def sites(module_world):
    return site_maker(module_world)


def first_fault(case, players, threads):
    """The number of the step that went wrong and what happened, or None."""
    playing = {name: threads.submit(player.play, case) for name, player in players.items()}
    faults = []
    for name, task in playing.items():
        try:
            task.result()
        except Fault as fault:
            faults.append((len(players[name].transcript) - 1, f"{name}: {fault}"))
    if faults:
        return min(faults)
    for number, seen in enumerate(zip(*(player.transcript for player in players.values()))):
        for deliveries in zip(*map(sorted, seen)):
            if deliveries[0] != deliveries[-1]:
                return number, "the brokers differ:" + "".join(f"\n  {a}: {b}" for a, b in zip(players, deliveries))
    return None


def report(protocol, case, deployment, number, fault):
    steps = [f"{at:3} {step} -> {result.accepted}" for at, (step, result) in enumerate(case.script[: number + 1])]
    replay = f"Play it again with: make differential SEEDS={case.seed} PROTOCOLS={protocol}"
    return "\n".join(
        [
            f"Seed {case.seed}, step {number}: {fault}",
            str(deployment.settings()),
            str(deployment.policies),
            *steps,
            replay,
        ]
    )


def own_key_store(activemq):
    """The properties that give ActiveMQ its certificate while the plugin is switched off."""
    key = serialization.load_pem_private_key((activemq.identity.dir / "key.pem").read_bytes(), None)
    locked, store = serialization.BestAvailableEncryption(b"secret"), activemq.dir / "keys.p12"
    store.write_bytes(pkcs12.serialize_key_and_certificates(b"mq", key, activemq.identity.leaf(), None, locked))
    return {"javax.net.ssl.keyStore": store, "javax.net.ssl.keyStorePassword": "secret"}


def prepare(activemq, deployment, dialect):
    # For speed. ActiveMQ would sync once for each of its topics whenever a durable subscription is removed.
    activemq.store = f'<kahaDB directory={quoteattr(str(activemq.dir / "store"))} journalDiskSyncStrategy="never"/>'
    activemq.expiry_period, activemq.attributes["useJmx"] = 0, "false"
    if dialect is WebSocket:
        activemq.add_websocket()
    if deployment.mode == "false":
        activemq.properties = own_key_store(activemq)


def start_players(world, sites, deployment, dialect):
    makers = {"standalone": Standalone} if dialect is Mqtt else {"activemq": ActiveMQ, "standalone": Standalone}
    places = {kind: sites(kind, bool(deployment.policies)) for kind in makers}
    brokers = {
        kind: world.own(make(world.dir / kind, places[kind].identity(Actor(BROKER, "mq")), deployment.settings()))
        for kind, make in makers.items()
    }
    if "activemq" in brokers:
        prepare(brokers["activemq"], deployment, dialect)
    jvms = {kind: world.own(Jvm(world.dir / f"{kind}-clients")) for kind in brokers if dialect is OpenWire}
    start_all(*brokers.values(), *jvms.values())
    for site in places.values() if deployment.policies else ():
        site.region.apply({tenant: policy.toml() for tenant, policy in deployment.policies.items()})
    return {
        kind: world.closing(Player(broker, deployment, places[kind], dialect, jvms.get(kind)))
        for kind, broker in brokers.items()
    }


@pytest.mark.parametrize(("protocol", "batch", "seeds"), batches())
def test_both_brokers_do_what_the_model_does(world, sites, protocol, batch, seeds):
    deployment, dialect = Deployment.draw(batch), DIALECTS[protocol]
    players = start_players(world, sites, deployment, dialect)
    with ThreadPoolExecutor(len(players)) as threads:
        for seed in seeds:
            case = Case(deployment, seed, dialect)
            if fault := first_fault(case, players, threads):
                pytest.fail(report(protocol, case, deployment, *fault), pytrace=False)


@pytest.mark.parametrize(
    "wrong",
    [{"broker_superuser_tenants": "ops,cresco-system,acme,acme2,globex"}, {"bridge_tenants": "east/peer=globex"}],
    ids=["tenants are superusers", "the bridge carries fewer tenants"],
)
def test_a_broker_that_keeps_other_rules_is_caught(world, sites, wrong):
    deployment = Deployment.draw(0)
    site = sites("standalone", False)
    broker = Standalone(world.dir / "mq", site.identity(Actor(BROKER, "mq")), deployment.settings() | wrong)
    player = world.closing(Player(world.own(broker).start(), deployment, site))
    with pytest.raises(Fault, match="the model"):
        for seed in range(100):
            player.play(Case(deployment, seed, Stomp))


def test_a_seed_gives_the_same_case_and_cases_reach_every_kind_of_place():
    deployment = Deployment.draw(0)
    scripts = [Case(deployment, seed, Stomp).script for seed in range(120)]
    assert scripts == [Case(deployment, seed, Stomp).script for seed in range(120)]
    deliveries = [it for script in scripts for _, result in script for it in result.deliveries]
    places = " ".join(it.place for it in deliveries if not it.body.endswith("end"))
    for kind in ("/topic/T.", "/temp-queue/", ".DLQ", ".Consumer.", "/queue/Consumer.", "east_a1", "Quarantine"):
        assert kind in places


def test_cases_with_policies_reach_shares_answers_and_changes():
    deployment, seen = Deployment.draw(6), Counter()
    for seed in range(1500, 1600):
        for step, result in Case(deployment, seed, Stomp).script:
            seen[type(step).__name__] += 1
            for it in result.deliveries:
                reader, sender = it.reader.partition("|")[0], (it.sender or "").partition("|")[0]
                seen["ending"] += it == Delivery.of_ending(it.reader)
                seen["read by a guest"] += reader in deployment.tenants and it.stamp not in (reader, None)
                is_foreign = sender in deployment.tenants and sender != it.stamp and "|east|" in it.sender
                seen["answer" if "temp-" in it.place or "east_" in it.place else "written by a guest"] += is_foreign
    wanted = ["Apply", "SuspendAndResume", "ending", "read by a guest", "written by a guest", "answer"]
    assert [it for it in wanted if not seen[it]] == []


def test_the_manual_lists_each_allowed_difference():
    manual = (ROOT / "docs" / "broker.md").read_text()
    listed = " ".join(re.search(r"^### Differences from ActiveMQ$(.*?)^#", manual, re.M | re.S)[1].split())
    assert [words for words in LISTED if words not in listed] == []
