//! Puts each connection and operation to the core's policy, and records the answer. No rule is decided here.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rustls::pki_types::CertificateDer;
use tenantry_core::policy::{Action, Creator, Decision, Mode, Principal, Reason, Role, Settings};
use tenantry_core::text::Quoted;
use tenantry_core::{Error, ErrorKind, Fingerprint, Result, cert};
use tenantry_node::audit::{Audit, Event, Kind};
use tenantry_node::now;

use crate::address::Address;
use crate::trust::Trust;

pub(crate) struct Guard {
    pub(crate) trust: Trust,
    pub(crate) audit: Audit,
    settings: Arc<Settings>,
    pub(crate) refusals: AtomicU64,
    pub(crate) denials: AtomicU64,
}

/// A peer that was let in.
#[derive(Clone)]
pub(crate) struct Caller {
    /// `None` for one let in only because policy is not enforced.
    pub(crate) principal: Option<Arc<Principal>>,
    /// Its identity, or else what is known of it.
    pub(crate) label: Arc<str>,
    remote: SocketAddr,
    fingerprint: Option<Fingerprint>,
}

impl Caller {
    pub(crate) fn is_bridge(&self) -> bool {
        self.principal.as_ref().is_some_and(|who| who.role() == Role::Bridge)
    }

    /// What its use, its client ids and its durable subscriptions belong to: its tenant, or the one bridge.
    pub(crate) fn account(&self) -> &str {
        match self.principal.as_ref().and_then(|who| who.identity()) {
            Some(_) if self.is_bridge() => &self.label,
            Some(identity) => identity.tenant.as_str(),
            None => "",
        }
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
        Self { trust, audit, settings, refusals: 0.into(), denials: 0.into() }
    }

    pub(crate) fn enforces(&self) -> bool {
        self.settings.mode() == Mode::Enforce
    }

    /// A certificate always wins over a user name and password.
    pub(crate) fn admit(
        &self,
        chain: &[CertificateDer<'_>],
        login: (&str, &str),
        remote: SocketAddr,
    ) -> Result<Caller> {
        let policy = self.trust.policy();
        let admitted =
            if chain.is_empty() { policy.admit_asserted(login.0, login.1) } else { policy.admit(chain, now()) };
        let label = match (&admitted, chain.first()) {
            (Ok(who), _) => who.to_string(),
            (Err(_), Some(leaf)) => cert::describe(leaf),
            (Err(_), None) => "anonymous".into(),
        };
        let fingerprint = chain.first().map(|leaf| Fingerprint::of(leaf));
        let mut caller = Caller { principal: None, label: label.into(), remote, fingerprint };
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

    /// `why` is set if the broker ended it.
    pub(crate) fn disconnected(&self, caller: &Caller, why: Option<&Error>) {
        let event = why.into_iter().fold(caller.connection_event(Kind::Disconnected), Event::reason);
        if let (true, Some(why)) = (self.audit.record(event), why) {
            tracing::info!("closed {} at {}: {why}", caller.label, caller.remote);
        }
    }

    /// Checks an operation on a destination that is not temporary.
    pub(crate) fn check(&self, caller: &Caller, action: Action, address: &Address) -> Result<()> {
        self.judge(caller, action, address, |who| self.trust.policy().decide(who, action, address.for_policy()))
    }

    pub(crate) fn check_temporary(
        &self,
        caller: &Caller,
        action: Action,
        address: &Address,
        by: Creator<'_>,
    ) -> Result<()> {
        self.judge(caller, action, address, |who| self.trust.policy().decide_temporary(who, action, by))
    }

    /// Checks a message that a bridge brings.
    pub(crate) fn check_import(&self, caller: &Caller, address: &Address, stamp: Option<&str>) -> Result<()> {
        self.judge(caller, Action::Write, address, |who| {
            self.trust.policy().decide_import(who, address.for_policy(), stamp)
        })
    }

    /// A durable subscription collects while its client is away, so its pattern must be one that needs no filtering.
    pub(crate) fn check_durable(&self, caller: &Caller, pattern: &Address) -> Result<()> {
        let reason = |who| self.trust.policy().decide(who, Action::Read, pattern.for_policy()).reason();
        if self.enforces()
            && matches!(caller.principal.as_deref().map(reason), Some(Reason::Filtered | Reason::Advisory))
        {
            let message = format!("a durable subscription to {} must name one tenant", Quoted(&pattern.name));
            return Err(ErrorKind::Denied.because(message));
        }
        Ok(())
    }

    /// The tenant stamp for a message, unless messages are left as they are.
    pub(crate) fn stamp(&self, caller: &Caller, address: &Address) -> Option<Arc<str>> {
        let who = caller.principal.as_deref().filter(|_| self.enforces())?;
        Some(self.trust.policy().stamp(who, &address.name).into())
    }

    fn judge(
        &self,
        caller: &Caller,
        action: Action,
        address: &Address,
        decide: impl Fn(&Principal) -> Decision,
    ) -> Result<()> {
        let who = match (self.settings.mode(), caller.principal.as_deref()) {
            (Mode::Off, _) | (Mode::Audit, None) => return Ok(()),
            (Mode::Enforce, None) => return Err(ErrorKind::Internal.because("the connection has no identity")),
            (_, Some(who)) => who,
        };
        let decision = decide(who);
        if decision.is_allowed() && !self.settings.log_allow() {
            return Ok(());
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
        if kind == Kind::Denied { Err(ErrorKind::Denied.because(line)) } else { Ok(()) }
    }
}
