"""The differences between the brokers that the test allows.

Each is known by words from its entry under "Differences from ActiveMQ" in docs/broker.md, which a test checks. A case
leaves out the steps that would show one, though never a step that the model refuses for reaching another tenant.
"""

from differential.steps import Send, Settle, Subscribe, Transaction, parts, queue, topic


def _subscribes(step, model):
    return isinstance(step, Subscribe) and model.allows(step)


def _reads_advisories(step, model):
    return _subscribes(step, model) and any(topic("ActiveMQ.Advisory.>").overlaps(it) for it in step.to)


def _mixes_queues_and_topics(step, model):
    return _subscribes(step, model) and len({it.kind for it in step.to}) > 1


def _nacks_in_a_transaction(step, model):
    return isinstance(step, Transaction) and any(isinstance(it, Settle) and it.command == "NACK" for it in step.steps)


def _uses_a_bad_name_unchecked(step, model):
    def is_bad(part):
        names = [*getattr(part, "to", ()), *filter(None, [getattr(part, "reply_to", None)])]
        return any(not it.is_well_formed or it.is_pattern and isinstance(part, Send) for it in names)

    return model.rights.is_exempt(step.actor) and any(map(is_bad, parts(step)))


def _oversized_targets(step, model):
    return [to for it in parts(step) if isinstance(it, Send) and it.oversized for to in it.to]


def _is_oversized_for_a_topic(step, model):
    return any(it.kind == "topic" for it in _oversized_targets(step, model))


def _is_oversized_in_a_transaction(step, model):
    return isinstance(step, Transaction) and _oversized_targets(step, model)


def _is_oversized_for_no_tenant(step, model):
    return any(model.rights.owner(it) is None for it in _oversized_targets(step, model))


def _makes_a_virtual_topics_queue_in_passing(step, model):
    def is_uncertain(address):
        return "Consumer" in address.segments and (address not in model.queues or address.segments[0] != "T")

    if isinstance(step, Transaction):
        return any(is_uncertain(to) for it in step.steps if isinstance(it, Send) and model.allows(it) for to in it.to)
    return _subscribes(step, model) and len(step.to) > 1 and any(map(is_uncertain, step.to))


def _reads_anothers_temporary_destination(step, model):
    return _subscribes(step, model) and any(it.creator not in (None, step.actor) for it in step.to)


def _is_a_bridges_durable_across_tenants(step, model):
    is_durable = _subscribes(step, model) and step.actor.is_bridge and step.durable and not step.acknowledges
    return is_durable and any(it.is_pattern and model.rights.owner(it) is None for it in step.to)


def _is_a_bridges_composite(step, model):
    return isinstance(step, Send) and step.actor.is_bridge and model.deployment.enforces and len(step.to) > 1


def _is_a_bridges_nack(step, model):
    return isinstance(step, Settle) and step.actor.is_bridge and step.command == "NACK"


def _reaches_a_queue_twice(step, model):
    def reaches_twice(to):
        feeds_a_member = any(model.rights.feeds(topic, queue) for topic in to for queue in to)
        return feeds_a_member or len(set(to)) < len(to) and to[0].kind == "topic"

    return any(isinstance(it, Send) and model.allows(it) and reaches_twice(it.to) for it in parts(step))


def _is_a_pattern_over_virtual_topics(step, model):
    def is_one(address):
        is_spelt_out = step.actor.is_bridge and address.name.startswith("T.*.Consumer.")
        return is_spelt_out or address.is_pattern and address.overlaps(queue("Consumer.*.VirtualTopic.>"))

    return _subscribes(step, model) and any(map(is_one, step.to))


def _settles_one_of_two_copies(step, model):
    return any(isinstance(it, Settle) and it.body in model.subscription(it.id).held_twice for it in parts(step))


def _settles_again_after_a_refused_commit(step, model):
    return any(isinstance(it, Settle) and model.unacknowledged(it).was_in_refused_commit for it in parts(step))


def _needs_the_plugin_while_it_stands_by(step, model):
    def needs_it(part):
        if isinstance(part, Send):
            is_virtual = any(
                it.kind == "topic" and it.name.startswith("T.") and ".VirtualTopic." in it.name for it in part.to
            )
            return is_virtual or len(part.to) > 1 or any(name.startswith("tenantry_") for name, _ in part.headers)
        if isinstance(part, Subscribe):
            return any(it.kind == "queue" and it.is_pattern for it in part.to)
        return isinstance(part, Settle) and part.command == "NACK"

    return not model.deployment.enforces and any(map(needs_it, parts(step)))


STEPS = {
    "there are no advisories": _reads_advisories,
    "A subscription may mix queues and topics": _mixes_queues_and_topics,
    "A NACK may be part of a transaction": _nacks_in_a_transaction,
    "A send to a wildcard": _uses_a_bad_name_unchecked,
    "A topic holds nothing": _is_oversized_for_a_topic,
    "counts a transaction's sends at the commit": _is_oversized_in_a_transaction,
    "share one set of limits": _is_oversized_for_no_tenant,
    "A virtual topic's queue is made by any subscription that names it": _makes_a_virtual_topics_queue_in_passing,
    "A superuser may read any temporary destination": _reads_anothers_temporary_destination,
    "A bridge's durable subscription must name one tenant": _is_a_bridges_durable_across_tenants,
    "A bridge sends to one destination at a time": _is_a_bridges_composite,
    "A bridge's NACK": _is_a_bridges_nack,
    "reaches one queue twice": _reaches_a_queue_twice,
    "A wildcard makes no queue": _is_a_pattern_over_virtual_topics,
    "Each copy of a message has its own id": _settles_one_of_two_copies,
    "After a refused commit": _settles_again_after_a_refused_commit,
    "In `audit` mode and with security off": _needs_the_plugin_while_it_stands_by,
}
HEADERS = {
    "is marked as redelivered": lambda name, headers: name == "redelivered" and "/topic/" in headers["destination"],
    "copies of a composite": lambda name, headers: name == "original-destination" and "," in headers[name],
    "`dlqDeliveryFailureCause`": lambda name, _: name in ("dlqDeliveryFailureCause", "originalExpiration"),
    "is rejected in a dead-letter queue": lambda name, headers: (
        name == "original-destination" and headers[name] == headers["destination"]
    ),
    "`originalMessageId`": lambda name, _: name == "originalMessageId",
}
LISTED = [*STEPS, *HEADERS]


def differs(step, model):
    return any(shows(step, model) for shows in STEPS.values())


def comparable(headers):
    """The headers on which the brokers must agree. Ids, times and the wording of reasons are each broker's own."""
    own = ("message-id", "ack", "timestamp", "tenantry_reason")
    kept = [name for name in headers if name not in own and not any(it(name, headers) for it in HEADERS.values())]
    return {name: "a temporary name" if "temp-" in headers[name] else headers[name] for name in kept}
