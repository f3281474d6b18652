"""The limits of docs/identity.md: the largest input works, and a far larger one is refused in little memory."""

import contextlib
import http.client
import json
import os
import re
import resource
import shutil
import socket
import sqlite3
import ssl
import time
from pathlib import Path

import jwt
import pytest
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from harness.operator import attempt, judgement, refusal, scope, status
from harness.processes import PATIENCE, TENANTRY, tenantry, wait_until
from harness.signing import jose_sign, sha256
from harness.store import edit
from harness.trust import Identity, tls_context

KIB, MIB, HUGE = 1 << 10, 1 << 20, 64 << 30


def little_memory():
    resource.setrlimit(resource.RLIMIT_DATA, (256 * MIB, 256 * MIB))


def pad(file, size):
    file.write_bytes(file.read_bytes().ljust(size))


def test_the_longest_names_hosts_and_url_work_together(world):
    region, tenant, agent = "r" * 63, "t" * 63, "a" * 63
    east = world.region(region)
    assert str(east.enroll(tenant, agent)) == f"{tenant}|{region}|{agent}"
    assert "1 to 63" in attempt("token", "create", "--dir", east.dir, "--tenant", "t" * 100_000).stderr

    hosts = [f"--host={number:061}.{'h' * 63}.{'h' * 63}.{'h' * 63}" for number in range(33)]
    broker = Identity(world.dir / "mq", "_broker", region, agent)
    tenantry("enroll", "--dir", broker.dir, "--agent", agent, "--token", east.token("--broker", *hosts[:32]))
    broker.refresh("--rekey")
    tenantry("sign", "--dir", broker.dir, "--dest", "orders", os.devnull)
    assert "the limit is 32" in refusal("token", "create", "--dir", east.dir, "--broker", *hosts)

    url = f"{east.url}/".ljust(512, "p")
    east.run("set", "--url", url)
    token = east.token("--tenant", "acme")
    tenantry("token", "revoke", "--dir", east.dir, token)
    assert "512 bytes" in attempt("region", "set", "--dir", east.dir, "--url", url + "p").stderr
    assert "1024 bytes" in refusal("enroll", "--dir", world.dir / "a1", "--token", token + "A" * 100_000)


def test_the_files_of_an_identity_directory(east, tmp_path):
    node = east.enroll("acme")
    node.refresh("--rekey")
    limits = {"key.pem": MIB, "cert.pem": MIB, "node.json": MIB, "bundle.json": 64 * MIB, "retired-keys.json": 64 * MIB}
    for name, limit in limits.items():
        copy = shutil.copytree(node.dir, tmp_path / name)
        os.truncate(copy / name, HUGE)
        said = refusal("refresh", "--dir", copy, preexec_fn=little_memory)
        assert f"{name} is past the limit of {limit} bytes" in said and (copy / name).stat().st_size == HUGE
        pad(node.dir / name, MIB)
    node.refresh("--renew")


def test_a_huge_ca_file_is_replaced_unread(east):
    node = east.enroll("acme")
    os.truncate(node.dir / "ca.pem", 512 * MIB)
    east.run("rotate")
    pid = os.posix_spawn(TENANTRY, [TENANTRY, "refresh", "--dir", node.dir], os.environ)
    _, code, usage = os.wait4(pid, 0)
    assert code == 0 and usage.ru_maxrss * KIB < 400 * MIB
    assert (node.dir / "ca.pem").read_text().count("BEGIN CERTIFICATE") == 2


def test_the_files_that_commands_read(east, tmp_path):
    node, file = east.enroll("acme"), tmp_path / "file"
    message = ["--dir", node.dir, "--dest", "T.acme.x"]
    pem, signature = (node.dir / "cert.pem").read_text(), tenantry("sign", *message, os.devnull)
    root, key = tmp_path / "root", status(east.dir)["public_key"]
    tenantry("root", "init", "--dir", root)
    endorsement = tenantry("root", "certify", "--dir", root, "--region", "east", "--key", key, "--tenants", "acme")
    for command, text, limit in [
        (["enroll", "--dir", tmp_path / "a1", "--agent", "a1", "--token-file"], east.token("--tenant", "acme"), MIB),
        (["explain", "--dir", node.dir, "read", "T.acme.x", "--cert"], pem, MIB),
        (["export", "--dir", node.dir, "--out", tmp_path / "p12", "--password-file"], "secret", MIB),
        (["region", "set", "--dir", east.dir, "--endorsement"], endorsement, MIB),
        (["verify", *message, os.devnull, "--signature-file"], signature, 16 * KIB),
        (["audit", "summarize"], (east.dir / "audit.jsonl").read_text(), 256 * KIB),
    ]:
        file.write_text(text.ljust(limit, "\n"))
        tenantry(*command, file)
        assert f"past the limit of {limit} bytes" in refusal(*command, "/dev/zero", preexec_fn=little_memory)


@pytest.mark.parametrize("piece", ["-----BEGIN ", "-----BEGIN A-----", "-----BEGIN A-----\n-----END ", "-", "a:\n"])
def test_a_pem_file_of_unfinished_blocks_is_refused_in_time(tmp_path, piece):
    (tmp_path / "cert.pem").write_text(piece * (MIB // len(piece)))
    assert "cert.pem" in refusal("refresh", "--dir", tmp_path, preexec_fn=little_memory)


def test_the_head_and_the_body_of_a_request(east):
    node, address = east.enroll("acme"), ("127.0.0.1", int(east.url.rpartition(":")[2]))
    context = tls_context(None, node.dir / "ca.pem")

    def answer(header, body=b"", endless=b""):
        """The status, or None if the service hung up on a client that never stopped to read."""
        with context.wrap_socket(socket.create_connection(address, PATIENCE), server_hostname=address[0]) as tls:
            try:
                tls.sendall(b"POST /v1/hello HTTP/1.1\r\n" + header + body)
                for _ in range(4096 if endless else 0):
                    tls.sendall(endless)
            except (ConnectionError, ssl.SSLError):
                return None
            return int(tls.recv(4096).split()[1])

    def chunk(data):
        return b"%x\r\n%s\r\n" % (len(data), data)

    hello, chunked = b'{"nonce": "n"}'.ljust(64 * KIB), b"Transfer-Encoding: chunked\r\n\r\n"
    assert answer(b"X: %s\r\nContent-Length: 65536\r\n\r\n" % (b"x" * 63 * KIB), hello) == 200
    assert answer(chunked, chunk(hello) + chunk(b"")) == 200
    assert answer(chunked, chunk(hello + b" ") + chunk(b"")) == 413
    assert answer(b"Content-Length: %d\r\n\r\n" % HUGE) == 413
    assert answer(b"X: x\r\n" * 200 + b"\r\n") == 431
    assert answer(b"X: ", endless=b"x" * 64 * KIB) is None
    assert answer(chunked, endless=chunk(hello)) is None
    peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{east.process.pid}/status").read_text())
    assert int(peak[1]) * KIB < 128 * MIB
    node.refresh("--renew")


def upload(service, route, statement, body, length=None):
    """The status. With a `length`, that is declared and nothing is sent."""
    context = ssl.create_default_context()
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    connection = http.client.HTTPSConnection(service.url.partition("//")[2], timeout=PATIENCE, context=context)
    with contextlib.closing(connection):
        headers = {"Authorization": f"Tenantry {statement}", "Content-Length": length or len(body)}
        connection.request("POST", route, None if length else body, headers)
        return connection.getresponse().status


def test_a_record_that_a_node_uploads(east):
    node = east.enroll("acme")
    poll = jose_sign(node.dir, "tenantry-poll", wait=0, since=0, sequence=0)
    record = json.loads((node.dir / "bundle.json").read_text())["own_record"].ljust(4 * MIB)
    assert [upload(east, "/v1/record", poll, record, it) for it in (None, 4 * MIB + 1, HUGE)] == [200, 413, 413]


@pytest.mark.parametrize("kind, limit", [("region", 8 * MIB), ("global_", 64 * MIB)])
def test_what_a_service_offers_to_a_global(world, kind, limit):
    hub, member = world.global_("g1"), getattr(world, kind)("member")
    hub.admit(member, "acme")
    with contextlib.closing(sqlite3.connect(member.dir / "authority.db")) as store:
        pem = json.loads(store.execute("SELECT value FROM meta WHERE name = 'state'").fetchone()[0])["key"]
    key = load_pem_private_key(pem.encode(), None)
    offer = {"since": 0, "wait": 0, "misses": [], "records": {"globals": [], "regions": []}, "leave": False}
    body = json.dumps(offer).encode().ljust(limit)
    claims = {"iat": int(time.time()), "aud": status(hub.dir)["key"], "role": member.kind, "name": member.name}
    header = {"typ": "tenantry-service", "jwk": jwt.algorithms.ECAlgorithm.to_jwk(key.public_key(), as_dict=True)}
    caller = jwt.encode({**claims, "sha256": sha256(body).hex()}, key, "ES256", header)
    assert [upload(hub, "/v1/sync", caller, body, it) for it in (None, limit + 1, HUGE)] == [200, 413, 413]


def test_the_tenants_of_an_endorsement(east, tmp_path):
    root, file = tmp_path / "root", tmp_path / "endorsement"
    tenantry("root", "init", "--dir", root)
    certify = ["root", "certify", "--dir", root, "--region", "east", "--key", status(east.dir)["public_key"]]
    tenants = [f"t{number:06}" for number in range(15_000)]
    file.write_text(tenantry(*certify, "--tenants", ",".join(tenants[:1400])))
    east.run("set", "--endorsement", file)
    assert "the limit is 16384" in refusal(*certify, "--tenants", ",".join(tenants))


def test_the_longest_times(world):
    flags = ["--leaf-ttl", "--grace", "--ca-ttl", "--ca-overlap", "--max-message-age"]
    east = world.region("east", *(f"{flag}=36525d" for flag in flags))
    node = east.enroll("acme")
    node.refresh("--rekey")
    east.revoke(node)
    east.token("--tenant", "acme", "--ttl=36525d")
    for flag in flags:
        assert "100 years" in refusal("region", "set", "--dir", east.dir, f"{flag}={(1 << 64) - 1}s")
    assert "100 years" in refusal("token", "create", "--dir", east.dir, "--tenant", "acme", f"--ttl={(1 << 64) - 1}s")
    assert "between 2 s" in refusal("region", "set", "--dir", east.dir, "--leaf-ttl=1s")


def test_a_region_whose_record_does_not_fit_an_update_is_named_in_the_log(world):
    hub, east, west, south = world.global_("g1"), *map(world.region, ["east", "west", "south"])
    for region in east, west, south:
        hub.admit(region, "acme")
    wait_until(lambda: scope(east, "west") and scope(east, "south"))
    token, others = east.token("--broker", "--host", "127.0.0.1"), [west.enroll("acme"), south.enroll("acme")]
    east.enroll("globex")
    assert "stop trusting" not in east.log()
    hub.stop()
    east.stop()

    # One stored record stands for the nine full ones that it takes.
    with edit(east, "mesh") as store:
        entry = json.loads(store.execute("SELECT entry FROM mesh WHERE id = 'region/west'").fetchone()[0])
        entry["region"][1]["record"]["signed"] = "x" * 32 * MIB
        store.execute("UPDATE mesh SET entry = ? WHERE id = 'region/west'", [json.dumps(entry)])
    east.start()
    broker = Identity(world.dir / "mq", "_broker", "east", "mq")
    tenantry("enroll", "--dir", broker.dir, "--agent", "mq", "--token", token)
    assert [judgement(broker, it) for it in others] == ["chain", "allowed"]
    assert "stop trusting the largest: region 'west' and 0 more" in east.log()
