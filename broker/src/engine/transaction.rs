//! One connection's open transactions. Their messages reach the engine only at the commit.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use tenantry_core::text::Quoted;
use tenantry_core::{Error, ErrorKind, Result};

use super::throttle::TransactionBytes;
use super::{Settle, Throttle};
use crate::guard::Outgoing;

/// The most sends and acknowledgements in one transaction.
const MAX_STEPS: usize = 65_536;
/// The bytes that an empty transaction counts as, and each acknowledgement in it.
const OVERHEAD: usize = 256;

/// The first refusal within a transaction, which makes its commit fail.
///
/// It is shared, because the engine may refuse an acknowledgement after the commit has already been queued behind it.
pub(super) type Failure = Arc<OnceLock<Error>>;

pub(super) struct Transactions {
    open: HashMap<Box<str>, Transaction>,
    throttle: Arc<Throttle>,
    /// Whether the tenant's limit on bytes binds this client.
    is_limited: bool,
    /// How many of the open transactions hold an acknowledgement.
    acknowledging: usize,
}

/// Messages and acknowledgements that are stored together, or not at all.
pub(super) struct Transaction {
    pub(super) messages: Vec<Outgoing>,
    pub(super) settles: Vec<Settle>,
    bytes: TransactionBytes,
    failure: Failure,
}

impl Transaction {
    /// Makes the commit fail if the transaction holds an acknowledgement.
    pub(super) fn doom_if_acknowledging(&self, why: &Error) {
        if !self.settles.is_empty() {
            self.failure.get_or_init(|| why.clone());
        }
    }

    /// Fails if any operation within the transaction was refused.
    pub(super) fn check(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |why| Err(why.clone().context("the transaction is rolled back")))
    }
}

fn unknown(name: &str) -> Error {
    ErrorKind::InvalidArgument.because(format!("invalid transaction id {}; begin the transaction first", Quoted(name)))
}

impl Transactions {
    pub(super) fn new(throttle: Arc<Throttle>, is_limited: bool) -> Self {
        Self { open: HashMap::new(), throttle, is_limited, acknowledging: 0 }
    }

    pub(super) fn begin(&mut self, name: &str) -> Result<()> {
        if self.open.contains_key(name) {
            return Err(ErrorKind::InvalidArgument.because(format!("transaction {} has already begun", Quoted(name))));
        }
        let mut bytes = TransactionBytes::new(self.throttle.clone());
        bytes.add(OVERHEAD + name.len())?;
        bytes.add_limited(if self.is_limited { OVERHEAD + name.len() } else { 0 })?;
        let (messages, settles, failure) = Default::default();
        self.open.insert(name.into(), Transaction { messages, settles, bytes, failure });
        Ok(())
    }

    /// Makes the commit of a transaction fail, if it is open.
    pub(super) fn doom(&self, name: &str, why: &Error) {
        self.open.get(name).map(|transaction| transaction.failure.get_or_init(|| why.clone()));
    }

    fn make_room(&mut self, name: &str, steps: usize, bytes: usize) -> Result<&mut Transaction> {
        let transaction = self.open.get_mut(name).ok_or_else(|| unknown(name))?;
        if transaction.messages.len() + transaction.settles.len() + steps > MAX_STEPS {
            let message = format!("a transaction holds at most {MAX_STEPS} steps; commit sooner");
            return Err(ErrorKind::TooLarge.because(message));
        }
        transaction.bytes.add(bytes)?;
        Ok(transaction)
    }

    pub(super) fn send(&mut self, name: &str, messages: Vec<Outgoing>) -> Result<()> {
        let bytes = messages.iter().map(|message| message.size()).sum();
        let limited = if self.is_limited { bytes } else { 0 };
        let transaction = self.make_room(name, messages.len(), bytes)?;
        transaction.bytes.add_limited(limited).map(|()| transaction.messages.extend(messages))
    }

    /// Adds an acknowledgement, and gives the place in which to record it if the engine refuses it.
    pub(super) fn settle(&mut self, name: &str, settle: Settle) -> Result<Failure> {
        let transaction = self.make_room(name, 1, OVERHEAD)?;
        transaction.settles.push(settle);
        let (is_first, failure) = (transaction.settles.len() == 1, transaction.failure.clone());
        self.acknowledging += usize::from(is_first);
        Ok(failure)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Transaction> {
        self.open.values()
    }

    pub(super) fn any_acknowledges(&self) -> bool {
        self.acknowledging > 0
    }

    /// Closes a transaction. It goes on counting against its tenant until it is dropped.
    pub(super) fn end(&mut self, name: &str) -> Result<Transaction> {
        let transaction = self.open.remove(name).ok_or_else(|| unknown(name))?;
        self.acknowledging -= usize::from(!transaction.settles.is_empty());
        Ok(transaction)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::address::Address;
    use crate::message::Message;

    #[test]
    fn a_commit_that_waits_for_its_turn_still_counts() {
        let body = vec![0; 10 << 20].into();
        let message = Outgoing::from(Message { body, ..Message::sample(&Address::queue("q"), 1, &[]) });
        let (messages, mut transactions) = (vec![message; 25], Transactions::new(Arc::default(), false));
        let mut commit = || {
            transactions.begin("t")?;
            let sent = transactions.send("t", messages.clone());
            transactions.end("t").and_then(|transaction| sent.map(|()| transaction))
        };
        let waiting = commit().unwrap();
        assert!(commit().err().unwrap().to_string().contains("commit sooner"));
        drop(waiting);
        commit().unwrap();
    }
}
