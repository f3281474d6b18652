"""What an MQTT application sees of the standalone broker, with paho and with the Mosquitto clients."""

import functools
import subprocess

import pytest
from broker.wire import Wire

from harness.clients import Refused
from harness.mqtt import (
    FILTER_INVALID,
    NOT_AUTHORIZED,
    PAYLOAD_INVALID,
    TAKEN_OVER,
    TOPIC_INVALID,
    Failed,
    Mqtt,
    Will,
    stamps,
)
from harness.processes import PATIENCE, wait_until

pytestmark = pytest.mark.xdist_group("mqtt")
in_both_versions = pytest.mark.parametrize("version", [3, 5])

IDENTITY = "plain|east|a1"


@pytest.fixture(scope="module")
def site(module_world):
    """A broker, and an agent of a tenant that has plain names."""
    region = module_world.region()
    broker = module_world.standalone(region).start()
    region.apply({"plain": 'names = "plain"\n'})
    return broker, region.enroll("plain", "a1")


@pytest.fixture
def version():
    return 5


@pytest.fixture
def mqtt(world, site, name, version):
    """Connects a client whose id is made of the label. Its session is clean unless it says otherwise."""

    def connect(label="", **options):
        return world.closing(Mqtt(*site, name + label, **{"version": version, "clean": True, **options}))

    return connect


@pytest.fixture
def metric(site):
    return lambda name: site[0].metric(f"broker_{name}", tenant="plain")


@in_both_versions
@pytest.mark.parametrize("clean", [True, False])
def test_a_message_comes_at_the_lower_of_its_own_and_the_subscriptions_qos(mqtt, name, clean):
    sender, readers = mqtt(clean=clean), [mqtt(f"r{qos}", clean=clean) for qos in range(3)]
    assert [reader.grant(name, qos) for qos, reader in enumerate(readers)] == [0, 1, 2]
    for sent in range(3):
        sender.publish(name, bytes([sent, 0, 255]), sent)
        for granted, reader in enumerate(readers):
            message = reader.message()
            assert (message.payload, message.qos, message.retain) == (bytes([sent, 0, 255]), min(sent, granted), False)


@in_both_versions
@pytest.mark.parametrize("qos", range(3))
def test_a_burst_comes_whole_and_in_order(mqtt, name, qos):
    sender, reader, payloads = mqtt(), mqtt("reader", clean=False), [b"%d" % it for it in range(1500)]
    assert reader.subscribe(name, qos)
    for payload in [*payloads, b"end"]:
        sender.client.publish(name, payload, qos)
    assert reader.before(b"end") == payloads


@in_both_versions
def test_filters_match_as_the_specification_says(mqtt, name):
    topics = ["", "/", "/a", "/a/", "/a/b", "/a.b", "//b", "/*", "/>", "/a,b?c", "/ é %2C", "/a/DLQ", "/a/b/c"]
    expected = {
        "/#": topics,
        "/+": ["/", "/a", "/a.b", "/*", "/>", "/a,b?c", "/ é %2C"],
        "/a/#": ["/a", "/a/", "/a/b", "/a/DLQ", "/a/b/c"],
        "/+/b": ["/a/b", "//b"],
        **{it: [it] for it in ("/*", "/>", "/a.b", "/a,b?c", "/")},
    }
    sender, readers = mqtt(), {text: mqtt(text) for text in expected}
    for text, reader in readers.items():
        assert reader.subscribe(name + text, 0) and reader.subscribe(f"end/{name}", 0)
    for topic in [*(name + it for it in topics), f"end/{name}"]:
        sender.publish(topic, "", 0)
    for text, reader in readers.items():
        received = iter(reader.receive_with_topic, (f"end/{name}", b""))
        assert [topic.removeprefix(name) for topic, _ in received] == expected[text], text


@in_both_versions
def test_a_leading_wildcard_skips_topics_that_start_with_a_dollar(mqtt, name):
    wide, exact = mqtt(), mqtt("exact")
    assert wide.subscribe(f"+/{name}") and exact.subscribe(f"$app/{name}")
    for first in ("$app", "app"):
        wide.publish(f"{first}/{name}", first)
    assert (wide.receive(), exact.receive()) == (b"app", b"$app")


@in_both_versions
@pytest.mark.parametrize("clean", [True, False])
def test_unsubscribing_ends_one_filter(mqtt, name, version, clean):
    client = mqtt(clean=clean)
    assert client.subscribe(f"{name}/a") and client.subscribe(f"{name}/b")
    assert [client.unsubscribe(f"{name}/a") for _ in range(2)] == ([[0], [0x11]] if version == 5 else [[], []])
    if not clean:
        client.close()
        client = mqtt(clean=False)
    for level in "ab":
        client.publish(f"{name}/{level}", level)
    assert client.receive() == b"b"


@in_both_versions
def test_the_latest_retained_message_of_each_topic_goes_to_a_later_subscriber(mqtt, name):
    sender, early, late = mqtt(), mqtt("early"), mqtt("late")
    assert early.subscribe(f"{name}/0")
    for topic, payload, qos in [(0, "old", 1), (0, "0", 0), (1, "1", 1), (2, "2", 2), (3, "gone", 1), (3, "", 1)]:
        sender.publish(f"{name}/{topic}", payload, qos, retain=True)
    sender.publish(f"{name}/1", "not retained")
    assert not early.message().retain
    assert late.subscribe(f"{name}/+", 2)
    messages = sorted((it.payload, it.qos, it.retain) for it in (late.message() for _ in range(3)))
    assert messages == [(b"0", 0, True), (b"1", 1, True), (b"2", 2, True)]
    sender.publish(f"{name}/end", "marker", 2)
    assert late.receive() == b"marker"


@pytest.mark.parametrize("qos", [0, 1])
def test_many_retained_messages_are_all_replayed(mqtt, name, qos):
    client, topics = mqtt(), {f"{name}/{it}" for it in range(2500)}
    for topic in topics:
        client.publish(topic, "x" * 100, 0, retain=True)
    assert client.subscribe(f"{name}/#", qos)
    assert {client.message().topic for _ in topics} == topics


def test_subscription_options_and_identifiers(mqtt, name):
    client, other = mqtt(), mqtt("other")
    other.publish(name, "retained", retain=True)

    def replayed(text, handling):
        assert client.subscribe(text, options={"retainHandling": handling})
        other.publish(name, "marker")
        return client.before(b"marker")

    assert [replayed(name, handling) for handling in (1, 1, 0, 2)] == [[b"retained"], [], [b"retained"], []]
    options = {"noLocal": True, "retainAsPublished": True, "retainHandling": 2}
    assert client.subscribe(name, options=options, SubscriptionIdentifier=7)
    client.publish(name, "own")
    other.publish(name, "live", retain=True)
    message = client.message()
    assert (message.payload, message.retain, message.properties.SubscriptionIdentifier) == (b"live", True, [7])


@in_both_versions
def test_a_will_is_sent_only_if_the_client_does_not_say_goodbye(mqtt, name):
    watcher = mqtt()
    assert watcher.subscribe(name, 2)
    mqtt("polite", will=(name, "polite")).close()
    mqtt("lost", will=Will(name, "lost", 2, retain=True)).drop()
    message = watcher.message()
    assert (message.payload, message.qos) == (b"lost", 2)
    late = mqtt("late")
    assert late.subscribe(name) and late.receive() == b"lost"


def test_a_delayed_will_is_sent_at_its_time_or_the_sessions_end_unless_the_client_returns(mqtt, name):
    def lose(label, delay, **options):
        client = mqtt(label, will=Will(name, label, properties={"WillDelayInterval": delay}), clean=False, **options)
        client.drop()
        assert client.wait_closed()

    watcher = mqtt()
    assert watcher.subscribe(name)
    lose("returns", 3600)
    lose("starts afresh", 3600)
    lose("delayed", 1)
    assert watcher.receive() == b"delayed"
    mqtt("returns", clean=False).close(SessionExpiryInterval=0)
    lose("expires", 3600, SessionExpiryInterval=1)
    assert watcher.receive() == b"expires"
    mqtt("starts afresh")
    assert watcher.receive() == b"starts afresh"


@in_both_versions
def test_a_persistent_session_collects_qos_1_and_2_until_a_clean_start(mqtt, name):
    sender, device = mqtt("sender"), mqtt(clean=False)
    assert not device.is_resumed and device.subscribe(f"{name}/#", 2)
    device.close()
    for qos in (1, 1, 2):
        sender.publish(name, str(qos), qos)
    device = mqtt(clean=False)
    assert device.is_resumed and [device.receive() for _ in range(3)] == [b"1", b"1", b"2"]
    device.leave()
    sender.publish(name, "discarded")
    assert not mqtt().is_resumed
    device = mqtt(clean=False)
    assert not device.is_resumed and device.subscribe(name)
    sender.publish(name, "marker")
    assert device.receive() == b"marker"


def test_a_session_skips_qos_0_and_expired_messages_while_its_client_is_away(mqtt, metric, name):
    sender, device = mqtt("sender"), mqtt(clean=False)
    assert device.subscribe(name)
    device.close()
    wait_until(lambda: metric("connections") == 1, what="the client to leave")
    held = metric("held_messages")
    sender.publish(name, "at most once", 0)
    sender.publish(name, "brief", retain=True, MessageExpiryInterval=1)
    sender.publish(name, "lasting", MessageExpiryInterval=1000)
    wait_until(lambda: metric("held_messages") == held + 1, what="the message and its retained copy to expire")
    device = mqtt(clean=False)
    message = device.message()
    assert message.payload == b"lasting" and 0 < message.properties.MessageExpiryInterval < 1001
    assert device.subscribe(name)
    sender.publish(name, "marker", MessageExpiryInterval=1000)
    assert (device.receive(), metric("dead_letters_total")) == (b"marker", 0)


def test_a_session_ends_at_its_expiry_which_a_disconnect_may_change(mqtt, metric, name):
    def counts():
        return metric("destinations"), metric("subscriptions")

    wait_until(lambda: metric("connections") == 0, what="earlier clients to leave")
    sessions, subscriptions = counts()
    changes = {"brief": (1, {}), "shortened": (1000, {"SessionExpiryInterval": 1}), "lasting": (1000, {})}
    changes["lengthened"] = (1, {"SessionExpiryInterval": 1000})
    for label, (expiry, change) in reversed(changes.items()):
        client = mqtt(label, SessionExpiryInterval=expiry)
        assert client.subscribe(name)
        client.close(**change)
    wait_until(lambda: counts() == (sessions + 2, subscriptions + 2), what="two sessions to end")
    assert [mqtt(label, clean=False).is_resumed for label in changes] == [False, False, True, True]


@in_both_versions
def test_a_second_connection_takes_the_session_over(mqtt, name, version):
    watcher, first = mqtt("watcher"), mqtt(clean=False, will=(f"{name}/will", "replaced"))
    assert watcher.subscribe(f"{name}/will") and first.subscribe(name)
    second = mqtt(clean=False)
    assert second.is_resumed and first.wait_closed()
    assert version == 3 or first.ending.code == TAKEN_OVER
    watcher.publish(name, "for the second")
    assert (second.receive(), watcher.receive()) == (b"for the second", b"replaced")


def test_a_client_id_passes_to_no_other_protocol_while_it_is_in_use(world, site, mqtt, name):
    world.closing(Wire(*site, {"client-id": f"{name}stomp"}))
    with pytest.raises(Failed, match="Client identifier not valid"):
        mqtt("stomp")
    mqtt()
    with pytest.raises(Refused, match="already connected"):
        Wire(*site, {"client-id": name})


@pytest.mark.parametrize("clean", [True, False])
def test_a_client_with_no_id_is_given_one(world, site, clean):
    clients = [world.closing(Mqtt(*site, "", version=5, clean=clean, SessionExpiryInterval=0)) for _ in range(2)]
    assert len({it.connected.AssignedClientIdentifier for it in clients}) == 2


@in_both_versions
def test_each_group_of_a_shared_subscription_gets_each_message_once(mqtt, name):
    sender, jobs = mqtt(), [b"%02d" % it for it in range(20)]
    sender.publish(name, "retained", retain=True)
    first, second, alone = mqtt("1"), mqtt("2"), mqtt("3")
    assert [it.grant(f"$share/workers/{name}", 2) for it in (first, second)] == [1, 1]
    assert alone.subscribe(f"$share/audit/{name}", 0)
    for job in jobs:
        sender.publish(name, job)
    assert [alone.receive_with_topic() for _ in jobs] == [(name, job) for job in jobs]
    wait_until(lambda: first.messages.qsize() + second.messages.qsize() == len(jobs), what="every job")
    shares = [[it.payload for it in member.messages.queue] for member in (first, second)]
    assert all(shares) and sorted(shares[0] + shares[1]) == jobs


def test_a_shared_subscription_lasts_while_a_session_is_a_member(mqtt, name):
    sender, worker, shared = mqtt("sender"), mqtt(clean=False), f"$share/g/{name}"
    assert worker.subscribe(shared)
    worker.close()
    sender.publish(name, "kept")
    helper = mqtt("helper")
    assert helper.subscribe(shared) and helper.receive() == b"kept"
    assert helper.unsubscribe(shared) == [0]
    sender.publish(name, "discarded")
    mqtt()
    assert helper.subscribe(shared)
    sender.publish(name, "marker")
    assert helper.receive() == b"marker"


def test_properties_arrive_as_they_were_sent(mqtt, name):
    client, pairs = mqtt(), [("b", "1"), ("a", "é"), ("b", "2"), ("", "")]
    assert client.subscribe(name)
    sent = {"ContentType": "text/plain", "PayloadFormatIndicator": 1, "CorrelationData": b"\0\xff"}
    client.publish(name, "body", UserProperty=pairs, TopicAlias=1, **sent)
    client.publish("", "by alias", TopicAlias=1)
    message = client.message()
    assert {it: getattr(message.properties, it) for it in sent} == sent
    assert message.properties.UserProperty == [*pairs, ("JMSXUserID", IDENTITY), ("cresco_tenant", "plain")]
    assert client.receive_with_topic() == (name, b"by alias")


def test_a_request_is_answered_on_its_response_topic(mqtt, name):
    asker, server = mqtt(), mqtt("server")
    assert asker.subscribe(f"{name}/answers") and server.subscribe(name)
    asker.publish(name, "question", ResponseTopic=f"{name}/answers", CorrelationData=b"1")
    request = server.message().properties
    assert request.ResponseTopic == f"{name}/answers"
    server.publish(request.ResponseTopic, "answer", CorrelationData=request.CorrelationData)
    answer = asker.message()
    assert (answer.payload, answer.properties.CorrelationData) == (b"answer", b"1")


def test_a_refusal_has_its_reason_code_and_leaves_the_connection_open(mqtt, name):
    client = mqtt()
    for code, words, topic, payload, properties in [
        (NOT_AUTHORIZED, "DENY WRITE", "T/globex/x", "", {}),
        (PAYLOAD_INVALID, "UTF-8", name, b"\xff", {"PayloadFormatIndicator": 1}),
        (TOPIC_INVALID, "has more than", "x" * 5000, "", {}),
        (TOPIC_INVALID, "wildcard", name, "", {"ResponseTopic": "a/#"}),
    ]:
        with pytest.raises(Failed, match=words) as refusal:
            client.publish(topic, payload, **properties)
        assert refusal.value.code == code
    assert [client.grant(it) for it in ("T/globex/x", "$share/g", name)] == [NOT_AUTHORIZED, FILTER_INVALID, 1]
    client.publish(name, "allowed")
    assert client.receive() == b"allowed"


def test_a_message_that_is_larger_than_the_client_takes_is_skipped(mqtt, name):
    sender, small = mqtt(), mqtt("small", MaximumPacketSize=200, ReceiveMaximum=1)
    assert small.subscribe(name)
    for payload in ("x" * 200, "fits"):
        sender.publish(name, payload)
    assert small.receive() == b"fits"


@pytest.fixture(params=["stomp", "jms"])
def other(request, world, site):
    """A client of another protocol."""
    return getattr(world, request.param)(*site)


@in_both_versions
def test_messages_pass_to_and_from_other_protocols(mqtt, other, name):
    client = mqtt()
    other.subscribe(f"/topic/{name}.up.*")
    assert client.subscribe(f"{name}/down/+", 2)
    client.publish(f"{name}/up/a.b", b"\0\xff")
    message = other.receive()
    assert (message.data, message.stamps) == (b"\0\xff", (IDENTITY, "plain"))
    assert message.headers["destination"] == f"/topic/{name}.up.a/b"
    for body, payload, qos in [("é", "é".encode(), 1), (b"\0\xff", b"\0\xff", 0)]:
        other.send(f"/topic/{name}.down.x", body, persistent=qos == 1)
        message = client.message()
        assert (message.topic, message.payload, message.qos) == (f"{name}/down/x", payload, qos)


def test_requests_and_properties_pass_to_and_from_other_protocols(mqtt, other, name):
    client = mqtt()
    other.subscribe(f"/queue/{name}")
    assert client.subscribe(name)
    client.publish(f"$queue/{name}", "question", ResponseTopic=name, UserProperty=[("colour", "red")])
    request = other.receive()
    assert (request.text, request.headers["colour"]) == ("question", "red")
    other.send(request.headers["reply-to"], "answer", reply_to=f"/queue/{name}", headers={"colour": "blue"})
    answer = client.message()
    assert (answer.payload, stamps(answer)) == (b"answer", ([IDENTITY], ["plain"]))
    assert ("colour", "blue") in answer.properties.UserProperty
    assert answer.properties.ResponseTopic == f"$queue/{name}"


def test_a_jms_client_is_answered_on_its_temporary_queue(world, site, mqtt, name):
    server, asker = mqtt(), world.jms(*site)
    assert server.subscribe(name)
    asker.send(f"/topic/{name}", "question", reply_to=asker.temporary_queue(), map=True)
    request = server.message()
    assert request.payload == b"{text=question}"
    server.publish(request.properties.ResponseTopic, "answer")
    assert asker.receive().text == "answer"


@pytest.mark.parametrize("release", ["mqttv31", "mqttv311", "mqttv5"])
@pytest.mark.parametrize("route", ["tls", "proxy"])
def test_the_mosquitto_clients(world, site, name, release, route):
    broker, identity = site
    files = [
        "--cafile",
        identity.dir / "ca.pem",
        "--cert",
        identity.dir / "cert.pem",
        "--key",
        identity.dir / "key.pem",
    ]
    port = broker.stomp_port if route == "tls" else world.proxy(identity, broker.stomp_port).port
    address = ["-h", "127.0.0.1", "-p", port, "-V", release, *(files if route == "tls" else [])]

    def run(program, *arguments):
        command = [f"mosquitto_{program}", *map(str, [*address, *arguments])]
        return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, check=True).stdout

    subscribe = functools.partial(run, "sub", "-i", name, "-c", "-q", 2, "-t", f"{name}/#", "-F", "%t %q %r %p")
    subscribe("-E")
    for qos in (1, 2):
        run("pub", "-t", f"{name}/{qos}", "-q", qos, "-m", "queued")
    assert subscribe("-C", 2).splitlines() == [f"{name}/1 1 0 queued", f"{name}/2 2 0 queued"]
    run("pub", "-t", f"state/{name}", "-q", 0, "-r", "-m", "on")
    assert run("sub", "-t", f"state/{name}", "-C", 1) == "on\n"
