"""`Node.ssl_context` against a stock TLS server, which answers with the certificate that it was shown."""

import asyncio
import contextlib
import socket
import socketserver
import ssl
import threading

import pytest
import tenantry

from harness.processes import PATIENCE, wait_until
from harness.signing import Host


@pytest.fixture
def serve():
    servers = []

    def start(directory, clients):
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=clients / "ca.pem")
        context.load_cert_chain(directory / "cert.pem", directory / "key.pem")
        context.verify_mode = ssl.CERT_REQUIRED

        class Handler(socketserver.BaseRequestHandler):
            def handle(self):
                with contextlib.suppress(OSError), context.wrap_socket(self.request, server_side=True) as tls:
                    tls.sendall(ssl.DER_cert_to_PEM_cert(tls.getpeercert(True)).encode())

        servers.append(socketserver.TCPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=servers[-1].serve_forever, args=[0.01]).start()
        return servers[-1].server_address

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def by_wrapping(context, address):
    with context.wrap_socket(socket.create_connection(address, PATIENCE), server_hostname=address[0]) as tls:
        return tls.recv(4096).decode()


def by_connecting_later(context, address):
    with context.wrap_socket(socket.socket(), server_hostname=address[0]) as tls:
        tls.connect(address)
        return tls.recv(4096).decode()


def by_reading_first(context, address):
    connection = socket.create_connection(address, PATIENCE)
    with context.wrap_socket(connection, server_hostname=address[0], do_handshake_on_connect=False) as tls:
        return tls.recv(4096).decode()


def by_ignoring_a_refusal(context, address):
    connection = socket.create_connection(address, PATIENCE)
    with context.wrap_socket(connection, server_hostname=address[0], do_handshake_on_connect=False) as tls:
        with contextlib.suppress(ssl.SSLCertVerificationError):
            tls.do_handshake()
        return tls.recv(4096).decode()


def by_memory_buffers(context, address):
    incoming, outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
    tls = context.wrap_bio(incoming, outgoing, server_hostname=address[0])
    with socket.create_connection(address, PATIENCE) as connection:
        while True:
            try:
                return tls.read(4096).decode()
            except ssl.SSLWantReadError:
                connection.sendall(outgoing.read())
                incoming.write(connection.recv(4096))


def by_asyncio(context, address):
    async def ask():
        reader, writer = await asyncio.open_connection(*address, ssl=context)
        with contextlib.closing(writer):
            return (await reader.read(4096)).decode()

    return asyncio.run(ask())


@pytest.mark.parametrize(
    "ask", [by_wrapping, by_connecting_later, by_reading_first, by_ignoring_a_refusal, by_memory_buffers, by_asyncio]
)
def test_one_context_follows_a_rekey_and_refuses_a_broker_once_it_is_revoked(host, a1, serve, ask):
    broker = host.node("_broker", "mq", hosts=["127.0.0.1"])
    address, context, first = serve(broker.directory, a1.directory), a1.ssl_context(), a1.certificate
    assert ask(context, address) == first
    host.enroll("acme", "a1")
    wait_until(lambda: a1.certificate != first)
    assert ask(context, address) == a1.certificate

    def is_refused():
        try:
            return not ask(context, address)
        except ssl.SSLCertVerificationError as error:
            return "is revoked" in str(error)

    tenantry.install(a1.directory, bundle=host.ca.bundle(revoked=[a1.verify_chain(broker.certificate).uid]))
    wait_until(is_refused)


@pytest.mark.parametrize("method", ["write", "send", "sendall"])
def test_nothing_is_written_to_a_revoked_broker_by_a_caller_that_skips_the_handshake(host, a1, serve, method):
    def write(node):
        connection, context = socket.create_connection(address, PATIENCE), node.ssl_context()
        with context.wrap_socket(connection, server_hostname=address[0], do_handshake_on_connect=False) as tls:
            getattr(tls, method)(b"secret")

    broker = host.node("_broker", "mq", hosts=["127.0.0.1"])
    address = serve(broker.directory, a1.directory)
    write(a1)
    tenantry.install(a1.directory, bundle=host.ca.bundle(revoked=[a1.verify_chain(broker.certificate).uid]))
    with pytest.raises(ssl.SSLCertVerificationError, match="is revoked"):
        write(tenantry.Node(a1.directory, refresh=False))


def test_only_a_broker_of_the_region_for_that_host_is_accepted(tmp_path, host, a1, a2, serve):
    foreign = Host(tmp_path, "west").enroll("_broker", "mq", hosts=["127.0.0.1"])
    for server in (a2.directory, foreign, host.enroll("_broker", "far", hosts=["elsewhere.invalid"])):
        with pytest.raises(ssl.SSLCertVerificationError):
            by_wrapping(a1.ssl_context(), serve(server, a1.directory))
    with pytest.raises(tenantry.VerificationError, match="'west' is not known"):
        a1.ssl_context("west")
