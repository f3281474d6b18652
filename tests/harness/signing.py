"""Identities without a region service, statements made by PyJWT, and the C compiler."""

import base64
import hashlib
import json
import secrets
import subprocess
import time

import jwt
import tenantry
from cryptography import x509
from cryptography.hazmat.primitives import serialization

from harness.processes import OUT, PATIENCE, ROOT

VECTORS = json.loads((ROOT / "tests" / "vectors.json").read_text(encoding="utf-8"))


def write_vector_directory(directory):
    for name, text in VECTORS["directory"].items():
        (directory / name).write_text(text)
    return directory


def expected(case):
    return case.get("identity") or case["error"]


class Host:
    """A host program with its own CA."""

    def __init__(self, directory, region="east"):
        self.dir, self.region = directory, region
        self.ca = tenantry.CertificateAuthority.generate(region)

    def enroll(self, tenant, agent, **options):
        directory = self.dir / f"{self.region}-{tenant}-{agent}"
        request = tenantry.certificate_request(directory)
        certificate = self.ca.issue(request, f"{tenant}|{self.region}|{agent}", **options)
        tenantry.install(directory, certificate=certificate, bundle=self.ca.bundle())
        return directory

    def node(self, tenant, agent, **options):
        return tenantry.Node(self.enroll(tenant, agent, **options))


def base64url(data):
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


def private_key(directory):
    return serialization.load_pem_private_key((directory / "key.pem").read_bytes(), None)


def certificate(directory, name="cert.pem"):
    return x509.load_pem_x509_certificate((directory / name).read_bytes())


def jose_sign(directory, typ, header=None, **claims):
    """A statement in which Tenantry had no hand. A claim that is None is left out."""
    leaf = base64.b64encode(certificate(directory).public_bytes(serialization.Encoding.DER)).decode()
    claims = {"iat": int(time.time()), "jti": secrets.token_hex(), **claims}
    claims = {name: value for name, value in claims.items() if value is not None}
    return jwt.encode(claims, private_key(directory), "ES256", {"typ": typ, "x5c": [leaf], **(header or {})})


def sha256(*parts):
    return hashlib.sha256(b"".join(parts)).digest()


def run(*command, **options):
    """Runs a program that must succeed, and returns its output."""
    options = {"timeout": 3 * PATIENCE, **options}
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def compile_c(source, program, *flags):
    """Builds against the shared library, as pkg-config describes it."""
    linking = run("pkg-config", "--cflags", "--libs", OUT / "tenantry.pc").split()
    strict = ["-std=c11", "-g", "-Wall", "-Wextra", "-Wpedantic", "-Werror", "-pthread"]
    run("cc", *strict, *flags, ROOT / source, "-o", program, *linking, f"-Wl,-rpath,{OUT}")
    return program
