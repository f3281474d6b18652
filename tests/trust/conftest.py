import pytest


@pytest.fixture
def east(world):
    return world.region()
