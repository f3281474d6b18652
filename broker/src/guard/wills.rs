//! MQTT wills. One is checked when it is set, and again when it is sent.

use tenantry_core::Result;
use tenantry_core::policy::Creator;

use super::{Caller, Guard, Outgoing};
use crate::address::Address;
use crate::message::{Content, MessageId};

/// A message that its sender was allowed to send when it connected.
pub(crate) struct Will {
    caller: Caller,
    destination: Address,
    reply_to: Option<Address>,
    content: Content,
    /// For how many seconds after the connection's end it is held back.
    pub(crate) delay: u32,
    size: u64,
}

impl Will {
    pub(crate) fn caller(&self) -> &Caller {
        &self.caller
    }

    /// Takes up the certificate that its sender has by now.
    pub(crate) fn set_caller(&mut self, caller: Caller) {
        self.caller = caller;
    }

    /// The bytes that count against its sender's tenant.
    pub(crate) fn size(&self) -> u64 {
        self.size
    }
}

impl Guard {
    /// The names must be stored ones.
    pub(crate) fn check_will(
        &self,
        caller: &Caller,
        (destination, reply_to): (Address, Option<Address>),
        content: Content,
        delay: u32,
    ) -> Result<Will> {
        let will = Will { caller: caller.clone(), destination, reply_to, content, delay, size: 0 };
        let size = self
            .stamp_will(&will, MessageId { producer: 0, sequence: 0 })
            .map_err(|why| why.context("the will"))?
            .size();
        Ok(Will { size: size as u64, ..will })
    }

    /// Fails if the will's sender is no longer admitted, or has lost the right. Its time to live starts `now`.
    pub(crate) fn check_will_again(&self, mut will: Will, id: MessageId, now: u64) -> Result<Outgoing> {
        if let Some(who) = will.caller.principal.as_deref().filter(|_| self.enforces()) {
            self.trust.policy().recheck(who, now / 1000)?;
        }
        let content = &mut will.content;
        if content.expires != 0 {
            content.expires = now + (content.expires - content.timestamp);
        }
        (content.received, content.timestamp) = (now, now);
        self.stamp_will(&will, id)
    }

    fn stamp_will(
        &self,
        Will { caller, destination, reply_to, content, .. }: &Will,
        id: MessageId,
    ) -> Result<Outgoing> {
        let to = self.check_write(caller, id.producer, destination.clone(), Creator::Unknown)?;
        self.check_schedule(caller, &to, &content.properties)?;
        let reply_to = reply_to.clone().map(|it| self.check_reply_to(caller, it, Creator::Unknown)).transpose()?;
        Ok(to.message(id.sequence, reply_to.as_ref(), content.clone()))
    }
}
