//! Dead letters: the messages that a consumer rejected, that expired, or that the far end of a link refused.

use std::sync::Arc;

use tenantry_core::policy::properties::{FAILURE_CAUSE, ORIGINAL_DESTINATION, ORIGINAL_EXPIRATION};
use tenantry_core::policy::{COMMON_DEAD_LETTER_QUEUE, Role};

use super::queue::Purpose;
use super::{Engine, QueueId};
use crate::address::Address;
use crate::message::Message;

/// Why a message becomes a dead letter.
#[derive(Clone, Copy)]
pub(super) enum Cause<'a> {
    Rejected,
    Expired,
    /// The far end of a link refused it, for this reason.
    HandedBack(&'a str),
}

impl Engine {
    /// Copies a message to its dead-letter queue, and says whether that has to wait for a commit.
    ///
    /// The tenant's limits do not apply, because the copy replaces a message that already counted. As on ActiveMQ, a
    /// message that is not persistent is dropped instead, and so is one for a topic subscription that is not durable.
    /// What a link hands back is always kept, since no consumer has seen it.
    pub(super) fn dead_letter(&mut self, from: QueueId, message: &Message, cause: Cause<'_>) -> bool {
        let Some(queue) = self.queues.get(&from) else { return false };
        let (account, source) = (queue.account, &message.envelope.destination);
        let is_handed_back = matches!(cause, Cause::HandedBack(_));
        if !is_handed_back && (!message.persistent || matches!(queue.purpose, Purpose::Private(_))) {
            return false;
        }
        let name = match source.kind.is_temporary() {
            true => self.policy.temporary_dead_letter_queue(&self.accounts[account].name),
            false if is_handed_back => self.policy.hand_back_queue(&source.name),
            false => self.policy.dead_letter_queue(&source.name),
        };
        let address = Address::queue(name.as_deref().unwrap_or(COMMON_DEAD_LETTER_QUEUE));
        let expiration = message.expires.to_string();
        let mut notes = vec![(
            FAILURE_CAUSE,
            match cause {
                Cause::Rejected => "the consumer rejected the message with a NACK",
                Cause::Expired => "the message expired",
                Cause::HandedBack(reason) => reason,
            },
        )];
        notes.extend((message.expires != 0).then_some((ORIGINAL_EXPIRATION, expiration.as_str())));
        // A dead letter that is rejected again returns to its queue, and must still name where it was first sent.
        let first = message.properties.get(ORIGINAL_DESTINATION).filter(|_| address == *source);
        notes.extend(first.map(|first| (ORIGINAL_DESTINATION, first)));
        let letter = Message { expires: 0, ..message.redirected(address.clone(), self.ids.advance(), &notes) };
        self.accounts[account].usage.dead_letters += 1;
        self.named_queue(&address, Role::Local).is_ok_and(|queue| self.enqueue(queue, Arc::new(letter), account))
    }

    /// Ends the messages that have expired. While the disk is full, those that would become dead letters wait.
    pub(super) fn dead_letter_expired(&mut self) {
        for (queue, key, entry) in std::mem::take(&mut self.agenda.expired) {
            if entry.message.persistent && self.journal.check_space().is_err() {
                if let Some(queue) = self.queues.get(&queue) {
                    self.accounts[queue.account].expired_on_full_disk += entry.message.size();
                }
                self.journal.expired_on_full_disk.push((queue, key, entry));
            } else {
                self.dead_letter(queue, &entry.message, Cause::Expired);
                self.discard(queue, key, entry);
            }
        }
    }
}
