"""Fills corpus/ with starting inputs, most of them from tests/vectors.json."""

from __future__ import annotations

import base64
import hashlib
import json
import ssl
from collections.abc import Iterator
from pathlib import Path

HERE = Path(__file__).parent
NAMES = ["acme|east|a1", "acme,globex", "/topic/T.acme.a.>,queue://T.acme.*.b?x=1", "topic://ActiveMQ.Advisory.Queue"]
NAMES += ["west/mq=acme,globex;hub=*", "acme=orders,billing.>", "123e4567-e89b-42d3-a456-426614174000"]
POLICY = """tenant = "{}"
inboxes = true
[limits]
connections = 500
bytes = "2 GiB"
[groups.default]
read = ["/topic/>", "/queue/commands.{{agent}}", "/topic/T.globex.prices.*"]
write = ["/topic/readings.{{region}}.{{agent}}.>"]
[[share]]
with = ["acme", "initech"]
read = ["/topic/prices.>"]
write = ["/queue/requests"]
\0{}"""


def seeds() -> Iterator[tuple[str, bytes]]:
    vectors = json.loads((HERE.parent / "tests" / "vectors.json").read_text(encoding="utf-8"))
    yield from (("names", name.encode()) for name in NAMES)
    for tenant in ("acme", "globex", "*"):
        for name in (
            "/topic/T.globex.prices.>",
            "/queue/T.globex.requests,T.acme.x",
            "/topic/T.acme.readings.east.a1.x",
        ):
            yield "policies", POLICY.format(tenant, name).encode()
            yield "policies", POLICY.format(tenant, name).replace('"acme", ', "").encode()
    for url in (b"https://east.invalid:7443/path", b"https://[::1]"):
        yield "tokens", b"\1" + bytes(64) + url
    yield "jwts", b'system:*:*\n{1}_{namespace}\n"sub": "system:a:b", "kubernetes.io": {"namespace": "n"}, "nbf": 1'
    yield "jwts", b'{"keys": [{"kty": "RSA", "n": "AQAB", "e": "AQAB"}, {"kty": "OKP", "crv": "Ed25519", "x": ""}]}'
    yield "tokens", b"token: tenantry1_AAAA\r\n"
    yield "tickets", b'{"aud":"acme","sub":"alice","groups":["viewers"],"iat":1750000000,"exp":1750000300}'

    bundle = json.loads(vectors["directory"]["bundle.json"])
    yield "records", json.dumps(bundle).encode()
    for name, region in bundle["regions"].items():
        yield "records", json.dumps(region["record"]).encode()
        update = {"since": 0, "cursor": 1, "regions": [{**region, "region": name, "record": bundle["own_record"]}]}
        yield "records", json.dumps(update).encode()

    for case in vectors["cases"]:
        if "certificate" in case:
            yield "statements", ssl.PEM_cert_to_DER_cert(case["certificate"])
        if signature := case.get("signature"):
            yield "statements", signature.encode()
            yield "tickets", f"tenantry_ticket_{signature}".encode()
            if signature.count(".") == 2:
                claims = base64.urlsafe_b64decode(signature.split(".")[1] + "==")
                yield "statements", claims + "".join(signature.partition("~")[1:]).encode()
        if sealed := bytes.fromhex(case.get("sealed", "")):
            yield "sealed", sealed
            yield "sealed", sealed[7 + int.from_bytes(sealed[5:7], "big") :]


for target, data in seeds():
    (HERE / "corpus" / target).mkdir(parents=True, exist_ok=True)
    (HERE / "corpus" / target / hashlib.sha1(data).hexdigest()).write_bytes(data)
