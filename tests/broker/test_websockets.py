"""The standalone broker's WebSocket: the handshake, origins, and frames of every shape."""

import http.client

import pytest
from broker.packets import CONNACK, connect, publish, tls_socket
from broker.wire import frame
from websocket import ABNF, WebSocketBadStatusException, create_connection

from harness.mqtt import Mqtt
from harness.processes import PATIENCE, Exited
from harness.websocket import WebWire

pytestmark = pytest.mark.xdist_group("websockets")

MAX_BODY = 300_000
PAGE = "https://app.example"
HELLO = frame("CONNECT", {"accept-version": "1.2"})
TEXT, BINARY, MORE = ABNF.OPCODE_TEXT, ABNF.OPCODE_BINARY, ABNF.OPCODE_CONT
CLOSE, PING, PONG = ABNF.OPCODE_CLOSE, ABNF.OPCODE_PING, ABNF.OPCODE_PONG
UPGRADE = {
    "Host": "127.0.0.1",
    "Connection": "keep-alive, Upgrade",
    "Upgrade": "websocket",
    "Sec-WebSocket-Version": "13",
    "Sec-WebSocket-Key": "dGhlIHNhbXBsZSBub25jZQ==",
}


@pytest.fixture(scope="module")
def broker(module_world, region):
    settings = {"max_body_bytes": MAX_BODY, "frame_timeout": "2s", "handshake_timeout": "2s"}
    settings["websocket_origins"] = [PAGE, "HTTP://Other.example:80/"]
    broker = module_world.standalone(region, settings, name="websockets").start()
    yield broker
    assert "panicked" not in broker.log()


@pytest.fixture
def web(world, broker, agent):
    """Opens a WebSocket with websocket-client, and sends nothing in it."""

    def open_(broker=broker, **options):
        tls = world.closing(tls_socket(broker, agent("acme")))
        return create_connection(f"wss://127.0.0.1:{broker.stomp_port}/any/path", PATIENCE, socket=tls, **options)

    return open_


@pytest.fixture
def stomp(web):
    def connected():
        client = web()
        client.send(HELLO)
        assert client.recv().startswith("CONNECTED")
        return client

    return connected


@pytest.fixture
def topic(name):
    return f"/topic/T.acme.{name}"


@pytest.fixture
def bystander(wire, broker, topic):
    """A client of the same tenant, which must still be served when the test ends."""
    client = wire(broker)
    client.subscribe(topic)
    yield client
    client.send(topic, "still served")
    assert client.receive().text == "still served"


def framed(opcode, data=b"", fin=1, rsv1=0, masked=1):
    return ABNF(fin, rsv1, 0, 0, opcode, masked, data).format()


def ending(client):
    """What the messages hold between now and the Close frame, and the code in that."""
    said = b""
    while (last := client.recv_frame()).opcode != CLOSE:
        said += last.data
    assert client.sock.recv(1) == b""
    return said, int.from_bytes(last.data[:2], "big")


@pytest.mark.parametrize("version", [3, 5])
def test_stomp_and_mqtt_clients_exchange_messages(world, broker, agent, name, topic, version):
    page = world.closing(WebWire(broker, agent("acme")))
    device = world.closing(Mqtt(broker, agent("acme"), name, connector="wss", version=version, clean=True))
    page.subscribe(f"{topic}.up")
    assert device.subscribe(f"T/acme/{name}/down")
    for size in (0, 100, 1000, MAX_BODY):
        device.publish(f"T/acme/{name}/up", b"\xff" * size, 2)
        page.send(f"{topic}.down", "x" * size)
        assert (page.receive().data, device.receive()) == (b"\xff" * size, b"x" * size)


def test_each_stomp_frame_is_one_message_which_is_text_if_it_can_be(stomp, wire, broker, topic):
    client, bodies = stomp(), [b"1", "é".encode(), b"\xff", b"2"]
    client.send(frame("SUBSCRIBE", {"destination": topic, "id": 1, "receipt": 1}))
    assert client.recv().startswith("RECEIPT")
    wire(broker).send_all(topic, bodies)
    messages = [client.recv_data() for _ in bodies]
    assert [kind for kind, _ in messages] == [TEXT, TEXT, BINARY, TEXT]
    assert [data.partition(b"\n\n")[2].rstrip(b"\n") for _, data in messages] == [it + b"\0" for it in bodies]


def test_the_best_subprotocol_is_chosen_and_an_unknown_one_is_refused(web):
    assert web(subprotocols=["chat", "v10.stomp", "v12.stomp"]).subprotocol == "v12.stomp"
    assert web(subprotocols=["mqtt"]).subprotocol == "mqtt"
    with pytest.raises(WebSocketBadStatusException, match="400.*offer the subprotocol"):
        web(subprotocols=["chat"])


def test_only_listed_origins_may_connect(web, broker):
    for origin in (PAGE, "http://other.example", f"https://127.0.0.1:{broker.stomp_port}"):
        assert web(origin=origin).status == 101
    assert web(suppress_origin=True).status == 101
    near = [f"{PAGE}.evil.example", f"{PAGE}:8443", "http://app.example", "https://x.app.example", "https://127.0.0.1"]
    for origin in (*near, "null"):
        with pytest.raises(WebSocketBadStatusException, match="403.*websocket_origins"):
            web(origin=origin)
    with pytest.raises(WebSocketBadStatusException, match="403"):
        web(origin=PAGE, header=["Origin: https://evil.example"])
    broker.wait_for_log("pages from 'null' may not connect")


def test_no_page_may_connect_by_default_and_any_may_with_a_star(web, standalone):
    with pytest.raises(WebSocketBadStatusException, match="403"):
        web(standalone("closed").start(), origin=PAGE)
    assert web(standalone("open", websocket_origins=["*"]).start(), origin=PAGE).status == 101
    with pytest.raises(Exited, match="is no origin"):
        standalone("bad", websocket_origins=["https://*.example"]).start()


def test_a_bad_handshake_is_answered_in_http(world, broker, agent, bystander):
    def status(line="GET / HTTP/1.1", **changes):
        headers = UPGRADE | {name.replace("_", "-"): value for name, value in changes.items()}
        lines = [line, *(f"{name}: {value}" for name, value in headers.items() if value is not None)]
        tls = world.closing(tls_socket(broker, agent("acme")))
        tls.sendall("\r\n".join([*lines, "", ""]).encode())
        response = http.client.HTTPResponse(tls)
        response.begin()
        return (
            response.status,
            response.getheader("Sec-WebSocket-Accept"),
            response.getheader("Sec-WebSocket-Extensions"),
        )

    # The key and its answer are the example in RFC 6455.
    assert status(Sec_WebSocket_Extensions="permessage-deflate") == (101, "s3pPLMBiTxaQ9kYGzzhZRbK+xOo=", None)
    for changes in [
        {"line": "GET / HTTP/1.0"},
        {"line": "GARBAGE"},
        {"Upgrade": None},
        {"Connection": "close"},
        {"Sec_WebSocket_Key": None},
        {"Sec_WebSocket_Version": "8"},
        {"Cookie": "x" * 40_000},
        {f"X{number}": "1" for number in range(200)},
    ]:
        assert status(**changes) == (400, None, None), list(changes)[:1]


def test_a_frame_may_span_fragments_and_messages_and_share_one(stomp, bystander, topic):
    client, send = stomp(), frame("SEND", {"destination": topic}, "é")
    # The cut is in the middle of a character, with a ping between the halves.
    data = framed(TEXT, send[:-2], fin=0) + framed(PING, b"1") + framed(MORE, fin=0) + framed(MORE, send[-2:])
    data += framed(PONG) + framed(BINARY, send[:5]) + framed(BINARY, send[5:]) + framed(TEXT, send * 2)
    for size in (1, len(data)):
        for at in range(0, len(data), size):
            client.sock.sendall(data[at : at + size])
        assert bystander.texts(4) == ["é"] * 4
        pong = client.recv_frame()
        assert (pong.opcode, pong.data) == (PONG, b"1")
    client.send_close()
    assert ending(client) == (b"", 1000)


def test_a_bad_frame_closes_only_its_own_connection(stomp, bystander, topic):
    send = frame("SEND", {"destination": topic}, "from a bad client")
    for what, data, code in [
        ("no mask", framed(TEXT, send, masked=0), 1002),
        ("compression", framed(TEXT, send, rsv1=1), 1002),
        ("a reserved opcode", b"\x83\x80mask", 1002),
        ("a reserved control opcode", b"\x8b\x80mask", 1002),
        ("a continuation of nothing", framed(MORE, send), 1002),
        ("a message within a message", framed(TEXT, fin=0) + framed(TEXT, send), 1002),
        ("a long ping", framed(PING, b"x" * 126), 1002),
        ("a fragmented ping", framed(PING, fin=0), 1002),
        ("half a close code", framed(CLOSE, b"\x03"), 1002),
        ("a reserved close code", framed(CLOSE, (1005).to_bytes(2, "big")), 1002),
        ("text that is not UTF-8", framed(TEXT, send[:-1] + b"\xff\0"), 1007),
        ("text that ends within a character", framed(TEXT, b"\xc3", fin=0) + framed(MORE), 1007),
    ]:
        client = stomp()
        client.sock.sendall(data + framed(TEXT, send))
        assert ending(client) == (b"", code), what


def test_mqtt_is_refused_in_text_messages(web, bystander, name):
    first, later = web(), web()
    first.send(connect(3, name), TEXT)
    assert ending(first) == (b"", 1003)
    later.send_binary(connect(3, name))
    assert later.recv() == bytes([CONNACK, 2, 0, 0])
    later.send(publish(3, f"T/acme/{name}", b"text"), TEXT)
    assert ending(later) == (b"", 1003)


def test_a_huge_message_meets_the_inner_protocols_limit_and_is_not_buffered(stomp, web, broker, bystander, topic, name):
    huge, before = b"\x82\xff" + (1 << 62).to_bytes(8, "big") + bytes(4), broker.memory("VmHWM")
    client = stomp()
    client.sock.sendall(huge + f"SEND\ndestination:{topic}\n\n".encode() + b"x" * (32 << 20))
    assert "max_body_bytes" in client.recv()
    assert broker.memory("VmHWM") < before + (16 << 20)
    device = web()
    device.sock.sendall(huge + connect(5, name) + b"\x30\xff\xff\xff\x7f")
    said, _ = ending(device)
    assert said[0] == CONNACK and said[2 + said[1] :].startswith(b"\xe0") and b"the limit is" in said


def test_a_stalled_handshake_or_message_does_not_hold_its_connection(
    world, stomp, web, broker, agent, bystander, topic
):
    unfinished, silent, stalled = world.closing(tls_socket(broker, agent("acme"))), web(), stomp()
    unfinished.sendall(b"GET / HTTP/1.1\r\n")
    stalled.sock.sendall(framed(TEXT, frame("SEND", {"destination": topic}, "truncated"))[:-1])
    assert unfinished.recv(1) == b""
    ending(silent)
    assert b"frame_timeout" in ending(stalled)[0]
