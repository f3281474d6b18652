//! One connection's open transactions. Nothing in them reaches the engine before COMMIT.

use std::collections::HashMap;
use std::sync::Arc;

use tenantry_core::text::Quoted;
use tenantry_core::{Error, ErrorKind, Result};

use crate::engine::{Settle, Share, Staged};
use crate::message::Message;
use crate::port::{Commit, Request};

/// Sends and acknowledgements in one transaction.
const MAX_STEPS: usize = 65_536;
/// What an empty transaction, and an acknowledgement, count as.
const OVERHEAD: usize = 256;

pub(super) struct Transactions {
    open: HashMap<Box<str>, Transaction>,
    share: Arc<Share>,
}

struct Transaction {
    messages: Vec<Arc<Message>>,
    settles: Vec<Settle>,
    staged: Staged,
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
        let mut staged = Staged::new(self.share.clone());
        staged.add(OVERHEAD + name.len())?;
        self.open.insert(name.into(), Transaction { messages: Vec::new(), settles: Vec::new(), staged, spoilt: None });
        Ok(())
    }

    fn make_room(&mut self, name: &str, steps: usize, bytes: usize) -> Result<&mut Transaction> {
        let transaction = self.open.get_mut(name).ok_or_else(|| unknown(name))?;
        let room =
            match transaction.messages.len() + transaction.settles.len() + steps {
                ..=MAX_STEPS => transaction.staged.add(bytes),
                _ => Err(ErrorKind::TooLarge
                    .because(format!("a transaction holds at most {MAX_STEPS} steps; commit sooner"))),
            };
        room.inspect_err(|why| transaction.spoilt = Some(why.clone()))?;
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
        self.open.remove(name).ok_or_else(|| unknown(name))
    }

    pub(super) fn abort(&mut self, name: &str) -> Result<()> {
        self.end(name).map(drop)
    }

    pub(super) fn commit(&mut self, name: &str) -> Result<Request> {
        let Transaction { messages, settles, staged, spoilt } = self.end(name)?;
        let commit = Request::Commit(Commit { messages, settles, _staged: Some(staged) }.into());
        spoilt.map_or(Ok(commit), |why| Err(why.context("the transaction is rolled back")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::address::Address;

    #[test]
    fn a_commit_that_waits_for_its_turn_still_counts() {
        let body = vec![0; 10 << 20].into();
        let message = Arc::new(Message { body, ..Message::sample(&Address::queue("q"), 1, &[]) });
        let (messages, mut transactions) = (vec![message; 25], Transactions::new(Share::new(None).into()));
        let mut commit = || {
            transactions.begin("t")?;
            _ = transactions.send("t", messages.clone());
            transactions.commit("t")
        };
        let waiting = commit().unwrap();
        assert!(commit().err().unwrap().to_string().contains("commit sooner"));
        drop(waiting);
        commit().unwrap();
    }
}
