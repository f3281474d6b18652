"""What an operator's own tools see of a region: exit codes, status, plain HTTP, and another clock."""

import glob
import http.client
import json
import os
import ssl
import subprocess
from urllib.parse import urlsplit

from harness.processes import PATIENCE, TENANTRY, Server, tenantry


def attempt(*arguments, env=None, **options):
    """Runs the CLI, whatever comes of it."""
    command = [TENANTRY, *map(str, arguments)]
    environment = {**os.environ, **(env or {})}
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, env=environment, **options)


def refusal(*arguments, **options):
    """Runs the CLI, which must fail, and returns what it said."""
    done = attempt(*arguments, **options)
    assert (done.returncode, done.stdout) == (1, ""), done
    return done.stderr


def status(directory):
    return json.loads(tenantry("status", "--dir", directory, "--json"))


def scope(service, region):
    """The scope of a region at a service, once its record has arrived."""
    known = (it for it in status(service.dir)["regions"] if it["name"] == region and it["record_age"] is not None)
    return next(known, {}).get("scope")


def judgement(broker, client):
    """`allowed`, or the step at which `tenantry explain` stops a client that writes to its own tenant."""
    destination = f"/queue/T.{client.tenant}.x"
    done = attempt("explain", "--dir", broker.dir, "--cert", client.dir / "cert.pem", "write", destination)
    failed = [line.split()[0] for line in done.stdout.splitlines() if "FAILED" in line]
    assert done.returncode == len(failed), done
    return failed[0] if failed else "allowed"


def watch(world, identity, env=None):
    """Keeps an identity directory fresh, as a broker would."""
    watcher = world.own(Server(identity.dir))
    command = [TENANTRY, "refresh", "--dir", identity.dir, "--watch"]
    return watcher.spawn(command, "keeping", env={**os.environ, **(env or {})}).ready()


def request(url, method="GET", body=None, ca=None):
    """Returns the status and the body. Without `ca`, the server's certificate is not checked."""
    parts = urlsplit(url)
    if parts.scheme == "http":
        connection = http.client.HTTPConnection(parts.netloc, timeout=PATIENCE)
    else:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if ca:
            context.load_verify_locations(ca)
        else:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        connection = http.client.HTTPSConnection(parts.netloc, timeout=PATIENCE, context=context)
    try:
        connection.request(method, parts.path, body)
        response = connection.getresponse()
        return response.status, response.read().decode()
    finally:
        connection.close()


class Clock:
    """A wall clock, through libfaketime, that can be stepped under running programs. Monotonic time stays true."""

    def __init__(self, file, offset=0):
        libraries = glob.glob("/usr/lib/*/faketime/libfaketimeMT.so.1")
        assert libraries, "install the faketime package"
        self._file = file
        self.env = {
            "LD_PRELOAD": libraries[0],
            "FAKETIME_TIMESTAMP_FILE": str(file),
            "FAKETIME_NO_CACHE": "1",
            "FAKETIME_DONT_FAKE_MONOTONIC": "1",
            "FAKETIME_FORCE_MONOTONIC_FIX": "0",
            "NO_FAKE_STAT": "1",
        }
        self.set(offset)

    def set(self, seconds):
        draft = self._file.with_suffix(".draft")
        draft.write_text(f"{seconds:+d}\n")
        draft.replace(self._file)
