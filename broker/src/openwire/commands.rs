//! The commands that a client sends, with the fields that this broker uses. Versions 10 to 12 write these alike.

use std::borrow::Cow;

use tenantry_core::Result;

use super::decode::{Decoder, Object, Reader};
use crate::message::BodyKind;
use crate::message::java::malformed;

/// The type codes of frames.
pub(super) mod code {
    pub(crate) const WIRE_FORMAT_INFO: u8 = 1;
    pub(crate) const BROKER_INFO: u8 = 2;
    pub(crate) const CONNECTION_INFO: u8 = 3;
    pub(crate) const SESSION_INFO: u8 = 4;
    pub(crate) const CONSUMER_INFO: u8 = 5;
    pub(crate) const PRODUCER_INFO: u8 = 6;
    pub(crate) const TRANSACTION_INFO: u8 = 7;
    pub(crate) const DESTINATION_INFO: u8 = 8;
    pub(crate) const REMOVE_SUBSCRIPTION_INFO: u8 = 9;
    pub(crate) const KEEP_ALIVE_INFO: u8 = 10;
    pub(crate) const SHUTDOWN_INFO: u8 = 11;
    pub(crate) const REMOVE_INFO: u8 = 12;
    pub(crate) const FLUSH_COMMAND: u8 = 15;
    pub(crate) const CONNECTION_ERROR: u8 = 16;
    pub(crate) const CONSUMER_CONTROL: u8 = 17;
    pub(crate) const CONNECTION_CONTROL: u8 = 18;
    pub(crate) const PRODUCER_ACK: u8 = 19;
    pub(crate) const MESSAGE_PULL: u8 = 20;
    pub(crate) const MESSAGE_DISPATCH: u8 = 21;
    pub(crate) const MESSAGE_ACK: u8 = 22;
    pub(crate) const MESSAGE: u8 = 23;
    pub(crate) const BLOB_MESSAGE: u8 = 29;
    pub(crate) const RESPONSE: u8 = 30;
    pub(crate) const EXCEPTION_RESPONSE: u8 = 31;
    pub(crate) const DISPATCH_NOTIFICATION: u8 = 90;
}

/// The kinds of message, in the order of their type codes from [`code::MESSAGE`] on.
pub(super) const MESSAGE_KINDS: [BodyKind; 6] =
    [BodyKind::None, BodyKind::Bytes, BodyKind::Map, BodyKind::Object, BodyKind::Stream, BodyKind::Text];

type Text<'a> = Option<Cow<'a, str>>;

pub(super) enum Command<'a> {
    Connection(ConnectionInfo<'a>),
    Session(Object),
    Consumer(ConsumerInfo<'a>),
    Producer {
        id: Object,
        destination: Object,
        has_window: bool,
    },
    Transaction {
        id: Object,
        step: u8,
    },
    Destination {
        destination: Object,
        is_removal: bool,
    },
    RemoveSubscription(Text<'a>),
    /// It removes a connection, a session, a consumer or a producer, whose application has seen no later delivery.
    Remove {
        id: Object,
        last_seen: i64,
    },
    Prefetch {
        consumer: Object,
        prefetch: i32,
    },
    Pull {
        consumer: Object,
        timeout: i64,
    },
    Ack(Ack<'a>),
    Message(Sent<'a>),
    KeepAlive,
    Shutdown,
    /// The peer says that it is a broker.
    Broker,
    /// What only one broker tells another.
    Notification,
    Ignored,
}

pub(super) struct ConnectionInfo<'a> {
    pub(super) id: Object,
    pub(super) client_id: Text<'a>,
    pub(super) password: Text<'a>,
    pub(super) user: Text<'a>,
    pub(super) is_fault_tolerant: bool,
    pub(super) is_reconnect: bool,
}

pub(super) struct ConsumerInfo<'a> {
    pub(super) id: Object,
    pub(super) is_browser: bool,
    pub(super) destination: Object,
    pub(super) prefetch: i32,
    pub(super) selector: Text<'a>,
    pub(super) durable: Text<'a>,
    pub(super) no_local: bool,
    pub(super) is_exclusive: bool,
    pub(super) is_retroactive: bool,
    pub(super) priority: u8,
}

pub(super) struct Ack<'a> {
    pub(super) transaction: Object,
    pub(super) consumer: Object,
    pub(super) kind: u8,
    pub(super) first: Object,
    pub(super) last: Object,
    pub(super) count: i32,
    pub(super) cause: Text<'a>,
}

/// A message as its producer sent it.
pub(super) struct Sent<'a> {
    /// It is `None` for a blob message.
    pub(super) kind: Option<BodyKind>,
    pub(super) destination: Object,
    pub(super) transaction: Object,
    pub(super) id: Object,
    pub(super) group: Text<'a>,
    pub(super) group_sequence: i32,
    pub(super) correlation_id: Text<'a>,
    pub(super) persistent: bool,
    pub(super) expires: i64,
    pub(super) priority: i8,
    pub(super) reply_to: Object,
    pub(super) timestamp: i64,
    pub(super) jms_type: Text<'a>,
    pub(super) content: &'a [u8],
    pub(super) properties: &'a [u8],
    pub(super) is_compressed: bool,
}

/// Reads a whole frame. It also gives the command's id, if the client waits for a response.
#[inline]
pub(super) fn read<'a>(decoder: &mut Decoder, kind: u8, frame: &'a [u8]) -> Result<(Command<'a>, Option<i32>)> {
    let r = &mut decoder.read(frame)?;
    let (id, needs_response) = (r.input.int()?, r.flag()?);
    // Every cached field of a command must be read, used or not, so that the cache stays as the client believes it is.
    let command = match kind {
        code::MESSAGE..=code::BLOB_MESSAGE => Command::Message(message(r, kind)?),
        code::MESSAGE_ACK => {
            let (_destination, transaction, consumer, kind) = (r.cached()?, r.cached()?, r.cached()?, r.input.byte()?);
            let (first, last, count, cause) = (r.nested()?, r.nested()?, r.input.int()?, r.exception()?);
            Command::Ack(Ack { transaction, consumer, kind, first, last, count, cause })
        }
        code::CONNECTION_INFO => {
            let (id, client_id, password, user) = (r.cached()?, r.string()?, r.string()?, r.string()?);
            let _unused = (r.skip_array()?, r.flag()?, r.flag()?, r.flag()?);
            let (is_fault_tolerant, is_reconnect) = (r.flag()?, r.flag()?);
            Command::Connection(ConnectionInfo { id, client_id, password, user, is_fault_tolerant, is_reconnect })
        }
        code::SESSION_INFO => Command::Session(r.cached()?),
        code::CONSUMER_INFO => Command::Consumer(consumer(r)?),
        code::PRODUCER_INFO => {
            let (id, destination, _path, _is_async) = (r.cached()?, r.cached()?, r.skip_array()?, r.flag()?);
            Command::Producer { id, destination, has_window: r.input.int()? > 0 }
        }
        code::TRANSACTION_INFO => Command::Transaction { id: (r.cached()?, r.cached()?).1, step: r.input.byte()? },
        code::DESTINATION_INFO => {
            Command::Destination { destination: (r.cached()?, r.cached()?).1, is_removal: r.input.byte()? != 0 }
        }
        code::REMOVE_SUBSCRIPTION_INFO => Command::RemoveSubscription((r.cached()?, r.string()?).1),
        code::REMOVE_INFO => Command::Remove { id: r.cached()?, last_seen: r.long()? },
        code::CONSUMER_CONTROL => {
            Command::Prefetch { consumer: (r.nested()?, r.flag()?, r.nested()?).2, prefetch: r.input.int()? }
        }
        code::MESSAGE_PULL => {
            let (consumer, _destination, timeout) = (r.cached()?, r.cached()?, r.long()?);
            let _unused = (r.string()?, r.nested()?);
            Command::Pull { consumer, timeout }
        }
        code::DISPATCH_NOTIFICATION => (r.cached()?, r.cached()?, r.long()?, r.nested()?, Command::Notification).4,
        code::KEEP_ALIVE_INFO => Command::KeepAlive,
        code::SHUTDOWN_INFO => Command::Shutdown,
        code::BROKER_INFO => Command::Broker,
        code::FLUSH_COMMAND | code::CONNECTION_CONTROL | code::CONNECTION_ERROR => Command::Ignored,
        other => return Err(malformed(format!("this broker takes no command of type {other}"))),
    };
    Ok((command, needs_response.then_some(id)))
}

fn consumer<'a>(r: &mut Reader<'a, '_>) -> Result<ConsumerInfo<'a>> {
    let (id, is_browser, destination, prefetch) = (r.cached()?, r.flag()?, r.cached()?, r.input.int()?);
    let _unused = (r.input.int()?, r.flag()?);
    let (selector, _client_id, durable) = (r.string()?, r.string()?, r.string()?);
    let (no_local, is_exclusive, is_retroactive, priority) = (r.flag()?, r.flag()?, r.flag()?, r.input.byte()?);
    Ok(ConsumerInfo {
        id,
        is_browser,
        destination,
        prefetch,
        selector,
        durable,
        no_local,
        is_exclusive,
        is_retroactive,
        priority,
    })
}

#[inline]
fn message<'a>(r: &mut Reader<'a, '_>, kind: u8) -> Result<Sent<'a>> {
    let (_producer, destination, transaction, _original) = (r.cached()?, r.cached()?, r.cached()?, r.cached()?);
    let (id, _original_transaction) = (r.nested()?, r.cached()?);
    Ok(Sent {
        kind: MESSAGE_KINDS.get(usize::from(kind - code::MESSAGE)).copied(),
        destination,
        transaction,
        id,
        group: r.string()?,
        group_sequence: r.input.int()?,
        correlation_id: r.string()?,
        persistent: r.flag()?,
        expires: r.long()?,
        priority: r.input.byte()?.cast_signed(),
        reply_to: r.nested()?,
        timestamp: r.long()?,
        jms_type: r.string()?,
        content: r.bytes()?,
        properties: r.bytes()?,
        // An advisory's object and a target consumer come first. What follows is for brokers to set.
        is_compressed: (r.nested()?, r.cached()?, r.flag()?).2,
    })
}
