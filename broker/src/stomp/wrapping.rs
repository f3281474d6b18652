//! How a link carries what STOMP has no form for: typed properties, every kind of body, and a JMS message's id.
//!
//! If both brokers say so when they connect, such a message travels *wrapped*. A header names its kind, and the frame's
//! body holds those parts. `docs/formats.md` gives the layout.

use tenantry_core::policy::properties::{self, WRAPPED};
use tenantry_core::{ErrorKind, Result};

use super::FrameLimits;
use crate::message::java::{self, Input, malformed};
use crate::message::{BodyKind, CORRELATION_ID, Content, Encoding, Format, Message, PropertyList, SenderId, Value};

/// The header of CONNECT and CONNECTED with which a broker says that it wraps messages.
pub(crate) const WRAPS: (&str, &str) = ("tenantry_wraps", "1");
const VERSION: u8 = 1;

fn is_typed((_, value): &(&str, Value<'_>)) -> bool {
    !matches!(value, Value::Header(_))
}

/// A message as a link is to write it. It fails if the other broker does not wrap, and the body has no STOMP form.
pub(crate) fn for_link(message: &Message, wraps: bool) -> Result<Message> {
    let Format { kind, encoding } = message.format;
    let is_plain = || [Format::TEXT, Format::BYTES].contains(&message.format) && message.sender_id.is_none();
    if !wraps && matches!(kind, BodyKind::Map | BodyKind::Stream | BodyKind::Object) {
        let why = format!("the other broker takes no {} message over an uplink; upgrade Tenantry there", kind.name());
        return Err(ErrorKind::UnsupportedVersion.because(why));
    }
    if !wraps || is_plain() && !message.properties.iter().any(|entry| is_typed(&entry)) {
        return Ok(message.clone());
    }
    let mut body = vec![VERSION, matches!(encoding, Encoding::Deflated(_)).into()];
    Value::Text(message.sender_id.as_ref().map(ToString::to_string).unwrap_or_default().into()).write(&mut body);
    message.properties.header(CORRELATION_ID).map_or(Value::Null, Value::Header).write(&mut body);
    java::write_map(message.properties.iter().filter(is_typed), &mut body);
    let (length, content) = message.format.content(&message.body);
    body.extend(length.into_iter().flat_map(u32::to_be_bytes));
    body.extend_from_slice(&content);
    let headers = message.properties.iter().filter(|entry| !is_typed(entry) && entry.0 != CORRELATION_ID);
    let properties = [(WRAPPED, Value::Header(kind.name()))].into_iter().chain(headers).collect();
    Ok(Message { format: Format::BYTES, properties, body: body.into(), ..message.clone() })
}

/// Gives `content` the parts that its body wraps.
pub(super) fn unwrap(content: &mut Content, kind: &str, limits: FrameLimits) -> Result<()> {
    let (wrapper, mut list) = (content.body.clone(), PropertyList::default());
    let mut input = Input(&wrapper);
    let (Some(kind), [VERSION, is_deflated]) = (BodyKind::ALL.into_iter().find(|it| it.name() == kind), input.array()?)
    else {
        return Err(malformed("this release cannot read the wrapped message"));
    };
    let (id, correlation_id) = (input.value()?, input.value()?);
    content.sender_id = id.as_str().and_then(SenderId::parse);
    correlation_id.as_str().into_iter().for_each(|id| list.push(CORRELATION_ID, &Value::Header(id)));
    content.properties.iter().for_each(|(name, value)| list.push(name, &value));
    let (mut count, before, allowed) = (0, input.0.len(), limits.for_bridge(false));
    input.map(|name, value| {
        count += 1;
        // What brokers write or check of a message travels in the frame's headers alone.
        if !properties::is_reserved(&name) && name != "reply-to" {
            list.push(&name, &value);
        }
        allowed.check_properties(count, 0)
    })?;
    allowed.check_properties(count, before - input.0.len())?;
    let (format, body) = Format::of_content(kind, is_deflated != 0, input.0, limits.body)?;
    (content.format, content.properties, content.body) = (format, list.finish(), body.into());
    Ok(())
}
