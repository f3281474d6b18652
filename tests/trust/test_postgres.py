"""Regions and globals whose store is in PostgreSQL."""

import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.company import Ca
from harness.operator import attempt, judgement, refusal, request, scope, status, watch
from harness.postgres import PASSWORD, Postgres, program
from harness.processes import OUT, ROOT, free_port, tenantry, wait_until
from harness.replicas import replicate
from harness.trust import Global, Region


def init(directory, url, **options):
    flags = ["--name", "east", "--url", "https://127.0.0.1:1", "--store", url]
    return attempt("region", "init", "--dir", directory, *flags, **options)


@pytest.mark.long
@pytest.mark.timeout(600)
def test_the_suite_of_the_services_passes_on_postgresql_too(world):
    server = world.own(Postgres()).start()
    profile = {"debug": "dev"}.get(OUT.name, OUT.name)
    command = ["cargo", "test", "--locked", "--workspace", "--profile", profile, "--test", "service"]
    environment = {**os.environ, "TENANTRY_TEST_POSTGRES": server.url()}
    done = subprocess.run(
        [*command, "--", "--test-threads=4", "--skip=tls::"], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
    assert int(server.sql("SELECT count(*) FROM pg_database")) > 100


def test_servers_on_copies_of_a_directory_are_one_region(world, postgres):
    url = postgres.database()
    east = Region(world.dir / "east", "east", "--store", url)
    servers = replicate(world, east, 3)
    assert {file.name for file in east.dir.glob("[!.a]*")} == {"store.json", "store.key"}
    assert {file.stat().st_mode & 0o777 for file in east.dir.glob("store.*")} == {0o600}
    broker, member = east.enroll("_broker"), east.enroll("acme", groups=["workers"])
    watch(world, broker)

    def enrol(number, token, agent):
        return attempt("enroll", "--dir", world.dir / f"racer{number}{agent}", "--agent", agent, "--token", token)

    single, standing = east.token("--tenant", "acme"), east.token("--tenant", "acme", "--uses", "unlimited")
    with ThreadPoolExecutor(9) as pool:
        for racers in [(it, single, f"a{it}") for it in range(9)], [(it, standing, "web") for it in range(9)]:
            assert sorted(done.returncode for done in pool.map(lambda racer: enrol(*racer), racers)) == [0] + [1] * 8

    # Any one server can do all of it, under a CA that another process has made.
    east.run("rotate", "--now")
    for survivor in servers:
        others = [server for server in servers if server is not survivor]
        [server.kill() for server in others]
        node = east.enroll("acme")
        member.refresh("--renew")
        wait_until(lambda node=node: judgement(broker, node) == "allowed")
        east.revoke(node)
        wait_until(lambda node=node: judgement(broker, node) == "revocation")
        assert status(east.dir)["healthy"]
        [server.start() for server in others]

    assert (
        postgres.sql("SELECT DISTINCT ssl FROM pg_stat_ssl JOIN pg_stat_activity USING (pid) WHERE datname > ''") == "t"
    )
    assert postgres.sql("SELECT DISTINCT length(seed) FROM tenantry.group_keys", url) == "60"
    assert b"PRIVATE KEY" not in postgres.dump(url)
    (servers[0].dir / "store.key").write_text("tenantry-store-key-1:" + "A" * 43)
    servers[0].kill()
    assert "store.key does not open the keys" in refusal("region", "serve", "--dir", servers[0].dir)


def test_every_server_follows_the_keys_and_no_copy_of_the_database_takes_its_place(world, postgres):
    url, copy, passphrase = postgres.database(), postgres.database(), world.dir / "passphrase"
    east = Region(world.dir / "east", "east", "--store", url)
    (server,), node = replicate(world, east, 1), east.enroll("acme")
    passphrase.write_text("open sesame")
    east.run("move", "--passphrase-file", passphrase)
    wait_until(lambda: not any((it.dir / "store.key").exists() for it in (east, server)))

    subprocess.run([program("psql"), "-Xq", copy], input=postgres.dump(url), check=True, capture_output=True)
    for other in copy, postgres.database():
        assert "this is another database" in refusal("region", "move", "--dir", server.dir, "--store", other)
    tenantry("region", "move", "--dir", server.dir, "--store", url.replace("verify-full", "verify-ca"))
    node.refresh("--rekey")


def test_issuing_waits_neither_for_a_change_nor_for_a_frozen_server(world, postgres):
    url = postgres.database()
    east = Region(world.dir / "east", "east", "--store", url)
    first, second = replicate(world, east, 2)
    east.run("set", "--url", second.url)
    token = east.token("--tenant", "acme", "--uses", "unlimited")
    # This session does what a change does: it holds the lock of changes, and has written the state.
    lock = "('x' || left(encode(sha256('changes'), 'hex'), 16))::bit(64)::bigint"
    session = subprocess.Popen(
        [program("psql"), "-XqAt", url], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )
    with session:
        hold = f"BEGIN; SELECT pg_advisory_xact_lock({lock}); UPDATE tenantry.meta SET value = value; SELECT 'held';"
        print(hold, file=session.stdin, flush=True)
        assert "held\n" in iter(session.stdout.readline, "")
        first.process.send_signal(signal.SIGSTOP)
        with ThreadPoolExecutor(1) as pool:
            change = pool.submit(east.token, "--tenant", "acme")
            wait_until(lambda: postgres.sql("SELECT count(*) FROM pg_locks WHERE NOT granted", url) != "0")
            tenantry("enroll", "--dir", world.dir / "a1", "--agent", "a1", "--token", token)
            tenantry("refresh", "--dir", world.dir / "a1", "--rekey")
            assert not change.done()
            session.stdin.close()
            assert change.result()


def test_globals_work_alike(world, postgres):
    hub = Global(world.dir / "g1", "g1", "--store", postgres.database())
    servers, east, west = replicate(world, hub, 2), world.region("east"), world.region("west")
    for region in east, west:
        hub.admit(region, "acme")
    wait_until(lambda: scope(west, "east"))
    broker = west.enroll("_broker")
    for server in servers:
        server.kill()
        node = east.enroll("acme")
        assert judgement(broker, node) == "allowed"
        east.revoke(node)
        wait_until(lambda node=node: broker.refresh() or judgement(broker, node) == "revocation")
        server.start()


def test_a_server_says_when_its_database_is_down_and_comes_back_with_it(world):
    database = world.own(Postgres()).start()
    east = world.region("east", "--store", database.database())
    node = east.enroll("acme")
    database.crash()
    for said in refusal("refresh", "--dir", node.dir, "--renew"), refusal("list", "--dir", east.dir):
        assert f"cannot reach the PostgreSQL database at 127.0.0.1:{database.port}" in said and PASSWORD not in said
    wait_until(lambda: request(east.url + "/healthz")[0] == 503)
    database.start()
    node.refresh("--renew")
    wait_until(lambda: request(east.url + "/healthz")[0] == 200)
    assert PASSWORD not in east.log()


def test_a_database_that_cannot_be_used_is_named_without_its_password(world, postgres):
    url, stranger, plain = postgres.database(), Ca(world.dir / "stranger"), world.own(Postgres(tls=False)).start()
    base = url.partition("?")[0]
    cases = {
        url.replace(str(postgres.port), str(free_port())): "cannot reach the PostgreSQL database at 127.0.0.1",
        url.replace(PASSWORD, PASSWORD + "x"): "password authentication failed",
        url.replace(PASSWORD, f"a@{PASSWORD}").replace(
            f"127.0.0.1:{postgres.port}", "127.0.0.1:x"
        ): "URL cannot be read",
        url.replace("/test_", "/none_"): "does not exist",
        url.replace(str(postgres.ca.pem), str(stranger.pem)): "the server's certificate was refused",
        url.replace("127.0.0.1", "localhost"): "certificate not valid for name",
        base + "?sslmode=verify-full": "the server's certificate was refused",
        base + "?sslmode=disable": "no pg_hba.conf entry",
        base + "?sslmode=on": "unknown sslmode",
        base + "?colour=red": "URL cannot be read",
        plain.url(): "does not support TLS",
        url.replace("postgres://", "mysql://"): "does not start with postgres://",
    }
    for bad, cause in cases.items():
        done = init(world.dir / "east", bad)
        assert done.returncode == 1 and cause in done.stderr and PASSWORD not in done.stderr, (bad, done.stderr)
        assert not (world.dir / "east").exists()
    assert PASSWORD not in attempt("region", "init", "--dir", world.dir / "east", url).stderr

    # On loopback, TLS is used where the server has it.
    assert init(world.dir / "plain", plain.url().partition("?")[0]).returncode == 0
    assert init(world.dir / "east", base.replace(f":{PASSWORD}", ""), env={"PGPASSWORD": PASSWORD}).returncode == 0
    assert "already holds a service" in init(world.dir / "west", url).stderr
    assert not any(PASSWORD.encode() in file.read_bytes() for file in (world.dir / "east").iterdir())
