"""The chart on a real kube-apiserver. This stands in for the controllers and the kubelet."""

import base64
import itertools
import json
import os
import re
import subprocess

import yaml

from harness.kubernetes import ADMIN, Kubernetes, tool
from harness.postgres import Postgres
from harness.processes import PATIENCE, ROOT, TENANTRY, Server, free_port

CHART = ROOT / "deploy/helm/tenantry"
ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"
_numbers = itertools.count()


def output(command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=3 * PATIENCE, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


class Cluster:
    def __init__(self, world):
        self.world, self.api = world, world.own(Kubernetes(world)).launch()
        self.postgres = world.own(Postgres()).start()
        self.api.ready()
        self.namespaces = {}
        config = {
            "clusters": [
                {"name": "t", "cluster": {"server": self.api.url, "certificate-authority": str(self.api.ca.pem)}}
            ],
            "users": [{"name": "t", "user": {"token": ADMIN}}],
            "contexts": [{"name": "t", "context": {"cluster": "t", "user": "t"}}],
            "current-context": "t",
        }
        (world.dir / "kubeconfig").write_text(json.dumps({"apiVersion": "v1", "kind": "Config", **config}))
        self.environment = {"KUBECONFIG": str(world.dir / "kubeconfig"), "HOME": str(world.dir)}

    def call(self, method, path, body=None):
        code, text = self.api.call(method, path, body)
        assert code in (200, 201), text
        return json.loads(text)


class Namespace:
    """It admits only pods that meet the `restricted` standard."""

    def __init__(self, cluster, name):
        self.cluster, self.name, self.pods = cluster, name, []
        cluster.namespaces[name] = self
        self.core, self.apps = f"/api/v1/namespaces/{name}", f"/apis/apps/v1/namespaces/{name}"
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        cluster.call("POST", "/api/v1/namespaces", {"metadata": {"name": name, "labels": labels}})
        roots = {"metadata": {"name": "kube-root-ca.crt"}, "data": {"ca.crt": cluster.api.ca.pem.read_text()}}
        cluster.call("POST", f"{self.core}/configmaps", roots)
        cluster.call("POST", f"{self.core}/serviceaccounts", {"metadata": {"name": "default"}})

    def secret(self, name, files):
        self.cluster.call("POST", f"{self.core}/secrets", {"metadata": {"name": name}, "stringData": files})

    def helm(self, release, values):
        """Installs or upgrades, and returns the notes."""
        command = [tool("helm"), "upgrade", "--install", release, CHART, "--namespace", self.name, "--values", "-"]
        values = yaml.safe_dump({"image": {"repository": "tenantry"}, **values})
        return output(command, input=values, env=self.cluster.environment)

    def make_pods(self, kind, name, runtime):
        """What the controller of a Deployment or StatefulSet would make."""
        spec = self.cluster.call("GET", f"{self.apps}/{kind}/{name}")["spec"]
        template, claims = spec["template"], [it["metadata"]["name"] for it in spec.get("volumeClaimTemplates", [])]
        template["spec"]["volumes"] += [{"name": it, "persistentVolumeClaim": {"claimName": it}} for it in claims]
        template["metadata"]["generateName"] = f"{name}-"
        made = [self.cluster.call("POST", f"{self.core}/pods", template) for _ in range(spec["replicas"])]
        pods = [Pod(self, it, runtime) for it in made]
        self.pods += pods
        return pods

    def endpoints(self, service, port):
        """The loopback addresses that stand for a port of a Service."""
        spec = self.cluster.call("GET", f"{self.core}/services/{service}")["spec"]
        [target] = [it["targetPort"] for it in spec["ports"] if it["port"] == port]
        return [it.address(target) for it in self.pods if spec["selector"].items() <= it.metadata["labels"].items()]


class Pod:
    """Its ports become free ones on loopback. `runtime` makes a container's command line."""

    def __init__(self, namespace, pod, runtime):
        self.namespace, self.metadata, self.spec, self._runtime = namespace, pod["metadata"], pod["spec"], runtime
        self.dir, self._ports = namespace.cluster.world.dir / f"pod{next(_numbers)}", {}
        self.containers = {it["name"]: it for it in self.spec.get("initContainers", []) + self.spec["containers"]}
        for volume in self.spec["volumes"]:
            folder = self.dir / volume["name"]
            folder.mkdir(parents=True)
            [(kind, source)] = [it for it in volume.items() if it[0] != "name"]
            for name, content in self._files(kind, source).items():
                (folder / name).write_text(content)
                (folder / name).chmod(source["defaultMode"])
            for path in [folder, *folder.iterdir()] if os.geteuid() == 0 else []:
                os.chown(path, 0, self.spec["securityContext"]["fsGroup"])
            folder.chmod(0o2775)

    def _files(self, kind, source):
        call, core = self.namespace.cluster.call, self.namespace.core
        if kind == "projected":
            parts = [self._files(*part) for it in source["sources"] for part in it.items()]
            return {name: content for part in parts for name, content in part.items()}
        if kind == "serviceAccountToken":
            request = {
                "audiences": [source["audience"]] if "audience" in source else [],
                "expirationSeconds": source["expirationSeconds"],
                "boundObjectRef": {"apiVersion": "v1", "kind": "Pod", "name": self.metadata["name"]},
            }
            answer = call("POST", f"{core}/serviceaccounts/{self.spec['serviceAccountName']}/token", {"spec": request})
            return {source["path"]: answer["status"]["token"]}
        data = {}
        if kind == "secret":
            encoded = call("GET", f"{core}/secrets/{source['secretName']}")["data"]
            data = {key: base64.b64decode(value).decode() for key, value in encoded.items()}
        elif kind == "configMap":
            data = call("GET", f"{core}/configmaps/{source['name']}")["data"]
        return {it["path"]: data[it["key"]] for it in source["items"]} if data and "items" in source else data

    def address(self, port):
        named = {it["name"]: it["containerPort"] for box in self.containers.values() for it in box.get("ports", [])}
        port = named.get(port, port)
        if port not in self._ports:
            self._ports[port] = free_port()
        return f"127.0.0.1:{self._ports[port]}"

    def _on_loopback(self, word):
        def service(found):
            return self.namespace.cluster.namespaces[found[2]].endpoints(found[1], int(found[3]))[0]

        word = re.sub(r"(?:0\.0\.0\.0|127\.0\.0\.1):(\d+)$", lambda it: self.address(int(it[1])), word)
        return re.sub(r"([\w-]+)\.([\w-]+)\.svc:(\d+)$", service, word)

    def _command(self, name, arguments=None):
        container = self.containers[name]
        mounts = [
            (self.dir / it["name"] / it.get("subPath", ""), it["mountPath"], it.get("readOnly", False))
            for it in container["volumeMounts"]
        ]
        arguments = arguments or [self._on_loopback(word) for word in container["args"]]
        environment = {it["name"]: it["value"] for it in container.get("env", [])}
        return self._runtime(mounts, environment, list(map(str, arguments)))

    def run(self, name, *arguments):
        """Runs a container to its end or, like `kubectl exec`, another `tenantry` command in it."""
        return output(self._command(name, arguments))

    def launch(self, name):
        server = self.namespace.cluster.world.own(Server(self.dir / f"{name}-container"))
        return server.spawn(self._command(name), "is listening on")


def on_plain_directories(mounts, environment, arguments):
    """Runs the built program, with each mounted path replaced by its volume's."""
    sources = {path: source for source, path, _ in mounts}
    for source, path, _ in mounts:
        folder, name = os.path.split(path)
        if folder in sources and not (sources[folder] / name).exists():
            os.link(source, sources[folder] / name)

    def moved(word):
        return re.sub("|".join(map(re.escape, sources)), lambda it: str(sources[it[0]]), word)

    settings = [f"{name}={moved(value)}" for name, value in environment.items()]
    return ["env", *settings, TENANTRY, *map(moved, arguments)]
