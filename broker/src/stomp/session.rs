//! A connected client: its frames become requests, and the engine's events become frames.

use std::collections::HashMap;

use tenantry_core::text::Quoted;
use tenantry_core::{Error, ErrorKind, Result};

use super::deliver::write_error;
use super::draft::Draft;
use super::frame::{Frame, Version, Writer};
use super::names::Aliases;
use super::pump::Protocol;
use super::subscriptions::Subscriptions;
use crate::address::Address;
use crate::engine::{Connection, Disposition, Event, Receipt, Reply, Settle};
use crate::guard::{Outgoing, Writable};

/// The most destinations whose checks a connection remembers.
const MAX_REMEMBERED: usize = 128;
/// The most bytes in a client id, a subscription's id or a durable subscription's name.
const MAX_NAME: usize = 2048;

pub(super) struct Session<'a> {
    connection: Connection<'a>,
    version: Version,
    aliases: Aliases,
    subscriptions: Subscriptions,
    /// The destinations that have been checked, by their `destination` header.
    checked: HashMap<Box<str>, Writable>,
    /// The latest of them is kept apart, because comparing a header is cheaper than hashing it.
    latest: Option<(Box<str>, Writable)>,
}

pub(super) fn invalid(message: impl Into<String>) -> Error {
    ErrorKind::InvalidArgument.because(message)
}

pub(super) fn check_name(what: &str, name: &str) -> Result<()> {
    if name.len() > MAX_NAME {
        return Err(ErrorKind::TooLarge.because(format!("{what} has {} bytes; the limit is {MAX_NAME}", name.len())));
    }
    Ok(())
}

impl<'a> Protocol<'a> for Session<'a> {
    fn connection(&mut self) -> &mut Connection<'a> {
        &mut self.connection
    }

    fn frame(&mut self, frame: &Frame<'_>, now: u64) -> Result<()> {
        if frame.command == "SEND" {
            self.send(Draft::read(frame), now);
            return Ok(());
        }
        let (connection, mut receipt) = (&mut self.connection, frame.get("receipt").map(Into::into));
        let transaction = || frame.require("transaction");
        let outcome = match frame.command {
            "ACK" | "NACK" => {
                self.settle(frame, receipt);
                return Ok(());
            }
            "SUBSCRIBE" | "SUB" => self.subscriptions.add(frame, connection, &mut self.aliases, &mut receipt),
            "UNSUBSCRIBE" | "UNSUB" => self.subscriptions.remove(frame, connection, &self.aliases),
            "BEGIN" => transaction().map(|name| connection.begin(&name, receipt.take())),
            "ABORT" => transaction().map(|name| connection.abort(&name, receipt.take())),
            "COMMIT" => transaction().map(|name| connection.commit(&name, receipt.take())),
            "DISCONNECT" => {
                connection.answer(Ok(()), receipt);
                connection.close(None);
                return Ok(());
            }
            "CONNECT" | "STOMP" => return Err(invalid("the connection is already open")),
            other => return Err(ErrorKind::Malformed.because(format!("unknown STOMP command {}", Quoted(other)))),
        };
        connection.answer(outcome, receipt);
        Ok(())
    }

    fn event(&mut self, event: Event, out: &mut Writer<'_>) {
        match event {
            Event::Message { subscription, message, redelivered } => {
                if let Some(label) = self.subscriptions.label(subscription) {
                    label.write_message(out, (subscription, &message, redelivered), &self.aliases, &self.connection);
                }
            }
            Event::Reply(reply) => match *reply {
                Reply { receipt, error: Some(error) } => write_error(out, &error, receipt.as_deref()),
                Reply { receipt, error: None } => out.frame("RECEIPT", &[("receipt-id", &receipt.unwrap_or_default())]),
            },
            Event::Ended(subscription, why) => self.subscriptions.write_end(subscription, &why, out),
            Event::Answer(answer) => self.subscriptions.write_answer(&answer, out),
            Event::EndOfBrowse(subscription) => {
                _ = self.subscriptions.label(subscription).map(|it| it.write_end_of_browse(out))
            }
        }
    }
}

impl<'a> Session<'a> {
    pub(super) fn new(connection: Connection<'a>, version: Version) -> Self {
        let (aliases, checked) = Default::default();
        Self { connection, version, aliases, subscriptions: Subscriptions::new(version), checked, latest: None }
    }

    fn send(&mut self, mut draft: Draft<'_>, now: u64) {
        let (receipt, transaction) = (draft.receipt.take().map(Into::into), draft.transaction.take());
        match self.messages(draft, now) {
            Ok((message, others)) if others.is_empty() && transaction.is_none() => {
                self.connection.send(message, receipt)
            }
            Ok((first, mut messages)) => {
                messages.insert(0, first);
                self.connection.send_all(messages, transaction.as_deref(), receipt);
            }
            Err(why) => self.connection.refuse(why, transaction.as_deref(), receipt),
        }
    }

    /// The message for a destination's first member, and those for any others.
    fn messages(&mut self, mut draft: Draft<'_>, now: u64) -> Result<(Outgoing, Vec<Outgoing>)> {
        if self.connection.caller().is_bridge() {
            draft.keep_path();
        } else {
            draft.check_supported()?;
        }
        if self.connection.is_checked_as_bridge() {
            return Ok((draft.import(&mut self.connection, now, |_| Ok(()))?, Vec::new()));
        }
        let destination = draft.destination.take().ok_or_else(|| invalid("SEND needs a 'destination' header"))?;
        let (first, others) = self.check_write(&destination)?;
        let members = match draft.reply_to.as_deref().filter(|text| !text.trim().is_empty()) {
            Some(text) => self.aliases.resolve(text, &mut self.connection).map_err(|why| why.context("reply-to"))?,
            None => Vec::new(),
        };
        let reply_to = draft.check_reply_to(&self.connection, members)?;
        let content = draft.content(now)?;
        let mut message = |to, content| self.connection.message(to, reply_to.as_ref(), content);
        let others = others.into_iter().map(|to| message(to, content.clone())).collect();
        Ok((message(first, content), others))
    }

    /// Checks a `destination` header, and gives its first member and any others.
    fn check_write(&mut self, header: &str) -> Result<(Writable, Vec<Writable>)> {
        let latest = self.latest.as_ref().filter(|(latest, _)| **latest == *header).map(|(_, it)| it);
        if let Some(known) = latest.or_else(|| self.checked.get(header)).filter(|it| self.connection.is_current(it)) {
            return Ok((known.clone(), Vec::new()));
        }
        let members = self.aliases.resolve(header, &mut self.connection)?;
        // As on ActiveMQ, a queue that is named twice gets one copy.
        let is_new = |(index, it): &(usize, &Address)| !it.kind.is_queue() || !members[..*index].contains(it);
        let checked = members.iter().enumerate().filter(is_new).map(|(_, it)| self.connection.check_write(it.clone()));
        let mut others = checked.collect::<Result<Vec<_>>>()?;
        let first = others.remove(0);
        if others.is_empty() && header.len() <= MAX_NAME {
            if self.checked.len() == MAX_REMEMBERED {
                self.checked.clear();
            }
            self.checked.extend(self.latest.replace((header.into(), first.clone())));
        }
        Ok((first, others))
    }

    fn settle(&mut self, frame: &Frame<'_>, receipt: Receipt) {
        let transaction = frame.get("transaction");
        match self.read_settle(frame) {
            Ok(settle) => self.connection.settle(settle, transaction.as_deref(), receipt),
            Err(why) => self.connection.refuse(why, transaction.as_deref(), receipt),
        }
    }

    /// STOMP 1.2 echoes the `ack` header as `id`. Earlier versions, and some 1.2 clients, give the message's id.
    fn read_settle(&self, frame: &Frame<'_>) -> Result<Settle> {
        let disposition = match frame.command {
            "ACK" => Disposition::Ack,
            _ if self.version == Version::V1_0 => return Err(invalid("NACK needs STOMP 1.1 or later")),
            _ => Disposition::Reject,
        };
        let id = match frame.get("id").filter(|_| self.version == Version::V1_2) {
            Some(id) => id,
            None => frame.require("message-id")?,
        };
        let (subscription, message) = match id.split_once('/') {
            Some((subscription, message)) => (subscription.parse().ok(), message),
            None => (frame.get("subscription").and_then(|name| self.subscriptions.named(&name)), &*id),
        };
        let unknown = |()| invalid(format!("unexpected acknowledgement: no message has the id {}", Quoted(&id)));
        Ok(Settle { subscription, message: message.trim().parse().map_err(unknown)?, disposition })
    }
}
