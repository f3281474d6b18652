"""Signing and sealing while a real region renews, rekeys, revokes and goes away."""

import json
import sys

import pytest
import tenantry

from harness.processes import wait_until
from harness.signing import run

DEST = "T.acme.orders"


def test_a_revocation_reaches_a_verifier_that_had_cached_the_signer_and_its_batch(east):
    victim = east.enroll("acme")
    sender, other, receiver = (tenantry.Node(it.dir) for it in (victim, east.enroll("acme"), east.enroll("acme")))
    single, batch = sender.sign(b"x", DEST), sender.sign_batch([b"x", b"y"], DEST)[0]
    lookup = [f"east/{victim.agent}"]

    def refusal(call, *arguments):
        try:
            return call(*arguments) and None
        except tenantry.Error as error:
            return error.kind

    assert receiver.verify(b"x", single, DEST) == receiver.verify(b"x", batch, DEST) == sender.identity
    assert sender.unseal(receiver.seal(b"x", DEST, lookup), DEST)[0] == b"x"
    east.revoke(victim)
    assert wait_until(lambda: refusal(receiver.verify, b"x", single, DEST)) == "revoked"
    assert refusal(receiver.verify, b"x", batch, DEST) == "revoked"
    assert refusal(receiver.seal, b"x", DEST, lookup) is not None
    assert receiver.verify(b"x", other.sign(b"x", DEST), DEST) == other.identity


def test_a_backlog_opens_after_two_rekeys_and_a_restart(east):
    sender, directory, backlog = tenantry.Node(east.enroll("acme").dir), east.enroll("acme", "a2").dir, []
    with tenantry.Node(directory) as receiver:
        keys = set()
        for number in range(3):
            if number:
                receiver.refresh(rekey=True)
            keys.add((directory / "key.pem").read_text())
            backlog.append(sender.seal(b"%d" % number, DEST, [receiver.certificate]))
    assert len(keys) == 3
    east.stop()
    with tenantry.Node(directory) as restarted:
        assert [restarted.unseal(sealed, DEST)[0] for sealed in backlog] == [b"0", b"1", b"2"]


def test_sealing_by_name_reaches_each_replica_of_the_own_tenant_and_outlasts_the_region(tmp_path, east):
    token = tmp_path / "token"
    token.write_text(east.token("--tenant", "acme", "--agent", "worker", "--replicas", "--uses", "2"))
    replicas = [tenantry.Node(tmp_path / name, token_file=token) for name in ("r1", "r2")]
    sender, namesake = tenantry.Node(east.enroll("acme").dir), tenantry.Node(east.enroll("globex", "worker").dir)
    for unknown, words in [("east/nobody", "nobody"), ("west/worker", "certificate of"), (namesake.identity, "globex")]:
        with pytest.raises(tenantry.Error, match=words):
            sender.seal(b"job", DEST, [unknown])
    first = sender.seal(b"job", DEST, ["east/worker"])
    east.stop()
    for sealed in (first, sender.seal(b"job", DEST, [replicas[0].identity])):
        assert [replica.unseal(sealed, DEST)[0] for replica in replicas] == [b"job", b"job"]
    with pytest.raises(tenantry.VerificationError, match="did not seal this to"):
        namesake.unseal(first, DEST)
    with pytest.raises(tenantry.UnavailableError):
        sender.seal(b"job", DEST, ["east/other"])


FORKING = """
import json, os, sys, threading, time, tenantry

node = tenantry.Node(sys.argv[1])
def work():
    signature = node.sign(b"same", "T.acme.x")
    sealed = node.seal(b"same", "T.acme.x", [node.certificate])
    assert node.unseal(sealed, "T.acme.x")[0] == b"same"
    # The message's id, ECDSA's r, HPKE's ephemeral key, and the ciphertext under the content key.
    return [node.verify(b"same", signature, "T.acme.x").message_id, signature[-86:-44], sealed[-165:-100].hex(),
            sealed[-20:].hex()]
def busy():
    while True:
        work()
threading.Thread(target=busy, daemon=True).start()

first, children = node.certificate, []
for _ in range(4):
    children.append(os.fork())
    if not children[-1]:
        break
values = [value for _ in range(5) for value in work()]
if children[-1]:
    node.refresh(renew=True)
# Only a child's own thread can bring it the parent's renewal. Then it asks the region itself.
while node.certificate == first:
    time.sleep(0.01)
node.refresh()
os.write(1, json.dumps(values + work()).encode() + b"\\n")
os._exit(children[-1] and sum(os.waitpid(child, 0)[1] != 0 for child in children))
"""


def test_after_a_fork_parent_and_children_work_and_refresh_and_never_repeat_a_nonce(east):
    lines = run(sys.executable, "-W", "ignore", "-c", FORKING, east.enroll("acme").dir).splitlines()
    values = [value for line in lines for value in json.loads(line)]
    assert len(set(values)) == len(values) == 5 * 6 * 4
