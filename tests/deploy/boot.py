"""The steps of docs/install.md, from an empty database to a message through a workload's proxy."""

import re
import shlex

from deploy.cluster import ACCOUNT, Namespace

from harness.operator import request
from harness.processes import tenantry, wait_until
from harness.stomp_client import Stomp

DIR = ["--dir", "/var/lib/tenantry"]


def start_region(cluster, name, runtime, replicas, passphrase=None):
    """Returns the namespace, the chart's values and notes, and the region's pods with their servers."""
    namespace, directory = Namespace(cluster, name), cluster.world.dir / name
    files, flags = {"database-ca.pem": cluster.postgres.ca.pem.read_text()}, []
    if passphrase:
        files["passphrase"], flags = passphrase, ["--passphrase-file", directory.with_suffix(".passphrase")]
        flags[1].write_text(passphrase)
    url = f"https://mq-region.{name}.svc:7443"
    tenantry(
        "region",
        "init",
        "--dir",
        directory,
        "--name",
        "east",
        "--url",
        url,
        "--store",
        cluster.postgres.database(),
        *flags,
    )
    namespace.secret("tenantry-region", {**files, **{it.name: it.read_text() for it in directory.glob("store.*")}})
    region = {"replicas": replicas, "passphrase": bool(passphrase), "databaseCa": str(cluster.postgres.ca.pem)}
    values = {"region": region, "broker": {"settings": "tenant_max_connections = 7\n"}}
    notes = namespace.helm("mq", values)
    assert url in notes
    pods = namespace.make_pods("deployments", "mq-region", runtime)

    # There is no cluster DNS, so the region goes by the addresses behind its Service.
    urls = [f"--url=https://{address}" for address in namespace.endpoints("mq-region", 7443)]
    tenantry("region", "set", "--dir", directory, *urls)
    if passphrase:
        flags[1].unlink()
    servers = [server.ready() for server in [pod.launch("region") for pod in pods]]
    for pod in pods:
        probe = pod.containers["region"]["readinessProbe"]["httpGet"]
        assert request(f"http://{pod.address(probe['port'])}{probe['path']}")[0] == 200
    return namespace, values, notes, pods, servers


def pass_a_message(cluster, runtime):
    system, values, notes, regions, servers = start_region(cluster, "messaging", runtime, replicas=2)
    asked = re.search(r"-- tenantry (token create .*?) > token", notes.replace("\\\n", ""))[1]
    token = regions[0].run("region", *shlex.split(asked.replace("mq-broker.messaging.svc", "127.0.0.1")))
    system.secret(re.search(r"secret generic (\S+)", notes)[1], {"token": token})
    [broker] = system.make_pods("statefulsets", "mq-broker", runtime)
    running = broker.launch("broker").ready()

    discovery = ["--discover", f"--discovery-ca={ACCOUNT}/ca.crt", f"--discovery-token-file={ACCOUNT}/token"]
    rule = ["--iss", cluster.api.url, "--audience=tenantry", "--subject=system:serviceaccount:*", "--tenant=acme"]
    regions[0].run("region", "issuer", "add", *DIR, "--name=k8s", *discovery, *rule)
    token = regions[1].run("region", "token", "create", *DIR, "--issuer=k8s")
    workload = {"token": token, "container": {"image": "web"}}
    system.helm("mq", {**values, "workloads": {"web": workload}})
    shop, off = Namespace(cluster, "shop"), {"enabled": False}
    elsewhere = {**workload, "broker": "mq-broker.messaging.svc:61614", "replicas": 2}
    shop.helm("shop", {"region": off, "broker": off, "workloads": {"till": elsewhere}})

    # One server does the rest.
    servers[0].kill()
    [web], tills = (
        system.make_pods("deployments", "mq-web", runtime),
        shop.make_pods("deployments", "shop-till", runtime),
    )
    assert [pod.run("enroll") for pod in (web, *tills)] == ["acme|east|mq-web", *["acme|east|shop-till"] * 2]
    assert "volumeMounts" not in web.containers["application"]
    web.run("proxy", "refresh", "--dir=/var/lib/tenantry/identity", "--renew")
    [server.ready() for server in [pod.launch("proxy") for pod in (web, tills[1])]]

    def client(pod):
        return cluster.world.closing(Stomp(int(pod.address(61613).partition(":")[2])))

    client(tills[1]).send("/queue/T.acme.orders", "12 crates", persistent=True)
    running.stop()
    # The token is spent by now, and the volume holds the identity and the message.
    broker.launch("broker").ready()
    receiver = client(web)
    receiver.subscribe("/queue/T.acme.orders")
    message = receiver.receive()
    assert (message.text, message.headers["JMSXUserID"]) == ("12 crates", "acme|east|shop-till")
    limit = 'tenantry_broker_connections_limit{tenant="acme"} 7'
    wait_until(lambda: limit in request(f"http://{broker.address('metrics')}/metrics")[1])
