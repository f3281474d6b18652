"""Installs the Debian package into a root of its own, and runs the image. `make test-packages` runs this."""

import json
import os
import shlex
import sys
import tempfile
from pathlib import Path

import pytest
from deploy.boot import pass_a_message
from deploy.cluster import Cluster

from harness import processes, proxy, standalone, trust
from harness.processes import ROOT, TENANTRY, tenantry
from harness.signing import run
from harness.stomp_client import Stomp

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="it needs root")


def package(folder):
    run(sys.executable, ROOT / "deploy/package.py", TENANTRY, folder, timeout=None)
    return folder


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    return package(tmp_path_factory.mktemp("dist"))


def test_the_same_program_gives_the_same_packages(dist, tmp_path):
    run("diff", "--recursive", dist, package(tmp_path))


@as_root
def test_the_debian_package_installs_carries_a_message_and_leaves_the_state(dist, world, monkeypatch):
    [deb], root = dist.glob("*.deb"), world.dir / "root"
    assert "libc6 (>= " in run("dpkg-deb", "--field", deb, "Depends")
    run("apt-get", "install", "--simulate", "--reinstall", deb)
    for folder in "var/lib/dpkg", "etc":
        (root / folder).mkdir(parents=True)
    # The dependencies are this machine's, as apt has just confirmed.
    dpkg = ["dpkg", f"--root={root}", f"--log={root}.log", "--force-script-chrootless", "--force-depends"]
    run(*dpkg, "--install", deb)
    assert run(*dpkg, "--verify", "tenantry") == ""
    users = {line.partition(":")[0] for line in (root / "etc/passwd").read_text().splitlines()}
    assert users == {"tenantry", "tenantry-broker", "tenantry-proxy"}
    units = list((root / "usr/lib/systemd/system").iterdir())
    assert {it.name for it in units} == set(os.listdir(ROOT / "deploy/systemd"))
    assert not (root / "etc/systemd").exists()

    for module in (processes, proxy, standalone, trust):
        monkeypatch.setattr(module, "TENANTRY", root / "usr/bin/tenantry")
    region = world.own(trust.Region(root / "var/lib/tenantry/region", "east")).start()
    broker = world.standalone(region)
    broker.file = (root / "etc/tenantry/broker.toml").read_bytes()
    client = world.closing(Stomp(world.proxy(region.enroll("acme", "a1"), broker.start().stomp_port).port))
    client.subscribe("/queue/T.acme.orders")
    client.send("/queue/T.acme.orders", "12 crates")
    assert client.receive().stamps == ("acme|east|a1", "acme")

    (root / "etc/tenantry/broker.toml").write_text("# mine\n")
    run(*dpkg, "--install", deb)
    assert (root / "etc/tenantry/broker.toml").read_text() == "# mine\n"
    run(*dpkg, "--purge", "tenantry")
    assert not (root / "usr").exists() and not (root / "etc/tenantry").exists()
    assert (region.dir / "authority.db").exists()


@pytest.fixture(scope="module")
def image(dist, tmp_path_factory):
    """The unpacked file system, and the process that a runtime would start in it. Both tools check the digests."""
    [archive], folder = dist.glob("*.oci.tar"), tmp_path_factory.mktemp("image")
    run("skopeo", "copy", "--quiet", f"oci-archive:{archive}", f"oci:{folder}/layout:copy")
    run("umoci", "unpack", "--image", f"{folder}/layout:copy", folder / "bundle")
    return folder / "bundle/rootfs", json.loads((folder / "bundle/config.json").read_text())["process"]


def contained(image, mounts=(), environment=None, arguments=None):
    """A command that runs the entry point as the image's user, on a read-only root with these mounts."""
    (root, process), top = image, Path(tempfile.mkdtemp(dir=image[0].parent))
    steps = [["mount", "--bind", root, top]]
    for source, path, read_only in sorted(mounts, key=lambda mount: mount[1]):
        target = top / path.lstrip("/")
        steps += [["mkdir", "-p", target]] if source.is_dir() else [["mkdir", "-p", target.parent], ["touch", target]]
        steps.append(["mount", "--bind", "-o", "ro" if read_only else "rw", source, target])
    steps.append(["mount", "-o", "remount,bind,ro", top])
    user = [f"--setuid={process['user']['uid']}", f"--setgid={process['user']['gid']}"]
    settings = [*process["env"], *(f"{name}={value}" for name, value in (environment or {}).items())]
    command = [process["args"][0], *(arguments or process["args"][1:])]
    steps.append(
        ["exec", "env", "-i", *settings, "unshare", f"--root={top}", f"--wd={process['cwd']}", *user, *command]
    )
    return ["unshare", "--mount", "sh", "-ec", "\n".join(shlex.join(map(str, step)) for step in steps)]


@as_root
def test_the_image_runs_as_a_user_that_is_not_root_and_resolves_names(image, world):
    assert run(*contained(image)).strip() == tenantry("--help")
    assert image[1]["user"]["uid"] == (image[0] / "var/lib/tenantry").stat().st_uid == 10001
    region, state, hosts = world.region(), world.dir / "state", world.dir / "hosts"
    region.run("set", "--url", region.url.replace("127.0.0.1", "localhost"))
    state.mkdir()
    os.chown(state, 10001, 10001)
    hosts.write_text("127.0.0.1 localhost\n")
    mounts = [(state, "/var/lib/tenantry", False), (hosts, "/etc/hosts", True)]
    token = {"TENANTRY_TOKEN": region.token("--tenant", "acme")}
    assert run(*contained(image, mounts, token, ["enroll", "--dir=a1", "--agent=a1"])) == "acme|east|a1\n"
    assert (state / "a1/key.pem").stat().st_uid == 10001


@as_root
def test_the_chart_runs_in_the_image(image, world):
    pass_a_message(Cluster(world), lambda *container: contained(image, *container))
