"""Wrong clocks, kill -9, a disk that takes no more, and connections that stall."""

import contextlib
import json
import os
import random
import resource
import select
import socket
import socketserver
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from harness.operator import Clock, attempt, judgement, refusal, request, scope, status, watch
from harness.processes import PATIENCE, TENANTRY, free_port, tenantry, wait_until
from harness.trust import Global, Identity, Region, tls_context

DAY = 86400


def serve(world, region, **options):
    command = [TENANTRY, "region", "serve", "--dir", region.dir]
    return world.own(region).spawn(command, "is listening on", **options).ready()


def test_45_seconds_of_skew_work_and_10_minutes_name_the_clock(east, tmp_path):
    clock, token = Clock(tmp_path / "clock"), east.token("--tenant", "acme", "--uses", "2")
    for offset in 600, -600:
        clock.set(offset)
        assert "clock" in refusal("enroll", "--dir", tmp_path / "x", "--agent", "x", "--token", token, env=clock.env)
    for agent, offset in ("fast", 45), ("slow", -45):
        clock.set(offset)
        for command in ["enroll", "--agent", agent, "--token", token], ["refresh", "--renew"]:
            done = attempt(*command, "--dir", tmp_path / agent, env=clock.env)
            assert done.returncode == 0, done.stderr
    for offset in 600, -600:
        clock.set(offset)
        assert "clock" in refusal("refresh", "--dir", tmp_path / "slow", env=clock.env)


def test_a_jump_of_the_wall_clock_alone_triggers_renewal(world):
    clock = Clock(world.dir / "clock")
    east = serve(world, Region(world.dir / "east", "east"), env={**os.environ, **clock.env})
    node = east.enroll("acme")
    first = node.leaf()
    watch(world, node, clock.env)
    clock.set(20 * 3600)
    wait_until(lambda: node.leaf() != first, timeout=15)
    assert (node.leaf().not_valid_after_utc - first.not_valid_after_utc).total_seconds() >= 20 * 3600


def test_a_region_whose_clock_is_stepped_both_ways_forgets_nothing(world):
    clock = Clock(world.dir / "clock")
    environment = {**os.environ, **clock.env}
    east = serve(world, Region(world.dir / "east", "east"), env=environment)
    revoked, honest, token = east.enroll("acme"), east.enroll("acme"), east.token("--tenant", "acme")
    east.revoke(revoked)

    create = ["token", "create", "--dir", east.dir, "--tenant", "globex", "--agent", "g1"]
    for offset in 800 * DAY, -800 * DAY, 0:
        cas = len(status(east.dir)["cas"])
        clock.set(offset)
        wait_until(lambda cas=cas: len(status(east.dir)["cas"]) > cas)
        east.kill()
        serve(world, east, env=environment)
        assert offset == 0 or "clock" in refusal("refresh", "--dir", honest.dir)
        if offset > 0:
            dated_ahead, ahead_token = world.dir / "ahead", attempt(*create, env=clock.env).stdout
            attempt("enroll", "--dir", dated_ahead, "--token", ahead_token, env=clock.env).check_returncode()

    broker = Identity(world.dir / "late", "acme", "east", "late")
    tenantry("enroll", "--dir", broker.dir, "--agent", "late", "--token", token)
    assert (judgement(broker, revoked), judgement(broker, honest)) == ("revocation", "allowed")
    honest.refresh("--renew")
    east.revoke(honest)
    broker.refresh()
    assert judgement(broker, honest) == "revocation"

    tenantry("revoke", "--dir", east.dir, "--tenant", "globex", "--all")
    reborn = east.enroll("globex")
    assert judgement(reborn, reborn) == "allowed"
    assert judgement(reborn, Identity(dated_ahead, "globex", "east", "g1")) == "revocation"


def test_kill_9_of_a_region_loses_nothing_that_was_acknowledged(east, tmp_path):
    rng, enrolled, revoked, stop = random.Random(1), {}, [], []

    def churn():
        while not stop:
            agent, token = f"a{len(enrolled)}", east.token("--tenant", "acme")
            enrol = ["enroll", "--dir", tmp_path / agent, "--agent", agent, "--token", token]
            wait_until(lambda enrol=enrol: attempt(*enrol).returncode == 0)
            enrolled[agent] = token
            if len(enrolled) % 2:
                tenantry("revoke", "--dir", east.dir, "--tenant", "acme", "--agent", agent)
                revoked.append(agent)

    with ThreadPoolExecutor() as pool:
        worker = pool.submit(churn)
        try:
            for kills in range(8):
                wait_until(lambda kills=kills: len(enrolled) > kills or worker.done())
                time.sleep(rng.uniform(0, 0.1))
                east.kill()
                east.start()
        finally:
            stop.append(True)
        worker.result()

    assert len(json.loads(tenantry("list", "--dir", east.dir, "--json"))) == len(enrolled)
    for agent, token in enrolled.items():
        renewal = attempt("refresh", "--dir", tmp_path / agent, "--renew")
        assert (renewal.returncode, "revoked" in renewal.stderr) == ((1, True) if agent in revoked else (0, False))
        assert "spent" in refusal("enroll", "--dir", tmp_path / "again", "--agent", "again", "--token", token)


def test_kill_9_of_a_global_loses_no_grant_withdrawal_or_revocation(world):
    rng, hub, east, west = random.Random(2), world.global_("g1"), world.region("east"), world.region("west")
    hub.admit(east, "t0,t1,t2,t3,acme")
    hub.admit(west, "*")
    nodes = [east.enroll("acme") for _ in range(4)]
    for number, node in enumerate(nodes):
        hub.run("withdraw", "--region", "east", "--tenants", f"t{number}")
        east.revoke(node)
        time.sleep(rng.uniform(0, 0.2))
        hub.kill()
        hub.start()
    broker = west.enroll("_broker")
    watch(world, broker)
    wait_until(lambda: scope(west, "east") == "acme" and all(judgement(broker, it) == "revocation" for it in nodes))


def test_kill_9_of_a_rekeying_node_never_strands_it(east):
    rng, node, start = random.Random(3), east.enroll("acme"), time.monotonic()
    node.refresh("--rekey")
    duration = time.monotonic() - start
    for _ in range(25):
        with subprocess.Popen([TENANTRY, "refresh", "--dir", node.dir, "--rekey"], stdout=subprocess.DEVNULL) as rekey:
            time.sleep(rng.uniform(0, min(duration, 0.2)))
            rekey.kill()
        node.refresh()
        tls_context(node, node.dir / "ca.pem")
    node.refresh("--renew")


def test_a_region_that_cannot_write_says_so_keeps_serving_and_recovers(world):
    # SIGXFSZ stays ignored, as Python has it, so that a write past the limit fails as it does on a full disk.
    east = serve(world, Region(world.dir / "east", "east"), restore_signals=False)
    revoked, honest, broker = east.enroll("acme"), east.enroll("acme"), east.enroll("_broker")
    spent, unspent = east.token("--tenant", "acme"), east.token("--tenant", "acme")
    tenantry("enroll", "--dir", world.dir / "first", "--agent", "first", "--token", spent)
    east.revoke(revoked)
    enrol = ["enroll", "--dir", world.dir / "second", "--agent", "second", "--token"]

    resource.prlimit(east.process.pid, resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
    assert "free space" in refusal(*enrol, unspent)
    assert "free space" in refusal("refresh", "--dir", honest.dir, "--renew")
    assert request(f"{east.url}/healthz")[0] == 503
    broker.refresh()
    assert judgement(broker, revoked) == "revocation"

    resource.prlimit(east.process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    wait_until(lambda: request(f"{east.url}/healthz")[0] == 200)
    assert "spent" in refusal(*enrol, spent)
    assert "is revoked" in refusal("refresh", "--dir", revoked.dir, "--renew")
    tenantry(*enrol, unspent)
    honest.refresh("--renew")


def test_a_global_that_cannot_write_says_so_spends_no_invitation_and_recovers(world, east):
    hub = world.own(Global(world.dir / "g1", "g1"))
    hub.spawn([TENANTRY, "global", "serve", "--dir", hub.dir], "is listening on", restore_signals=False).ready()
    invitation = hub.run("invite", "--region", "east", "--tenants", "acme")
    resource.prlimit(hub.process.pid, resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
    assert "free space" in refusal("region", "join", "--dir", east.dir, "--token", invitation)
    resource.prlimit(hub.process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    east.run("join", "--token", invitation)
    wait_until(lambda: scope(hub, "east") == "acme")


def test_a_node_that_cannot_write_keeps_its_identity(east):
    node = east.enroll("acme")
    before = {file.name: file.read_bytes() for file in node.dir.iterdir()}

    def no_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

    for flag in "--renew", "--rekey":
        assert "cannot write" in refusal("refresh", "--dir", node.dir, flag, preexec_fn=no_room, restore_signals=False)
        assert {file.name: file.read_bytes() for file in node.dir.iterdir()} == before
    node.refresh("--rekey")


def test_stalled_connections_hold_nobody_up_and_are_closed(east):
    node, address = east.enroll("acme"), ("127.0.0.1", int(east.url.rpartition(":")[2]))
    context = tls_context(None, node.dir / "ca.pem")
    with contextlib.ExitStack() as stack:
        stalled = [stack.enter_context(socket.create_connection(address, PATIENCE)) for _ in range(100)]
        stalled[0].sendall(b"\x16\x03\x01")
        starts = [b"", b"POST /v1/enroll HTTP/1.1\r\nHo", b"POST /v1/enroll HTTP/1.1\r\nContent-Length: 9\r\n\r\n{"]
        for number, start in enumerate(starts, 1):
            stalled[number] = stack.enter_context(context.wrap_socket(stalled[number], server_hostname="127.0.0.1"))
            stalled[number].sendall(start)
        node.refresh("--renew")
        for connection in stalled:
            with contextlib.suppress(ConnectionError):
                while connection.recv(4096):
                    pass


def test_a_node_whose_connection_is_half_open_dials_again_and_learns_of_a_revocation(world):
    """A relay forgets its connections and tells neither end, as a firewall that restarts does."""
    port, forgotten, over = free_port(), [], threading.Event()

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            born = len(forgotten)
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)) as region:
                other = {self.request: region, region: self.request}
                while data := (source := select.select(list(other), [], [])[0][0]).recv(1 << 16):
                    if born < len(forgotten):
                        over.wait()
                    other[source].sendall(data)

    relay = world.enter_context(socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay))
    threading.Thread(target=relay.serve_forever, args=[0.01]).start()
    world.callback(relay.shutdown)
    world.callback(over.set)
    east = world.region("east", f"--listen=127.0.0.1:{port}")
    east.run("set", "--url", f"https://127.0.0.1:{relay.server_address[1]}")
    broker, first, second = east.enroll("_broker"), east.enroll("acme"), east.enroll("acme")
    watcher = watch(world, broker)
    east.revoke(first)
    wait_until(lambda: judgement(broker, first) == "revocation")

    forgotten.append(True)
    east.revoke(second)
    wait_until(lambda: "follows its region again" in watcher.log(), timeout=2 * PATIENCE)
    assert judgement(broker, second) == "revocation"
