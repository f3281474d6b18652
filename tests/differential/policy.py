"""One tenant's policy as data: drawn at random, read by the model, and written as a file for the region."""

import json
from dataclasses import dataclass
from typing import NamedTuple

MAX_BYTES = 300_000
# These names are relative to the tenant. A case's own segment comes first in most names, and `*` stands for it.
SHAREABLE = [
    f"/{kind}/{name}" for kind in ("queue", "topic") for name in (">", ">", "*.a", "*.a.>", "*.b.>", "*.*")
] + ["/topic/VirtualTopic.>", "/queue/Consumer.A.>", "/queue/Consumer.*.VirtualTopic.>"]
FOR_GROUPS = [
    *SHAREABLE,
    *(f"/{kind}/{name}" for kind in ("queue", "topic") for name in ("*.{agent}", "billing.>", "T.*.>", "T.*.*.a")),
    "/queue/*.*.DLQ",
    "/queue/{region}_a1.>",
]


class Grant(NamedTuple):
    """The patterns of a group, or of a share with some tenants."""

    to: tuple
    read: tuple
    write: tuple


@dataclass(frozen=True)
class Policy:
    inboxes: bool = True
    # Pairs such as `("connections", 2)`.
    limits: tuple = ()
    groups: tuple = ()
    shares: tuple = ()

    @classmethod
    def draw(cls, rng, others):
        limits = {"connections": rng.choice([2, 3]), "bytes": MAX_BYTES}
        first = cls(rng.random() < 0.7, tuple(it for it in limits.items() if rng.random() < 0.4))
        return first.redraw(rng, others)

    def redraw(self, rng, others):
        """A later version. Its inboxes and its limits on connections and bytes stay."""

        def grant(to, patterns, most):
            read, write = (tuple(sorted(set(rng.sample(patterns, rng.randint(1, most))))) for _ in range(2))
            return Grant(to, read, write)

        groups = [name for name, chance in [("g", 0.9), ("h", 0.5), ("default", 0.2)] if rng.random() < chance]
        guests = [rng.choice([("*",), (rng.choice(others),)]) for _ in range(rng.choice([0, 1, 1, 2]))]
        limits = [it for it in self.limits if it[0] != "subscriptions"]
        if rng.random() < 0.3:
            limits.append(("subscriptions", rng.choice([3, 4, 6])))
        groups = tuple(grant((name,), FOR_GROUPS, 7) for name in groups)
        return Policy(self.inboxes, tuple(limits), groups, tuple(grant(it, SHAREABLE, 5) for it in guests))

    def toml(self):
        def rights(grant):
            return [f"read = {json.dumps(grant.read)}", f"write = {json.dumps(grant.write)}"]

        lines = [f"inboxes = {json.dumps(self.inboxes)}", "[limits]", *(f"{name} = {it}" for name, it in self.limits)]
        for group in self.groups:
            lines += [f"[groups.{group.to[0]}]", *rights(group)]
        for share in self.shares:
            lines += ["[[share]]", f"with = {json.dumps('*' if share.to == ('*',) else share.to)}", *rights(share)]
        return "\n".join(lines)
