"""Each denial is checked by what the other tenant receives: a marker sent afterwards must be the first to arrive."""

import pytest

from harness.clients import Refused


@pytest.mark.parametrize("type_", ["queue", "topic"])
def test_a_tenant_reaches_its_own_subtree_and_no_other(connect, name, type_):
    acme, peer, globex = connect("acme"), connect("acme", "a2"), connect("globex")
    destination = f"/{type_}/T.acme.{name}"
    with pytest.raises(Refused, match=rf"DENY READ '.*T\.acme\.{name}' for globex\|east\|a1 : outside"):
        globex.subscribe(destination)
    acme.subscribe(destination)
    with pytest.raises(Refused, match="DENY WRITE"):
        globex.send(destination, "intruder")
    for number in range(4):
        peer.send(destination, f"own {number}")
    assert [acme.receive().text for _ in range(4)] == [f"own {number}" for number in range(4)]
    globex.subscribe(f"/{type_}/T.globex.{name}")
    globex.send(f"/{type_}/T.globex.{name}", "marker")
    assert globex.receive().text == "marker"


def test_names_outside_the_subtree_are_denied(connect, name):
    acme, root = connect("acme"), connect("cresco-system")
    root.subscribe("/topic/>")
    outside = [f"T.acme2.{name}", f"T.ACME.{name}", f"T.*.{name}", "T.>", ">", name, f"VirtualTopic.{name}", "T.acme"]
    for other in outside:
        with pytest.raises(Refused, match="DENY"):
            acme.subscribe(f"/topic/{other}")
        with pytest.raises(Refused, match="DENY"):
            acme.send(f"/topic/{other}", "intruder")
    acme.send(f"/topic/T.acme.{name}", "marker")
    assert "intruder" not in [message.text for message in root.receive_through("marker")]


def test_an_inbox_is_written_by_peers_and_read_by_its_agent(site, connect, name):
    owner, peer, globex = connect("acme", name), connect("acme"), connect("globex", name)
    inbox = site.identity("acme", name).inbox
    for drain in [inbox, f"{inbox}.>", "/queue/T.acme.>", "/queue/T.acme.*"]:
        with pytest.raises(Refused, match="DENY READ"):
            peer.subscribe(drain)
    with pytest.raises(Refused, match="DENY WRITE"):
        globex.send(inbox, "intruder")
    peer.send(inbox, "for you")
    owner.subscribe(inbox)
    assert owner.receive().text == "for you"


def test_wildcards_read_within_the_subtree_and_never_write(connect, name):
    acme, globex = connect("acme"), connect("globex")
    acme.subscribe("/topic/T.acme.>")
    acme.subscribe(f"/queue/T.acme.{name}.>")
    globex.send(f"/topic/T.globex.{name}", "foreign")
    globex.send(f"/queue/T.globex.{name}.x", "foreign")
    with pytest.raises(Refused, match="wildcards only read"):
        acme.send(f"/queue/T.acme.{name}.*", "wild")
    acme.send(f"/topic/T.acme.{name}", "topic")
    acme.send(f"/queue/T.acme.{name}.x", "queue")
    assert {acme.receive().text, acme.receive().text} == {"topic", "queue"}


def test_a_composite_needs_every_member(connect, name):
    acme, globex = connect("acme"), connect("globex")
    globex.subscribe(f"/queue/T.globex.{name}")
    mixed = f"/queue/T.acme.{name}.a,T.globex.{name}"
    with pytest.raises(Refused, match="DENY WRITE"):
        acme.send(mixed, "intruder")
    with pytest.raises(Refused, match="DENY READ"):
        acme.subscribe(mixed)
    own = f"/queue/T.acme.{name}.a,T.acme.{name}.b"
    acme.subscribe(own)
    acme.send(own, "both")
    assert [acme.receive().text, acme.receive().text] == ["both", "both"]
    globex.send(f"/queue/T.globex.{name}", "marker")
    assert globex.receive().text == "marker"


def test_a_superuser_reaches_every_tenant(connect, name):
    acme, globex, root = connect("acme"), connect("globex"), connect("cresco-system")
    root.subscribe(f"/queue/T.*.{name}")
    acme.send(f"/queue/T.acme.{name}", "a")
    globex.send(f"/queue/T.globex.{name}", "g")
    assert {root.receive().stamps, root.receive().stamps} == {("acme|east|a1", "acme"), ("globex|east|a1", "globex")}
    for client, tenant in [(acme, "acme"), (globex, "globex")]:
        client.subscribe(f"/topic/T.{tenant}.{name}")
    root.send(f"/topic/T.acme.{name},/topic/T.globex.{name}", "to both")
    assert acme.receive().stamps == ("cresco-system|east|a1", "acme")
    assert globex.receive().stamps == ("cresco-system|east|a1", "globex")


def test_stamps_replace_what_the_client_sent(connect, name):
    acme = connect("acme")
    acme.subscribe(f"/queue/T.acme.{name}")
    forged = {"JMSXUserID": "globex|east|a1", "cresco_tenant": "globex", "tenantry_user": "x|y|z", "kept": "yes"}
    acme.send(f"/queue/T.acme.{name}", "forged", headers=forged)
    acme.send(f"/queue/T.acme.{name}", "bare")
    first, second = acme.receive(), acme.receive()
    assert first.stamps == second.stamps == ("acme|east|a1", "acme")
    assert first.headers["kept"] == "yes"
    assert "tenantry_user" not in first.headers


def test_reply_to_must_be_writable_by_the_sender(connect, name):
    acme = connect("acme")
    acme.subscribe(f"/queue/T.acme.{name}")
    with pytest.raises(Refused, match="DENY WRITE"):
        acme.send(f"/queue/T.acme.{name}", "misdirected", reply_to=f"/queue/T.globex.{name}")
    acme.send(f"/queue/T.acme.{name}", "request", reply_to=f"/queue/T.acme.{name}.replies")
    request = acme.receive()
    assert (request.text, request.headers["reply-to"]) == ("request", f"/queue/T.acme.{name}.replies")


def test_request_and_reply_over_a_temporary_queue_stay_in_the_tenant(connect, name):
    requester, responder, globex = connect("acme"), connect("acme", "a2"), connect("globex")
    responder.subscribe(f"/queue/T.acme.{name}")
    requester.send(f"/queue/T.acme.{name}", "request", reply_to=requester.temporary_queue())
    reply_to = responder.receive().headers["reply-to"]
    with pytest.raises(Refused):
        globex.send(reply_to, "intruder")
    for reader in (globex, responder):
        with pytest.raises(Refused):
            reader.subscribe(reply_to)
    responder.send(reply_to, "reply")
    reply = requester.receive()
    assert (reply.text, reply.stamps) == ("reply", ("acme|east|a2", "acme"))


def test_client_ids_and_durable_subscriptions_are_per_tenant(connect, name):
    acme = connect("acme", client_id=name)
    acme.subscribe(f"/topic/T.acme.{name}", durable="same")
    globex = connect("globex", client_id=name)
    acme.close()
    connect("acme", "a2").send(f"/topic/T.acme.{name}", "kept", persistent=True)
    globex.subscribe(f"/topic/T.globex.{name}", durable="same")
    globex.send(f"/topic/T.globex.{name}", "marker", persistent=True)
    assert globex.receive().text == "marker"
    acme = connect("acme", client_id=name)
    acme.subscribe(f"/topic/T.acme.{name}", durable="same")
    assert acme.receive().text == "kept"


def test_virtual_topics_fan_out_within_the_tenant(connect, name):
    first, second, globex = connect("acme"), connect("acme", "a2"), connect("globex")
    first.subscribe(f"/queue/T.acme.Consumer.A.VirtualTopic.{name}")
    second.subscribe(f"/queue/T.acme.Consumer.B.VirtualTopic.{name}")
    globex.subscribe(f"/queue/T.globex.Consumer.A.VirtualTopic.{name}")
    with pytest.raises(Refused, match="DENY READ"):
        globex.subscribe(f"/queue/Consumer.A.T.acme.VirtualTopic.{name}")
    first.send(f"/topic/T.acme.VirtualTopic.{name}", "news")
    assert [first.receive().text, second.receive().text] == ["news", "news"]
    globex.send(f"/topic/T.globex.VirtualTopic.{name}", "marker")
    assert globex.receive().text == "marker"


def test_denials_are_logged_on_one_line(site, connect, name):
    with pytest.raises(Refused):
        connect("acme").send(f"/queue/T.globex.{name}", "intruder")
    site.broker.wait_for_log(f"T.globex.{name}' for acme|east|a1 : outside the tenant's subtree")
