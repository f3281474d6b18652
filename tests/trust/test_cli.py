"""The command line's own contract: exit codes, help, and where tokens come from."""

import json
import re
import shlex
import subprocess

import pytest

from harness.operator import attempt, refusal, status
from harness.processes import ROOT, tenantry


def leaf_commands(*path):
    text = tenantry(*path, "--help")
    listed = re.search(r"^Commands:\n((?:  .*\n)+)", text + "\n", re.M)
    if not listed:
        yield path, text
        return
    for name in re.findall(r"^  (\S+)", listed[1], re.M):
        if name != "help":
            yield from leaf_commands(*path, name)


def test_every_command_has_an_example_that_uses_its_own_flags_and_is_in_the_manual():
    manual = (ROOT / "docs/cli.md").read_text()
    commands = dict(leaf_commands())
    assert len(commands) > 30
    for path, text in commands.items():
        name = " ".join(path)
        options, _, after = text.partition("Example")
        examples = re.findall(rf"^  (?:.*\| )?(tenantry {name}\b.*)", after, re.M)
        assert examples, f"`{name} --help` has no example"
        for flag in re.findall(r" (--[a-z-]+)", " ".join(examples)):
            assert re.search(rf"{flag}\s", options), f"{name} has no {flag}"
        assert f"`{name}" in manual, f"docs/cli.md lacks `{name}`"


@pytest.mark.parametrize(
    "arguments",
    [
        "",
        "regoin init",
        "region init --dir d --name east",
        "region init --dir d --name e.st --url https://127.0.0.1:1",
        "region init --dir d --name east --url http://127.0.0.1:1",
        "region init --dir d --name east --url https://127.0.0.1:1 --leaf-ttl 24",
        "token create --dir d",
        "token create --dir d --tenant acme --broker --host h",
        "token create --dir d --tenant acme --host h",
        "token create --dir d --broker",
        "token create --dir d --tenant _broker",
        "token create --dir d --tenant ActiveMQ",
        "token create --dir d --tenant acme --uses 0",
        "revoke --dir d --tenant acme",
        "revoke --dir d --agent a1",
        "revoke --dir d --tenant acme --agent a1 --all",
        "global invite --dir d --region a --global b --tenants acme",
        "global invite --dir d --region a",
        "enroll --dir d --agent a1",
        "explain --dir d --cert c delete /queue/x",
    ],
)
def test_a_usage_error_exits_with_2_and_touches_nothing(arguments, tmp_path):
    done = attempt(*shlex.split(arguments), cwd=tmp_path)
    assert (done.returncode, done.stdout, list(tmp_path.iterdir())) == (2, "", [])


def test_the_wrong_directory_is_named(east, world):
    node = east.enroll("acme")
    assert "region init" in refusal("token", "create", "--dir", node.dir, "--tenant", "acme")
    assert "tenantry enroll" in refusal("refresh", "--dir", east.dir)
    assert "is a region" in refusal("global", "serve", "--dir", east.dir)
    assert "check --dir" in refusal("status", "--dir", world.dir / "nowhere")
    assert "already serves" in refusal("region", "serve", "--dir", east.dir)


def test_a_token_comes_from_an_argument_the_environment_a_pipe_or_a_file_as_users_save_it(east, tmp_path):
    token = east.token("--tenant", "acme", "--uses", "unlimited", "--ttl", "unlimited", "--replicas", "--agent", "web")
    assert re.fullmatch(r"tenantry1_[\w-]+", token)
    file = tmp_path / "jeton é.txt"
    sources = [(["--token", token], {}), ([], {"env": {"TENANTRY_TOKEN": token}})]
    sources.append((["--token-file", "/dev/stdin"], {"input": token}))
    for number, (flags, options) in enumerate(sources):
        assert attempt("enroll", "--dir", tmp_path / f"s{number}", *flags, **options).stdout == "acme|east|web\n"
    for number, text in enumerate([f"{token}\r\n", f"\ufeff{token}", f"\n\n {token} \n\n", f'# pour é\nT="{token}".']):
        file.write_bytes(text.encode())
        assert tenantry("enroll", "--dir", tmp_path / f"nœud {number}", "--token-file", file) == "acme|east|web"
    file.write_bytes(token.encode("utf-16"))
    assert "save it as UTF-8" in refusal("enroll", "--dir", tmp_path / "wide", "--token-file", file)


def test_no_output_holds_a_token(east, tmp_path):
    token = east.token("--tenant", "acme")
    enrol = ["enroll", "--dir", tmp_path / "a1", "--agent", "a1", "--token"]
    said = [
        attempt("enroll", "--help", env={"TENANTRY_TOKEN": token}).stdout,
        tenantry("token", "list", "--dir", east.dir),
        refusal(*enrol, token[:-3]),
        tenantry("token", "revoke", "--dir", east.dir, token),
        refusal("token", "revoke", "--dir", east.dir, "--token", token),
        refusal(*enrol, token),
        east.log(),
        (east.dir / "audit.jsonl").read_text(),
    ]
    assert not any(token[60:90] in text for text in said)


def test_commands_work_whether_or_not_the_service_runs(east, tmp_path):
    a1, a2 = east.enroll("acme", "a1"), east.enroll("acme", "a2")
    east.stop()
    assert east.process.returncode == 0
    token = east.token("--tenant", "acme")
    assert tenantry("revoke", "--dir", east.dir, "--tenant", "acme", "--all", "--dry-run").count("would revoke") == 2
    east.revoke(a1)
    east.run("set", "--leaf-ttl", "1h")
    assert "cannot reach" in refusal("refresh", "--dir", a2.dir)

    east.start()
    tenantry("enroll", "--dir", tmp_path / "a3", "--agent", "a3", "--token", token)
    assert 3500 < status(tmp_path / "a3")["expires_in"] <= 3600
    assert "is revoked" in refusal("refresh", "--dir", a1.dir)
    listed = json.loads(tenantry("list", "--dir", east.dir, "--json"))
    assert [(node["identity"][-2:], bool(node["revoked"])) for node in listed] == [
        ("a1", True),
        ("a2", False),
        ("a3", False),
    ]
    assert tenantry("revoke", "--dir", east.dir, "--uid", listed[1]["uid"]).startswith("revoked acme|east|a2")


def test_bash_completes_commands():
    script = tenantry("completions", "bash")
    script += '\nCOMP_WORDS=(tenantry region ro); COMP_CWORD=2; _tenantry tenantry ro region; echo "${COMPREPLY[@]}"'
    assert subprocess.run(["bash"], input=script, capture_output=True, text=True).stdout == "rotate\n"
