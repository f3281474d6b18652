"""Installs the last commit as a user would, outside the checkout, and puts each package to work.

It compiles everything again, so `make test-packages` runs it and `make test` does not.
"""

import os
import sys

import pytest

from harness import processes, trust
from harness.processes import ROOT
from harness.signing import run

pytestmark = pytest.mark.timeout(3600)
DEST = "T.acme.orders"


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    """Runs a step away from the checkout. The steps share only cargo's compiled dependencies."""
    folder = tmp_path_factory.mktemp("packages")
    environment = {**os.environ, "CARGO_TARGET_DIR": str(ROOT / "target" / "packages")}
    environment.pop("PYTHONPATH", None)
    return lambda *command, cwd=folder: run(*command, cwd=cwd, env=environment, timeout=None)


@pytest.fixture(scope="module")
def installed(build, tmp_path_factory):
    root = tmp_path_factory.mktemp("cargo")
    build("cargo", "install", "--debug", "--locked", "--git", ROOT.as_uri(), "--root", root, "tenantry")
    return root / "bin" / "tenantry"


@pytest.fixture
def region(installed, world, monkeypatch):
    """A region that the installed program serves."""
    for module in (processes, trust):
        monkeypatch.setattr(module, "TENANTRY", installed)
    return world.region()


def test_cargo_install_from_git(build, installed, region, tmp_path):
    a1, a2, body = region.enroll("acme"), region.enroll("acme"), tmp_path / "body"
    body.write_text("2 apples")
    signature = build(installed, "sign", "--dir", a1.dir, "--dest", DEST, body)
    assert build(installed, "verify", "--dir", a2.dir, "--dest", DEST, "--signature", signature, body) == f"{a1}\n"


@pytest.mark.parametrize("source", ["git", "wheel", "sdist"])
def test_pip_install(build, region, tmp_path, source):
    wanted, clone = [f"git+{ROOT.as_uri()}", "stomp.py"], tmp_path / "clone"
    if source != "git":
        build("git", "clone", "--quiet", ROOT, clone)
        step = ["build", "--profile", "dev", "--locked"] if source == "wheel" else ["sdist"]
        build(sys.executable, "-m", "maturin", *step, "--out", tmp_path / "out", cwd=clone)
        [package] = (tmp_path / "out").iterdir()
        assert "-cp39-abi3-" in package.name or source == "sdist"
        wanted = [f"{package}[stomp]"]
    python = tmp_path / "venv" / "bin" / "python"
    build(sys.executable, "-m", "venv", tmp_path / "venv")
    build(python, "-m", "pip", "install", "--no-cache-dir", *wanted)

    folder = build(python, "-c", "import tenantry.stomp; print(*tenantry.__path__)").strip()
    assert folder.startswith(str(tmp_path / "venv")) and {"py.typed", "_native.pyi"} <= set(os.listdir(folder))
    example = ROOT / "ffi-python" / "examples" / "sign_and_seal.py"
    assert "on their way" in build(python, example, tmp_path, region.token("--tenant", "acme", "--uses", "2"))
    signature = build(python, "-m", "tenantry", "sign", "--dir", tmp_path / "alice", "--dest", DEST, example)
    verify = ["verify", "--dir", tmp_path / "bob", "--dest", DEST, "--signature", signature, example]
    assert processes.tenantry(*verify) == "acme|east|alice"
