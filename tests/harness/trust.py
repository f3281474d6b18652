"""Regions, globals and identities, made with the CLI as an operator would."""

import itertools
import ssl
from dataclasses import dataclass
from pathlib import Path

from cryptography import x509

from harness.processes import PATIENCE, TENANTRY, Server, free_port, tenantry


@dataclass(frozen=True)
class Identity:
    dir: Path
    tenant: str
    region: str
    agent: str

    def __str__(self):
        return f"{self.tenant}|{self.region}|{self.agent}"

    @property
    def inbox(self):
        return f"/queue/T.{self.tenant}.{self.region}_{self.agent}"

    def leaf(self):
        return x509.load_pem_x509_certificate((self.dir / "cert.pem").read_bytes())

    def refresh(self, *flags):
        tenantry("refresh", "--dir", self.dir, *flags)


def tls_context(identity, ca):
    """A stock client's context. The identity may be None."""
    context = ssl.create_default_context(cafile=ca)
    if identity:
        context.load_cert_chain(identity.dir / "cert.pem", identity.dir / "key.pem")
    return context


class Service(Server):
    kind = None

    def __init__(self, directory, name, *flags):
        super().__init__(directory)
        self.name = name
        self.url = f"https://127.0.0.1:{free_port()}"
        self.run("init", "--name", name, "--url", self.url, *flags)

    def run(self, command, *arguments):
        return tenantry(self.kind, command, "--dir", self.dir, *arguments)

    def launch(self):
        return self.spawn([TENANTRY, self.kind, "serve", "--dir", self.dir], "is listening on")


class Region(Service):
    kind = "region"
    _numbers = itertools.count(1)

    def token(self, *flags):
        return tenantry("token", "create", "--dir", self.dir, *flags)

    def enroll(self, tenant, agent=None, groups=()):
        """Enrols an agent of a tenant, or a broker if the tenant is `_broker`. A name is made up if none is given."""
        agent = agent or f"n{next(self._numbers)}"
        role = ["--broker", "--host", "127.0.0.1"] if tenant == "_broker" else ["--tenant", tenant]
        role += [flag for group in groups for flag in ("--group", group)]
        directory = self.dir.with_name(f"{self.dir.name}-{tenant}-{agent}")
        tenantry("enroll", "--dir", directory, "--agent", agent, "--token", self.token(*role))
        return Identity(directory, tenant, self.name, agent)

    def tenant(self, command, *arguments, wait=True):
        """Runs `tenantry tenant`, and returns once every broker of the region enforces the change."""
        waiting = ["--wait", f"{PATIENCE - 5}s"] if wait else []
        return tenantry("tenant", command, "--dir", self.dir, *arguments, *waiting)

    def apply(self, policies, wait=True):
        """Applies policies, given as the text that follows the `tenant` line for each tenant."""
        files = [self.dir.with_name(f"{self.dir.name}-policy-{at}.toml") for at in range(len(policies))]
        for file, (tenant, text) in zip(files, policies.items()):
            file.write_text(f'tenant = "{tenant}"\n{text}')
        return self.tenant("apply", *files, wait=wait)

    def revoke(self, identity):
        role = ["--broker"] if identity.tenant == "_broker" else ["--tenant", identity.tenant]
        tenantry("revoke", "--dir", self.dir, *role, "--agent", identity.agent)


class Global(Service):
    kind = "global"

    def admit(self, member, tenants):
        """Invites a region or another global, which joins."""
        token = self.run("invite", f"--{member.kind}", member.name, "--tenants", tenants)
        member.run("join", "--token", token, "--tenants", tenants)
