//! Admission: from a certificate, or the lack of one, to a role.

use std::borrow::Cow;
use std::fmt;

use subtle::ConstantTimeEq;

use super::TenantPolicy;
use super::rights::Client;
use crate::cert::{self, Validity};
use crate::foreign::{ClientPeer, ForeignPeer};
use crate::ticket::{Ticket, TicketHolder};
use crate::{ErrorKind, Fingerprint, Groups, Identity, Peer, Result, Tenant, TenantSet};

/// What the client ids of tickets' holders start with, within their tenant.
const TICKET_CLIENT_IDS: &str = "~ticket|";
/// What the client ids of foreign certificates start with, within their tenant.
const FOREIGN_CLIENT_IDS: &str = "~ca|";

/// What a connection may do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Its own tenant's subtree.
    Tenant,
    /// Every destination.
    Superuser,
    /// Carry some tenants to and from another broker.
    Bridge,
    /// Everything, always: a client inside the broker's process.
    Local,
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Tenant => "TENANT",
            Self::Superuser => "SUPERUSER",
            Self::Bridge => "BRIDGE",
            Self::Local => "LOCAL",
        })
    }
}

/// A role, with the identity that has it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Actor {
    Tenant(Identity),
    Superuser(Identity),
    Bridge(Identity, TenantSet),
    Local,
}

/// What an identity rests on, kept so that it can be judged again.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Proof {
    Leaf(Peer),
    Foreign(Box<ForeignPeer>),
    OtherPki(Validity, Groups),
    Ticket(Box<Ticket>),
    None,
}

/// A client that was admitted, with its role. It prints as its identity, which `~` and the name of a ticket's holder
/// may follow.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Principal {
    pub(super) actor: Actor,
    proof: Proof,
}

impl Principal {
    /// A client inside the broker's process, other than the local connection of a network bridge.
    pub fn local() -> Self {
        Self { actor: Actor::Local, proof: Proof::None }
    }

    /// The role.
    pub fn role(&self) -> Role {
        match self.actor {
            Actor::Tenant(_) => Role::Tenant,
            Actor::Superuser(_) => Role::Superuser,
            Actor::Bridge(..) => Role::Bridge,
            Actor::Local => Role::Local,
        }
    }

    /// The identity, which a local client lacks. A ticket's holder has that of its signer.
    pub fn identity(&self) -> Option<&Identity> {
        match &self.actor {
            Actor::Tenant(identity) | Actor::Superuser(identity) | Actor::Bridge(identity, _) => Some(identity),
            Actor::Local => None,
        }
    }

    /// The groups that the certificate names.
    pub fn groups(&self) -> &Groups {
        match &self.proof {
            Proof::Leaf(peer) => peer.leaf().groups(),
            Proof::OtherPki(_, groups) => groups,
            Proof::Ticket(ticket) => ticket.signer.leaf().groups(),
            Proof::Foreign(_) | Proof::None => &Groups::NONE,
        }
    }

    /// The verified leaf, if the client presented one that a region issued.
    pub(super) fn peer(&self) -> Option<&Peer> {
        if let Proof::Leaf(peer) = &self.proof { Some(peer) } else { None }
    }

    /// The agent whose rights are looked up, if the role is [`Role::Tenant`].
    pub(super) fn client(&self) -> Option<Client<'_>> {
        self.identity().filter(|_| self.role() == Role::Tenant).map(|identity| self.as_client(identity))
    }

    pub(super) fn as_client<'a>(&'a self, identity: &'a Identity) -> Client<'a> {
        Client { ticket: self.ticket_holder(), ..Client::new(identity, self.groups()) }
    }

    pub(super) fn ticket_holder(&self) -> Option<&TicketHolder> {
        if let Proof::Ticket(ticket) = &self.proof { Some(&ticket.holder) } else { None }
    }

    /// Whether it was admitted by a ticket.
    pub fn holds_ticket(&self) -> bool {
        self.ticket_holder().is_some()
    }

    /// Whether both are the same agent, or the same holder of that agent's tickets.
    pub(super) fn is_same_client(&self, other: &Self) -> bool {
        let [ours, theirs] = [self, other].map(|who| (who.identity(), who.ticket_holder().map(|it| &it.name)));
        ours == theirs
    }

    /// The tenants that a bridge carries.
    pub fn carries(&self) -> Option<&TenantSet> {
        match &self.actor {
            Actor::Bridge(_, tenants) => Some(tenants),
            _ => None,
        }
    }

    /// The last second at which the certificate holds, if there is one, or the second at which the ticket ends.
    pub fn not_after(&self) -> Option<u64> {
        match &self.proof {
            Proof::Leaf(peer) => Some(peer.leaf().validity().not_after),
            Proof::Foreign(peer) => Some(peer.not_after()),
            Proof::OtherPki(validity, _) => Some(validity.not_after),
            Proof::Ticket(ticket) => Some(ticket.ends),
            Proof::None => None,
        }
    }

    /// Whether its client ids are its own, like those of a ticket's holder or a foreign certificate. A tenant's
    /// enrolled agents share theirs.
    pub fn has_own_client_ids(&self) -> bool {
        matches!(self.proof, Proof::Ticket(_) | Proof::Foreign(_))
    }

    /// The form of a client id within its tenant.
    pub fn tenant_client_id<'a>(&self, id: &'a str) -> Result<Cow<'a, str>> {
        if self.has_own_client_ids() {
            let prefix = if self.holds_ticket() { TICKET_CLIENT_IDS } else { FOREIGN_CLIENT_IDS };
            return Ok(format!("{prefix}{self}|{id}").into());
        }
        for (prefix, owners) in [(TICKET_CLIENT_IDS, "tickets"), (FOREIGN_CLIENT_IDS, "foreign certificates")] {
            if id.starts_with(prefix) {
                let message = format!("client ids that start with '{prefix}' are for {owners}; use another");
                return Err(ErrorKind::Denied.because(message));
            }
        }
        Ok(id.into())
    }

    /// The broker-wide form of a client id, which keeps ids and durable subscriptions apart by tenant.
    ///
    /// A bridge's id stays as it is, since ActiveMQ reads meaning into it, and so must not look like a tenant's.
    pub fn scope_client_id(&self, id: &str) -> Result<String> {
        match &self.actor {
            Actor::Tenant(identity) | Actor::Superuser(identity) => {
                Ok(format!("{}|{}", identity.tenant, self.tenant_client_id(id)?))
            }
            Actor::Bridge(..) if id.contains('|') => {
                Err(ErrorKind::Denied.because("a bridge's client id cannot hold '|'; rename the broker or connector"))
            }
            Actor::Bridge(..) | Actor::Local => Ok(id.to_owned()),
        }
    }
}

impl fmt::Display for Principal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.identity(), self.ticket_holder()) {
            (Some(signer), Some(holder)) => f.write_str(&holder.label(signer)),
            (Some(identity), None) => identity.fmt(f),
            (None, _) => f.write_str("local"),
        }
    }
}

impl TenantPolicy {
    /// Admits the holder of a DER chain, leaf first, whose key the TLS handshake has proved.
    ///
    /// With `security_regional_ca` off, the broker's own trust store has judged the chain, and the subject counts.
    pub fn admit(&self, chain: &[impl AsRef<[u8]>], now: u64) -> Result<Principal> {
        match chain.first() {
            Some(leaf) if !self.settings.regional_ca => {
                let (identity, validity) = cert::claims(leaf.as_ref())?;
                validity.check(&identity, now)?;
                let groups = Groups::of(&cert::parse(leaf.as_ref())?)?;
                self.let_in(self.actor_for(&identity, &groups)?, Proof::OtherPki(validity, groups))
            }
            _ => match self.bundle.verify_client(chain, now)? {
                ClientPeer::Enrolled(peer) => self.admit_peer(peer),
                ClientPeer::Foreign(peer) => {
                    self.let_in(self.actor_for(peer.identity(), &Groups::NONE)?, Proof::Foreign(Box::new(peer)))
                }
            },
        }
    }

    /// Admits a peer that has already been verified.
    pub fn admit_peer(&self, peer: Peer) -> Result<Principal> {
        self.let_in(self.actor_for(peer.identity(), peer.leaf().groups())?, Proof::Leaf(peer))
    }

    /// Whether a peer would be a superuser here.
    pub(crate) fn is_superuser_peer(&self, peer: &Peer) -> bool {
        matches!(self.actor_for(peer.identity(), peer.leaf().groups()), Ok(Actor::Superuser(_)))
    }

    pub(super) fn let_in(&self, actor: Actor, proof: Proof) -> Result<Principal> {
        let who = Principal { actor, proof };
        if who.role() == Role::Tenant && self.bundle.policies().is_incomplete() {
            return Err(ErrorKind::Unavailable
                .because("the tenant policies have not all been fetched from the region yet; try again shortly"));
        }
        self.check_tenant(&who).map(|()| who)
    }

    /// Refuses a client whose tenant is suspended or removed.
    fn check_tenant(&self, who: &Principal) -> Result<()> {
        let Some(tenant) = who.identity().map(|it| &it.tenant).filter(|it| it.is_ordinary()) else { return Ok(()) };
        if let Some(record) = self.bundle.policy_of(tenant.as_str()).filter(|record| record.removed) {
            let message = format!("tenant '{tenant}' has been removed by region '{}'; ask its operator", record.region);
            return Err(ErrorKind::Revoked.because(message));
        }
        self.bundle.suspended_by(tenant.as_str()).map_or(Ok(()), |region| {
            let message = format!("tenant '{tenant}' is suspended by region '{region}'; ask its operator to resume it");
            Err(ErrorKind::Denied.because(message))
        })
    }

    /// Admits a client that has no certificate, by the identity in its user name and the shared secret.
    pub fn admit_asserted(&self, user: &str, password: &str) -> Result<Principal> {
        let secret = self.settings.secret.filter(|_| !self.settings.require_client_auth).ok_or_else(|| {
            ErrorKind::Untrusted.because("no certificate was presented; connect over TLS with key.pem and cert.pem")
        })?;
        if !bool::from(Fingerprint::of(password.as_bytes()).0.ct_eq(&secret.0)) {
            return Err(ErrorKind::Untrusted.because("the password is not the broker's shared secret"));
        }
        // The user name is not echoed: people put secrets into the wrong field.
        let identity = user.parse::<Identity>().ok().filter(|it| it.tenant.is_ordinary() && !it.is_foreign());
        let identity = identity.ok_or_else(|| {
            ErrorKind::Untrusted.because("without a certificate, the user name must be tenant|region|agent")
        })?;
        if self.is_superuser_tenant(&identity.tenant) {
            return Err(ErrorKind::Denied.because("a superuser needs a certificate"));
        }
        self.let_in(Actor::Tenant(identity), Proof::None)
    }

    /// Judges a live connection again. An error means that the broker must close it.
    ///
    /// This fails from the start of the certificate's last valid second, so that a broker that calls it several times a
    /// second has closed the connection by the time the certificate expires.
    pub fn recheck(&self, who: &Principal, now: u64) -> Result<()> {
        self.check_tenant(who)?;
        match (&who.proof, who.identity()) {
            (Proof::Leaf(peer), _) => self.bundle.recheck(peer, now)?,
            (Proof::Foreign(peer), _) => self.bundle.recheck_foreign(peer, now)?,
            (Proof::Ticket(ticket), _) => return self.recheck_ticket(ticket, now),
            (Proof::OtherPki(validity, _), Some(identity)) => validity.check(identity, now)?,
            _ => return Ok(()),
        }
        match &who.actor {
            _ if who.not_after() == Some(now) => {
                Err(ErrorKind::Expired
                    .because(format!("the certificate of {who} has expired; reconnect with a new one")))
            }
            Actor::Bridge(identity, tenants) if *tenants != self.carried_for(identity) => Err(ErrorKind::OutOfScope
                .because(format!("the tenants that {identity} may carry have changed; the bridge must reconnect"))),
            _ => Ok(()),
        }
    }

    fn is_superuser_tenant(&self, tenant: &Tenant) -> bool {
        self.settings.superuser_tenants.contains(tenant)
    }

    pub(super) fn actor_for(&self, identity: &Identity, groups: &Groups) -> Result<Actor> {
        if identity.tenant.is_broker() {
            return Ok(Actor::Bridge(identity.clone(), self.carried_for(identity)));
        }
        if !identity.tenant.is_ordinary() {
            return Err(ErrorKind::WrongPurpose.because(format!("{identity} is a service, and cannot be a client")));
        }
        if !self.is_superuser_tenant(&identity.tenant) {
            return Ok(Actor::Tenant(identity.clone()));
        }
        let region = identity.home_region();
        let own = region == self.bundle.region().as_str();
        if self.settings.superuser_regions.as_ref().map_or(own, |named| named.iter().any(|it| it.as_str() == region)) {
            // Groups only ever narrow what a leaf may do, so one that has any is no superuser. Neither is a foreign one.
            let is_superuser = groups.is_empty() && !identity.is_foreign();
            return Ok(if is_superuser { Actor::Superuser } else { Actor::Tenant }(identity.clone()));
        }
        // As a mere tenant it would still reach the subtree that the real superusers use.
        Err(ErrorKind::OutOfScope.because(format!(
            "{identity} claims a superuser tenant from a region that broker_superuser_regions does not name"
        )))
    }

    fn carried_for(&self, peer: &Identity) -> TenantSet {
        let configured = [format!("{}/{}", peer.region, peer.agent), peer.region.to_string()]
            .iter()
            .find_map(|key| self.settings.bridge_tenants.get(key));
        let scope = || self.bundle.get(peer.region.as_str()).and_then(|trust| trust.scope.as_ref());
        match configured.or_else(scope) {
            Some(tenants) => tenants.clone(),
            None if peer.region == *self.bundle.region() => TenantSet::All,
            None => TenantSet::NONE,
        }
    }
}
