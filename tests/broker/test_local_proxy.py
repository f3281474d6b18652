"""`tenantry proxy`: where it listens, what it says when it cannot connect, and how it carries bytes."""

import concurrent.futures
import hashlib
import os
import random
import socket
import ssl
import stat
import time

import pytest

from harness.clients import Refused
from harness.operator import attempt, refusal
from harness.processes import PATIENCE, Exited, free_port, wait_until
from harness.stomp_client import Stomp

CONNECT = b"CONNECT\naccept-version:1.2\n\n\0"


def dial(world, proxy, data=CONNECT):
    application = world.closing(socket.create_connection(("127.0.0.1", proxy.port), PATIENCE))
    application.sendall(data)
    return application


def read_all(stream):
    return b"".join(iter(lambda: stream.recv(1 << 20), b""))


class Peer:
    """A TLS server with a broker's certificate, whose reads and writes the test itself makes."""

    def __init__(self, world, identity, trusts_region=True):
        self._world = world
        self._listener = world.closing(socket.create_server(("127.0.0.1", 0)))
        self._listener.settimeout(PATIENCE)
        self.port = self._listener.getsockname()[1]
        self._context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        if trusts_region:
            self._context.load_verify_locations(identity.dir / "ca.pem")
        self._context.verify_mode = ssl.CERT_REQUIRED
        self._context.load_cert_chain(identity.dir / "cert.pem", identity.dir / "key.pem")

    def accept(self):
        plain = self._listener.accept()[0]
        plain.settimeout(PATIENCE)
        return self._world.closing(self._context.wrap_socket(plain, server_side=True, suppress_ragged_eofs=False))


@pytest.fixture
def ends(world, agent):
    """The application's socket and the broker's, and the proxy between them."""
    peer = Peer(world, agent("_broker", "peer"))
    proxy = world.proxy(agent("acme"), peer.port)
    return dial(world, proxy, b""), peer.accept(), proxy


def test_an_application_that_has_finished_sending_still_gets_the_answer(ends):
    application, broker, _ = ends
    application.sendall(b"question")
    application.shutdown(socket.SHUT_WR)
    assert read_all(broker) == b"question"
    broker.sendall(b"answer")
    broker.close()
    assert read_all(application) == b"answer"


def test_an_application_can_still_send_when_the_broker_has_finished(ends):
    application, broker, _ = ends
    broker.sendall(b"last words")
    # This ends the TCP stream in one direction, and leaves the TLS session able to read.
    socket.socket.shutdown(broker, socket.SHUT_WR)
    assert read_all(application) == b"last words"
    application.sendall(b"noted")
    application.close()
    assert read_all(broker) == b"noted"


@pytest.mark.parametrize("upwards", [True, False])
def test_a_reader_that_stalls_holds_up_the_writer_and_loses_nothing(ends, upwards):
    application, broker, proxy = ends
    writer, reader = (application, broker) if upwards else (broker, application)
    block, sent, size = random.Random(1).randbytes(1 << 14), hashlib.sha256(), 0
    before = proxy.peak_memory()
    writer.settimeout(0.5)
    rest = block
    with pytest.raises(socket.timeout):
        while size < 256 << 20:
            length = writer.send(rest)
            sent.update(rest[:length])
            size, rest = size + length, rest[length:] or block
    assert proxy.peak_memory() - before < 4 << 20

    # The other direction goes on meanwhile.
    writer.settimeout(PATIENCE)
    reader.sendall(b"!")
    assert writer.recv(1) == b"!"
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        received = thread.submit(read_all, reader)
        writer.sendall(rest)
        sent.update(rest)
        socket.socket.shutdown(writer, socket.SHUT_WR)
        assert hashlib.sha256(received.result()).digest() == sent.digest()


def test_an_application_that_vanishes_frees_the_brokers_connection(ends):
    application, broker, _ = ends
    application.close()
    with pytest.raises((ConnectionError, ssl.SSLError)):
        while True:
            broker.sendall(bytes(1 << 16))


def test_it_refuses_an_address_that_others_could_reach(agent):
    arguments = ["proxy", "--dir", agent("acme").dir, "--broker", "127.0.0.1:1", "--listen"]
    # No machine has this address, so nothing is bound even when it is allowed.
    assert "--allow-remote" in refusal(*arguments, "192.0.2.1:61613")
    assert "cannot listen on 192.0.2.1" in refusal(*arguments, "192.0.2.1:61613", "--allow-remote")
    assert attempt(*arguments, "61613").returncode == 2


def test_a_unix_socket_is_private_and_replaces_only_a_dead_one(world, standalone, agent):
    broker, path = standalone().start(), world.dir / "mq.sock"
    path.write_text("precious")
    with pytest.raises(Exited, match="cannot listen on"):
        world.proxy(agent("acme"), broker.stomp_port, listen=path)
    assert path.read_text() == "precious"
    path.unlink()
    world.proxy(agent("acme"), broker.stomp_port, listen=path).kill()
    proxy = world.proxy(agent("acme"), broker.stomp_port, listen=f"unix:{path}")
    with pytest.raises(Exited, match="cannot listen on"):
        world.proxy(agent("acme"), broker.stomp_port, listen=path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    application = world.closing(socket.socket(socket.AF_UNIX))
    application.connect(os.fspath(path))
    application.sendall(CONNECT)
    assert application.recv(9) == b"CONNECTED"
    proxy.stop()
    assert proxy.process.returncode == 0 and not path.exists()


def test_it_passes_over_brokers_that_are_down_or_wrong_and_waits_for_one(world, standalone, agent):
    stranger, own, closed = world.standalone(world.region("west")).start(), standalone(), free_port()
    proxy = world.proxy(agent("acme"), closed, stranger.stomp_port, own.stomp_port)
    application = dial(world, proxy)
    proxy.wait_for_log(f"cannot connect to 127.0.0.1:{own.stomp_port}")
    assert f"cannot connect to 127.0.0.1:{closed}" in proxy.log()
    assert "is not a broker that this identity trusts" in proxy.log() and "not of region 'east'" in proxy.log()
    own.start()
    assert application.recv(9) == b"CONNECTED"
    proxy.wait_for_log(f"connected to 127.0.0.1:{own.stomp_port}")


def test_after_a_broker_has_refused_the_identity_the_next_connection_goes_to_another(world, standalone, agent):
    picky = Peer(world, agent("_broker", "peer"), trusts_region=False)
    proxy = world.proxy(agent("acme"), picky.port, standalone().start().stomp_port)
    application = dial(world, proxy, b"")
    with pytest.raises(ssl.SSLError):
        picky.accept()
    assert read_all(application) == b""
    proxy.wait_for_log(f"127.0.0.1:{picky.port} refused this identity's certificate")
    assert dial(world, proxy).recv(9) == b"CONNECTED"


def test_it_names_an_expiry_a_region_that_is_down_and_a_revocation_and_goes_on(world):
    region = world.region()
    broker = world.standalone(region).start()
    region.run("set", "--leaf-ttl", "2s")
    identity = region.enroll("acme")
    region.run("set", "--leaf-ttl", "1h")
    region.stop()
    wait_until(lambda: time.time() > identity.leaf().not_valid_after_utc.timestamp() + 1)
    proxy = world.proxy(identity, broker.stomp_port)
    dial(world, proxy)
    proxy.wait_for_log(f"cannot connect as {identity}: the certificate of {identity} expired")
    proxy.wait_for_log(f"cannot reach {region.url}")

    region.start()
    proxy.wait_for_log(f"renewed {identity}")
    client = world.closing(Stomp(proxy.port))
    region.revoke(identity)
    assert client.wait_closed(PATIENCE)
    proxy.wait_for_log("is revoked")
    with pytest.raises(Refused):
        Stomp(proxy.port)
    proxy.wait_for_log(f"cannot connect as {identity}: {identity} is revoked")
    assert proxy.process.poll() is None
