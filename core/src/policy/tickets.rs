//! Admitting the holder of a [ticket](crate::ticket), and judging it again while it is connected.

use super::principal::{Actor, Proof};
use super::rights::Client;
use super::{Principal, TenantPolicy};
use crate::Result;
use crate::ticket::{Ticket, TicketError};

impl TenantPolicy {
    /// Admits a client that has no certificate, by the ticket that it sent as its password to a listener.
    ///
    /// The principal's [identity](Principal::identity) is the signer's, and it prints with both names.
    pub fn admit_ticket(&self, ticket: &str, listener_takes_tickets: bool, now: u64) -> Result<Principal> {
        if !listener_takes_tickets {
            return Err(TicketError::ListenerTakesNone.into());
        }
        let ticket = Ticket::read(ticket, &self.bundle, now)?;
        let (signer, groups) = (ticket.signer.identity(), ticket.signer.leaf().groups());
        let actor @ Actor::Tenant(_) = self.actor_for(signer, groups)? else {
            return Err(TicketError::NotAnAgent { signer: signer.clone() }.into());
        };
        let who = self.let_in(actor, Proof::Ticket(Box::new(ticket.clone())))?;
        self.recheck_ticket(&ticket, now)?;
        self.check_width(&ticket).map(|()| who)
    }

    /// A policy that has since made the ticket wider than its signer does not end it: each decision needs both rights.
    pub(super) fn recheck_ticket(&self, ticket: &Ticket, now: u64) -> Result<()> {
        ticket.check_time(now)?;
        self.bundle.recheck(&ticket.signer, now).map_err(|error| error.context("the ticket's signer"))?;
        let tenant = &ticket.signer.identity().tenant;
        if !self.rules(tenant.as_str()).is_some_and(|rules| rules.tickets) {
            return Err(TicketError::SwitchedOff { tenant: tenant.clone() }.into());
        }
        Ok(())
    }

    /// Refuses a ticket that names a group with a right that its signer lacks.
    fn check_width(&self, Ticket { signer, holder, .. }: &Ticket) -> Result<()> {
        let me = Client { ticket: Some(holder), ..Client::new(signer.identity(), signer.leaf().groups()) };
        for group in holder.groups.iter().filter(|group| !me.groups.iter().any(|own| own == *group)) {
            let (who, group) = (holder.label(signer.identity()), group.clone());
            match self.rules(me.tenant).and_then(|rules| rules.groups.get(&group)) {
                None => return Err(TicketError::UndefinedGroup { who, group }.into()),
                Some(rights) if !self.has_all(me, rights) => {
                    return Err(TicketError::WiderThanSigner { who, group }.into());
                }
                Some(_) => {}
            }
        }
        Ok(())
    }
}
