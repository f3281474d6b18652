"""A rejected message becomes a dead letter of its own tenant, under the same name on every broker."""

import pytest

from harness.clients import Refused

INDIVIDUAL = {"ack": "client-individual"}


def nack(client, message):
    client.request("NACK", {"id": message.headers["ack"]})


def test_dead_letters_stay_in_the_subtree(connect, name):
    acme, reader, globex = connect("acme"), connect("acme", "a2"), connect("globex")
    for queue in [f"/queue/T.acme.{name}.DLQ", "/queue/ActiveMQ.DLQ"]:
        with pytest.raises(Refused, match="DENY READ"):
            globex.subscribe(queue)
    acme.subscribe(f"/queue/T.acme.{name}", reject=True)
    acme.send(f"/queue/T.acme.{name}", "poison", persistent=True)
    reader.subscribe(f"/queue/T.acme.{name}.DLQ")
    letter = reader.receive()
    assert (letter.text, letter.stamps) == ("poison", ("acme|east|a1", "acme"))


def test_a_wildcard_does_not_meet_its_own_dead_letters_again(connect, name):
    worker, reader, jobs = connect("acme"), connect("acme", "a2"), f"/queue/T.acme.{name}.job"
    # A wildcard that took in the dead-letter queue would be handed this at once, as its only consumer.
    reader.send(f"{jobs}.DLQ", "earlier", persistent=True)
    worker.subscribe(f"/queue/T.acme.{name}.>", reject=True)
    for text in ("first", "second"):
        reader.send(jobs, text, persistent=True)
        assert worker.receive().text == text
    reader.subscribe(f"/queue/T.acme.{name}.*.DLQ")
    assert [reader.receive().text for _ in range(3)] == ["earlier", "first", "second"]
    reader.send(jobs, "marker")
    assert worker.receive().text == "marker"


def test_each_queue_of_a_virtual_topic_gets_its_own_dead_letter(connect, name):
    worker, reader = connect("acme"), connect("acme", "a2")
    queues = [f"/queue/T.acme.Consumer.{it}.VirtualTopic.{name}" for it in "AB"]
    for queue in queues:
        worker.subscribe(queue, reject=True)
        reader.subscribe(f"{queue}.DLQ")
    reader.send(f"/topic/T.acme.VirtualTopic.{name}", "poison", persistent=True)
    assert {reader.receive().headers["destination"] for _ in queues} == {f"{it}.DLQ" for it in queues}


def test_each_member_of_a_composite_gets_its_own_dead_letter(connect, name):
    worker, reader = connect("acme"), connect("acme", "a2")
    queues = [f"/queue/T.acme.{name}.{it}" for it in "ab"]
    for queue in queues:
        worker.subscribe(queue, reject=True)
        reader.subscribe(f"{queue}.DLQ")
    reader.send(",".join(queues), "poison", persistent=True)
    assert {reader.receive().headers["destination"] for _ in queues} == {f"{it}.DLQ" for it in queues}


@pytest.mark.only("stomp")
def test_each_durable_subscription_gets_its_own_dead_letter(wire, name):
    client, topic = wire(**{"client-id": name}), f"/topic/T.acme.{name}"
    for durable in "ab":
        client.subscribe(topic, {**INDIVIDUAL, "activemq.subscriptionName": durable})
    client.send(topic, "poison", persistent=True)
    for message in [client.receive(), client.receive()]:
        nack(client, message)
    letters = client.rest_of(f"/queue/T.acme.{name}.DLQ")
    assert [(it.text, it.headers["original-destination"]) for it in letters] == [("poison", topic)] * 2


@pytest.mark.only("stomp")
def test_the_dead_letters_of_a_temporary_queue_outlive_it_in_its_tenants_subtree(wire, name):
    client, letters = wire(name), f"/queue/T.{name}.temporary.DLQ"
    client.subscribe("/temp-queue/replies", INDIVIDUAL)
    client.send("/temp-queue/replies", "poison", persistent=True)
    nack(client, client.receive())
    client.close()
    with pytest.raises(Refused, match="DENY READ"):
        wire("globex").subscribe(letters)
    assert [(it.text, it.stamps) for it in wire(name).rest_of(letters)] == [("poison", (f"{name}|east|a1", name))]


@pytest.mark.only("stomp")
def test_a_dead_letter_that_is_rejected_again_stays_in_its_queue(wire, name):
    client, queue = wire(), f"/queue/T.acme.{name}"
    client.subscribe(f"{queue},{queue}.DLQ", INDIVIDUAL)
    client.send(queue, "poison", persistent=True)
    nack(client, client.receive())
    for _ in range(3):
        letter = client.receive()
        assert (letter.text, letter.headers["destination"]) == ("poison", f"{queue}.DLQ")
        nack(client, letter)
