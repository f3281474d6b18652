//! Puts each connection and operation to the core's policy, and records the answer. No rule is decided here.

mod checked;
mod naming;
mod replies;
mod wills;

use std::borrow::Cow;
use std::net::SocketAddr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use rustls::pki_types::CertificateDer;
use tenantry_core::policy::{Action, Decision, Mode, Principal, Reason, ReplyGrants, Role, Settings};
use tenantry_core::ticket::is_ticket;
use tenantry_core::{Error, ErrorKind, Fingerprint, Result, cert};
use tenantry_node::audit::{Audit, Event, Kind};
use tenantry_node::now;

pub(crate) use checked::{Deletable, Import, Outgoing, Readable, ReplyTo, Writable};
pub(crate) use naming::{Naming, View};
pub(crate) use wills::Will;

use crate::address::Address;
use crate::trust::Trust;

pub(crate) struct Guard {
    pub(crate) trust: Trust,
    pub(crate) audit: Audit,
    settings: Arc<Settings>,
    grants: Mutex<ReplyGrants>,
    pub(crate) refusals: AtomicU64,
    pub(crate) denials: AtomicU64,
}

/// A peer that was admitted.
#[derive(Clone)]
pub(crate) struct Caller {
    /// It is `None` for a peer that was admitted only because policy is not enforced.
    pub(crate) principal: Option<Arc<Principal>>,
    /// Its identity, or else what is known of it.
    pub(crate) label: Arc<str>,
    pub(crate) remote: SocketAddr,
    fingerprint: Option<Fingerprint>,
    /// How often a renewal has given it other groups.
    pub(crate) regroupings: u64,
}

impl Caller {
    /// A caller with no identity is held to a tenant's limits.
    pub(crate) fn role(&self) -> Role {
        self.principal.as_deref().map_or(Role::Tenant, Principal::role)
    }

    /// A number that differs whenever its rights may differ, given the revision of the policy.
    pub(crate) fn revision(&self, of_policy: u64) -> u64 {
        of_policy.wrapping_add(self.regroupings)
    }

    pub(crate) fn is_bridge(&self) -> bool {
        self.role() == Role::Bridge
    }

    /// The account that its use, its client ids and its durable subscriptions belong to. That is its tenant's, but
    /// each bridge has its own.
    pub(crate) fn account(&self) -> &str {
        match self.principal.as_ref().and_then(|who| who.identity()) {
            Some(_) if self.is_bridge() => &self.label,
            Some(identity) => identity.tenant.as_str(),
            None => "",
        }
    }

    /// Whose names its temporary destinations and shared subscriptions are among. A tenant's agents have theirs
    /// together, and each holder of a ticket has its own.
    pub(crate) fn scope(&self) -> &str {
        if self.principal.as_deref().is_some_and(Principal::holds_ticket) { &self.label } else { self.account() }
    }

    /// The form of one of its client ids within its account.
    pub(crate) fn client_id<'a>(&self, given: &'a str) -> Result<Cow<'a, str>> {
        self.principal.as_ref().map_or(Ok(given.into()), |who| who.tenant_client_id(given))
    }

    fn event(&self, kind: Kind) -> Event {
        Event::new(kind).identity(&self.label).remote(self.remote)
    }

    fn connection_event(&self, kind: Kind) -> Event {
        self.fingerprint.into_iter().fold(self.event(kind), Event::fingerprint)
    }
}

impl Guard {
    pub(crate) fn new(trust: Trust, audit: Audit, settings: Arc<Settings>) -> Self {
        Self { trust, audit, settings, grants: Mutex::default(), refusals: 0.into(), denials: 0.into() }
    }

    pub(crate) fn enforces(&self) -> bool {
        self.settings.mode() == Mode::Enforce
    }

    /// A certificate always wins over a user name and password.
    pub(crate) fn admit(
        &self,
        chain: &[CertificateDer<'_>],
        login: (&str, &str),
        takes_tickets: bool,
        remote: SocketAddr,
    ) -> Result<Caller> {
        let policy = self.trust.policy();
        let admitted = match chain {
            [] if is_ticket(login.1) => policy.admit_ticket(login.1, takes_tickets, now()),
            [] => policy.admit_asserted(login.0, login.1),
            _ => self.trust.check_chain(chain).and_then(|()| policy.admit(chain, now())),
        };
        let label = match (&admitted, chain.first()) {
            (Ok(who), _) => who.to_string(),
            (Err(_), Some(leaf)) => cert::describe(leaf),
            (Err(_), None) => "anonymous".into(),
        };
        let fingerprint = chain.first().map(|leaf| Fingerprint::of(leaf));
        let mut caller = Caller { principal: None, label: label.into(), remote, fingerprint, regroupings: 0 };
        match (admitted, self.settings.mode()) {
            (Ok(who), _) => caller.principal = Some(who.into()),
            (Err(why), Mode::Enforce) => return Err(self.refuse(&caller, why)),
            (Err(why), Mode::Audit) => {
                if self.audit.record(caller.connection_event(Kind::WouldRefuse).reason(&why)) {
                    tracing::warn!("would refuse {} at {remote}: {why}", caller.label);
                }
            }
            (Err(_), Mode::Off) => {}
        }
        Ok(caller)
    }

    /// Admits a peer in a protocol that cannot carry what a bridge must say of each message.
    pub(crate) fn admit_client(
        &self,
        chain: &[CertificateDer<'_>],
        login: (&str, &str),
        takes_tickets: bool,
        remote: SocketAddr,
    ) -> Result<Caller> {
        let caller = self.admit(chain, login, takes_tickets, remote)?;
        if caller.is_bridge() {
            let why = "brokers link to this one over STOMP alone; give this broker an uplink to the other instead";
            return Err(self.refuse(&caller, ErrorKind::WrongPurpose.because(why)));
        }
        Ok(caller)
    }

    /// Whether a tenant's agent may have any right under `T.<owner>.`, or outside `T.` if `owner` is empty.
    pub(crate) fn may_reach(&self, caller: &Caller, owner: &str) -> bool {
        owner.is_empty() || owner == caller.account() || self.trust.policy().shares_with(owner, caller.account())
    }

    /// Records a refusal, and hands its reason back.
    pub(crate) fn refuse(&self, caller: &Caller, why: Error) -> Error {
        self.refusals.fetch_add(1, Relaxed);
        if self.audit.record(caller.connection_event(Kind::Refused).reason(&why)) {
            tracing::warn!("refused {} at {}: {why}", caller.label, caller.remote);
        }
        why
    }

    /// Records the end of a connection that never said who it was.
    pub(crate) fn refuse_stranger(&self, remote: SocketAddr, why: &Error) {
        self.refusals.fetch_add(1, Relaxed);
        if self.audit.record(Event::new(Kind::Refused).remote(remote).reason(why)) {
            tracing::info!("dropped a connection from {remote}: {why}");
        }
    }

    pub(crate) fn connected(&self, caller: &Caller) {
        self.audit.record(caller.connection_event(Kind::Connected));
    }

    /// Records the end of a connection, with the reason if the broker ended it.
    pub(crate) fn disconnected(&self, caller: &Caller, why: Option<&Error>) {
        let event = why.into_iter().fold(caller.connection_event(Kind::Disconnected), Event::reason);
        if let (true, Some(why)) = (self.audit.record(event), why) {
            tracing::info!("closed {} at {}: {why}", caller.label, caller.remote);
        }
    }

    /// Puts one operation to the policy, records the answer, and fails if a denial is enforced. It gives the
    /// reason, unless nothing was decided.
    fn judge(
        &self,
        caller: &Caller,
        action: Action,
        address: &Address,
        decide: impl Fn(&Principal) -> Decision,
    ) -> Result<Option<Reason>> {
        let who = match (self.settings.mode(), caller.principal.as_deref()) {
            (Mode::Off, _) | (Mode::Audit, None) => return Ok(None),
            (Mode::Enforce, None) => return Err(ErrorKind::Internal.because("the connection has no identity")),
            (_, Some(who)) => who,
        };
        let decision = decide(who);
        if decision.is_allowed() && !self.settings.log_allow() {
            return Ok(Some(decision.reason()));
        }
        let kind = match decision.is_allowed() {
            true => Kind::Allowed,
            false if self.enforces() => Kind::Denied,
            false => Kind::WouldDeny,
        };
        self.denials.fetch_add(u64::from(kind != Kind::Allowed), Relaxed);
        let line = decision.line(who, action, &address.name);
        if self.audit.record(caller.event(kind).action(action).destination(address).reason(decision.reason())) {
            match kind {
                Kind::Allowed => tracing::info!("{line}"),
                Kind::Denied => tracing::warn!("{line}"),
                _ => tracing::warn!("audit only: {line}"),
            }
        }
        if kind == Kind::Denied { Err(ErrorKind::Denied.because(line)) } else { Ok(Some(decision.reason())) }
    }
}
