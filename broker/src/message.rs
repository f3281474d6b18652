//! A message as routing and storage see it, whatever protocol brought it.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use tenantry_core::policy::properties::ORIGINAL_DESTINATION;

use crate::address::Address;

/// The property that holds `JMSCorrelationID`. The name is stored, so it cannot change.
pub(crate) const CORRELATION_ID: &str = "correlation-id";
/// The property that holds `JMSType`. The name is stored, so it cannot change.
pub(crate) const TYPE: &str = "type";
/// The property that pins a group of messages to one consumer.
pub(crate) const GROUP: &str = "JMSXGroupID";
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
    /// Whether the body is text, which holds no NUL.
    pub(crate) text: bool,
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
    pub(crate) text: bool,
    pub(crate) properties: Properties,
    pub(crate) body: Arc<[u8]>,
}

impl Message {
    pub(crate) fn new(envelope: Arc<Envelope>, sequence: u64, reply_to: Option<Address>, content: Content) -> Self {
        let Content { received, timestamp, expires, priority, persistent, text, properties, body } = content;
        Self {
            envelope,
            sequence,
            received,
            timestamp,
            expires,
            priority,
            persistent,
            text,
            reply_to,
            properties,
            body,
        }
    }

    pub(crate) fn id(&self) -> MessageId {
        MessageId { producer: self.envelope.producer, sequence: self.sequence }
    }

    /// The bytes that count against limits.
    pub(crate) fn size(&self) -> usize {
        let reply_to = self.reply_to.as_ref().map_or(0, |address| address.name.len());
        OVERHEAD + self.envelope.destination.name.len() + reply_to + self.properties.packed().len() + self.body.len()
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

/// Names and values in one shared string, each followed by a NUL, which neither may hold.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Properties(Option<Arc<str>>);

impl Properties {
    /// Adds one property to a string for [`Self::from_packed`].
    pub(crate) fn pack(packed: &mut String, name: &str, value: &str) {
        packed.extend([name, "\0", value, "\0"]);
    }

    pub(crate) fn from_packed(packed: &str) -> Self {
        Self((!packed.is_empty()).then(|| packed.into()))
    }

    pub(crate) fn packed(&self) -> &str {
        self.0.as_deref().unwrap_or_default()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        let mut parts = self.packed().split_terminator('\0');
        std::iter::from_fn(move || Some((parts.next()?, parts.next()?)))
    }

    pub(crate) fn get(&self, name: &str) -> Option<&str> {
        self.iter().find(|(other, _)| *other == name).map(|(_, value)| value)
    }

    /// Removes the properties whose names `keeps` turns down.
    pub(crate) fn retain(&mut self, keeps: fn(&str) -> bool) {
        if self.0.is_some() && !self.iter().all(|(name, _)| keeps(name)) {
            let mut packed = String::new();
            self.iter().filter(|(name, _)| keeps(name)).for_each(|(name, value)| Self::pack(&mut packed, name, value));
            *self = Self::from_packed(&packed);
        }
    }

    /// These properties, with `changes` added or put in place of their namesakes.
    pub(crate) fn with(&self, changes: &[(&str, &str)]) -> Self {
        let kept = self.iter().filter(|(name, _)| changes.iter().all(|(changed, _)| changed != name));
        let mut packed = String::new();
        changes.iter().copied().chain(kept).for_each(|(name, value)| Self::pack(&mut packed, name, value));
        Self::from_packed(&packed)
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
            text: true,
            reply_to: None,
            properties: Properties::default().with(properties),
            body: Arc::from(&b"body"[..]),
        }
    }
}
