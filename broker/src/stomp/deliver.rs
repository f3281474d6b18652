//! The frames that a client receives.

use std::sync::Arc;

use memchr::memchr;
use tenantry_core::Error;
use tenantry_core::policy::properties;

use super::frame::{Version, Writer};
use super::names::{self, Aliases};
use crate::address::Address;
use crate::engine::{Connection, Delivered};
use crate::guard::View;
use crate::message::{BodyKind, Envelope, Message, Value};

/// After `JMS`, the names of the headers with which a SEND frame sets a field.
const JMS_FIELDS: [&str; 7] =
    ["CorrelationID", "Type", "Priority", "Expiration", "Timestamp", "ReplyTo", "DeliveryMode"];

/// A subscription as its client knows it.
pub(super) struct Label {
    pub(super) id: Box<str>,
    destination: Box<str>,
    /// The members of `destination`, as the client gave them.
    pub(super) members: Vec<Address>,
    view: View,
    acknowledges: bool,
    /// The start of the latest MESSAGE, which the next one nearly always shares, and what it was made from.
    head: Vec<u8>,
    /// Where in `head` the message's id starts.
    id_at: usize,
    made_from: Option<(Arc<Envelope>, [u64; 3])>,
}

impl Label {
    pub(super) fn new(id: &str, destination: &str, members: Vec<Address>, view: View, acknowledges: bool) -> Self {
        Self {
            id: id.into(),
            destination: destination.into(),
            members,
            view,
            acknowledges,
            head: Vec::new(),
            id_at: 0,
            made_from: None,
        }
    }

    pub(super) fn write_message(
        &mut self,
        out: &mut Writer<'_>,
        Delivered { subscription, message, redeliveries, .. }: &Delivered,
        aliases: &Aliases,
        connection: &Connection<'_>,
    ) {
        let shown = |stored: Address| match self.view.is_plain_for(&message.envelope.destination) {
            true => connection.naming().present(stored),
            false => stored,
        };
        let shown_reply_to = |stored| shown(connection.naming().fence_reply_to(stored));
        let (envelope, numbers) = (&message.envelope, [message.timestamp, message.expires, message.priority.into()]);
        if !self.made_from.as_ref().is_some_and(|(from, same)| Arc::ptr_eq(from, envelope) && *same == numbers) {
            self.head.clear();
            let mut head = Writer { out: &mut self.head, version: out.version };
            head.raw("MESSAGE\n").header("destination", &aliases.spell(&shown(envelope.destination.clone())));
            head.header("subscription", &self.id);
            for (name, value) in [(properties::SENDER, &envelope.sender), (properties::TENANT, &envelope.stamp)] {
                value.as_ref().map(|value| head.header(name, value));
            }
            head.number("timestamp:", numbers[0]).number("expires:", numbers[1]).number("priority:", numbers[2]);
            self.id_at = head.out.len();
            head.raw(&format!("message-id:{:016x}-", envelope.producer));
            self.made_from = Some((envelope.clone(), numbers));
        }
        out.out.extend_from_slice(if message.sender_id.is_some() { &self.head[..self.id_at] } else { &self.head });
        match &message.sender_id {
            Some(id) => out.header("message-id", &id.to_string()),
            None => out.number("", message.sequence),
        };
        if self.acknowledges && out.version == Version::V1_2 {
            out.raw(&format!("ack:{subscription}/{}\n", message.id()));
        }
        if *redeliveries > 0 {
            out.raw("redelivered:true\n");
        }
        if let Some(reply_to) = &message.reply_to {
            out.header("reply-to", &aliases.spell(&shown_reply_to(reply_to.clone())));
        }
        write_content_with(out, message, |name, value| match name {
            properties::ORIGINAL_DESTINATION => Address::from_uri(value).map(|it| names::spell(&shown(it))),
            "reply-to" => Some(names::rename_members(value, shown_reply_to)),
            _ => None,
        });
    }

    pub(super) fn write_end_of_browse(&self, out: &mut Writer<'_>) {
        let headers = [("destination", &*self.destination), ("subscription", &self.id), ("message-id", "0")];
        out.frame("MESSAGE", &[&headers[..], &[("browser", "end")]].concat());
    }
}

/// Ends a SEND or MESSAGE frame with what the two have in common.
pub(crate) fn write_content(out: &mut Writer<'_>, message: &Message) {
    let respell = |value: &str| Address::from_uri(value).map(|it| names::spell(&it));
    write_content_with(out, message, |name, value| respell(value).filter(|_| name == properties::ORIGINAL_DESTINATION));
}

/// `replace` is given each property's name and value, and may give another value.
#[inline]
fn write_content_with(out: &mut Writer<'_>, message: &Message, replace: impl Fn(&str, &str) -> Option<String>) {
    if message.persistent {
        out.raw("persistent:true\n");
    }
    // As on ActiveMQ, a map, a stream and an object arrive with no body.
    let body = match message.format.kind {
        BodyKind::Text | BodyKind::Bytes => message.format.decode(&message.body),
        _ => (&[]).into(),
    };
    // With no length, a reader would take the first NUL for the end of the frame, and the rest for another frame.
    let is_counted_text = message.format.kind == BodyKind::Text && memchr(0, &body).is_some();
    if is_counted_text {
        out.raw("amq-msg-type:text\n");
    }
    if is_counted_text || message.format.kind == BodyKind::Bytes {
        out.number("content-length:", body.len() as u64);
    }
    for (name, value) in message.properties.iter() {
        match value {
            Value::Header(value) => _ = out.header(name, replace(name, value).as_deref().unwrap_or(value)),
            typed if fits_stomp(name) => _ = out.header(name, &typed.to_text()),
            _ => {}
        }
    }
    out.body(&body);
}

/// Whether a property from another protocol can be shown as a header. It must not pass for one that a broker sets or
/// checks, to a client or to the next broker.
fn fits_stomp(name: &str) -> bool {
    let is_field = name.trim().strip_prefix("JMS").is_some_and(|rest| JMS_FIELDS.contains(&rest));
    properties::is_plain_name(name) && !properties::is_stomp_header(name) && !properties::is_reserved(name) && !is_field
}

pub(super) fn write_error(out: &mut Writer<'_>, error: &Error, receipt: Option<&str>) {
    write_error_with(out, error, receipt.map(|receipt| ("receipt-id", receipt)));
}

/// Writes an ERROR frame, with a header that says what it is about.
pub(super) fn write_error_with(out: &mut Writer<'_>, error: &Error, about: Option<(&str, &str)>) {
    let text = error.to_string().replace('\0', "");
    out.raw("ERROR\n").header("message", &text).header("tenantry_error", error.kind().name());
    about.map(|(name, value)| out.header(name, value));
    out.raw("content-type:text/plain\n").body(text.as_bytes());
}
