//! One connection's open transactions. Nothing in them reaches the engine before COMMIT.

use std::collections::HashMap;
use std::sync::Arc;

use tenantry_core::text::Quoted;
use tenantry_core::{Error, ErrorKind, Result};

use crate::engine::{Settle, Share};
use crate::message::Message;
use crate::port::Request;

/// Sends and acknowledgements in one transaction.
const MAX_STEPS: usize = 65_536;
/// What an empty transaction, and an acknowledgement, count as.
const OVERHEAD: usize = 256;

pub(super) struct Transactions {
    open: HashMap<Box<str>, Transaction>,
    share: Arc<Share>,
}

#[derive(Default)]
struct Transaction {
    messages: Vec<Arc<Message>>,
    settles: Vec<Settle>,
    bytes: usize,
    /// A step that went past a limit, which makes the whole transaction fail.
    spoilt: Option<Error>,
}

fn unknown(name: &str) -> Error {
    ErrorKind::InvalidArgument.because(format!("invalid transaction id {}; send BEGIN first", Quoted(name)))
}

impl Transactions {
    pub(super) fn new(share: Arc<Share>) -> Self {
        Self { open: HashMap::new(), share }
    }

    pub(super) fn begin(&mut self, name: &str) -> Result<()> {
        if self.open.contains_key(name) {
            return Err(ErrorKind::InvalidArgument.because(format!("transaction {} has already begun", Quoted(name))));
        }
        let bytes = OVERHEAD + name.len();
        self.share.stage(bytes)?;
        self.open.insert(name.into(), Transaction { bytes, ..Transaction::default() });
        Ok(())
    }

    fn make_room(&mut self, name: &str, steps: usize, bytes: usize) -> Result<&mut Transaction> {
        let transaction = self.open.get_mut(name).ok_or_else(|| unknown(name))?;
        let room =
            match transaction.messages.len() + transaction.settles.len() + steps {
                ..=MAX_STEPS => self.share.stage(bytes),
                _ => Err(ErrorKind::TooLarge
                    .because(format!("a transaction holds at most {MAX_STEPS} steps; commit sooner"))),
            };
        room.inspect_err(|why| transaction.spoilt = Some(why.clone()))?;
        transaction.bytes += bytes;
        Ok(transaction)
    }

    pub(super) fn send(&mut self, name: &str, messages: Vec<Arc<Message>>) -> Result<()> {
        let bytes = messages.iter().map(|message| message.size()).sum();
        self.make_room(name, messages.len(), bytes).map(|transaction| transaction.messages.extend(messages))
    }

    pub(super) fn settle(&mut self, name: &str, settle: Settle) -> Result<()> {
        self.make_room(name, 1, OVERHEAD).map(|transaction| transaction.settles.push(settle))
    }

    fn end(&mut self, name: &str) -> Result<Transaction> {
        self.open.remove(name).ok_or_else(|| unknown(name)).inspect(|ended| self.share.unstage(ended.bytes))
    }

    pub(super) fn abort(&mut self, name: &str) -> Result<()> {
        self.end(name).map(drop)
    }

    pub(super) fn commit(&mut self, name: &str) -> Result<Request> {
        let Transaction { messages, settles, spoilt, .. } = self.end(name)?;
        spoilt.map_or(Ok(Request::Commit(messages, settles)), |why| Err(why.context("the transaction is rolled back")))
    }
}

impl Drop for Transactions {
    fn drop(&mut self) {
        self.share.unstage(self.open.values().map(|transaction| transaction.bytes).sum());
    }
}
