import hashlib
import time

import pytest
from cryptography.hazmat.primitives.serialization import Encoding

from harness.clients import Refused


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


def test_revocation_closes_an_idle_subscriber_within_a_second(site, connect, name):
    doomed, bystander = connect("acme", name), connect("acme")
    doomed.subscribe(f"/topic/T.acme.{name}")
    site.region.revoke(site.identity("acme", name))
    assert doomed.wait_closed(1)
    with pytest.raises(Refused):
        connect("acme", name)
    assert round_trip(bystander, f"/topic/T.acme.{name}").text == "there and back"


def test_expiry_closes_an_idle_subscriber_and_a_renewed_leaf_gets_back_in(sites, kind, dial, name):
    site = sites(kind, "--leaf-ttl", "6s")
    identity = site.region.enroll("acme")
    client = dial(site.broker, identity)
    client.subscribe(f"/topic/T.acme.{name}")
    expiry = identity.leaf().not_valid_after_utc.timestamp()
    assert client.wait_closed(expiry + 1 - time.time())
    assert time.time() >= expiry
    time.sleep(max(0, expiry + 1 - time.time()))
    with pytest.raises(Refused):
        dial(site.broker, identity)
    identity.refresh()
    assert round_trip(dial(site.broker, identity), f"/topic/T.acme.{name}").text == "there and back"
