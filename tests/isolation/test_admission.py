import hashlib
import time

import pytest
from cryptography.hazmat.primitives.serialization import Encoding

from harness.clients import Refused
from harness.processes import PATIENCE, wait_until


def round_trip(client, destination):
    client.subscribe(destination)
    client.send(destination, "there and back")
    return client.receive()


def test_a_leaf_from_an_untrusted_region_is_refused_and_named_in_the_log(world, site, dial, connect, name):
    stranger = world.region("east").enroll("acme", name)
    with pytest.raises(Refused):
        dial(site.broker, stranger)
    fingerprint = hashlib.sha256(stranger.leaf().public_bytes(Encoding.DER)).hexdigest()
    site.broker.wait_for_log(fingerprint)
    line = next(line for line in site.broker.log().splitlines() if fingerprint in line)
    assert f"CN={name}" in line and "no current CA of region 'east'" in line
    assert round_trip(connect("acme", name), f"/queue/T.acme.{name}").stamps == (f"acme|east|{name}", "acme")


def test_no_certificate_is_refused(site, dial):
    with pytest.raises(Refused):
        dial(site.broker, None, user="acme|east|a1", password="guess")


def test_the_certificate_wins_over_the_user_name(connect, name):
    client = connect("globex", user="acme|east|a1", password="guess")
    with pytest.raises(Refused, match=r"for globex\|east\|a1"):
        client.subscribe(f"/queue/T.acme.{name}")
    assert round_trip(client, f"/queue/T.globex.{name}").stamps == ("globex|east|a1", "globex")


def test_revocation_closes_an_idle_subscriber(site, connect, name):
    doomed, bystander = connect("acme", name), connect("acme")
    doomed.subscribe(f"/topic/T.acme.{name}")
    site.region.revoke(site.identity("acme", name))
    assert doomed.wait_closed(PATIENCE)
    site.broker.wait_for_log(f"acme|east|{name} is revoked")
    with pytest.raises(Refused):
        connect("acme", name)
    assert round_trip(bystander, f"/topic/T.acme.{name}").text == "there and back"


@pytest.mark.only("stomp")
@pytest.mark.setup("short leaves")
def test_expiry_closes_an_idle_subscriber_and_a_renewed_leaf_gets_back_in(world, site, kind, name):
    """The clients of all protocols wait for the same leaf to expire."""
    dials = [world.stomp] if kind == "standalone" else [world.stomp, world.jms]
    for dial in dials:
        # A first connection starts the client's JVM, which must not use up the leaf under test.
        dial(site.broker, site.region.enroll("acme")).close()
    identity = site.region.enroll("acme")
    clients = [dial(site.broker, identity) for dial in dials]
    for client in clients:
        client.subscribe(f"/topic/T.acme.{name}")
    expiry = identity.leaf().not_valid_after_utc.timestamp()
    for client in clients:
        assert client.wait_closed(PATIENCE)
        assert time.time() >= expiry
    wait_until(lambda: time.time() >= expiry + 1, what="the leaf's last second to pass")
    for dial in dials:
        with pytest.raises(Refused):
            dial(site.broker, identity)
    identity.refresh()
    for dial in dials:
        assert round_trip(dial(site.broker, identity), f"/topic/T.acme.{name}").text == "there and back"
