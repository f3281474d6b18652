"""The examples that a new user meets first, run as the README and the quick start print them."""

import os
import re
import subprocess
import sys
from pathlib import Path

from harness.processes import PATIENCE, ROOT, TENANTRY, Server, free_port

ENVIRONMENT = {**os.environ, "PATH": f"{TENANTRY.parent}:{Path(sys.executable).parent}:{os.environ['PATH']}"}


def blocks(page, ports):
    text = (ROOT / page).read_text()
    text = re.sub("|".join(map(str, ports)), lambda it: str(ports[int(it[0])]), text)
    return re.findall(r"^```(\w+)\n(.*?)^```", text, re.M | re.S)


def run(world, command):
    options = {"capture_output": True, "text": True, "timeout": PATIENCE}
    return subprocess.run(["sh", "-c", command], cwd=world.dir, env=ENVIRONMENT, **options)


def test_the_readme_runs_an_unchanged_application_as_either_tenant(world):
    ports = {61613: free_port(), 61614: free_port()}
    (language, program), (_, dev), (_, proxy), (_, command) = blocks("README.md", ports)[1:5]
    assert language == "python" and not re.search(r"(?i:tenantry|ssl)|T\.", program)
    (world.dir / "orders.py").write_text(program)

    def serve(name, script, ready):
        *before, last = script.strip().splitlines()
        shell = ["sh", "-ec", "\n".join([*before, f"exec {last}"])]
        return world.own(Server(world.dir / name)).spawn(shell, ready, cwd=world.dir, env=ENVIRONMENT).ready()

    serve("dev", dev.replace("sandbox", f"sandbox --listen 127.0.0.1:{ports[61614]}"), "--token-file")
    for tenant in ("acme", "globex"):
        server = serve(tenant, proxy.replace("sandbox/acme", f"sandbox/{tenant}"), "is listening on")
        done = run(world, command)
        assert done.stdout == command.partition("# ")[2].replace("acme", tenant), done
        server.stop()


def test_the_quick_starts_sample_works_and_says_why_when_it_is_revoked(world, region, standalone, name):
    broker, identity = standalone().start(), region.enroll("acme", name)
    (world.dir / "ids").mkdir()
    (world.dir / "ids" / "a1").symlink_to(identity.dir)
    [program] = (
        text for language, text in blocks("docs/quick-start.md", {61614: broker.stomp_port}) if language == "python"
    )
    (world.dir / "sample.py").write_text(program)
    done = run(world, "exec python3 sample.py")
    assert (done.returncode, done.stdout) == (0, "MESSAGE 12 crates\n"), done
    witness = world.stomp(broker, identity)
    region.revoke(identity)
    assert witness.wait_closed(PATIENCE)
    done = run(world, "exec python3 sample.py")
    assert done.returncode == 1 and f"{identity} is revoked" in done.stderr, done
