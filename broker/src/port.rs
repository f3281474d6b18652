//! One connection's way into the broker, whatever its protocol: it checks requests, and applies them in batches.

use std::collections::VecDeque;
use std::sync::Arc;

use tenantry_core::policy::{Action, Creator, NO_REPLY_ACROSS_BRIDGE, QUARANTINE};
use tenantry_core::{Error, ErrorKind, Result};
use tokio::sync::Notify;

use crate::address::Address;
use crate::engine::{ClientId, Event, Settle, Share, Staged, Status};
use crate::guard::Caller;
use crate::hub::Locked;
use crate::message::{Envelope, Message, MessageId};
use crate::server::Shared;

/// The requests that come in numbers, and so share one hold of the lock.
pub(crate) enum Request {
    Send(Arc<Message>),
    Commit(Box<Commit>),
    Settle(Settle),
    /// Nothing is left to do but answer, in order.
    Done(Result<()>),
    Close(Option<Error>),
}

/// Messages and acknowledgements that stand or fall together.
pub(crate) struct Commit {
    pub(crate) messages: Vec<Arc<Message>>,
    pub(crate) settles: Vec<Settle>,
    /// A transaction counts against its tenant for as long as it waits for its turn.
    pub(crate) _staged: Option<Staged>,
}

pub(crate) struct Port<'a> {
    pub(crate) broker: &'a Shared,
    pub(crate) caller: Caller,
    pub(crate) id: ClientId,
    pub(crate) share: Arc<Share>,
    pub(crate) wake: Arc<Notify>,
    pub(crate) ids: MessageId,
    pending: VecDeque<(Request, Option<Box<str>>)>,
}

impl<'a> Port<'a> {
    pub(crate) fn open(broker: &'a Shared, caller: Caller, account: &str, name: Option<&str>) -> Result<Self> {
        let wake = Arc::new(Notify::new());
        let joined = broker.hub.lock().connect(account, caller.principal.clone(), name, wake.clone());
        let (id, share) = joined.map_err(|why| broker.guard.refuse(&caller, why))?;
        broker.guard.connected(&caller);
        Ok(Self {
            broker,
            caller,
            id,
            share,
            wake,
            ids: MessageId { producer: id, sequence: 0 },
            pending: VecDeque::new(),
        })
    }

    pub(crate) fn submit(&mut self, request: Request, receipt: Option<Box<str>>) {
        self.pending.push_back((request, receipt));
    }

    /// Whether requests are left for another turn.
    pub(crate) fn has_pending(&self) -> bool {
        !self.pending.is_empty()
    }

    /// The engine, ahead of any pending request. A [`turn`](Self::turn) must follow.
    pub(crate) fn engine(&self) -> Locked<'a> {
        let mut engine = self.broker.hub.lock_for(&self.share);
        engine.begin_turn(self.id);
        engine
    }

    /// Applies as many requests as is fair, and takes the next events if there is room for them.
    pub(crate) fn turn(&mut self, events: Option<&mut Vec<Event>>) -> Status {
        let mut engine = self.engine();
        while let Some((request, receipt)) = self.pending.pop_front() {
            let is_send = matches!(request, Request::Send(_));
            let may_go = match request {
                Request::Send(_) | Request::Commit(_) => engine.may_publish(self.id),
                Request::Settle(_) => engine.has_time(),
                Request::Done(_) | Request::Close(_) => true,
            };
            if !may_go {
                self.pending.push_front((request, receipt));
                break;
            }
            let outcome = match request {
                Request::Send(message) => engine.publish(self.id, &[message], &[]),
                Request::Commit(commit) => engine.publish(self.id, &commit.messages, &commit.settles),
                Request::Settle(settle) => engine.settle(self.id, &settle),
                Request::Done(outcome) => outcome,
                Request::Close(why) => {
                    engine.close(self.id, why);
                    continue;
                }
            };
            match outcome {
                // A bridge sends again from the refused message on, so none behind it may get through first.
                Err(why) if is_send && self.caller.is_bridge() => engine.close(self.id, Some(why)),
                outcome => engine.reply(self.id, receipt, outcome),
            }
        }
        engine.drain(self.id, events)
    }

    /// Closes the connection once the requests so far have been applied.
    pub(crate) fn close(&mut self, why: Option<Error>) {
        self.submit(Request::Close(why), None);
    }

    /// Gives back the memory of a burst.
    pub(crate) fn rest(&mut self) {
        self.pending.shrink_to(4);
    }

    pub(crate) fn check(&mut self, action: Action, address: &Address) -> Result<()> {
        let guard = &self.broker.guard;
        if !address.kind.is_temporary() {
            guard.check(&self.caller, action, address)?;
        } else {
            let creator = self.broker.hub.lock().creator(address);
            let creator = match &creator {
                Some((id, _)) if *id == self.id => Creator::ThisConnection,
                Some((_, Some(other))) => Creator::Other(other),
                _ => Creator::Unknown,
            };
            guard.check_temporary(&self.caller, action, address, creator)?;
        }
        if action != Action::Read && address.is_wildcard() {
            return Err(ErrorKind::InvalidArgument.because("wildcards only read; send to a full name"));
        }
        Ok(())
    }

    /// Checks a send, and stamps it.
    pub(crate) fn envelope(&mut self, destination: Address) -> Result<Arc<Envelope>> {
        self.check(Action::Write, &destination)?;
        let stamp = self.broker.guard.stamp(&self.caller, &destination);
        let sender = stamp.is_some().then(|| self.caller.label.clone());
        Ok(Arc::new(Envelope { destination, producer: self.id, sender, stamp }))
    }

    /// Checks a send by a bridge, whose word for the sender and the stamp is kept.
    pub(crate) fn bridged_envelope(
        &self,
        to: Address,
        sender: Option<&str>,
        stamp: Option<&str>,
    ) -> Result<Arc<Envelope>> {
        self.broker.guard.check_import(&self.caller, &to, stamp)?;
        if to.is_wildcard() {
            return Err(ErrorKind::InvalidArgument.because("wildcards only read; send to a full name"));
        }
        let stamp = stamp.map(Into::into).or_else(|| self.broker.guard.stamp(&self.caller, &to));
        let sender = Some(sender.map_or_else(|| self.caller.label.clone(), Into::into));
        Ok(Arc::new(Envelope { destination: to, producer: self.id, sender, stamp }))
    }

    /// The envelope for what a bridge brought and may not deliver.
    pub(crate) fn quarantine(&self) -> Arc<Envelope> {
        let sender = Some(self.caller.label.clone());
        Arc::new(Envelope { destination: Address::queue(QUARANTINE), producer: self.id, sender, stamp: None })
    }

    /// Checks a `reply-to`. One that a bridge may not use is replaced, rather than its message refused.
    pub(crate) fn check_reply_to(&mut self, members: &[Address]) -> Result<Option<Address>> {
        let is_replaced = self.caller.is_bridge() && members.iter().any(|it| &*it.name == NO_REPLY_ACROSS_BRIDGE);
        match members.iter().filter(|_| !is_replaced).try_for_each(|member| self.check(Action::Write, member)) {
            Ok(()) if !is_replaced => Ok(None),
            Err(why) if !self.caller.is_bridge() => Err(why.context("reply-to")),
            _ => Ok(Some(Address::queue(NO_REPLY_ACROSS_BRIDGE))),
        }
    }
}

impl Drop for Port<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() && self.broker.hub.has_failed() {
            return;
        }
        // The socket may have failed with acknowledgements or a reason to close still pending.
        self.turn(None);
        let mut engine = self.engine();
        let why = engine.why_closed(self.id);
        engine.disconnect(self.id);
        drop(engine);
        self.broker.guard.disconnected(&self.caller, why.as_ref());
    }
}
