"""The commands that look inside a broker show and change only what their identity may, alike on every broker."""

import contextlib
import json
import os
import subprocess

import pytest

from harness.clients import Refused
from harness.processes import PATIENCE, TENANTRY, wait_until

pytestmark = pytest.mark.only("stomp")
# One test of each request runs on every version of ActiveMQ, since the plugin uses its internals for them.
one_version = pytest.mark.only("6.2.7|standalone")

ROOT = "cresco-system"
GROUPS = """
[groups.orders]
read = ["/queue/orders", "/queue/orders.DLQ"]
[groups.writers]
write = ["/queue/>"]
[groups.auditors]
read = ["/queue/>", "/topic/>"]
"""


class Shell:
    """Runs the commands as one identity."""

    def __init__(self, broker, identity):
        self.flags = ["--dir", identity.dir, "--broker", f"127.0.0.1:{broker.stomp_port}"]

    def command(self, *arguments):
        return [TENANTRY, *arguments, *self.flags]

    def run(self, *arguments, stdin=b"", stdout=subprocess.PIPE):
        command = self.command(*arguments)
        return subprocess.run(command, input=stdin, stdout=stdout, stderr=subprocess.PIPE, timeout=2 * PATIENCE)

    def __call__(self, *arguments, **options):
        done = self.run(*arguments, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def fails(self, *arguments, **options):
        done = self.run(*arguments, **options)
        assert done.returncode == 1, done
        return done.stderr.decode()

    def rows(self, *arguments):
        return json.loads(self(*arguments, "--json"))

    def depths(self):
        """The queues that are in use. Only ActiveMQ keeps the others."""
        return {it["name"]: it["messages"] for it in self.rows("queue", "list") if it["messages"] or it["consumers"]}

    def peek(self, queue, *flags):
        return [message["body"] for message in self.rows("queue", "peek", queue, *flags)]


@pytest.fixture
def shell(site):
    return lambda tenant, agent="a1", groups=(): Shell(site.broker, site.identity(tenant, agent, groups))


@pytest.fixture
def poison(wire):
    """Makes dead letters of bodies that are sent to a destination."""

    def poison(tenant, destination, bodies, **headers):
        client = wire(tenant)
        client.subscribe(destination, {"ack": "client-individual"})
        for body in bodies:
            client.send(destination, body, persistent=True, **headers)
            client.request("NACK", {"id": client.receive().headers["ack"]})
        client.disconnect()

    return poison


@one_version
def test_a_body_comes_back_as_it_was_sent(shell, owner):
    agent, queue = shell(owner), f"T.{owner}.q"
    bodies = [bytes(range(256)) * 1000, b"", b"two\r\nlines\n", "h\u00e9\0".encode()]
    for body in bodies:
        agent("send", queue, stdin=body)
    seen = agent.rows("queue", "peek", f"/queue/{queue}")
    assert [it.get("body") for it in seen] == [None, *(body.decode() for body in bodies[1:])]
    assert seen[0]["body_base64"].startswith("AAECAwQF")
    assert {(it["headers"]["persistent"], it["headers"]["JMSXUserID"]) for it in seen} == {("true", f"{owner}|east|a1")}
    for body, spelling in zip(bodies, [queue, f"/queue/{queue}", f"queue://{queue}", f" {queue} "]):
        assert agent("receive", spelling, "--count", "1") == body
    assert agent.depths() == {}


@one_version
def test_receive_takes_no_more_than_it_was_asked_for_and_has_written(shell, wire, owner):
    agent, queue = shell(owner), f"/queue/T.{owner}.q"
    wire(owner).send_all(queue, ["a", "b\n", "c", "d", "e"], persistent=True)
    assert agent("receive", queue, "--count", "2") == b"a\nb\n"
    unread, pipe = os.pipe()
    os.close(unread)
    with open("/dev/full", "wb") as full, open(pipe, "wb") as closed:
        for output in (full, closed):
            assert "not acknowledged" in agent.fails("receive", queue, stdout=output)
    assert agent.peek(queue, "--count", "2") == ["c", "d"]
    assert json.loads(agent("receive", queue, "--count", "1", "--json"))["body"] == "c"
    short = agent.run("receive", queue, "--count", "3", "--timeout", "2s")
    assert (short.returncode, short.stdout, b"2 of 3" in short.stderr) == (1, b"d\ne\n", True)
    assert agent("receive", queue, "--timeout", "1s") == b""


@one_version
def test_receive_follows_a_topic_until_its_identity_is_revoked(site, shell, owner):
    reader, writer = shell(owner, "reader"), shell(owner)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(reader.command("receive", f"/topic/T.{owner}.>"), **pipes) as following:
        try:
            wait_until(lambda: any(row["subscriptions"] for row in writer.rows("connections")))
            for body in (b"one\n", b"two\n"):
                writer("send", f"/topic/T.{owner}.x", stdin=body)
                assert following.stdout.readline() == body
            site.region.revoke(site.identity(owner, "reader"))
            assert following.wait(PATIENCE) == 1
        finally:
            following.kill()
    assert "revoked" in reader.fails("queue", "list")


@one_version
def test_a_peers_text_never_reaches_a_terminal_raw(shell, wire, owner):
    agent, queue = shell(owner), f"T.{owner}.q\u202e"
    wire(owner, **{"client-id": "a\x1b[2Jb"}).send(f"/queue/{queue}", "a\x1b[2Jb\x9b", persistent=True)
    assert rb"q\u{202e}" in agent("queue", "list")
    screen, terminal = os.openpty()
    with open(screen, "rb", buffering=0) as screen, open(terminal, "wb") as terminal:
        tables = [agent("connections"), agent("queue", "peek", queue)]
        agent("receive", queue, "--count", "1", stdout=terminal)
        for output in [*tables, screen.readline()]:
            assert rb"a\u{1b}[2Jb" in output and output.isascii() and b"\x1b" not in output


@one_version
def test_an_agent_sees_only_the_queues_that_it_may_read(site, shell, wire, poison, owner, guest):
    share = f'[[share]]\nwith = ["{guest}"]\nread = ["/queue/orders.>"]\nwrite = ["/queue/secret"]\n'
    site.region.apply({owner: GROUPS + share})
    orders, letters, secret, inbox = (f"T.{owner}.{it}" for it in ("orders", "orders.DLQ", "secret", "east_a2"))
    poison(owner, f"/queue/{orders}", ["dead"])
    client, theirs = wire(owner), f"T.{guest}.own"
    for queue in (orders, orders, secret, inbox):
        client.send(f"/queue/{queue}", "m", persistent=True)
    client.subscribe("/temp-queue/replies")
    wire(guest).subscribe(f"/queue/{theirs}")
    everything = {orders: 2, letters: 1, secret: 1, inbox: 1, theirs: 0}
    views = [
        (shell(owner), {orders, letters, secret}),
        (shell(owner, "a2"), {orders, letters, secret, inbox}),
        (shell(owner, "clerk", ["orders"]), {orders, letters}),
        (shell(owner, "writer", ["writers"]), set()),
        (shell(guest), {orders, theirs}),
    ]
    for agent, visible in views:
        assert agent.depths() == {queue: everything[queue] for queue in visible}
        for queue in everything.keys() - visible:
            assert "DENY READ" in agent.fails("queue", "peek", queue)
    assert shell(guest).peek(orders) == ["m", "m"]
    rows = {row["name"]: row for row in shell(ROOT).rows("queue", "list")}
    assert {queue: rows[queue]["messages"] for queue in everything} == everything
    assert (rows[theirs]["consumers"], rows[orders]["consumers"], rows[orders]["bytes"] > 0) == (1, 0, True)
    assert "DENY WRITE" in shell(guest).fails("send", orders)
    assert "DENY READ" in shell(guest).fails("receive", secret)


def test_connections_are_shown_only_with_the_whole_subtree(site, shell, wire, owner, guest):
    site.region.apply({owner: GROUPS + f'[[share]]\nwith = ["{guest}"]\nread = ["/topic/>"]\n'})
    worker = wire(owner, "worker", **{"client-id": "w"})
    worker.subscribe(f"/topic/T.{owner}.x")
    wire(guest, "worker").subscribe(f"/topic/T.{owner}.x")

    def workers(agent):
        return [row for row in agent.rows("connections") if row["identity"].endswith("|worker")]

    address = "{}:{}".format(*worker.socket.getsockname())
    row = {"identity": f"{owner}|east|worker", "address": address, "client_id": "w", "subscriptions": 1}
    assert workers(shell(owner)) == workers(shell(owner, "auditor", ["auditors"])) == [row]
    assert {it["identity"] for it in shell(guest).rows("connections")} == {
        f"{guest}|east|{it}" for it in ("a1", "worker")
    }
    assert {it["identity"] for it in workers(shell(ROOT))} >= {f"{it}|east|worker" for it in (owner, guest)}
    assert "whole subtree" in shell(owner, "clerk", ["orders"]).fails("connections")


def test_purge_needs_the_right_to_delete(site, shell, wire, owner, guest):
    share = f'[[share]]\nwith = ["{guest}"]\nread = ["/queue/orders"]\nwrite = ["/queue/orders"]\n'
    site.region.apply({owner: GROUPS + share})
    client, orders, inbox = wire(owner), f"T.{owner}.orders", f"T.{owner}.east_a2"
    for queue in (orders, inbox):
        client.send_all(f"/queue/{queue}", ["a", "b"], persistent=True)
    for agent in (shell(guest), shell("globex"), shell(owner, "writer", ["writers"])):
        assert "DENY" in agent.fails("queue", "purge", orders)
    assert "DENY" in shell(owner).fails("queue", "purge", inbox)
    assert shell(owner, "a2").depths() == {orders: 2, inbox: 2}
    assert b"purged 2 messages" in shell(owner, "clerk", ["orders"])("queue", "purge", f"/queue/{orders}")
    assert b"purged 2 messages" in shell(ROOT)("queue", "purge", inbox)
    assert b"purged 0 messages" in shell(owner)("queue", "purge", f"T.{owner}.none")
    assert shell(owner, "a2").depths() == {}
    assert client.rest_of(f"/queue/{orders}") == []


def test_replay_needs_the_right_to_write(site, shell, wire, poison, owner):
    site.region.apply({owner: GROUPS})
    orders, letters = f"T.{owner}.orders", f"T.{owner}.orders.DLQ"
    poison(owner, f"/queue/{orders}", ["a", "b"], colour="red")
    refusal = shell(owner, "clerk", ["orders"]).fails("queue", "replay", letters)
    assert "2 messages could not go back" in refusal and "no right of the agent's groups" in refusal
    for agent in (shell("globex"), shell(owner, "writer", ["writers"])):
        assert "DENY" in agent.fails("queue", "replay", letters)
    assert ".DLQ" in shell(owner).fails("queue", "replay", orders)
    assert shell(owner).depths() == {letters: 2}
    assert b"replayed 2 messages" in shell(owner, "both", ["orders", "writers"])("queue", "replay", letters)
    assert shell(owner).depths() == {orders: 2}
    back = wire(owner).rest_of(f"/queue/{orders}")
    assert [(it.text, it.headers["colour"], it.stamps) for it in back] == [
        (body, "red", (f"{owner}|east|a1", owner)) for body in "ab"
    ]
    assert not {"original-destination", "dlqDeliveryFailureCause"} & back[0].headers.keys()


@one_version
def test_a_topics_dead_letter_goes_back_to_the_topic_and_a_temporary_queues_stays(shell, wire, poison, owner):
    client, topic = wire(owner, **{"client-id": "c"}), f"/topic/T.{owner}.news"
    client.subscribe(topic, {"ack": "client-individual", "activemq.subscriptionName": "d"})
    client.send(topic, "again", persistent=True)
    client.request("NACK", {"id": client.receive().headers["ack"]})
    poison(owner, "/temp-queue/replies", ["stays"])
    assert b"replayed 1 message " in shell(owner)("queue", "replay", f"T.{owner}.news.DLQ")
    assert client.receive().text == "again"
    assert "1 message could not go back" in shell(owner).fails("queue", "replay", f"T.{owner}.temporary.DLQ")
    assert shell(owner).depths() == {f"T.{owner}.temporary.DLQ": 1}


@one_version
def test_every_command_takes_plain_names(site, shell, poison, owner, guest):
    site.region.apply({tenant: 'names = "plain"' for tenant in (owner, guest)})
    agent, neighbour = shell(owner), shell(guest)
    neighbour("send", "orders", stdin=b"another tenant's")
    poison(owner, "/queue/orders", ["a", "b"])
    assert agent.depths() == {f"T.{owner}.orders.DLQ": 2}
    assert b"replayed 2 messages from 'orders.DLQ'" in agent("queue", "replay", "orders.DLQ")
    assert agent.peek("orders") == ["a", "b"]
    taken = json.loads(agent("receive", "orders", "--count", "1", "--json"))
    assert (taken["body"], taken["headers"]["destination"]) == ("a", "/queue/orders")
    assert b"purged 1 message" in agent("queue", "purge", "orders")
    assert (agent.peek("orders"), neighbour.peek("orders")) == ([], ["another tenant's"])


def test_a_forged_header_does_not_steer_a_replay(shell, wire, poison, owner, guest):
    root, client, jobs, letters = shell(ROOT), wire(owner), f"T.{owner}.jobs", f"T.{owner}.jobs.DLQ"
    for target in (f"T.{guest}.victim", f"T.{owner}.victim"):
        forged = {"original-destination": f"/queue/{target}", "tenantry_destination": f"queue://{target}"}
        poison(owner, f"/queue/{jobs}", ["rejected"], **forged)
        client.send(f"/queue/{letters}", "planted", persistent=True, **forged)
    done = root.run("queue", "replay", letters)
    assert (done.returncode, b"replayed 2 " in done.stdout, b"2 messages could not" in done.stderr) == (1, True, True)
    assert (root.peek(jobs), root.peek(letters)) == (["rejected"] * 2, ["planted"] * 2)
    assert not [queue for queue in root.depths() if queue.endswith(".victim")]


@one_version
def test_a_backlog_that_is_larger_than_the_brokers_cache(shell, poison, owner):
    agent, jobs, letters = shell(owner), f"T.{owner}.jobs", f"T.{owner}.jobs.DLQ"
    bodies = [f"{number:03}".ljust(100_000, "x") for number in range(64)]
    poison(owner, f"/queue/{jobs}", bodies)
    assert agent.peek(letters) == bodies
    assert b"replayed 64 messages" in agent("queue", "replay", letters)
    assert agent.peek(jobs) == bodies
    assert b"purged 64 messages" in agent("queue", "purge", jobs)
    assert (agent.depths(), agent.peek(jobs)) == ({}, [])


@one_version
def test_peek_says_when_it_does_not_show_everything(shell, wire, owner):
    client, queue = wire(owner), f"/queue/T.{owner}.q"
    client.send_all(queue, map(str, range(450)))
    done = shell(owner).run("queue", "peek", queue)
    shown = len(done.stdout.splitlines()) - 1
    assert (shown, done.stderr) == (450, b"") or f"shows {shown} of 450".encode() in done.stderr


@pytest.mark.setup("named")
@one_version
def test_a_broker_cannot_look_inside_another(shell):
    for command in ("queue list", "connections", "queue purge T.acme.q", "queue replay T.acme.q.DLQ"):
        assert "cannot look inside" in shell("_broker", "peer").fails(*command.split())


@pytest.mark.setup("limited")
@one_version
def test_a_tenant_at_its_limits_can_still_list_purge_and_replay(shell, wire, poison, owner):
    agent, jobs, letters, large = shell(owner), f"T.{owner}.jobs", f"T.{owner}.jobs.DLQ", "x" * 42_000
    poison(owner, f"/queue/{jobs}", [large] * 2)
    client = wire(owner)
    client.send_all(f"/queue/{jobs}", [large] * 2, persistent=True)
    for number in range(3):
        client.subscribe(f"/queue/T.{owner}.q{number}")
    assert "tenant_max_subscriptions" in agent.fails("receive", jobs)
    assert "tenant_max_destinations" in agent.fails("send", f"T.{owner}.new")
    assert "tenant_max_bytes" in agent.fails("send", jobs, stdin=large.encode())
    assert agent.depths()[letters] == 2
    assert b"replayed 2 messages" in agent("queue", "replay", letters)
    assert b"purged 4 messages" in agent("queue", "purge", jobs)

    def has_room():
        with contextlib.suppress(Refused):
            client.send(f"/queue/{jobs}", large, persistent=True)
            return True

    wait_until(has_room)
