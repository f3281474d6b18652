"""`tenantry.stomp` against real brokers."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import tenantry
from tenantry.stomp import Client

from harness.processes import PATIENCE, free_port

pytestmark = pytest.mark.xdist_group("stomp-helper")


@pytest.fixture(scope="module")
def region(module_world):
    return module_world.region()


@pytest.fixture(scope="module", params=["activemq", "standalone"])
def broker(request, module_world, region):
    return getattr(module_world, request.param)(region).start()


@pytest.fixture
def connect(world, region, broker):
    def connect(identity=None):
        node = tenantry.Node((identity or region.enroll("acme")).dir)
        return node, world.enter_context(Client(node, "127.0.0.1", broker.stomp_port, timeout=PATIENCE))

    return connect


@pytest.fixture
def queue(name):
    return f"/queue/T.acme.{name}"


def test_any_bytes_and_headers_arrive_signed_or_sealed(connect, queue):
    (alice, sender), (bob, receiver) = connect(), connect()
    receiver.subscribe(queue)
    note = "a:b\\n\r\nc é"
    for body in (b"", b"\n", b"\0\r\n\r\n\0\xff", os.urandom(1 << 20)):
        for seal_to in (None, [f"east/{bob.identity.agent}"]):
            sender.send(queue, bytearray(body), seal_to=seal_to, headers={"note": note, "content-length": "1"})
            message = receiver.receive(PATIENCE)
            assert (message.body, message.signer, message.sealed) == (body, alice.identity, bool(seal_to))
            assert message.headers["note"] == note
    with pytest.raises(TimeoutError):
        receiver.receive(0.05)
    with pytest.raises(ValueError, match="header's name"):
        sender.send(queue, b"", headers={"x\ndestination": "/queue/T.acme.other"})


def test_a_message_that_does_not_verify_raises_and_the_client_goes_on(world, region, broker, connect, queue):
    (node, client), plain = connect(), world.stomp(broker, region.enroll("acme"))
    client.subscribe(queue)
    for signature, kind in [
        (None, "malformed"),
        (node.sign(b"another", queue), "bad_signature"),
        (node.sign(b"body", f"{queue}.other"), "wrong_destination"),
    ]:
        plain.send(queue, b"body", headers={"tenantry_signature": signature} if signature else {})
        with pytest.raises(tenantry.VerificationError) as caught:
            client.receive(PATIENCE)
        assert caught.value.kind == kind
    client.send(queue, b"good")
    assert client.receive(PATIENCE).body == b"good"


def test_a_closed_node_does_not_turn_a_good_message_into_a_dead_letter(connect, queue):
    (node, first), (_, second) = connect(), connect()
    first.subscribe(queue)
    first.send(queue, b"good")
    node.close()
    with pytest.raises(tenantry.InvalidArgumentError, match="closed"):
        first.receive(PATIENCE)
    first.close()
    second.subscribe(queue)
    assert second.receive(PATIENCE).body == b"good"


def test_a_dead_letter_verifies_against_the_name_it_was_sent_to(connect, queue):
    (_, wrong), (node, right) = connect(), connect()
    wrong.subscribe(queue)
    wrong.send(queue, b"not for you", seal_to=[node.certificate])
    with pytest.raises(tenantry.VerificationError, match="did not seal this to"):
        wrong.receive(PATIENCE)
    right.subscribe(f"{queue}.DLQ", signed_for=queue)
    assert right.receive(PATIENCE).body == b"not for you"


def test_a_wildcard_reports_each_destination(connect, name):
    _, client = connect()
    client.subscribe(f"/topic/T.acme.{name}.>")
    client.send(f"/topic/T.acme.{name}.a", b"x")
    assert client.receive(PATIENCE).destination == f"/topic/T.acme.{name}.a"


def test_what_is_not_acknowledged_is_delivered_again(connect, queue):
    (_, first), (_, second) = connect(), connect()
    first.subscribe(queue)
    for body in (b"done", b"taken", b"waiting"):
        first.send(queue, body)
    first.ack(first.receive(PATIENCE, ack=False))
    assert first.receive(PATIENCE, ack=False).body == b"taken"
    first.close()
    second.subscribe(queue)
    assert {second.receive(PATIENCE).body for _ in range(2)} == {b"taken", b"waiting"}


def test_threads_send_while_another_receives(connect, queue):
    _, client = connect()
    client.subscribe(queue)
    bodies = [os.urandom(100_000) for _ in range(24)]
    with ThreadPoolExecutor(4) as pool:
        sent = pool.map(lambda body: client.send(queue, body), bodies)
        assert {client.receive(PATIENCE).body for _ in bodies} == set(bodies)
        list(sent)


def test_a_request_that_the_broker_cannot_parse_is_no_denial(connect, queue):
    _, client = connect()
    with pytest.raises(tenantry.InvalidArgumentError):
        client.subscribe(queue, headers={"selector": "a = = 1"})


def test_a_quota_is_a_denial_and_a_full_disk_is_not(world, region):
    node, body = tenantry.Node(region.enroll("acme").dir), os.urandom(9 << 20)
    limited = world.standalone(region, {"tenant_max_bytes": 3 << 20}, "limited")
    full = world.standalone(region, name="full")
    # A limit on file size is a full disk for a message that is larger than it.
    full.wrapper = ["prlimit", f"--fsize={8 << 20}"]
    for broker, expected, kind in [(limited, tenantry.DeniedError, "denied"), (full, tenantry.StorageError, "io")]:
        with Client(node, "127.0.0.1", broker.start().stomp_port) as client, pytest.raises(expected) as caught:
            client.send("/queue/T.acme.orders", body)
        assert caught.value.kind == kind


def test_a_refusal_a_revocation_and_a_missing_broker_each_raise(region, connect, queue):
    with pytest.raises(tenantry.DeniedError, match="DENY WRITE"):
        connect()[1].send("/queue/T.globex.x", b"")

    victim = region.enroll("acme")
    node, client = connect(victim)
    client.subscribe(queue)
    region.revoke(victim)
    with pytest.raises(tenantry.UnavailableError, match="connection has ended"):
        client.receive(PATIENCE)
    with pytest.raises(tenantry.UnavailableError):
        client.send(queue, b"")
    with pytest.raises((tenantry.UnavailableError, tenantry.DeniedError)):
        connect(victim)
    with pytest.raises(tenantry.UnavailableError, match="cannot connect to 127.0.0.1"):
        Client(node, "127.0.0.1", free_port())
