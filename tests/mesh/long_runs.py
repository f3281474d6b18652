"""Long seeds with ActiveMQ and OpenWire, and the proof that each check can fail. `make test-mesh` runs them."""

import os
import shutil

import pytest
from mesh.ledger import Violation
from mesh.plan import plan
from mesh.run import Run


def seeds():
    """The seeds in the variable `SEEDS`, such as `7,100-199`."""
    spans = [span.split("-") for span in os.environ.get("SEEDS", "1").split(",")]
    return [seed for span in spans for seed in range(int(span[0]), int(span[-1]) + 1)]


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("seed", seeds())
def test_a_mesh_keeps_tenants_apart_and_loses_nothing_through_faults(world, jvm, seed):
    Run(world, jvm()).play(plan(seed, is_long=True), f"make test-mesh SEEDS={seed}")


def test_the_run_fails_if_a_broker_does_not_enforce(world):
    run = Run(world)
    run.mesh.brokers["west"].settings["broker_security_enabled"] = False
    with pytest.raises(Violation, match="isolation: .*west-mq"):
        run.play([], "No enforcement")


def test_the_run_fails_if_a_broker_loses_its_store(world):
    run = Run(world)
    run.begin()
    run.take("partition", "west-uplink", "cut")
    run.take("kill", "west-mq")
    shutil.rmtree(run.mesh.brokers["west"].data)
    with pytest.raises(Violation, match="acknowledged messages are lost"):
        run.settle()


def test_the_run_fails_if_a_revocation_does_not_reach_a_broker(world):
    run = Run(world)
    run.begin()
    run.take("partition", "g2", "cut")
    run.take("revoke", "east")
    run.patience = 5
    with pytest.raises(Violation, match="at west-mq, .* though it is revoked is True"):
        run.check_revocations()
