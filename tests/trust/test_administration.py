"""Administering a region over HTTPS, with the command and with a stock client."""

import http.client
import json
from urllib.parse import urlsplit

import jsonschema
import openapi_spec_validator
import pytest

from harness.operator import refusal, request
from harness.processes import PATIENCE, events_in, tenantry
from harness.trust import Identity, tls_context


def administrator(region, name, *flags):
    directory = region.dir.with_name(name)
    tenantry("enroll", "--dir", directory, "--agent", name, "--token", region.token("--admin", *flags))
    return Identity(directory, "_authority", region.name, name)


def post(region, who, route, body, **headers):
    context = tls_context(who, region.dir.with_name("root") / "ca.pem")
    connection = http.client.HTTPSConnection(urlsplit(region.url).netloc, context=context)
    try:
        connection.request("POST", f"/v1/admin/{route}", json.dumps(body), headers)
        response = connection.getresponse()
        return response.status, json.load(response)
    finally:
        connection.close()


def test_the_commands_do_with_as_what_they_do_with_dir(world, east):
    root, alice, broker = (
        administrator(east, "root"),
        administrator(east, "alice", "--tenant", "acme"),
        world.standalone(east),
    )
    broker.start()
    file, local, by_root, by_alice = (
        world.dir / "acme.toml",
        ["--dir", east.dir],
        ["--as", root.dir],
        ["--as", alice.dir],
    )
    file.write_text('tenant = "acme"\nlimits.rate = 100\n')
    assert "new policy" in tenantry("tenant", "apply", *by_root, file, "--wait", "20s")
    file.write_text(file.read_text() + '[groups.sensors]\nwrite = ["/queue/readings"]\n')
    assert "enforces the newest policies" in tenantry("tenant", "apply", *by_alice, file, "--wait", "20s")
    token = tenantry("token", "create", *by_alice, "--tenant", "acme", "--group", "sensors", "--uses", "2")
    sensor = Identity(world.dir / "s1", "acme", "east", "s1")
    tenantry("enroll", "--dir", sensor.dir, "--agent", "s1", "--token", token)
    client = world.stomp(broker, sensor)
    client.send("/queue/T.acme.readings", "1")
    for command in ["list"], ["list", "--json"], ["token", "list"], ["tenant", "list"], ["tenant", "show", "acme"]:
        assert tenantry(*command, *by_root) == tenantry(*command, *local)
    assert json.loads(tenantry("status", *by_alice, "--json", "--check", "--check-brokers"))["nodes"]["valid"] == 2

    for command in ["token", "create", "--admin"], ["tenant", "suspend", "acme"], ["revoke", "--admin", "--all"]:
        assert "an administrator of tenant 'acme' may" in refusal(*command, *by_alice)
    assert "is not an administrator" in refusal("list", "--as", sensor.dir)
    tenantry("token", "revoke", *by_alice, "--token", token)
    tenantry("revoke", *by_alice, "--tenant", "acme", "--agent", "s1")
    assert client.wait_closed(PATIENCE)
    (revoked,) = events_in(east.dir / "audit-changes.jsonl", ["revoked"])
    assert (revoked["identity"], revoked["by"].split()[0]) == ("acme|east|s1", "acme|east|alice")

    for change in ["suspend", "acme"], ["resume", "acme"], ["unset", "acme"], ["remove", "acme", "--yes"]:
        tenantry("tenant", *change, *by_root, "--wait", "20s")
    tenantry("revoke", *local, "--admin", "--agent", "root")
    assert all("is revoked" in refusal("list", *by) for by in (by_root, by_alice))


def test_a_stock_client_can_follow_the_openapi_description(east):
    root, agent = administrator(east, "root"), east.enroll("acme")
    east.enroll("_broker")
    description = json.loads(request(east.url + "/v1/openapi.json", ca=root.dir / "ca.pem")[1])
    openapi_spec_validator.validate(description)

    def check(value, holder):
        jsonschema.validate(value, {**holder["content"]["application/json"]["schema"], **description})

    calls = [
        ("tokens/create", {"tenant": "acme", "groups": ["web"], "uses": None}, 200),
        ("tokens/list", {}, 200),
        ("tokens/revoke", {"token": east.token("--tenant", "acme")}, 200),
        ("tokens/issuer", {"issuer": "none"}, 400),
        ("tenants/apply", {"files": ['tenant = "acme"']}, 200),
        ("tenants/apply", {"files": ['tenant = "acme"\ntickets = true'], "dry_run": True}, 200),
        *((route, {}, 200) for route in ("status", "nodes/list", "tenants/list", "brokers/list")),
        ("tenants/suspend", {"tenant": "acme", "suspended": True}, 200),
        ("tenants/show", {"tenant": "acme"}, 200),
        ("nodes/revoke", {"tenant": "acme"}, 400),
        ("nodes/revoke", {"tenant": "acme", "all": True, "dry_run": True}, 200),
        ("tenants/unset", {"tenant": "acme"}, 200),
        ("tenants/remove", {"tenant": "acme"}, 200),
    ]
    assert {f"/v1/admin/{route}" for route, _, _ in calls} == set(description["paths"])
    for route, body, expected in calls:
        operation = description["paths"][f"/v1/admin/{route}"]["post"]
        check(body, operation["requestBody"])
        assert [post(east, who, route, body)[0] for who in (None, agent)] == [403, 403]
        assert post(east, root, route, body, Origin="https://example.com")[0] == 403
        code, reply = post(east, root, route, body)
        assert code == expected, reply
        check(
            reply, operation["responses"]["200"] if code == 200 else description["components"]["responses"]["Refusal"]
        )
    with pytest.raises(jsonschema.ValidationError):
        check({"changed": "yes"}, description["paths"]["/v1/admin/tenants/unset"]["post"]["responses"]["200"])
    assert [post(east, root, *call)[0] for call in [("tokens/create", {"tenant": "acme", "use": 9}), ("none", {})]] == [
        400,
        404,
    ]


@pytest.mark.parametrize("route", ["tokens/create", "nodes/list"])
def test_an_administrator_who_is_revoked_during_a_request_is_refused(east, route):
    root, body = administrator(east, "root"), b'{"tenant": "acme"}' if "create" in route else b"{}"
    outcomes = []
    for revoke in False, True:
        connection = http.client.HTTPSConnection(
            urlsplit(east.url).netloc, context=tls_context(root, root.dir / "ca.pem")
        )
        connection.request(
            "POST", f"/v1/admin/{route}", headers={"Content-Length": str(len(body)), "Expect": "100-continue"}
        )
        # The region asks for the body once it has accepted the administrator.
        assert connection.sock.recv(100).startswith(b"HTTP/1.1 100")
        if revoke:
            tenantry("revoke", "--dir", east.dir, "--admin", "--all")
        connection.send(body)
        outcomes.append(connection.getresponse().status)
        connection.close()
    assert outcomes == [200, 403]
