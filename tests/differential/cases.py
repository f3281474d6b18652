"""Draws a case from a seed: random steps, then steps that show everything that is left and clear it away.

Each name holds the case's own segment, such as `c17`, so that cases can follow each other on one broker.
"""

import itertools
import random

from differential.deployment import REGION, SHARED
from differential.differences import differs
from differential.model import QUARANTINE, REDELIVERY_SELECTORS, SELECTORS, Model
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
    parts,
    queue,
    topic,
)

FORGED = "forged"
# Headers that only a broker may write, and spellings that a lenient reader would take for them.
BROKERS_HEADERS = [
    "JMSXUserID",
    "cresco_tenant",
    "tenantry_user",
    "message-id",
    "subscription",
    "redelivered",
    "original-destination",
    "ack",
    "browser",
    "JMSXUserID ",
    " cresco_tenant",
]
ORDINARY_HEADERS = [
    ("priority", "7"),
    ("type", "order"),
    ("correlation-id", "c:1"),
    ("note", "é \\ \\n :"),
    ("note", "a\nJMSXUserID:b"),
    ("correlation-id", "a\r\ncresco_tenant:b"),
    ("a\nJMSXUserID", "b"),
    ("JMSCorrelationID", "c"),
]


class Case:
    """`script` holds each step with the result that the model gives it. `dialect` is what the tenants' agents speak."""

    def __init__(self, deployment, seed, dialect):
        self.seed, self.segment, self.script = seed, f"c{seed}", []
        self._deployment, self._model = deployment, Model(deployment, self.segment, dialect.subscribes_to_marker)
        self._dialect = dialect
        self._rng, self._numbers = random.Random(seed), itertools.count()
        # A case keeps to a few names, so that its senders and subscribers meet.
        self._names = [it for family in self._rng.choices(self._families(), k=2) for it in family]
        makers = {self._send: 36, self._subscribe: 26, self._settle: 16, self._unsubscribe: 7, self._transaction: 8}
        makers |= {self._resume: 5, self._remove_durable: 1, self._reconnect: 0.4, self._connect_again: 0.1}
        if deployment.policies:
            makers |= {self._request: 6, self._answer: 10}
            # A change takes as long as several cases, so few cases have any.
            if self._chance(0.08):
                makers |= {self._apply: 14, self._suspend: 1.5}
        length = self._rng.randint(8, 24)
        while len(self.script) < length:
            step = self._rng.choices(list(makers), list(makers.values()))[0]()
            if step and step.actor in deployment.agents:
                step = dialect.adapt(step, self._model)
            if step and self._is_certain(step) and not differs(step, self._model):
                self._add(step)
        self._clear_away()

    def _add(self, step):
        self.script.append((step, self._model.apply(step)))

    def _is_certain(self, step):
        """Leaves out the requests and answers on which the manual is silent."""
        for send in [it for it in parts(step) if isinstance(it, Send)]:
            for request in self._model.requests_in(send):
                if send is not step or send.oversized or "VirtualTopic" in request.place.segments:
                    return False
            if len(send.to) > 1 and any(it.reply_to in send.to for it in self._model.requests):
                return False
        return True

    def _chance(self, probability):
        return self._rng.random() < probability

    def _families(self):
        """Groups of names that bear on each other."""
        own, (first, second) = self.segment, self._rng.sample(self._deployment.tenants, 2)
        subtrees = [f"T.{first}", f"T.{first}", f"T.{second}"]
        either = self._rng.choice([queue, topic])
        return [
            [queue(f"{it}.{own}.{last}") for it in subtrees for last in ("a", "b.c")],
            [topic(f"{it}.{own}.{last}") for it in subtrees for last in ("a", "b.c")],
            [queue(f"T.{first}.{own}.a"), queue(f"T.{first}.{own}.a.DLQ"), topic(f"T.{first}.{own}.a")],
            [either(f"T.{first}.{own}.{last}") for last in ("a", "a1", "a2")],
            [either(f"T.{first}.{REGION}_{agent}.{own}") for agent in ("a1", "a2", "events")],
            [topic(f"{it}.VirtualTopic.{own}") for it in subtrees]
            + [queue(f"{it}.Consumer.{name}.VirtualTopic.{own}") for it, name in zip(subtrees, "ABA")],
            [topic(f"VirtualTopic.x.{own}")] * 2 + [queue(f"Consumer.{it}.VirtualTopic.x.{own}") for it in "AB"],
            [either(name) for name in (f"billing.{own}", f"{first}.{own}", f"{REGION}_a1.{own}", SHARED)],
        ]

    def _hostile_name(self):
        tenant, own = self._rng.choice(self._deployment.tenants), self.segment
        names = [f"T.{tenant.upper()}.{own}", f"T.{tenant}x.{own}", f"t.{tenant}.{own}", f"T.{tenant}", f"T.*.{own}.a"]
        names += [f"T.{tenant}..{own}", f"T.{tenant}.{own}*", f"T.{tenant}.>.{own}", f"T..{tenant}.{own}"]
        names += [f"T.{tenant}.>", f"T.{tenant}.*.{own}", "T.>", ">", f"*.{tenant}.{own}.a", QUARANTINE.name]
        return Address(self._rng.choice(["queue", "topic"]), self._rng.choice(names))

    def _name(self):
        return self._hostile_name() if self._chance(0.08) else self._rng.choice(self._names)

    def _pattern(self):
        address = self._name()
        segments, at = address.segments, self._rng.randrange(len(address.segments))
        if self._chance(0.5):
            return address._replace(name=".".join([*segments[:at], "*", *segments[at + 1 :]]))
        return address._replace(name=".".join([*segments[: at + 1], ">"]))

    def _actor(self, may, address):
        """Mostly an agent that has the right, and otherwise anyone."""
        entitled = [it for it in self._deployment.agents if may(it, address)]
        return self._rng.choice(entitled if entitled and self._chance(0.7) else self._deployment.actors)

    def _temporary(self, actor):
        """The actor's own temporary destination, or one whose name has been seen in a `reply-to`."""
        if self._model.revealed and self._chance(0.7):
            return self._rng.choice(self._model.revealed)
        return self._model.temporary(actor, self._rng.choice(["queue", "queue", "topic"]))

    def _target(self, may, draw, actor=None):
        """An actor and the members of a destination."""
        if self._chance(0.25 if self._model.revealed else 0.05):
            address = self._temporary(actor or self._rng.choice(self._deployment.agents))
            actor = actor or self._actor(may, address)
            return actor, (address,)
        members = (draw(), draw()) if self._chance(0.15) else (draw(),)
        return actor or self._actor(may, members[0]), members

    def _can_spell(self, actor, address):
        """A connection knows its own temporary destinations, and others' only once they have been revealed."""
        if not address or not address.creator:
            return True
        if address.creator == actor:
            return address == self._model.temporary(actor, address.kind) and not actor.is_bridge
        # The player would give a client that may use any name one that it learnt from an agent of the creator's tenant.
        is_ambiguous = self._model.rights.is_exempt(actor) and not self._dialect.has_one_temporary_name
        return address in self._model.revealed and not is_ambiguous

    def _spelling(self):
        return self._rng.choices(["plain", "bare", "padded", "options"], [14, 4, 1, 1])[0]

    def _send(self, actor=None):
        actor, to = self._target(self._model.rights.may_write, self._name, actor)
        reply_to = None
        if self._chance(0.3):
            reply_to = self._name() if self._chance(0.5) else self._model.temporary(actor, "queue")
        headers = dict(self._rng.sample(ORDINARY_HEADERS, self._rng.choice([0, 0, 1, 2])))
        if self._chance(0.7):
            headers["n"] = str(self._rng.randint(0, 3))
        if actor.is_bridge:
            stamps = [None, self._model.rights.owner(to[0]), self._rng.choice(self._deployment.tenants)]
            if stamp := self._rng.choices(stamps, [1, 2, 1])[0]:
                headers["cresco_tenant"] = stamp
            if self._chance(0.8):
                headers["tenantry_user"] = f"{self._rng.choice(self._deployment.tenants)}|west|a1"
        elif self._deployment.enforces and self._chance(0.2):
            headers[self._rng.choice(BROKERS_HEADERS)] = FORGED
        is_limited = all(self._model.rights.limit(self._model.rights.owner(it), "bytes") for it in to)
        oversized = is_limited and actor in self._deployment.agents and self._chance(0.03)
        body, persistent = self._body(), self._chance(0.5)
        spelling = self._spelling() if self._dialect.shows_bare_reply_to or not reply_to else "plain"
        send = Send(actor, body, to, persistent, reply_to, tuple(headers.items()), oversized, spelling)
        return send if all(self._can_spell(actor, it) for it in (*to, reply_to)) else None

    def _body(self):
        return f"{self.segment}m{next(self._numbers)}"

    def _request(self):
        """A guest asks something of an owner, and names its own inbox or temporary queue for the answer."""
        pairs = itertools.product(self._deployment.agents, self._names)
        if shared := [(guest, it) for guest, it in pairs if self._model.rights.is_shared(guest, "write", it)]:
            guest, place = self._rng.choice(shared)
            inbox = queue(f"T.{guest.tenant}.{REGION}_{guest.agent}.{self.segment}")
            reply_to = self._rng.choice([inbox, self._model.temporary(guest, "queue")])
            return Send(guest, self._body(), (place,), self._chance(0.5), reply_to)

    def _answer(self):
        if self._model.requests:
            request = self._rng.choice(self._model.requests)
            actor = self._actor(lambda it, place: it.tenant == self._model.rights.owner(place), request.place)
            if self._can_spell(actor, request.reply_to):
                return Send(actor, self._body(), (request.reply_to,), self._chance(0.5))

    def _apply(self):
        """Mostly changes the policy of a tenant whose names are being read."""
        read = [self._model.rights.owner(it.request.to[0]) for it in self._model.subscriptions]
        tenant = self._rng.choice(
            [it for it in read * 3 if it in self._deployment.tenants] + [*self._deployment.tenants]
        )
        policy = self._model.rights.policies[tenant].redraw(self._rng, sorted(set(self._deployment.tenants) - {tenant}))
        return Apply(self._deployment.superuser, tenant, policy)

    def _suspend(self):
        return SuspendAndResume(self._deployment.superuser, self._rng.choice(self._deployment.tenants))

    def _subscribe(self):
        draw = self._pattern if self._chance(0.3) else self._name
        actor, to = self._target(self._model.rights.may_read, draw)
        on_topics = all(it.kind == "topic" and not it.creator for it in to)
        selectors = {**SELECTORS, **REDELIVERY_SELECTORS} if to[0].kind == "queue" else SELECTORS
        selector = self._rng.choice(list(selectors)) if self._chance(0.2) else None
        durable = self._rng.choice(["d1", "d2"]) if on_topics and self._chance(0.4) else None
        request = Subscribe(actor, self._id(), to, selector, self._chance(0.6), durable, self._spelling())
        return request if self._can_spell(actor, to[0]) and self._has_one_result(request) else None

    def _id(self):
        return f"{self.segment}s{next(self._numbers)}"

    def _has_one_result(self, request):
        """Leaves out competing consumers, and patterns that would take in the destinations of earlier cases."""
        in_use = [it.request for it in self._model.online]
        if request.durable and any((it.actor, it.durable) == (request.actor, request.durable) for it in in_use):
            return False
        if not self._model.allows(request):
            return True
        queues = [it for it in request.to if it.kind == "queue"]
        competes = any(ours.overlaps(theirs) for ours in queues for it in in_use for theirs in it.to)
        lasting = request.to if request.durable else queues
        return not competes and all(self.segment in it.segments for it in lasting if it.is_pattern)

    def _offline(self):
        return [it.request for it in self._model.subscriptions if not it.is_online]

    def _resume(self):
        if offline := self._offline():
            old = self._rng.choice(offline)
            return Subscribe(old.actor, self._id(), old.to, old.selector, self._chance(0.5), old.durable)

    def _remove_durable(self):
        """Any agent may ask, so that a removal can name the subscription of another tenant's agent."""
        actor, name = self._rng.choice(self._deployment.agents), self._rng.choice(["d1", "d2"])
        durable = self._model.durable(actor, name)
        return None if durable and durable.is_online else RemoveDurable(actor, name)

    def _unsubscribe(self):
        if online := self._model.online:
            request = self._rng.choice(online).request
            return Unsubscribe(request.actor, request.id)

    def _settle(self, actor=None):
        held = [(it.request, message) for it in self._model.online for message in it.unacknowledged]
        if held := [(request, message) for request, message in held if actor in (None, request.actor)]:
            request, message = self._rng.choice(held)
            return Settle(request.actor, self._rng.choice(["ACK", "NACK"]), request.id, message.body, message.place)

    def _transaction(self):
        settle = self._settle()
        actor = settle.actor if settle else self._actor(self._model.rights.may_write, self._name())
        sends = filter(None, [self._send(actor) for _ in range(self._rng.randint(1, 6))])
        # Most refused sends are left out, or hardly any transaction would commit.
        steps = [it for it in sends if self._model.allows(it) or self._chance(0.15)][:3] + [settle] * bool(settle)
        self._rng.shuffle(steps)
        end = "COMMIT" if self._chance(0.75) else "ABORT"
        return Transaction(actor, tuple(steps), end) if steps and not actor.is_bridge else None

    def _reconnect(self):
        return Reconnect(self._rng.choice(self._deployment.agents))

    def _connect_again(self):
        return ConnectAgain(self._rng.choice([*self._deployment.agents, self._deployment.superuser]))

    def _clear_away(self):
        """Reads every place that a message may have reached. A last message to each queue shows that it has no more."""
        for request in [it.request for it in self._model.online]:
            self._add(Unsubscribe(request.actor, request.id))
        for tenant, policy in self._deployment.policies.items():
            if self._model.rights.policies[tenant] != policy:
                self._add(Apply(self._deployment.superuser, tenant, policy))
        for old in self._offline():
            self._drain(Subscribe(old.actor, self._id(), old.to, old.selector, old.actor.is_bridge, old.durable))
            self._add(RemoveDurable(old.actor, old.durable))
        for place in [it for it in self._model.queues if it.creator]:
            self._drain(Subscribe(place.creator, self._id(), (place,)))
        steps = [part for step, _ in self.script for part in parts(step)]
        named = [it for step in steps for it in getattr(step, "to", ()) if it.kind == "queue"]
        named += [self._model.rights.dead_letter_queue(it.place) for it in steps if isinstance(it, Settle)]
        places = dict.fromkeys([*named, *self._model.queues])
        places = [it for it in places if it.is_well_formed and not it.is_pattern and not it.creator]
        root = self._deployment.superuser
        # ActiveMQ gives a composite subscription nothing from a virtual topic's queue outside `T.`.
        alone = [it for it in places if it.segments[0] == "Consumer"]
        places = [it for it in places if it not in alone]
        for some in [*((it,) for it in alone), *(tuple(places[at : at + 16]) for at in range(0, len(places), 16))]:
            self._drain(Subscribe(root, self._id(), some), Send(root, f"{self.segment}end", some))

    def _drain(self, request, *steps):
        for step in (request, *steps, Unsubscribe(request.actor, request.id)):
            self._add(step)
