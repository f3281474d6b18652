"""Reaching a region through a forward proxy: tinyproxy, on loopback."""

import os
import subprocess
import sys

import pytest

from harness.operator import attempt, refusal, watch
from harness.processes import PATIENCE, TENANTRY, Server, free_port
from harness.trust import Identity, Region

PASSWORD = "s3cret.word"


class Tinyproxy(Server):
    def __init__(self, directory, *lines):
        super().__init__(directory)
        self.port = free_port()
        self.address = f"127.0.0.1:{self.port}"
        settings = [f"Port {self.port}", "Listen 127.0.0.1", "Allow 127.0.0.1", "LogLevel Info", *lines]
        (self.dir / "conf").write_text("\n".join(settings) + "\n")

    def launch(self):
        return self.spawn(["tinyproxy", "-d", "-c", self.dir / "conf"], "Accepting connections")

    def tunnels(self, region):
        return self.log().count(f"CONNECT {region.url.removeprefix('https://')} ")


@pytest.fixture(autouse=True)
def no_inherited_proxy(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
def proxy(world):
    return world.own(Tinyproxy(world.dir / "proxy", f"BasicAuth joiner {PASSWORD}")).start()


def through(proxy, password=PASSWORD):
    return {"HTTPS_PROXY": f"http://joiner:{password}@{proxy.address}"}


def enrolment(region, name):
    return ["enroll", "--dir", region.dir.with_name(name), "--agent", name, "--token", region.token("--tenant", "acme")]


def test_every_call_of_a_node_goes_through_the_proxy(world, east, proxy):
    a1, environment = Identity(world.dir / "a1", "acme", "east", "a1"), through(proxy, PASSWORD.replace(".", "%2E"))
    seal = ["seal", "--dir", a1.dir, "--dest", "T.acme.x", "--to", "east/a1", os.devnull]
    for command in [
        [TENANTRY, *enrolment(east, "a1")],
        [TENANTRY, "refresh", "--dir", a1.dir, "--rekey"],
        [TENANTRY, "status", "--dir", a1.dir, "--check"],
        [TENANTRY, *seal],
        [sys.executable, "-m", "tenantry", "refresh", "--dir", a1.dir, "--renew"],
    ]:
        before = proxy.tunnels(east)
        done = subprocess.run(command, env=os.environ | environment, capture_output=True, timeout=PATIENCE)
        assert done.returncode == 0 and proxy.tunnels(east) > before, done

    before, watcher = proxy.tunnels(east), watch(world, a1, environment)
    east.revoke(a1)
    watcher.wait_for_log("is revoked")
    assert proxy.tunnels(east) > before and "s3cret" not in watcher.log()


def test_a_name_that_only_the_proxy_can_resolve(world):
    east, inner = world.own(Region(world.dir / "east", "east")), world.own(Tinyproxy(world.dir / "proxy"))
    port = east.url.rpartition(":")[2]
    east.run("set", "--url", f"https://east.invalid:{port}", "--listen", f"127.0.0.1:{port}")
    east.start()
    # The proxy's view of names comes from a hosts file of its own.
    (inner.dir / "hosts").write_text("127.0.0.1 east.invalid localhost\n")
    names = {"LD_PRELOAD": "libnss_wrapper.so", "NSS_WRAPPER_HOSTS": str(inner.dir / "hosts")}
    inner.spawn(["tinyproxy", "-d", "-c", inner.dir / "conf"], "Accepting connections", env=os.environ | names).ready()
    for name in ("https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY"):
        agent = f"by-{name}"
        assert attempt(*enrolment(east, agent), env={name: inner.address}).stdout == f"acme|east|{agent}\n"


def test_no_proxy_exempts_a_region(east, proxy):
    assert attempt(*enrolment(east, "a1"), env=through(proxy) | {"NO_PROXY": "example, 127.0.0.0/8"}).returncode == 0
    assert proxy.tunnels(east) == 0


def test_the_pin_holds_inside_the_tunnel(world, east, proxy):
    command = enrolment(east, "a1")
    east.stop()
    impostor = world.own(Region(world.dir / "impostor", "east"))
    impostor.run("set", "--url", east.url)
    impostor.start()
    assert "key" in refusal(*command, env=through(proxy)) and proxy.tunnels(east) == 1
    assert "/v1/enroll" not in (impostor.dir / "audit.jsonl").read_text()
    impostor.stop()
    east.start()
    assert attempt(*command, env=through(proxy)).returncode == 0


def test_each_failure_names_the_proxy_and_never_its_password(world, east, proxy):
    command, strict = enrolment(east, "a1"), world.own(Tinyproxy(world.dir / "strict", "ConnectPort 443")).start()
    for value, words in [
        (f"http://joiner:{PASSWORD}x@{proxy.address}", "refused the user name and password"),
        (proxy.address, "wants a user name and password"),
        (f"http://joiner:{PASSWORD}@{strict.address}", "does not allow CONNECT"),
        (f"http://joiner:{PASSWORD}@127.0.0.1:{free_port()}", "Connection refused"),
        (f"socks5://joiner:{PASSWORD}@{proxy.address}", "SOCKS5, which is not supported"),
        (f"http://joiner:{PASSWORD}/@{proxy.address}", "is not the URL of a proxy"),
    ]:
        said = refusal(*command, env={"HTTPS_PROXY": value})
        assert words in said and "HTTPS_PROXY" in said and "NO_PROXY" in said and PASSWORD not in said, said
    assert attempt(*command, env=through(proxy)).returncode == 0
