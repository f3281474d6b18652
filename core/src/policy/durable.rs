//! Durable subscriptions, which collect messages while their client is away and so are judged without it.

use std::fmt;
use std::str::FromStr;

use super::principal::Actor;
use super::rights::Client;
use super::{Action, Decision, Destination, Principal, Reason, TenantPolicy};
use crate::text::{Quoted, serde_as_text};
use crate::ticket::TicketHolder;
use crate::{Error, ErrorKind, Groups, Identity, Result, Tenant};

/// Who made a durable subscription, in a form that a broker stores with it. It proves nothing: it can only keep a
/// subscription collecting, and whoever resumes that subscription is judged by its own certificate.
///
/// It prints and parses as one line of ASCII: `1 agent acme|east|a1 billing,sensors`, `1 tenant acme` or `1 local`.
/// That of a ticket's holder is `1 ticket acme|east|web alice backend;viewers`, with the signer's groups and then the
/// ticket's.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Holder(Made);

#[derive(Clone, Debug, PartialEq, Eq)]
enum Made {
    ByAgent(Identity, Groups),
    ByTicket(Identity, Groups, TicketHolder),
    ByTenant(Tenant),
    Locally,
}

impl Holder {
    /// The holder of a subscription that was stored with only its tenant. It counts as an agent with no group. Its
    /// region and name are unknown, so `{agent}` and `{region}` in a pattern match any text.
    pub fn of_tenant(tenant: Tenant) -> Self {
        Self(Made::ByTenant(tenant))
    }

    /// The holder's tenant, unless it is a bridge or a local client.
    pub fn tenant(&self) -> Option<&Tenant> {
        match &self.0 {
            Made::ByAgent(Identity { tenant, .. }, _)
            | Made::ByTicket(Identity { tenant, .. }, ..)
            | Made::ByTenant(tenant) => tenant.is_ordinary().then_some(tenant),
            Made::Locally => None,
        }
    }
}

impl From<&Principal> for Holder {
    fn from(who: &Principal) -> Self {
        Self(match (who.identity(), who.ticket_holder()) {
            (Some(signer), Some(holder)) => Made::ByTicket(signer.clone(), who.groups().clone(), holder.clone()),
            (Some(identity), None) => Made::ByAgent(identity.clone(), who.groups().clone()),
            (None, _) => Made::Locally,
        })
    }
}

impl FromStr for Holder {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Ok(Self(match text.splitn(5, ' ').collect::<Vec<_>>()[..] {
            ["1", "agent", identity] => Made::ByAgent(identity.parse()?, Groups::NONE),
            ["1", "agent", identity, groups] => Made::ByAgent(identity.parse()?, groups.parse()?),
            ["1", "ticket", signer, name, groups] if groups.contains(';') => {
                let (signers, groups) = groups.split_once(';').unwrap_or_default();
                let holder = TicketHolder { name: name.parse()?, groups: groups.parse()? };
                Made::ByTicket(signer.parse()?, signers.parse()?, holder)
            }
            ["1", "tenant", tenant] => Made::ByTenant(tenant.parse()?),
            ["1", "local"] => Made::Locally,
            _ => {
                let message = format!("this release cannot read the subscriber {}; upgrade Tenantry", Quoted(text));
                return Err(ErrorKind::UnsupportedVersion.because(message));
            }
        }))
    }
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Made::ByAgent(identity, groups) if groups.is_empty() => write!(f, "1 agent {identity}"),
            Made::ByAgent(identity, groups) => write!(f, "1 agent {identity} {groups}"),
            Made::ByTicket(signer, signers, TicketHolder { name, groups }) => {
                write!(f, "1 ticket {signer} {name} {signers};{groups}")
            }
            Made::ByTenant(tenant) => write!(f, "1 tenant {tenant}"),
            Made::Locally => f.write_str("1 local"),
        }
    }
}

serde_as_text!(Holder);

impl TenantPolicy {
    /// Decides whether a durable subscription to `topic` may go on. If it is denied, the broker ends the subscription
    /// and drops what it holds. For a wildcard, it also decides each topic that matches.
    ///
    /// A subscription ends only when its holder has lost the right to read the topic. A tenant that is suspended, or
    /// removed without a purge, keeps its subscriptions to its own topics. A bridge keeps all of its subscriptions,
    /// because the tenants that it carries are decided whenever it connects. No subscription ends while some policies
    /// are missing, because the one that allows it may be among those.
    pub fn decide_durable(&self, holder: &Holder, topic: Destination<'_>) -> Decision {
        let me = match &holder.0 {
            Made::Locally => return Decision(Reason::Local),
            _ if holder.tenant().is_none() => return Decision(Reason::Relay),
            Made::ByAgent(identity, groups) => Client::new(identity, groups),
            Made::ByTicket(signer, groups, holder) => Client { ticket: Some(holder), ..Client::new(signer, groups) },
            Made::ByTenant(tenant) => {
                Client { tenant: tenant.as_str(), identity: None, groups: &Groups::NONE, ticket: None }
            }
        };
        if self.is_superuser(holder) {
            return Decision(Reason::Superuser);
        }
        if self.bundle.policies().is_incomplete() {
            return Decision(Reason::PoliciesPending);
        }
        Decision::for_each(topic, |member| match self.for_agent(me, Action::Read, topic, member) {
            Reason::Removed if self.owner(member.name) == Some(me.tenant) => Reason::OwnSubtree,
            reason => reason,
        })
    }

    /// Whether a durable subscription to a wildcard collects the single topic `topic`. A bridge's collects only the
    /// tenants that the bridge would carry if it connected now.
    pub fn durable_collects(&self, holder: &Holder, topic: Destination<'_>) -> bool {
        match &holder.0 {
            Made::ByAgent(identity, groups) if identity.tenant.is_broker() => match self.actor_for(identity, groups) {
                Ok(Actor::Bridge(_, tenants)) => self.for_bridge(&tenants, topic).allows(),
                _ => false,
            },
            _ => self.decide_durable(holder, topic).is_allowed(),
        }
    }

    /// The tenant whose `bytes` quota is charged for the messages that a durable subscription holds from `topic`. That
    /// is the subscriber's tenant, also for a topic that another tenant shares with it. The topic's owner is charged if
    /// the subscriber is a superuser, a bridge or a local client.
    pub fn durable_account<'a>(&'a self, holder: &'a Holder, topic: &'a str) -> Option<&'a str> {
        let subscriber = holder.tenant().map(Tenant::as_str);
        match self.owner(topic) {
            Some(owner) if subscriber.is_none() || self.is_superuser(holder) => Some(owner),
            _ => subscriber,
        }
    }

    fn is_superuser(&self, holder: &Holder) -> bool {
        match &holder.0 {
            Made::ByAgent(identity, groups) => matches!(self.actor_for(identity, groups), Ok(Actor::Superuser(_))),
            Made::ByTenant(tenant) => self.settings.superuser_tenants.contains(tenant),
            Made::ByTicket(..) | Made::Locally => false,
        }
    }
}
