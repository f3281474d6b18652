//! A connected client: its frames become requests, and the engine's events become frames.

use tenantry_core::text::Quoted;
use tenantry_core::{Error, ErrorKind, Result};

use super::deliver::write_error;
use super::draft::Draft;
use super::frame::{Frame, Version, Writer};
use super::names::Aliases;
use super::peer::Peer;
use super::subscriptions::Subscriptions;
use super::wrapping::for_link;
use crate::engine::{Connection, Delivered, Disposition, Event, Extent, Receipt, Remembered, Reply, Settle};
use crate::guard::Writable;
use crate::message::SenderId;

pub(crate) struct Session<'a> {
    connection: Connection<'a>,
    version: Version,
    aliases: Aliases,
    subscriptions: Subscriptions,
    /// The destinations that have been checked, by their `destination` header.
    checked: Remembered,
    /// Whether it is a bridge that wraps messages.
    wraps: bool,
}

pub(super) fn invalid(message: impl Into<String>) -> Error {
    ErrorKind::InvalidArgument.because(message)
}

impl<'a> Peer<'a> for Session<'a> {
    fn connection(&mut self) -> &mut Connection<'a> {
        &mut self.connection
    }

    fn frame(&mut self, frame: &Frame<'_>, now: u64) -> Result<()> {
        if frame.command == "SEND" {
            self.send(&mut Draft::read(frame), now);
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
            Event::Message(delivered) => self.deliver(delivered, out),
            Event::Temporary(..) => {}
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
    pub(super) fn new(connection: Connection<'a>, version: Version, wraps: bool) -> Self {
        let (aliases, checked) = Default::default();
        Self { connection, version, aliases, subscriptions: Subscriptions::new(version), checked, wraps }
    }

    #[inline]
    fn deliver(&mut self, mut delivered: Delivered, out: &mut Writer<'_>) {
        let Some(label) = self.subscriptions.label(delivered.subscription) else { return };
        if self.connection.caller().is_bridge() {
            match for_link(&delivered.message, self.wraps) {
                Ok(message) => delivered.message = message.into(),
                Err(why) if delivered.number > 0 => {
                    return self.connection.hand_back(delivered.subscription, delivered.message.id(), &why);
                }
                Err(why) => return self.connection.answer(Err(why), None),
            }
        }
        label.write_message(out, &delivered, &self.aliases, &self.connection);
    }

    fn send(&mut self, draft: &mut Draft<'_>, now: u64) {
        let (mut receipt, transaction) = (draft.receipt.take().map(Into::into), draft.transaction.take());
        if let Err(why) = self.try_send(draft, now, transaction.as_deref(), &mut receipt) {
            self.connection.refuse(why, transaction.as_deref(), receipt);
        }
    }

    fn try_send(
        &mut self,
        draft: &mut Draft<'_>,
        now: u64,
        transaction: Option<&str>,
        receipt: &mut Receipt,
    ) -> Result<()> {
        if self.connection.caller().is_bridge() {
            draft.keep_path();
            draft.unwrap_within(self.connection.config().frames, self.wraps);
        } else {
            draft.check_supported()?;
        }
        if self.connection.is_checked_as_bridge() {
            let message = std::mem::take(draft).import(&mut self.connection, now, |_| Ok(()))?;
            match transaction {
                Some(_) => self.connection.send_all(vec![message], transaction, receipt.take()),
                None => self.connection.send(message, receipt.take()),
            }
            return Ok(());
        }
        let destination = draft.destination.take().ok_or_else(|| invalid("SEND needs a 'destination' header"))?;
        let destinations = self.check_write(&destination)?;
        let members = match draft.reply_to.as_deref().filter(|text| !text.trim().is_empty()) {
            Some(text) => self.aliases.resolve(text, &mut self.connection).map_err(|why| why.context("reply-to"))?,
            None => Vec::new(),
        };
        let reply_to = draft.check_reply_to(&self.connection, members)?;
        let mut content = draft.content(now)?;
        draft.unwrap(&mut content)?;
        self.connection.send_to(destinations, reply_to.as_ref(), content, (transaction, receipt))
    }

    /// Checks a `destination` header, and gives its first member and any others.
    fn check_write(&mut self, header: &str) -> Result<(Writable, Vec<Writable>)> {
        if let Some(known) = self.checked.get(header, &self.connection) {
            return Ok((known, Vec::new()));
        }
        let members = self.aliases.resolve(header, &mut self.connection)?;
        let (first, others) = self.connection.check_write_all(&members)?;
        if others.is_empty() {
            self.checked.insert(header, &first);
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
        let (subscription, message) =
            match id.split_once('/').filter(|(subscription, _)| subscription.parse::<u64>().is_ok()) {
                Some((subscription, message)) => (subscription.parse().ok(), message),
                None => (frame.get("subscription").and_then(|name| self.subscriptions.named(&name)), &*id),
            };
        let unknown = || invalid(format!("unexpected acknowledgement: no message has the id {}", Quoted(&id)));
        let of_sender = || SenderId::parse(message.trim()).map(|id| SenderId::alias(&id.producer, id.sequence));
        let message = message.trim().parse().ok().or_else(of_sender).ok_or_else(unknown)?;
        Ok(Settle { subscription, message, extent: Extent::AsSubscribed, disposition })
    }
}
