"""Several servers of one region or global, on copies of its directory."""

import shutil

from harness.processes import TENANTRY, Server, free_port


class Replica(Server):
    def __init__(self, service, number):
        super().__init__(service.dir.with_name(f"{service.dir.name}-server{number}"))
        shutil.copytree(service.dir, self.dir, dirs_exist_ok=True, ignore=shutil.ignore_patterns("audit*", ".*"))
        self.kind, self.port = service.kind, free_port()
        self.url = f"https://127.0.0.1:{self.port}"

    def launch(self):
        command = [TENANTRY, self.kind, "serve", "--dir", self.dir, "--listen", f"127.0.0.1:{self.port}"]
        return self.spawn(command, "is listening on")


def replicate(world, service, count):
    """Starts servers of a service that is on PostgreSQL, and makes their URLs its own."""
    servers = [world.own(Replica(service, number)) for number in range(count)]
    service.run("set", *(flag for server in servers for flag in ("--url", server.url)))
    return [server.ready() for server in [server.launch() for server in servers]]
