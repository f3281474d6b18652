"""A PostgreSQL server of the test's own, with TLS and a password, on loopback."""

import glob
import itertools
import os
import pwd
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

from harness.company import Ca
from harness.processes import PATIENCE, Server, free_port

PASSWORD = "db-s3cret"


def program(name):
    found = sorted(glob.glob(f"/usr/lib/postgresql/*/bin/{name}")) or [shutil.which(name)]
    assert found[-1], "install the postgresql package"
    return found[-1]


class Postgres(Server):
    """It takes connections only over TLS, unless `tls` is off. Without `durable`, it does not sync."""

    def __init__(self, durable=False, tls=True):
        # PostgreSQL refuses to run as root, and another user cannot enter pytest's directories.
        self._home = Path(tempfile.mkdtemp(prefix="tenantry-postgres-"))
        self._user = {}
        if os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            self._user = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        super().__init__(self._home / "data")
        self.port, self.ca, self._numbers = free_port(), Ca(self._home / "ca"), itertools.count()
        certificate, key = self.ca.server("127.0.0.1")
        (self._home / "password").write_text(PASSWORD)
        for path in [self._home, *self._home.rglob("*")] if self._user else []:
            os.chown(path, self._user["user"], self._user["group"])
        options = ["--no-sync", "--data-checksums", "--locale=C", "--encoding=UTF8", "--username=tenantry"]
        command = [program("initdb"), *options, f"--pwfile={self._home}/password", self.dir]
        subprocess.run(command, check=True, capture_output=True, cwd=self._home, **self._user)
        (self.dir / "pg_hba.conf").write_text(f"{'hostssl' if tls else 'host'} all all 127.0.0.1/32 scram-sha-256\n")
        self._settings = {
            "listen_addresses": "127.0.0.1",
            "port": self.port,
            "unix_socket_directories": "",
            "max_connections": 300,
            "fsync": "on" if durable else "off",
            "ssl": "on" if tls else "off",
            "ssl_cert_file": certificate,
            "ssl_key_file": key,
        }

    def launch(self):
        settings = [f"--{name}={value}" for name, value in self._settings.items()]
        command = [program("postgres"), "-D", self.dir, *settings]
        return self.spawn(command, "ready to accept connections", cwd=self._home, **self._user)

    def url(self, database="postgres"):
        tls = f"sslmode=verify-full&sslrootcert={self.ca.pem}"
        return f"postgres://tenantry:{PASSWORD}@127.0.0.1:{self.port}/{database}?{tls}"

    def sql(self, statement, url=None):
        url = (url or self.url()).replace("verify-full", "prefer")
        command = [program("psql"), "--no-psqlrc", "--no-align", "--tuples-only", "--command", statement, url]
        return subprocess.run(command, check=True, capture_output=True, text=True, timeout=PATIENCE).stdout.strip()

    def database(self):
        """The URL of a new, empty database."""
        name = f"test_{next(self._numbers)}"
        self.sql(f"CREATE DATABASE {name}")
        return self.url(name)

    def dump(self, url):
        return subprocess.run([program("pg_dump"), url], check=True, capture_output=True, timeout=PATIENCE).stdout

    def crash(self):
        """Stops with no checkpoint, so that the next start recovers as after a crash."""
        if self.process and self.process.poll() is None:
            self.process.send_signal(signal.SIGQUIT)
            self._reap()

    def kill(self):
        self.crash()
        shutil.rmtree(self._home)
