"""Nothing that was receipted is lost: across kill -9, a failed sync, a full disk and a restart."""

import contextlib
import itertools
import random
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from broker.stores import PERSISTENT, QUEUE, drain
from broker.wire import frame

from harness.clients import Refused
from harness.operator import Clock
from harness.processes import PATIENCE, wait_until


class Ledger:
    """What one producer and one consumer were promised, over many lives of a broker."""

    def __init__(self):
        self.sent = 0
        self.stored, self.ack_sent, self.acked = set(), set(), set()
        self.under_way = threading.Event()

    def produce(self, client):
        with contextlib.suppress(Refused):
            while True:
                numbers = range(self.sent, self.sent + 10)
                self.sent = numbers.stop
                for number in numbers:
                    client.write(frame("SEND", {"destination": QUEUE, "receipt": number, **PERSISTENT}, str(number)))
                for _ in numbers:
                    self.stored.add(int(client.answer()["receipt-id"]))
                self.under_way.set()

    def consume(self, client):
        previous = -1
        with contextlib.suppress(Refused):
            client.subscribe(QUEUE, {"ack": "client-individual", "activemq.prefetchSize": 8})
            while True:
                command, message = client.read()
                if command == "RECEIPT":
                    self.acked.add(int(message.headers["receipt-id"]))
                    continue
                previous = self.check(int(message.text), previous)
                self.ack_sent.add(previous)
                client.write(frame("ACK", {"id": message.headers["ack"], "receipt": previous}))

    def check(self, number, previous):
        assert number not in self.acked, "a message came back after its ACK was receipted"
        assert number > previous, "the queue's order broke"
        # One whose ACK was sent may be gone even though the receipt never came.
        skipped = [it for it in range(previous + 1, number) if it in self.stored and it not in self.ack_sent]
        assert not skipped, "a receipted message was lost"
        return number


def test_fifty_kills_under_load_lose_nothing_and_bring_nothing_back(standalone, wire):
    broker, ledger, rng = standalone(), Ledger(), random.Random(6)
    with ThreadPoolExecutor() as threads:
        for round_ in range(50):
            if round_ % 5 == 4:
                broker.launch()
                time.sleep(rng.uniform(0, 0.08))
                broker.kill()
            broker.start()
            ledger.under_way.clear()
            running = [threads.submit(ledger.produce, wire(broker)), threads.submit(ledger.consume, wire(broker))]
            was_under_way = ledger.under_way.wait(PATIENCE)
            time.sleep(rng.uniform(0, 0.1))
            broker.kill()
            assert was_under_way and [task.result() for task in running]
    previous, left = -1, list(map(int, drain(wire(broker.start()), QUEUE)))
    for number in left:
        previous = ledger.check(number, previous)
    assert ledger.stored <= ledger.ack_sent | set(left)
    assert len(ledger.stored) >= 500 and ledger.acked


@pytest.fixture
def watched(standalone, tmp_path):
    """A broker, and the file in which it counts its syncs. They fail once that is removed."""
    broker, library, syncs = standalone(), tmp_path / "syncs.so", tmp_path / "syncs"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, Path(__file__).with_name("syncs.c")], check=True)
    syncs.touch()
    broker.wrapper = ["env", f"LD_PRELOAD={library}", f"SYNCS={syncs}"]
    return broker.start(), syncs


@pytest.mark.parametrize("size", [10, 100_000])
def test_no_receipt_comes_without_a_sync_and_a_failed_one_stops_the_broker(watched, wire, size):
    broker, syncs = watched
    client = wire(broker)
    for _ in range(3):
        before = syncs.stat().st_size
        client.send(QUEUE, "x" * size, **PERSISTENT)
        assert syncs.stat().st_size > before
    syncs.unlink()
    with pytest.raises(Refused):
        client.send(QUEUE, "y" * size, **PERSISTENT)
    assert broker.process.wait(PATIENCE) != 0 and "check the file and its disk" in broker.log()
    syncs.touch()
    assert drain(wire(broker.start()), QUEUE)[:3] == ["x" * size] * 3


def test_concurrent_sends_share_their_syncs(watched, wire):
    broker, syncs = watched
    client, before = wire(broker), syncs.stat().st_size
    client.write(b"".join(frame("SEND", {"destination": QUEUE, "receipt": it, **PERSISTENT}) for it in range(2000)))
    assert [int(client.answer()["receipt-id"]) for _ in range(2000)] == list(range(2000))
    assert syncs.stat().st_size - before < 200


def test_a_stop_under_load_answers_every_send_that_it_stored(standalone, wire):
    broker, ledger = standalone().start(), Ledger()
    with ThreadPoolExecutor() as threads:
        producing = threads.submit(ledger.produce, wire(broker))
        assert ledger.under_way.wait(PATIENCE)
        broker.stop()
        producing.result()
    assert broker.process.returncode == 0
    assert list(map(int, drain(wire(broker.start()), QUEUE))) == sorted(ledger.stored)


def test_a_restart_keeps_what_lasts_and_only_that(standalone, wire):
    broker, durable = standalone().start(), {"activemq.subscriptionName": "d", "selector": "n > 1"}
    client = wire(broker, hello={"client-id": "c"})
    client.request("UNSUBSCRIBE", {"id": client.subscribe("/topic/T.acme.news.>", durable)})
    client.request("UNSUBSCRIBE", {"id": client.subscribe("/queue/T.acme.Consumer.A.VirtualTopic.v")})
    client.request("BEGIN", {"transaction": "open"})
    client.send(QUEUE, "uncommitted", transaction="open", **PERSISTENT)
    client.write(frame("SEND", {"destination": QUEUE, "note": "é", "priority": 7, **PERSISTENT}, "lasting"))
    client.send(QUEUE, "passing")
    broker.kill()

    client = wire(broker.start(), hello={"client-id": "c"})
    for number in (1, 2):
        client.send("/topic/T.acme.news.x", str(number), n=number, **PERSISTENT)
    client.send("/topic/T.acme.VirtualTopic.v", "virtual", **PERSISTENT)
    broker.stop()
    assert (client.last_words(), broker.process.returncode) == ("the broker is shutting down", 0)

    client = wire(broker.start(), hello={"client-id": "c"})
    client.subscribe("/topic/T.acme.news.>", durable)
    assert client.receive().text == "2"
    assert drain(client, "/queue/T.acme.Consumer.A.VirtualTopic.v") == ["virtual"]
    client.subscribe(QUEUE)
    client.send(QUEUE, "marker")
    kept, _ = client.receive_through("marker")
    assert (kept.text, kept.headers["note"], kept.headers["priority"]) == ("lasting", "é", "7")
    assert kept.stamps == ("acme|east|a1", "acme")


def test_a_backlog_stays_on_disk_in_order(standalone, wire):
    broker, count = standalone().start(), 240
    client = wire(broker)
    for number in range(count):
        headers = {"persistent": str(number % 3 == 0).lower(), "content-length": 1_000_000}
        client.send(QUEUE, f"{number} ".ljust(1_000_000, "x"), **headers)
    assert broker.metric("broker_held_bytes", tenant="acme") > count * 1_000_000
    assert broker.memory("VmHWM") < count * 1_000_000 * 0.6
    client.subscribe(QUEUE, {"activemq.prefetchSize": 4})
    assert [int(client.receive().data[:4].split()[0]) for _ in range(count)] == list(range(count))


@pytest.fixture
def small_disk(tmp_path):
    """A file system of 24 MiB: a command that runs another with it mounted, and its path from outside."""
    mount = tmp_path / "disk"
    mount.mkdir()
    script = 'mount -t tmpfs -o size=24m tmpfs "$0" && echo mounted && cat'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, mount]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"mounted\n", "this test needs user namespaces"
        enter = ["nsenter", f"--target={holder.pid}", "--user", "--mount", "--preserve-credentials"]
        yield enter, mount, Path(f"/proc/{holder.pid}/root{mount}")


def fill(client, size=100_000):
    """Sends until the broker refuses, and gives what it had receipted."""
    stored = []
    with pytest.raises(Refused, match="disk is full"):
        while True:
            body = f"{len(stored)} ".ljust(size, "x")
            client.send(QUEUE, body, **PERSISTENT)
            stored.append(body)
    assert len(stored) > 20
    return stored


def test_a_full_disk_refuses_sends_and_loses_nothing(standalone, wire, small_disk):
    broker = standalone()
    broker.wrapper, broker.data, _ = small_disk
    client = wire(broker.start())
    stored = fill(client)
    assert broker.get("/healthz")[0] == 503 and broker.metric("broker_disk_full") == 1
    client.subscribe("/topic/T.acme.live")
    client.send("/topic/T.acme.live", "needs no disk")
    assert client.receive().text == "needs no disk"
    broker.kill()

    client = wire(broker.start())
    client.subscribe(QUEUE, {"ack": "client", "activemq.prefetchSize": 10})
    for body in stored:
        message = client.receive()
        assert message.text == body
        client.ack(message)
    wait_until(lambda: broker.get("/healthz")[0] == 200, what="room on the disk")
    client.send(QUEUE, "after", **PERSISTENT)
    assert client.receive().text == "after"


def test_sends_resume_when_another_file_makes_room(standalone, wire, small_disk):
    broker = standalone()
    broker.wrapper, broker.data, outside = small_disk
    (outside / "other").write_bytes(bytes(12 << 20))
    client = wire(broker.start())
    stored = fill(client)
    (outside / "other").unlink()
    wait_until(lambda: broker.get("/healthz")[0] == 200, what="room on the disk")
    client.send(QUEUE, "after", **PERSISTENT)
    assert drain(client, QUEUE) == [*stored, "after"]


def test_small_messages_that_fill_the_disk_are_all_kept(standalone, wire, small_disk):
    broker = standalone()
    broker.wrapper, broker.data, outside = small_disk
    client = wire(broker.start())
    client.send(QUEUE, "first", **PERSISTENT)
    with pytest.raises(OSError, match="No space"):
        (outside / "other").write_bytes(bytes(24 << 20))
    stored = fill(client, 10_000)
    broker.kill()
    client = wire(broker.start())
    client.subscribe(QUEUE)
    assert [client.receive().text for _ in range(len(stored) + 1)] == ["first", *stored]


def test_a_send_that_does_not_fit_fails_no_other_tenants(standalone, wire, small_disk):
    broker, theirs = standalone(), "/queue/T.globex.orders"
    broker.wrapper, broker.data, outside = small_disk
    acme, globex = wire(broker.start()), wire(broker, "globex")
    (outside / "other").write_bytes(bytes(10 << 20))
    large = frame("SEND", {"destination": QUEUE, "receipt": "r", "content-length": 10**7, **PERSISTENT}, "x" * 10**7)
    acme.write(large)
    bodies = []
    while not bodies or not broker.metric("broker_errors_total", tenant="acme"):
        bodies += [str(number) for number in range(len(bodies), len(bodies) + 20)]
        globex.send_all(theirs, bodies[-20:], **PERSISTENT)
    globex.send(theirs, "after", **PERSISTENT)
    with pytest.raises(Refused, match="disk is full"):
        acme.answer()
    broker.kill()
    assert drain(wire(broker.start(), "globex"), theirs) == [*bodies, "after"] and drain(wire(broker), QUEUE) == []


def fill_in_bulk(client, destination, size, **headers):
    """Sends transactions until one is refused, and gives the number of messages in the others."""
    count = max(1, 200_000 // size)
    send = frame("SEND", {"destination": destination, "transaction": "t", **headers}, "x" * size)
    for stored in itertools.count(0, count):
        client.write(frame("BEGIN", {"transaction": "t"}) + send * count)
        try:
            client.request("COMMIT", {"transaction": "t"})
        except Refused as refusal:
            assert "disk is full" in str(refusal) and stored
            return stored


@pytest.mark.parametrize("size", [2000, 3_000_000])
def test_messages_expire_on_a_full_disk(standalone, wire, small_disk, tmp_path, size):
    broker, clock = standalone(), Clock(tmp_path / "clock")
    enter, broker.data, _ = small_disk
    broker.wrapper = [*enter, "env", *(f"{name}={value}" for name, value in clock.env.items())]
    client, expires = wire(broker.start()), int(time.time() * 1000) + 600_000
    count = fill_in_bulk(client, QUEUE, size, expires=expires, **PERSISTENT)
    clock.set(700)
    wait_until(lambda: broker.metric("broker_dead_letters_total", tenant="acme") == count, what="every dead letter")


def test_a_temporary_queue_that_fills_the_disk_is_dropped_and_others_notice_nothing(standalone, wire, small_disk):
    broker, theirs, bodies = standalone(), "/queue/T.globex.orders", [str(number) for number in range(100)]
    broker.wrapper, broker.data, _ = small_disk
    acme, globex = wire(broker.start()), wire(broker, "globex")
    globex.send_all(theirs, bodies, **PERSISTENT)
    fill_in_bulk(acme, "/temp-queue/t", 100_000)
    acme.close()
    wait_until(lambda: broker.metric("broker_connections", tenant="acme") == 0, what="the end of the connection")
    assert drain(globex, theirs) == bodies
    globex.send(theirs, "after", **PERSISTENT)
    assert globex.receive().text == "after"
    wait_until(lambda: broker.get("/healthz")[0] == 200, what="room on the disk")


def test_a_disk_that_is_full_of_messages_that_are_not_persistent_is_free_after_a_restart(standalone, wire, small_disk):
    broker = standalone()
    broker.wrapper, broker.data, outside = small_disk
    client = wire(broker.start())
    client.send(QUEUE, "kept", **PERSISTENT)
    fill_in_bulk(client, QUEUE, 100_000)
    broker.kill()
    with pytest.raises(OSError, match="No space"):
        (outside / "other").write_bytes(bytes(24 << 20))
    client = wire(broker.start())
    client.send(QUEUE, "x" * 1_000_000, **PERSISTENT)
    assert drain(client, QUEUE) == ["kept", "x" * 1_000_000]


@pytest.mark.parametrize("mebibytes", [70, 1])
def test_a_limit_on_file_size_refuses_only_a_message_that_is_larger(standalone, wire, mebibytes):
    broker, theirs, bodies = standalone(), "/queue/T.globex.orders", [str(number) for number in range(100)]
    broker.wrapper = ["prlimit", f"--fsize={mebibytes << 20}"]
    acme, globex = wire(broker.start()), wire(broker, "globex")
    globex.send_all(theirs, bodies, **PERSISTENT)
    for destination in ("/temp-queue/t", QUEUE):
        acme.send_all(destination, ["x" * 250_000] * (4 * mebibytes + 20))
    if mebibytes == 1:
        with pytest.raises(Refused, match="disk is full"):
            acme.send(QUEUE, "x" * 2_000_000, **PERSISTENT)
    acme.close()
    assert drain(globex, theirs) == bodies
    globex.send(theirs + "2", "after", **PERSISTENT)
    broker.kill()
    globex = wire(broker.start(), "globex")
    assert (drain(globex, theirs), drain(globex, theirs + "2")) == ([], ["after"])
