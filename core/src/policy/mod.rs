//! Tenant policy: who may do what to which destination.
//!
//! A broker [admits](TenantPolicy::admit) each connection once, [decides](TenantPolicy::decide) each operation, and
//! [rechecks](TenantPolicy::recheck) live connections when the bundle changes and as time passes. Whenever a wildcard
//! subscription meets an existing destination, the broker also decides [`Action::Read`] on that destination.
//!
//! When the [revision](TenantPolicy::revision) changes, the broker forgets the decisions that it remembers, and decides
//! every subscription again, [offline durable ones](TenantPolicy::decide_durable) included.

mod advisory;
mod bridges;
mod copies;
mod decision;
mod destination;
mod durable;
mod file;
mod inspection;
mod inspection_request;
mod legacy;
mod link_names;
mod pattern;
mod plain;
mod principal;
pub mod properties;
mod quota;
mod refusal;
mod renewals;
mod replies;
mod rights;
mod rules;
mod selector_names;
mod settings;
mod shared;
mod tickets;

use std::sync::Arc;

pub use advisory::AdvisorySubject;
pub use bridges::{MAX_NARROWED, NO_REPLY_ACROSS_BRIDGE, QUARANTINE, Quarantined, Stamp};
pub use copies::{COMMON_DEAD_LETTER_QUEUE, CopyKind};
pub use decision::{Action, Decision, Operation, Reason};
use destination::first_segment;
pub use destination::{Destination, Kind, MAX_DESTINATION};
pub use durable::Holder;
pub use file::{MAX_GROUPS, MAX_GUESTS, MAX_POLICY_FILE, MAX_RULES, MAX_SHARES, PolicyFile};
pub use inspection::Inspection;
pub use inspection_request::{ConnectionRow, InspectionRequest, Moved, QueueRow};
pub use link_names::{LINK_NAME_PREFIX, LinkName, MAX_STAND_INS, STAND_IN_SECONDS};
pub use pattern::Pattern;
pub use plain::Form;
use principal::Actor;
pub use principal::{Principal, Role};
pub use quota::{Limits, OverQuota, Quota};
pub use refusal::BrokerError;
pub use renewals::{Expiring, RenewalWatch};
pub use replies::{MAX_REPLY_GRANTS, REPLY_SECONDS, ReplyGrant, ReplyGrants, ReplyTo};
use rights::Client;
pub use rules::{Rights, Rules, Share, Subject};
pub use settings::{Mode, Settings};

use crate::bundle::Purge;
use crate::{Bundle, ErrorKind, Fingerprint, Result, Tenant, names};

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

/// The part of the namespace that a name belongs to, which says who owns it.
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

    /// A number that differs whenever rights, limits, suspensions or purges may differ.
    pub fn revision(&self) -> u64 {
        // The sum changes whenever either cursor does, because both only rise. The bundle's cursor is included because
        // rights also depend on the known regions and their scopes.
        self.bundle.cursor().wrapping_add(self.bundle.policies().cursor())
    }

    /// What a tenant may use: the limits in its policy, and the broker's settings for those that it leaves out.
    pub fn limits(&self, tenant: &str) -> Limits {
        let broker = self.settings.limits();
        self.rules(tenant).filter(|_| names::is_tenant(tenant)).map_or(broker, |rules| rules.over(broker))
    }

    /// The latest purge of each tenant that the broker's own region has ever purged. A broker carries out those whose
    /// number it has not stored yet, before it admits anyone under this policy.
    pub fn purges(&self) -> impl Iterator<Item = (&Tenant, Purge)> {
        self.bundle.purges()
    }

    /// Decides one operation. A composite needs every member. It allocates nothing, and its cost grows with the
    /// number of tenants by no more than their logarithm.
    ///
    /// A temporary destination is denied here, since its name says nothing: use
    /// [`decide_temporary`](Self::decide_temporary).
    pub fn decide(&self, who: &Principal, action: Action, destination: Destination<'_>) -> Decision {
        if who.role() == Role::Local {
            return Decision(Reason::Local);
        }
        Decision::for_each(destination, |member| match &who.actor {
            Actor::Tenant(identity) => self.for_agent(who.as_client(identity), action, destination, member),
            _ if destination.name.len() > MAX_DESTINATION => Reason::TooLong,
            Actor::Local => Reason::Local,
            Actor::Superuser(_) => Reason::Superuser,
            _ if member.kind == Kind::Temporary => Reason::TemporaryAcrossBridge,
            Actor::Bridge(_, tenants) => {
                self.by_form(None, action, member).unwrap_or_else(|| self.for_bridge(tenants, member))
            }
        })
    }

    /// What a broker would [decide](Self::decide), for a node that may hold only its own tenant's policy. Whatever
    /// rests on another tenant's groups, suspension or removal is denied there.
    pub fn predict(&self, who: &Principal, action: Action, destination: Destination<'_>) -> Decision {
        let decision = self.decide(who, action, destination);
        let hides = |tenant: &str| self.bundle.policies().hides(tenant);
        let has_hidden_owner = || destination.members().any(|member| self.owner(member.name).is_some_and(hides));
        let is_unknown = match &who.actor {
            Actor::Tenant(peer) | Actor::Superuser(peer) if hides(peer.tenant.as_str()) => {
                decision.is_allowed() || decision.reason() == Reason::UndefinedGroups || has_hidden_owner()
            }
            Actor::Bridge(..) => decision.is_allowed() && has_hidden_owner(),
            _ => false,
        };
        if is_unknown { Decision(Reason::PolicyHidden) } else { decision }
    }

    /// Decides one `member` of `destination` for an agent.
    fn for_agent(
        &self,
        me: Client<'_>,
        action: Action,
        destination: Destination<'_>,
        member: Destination<'_>,
    ) -> Reason {
        match member.kind {
            _ if destination.name.len() > MAX_DESTINATION => Reason::TooLong,
            Kind::Temporary => Reason::ForeignTemporary,
            _ => self.by_form(Some(me), action, member).unwrap_or_else(|| self.for_tenant(me, action, member).reason),
        }
    }

    /// Decides the cases that depend only on how a name is written: malformed names, advisory topics, the name that
    /// replaces a bridged `reply-to`, and wildcards that are not being read. `agent` is `None` for a bridge.
    fn by_form(&self, agent: Option<Client<'_>>, action: Action, member: Destination<'_>) -> Option<Reason> {
        Some(match member.name {
            _ if !member.is_well_formed() => Reason::Malformed,
            NO_REPLY_ACROSS_BRIDGE => Reason::TemporaryAcrossBridge,
            _ if advisory::is_advisory(member) => self.advisory_topic(agent, action, member),
            _ if member.is_wildcard() && action != Action::Read => Reason::WildcardWrite,
            _ => return None,
        })
    }

    /// Decides an operation on a temporary destination: its creator reads, and its creator's tenant writes.
    pub fn decide_temporary(&self, who: &Principal, action: Action, creator: Creator<'_>) -> Decision {
        Decision(match (&who.actor, creator) {
            (Actor::Local, _) => Reason::Local,
            (Actor::Superuser(_), _) => Reason::Superuser,
            (Actor::Bridge(..), _) => Reason::TemporaryAcrossBridge,
            (Actor::Tenant(_), Creator::ThisConnection) => Reason::OwnTemporary,
            // No right in a policy can limit this, so a ticket's holder writes to none but its own.
            (Actor::Tenant(_), Creator::Other(creator)) if who.holds_ticket() && !who.is_same_client(creator) => {
                Reason::NotForTickets
            }
            (Actor::Tenant(me), Creator::Other(creator))
                if action == Action::Write && creator.identity().is_some_and(|it| it.tenant == me.tenant) =>
            {
                Reason::OwnTemporary
            }
            (Actor::Tenant(_), _) => Reason::ForeignTemporary,
        })
    }

    /// Like [`decide_temporary`](Self::decide_temporary), on a broker that lets clients choose the name. Parts of ActiveMQ
    /// act on a name whatever its type, so it must look like neither the broker's nor another tenant's.
    ///
    /// A [`LinkName`] says itself who made the destination, so `creator` does not count for one.
    pub fn decide_named_temporary(
        &self,
        who: &Principal,
        action: Action,
        name: &str,
        creator: Creator<'_>,
    ) -> Decision {
        if name.starts_with(LINK_NAME_PREFIX) {
            return self.for_link_name(who, action, name);
        }
        let brokers = name.get(..9).is_some_and(|start| start.eq_ignore_ascii_case("ActiveMQ."));
        match &who.actor {
            Actor::Tenant(me) if brokers || self.owner(name).is_some_and(|owner| owner != me.tenant.as_str()) => {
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

    /// Whether the policy of `owner` shares anything with the tenant `guest`.
    pub fn shares_with(&self, owner: &str, guest: &str) -> bool {
        self.rules(owner).is_some_and(|rules| rules.guests().contains(guest))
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
        // An advisory topic may repeat a link name, in which an agent's name can hold a `_`.
        match first.split_once('_').filter(|_| !first.starts_with(LINK_NAME_PREFIX)) {
            Some((region, agent)) => Place::FlatInbox { region, agent },
            None if names::is_tenant(first) => Place::Named(first),
            None => Place::Nowhere,
        }
    }
}
