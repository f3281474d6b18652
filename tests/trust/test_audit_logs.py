"""What `audit summarize` and `tenant apply --against` make of a broker's audit log."""

import json

import pytest

from harness.clients import Refused
from harness.operator import attempt, refusal
from harness.processes import tenantry, wait_until
from harness.trust import Identity

BEFORE = """
tenant = "acme"
[groups.sensors]
write = ["/topic/readings.>", "/topic/debug"]
[groups.probes]
write = ["/topic/>"]
[[share]]
with = ["globex"]
read = ["/topic/prices.>"]
"""
AFTER = """
tenant = "acme"
[groups.sensors]
write = ["/topic/readings.{agent}"]
[groups.probes]
write = ["/topic/>"]
"""


def line(event, identity, action, destination, **more):
    fields = {"identity": identity, "action": action, "destination": destination, "reason": "why", **more}
    return json.dumps({"v": 1, "time": "2026-01-01T00:00:00Z", "event": event, **fields}) + "\n"


def member(region, agent, group, *flags):
    identity = Identity(region.dir.with_name(f"{agent}-{group}"), "acme", region.name, agent)
    token = region.token("--tenant", "acme", "--group", group, *flags)
    tenantry("enroll", "--dir", identity.dir, "--agent", agent, "--token", token)
    return identity


def apply(region, text, *flags):
    file = region.dir.with_name("acme.toml")
    file.write_text(text)
    done = attempt("tenant", "apply", "--dir", region.dir, file, *flags)
    assert done.returncode == 0, done.stderr
    return done


def broken(done):
    """The identity, action and destination of each row."""
    table = done.stdout.partition("IDENTITY")[2].splitlines()[1:]
    return {tuple(row.split()[:3]) for row in table if "|" in row}


def test_a_summary_gives_addresses_and_one_row_for_an_agents_temporary_destinations(tmp_path):
    log, remotes = tmp_path / "audit.jsonl", ["tcp://10.0.0.1:5001", "10.0.0.1:5002", "[::ffff:10.0.0.1]:5", "[::1]:7"]
    lines = [line("denied", "acme|east|a1", "READ", f"temp-queue://ID:{it}", remote=it) for it in remotes]
    lines += [line("denied", "acme|east|a1", "READ", "temp-topic://ID:9", count=6)]
    lines += [line("denied", "acme|east|a2", "READ", "temp-queue://ID:9", remote="vm://mq#1")]
    lines += [line("denied", "acme|east|a3", "READ", "queue://x", remote=f"10.0.1.{it}") for it in range(100)]
    log.write_text("".join(lines))

    rows = json.loads(tenantry("audit", "summarize", log, "--json"))
    assert [(it["destination"], it["count"], it["addresses"][:2], it["more_addresses"]) for it in rows] == [
        ("(temporary)", 10, ["10.0.0.1", "::1"], False),
        ("(temporary)", 1, ["vm://mq#1"], False),
        ("queue://x", 100, ["10.0.1.0", "10.0.1.1"], True),
    ]
    table = tenantry("audit", "summarize", log)
    assert " 10.0.0.1,::1 " in table and " 10.0.1.0,10.0.1.1 and 14 or more " in table


def test_a_dry_run_lists_exactly_what_a_broker_then_denies(world, east):
    apply(east, BEFORE)
    broker = world.standalone(east, {"broker_security_log_allow": True}).start()
    sensor, guest, owner = member(east, "s1", "sensors"), east.enroll("globex"), east.enroll("acme")
    operations = [(sensor, "WRITE", name) for name in ("readings.s1", "readings.s2", "debug")]
    operations += [(guest, "READ", "prices.>"), (owner, "READ", "prices.>"), (owner, "WRITE", "debug")]

    def is_denied(who, action, name):
        client, topic = world.stomp(broker, who), f"/topic/T.acme.{name}"
        try:
            client.send(topic, "x") if action == "WRITE" else client.subscribe(topic)
        except Refused:
            return True
        return False

    def denied():
        return {(str(it[0]), it[1], f"topic://T.acme.{it[2]}") for it in operations if is_denied(*it)}

    assert denied() == set()
    done = apply(east, AFTER, "--dry-run", "--against", broker.audit_log)
    assert "would deny 3 of the 6 " in done.stdout and "127.0.0.1" in done.stdout and done.stderr == ""
    assert broken(apply(east, BEFORE, "--dry-run", "--against", broker.audit_log)) == set()
    assert "globex" in tenantry("tenant", "show", "--dir", east.dir, "acme")

    apply(east, AFTER)
    wait_until(lambda: is_denied(sensor, "WRITE", "debug"))
    assert denied() == broken(done)


def test_a_dry_run_judges_every_replica_and_says_what_it_cannot_know(world, east):
    apply(east, BEFORE)
    for group in "probes", "sensors":
        member(east, "web", group, "--replicas")
    east.revoke(member(east, "gone", "sensors"))
    log, debug = world.dir / "audit.jsonl", "topic://T.acme.debug"
    lines = [line("allowed", f"acme|{it}", "WRITE", debug) for it in ("east|web", "east|gone", "west|w1")]
    log.write_text("".join([*lines, line("suppressed", "", "", "", count=7)]))
    done = apply(east, AFTER, "--dry-run", "--against", log)
    assert broken(done) == {("acme|east|web", "WRITE", debug)}
    assert "such as acme|west|w1" in done.stderr and "left out 7" in done.stderr

    log.write_text(line("denied", "acme|east|web", "WRITE", debug))
    done = apply(east, AFTER, "--dry-run", "--against", log)
    assert broken(done) == set() and "broker_security_log_allow=true" in done.stderr


@pytest.mark.parametrize("flags", [[], ["--dry-run"]])
def test_nothing_is_applied_when_against_is_misused(world, east, flags):
    (world.dir / "acme.toml").write_text(AFTER)
    done = attempt("tenant", "apply", "--dir", east.dir, world.dir / "acme.toml", *flags, "--against", "missing.jsonl")
    assert done.returncode != 0 and ("cannot read missing.jsonl" if flags else "--dry-run") in done.stderr
    assert "has no policy" in refusal("tenant", "show", "--dir", east.dir, "acme")
