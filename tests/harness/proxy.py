"""`tenantry proxy`, as an application's owner starts it."""

import itertools
import re
from pathlib import Path

from harness.processes import TENANTRY, Server, free_port


class Proxy(Server):
    _numbers = itertools.count()

    def __init__(self, parent, identity, ports, listen=None, flags=()):
        super().__init__(parent / f"proxy-{next(self._numbers)}")
        self.port = None if listen else free_port()
        brokers = [f"--broker=127.0.0.1:{port}" for port in ports]
        self.arguments = ["--dir", identity.dir, "--listen", listen or f"127.0.0.1:{self.port}", *brokers, *flags]

    def launch(self):
        return self.spawn([TENANTRY, "proxy", *self.arguments], "is listening on")

    def peak_memory(self):
        """In bytes."""
        return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())[1]) * 1024
