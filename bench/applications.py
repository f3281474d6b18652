"""What an unchanged application pays: for `tenantry proxy`, and its region for connections that outlive renewal.

Usage: applications.py [proxy] [renewals]

CLIENTS sets the number of renewing clients, and LEAF_SECONDS their leaves' lifetime. ROUNDS shortens `proxy`.
"""

from __future__ import annotations

import base64
import http.client
import itertools
import json
import os
import re
import resource
import socket
import ssl
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, Union

import jwt
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from harness.activemq import ActiveMQ
from harness.operator import request
from harness.processes import OUT, TENANTRY, free_port
from harness.standalone import Standalone
from harness.trust import Identity, Region
from harness.world import World

ROUNDS = int(os.environ.get("ROUNDS", 7))
SECONDS = 2
CLIENTS = int(os.environ.get("CLIENTS", 10_000))
LIFETIME = int(os.environ.get("LEAF_SECONDS", 300))
LOADS = {
    "topic, one to one": ("topic", "fan", 1),
    "topic, one to ten": ("topic", "fan", 10),
    "persistent, 1 producer, 1 in flight": ("queue", "persistent", 1, 1),
    "persistent, 16 producers, 100 each": ("queue", "persistent", 16, 100),
}
Broker = Union[Standalone, ActiveMQ]
_numbers = itertools.count()


def load(protocol: str, port: int, client: Identity, seconds: int, kind: object, mode: object, *rest: object) -> float:
    destination = f"/{kind}/T.{client.tenant}.bench{next(_numbers)}"
    command = [OUT / "examples" / "load", protocol, port, client.dir, destination, mode, seconds, *rest]
    return float(subprocess.check_output(list(map(str, command)), timeout=120))


def proxy(world: World) -> None:
    """The same load with the client's own TLS, and through the proxy, in interleaved rounds."""
    region = world.region()
    client = region.enroll("acme")
    classic = world.activemq(region, listeners=("stomp+ssl",))
    classic.flags, classic.journal, classic.attributes = ["-Xmx2g"], "32mb", {"useJmx": "false"}
    brokers: dict[str, Broker] = {"standalone": world.standalone(region), "ActiveMQ": classic}
    for name, broker in brokers.items():
        through = world.proxy(client, broker.start().stomp_port)
        if isinstance(broker, ActiveMQ):
            load("stomp", broker.stomp_port, client, ROUNDS + 3, "topic", "fan", 2)
        print(f"Through the proxy to {name}: messages a second, and the ratio to a direct connection")
        for title, arguments in LOADS.items():
            ways = (("stomp", broker.stomp_port), ("proxied", through.port))
            rounds = [[load(*way, client, SECONDS, *arguments) for way in ways] for _ in range(ROUNDS)]
            direct, proxied = (statistics.median(figures) for figures in zip(*rounds))
            ratios = sorted(second / first for first, second in rounds)
            spread = f"{statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
            print(f"  {title:38} {direct:12,.0f} {proxied:12,.0f}  {spread}", flush=True)
        print(f"  the proxy's memory at the peak: {through.peak_memory() / 1e6:.1f} MB", flush=True)
        through.kill()
        broker.kill()


class Agents:
    """Many agents in this one process, which speak the region's routes themselves."""

    def __init__(self, region: Region, scratch: Path, ca: Path) -> None:
        token = region.token("--tenant", "acme", "--uses", "unlimited").removeprefix("tenantry1_")
        secret = base64.urlsafe_b64encode(base64.urlsafe_b64decode(token + "==")[33:65]).rstrip(b"=").decode()
        self._scratch, self._ca = scratch, ca
        trust = ssl.create_default_context(cafile=ca)
        self._region = http.client.HTTPSConnection(region.url.removeprefix("https://"), context=trust)
        self.keys = [ec.generate_private_key(ec.SECP256R1()) for _ in range(CLIENTS)]
        builder = x509.CertificateSigningRequestBuilder().subject_name(x509.Name([]))
        csrs = [builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM) for key in self.keys]
        self.start = time.time()
        bodies = (json.dumps({"secret": secret, "agent": f"a{at}", "csr": it.decode()}) for at, it in enumerate(csrs))
        self.leaves: list[str] = [self._post("/v1/enroll", body)["leaf"] for body in bodies]
        self.end = time.time() + LIFETIME

    def _post(self, route: str, body: str) -> Any:
        self._region.request("POST", route, body.encode())
        reply = json.load(self._region.getresponse())
        assert "leaf" in reply, reply
        return reply

    def connect(self, at: int, port: int) -> ssl.SSLSocket:
        formats = (serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        leaf = ssl.DER_cert_to_PEM_cert(base64.b64decode(self.leaves[at]))
        self._scratch.write_bytes(self.keys[at].private_bytes(*formats) + leaf.encode())
        context = ssl.create_default_context(cafile=self._ca)
        context.load_cert_chain(self._scratch)
        plain = socket.create_connection(("127.0.0.1", port), 60)
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        stream = context.wrap_socket(plain, server_hostname="127.0.0.1")
        stream.sendall(b"CONNECT\naccept-version:1.2\n\n\0")
        return stream

    def renew(self) -> None:
        self._region.close()
        for key, leaf in zip(self.keys, self.leaves):
            claims = {"iat": int(time.time()), "since": 1 << 62, "sequence": 0}
            self._post("/v1/renew", jwt.encode(claims, key, "ES256", {"typ": "tenantry-renew", "x5c": [leaf]}))


def is_served(stream: ssl.SSLSocket) -> bool:
    try:
        stream.sendall(b"DISCONNECT\nreceipt:last\n\n\0")
        answer = b""
        while b"receipt-id:last" not in answer and (more := stream.recv(4096)):
            answer += more
    except OSError:
        return False
    return b"receipt-id:last" in answer and b"ERROR" not in answer


def renewals(world: World) -> None:
    for name in ("standalone", "ActiveMQ"):
        with World(world.dir / name) as own:
            renewals_on(own, name)


def renewals_on(world: World, name: str) -> None:
    """Each client connects and renews. The questions are counted when every first leaf is over."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    region, metrics = world.own(Region(world.dir / "west", "west")), f"127.0.0.1:{free_port()}"
    region.spawn([TENANTRY, "region", "serve", "--dir", region.dir, "--metrics", metrics], "is listening on").ready()
    settings = {"tenant_max_connections": "unlimited"}
    if name == "standalone":
        broker = world.standalone(region, settings)
    else:
        broker = world.activemq(region, settings, listeners=("stomp+nio+ssl",))
        broker.flags, broker.attributes = ["-Xmx4g"], {"useJmx": "false", "advisorySupport": "false"}
    [port] = broker.start().ports.values()

    region.run("set", "--leaf-ttl", f"{LIFETIME}s")
    agents = Agents(region, world.dir / "agent.pem", broker.identity.dir / "ca.pem")
    streams = [world.closing(agents.connect(at, port)) for at in range(CLIENTS)]
    assert time.time() < agents.start + LIFETIME / 2, "connecting took half of a lifetime; raise LEAF_SECONDS"
    region.run("set", "--leaf-ttl", "24h")
    agents.renew()
    time.sleep(agents.end + 2 - time.time())

    counter = re.search(r"^tenantry_renewal_questions_total (\d+)", request(f"http://{metrics}/metrics")[1], re.M)
    served = sum(map(is_served, streams))
    assert counter and served == len(streams), f"only {served:,} of {len(streams):,} connections are open"
    print(f"{CLIENTS:,} clients of {name}, enrolled within {agents.end - LIFETIME - agents.start:.0f} s")
    print(
        f"  all {served:,} connections outlived leaves of {LIFETIME} s, and questions to the region: {counter[1]}",
        flush=True,
    )


def main() -> None:
    parts = {"proxy": proxy, "renewals": renewals}
    if not set(sys.argv[1:]) <= set(parts):
        sys.exit(__doc__)
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory(dir=OUT) as directory, World(Path(directory)) as world:
            parts[name](world)


if __name__ == "__main__":
    main()
