"""A mesh of real processes, and the runbooks of docs/mesh.md, run as they are written."""

import os
import re
import shlex
import subprocess

import pytest

from harness.operator import judgement, refusal, scope, status, watch
from harness.processes import OUT, ROOT, TENANTRY, Server, free_port, wait_until
from harness.trust import Identity


def runbook(world, heading, **variables):
    """Runs the commands under a heading. One that ends in `&` is a server."""
    section = (ROOT / "docs/mesh.md").read_text().split(f"# {heading}\n")[1]
    lines = re.search(r"```sh\n(.*?)```", section, re.S)[1].splitlines()
    environment = {**os.environ, "PATH": f"{OUT}:{os.environ['PATH']}", **variables}
    for line in lines:
        words = shlex.split(line, comments=True)
        if words[-1:] == ["&"]:
            server = world.own(Server(world.dir / words[words.index("--dir") + 1]))
            server.spawn([TENANTRY, *words[1:-1]], "is listening on", cwd=world.dir).ready()
        else:
            done = subprocess.run(["bash", "-c", line], cwd=world.dir, env=environment, capture_output=True, text=True)
            assert done.returncode == 0, f"{line}: {done.stderr}"


def new_url():
    return f"https://127.0.0.1:{free_port()}"


def documented(world, region, tenant, agent):
    """An identity in `ids/`, where the runbooks look for it."""
    directory = world.dir / "ids" / agent
    directory.parent.mkdir(exist_ok=True)
    return Identity(region.enroll(tenant, agent).dir.rename(directory), tenant, region.name, agent)


def copy_of_certificate(world, identity):
    copy = Identity(world.dir / "stolen", identity.tenant, identity.region, identity.agent)
    copy.dir.mkdir()
    (copy.dir / "cert.pem").write_bytes((identity.dir / "cert.pem").read_bytes())
    return copy


@pytest.fixture
def mesh(world):
    """East and west under g1; east's agent a1; and a broker in west that accepts it."""
    hub, east, west = world.global_("g1"), world.region("east"), world.region("west")
    hub.admit(east, "acme")
    hub.admit(west, "acme")
    a1, broker = documented(world, east, "acme", "a1"), west.enroll("_broker")
    watch(world, broker)
    wait_until(lambda: judgement(broker, a1) == "allowed")
    return hub, east, west, a1, broker


def test_two_globals_carry_what_their_edges_carry_and_regions_outlive_them(world):
    g1, g2 = world.global_("g1"), world.global_("g2")
    east, hub, west = (world.region(name) for name in ("east", "hub", "west"))
    g1.admit(east, "acme,globex")
    g1.admit(hub, "*")
    g2.admit(west, "acme,globex")
    g1.admit(g2, "acme")
    near, far = hub.enroll("_broker"), west.enroll("_broker")
    for broker in near, far:
        watch(world, broker)
    agents = [east.enroll(tenant) for tenant in ("acme", "globex", "initech", "cresco-system")]
    wait_until(lambda: judgement(far, agents[0]) == judgement(near, agents[0]) == "allowed")
    assert [judgement(near, agent) for agent in agents] == ["allowed", "allowed", "scope", "scope"]
    assert [judgement(far, agent) for agent in agents] == ["allowed", "scope", "scope", "scope"]
    superuser = hub.enroll("cresco-system")
    assert (judgement(near, superuser), judgement(far, superuser)) == ("allowed", "scope")

    g1.kill()
    g2.kill()
    newcomer = east.enroll("acme")
    newcomer.refresh("--renew")
    east.revoke(agents[0])
    west.kill()
    west.start()
    assert judgement(far, newcomer) == "allowed"
    wait_until(lambda: (status(east.dir)["peers"][0]["contact"] or {}).get("error"))

    g1.start()
    g2.start()
    wait_until(lambda: judgement(far, agents[0]) == judgement(near, agents[0]) == "revocation")
    assert judgement(far, newcomer) == "allowed"


def test_running_a_mesh(world):
    east, west = world.region("east"), world.region("west")
    runbook(world, "Running a mesh", G1=new_url(), G2=new_url())
    wait_until(lambda: scope(east, "west") == scope(west, "east") == "acme")


def test_a_fabric_root(world, mesh):
    hub, east, west, a1, broker = mesh
    south = world.region("south")
    hub.admit(south, "acme")
    hub.admit(east, "*")
    hub.admit(west, "*")
    wait_until(lambda: scope(west, "south") and scope(west, "east") == "*")
    runbook(world, "A fabric root")
    wait_until(lambda: scope(west, "east") == "acme,globex" and judgement(broker, a1) == "allowed")
    assert scope(west, "south") is None

    hub.run("set", "--root", status(world.dir / "root")["key"])
    invitation = hub.run("invite", "--region", "south", "--tenants", "acme")
    assert "root certify" in refusal("region", "join", "--dir", south.dir, "--token", invitation)
    hub.admit(east, "acme")
    wait_until(lambda: scope(west, "east") == "acme")


def test_a_leaked_node_key(world, mesh):
    *_, a1, broker = mesh
    stolen = copy_of_certificate(world, a1)
    runbook(world, "A leaked node key")
    wait_until(lambda: judgement(broker, stolen) == "revocation")
    assert judgement(broker, a1) == "allowed"


def test_a_leaked_ca_key(world, mesh):
    *_, a1, broker = mesh
    stolen = copy_of_certificate(world, a1)
    watch(world, a1)
    runbook(world, "A leaked CA key")
    wait_until(lambda: (judgement(broker, stolen), judgement(broker, a1)) == ("chain", "allowed"))


def test_a_leaked_region_key(world, mesh):
    _, east, _, a1, broker = mesh
    stolen = copy_of_certificate(world, a1)
    runbook(world, "A leaked region key", URL=new_url())
    wait_until(lambda: (judgement(broker, stolen), judgement(broker, a1)) == ("chain", "allowed"))
    assert judgement(broker, east.enroll("acme")) == "chain"


def test_a_leaked_or_lost_global(world, mesh):
    hub, east, west, a1, broker = mesh
    hub.admit(world.region("rogue"), "acme")
    wait_until(lambda: scope(west, "rogue"))
    hub.kill()
    runbook(world, "A leaked or lost global", URL=new_url())
    wait_until(lambda: scope(west, "east") == "acme" and judgement(broker, a1) == "allowed")
    assert scope(west, "rogue") is None


def test_a_lost_disk(world):
    east = world.region("east")
    revoked, honest, broker = east.enroll("acme"), east.enroll("acme"), documented(world, east, "_broker", "mq")
    runbook(world, "Backups")
    east.revoke(revoked)
    broker.refresh()
    east.kill()
    east.dir.rename(world.dir / "lost")
    runbook(world, "A lost disk")
    assert "is revoked" in refusal("refresh", "--dir", revoked.dir, "--renew")
    honest.refresh("--renew")
    assert (judgement(honest, revoked), judgement(broker, honest)) == ("revocation", "allowed")
