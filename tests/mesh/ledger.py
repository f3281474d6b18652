"""What was sent, allowed and delivered, and the rules that every delivery must keep.

Duplicates are allowed in two cases. A message that crosses an uplink arrives at least once. One that stays on its
broker may come again only until the broker has confirmed the consumer's acknowledgement. No sender repeats a message.
"""

import collections
import math
import threading
import time
from dataclasses import dataclass


class Violation(AssertionError):
    """The mesh broke a guarantee."""


def owner_of(destination):
    return destination.split(".")[1]


class Right:
    """A right that the operator grants and withdraws. It starts out granted.

    A broker that is cut off works from its last bundle. So a right may hold until every broker is known to have the
    withdrawal, and for the second that a broker has to apply it to open connections.
    """

    def __init__(self):
        self.is_granted, self._until = True, math.inf

    def toggle(self):
        """This comes before the command that makes the change."""
        self.is_granted, self._until = not self.is_granted, math.inf

    def converged(self):
        if not self.is_granted:
            self._until = min(self._until, time.monotonic() + 1)

    def may_hold(self, since):
        return since <= self._until


@dataclass
class Sent:
    sender: object
    destination: str
    flow: str
    number: int
    at: float
    is_acknowledged: bool = False
    arrivals: int = 0
    is_consumed: bool = False

    @property
    def text(self):
        return f"{self.flow}#{self.number}"


class Ledger:
    def __init__(self):
        self.counts, self.violations = collections.Counter(), []
        # Each is held by a tenant or an agent: to read or write one destination, or to connect at all.
        self.rights = {}
        self._lock, self._sent = threading.Lock(), {}
        self._flows, self._latest = collections.defaultdict(list), {}

    def check(self):
        if self.violations:
            raise Violation("\n".join(self.violations[:10]))

    def count(self, what):
        with self._lock:
            self.counts[what] += 1

    def _may(self, identity, action, destination, since):
        """The invariant: a tenant reaches its own names and those that their owner shares, within its group."""
        for holder in (identity.tenant, identity):
            if (right := self.rights.get((holder, "connect", None))) and not right.may_hold(since):
                return False
        if right := self.rights.get((identity, action, destination)):
            return right.may_hold(since)
        right = self.rights.get((identity.tenant, action, destination))
        return identity.tenant == owner_of(destination) or bool(right and right.may_hold(since))

    def sending(self, sender, destination, flow):
        with self._lock:
            sent = Sent(sender, destination, flow, len(self._flows[flow]), time.monotonic())
            self._flows[flow].append(sent)
            self._sent[sent.text] = sent
        return sent

    def acknowledged(self, sent, broker):
        sent.is_acknowledged = True
        self.count("acknowledged")
        if not self._may(sent.sender, "write", sent.destination, sent.at):
            self.violations.append(f"isolation: {broker.name} let {sent.sender} write to {sent.destination}")

    def delivered(self, reader, broker, text, destination, stamps):
        """Judges a delivery to anyone, and returns the message's entry."""
        self.count("delivered")
        sent, where = self._sent.get(text), f"{text!r} on {destination} to {reader} at {broker.name}"
        if not sent or sent.destination != destination:
            self.violations.append(f"isolation: nobody sent {where}")
        elif not self._may(reader, "read", destination, sent.at):
            self.violations.append(f"isolation: the reader has no right to {where}")
        elif not self._may(sent.sender, "write", destination, sent.at):
            self.violations.append(f"isolation: {sent.sender} had no right to send {where}")
        elif stamps != (str(sent.sender), owner_of(destination)):
            self.violations.append(f"stamps: {stamps} are on {where}")
        return sent

    def arrived(self, sent):
        """Notes that a flow's own consumer has a message."""
        sent.arrivals += 1
        if sent.is_consumed:
            self.violations.append(f"duplicate: {sent.text} came again after its acknowledgement was confirmed")
        if sent.arrivals > 1:
            self.count("duplicates")
        elif sent.number > self._latest.get(sent.flow, -1):
            self._latest[sent.flow] = sent.number
        elif sent.is_acknowledged:
            self.violations.append(f"order: {sent.text} first came after number {self._latest[sent.flow]}")

    def has_arrival(self, flow, since):
        return flow in self._latest and self._flows[flow][self._latest[flow]].at > since

    def missing(self, flow, start, end):
        """The messages that were sent in this time and acknowledged, and have not arrived."""
        sent = list(self._flows[flow])
        return [it.text for it in sent if start < it.at < end and it.is_acknowledged and not it.arrivals]
