"""Names, URLs, paths and tokens as people type and paste them."""

import textwrap

import pytest
from cryptography.hazmat.primitives.serialization import pkcs12

from harness.operator import attempt, refusal
from harness.processes import tenantry

pytestmark = pytest.mark.xdist_group("typing")


@pytest.fixture(scope="module")
def east(module_world):
    return module_world.region()


@pytest.fixture(scope="module")
def token(east):
    return east.token("--tenant", " acme\r", "--uses", "Unlimited", "--ttl", "UNLIMITED")


def usage_error(*arguments, **options):
    done = attempt(*arguments, **options)
    assert done.returncode == 2, done
    return done.stderr


def test_a_name_loses_the_spaces_around_it_and_keeps_its_case(token, tmp_path):
    assert (
        tenantry("enroll", "--dir", f"{tmp_path}/é 1/", "--agent", " Web_1\r\n", "--token", token) == "acme|east|Web_1"
    )
    assert "acme|east|Web_1 holds" in tenantry("refresh", "--dir", f"{tmp_path}/é 1//")


def test_a_mistyped_name_gets_the_rule_and_a_suggestion(east):
    for typed, meant in [
        ('"acme"', "acme"),
        ("“acme”", "acme"),  # noqa: RUF001
        ("acme/", "acme"),
        ("\ufeffacme", "acme"),
        ("acme corp", "acme-corp"),
        ("acme_corp", "acme-corp"),
        ("acme\u2013corp", "acme-corp"),
        ("acmé", None),
        ("a" * 64, None),
    ]:
        said = usage_error("token", "create", "--dir", east.dir, "--tenant", typed)
        assert "1 to 63 ASCII letters" in said
        assert f"did you mean '{meant}'?" in said if meant else "did you mean" not in said
    for typed, advice in [("acme globex", "by commas"), ("acme;globex", "by commas"), ("acme,*", "give it alone")]:
        assert advice in usage_error("region", "set", "--dir", east.dir, "--full-bundle-tenants", typed)
    east.run("set", "--full-bundle-tenants", " acme , globex,")


def test_a_url_works_in_any_case_and_with_a_trailing_slash(world):
    west = world.region("west")
    port = west.url.rpartition(":")[2]
    for url in (f" {west.url}/\r\n", f"HTTPS://LocalHost:{port}"):
        west.run("set", "--url", url)
        west.enroll("acme").refresh()
    for url, advice in [
        (f"127.0.0.1:{port}", "starting with https://"),
        (f"http://127.0.0.1:{port}", "starting with https://"),
        (f"'{west.url}'", "no quotes"),
        ("https://127.0.0.1:74430", "a port from 1 to 65535"),
        ("https://127.0.0.1:", "a port from 1 to 65535"),
        ("https://région.example", "xn-- form"),
        ("https://a..b", "a DNS name or an IP address"),
    ]:
        assert advice in usage_error("region", "set", "--dir", west.dir, "--url", url), url


def test_a_wrapped_token_is_joined_and_a_damaged_one_is_refused(token, tmp_path, name):
    lines, file = textwrap.wrap(token, 40, break_on_hyphens=False), tmp_path / "mail.txt"
    for number, joint in enumerate(["\n", "\r\n", " \\\n    ", "\n> ", " "]):
        text = f"Your token:\n\n{joint.join(lines)}\n\nRegards, the operator\n"
        file.write_bytes(text.encode())
        for source in (["--token", text], ["--token-file", file]):
            agent = f"{name}-{number}{source[0]}"
            assert tenantry("enroll", "--dir", tmp_path / agent, "--agent", agent, *source) == f"acme|east|{agent}"
    enrol = ["enroll", "--dir", tmp_path / "a", "--agent", "a"]
    assert "copy it again" in refusal(*enrol, "--token", "\n".join([lines[0], *lines[2:]]))
    for misplaced in ([*enrol, token], ["enroll", "--dir", tmp_path / "a", "--token", "a", "--agent", token]):
        said = usage_error(*misplaced)
        assert "--token TOKEN" in said and token[20:60] not in said


def test_a_path_that_no_shell_expanded_makes_no_directory(east, token, tmp_path):
    for path, advice in [("~/ids/a1", "only a shell expands"), ('"ids"', "quotes"), ("ids\r", "line end")]:
        assert advice in refusal("enroll", f"--dir={path}", "--agent", "a", "--token", token, cwd=tmp_path)
        assert advice in refusal("refresh", f"--dir={path}", cwd=tmp_path)
        assert advice in refusal("enroll", "--dir=a", "--agent", "a", f"--token-file={path}", cwd=tmp_path)
    assert list(tmp_path.iterdir()) == []
    assert "give the directory" in refusal("refresh", "--dir", east.enroll("acme").dir / "cert.pem")


def test_explain_suggests_the_spelling_that_would_be_allowed(east):
    explain = ["explain", "--dir", east.enroll("_broker").dir, "--cert", east.enroll("acme").dir / "cert.pem", "WRITE"]
    for typed in ("T.acme.x", "/queue/T.acme.x", "queue://T.acme.x", "/topic/T.acme.x "):
        assert "ALLOW WRITE" in tenantry(*explain, typed)
    for typed, meant in [
        ("x", "/queue/T.acme.x"),
        ("/topic/é", "/topic/T.acme.é"),
        ("queue/T.acme.x/", "/queue/T.acme.x"),
        ("/Topic/t.ACME.X", "/topic/T.acme.X"),
        ("'/queue/T.acme.x'", "/queue/T.acme.x"),
        ("/queue/T.globex.x", None),
    ]:
        done = attempt(*explain, typed)
        assert done.returncode == 1
        assert f"did you mean '{meant}'?" in done.stderr if meant else "did you mean" not in done.stderr


def test_a_mistyped_recipient_is_not_reported_as_a_missing_file(east):
    seal = ["seal", "--dir", east.enroll("acme").dir, "--dest", "T.acme.x", "--to"]
    assert "give region/agent" in refusal(*seal, "a2", "-", input="")
    assert "did you mean 'a-2'" in refusal(*seal, "east/a 2", "-", input="")


def test_a_password_file_may_have_blank_lines_and_stray_spaces_get_a_warning(east, tmp_path):
    file, out, node = tmp_path / "password", tmp_path / "a1.p12", east.enroll("acme")
    for text, password in [("\ufeff \r\nchange it\r\n  \r\n", "change it"), ("changeit \n", "changeit ")]:
        file.write_bytes(text.encode())
        done = attempt("export", "--dir", node.dir, "--out", out, "--password-file", file)
        assert pkcs12.load_pkcs12(out.read_bytes(), password.encode()).cert.certificate == node.leaf()
        assert ("ends with a space" in done.stderr) == password.endswith(" ")
    file.write_bytes(b"")
    assert "is empty" in refusal("verify", "--dir", node.dir, "--dest", "x", "--signature-file", file, file)
