"""A TCP relay on loopback, which stands for the network in front of one server."""

import contextlib
import socket
import threading

from harness.processes import free_port


def _end(*sockets):
    for it in sockets:
        with contextlib.suppress(OSError):
            it.shutdown(socket.SHUT_RDWR)


class Relay:
    def __init__(self, target, port=None):
        self.port, self._target = port or free_port(), target
        self._listener = socket.create_server(("127.0.0.1", self.port))
        self._lock, self._flowing = threading.Lock(), threading.Event()
        self._open, self._forgotten, self._is_cut = set(), set(), False
        self._flowing.set()
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        """Ends every connection, and each new one until the relay is healed."""
        with self._lock:
            self._is_cut = True
            _end(*self._open)

    def stall(self):
        """Holds all bytes back until the relay is healed, as a network that drops packets does."""
        self._flowing.clear()

    def forget(self):
        """Drops the open connections for good and tells neither end, as a firewall that restarts does."""
        with self._lock:
            self._forgotten |= self._open

    def heal(self):
        self._is_cut = False
        self._flowing.set()

    def close(self):
        _end(self._listener)
        self._listener.close()
        self.cut()
        self._flowing.set()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._carry, args=[self._listener.accept()[0]], daemon=True).start()

    def _carry(self, near):
        with near, socket.socket() as far:
            with self._lock:
                if self._is_cut or far.connect_ex(("127.0.0.1", self._target)) != 0:
                    return
                self._open |= {near, far}
            back = threading.Thread(target=self._copy, args=[far, near], daemon=True)
            back.start()
            self._copy(near, far)
            back.join()
            with self._lock:
                self._open -= {near, far}
                self._forgotten -= {near, far}

    def _copy(self, source, sink):
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                self._flowing.wait()
                if source not in self._forgotten:
                    sink.sendall(data)
        self._flowing.wait()
        if source not in self._forgotten:
            _end(source, sink)
