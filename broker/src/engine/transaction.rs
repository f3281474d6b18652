//! One connection's open transactions. Their messages reach the engine only at the commit.

use std::collections::HashMap;
use std::sync::Arc;

use tenantry_core::text::Quoted;
use tenantry_core::{Error, ErrorKind, Result};

use super::throttle::TransactionBytes;
use super::unsettled::Span;
use super::{SubscriptionId, Throttle};
use crate::guard::Outgoing;

/// The most sends and acknowledgements in one transaction.
const MAX_STEPS: usize = 65_536;
/// The bytes that an empty transaction counts as, and each acknowledgement in it.
const OVERHEAD: usize = 256;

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
    pub(super) settles: Vec<Span>,
    bytes: TransactionBytes,
    /// The first refusal within it, which makes its commit fail.
    failure: Option<Error>,
}

impl Transaction {
    /// Fails if any operation within the transaction was refused.
    pub(super) fn check(&self) -> Result<()> {
        self.failure.as_ref().map_or(Ok(()), |why| Err(why.clone().context("the transaction is rolled back")))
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
    pub(super) fn doom(&mut self, name: &str, why: &Error) {
        self.open.get_mut(name).map(|transaction| transaction.failure.get_or_insert_with(|| why.clone()));
    }

    /// Makes the commits fail that would acknowledge a message of a subscription which the broker has ended.
    pub(super) fn doom_readers_of(&mut self, subscription: SubscriptionId, why: &Error) {
        for it in self.open.values_mut().filter(|it| it.settles.iter().any(|span| span.subscription == subscription)) {
            it.failure.get_or_insert_with(|| why.clone());
        }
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

    pub(super) fn settle(&mut self, name: &str, span: Span) -> Result<()> {
        let transaction = self.make_room(name, 1, OVERHEAD)?;
        transaction.settles.push(span);
        self.acknowledging += usize::from(transaction.settles.len() == 1);
        Ok(())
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
