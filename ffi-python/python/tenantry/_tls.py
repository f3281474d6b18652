"""An `ssl.SSLContext` that follows a node's renewals, and lets the node judge the broker after each handshake."""

from __future__ import annotations

import os
import socket
import ssl
import threading
import time
from collections.abc import Callable
from typing import Any, cast

from . import _native
from ._errors import Error

_SWAP_PATIENCE = 2.0

# OpenSSL must not copy a context's certificate into a new connection while another thread replaces it.
_lock = threading.Lock()


def _forget_lock() -> None:
    global _lock
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_forget_lock)


def _judge(connection: ssl.SSLSocket | ssl.SSLObject) -> None:
    """OpenSSL knows nothing of roles, scopes and revocations."""
    context = cast(_Context, connection.context)
    leaf = connection.getpeercert(binary_form=True) or b""
    try:
        context.node._verify_server(leaf, connection.server_hostname or "", context.region)
    except Error as error:
        raise ssl.SSLCertVerificationError(ssl.SSL_ERROR_SSL, str(error)) from error


def _after_judgement(operation: Callable[..., Any]) -> Any:
    """Left to itself, OpenSSL shakes hands within the first read or write, and goes on after a refusal of ours."""

    def guarded(self: _Socket | _Object, *args: Any, **kwargs: Any) -> Any:
        if not self._accepted:
            self.do_handshake()
        return operation(self, *args, **kwargs)

    return guarded


class _Socket(ssl.SSLSocket):
    _accepted = False
    # Every other way to move data ends in one of these.
    read = _after_judgement(ssl.SSLSocket.read)
    write = _after_judgement(ssl.SSLSocket.write)
    send = _after_judgement(ssl.SSLSocket.send)

    def do_handshake(self, block: bool = False) -> None:
        super().do_handshake(block)
        _judge(self)
        self._accepted = True


class _Object(ssl.SSLObject):
    _accepted = False
    read = _after_judgement(ssl.SSLObject.read)
    write = _after_judgement(ssl.SSLObject.write)

    def do_handshake(self) -> None:
        super().do_handshake()
        _judge(self)
        self._accepted = True


class _Context(ssl.SSLContext):
    sslsocket_class = _Socket
    sslobject_class = _Object
    node: _native.Node
    region: str | None
    generation = 0

    def catch_up(self) -> None:
        generation, authorities = self.node._trust(self.region)
        if generation == self.generation:
            return
        self.load_verify_locations(cadata=authorities)
        directory, deadline = self.node.directory, time.monotonic() + _SWAP_PATIENCE
        while True:
            try:
                self.load_cert_chain(directory / "cert.pem", directory / "key.pem")
                break
            except ssl.SSLError:
                # During a rekey the two files are replaced one after the other.
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.02)
        self.generation = generation

    def wrap_socket(
        self,
        sock: socket.socket,
        server_side: bool = False,
        do_handshake_on_connect: bool = True,
        *args: Any,
        **kwargs: Any,
    ) -> ssl.SSLSocket:
        with _lock:
            self.catch_up()
            wrapped = super().wrap_socket(sock, server_side, False, *args, **kwargs)
        # The handshake waits for the peer, so it happens outside the lock.
        wrapped.do_handshake_on_connect = do_handshake_on_connect  # type: ignore[attr-defined]
        if do_handshake_on_connect and _is_connected(wrapped):
            try:
                wrapped.do_handshake()
            except BaseException:
                wrapped.close()
                raise
        return wrapped

    def wrap_bio(self, *args: Any, **kwargs: Any) -> ssl.SSLObject:
        with _lock:
            self.catch_up()
            return super().wrap_bio(*args, **kwargs)


def _is_connected(sock: socket.socket) -> bool:
    try:
        sock.getpeername()
    except OSError:
        return False
    return True


def client_context(node: _native.Node, region: str | None) -> ssl.SSLContext:
    context = _Context(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.node, context.region = node, region
    context.catch_up()
    return context
