"""One short seed with every kind of fault, on standalone brokers. `make test-mesh` plays longer ones."""

from mesh.plan import plan
from mesh.run import Run

SEED = 0


def test_a_mesh_keeps_tenants_apart_and_loses_nothing_through_faults(world):
    run = Run(world)
    run.play(plan(SEED, is_long=False), f"The short run, with seed {SEED}")
    assert run.ledger.counts["intrusions"] and run.ledger.counts["delivered by a share"]
