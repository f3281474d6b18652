//! Random samples of all that the protocols keep in the store.
//!
//! A will and the consumer that has a message group are not among them, because the broker keeps those in memory only.

use std::sync::Arc;

use fastrand::Rng;

use super::definition;
use crate::address::{Address, Kind};
use crate::engine::{Definition, DurableName, OWN_DURABLE, SHARED_DURABLE};
use crate::message::{BodyKind, Content, Encoding, Envelope, Format, Message, SenderId, Value};

/// How the names of an MQTT session's notes start: its filters, and its QoS 2 exchanges in each direction.
const NOTES: [&str; 4] = [OWN_DURABLE, SHARED_DURABLE, "in:", "out:"];
const PROPERTIES: [&str; 6] = ["", "n", "é", "JMSXGroupID", "JMSXGroupSeq", "AMQ_SCHEDULED_DELAY"];
const HOLDERS: [&str; 4] = ["1 agent acme|east|a1", "1 agent acme|east|a1 sensors", "1 tenant acme", "1 local"];

/// A JMS or MQTT message or a session's note, with the number and the persistence of `plain` and at most its size.
pub(super) fn any_message(plain: Message, rng: &mut Rng) -> Message {
    if plain.persistent && rng.u8(..5) == 0 { any_note(&plain, rng) } else { any_publication(plain, rng) }
}

/// A note has no sender. Its body is binary, and is empty while a delivery awaits its PUBCOMP.
fn any_note(plain: &Message, rng: &mut Rng) -> Message {
    let destination = Address::queue(&format!("{}{}", rng.choice(NOTES).unwrap(), rng.u16(1..)));
    let size = if rng.bool() { 0 } else { plain.body.len() };
    let body: Vec<_> = (0..size).map(|_| rng.u8(..)).collect();
    let content = Content { persistent: true, ..Content::bytes(plain.received, &body) };
    Message::new(Envelope { destination, producer: 0, sender: None, stamp: None }.into(), plain.sequence, None, content)
}

fn any_publication(plain: Message, rng: &mut Rng) -> Message {
    let values = [
        Value::Header("a\0é"),
        Value::Text("😀\0".into()),
        Value::Null,
        Value::Bool(rng.bool()),
        Value::Byte(rng.i8(..)),
        Value::Short(rng.i16(..)),
        Value::Int(rng.i32(..)),
        Value::Long(rng.i64(..)),
        Value::Float(rng.f32()),
        Value::Double(rng.f64()),
        Value::Encoded(&[10, 0, 0, 0, 2, 0, 255]),
    ];
    let property = |rng: &mut Rng| (rng.choice(PROPERTIES).unwrap(), values[rng.usize(..values.len())].clone());
    let encodings = [Encoding::Plain, Encoding::JavaText, Encoding::Deflated(rng.u32(..1000))];
    let destination = Address::new(rng.choice([Kind::Queue, Kind::Topic]).unwrap(), "T.acme.q1");
    // No two messages have one id, and no producer has more messages than the broker remembers of it.
    let sender_id = SenderId { producer: format!("ID:{}", plain.sequence / 32).into(), sequence: plain.sequence };
    Message {
        envelope: Arc::new(Envelope { destination, ..Envelope::clone(&plain.envelope) }),
        properties: (0..rng.usize(..4)).map(|_| property(rng)).collect(),
        format: Format { kind: rng.choice(BodyKind::ALL).unwrap(), encoding: rng.choice(encodings).unwrap() },
        sender_id: rng.bool().then_some(sender_id),
        reply_to: rng.bool().then(|| Address::new(rng.choice(Kind::ALL).unwrap(), "r")),
        received: plain.timestamp + rng.u64(..2),
        expires: if rng.u8(..4) == 0 { rng.u64(1..) } else { 0 },
        priority: rng.u8(..10),
        ..plain
    }
}

pub(super) fn any_definition(rng: &mut Rng) -> Definition {
    let (account, name) = ("acme".to_owned(), format!("é\0{}", rng.u32(..)));
    match rng.u8(..7) {
        0 => definition(rng.u64(..)),
        1 => Definition::Retained { account, shard: name },
        2 => Definition::Scheduled { account, shard: name },
        3 => Definition::Purged { tenant: account.parse().unwrap(), number: rng.u64(..) },
        4 => {
            let left = rng.bool().then(|| rng.u64(..));
            Definition::Session { account, client: name, expiry: rng.u32(..), created: rng.u64(..), left }
        }
        _ => {
            let kind = rng.choice(["jms", OWN_DURABLE, SHARED_DURABLE]).unwrap();
            Definition::Durable {
                name: DurableName { account, client: name, name: format!("{kind}{}", rng.u8(..)) },
                topics: (0..rng.u8(1..4)).map(|number| format!("T.acme.{number}.>")).collect(),
                selector: rng.bool().then(|| format!("colour = 'é\"' AND size > {}", rng.u8(..))),
                holder: rng.bool().then(|| rng.choice(HOLDERS).unwrap().parse().unwrap()),
                created: rng.u64(..),
                shard: rng.bool().then(|| "acme".into()),
            }
        }
    }
}

/// The kinds of state that the simulation must have seen come back from a crash.
pub(super) fn all_kinds() -> impl Iterator<Item = String> {
    let definitions = ["queue", "durable", "selector", "retained", "scheduled", "session", "purged"];
    let named = definitions.into_iter().chain(["sender id", "expiry", "topic"]).chain(NOTES).chain(PROPERTIES);
    named.map(String::from).chain(BodyKind::ALL.map(|kind| format!("{kind:?}")))
}

/// The match is exhaustive so that a new kind of definition cannot be added without a look at this file.
pub(super) fn kind_of_definition(definition: &Definition) -> &'static str {
    match definition {
        Definition::Queue { .. } => "queue",
        Definition::Durable { selector: None, .. } => "durable",
        Definition::Durable { selector: Some(_), .. } => "selector",
        Definition::Retained { .. } => "retained",
        Definition::Scheduled { .. } => "scheduled",
        Definition::Session { .. } => "session",
        Definition::Purged { .. } => "purged",
    }
}

pub(super) fn kinds_of_message(message: &Message) -> impl Iterator<Item = String> {
    let Address { kind, name } = &message.envelope.destination;
    let fields =
        [("sender id", message.sender_id.is_some()), ("expiry", message.expires != 0), ("topic", *kind == Kind::Topic)];
    let fields = fields.into_iter().filter_map(|(field, is_set)| is_set.then_some(field));
    let notes = NOTES.into_iter().filter(|start| name.starts_with(start));
    let properties = PROPERTIES.into_iter().filter(|name| message.properties.get(name).is_some());
    fields.chain(notes).chain(properties).map(String::from).chain([format!("{:?}", message.format.kind)])
}
