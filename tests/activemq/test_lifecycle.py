"""The plugin over time: first start, renewals, rollovers and outages."""

import contextlib
import socket
import time

import pytest
from cryptography import x509

from harness.activemq import ActiveMQ, start_all
from harness.clients import Refused
from harness.processes import Exited, free_port, wait_until
from harness.trust import Identity, tls_context


def served_leaf(port, identity):
    with socket.create_connection(("127.0.0.1", port)) as plain:
        context = tls_context(identity, identity.dir / "ca.pem")
        with context.wrap_socket(plain, server_hostname="127.0.0.1") as secured:
            return x509.load_der_x509_certificate(secured.getpeercert(binary_form=True))


def test_every_listener_and_bridge_follows_three_lifetimes_and_a_rollover_under_load(world):
    lifetime = 8
    region = world.region("east", "--leaf-ttl", f"{lifetime}s")
    listeners = ("ssl", "stomp+ssl", "nio+ssl", "auto+nio+ssl", "mqtt+ssl", "amqp+ssl")
    left, right = (world.activemq(region, name=name, listeners=listeners) for name in ("left", "right"))
    left.bridge_to(right, duplex="true")
    start_all(left, right)
    for broker in (left, right):
        wait_until(lambda it=broker: it.status("SecondsToExpiry") > lifetime / 2)
    first = left.identity.leaf()
    identity = region.enroll("acme")
    sender, receiver = (
        world.jms(it, None, node=identity.dir, url=f"failover:({it.url()})?maxReconnectDelay=100")
        for it in (left, right)
    )
    receiver.subscribe("/queue/T.acme.load")
    sender.send("/queue/T.acme.load", "0", persistent=True)
    assert receiver.receive().text == "0"
    refusals, closures = ([broker.status(it) for broker in (left, right)] for it in ("Refusals", "Closures"))

    region.run("rotate")
    sent, end = 1, time.monotonic() + 3 * lifetime
    while time.monotonic() < end:
        sender.send("/queue/T.acme.load", str(sent), persistent=True)
        sent += 1
        time.sleep(0.01)
    missing = set(range(1, sent))
    while missing:
        missing.discard(int(receiver.receive().text))

    assert [broker.status("Refusals") for broker in (left, right)] == refusals
    assert [broker.status("Closures") for broker in (left, right)] == closures
    for port in left.ports.values():
        leaf = served_leaf(port, identity)
        assert leaf.not_valid_before_utc > first.not_valid_before_utc and leaf.issuer != first.issuer


def test_local_clients_outlive_the_region_and_the_identity(world):
    region = world.region("east", "--leaf-ttl", "2s")
    broker = world.activemq(region).start()
    before = world.closing(broker.local())
    region.stop()
    wait_until(lambda: "expired" in broker.status("Health"))
    for restart in (False, True):
        if restart:
            broker.stop()
            broker.start()
        local = world.closing(broker.local()) if restart else before
        local.subscribe("/queue/T.*.control")
        local.send("/queue/T.acme.control", "in charge")
        assert local.receive().stamps == (str(broker.identity), "acme")
    region.start()
    wait_until(lambda: broker.status("Health") == "ok", 90)


def test_a_broker_enrols_on_its_first_start_and_a_steady_producer_stays_out_of_jni(world):
    region = world.region()
    token = world.dir / "join token é.txt"
    token.write_text(f"\ufeff\r\n{region.token('--broker', '--host', '127.0.0.1')}\r\n")
    identity = Identity(world.dir / "broker identité", "_broker", "east", "mq")
    broker = world.own(ActiveMQ(world.dir / "mq", identity, {"tokenFile": token, "agent": "mq"})).start()
    assert (broker.status("Identity"), broker.status("Mode")) == ("_broker|east|mq", "ENFORCE")

    client = world.jms(broker, region.enroll("acme"))
    client.subscribe("/queue/T.acme.steady")
    counts = []
    for times in (1, 200):
        for bound in (False, True):
            client.send("/queue/T.acme.steady", "m", times=times, bound=bound, reply_to="/queue/T.acme.replies")
        for _ in range(2 * times):
            client.receive()
        counts.append(broker.status("NativeDecisions"))
    assert 0 < counts[0] == counts[1]


def test_a_listener_that_starts_later_is_guarded_too(world):
    region = world.region()
    broker, identity = world.activemq(region).start(), region.enroll("acme")
    late = f"ssl://127.0.0.1:{free_port()}"
    broker.call("add_listener", uri=f"{late}?transport.needClientAuth=true")
    broker.call("restart_listener", name="ssl")

    def connect(url):
        with contextlib.suppress(Refused):
            return world.jms(broker, identity, url=url)

    for url in (late, broker.url()):
        client = wait_until(lambda url=url: connect(url))
        with pytest.raises(Refused, match="connection id is in use"):
            world.jms(broker, region.enroll("globex"), url=url, connection_id=client.connection_id)
        client.send("/queue/T.acme.x", "still connected")


def test_the_redelivery_plugin_keeps_working(world):
    region = world.region()
    broker = world.activemq(region)
    broker.attributes["schedulerSupport"] = "true"
    broker.other_plugins = """<redeliveryPlugin sendToDlqIfMaxRetriesExceeded="true"><redeliveryPolicyMap>
      <redeliveryPolicyMap><defaultEntry>
        <redeliveryPolicy maximumRedeliveries="1" initialRedeliveryDelay="1000" redeliveryDelay="1000"/>
      </defaultEntry></redeliveryPolicyMap></redeliveryPolicyMap></redeliveryPlugin>"""
    broker.start()
    sender, worker = world.jms(broker, region.enroll("acme", "a1")), world.stomp(broker, region.enroll("acme"))
    worker.subscribe("/queue/T.acme.jobs", reject=True)
    sender.subscribe("/queue/T.acme.jobs.DLQ")
    sender.send("/queue/T.acme.jobs", "poison", persistent=True)
    deliveries = [worker.receive(), worker.receive(), sender.receive()]
    assert [message.stamps for message in deliveries] == [("acme|east|a1", "acme")] * 3


def test_a_folder_that_cannot_run_the_library_is_named_with_the_property_that_moves_it(world):
    broker = world.activemq(world.region())
    noexec = world.dir / "noexec"
    noexec.mkdir()
    mount = 'mount -t tmpfs -o noexec tmpfs "$0" && exec "$@"'
    broker.wrapper = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, noexec]
    broker.properties = {"java.io.tmpdir": noexec}
    with pytest.raises(Exited, match="set -Dtenantry.native.dir to a writable folder that is not mounted noexec"):
        broker.start()
    broker.properties["tenantry.native.dir"] = world.dir
    assert broker.start().status("Mode") == "ENFORCE"
