//! A message as it is stored: fixed fields, counted strings, and then the body. Numbers are little-endian.

use std::sync::Arc;

use crate::address::{Address, Kind};
use crate::message::{BodyKind, Encoding, Envelope, Format, Message, Properties, SenderId, Value};

const PERSISTENT: u8 = 1;
const TEXT: u8 = 2;
/// The time of arrival follows the other numbers. Without this flag it equals the timestamp.
const RECEIVED: u8 = 4;
/// The properties have types. Without this flag they are names and texts, each followed by a NUL.
const TYPED: u8 = 8;
/// The body's kind and encoding follow the properties. Without this flag it is plain bytes or plain text.
const FORMAT: u8 = 16;
/// The id that its sender gave it comes last before the body.
const SENDER_ID: u8 = 32;

/// Appends a message to `out`.
pub(super) fn encode(message: &Message, out: &mut Vec<u8>) {
    encode_headers(message, out);
    out.extend_from_slice(&message.body);
}

/// Appends a message as if its body were empty.
pub(super) fn encode_headers(message: &Message, out: &mut Vec<u8>) {
    let Envelope { destination, producer, sender, stamp } = &*message.envelope;
    let flags = [
        (PERSISTENT, message.persistent),
        (TEXT, message.format == Format::TEXT),
        (RECEIVED, message.received != message.timestamp),
        (TYPED, !message.properties.is_empty()),
        (FORMAT, ![Format::TEXT, Format::BYTES].contains(&message.format)),
        (SENDER_ID, message.sender_id.is_some()),
    ];
    let flags = flags.into_iter().filter(|(_, is_set)| *is_set).map(|(flag, _)| flag).sum();
    let reply_kind = message.reply_to.as_ref().map_or(0, |address| address.kind as u8);
    out.extend([flags, message.priority, destination.kind as u8, reply_kind]);
    for number in [*producer, message.sequence, message.timestamp, message.expires] {
        out.extend(number.to_le_bytes());
    }
    if flags & RECEIVED != 0 {
        out.extend(message.received.to_le_bytes());
    }
    let reply_to = message.reply_to.as_ref().map(|address| &*address.name);
    for text in [Some(&*destination.name), sender.as_deref(), stamp.as_deref(), reply_to] {
        put_counted(text.unwrap_or_default().as_bytes(), out);
    }
    put_counted(message.properties.packed(), out);
    if flags & FORMAT != 0 {
        let encoding = match message.format.encoding {
            Encoding::Plain => 0,
            Encoding::JavaText => 1,
            Encoding::Deflated(_) => 2,
        };
        out.extend([message.format.kind as u8, encoding]);
        out.extend((message.format.inflated_size() as u32).to_le_bytes());
    }
    if let Some(SenderId { producer, sequence }) = &message.sender_id {
        put_counted(producer.as_bytes(), out);
        out.extend(sequence.to_le_bytes());
    }
}

fn put_counted(bytes: &[u8], out: &mut Vec<u8>) {
    out.extend((bytes.len() as u32).to_le_bytes());
    out.extend_from_slice(bytes);
}

fn counted<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = u32::from_le_bytes(take(bytes)?);
    bytes.split_off(..length as usize)
}

fn decode_properties(packed: &[u8], flags: u8) -> Option<Properties> {
    if flags & TYPED != 0 {
        return Some(Properties::from_packed(packed));
    }
    let mut parts = str::from_utf8(packed).ok()?.split_terminator('\0');
    Some(std::iter::from_fn(|| Some((parts.next()?, Value::Header(parts.next()?)))).collect())
}

fn decode_format(bytes: &mut &[u8], flags: u8) -> Option<Format> {
    if flags & FORMAT == 0 {
        return Some(if flags & TEXT == 0 { Format::BYTES } else { Format::TEXT });
    }
    let ([kind, encoding], size) = (take(bytes)?, u32::from_le_bytes(take(bytes)?));
    let encoding = *[Encoding::Plain, Encoding::JavaText, Encoding::Deflated(size)].get(usize::from(encoding))?;
    Some(Format { kind: *BodyKind::ALL.get(usize::from(kind))?, encoding })
}

/// Shares the envelope of the message before, where that is the same.
pub(super) fn decode(mut bytes: &[u8], previous: &mut Option<Arc<Envelope>>) -> Option<Message> {
    let [flags, priority, kind, reply_kind] = take(&mut bytes)?;
    let mut number = || take(&mut bytes).map(u64::from_le_bytes);
    let (producer, sequence, timestamp, expires) = (number()?, number()?, number()?, number()?);
    let received = if flags & RECEIVED == 0 { timestamp } else { number()? };
    let mut text = || str::from_utf8(counted(&mut bytes)?).ok();
    let (name, sender, stamp, reply_to) = (text()?, text()?, text()?, text()?);
    let (properties, format) = (decode_properties(counted(&mut bytes)?, flags)?, decode_format(&mut bytes, flags)?);
    let mut sender_id = None;
    if flags & SENDER_ID != 0 {
        let producer = str::from_utf8(counted(&mut bytes)?).ok()?.into();
        sender_id = Some(SenderId { producer, sequence: u64::from_le_bytes(take(&mut bytes)?) });
    }
    let (kind, reply_kind) = (*Kind::ALL.get(usize::from(kind))?, *Kind::ALL.get(usize::from(reply_kind))?);
    let (sender, stamp) = (Some(sender).filter(|it| !it.is_empty()), Some(stamp).filter(|it| !it.is_empty()));
    let same = previous.take().filter(|it| {
        (it.producer, it.destination.kind, &*it.destination.name) == (producer, kind, name)
            && (it.sender.as_deref(), it.stamp.as_deref()) == (sender, stamp)
    });
    let envelope = previous.insert(same.unwrap_or_else(|| {
        let destination = Address::new(kind, name);
        Arc::new(Envelope { destination, producer, sender: sender.map(Into::into), stamp: stamp.map(Into::into) })
    }));
    Some(Message {
        envelope: envelope.clone(),
        sequence,
        received,
        timestamp,
        expires,
        priority,
        persistent: flags & PERSISTENT != 0,
        format,
        sender_id,
        reply_to: (!reply_to.is_empty()).then(|| Address::new(reply_kind, reply_to)),
        properties,
        body: bytes.into(),
    })
}

pub(super) fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    bytes.split_off(..N)?.try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_gives_back_its_message_and_a_cut_one_gives_none() {
        let plain = Message::sample(&Address::new(Kind::Topic, "T.acme.é"), 9, &[("a", ""), ("b", "x:y")]);
        let envelope = Arc::new(Envelope { sender: None, stamp: None, ..Envelope::clone(&plain.envelope) });
        let reply_to = Some(Address::new(Kind::TempQueue, "r"));
        let other = Message {
            envelope,
            reply_to,
            persistent: true,
            format: Format { kind: BodyKind::Map, encoding: Encoding::Deflated(70) },
            sender_id: Some(SenderId { producer: "ID:host-1:1:1".into(), sequence: 4 }),
            properties: [("n", Value::Long(-1))].into_iter().collect(),
            expires: 5,
            received: 9,
            ..plain.clone()
        };
        let (mut bytes, mut previous) = (Vec::new(), None);
        for message in [plain, other] {
            bytes.clear();
            encode(&message, &mut bytes);
            assert!((0..bytes.len() - message.body.len()).all(|cut| decode(&bytes[..cut], &mut None).is_none()));
            assert_eq!(decode(&bytes, &mut previous), Some(message));
        }
    }
}
