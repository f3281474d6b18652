"""A real BlazingMQ broker with the plugin, and a client that speaks its handshake directly."""

import base64
import json
import os
import socket
import struct
from pathlib import Path

from harness.processes import OUT, PATIENCE, Server, free_port

PREFIX = Path(os.environ["BLAZINGMQ_PREFIX"]) if os.environ.get("BLAZINGMQ_PREFIX") else None
BUILD = OUT / "blazingmq"
AUDIENCE = "bmq-1"
CONTROL, HEARTBEAT_REQUEST, HEARTBEAT_RESPONSE, AUTHENTICATION = 1, 11, 12, 15


def _value(value):
    kind = {bool: "boolVal", int: "intVal"}.get(type(value))
    return {kind: value} if kind else {"stringVal": str(value)}


class BlazingMQ(Server):
    """One node on loopback, with the in-memory domain `T.acme`."""

    def __init__(self, directory, identity_dir, *, anonymous=False, authorizer=True, **settings):
        super().__init__(directory)
        self.port = free_port()
        self.url = f"tcp://127.0.0.1:{self.port}"
        settings = {"identityDir": identity_dir, "audience": AUDIENCE, "allowed_tenants": "acme", **settings}
        settings = [{"key": key, "value": _value(value)} for key, value in settings.items()]
        self.security = {
            "plugins": {"libraries": [str(BUILD)], "enabled": ["TenantryAuthenticator", "TenantryAuthorizer"]},
            "authentication": {
                "authenticators": [{"name": "TenantryAuthenticator", "settings": settings}],
                **({} if anonymous else {"anonymousCredential": {"disallow": {}}}),
            },
            "authorization": {"authorizer": {"name": "TenantryAuthorizer"}} if authorizer else {},
        }

    def _broker(self):
        line = "%s %c %m\n"
        queue = {"queueSize": 5000, "queueSizeLowWatermark": 1000, "queueSizeHighWatermark": 2000}
        listener = {"name": "loopback", "address": "127.0.0.1", "port": self.port}
        tcp = {"name": "tcp", "port": self.port, "ioThreads": 1, "lowWatermark": 1 << 20, "highWatermark": 1 << 24}
        log = {"fileName": "logs/broker", "fileMaxAgeDays": 1, "rotationBytes": 1 << 28, "logfileFormat": line}
        log |= {"consoleFormat": line, "loggingVerbosity": "INFO", "consoleSeverityThreshold": "INFO"}
        log["syslog"] = {"enabled": False}
        return {
            "taskConfig": {"allocatorType": "NEWDELETE", "logController": log},
            "appConfig": {
                "brokerInstanceName": "test",
                "brokerVersion": 999999,
                "configVersion": 999999,
                "hostName": "localhost",
                "hostDataCenter": "UNSPECIFIED",
                "dispatcherConfig": {
                    pool: {"numProcessors": 1, "processorConfig": queue} for pool in ("sessions", "queues", "clusters")
                },
                "stats": {"snapshotInterval": 1, "printer": {"printInterval": 60, "file": "logs/stats"}},
                "networkInterfaces": {"tcpInterface": {**tcp, "listeners": [listener]}},
                **self.security,
            },
        }

    def _clusters(self):
        node = {"id": 0, "name": "localhost", "dataCenter": "UNSPECIFIED", "transport": {"tcp": {"endpoint": self.url}}}
        sizes = {f"max{file}FileSize": 1 << 23 for file in ("Data", "Journal", "Qlist", "CSL")}
        partitions = {"numPartitions": 1, "location": "store", "archiveLocation": "store/archive", **sizes}
        cluster = {"name": "local", "nodes": [node], "partitionConfig": partitions}
        return {"myClusters": [{**cluster, "masterAssignment": "E_LEADER_IS_MASTER_ALL"}], "proxyClusters": []}

    def launch(self):
        limits = {"bytes": 1 << 20, "messages": 1000}
        storage = {"config": {"inMemory": {}}, "domainLimits": limits, "queueLimits": limits}
        domain = {"mode": {"priority": {}}, "consistency": {"eventual": {}}, "storage": storage, "messageTtl": 300}
        for folder in ("etc/domains", "logs", "store/archive"):
            (self.dir / folder).mkdir(parents=True, exist_ok=True)
        for name, content in {
            "bmqbrkrcfg": self._broker(),
            "clusters": self._clusters(),
            "domains/T.acme": {"definition": {"location": "local", "parameters": domain}},
        }.items():
            (self.dir / "etc" / f"{name}.json").write_text(json.dumps(content))
        environment = {**os.environ, "BMQ_PREFIX": "."}
        command = [PREFIX / "bin" / "bmqbrkr.tsk", "etc"]
        return self.spawn(command, "BMQbrkr started successfully", cwd=self.dir, env=environment)


class RawClient:
    """Each request returns the broker's reply, or None once the broker has closed the connection."""

    def __init__(self, broker):
        self._socket = socket.create_connection(("127.0.0.1", broker.port), PATIENCE)
        self._reader = self._socket.makefile("rb")

    def _send(self, kind, body=b""):
        self._socket.sendall(struct.pack(">IBBBB", 8 + len(body), 0x40 | kind, 2, 0x20 if body else 0, 0) + body)

    def read(self):
        try:
            while header := self._reader.read(8):
                body = self._reader.read(int.from_bytes(header[:4], "big") - 8)
                if header[4] & 0x3F != HEARTBEAT_REQUEST:
                    return json.loads(body[: -body[-1]])
                self._send(HEARTBEAT_RESPONSE)
        except ConnectionError:
            pass
        return None

    def _request(self, kind, message):
        body = json.dumps(message).encode()
        padding = 4 - len(body) % 4
        self._send(kind, body + bytes([padding]) * padding)
        return self.read()

    def authenticate(self, login, mechanism="TENANTRY"):
        data = base64.b64encode(login.encode() if isinstance(login, str) else login).decode()
        reply = self._request(AUTHENTICATION, {"authenticationRequest": {"mechanism": mechanism, "data": data}})
        return reply and reply["authenticationResponse"]

    def negotiate(self, client_type="E_TCPCLIENT"):
        """Whether the broker opens a session."""
        identity = {"protocolVersion": 1, "sdkVersion": 999999, "sdkLanguage": "E_CPP", "clientType": client_type}
        identity |= {"features": "PROTOCOL_ENCODING:JSON", "clusterNodeId": -1, "processName": "test", "sessionId": 1}
        reply = self._request(CONTROL, {"clientIdentity": identity})
        return bool(reply) and reply["brokerResponse"]["result"]["category"] == "E_SUCCESS"

    def admin(self, command):
        return self._request(CONTROL, {"rId": 1, "adminCommand": {"command": command}})["adminCommandResponse"]["text"]

    def close(self):
        self._reader.close()
        self._socket.close()
