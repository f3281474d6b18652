"""`tenantry refresh` keeps exported key stores fresh, and tells their users."""

import json
import shlex
import stat

from cryptography.hazmat.primitives.serialization import pkcs12

from harness.operator import attempt
from harness.processes import TENANTRY, Server, wait_until


def export(identity, out, password="changeit", **options):
    done = attempt("export", "--dir", identity.dir, "--out", out, "--password", password, **options)
    assert done.returncode == 0, done
    return done.stderr


def held(store, password="changeit"):
    """The leaf in a key store, and the number of CAs."""
    key, leaf, cas = pkcs12.load_key_and_certificates(store.read_bytes(), password.encode())
    assert key.public_key() == leaf.public_key()
    return leaf, len(cas)


def test_a_watcher_rewrites_each_export_and_then_runs_the_command(world, east):
    identity, first, second = east.enroll("acme"), world.dir / "first é.p12", world.dir / "second.p12"
    export(identity, first.name, cwd=world.dir)
    seen = world.dir / "seen.p12"
    copy = f"cp {shlex.quote(str(first))} {seen}.new && mv {seen}.new {seen}; exit 3"
    watcher = world.own(Server(world.dir / "watcher"))
    watcher.spawn([TENANTRY, "refresh", "--dir", identity.dir, "--watch", "--exec", copy], "keeping").ready()
    export(identity, second, "other secret")
    second.chmod(0o640)
    assert not seen.exists()

    identity.refresh("--rekey")
    wait_until(lambda: seen.exists() and held(seen) == (identity.leaf(), 1))
    assert held(second, "other secret") == (identity.leaf(), 1) and stat.S_IMODE(second.stat().st_mode) == 0o640
    watcher.wait_for_log("the --exec command failed (exit status: 3)")

    # Nothing but the watcher touches the directory from here on.
    east.run("rotate")
    wait_until(lambda: held(seen)[1] == 2)
    assert "changeit" not in watcher.log() and stat.S_IMODE((identity.dir / "exports.json").stat().st_mode) == 0o600


def test_a_file_that_was_deleted_or_replaced_is_left_alone(world, east):
    identity, other = east.enroll("acme"), east.enroll("globex")
    kept, deleted, taken, text = (world.dir / f"{name}.p12" for name in ("kept", "deleted", "taken", "text"))
    for out in (deleted, taken, text, kept):
        export(identity, out)
    deleted.unlink()
    export(other, taken)
    text.write_text("precious")
    done = attempt("refresh", "--dir", identity.dir, "--renew")
    assert done.returncode == 0 and f"{taken} is no longer" in done.stderr and f"{text} is no longer" in done.stderr
    assert (held(kept)[0], held(taken)[0]) == (identity.leaf(), other.leaf())
    assert text.read_text() == "precious" and not deleted.exists()


def test_a_list_that_cannot_be_read_is_named_and_stops_neither_command(world, east):
    identity, out = east.enroll("acme"), world.dir / "a1.p12"
    for contents, advice in (("{", "delete it"), (json.dumps({"version": 2, "exports": 7}), "upgrade Tenantry")):
        (identity.dir / "exports.json").write_text(contents)
        assert advice in export(identity, out) and held(out)[0] == identity.leaf()
        done = attempt("refresh", "--dir", identity.dir)
        assert done.returncode == 0 and advice in done.stderr
    assert attempt("refresh", "--dir", identity.dir, "--exec", "true").returncode == 2
