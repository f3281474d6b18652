"""Long seeds with ActiveMQ and OpenWire, and the proof that each check can fail. `make test-mesh` runs them."""

import os
import shutil

import pytest
from mesh.ledger import Violation
from mesh.plan import plan
from mesh.run import Run

from harness.processes import wait_until


def seeds():
    """The seeds in the variable `SEEDS`, such as `7,100-199`."""
    spans = [span.split("-") for span in os.environ.get("SEEDS", "1").split(",")]
    return [seed for span in spans for seed in range(int(span[0]), int(span[-1]) + 1)]


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("seed", seeds())
def test_a_mesh_keeps_tenants_apart_and_loses_nothing_through_faults(world, jvm, seed):
    Run(world, jvm()).play(plan(seed, is_long=True), f"make test-mesh SEEDS={seed}")


@pytest.mark.timeout(600)
def test_the_checks_catch_a_missed_revocation_a_lost_store_and_a_broker_that_does_not_enforce(world):
    run = Run(world)
    west, patience = run.mesh.brokers["west"], run.patience
    run.begin()

    run.take("partition", "west-uplink", "cut")
    run.take("partition", "west", "cut")
    run.take("revoke", "west")
    run.patience = 5
    with pytest.raises(Violation, match="though it is revoked is True"):
        run.check_revocations()
    run.patience = patience

    run.kill("west-mq")
    shutil.rmtree(west.data)
    run.restart("west-mq")
    run.reconnect()
    with pytest.raises(Violation, match="acknowledged messages are lost"):
        run.check_delivery()

    west.settings["broker_security_enabled"] = False
    run.restart("west-mq")
    wait_until(lambda: any("isolation: west-mq let" in it for it in run.ledger.violations), patience)
    with pytest.raises(Violation, match="(?s)west-mq.*Seed 0.*revoke west"), run.reporting("Seed 0"):
        run.take("reconnect")
