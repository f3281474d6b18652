"""The tenants, clients and broker settings that a batch of cases shares."""

import random
from dataclasses import dataclass
from typing import Optional

from differential.policy import MAX_BYTES, Policy

REGION = "east"
BROKER = "_broker"
# Some of these start alike, which a check by prefix would confuse.
TENANTS = ("acme", "acme2", "acme-eu", "globex", "initech")
SHARED = "news"


@dataclass(frozen=True, order=True)
class Actor:
    """One client, which keeps one connection to each broker."""

    tenant: str
    agent: str
    groups: tuple = ()

    def __str__(self):
        return f"{self.tenant}|{REGION}|{self.agent}"

    @property
    def is_bridge(self):
        return self.tenant == BROKER


@dataclass(frozen=True)
class Deployment:
    mode: str
    tenants: tuple
    superuser_tenant: str
    # The tenants that the bridge carries.
    carried: tuple
    # Pairs of a name and the tenant that owns it, with everything below it.
    legacy: tuple
    flat_names: bool
    max_connections: Optional[int]
    max_subscriptions: Optional[int]
    max_bytes: Optional[int]
    # The policy of each tenant when a case begins, or none at all.
    policies: dict

    @classmethod
    def draw(cls, batch):
        rng = random.Random(f"deployment {batch}")
        tenants = tuple(rng.sample(TENANTS, rng.choice([2, 2, 3])))
        mode = {2: "audit", 9: "false"}.get(batch % 10, "true")
        names = ["billing", "VirtualTopic.x", "VirtualTopic.y", "Consumer.A", "Consumer.B"]
        owners = [rng.choice(tenants), *tenants[:2], *tenants[:2]]

        def sometimes(limit):
            return limit if mode == "true" and rng.random() < 0.5 else None

        is_governed = mode == "true" and batch % 5 != 0
        return cls(
            mode=mode,
            tenants=tenants,
            superuser_tenant=rng.choice(["cresco-system", "ops"]),
            carried=tuple(rng.sample(tenants, rng.randint(1, len(tenants)))),
            legacy=tuple(zip(names, owners)) if batch % 4 != 3 else (),
            flat_names=batch % 3 == 1,
            max_connections=sometimes(2),
            max_subscriptions=sometimes(rng.choice([4, 5])),
            max_bytes=sometimes(MAX_BYTES),
            policies={it: Policy.draw(rng, sorted(set(tenants) - {it})) for it in tenants if is_governed},
        )

    @property
    def enforces(self):
        return self.mode == "true"

    @property
    def agents(self):
        groups = ("g", "h") if self.policies else ()
        return [it for tenant in self.tenants for it in (Actor(tenant, "a1"), Actor(tenant, "a2", groups))]

    @property
    def superuser(self):
        return Actor(self.superuser_tenant, "root")

    @property
    def bridge(self):
        return Actor(BROKER, "peer")

    @property
    def actors(self):
        return [*self.agents, self.superuser, self.bridge]

    def settings(self):
        """The settings, as both brokers spell them."""
        patterns = {}
        for name, tenant in self.legacy:
            patterns.setdefault(tenant, []).append(f"{name}.>")
        settings = {
            "broker_security_enabled": self.mode,
            "broker_superuser_tenants": self.superuser_tenant,
            "bridge_tenants": f"{REGION}/{self.bridge.agent}={','.join(self.carried)}",
            "legacy_destinations": ";".join(f"{tenant}={','.join(names)}" for tenant, names in patterns.items()),
            "tenant_namespacing": str(not self.flat_names).lower(),
            "broker_shared_destinations": SHARED,
            "tenant_max_connections": self.max_connections,
            "tenant_max_subscriptions": self.max_subscriptions,
            "tenant_max_bytes": self.max_bytes,
        }
        return {name: value for name, value in settings.items() if value}
