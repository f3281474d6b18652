"""Who may read and write each name, written from docs/policy.md. It shares no code with the brokers.

The model asks `may_read` again at each delivery and remembers no answer, so rights may change in the middle of a case.
"""

from differential.deployment import REGION, SHARED
from differential.steps import queue

NO_TENANT = ("*", ">", "ActiveMQ", "VirtualTopic", "Consumer")


class Rights:
    def __init__(self, deployment):
        self.deployment = deployment

    def is_exempt(self, actor):
        """Whether no rule and no limit applies to the actor."""
        return not self.deployment.enforces or actor.tenant == self.deployment.superuser_tenant

    def owner(self, address):
        """The tenant that owns a destination, or all that a pattern matches, or else None."""
        if address.creator:
            return address.creator.tenant
        first, *rest = address.segments
        if first == "T":
            return rest[0] if len(rest) > 1 and rest[0] not in NO_TENANT else None
        for name, tenant in self.deployment.legacy:
            if f"{address.name}.".startswith(f"{name}."):
                return tenant
        if self.deployment.flat_names and first not in NO_TENANT and not self._is_common(address):
            return first
        return None

    def _is_common(self, address):
        """Whether this is a shared destination or a flat inbox, which belong to no tenant."""
        return self.deployment.flat_names and (address.name == SHARED or address.name.startswith(f"{REGION}_"))

    def _inbox_agent(self, address):
        """The agent whose inbox this is, or None."""
        first = address.segments[0]
        if first == "T" and self._has_inboxes(address):
            first = address.segments[2]
        elif not self._is_common(address):
            return None
        return first.removeprefix(f"{REGION}_") if first.startswith(f"{REGION}_") else None

    def _has_inboxes(self, address):
        return address.kind == "queue" and address.segments[0] == "T" and self.owner(address) is not None

    def _reaches(self, actor, address):
        if address.creator:
            return address.creator.tenant == actor.tenant
        tenants = self.deployment.carried if actor.is_bridge else [actor.tenant]
        return address.is_well_formed and (self.owner(address) in tenants or self._is_common(address))

    def may_write(self, actor, address):
        return self.is_exempt(actor) or self._reaches(actor, address) and not address.is_pattern

    def may_read(self, actor, address):
        if self.is_exempt(actor):
            return True
        if address.creator:
            return address.creator == actor
        if actor.is_bridge:
            # A bridge may give a pattern that spans tenants, and then gets only what it may read.
            spans_tenants = address.is_well_formed and address.is_pattern and self.owner(address) is None
            return spans_tenants or self._reaches(actor, address)
        if not self._reaches(actor, address):
            return False
        drains_inboxes = self._has_inboxes(address) and address.segments[2] in ("*", ">")
        return not drains_inboxes and self._inbox_agent(address) in (None, actor.agent)

    def may_import(self, bridge, address, stamp):
        """Whether a bridge's message, which may have no stamp, is delivered rather than quarantined."""
        owner = self.owner(address)
        agrees = stamp == owner if owner else stamp in ("default", *self.deployment.carried)
        return self.may_write(bridge, address) and (stamp is None or agrees)

    def stamp(self, sender, address):
        return self.owner(address) or ("default" if sender.is_bridge else sender.tenant)

    def dead_letter_queue(self, address):
        if address.creator:
            return queue(f"T.{address.creator.tenant}.temporary.DLQ")
        if self.owner(address) is None and self._inbox_agent(address) is None:
            return queue("ActiveMQ.DLQ")
        return queue(address.name.removesuffix(".DLQ") + ".DLQ")

    def feeds(self, topic, consumer):
        """Whether a message to a virtual topic is copied to a queue. A copy never passes to another tenant."""
        prefix = f"T.{self.owner(topic)}." if topic.segments[0] == "T" else ""
        rest = topic.name.removeprefix(prefix)
        is_virtual = topic.kind == "topic" and not topic.creator and rest.startswith("VirtualTopic.")
        return (
            is_virtual
            and queue(f"{prefix}Consumer.*.{rest}").overlaps(consumer)
            and (self.owner(consumer) in (None, self.owner(topic)) or not self.deployment.enforces)
        )
