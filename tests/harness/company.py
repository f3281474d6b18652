"""A company's own PKI, run with the openssl command."""

import itertools
import subprocess

KEYS = {
    "rsa": ["rsa:2048"],
    "p256": ["ec", "-pkeyopt", "ec_paramgen_curve:P-256"],
    "p384": ["ec", "-pkeyopt", "ec_paramgen_curve:P-384"],
    "p521": ["ec", "-pkeyopt", "ec_paramgen_curve:P-521"],
    "ed25519": ["ed25519"],
}
LAST_CA = "basicConstraints=critical,CA:TRUE,pathlen:0\nkeyUsage=critical,keyCertSign,cRLSign"


def openssl(*arguments):
    done = subprocess.run(["openssl", *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


class Ca:
    """A root, or with `parent` an intermediate that has these `extensions`."""

    def __init__(self, directory, kind="p256", parent=None, extensions="basicConstraints=critical,CA:TRUE"):
        directory.mkdir()
        self.dir, self._numbers = directory, itertools.count()
        if parent:
            request, self.key = self._request(directory.name, kind)
            self.pem = parent.sign(request, extensions)
        else:
            self.pem, self.key = directory / "root.pem", directory / "root.key"
            subject = f"/DC=com/DC=example/CN={directory.name}"
            new_key = ["-newkey", *KEYS[kind], "-nodes", "-keyout", self.key]
            openssl("req", "-x509", *new_key, "-subj", subject, "-days", 3650, "-out", self.pem)

    def _file(self, suffix):
        return self.dir / f"{next(self._numbers)}.{suffix}"

    def _request(self, name, kind):
        request, key = self._file("csr"), self._file("key")
        openssl("req", "-newkey", *KEYS[kind], "-nodes", "-keyout", key, "-subj", f"/CN={name}", "-out", request)
        return request, key

    def sign(self, request, extensions=LAST_CA, days=90, flags=()):
        """The file of the certificate for the request in a file."""
        settings, certificate = self._file("cnf"), self._file("pem")
        settings.write_text(extensions)
        signer = ["-CA", self.pem, "-CAkey", self.key, "-extfile", settings]
        openssl("x509", "-req", "-in", request, *signer, "-days", days, *flags, "-out", certificate)
        return certificate

    def server(self, address):
        """The files of a TLS server's certificate and key."""
        request, key = self._request("server", "p256")
        return self.sign(request, f"subjectAltName=IP:{address}\nextendedKeyUsage=serverAuth"), key
