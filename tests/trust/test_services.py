"""`region serve` and `global serve` as processes: signals, health checks, floods, owners, and typed names."""

import contextlib
import http.client
import json
import os
import resource
import shutil
import signal
import socket
import ssl
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness.operator import Clock, attempt, refusal, request, status
from harness.processes import PATIENCE, TENANTRY, free_port, tenantry, wait_until
from harness.signing import jose_sign
from harness.trust import Global, Region

NOBODY = 65534


def serve(world, service, *flags, **options):
    command = [TENANTRY, service.kind, "serve", "--dir", service.dir, *flags]
    return world.own(service).spawn(command, "is listening on", **options).ready()


def check(service):
    return attempt("status", "--dir", service.dir, "--check")


def address(service):
    return "127.0.0.1", int(service.url.rpartition(":")[2])


def connect(service, source):
    return socket.create_connection(address(service), PATIENCE, (source, 0))


def https(service, source="127.0.0.1"):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    connection = http.client.HTTPSConnection(
        *address(service), timeout=PATIENCE, context=context, source_address=(source, 0)
    )
    return contextlib.closing(connection)


def send(connection, route, body=None):
    connection.request("GET" if body is None else "POST", route, body)
    response = connection.getresponse()
    response.read()
    return response.status


def events(log):
    return [json.loads(line) for line in log.read_text().splitlines()]


@pytest.mark.parametrize("kind", [Region, Global])
def test_only_sigint_and_sigterm_stop_a_service_and_its_log_follows_a_rotation(world, kind):
    service = serve(world, kind(world.dir / "s1", "s1"))
    log = service.dir / "audit.jsonl"
    log.rename(world.dir / "rotated")
    for number in signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGPIPE, signal.SIGXFSZ:
        service.process.send_signal(number)
    assert request(f"{service.url}/v1/hello", "POST", "nonsense")[0] == 400
    wait_until(lambda: log.exists() and "/v1/hello" in log.read_text())
    service.stop()
    assert service.process.returncode == 0


def test_a_service_and_its_commands_go_on_when_nobody_reads_their_output(world):
    east, (reader, writer) = world.own(Region(world.dir / "east", "east")), os.pipe()
    os.close(reader)
    world.callback(os.close, writer)
    east.process = subprocess.Popen([TENANTRY, "region", "serve", "--dir", east.dir], stdout=writer, stderr=writer)
    wait_until(lambda: check(east).returncode == 0)
    east.enroll("acme", "a1")
    assert request(f"{east.url}/v1/hello", "POST", "nonsense")[0] == 400
    revoke = [TENANTRY, "revoke", "--dir", east.dir, "--tenant", "acme", "--agent", "a1"]
    assert [subprocess.run(revoke, stdout=writer, stderr=writer).returncode for _ in range(2)] == [0, 0]
    assert status(east.dir)["nodes"]["revoked"] == 1


def test_the_check_fails_while_a_service_is_frozen(world):
    east = serve(world, Region(world.dir / "east", "east"))
    hub = serve(world, Global(world.dir / "g1", "g1"), "--listen", f"127.0.0.1:{free_port()}")
    assert [check(it).returncode for it in (east, hub)] == [0, 0]
    for service in east, hub:
        service.process.send_signal(signal.SIGSTOP)
    with ThreadPoolExecutor() as pool:
        frozen = list(pool.map(check, [east, hub]))
    assert [(it.returncode, "does not answer" in it.stderr) for it in frozen] == [(1, True)] * 2
    for service in east, hub:
        service.process.send_signal(signal.SIGCONT)
        wait_until(lambda service=service: check(service).returncode == 0)


def test_the_check_fails_while_the_store_cannot_be_written_or_is_gone(world, east):
    node = east.enroll("acme")
    resource.prlimit(east.process.pid, resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
    assert "free space" in refusal("refresh", "--dir", node.dir, "--renew")
    assert (check(east).returncode, "free space" in status(east.dir)["problem"]) == (1, True)
    resource.prlimit(east.process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    wait_until(lambda: check(east).returncode == 0)

    (east.dir / "authority.db").rename(world.dir / "moved")
    assert "deleted or replaced" in refusal("refresh", "--dir", node.dir, "--renew")
    assert request(f"{east.url}/healthz")[0] == 503
    (world.dir / "moved").rename(east.dir / "authority.db")
    wait_until(lambda: check(east).returncode == 0)
    node.refresh("--renew")


def test_the_check_fails_for_a_root_that_has_expired(tmp_path):
    tenantry("root", "init", "--dir", tmp_path / "root", "--ttl", "1h")
    command, later = ["status", "--dir", tmp_path / "root", "--check"], Clock(tmp_path / "clock", 7200).env
    assert [attempt(*command, env=env).returncode for env in (None, later)] == [0, 1]


def test_a_flood_of_renewals_or_refusals_takes_few_lines_and_is_counted(east):
    flooder, honest, revoked = east.enroll("acme"), east.enroll("acme"), east.enroll("acme")
    east.revoke(revoked)
    renewal = jose_sign(flooder.dir, "tenantry-renew", since=0, sequence=0)
    with https(east, "127.0.0.2") as connection:
        assert {send(connection, "/v1/renew", renewal) for _ in range(100)} == {200}
        assert {send(connection, "/v1/hello", " " * number + "x") for number in range(300)} == {400}
    honest.refresh("--renew")
    assert "is revoked" in refusal("refresh", "--dir", revoked.dir, "--renew")
    east.stop()

    lines = events(east.dir / "audit.jsonl")
    renewals = [(it["identity"], it.get("count", 1)) for it in lines if it["event"] == "renewed"]
    assert renewals == [(str(flooder), 1)] * 10 + [(str(honest), 1), (str(flooder), 90)]
    refusals = [it.get("count", 1) for it in lines if it["event"] != "renewed" and it.get("remote") == "127.0.0.2"]
    assert refusals == [1] * 100 + [200]
    assert any("is revoked" in it.get("reason", "") for it in lines)
    changes = events(east.dir / "audit-changes.jsonl")
    assert [it["event"] for it in changes] == ["changed"] * 3 + ["revoked"]


@pytest.mark.parametrize("kind", [Region, Global])
def test_one_address_that_takes_every_descriptor_locks_nobody_out(world, kind):
    service, metrics = kind(world.dir / "s1", "s1"), f"127.0.0.1:{free_port()}"
    serve(
        world, service, "--metrics", metrics, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    )
    with contextlib.ExitStack() as stack:
        earlier = stack.enter_context(https(service))
        assert send(earlier, "/healthz") == 200
        flood = [stack.enter_context(connect(service, "127.0.0.2")) for _ in range(400)]
        for source in "127.0.0.3", "127.0.0.2":
            assert send(stack.enter_context(https(service, source)), "/healthz") == 200
        # The newest idle connection is still open, so the service did not simply wait for the flood to time out.
        flood[-1].setblocking(False)
        with pytest.raises(BlockingIOError):
            flood[-1].recv(1)
        assert flood[0].recv(1) == b""
        assert send(earlier, "/v1/hello", "nonsense") == 400
        page = request(f"http://{metrics}/metrics")[1]
        assert "tenantry_connections 128\n" in page and "tenantry_dropped_connections_total 275\n" in page
    assert "allows only 128 connections" in service.log()
    audited = {(it.get("action"), it.get("remote")) for it in events(service.dir / "audit.jsonl")}
    assert {("a connection", "127.0.0.2"), ("/v1/hello", "127.0.0.1")} <= audited


def test_a_limit_for_each_address_takes_effect_at_once_and_can_be_lifted(east):
    def is_admitted(source):
        with https(east, source) as connection, contextlib.suppress(OSError):
            return send(connection, "/healthz") == 200

    east.run("set", "--max-connections-per-address", "2")
    with https(east, "127.0.0.2") as first, https(east, "127.0.0.2") as second:
        wait_until(lambda: send(first, "/healthz") == send(second, "/healthz") == 200 and not is_admitted("127.0.0.2"))
        assert is_admitted("127.0.0.3")
        east.run("set", "--max-connections-per-address", "unlimited")
        wait_until(lambda: send(first, "/healthz") == send(second, "/healthz") == 200 and is_admitted("127.0.0.2"))
    assert "--max-connections-per-address" in east.log()


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can write in another user's directory")
def test_commands_that_root_runs_leave_the_directory_to_its_owner(world):
    # The test's own directory is closed to other users, and so may be the one that holds the program.
    home = Path(world.enter_context(tempfile.TemporaryDirectory()))
    home.chmod(0o755)
    program = shutil.copy(TENANTRY, home)
    for name in "east", "restored":
        (home / name).mkdir(0o700)
        os.chown(home / name, NOBODY, NOBODY)

    east = world.own(Region(home / "east", "east"))
    token = east.token("--tenant", "acme")
    status(east.dir)
    east.run("backup", home / "backup")
    tenantry("region", "restore", "--dir", home / "restored", home / "backup")
    command = [program, "region", "serve", "--dir", east.dir]
    east.spawn(command, "is listening on", user=NOBODY, group=NOBODY, extra_groups=[]).ready()
    tenantry("enroll", "--dir", world.dir / "a1", "--agent", "a1", "--token", token)
    east.kill()
    (east.dir / "audit.jsonl").unlink()
    tenantry("revoke", "--dir", east.dir, "--tenant", "acme", "--all")
    files = [*east.dir.iterdir(), *(home / "restored").iterdir()]
    assert {(it.stat().st_uid, it.stat().st_gid) for it in files} == {(NOBODY, NOBODY)}
    assert (home / "backup").stat().st_uid == 0


def test_names_as_people_type_them(world, east):
    node, hub = east.enroll("acme", "web"), world.global_("g1")
    hub.admit(east, "acme")
    region, at_hub = ["--dir", east.dir], ["--dir", hub.dir]
    for command, code, advice in [
        (["revoke", *region, "--tenant", "Acme", "--all"], 1, "did you mean tenant 'acme'"),
        (["revoke", *region, "--tenant", "ACME", "--agent", "web"], 1, "did you mean tenant 'acme'"),
        (["revoke", *region, "--tenant", "acme", "--agent", "Web"], 1, "did you mean agent 'web'"),
        (["list", *region, "--tenant", "Acme"], 0, "not the existing tenant 'acme'"),
        (["list", *region, "--tenant", "acne"], 0, "has no node"),
        (["token", "create", *region, "--tenant", "Acme"], 0, "not the existing tenant 'acme'"),
        (["global", "invite", *at_hub, "--region", "East", "--tenants", "acme"], 0, "not the existing region 'east'"),
        (["global", "invite", *at_hub, "--region", "west", "--tenants", "Acme"], 0, "not the existing tenant 'acme'"),
        (["global", "drop", *at_hub, "--region", "East"], 1, "not the existing region 'east'"),
        (["global", "withdraw", *at_hub, "--region", "east", "--tenants", ""], 1, "--tenants is empty"),
    ]:
        done = attempt(*command)
        assert (done.returncode, advice in done.stderr) == (code, True), done

    done = attempt("token", "create", *region, "--tenant", " acme\r", "--agent", "db ")
    assert (done.returncode, done.stderr) == (0, "")
    east.token("--broker", "--host", "mq.example.com, 127.0.0.1,")
    *_, agent, broker = json.loads(tenantry("token", "list", *region, "--json"))
    assert (agent["admits"], broker["admits"]) == ("acme/db", "_broker/* at mq.example.com,127.0.0.1")
    tenantry("token", "revoke", *region, agent["id"].upper())
    assert str(node) in tenantry("revoke", *region, "--uid", status(node.dir)["uid"].upper() + "\n")
    east.run("set", "--url", " https://east.example.com/ ", "--listen", "localhost:7443")
    settings = status(east.dir)["settings"]
    assert (settings["url"], settings["listen"]) == ("https://east.example.com", "127.0.0.1:7443")
