"""Keys under a passphrase or in a PKCS#11 token, and moving a running region."""

import base64
import json
import sqlite3
import subprocess
import threading

import pytest
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from harness.hsm import MODULE, PIN
from harness.operator import attempt, judgement, refusal, status, watch
from harness.postgres import PASSWORD
from harness.processes import TENANTRY, free_port, tenantry, wait_until
from harness.trust import Region

PASSPHRASE = "correct horse bättery"


@pytest.fixture
def passphrase(tmp_path):
    (tmp_path / "passphrase").write_text(PASSPHRASE + "\n")
    return tmp_path / "passphrase"


def secrets_of(region):
    """Every form in which a region that keeps its keys in the clear might have them on disk."""
    with sqlite3.connect(region.dir / "authority.db") as store:
        state = json.loads(store.execute("SELECT value FROM meta WHERE name = 'state'").fetchone()[0])
        seeds = [seed for (seed,) in store.execute("SELECT seed FROM group_keys")]
    store.close()
    pems = [state["key"], *(ca["stage"]["keyed"]["key"] for ca in state["cas"] if "keyed" in ca["stage"])]
    raw = seeds + [load_pem_private_key(it.encode(), None).private_numbers().private_value.to_bytes(32) for it in pems]
    assert seeds and len(pems) > 1
    encoded = [form(it) for it in raw for form in (lambda it: it.hex().encode(), lambda it: base64.b64encode(it)[:40])]
    return [b"PRIVATE KEY", *(pem.splitlines()[2].encode() for pem in pems), *raw, *encoded]


def leaks(secrets, *paths):
    files = [file for path in paths for file in (path.iterdir() if path.is_dir() else [path])]
    return [file.name for file in files if any(secret in file.read_bytes() for secret in secrets)]


def piped(body, *arguments):
    return subprocess.run([TENANTRY, *map(str, arguments)], input=body, capture_output=True, check=True).stdout


@pytest.mark.parametrize("steps", ["passphrase", "token", "postgres", "passphrase postgres token", "token postgres"])
def test_a_running_region_moves_and_no_node_notices(world, postgres, hsm, passphrase, steps):
    east = world.region()
    east.apply({"acme": "[groups.workers]"}, wait=False)
    broker, member, gone = east.enroll("_broker"), east.enroll("acme", groups=["workers"]), east.enroll("acme")
    sealed = piped(b"job", "seal", "--dir", member.dir, "--dest", "jobs", "--to-group", "workers", "-")
    spent, standing = east.token("--tenant", "acme"), east.token("--tenant", "acme", "--uses", "unlimited")
    tenantry("enroll", "--dir", world.dir / "first", "--agent", "first", "--token", spent)
    east.revoke(gone)
    east.run("rotate")
    watcher, secrets, before, url = watch(world, broker), secrets_of(east), status(east.dir), postgres.database()
    assert leaks(secrets, east.dir)

    outcomes, done = [], threading.Event()

    def enrol():
        while not done.is_set():
            name = f"busy{len(outcomes)}"
            outcomes.append(attempt("enroll", "--dir", world.dir / name, "--agent", name, "--token", standing).stderr)

    load = threading.Thread(target=enrol)
    load.start()
    flags = {
        "passphrase": ["--passphrase-file", passphrase],
        "token": ["--keys", hsm.uri],
        "postgres": ["--store", url],
    }
    try:
        for step in steps.split():
            moved = attempt("region", "move", "--dir", east.dir, *flags[step])
            assert moved.returncode == 0 and ("earlier backups" in moved.stderr) == (step != "postgres"), moved
            count = len(outcomes)
            wait_until(lambda count=count: len(outcomes) > count + 2)
    finally:
        done.set()
        load.join()
    assert not any(outcomes) and "WARN" not in watcher.log()
    assert not leaks(secrets, east.dir)
    assert "postgres" not in steps or not any(secret in postgres.dump(url) for secret in secrets)
    after = status(east.dir)
    assert (after["key"], after["cas"], after["healthy"]) == (before["key"], before["cas"], True)
    assert tenantry("list", "--dir", east.dir).count("|busy") == len(outcomes)
    if "token" in steps:
        assert [access for _, access in hsm.secrets() if "extractable" in access or "sensitive" not in access] == []
        assert len(hsm.secrets()) == 4 and not (east.dir / "store.key").exists()

    for _ in "running", "restarted":
        member.refresh("--renew")
        joiner = east.enroll("acme", groups=["workers"])
        assert piped(sealed, "unseal", "--dir", joiner.dir, "--dest", "jobs", "-") == b"job"
        assert "revoked" in refusal("refresh", "--dir", gone.dir, "--renew")
        assert "spent" in refusal("enroll", "--dir", world.dir / "second", "--agent", "second", "--token", spent)
        east.revoke(joiner)
        wait_until(lambda joiner=joiner: judgement(broker, joiner) == "revocation")
        east.kill()
        east.start()


def test_a_failed_move_leaves_the_region_as_it_was(world, postgres, hsm):
    east = world.region()
    node, taken, read_only = east.enroll("acme", groups=["workers"]), postgres.database(), postgres.database()
    Region(world.dir / "west", "west", "--store", taken)
    postgres.sql(f"CREATE ROLE guest LOGIN PASSWORD '{PASSWORD}'")
    (world.dir / "wrong-pin").write_text("wrong-s3cret")
    (world.dir / "empty").write_text("\n")
    cases = [
        ("--store", taken, "already holds a service"),
        ("--store", read_only.replace("//tenantry:", "//guest:"), "permission denied"),
        ("--store", taken.replace(str(postgres.port), str(free_port())), "cannot reach"),
        ("--keys", hsm.uri.replace(str(hsm.pin_file), str(world.dir / "wrong-pin")), "refused the PIN"),
        ("--keys", hsm.uri.replace("region%20keys", "absent"), "no PKCS#11 token matches pkcs11:token=absent"),
        ("--keys", hsm.uri.replace(MODULE, "/none.so"), "cannot load the PKCS#11 module /none.so"),
        ("--keys", f"{hsm.uri}&pin-value={PIN}", "holds the PIN"),
        ("--keys", hsm.uri.partition("&")[0], "names no PIN"),
        ("--passphrase-file", world.dir / "empty", "is empty"),
        ("--passphrase-file", world.dir / "absent", "No such file"),
    ]
    secrets, files = secrets_of(east), sorted(east.dir.iterdir())
    for flag, value, cause in cases:
        said = refusal("region", "move", "--dir", east.dir, flag, value)
        assert cause in said and "s3cret" not in said, said
        assert (secrets_of(east), sorted(east.dir.iterdir())) == (secrets, files)
    node.refresh("--renew")
    assert hsm.secrets() == []
    east.run("move", "--store", read_only)


def test_a_passphrase_opens_the_keys_as_users_save_it(world, passphrase):
    east = world.region("east", "--passphrase-file", passphrase)
    node, other = east.enroll("acme"), world.dir / "other"
    east.run("backup", world.dir / "backup")
    assert not leaks([b"PRIVATE KEY", PASSPHRASE.encode()], east.dir, world.dir / "backup")
    east.stop()
    passphrase.unlink()
    assert "no passphrase" in refusal("region", "serve", "--dir", east.dir)
    assert str(node) in tenantry("list", "--dir", east.dir)

    environment = {"TENANTRY_PASSPHRASE_FILE": str(other)}
    other.write_text("wrong s3cret")
    restore = ["region", "restore", "--dir", world.dir / "restored", world.dir / "backup"]
    for command in ["region", "serve", "--dir", east.dir], ["region", "rotate", "--dir", east.dir], restore:
        said = refusal(*command, env=environment)
        assert f"the passphrase in {other} is wrong" in said and "s3cret" not in said
    for saved in PASSPHRASE, f"\ufeff{PASSPHRASE}\r\n\r\n":
        other.write_bytes(saved.encode())
        assert attempt("token", "create", "--dir", east.dir, "--tenant", "acme", env=environment).returncode == 0
    tenantry(*restore, "--passphrase-file", other)
    tenantry("region", "resume", "--dir", world.dir / "restored", "--without-record")


def test_a_token_makes_the_keys_and_destroys_those_that_retire(world, hsm):
    east = world.region("east", "--keys", hsm.uri)
    node, broker = east.enroll("acme"), east.enroll("_broker")
    east.run("backup", world.dir / "backup")
    east.run("rotate", "--now")
    for identity in node, broker:
        identity.refresh()
    assert judgement(broker, node) == "allowed"
    assert [label for label, _ in hsm.secrets()] == [
        "tenantry CA east",
        "tenantry region east",
        "tenantry wrapping key",
    ]
    assert all({"never extractable", "local"} <= access for _, access in hsm.secrets())
    assert not leaks([b"PRIVATE KEY", PIN.encode()], east.dir, world.dir / "backup")
    for flags in ["--passphrase-file", hsm.pin_file], ["--keys", hsm.add_token("second")]:
        assert "cannot leave it" in refusal("region", "move", "--dir", east.dir, *flags)

    # The PIN moves to another file, and then the disk is lost. The backup names a CA whose key is gone.
    east.stop()
    moved = hsm.pin_file.rename(world.dir / "pin")
    assert "no PIN for the token" in refusal("region", "serve", "--dir", east.dir)
    east.run("move", "--keys", hsm.uri.replace(str(hsm.pin_file), str(moved)))
    east.start()
    node.refresh("--renew")
    east.stop()
    hsm.pin_file.write_text(PIN)
    east.dir = world.dir / "restored"
    east.run("restore", world.dir / "backup")
    east.start().run("resume", "--from", broker.dir)
    for identity in node, broker:
        identity.refresh("--renew")
    assert judgement(broker, node) == "allowed"

    east.stop()
    hsm.pin_file.write_text("wrong-s3cret")
    said = refusal("region", "serve", "--dir", east.dir)
    assert "refused the PIN" in said and "s3cret" not in said
    hsm.pin_file.write_text(PIN)
    (hsm.dir / "tokens").rename(hsm.dir / "unplugged")
    (hsm.dir / "tokens").mkdir()
    assert "no PKCS#11 token matches" in refusal("region", "serve", "--dir", east.dir)
