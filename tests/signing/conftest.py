import pytest

from harness.signing import Host, write_vector_directory


@pytest.fixture
def host(tmp_path):
    return Host(tmp_path)


@pytest.fixture
def a1(host):
    with host.node("acme", "a1") as node:
        yield node


@pytest.fixture
def a2(host):
    with host.node("acme", "a2") as node:
        yield node


@pytest.fixture
def east(world):
    return world.region()


@pytest.fixture(scope="session")
def vector_directory(tmp_path_factory):
    return write_vector_directory(tmp_path_factory.mktemp("vectors"))
