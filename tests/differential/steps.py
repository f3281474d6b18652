"""What clients do in a case. A step is plain data: the model and the brokers each give it a result."""

from dataclasses import dataclass, fields
from typing import NamedTuple, Optional

from differential.deployment import Actor
from differential.policy import Policy


class Address(NamedTuple):
    """One queue or topic, or a pattern. A temporary one has the actor that made it."""

    kind: str
    name: str
    creator: Optional[Actor] = None

    def __str__(self):
        return f"/temp-{self.kind}/{self.name}" if self.creator else f"/{self.kind}/{self.name}"

    __repr__ = __str__

    @property
    def segments(self):
        return self.name.split(".")

    @property
    def is_pattern(self):
        return "*" in self.name or ">" in self.name

    @property
    def is_well_formed(self):
        segments = self.segments[:-1] if self.segments[-1] == ">" else self.segments
        return all(it == "*" or it and not {"*", ">"} & set(it) for it in segments)

    def covers(self, other):
        """Whether every name that matches `other` matches this."""
        for ours, theirs in zip([*self.segments, None], [*other.segments, None]):
            if ours == ">":
                break
            if ours != theirs and (ours != "*" or theirs in (None, ">")):
                return False
        return self.kind == other.kind

    def overlaps(self, other):
        """Whether some name matches both. `*` is one segment, and `>` is any number, none included."""
        if (self.kind, self.creator) != (other.kind, other.creator):
            return False
        for ours, theirs in zip([*self.segments, None], [*other.segments, None]):
            if ">" in (ours, theirs):
                return True
            if ours != theirs and (None in (ours, theirs) or "*" not in (ours, theirs)):
                return False
        return True


def queue(name):
    return Address("queue", name)


def topic(name):
    return Address("topic", name)


@dataclass(frozen=True)
class Step:
    actor: Actor

    def __str__(self):
        values = [(it, getattr(self, it.name)) for it in fields(self)[1:]]
        given = " ".join(f"{it.name}={value!r}" for it, value in values if value != it.default)
        return f"{self.actor} {type(self).__name__} {given}"

    __repr__ = __str__


@dataclass(frozen=True, repr=False)
class Send(Step):
    body: str
    to: tuple
    persistent: bool = False
    reply_to: Optional[Address] = None
    # Pairs of a name and a value, before any escaping.
    headers: tuple = ()
    # Whether the body is padded until it is larger than `tenant_max_bytes`.
    oversized: bool = False
    # How names are written: "plain", "bare" (a queue with no prefix), "padded" (with spaces) or "options" (`?a=b`).
    spelling: str = "plain"


@dataclass(frozen=True, repr=False)
class Subscribe(Step):
    id: str
    to: tuple
    selector: Optional[str] = None
    acknowledges: bool = False
    durable: Optional[str] = None
    spelling: str = "plain"


@dataclass(frozen=True, repr=False)
class Unsubscribe(Step):
    id: str


@dataclass(frozen=True, repr=False)
class RemoveDurable(Step):
    name: str


@dataclass(frozen=True, repr=False)
class Settle(Step):
    """An ACK or a NACK of the message with this body that a subscription got from this place."""

    command: str
    id: str
    body: str
    place: Address


@dataclass(frozen=True, repr=False)
class Transaction(Step):
    """BEGIN, some sends and acknowledgements, and then COMMIT or ABORT."""

    steps: tuple
    end: str


@dataclass(frozen=True, repr=False)
class Reconnect(Step):
    pass


@dataclass(frozen=True, repr=False)
class ConnectAgain(Step):
    """Opens a second connection beside the actor's own, and closes it."""


@dataclass(frozen=True, repr=False)
class Apply(Step):
    """The operator replaces a tenant's policy."""

    tenant: str
    policy: Policy


@dataclass(frozen=True, repr=False)
class SuspendAndResume(Step):
    """The operator suspends a tenant, whose agents are closed and refused, and resumes it. They connect again."""

    tenant: str


def parts(step):
    """The steps inside a transaction, or else the step itself."""
    return step.steps if isinstance(step, Transaction) else (step,)
