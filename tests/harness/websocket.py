"""STOMP over a WebSocket, with websocket-client."""

import socket
import ssl

import websocket
from broker.wire import Closed, Wire

from harness.processes import PATIENCE


class Stream:
    """Gives a WebSocket the shape of a socket. Each write is one text message, and so must be one frame."""

    def __init__(self, tls, port, protocol="v12.stomp"):
        url = f"wss://127.0.0.1:{port}/"
        try:
            self._web = websocket.create_connection(url, PATIENCE, socket=tls, subprotocols=[protocol])
        except (websocket.WebSocketException, OSError) as error:
            tls.close()
            raise Closed(error) from error
        self.setsockopt, self.settimeout, self.close = tls.setsockopt, tls.settimeout, tls.close
        self.send_binary = self._web.send_binary

    def sendall(self, data):
        try:
            self._web.send(data, websocket.ABNF.OPCODE_TEXT)
        except websocket.WebSocketException as error:
            raise ConnectionResetError(error) from error

    def recv(self, _):
        try:
            kind, data = self._web.recv_data()
        except websocket.WebSocketTimeoutException as error:
            raise socket.timeout from error
        except (websocket.WebSocketException, ssl.SSLError):
            return b""
        return b"" if kind == websocket.ABNF.OPCODE_CLOSE else data


class WebWire(Wire):
    """A `Wire` to one of ActiveMQ's WebSocket connectors."""

    def __init__(self, broker, identity, hello=(), ca=None, connector="wss"):
        super().__init__(broker, identity, hello, ca, port=broker.ports[connector], inside=Stream)
