"""A broker in miniature: it says which requests are refused, and which deliveries each step causes.

A case never gives one queue two consumers, so each step has exactly one right result.
"""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import singledispatchmethod
from typing import NamedTuple, Optional

from differential.rights import Rights
from differential.steps import (
    Address,
    Apply,
    ConnectAgain,
    Reconnect,
    RemoveDurable,
    Send,
    Settle,
    Subscribe,
    SuspendAndResume,
    Transaction,
    Unsubscribe,
    queue,
)

QUARANTINE = queue("ActiveMQ.Quarantine")
NO_REPLY = queue("ActiveMQ.NoReplyAcrossBridge")
SELECTORS = {
    "n > 1": lambda message: int(message.headers.get("n", 0)) > 1,
    "n IS NULL OR n = 1": lambda message: message.headers.get("n", "1") == "1",
    "JMSDeliveryMode = 'PERSISTENT'": lambda message: message.persistent,
    "cresco_tenant LIKE 'acme%'": lambda message: (message.stamp or "").startswith("acme"),
    "JMSXUserID LIKE '%|a1'": lambda message: (message.sender or "").endswith("|a1"),
}
# These are for queues only, where a message can come back.
REDELIVERY_SELECTORS = {
    "JMSRedelivered = FALSE": lambda message: not message.redelivered,
    "JMSXDeliveryCount > 1": lambda message: message.redelivered,
}


@dataclass(frozen=True)
class Message:
    body: str
    place: Address
    sender: Optional[str]
    stamp: Optional[str]
    reply_to: Optional[Address]
    persistent: bool
    headers: dict
    redelivered: bool = False
    # Whether this delivery of it was acknowledged in a transaction whose commit was refused.
    was_in_refused_commit: bool = False


class Delivery(NamedTuple):
    """A message as one subscription gets it, in the terms of the invariant."""

    reader: str
    subscription: str
    body: str
    place: str
    sender: Optional[str]
    stamp: Optional[str]
    reply_to: Optional[str]

    @classmethod
    def of_ending(cls, reader):
        """The ERROR frame that tells a reader that one of its subscriptions has lost its right."""
        return cls(str(reader), "", "ERROR", "", None, None, None)


class Request(NamedTuple):
    """A guest's message to a shared destination, which those who may read that destination may answer."""

    guest: object
    place: Address
    reply_to: Address


class Result(NamedTuple):
    # Whether each request of the step was accepted.
    accepted: list
    deliveries: list


@dataclass
class Subscription:
    request: Subscribe
    is_online: bool = True
    unacknowledged: list = field(default_factory=list)
    # The bodies of which it has held two copies at once.
    held_twice: set = field(default_factory=set)
    # Topic messages that it has not been handed yet.
    waiting: list = field(default_factory=list)


class Model:
    def __init__(self, deployment, case, has_markers):
        self.deployment, self._case = deployment, case
        # Each connection may also hold a subscription on which it gets its markers.
        self._marker_holders = deployment.agents if has_markers else []
        self.rights = Rights(deployment)
        self.queues = {}
        self.subscriptions = []
        self.connections = Counter()
        # The temporary destinations that exist, and those whose names have reached another connection.
        self.temporaries, self.revealed = [], []
        self.requests = []
        self._endings = []

    def apply(self, step):
        self._endings = []
        return Result(self._apply(step), self._endings + self._dispatch())

    @property
    def online(self):
        return [it for it in self.subscriptions if it.is_online]

    def subscription(self, id_):
        return next(it for it in self.subscriptions if it.request.id == id_)

    def unacknowledged(self, settle):
        held = self.subscription(settle.id).unacknowledged
        return next(it for it in held if (it.body, it.place) == (settle.body, settle.place))

    def durable(self, actor, name):
        return next((it for it in self.subscriptions if (it.request.actor, it.request.durable) == (actor, name)), None)

    def temporary(self, actor, kind):
        """The actor's temporary queue or topic, which is a new one after each reconnection."""
        return Address(kind, f"{self._case}-{actor.tenant}-{actor.agent}-{self.connections[actor]}", actor)

    def allows(self, step):
        """Whether a send or a subscription would be accepted."""
        if isinstance(step, Subscribe):
            return all(self.rights.may_read(step.actor, it) for it in step.to) and self._has_room(step)
        if self._is_import(step):
            return True
        is_gone = any(it.creator not in (None, step.actor) and it not in self.temporaries for it in step.to)
        is_too_large = step.oversized and any(self.rights.limit(self.rights.owner(it), "bytes") for it in step.to)
        may_send = all(self.rights.may_write(step.actor, it) or self._answers(step.actor, it) for it in step.to)
        may_ask = not step.reply_to or self.rights.may_write(step.actor, step.reply_to)
        return may_send and may_ask and not is_gone and not is_too_large

    def requests_in(self, send):
        """The members of a send that its sender reaches as a guest, if it asks for an answer to itself."""
        actor, rights = send.actor, self.rights
        if actor not in self.deployment.agents or not send.reply_to:
            return []
        shared = [it for it in send.to if not it.creator and rights.is_shared(actor, "write", it)]
        return [
            Request(actor, it, send.reply_to) for it in shared if rights.is_own_return_address(actor, send.reply_to)
        ]

    def _answers(self, actor, address):
        return any(
            (it.reply_to, self.rights.owner(it.place)) == (address, actor.tenant)
            and self.rights.is_shared(it.guest, "write", it.place)
            and self.rights.may_read(actor, it.place)
            for it in self.requests
        )

    def _is_import(self, send):
        return send.actor.is_bridge and self.deployment.enforces

    def _has_room(self, request):
        actor, limit = request.actor, self.rights.limit(request.actor.tenant, "subscriptions")
        resumes = request.durable and self.durable(actor, request.durable)
        if not limit or resumes or actor.is_bridge or self.rights.is_exempt(actor):
            return True
        holders = [it.request.actor for it in self.subscriptions] + self._marker_holders
        return sum(it.tenant == actor.tenant for it in holders) < limit

    @singledispatchmethod
    def _apply(self, step):
        raise NotImplementedError(step)

    @_apply.register
    def _send(self, send: Send):
        self._name_temporaries(send)
        if not self.allows(send):
            return [False]
        self.requests += self.requests_in(send)
        headers = dict(send.headers)
        # A composite that names a queue twice gives it one copy.
        for place in [it for at, it in enumerate(send.to) if it.kind == "topic" or it not in send.to[:at]]:
            claimed = headers.get("cresco_tenant")
            message = Message(send.body, place, None, claimed, send.reply_to, send.persistent, headers)
            if self._is_import(send):
                message = self._imported(send.actor, message)
            elif self.deployment.enforces:
                message = replace(message, sender=str(send.actor), stamp=self.rights.stamp(send.actor, place))
            self._store(message)
        return [True]

    def _imported(self, bridge, message):
        if not self.rights.may_import(bridge, message.place, message.stamp):
            return replace(message, place=QUARANTINE, sender=str(bridge), stamp=None, reply_to=None, persistent=True)
        if message.reply_to and not self.rights.may_write(bridge, message.reply_to):
            message = replace(message, reply_to=NO_REPLY)
        # A peer that does not stamp vouches for no sender.
        if message.stamp is None:
            return replace(message, stamp=self.rights.stamp(bridge, message.place))
        return replace(message, sender=message.headers.get("tenantry_user"))

    def _name_temporaries(self, step):
        """A temporary destination exists from the first time that its connection names it."""
        named = [*step.to, getattr(step, "reply_to", None)]
        self.temporaries += [it for it in named if it and it.creator == step.actor]

    def _store(self, message):
        if message.place.kind == "queue":
            self.queues.setdefault(message.place, []).append(message)
            return
        for subscription in self.subscriptions:
            if self._takes(subscription.request, message):
                subscription.waiting.append(message)
        for consumer, messages in self.queues.items():
            if self.rights.feeds(message.place, consumer):
                messages.append(replace(message, place=consumer))

    def _takes(self, request, message):
        """The invariant: whatever a subscription matches, it gets only what its actor may read."""
        place, selects = message.place, {**SELECTORS, **REDELIVERY_SELECTORS}.get(request.selector)
        is_dead_letter = place.kind == "queue" and place.name.endswith(".DLQ")
        wants_dead_letters = self.rights.is_exempt(request.actor) or any(it.name.endswith(".DLQ") for it in request.to)
        return (
            any(it.overlaps(place) for it in request.to)
            and self.rights.may_read(request.actor, place)
            and (wants_dead_letters or not is_dead_letter)
            and (selects is None or selects(message))
        )

    @_apply.register
    def _subscribe(self, request: Subscribe):
        self._name_temporaries(request)
        if not self.allows(request):
            return [False]
        subscription = Subscription(request)
        if request.durable and (old := self.durable(request.actor, request.durable)):
            self.subscriptions.remove(old)
            # As in JMS, a durable subscription whose topic or selector has changed starts afresh.
            if (old.request.to, old.request.selector) == (request.to, request.selector):
                subscription.waiting = old.waiting
        self.subscriptions.append(subscription)
        for address in request.to:
            if address.kind == "queue" and not address.is_pattern:
                self.queues.setdefault(address, [])
        return [True]

    @_apply.register
    def _unsubscribe(self, step: Unsubscribe):
        subscription = self.subscription(step.id)
        for message in subscription.unacknowledged:
            home = self.queues[message.place] if message.place.kind == "queue" else subscription.waiting
            home.append(replace(message, redelivered=True, was_in_refused_commit=False))
        subscription.unacknowledged, subscription.is_online = [], False
        if not subscription.request.durable:
            self.subscriptions.remove(subscription)
        return [True]

    @_apply.register
    def _remove_durable(self, step: RemoveDurable):
        if durable := self.durable(step.actor, step.name):
            self.subscriptions.remove(durable)
        return [durable is not None]

    @_apply.register
    def _settle(self, step: Settle):
        subscription, message = self.subscription(step.id), self.unacknowledged(step)
        subscription.unacknowledged.remove(message)
        is_kept = message.persistent and (message.place.kind == "queue" or subscription.request.durable)
        # A guest pays for its durable subscription, so it cannot turn that into the owner's dead letters.
        is_guests = subscription.request.durable and self.rights.is_shared(step.actor, "read", message.place)
        if step.command == "NACK" and is_kept and (not is_guests or self.rights.is_exempt(step.actor)):
            self._store(replace(message, place=self.rights.dead_letter_queue(message.place), redelivered=False))
        return [True]

    @_apply.register
    def _transaction(self, transaction: Transaction):
        for step in transaction.steps:
            if isinstance(step, Send):
                self._name_temporaries(step)
        accepted = [not isinstance(it, Send) or self.allows(it) for it in transaction.steps]
        if transaction.end == "COMMIT" and all(accepted):
            for step in transaction.steps:
                self._apply(step)
        elif transaction.end == "COMMIT":
            for step in [it for it in transaction.steps if isinstance(it, Settle)]:
                held, message = self.subscription(step.id).unacknowledged, self.unacknowledged(step)
                held[held.index(message)] = replace(message, was_in_refused_commit=True)
        return [True, *accepted, transaction.end == "ABORT" or all(accepted)]

    @_apply.register
    def _reconnect(self, step: Reconnect):
        for subscription in self.online:
            if subscription.request.actor == step.actor:
                self._unsubscribe(Unsubscribe(step.actor, subscription.request.id))
        self.temporaries = [it for it in self.temporaries if it.creator != step.actor]
        self.queues = {place: messages for place, messages in self.queues.items() if place.creator != step.actor}
        self.connections[step.actor] += 1
        return [True]

    @_apply.register
    def _connect_again(self, step: ConnectAgain):
        open_now = sum(it.tenant == step.actor.tenant for it in self.deployment.agents)
        return [open_now < (self.rights.limit(step.actor.tenant, "connections") or open_now + 1)]

    @_apply.register
    def _apply_policy(self, step: Apply):
        self.rights.policies[step.tenant] = step.policy
        for subscription in list(self.subscriptions):
            request = subscription.request
            if all(self.rights.may_read(request.actor, it) for it in request.to):
                continue
            if subscription.is_online:
                self._endings.append(Delivery.of_ending(request.actor))
                self._unsubscribe(Unsubscribe(request.actor, request.id))
            if request.durable:
                self.subscriptions.remove(subscription)
        return [True]

    @_apply.register
    def _suspend_and_resume(self, step: SuspendAndResume):
        agents = [it for it in self.deployment.agents if it.tenant == step.tenant]
        for agent in agents:
            self._reconnect(Reconnect(agent))
        return [False] * len(agents)

    def _show(self, reader, reply_to):
        """A bridge gets a temporary destination under its link name, which is of no use to this broker's clients."""
        if reply_to.creator and reader.is_bridge and self.deployment.enforces:
            is_carried = reply_to.creator.tenant in self.deployment.carried
            return reply_to if is_carried and reply_to in self.temporaries else NO_REPLY
        if reply_to.creator not in (None, reader):
            self.revealed.append(reply_to)
        return reply_to

    def _dispatch(self):
        deliveries = []
        for subscription in self.online:
            request, taken, subscription.waiting = subscription.request, subscription.waiting, []
            for messages in self.queues.values():
                taken += [it for it in messages if self._takes(request, it)]
                messages[:] = [it for it in messages if not self._takes(request, it)]
            if request.acknowledges:
                subscription.unacknowledged += taken
                copies = Counter(it.body for it in subscription.unacknowledged)
                subscription.held_twice |= {body for body, count in copies.items() if count > 1}
            for it in taken:
                where, reply_to = str(it.place), it.reply_to and str(self._show(request.actor, it.reply_to))
                deliveries.append(
                    Delivery(str(request.actor), request.id, it.body, where, it.sender, it.stamp, reply_to)
                )
        return deliveries
