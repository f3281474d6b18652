//! The copies that a broker makes of a message under another name: for virtual topics, forwards and dead letters.
//!
//! The sender was checked against the name that it gave. Each copy is decided again by the place where it lands,
//! because that place decides who reads it.

use super::{Decision, Destination, Kind, Place, Reason, TenantPolicy};

/// The dead-letter queue of destinations that belong to no tenant. Only superusers and local clients read it.
pub const COMMON_DEAD_LETTER_QUEUE: &str = "ActiveMQ.DLQ";
/// What a destination's name gains to become that of its dead-letter queue.
pub(super) const DEAD_LETTER_SUFFIX: &str = ".DLQ";

/// Why a broker copies a message to another destination.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CopyKind {
    /// A virtual topic feeds a consumer queue. Any client can set that up, by using a name of the right form.
    VirtualTopic,
    /// The operator configured it, as a composite destination or a mirrored queue.
    Forward,
}

/// Splits `T.<tenant>.` from a name. A name outside `T.` has an empty prefix.
fn split_tenant_prefix(name: &str) -> (&str, &str) {
    let dot = name.strip_prefix("T.").and_then(|below| below.find('.'));
    name.split_at(dot.map_or(0, |dot| "T.".len() + dot + 1))
}

impl Destination<'_> {
    /// The pattern of the queues that this single destination feeds, if it is a virtual topic.
    ///
    /// `T.acme.VirtualTopic.x` feeds `T.acme.Consumer.*.VirtualTopic.x`, and `VirtualTopic.x` feeds
    /// `Consumer.*.VirtualTopic.x`. Each queue that matches must still pass [`TenantPolicy::decide_copy`].
    pub fn virtual_topic_queues(self) -> Option<String> {
        let (prefix, topic) = split_tenant_prefix(self.name);
        let is_virtual = self.kind == Kind::Topic && topic.starts_with("VirtualTopic.") && !self.is_wildcard();
        is_virtual.then(|| format!("{prefix}Consumer.*.{topic}"))
    }

    /// The name of the virtual topic that would feed this single destination, if it is a consumer queue.
    pub fn feeding_virtual_topic(self) -> Option<String> {
        let (prefix, queue) = split_tenant_prefix(self.name);
        let (_consumer, topic) = queue.strip_prefix("Consumer.")?.split_once('.')?;
        (self.kind == Kind::Queue && topic.starts_with("VirtualTopic.")).then(|| format!("{prefix}{topic}"))
    }

    /// Whether this single destination has the name of a dead-letter queue.
    pub fn is_dead_letter_queue(self) -> bool {
        self.kind == Kind::Queue && self.name.ends_with(DEAD_LETTER_SUFFIX)
    }
}

impl TenantPolicy {
    /// Decides whether a message that was sent to the single name `from` may be copied to the single name `to`.
    ///
    /// An allowed copy counts against the [owner](Self::owner) of `to`, and carries that owner's stamp. If `to` has no
    /// owner, the copy keeps its stamp.
    pub fn decide_copy(&self, from: &str, to: &str, kind: CopyKind) -> Decision {
        Decision(match (self.owner(from), self.owner(to)) {
            (Some(source), Some(target)) if source == target => Reason::CopyWithinTenant,
            (Some(_), Some(_)) => Reason::CopyToOtherTenant,
            _ if kind == CopyKind::Forward => Reason::Forward,
            _ if matches!(self.place(to), Place::Nowhere) => Reason::CopyForSuperusers,
            _ if matches!(self.place(from), Place::Shared) => Reason::Shared,
            _ => Reason::CopyToOtherTenant,
        })
    }

    /// The queue for the dead letters of a single name, if that name is a tenant's or an inbox. A name that is
    /// already a dead-letter queue's is returned as it is.
    pub fn dead_letter_queue(&self, name: &str) -> Option<String> {
        match self.place(name) {
            Place::Shared | Place::Nowhere => None,
            _ if name.ends_with(DEAD_LETTER_SUFFIX) => Some(name.to_owned()),
            _ => self.hand_back_queue(name),
        }
    }

    /// The queue for the dead letters of a tenant's temporary destinations, which outlives them.
    pub fn temporary_dead_letter_queue(&self, tenant: &str) -> Option<String> {
        self.tenant_dead_letter_queue(tenant, "temporary")
    }

    /// The queue for a tenant's dead letters on a broker that will make no further dead-letter queue for it.
    pub fn overflow_dead_letter_queue(&self, tenant: &str) -> Option<String> {
        self.tenant_dead_letter_queue(tenant, "overflow")
    }

    fn tenant_dead_letter_queue(&self, tenant: &str, name: &str) -> Option<String> {
        self.dead_letter_queue(&format!("T.{tenant}.{name}")).filter(|queue| self.owner(queue) == Some(tenant))
    }

    /// The dead-letter queue for a message that the broker at the other end of a bridge refused. It always differs from
    /// `name`, so that the bridge does not take the same message again: one from `x.DLQ` goes to `x.DLQ.DLQ`.
    pub fn hand_back_queue(&self, name: &str) -> Option<String> {
        let queue = format!("{name}{DEAD_LETTER_SUFFIX}");
        let is_private = |name| !matches!(self.place(name), Place::Shared | Place::Nowhere);
        (is_private(name) && is_private(&queue) && self.owner(&queue) == self.owner(name)).then_some(queue)
    }
}
