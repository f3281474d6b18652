//! A connected client: its frames become requests, and the engine's events become frames.

use std::collections::HashMap;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use tenantry_core::policy::Action;
use tenantry_core::text::Quoted;
use tenantry_core::{Error, ErrorKind, Result};

use super::deliver::{Label, write_error};
use super::draft::Draft;
use super::frame::{Frame, Version, Writer};
use super::names::{self, Aliases};
use super::pump::Protocol;
use super::transaction::Transactions;
use crate::address::{Address, Kind};
use crate::engine::{AckMode, Event, Reply, Settle, Subscribe, SubscriptionId, Verdict};
use crate::message::{Envelope, Message, MessageId};
use crate::port::{Commit, Port, Request};
use crate::selector::Selector;

/// Destinations whose checks a connection remembers.
const MAX_ENVELOPES: usize = 128;
const MAX_PREFETCH: usize = 32_767;
/// The most bytes in a subscription's id or durable name.
const MAX_NAME: usize = 2048;

pub(super) struct Session<'a> {
    port: Port<'a>,
    version: Version,
    aliases: Aliases,
    subscriptions: HashMap<Box<str>, SubscriptionId>,
    labels: FxHashMap<SubscriptionId, Label>,
    /// By `destination` header. The right to write lasts as long as the connection, so it is asked once.
    envelopes: HashMap<Box<str>, Arc<Envelope>>,
    latest: Option<(Box<str>, Arc<Envelope>)>,
    transactions: Transactions,
}

fn invalid(message: impl Into<String>) -> Error {
    ErrorKind::InvalidArgument.because(message)
}

pub(super) fn check_name(what: &str, name: &str) -> Result<()> {
    if name.len() > MAX_NAME {
        return Err(ErrorKind::TooLarge.because(format!("{what} has {} bytes; the limit is {MAX_NAME}", name.len())));
    }
    Ok(())
}

impl<'a> Protocol<'a> for Session<'a> {
    fn port(&mut self) -> &mut Port<'a> {
        &mut self.port
    }

    fn frame(&mut self, frame: &Frame<'_>, now: u64) -> Result<()> {
        if frame.command == "SEND" {
            let mut draft = Draft::read(frame);
            let receipt = draft.receipt.take().map(Into::into);
            let request = self.send(draft, now).unwrap_or_else(|why| Request::Done(Err(why)));
            self.port.submit(request, receipt);
            return Ok(());
        }
        let mut receipt = frame.get("receipt").map(Into::into);
        let done = |outcome: Result<()>| outcome.map(|()| Request::Done(Ok(())));
        let transaction = || frame.require("transaction");
        let request = match frame.command {
            "ACK" => self.settle(frame, Verdict::Ack),
            "NACK" if self.version == Version::V1_0 => Err(invalid("NACK needs STOMP 1.1 or later")),
            "NACK" => self.settle(frame, Verdict::Nack),
            "SUBSCRIBE" => done(self.subscribe(frame, &mut receipt)),
            "UNSUBSCRIBE" => done(self.unsubscribe(frame)),
            "BEGIN" => done(transaction().and_then(|name| self.transactions.begin(&name))),
            "ABORT" => done(transaction().and_then(|name| self.transactions.abort(&name))),
            "COMMIT" => transaction().and_then(|name| self.transactions.commit(&name)),
            "DISCONNECT" => {
                self.port.submit(Request::Done(Ok(())), receipt);
                self.port.close(None);
                return Ok(());
            }
            "CONNECT" | "STOMP" => return Err(invalid("the connection is already open")),
            other => return Err(ErrorKind::Malformed.because(format!("unknown STOMP command {}", Quoted(other)))),
        };
        self.port.submit(request.unwrap_or_else(|why| Request::Done(Err(why))), receipt);
        Ok(())
    }

    fn event(&mut self, event: Event, out: &mut Writer<'_>) {
        match event {
            Event::Message { subscription, message, redelivered } => {
                if let Some(label) = self.labels.get_mut(&subscription) {
                    label.write_message(out, (subscription, &message, redelivered), &self.aliases);
                }
            }
            Event::Reply(reply) => match *reply {
                Reply { receipt, error: Some(error) } => write_error(out, &error, receipt.as_deref()),
                Reply { receipt, error: None } => out.frame("RECEIPT", &[("receipt-id", &receipt.unwrap_or_default())]),
            },
            Event::EndOfBrowse(subscription) => {
                _ = self.labels.get(&subscription).map(|it| it.write_end_of_browse(out))
            }
        }
    }
}

impl<'a> Session<'a> {
    pub(super) fn new(port: Port<'a>, version: Version) -> Self {
        let (aliases, subscriptions, labels, envelopes) = Default::default();
        let transactions = Transactions::new(port.share.clone());
        Self { port, version, aliases, subscriptions, labels, envelopes, latest: None, transactions }
    }

    fn send(&mut self, mut draft: Draft<'_>, now: u64) -> Result<Request> {
        let transaction = draft.transaction.take();
        let is_bridge = self.port.caller.is_bridge();
        if is_bridge {
            draft.keep_path();
        }
        let messages = if is_bridge && self.port.broker.guard.enforces() {
            let message = draft.import(&mut self.port, now, |_| Ok(()))?.into();
            if transaction.is_none() {
                return Ok(Request::Send(message));
            }
            vec![message]
        } else {
            let destination = draft.destination.take().ok_or_else(|| invalid("SEND needs a 'destination' header"))?;
            let (envelope, others) = self.envelopes(&destination)?;
            if let Some(reply_to) = draft.reply_to.as_deref() {
                let members = self.aliases.resolve(reply_to, &mut self.port).map_err(|why| why.context("reply-to"))?;
                draft.set_reply_to(&mut self.port, members)?;
            }
            let first = Arc::new(draft.message(envelope, self.port.ids.advance().sequence, now)?);
            if others.is_empty() && transaction.is_none() {
                return Ok(Request::Send(first));
            }
            let copy =
                |envelope| Message { envelope, sequence: self.port.ids.advance().sequence, ..Message::clone(&first) };
            std::iter::once(first.clone()).chain(others.into_iter().map(copy).map(Arc::new)).collect()
        };
        match transaction {
            Some(name) => self.transactions.send(&name, messages).map(|()| Request::Done(Ok(()))),
            None => Ok(Request::Commit(Commit { messages, settles: Vec::new(), _staged: None }.into())),
        }
    }

    /// The envelope for a header's first member, and those for any others.
    fn envelopes(&mut self, header: &str) -> Result<(Arc<Envelope>, Vec<Arc<Envelope>>)> {
        if let Some((_, envelope)) = self.latest.as_ref().filter(|(latest, _)| **latest == *header) {
            return Ok((envelope.clone(), Vec::new()));
        }
        if let Some(envelope) = self.envelopes.get(header) {
            return Ok((envelope.clone(), Vec::new()));
        }
        let members = self.aliases.resolve(header, &mut self.port)?;
        let mut others = members.into_iter().map(|member| self.port.envelope(member)).collect::<Result<Vec<_>>>()?;
        let first = others.remove(0);
        if others.is_empty() && header.len() <= MAX_NAME {
            if self.envelopes.len() == MAX_ENVELOPES {
                self.envelopes.clear();
            }
            self.envelopes.extend(self.latest.replace((header.into(), first.clone())));
        }
        Ok((first, others))
    }

    fn settle(&mut self, frame: &Frame<'_>, verdict: Verdict) -> Result<Request> {
        let (subscription, message) = self.acknowledged(frame)?;
        let settle = Settle { subscription, message, verdict };
        let Some(transaction) = frame.get("transaction") else { return Ok(Request::Settle(settle)) };
        self.transactions.settle(&transaction, settle)?;
        Ok(Request::Settle(Settle { verdict: Verdict::Pending, ..settle }))
    }

    /// 1.2 echoes the `ack` header as `id`. Earlier versions, and some 1.2 clients, give the message's id.
    fn acknowledged(&self, frame: &Frame<'_>) -> Result<(Option<SubscriptionId>, MessageId)> {
        let id = match frame.get("id").filter(|_| self.version == Version::V1_2) {
            Some(id) => id,
            None => frame.require("message-id")?,
        };
        let (subscription, message) = match id.split_once('/') {
            Some((subscription, message)) => (subscription.parse().ok(), message),
            None => (frame.get("subscription").and_then(|name| self.subscriptions.get(&*name).copied()), &*id),
        };
        let unknown = |()| invalid(format!("unexpected acknowledgement: no message has the id {}", Quoted(&id)));
        Ok((subscription, message.trim().parse().map_err(unknown)?))
    }

    /// It answers by itself when it succeeds, since the receipt must come before the first message.
    fn subscribe(&mut self, frame: &Frame<'_>, receipt: &mut Option<Box<str>>) -> Result<()> {
        let destination = frame.require("destination")?;
        let id = match frame.get("id") {
            None if self.version == Version::V1_0 => format!("/subscription-to/{destination}").into(),
            _ => frame.require("id")?,
        };
        check_name("the subscription's id", &id)?;
        if self.subscriptions.contains_key(&*id) {
            return Err(invalid(format!("the subscription id {} is in use on this connection", Quoted(&id))));
        }
        let request = self.read_subscribe(frame, &destination)?;
        let (label, is_browser) = (Label::new(&id, &destination, request.ack != AckMode::Auto), request.browse);
        let (client, mut engine) = (self.port.id, self.port.engine());
        let subscription = engine.subscribe(client, request)?;
        engine.reply(client, receipt.take(), Ok(()));
        if is_browser {
            engine.start_browsing(client, subscription);
        }
        self.subscriptions.insert(id.into(), subscription);
        self.labels.insert(subscription, label);
        Ok(())
    }

    fn read_subscribe(&mut self, frame: &Frame<'_>, destination: &str) -> Result<Subscribe> {
        let addresses = self.aliases.resolve(destination, &mut self.port)?;
        addresses.iter().try_for_each(|address| self.port.check(Action::Read, address))?;
        let durable = frame.get("activemq.subscriptionName").map(String::from);
        if let Some(name) = &durable {
            check_name("the durable subscription's name", name)?;
            addresses.iter().try_for_each(|it| self.port.broker.guard.check_durable(&self.port.caller, it))?;
        }
        let (browse, has_topic) = (frame.is_set("browser"), addresses.iter().any(|address| !address.kind.is_queue()));
        if browse && (has_topic || self.version == Version::V1_0) {
            return Err(invalid("browsing needs a queue, and STOMP 1.1 or later"));
        }
        let ack = match frame.get("ack").as_deref().map(str::trim) {
            None | Some("auto") => AckMode::Auto,
            Some("client") => AckMode::Cumulative,
            Some("client-individual") => AckMode::Individual,
            Some(other) => {
                return Err(invalid(format!("ack is {}; use auto, client or client-individual", Quoted(other))));
            }
        };
        let prefetch = match frame.get("activemq.prefetchSize") {
            Some(text) => text.trim().parse().map_err(|_| invalid("activemq.prefetchSize must be a whole number"))?,
            None if durable.is_some() => 100,
            None if has_topic => MAX_PREFETCH,
            None => 1000,
        };
        Ok(Subscribe {
            addresses,
            selector: Selector::parse(&frame.get("selector").unwrap_or_default())?.map(Arc::new),
            ack,
            prefetch: prefetch.min(MAX_PREFETCH),
            durable,
            browse,
            exclusive: frame.is_set("activemq.exclusive"),
            no_local: frame.is_set("activemq.noLocal"),
        })
    }

    fn unsubscribe(&mut self, frame: &Frame<'_>) -> Result<()> {
        let (client, destination) = (self.port.id, frame.get("destination"));
        let durable = frame.get("activemq.subscriptionName");
        let subscription = match (frame.get("id"), &destination) {
            (Some(id), _) => self.subscriptions.get(&*id).copied(),
            (None, Some(name)) => self.labels.iter().find(|(_, label)| label.is_for(name)).map(|(id, _)| *id),
            (None, None) if durable.is_some() => None,
            (None, None) => return frame.require("id").map(drop),
        };
        if let Some((id, label)) = subscription.and_then(|id| self.labels.remove_entry(&id)) {
            self.subscriptions.remove(&label.id);
            self.port.engine().unsubscribe(client, id);
        }
        if frame.is_set("tenantry_delete") {
            for address in names::members(&frame.require("destination")?)? {
                self.delete(&address)?;
            }
        }
        durable.map_or(Ok(()), |name| self.port.engine().remove_durable(client, &name))
    }

    fn delete(&mut self, address: &Address) -> Result<()> {
        if address.kind != Kind::Queue {
            return Err(invalid("tenantry_delete deletes only queues"));
        }
        self.port.check(Action::Delete, address)?;
        let client = self.port.id;
        self.port.engine().delete_queue(client, address)
    }
}
