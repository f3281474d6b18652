"""Tickets: on both brokers over a WebSocket, and on the standalone broker over bare TLS too."""

import contextlib
import json
import socket
import time

import pytest
from broker.wire import Wire

from harness.clients import Refused, denied
from harness.mqtt import Mqtt
from harness.operator import attempt, refusal
from harness.processes import PATIENCE, tenantry, wait_until
from harness.signing import jose_sign
from harness.trust import tls_context
from harness.websocket import Stream, WebWire

pytestmark = pytest.mark.only("activemq-6|standalone", "stomp")

PREFIX = "tenantry_ticket_"
CONNECTOR = "wss-tickets"
ON = "tickets = true\n"
VIEWERS = '[groups.viewers]\nread = ["/topic/chat", "/topic/user.{holder}", "/queue/commands.{agent}"]\n'
BACKEND = '[groups.backend]\nread = ["/topic/>", "/queue/commands.{agent}"]\nwrite = ["/topic/>"]\n'
DURABLE = {"activemq.subscriptionName": "d"}


@pytest.fixture
def site(sites, kind, protocol):
    return sites(kind, "tickets" if kind == "standalone" else "default")


@pytest.fixture
def web(site, owner):
    """The agent that signs. Its tenant takes tickets."""
    site.region.apply({owner: ON + VIEWERS + BACKEND})
    return site.identity(owner, "web")


@pytest.fixture
def present(world, site, kind, protocol):
    """Connects with a password and no certificate. The keywords are further headers of CONNECT."""

    def present(password, **hello):
        hello = {"login": "anyone", "passcode": password, **hello}
        if kind == "standalone" and protocol != "websocket":
            return world.closing(Wire(site.broker, None, hello))
        return world.closing(WebWire(site.broker, None, hello, connector=CONNECTOR))

    return present


def ticket(signer, holder, *flags):
    return tenantry("ticket", "--dir", signer.dir, "--as", holder, *flags)


def forged(signer, **claims):
    claims = {"aud": signer.tenant, "sub": "alice", "exp": int(time.time()) + 300, **claims}
    return PREFIX + jose_sign(signer.dir, "tenantry-ticket", jti=None, **claims)


def audited(broker, event, reason):
    lines = broker.audit_log.read_text().splitlines(keepends=True)
    events = [json.loads(line) for line in lines if line.endswith("\n")]
    return [it for it in events if it["event"] == event and reason in it.get("reason", "")]


@pytest.mark.websocket
def test_a_holder_exchanges_messages_under_both_names_within_its_tenant(web, present, wire, owner, guest):
    page, backend, topic = present(ticket(web, "alice")), wire(owner, "web"), f"/topic/T.{owner}.chat"
    for client in (page, backend):
        client.subscribe(topic)
    page.send(topic, "from the page", JMSXUserID=str(web))
    assert [it.receive().stamps for it in (page, backend)] == [(f"{web}~alice", owner)] * 2
    backend.send(topic, "to the page")
    assert page.receive().stamps == (str(web), owner)
    denied(page, write=[f"/topic/T.{guest}.chat"], read=[f"/topic/T.{guest}.chat", "/topic/T.*.chat"])


def test_a_holders_name_widens_no_right(site, web, present, wire, owner):
    site.identity(owner, "a2")
    page = present(ticket(site.identity(owner, "backend", ["backend"]), "a2", "--group", "viewers"))
    for name in ("/topic/T.{}.user.a2", "/queue/T.{}.commands.backend", "/queue/T.{}.east_backend~a2"):
        page.subscribe(name.format(owner))
        wire(owner).send(name.format(owner), name)
        assert page.receive().text == name
    inboxes = [f"/queue/T.{owner}.east_{agent}" for agent in ("a2", "backend", "backend~bob")]
    others = [f"/topic/T.{owner}.user.bob", f"/topic/T.{owner}.user.*", f"/queue/T.{owner}.commands.a2"]
    denied(page, write=[f"/topic/T.{owner}.chat", *inboxes], read=others + inboxes)


@pytest.mark.websocket
def test_a_holder_reaches_no_other_clients_inbox_or_temporary_queue(web, present, wire, owner):
    alice, bob, backend = present(ticket(web, "alice")), present(ticket(web, "bob")), wire(owner, "web")
    denied(alice, read=[web.inbox, f"{web.inbox}~bob", f"/queue/T.{owner}.>"])
    queue = f"/queue/T.{owner}.requests"
    backend.subscribe(queue)
    temporaries = []
    for client in (backend, bob):
        client.subscribe("/temp-queue/replies")
        client.send(queue, "request", **{"reply-to": "/temp-queue/replies"})
        temporaries.append(backend.receive().headers["reply-to"].replace(r"\c", ":"))
    backend.send(temporaries[1], "reply")
    assert bob.receive().text == "reply"
    # A client sees its own temporary queue under its alias, so another agent learns the backend's.
    peer = wire(owner)
    peer.subscribe(f"{queue}.2")
    backend.send(f"{queue}.2", "request", **{"reply-to": "/temp-queue/replies"})
    temporaries[0] = peer.receive().headers["reply-to"].replace(r"\c", ":")
    denied(alice, write=temporaries, read=temporaries)


def test_each_holder_has_its_own_client_ids_and_durable_subscriptions(web, present, wire, owner):
    topic, hello = f"/topic/T.{owner}.chat", {"client-id": "shared"}
    clients = [
        lambda: wire(owner, "web", **hello),
        lambda: present(ticket(web, "alice"), **hello),
    ]
    for connect in clients:
        client = connect()
        client.subscribe(topic, DURABLE)
        client.disconnect()
    sender = wire(owner)
    sender.send(topic, "kept", persistent=True)
    bob = present(ticket(web, "bob"), **hello)
    bob.subscribe(topic, DURABLE)
    sender.send(topic, "marker", persistent=True)
    assert bob.receive().text == "marker"
    for connect in clients:
        client = connect()
        client.subscribe(topic, DURABLE)
        assert client.texts(2) == ["kept", "marker"]
    with pytest.raises(Refused, match="are for tickets"):
        wire(owner, "web", **{"client-id": f"~ticket|{web}~carol|shared"})


def test_a_right_that_the_signer_loses_is_lost_to_its_tickets(site, web, present, wire, owner):
    page = present(ticket(site.identity(owner, "backend", ["backend"]), "alice", "--group", "viewers"))
    for topic in ("chat", "user.alice"):
        page.subscribe(f"/topic/T.{owner}.{topic}")
    site.region.apply({owner: ON + VIEWERS + BACKEND.replace('["/topic/>", ', '["/topic/user.>", ')})
    command, error = page.read()
    assert (command, f"DENY READ 'T.{owner}.chat'" in error.headers["message"]) == ("ERROR", True)
    denied(page, read=[f"/topic/T.{owner}.chat"])
    for topic in ("chat", "user.alice"):
        wire(owner).send(f"/topic/T.{owner}.{topic}", topic)
    assert page.receive().text == "user.alice"


@pytest.mark.websocket
def test_a_bad_ticket_is_refused_and_audited_and_never_logged(site, web, present, owner, guest):
    site.region.apply({guest: ""})
    good, viewer = ticket(web, "alice"), site.identity(owner, "viewer", ["viewers"])
    head, _, signature = good.split(".")
    now = int(time.time())
    bad = {
        f"{web}~late ended at": forged(web, sub="late", iat=now - 300, exp=now - 1),
        "it was altered": f"{head}.{ticket(web, 'bob').split('.')[1]}.{signature}",
        "cut short": good[:-10],
        f"{web}~long: a ticket holds for 1 to 3600": forged(web, sub="long", iat=now, exp=now + 3601),
        f"{viewer}~alice names the group 'backend', which has a right": ticket(viewer, "alice", "--group", "backend"),
        f"is for tenant '{guest}'": forged(web, aud=guest),
        f"tenant '{guest}' takes no tickets": ticket(site.identity(guest, "web"), "alice"),
        "is a broker or a superuser": ticket(site.identity("cresco-system", "root"), "alice"),
    }
    for reason, password in bad.items():
        with pytest.raises(Refused, match=reason.replace("|", r"\|")):
            present(password)
        wait_until(lambda reason=reason: audited(site.broker, "refused", reason), what=reason)
    with pytest.raises(Refused, match="no certificate"):
        present("not a ticket", login=good)
    for password in (good, forged(web)):
        present(password).send(f"/topic/T.{owner}.chat", "admitted")
    logs = site.broker.log() + site.broker.audit_log.read_text()
    assert f"{web}~alice" in logs
    assert PREFIX not in logs and not [it for it in (good, *bad.values()) if it[-40:] in logs]


def test_a_connection_closes_when_its_ticket_ends(web, present, owner):
    for lifetime in (2, 8, PATIENCE):
        end = int(time.time()) + lifetime
        # On a busy machine, a short ticket may end before it is presented.
        with contextlib.suppress(Refused):
            page = present(forged(web, exp=end))
            break
    bystander = present(ticket(web, "alice"))
    assert "ended at" in page.last_words()
    assert time.time() >= end
    bystander.send(f"/topic/T.{owner}.chat", "still here")


@pytest.mark.websocket
def test_a_connection_closes_with_its_signer_its_tenant_and_the_switch(site, web, present, wire, owner):
    doomed = site.identity(owner, "doomed")
    password, page, bystander = ticket(web, "alice"), present(ticket(doomed, "alice")), present(ticket(web, "bob"))
    site.region.revoke(doomed)
    assert f"{doomed} is revoked" in page.last_words()
    bystander.send(f"/topic/T.{owner}.chat", "still here")

    site.region.tenant("suspend", owner)
    assert "is suspended" in bystander.last_words()
    site.region.tenant("resume", owner)

    page, agent = present(password), wire(owner, "web")
    site.region.apply({owner: ""})
    assert "takes no tickets" in page.last_words()
    agent.send(f"/topic/T.{owner}.chat", "still here")


def test_a_listener_takes_tickets_only_if_it_says_so(world, sites, kind, protocol, owner):
    site = sites(kind, "default")
    site.region.apply({owner: ON})
    hello = {"login": "anyone", "passcode": ticket(site.identity(owner, "web"), "alice")}
    with pytest.raises(Refused):
        Wire(site.broker, None, hello)
    with pytest.raises(Refused):
        WebWire(site.broker, None, hello)
    if kind != "standalone":
        with pytest.raises(Refused, match="this listener takes no tickets"):
            world.jms(site.broker, None, "tcp", user="anyone", password=hello["passcode"])
    assert PREFIX not in site.broker.log()


@pytest.mark.only("standalone")
def test_the_command_says_what_is_wrong_with_a_ticket(site, web, owner, guest):
    assert "1 to 3600 seconds" in refusal("ticket", "--dir", web.dir, "--ttl", "61m")
    assert "a holder is named like an agent" in refusal("ticket", "--dir", web.dir, "--as", "alice@example.org")
    assert "only a tenant's agent" in refusal("ticket", "--dir", site.broker.identity.dir)
    assert "takes no tickets" in attempt("ticket", "--dir", site.identity(guest).dir).stderr
    assert attempt("ticket", "--dir", web.dir).stderr == ""


def test_an_mqtt_client_holds_a_ticket(world, site, web, wire, owner):
    def connect(holder, *flags):
        return world.closing(Mqtt(site.broker, None, "page", connector=CONNECTOR, password=ticket(web, holder, *flags)))

    alice, bob, backend = connect("alice"), connect("bob", "--group", "viewers"), wire(owner, "web")
    backend.subscribe(f"/topic/T.{owner}.user.bob")
    assert bob.subscribe(f"T/{owner}/user/bob") and not bob.subscribe(f"T/{owner}/user/alice")
    # This is larger than any frame may be before the login.
    alice.publish(f"T/{owner}/user/bob", b"x" * 30_000)
    assert (bob.receive(), backend.receive().stamps) == (b"x" * 30_000, (f"{web}~alice", owner))
    site.region.revoke(web)
    assert alice.wait_closed(PATIENCE) and bob.wait_closed(PATIENCE)


@pytest.mark.only("standalone")
@pytest.mark.parametrize("version", [3, 5])
def test_each_mqtt_holder_has_its_own_session_and_a_will_within_its_rights(world, site, web, wire, owner, version):
    def connect(password, will=None):
        return world.closing(Mqtt(site.broker, None, "page", will, password=password, version=version))

    topic = f"T/{owner}/chat"
    for password in (None, "guess"):
        with pytest.raises(Refused, match="Not authorized"):
            connect(password)
    with pytest.raises(Refused, match="Bad user name or password"):
        connect(ticket(web, "alice")[:-10])
    with pytest.raises(Refused, match="Not authorized"):
        connect(ticket(web, "bob", "--group", "viewers"), (topic, "denied"))
    alice = connect(ticket(web, "alice"))
    assert alice.subscribe(topic)
    alice.close()
    bob = connect(ticket(web, "bob"), (topic, "bob has gone"))
    assert not bob.is_resumed
    bob.drop()
    assert connect(ticket(web, "alice")).receive() == b"bob has gone"


@pytest.mark.only("activemq")
def test_no_advisory_or_management_bean_shows_a_ticket(site, web, present, world):
    password, root = ticket(web, "alice"), world.jms(site.broker, site.identity("cresco-system", "root"))
    root.subscribe("/topic/ActiveMQ.Advisory.Connection")
    page = present(password, login=password)
    present(password, login=password, **{"client-id": password})
    present(password, **{"client-id": "marker"})
    advisories = root.receive_through(f"{web}~alice|marker")
    beans = site.broker.call("beans", pattern="org.apache.activemq:connector=clientConnectors,*")
    assert f"{web}~alice|marker" in beans
    assert PREFIX not in beans + str(advisories)
    denied(page, read=["/topic/ActiveMQ.Advisory.Connection", "/topic/ActiveMQ.Advisory.TempQueue"])


def is_closed(client):
    try:
        return client.recv(1 << 16) == b""
    except BlockingIOError:
        return False
    except ConnectionError:
        return True


@pytest.mark.only("activemq-6.2")
def test_sockets_that_have_not_logged_in_are_bounded_in_number_time_and_memory(world, site, web, present, owner):
    address, password = ("127.0.0.1", site.broker.ports[CONNECTOR]), ticket(web, "alice")

    def websocket(protocol):
        context = tls_context(None, site.broker.identity.dir / "ca.pem")
        tls = context.wrap_socket(socket.create_connection(address, PATIENCE), server_hostname="127.0.0.1")
        return world.closing(Stream(tls, address[1], protocol))

    page, silent, greedy = present(password), websocket("v12.stomp"), websocket("mqtt")
    # A CONNECT packet that announces 200 MiB.
    greedy.send_binary(b"\x10\x80\x80\x80\x64")
    assert greedy.recv(1) == b""
    site.broker.wait_for_log("maximum message length was exceeded")

    idle = [world.closing(socket.create_connection(address, PATIENCE)) for _ in range(1100)]
    wait_until(lambda: audited(site.broker, "refused", "too many connections are waiting"), what="the limit")
    page.send(f"/topic/T.{owner}.chat", "served meanwhile")
    assert silent.recv(1) == b""
    for client in idle:
        client.setblocking(False)
    wait_until(lambda: all(map(is_closed, idle)), what="every idle socket to be closed")
    assert audited(site.broker, "refused", "did not log in within 10 seconds")
    for client in (page, present(password)):
        client.send(f"/topic/T.{owner}.chat", "served afterwards")


@pytest.mark.only("activemq-6.2")
def test_websocket_connectors_serve_again_after_a_restart(world, site, web, present, owner):
    password = ticket(web, "alice")
    for name, connect in [
        ("wss", lambda: world.closing(WebWire(site.broker, web))),
        (CONNECTOR, lambda: present(password)),
    ]:
        site.broker.call("restart_listener", name=name)

        def connected(connect=connect):
            with contextlib.suppress(Refused, OSError):
                return connect()

        wait_until(connected, what=name).send(f"/topic/T.{owner}.chat", "admitted")
