import functools

import pytest
from broker.wire import Wire

from harness.world import World


@pytest.fixture(scope="session")
def region(tmp_path_factory):
    """One region for the tests that do not disturb it."""
    with World(tmp_path_factory.mktemp("region")) as world:
        yield world.region()


@pytest.fixture(scope="session")
def agent(region):
    return functools.cache(lambda tenant, name="a1": region.enroll(tenant, name))


@pytest.fixture
def standalone(world, region, name):
    """Makes a broker with these settings, and does not start it."""
    return lambda label="mq", **settings: world.standalone(region, settings, name=f"{label}-{name}")


@pytest.fixture
def wire(world, agent):
    """Connects a tenant's agent to a broker."""
    return lambda broker, tenant="acme", **options: world.closing(Wire(broker, agent(tenant), **options))
