"""Who may read and write each name, written from docs/policy.md. It shares no code with the brokers.

The model asks `may_read` again at each delivery and remembers no answer, so rights may change in the middle of a case.
"""

from differential.deployment import REGION, SHARED
from differential.policy import Policy
from differential.steps import Address, queue, topic

NO_TENANT = ("*", ">", "ActiveMQ", "VirtualTopic", "Consumer")


class Rights:
    def __init__(self, deployment):
        self.deployment = deployment
        self.policies = dict(deployment.policies)

    def _policy(self, tenant):
        return self.policies.get(tenant, Policy())

    def limit(self, tenant, quota):
        return dict(self._policy(tenant).limits).get(quota) or getattr(self.deployment, f"max_{quota}")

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
        owner = self.owner(address)
        return address.kind == "queue" and address.segments[0] == "T" and owner and self._policy(owner).inboxes

    def may_write(self, actor, address):
        return self.is_exempt(actor) or not address.is_pattern and self._may(actor, "write", address)

    def may_read(self, actor, address):
        return self.is_exempt(actor) or self._may(actor, "read", address)

    def _may(self, actor, action, address):
        if address.creator:
            return address.creator == actor or action == "write" and address.creator.tenant == actor.tenant
        if not address.is_well_formed:
            return False
        owner = self.owner(address)
        if actor.is_bridge:
            # A bridge may give a pattern that spans tenants, and then gets only what it may read.
            return owner in self.deployment.carried or self._is_common(address) or address.is_pattern and not owner
        if owner != actor.tenant and not self._is_common(address):
            return self.is_shared(actor, action, address) and self._groups_allow(actor, action, address)
        if self._inbox_agent(address) == actor.agent:
            return True
        return (action == "write" or not self._may_be_inbox(address)) and self._groups_allow(actor, action, address)

    def _may_be_inbox(self, address):
        return self._inbox_agent(address) or self._has_inboxes(address) and address.segments[2] in ("*", ">")

    def is_shared(self, guest, action, address):
        """Whether another tenant's share gives the guest this right. Inboxes and dead letters are never shared."""
        owner = self.owner(address)
        if owner in (None, guest.tenant) or address.segments[0] != "T" or self._may_be_inbox(address):
            return False
        shares = [it for it in self._policy(owner).shares if {"*", guest.tenant} & set(it.to)]
        is_dead_letter_queue = address.kind == "queue" and address.name.endswith(".DLQ")
        return not is_dead_letter_queue and self._is_granted(shares, owner, guest, action, address)

    def _groups_allow(self, actor, action, address):
        groups = [it for it in self._policy(actor.tenant).groups if it.to[0] in (actor.groups or ["default"])]
        return not actor.groups and not groups or self._is_granted(groups, actor.tenant, actor, action, address)

    def _is_granted(self, grants, author, actor, action, address):
        owner = self.owner(address)
        if owner is None:
            return False
        prefix = f"T.{owner}."
        target = address._replace(name=address.name.removeprefix(prefix))
        source = queue(target.name.removesuffix(".DLQ"))
        feeding_topic = source.segments[2:] if queue("Consumer.*.VirtualTopic.*.>").covers(source) else None
        for text in [it for grant in grants for it in getattr(grant, action)]:
            _, kind, name = text.format(agent=actor.agent, region=REGION).split("/")
            right = Address(kind, name.removeprefix("T.*."))
            if not right.covers(target) or owner != author and not name.startswith("T.*."):
                continue
            if action == "write" or kind == "topic":
                return True
            # A wildcard reaches a copy only if the name that the message was sent to may be read too.
            if not name.endswith(".DLQ") and not right.covers(source):
                continue
            if not feeding_topic or "VirtualTopic" in right.segments:
                return True
            if self._is_granted(grants, author, actor, "read", topic(prefix + ".".join(feeding_topic))):
                return True
        return False

    def is_own_return_address(self, actor, address):
        """Whether this is the actor's own temporary destination, or its inbox in its tenant's subtree."""
        is_inbox = address.segments[0] == "T" and self._inbox_agent(address) == actor.agent
        return address.creator == actor or is_inbox and self.owner(address) == actor.tenant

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

    def feeds(self, source, consumer):
        """Whether a message to a virtual topic is copied to a queue. A copy never passes to another tenant."""
        prefix = f"T.{self.owner(source)}." if source.segments[0] == "T" else ""
        rest = source.name.removeprefix(prefix)
        is_virtual = source.kind == "topic" and not source.creator and rest.startswith("VirtualTopic.")
        return (
            is_virtual
            and queue(f"{prefix}Consumer.*.{rest}").overlaps(consumer)
            and (self.owner(consumer) in (None, self.owner(source)) or not self.deployment.enforces)
        )
