"""The stock JMS client, run in a JVM that takes orders in JSON."""

import itertools
import json
import subprocess
import threading

from harness.clients import Client, Message, Refused
from harness.processes import ROOT, Server, tenantry

JAR = ROOT / "java-plugin" / "target" / "tenantry-activemq.jar"
# Starting quickly matters more here than running quickly.
QUICK = ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-Xmx512m"]
QUICK += ["-XX:+UnlockDiagnosticVMOptions", "-XX:-BytecodeVerificationRemote"]
# Debian's ActiveMQ 5.17 client, which has javax.jms and nothing of jakarta.jms.
JAVAX_CLIENT = [
    f"/usr/share/activemq/lib/{name}.jar"
    for name in (
        "activemq-client",
        "geronimo-jms_1.1_spec",
        "geronimo-j2ee-management-1.1-spec",
        "hawtbuf",
        "slf4j-api",
    )
]


def java(version="6.2.7", flags=QUICK):
    return ["java", *flags, "-cp", f"{ROOT}/build/java:{JAR}:{ROOT}/build/activemq-{version}/*"]


def key_store_flags(identity, folder):
    """The JVM's own flags that give a program which knows nothing of Tenantry an identity."""
    store = folder / f"{identity.tenant}.p12"
    tenantry("export", "--dir", identity.dir, "--out", store, "--password", "secret")
    settings = {"keyStore": store, "trustStore": store, "keyStorePassword": "secret", "trustStorePassword": "secret"}
    return [f"-Djavax.net.ssl.{name}={value}" for name, value in settings.items()]


class Jvm(Server):
    def __init__(self, directory):
        super().__init__(directory)
        self._turn = threading.Lock()

    def launch(self):
        return self.spawn([*java(), "Driver"], "", stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def call(self, op, **arguments):
        with self._turn:
            self.process.stdin.write(json.dumps({"op": op, **arguments}, default=str).encode() + b"\n")
            self.process.stdin.flush()
            reply = json.loads(self.process.stdout.readline())
        if "error" in reply:
            raise Refused(reply["error"])
        return reply["result"]


class Jms(Client):
    _numbers = itertools.count()

    def __init__(self, jvm, url, **options):
        self._jvm = jvm
        self._process = jvm.process
        self._number = next(self._numbers)
        self.connection_id = self.call("connect", url=url, **options)

    def call(self, op, **arguments):
        return self._jvm.call(op, client=self._number, **arguments)

    def send(self, destination, body, **options):
        content = {"text": body} if isinstance(body, str) else {"bytes": body.hex()}
        self.call("send", destination=destination, **content, **options)

    def subscribe(self, destination, durable=None, reject=False):
        self.call("subscribe", destination=destination, durable=durable, reject=reject)

    def temporary_queue(self):
        """Makes a temporary queue, subscribes to it, and returns its name."""
        name = self.call("temporary")
        self.subscribe(name)
        return name

    def temporary_topic(self):
        name = self.call("temporary", topic=True)
        self.subscribe(name)
        return name

    def probe(self, command, **arguments):
        self.call("probe", command=command, **arguments)

    def poll(self, timeout, check=False):
        reply = self.call("receive", timeout=timeout, check=check)
        return reply and Message(bytes.fromhex(reply["bytes"]), reply["headers"])

    def wait_closed(self, timeout):
        return self.call("wait_closed", timeout=timeout)

    def close(self):
        if self._process.poll() is None:
            self.call("close")
