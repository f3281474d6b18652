//! Between a PUBLISH and the engine's message.

use std::num::NonZeroU32;
use std::sync::LazyLock;

use bytes::Bytes;
use bytestring::ByteString;
use rmqtt_codec::types::{Publish, QoS};
use rmqtt_codec::v5::PublishProperties;
use tenantry_core::policy::properties;

use crate::message::{
    BodyKind, CORRELATION_ID, Content, Format, Message, Properties, PropertyList, RETAIN, RETAINED, Value, java,
};

/// The property in which ActiveMQ keeps a publication's QoS.
const QOS: &str = "ActiveMQ.MQTT.QoS";
const CONTENT_TYPE: &str = "content-type";
/// Correlation data that is not text becomes a correlation id of this and its bytes in hexadecimal, so that a responder
/// in any protocol can copy it.
const BINARY: &str = "ID:MQTT_BINARY:";

/// The properties of a publication that has nothing but its QoS.
static BARE: LazyLock<[Properties; 3]> =
    LazyLock::new(|| [0, 1, 2].map(|qos| [(QOS, Value::Int(qos))].into_iter().collect()));

/// A payload that is marked as UTF-8 becomes text, and any other becomes bytes. QoS 1 and 2 are persistent.
#[inline]
pub(super) fn content(publish: &Publish, now: u64) -> Content {
    let qos = publish.qos.value();
    let mut content = Content { persistent: qos > 0, ..Content::bytes(now, &publish.payload) };
    let mut list = PropertyList::default();
    if publish.retain {
        list.push(RETAIN, &Value::Bool(true));
    }
    if let Some(given) = &publish.properties {
        if let Some(data) = &given.correlation_data {
            let text =
                str::from_utf8(data).ok().filter(|text| !text.starts_with(BINARY) && !text.contains(char::is_control));
            list.push(
                CORRELATION_ID,
                &Value::Header(&text.map_or_else(|| [BINARY, &hex::encode(data)].concat(), Into::into)),
            );
        }
        given.content_type.iter().for_each(|it| list.push(CONTENT_TYPE, &Value::Header(it)));
        for (name, value) in given.user_properties.iter().filter(|(name, _)| *name != QOS) {
            list.push(name, &Value::Text((**value).into()));
        }
        content.expires = given.message_expiry_interval.map_or(0, |seconds| now + u64::from(seconds.get()) * 1000);
        content.format = if given.is_utf8_payload { Format::TEXT } else { Format::BYTES };
    }
    if list.is_empty() {
        content.properties = BARE[usize::from(qos)].clone();
    } else {
        list.push(QOS, &Value::Int(qos.into()));
        content.properties = list.finish();
    }
    content
}

/// The QoS at which a message was published. One from another protocol has QoS 1 if it is persistent.
#[inline]
pub(super) fn qos_of(message: &Message) -> QoS {
    match message.persistent {
        false => QoS::AtMostOnce,
        true if message.properties.get(QOS).and_then(|qos| qos.as_integer()) == Some(2) => QoS::ExactlyOnce,
        true => QoS::AtLeastOnce,
    }
}

/// Whether a message goes out with the flag RETAIN.
#[inline]
pub(super) fn is_retained(message: &Message, as_published: bool) -> bool {
    message
        .properties
        .iter()
        .any(|(name, value)| (name == RETAINED || as_published && name == RETAIN) && value.is_true())
}

/// As on ActiveMQ, a map is shown as text, and a stream or an object as the bytes that JMS encodes it in.
#[inline]
pub(super) fn payload(message: &Message) -> Bytes {
    match message.format.decode(&message.body) {
        map if message.format.kind == BodyKind::Map => java::map_as_text(&map).into(),
        std::borrow::Cow::Owned(decoded) => decoded.into(),
        _ => Bytes::from_owner(message.body.clone()),
    }
}

/// A string that a packet can hold, unless it is too long. MQTT forbids a NUL in one.
fn string(text: &str) -> Option<ByteString> {
    let text = if text.contains('\0') { text.replace('\0', "\\0").into() } else { ByteString::from(text) };
    (text.len() <= u16::MAX.into()).then_some(text)
}

/// The properties for a client of version 5, apart from the response topic and the subscription's id.
pub(super) fn properties_of(message: &Message, payload: &[u8], now: u64) -> PublishProperties {
    let mut shown = PublishProperties::default();
    for (name, value) in message.properties.iter() {
        match (name, &value) {
            (QOS | RETAIN | RETAINED, _) | ("reply-to", Value::Header(_)) => {}
            (CORRELATION_ID, Value::Header(id)) => {
                let data =
                    id.strip_prefix(BINARY).and_then(|digits| hex::decode(digits).ok()).unwrap_or_else(|| (*id).into());
                shown.correlation_data = (data.len() <= u16::MAX.into()).then(|| data.into());
            }
            (CONTENT_TYPE, Value::Header(text)) => shown.content_type = string(text),
            // With its NUL escaped, a name could come to look like another.
            _ if name.contains('\0') => {}
            _ => shown.user_properties.extend(string(name).zip(string(&value.to_text()))),
        }
    }
    for (name, stamp) in [(properties::SENDER, &message.envelope.sender), (properties::TENANT, &message.envelope.stamp)]
    {
        shown.user_properties.extend(stamp.as_deref().map(|stamp| (ByteString::from_static(name), stamp.into())));
    }
    shown.is_utf8_payload =
        matches!(message.format.kind, BodyKind::Text | BodyKind::Map) && str::from_utf8(payload).is_ok();
    let seconds_left = message.expires.saturating_sub(now).div_ceil(1000).clamp(1, u32::MAX.into());
    shown.message_expiry_interval = NonZeroU32::new(seconds_left as u32).filter(|_| message.expires != 0);
    shown
}
