"""A real kube-apiserver and its etcd, on loopback. .ci/run installs both from conda-forge."""

import json
import shutil
import ssl
import urllib.error
import urllib.request

import pytest

from harness.company import Ca, openssl
from harness.processes import PATIENCE, ROOT, Server, free_port, wait_until

ADMIN = "admin-token-of-the-test"


def tool(name):
    """The path of a program that is not Debian's. The test skips without it."""
    found = shutil.which(name, path=ROOT / "build" / "tools" / "bin") or shutil.which(name)
    return found or pytest.skip(f"{name} is not installed")


class Etcd(Server):
    def __init__(self, directory):
        super().__init__(directory)
        self.url, self._peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))

    def launch(self):
        clients = [f"--{it}-client-urls={self.url}" for it in ("listen", "advertise")]
        peers = [f"--{it}-peer-urls={self._peers}" for it in ("listen", "initial-advertise")]
        command = [tool("etcd"), f"--data-dir={self.dir}", "--unsafe-no-fsync", *clients, *peers]
        return self.spawn([*command, f"--initial-cluster=default={self._peers}"], "ready to serve client requests")


class Kubernetes(Server):
    """It signs service accounts' tokens with the last of its `keys`, and publishes them all."""

    def __init__(self, world):
        super().__init__(world.dir / "kubernetes")
        self._etcd, self.ca = world.own(Etcd(self.dir / "etcd")).start(), Ca(self.dir / "ca")
        self.port, self._tls, self.keys = free_port(), self.ca.server("127.0.0.1"), []
        self.url = f"https://127.0.0.1:{self.port}"
        (self.dir / "users.csv").write_text(f"{ADMIN},admin,admin,system:masters\n")
        self.add_key("RSA")

    def add_key(self, kind):
        self.keys.append(self.dir / f"signing-{free_port()}.key")
        command = ["ecparam", "-genkey", "-noout", "-name", "prime256v1"] if kind == "EC" else ["genrsa"]
        openssl(*command, "-out", self.keys[-1])

    def launch(self):
        flags = {
            "etcd-servers": self._etcd.url,
            "bind-address": "127.0.0.1",
            "secure-port": self.port,
            "advertise-address": "127.0.0.1",
            "endpoint-reconciler-type": "none",
            "service-cluster-ip-range": "10.0.0.0/24",
            "tls-cert-file": self._tls[0],
            "tls-private-key-file": self._tls[1],
            "token-auth-file": self.dir / "users.csv",
            "authorization-mode": "RBAC",
            "service-account-issuer": self.url,
            "service-account-signing-key-file": self.keys[-1],
        }
        keys = [f"--service-account-key-file={key}" for key in self.keys]
        return self.spawn([tool("kube-apiserver"), *(f"--{it}={flags[it]}" for it in flags), *keys], "Serving securely")

    def ready(self):
        super().ready()
        wait_until(lambda: self.call("GET", "/readyz")[0] == 200, 3 * PATIENCE, "kube-apiserver")
        return self

    def call(self, method, path, body=None):
        """Returns the status and the body."""
        headers = {"Authorization": f"Bearer {ADMIN}", "Content-Type": "application/json"}
        request = urllib.request.Request(self.url + path, body and json.dumps(body).encode(), headers, method=method)
        tls = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=self.ca.pem))
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({}), tls).open(request) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as refusal:
            return refusal.code, refusal.read().decode()

    def token(self, namespace, account, audience=None):
        """A token of a service account, which is made if need be."""
        accounts = f"/api/v1/namespaces/{namespace}/serviceaccounts"
        self.call("POST", "/api/v1/namespaces", {"metadata": {"name": namespace}})
        self.call("POST", accounts, {"metadata": {"name": account}})
        code, body = self.call("POST", f"{accounts}/{account}/token", {"spec": {"audiences": audience and [audience]}})
        assert code == 201, body
        return json.loads(body)["status"]["token"]
