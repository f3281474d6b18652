"""The brokers that Tenantry is measured beside. Each listens on loopback alone, and asks for a client's certificate.

NATS_SERVER names the nats-server to use, and ARTEMIS the folder of Artemis's jars. `make bench-peers` sets both.
"""

from __future__ import annotations

import getpass
import json
import os
import re
import shutil
import subprocess
import zipfile
from collections.abc import Sequence
from pathlib import Path

from cryptography import x509

from harness.activemq import ActiveMQ
from harness.processes import Server, free_port
from harness.trust import Identity

CURRENT_ACTIVEMQ = "6.3.3"
ARTEMIS_XML = """<configuration xmlns="urn:activemq"><core xmlns="urn:activemq:core">
  <security-enabled>false</security-enabled>
  <jmx-management-enabled>false</jmx-management-enabled>
  <max-disk-usage>-1</max-disk-usage>
  <journal-datasync>true</journal-datasync>
  <journal-buffer-timeout>{timeout}</journal-buffer-timeout>
  <journal-pool-files>10</journal-pool-files>
  <acceptors><acceptor name="stomp">tcp://127.0.0.1:{port}?{options}</acceptor></acceptors>
</core></configuration>
"""


def key_stores(directory: Path, identity: Identity) -> tuple[Path, Path]:
    """A JVM's key store and trust store, with the password `benchmark`."""
    keys, trust, pem = directory / "keys.p12", directory / "trust.p12", identity.dir
    export = ["openssl", "pkcs12", "-export", "-inkey", pem / "key.pem", "-in", pem / "cert.pem", "-out", keys]
    subprocess.run([*map(str, export), "-passout", "pass:benchmark"], check=True)
    add = ["keytool", "-importcert", "-noprompt", "-file", pem / "ca.pem", "-keystore", trust]
    subprocess.run([*map(str, add), "-storepass", "benchmark"], check=True, capture_output=True)
    return keys, trust


class Nats(Server):
    """Each client has an account of its own, by its certificate. JetStream syncs a message before it answers."""

    def __init__(self, directory: Path, identity: Identity, *clients: Identity, jetstream: bool = False) -> None:
        super().__init__(directory)
        self.identity, self.jetstream, self.nats_port = identity, jetstream, free_port()
        self.clients: Sequence[Identity] = clients
        program = shutil.which(os.environ.get("NATS_SERVER", "nats-server"), path=os.environ["PATH"] + ":/usr/sbin")
        assert program, "install nats-server, or name it in NATS_SERVER"
        self.program = program
        self.version = subprocess.check_output([program, "--version"], text=True).rpartition(" v")[2].strip()
        is_recent = tuple(map(int, self.version.split(".")[:2])) >= (2, 15)
        assert is_recent, f"name nats-server 2.15 or later in NATS_SERVER, not {self.version}"

    def _account(self, client: Identity) -> dict[str, object]:
        names = client.leaf().extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        users = [{"user": uri} for uri in names.get_values_for_type(x509.UniformResourceIdentifier)]
        return {"users": users, "jetstream": self.jetstream}

    def launch(self) -> Server:
        files = {"cert_file": "cert.pem", "key_file": "key.pem", "ca_file": "ca.pem"}
        settings = {
            "listen": f"127.0.0.1:{self.nats_port}",
            "tls": {"verify_and_map": True, **{key: str(self.identity.dir / name) for key, name in files.items()}},
            "accounts": {client.tenant: self._account(client) for client in self.clients},
            "jetstream": self.jetstream and {"store_dir": str(self.dir), "sync_interval": "always"},
        }
        config = self.dir / "nats.conf"
        config.write_text(json.dumps(settings, indent=2))
        self.spawn([self.program, f"--config={config}"], "Server is ready")
        return self


class Artemis(Server):
    """Its journal syncs a message before the receipt, through libaio if the machine has that.

    The journal gathers writes for the time of one sync, which is how `artemis create` tunes it.
    """

    def __init__(self, directory: Path, identity: Identity, syncs_a_second: float) -> None:
        super().__init__(directory)
        self.identity, self.timeout, self.ports = identity, round(1e9 / syncs_a_second), {"stomp+ssl": free_port()}
        self.jars = Path(os.environ["ARTEMIS"]).resolve()
        self.version = next(self.jars.glob("artemis-server-*.jar")).stem.rpartition("-")[2]

    def launch(self) -> Server:
        keys, trust = key_stores(self.dir, self.identity)
        options = [
            "protocols=STOMP;anycastPrefix=/queue/;multicastPrefix=/topic/;stompConsumerWindowSize=1048576",
            "tcpSendBufferSize=1048576;tcpReceiveBufferSize=1048576;sslEnabled=true;needClientAuth=true",
            f"keyStorePath={keys};keyStorePassword=benchmark;trustStorePath={trust};trustStorePassword=benchmark",
        ]
        xml = ARTEMIS_XML.format(timeout=self.timeout, port=self.ports["stomp+ssl"], options=";".join(options))
        (self.dir / "etc").mkdir()
        (self.dir / "etc" / "broker.xml").write_text(xml)
        with zipfile.ZipFile(next(self.jars.glob("activemq-artemis-native-*.jar"))) as jar:
            native = Path(jar.extract("lib/linux-x86_64/libartemis-native-64.so", self.dir)).parent
        java = ["java", "-Xmx2g", f"-Djava.library.path={native}", "-cp", f"{self.jars}/*"]
        # A stock installation logs no audit event. Given any other number of arguments, the main class works in /app.
        java.append("-Dorg.slf4j.simpleLogger.log.org.apache.activemq.audit=off")
        main = "org.apache.activemq.artemis.core.server.embedded.Main"
        self.spawn([*java, main, self.dir], "AMQ221007", cwd=self.dir)
        return self

    @property
    def journal(self) -> str:
        return str(re.findall(r"Using (\w+) Journal", self.log())[0])


class BareActiveMQ(ActiveMQ):
    """With no plugin, and its own defaults: KahaDB syncs every commit."""

    def __init__(self, directory: Path, identity: Identity, version: str = "6.2.7") -> None:
        super().__init__(directory, identity, version=version, listeners=("stomp+ssl",))
        self.plugin, self.flags, self.journal, self.attributes = False, ["-Xmx2g"], "32mb", {"useJmx": "false"}
        keys, trust = key_stores(self.dir, identity)
        stores = f'keyStore="{keys}" keyStorePassword="benchmark" trustStore="{trust}" trustStorePassword="benchmark"'
        self.extra = f"<sslContext><sslContext {stores}/></sslContext>"

    def url(self, scheme: str = "stomp+ssl") -> str:
        return f"{super().url(scheme)}?transport.needClientAuth=true"

    def _xml(self) -> str:
        xml: str = super()._xml().replace('prioritizedMessages="true"', "")
        return xml.replace('expireMessagesPeriod="500"', "")


class Mosquitto(Server):
    """It drops no message, and sends as many at once as the standalone broker does. It never syncs one."""

    def __init__(self, directory: Path, identity: Identity) -> None:
        super().__init__(directory)
        self.identity, self.ports = identity, {"mqtt+ssl": free_port()}

    def launch(self) -> Server:
        program, pem = shutil.which("mosquitto", path=os.environ["PATH"] + ":/usr/sbin"), self.identity.dir
        assert program, "install mosquitto"
        settings = [f"user {getpass.getuser()}", "max_queued_messages 0", "max_inflight_messages 1024"]
        settings += ["set_tcp_nodelay true", f"listener {self.ports['mqtt+ssl']} 127.0.0.1"]
        settings += [f"cafile {pem}/ca.pem", f"certfile {pem}/cert.pem", f"keyfile {pem}/key.pem"]
        settings += ["require_certificate true", "use_identity_as_username true"]
        config = self.dir / "mosquitto.conf"
        config.write_text("\n".join(settings) + "\n")
        self.spawn([program, "-c", config], " running")
        return self

    @property
    def version(self) -> str:
        return str(re.findall(r"mosquitto version (\S+)", self.log())[0])
