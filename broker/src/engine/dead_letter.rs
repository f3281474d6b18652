//! Dead letters: the messages that a consumer rejected, that expired, or that the far end of a link refused.

use std::sync::Arc;

use tenantry_core::policy::properties::{FAILURE_CAUSE, ORIGINAL_DESTINATION, ORIGINAL_EXPIRATION};
use tenantry_core::policy::{COMMON_DEAD_LETTER_QUEUE, Quota, Role};

use super::journal::Owner;
use super::queue::Entry;
use super::{Engine, QueueId};
use crate::address::Address;
use crate::message::Message;

/// The bytes of dead letters that one batch makes on a full disk, where they must fit in the store's reserve.
const STEP_ON_FULL_DISK: usize = 128 << 10;

/// Why a message becomes a dead letter.
#[derive(Clone, Copy)]
pub(super) enum Cause<'a> {
    Rejected(&'a str),
    Expired,
    /// The far end of a link refused it, for this reason.
    HandedBack(&'a str),
}

impl Engine {
    /// Copies a message to its dead-letter queue, and says whether the copy has to wait for the store to sync it.
    ///
    /// The tenant's limit on bytes does not apply if the copy is charged to the same account as the message that it
    /// replaces. As on ActiveMQ, a message that is not persistent is dropped instead, and so is one for a topic
    /// subscription that is not durable. Those two rules do not apply to a message that a peer broker refused, since no
    /// consumer has seen it.
    pub(super) fn dead_letter(&mut self, from: QueueId, key: u64, entry: &Entry, cause: Cause<'_>) -> bool {
        let message = &*entry.message;
        let Some(queue) = self.queues.get(&from) else { return false };
        let (account, source) = (queue.account, &message.envelope.destination);
        let is_handed_back = matches!(cause, Cause::HandedBack(_));
        if !is_handed_back && (!message.persistent || !queue.makes_dead_letters()) {
            return false;
        }
        // A guest could otherwise fill the owner's quota with dead letters, one for each of its subscriptions.
        if self.is_guests_copy(queue, source) || queue.is_purged(message) {
            return false;
        }
        let name = match source.kind.is_temporary() {
            true => self.policy.temporary_dead_letter_queue(&self.accounts[account].name),
            false if is_handed_back => self.policy.hand_back_queue(&source.name),
            false => self.policy.dead_letter_queue(&source.name),
        };
        let address = self.within_limit(Address::queue(name.as_deref().unwrap_or(COMMON_DEAD_LETTER_QUEUE)), source);
        let expiration = message.expires.to_string();
        let mut notes = vec![(
            FAILURE_CAUSE,
            match cause {
                Cause::Expired => "the message expired",
                Cause::Rejected(reason) | Cause::HandedBack(reason) => reason,
            },
        )];
        notes.extend((message.expires != 0).then_some((ORIGINAL_EXPIRATION, expiration.as_str())));
        // A dead letter that is rejected again returns to its queue, and must still name where it was first sent.
        let first = message.properties.header(ORIGINAL_DESTINATION).filter(|_| address == *source);
        notes.extend(first.map(|first| (ORIGINAL_DESTINATION, first)));
        let mut letter = Message { expires: 0, ..message.redirected(address.clone(), self.ids.advance(), &notes) };
        if address == *source && first.is_none() {
            letter.properties.retain(|name| name != ORIGINAL_DESTINATION);
        }
        // A letter that moves to another account frees its sender's quota, and so must be bounded by the other's.
        let owner = self.owner_account(&address, "");
        let wanted = self.accounts[owner].usage.bytes.get() + letter.size() as u64;
        if owner != account
            && !is_handed_back
            && self.accounts[owner].check(Quota::Bytes, Role::Tenant, wanted).is_err()
        {
            return false;
        }
        if !self.holds(&address) {
            self.accounts[account].usage.dead_letters += 1;
            return self.schedule(account, letter.into(), account);
        }
        let Ok(queue) = self.named_queue(&address, Role::Local) else { return false };
        let is_waiting = self.enqueue(queue, Arc::new(letter), account, Some((from, key)));
        self.accounts[account].usage.dead_letters += u64::from(!is_waiting);
        is_waiting
    }

    /// Chooses between the dead-letter queue `own` and its tenant's `overflow.DLQ`. The second is used if `own` does
    /// not exist and the tenant's dead-letter queues already make up half of its limit on destinations. A wildcard
    /// subscription could otherwise make a dead-letter queue for each of any number of topics.
    fn within_limit(&mut self, own: Address, source: &Address) -> Address {
        // The limit already bounds the queues, and so theirs. An inbox's dead letters must also stay with its agent.
        if source.kind.is_queue() || self.queues.named.contains_key(&own.name) {
            return own;
        }
        let account = self.owner_account(&own, "");
        let account = &self.accounts[account];
        if account.check(Quota::Destinations, Role::Tenant, 2 * account.dead_letter_queues + 1).is_ok() {
            return own;
        }
        let overflow = self.policy.overflow_dead_letter_queue(&account.name);
        // The dead letter must not return to the queue that it came from, or a bridge would be given the message that
        // it has just refused.
        Some(Address::queue(overflow.as_deref().unwrap_or(COMMON_DEAD_LETTER_QUEUE)))
            .filter(|it| it != source)
            .unwrap_or(own)
    }

    /// Removes the messages that have expired, and makes dead letters of the persistent ones.
    pub(super) fn dead_letter_expired(&mut self) {
        for (queue, key, entry) in std::mem::take(&mut self.deferred.expired) {
            if entry.message.persistent && self.commons.store().is_full {
                self.postpone_dead_letter(queue, key, entry);
            } else {
                self.end_expired(queue, key, entry);
            }
        }
    }

    fn end_expired(&mut self, queue: QueueId, key: u64, entry: Entry) {
        let owner = if entry.message.persistent { Owner::Broker } else { Owner::Nobody };
        self.owned_by(owner, |engine| {
            engine.dead_letter(queue, key, &entry, Cause::Expired);
            engine.discard(queue, key, entry);
        });
    }

    pub(super) fn postpone_dead_letter(&mut self, id: QueueId, key: u64, entry: Entry) {
        if let Some(queue) = self.queues.get(&id) {
            self.accounts[queue.account].expired_on_full_disk += entry.message.size();
            self.journal.expired_on_full_disk.push_back((queue.account, id, key, entry));
        }
    }

    /// Makes dead letters of the next few messages that expired while the disk was full.
    pub(super) fn dead_letter_some_on_full_disk(&mut self) {
        let mut bytes = 0;
        while bytes < STEP_ON_FULL_DISK
            && let Some((account, queue, key, entry)) = self.journal.expired_on_full_disk.pop_front()
        {
            bytes += entry.message.size();
            self.accounts[account].expired_on_full_disk -= entry.message.size();
            self.end_expired(queue, key, entry);
        }
    }
}
