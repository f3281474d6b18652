"""Enrolment with a platform's JWT, and no shared secret."""

import base64
import hashlib
import hmac
import itertools
import json
import time

import jwt
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

from harness.kubernetes import Kubernetes
from harness.operator import attempt, judgement, refusal, status
from harness.processes import tenantry
from harness.trust import Identity

ISS, SHOP = "https://issuer.example", "system:serviceaccount:shop:"
RSA = rsa.generate_private_key(65537, 2048)
KEYS = {
    "RS256": RSA,
    "PS384": RSA,
    "ES256": ec.generate_private_key(ec.SECP256R1()),
    "ES384": ec.generate_private_key(ec.SECP384R1()),
    "EdDSA": ed25519.Ed25519PrivateKey.generate(),
}
_numbers = itertools.count()


def key_set(file, *algorithms):
    keys = [
        {**jwt.get_algorithm_by_name(it).to_jwk(KEYS[it].public_key(), as_dict=True), "kid": it, "alg": it}
        for it in algorithms
    ]
    file.write_text("\ufeff" + json.dumps({"keys": [{"kty": "future"}, *keys]}, indent=2), newline="\r\n")
    return file


def add_issuer(region, *flags, name="k8s", algorithms=KEYS, subject=SHOP + "*"):
    rule = ["--iss", ISS, "--audience", "tenantry", "--subject", subject, "--tenant", "acme", *flags]
    keys = key_set(region.dir.with_name("jwks.json"), *algorithms)
    tenantry("issuer", "add", "--dir", region.dir, "--name", name, "--jwks", keys, *rule)
    return region.token("--issuer", name)


def mint(algorithm="RS256", key=None, headers=None, **changes):
    claims = {"iss": ISS, "aud": ["other", "tenantry"], "sub": SHOP + "web", "exp": time.time() + 600, **changes}
    claims = {name: value for name, value in claims.items() if value is not None}
    return jwt.encode(claims, key or KEYS[algorithm], algorithm, {"kid": algorithm, **(headers or {})})


class Workload:
    def __init__(self, region, token, proof, *flags):
        self.dir = region.dir.with_name(f"workload{next(_numbers)}")
        self.file = self.dir.with_suffix(".jwt")
        self.file.write_text(proof + "\r\n")
        self.enrol = ["enroll", "--dir", self.dir, "--token", token, "--jwt-file", self.file, *flags]
        self.enrolled = attempt(*self.enrol)
        self.name, self.refusal = self.enrolled.stdout.strip(), self.enrolled.stderr

    def renew(self, proof):
        """What was wrong, or nothing."""
        self.file.write_text(proof)
        done = attempt("refresh", "--dir", self.dir, "--renew")
        return done.stderr if done.returncode else ""


def forged(algorithm, sign):
    header = base64.urlsafe_b64encode(json.dumps({"alg": algorithm, "kid": "RS256"}).encode()).rstrip(b"=")
    signed = header + b"." + mint().split(".")[1].encode()
    return (signed + b"." + base64.urlsafe_b64encode(sign(signed)).rstrip(b"=")).decode()


def test_a_bad_jwt_is_refused_by_its_cause_at_enrolment_and_at_renewal(east):
    token, now = add_issuer(east, "--group", "web"), time.time()
    public = RSA.public_key().public_bytes(serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo)
    cases = [
        (mint(iss=ISS + "/"), "issuer (iss)"),
        (mint(aud="tenantry2"), "audience (aud)"),
        (mint(aud=None), "audience (aud)"),
        (mint(sub="system:serviceaccount:shopping:web"), "subject (sub)"),
        (mint(sub="x" + SHOP + "web"), "subject (sub)"),
        (mint(sub=None), "'sub' claim"),
        (mint(exp=now - 1), "expired"),
        (mint(exp=None), "'exp' claim"),
        (mint(nbf=now + 300), "not valid until"),
        (mint(iat=now + 300), "not valid until"),
        (forged("none", lambda _: b""), "algorithm 'none'"),
        (forged("HS256", lambda text: hmac.digest(public, text, hashlib.sha256)), "algorithm 'HS256'"),
        (mint("PS384", headers={"kid": "RS256"}), "algorithm 'PS384'"),
        (mint(key=rsa.generate_private_key(65537, 2048)), "signature does not match"),
        (mint(headers={"kid": "retired"}), "key 'retired'"),
        (mint(headers={"crit": ["exp"]}), "critical header"),
        (mint()[:-400], "not a JWT"),
        (mint(filler="x" * 20000), "past the limit"),
    ]
    good = Workload(east, token, mint())
    for proof, cause in cases:
        for said in Workload(east, token, proof).refusal, good.renew(proof):
            assert cause in said and proof.split(".")[1][:40] not in said, (cause, said)
        assert proof.split(".")[1][:40] not in east.log() + (east.dir / "audit.jsonl").read_text()
    assert [Workload(east, token, mint(algorithm)).name for algorithm in KEYS] == ["acme|east|web"] * len(KEYS)
    assert not good.renew(mint(aud="tenantry"))
    assert status(good.dir)["groups"] == ["web"]
    assert "--jwt-file" in refusal("enroll", "--dir", east.dir.with_name("x"), "--agent", "x", "--token", token)
    assert mint()[:30] not in refusal(
        "enroll", "--dir", east.dir.with_name("x"), "--token", token, "--jwt-file", mint()
    )


def test_a_name_belongs_to_one_subject_and_a_key_alone_renews_nothing(east):
    token, other = add_issuer(east), add_issuer(east, "--agent", "{team}_{1}", name="named")
    east.enroll("acme", "enrolled")
    web = Workload(east, token, mint(), "--agent", "front")
    assert Workload(east, token, mint(), "--agent", "front").name == web.name == "acme|east|front"
    for name in "front", "enrolled":
        assert "in use by another key" in Workload(east, token, mint(sub=SHOP + "db"), "--agent", name).refusal
    replicas = east.token("--tenant", "acme", "--replicas")
    assert "in use" in refusal("enroll", "--dir", east.dir.with_name("x"), "--agent", "front", "--token", replicas)
    assert Workload(east, other, mint(sub=SHOP + "a.b", team="red")).name == "acme|east|red_a-b"
    assert "in use" in Workload(east, other, mint(sub=SHOP + "a-b", team="red")).refusal
    assert "names this workload 'red_web'" in Workload(east, other, mint(team="red"), "--agent", "front").refusal
    assert "no text for 'team'" in Workload(east, other, mint()).refusal

    assert "another subject" in web.renew(mint(sub=SHOP + "db"))
    # A thief of the key leaves the JWT out of a renewal, and then repeats the enrolment.
    home = json.loads((web.dir / "node.json").read_text())
    (web.dir / "node.json").write_text(json.dumps({**home, "jwt_file": None}))
    assert "only with a current JWT" in web.renew(mint())
    (web.dir / "cert.pem").unlink()
    web.file.write_text(mint(sub=SHOP + "db"))
    assert "belongs to another enrolment" in refusal(*web.enrol)
    web.file.write_text(mint())
    assert tenantry(*web.enrol) == web.name

    east.revoke(Identity(web.dir, "acme", "east", "front"))
    assert "revoked" in web.renew(mint()) and "revoked" in Workload(east, token, mint(), "--agent", "front").refusal
    assert "revoked" in Workload(east, token, mint(), "--agent", "another").refusal
    east.revoke(Identity(None, "acme", "east", "enrolled"))
    tenantry("issuer", "remove", "--dir", east.dir, "k8s")
    assert add_issuer(east) == token
    assert "revoked" in Workload(east, token, mint(), "--agent", "enrolled").refusal
    assert Workload(east, token, mint(sub=SHOP + "enrolled")).name == "acme|east|enrolled"
    assert Workload(east, token, mint(), "--agent", "front").name == web.name


def test_only_the_regions_own_administrators_end_an_issuer_by_revoking_its_tenant(east):
    token, admin = add_issuer(east), east.dir.with_name("admin")
    tenantry("enroll", "--dir", admin, "--agent", "admin", "--token", east.token("--admin", "--tenant", "acme"))
    for who, name in (["--as", admin], "acme|east|web"), (["--dir", east.dir], ""):
        tenantry("revoke", *who, "--tenant", "acme", "--all")
        assert Workload(east, token, mint()).name == name


@pytest.mark.parametrize("ending", ["removed", "rekeyed", "tenant removed"])
def test_an_issuer_that_has_ended_admits_nobody_and_no_restore_brings_it_back(world, east, ending):
    token, kept = add_issuer(east), add_issuer(east, name="kept", subject="job:*")
    workload, broker = Workload(east, token, mint()), east.enroll("_broker")
    assert "exists with another rule" in pytest.raises(AssertionError, add_issuer, east, subject="*").value.args[0]
    east.run("backup", world.dir / "backup")
    if ending == "removed":
        tenantry("issuer", "remove", "--dir", east.dir, "--name", "k8s")
    elif ending == "rekeyed":
        add_issuer(east, algorithms=["ES256"])
        assert not workload.renew(mint("ES256"))
    else:
        east.tenant("remove", "acme", "--yes", wait=False)
    broker.refresh()

    for _ in "before", "after":
        assert workload.renew(mint()) and Workload(east, token, mint()).refusal
        assert Workload(east, kept, mint(sub="job:nightly")).name == ("" if "tenant" in ending else "acme|east|nightly")
        if not (world.dir / "restored").exists():
            east.stop()
            east.dir = world.dir / "restored"
            east.run("restore", world.dir / "backup")
            # The region is given only the broker's public files.
            (broker.dir / "key.pem").unlink()
            assert "standing tokens work" in east.start().run("resume", "--from", broker.dir)


def test_service_accounts_of_a_real_kube_apiserver_enrol_through_a_rotation_of_its_keys(world, east):
    cluster, broker, reader = world.own(Kubernetes(world)).start(), east.enroll("_broker"), world.dir / "reader"
    rule = ["--iss", cluster.url, "--discover", "--audience", "tenantry", "--subject", SHOP + "*", "--tenant", "acme"]
    add = ["issuer", "add", "--dir", east.dir, "--name", "k8s", *rule, "--agent", "{namespace}_{serviceaccount}"]
    assert "certificate was refused" in refusal(*add)
    assert "answered 403" in refusal(*add, "--discovery-ca", cluster.ca.pem)
    reader.write_text(cluster.token("tenantry", "region"))
    tenantry(*add, "--discovery-ca", cluster.ca.pem, "--discovery-token-file", reader)
    assert json.loads(tenantry("issuer", "list", "--dir", east.dir, "--json"))[0]["keys"] == "discovered"

    token, first = east.token("--issuer", "k8s"), cluster.token("shop", "web", "tenantry")
    web = Workload(east, token, first)
    assert web.name == "acme|east|shop_web", web.refusal
    assert judgement(broker, Identity(web.dir, "acme", "east", "shop_web")) == "allowed"
    assert "subject (sub)" in Workload(east, token, cluster.token("other", "web", "tenantry")).refusal
    assert "audience (aud)" in Workload(east, token, cluster.token("shop", "web")).refusal

    cluster.kill()
    assert not web.renew(first)
    cluster.add_key("EC")
    second = cluster.start().token("shop", "web", "tenantry")
    assert [jwt.get_unverified_header(it)["alg"] for it in (first, second)] == ["RS256", "ES256"]
    assert not web.renew(second) and not web.renew(first)

    # The old key is withdrawn. The region hears of that when a new one makes it look again, or within a minute.
    cluster.kill()
    cluster.keys.pop(0)
    cluster.add_key("RSA")
    reader.write_text(cluster.start().token("tenantry", "region"))
    assert not web.renew(cluster.token("shop", "web", "tenantry"))
    assert "which the issuer's key set lacks" in web.renew(first)
