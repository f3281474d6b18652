"""Commands keep the owners, modes and links of the files that they write, and outlive signals and closed pipes."""

import json
import os
import shutil
import signal
import stat
import struct
import subprocess
import tempfile
from pathlib import Path

import pytest

from harness.operator import attempt, refusal, request, watch
from harness.processes import PATIENCE, TENANTRY, tenantry, wait_until

APP, GROUP, OTHER = 54321, 54322, 54323
ACL = "system.posix_acl_access"
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as several users")


def access(path):
    found = path.stat()
    return found.st_uid, found.st_gid, stat.S_IMODE(found.st_mode)


def accesses(directory):
    return {path.name: access(path) for path in directory.iterdir()}


def give(directory, owner=APP, group=GROUP):
    for path in (directory, *directory.iterdir()):
        os.chown(path, owner, group, follow_symlinks=False)


def as_app(*arguments):
    """Runs the CLI as the application's user, through a descriptor, since that user may not reach the checkout."""
    with open(TENANTRY, "rb") as program:
        options = {"executable": f"/proc/self/fd/{program.fileno()}", "pass_fds": [program.fileno()], "cwd": "/"}
        return attempt(*arguments, user=APP, group=GROUP, extra_groups=[], **options)


@pytest.fixture
def home(east):
    """An identity directory in a place that every user can reach."""
    with tempfile.TemporaryDirectory() as parent:
        os.chmod(parent, 0o755)
        yield Path(shutil.move(east.enroll("acme").dir, Path(parent) / "id"))


def export(home, out, run=attempt, **options):
    return run("export", "--dir", home, "--out", out, "--password", "changeit", **options)


@needs_root
def test_root_leaves_an_applications_directory_usable(east, home):
    (home / "key.pem").chmod(0o640)
    give(home)
    before, key = accesses(home), (home / "key.pem").read_text()
    for name in (".lock", "bundle.json", "ca.pem"):
        (home / name).unlink()
    replace = ["enroll", "--replace", "--agent", "again", "--token", east.token("--tenant", "acme")]
    for command in (["refresh", "--rekey"], ["refresh", "--renew"], replace):
        assert attempt(*command, "--dir", home, umask=0o077).returncode == 0
        assert accesses(home) == before | {"retired-keys.json": (APP, GROUP, 0o640)}, command
    assert (home / "key.pem").read_text() != key
    assert as_app("refresh", "--dir", home, "--rekey").returncode == 0


@needs_root
def test_root_enrols_into_a_directory_that_was_made_for_the_application(east, home):
    empty = home.with_name("empty")
    empty.mkdir()
    give(empty)
    tenantry("enroll", "--dir", empty, "--agent", "a1", "--token", east.token("--tenant", "acme"))
    assert {it[:2] for it in accesses(empty).values()} == {(APP, GROUP)}
    assert access(empty / "key.pem")[2] == 0o600
    assert as_app("refresh", "--dir", empty, "--renew").returncode == 0


@needs_root
def test_an_application_that_reads_by_group_or_access_list_still_can(home):
    anyone = 0xFFFFFFFF
    entries = [(1, 6, anyone), (2, 4, APP), (4, 0, anyone), (16, 4, anyone), (32, 0, anyone)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *entry) for entry in entries)
    home.chmod(0o755)
    login = ["login", "--dir", home, "--audience", "mq"]
    assert "Permission denied" in as_app(*login).stderr

    os.chown(home / "key.pem", 0, GROUP)
    (home / "key.pem").chmod(0o640)
    assert attempt("refresh", "--dir", home, "--rekey", umask=0o077).returncode == 0
    assert as_app(*login).returncode == 0

    (home / "retired-keys.json").unlink()
    os.chown(home / "key.pem", 0, 0)
    os.setxattr(home / "key.pem", ACL, acl)
    tenantry("refresh", "--dir", home, "--rekey")
    assert os.getxattr(home / "key.pem", ACL) == acl and as_app(*login).returncode == 0

    home.chmod(0o700)
    said = as_app(*login).stderr
    assert "Permission denied" in said and "enroll" not in said


@needs_root
def test_a_group_that_cannot_be_kept_passes_its_rights_to_no_other(home):
    give(home, APP, OTHER)
    (home / "key.pem").chmod(0o640)
    assert as_app("refresh", "--dir", home, "--rekey").returncode == 0
    assert (access(home / "key.pem"), access(home / "cert.pem")) == ((APP, GROUP, 0o600), (APP, GROUP, 0o644))


@needs_root
def test_an_export_goes_to_the_owner_of_the_key_and_keeps_what_it_is_given(home):
    elsewhere = home.with_name("elsewhere")
    elsewhere.mkdir()
    give(elsewhere, OTHER, OTHER)
    give(home)
    out = elsewhere / "a1.p12"
    assert export(home, out).returncode == 0 and access(out) == (APP, GROUP, 0o600)
    os.chown(out, OTHER, GROUP)
    out.chmod(0o440)
    assert export(home, out).returncode == 0 and access(out) == (OTHER, GROUP, 0o440)


def test_links_stay_in_place_and_modes_outlast_the_umask(home):
    vault = home.with_name("vault")
    vault.mkdir()
    (home / "key.pem").rename(vault / "a1.key")
    for name in ("key", "p12"):
        (home / ("key.pem" if name == "key" else "a1.p12")).symlink_to(f"../vault/a1.{name}")
    (home / "cert.pem").chmod(0o664)
    key = (vault / "a1.key").read_text()
    assert attempt("refresh", "--dir", home, "--rekey", umask=0o077).returncode == 0
    assert export(home, home / "a1.p12", umask=0).returncode == 0
    assert (home / "key.pem").is_symlink() and (home / "a1.p12").is_symlink()
    assert (vault / "a1.key").read_text() != key and access(home / "cert.pem")[2] == 0o664
    assert {name: it[2] for name, it in accesses(vault).items()} == {"a1.key": 0o600, "a1.p12": 0o600}
    assert "is not PKCS#12" in export(home, vault).stderr


@needs_root
@pytest.mark.parametrize("name", ["key.pem", ".lock"])
def test_root_follows_an_applications_link_only_to_that_applications_files(home, name):
    vault = home.with_name("vault")
    vault.mkdir()
    (home / name).rename(vault / name)
    (home / name).symlink_to(vault / name)
    give(home)
    before = [(home / it).read_text() for it in ("key.pem", "cert.pem")]
    refusal("refresh", "--dir", home, "--rekey")
    assert [(home / it).read_text() for it in ("key.pem", "cert.pem")] == before
    give(vault)
    tenantry("refresh", "--dir", home, "--rekey")
    assert (home / name).is_symlink() and (home / "key.pem").read_text() != before[0]


def test_a_watcher_refreshes_on_sighup_and_goes_on_without_its_region(world, east):
    watcher = watch(world, east.enroll("acme", "a1"))
    for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP):
        watcher.process.send_signal(number)
    watcher.wait_for_log("refreshed on SIGHUP: acme|east|a1 holds until")
    east.kill()
    watcher.process.send_signal(signal.SIGHUP)
    watcher.wait_for_log("cannot refresh on SIGHUP: cannot reach")
    watcher.stop()
    assert watcher.process.returncode == 0


def test_no_command_panics_when_its_reader_has_left(east, tmp_path):
    node, sealed, log = east.enroll("acme"), tmp_path / "sealed", tmp_path / "audit.jsonl"
    message = ["--dir", node.dir, "--dest", "T.acme.x"]
    seal = [TENANTRY, "seal", *message, "--to", node.dir / "cert.pem", "-"]
    sealed.write_bytes(subprocess.run(seal, input=b"body", capture_output=True, check=True).stdout)
    log.write_text((east.dir / "audit.jsonl").read_text() + "torn")
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as closed:
        for arguments, code in [
            (["--help"], 0),
            (["completions", "bash"], 0),
            (["refresh", "--dir", node.dir], 0),
            (["audit", "summarize", log], 0),
            (["refresh", "--dir", tmp_path / "missing"], 1),
            (["unseal", *message, sealed], 1),
        ]:
            done = subprocess.run([TENANTRY, *arguments], stdout=closed, stderr=closed, timeout=PATIENCE)
            assert done.returncode == code, arguments
        done = subprocess.run([TENANTRY, "unseal", *message, sealed], stdout=subprocess.PIPE, stderr=closed)
        assert (done.returncode, done.stdout) == (0, b"body")


@pytest.mark.parametrize("method", ["create", "nocreate", "copytruncate"])
def test_the_audit_log_follows_logrotate_with_no_signal(east, tmp_path, method):
    log, config = east.dir / "audit.jsonl", tmp_path / "logrotate.conf"
    config.write_text(f'"{log}" {{\n rotate 3\n {method}\n}}\n')
    config.chmod(0o644)
    east.dir.chmod(0o700)
    log.chmod(0o604)
    east.enroll("acme", "before")
    logrotate = shutil.which("logrotate", path=f"{os.environ['PATH']}:/usr/sbin")
    subprocess.run([logrotate, "--force", "--state", tmp_path / "state", config], check=True)
    request(f"{east.url}/v1/renew", "POST", "nonsense")
    wait_until(lambda: log.exists() and '"refused"' in log.read_text())
    assert [json.loads(line)["event"] for line in log.read_text().splitlines()] == ["refused"]
    assert "acme|east|before" in log.with_name("audit.jsonl.1").read_text()
    assert access(log)[2] == 0o604
