//! The frames that a client receives: messages, advisories, responses and errors.

use std::sync::Arc;

use tenantry_core::policy::{BrokerError, properties};
use tenantry_core::{Cause, Error, ErrorKind};

use super::commands::{MESSAGE_KINDS, code};
use super::consume::TEMPORARY_ADVISORIES;
use super::decode::{self, Local};
use super::encode::{Cacheable, Encoder, Writer};
use super::session::Session;
use crate::address::{Address, Kind};
use crate::engine::{Delivered, SubscriptionId};
use crate::message::{BodyKind, CORRELATION_ID, GROUP, GROUP_SEQUENCE, Message, MessageId, TYPE, Value, java};
use crate::stomp::rename_members;

/// The most temporary destinations outside its own scope that a client knows of at once.
const MAX_TOLD: usize = 4096;

/// What a request was for, as far as that decides the class of its exception.
#[derive(Clone, Copy)]
pub(super) enum Purpose {
    Commit,
    Selector,
    Destination,
    Other,
}

fn exception_class(error: &Error, purpose: Purpose) -> &'static str {
    match (purpose, error.kind()) {
        _ if matches!(error.cause(), Some(Cause::Broker(BrokerError::ClientIdInUse { .. }))) => {
            "InvalidClientIDException"
        }
        (Purpose::Commit, _) => "TransactionRolledBackException",
        (Purpose::Selector, _) => "InvalidSelectorException",
        (Purpose::Destination, ErrorKind::InvalidArgument) => "InvalidDestinationException",
        (_, ErrorKind::Io) => "ResourceAllocationException",
        (_, ErrorKind::TooLarge | ErrorKind::Malformed) => "MessageFormatException",
        (
            _,
            ErrorKind::InvalidArgument | ErrorKind::UnsupportedVersion | ErrorKind::Unavailable | ErrorKind::Internal,
        ) => "JMSException",
        // The plugin throws this too, at a limit as well, and the client makes a JMSSecurityException of it.
        _ => "java.lang.SecurityException",
    }
}

/// Answers the command with the id `response`. If the client waits for none, only an error is written.
pub(super) fn write_outcome(
    encoder: &mut Encoder,
    out: &mut Vec<u8>,
    response: Option<i32>,
    purpose: Purpose,
    error: Option<&Error>,
) {
    let exception =
        |w: &mut Writer<'_>, error: &Error| _ = w.exception(exception_class(error, purpose), &error.to_string());
    match (response, error) {
        (Some(id), None) => encoder.frame(out, code::RESPONSE, |w| _ = w.int(id)),
        (Some(id), Some(error)) => encoder.frame(out, code::EXCEPTION_RESPONSE, |w| exception(w.int(id), error)),
        (None, Some(error)) => encoder.frame(out, code::CONNECTION_ERROR, |w| {
            exception(w, error);
            w.unset(1);
        }),
        (None, None) => {}
    }
}

/// The fields of a message that the engine keeps as headers.
#[derive(Default)]
struct Fields<'a> {
    correlation_id: Option<&'a str>,
    jms_type: Option<&'a str>,
    group: Option<&'a str>,
    group_sequence: Option<&'a str>,
    original_destination: Option<&'a str>,
}

impl<'a> Fields<'a> {
    /// Takes a header if it is a field, and says whether it was.
    fn take(&mut self, name: &str, value: &Value<'a>) -> bool {
        let (Value::Header(text), field) = (
            value,
            match name {
                CORRELATION_ID => &mut self.correlation_id,
                TYPE => &mut self.jms_type,
                GROUP => &mut self.group,
                GROUP_SEQUENCE => &mut self.group_sequence,
                properties::ORIGINAL_DESTINATION => &mut self.original_destination,
                _ => return false,
            },
        ) else {
            return false;
        };
        *field = Some(text);
        true
    }
}

/// Starts a message, and writes its fields up to and including its id.
///
/// The id that the client acknowledges, and detects repeats by, is the engine's. The sender's own is only its text, so
/// no sender can make a consumer take another's message for a repeat.
#[inline]
fn write_identity(
    w: &mut Writer<'_>,
    kind: BodyKind,
    to: [Option<&Cacheable>; 2],
    (id, text, number): (MessageId, Option<&str>, u64),
) {
    let kind = code::MESSAGE + MESSAGE_KINDS.iter().position(|it| *it == kind).unwrap_or(0) as u8;
    let producer = Cacheable::Producer(id.producer);
    w.message(kind);
    for field in [Some(&producer), to[0], None, to[1]] {
        _ = match field {
            Some(object) => w.cached(object),
            None => w.null(),
        };
    }
    w.object(decode::code::MESSAGE_ID).string(text).cached(&producer).long(id.sequence).long(number).null();
}

/// Ends a message, from the field after its advisory's object on, and ends its MessageDispatch.
#[inline]
fn write_ending(w: &mut Writer<'_>, message: Option<&Delivered>) {
    let redeliveries = message.map_or(0, |it| it.redeliveries.into());
    let is_compressed =
        message.is_some_and(|it| matches!(it.message.format.encoding, crate::message::Encoding::Deflated(_)));
    w.null().flag(is_compressed).int(redeliveries).unset(1).long(0);
    w.string(message.and_then(|it| it.message.envelope.sender.as_deref())).unset(3);
    w.long(message.map_or(0, |it| it.message.received)).long(0).flag(message.is_some_and(|it| it.opens_group));
    w.int(redeliveries);
}

impl Session<'_> {
    #[inline]
    pub(super) fn dispatch(&mut self, delivered: &Delivered, out: &mut Vec<u8>) {
        let (message, subscription) = (&*delivered.message, delivered.subscription);
        let envelope = &message.envelope;
        self.consumers.set_deadline(subscription, None);
        let Some(consumer) = self.consumers.all.get_mut(&subscription) else { return };
        let (connection, local, is_plain) =
            (&self.connection, consumer.local, consumer.view.is_plain_for(&envelope.destination));
        let shown = |stored: Address| {
            let naming = connection.naming();
            naming.unscope(if is_plain { naming.present(stored) } else { stored })
        };
        let latest = consumer.latest.take().filter(|(latest, _)| Arc::ptr_eq(latest, envelope));
        let latest =
            consumer.latest.insert(latest.unwrap_or_else(|| (envelope.clone(), shown(envelope.destination.clone()))));
        let destination = Cacheable::Destination(latest.1.clone());
        let shown_reply_to = |stored| shown(connection.naming().fence_reply_to(stored));
        let reply_to = message.reply_to.clone().map(shown_reply_to);

        let mut fields = Fields::default();
        let others =
            message.properties.iter().filter(|(name, value)| !fields.take(name, value)).map(|entry| match entry {
                (name @ "reply-to", Value::Header(text)) => {
                    (name, Value::Text(rename_members(text, shown_reply_to).into()))
                }
                (name @ properties::ORIGINAL_EXPIRATION, time) => (name, time.as_integer().map_or(time, Value::Long)),
                other => other,
            });
        let others: Vec<_> = others.collect();
        let original =
            fields.original_destination.and_then(Address::from_uri).map(|it| Cacheable::Destination(shown(it)));
        if let Some(temporary) = reply_to.as_ref().filter(|it| it.kind.is_temporary() && it.name.contains('|')) {
            self.tell_of(temporary, out);
        }
        let id =
            message.sender_id.as_ref().map(|id| [&id.producer, ":", itoa::Buffer::new().format(id.sequence)].concat());
        self.encoder.frame(out, code::MESSAGE_DISPATCH, |w| {
            w.cached(&Cacheable::Consumer(local)).cached(&destination);
            write_identity(
                w,
                message.format.kind,
                [Some(&destination), original.as_ref()],
                (message.id(), id.as_deref(), delivered.number),
            );
            w.string(fields.group).int(fields.group_sequence.and_then(|it| it.trim().parse().ok()).unwrap_or(0));
            w.string(fields.correlation_id).flag(message.persistent).long(message.expires).raw(&[message.priority]);
            _ = match &reply_to {
                Some(reply_to) => w.destination(reply_to),
                None => w.unset(1),
            };
            w.long(message.timestamp).string(fields.jms_type);
            write_payload(w, message, others);
            write_ending(w.unset(1), Some(delivered));
        });
    }

    /// Tells the client of a temporary destination that it may be about to answer, since it would otherwise refuse to.
    /// It is not told when such a one ends, so it is told that the oldest has.
    fn tell_of(&mut self, temporary: &Address, out: &mut Vec<u8>) {
        let (known, by_age) = &mut self.consumers.told;
        if self.consumers.advisory.is_some() && known.insert(temporary.clone()) {
            by_age.push_back(temporary.clone());
            let oldest =
                (by_age.len() > MAX_TOLD).then(|| by_age.pop_front()).flatten().inspect(|it| _ = known.remove(it));
            oldest.into_iter().for_each(|oldest| self.advise(&oldest, false, out));
            self.advise(temporary, true, out);
        }
    }

    pub(super) fn advise(&mut self, temporary: &Address, exists: bool, out: &mut Vec<u8>) {
        let Some(consumer) = self.consumers.advisory else { return };
        let topic = Address::new(Kind::Topic, TEMPORARY_ADVISORIES[usize::from(temporary.kind == Kind::TempTopic)]);
        let topic = Cacheable::Destination(topic);
        self.encoder.frame(out, code::MESSAGE_DISPATCH, |w| {
            w.cached(&Cacheable::Consumer(consumer)).cached(&topic);
            write_identity(w, BodyKind::None, [Some(&topic), None], (MessageId { producer: 0, sequence: 0 }, None, 0));
            w.unset(1).int(0).unset(2).long(0).raw(&[0]).unset(1).long(0).string(Some("Advisory")).unset(2);
            w.object(code::DESTINATION_INFO).command().null().uncached().destination(temporary);
            write_ending(w.raw(&[(!exists).into()]).long(0).unset(1), None);
        });
    }

    /// Tells a browser that it has seen everything, or a consumer that its pull has found nothing.
    pub(super) fn dispatch_nothing(&mut self, subscription: SubscriptionId, out: &mut Vec<u8>) {
        if let Some(local) = self.consumers.all.get(&subscription).map(|consumer| consumer.local) {
            self.write_empty_dispatch(local, out);
        }
    }

    fn write_empty_dispatch(&mut self, consumer: Local, out: &mut Vec<u8>) {
        self.encoder.frame(out, code::MESSAGE_DISPATCH, |w| {
            _ = w.cached(&Cacheable::Consumer(consumer)).null().unset(1).int(0)
        });
    }

    /// Tells the client that the broker has ended a consumer, and has it close that one.
    pub(super) fn write_end(&mut self, subscription: SubscriptionId, why: &Error, out: &mut Vec<u8>) {
        let Some(local) = self.consumers.forget(subscription) else { return };
        write_outcome(&mut self.encoder, out, None, Purpose::Other, Some(why));
        self.encoder.frame(out, code::CONSUMER_CONTROL, |w| {
            w.unset(1).flag(true).own_id(decode::code::CONSUMER_ID, local).int(0).unset(3);
        });
    }
}

/// Writes a message's content and its properties. The stamp comes last, so that it wins over any namesake.
#[inline]
fn write_payload(w: &mut Writer<'_>, message: &Message, others: Vec<(&str, Value<'_>)>) {
    let (length, content) = message.format.content(&message.body);
    w.bytes(length.is_none() && content.is_empty(), |out| {
        out.extend(length.into_iter().flat_map(u32::to_be_bytes));
        out.extend_from_slice(&content);
    });
    let stamp = message.envelope.stamp.as_deref().map(|stamp| (properties::TENANT, Value::Header(stamp)));
    w.bytes(others.is_empty() && stamp.is_none(), |out| java::write_map(others.into_iter().chain(stamp), out));
}
