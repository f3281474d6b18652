//! A SEND or MESSAGE frame, read in one pass and turned into messages.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::sync::Arc;

use tenantry_core::policy::{NO_REPLY_ACROSS_BRIDGE, TENANT_PROPERTY};
use tenantry_core::text::Quoted;
use tenantry_core::{ErrorKind, Result};

use super::frame::Frame;
use crate::address::Address;
use crate::message::{DEFAULT_PRIORITY, Envelope, Message, PATH, Properties, USER};
use crate::port::Port;

type Header<'a> = Option<Cow<'a, str>>;

/// The first of each header, unchecked.
#[derive(Default)]
pub(crate) struct Draft<'a> {
    pub(crate) destination: Header<'a>,
    pub(crate) receipt: Header<'a>,
    pub(crate) transaction: Header<'a>,
    pub(crate) reply_to: Header<'a>,
    /// These three count only as a bridge's word.
    pub(crate) sender: Header<'a>,
    pub(crate) stamp: Header<'a>,
    pub(crate) path: Header<'a>,
    persistent: Header<'a>,
    priority: Header<'a>,
    expires: Header<'a>,
    timestamp: Header<'a>,
    body_type: Header<'a>,
    properties: Vec<(Cow<'a, str>, Cow<'a, str>)>,
    reply_address: Option<Address>,
    body: &'a [u8],
    counted: bool,
}

fn number(name: &str, header: &Header<'_>) -> Result<Option<u64>> {
    let Some(text) = header else { return Ok(None) };
    let bad =
        || ErrorKind::InvalidArgument.because(format!("the header '{name}' is {}, not a whole number", Quoted(text)));
    text.trim().parse::<i64>().map(|number| Some(number.max(0).unsigned_abs())).map_err(|_| bad())
}

impl<'a> Draft<'a> {
    pub(crate) fn read(frame: &Frame<'a>) -> Self {
        let mut draft = Self { body: frame.body, counted: frame.counted, ..Self::default() };
        let is_delivery = frame.command == "MESSAGE";
        for (name, value) in frame.headers() {
            let slot = match &*name {
                "destination" => &mut draft.destination,
                "receipt" => &mut draft.receipt,
                "transaction" => &mut draft.transaction,
                "reply-to" => &mut draft.reply_to,
                "persistent" => &mut draft.persistent,
                "priority" => &mut draft.priority,
                "expires" => &mut draft.expires,
                "timestamp" => &mut draft.timestamp,
                "amq-msg-type" => &mut draft.body_type,
                "JMSXUserID" if is_delivery => &mut draft.sender,
                USER if !is_delivery => &mut draft.sender,
                TENANT_PROPERTY => &mut draft.stamp,
                PATH => &mut draft.path,
                "content-length" | "message-id" | "subscription" | "redelivered" | "ack" | "JMSXUserID" | USER => {
                    continue;
                }
                // A name of spaces alone would be written as no name, which is malformed.
                "" => continue,
                _ => {
                    draft.properties.push((name, value));
                    continue;
                }
            };
            slot.get_or_insert(value);
        }
        if draft.properties.len() > 1 {
            let mut seen = BTreeSet::new();
            draft.properties.retain(|(name, _)| seen.insert(name.clone()));
        }
        draft
    }

    fn set(&mut self, name: &'static str, value: impl Into<Cow<'a, str>>) {
        self.properties.retain(|(other, _)| other != name);
        self.properties.push((name.into(), value.into()));
    }

    /// Takes a bridge's word for the brokers that the message has left. Without that, a ring of them would loop.
    pub(crate) fn keep_path(&mut self) {
        if let Some(path) = self.path.take() {
            self.set(PATH, path);
        }
    }

    /// Checks `reply-to`, whose members these are. One with no prefix, or with several members, stays plain text.
    pub(crate) fn set_reply_to(&mut self, port: &mut Port<'_>, mut members: Vec<Address>) -> Result<()> {
        let Some(text) = self.reply_to.take() else { return Ok(()) };
        match port.check_reply_to(&members)? {
            Some(replacement) => self.reply_address = Some(replacement),
            None if members.len() == 1 && text.trim_start().starts_with('/') => self.reply_address = members.pop(),
            None => self.set("reply-to", text),
        }
        Ok(())
    }

    /// A message that a bridge brought: to its destination if `check` and policy allow, and otherwise to quarantine.
    pub(crate) fn import(
        mut self,
        port: &mut Port<'_>,
        now: u64,
        check: impl Fn(&Address) -> Result<()>,
    ) -> Result<Message> {
        let destination = self.destination.take().unwrap_or_default();
        let members = self.reply_to.as_deref().map(super::members);
        self.set_reply_to(
            port,
            members.and_then(Result::ok).unwrap_or_else(|| vec![Address::queue(NO_REPLY_ACROSS_BRIDGE)]),
        )?;
        let envelope = super::members(&destination).and_then(|members| match <[Address; 1]>::try_from(members) {
            Ok([address]) => {
                let envelope = port.bridged_envelope(address, self.sender.as_deref(), self.stamp.as_deref())?;
                check(&envelope.destination).map(|()| envelope)
            }
            Err(_) => Err(ErrorKind::InvalidArgument.because("a bridge sends to one destination at a time")),
        });
        let sequence = port.ids.advance().sequence;
        envelope.and_then(|envelope| self.message(envelope, sequence, now)).or_else(|why| {
            self.set("original-destination", destination);
            self.set("dlqDeliveryFailureCause", why.to_string());
            (self.expires, self.timestamp, self.priority, self.body_type) = (None, None, None, None);
            self.reply_address = None;
            self.message(port.quarantine(), sequence, now)
        })
    }

    pub(crate) fn message(&self, envelope: Arc<Envelope>, sequence: u64, now: u64) -> Result<Message> {
        let mut packed = String::new();
        self.properties.iter().for_each(|(name, value)| Properties::pack(&mut packed, name, value));
        if let (None, Some(stamp)) = (&envelope.stamp, &self.stamp) {
            Properties::pack(&mut packed, TENANT_PROPERTY, stamp);
        }
        let text = match self.body_type.as_deref().map(str::trim) {
            None => !self.counted,
            Some(kind) if kind.eq_ignore_ascii_case("bytes") => false,
            Some(kind) if kind.eq_ignore_ascii_case("text") => !self.body.contains(&0),
            Some(other) => {
                let message = format!("amq-msg-type is {}; use 'text' or 'bytes'", Quoted(other));
                return Err(ErrorKind::InvalidArgument.because(message));
            }
        };
        Ok(Message {
            envelope,
            sequence,
            timestamp: number("timestamp", &self.timestamp)?.unwrap_or(now),
            expires: number("expires", &self.expires)?.unwrap_or(0),
            priority: number("priority", &self.priority)?.map_or(DEFAULT_PRIORITY, |priority| priority.min(9) as u8),
            persistent: self.persistent.as_deref().is_some_and(|value| value.trim() == "true"),
            text,
            reply_to: self.reply_address.clone(),
            properties: Properties::from_packed(&packed),
            body: self.body.into(),
        })
    }
}
