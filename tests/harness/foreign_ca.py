"""A company's own CA, made with `cryptography`, and the certificates that it gives to clients."""

import datetime
import itertools
from dataclasses import dataclass
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from cryptography.x509.oid import NameOID

from harness.processes import tenantry

_numbers = itertools.count()
DAY = 86_400


def in_seconds(seconds):
    return datetime.datetime.now(datetime.timezone.utc) + datetime.timedelta(seconds=seconds)


@dataclass(frozen=True)
class Issued:
    """Clients take it in place of an enrolled identity."""

    dir: Path
    certificate: x509.Certificate
    tenant: str

    @property
    def pem(self):
        return self.dir / "cert.pem"


class ForeignCa:
    """`signing` holds the arguments with which it signs: `algorithm`, and perhaps `rsa_padding`."""

    def __init__(self, directory, name, tenant, key=None, parent=None, **signing):
        self.name, self.tenant, self.key = name, tenant, key or ec.generate_private_key(ec.SECP256R1())
        self.dir = directory / f"ca-{next(_numbers)}"
        self.dir.mkdir()
        self.signing = {"algorithm": hashes.SHA256(), **signing}
        self.subject = x509.Name.from_rfc4514_string(f"CN={name},O=Example Corp")
        self.certificate = (parent or self).certify_ca(self.subject, self.key.public_key())
        self.chain = self.certificate.public_bytes(Encoding.PEM) + (parent.chain if parent else b"")
        self.pem = self.dir / "ca.pem"
        self.pem.write_bytes(self.certificate.public_bytes(Encoding.PEM))

    def certify(self, subject, key, extensions, start=-60, end=DAY):
        serial = x509.random_serial_number()
        builder = x509.CertificateBuilder(self.subject, subject, key, serial, in_seconds(start), in_seconds(end))
        identifiers = [
            x509.SubjectKeyIdentifier.from_public_key(key),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(self.key.public_key()),
        ]
        for extension in [*identifiers, *extensions]:
            builder = builder.add_extension(extension, critical=isinstance(extension, x509.BasicConstraints))
        return builder.sign(self.key, **self.signing)

    def certify_ca(self, subject, key):
        return self.certify(subject, key, [x509.BasicConstraints(ca=True, path_length=None)], end=365 * DAY)

    def issue(self, subject, key=None, extensions=(), **validity):
        """The subject is a common name or a whole name. `cert.pem` also holds the CA's chain."""
        if isinstance(subject, str):
            subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, subject)])
        key, directory = key or ec.generate_private_key(ec.SECP256R1()), self.dir / f"leaf-{next(_numbers)}"
        certificate = self.certify(subject, key.public_key(), extensions, **validity)
        directory.mkdir()
        (directory / "cert.pem").write_bytes(certificate.public_bytes(Encoding.PEM) + self.chain)
        (directory / "key.pem").write_bytes(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
        return Issued(directory, certificate, self.tenant)

    def crl(self, *leaves, encoding=Encoding.PEM):
        builder = x509.CertificateRevocationListBuilder(self.subject, in_seconds(-60), in_seconds(DAY))
        for leaf in leaves:
            entry = x509.RevokedCertificateBuilder(leaf.certificate.serial_number, in_seconds(-60))
            builder = builder.add_revoked_certificate(entry.build())
        file = self.dir / f"{next(_numbers)}.crl"
        file.write_bytes(builder.sign(self.key, **self.signing).public_bytes(encoding))
        return file

    def adding(self, region, **changes):
        """The arguments of `tenantry ca add`."""
        flags = {"dir": region.dir, "name": self.name, "cert": self.pem, "tenant": self.tenant, **changes}
        return ["ca", "add", *(part for flag, value in flags.items() for part in (f"--{flag}", value))]

    def add(self, region, **changes):
        return tenantry(*self.adding(region, **changes))

    def run(self, region, command, *arguments):
        return tenantry("ca", command, "--dir", region.dir, "--name", self.name, *arguments)
