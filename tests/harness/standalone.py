"""The standalone broker, set up through its command line and its TOML file."""

import json
import re
import urllib.error
import urllib.request

from harness.processes import PATIENCE, TENANTRY, Server, events_in, free_port


def toml(table):
    """JSON spells strings, numbers, booleans and lists as TOML does."""
    return "".join(f"{name} = {json.dumps(value, ensure_ascii=False)}\n" for name, value in table.items())


class Standalone(Server):
    """Change the attributes between starts to change the set-up. The ports and the store stay."""

    version = "standalone"

    def __init__(self, directory, identity, settings=None):
        super().__init__(directory)
        self.name = self.dir.name
        self.identity = identity
        self.settings = dict(settings or {})
        # One port serves every protocol. These are the names of ActiveMQ's connectors for them.
        self.ports = dict.fromkeys(("stomp+ssl", "ssl", "mqtt+ssl", "wss", "wss-tickets"), free_port())
        self.metrics_port = free_port()
        self.data = self.dir / "data"
        self.uplink = None
        # The settings file's bytes, in place of those made from `settings` and `uplink`.
        self.file = None
        # A command that runs the broker's.
        self.wrapper = []

    @property
    def stomp_port(self):
        return self.ports["stomp+ssl"]

    @property
    def audit_log(self):
        return self.data / "audit.jsonl"

    def url(self, scheme="ssl"):
        return f"{scheme.partition('-')[0]}://127.0.0.1:{self.ports[scheme]}"

    def events(self, *kinds):
        return events_in(self.audit_log, kinds)

    def uplink_to(self, port, **settings):
        self.uplink = {"address": f"127.0.0.1:{port}", **settings}

    def launch(self):
        config = self.dir / "broker.toml"
        text = toml(self.settings) + (f"[uplink]\n{toml(self.uplink)}" if self.uplink else "")
        config.write_bytes(text.encode() if self.file is None else self.file)
        files = ["--dir", self.identity.dir, "--data", self.data, "--config", config]
        addresses = ["--listen", f"127.0.0.1:{self.stomp_port}", "--metrics", f"127.0.0.1:{self.metrics_port}"]
        return self.spawn([*self.wrapper, TENANTRY, "broker", *files, *addresses], "is listening on")

    def get(self, path):
        """The status and text of a page on the metrics port."""
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with direct.open(f"http://127.0.0.1:{self.metrics_port}{path}", timeout=PATIENCE) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    def metric(self, name, **labels):
        """The value of `tenantry_<name>`, or 0 if it has no such sample."""
        wanted = {label: str(value) for label, value in labels.items()}
        for pairs, value in re.findall(rf"^tenantry_{name}(\{{.*\}})? (\S+)$", self.get("/metrics")[1], re.MULTILINE):
            if dict(re.findall(r'(\w+)="(.*?)"[,}]', pairs)) == wanted:
                return int(float(value))
        return 0

    def unread(self):
        """The bytes that the kernel holds for the broker on each client's socket, by the client's address."""
        with open("/proc/net/tcp") as table:
            rows = [line.split() for line in table]
        established = [row for row in rows if row[1].endswith(f":{self.stomp_port:04X}") and row[3] == "01"]
        return {row[2]: int(row[4].partition(":")[2], 16) for row in established}
