"""The signing commands, which `tenantry` and `python -m tenantry` must both have."""

import os
import subprocess
import sys

import pytest
import tenantry

from harness.processes import PATIENCE, TENANTRY
from harness.signing import jose_sign, run

DEST = "T.acme.orders"
BODY = b"\0order\xff\r\n"
PROGRAMS = {"binary": [TENANTRY], "python": [sys.executable, "-m", "tenantry"]}


@pytest.fixture(params=PROGRAMS)
def program(request):
    return PROGRAMS[request.param]


@pytest.fixture
def command(program, tmp_path):
    def call(name, directory, *arguments, stdin=b"", status=0):
        dest = [] if name in ("login", "enroll", "refresh") else ["--dest", DEST]
        line = [*program, name, "--dir", directory, *dest, *arguments]
        done = subprocess.run(line, input=stdin, capture_output=True, cwd=tmp_path, timeout=PATIENCE)
        assert done.returncode == status and b"Traceback" not in done.stderr, done.stderr
        assert status == 0 or done.stdout == b""
        return done.stderr.decode() if status else done.stdout

    (tmp_path / "my ordér").write_bytes(BODY)
    return call


def test_sign_and_verify(command, tmp_path, a1, a2):
    signature = command("sign", a1.directory, "my ordér").decode()
    assert a2.verify(BODY, signature, DEST) == a1.identity
    assert command("verify", a2.directory, "--signature", signature, "-", stdin=BODY) == b"acme|east|a1\n"
    (tmp_path / "saved").write_text(f"\r\n{signature}\r\n", encoding="utf-8-sig")
    assert command("verify", a2.directory, "--signature-file", "saved", "my ordér") == b"acme|east|a1\n"
    assert "another body" in command("verify", a2.directory, "--signature", signature, "-", stdin=b"x", status=1)
    assert "missing.txt" in command("sign", a1.directory, "missing.txt", status=1)
    assert "--signature" in command("verify", a2.directory, "my ordér", status=2)


def test_max_age(command, a1, a2):
    claims = {"sha256": "47DEQpj8HBSa-_TImW-5JCeuQeRkm5NMpJWZG3hSuFU", "dest": DEST}
    signed_at = a2.verify(b"", a1.sign(b"", DEST), DEST).issued_at - 20
    verify = ["verify", a2.directory, "--signature", jose_sign(a1.directory, "tenantry-msg", iat=signed_at, **claims)]
    assert command(*verify, "--max-age", "600", "-") == b"acme|east|a1\n"
    assert "the limit is 10 s" in command(*verify, "--max-age", "10", "-", status=1)
    command(*verify, "--max-age", "soon", "-", status=2)


def test_enrol_seal_and_unseal(command, tmp_path, east):
    a1, a2, a3 = tmp_path / "a1", east.enroll("acme", "a2").dir, east.enroll("acme", "a3").dir
    command("enroll", a1, "--agent", "a1", "--token", east.token("--tenant", "acme"))
    (tmp_path / "a3.pem").write_text("Subject: a3\n\n" + (a3 / "cert.pem").read_text(), "utf-8-sig")
    # A file with a recipient's name must not take its place.
    (tmp_path / "east" / "a2").write_text((a1 / "cert.pem").read_text())
    for arguments in (["--to", "east/a2", "a3.pem", "my ordér"], ["-", "--to", "acme|east|a2", "--to", "a3.pem"]):
        sealed = command("seal", a1, *arguments, stdin=BODY)
        assert [command("unseal", it, "-", stdin=sealed) for it in (a2, a3)] == [BODY, BODY]
    assert "did not seal this to" in command("unseal", a1, "-", stdin=sealed, status=1)
    assert "not a sealed message" in command("unseal", a2, "my ordér", status=1)
    assert "nobody.pem" in command("seal", a1, "--to", "nobody.pem", "my ordér", status=1)
    assert "to seal" in command("seal", a1, "--to", "east/a2", status=2)

    key = (a2 / "key.pem").read_text()
    command("refresh", a2, "--rekey")
    assert (a2 / "key.pem").read_text() != key and command("unseal", a2, "-", stdin=sealed) == BODY


def test_a_token_file_enrols_once_under_one_name(command, tmp_path, east):
    token = east.token("--tenant", "acme")
    (tmp_path / "token").write_text(f"# for a1\r\n{token}\r\n", "utf-8-sig")
    for _ in range(2):
        assert command("enroll", "a1", "--agent", "a1", "--token-file", "token") == b"acme|east|a1\n"
    assert "already enrolled" in command("enroll", "a1", "--agent", "a2", "--token-file", "token", status=1)
    assert token[60:90] not in command("enroll", "a2", "--agent", "a2", "--token-file", token, status=1)


def test_a_reader_that_has_left_is_reported_once(program, a1):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as closed:
        line = [*program, "login", "--dir", a1.directory, "--audience", "mq"]
        done = subprocess.run(line, stdout=closed, stderr=subprocess.PIPE, text=True, timeout=PATIENCE)
    assert done.returncode == 1 and done.stderr.count("Broken pipe") == 1


def test_a_login_is_new_each_time_and_is_no_signature(command, a1):
    first, second = (command("login", a1.directory, "--audience", DEST).decode() for _ in range(2))
    assert first != second
    with pytest.raises(tenantry.VerificationError, match="tenantry-login"):
        a1.verify(b"", first, DEST)


def test_a_file_is_streamed_and_one_too_large_to_seal_is_refused_unread(program, command, tmp_path, a1):
    def in_little_memory(name, *arguments):
        return ["prlimit", f"--data={64 << 20}", *program, name, "--dir", a1.directory, "--dest", DEST, *arguments]

    large = tmp_path / "my ordér"
    os.truncate(large, 128 << 20)
    signature = run(*in_little_memory("sign", large))
    assert run(*in_little_memory("verify", "--signature", signature, large)) == "acme|east|a1\n"
    os.truncate(large, 2 << 30)
    done = subprocess.run(in_little_memory("seal", "--to", a1.directory / "cert.pem", large), capture_output=True)
    assert done.returncode == 1 and b"past the limit" in done.stderr
