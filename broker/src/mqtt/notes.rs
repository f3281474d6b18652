//! What a persistent session stores, as the engine's notes. `docs/formats.md` gives the layout.

use std::num::{NonZeroU16, NonZeroU32};
use std::sync::Arc;

use rmqtt_codec::types::QoS;

use crate::engine::Note;
use crate::message::MessageId;
use crate::message::java::Input;

const RECEIVED: &str = "in:";
const SENT: &str = "out:";

/// What a client asked for with a filter.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Filter {
    pub(super) text: Arc<str>,
    pub(super) qos: QoS,
    pub(super) no_local: bool,
    pub(super) retain_as_published: bool,
    pub(super) id: Option<NonZeroU32>,
    /// Tells this subscription from an earlier one with the same filter.
    pub(super) serial: u64,
}

/// A QoS 2 message that the client may have been sent, and has not confirmed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Unconfirmed {
    /// The serial of its subscription.
    pub(super) serial: u64,
    pub(super) message: MessageId,
    pub(super) expires: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Fact {
    /// It is stored under the name of the filter's durable subscription.
    Subscribed(Arc<str>, Filter),
    /// The QoS 2 publication with this id has been accepted from this identity, and awaits its PUBREL.
    Received(NonZeroU16, Arc<str>),
    /// This id belongs to a QoS 2 delivery. With no message, that has been confirmed, and awaits its PUBCOMP.
    Sent(NonZeroU16, Option<Unconfirmed>),
}

impl Fact {
    fn name(&self) -> Arc<str> {
        match self {
            Self::Subscribed(name, _) => name.clone(),
            Self::Received(id, _) => format!("{RECEIVED}{id}").into(),
            Self::Sent(id, _) => format!("{SENT}{id}").into(),
        }
    }

    pub(super) fn to_note(&self) -> Note {
        let value = match self {
            Self::Subscribed(_, Filter { text, qos, no_local, retain_as_published, id, serial }) => {
                let options = [qos.value(), (*no_local).into(), (*retain_as_published).into()];
                [&options[..], &id.map_or(0, NonZeroU32::get).to_be_bytes(), &serial.to_be_bytes(), text.as_bytes()]
                    .concat()
            }
            Self::Sent(_, Some(Unconfirmed { serial, message, expires })) => {
                [*serial, message.producer, message.sequence, *expires].map(u64::to_be_bytes).concat()
            }
            Self::Received(_, sender) => sender.as_bytes().into(),
            Self::Sent(_, None) => Vec::new(),
        };
        Note { name: self.name(), value: Some(value.into()), is_limited: !matches!(self, Self::Sent(..)) }
    }

    pub(super) fn removal(&self) -> Note {
        Note { name: self.name(), value: None, is_limited: false }
    }

    pub(super) fn from_note(note: &Note) -> Option<Self> {
        let mut input = Input(note.value.as_deref()?);
        if let Some(id) = note.name.strip_prefix(RECEIVED) {
            return Some(Self::Received(id.parse().ok()?, str::from_utf8(input.0).ok()?.into()));
        }
        if let Some(id) = note.name.strip_prefix(SENT) {
            let mut number = || input.array().ok().map(u64::from_be_bytes);
            let mut read = || {
                let (serial, message) = (number()?, MessageId { producer: number()?, sequence: number()? });
                Some(Unconfirmed { serial, message, expires: number()? })
            };
            return Some(Self::Sent(id.parse().ok()?, read()));
        }
        let ([qos, no_local, as_published], id, serial) =
            (input.array().ok()?, input.array().ok()?, input.array().ok()?);
        let filter = Filter {
            text: str::from_utf8(input.0).ok()?.into(),
            qos: qos.try_into().ok()?,
            no_local: no_local != 0,
            retain_as_published: as_published != 0,
            id: NonZeroU32::new(u32::from_be_bytes(id)),
            serial: u64::from_be_bytes(serial),
        };
        Some(Self::Subscribed(note.name.clone(), filter))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_fact_is_read_as_it_was_written() {
        let (id, qos) = (NonZeroU16::MAX, QoS::ExactlyOnce);
        let filter = Filter {
            text: "a/é/#".into(),
            qos,
            no_local: true,
            retain_as_published: false,
            id: NonZeroU32::new(7),
            serial: 9,
        };
        let unconfirmed = Unconfirmed { serial: 9, message: MessageId { producer: 1, sequence: 2 }, expires: 3 };
        for fact in [
            Fact::Subscribed("\0own:a".into(), filter),
            Fact::Received(id, "acme|east|a1".into()),
            Fact::Sent(id, None),
            Fact::Sent(id, Some(unconfirmed)),
        ] {
            assert_eq!(Fact::from_note(&fact.to_note()), Some(fact));
        }
    }
}
