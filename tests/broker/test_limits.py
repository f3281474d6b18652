"""A tenant at a limit, or a client that misbehaves, hurts only itself.

The limits that ActiveMQ has too are tested on both brokers, in the isolation suite.
"""

import contextlib
import resource
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from broker.wire import frame

from harness.clients import Refused
from harness.processes import PATIENCE, wait_until

QUEUE, TOPIC = "/queue/T.acme.q", "/topic/T.acme.t"
MIB = 1 << 20


def works(client, tenant="globex"):
    name = client.subscribe(f"/queue/T.{tenant}.check")
    client.send(f"/queue/T.{tenant}.check", "alive", persistent="true")
    text = client.receive().text
    client.request("UNSUBSCRIBE", {"id": name})
    return text == "alive"


def succeeds(action):
    try:
        action()
    except Refused:
        return False
    return True


def wait_until_held_up(broker, connections, bystander):
    """Waits until the broker serves a bystander while it leaves the input of that many connections unread."""

    def are_held_up():
        before = broker.unread()
        assert works(bystander)
        return sum(0 < size == before.get(client) for client, size in broker.unread().items()) >= connections

    wait_until(are_held_up, what=f"{connections} connections to be held up")


def test_destinations_are_freed_when_unused_or_deleted(standalone, wire):
    broker = standalone(tenant_max_destinations=2).start()
    client = wire(broker)
    client.send(f"{QUEUE}.1", "x")
    client.send(f"{QUEUE}.2", "x", persistent="true")
    for third in (f"{QUEUE}.3", "/temp-queue/x"):
        with pytest.raises(Refused, match="tenant_max_destinations ?= ?2"):
            client.send(third, "x")
    other = wire(broker, "globex")
    assert works(other)
    delete = {"destination": f"{QUEUE}.2", "tenantry_delete": "true"}
    with pytest.raises(Refused, match="DENY READ"):
        other.request("UNSUBSCRIBE", delete)
    client.request("UNSUBSCRIBE", delete)
    client.send(f"{QUEUE}.3", "x")
    name = client.subscribe(f"{QUEUE}.1")
    client.receive()
    client.request("UNSUBSCRIBE", {"id": name})
    wait_until(lambda: succeeds(lambda: client.send(f"{QUEUE}.4", "x")))


def test_the_rate_is_shared_by_a_tenants_connections_and_holds_up_no_other(standalone, wire):
    broker = standalone(tenant_max_rate=20).start()
    clients, began = [wire(broker), wire(broker)], time.monotonic()
    for client in clients:
        client.write(frame("SEND", {"destination": TOPIC}, "x") * 2000)
    wait_until(lambda: broker.metric("broker_received_total", tenant="acme") >= 10)
    assert works(wire(broker, "globex"))
    assert broker.metric("broker_received_total", tenant="acme") <= (time.monotonic() - began) * 20 + 4


def test_a_publisher_waits_for_a_subscriber_that_reads_late(standalone, wire):
    broker = standalone(slow_consumer_timeout="5m").start()
    reader, writer, bodies = wire(broker), wire(broker), [f"{number} ".ljust(100_000) for number in range(600)]
    reader.subscribe(TOPIC)
    with ThreadPoolExecutor() as threads:
        sending = threads.submit(writer.send_all, TOPIC, bodies)
        wait_until_held_up(broker, 1, wire(broker, "globex"))
        stalled_at = broker.metric("broker_received_total", tenant="acme")
        assert reader.texts(len(bodies)) == bodies
        sending.result()
    assert stalled_at < len(bodies) / 2


def test_a_subscriber_that_stops_reading_is_closed_and_a_queue_consumer_is_not(standalone, wire):
    broker = standalone(slow_consumer_timeout="200ms").start()
    stuck, worker, writer, bodies = wire(broker), wire(broker), wire(broker), ["x" * 100_000] * 200
    worker.subscribe(QUEUE)
    writer.send_all(QUEUE, bodies)
    stuck.subscribe(TOPIC)
    writer.send_all(TOPIC, bodies * 2)
    stuck.last_words()
    broker.wait_for_log("slow consumer")
    assert worker.texts(len(bodies)) == bodies


def test_frames_just_under_and_far_over_each_limit(standalone, wire):
    broker = standalone().start()
    bystander = wire(broker)
    bystander.subscribe(QUEUE)
    headers = {f"h{number}": "" for number in range(997)}
    wire(broker).send(QUEUE, "x" * 10 * MIB, long="y" * (10 * 1024 - 5), **headers)
    message = bystander.receive()
    assert len(message.data) == 10 * MIB and headers.keys() <= message.headers.keys()
    bystander.send("/queue/" + "T.acme.".ljust(1024, "x"), "")

    send = f"SEND\ndestination:{QUEUE}\n".encode()
    for start, filler, cause in [
        (send + b"content-length:99999999999\n\n", b"x", "max_body_bytes"),
        (send + b"\n", b"x", "max_body_bytes"),
        (send + b"name:", b"x", "max_header_bytes"),
        (send, b"a:b\n", "max_headers"),
        (send + b"content-length:1\n\n", b"x", "no NUL follows"),
        (send + b"name:\0", b"x", "a NUL byte comes before"),
        (b"", b"x", "does not start with a STOMP command"),
        (b"PUBLISH\n\n\0", b"\n", "unknown STOMP command"),
    ]:
        client = wire(broker)
        with contextlib.suppress(Refused):
            client.write(start + filler * (11 * MIB // len(filler)))
        assert cause in client.last_words()
    with pytest.raises(Refused, match="more than 1024 bytes"):
        bystander.send("/queue/" + "T.acme.".ljust(9000, "x"), "")
    with pytest.raises(Refused, match="'priority' is 'high'"):
        bystander.send(QUEUE, "", priority="high")
    assert works(bystander, "acme")
    assert broker.memory("VmHWM") < 200 * MIB


def test_frame_limits_are_settings(standalone, wire):
    broker = standalone(max_body_bytes=10, max_headers=16, max_header_bytes=300).start()
    wire(broker).send(QUEUE, "x" * 10, a="x" * 298)
    for body, headers in [("x" * 11, {}), ("", {"a": "x" * 299}), ("", dict.fromkeys("abcdefghijklmno", ""))]:
        with pytest.raises(Refused, match="the limit set by max_"):
            wire(broker).send(QUEUE, body, **headers)


def test_stalled_handshakes_and_half_sent_frames_time_out_and_idle_clients_do_not(standalone, wire):
    broker = standalone(handshake_timeout="2s", frame_timeout="200ms").start()
    idle, halfway, mute = wire(broker), wire(broker), wire(broker, hello=None)
    halfway.write(b"SEND\ndestination:")
    with socket.create_connection(("127.0.0.1", broker.stomp_port), PATIENCE) as plain:
        assert plain.recv(1) == b""
    assert "frame_timeout" in halfway.last_words()
    assert "handshake_timeout" in mute.last_words()
    assert works(idle, "acme")


def test_nothing_is_done_before_connect_or_after_disconnect(standalone, wire):
    broker, send = standalone().start(), frame("SEND", {"destination": "/queue/T.acme.check"}, "out of turn")
    early, late = wire(broker, hello=None), wire(broker)
    early.write(send)
    assert "send CONNECT first" in early.last_words()
    late.write(frame("DISCONNECT") + send)
    assert late.last_words() == ""
    assert works(wire(broker), "acme")


def test_names_and_selectors_just_under_and_far_over(standalone, wire):
    broker = standalone(max_header_bytes=65536).start()
    client = wire(broker, hello={"client-id": "c" * 2048})
    with pytest.raises(Refused, match="the client id has 4000 bytes; the limit is 2048"):
        wire(broker, hello={"client-id": "c" * 4000})
    for header, under, over, cause in [
        ("id", "i" * 2048, "i" * 60_000, "the limit is 2048"),
        ("activemq.subscriptionName", "d" * 2048, "d" * 60_000, "the limit is 2048"),
        ("selector", "s" * 8192, "s" * 60_000, "the limit is 8192"),
        ("selector", "(" * 32 + "s" + ")" * 32, "(" * 4000 + "s" + ")" * 4000, "more than 32 deep"),
    ]:
        with pytest.raises(Refused, match=cause):
            client.subscribe(TOPIC, {header: over})
        client.subscribe(TOPIC, {header: under})


def test_a_connect_frame_just_under_and_far_over(standalone, wire):
    broker = standalone().start()
    for hello in [{f"h{number}": "" for number in range(900)}, {"long": "x" * MIB}]:
        with pytest.raises(Refused, match="in the first frame: the frame has more than (32 headers|4096 bytes)"):
            wire(broker, hello=hello)
    assert works(wire(broker, hello={f"h{number:02}": "x" * 4092 for number in range(31)}), "acme")


@pytest.mark.parametrize(
    ("headers", "limit", "cause"),
    [
        pytest.param({"destination": f"{QUEUE}.*"}, 1024, "1024 wildcard subscriptions", id="wildcards"),
        pytest.param({"destination": TOPIC, "selector": "s" * 8192}, 256, "selectors would pass", id="selectors"),
    ],
)
def test_a_tenants_total_of(standalone, wire, headers, limit, cause):
    broker = standalone().start()
    first, second = wire(broker), wire(broker)
    for number in range(limit):
        first.request("SUBSCRIBE", {"id": number, **headers})
    for number in range(limit * 2):
        with pytest.raises(Refused, match=cause):
            second.request("SUBSCRIBE", {"id": number, **headers})
    wire(broker, "globex").subscribe(headers["destination"].replace("acme", "globex"), selector="s")
    first.request("UNSUBSCRIBE", {"id": 0})
    second.request("SUBSCRIBE", {"id": 0, **headers})
    assert broker.metric("broker_subscriptions", tenant="acme") == limit


def test_the_steps_of_a_transaction(standalone, wire):
    broker, sixty_four = standalone().start(), ",".join([TOPIC] * 64)
    client = wire(broker)
    client.request("BEGIN", {"transaction": "under"})
    client.send_all(sixty_four, [""] * 1024, transaction="under")
    client.request("COMMIT", {"transaction": "under"})
    client.request("BEGIN", {"transaction": "over"})
    client.send_all(sixty_four, [""] * 1024, transaction="over")
    for _ in range(1024):
        with pytest.raises(Refused, match="at most 65536 steps"):
            client.send(sixty_four, "", transaction="over")
    with pytest.raises(Refused, match="rolled back"):
        client.request("COMMIT", {"transaction": "over"})
    assert broker.metric("broker_received_total", tenant="acme") == 65536
    assert works(client, "acme")


def test_the_bytes_of_a_tenants_transactions(standalone, wire):
    broker, body = standalone().start(), b"x" * (4 * MIB - 1024)
    first, second, other = wire(broker), wire(broker), wire(broker, "globex")
    headers = {"transaction": "t", "content-length": len(body)}
    for client in (first, second, other):
        client.request("BEGIN", {"transaction": "t"})
    first.send_all(TOPIC, [body] * 64, **headers)
    for _ in range(64):
        with pytest.raises(Refused, match="open transactions would pass 268435456 bytes"):
            second.send(TOPIC, body, **headers)
    other.send("/topic/T.globex.t", body, **headers)
    for client in (first, other):
        client.request("COMMIT", {"transaction": "t"})
    with pytest.raises(Refused, match="rolled back"):
        second.request("COMMIT", {"transaction": "t"})
    assert broker.metric("broker_received_total", tenant="acme") == 64
    assert broker.memory("VmHWM") < 400 * MIB


def half_send(client):
    """Starts a frame of more than 128 KiB."""
    client.write(frame("SEND", {"destination": TOPIC}, "x" * 200_000)[:-1])
    return client


def test_sixteen_large_frames_are_received_at_once_and_the_rest_wait(standalone, wire):
    broker, body = standalone().start(), b"x" * 8 * MIB
    halfway = [half_send(wire(broker)) for _ in range(15)]
    wire(broker).send(TOPIC, body)
    halfway.append(half_send(wire(broker)))
    assert works(wire(broker), "acme")
    wait_until(lambda: not any(broker.unread().values()), what="the half-sent frames to be read")
    with ThreadPoolExecutor(30) as threads:
        waiting = [threads.submit(wire(broker).send, TOPIC, body) for _ in range(30)]
        wire(broker, "globex").send("/topic/T.globex.t", body)
        wait_until_held_up(broker, 30, wire(broker, "globex"))
        assert not any(task.done() for task in waiting)
        assert broker.memory("VmHWM") < 120 * MIB
        halfway[0].write(b"\0")
        assert [task.result() for task in waiting] == [None] * 30


def test_a_half_sent_frame_that_waited_for_its_place_still_times_out(standalone, wire):
    broker = standalone(frame_timeout="1s").start()
    for client in [half_send(client) for client in [wire(broker) for _ in range(24)]]:
        assert "frame_timeout" in client.last_words()


def test_large_frames_are_not_piled_up_while_their_tenant_is_paused(standalone, wire):
    broker, body = standalone(slow_consumer_timeout="5m").start(), b"x" * 4 * MIB
    stuck = [wire(broker) for _ in range(2)]
    for client in stuck * 40:
        client.subscribe(TOPIC)
    wire(broker).send(TOPIC, body)
    with ThreadPoolExecutor(80) as threads:
        waiting = [threads.submit(wire(broker).send, f"{TOPIC}.unread", body) for _ in range(80)]
        wait_until_held_up(broker, 80 - 16, wire(broker, "globex"))
        assert broker.memory("VmHWM") < 240 * MIB
        assert not any(task.done() for task in waiting)
        for client in stuck:
            client.close()
        assert [task.result() for task in waiting] == [None] * 80


def test_the_oldest_of_too_many_silent_sockets_make_room(standalone, wire):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    broker = standalone(handshake_timeout="5m").start()
    admitted, oldest = wire(broker), wire(broker, hello=None)
    with contextlib.ExitStack() as stack:

        def silent(count):
            address = ("127.0.0.1", broker.stomp_port)
            return [stack.enter_context(socket.create_connection(address, PATIENCE)) for _ in range(count)]

        older = silent(1000)
        assert works(wire(broker), "acme") and broker.metric("refusals_total") == 0
        silent(1000)
        assert works(wire(broker), "acme") and works(admitted, "acme")
        assert "too many connections are waiting" in oldest.last_words()
        assert older[900].recv(1) == b""
    assert broker.memory("VmHWM") < 120 * MIB


def test_prefetch_and_heart_beats_are_kept_within_their_bounds(standalone, wire):
    broker = standalone().start()
    assert wire(broker, hello={"heart-beat": "1,1"}).connected["heart-beat"] == "100,100"
    wire(broker).send_all(QUEUE, [""] * 35_000)
    for headers, delivered in [({}, 1000), ({"activemq.prefetchSize": 10**9}, 1000 + 32_767)]:
        client = wire(broker)
        client.subscribe(QUEUE, headers, ack="client")
        for _ in range(delivered - 1000 or 1000):
            client.receive()
        assert broker.metric("broker_delivered_total", tenant="acme") == delivered


def test_a_selector_sees_the_first_four_mebibytes_of_a_queue(standalone, wire):
    client = wire(standalone().start())
    for number in range(20):
        client.send(QUEUE, str(number).ljust(MIB), n=number)
    client.subscribe(QUEUE, selector="n = 19")
    name = client.subscribe(QUEUE, selector="n = 3")
    assert client.receive().headers["subscription"] == name
    assert works(client, "acme")
    client.subscribe(QUEUE, selector="n < 19")
    assert list(map(int, client.texts(19))) == [number for number in range(20) if number != 3]
