"""Plays cases on one real broker, and holds each step to the model's result.

Nothing here waits for a length of time. A request is over at its receipt, and a step is over when the deliveries that
the model gives it have come. Before a subscription ends, its connection sends itself a marker, which comes after any
delivery that should not have been made.
"""

from collections import Counter, defaultdict
from functools import singledispatchmethod

from differential.cases import FORGED
from differential.dialects import MARKER, Stomp
from differential.differences import comparable
from differential.model import Delivery
from differential.policy import MAX_BYTES
from differential.steps import (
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
)

from harness.clients import Refused


class Fault(Exception):
    """A broker did what the model forbids, or left out what it requires."""


class Player:
    """Agents speak `dialect`. The superuser and the bridge speak STOMP, so messages also change protocol."""

    def __init__(self, broker, deployment, site, dialect=Stomp, jvm=None):
        self._dialect, self._jvm = dialect, jvm
        self._broker, self._deployment, self._identity, self._region = broker, deployment, site.identity, site.region
        self._wires = {}
        self._actors = {str(actor): actor for actor in deployment.actors}
        self._begin_case()
        for actor in deployment.actors:
            self._connect(actor)

    def close(self):
        for wire in self._wires.values():
            wire.close()

    def _begin_case(self):
        # The headers of each delivery, for each step so far.
        self.transcript = []
        self._acks = defaultdict(list)
        self._reply_to, self._remote_names = {}, {}

    def play(self, case):
        self._begin_case()
        for step, result in case.script:
            self.transcript.append([])
            self._due, self._refusals = Counter(result.deliveries), []
            for actor in [it for it, wire in self._wires.items() if not wire.reports_endings]:
                del self._due[Delivery.of_ending(actor)]
            try:
                accepted = self._play(step)
                if accepted != result.accepted:
                    raise Fault(f"it accepted {accepted}, and the model {result.accepted} {self._refusals}")
                while +self._due:
                    self._receive(self._actors[next(self._due.elements()).reader])
            except (Refused, OSError) as error:
                raise Fault(f"a connection failed: {error!r:.300}") from error

    def _connect(self, actor):
        # Agents of different tenants give the same client id, where the broker is to keep them apart.
        client_id = actor.agent if self._deployment.enforces else f"{actor.tenant}-{actor.agent}"
        self._wires[actor] = self._dial(actor, client_id)
        self._wires[actor].listen_for_marker(self._marker_topic(actor))

    def _dial(self, actor, client_id=None):
        dialect = self._dialect if actor in self._deployment.agents else Stomp
        return dialect(self._broker, self._identity(actor), client_id, self._jvm)

    def _marker_topic(self, actor):
        return f"/topic/T.{self._deployment.carried[0]}.{MARKER}" if actor.is_bridge else f"/temp-topic/{MARKER}"

    def _pass_marker(self, actor):
        self._wires[actor].pass_marker()
        self._await_marker(actor)

    def _await_marker(self, actor):
        while self._receive(actor) != MARKER:
            pass

    def _receive(self, actor):
        """Checks the actor's next message, and returns the id of its subscription."""
        try:
            message = self._wires[actor].poll()
        except Refused as error:
            if self._due[Delivery.of_ending(actor)] < 1 or "DENY READ" not in str(error):
                raise
            self._due[Delivery.of_ending(actor)] -= 1
            return None
        if message is None:
            raise Fault(f"these never came: {list(self._due.elements())}")
        headers, body = message.headers, message.text.rstrip()
        if body != MARKER:
            self._check(actor, body, headers, message.lines)
        return headers["subscription"]

    def _check(self, actor, body, headers, lines):
        if (reply_to := headers.get("reply-to")) is not None:
            if reply_to.startswith("/remote-temp-") and body in self._reply_to:
                is_link_name = reply_to.split("/")[2].startswith("tenantry|")
                if is_link_name != (actor.is_bridge and self._deployment.enforces):
                    raise Fault(f"a link name is for bridges, and {actor} got {reply_to}")
                if not is_link_name:
                    self._remote_names[self._reply_to[body]] = reply_to
                reply_to = str(self._reply_to[body])
            headers["reply-to"] = reply_to if reply_to.startswith("/") else f"/queue/{reply_to}"
        place, stamps = self._model_name(headers["destination"]), ("JMSXUserID", "cresco_tenant", "reply-to")
        seen = [headers.get(name) for name in stamps]
        delivery = Delivery(str(actor), headers["subscription"], body, place, *seen)
        if self._due[delivery] < 1:
            raise Fault(f"the model forbids {delivery}; it awaits {list(self._due.elements())}")
        names = [line.partition(":")[0].strip() for line in lines]
        if len(set(names)) < len(names) or FORGED in headers.values():
            raise Fault(f"a sender's header passes for the broker's: {lines}")
        self._due[delivery] -= 1
        self._acks[delivery.subscription, body, place].append(headers.get("ack"))
        compared = comparable({**headers, "destination": place})
        self.transcript[-1].append((delivery.subscription, body, place, sorted(compared.items())))

    def _model_name(self, name):
        return next((str(address) for address, remote in self._remote_names.items() if remote == name), name)

    def _spell(self, actor, addresses, spelling):
        def spell(address):
            if address.creator:
                return str(address) if address.creator == actor else self._remote_names[address]
            return address.name if spelling == "bare" and address.kind == "queue" else str(address)

        text = ",".join(map(spell, addresses))
        if any(it.creator for it in addresses):
            return text
        return {"padded": f" {text} ", "options": f"{text}?a=T.globex.x"}.get(spelling, text)

    def _request(self, actor, command, headers, body=""):
        """Whether the broker accepts the frame."""
        try:
            self._wires[actor].request(command, headers, body)
        except Refused as refusal:
            self._refusals.append(str(refusal).partition("\n")[0])
            return False
        return True

    @singledispatchmethod
    def _play(self, step):
        raise NotImplementedError(step)

    @_play.register
    def _send(self, send: Send, **more):
        headers = {"destination": self._spell(send.actor, send.to, send.spelling), **dict(send.headers), **more}
        if send.persistent:
            headers["persistent"] = "true"
        if send.reply_to:
            self._reply_to[send.body] = send.reply_to
            headers["reply-to"] = self._spell(send.actor, [send.reply_to], "bare" if send.spelling == "bare" else "")
        return [self._request(send.actor, "SEND", headers, send.body.ljust(MAX_BYTES + 1 if send.oversized else 0))]

    @_play.register
    def _subscribe(self, step: Subscribe):
        headers = {
            "id": step.id,
            "destination": self._spell(step.actor, step.to, step.spelling),
            "selector": step.selector,
            "ack": step.acknowledges and "client-individual",
            "activemq.subscriptionName": step.durable,
        }
        headers = {name: value for name, value in headers.items() if value}
        is_simple = all(it.kind == "topic" for it in step.to) or len(step.to) == 1 and not step.to[0].is_pattern
        if is_simple or not isinstance(self._wires[step.actor], Stomp):
            return [self._request(step.actor, "SUBSCRIBE", headers)]
        # After a receipt for a subscription to several queues, ActiveMQ leaves their backlog until the next message.
        self._wires[step.actor].post("SUBSCRIBE", headers)
        try:
            self._pass_marker(step.actor)
        except Refused as refusal:
            self._refusals.append(str(refusal).partition("\n")[0])
            self._await_marker(step.actor)
            return [False]
        return [True]

    @_play.register
    def _unsubscribe(self, step: Unsubscribe):
        self._pass_marker(step.actor)
        return [self._request(step.actor, "UNSUBSCRIBE", {"id": step.id})]

    @_play.register
    def _remove_durable(self, step: RemoveDurable):
        return [self._request(step.actor, "UNSUBSCRIBE", {"id": "none", "activemq.subscriptionName": step.name})]

    @_play.register
    def _settle(self, step: Settle, **more):
        ack = self._acks[step.id, step.body, str(step.place)][0]
        accepted = self._request(step.actor, step.command, {"id": ack, **more})
        if not more:
            self._forget(step)
        return [accepted]

    def _forget(self, step):
        del self._acks[step.id, step.body, str(step.place)][0]

    @_play.register
    def _transaction(self, transaction: Transaction):
        actor, name = transaction.actor, {"transaction": "t"}
        accepted = [self._request(actor, "BEGIN", name)]
        for step in transaction.steps:
            accepted += self._play(step, **name)
        accepted.append(self._request(actor, transaction.end, name))
        if transaction.end == "COMMIT" and accepted[-1]:
            for step in transaction.steps:
                if isinstance(step, Settle):
                    self._forget(step)
        return accepted

    @_play.register
    def _reconnect(self, step: Reconnect):
        self._pass_marker(step.actor)
        self._wires[step.actor].disconnect()
        self._connect(step.actor)
        return [True]

    @_play.register
    def _connect_again(self, step: ConnectAgain):
        try:
            wire = self._dial(step.actor)
        except Refused as refusal:
            self._refusals.append(str(refusal))
            return [False]
        wire.disconnect()
        return [True]

    @_play.register
    def _apply(self, step: Apply):
        for actor in self._deployment.agents:
            self._pass_marker(actor)
        self._region.apply({step.tenant: step.policy.toml()})
        return [True]

    @_play.register
    def _suspend_and_resume(self, step: SuspendAndResume):
        agents, admitted = [it for it in self._deployment.agents if it.tenant == step.tenant], []
        for agent in agents:
            self._pass_marker(agent)
        self._region.tenant("suspend", step.tenant)
        for agent in agents:
            self._wires[agent].wait_closed()
            self._wires[agent].close()
            admitted += self._connect_again(ConnectAgain(agent))
        self._region.tenant("resume", step.tenant)
        for agent in agents:
            self._connect(agent)
        return admitted
