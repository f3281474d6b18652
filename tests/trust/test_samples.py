"""What release 0.1 stored must open whole in every later one. Never regenerate samples/0.1: add a directory.

The keys in it are throwaways. Under g1 there, west and east carry acme; east has the broker mq, the agent a1, which
has rekeyed, the revoked agent a2, a next CA, and a standing token. The programs run at the time of the sample.
"""

import contextlib
import shutil
import sqlite3
import time
from pathlib import Path

import pytest

from harness.operator import Clock, judgement, refusal, scope, status
from harness.processes import TENANTRY, Server, tenantry, wait_until
from harness.trust import Identity

SAMPLES = Path(__file__).parent / "samples"
# The services of a sample listen on the ports that it was made with.
pytestmark = pytest.mark.xdist_group("samples")


def open_sample(sample, world, monkeypatch):
    root = Path(shutil.copytree(sample, world.dir / "sample"))
    clock = Clock(world.dir / "clock", int((root / "time").read_text()) - int(time.time()))
    for name, value in clock.env.items():
        monkeypatch.setenv(name, value)
    return root


@pytest.mark.parametrize("sample", sorted(SAMPLES.iterdir()), ids=lambda it: it.name)
def test_a_stored_sample_opens_whole(sample, world, monkeypatch):
    root = open_sample(sample, world, monkeypatch)
    a1, a2, mq = (Identity(root / name, "acme", "east", name) for name in ("a1", "a2", "mq"))
    east, hub = world.own(Server(root / "east")), world.own(Server(root / "g1"))

    assert (judgement(mq, a1), judgement(mq, a2)) == ("allowed", "revocation")
    assert scope(east, "west") == scope(hub, "west") == scope(hub, "east") == "acme"
    assert [ca["state"] for ca in status(east.dir)["cas"]] == ["signing", "next"]
    assert tenantry("unseal", "--dir", a1.dir, "--dest", "T.acme.x", root / "sealed-to-old-key") == "kept"

    for kind, server in ("global", hub), ("region", east):
        server.spawn([TENANTRY, kind, "serve", "--dir", server.dir], "is listening on").ready()
    a1.refresh("--rekey")
    assert "is revoked" in refusal("refresh", "--dir", a2.dir, "--renew")
    enrol = ["enroll", "--dir", root / "new", "--token-file", root / "token", "--agent"]
    assert "was revoked" in refusal(*enrol, "a2")
    assert tenantry(*enrol, "a3") == "acme|east|a3"
    tenantry("global", "withdraw", "--dir", hub.dir, "--region", "west")
    wait_until(lambda: scope(east, "west") is None)


def test_the_first_sample_takes_policies_and_keeps_its_nodes_and_tokens(world, monkeypatch):
    root = open_sample(SAMPLES / "0.1", world, monkeypatch)
    a1, a2, mq = (Identity(root / name, "acme", "east", name) for name in ("a1", "a2", "mq"))
    east, policy = world.own(Server(root / "east")), world.dir / "acme.toml"

    def format_version():
        with contextlib.closing(sqlite3.connect(east.dir / "authority.db")) as store:
            return store.execute("PRAGMA user_version").fetchone()[0]

    nodes = tenantry("list", "--dir", east.dir)
    assert format_version() == 1
    east.spawn([TENANTRY, "region", "serve", "--dir", east.dir], "is listening on").ready()
    policy.write_text('tenant = "acme"\n[groups.default]\nread = ["/topic/>"]\n')
    tenantry("tenant", "apply", "--dir", east.dir, policy)
    assert (format_version(), tenantry("list", "--dir", east.dir)) == (3, nodes)

    mq.refresh()
    assert (judgement(mq, a1), judgement(mq, a2)) == ("rule", "revocation")
    a1.refresh("--renew")
    tenantry("enroll", "--dir", root / "new", "--token-file", root / "token", "--agent", "a3")
