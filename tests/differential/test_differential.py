"""Random cases, each played on both brokers and held to a model of the invariant.

A seed fixes its case, and its batch fixes the settings. `make differential SEEDS=1234` plays one again.
"""

import functools
import os
import re
from concurrent.futures import ThreadPoolExecutor
from xml.sax.saxutils import quoteattr

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.serialization import pkcs12
from differential.cases import Case
from differential.deployment import REGION, Deployment
from differential.differences import LISTED
from differential.player import Fault, Player

from harness.activemq import start_all
from harness.processes import ROOT

pytestmark = pytest.mark.xdist_group("differential")

BATCH = 250
# Two batches that enforce, one of them with flat names, and one in audit mode.
QUICK_SEEDS = "0-119,250-369,500-539"


def batches():
    """The seeds in the variable `SEEDS`, such as `7,100-199`, by batch."""
    found = {}
    for span in (os.environ.get("SEEDS") or QUICK_SEEDS).split(","):
        first, _, last = span.partition("-")
        for seed in range(int(first), int(last or first) + 1):
            found.setdefault(seed // BATCH, []).append(seed)
    return [pytest.param(batch, seeds, id=f"{seeds[0]}-{seeds[-1]}") for batch, seeds in found.items()]


@pytest.fixture(scope="module")
def region(module_world):
    return module_world.region(REGION)


@pytest.fixture(scope="module")
def identity(region):
    return functools.cache(lambda actor: region.enroll(actor.tenant, actor.agent))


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
            if deliveries[0] != deliveries[1]:
                return number, "the brokers differ:" + "".join(f"\n  {a}: {b}" for a, b in zip(players, deliveries))
    return None


def report(case, deployment, number, fault):
    steps = [f"{at:3} {step} -> {result.accepted}" for at, (step, result) in enumerate(case.script[: number + 1])]
    replay = f"Play it again with: make differential SEEDS={case.seed}"
    return "\n".join([f"Seed {case.seed}, step {number}: {fault}", str(deployment.settings()), *steps, replay])


def own_key_store(activemq):
    """The properties that give ActiveMQ its certificate while the plugin is switched off."""
    key = serialization.load_pem_private_key((activemq.identity.dir / "key.pem").read_bytes(), None)
    locked, store = serialization.BestAvailableEncryption(b"secret"), activemq.dir / "keys.p12"
    store.write_bytes(pkcs12.serialize_key_and_certificates(b"mq", key, activemq.identity.leaf(), None, locked))
    return {"javax.net.ssl.keyStore": store, "javax.net.ssl.keyStorePassword": "secret"}


def start_players(world, region, identity, deployment, name):
    brokers = {
        kind: getattr(world, kind)(region, deployment.settings(), name=f"{kind}-{name}")
        for kind in ("activemq", "standalone")
    }
    # For speed. ActiveMQ would sync once for each of its topics whenever a durable subscription is removed.
    activemq = brokers["activemq"]
    activemq.store = f'<kahaDB directory={quoteattr(str(activemq.dir / "store"))} journalDiskSyncStrategy="never"/>'
    activemq.expiry_period, activemq.attributes["useJmx"] = 0, "false"
    if deployment.mode == "false":
        activemq.properties = own_key_store(activemq)
    start_all(*brokers.values())
    return {kind: world.closing(Player(broker, deployment, identity)) for kind, broker in brokers.items()}


@pytest.mark.parametrize(("batch", "seeds"), batches())
def test_both_brokers_do_what_the_model_does(world, region, identity, name, batch, seeds):
    deployment = Deployment.draw(batch)
    players = start_players(world, region, identity, deployment, name)
    with ThreadPoolExecutor(len(players)) as threads:
        for seed in seeds:
            case = Case(deployment, seed)
            if fault := first_fault(case, players, threads):
                pytest.fail(report(case, deployment, *fault), pytrace=False)


@pytest.mark.parametrize(
    "wrong",
    [{"broker_superuser_tenants": "ops,cresco-system,acme,acme2,globex"}, {"bridge_tenants": "east/peer=globex"}],
    ids=["tenants are superusers", "the bridge carries fewer tenants"],
)
def test_a_broker_that_keeps_other_rules_is_caught(world, region, identity, name, wrong):
    deployment = Deployment.draw(0)
    broker = world.standalone(region, deployment.settings() | wrong, name=f"wrong-{name}").start()
    player = world.closing(Player(broker, deployment, identity))
    with pytest.raises(Fault, match="the model"):
        for seed in range(100):
            player.play(Case(deployment, seed))


def test_a_seed_gives_the_same_case_and_cases_reach_every_kind_of_place():
    deployment = Deployment.draw(0)
    scripts = [Case(deployment, seed).script for seed in range(120)]
    assert scripts == [Case(deployment, seed).script for seed in range(120)]
    deliveries = [it for script in scripts for _, result in script for it in result.deliveries]
    places = " ".join(it.place for it in deliveries if not it.body.endswith("end"))
    for kind in ("/topic/T.", "/temp-queue/", ".DLQ", ".Consumer.", "/queue/Consumer.", "east_a1", "Quarantine"):
        assert kind in places


def test_the_manual_lists_each_allowed_difference():
    manual = (ROOT / "docs" / "broker.md").read_text()
    listed = " ".join(re.search(r"^### Differences from ActiveMQ$(.*?)^#", manual, re.M | re.S)[1].split())
    assert [words for words in LISTED if words not in listed] == []
