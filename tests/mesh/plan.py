"""The faults that a seed stands for. A seed fixes the steps and their order, but not the timing of the processes."""

import random

from mesh.topology import BROKERS, LINKS, REGIONS, SERVICES

UPLINKS = LINKS[len(SERVICES) :]
# Any two of these clocks agree within the minute that the threat model asks for.
SKEWS = (-25, -10, 10, 25)
# These do not, and the longer ones are outside the life of every leaf.
LEAPS = (-7200, -600, 600, 7200)


def _deck(rng, is_long):
    """One step of each kind, as the name of a method of `Run` and its arguments."""
    clocks = [name for name in (*SERVICES, *BROKERS) if not (is_long and name == "hub-mq")]
    steps = [
        ("partition", rng.choice(SERVICES), rng.choice(["cut", "stall"])),
        ("partition", rng.choice(UPLINKS), rng.choice(["cut", "stall"])),
        ("kill", rng.choice(SERVICES)),
        ("restart", rng.choice(BROKERS)),
        ("step_clock", rng.choice(clocks), rng.choice(SKEWS)),
        ("rotate", rng.choice(REGIONS)),
        ("replace_cas", rng.choice(REGIONS)),
        ("toggle", "share"),
        ("toggle", "group"),
        ("toggle", "suspension"),
        ("revoke", rng.choice(REGIONS)),
    ]
    if is_long:
        steps += [
            ("partition", rng.choice(LINKS), "forget"),
            ("partition", rng.choice(LINKS), "cut"),
            ("reconnect",),
            ("kill", rng.choice(BROKERS)),
            ("restart", rng.choice(SERVICES)),
            ("crash_database",),
            ("step_clock", rng.choice(clocks), rng.choice(LEAPS)),
            ("renew", rng.choice(REGIONS)),
            ("toggle", rng.choice(["share", "group"])),
        ]
    rng.shuffle(steps)
    return steps


def plan(seed, is_long):
    """The steps in rounds. After each round the mesh is healed, and must converge."""
    steps = _deck(random.Random(seed), is_long)
    return [steps[: len(steps) // 2], steps[len(steps) // 2 :]] if is_long else [steps]
