"""A share lets a guest tenant use some of its owner's names, and nothing else."""

import pytest

from harness.clients import Refused, denied


@pytest.fixture(autouse=True)
def _shared(site, owner, guest):
    share = f"""
        [groups.clerks]
        read = ["/queue/ledger"]

        [[share]]
        with = ["{guest}"]
        read = ["/topic/prices.>", "/queue/work.>"]
        write = ["/queue/requests"]
    """
    passed_on = f"""
        [groups.traders]
        read = ["/topic/T.{owner}.prices.gold"]

        [[share]]
        with = ["acme"]
        read = ["/topic/>"]
    """
    site.region.apply({owner: share, guest: passed_on})


def test_a_guest_reads_and_writes_what_is_shared_and_no_more(connect, owner, guest):
    host, visitor = connect(owner), connect(guest)
    prices, requests = f"/topic/T.{owner}.prices", f"/queue/T.{owner}.requests"
    not_shared = [f"/topic/T.{owner}.>", f"/topic/T.{owner}.costs", f"/queue/T.{owner}.prices", "/topic/T.*.prices"]
    denied(visitor, write=[f"{prices}.gold", f"{requests}.x"], read=[requests, *not_shared])
    # The guest shares all its own topics with acme, which does not pass on the owner's.
    denied(connect("acme"), write=[requests], read=[f"{prices}.gold"])
    denied(host, write=[f"/queue/T.{guest}.requests"], read=[f"/topic/T.{guest}.prices"])

    visitor.subscribe(f"{prices}.>")
    host.send(f"{prices}.gold", "100")
    assert visitor.receive().stamps == (f"{owner}|east|a1", owner)
    host.subscribe(requests)
    visitor.send(requests, "buy")
    assert host.receive().stamps == (f"{guest}|east|a1", owner)


def test_a_guests_group_needs_its_own_right_to_a_share(connect, owner, guest):
    trader = connect(guest, "trader", ["traders"])
    denied(trader, write=[f"/queue/T.{owner}.requests"], read=[f"/topic/T.{owner}.prices.oil"])
    trader.subscribe(f"/topic/T.{owner}.prices.gold")
    connect(owner).send(f"/topic/T.{owner}.prices.gold", "100")
    assert trader.receive().text == "100"


def test_a_guest_rejects_into_the_owners_dead_letters_and_cannot_read_them(connect, owner, guest):
    host, visitor, jobs = connect(owner), connect(guest), f"/queue/T.{owner}.work.jobs"
    denied(visitor, read=[f"{jobs}.DLQ"])
    host.send(f"{jobs}.DLQ", "earlier", persistent=True)
    visitor.subscribe(f"/queue/T.{owner}.work.>", reject=True)
    host.send(jobs, "job", persistent=True)
    assert visitor.receive().text == "job"
    host.subscribe(f"{jobs}.DLQ")
    assert [host.receive().text, host.receive().text] == ["earlier", "job"]


@pytest.mark.only("stomp")
def test_what_a_guests_durable_subscription_rejects_is_no_dead_letter_of_the_owner(wire, owner, guest):
    host, visitor = wire(owner), wire(guest, **{"client-id": "c"})
    visitor.subscribe(f"/topic/T.{owner}.prices", {"activemq.subscriptionName": "d"}, ack="client")
    host.send(f"/topic/T.{owner}.prices", "100", persistent=True)
    visitor.request("NACK", {"id": visitor.receive().headers["ack"]})
    assert host.rest_of(f"/queue/T.{owner}.prices.DLQ") == []


@pytest.mark.only("stomp")
def test_even_a_share_of_everything_keeps_the_owners_inboxes(site, wire, owner, guest):
    everything = '["/queue/>"]'
    site.region.apply({owner: f'[[share]]\nwith = "*"\nread = {everything}\nwrite = {everything}'})
    visitor, inbox = wire("acme"), f"/queue/T.{owner}.east_a1"
    denied(visitor, write=[inbox, f"/queue/T.{owner}.x.DLQ"], read=[inbox, f"/queue/T.{owner}.>"])
    assert visitor.rest_of(f"/queue/T.{owner}.x") == []


@pytest.mark.parametrize("replies", ["temporary", "inbox"])
def test_the_owner_answers_a_guests_request_while_the_share_lasts(site, connect, owner, guest, replies):
    host, visitor, requests = connect(owner), connect(guest), f"/queue/T.{owner}.requests"
    inbox = site.identity(guest, "a1").inbox
    denied(host, write=[inbox])
    if replies == "inbox":
        visitor.subscribe(inbox)
    host.subscribe(requests)
    visitor.send(requests, "question", reply_to=inbox if replies == "inbox" else visitor.temporary_queue())
    reply_to = host.receive().headers["reply-to"]

    # The clerk may not read the requests, and acme is not the owner.
    for stranger in (connect(owner, "clerk", ["clerks"]), connect("acme")):
        with pytest.raises(Refused):
            stranger.send(reply_to, "intruder")
    denied(host, write=[f"{inbox}.other", f"/queue/T.{guest}.x"])
    with pytest.raises(Refused):
        host.subscribe(reply_to)
    with pytest.raises(Refused, match="DENY WRITE"):
        host.send(requests, "passed on", reply_to=reply_to)
    host.send(reply_to, "answer")
    answer = visitor.receive()
    assert (answer.text, answer.stamps) == ("answer", (f"{owner}|east|a1", guest))

    site.region.apply({owner: ""})
    denied(host, write=[reply_to])


@pytest.mark.only("stomp")
def test_a_guest_cannot_open_any_other_of_its_names_to_an_answer(wire, owner, guest):
    host, visitor, requests = wire(owner), wire(guest), f"/queue/T.{owner}.requests"
    for reply_to in (f"/queue/T.{guest}.orders", f"/queue/T.{guest}.east_a2"):
        visitor.send(requests, "question", persistent=True, **{"reply-to": reply_to})
    questions = host.rest_of(requests)
    assert len(questions) == 2
    denied(host, write=[it.headers["reply-to"] for it in questions])
    with pytest.raises(Refused, match="DENY WRITE"):
        visitor.send(requests, "misdirected", **{"reply-to": f"/queue/T.{owner}.ledger"})
