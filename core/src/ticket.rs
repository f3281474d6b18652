//! Tickets: short-lived passwords that an agent signs for a client that cannot hold a certificate.
//!
//! This module makes and reads them. [`TenantPolicy::admit_ticket`](crate::policy::TenantPolicy::admit_ticket) decides
//! whether a broker takes one. Neither knows the protocol that carried it.

use serde::{Deserialize, Serialize};

use crate::error::{area_errors, check_size};
use crate::message::{Sender, check_not_ahead};
use crate::statement::{self, Claims};
use crate::text::timestamp;
use crate::{Agent, Bundle, Error, ErrorKind, Group, Groups, Identity, Peer, Result, Tenant, keys};

/// What every ticket starts with.
pub const PREFIX: &str = "tenantry_ticket_";
/// The most seconds for which a ticket holds.
pub const MAX_LIFETIME: u64 = 3600;
/// The most bytes in a ticket. It then fits the header of a CONNECT frame on every broker.
pub const MAX_TICKET: usize = 4000;

/// What joins a signer's name and a holder's. No agent's name holds it, so a holder never passes for an agent.
pub(crate) const SEPARATOR: char = '~';

area_errors! {
    /// Why a ticket cannot be made, or is refused.
    Ticket: TicketError {
        Lifetime { seconds: u64 } =>
            InvalidArgument("a ticket holds for 1 to {MAX_LIFETIME} seconds, and this one is for {seconds}"),
        Unreadable => Malformed("the ticket is cut short or altered; send it exactly as it was made"),
        Altered => BadSignature("the ticket's signature does not match it; it was altered"),
        Ended { who: String, at: u64 } => Expired("the ticket of {who} ended at {}; get a new one", timestamp(*at)),
        OtherTenant { signer: Identity, tenant: Tenant } =>
            OutOfScope("the ticket is for tenant '{tenant}', and its signer {signer} is of another"),
        NotAnAgent { signer: Identity } =>
            WrongPurpose("{signer} is a broker or a superuser, and only a tenant's agent signs tickets"),
        ListenerTakesNone => Denied("this listener takes no tickets; connect to one that does, or with a certificate"),
        SwitchedOff { tenant: Tenant } =>
            Denied("tenant '{tenant}' takes no tickets; its policy needs the line `tickets = true`"),
        UndefinedGroup { who: String, group: Group } =>
            Denied("the ticket of {who} names the group '{group}', which the tenant's policy does not define"),
        WiderThanSigner { who: String, group: Group } => Denied(
            "the ticket of {who} names the group '{group}', which has a right that its signer lacks; sign it as a \
             member of that group"
        ),
    }
}

/// Whom a ticket is for, with which rights, and for how long.
#[derive(Clone, Debug)]
pub struct Terms {
    holder: TicketHolder,
    lifetime: u64,
}

impl Terms {
    /// With no `holder`, the name is a random one. With no `groups`, the ticket has its signer's rights.
    pub fn new(holder: Option<&str>, groups: &[impl AsRef<str>], lifetime: u64) -> Result<Self> {
        check_lifetime(lifetime)?;
        let name = match holder {
            Some(name) => name.parse().map_err(|error: Error| error.context("a holder is named like an agent"))?,
            None => hex::encode(keys::random::<12>()?).parse()?,
        };
        let groups = Groups::new(groups.iter().map(|group| group.as_ref().parse()).collect::<Result<Vec<_>>>()?)?;
        Ok(Self { holder: TicketHolder { name, groups }, lifetime })
    }
}

fn check_lifetime(seconds: u64) -> Result<()> {
    if (1..=MAX_LIFETIME).contains(&seconds) { Ok(()) } else { Err(TicketError::Lifetime { seconds }.into()) }
}

/// What a ticket says of its holder.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct TicketHolder {
    pub(crate) name: Agent,
    /// If there are any, the holder has only the rights that both these groups and its signer have.
    pub(crate) groups: Groups,
}

impl TicketHolder {
    /// Both names, as `tenant|region|agent~holder`.
    pub(crate) fn label(&self, signer: &Identity) -> String {
        format!("{signer}{SEPARATOR}{}", self.name)
    }
}

/// An unknown claim is refused, because a later release may use one to narrow a ticket.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Payload {
    aud: Tenant,
    sub: Agent,
    #[serde(default, skip_serializing_if = "Groups::is_empty")]
    groups: Groups,
    iat: u64,
    exp: u64,
}

impl Claims for Payload {
    const TYP: &'static str = "tenantry-ticket";
    const LIMIT: usize = MAX_TICKET - PREFIX.len();
}

/// Whether some text holds a ticket, or the start of one. A broker keeps such text out of everything that it shows.
pub fn is_ticket(text: &str) -> bool {
    text.contains(PREFIX)
}

impl Sender {
    /// Signs a ticket. It ends no later than this sender's leaf, because a revocation is published only for as long as
    /// the revoked leaf holds.
    pub fn ticket(&self, terms: &Terms, now: u64) -> Result<String> {
        let credential = self.credential_at(now)?;
        let (signer, leaf_end) = (credential.leaf().identity(), credential.leaf().validity().not_after);
        if !signer.tenant.is_ordinary() {
            return Err(TicketError::NotAnAgent { signer: signer.clone() }.into());
        }
        if leaf_end == now {
            let message = format!("the certificate of {signer} is ending; renew it with `tenantry refresh`");
            return Err(ErrorKind::Expired.because(message));
        }
        let TicketHolder { name: sub, groups } = terms.holder.clone();
        let exp = now.saturating_add(terms.lifetime).min(leaf_end);
        let payload = Payload { aud: signer.tenant.clone(), sub, groups, iat: now, exp };
        Ok(format!("{PREFIX}{}", statement::sign(&payload, credential)?))
    }
}

/// A ticket that a trusted leaf signed for its own tenant.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Ticket {
    pub(crate) signer: Peer,
    pub(crate) holder: TicketHolder,
    /// The first second at which it no longer holds.
    pub(crate) ends: u64,
}

impl Ticket {
    /// Checks the signature, the signer's leaf and the dates. No error repeats any part of `text` but its names.
    pub(crate) fn read(text: &str, bundle: &Bundle, now: u64) -> Result<Self> {
        check_size("the ticket", text.len(), MAX_TICKET)?;
        let compact = text.trim_ascii().strip_prefix(PREFIX).ok_or(TicketError::Unreadable)?;
        let (leaf, Payload { aud, sub, groups, iat, exp }) =
            statement::read_self_signed(compact).map_err(|error| match error.kind() {
                ErrorKind::UnsupportedVersion => error,
                ErrorKind::BadSignature => TicketError::Altered.into(),
                _ => TicketError::Unreadable.into(),
            })?;
        let signer = bundle.verify_leaf(leaf, now).map_err(|error| error.context("the ticket's signer"))?;
        if aud != signer.identity().tenant {
            return Err(TicketError::OtherTenant { signer: signer.identity().clone(), tenant: aud }.into());
        }
        let holder = TicketHolder { name: sub, groups };
        check_lifetime(exp.saturating_sub(iat))
            .and_then(|()| check_not_ahead(iat, now))
            .map_err(|error| error.context(format!("the ticket of {}", holder.label(signer.identity()))))?;
        let ticket = Self { ends: exp.min(signer.leaf().validity().not_after), signer, holder };
        ticket.check_time(now).map(|()| ticket)
    }

    pub(crate) fn check_time(&self, now: u64) -> Result<()> {
        if now >= self.ends {
            return Err(TicketError::Ended { who: self.holder.label(self.signer.identity()), at: self.ends }.into());
        }
        Ok(())
    }
}
