"""Starting, watching and ending programs."""

import json
import os
import re
import socket
import subprocess
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
OUT = Path(os.environ.get("TENANTRY_OUT", ROOT / "target" / "debug"))
TENANTRY = OUT / "tenantry"
PATIENCE = 30

# Each port stays claimed through an abstract socket, so that parallel workers never pick the same one.
_claims = []


def free_port():
    """A loopback port below the range that outgoing connections use, so a server can come back to it."""
    for port in range(20000, 32000):
        claim = socket.socket(socket.AF_UNIX)
        try:
            claim.bind(f"\0tenantry-test-port-{port}")
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", port))
        except OSError:
            claim.close()
            continue
        _claims.append(claim)
        return port
    raise RuntimeError("no free port")


def wait_until(condition, timeout=PATIENCE, what="the condition"):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.02)
    return value


def tenantry(*arguments):
    """Runs the CLI, and returns what it printed."""
    done = subprocess.run([TENANTRY, *map(str, arguments)], capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def events_in(audit_log, kinds):
    """The events of these kinds that have been written whole."""
    events = [json.loads(line) for line in audit_log.read_text().splitlines(keepends=True) if line.endswith("\n")]
    return [event for event in events if event["event"] in kinds]


class Exited(Exception):
    """A server ended before it was ready. The message is its log."""


class Server:
    """A program that can be stopped and started again, with its output in a file."""

    def __init__(self, directory):
        self.dir = Path(directory)
        self.dir.mkdir(parents=True, exist_ok=True)
        self.process = None
        self._log = self.dir.with_name(self.dir.name + ".log")
        self._ready = None

    def spawn(self, command, ready, **options):
        """Starts the program. It is ready once its output holds `ready`."""
        with self._log.open("ab") as log:
            self._ready = (log.tell(), ready.encode())
            options = {"stdin": subprocess.DEVNULL, "stdout": log, **options}
            self.process = subprocess.Popen(list(map(str, command)), stderr=log, **options)
        return self

    def ready(self):
        offset, text = self._ready

        def is_ready():
            ended = self.process.poll() is not None
            output = self._log.read_bytes()[offset:]
            if ended:
                raise Exited(output.decode(errors="replace"))
            return text in output

        wait_until(is_ready, 3 * PATIENCE, f"{text!r} in {self._log}")
        return self

    def launch(self):
        """Starts the program without waiting for it."""
        raise NotImplementedError

    def start(self):
        return self.launch().ready()

    def log(self):
        return self._log.read_text(errors="replace")

    def wait_for_log(self, text):
        wait_until(lambda: text in self.log(), what=f"{text!r} in {self._log}")

    def memory(self, field="VmRSS"):
        """Bytes of memory, now or (`VmHWM`) at the peak."""
        with open(f"/proc/{self.process.pid}/status") as status:
            return int(re.search(rf"{field}:\s+(\d+)", status.read())[1]) * 1024

    def processor_seconds(self):
        with open(f"/proc/{self.process.pid}/stat") as stat:
            return sum(map(int, stat.read().rpartition(")")[2].split()[11:13])) / os.sysconf("SC_CLK_TCK")

    def stop(self):
        self.process.terminate()
        self._reap()

    def kill(self):
        if self.process:
            self.process.kill()
            self._reap()

    def _reap(self):
        self.process.wait(PATIENCE)
        for pipe in filter(None, (self.process.stdin, self.process.stdout)):
            pipe.close()
