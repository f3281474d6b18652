"""What STOMP applications rely on, run alike on ActiveMQ and on the standalone broker.

That a message does not arrive is checked with a marker sent after it, which must come first.
"""

import functools
import time

import pytest
from broker.libraries import StompJs, StompPy
from broker.wire import frame

from harness.clients import Refused
from harness.processes import wait_until
from harness.world import World

INDIVIDUAL = {"ack": "client-individual"}
PERSISTENT = {"persistent": "true"}


@pytest.fixture(scope="session")
def brokers(tmp_path_factory, region):
    with World(tmp_path_factory.mktemp("behaviour")) as world:
        yield functools.cache(lambda kind: getattr(world, kind)(region, name=f"behaviour-{kind}").start())


@pytest.fixture(
    params=[
        pytest.param(kind, marks=pytest.mark.xdist_group(f"behaviour-{kind}")) for kind in ("standalone", "activemq")
    ]
)
def broker(request, brokers):
    return brokers(request.param)


@pytest.fixture(params=[StompPy, StompJs])
def connect(request, world, broker, agent):
    return lambda **options: world.closing(request.param(broker, agent("acme"), **options))


@pytest.fixture
def queue(name):
    return f"/queue/T.acme.{name}"


@pytest.fixture
def topic(name):
    return f"/topic/T.acme.{name}"


def fill(client, destination, texts, **headers):
    for text in texts:
        client.send(destination, text, **headers)


def millis(seconds_from_now):
    return str(int((time.time() + seconds_from_now) * 1000))


def test_a_message_keeps_its_headers_and_gains_the_brokers(connect, queue):
    client = connect()
    name = client.subscribe(queue)
    given = {"correlation-id": "c1", "type": "order", "content-type": "text/plain", "note": "a:b\\x\nd é"}
    client.send(queue, "héllo", {**given, "message-id": "forged", "redelivered": "true"})
    message = client.receive()
    expected = {**given, "destination": queue, "subscription": name, "priority": "4", "expires": "0"}
    assert (message.text, {key: message.headers.get(key) for key in expected}) == ("héllo", expected)
    assert message.headers["message-id"] != "forged"
    assert abs(int(message.headers["timestamp"]) / 1000 - time.time()) < 60
    assert not {"redelivered", "persistent", "content-length", "receipt"} & message.headers.keys()


def test_a_counted_body_holds_any_bytes(connect, queue):
    client, body = connect(), bytes(range(256)) * 400
    client.subscribe(queue)
    client.send(queue, body, PERSISTENT)
    message = client.receive()
    assert (message.data, message.headers["content-length"], message.headers["persistent"]) == (body, "102400", "true")


def test_consumers_compete_for_a_queue_and_each_gets_a_topic(connect, queue, topic):
    first, second = connect(), connect()
    first.send(topic, "too early")
    for client in (first, second):
        client.subscribe(topic)
        client.subscribe(queue, {**INDIVIDUAL, "activemq.prefetchSize": "2"})
    fill(first, topic, "xy")
    assert first.texts(2) == second.texts(2) == ["x", "y"]
    fill(first, queue, "abcd")
    assert sorted(first.texts(2) + second.texts(2)) == list("abcd")


def test_wildcards_and_composites(connect, queue, topic):
    client = connect()
    client.send(f"{queue}.old", "before")
    client.subscribe(f"{queue}.*")
    assert client.receive().headers["destination"] == f"{queue}.old"
    client.subscribe(f"{topic}.>")
    client.send(f"{queue}.too.deep", "missed")
    client.send(f"{queue}.new,{topic}.a.b,{topic}", "three")
    assert {client.receive().headers["destination"] for _ in range(3)} == {f"{queue}.new", f"{topic}.a.b", topic}
    client.send(f"{queue}.new".removeprefix("/queue/"), "bare")
    assert client.receive().text == "bare"
    client.send(f"{topic}.first,{queue.removeprefix('/queue/')}.second", "mixed")
    assert {client.receive().headers["destination"] for _ in range(2)} == {f"{topic}.first", f"{queue}.second"}


@pytest.mark.parametrize("kind", ["queue", "topic"])
def test_a_temporary_destination_takes_replies_until_its_connection_ends(connect, queue, kind):
    requester, responder = connect(), connect()
    requester.subscribe(f"/temp-{kind}/replies")
    responder.subscribe(queue)
    requester.send(queue, "question", {"reply-to": f"/temp-{kind}/replies"})
    reply_to = responder.receive().headers["reply-to"]
    assert reply_to.startswith(f"/remote-temp-{kind}/")
    responder.send(reply_to, "answer")
    reply = requester.receive()
    assert (reply.text, reply.headers["destination"]) == ("answer", f"/temp-{kind}/replies")
    requester.close()
    with pytest.raises(Refused):
        wait_until(lambda: responder.send(reply_to, "late"))


@pytest.mark.parametrize(("mode", "left"), [("auto", ""), ("client", "cd"), ("client-individual", "acd")])
def test_what_is_not_acknowledged_is_redelivered_in_order(connect, queue, mode, left):
    client = connect()
    fill(client, queue, "abcd", **PERSISTENT)
    client.subscribe(queue, ack=mode)
    messages = [client.receive() for _ in range(4)]
    if mode != "auto":
        client.ack(messages[1])
    client.close()
    again = connect().rest_of(queue)
    assert [(message.text, message.headers["redelivered"]) for message in again] == [(text, "true") for text in left]


@pytest.mark.parametrize("version", ["1.0", "1.1"])
def test_earlier_versions_acknowledge_by_message_id(world, broker, agent, queue, version):
    client = world.closing(StompJs(broker, agent("acme"), version=version))
    fill(client, queue, "ab")
    name = client.subscribe(queue, INDIVIDUAL)
    first, _ = client.receive(), client.receive()
    client.ack(first)
    client.request("UNSUBSCRIBE", {"id": name})
    assert [message.text for message in client.rest_of(queue)] == ["b"]


def test_prefetch_holds_back_messages_until_an_acknowledgement(connect, queue):
    client, other = connect(), connect()
    fill(client, queue, "abcd")
    client.subscribe(queue, {**INDIVIDUAL, "activemq.prefetchSize": "1"})
    client.ack(client.receive())
    assert client.receive().text == "b"
    assert [message.text for message in other.rest_of(queue)] == ["c", "d"]


def test_nack_makes_a_dead_letter_of_a_persistent_message_only(connect, queue):
    client = connect()
    client.send(queue, "passing")
    client.send(queue, "lasting", PERSISTENT, note="kept")
    name = client.subscribe(queue, INDIVIDUAL)
    for message in [client.receive(), client.receive()]:
        client.nack(message)
    client.request("UNSUBSCRIBE", {"id": name})
    client.subscribe(f"{queue}.DLQ")
    letter = client.receive()
    assert (letter.text, letter.headers["note"], letter.headers["original-destination"]) == ("lasting", "kept", queue)
    assert client.rest_of(queue) == []


def test_an_expired_message_is_not_delivered_and_a_persistent_one_is_a_dead_letter(connect, queue):
    client = connect()
    client.send(queue, "passing", expires=millis(0.3))
    client.send(queue, "lasting", PERSISTENT, expires=millis(0.3))
    client.send(queue, "fresh", expires=millis(600))
    client.subscribe(f"{queue}.DLQ")
    letter = client.receive()
    assert (letter.text, letter.headers["expires"]) == ("lasting", "0")
    assert [message.text for message in client.rest_of(queue)] == ["fresh"]


def test_higher_priorities_come_first(connect, queue):
    client = connect()
    for text, priority in [("low", 1), ("plain", 4), ("high", 9), ("also high", 9)]:
        client.send(queue, text, PERSISTENT, priority=str(priority))
    client.subscribe(queue)
    assert client.texts(4) == ["high", "also high", "plain", "low"]


def test_sends_in_a_transaction_appear_at_commit_and_never_after_abort(connect, queue):
    client = connect()
    client.subscribe(queue)
    for name in ("kept", "dropped"):
        client.transaction("BEGIN", name)
        fill(client, queue, [f"{name} 1", f"{name} 2"], transaction=name)
    client.send(queue, "outside")
    assert client.receive().text == "outside"
    client.transaction("ABORT", "dropped")
    client.transaction("COMMIT", "kept")
    client.send(queue, "marker")
    assert client.texts(3) == ["kept 1", "kept 2", "marker"]
    with pytest.raises(Refused, match="(?i)invalid transaction id"):
        client.transaction("COMMIT", "kept")


def test_acknowledgements_in_a_transaction_count_only_at_commit(connect, queue):
    client = connect()
    fill(client, queue, "abc", **PERSISTENT)
    client.subscribe(queue, INDIVIDUAL)
    for message, end in zip([client.receive() for _ in range(3)], ["COMMIT", "ABORT", None]):
        client.transaction("BEGIN", message.text)
        client.ack(message, transaction=message.text)
        if end:
            client.transaction(end, message.text)
    client.close()
    assert [message.text for message in connect().rest_of(queue)] == ["b", "c"]


SELECTORS = {
    "n > 5": "bc",
    "n BETWEEN 1 AND 7 AND colour <> 'red'": "b",
    "colour IN ('red', 'green') OR colour IS NULL": "ac",
    "colour LIKE 'b_u%'": "b",
    "NOT (colour = 'red')": "b",
    "JMSPriority = 4 AND JMSType = 'big'": "c",
}


def test_selectors_on_a_topic(connect, topic):
    client = connect()
    names = {client.subscribe(topic, selector=f"({text}) OR last = 'yes'"): text for text in SELECTORS}
    client.send(topic, "a", n="3", colour="red")
    client.send(topic, "b", n="7", colour="blue")
    client.send(topic, "c", n="10", type="big")
    client.send(topic, ".", last="yes")
    found = dict.fromkeys(SELECTORS, "")
    while not all(texts.endswith(".") for texts in found.values()):
        message = client.receive()
        found[names[message.headers["subscription"]]] += message.text
    assert found == {text: f"{texts}." for text, texts in SELECTORS.items()}
    with pytest.raises(Refused):
        client.subscribe(topic, selector="n >")


def test_a_selector_on_a_queue_leaves_the_rest_for_others(connect, queue):
    client, other = connect(), connect()
    for number in range(4):
        client.send(queue, str(number), n=str(number))
    client.subscribe(queue, selector="n >= 2")
    assert client.texts(2) == ["2", "3"]
    assert [message.text for message in other.rest_of(queue)] == ["0", "1"]


def test_browsing_shows_a_queue_and_takes_nothing(connect, queue):
    client = connect()
    fill(client, queue, "abc", **PERSISTENT)
    client.subscribe(queue, browser="true")
    assert client.texts(3) == list("abc")
    assert client.receive().headers["browser"] == "end"
    assert [message.text for message in client.rest_of(queue)] == list("abc")


def test_a_durable_subscription_collects_until_it_is_removed(connect, topic, name):
    durable = {"activemq.subscriptionName": "news"}
    client = connect(client_id=name)
    first = client.subscribe(topic, durable)
    with pytest.raises(Refused):
        connect(client_id=name)
    client.request("UNSUBSCRIBE", {"id": first})
    client.send(topic, "while away", PERSISTENT)
    second = client.subscribe(topic, {**durable, **INDIVIDUAL})
    message = client.receive()
    assert message.text == "while away"
    client.ack(message)
    client.request("UNSUBSCRIBE", {"id": second})
    client.request("UNSUBSCRIBE", {"id": second, **durable})
    client.send(topic, "after removal", PERSISTENT)
    client.subscribe(topic, durable)
    client.send(topic, "marker", PERSISTENT)
    assert client.receive().text == "marker"


def test_a_group_stays_with_one_consumer_and_an_exclusive_consumer_gets_all(connect, queue):
    client = connect()
    for _ in range(2):
        client.subscribe(queue)
        client.subscribe(f"{queue}.sole", {"activemq.exclusive": "true"})
    for destination, headers in [(queue, {"JMSXGroupID": "g"}), (f"{queue}.sole", {})]:
        fill(client, destination, "abcd", **headers)
        assert len({client.receive().headers["subscription"] for _ in range(4)}) == 1


def test_no_local_leaves_out_a_connections_own_messages(connect, topic):
    client, other = connect(), connect()
    client.subscribe(topic, {"activemq.noLocal": "true"})
    client.send(topic, "own")
    other.send(topic, "other's")
    assert client.receive().text == "other's"


@pytest.mark.parametrize(("offered", "agreed"), [(None, "1.0"), ("1.0,1.1", "1.1"), ("1.1,1.2,2.0", "1.2")])
def test_the_highest_common_version_is_agreed(wire, broker, offered, agreed):
    client = wire(broker, hello=None)
    client.write(frame("CONNECT", {"accept-version": offered} if offered else {}))
    assert client.answer()["version"] == agreed


def test_a_subscriptions_receipt_precedes_its_messages(wire, broker, queue):
    client = wire(broker)
    client.write(f"SEND\r\ndestination:{queue}\r\nnote:first\r\nnote:second\r\n\r\nx\0\r\n".encode())
    client.write(frame("SUBSCRIBE", {"destination": queue, "id": "1", "receipt": "subscribed"}))
    (first, _), (second, message) = client.read(), client.read()
    assert (first, second, message.headers["note"]) == ("RECEIPT", "MESSAGE", "first")


def test_an_error_leaves_the_connection_open(wire, broker, queue):
    client = wire(broker)
    client.subscribe(queue)
    client.write(frame("ABORT", {"transaction": "unknown", "receipt": "refused"}))
    command, error = client.read()
    assert (command, error.headers["receipt-id"]) == ("ERROR", "refused")
    client.send(queue, "still open")
    assert client.receive().text == "still open"


def test_heart_beats_go_both_ways(wire, broker):
    listener, silent = wire(broker, hello={"heart-beat": "0,200"}), wire(broker, hello={"heart-beat": "200,0"})
    assert (listener.connected["heart-beat"], silent.connected["heart-beat"]) == ("200,0", "0,200")
    assert [listener.socket.recv(1) for _ in range(3)] == [b"\n"] * 3
    silent.last_words()
    listener.request("BEGIN", {"transaction": "still open"})


def texts(messages):
    return [message.text for message in messages]


@pytest.fixture
def old(wire, broker):
    """Connects a client of STOMP 1.0, as Net::Stomp and Ruby's stomp are by default."""
    return lambda **hello: wire(broker, hello={"accept-version": "1.0", **hello})


def test_stomp_1_0_allows_spaces_around_values(old, queue):
    client = old()
    client.write(frame("BEGIN", {"transaction": " t"}))
    client.send(f" {queue}", "body", persistent=" true", note=" padded ", transaction="t ")
    client.write(frame("COMMIT", {"transaction": "t", "receipt": " committed"}))
    assert client.answer()["receipt-id"] == "committed"
    [message] = client.rest_of(queue)
    assert (message.headers["note"], message.headers["persistent"]) == ("padded", "true")


def test_stomp_1_0_needs_no_subscription_ids(old, queue, topic):
    client = old()
    for destination in (topic, topic, queue):
        client.request("SUBSCRIBE", {"destination": destination})
    client.send(topic, "twice")
    assert client.texts(2) == ["twice", "twice"]
    client.request("UNSUBSCRIBE", {"destination": queue.removeprefix("/queue/")})
    client.send(queue, "left", persistent=True)
    assert texts(old().rest_of(queue)) == ["left"]


def test_only_a_send_has_its_body_counted(wire, broker, queue):
    """Ruby's stomp puts `content-length` on every frame, and applications pass a message's headers back."""
    counted = {"content-length": 40}
    client = wire(broker, hello=counted)
    name = client.subscribe(queue, {**INDIVIDUAL, **counted})
    client.request("BEGIN", {"transaction": "t", **counted})
    client.request("ABORT", {"transaction": "t", **counted})
    client.send(queue, "body", persistent=True)
    client.request("NACK", {"id": client.receive().headers["ack"], **counted})
    client.request("UNSUBSCRIBE", {"id": name, **counted})
    assert texts(client.rest_of(f"{queue}.DLQ")) == ["body"]


def test_headers_may_have_their_jms_names(wire, broker, queue):
    client, expires = wire(broker), millis(600)
    given = {"JMSCorrelationID": "c", "JMSType": "t", "JMSPriority": 7, "JMSExpiration": expires, "JMSTimestamp": 5}
    expected = {"correlation-id": "c", "type": "t", "priority": "7", "expires": expires, "timestamp": "5"}
    client.subscribe(queue)
    for mode, persistent in [("PERSISTENT", "true"), ("2", "true"), ("NON_PERSISTENT", None), ("1", None)]:
        client.send(queue, "body", **given, JMSDeliveryMode=mode, priority=1)
        headers = client.receive().headers
        assert {key: headers.get(key) for key in [*expected, "persistent"]} == {**expected, "persistent": persistent}
        assert not given.keys() & headers.keys()


def test_loosely_written_frames(wire, broker, queue):
    client = wire(broker, hello={"heart-beat": "-1,-1", "request-id": "hello"})
    assert client.connected["response-id"] == client.connected["receipt-id"] == "hello"
    client.request("SUB", {"destination": queue, "id": "1", "ack": ""})
    client.write(f"SEND\ndestination:{queue}\nflag\nreply-to:\n\nbody\0".encode())
    message = client.receive()
    assert (message.text, message.headers["flag"], "ack" in message.headers) == ("body", "", False)
    client.request("UNSUB", {"id": "1"})
    assert client.rest_of(queue) == []


def test_a_queue_that_a_composite_names_twice_gets_one_copy(wire, broker, queue):
    client = wire(broker)
    client.send(f"{queue},{queue}", "once", persistent=True)
    assert texts(client.rest_of(queue)) == ["once"]


def test_consumer_options_may_have_the_activemq_prefix(wire, broker, queue):
    client, other = wire(broker), wire(broker)
    for text in "ab":
        other.send(queue, text, persistent=True, letter=text)
    client.subscribe(queue, {"activemq.browser": "true"})
    assert (client.texts(2), client.receive().headers["browser"]) == (["a", "b"], "end")
    harmless = {"activemq.retroactive": "true", "activemq.dispatchAsync": "true", "activemq.priority": "0"}
    client.subscribe(queue, {"activemq.selector": "letter = 'b'", **harmless})
    assert client.receive().text == "b"
    assert texts(other.rest_of(queue)) == ["a"]


def test_no_local_leaves_a_connections_own_messages_in_a_queue(wire, broker, queue):
    client, other = wire(broker), wire(broker)
    name = client.subscribe(queue, {"activemq.noLocal": "true"})
    client.send(queue, "own", persistent=True)
    other.send(queue, "other's", persistent=True)
    assert client.receive().text == "other's"
    client.request("UNSUBSCRIBE", {"id": name})
    assert texts(other.rest_of(queue)) == ["own"]


def test_a_commit_that_is_accepted_after_unsubscribing_consumes_the_message(wire, broker, queue):
    client = wire(broker)
    client.send(queue, "job", persistent=True)
    name = client.subscribe(queue, INDIVIDUAL)
    client.request("BEGIN", {"transaction": "t"})
    client.request("ACK", {"id": client.receive().headers["ack"], "transaction": "t"})
    client.request("UNSUBSCRIBE", {"id": name})
    try:
        client.request("COMMIT", {"transaction": "t"})
    except Refused:
        assert texts(client.rest_of(queue)) == ["job"]
    else:
        assert client.rest_of(queue) == []


@pytest.mark.parametrize(
    "selector",
    [
        "JMSDestination = 'topic://{0}.wanted'",
        "JMSReplyTo = 'queue://{0}.wanted'",
        "JMSXGroupSeq = 0",
        "JMSType + '!' = 'wanted!'",
    ],
)
def test_selectors_on_jms_fields(wire, broker, topic, selector):
    client, name = wire(broker), topic.removeprefix("/topic/")
    client.subscribe(f"{topic}.*", selector=selector.format(name).replace(":", "\\c"))
    client.send(f"{topic}.other", "other", JMSXGroupID="g", JMSXGroupSeq=2, **{"reply-to": f"/queue/{name}.other"})
    client.send(f"{topic}.wanted", "wanted", type="wanted", **{"reply-to": f"/queue/{name}.wanted"})
    assert client.receive().text == "wanted"


def stomp_php(wire, broker, **hello):
    """Connects as the stomp-php library does, which uses ActiveMQ's headers only if `server` holds that word."""
    client = wire(broker, hello={"accept-version": "1.0,1.1,1.2", "host": "127.0.0.1", "heart-beat": "0,0", **hello})
    server = client.connected["server"]
    assert "activemq" in server.lower() and not server.startswith("ActiveMQ-Artemis")
    assert not any(other in server.lower() for other in ("rabbitmq", "apache-apollo"))
    return client


def test_the_frames_of_two_stomp_php_workers(wire, broker, queue):
    workers = [stomp_php(wire, broker) for _ in range(2)]
    fill(workers[0], queue, "0123456789")
    for worker in workers:
        worker.subscribe(queue, {**INDIVIDUAL, "activemq.prefetchSize": 1})
    done = []
    for worker in workers * 5:
        done.append(job := worker.receive())
        worker.ack(job)
    assert sorted(texts(done)) == list("0123456789")


def test_the_frames_of_a_stomp_php_durable_subscription(wire, broker, topic, name):
    plain = {"destination": topic, "id": name}
    durable = {**plain, "activemq.subscriptionName": name, "durable-subscriber-name": name}
    client = stomp_php(wire, broker, **{"client-id": name})
    client.request("SUBSCRIBE", {**durable, "ack": "auto", "activemq.prefetchSize": 1})
    client.request("DISCONNECT", {"client-id": name})
    client.last_words()
    fill(wire(broker), topic, "ab", **PERSISTENT)
    client = stomp_php(wire, broker, **{"client-id": name})
    client.request("SUBSCRIBE", {**durable, "ack": "auto", "activemq.prefetchSize": 1})
    assert client.texts(2) == ["a", "b"]
    client.request("UNSUBSCRIBE", plain)
    client.request("UNSUBSCRIBE", durable)
    with pytest.raises(Refused):
        client.request("UNSUBSCRIBE", durable)


@pytest.mark.xdist_group("behaviour-standalone")
@pytest.mark.parametrize(
    ("command", "headers"),
    [
        ("SEND", {"AMQ_SCHEDULED_DELAY": "soon"}),
        ("SEND", {"AMQ_SCHEDULED_PERIOD": 60_000, "AMQ_SCHEDULED_REPEAT": 2}),
        ("SEND", {"AMQ_SCHEDULED_CRON": "* * * * *"}),
        ("SEND", {"transformation": "jms-map-xml"}),
        ("SUBSCRIBE", {"transformation": "jms-object-xml"}),
        ("SUBSCRIBE", {"activemq.priority": 5}),
        ("SUBSCRIBE", {"destination": "/topic/ActiveMQ.Advisory.Connection"}),
        ("SUBSCRIBE", {"selector": "JMSActiveMQBrokerInTime > 0"}),
        ("SUBSCRIBE", {"selector": "XPATH '//a'"}),
        ("SUBSCRIBE", {"ack": "individual"}),
    ],
    ids=str,
)
def test_the_standalone_broker_refuses_what_it_cannot_honour(wire, brokers, queue, command, headers):
    client = wire(brokers("standalone"))
    with pytest.raises(Refused):
        client.request(command, {"destination": queue, "id": "refused", "persistent": True, **headers})
    client.send(queue, "plain", persistent=True)
    assert texts(client.rest_of(queue)) == ["plain"]
