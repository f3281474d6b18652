//! The policy checks, whose results the connection's requests require.

use std::collections::HashMap;

use tenantry_core::Result;
use tenantry_core::policy::{Creator, Operation, Principal};

use super::Connection;
use crate::address::Address;
use crate::engine::Engine;
use crate::engine::shard::Work;
use crate::guard::{Guard, Import, Naming, Outgoing, Readable, ReplyTo, Writable};
use crate::message::{Content, Message};

/// The most destinations whose checks a connection remembers, and the most bytes in the name of one.
const MAX_REMEMBERED: usize = 128;
const MAX_NAME: usize = 2048;

/// The destinations that a client has been allowed to send to, by the names that it gave.
#[derive(Default)]
pub(crate) struct Remembered {
    all: HashMap<Box<str>, Writable>,
    /// The latest is kept apart, because comparing a name is cheaper than hashing it.
    latest: Option<(Box<str>, Writable)>,
}

impl Remembered {
    /// The check of a name, if it still holds.
    #[inline(always)]
    pub(crate) fn get(&self, name: &str, connection: &Connection<'_>) -> Option<Writable> {
        let latest = self.latest.as_ref().filter(|(latest, _)| **latest == *name).map(|(_, it)| it);
        latest.or_else(|| self.all.get(name)).filter(|it| it.holds_under(connection.revision)).cloned()
    }

    pub(crate) fn insert(&mut self, name: &str, checked: &Writable) {
        if name.len() <= MAX_NAME {
            if self.all.len() == MAX_REMEMBERED {
                self.all.clear();
            }
            self.all.extend(self.latest.replace((name.into(), checked.clone())));
        }
    }
}

impl Connection<'_> {
    /// Looks into the shard of a temporary destination, if there is such a shard.
    pub(super) fn look_at<T>(&self, temporary: &Address, look: impl FnOnce(&mut Engine) -> Option<T>) -> Option<T> {
        let shard = temporary.kind.is_temporary().then(|| self.shards().find(temporary.tenant_of_temporary()))??;
        self.shards().with(&shard, Work::Routine, look)
    }

    /// Asks the guard, with the creator of `address` if that is a temporary destination.
    pub(super) fn ask<T>(&self, address: Address, check: impl FnOnce(&Guard, Address, Creator<'_>) -> T) -> T {
        let creator = self.look_at(&address, |engine| engine.creator(&address));
        let creator = match &creator {
            Some((id, _)) if *id == self.id => Creator::ThisConnection,
            Some((_, Some(other))) => Creator::Other(other),
            _ => Creator::Unknown,
        };
        check(&self.broker.guard, address, creator)
    }

    /// A front end resolves each name that its client gives, before it has the name checked.
    pub(crate) fn naming(&self) -> Naming<'_> {
        self.broker.guard.naming(&self.caller)
    }

    pub(crate) fn check_read(&self, address: Address) -> Result<Readable> {
        self.ask(address, |guard, address, creator| guard.check_read(&self.caller, address, creator))
    }

    pub(crate) fn check_write(&self, address: Address) -> Result<Writable> {
        self.ask(address, |guard, address, creator| guard.check_write(&self.caller, self.id, address, creator))
    }

    /// Checks the stored members of a composite destination, of which there must be one, and gives the first and any
    /// others. As on ActiveMQ, a queue that is named twice gets one copy.
    pub(crate) fn check_write_all(&self, members: &[Address]) -> Result<(Writable, Vec<Writable>)> {
        let is_new = |(index, it): &(usize, &Address)| !it.kind.is_queue() || !members[..*index].contains(it);
        let checked = members.iter().enumerate().filter(is_new).map(|(_, it)| self.check_write(it.clone()));
        let mut others = checked.collect::<Result<Vec<_>>>()?;
        Ok((others.remove(0), others))
    }

    /// Checks something that the client asks for and that names no destination. `subject` is what the log shows.
    pub(crate) fn check_operation(&self, operation: Operation, subject: &Address) -> Result<()> {
        self.broker.guard.check_operation(&self.caller, operation, subject)
    }

    /// Catches up with the policy before requests are read, since a connection takes no turns while it is idle.
    pub(crate) fn notice_policy(&mut self) {
        self.revision = self.caller.revision(self.broker.guard.trust.policy().revision());
    }

    pub(super) fn grant_reply(&self, from: &Principal, request: &Message) {
        let Some(reply_to) = request.reply_to.clone() else { return };
        self.ask(reply_to, |guard, _, creator| guard.grant_reply(from, request, creator));
    }

    /// Lets the owner of a shared destination answer this message, if it is a guest's request.
    #[inline(always)]
    fn with_grant(&self, message: Outgoing) -> Outgoing {
        if let Some(who) = self.caller.principal.as_deref().filter(|_| message.is_guests_request()) {
            self.grant_reply(who, &message);
        }
        message
    }

    pub(crate) fn check_reply_to(&self, address: Address) -> Result<ReplyTo> {
        let home = self.home_of(&address);
        let checked = self.ask(address, |guard, address, creator| guard.check_reply_to(&self.caller, address, creator));
        checked.map(|checked| checked.at_home(home))
    }

    /// Whether this client's messages are checked as a bridge's, with [`check_import`](Self::check_import).
    pub(crate) fn is_checked_as_bridge(&self) -> bool {
        self.caller.is_bridge() && self.broker.guard.enforces()
    }

    /// Checks a message that a bridge brings. One that may not go to its destination goes to quarantine.
    pub(crate) fn check_import(&mut self, import: Import<'_>, content: Content) -> Outgoing {
        let id = self.ids.advance();
        let home = import.destination.as_ref().ok().and_then(|to| self.home_of(to));
        let message = self.broker.guard.check_import(&self.caller, id, import, home, content);
        self.add_stand_in_for(&message);
        self.with_grant(message)
    }

    /// Checks what a message's properties ask for, and gives it its id and its stamps.
    #[inline(always)]
    pub(crate) fn message(&mut self, to: Writable, reply_to: Option<&ReplyTo>, content: Content) -> Result<Outgoing> {
        if !content.properties.is_empty() {
            self.broker.guard.check_schedule(&self.caller, &to, &content.properties)?;
        }
        let sequence = self.ids.advance().sequence;
        Ok(self.with_grant(to.message(sequence, reply_to, content)))
    }

    /// Sends a message to each member of a destination: now, or at the commit of `transaction`.
    #[inline(always)]
    pub(crate) fn send_to(
        &mut self,
        (first, others): (Writable, Vec<Writable>),
        reply_to: Option<&ReplyTo>,
        content: Content,
        (transaction, receipt): (Option<&str>, &mut super::Receipt),
    ) -> Result<()> {
        if others.is_empty() && transaction.is_none() {
            let message = self.message(first, reply_to, content)?;
            self.send(message, receipt.take());
        } else {
            let messages = [first].into_iter().chain(others).map(|to| self.message(to, reply_to, content.clone()));
            let messages = messages.collect::<Result<_>>()?;
            self.send_all(messages, transaction, receipt.take());
        }
        Ok(())
    }
}
