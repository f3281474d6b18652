"""explain, status, the audit log, metrics, and the plain manifest in deploy/."""

import json
import re

import yaml

from harness.operator import Clock, attempt, judgement, refusal, request, status
from harness.processes import ROOT, TENANTRY, Server, free_port, tenantry, wait_until
from harness.trust import Region

DEPLOY = ROOT / "deploy"


def test_explain_walks_from_the_certificate_to_the_rule(east, world):
    broker, a1 = east.enroll("_broker"), east.enroll("acme", "a1")
    explain = ["explain", "--dir", broker.dir, "--cert", a1.dir / "cert.pem"]
    lines = tenantry(*explain, "read", "/queue/T.acme.east_a1").splitlines()
    steps = ["certificate", "chain", "scope", "revocation", "validity", "role", "rule", "ALLOW"]
    assert [line.split()[0] for line in lines] == steps

    for arguments, code, last in [
        ("write /queue/T.acme.east_a2", 0, "ALLOW WRITE"),
        ("read /queue/T.acme.east_a2", 1, "DENY READ"),
        ("read /topic/T.acme.>", 0, "ALLOW READ"),
        ("read /queue/T.acme.>", 1, "DENY READ"),
        ("write /queue/T.globex.x", 1, "DENY WRITE"),
        ("write /queue/orders", 1, "DENY WRITE"),
        ("--set legacy_destinations=acme=orders write /queue/orders", 0, "ALLOW WRITE"),
        ("--set broker_security_enabled=audit write /queue/orders", 0, "ALLOW all the same"),
    ]:
        done = attempt(*explain, *arguments.split())
        assert (done.returncode, done.stdout.splitlines()[-1][: len(last)]) == (code, last), arguments
    config = world.dir / "broker.toml"
    config.write_text('legacy_destinations = "acme=orders"\n')
    assert "ALLOW WRITE" in tenantry(*explain, "--config", config, "write", "/queue/orders")
    assert "did you mean" in refusal(*explain, "--set", "tenant_namespaceing=false", "read", "x")

    late = attempt(*explain, "read", "/queue/T.acme.x", env=Clock(world.dir / "clock", 2 * 86400).env)
    assert late.returncode == 1 and "validity    FAILED" in late.stdout
    assert judgement(broker, world.region("west").enroll("acme")) == "chain"
    east.revoke(a1)
    broker.refresh()
    assert judgement(broker, a1) == "revocation"


def test_status_of_a_region_and_of_a_node(east):
    broker, revoked = east.enroll("_broker", "mq"), east.enroll("acme")
    east.run("set", "--leaf-ttl", "1h")
    first = east.enroll("acme", "first")
    east.revoke(revoked)
    nodes = status(east.dir)["nodes"]
    assert (nodes["valid"], nodes["revoked"], nodes["brokers_behind"]) == (2, 1, [str(broker)])
    assert [node["identity"] for node in nodes["first_to_expire"]] == [str(first), str(broker)]
    assert "yet to fetch the latest revocation: mq" in tenantry("status", "--dir", east.dir, "--check")
    assert re.search(r"health +ok", tenantry("status", "--dir", broker.dir, "--check"))
    assert "revoked" in status(revoked.dir)["problem"]

    east.stop()
    assert not status(east.dir)["serving"]
    assert "cannot reach" in status(broker.dir)["problem"]
    assert [attempt("status", "--dir", it.dir, "--check").returncode for it in (east, broker)] == [1, 1]


def test_a_region_audits_issuance_and_revocation_and_a_flood_stays_small(east):
    node = east.enroll("acme", "a1")
    node.refresh("--renew")
    node.refresh("--rekey")
    east.revoke(node)
    for _ in range(150):
        request(f"{east.url}/v1/renew", "POST", "nonsense")
    east.stop()
    log = east.dir / "audit.jsonl"
    lines = [json.loads(line) for line in log.read_text().splitlines()]
    ours = [line["event"] for line in lines if line.get("identity") == "acme|east|a1"]
    assert ours == ["enrolled", "renewed", "rekeyed", "revoked"]
    assert len(lines) < 20
    [row] = json.loads(tenantry("audit", "summarize", log, "--json"))
    assert (row["action"], row["count"]) == ("/v1/renew", 150)


def test_summarize_lists_who_would_be_denied_what(tmp_path):
    def line(identity, destination, event="would_deny", **more):
        fields = {"identity": identity, "action": "READ", "destination": destination, "reason": "outside"}
        return json.dumps({"v": 1, "time": "2026-01-01T00:00:00Z", "event": event, **fields, **more})

    log = tmp_path / "audit é.jsonl"
    rotated = log.with_name(log.name + ".1")
    rotated.write_text(line("acme|east|a1", "orders") + "\n")
    lines = [line("acme|east|a1", "orders", count=4), line("b|east|b1", "x\n\x1b[2J"), line("c", "x", "allowed")]
    for text in "\n".join(lines), "\ufeff" + "\r\n\r\n".join(lines) + "\r\n":
        log.write_bytes(text.encode())
        done = attempt("audit", "summarize", log, rotated, "--json")
        assert [(row["identity"], row["count"]) for row in json.loads(done.stdout)] == [
            ("acme|east|a1", 5),
            ("b|east|b1", 1),
        ]
        assert done.stderr == ""
    table = tenantry("audit", "summarize", log)
    assert len(table.splitlines()) == 3 and "\x1b" not in table

    log.write_text("\n".join([*lines, line("", "", "suppressed", count=7), lines[0][:30], line("", "", "DENIED")]))
    warnings = attempt("audit", "summarize", log).stderr
    assert "from line 5" in warnings and "left out 7" in warnings and "1 events of an unknown kind" in warnings
    log.write_text("INFO | Apache ActiveMQ started\n")
    assert "no line is an audit event" in refusal("audit", "summarize", log)
    assert "cannot read" in refusal("audit", "summarize", tmp_path / "missing")


def test_metrics_follow_the_region_and_are_documented(world):
    east, hub, address = world.own(Region(world.dir / "east", "east")), world.global_("g1"), f"127.0.0.1:{free_port()}"
    east.spawn([TENANTRY, "region", "serve", "--dir", east.dir, "--metrics", address], "is listening on").ready()

    def metrics():
        lines = request(f"http://{address}/metrics")[1].splitlines()
        return {name: float(value) for name, value in (line.split() for line in lines if not line.startswith("#"))}

    hub.admit(east, "acme")
    broker = east.enroll("_broker")
    east.revoke(east.enroll("acme"))
    wait_until(lambda: metrics()['tenantry_global_up{global="g1"}'] == 1)
    seen = metrics()
    assert seen['tenantry_certificates_issued_total{kind="enrolled"}'] == 2
    assert seen['tenantry_nodes{state="revoked"}'] == seen["tenantry_brokers_behind"] == seen["tenantry_healthy"] == 1
    assert seen["tenantry_first_leaf_expiry_timestamp_seconds"] == broker.leaf().not_valid_after_utc.timestamp()
    assert request(f"http://{address}/healthz") == (200, "ok\n")
    assert request(f"http://{address}/v1/hello", "POST")[0] == 404
    hub.kill()
    wait_until(lambda: metrics()['tenantry_global_up{global="g1"}'] == 0)

    documented = (ROOT / "docs/operations.md").read_text()
    assert all(f"`{name.partition('{')[0]}`" in documented for name in seen)


def test_the_commands_of_the_kubernetes_manifest_enrol_replicas_and_keep_them_fresh(world):
    east, text = world.region("east", "--leaf-ttl", "2s"), (DEPLOY / "kubernetes/agent.yaml").read_text()
    pod = yaml.safe_load(text)["spec"]["template"]["spec"]
    token = east.token(*re.search(r"token create --dir \S+ (.*?) >", text)[1].split())
    enrol, refresh = pod["initContainers"]
    for replica in "12":
        volumes = {volume["name"]: world.dir / f"pod{replica}-{volume['name']}" for volume in pod["volumes"]}
        for volume in volumes.values():
            volume.mkdir()
        (volumes["token"] / "token").write_text(token)

        def arguments(container, volumes=volumes):
            mounts = {mount["mountPath"]: str(volumes[mount["name"]]) for mount in container["volumeMounts"]}
            return [re.sub("|".join(mounts), lambda it: mounts[it[0]], word) for word in container["args"]]

        assert tenantry(*arguments(enrol)) == tenantry(*arguments(enrol)) == "acme|east|web"
        sidecar = world.own(Server(world.dir / f"pod{replica}")).spawn([TENANTRY, *arguments(refresh)], "keeping")
        sidecar.wait_for_log("renewed")
    assert len(json.loads(tenantry("list", "--dir", east.dir, "--json"))) == 2
