//! What a bridge may subscribe to and send, and what becomes of a message that it may not deliver.

use super::{Action, Decision, Destination, Kind, LinkName, Place, Principal, Reason, TenantPolicy, properties};
use crate::{Error, ErrorKind, TenantSet};

/// The queue for messages that a bridge brought and may not deliver. Only superusers and local clients read it.
pub const QUARANTINE: &str = "ActiveMQ.Quarantine";
/// What replaces a `reply-to` that cannot cross a bridge, so that the reply is refused with that reason.
pub const NO_REPLY_ACROSS_BRIDGE: &str = "ActiveMQ.NoReplyAcrossBridge";
/// A bridge's `T.*.x` is expanded to one name for each tenant only if it carries at most this many tenants.
pub const MAX_NARROWED: usize = 256;
/// The most characters of a peer's text that one quarantine property repeats.
const MAX_NOTE: usize = 2048;

/// The two fields that a broker writes on every message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp<'a> {
    /// The value of [`properties::TENANT`].
    pub tenant: &'a str,
    /// The value of [`properties::SENDER`], if anyone vouches for the sender.
    pub sender: Option<&'a str>,
}

/// The facts that are recorded on a bridge's message when it goes to the [`QUARANTINE`] queue.
///
/// There it is persistent and never expires. It has no stamp and no `reply-to`, its sender is the bridge, its original
/// destination is where it was going, and it gains these [`properties`](Self::properties).
#[derive(Clone, Copy, Debug)]
pub struct Quarantined<'a> {
    /// Where it was going, as `queue://NAME` or `topic://NAME`.
    pub destination: &'a str,
    /// The stamp that it came with.
    pub claimed_tenant: Option<&'a str>,
    /// The identity of the peer that brought it.
    pub bridge: &'a str,
    /// Why it was refused.
    pub reason: &'a str,
}

impl Quarantined<'_> {
    /// The properties that tell the operator what happened.
    pub fn properties(&self) -> [(&'static str, String); 5] {
        let note = |text: &str| text.chars().take(MAX_NOTE).map(|c| if c.is_control() { ' ' } else { c }).collect();
        [
            (properties::QUARANTINE_DESTINATION, note(self.destination)),
            (properties::QUARANTINE_CLAIMED_TENANT, note(self.claimed_tenant.unwrap_or_default())),
            (properties::QUARANTINE_BRIDGE, note(self.bridge)),
            (properties::QUARANTINE_REASON, note(self.reason)),
            (properties::FAILURE_CAUSE, note(self.reason)),
        ]
    }

    /// The refusal of a message that would take the queue past [`quarantine_bytes`](super::Limits::quarantine_bytes).
    pub fn no_room(limit: u64) -> Error {
        ErrorKind::TooLarge.because(format!(
            "the message is not allowed here, and {QUARANTINE} is full at {limit} bytes; have a superuser read that queue"
        ))
    }
}

impl TenantPolicy {
    /// The names that a bridge may subscribe to in place of `demand`, which is not a composite. There is none if it may
    /// not read that name. `T.*.x` is expanded to one name for each tenant that the bridge carries, so that no other
    /// tenant's messages are forwarded to it. Any other name is returned as it is.
    pub fn narrow_demand(&self, bridge: &Principal, demand: Destination<'_>) -> Vec<String> {
        if !self.decide(bridge, Action::Read, demand).is_allowed() {
            return Vec::new();
        }
        match (demand.below_every_tenant(), bridge.carries()) {
            (Some(below), Some(TenantSet::Only(tenants))) if tenants.len() <= MAX_NARROWED => {
                tenants.iter().map(|tenant| format!("T.{tenant}.{below}")).collect()
            }
            _ => vec![demand.name.to_owned()],
        }
    }

    /// Decides a message that a bridge brings for a single destination: stamp, destination and the bridge's tenants
    /// must agree. A message with no stamp comes from a broker that does not stamp yet, and takes its destination's.
    /// Such a broker sends to no [`LinkName`].
    pub fn decide_import(&self, bridge: &Principal, destination: Destination<'_>, stamp: Option<&str>) -> Decision {
        if let Some(name) = LinkName::parse(destination.name).filter(|_| destination.kind == Kind::Temporary) {
            let decision = self.for_link_name(bridge, Action::Write, destination.name);
            let disagrees = decision.is_allowed() && stamp != Some(name.tenant());
            return if disagrees { Decision(Reason::StampMismatch) } else { decision };
        }
        let decision = self.decide(bridge, Action::Write, destination);
        let agrees = |stamp| {
            destination.members().all(|member| match self.owner(member.name) {
                Some(owner) => owner == stamp,
                None => {
                    stamp == self.settings.tenant_id.as_str() || bridge.carries().is_some_and(|it| it.contains(stamp))
                }
            })
        };
        if decision.is_allowed() && !stamp.is_none_or(agrees) { Decision(Reason::StampMismatch) } else { decision }
    }

    /// The stamp of a message that [`decide_import`](Self::decide_import) allowed, given the tenant and the sender that
    /// it claims. A broker that does not stamp does not check senders either, so its messages lose theirs.
    pub fn relayed_stamp<'a>(
        &'a self,
        bridge: &'a Principal,
        name: &'a str,
        claimed_tenant: Option<&'a str>,
        claimed_sender: Option<&'a str>,
    ) -> Stamp<'a> {
        match claimed_tenant {
            Some(tenant) => Stamp { tenant, sender: claimed_sender.filter(|it| properties::is_plain_value(it)) },
            None => Stamp { tenant: self.stamp(bridge, name), sender: None },
        }
    }

    pub(super) fn for_carried_tenant(&self, tenants: &TenantSet, tenant: &str) -> Reason {
        match tenants.contains(tenant) {
            true if self.bundle.is_removed(tenant) => Reason::Removed,
            true => Reason::Carried,
            false => Reason::NotCarried,
        }
    }

    pub(super) fn for_bridge(&self, tenants: &TenantSet, member: Destination<'_>) -> Reason {
        match self.place(member.name) {
            Place::Subtree { tenant, .. } | Place::Named(tenant) => self.for_carried_tenant(tenants, tenant),
            Place::FlatInbox { .. } | Place::Shared if *tenants != TenantSet::NONE => Reason::Shared,
            Place::Nowhere if member.is_wildcard() => Reason::Filtered,
            _ => Reason::NotCarried,
        }
    }
}
