"""What an operator meets: signals, a low limit on open files, and the certificates of older clients."""

import json
import signal
import socket
import ssl
import subprocess

import pytest
from broker.test_settings import OWN, events, other_pki, round_trip
from broker.wire import Wire

from harness.clients import Refused
from harness.processes import wait_until
from harness.standalone import Standalone
from harness.trust import Identity, tls_context


def test_a_hang_up_does_not_stop_the_broker(standalone, wire):
    broker = standalone().start()
    client = wire(broker)
    for number in (signal.SIGHUP, signal.SIGUSR1, signal.SIGPIPE):
        broker.process.send_signal(number)
        assert round_trip(client, OWN) and round_trip(wire(broker), OWN)
    broker.stop()
    assert broker.process.returncode == 0


def test_a_tenant_that_leaks_connections_leaves_open_files_for_others_and_for_the_audit_log(standalone, wire):
    broker = standalone()
    broker.wrapper = ["prlimit", "--nofile=256:256"]
    assert "the limit on open files is 256" in broker.start().log()
    leaked = {"acme": [], "globex": []}
    for tenant, clients in leaked.items():
        with pytest.raises(Refused, match="keeps its remaining open files for other tenants"):
            for _ in range(256):
                clients.append(wire(broker, tenant))
    assert len(leaked["acme"]) > 4 * len(leaked["globex"]) > 0
    assert round_trip(wire(broker, "initech"), "/queue/T.initech.q", persistent="true")
    assert broker.get("/healthz")[0] == 200
    wait_until(lambda: {it["identity"] for it in events(broker, "refused")} == {"acme|east|a1", "globex|east|a1"})
    assert "Too many open files" not in broker.log()

    roomy = standalone("roomy", tenant_max_connections=50)
    roomy.wrapper = broker.wrapper
    assert "limit on open files" not in roomy.start().log()


def version_1_client(directory, ca):
    """An identity whose certificate has no extensions, as `openssl x509 -req` has long made them."""
    directory.mkdir()
    request = ["req", "-new", "-newkey", "rsa:2048", "-nodes", "-subj", "/O=acme/OU=east/CN=v1", "-keyout", "key.pem"]
    sign = ["x509", "-req", "-in", "csr.pem", "-CA", ca / "cert.pem", "-CAkey", ca / "key.pem", "-out", "cert.pem"]
    for command in ([*request, "-out", "csr.pem"], sign):
        subprocess.run(["openssl", *command], check=True, capture_output=True, cwd=directory)
    identity = Identity(directory, "acme", "east", "v1")
    assert identity.leaf().version.name == "v1"
    return identity


@pytest.mark.parametrize("pki", ["region", "company"])
def test_a_version_1_certificate_is_admitted_in_audit_mode_and_otherwise_named(world, standalone, pki):
    issue = other_pki(world.dir / "pki")
    old = version_1_client(world.dir / "old", world.dir / "pki")
    if pki == "region":
        broker = standalone()
    else:
        settings = {"security_regional_ca": False, "broker_regions": "east"}
        broker = world.own(Standalone(world.dir / "mq", issue("_broker", "mq"), settings))
    with pytest.raises(Refused):
        Wire(broker.start(), old)
    broker.wait_for_log("version 1")
    assert "proxy" not in broker.log()

    broker.stop()
    broker.settings["broker_security_enabled"] = "audit"
    assert round_trip(world.closing(Wire(broker.start(), old)), OWN)
    wait_until(lambda: "version 1" in json.dumps(events(broker, "would_refuse")))
    context = tls_context(old, broker.identity.dir / "ca.pem")
    context.maximum_version = ssl.TLSVersion.TLSv1_2
    plain = socket.create_connection(("127.0.0.1", broker.stomp_port))
    with context.wrap_socket(plain, server_hostname="127.0.0.1") as older:
        older.sendall(b"CONNECT\n\n\0")
        assert older.recv(9) == b"CONNECTED"
