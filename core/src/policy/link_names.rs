//! Temporary destinations across bridges and uplinks.
//!
//! The name of a temporary destination says nothing of its tenant, and is unique on one broker only. So it crosses a
//! link under a *link name*, which also names its creator, and which no client can give to a destination of its own.
//! Each broker that learns of a link name keeps a *stand-in* of that name, and one link takes the stand-in's messages
//! towards the creator's broker.

use super::principal::Actor;
use super::{Action, Decision, Principal, Reason, TenantPolicy};
use crate::Identity;

/// What every link name starts with. Brokers of different releases exchange these names, so it cannot change.
pub const LINK_NAME_PREFIX: &str = "tenantry|";
/// For how many seconds a stand-in waits for a link to take its messages: after a request has named it, and after the
/// link that took them has broken.
pub const STAND_IN_SECONDS: u64 = 10;
/// The most stand-ins of one tenant on a broker that does not count them against the tenant's limit on destinations.
pub const MAX_STAND_INS: usize = 16_384;
/// The most bytes in the name of a temporary destination that crosses links.
const MAX_LOCAL_NAME: usize = 512;

/// A well-formed link name: `tenantry|<tenant>|<region>|<agent>|<name at the creator's broker>`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LinkName<'a> {
    creator: Identity,
    local: &'a str,
}

/// Whether a name means one destination, and the same one, in OpenWire and in STOMP.
fn can_cross(local: &str) -> bool {
    let is_plain = |c: char| !c.is_control() && !matches!(c, ',' | '?' | '*' | '>');
    (1..=MAX_LOCAL_NAME).contains(&local.len())
        && local.chars().all(is_plain)
        && !local.ends_with(char::is_whitespace)
        && !local.starts_with(LINK_NAME_PREFIX)
}

impl<'a> LinkName<'a> {
    /// Reads the name of a temporary destination, if it is a link name.
    pub fn parse(name: &'a str) -> Option<Self> {
        let rest = name.strip_prefix(LINK_NAME_PREFIX)?;
        let (end, _) = rest.match_indices('|').nth(2)?;
        let (creator, local) = (rest[..end].parse::<Identity>().ok()?, &rest[end + 1..]);
        (creator.tenant.is_ordinary() && can_cross(local)).then_some(Self { creator, local })
    }

    /// The link name of a temporary destination that `creator` made on this broker. A local client belongs to no
    /// tenant, so its temporary destinations have none.
    pub fn of(creator: &Principal, local: &str) -> Option<String> {
        let creator = creator.identity().filter(|it| it.tenant.is_ordinary() && can_cross(local))?;
        Some(format!("{LINK_NAME_PREFIX}{creator}|{local}"))
    }

    /// The agent that made the destination.
    pub fn creator(&self) -> &Identity {
        &self.creator
    }

    /// The tenant that the destination belongs to.
    pub fn tenant(&self) -> &str {
        self.creator.tenant.as_str()
    }

    /// The destination's name at its creator's broker.
    pub fn local(&self) -> &'a str {
        self.local
    }

    /// Whether this names the destination that `creator` has made on this broker under the name [`local`](Self::local).
    /// Another identity's destination of that name is a different one.
    pub fn is_made_by(&self, creator: &Principal) -> bool {
        creator.identity() == Some(&self.creator)
    }
}

impl TenantPolicy {
    /// Decides an operation on a temporary destination whose name starts with [`LINK_NAME_PREFIX`]. Its tenant's agents
    /// write there. A bridge that carries the tenant may also ask for its stand-in and read that, and the broker lets one
    /// such bridge do so at a time.
    pub(super) fn for_link_name(&self, who: &Principal, action: Action, name: &str) -> Decision {
        Decision(match (&who.actor, LinkName::parse(name)) {
            (Actor::Local, _) => Reason::Local,
            (Actor::Superuser(_), Some(_)) if action == Action::Write => Reason::Superuser,
            (Actor::Tenant(_), _) if who.holds_ticket() => Reason::NotForTickets,
            (Actor::Tenant(me), Some(name)) if action == Action::Write && me.tenant == name.creator.tenant => {
                Reason::OwnTemporary
            }
            (Actor::Bridge(_, tenants), Some(name)) if action != Action::Delete => {
                self.for_carried_tenant(tenants, name.tenant())
            }
            _ => Reason::ForeignTemporary,
        })
    }

    /// The name under which `bridge` may be told of the temporary destination `name`, if it carries its tenant.
    /// `creator` made that destination on this broker, and is not needed for a stand-in.
    pub fn name_across(&self, bridge: &Principal, name: &str, creator: Option<&Principal>) -> Option<String> {
        let name = if name.starts_with(LINK_NAME_PREFIX) { name.to_owned() } else { LinkName::of(creator?, name)? };
        (self.for_link_name(bridge, Action::Write, &name).reason() == Reason::Carried).then_some(name)
    }
}
