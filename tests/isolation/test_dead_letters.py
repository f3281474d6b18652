"""A rejected message becomes a dead letter of its own tenant, under the same name on every broker."""

import pytest

from harness.clients import Refused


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
