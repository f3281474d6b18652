import functools
import itertools

import pytest

from harness.jms import Jvm
from harness.world import World

_numbers = itertools.count()


@pytest.fixture(scope="session")
def jvm(tmp_path_factory):
    """Gives the JVM that runs JMS clients, starting it on first use."""
    server = Jvm(tmp_path_factory.mktemp("jvm") / "clients")
    yield functools.cache(server.start)
    server.kill()


@pytest.fixture
def world(tmp_path, jvm):
    with World(tmp_path, jvm) as world:
        yield world


@pytest.fixture(scope="module")
def module_world(tmp_path_factory, jvm):
    """A module that uses this marks itself with an `xdist_group`, so that one worker runs all of it."""
    with World(tmp_path_factory.mktemp("module"), jvm) as world:
        yield world


@pytest.fixture
def name():
    """A name that no other test on the same broker uses."""
    return f"x{next(_numbers)}x"
