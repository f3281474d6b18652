//! Tenant policy: who may do what to which destination.
//!
//! A broker [admits](TenantPolicy::admit) each connection once, [decides](TenantPolicy::decide) each operation, and
//! [rechecks](TenantPolicy::recheck) live connections when the bundle changes and as time passes. Whenever a wildcard
//! subscription meets an existing destination, the broker also decides [`Action::Read`] on that destination.

mod advisory;
mod bridges;
mod copies;
mod decision;
mod destination;
mod legacy;
mod principal;
pub mod properties;
mod quota;
mod settings;

use std::sync::Arc;

pub use advisory::AdvisorySubject;
pub use bridges::{NO_REPLY_ACROSS_BRIDGE, QUARANTINE, Quarantined, Stamp};
pub use copies::{COMMON_DEAD_LETTER_QUEUE, CopyKind};
pub use decision::{Action, Decision, Operation, Reason};
use destination::first_segment;
pub use destination::{Destination, Kind, MAX_DESTINATION};
use principal::Standing;
pub use principal::{Principal, Role};
pub use quota::{Limits, OverQuota, Quota};
pub use settings::{Mode, Settings};

use crate::{Bundle, ErrorKind, Fingerprint, Identity, Result, Tenant, names};

/// The message property that names the tenant of a message's destination.
pub const TENANT_PROPERTY: &str = properties::TENANT;

/// The rules of one broker, under one bundle. Making one is cheap: make another when the bundle changes.
#[derive(Clone, Debug)]
pub struct TenantPolicy {
    settings: Arc<Settings>,
    bundle: Arc<Bundle>,
}

/// Who made a temporary destination, as seen from the connection that asks.
#[derive(Clone, Copy, Debug)]
pub enum Creator<'a> {
    /// The asking connection itself.
    ThisConnection,
    /// Another connection.
    Other(&'a Principal),
    /// Nobody that the broker knows.
    Unknown,
}

/// Where a single name lies.
enum Place<'a> {
    /// `T.<tenant>.<below>`.
    Subtree {
        tenant: &'a str,
        below: &'a str,
    },
    /// A name that `legacy_destinations` gives to a tenant, or a flat `<tenant>.…`.
    Named(&'a str),
    /// A flat `<region>_<agent>`, or below it.
    FlatInbox {
        region: &'a str,
        agent: &'a str,
    },
    Shared,
    Nowhere,
}

impl TenantPolicy {
    /// The policy of a broker with these settings, in the bundle's own region.
    pub fn new(settings: Arc<Settings>, bundle: Arc<Bundle>) -> Self {
        Self { settings, bundle }
    }

    /// The policy of a broker that has no identity directory: it trusts no region's CA, and learns the names of
    /// regions from `broker_regions`.
    pub fn without_bundle(settings: Arc<Settings>) -> Result<Self> {
        let own = settings.regions.first().filter(|_| !settings.regional_ca).ok_or_else(|| {
            ErrorKind::InvalidArgument.because(
                "give an identity directory; or, to keep an existing PKI, set security_regional_ca=false and list \
                 the regions in broker_regions, the broker's own first",
            )
        })?;
        Ok(Self { bundle: Bundle::new(own.clone(), Fingerprint([0; 32])).into(), settings })
    }

    /// The settings.
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// The bundle.
    pub fn bundle(&self) -> &Arc<Bundle> {
        &self.bundle
    }

    /// Decides one operation. A composite needs every member. It allocates nothing, and only a bridge's
    /// cost grows with the number of tenants, by their logarithm.
    ///
    /// A temporary destination is denied here, since its name says nothing: use
    /// [`decide_temporary`](Self::decide_temporary).
    pub fn decide(&self, who: &Principal, action: Action, destination: Destination<'_>) -> Decision {
        let decide = |member: Destination<'_>| {
            Decision(match &who.standing {
                Standing::Local => Reason::Local,
                _ if destination.name.len() > MAX_DESTINATION => Reason::TooLong,
                Standing::Superuser(_) => Reason::Superuser,
                _ if member.kind == Kind::Temporary => self.decide_temporary(who, action, Creator::Unknown).0,
                _ if !member.is_well_formed() => Reason::Malformed,
                _ if member.name == NO_REPLY_ACROSS_BRIDGE => Reason::TemporaryAcrossBridge,
                _ if advisory::is_advisory(member) => self.advisory_topic(who, action, member),
                _ if member.is_wildcard() && action != Action::Read => Reason::WildcardWrite,
                Standing::Tenant(identity) => self.for_tenant(identity, action, member),
                Standing::Bridge(_, tenants) => self.for_bridge(tenants, member),
            })
        };
        let mut decision = Decision(if who.role() == Role::Local { Reason::Local } else { Reason::Malformed });
        for member in destination.members() {
            decision = decide(member);
            if !decision.is_allowed() {
                break;
            }
        }
        decision
    }

    /// Decides an operation on a temporary destination: its creator reads, and its creator's tenant writes.
    pub fn decide_temporary(&self, who: &Principal, action: Action, creator: Creator<'_>) -> Decision {
        Decision(match (&who.standing, creator) {
            (Standing::Local, _) => Reason::Local,
            (Standing::Superuser(_), _) => Reason::Superuser,
            (Standing::Bridge(..), _) => Reason::TemporaryAcrossBridge,
            (Standing::Tenant(_), Creator::ThisConnection) => Reason::OwnTemporary,
            (Standing::Tenant(me), Creator::Other(creator))
                if action == Action::Write && creator.identity().is_some_and(|it| it.tenant == me.tenant) =>
            {
                Reason::OwnTemporary
            }
            (Standing::Tenant(_), _) => Reason::ForeignTemporary,
        })
    }

    /// Like [`decide_temporary`](Self::decide_temporary), on a broker that lets clients choose the name. Parts of ActiveMQ
    /// act on a name whatever its type, so it must look like neither the broker's nor another tenant's.
    pub fn decide_named_temporary(
        &self,
        who: &Principal,
        action: Action,
        name: &str,
        creator: Creator<'_>,
    ) -> Decision {
        let brokers = name.get(..9).is_some_and(|start| start.eq_ignore_ascii_case("ActiveMQ."));
        match &who.standing {
            Standing::Tenant(me) if brokers || self.owner(name).is_some_and(|owner| owner != me.tenant.as_str()) => {
                Decision(Reason::OutsideSubtree)
            }
            _ => self.decide_temporary(who, action, creator),
        }
    }

    /// Decides an operation that names no destination.
    pub fn decide_operation(&self, who: &Principal, operation: Operation) -> Decision {
        Decision(match (who.role(), operation) {
            (Role::Local, _) => Reason::Local,
            (Role::Bridge, Operation::ActAsBroker | Operation::UseForeignId) => Reason::Relay,
            (_, Operation::ActAsBroker) => Reason::NotABroker,
            (_, Operation::UseForeignId) => Reason::ForeignId,
            (Role::Superuser, Operation::Xa | Operation::ScheduleRepeats) => Reason::Superuser,
            (Role::Tenant | Role::Bridge, Operation::Xa) => Reason::Xa,
            (Role::Tenant | Role::Bridge, Operation::ScheduleRepeats) => Reason::Repeats,
        })
    }

    /// The tenant that a single name belongs to, if any does.
    pub fn owner<'a>(&'a self, name: &'a str) -> Option<&'a str> {
        match self.place(name) {
            Place::Subtree { tenant, .. } | Place::Named(tenant) => Some(tenant),
            Place::FlatInbox { .. } | Place::Shared | Place::Nowhere => None,
        }
    }

    /// The value of [`TENANT_PROPERTY`] for a message to a single name: its owner, or else the sender's tenant.
    pub fn stamp<'a>(&'a self, sender: &'a Principal, name: &'a str) -> &'a str {
        let own = sender.identity().map(|identity| &identity.tenant).filter(|tenant| tenant.is_ordinary());
        self.owner(name).unwrap_or_else(|| own.unwrap_or(&self.settings.tenant_id).as_str())
    }

    fn place<'a>(&'a self, name: &'a str) -> Place<'a> {
        let (first, rest) = first_segment(name);
        if first == "T" {
            return match rest.map(first_segment) {
                Some((tenant, Some(below))) if names::is_tenant(tenant) => Place::Subtree { tenant, below },
                _ => Place::Nowhere,
            };
        }
        if let Some(tenant) = self.settings.legacy.owner(name).map(Tenant::as_str) {
            return Place::Named(tenant);
        }
        if self.settings.tenant_namespacing {
            return Place::Nowhere;
        }
        if self.settings.shared_destinations.contains(name) {
            return Place::Shared;
        }
        match first.split_once('_') {
            Some((region, agent)) => Place::FlatInbox { region, agent },
            None if names::is_tenant(first) => Place::Named(first),
            None => Place::Nowhere,
        }
    }

    fn for_tenant(&self, me: &Identity, action: Action, member: Destination<'_>) -> Reason {
        let inbox = |region: &str, agent: &str| match action {
            _ if region == me.region.as_str() && agent == me.agent.as_str() => Reason::OwnInbox,
            Action::Write | Action::Create => Reason::WriteToInbox,
            Action::Read | Action::Delete => Reason::PeerInbox,
        };
        match self.place(member.name) {
            Place::Subtree { tenant, below } if tenant == me.tenant.as_str() => {
                let (first, _) = first_segment(below);
                match first.split_once('_') {
                    _ if member.kind == Kind::Topic => Reason::OwnSubtree,
                    _ if first == "*" || first == ">" => Reason::DrainsInboxes,
                    Some((region, agent)) if self.is_known(region, me) => inbox(region, agent),
                    _ => Reason::OwnSubtree,
                }
            }
            Place::Named(tenant) if tenant == me.tenant.as_str() => Reason::OwnName,
            Place::FlatInbox { region, agent } if region == me.region.as_str() => inbox(region, agent),
            Place::Shared => Reason::Shared,
            _ => Reason::OutsideSubtree,
        }
    }

    fn is_known(&self, region: &str, me: &Identity) -> bool {
        let mut named = [self.bundle.region(), &me.region].into_iter().chain(&self.settings.regions);
        self.bundle.get(region).is_some() || named.any(|known| known.as_str() == region)
    }
}
