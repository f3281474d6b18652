import pytest

from harness.hsm import Hsm
from harness.postgres import Postgres


@pytest.fixture
def east(world):
    return world.region()


@pytest.fixture(scope="session")
def postgres():
    """One server for the tests that do not stop it."""
    server = Postgres()
    try:
        yield server.start()
    finally:
        server.kill()


@pytest.fixture
def hsm(tmp_path, monkeypatch):
    return Hsm(tmp_path / "hsm", monkeypatch.setenv)
