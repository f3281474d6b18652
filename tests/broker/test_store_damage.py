"""Damage is named and repaired, backups are whole, and the stores of earlier releases open."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from broker.stores import PERSISTENT, QUEUE, drain, files, flip, store
from broker.wire import frame

from harness.processes import PATIENCE, Exited, wait_until


def unpack(version, data):
    shutil.unpack_archive(Path(__file__).with_name(f"store-v{version}.tar.gz"), data)


def assert_refused(broker, why):
    before = files(broker.data)
    with pytest.raises(Exited, match=why):
        broker.start()
    assert files(broker.data) == before


def test_a_flipped_bit_in_the_last_commit_is_named_and_costs_one_message(standalone, wire):
    broker, bodies = standalone().start(), [f"<{number}>" for number in range(5000)]
    client, headers = wire(broker), {"destination": QUEUE, "transaction": "t", **PERSISTENT}
    client.write(frame("BEGIN", {"transaction": "t"}) + b"".join(frame("SEND", headers, body) for body in bodies))
    client.request("COMMIT", {"transaction": "t"})
    broker.kill()
    assert store("check", broker.data) == (
        0,
        "the store is whole: 5000 messages in 1 queues and durable subscriptions\n",
    )
    name = flip(broker.data, b"<2500>")
    lost = f'{name}, byte \\d+: message [0-9a-f]+-2501 of the queue "T.acme.orders" is lost'
    assert_refused(broker, f"{lost}.*it is damaged.*tenantry store repair")
    status, checked = store("check", broker.data)
    assert status == 1 and name in checked and "4999 messages" in checked
    assert store("backup", broker.data, "--to", broker.dir / "copy")[0] == 1
    status, repaired = store("repair", broker.data, "--json")
    report = json.loads(repaired)
    assert (status, report["messages"], [damage["file"] for damage in report["damage"]]) == (0, 4999, [name])
    assert store("check", broker.data)[0] == 0
    assert drain(wire(broker.start()), QUEUE) == bodies[:2500] + bodies[2501:]


def test_a_body_that_changes_while_the_broker_runs_is_never_delivered(standalone, wire):
    broker, bodies = standalone().start(), [f"<{number}>".ljust(10_000 + number * 20, "x") for number in range(600)]
    client = wire(broker)
    client.send_all(QUEUE, bodies, **PERSISTENT)
    names = {flip(broker.data, text) for text in (b"<500>", b"<599>")}
    whole = bodies[:500] + bodies[501:599]
    assert store("check", broker.data)[0] == 1 and broker.get("/healthz")[0] == 200
    client.subscribe(QUEUE, {"browser": "true"})
    assert client.texts(len(whole)) == whole and client.receive().headers["browser"] == "end"
    assert drain(client, QUEUE) == whole
    assert all(name in broker.log() for name in names) and broker.metric("broker_store_damaged") == 1
    assert broker.get("/healthz")[0] == 503
    wait_until(lambda: broker.metric("broker_held_bytes", tenant="acme") == 0)
    status, refusal = store("repair", broker.data)
    assert status == 1 and "stop it before the repair" in refusal
    broker.stop()
    assert store("repair", broker.data)[0] == 0
    assert drain(wire(broker.start()), QUEUE) == []


def test_half_a_restore_is_refused_and_left_unchanged(standalone, wire):
    broker = standalone()
    unpack(2, broker.data)
    database = broker.data / "broker.redb"
    database.rename(broker.dir / "aside")
    assert_refused(broker, "broker.redb: it is missing")
    (broker.dir / "aside").rename(database)
    wire(broker.start()).send(QUEUE, "four", **PERSISTENT)
    broker.kill()
    for path in [broker.data / "manifest", broker.data / "synced", *broker.data.glob("*.log")]:
        path.rename(broker.dir / "aside")
        assert_refused(broker, f"{path.name}: (it|the file) is missing")
        (broker.dir / "aside").rename(path)
    assert drain(wire(broker.start()), QUEUE) == ["committed", "one", "precious", "three", "four"]


def test_a_second_broker_on_the_same_data_is_refused_even_if_the_lock_file_is_deleted(standalone, wire):
    first, second = standalone("first").start(), standalone("second")
    wire(first).send(QUEUE, "kept", **PERSISTENT)
    second.data = first.data
    assert_refused(second, "another broker is using")
    (first.data / "lock").unlink()
    assert_refused(second, "another broker is using")
    first.kill()
    assert drain(wire(second.start()), QUEUE) == ["kept"]


def test_a_backup_under_load_holds_one_moment(standalone, wire):
    """Each transaction acknowledges a queue's first message and sends its next, so it always holds 50 in a row."""
    broker, stop, committed = standalone().start(), threading.Event(), [50]
    client = wire(broker)
    client.send_all(QUEUE, [f"{number} " for number in range(50)], **PERSISTENT)
    client.subscribe(QUEUE, {"ack": "client-individual", "activemq.prefetchSize": 1})

    def churn():
        while not stop.is_set():
            ack = frame("ACK", {"id": client.receive().headers["ack"], "transaction": "t"})
            headers = {"destination": QUEUE, "transaction": "t", "content-length": 200_000, **PERSISTENT}
            send = frame("SEND", headers, f"{committed[0]} ".ljust(200_000, "x"))
            client.write(frame("BEGIN", {"transaction": "t"}) + ack + send)
            client.request("COMMIT", {"transaction": "t"})
            committed[0] += 1

    copies = []
    with ThreadPoolExecutor() as threads:
        churning = threads.submit(churn)
        try:
            for number in range(3):
                wait_until(lambda least=100 + 60 * number: committed[0] >= least or churning.done())
                copies.append((standalone(f"copy{number}"), committed[0]))
                assert store("backup", broker.data, "--to", copies[-1][0].data)[0] == 0
                assert store("check", broker.data)[0] == 0
        finally:
            stop.set()
        churning.result(PATIENCE)
    status, refusal = store("backup", broker.data, "--to", copies[0][0].data)
    assert status == 1 and "is not empty" in refusal
    for copy, least in copies:
        numbers = [int(text.split()[0]) for text in drain(wire(copy.start()), QUEUE)]
        assert numbers == list(range(numbers[0], numbers[0] + 50)) and numbers[-1] >= least - 1


@pytest.mark.parametrize("command", ["check", "repair", "backup"])
def test_a_directory_with_no_store_is_named_and_left_alone(tmp_path, command):
    for data in (tmp_path, tmp_path / "absent"):
        status, text = store(command, data, *(["--to", tmp_path / "copy"] if command == "backup" else []))
        assert status == 1 and "holds no store" in text and not list(tmp_path.iterdir())


@pytest.mark.parametrize("version", [1, 3])
def test_a_stored_sample_opens_whole(standalone, wire, version):
    broker = standalone()
    unpack(version, broker.data)
    before = files(broker.data)
    assert store("check", broker.data)[0] == 0 and files(broker.data) == before
    client = wire(broker.start(), hello={"client-id": "reader"})
    client.subscribe(QUEUE)
    urgent, plain = client.receive(), client.receive()
    assert (urgent.text, urgent.headers["priority"], urgent.headers["content-length"]) == ("urgent", "9", "6")
    expected = {"note": "é", "reply-to": "/queue/T.acme.replies", "timestamp": "1234", "expires": "99999999999999"}
    assert (plain.text, {name: plain.headers[name] for name in expected}) == ("plain", expected)
    assert plain.stamps == ("acme|east|a1", "acme")
    client.subscribe("/topic/T.acme.news.>", {"activemq.subscriptionName": "news", "selector": "n > 1"})
    assert client.receive().text == "while away"
    client.send("/topic/T.acme.VirtualTopic.v", "virtual")
    assert drain(client, "/queue/T.acme.Consumer.A.VirtualTopic.v") == ["shared"] * (version == 3) + ["virtual"]
    if version == 3:
        assert drain(client, "/queue/T.acme.Consumer.B.VirtualTopic.v") == ["shared", "virtual"]
        assert drain(client, "/queue/T.acme.acknowledged") == drain(client, "/queue/T.acme.deleted") == []


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        pytest.param("broker.redb", lambda data: b"", id="emptied"),
        pytest.param("broker.redb", lambda data: data[: len(data) // 2], id="cut"),
        pytest.param("broker.redb", lambda data: b"junk" + data[4:], id="header"),
        pytest.param("recent", lambda data: data[:20_000], id="recent cut"),
        pytest.param("recent", lambda data: data.replace(b"precious", b"precioua"), id="recent body"),
    ],
)
def test_a_damaged_store_of_the_last_release_is_refused_and_left_unchanged(standalone, file, damage):
    broker = standalone()
    unpack(2, broker.data)
    (broker.data / file).write_bytes(damage((broker.data / file).read_bytes()))
    assert_refused(broker, f"{file}.*it is damaged")
    assert store("check", broker.data)[0] == 1


def test_a_torn_last_change_of_the_last_release_is_left_out(standalone, wire):
    broker = standalone()
    unpack(2, broker.data)
    flip(broker.data, b"three")
    assert drain(wire(broker.start()), QUEUE) == ["committed", "one", "precious"]
    assert "is incomplete or damaged, and is left out" in broker.log()
    assert not any(b"precious" in held for name, held in files(broker.data).items() if not name.endswith(".log"))
