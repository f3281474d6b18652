"""A region as an intermediate under a company's root, judged by OpenSSL."""

import pytest

from harness.company import LAST_CA, Ca, openssl
from harness.operator import Clock, attempt, judgement, refusal, request, status
from harness.processes import TENANTRY, wait_until
from harness.trust import Region


def signed(region, ca, *arguments, **options):
    request_file = region.dir.with_name("region.csr")
    request_file.write_text(region.run("csr"))
    return ca.sign(request_file, *arguments, **options)


def joined(file, *parts):
    """The certificates as a mail program might deliver them."""
    text = "".join(f"subject=...\n\n{part.read_text()}" for part in parts)
    file.write_bytes(("\ufeff" + text).replace("\n", "\r\n").encode())
    return file


def leads_to(anchors, node):
    chain = node.dir / "cert.pem"
    return openssl("verify", "-purpose", "sslclient", "-CAfile", anchors, "-untrusted", chain, chain).endswith("OK\n")


@pytest.mark.parametrize("kind", ["rsa", "p256", "p384", "p521", "ed25519"])
def test_cert_pem_leads_to_the_root_whatever_its_key(world, east, kind):
    root, old, broker = Ca(world.dir / "root", kind), east.enroll("acme"), east.enroll("_broker")
    issuing = Ca(world.dir / "issuing", parent=root)
    renamed = ["-subj", "/C=DE/O=Example/CN=Messaging CA"] if kind == "rsa" else []
    own = signed(east, issuing, flags=renamed)
    east.run("adopt", joined(world.dir / "chain.pem", root.pem, own, issuing.pem))
    new = east.enroll("acme")
    broker.refresh()
    assert [judgement(broker, node) for node in (old, new)] == ["allowed", "allowed"]
    old.refresh("--renew")
    assert all(leads_to(anchors, node) for node in (old, new) for anchors in (root.pem, broker.dir / "ca.pem"))
    assert (
        request(east.url + "/healthz", ca=root.pem)[0]
        == request(east.url + "/healthz", ca=new.dir / "ca.pem")[0]
        == 200
    )


def test_a_chain_that_does_not_fit_is_refused_and_changes_nothing(world, east):
    root, other = Ca(world.dir / "root"), Ca(world.dir / "other")
    last = Ca(world.dir / "last", parent=root, extensions=LAST_CA)
    (world.dir / "impostor").mkdir()
    impostor, good = Ca(world.dir / "impostor" / "root"), signed(east, root)
    cases = {
        "is for the key of this region's request": [last.pem, root.pem],
        "may not sign certificates": [signed(east, root, "basicConstraints=CA:FALSE")],
        "ask for basicConstraints CA:TRUE and keyUsage": [
            signed(east, root, "basicConstraints=CA:TRUE\nkeyUsage=cRLSign")
        ],
        "limits its extended key usage": [signed(east, root, LAST_CA + "\nextendedKeyUsage=serverAuth")],
        "which is not now": [signed(east, root, days=0)],
        "CN=other' did not sign any other": [good, other.pem],
        "CN=root' did not sign any other": [good, impostor.pem],
        "allows no further CA": [signed(east, last), last.pem, root.pem],
        "repeated or unusual attribute": [signed(east, root, flags=["-subj", "/DC=com/DC=example/CN=x"])],
        "give a PEM file": [root.key],
    }
    before = status(east.dir)["cas"]
    for cause, parts in cases.items():
        assert cause in refusal("region", "adopt", "--dir", east.dir, joined(world.dir / "chain.pem", *parts))
        assert status(east.dir)["cas"] == before
    east.run("adopt", good)
    assert leads_to(root.pem, east.enroll("acme"))


def test_the_company_certifies_each_next_ca_and_the_region_outlives_one_that_it_does_not(world):
    east, root, clock = (
        world.own(Region(world.dir / "east", "east")),
        Ca(world.dir / "root"),
        Clock(world.dir / "clock"),
    )
    east.spawn([TENANTRY, "region", "serve", "--dir", east.dir], "is listening on", env=clock.env).ready()
    east.run("adopt", signed(east, root, days=5))
    east.run("adopt", root.sign(east.dir.with_name("region.csr"), days=6))
    first = east.enroll("acme")
    assert "run `tenantry region csr`" in refusal("region", "rotate", "--dir", east.dir)
    east.run("adopt", signed(east, root, days=10))
    second, broker = east.enroll("acme"), east.enroll("_broker")
    assert first.leaf().issuer != second.leaf().issuer
    assert all(leads_to(root.pem, node) and judgement(broker, node) == "allowed" for node in (first, second))

    def states():
        return [(ca["state"], ca["adopted"]) for ca in status(east.dir)["cas"][2:]]

    assert states() == [("signing", True)]
    clock.set(8 * 86400 + 60)
    wait_until(lambda: states() == [("signing", True), ("next", False)])
    assert "do not lead to the company's root" in east.log()
    clock.set(9 * 86400 + 120)
    wait_until(lambda: states() == [("retired", True), ("signing", False)])
    assert attempt("refresh", "--dir", second.dir, "--renew", env=clock.env).returncode == 0
