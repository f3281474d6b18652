"""The `tenant` commands, and the walk through docs/policy.md, run as it is written."""

import json
import os
import re
import subprocess

import pytest

from harness.operator import attempt, judgement, refusal, status, watch
from harness.processes import OUT, PATIENCE, ROOT, tenantry, wait_until

ACME = """tenant = "acme"

[limits]
bytes = "2 GiB"

[groups.sensors]
write = ["/topic/readings.{agent}.>"]
"""


def write(world, name, text):
    path = world.dir / name
    path.write_bytes(text.encode())
    return path


def tenant(region, command, *arguments):
    return tenantry("tenant", command, "--dir", region.dir, *arguments)


def listed(region):
    return {row["tenant"]: (row["state"], row["policy"]) for row in json.loads(tenant(region, "list", "--json"))}


def test_the_manual_takes_a_customer_from_its_first_policy_to_its_purge(world, east):
    broker = world.standalone(east, {"broker_security_log_allow": True}, name="mq").start()
    (world.dir / "ids").mkdir()
    (world.dir / "ids/mq").symlink_to(broker.identity.dir)
    variables = {"BROKER": f"127.0.0.1:{broker.stomp_port}", "AUDIT_LOG": str(broker.audit_log)}
    environment = {**os.environ, "PATH": f"{OUT}:{os.environ['PATH']}", **variables}
    section = (ROOT / "docs/policy.md").read_text().split("## From a new customer")[1].split("\n## ")[0]
    script = "".join(re.findall(r"```sh\n(.*?)```", section, re.S))
    commands = re.findall(r"[^\n]*<<'END'\n.*?\nEND\n|[^\n]+\n", script, re.S)
    assert len(commands) > 20

    def is_request_stored():
        # Unlike a loop over the files, grep copes with one that the broker deletes meanwhile.
        return subprocess.run(["grep", "-rqsa", "quote", broker.data]).returncode == 0

    for command in commands:
        assert "--purge" not in command or is_request_stored()
        shell = ["bash", "-o", "pipefail", "-c", command]
        done = subprocess.run(shell, cwd=world.dir, env=environment, capture_output=True, text=True, timeout=PATIENCE)
        verb, words = re.search(r"(?:# (prints|fails): (.*))?$", command).groups("")
        assert done.returncode == (verb == "fails"), done
        assert words in (done.stderr if verb == "fails" else done.stdout), done
    wait_until(lambda: not is_request_stored())


def test_apply_prints_the_difference_and_show_prints_the_file(world, east):
    file = write(world, "acme.toml", "\ufeff" + ACME.replace("\n", "\r\n"))
    assert '+ limit bytes = "2 GiB"' in tenant(east, "apply", file, "--dry-run")
    assert "has no policy" in refusal("tenant", "show", "--dir", east.dir, "acme")
    assert tenant(east, "apply", file).startswith("tenant acme: new policy")
    assert tenant(east, "show", "acme") == ACME.strip()

    cursor = status(east.dir)["policy_cursor"]
    commented = "# Contract 17\n" + ACME.replace("2 GiB", "2048 MiB")
    assert tenant(east, "apply", write(world, "again.toml", commented)) == "tenant acme: unchanged"
    assert tenant(east, "show", "acme") == commented.strip()
    assert status(east.dir)["policy_cursor"] == cursor
    changes = tenant(east, "apply", write(world, "more.toml", ACME.replace("2 GiB", "3 GiB"))).splitlines()
    assert changes[1:] == ['  - limit bytes = "2 GiB"', '  + limit bytes = "3 GiB"']
    assert "3 GiB" in (east.dir / "audit-changes.jsonl").read_text()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('tenant = "globex"\n\n[limits]\nbytes = "2 gigs"\n', "bad.toml: line 4: bytes = '2 gigs' is not a size"),
        ('tenant = "globex"\nnames = "bare"\n', 'line 2: write names = "plain"'),
        (ACME, "are both for tenant 'acme'"),
        ("#" * (2 << 20), "1048576"),
    ],
    ids=["size", "names", "twice", "large"],
)
def test_one_bad_file_keeps_all_from_being_applied(world, east, text, words):
    files = [write(world, "acme.toml", ACME), write(world, "bad.toml", text)]
    said = refusal("tenant", "apply", "--dir", east.dir, *files)
    assert words in said and "no file was applied" in said
    assert listed(east) == {}


def test_a_tenants_state_is_kept_apart_from_its_policy(world, east):
    agent, broker = east.enroll("acme"), east.enroll("_broker")
    assert "did you mean 'acme'?" in refusal("tenant", "suspend", "--dir", east.dir, "Acme")
    tenant(east, "apply", write(world, "others.toml", 'tenant = "*"'))
    tenant(east, "suspend", "acme")
    assert listed(east) == {"*": ("active", "*"), "acme": ("suspended", "*")}
    assert "stays suspended" in attempt("tenant", "apply", "--dir", east.dir, write(world, "a.toml", ACME)).stderr
    broker.refresh()
    assert judgement(broker, agent) == "tenant"
    tenant(east, "resume", "acme")
    broker.refresh()
    assert judgement(broker, agent) == "allowed"
    tenant(east, "unset", "acme")
    assert listed(east)["acme"] == ("active", "*")

    assert "add --yes" in refusal("tenant", "remove", "--dir", east.dir, "acme")
    assert listed(east)["acme"] == ("active", "*")
    tenant(east, "remove", "acme", "--yes")
    assert listed(east)["acme"] == ("removed", None)
    assert "apply a new policy" in refusal("tenant", "resume", "--dir", east.dir, "acme")


def test_show_leaves_out_a_share_that_a_removal_has_ended(world, east):
    east.enroll("globex")
    tenant(east, "apply", write(world, "acme.toml", ACME + '[[share]]\nwith = ["globex"]\nread = ["/topic/a"]\n'))
    assert "ended what acme shared" in tenant(east, "remove", "globex", "--yes")
    assert tenant(east, "show", "acme") == ACME.strip()
    assert "a later 'globex' would get" in attempt("tenant", "apply", "--dir", east.dir, world.dir / "acme.toml").stderr


def test_explain_names_the_group_and_its_right(world, east):
    tenant(east, "apply", write(world, "acme.toml", ACME))
    made = attempt("token", "create", "--dir", east.dir, "--tenant", "acme", "--group", "sensors", "--group", "typo")
    assert "defines group 'typo'" in made.stderr and "'sensors'" not in made.stderr
    sensor, broker = world.dir / "s1", east.enroll("_broker")
    tenantry("enroll", "--dir", sensor, "--agent", "s1", "--token", made.stdout)
    assert status(sensor)["groups"] == ["sensors", "typo"]
    # A stock X.509 library reads the leaf, and finds nothing in it that it must understand.
    extensions = subprocess.check_output(["openssl", "x509", "-text", "-in", sensor / "cert.pem"], errors="replace")
    assert re.search(r"Subject Directory Attributes: *\n", extensions)

    for name, code, words in [
        ("s1", 0, "group 'sensors' has write = \"/topic/readings.{agent}.>\""),
        ("s2", 1, "no right of group 'sensors' or 'typo' covers"),
    ]:
        topic = f"/topic/T.acme.readings.{name}.heat"
        done = attempt("explain", "--dir", broker.dir, "--cert", sensor / "cert.pem", "write", topic)
        assert done.returncode == code and words in done.stdout and "by region 'east'" in done.stdout


def test_explain_shows_what_a_plain_name_is_stored_as(east):
    east.apply({"acme": 'names = "plain"'}, wait=False)
    broker, acme, globex = (east.enroll(it) for it in ("_broker", "acme", "globex"))
    for agent, name, code, words in [
        (acme, "orders", 0, "'orders' is stored as 'T.acme.orders'"),
        (acme, "ActiveMQ.DLQ", 1, "dead letters go to `<destination>.DLQ`"),
        (globex, "orders", 1, "did you mean '/queue/T.globex.orders'"),
    ]:
        done = attempt("explain", "--dir", broker.dir, "--cert", agent.dir / "cert.pem", "read", f"/queue/{name}")
        assert done.returncode == code and words in done.stdout + done.stderr
        assert "T.acme.ActiveMQ" not in done.stderr


def test_waiting_names_the_brokers_that_lag_or_do_not_enforce(world, east):
    def states():
        return {it["identity"].split("|")[2]: it["state"] for it in status(east.dir)["brokers"]}

    running, stopped = (world.standalone(east, name=name).start() for name in ["running", "stopped"])
    tenant(east, "apply", write(world, "acme.toml", ACME), "--wait", "30s")
    tenantry("status", "--dir", east.dir, "--check-brokers")

    stopped.kill()
    world.standalone(east, {"broker_security_enabled": "audit"}, name="auditing").start()
    watch(world, east.enroll("_broker", "silent"))
    tenant(east, "suspend", "acme")
    expected = {"running": "current", "stopped": "lagging", "auditing": "not_enforcing", "silent": "too_old"}
    wait_until(lambda: states() == expected)
    waited = attempt("tenant", "apply", "--dir", east.dir, world.dir / "acme.toml", "--wait", "0s")
    checked = attempt("status", "--dir", east.dir, "--check-brokers")
    for done in [waited, checked]:
        assert done.returncode == 1 and done.stderr.strip().endswith(": auditing, silent, stopped"), done
    tenantry("status", "--dir", east.dir, "--check")
    assert running.process.poll() is None


def test_a_region_follows_another_until_it_is_told_not_to(world, east):
    hub, relay = world.region("hub"), world.global_("g1")
    assert "is not trusted here" in attempt("region", "set", "--dir", east.dir, "--policy-from", "hub").stderr
    relay.admit(hub, "acme")
    relay.admit(east, "acme")
    tenant(hub, "apply", write(world, "acme.toml", ACME))
    tenant(hub, "suspend", "acme")
    wait_until(lambda: listed(east) == {"acme": ("suspended", "acme")})
    assert tenant(east, "show", "acme") == ACME.strip()
    assert "stays suspended by region 'hub'" in refusal("tenant", "resume", "--dir", east.dir, "acme")
    east.run("set", "--leaf-ttl", "1h")
    assert listed(east) != {}
    east.run("set", "--no-policy-from")
    assert listed(east) == {}
