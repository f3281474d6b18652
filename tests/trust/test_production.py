"""The walkthrough of docs/production.md, run as it is written."""

import os
import re
import signal
import subprocess

from harness.company import Ca, openssl
from harness.kubernetes import Kubernetes
from harness.processes import OUT, PATIENCE, ROOT, events_in, free_port


def test_the_production_walkthrough(world, postgres, hsm):
    cluster, company, home = world.own(Kubernetes(world)).start(), Ca(world.dir / "company", "rsa"), world.dir / "home"
    home.mkdir()
    for name, file in {
        "company.pem": company.pem,
        "company.key": company.key,
        "cluster-ca.pem": cluster.ca.pem,
    }.items():
        (home / name).symlink_to(file)
    (home / "reader.jwt").write_text(cluster.token("tenantry", "region"))
    (home / "web.jwt").write_text(cluster.token("shop", "web", "tenantry"))
    variables = {name: f"127.0.0.1:{free_port()}" for name in ("ONE", "TWO", "THREE")}
    variables |= {"DATABASE": postgres.database(), "KEYS": hsm.uri, "ISSUER": cluster.url}
    variables |= {"BROKER_HOST": "127.0.0.1", "BROKER_PORT": str(free_port()), "PATH": f"{OUT}:{os.environ['PATH']}"}
    script = "".join(re.findall(r"```sh\n(.*?)```", (ROOT / "docs/production.md").read_text(), re.S))

    with (world.dir / "output").open("w") as output:
        options = {"cwd": home, "env": os.environ | variables, "stdout": output, "stderr": output}
        shell = subprocess.Popen(["bash", "-euo", "pipefail", "-c", script], start_new_session=True, **options)
    try:
        code = shell.wait(4 * PATIENCE)
    finally:
        os.killpg(shell.pid, signal.SIGKILL)
    printed = (world.dir / "output").read_text()
    assert code == 0, printed
    assert all(line in printed.splitlines() for line in re.findall(r"# prints (.*)", script)), printed

    chain = home / "web" / "cert.pem"
    openssl("verify", "-CAfile", company.pem, "-untrusted", chain, chain)
    stored = [file.read_bytes() for file in home.glob("east*/*")] + [(home / "east.backup").read_bytes()]
    assert not any(b"PRIVATE KEY" in content for content in [*stored, postgres.dump(variables["DATABASE"])])
    revoked = [event for log in home.glob("east-*/audit.jsonl") for event in events_in(log, ["revoked"])]
    assert [(event["identity"], event["by"].split()[0]) for event in revoked] == [("acme|east|web", "acme|east|bob")]
