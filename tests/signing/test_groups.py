"""Sealing to a group from the commands, Python and C. The region's own tests cover the keys' whole life."""

import os
import stat
import subprocess
import sys

import pytest
import tenantry

from harness.processes import PATIENCE, TENANTRY, wait_until
from harness.signing import compile_c, run

DEST = "jobs"


@pytest.mark.parametrize("program", [[TENANTRY], [sys.executable, "-m", "tenantry"]], ids=["binary", "python"])
def test_the_command_seals_for_a_replica_that_enrols_later(east, program):
    def command(name, who, *arguments, stdin, status=0):
        line = [*program, name, "--dir", who.dir, "--dest", DEST, *arguments, "-"]
        done = subprocess.run(line, input=stdin, capture_output=True, timeout=PATIENCE)
        assert done.returncode == status, done.stderr
        return done.stderr.decode() if status else done.stdout

    sender, first = east.enroll("acme", "a1"), east.enroll("acme", "w1", ["workers"])
    before = command("seal", sender, "--to-group", "workers", stdin=b"job")
    assert command("unseal", first, stdin=before) == b"job"
    assert stat.S_IMODE(os.stat(first.dir / "group-keys.json").st_mode) == 0o600
    assert "did not seal this to" in command("unseal", sender, stdin=before, status=1)

    east.revoke(first)
    after = command("seal", sender, "--to-group", "acme/workers", "--to", "east/a1", stdin=b"job")
    later = east.enroll("acme", "w2", ["workers"])
    assert [command("unseal", who, stdin=it) for who, it in [(later, before), (later, after), (sender, after)]] == [
        b"job"
    ] * 3
    assert "is revoked" in command("unseal", first, stdin=after, status=1)
    assert "'acme/wrokers'" in command("seal", sender, "--to-group", "wrokers", stdin=b"", status=1)
    assert "--to" in command("seal", sender, stdin=b"", status=2)


def test_a_running_sender_changes_keys_when_it_hears_of_a_revocation(east):
    victim, other = (east.enroll("acme", groups=["workers"]) for _ in range(2))
    with tenantry.Node(east.enroll("acme").dir) as sender, tenantry.Node(victim.dir, refresh=False) as gone:
        assert gone.unseal(sender.seal(b"1", DEST, ["group:workers"]), DEST)[0] == b"1"
        signature = gone.sign(b"", DEST)
        east.revoke(victim)

        def has_heard():
            try:
                sender.verify(b"", signature, DEST)
            except tenantry.VerificationError as error:
                return error.kind == "revoked"

        wait_until(has_heard)
        sealed = sender.seal(b"2", DEST, ["group:workers"])
        with pytest.raises(tenantry.VerificationError, match="cannot fetch the group's key.*is revoked"):
            gone.unseal(sealed, DEST)
    with tenantry.Node(other.dir) as member:
        assert member.unseal(sealed, DEST)[0] == b"2"


def test_c_seals_to_a_group_and_a_member_opens_it(tmp_path, east):
    program = compile_c("ffi-c/tests/group.c", tmp_path / "group")
    nodes = [
        east.enroll("acme", "a1"),
        east.enroll("acme", "w1", ["workers"]),
        east.enroll("globex", "w1", ["workers"]),
    ]
    assert run(program, *(node.dir for node in nodes)).split() == ["not_recipient", "job", "not_recipient"]


def test_a_node_that_a_host_enrolled_is_told_that_it_needs_a_region(a1):
    with pytest.raises(tenantry.InvalidArgumentError, match="region service"):
        a1.seal(b"", DEST, ["group:workers"])


@pytest.mark.parametrize(
    ("given", "signed"),
    [
        ("orders", "T.acme.orders"),
        ("/topic/a.b", "/topic/T.acme.a.b"),
        ("queue://T.globex.orders", "queue://T.globex.orders"),
        ("/queue/a, topic://b", "/queue/T.acme.a,topic://T.acme.b"),
        ("orders.", "T.acme.orders.~"),
        ("/temp-queue/answers", "/temp-queue/answers"),
        ("/queue/", "/queue/"),
    ],
)
def test_the_name_that_is_signed_under_plain_names(given, signed):
    assert tenantry.Identity("acme|east|a1").signed_name(given) == signed
