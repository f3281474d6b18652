//! A message as routing and storage see it, whatever protocol brought it.

mod body;
pub(crate) mod java;
mod properties;

use std::fmt;
use std::hash::BuildHasher;
use std::str::FromStr;
use std::sync::Arc;

use rustc_hash::FxBuildHasher;
use tenantry_core::policy::properties::ORIGINAL_DESTINATION;

pub(crate) use self::body::{BodyKind, Encoding, Format};
pub(crate) use self::java::Value;
pub(crate) use self::properties::{Properties, PropertyList};
use crate::address::Address;

/// The property that holds `JMSCorrelationID`. The name is stored, so it cannot change.
pub(crate) const CORRELATION_ID: &str = "correlation-id";
/// The property that holds `JMSType`. The name is stored, so it cannot change.
pub(crate) const TYPE: &str = "type";
/// The property that pins a group of messages to one consumer.
pub(crate) const GROUP: &str = "JMSXGroupID";
/// A message's number within its group. A negative one ends the group.
pub(crate) const GROUP_SEQUENCE: &str = "JMSXGroupSeq";
/// The property with which a topic's message asks to be retained, and the one that marks it when it is replayed.
pub(crate) const RETAIN: &str = "ActiveMQ.Retain";
pub(crate) const RETAINED: &str = "ActiveMQ.Retained";
/// How the names of the properties start that ask for a later delivery.
pub(crate) const SCHEDULED: &str = "AMQ_SCHEDULED_";
pub(crate) const DEFAULT_PRIORITY: u8 = 4;
/// What a message is taken to cost beside its body and properties.
const OVERHEAD: usize = 256;

/// What all messages from one connection to one destination share.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Envelope {
    pub(crate) destination: Address,
    /// The connection's random number, which is the first half of each message's id.
    pub(crate) producer: u64,
    /// `JMSXUserID`.
    pub(crate) sender: Option<Arc<str>>,
    /// `cresco_tenant`.
    pub(crate) stamp: Option<Arc<str>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Message {
    pub(crate) envelope: Arc<Envelope>,
    pub(crate) sequence: u64,
    /// When this broker received it, in milliseconds since the Unix epoch.
    pub(crate) received: u64,
    /// When its sender says that it was sent, in the same unit.
    pub(crate) timestamp: u64,
    /// Milliseconds since the Unix epoch, or 0 for never.
    pub(crate) expires: u64,
    pub(crate) priority: u8,
    pub(crate) persistent: bool,
    pub(crate) format: Format,
    pub(crate) sender_id: Option<SenderId>,
    pub(crate) reply_to: Option<Address>,
    pub(crate) properties: Properties,
    pub(crate) body: Arc<[u8]>,
}

/// The parts of a message that its sender chooses. They mean the same as in [`Message`].
#[derive(Clone)]
pub(crate) struct Content {
    pub(crate) received: u64,
    pub(crate) timestamp: u64,
    pub(crate) expires: u64,
    pub(crate) priority: u8,
    pub(crate) persistent: bool,
    pub(crate) format: Format,
    pub(crate) sender_id: Option<SenderId>,
    pub(crate) properties: Properties,
    pub(crate) body: Arc<[u8]>,
}

/// The id that a JMS client gave its message. Receivers see it as the message's id.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct SenderId {
    pub(crate) producer: Arc<str>,
    pub(crate) sequence: u64,
}

impl SenderId {
    /// Reads `<producer>:<number>`, if it is no longer than a producer's id may be, and prints as it was written.
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let (producer, number) = text.rsplit_once(':').filter(|_| text.len() <= 1024)?;
        let sequence = number.parse::<u64>().ok().filter(|sequence| sequence.to_string() == number)?;
        Some(Self { producer: producer.into(), sequence })
    }

    /// A short form, by which a STOMP consumer's acknowledgement finds the message among those that it holds.
    pub(crate) fn alias(producer: &str, sequence: u64) -> MessageId {
        MessageId { producer: FxBuildHasher.hash_one(producer), sequence }
    }
}

impl fmt::Display for SenderId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.producer, self.sequence)
    }
}

impl Content {
    /// Bytes that are not persistent, with the defaults of every other field.
    pub(crate) fn bytes(now: u64, body: &[u8]) -> Self {
        Self {
            received: now,
            timestamp: now,
            expires: 0,
            priority: DEFAULT_PRIORITY,
            persistent: false,
            format: Format::BYTES,
            sender_id: None,
            properties: Properties::default(),
            body: body.into(),
        }
    }
}

impl Message {
    pub(crate) fn new(envelope: Arc<Envelope>, sequence: u64, reply_to: Option<Address>, content: Content) -> Self {
        let Content { received, timestamp, expires, priority, persistent, format, sender_id, properties, body } =
            content;
        Self {
            envelope,
            sequence,
            received,
            timestamp,
            expires,
            priority,
            persistent,
            format,
            sender_id,
            reply_to,
            properties,
            body,
        }
    }

    pub(crate) fn id(&self) -> MessageId {
        MessageId { producer: self.envelope.producer, sequence: self.sequence }
    }

    /// The bytes that count against limits. A compressed body also counts as inflated, as some receivers need it.
    pub(crate) fn size(&self) -> usize {
        let reply_to = self.reply_to.as_ref().map_or(0, |address| address.name.len());
        let body = self.body.len() + self.format.inflated_size();
        OVERHEAD + self.envelope.destination.name.len() + reply_to + self.properties.packed().len() + body
    }

    /// For how many milliseconds its sender wants it held back. With no delay, ActiveMQ waits for one period.
    pub(crate) fn delay(&self) -> u64 {
        let millis = |name| self.properties.get(name)?.as_integer().filter(|millis| *millis > 0);
        millis("AMQ_SCHEDULED_DELAY").or_else(|| millis("AMQ_SCHEDULED_PERIOD")).map_or(0, i64::cast_unsigned)
    }

    /// Whether it has this property, with the value true.
    pub(crate) fn is_marked(&self, property: &str) -> bool {
        self.properties.get(property).is_some_and(|value| value.is_true())
    }

    /// A copy with a new id, as if it had been sent again.
    pub(crate) fn renumbered(&self, id: MessageId) -> Self {
        let envelope = Arc::new(Envelope { producer: id.producer, ..Envelope::clone(&self.envelope) });
        Self { envelope, sequence: id.sequence, ..self.clone() }
    }

    /// Whether it has a `reply-to`, and its sender belongs to another tenant than its destination does.
    pub(crate) fn is_guests_request(&self) -> bool {
        self.reply_to.is_some()
            && matches!(&*self.envelope, Envelope { sender: Some(sender), stamp: Some(stamp), .. }
                if sender.split('|').next() != Some(stamp))
    }

    pub(crate) fn has_expired(&self, now: u64) -> bool {
        self.expires != 0 && self.expires <= now
    }

    /// A copy for another destination, under a new id, with `notes` among its properties. It names where the
    /// original was sent, as `queue://NAME` or `topic://NAME`, unless the notes do.
    pub(crate) fn redirected(&self, destination: Address, id: MessageId, notes: &[(&str, &str)]) -> Self {
        let origin = self.envelope.destination.to_string();
        let origin = [(ORIGINAL_DESTINATION, origin.as_str())];
        let has_origin = notes.iter().any(|(name, _)| *name == ORIGINAL_DESTINATION);
        let properties = self.properties.with(&[if has_origin { &[] } else { &origin[..] }, notes].concat());
        let envelope = Arc::new(Envelope { destination, producer: id.producer, ..Envelope::clone(&self.envelope) });
        Self { envelope, sequence: id.sequence, properties, ..self.clone() }
    }
}

/// Unique to one copy of a message, across restarts. It says nothing of other connections' traffic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct MessageId {
    pub(crate) producer: u64,
    pub(crate) sequence: u64,
}

impl MessageId {
    /// The id as a JMS consumer sees it, if the sender gave the message none.
    pub(crate) fn as_jms(self) -> String {
        format!("ID:{:016x}:0:0:{}", self.producer, self.sequence)
    }

    /// Steps to the producer's next id.
    pub(crate) fn advance(&mut self) -> Self {
        self.sequence += 1;
        *self
    }
}

impl fmt::Display for MessageId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}-{}", self.producer, self.sequence)
    }
}

impl FromStr for MessageId {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let (producer, sequence) = text.split_once('-').ok_or(())?;
        let producer = u64::from_str_radix(producer, 16).map_err(drop)?;
        Ok(Self { producer, sequence: sequence.parse().map_err(drop)? })
    }
}

#[cfg(test)]
impl Message {
    pub(crate) fn sample(destination: &Address, sequence: u64, properties: &[(&str, &str)]) -> Self {
        let (sender, stamp) = (Some("acme|east|a1".into()), Some("acme".into()));
        Self {
            envelope: Arc::new(Envelope { destination: destination.clone(), producer: 7, sender, stamp }),
            sequence,
            received: 1000,
            timestamp: 1000,
            expires: 0,
            priority: DEFAULT_PRIORITY,
            persistent: false,
            format: Format::TEXT,
            sender_id: None,
            reply_to: None,
            properties: Properties::default().with(properties),
            body: Arc::from(&b"body"[..]),
        }
    }
}
