"""Times signing and verifying 1 KiB bodies from C and Python, alternating with bare ring and with PyJWT."""

from __future__ import annotations

import base64
import hashlib
import os
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from datetime import datetime, timezone
from pathlib import Path

import jwt
import tenantry
from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

ROUNDS, COUNT, BATCH = 81, 512, 256
DEST = "T.acme.orders"
BODIES = [bytes([n]) * 1024 for n in range(BATCH)]
BODY = BODIES[0]

# Does its work for COUNT messages, and returns the microseconds that one took.
Timer = Callable[[], float]


def here(work: Callable[[], object], messages: int = 1) -> Timer:
    def timer() -> float:
        start = time.perf_counter()
        for _ in range(COUNT // messages):
            work()
        return (time.perf_counter() - start) / COUNT * 1e6

    return timer


def elsewhere(name: str, command: list[str | Path], operations: list[str]) -> dict[str, Timer]:
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def ask(operation: str) -> Timer:
        def timer() -> float:
            assert process.stdout
            print(operation, COUNT, file=process.stdin, flush=True)
            return float(process.stdout.readline()) / 1000

        return timer

    return {f"{name} {operation}": ask(operation) for operation in operations}


def python(sender: tenantry.Node, receiver: tenantry.Node) -> dict[str, Timer]:
    def verify() -> float:
        # One signature takes several hundredths longer to verify than another, so each round has its own, as ring's do.
        signature = sender.sign(BODY, DEST)
        return here(lambda: receiver.verify(BODY, signature, DEST))()

    def batch() -> None:
        for body, one in zip(BODIES, sender.sign_batch(BODIES, DEST)):
            receiver.verify(body, one, DEST)

    return {
        "Python sign": here(lambda: sender.sign(BODY, DEST)),
        "Python verify": verify,
        "Python batch": here(batch, BATCH),
    }


def pyjwt(directory: Path) -> dict[str, Timer]:
    """The same statement. The key and the CA are loaded once; the leaf is read and checked for each message."""
    key = serialization.load_pem_private_key((directory / "key.pem").read_bytes(), None)
    assert isinstance(key, ec.EllipticCurvePrivateKey)
    ca = x509.load_pem_x509_certificate((directory / "ca.pem").read_bytes())
    der = x509.load_pem_x509_certificate((directory / "cert.pem").read_bytes()).public_bytes(serialization.Encoding.DER)
    headers = {"typ": "tenantry-msg", "x5c": [base64.b64encode(der).decode()]}

    def digest() -> str:
        return base64.urlsafe_b64encode(hashlib.sha256(BODY).digest()).rstrip(b"=").decode()

    def sign() -> str:
        claims = {"sha256": digest(), "dest": DEST, "iat": int(time.time()), "jti": secrets.token_urlsafe(16)}
        return jwt.encode(claims, key, "ES256", headers)

    signature = sign()

    def verify() -> None:
        leaf = x509.load_der_x509_certificate(base64.b64decode(jwt.get_unverified_header(signature)["x5c"][0]))
        leaf.verify_directly_issued_by(ca)
        public = leaf.public_key()
        assert isinstance(public, ec.EllipticCurvePublicKey)
        claims = jwt.decode(signature, public, ["ES256"])
        assert leaf.not_valid_before_utc <= datetime.now(timezone.utc) <= leaf.not_valid_after_utc
        assert claims["sha256"] == digest() and claims["dest"] == DEST

    return {"PyJWT sign": here(sign), "PyJWT verify": here(verify)}


def spread(values: list[float]) -> str:
    low, median, high = statistics.quantiles(values, n=4)
    return f"{median:.2f} | {low:.2f} to {high:.2f}"


def report(times: dict[str, list[float]]) -> None:
    print("| Microseconds a message | Median | Quartiles |\n|---|---|---|")
    for name, values in times.items():
        print(f"| {name} | {spread(values)} |")
    ratios = [
        *((f"{it} {op}", [f"ring {op}"], 0.95) for it in ("C", "Python") for op in ("sign", "verify")),
        ("Python sign", ["PyJWT sign"], 2.5),
        ("Python verify", ["PyJWT verify"], 4.5),
        *((f"{it} batch", [f"{it} sign", f"{it} verify"], 10) for it in ("C", "Python")),
    ]
    print("\n| Speed of | Against | Median | Quartiles | Target |\n|---|---|---|---|---|")
    for name, peers, target in ratios:
        values = [sum(times[peer][n] for peer in peers) / times[name][n] for n in range(ROUNDS)]
        print(f"| {name} | {' + '.join(peers)} | {spread(values)} | {target} |")


def main(ring_speed: str, c_program: str) -> None:
    # One core for this process and its children, so that all of them meet the same one.
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    with tempfile.TemporaryDirectory() as scratch:
        ca, (a1, a2) = tenantry.CertificateAuthority.generate("east"), (Path(scratch, it) for it in ("a1", "a2"))
        for directory in (a1, a2):
            certificate = ca.issue(tenantry.certificate_request(directory), f"acme|east|{directory.name}")
            tenantry.install(directory, certificate=certificate, bundle=ca.bundle())
        timers = {
            **elsewhere("ring", [ring_speed], ["sign", "verify"]),
            **elsewhere("C", [c_program, a1, a2], ["sign", "verify", "batch"]),
            **python(tenantry.Node(a1), tenantry.Node(a2)),
            **pyjwt(a1),
        }
        rounds = [{name: timer() for name, timer in timers.items()} for _ in range(ROUNDS + 1)][1:]
    report({name: [one[name] for one in rounds] for name in timers})


if __name__ == "__main__":
    main(*sys.argv[1:])
