//! A message as it is stored: fixed fields, counted strings, and then the body. Numbers are little-endian.

use std::sync::Arc;

use crate::address::{Address, Kind};
use crate::message::{Envelope, Message, Properties};

const PERSISTENT: u8 = 1;
const TEXT: u8 = 2;
/// The time of arrival follows the other numbers. Without this flag it equals the timestamp.
const RECEIVED: u8 = 4;

/// Appends a message to `out`.
pub(super) fn encode(message: &Message, out: &mut Vec<u8>) {
    encode_headers(message, out);
    out.extend_from_slice(&message.body);
}

/// Appends a message as if its body were empty.
pub(super) fn encode_headers(message: &Message, out: &mut Vec<u8>) {
    let Envelope { destination, producer, sender, stamp } = &*message.envelope;
    let flags = if message.persistent { PERSISTENT } else { 0 } | if message.text { TEXT } else { 0 };
    let flags = flags | if message.received == message.timestamp { 0 } else { RECEIVED };
    let reply_kind = message.reply_to.as_ref().map_or(0, |address| address.kind as u8);
    out.extend([flags, message.priority, destination.kind as u8, reply_kind]);
    for number in [*producer, message.sequence, message.timestamp, message.expires] {
        out.extend(number.to_le_bytes());
    }
    if flags & RECEIVED != 0 {
        out.extend(message.received.to_le_bytes());
    }
    let reply_to = message.reply_to.as_ref().map(|address| &*address.name);
    for text in
        [Some(&*destination.name), sender.as_deref(), stamp.as_deref(), reply_to, Some(message.properties.packed())]
    {
        let text = text.unwrap_or_default();
        out.extend((text.len() as u32).to_le_bytes());
        out.extend(text.as_bytes());
    }
}

/// Shares the envelope of the message before, where that is the same.
pub(super) fn decode(mut bytes: &[u8], previous: &mut Option<Arc<Envelope>>) -> Option<Message> {
    let [flags, priority, kind, reply_kind] = take(&mut bytes)?;
    let mut number = || take(&mut bytes).map(u64::from_le_bytes);
    let (producer, sequence, timestamp, expires) = (number()?, number()?, number()?, number()?);
    let received = if flags & RECEIVED == 0 { timestamp } else { number()? };
    let mut text = || {
        let length = u32::from_le_bytes(take(&mut bytes)?);
        str::from_utf8(bytes.split_off(..length as usize)?).ok()
    };
    let (name, sender, stamp, reply_to, properties) = (text()?, text()?, text()?, text()?, text()?);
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
        text: flags & TEXT != 0,
        reply_to: (!reply_to.is_empty()).then(|| Address::new(reply_kind, reply_to)),
        properties: Properties::from_packed(properties),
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
        let other =
            Message { envelope, reply_to, persistent: true, text: false, expires: 5, received: 9, ..plain.clone() };
        let (mut bytes, mut previous) = (Vec::new(), None);
        for message in [plain, other] {
            bytes.clear();
            encode(&message, &mut bytes);
            assert!((0..bytes.len() - message.body.len()).all(|cut| decode(&bytes[..cut], &mut None).is_none()));
            assert_eq!(decode(&bytes, &mut previous), Some(message));
        }
    }
}
