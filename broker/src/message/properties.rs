//! A message's properties, in order, in one shared buffer. The store keeps that buffer as it is.
//!
//! Each entry is a name and a value. The name, and a header's text, follow their length as a LEB128 number. A byte
//! between the two is [`HEADER`], or else starts a typed value as OpenWire encodes it.

use std::sync::Arc;

use super::java::{Input, Value};

const HEADER: u8 = 0x80;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Properties(Option<Arc<[u8]>>);

/// Properties that are being put together.
#[derive(Default)]
pub(crate) struct PropertyList(Vec<u8>);

impl PropertyList {
    pub(crate) fn push(&mut self, name: &str, value: &Value<'_>) {
        self.counted(name);
        if let Value::Header(text) = value {
            self.0.push(HEADER);
            self.counted(text);
        } else {
            value.write(&mut self.0);
        }
    }

    fn counted(&mut self, text: &str) {
        let mut length = text.len();
        while length >= 0x80 {
            self.0.push(length as u8 | 0x80);
            length >>= 7;
        }
        self.0.push(length as u8);
        self.0.extend_from_slice(text.as_bytes());
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn finish(&self) -> Properties {
        Properties::from_packed(&self.0)
    }
}

fn counted<'a>(input: &mut Input<'a>) -> Option<&'a str> {
    let mut length = 0;
    for shift in [0, 7, 14, 21] {
        let byte = input.byte().ok()?;
        length |= usize::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return str::from_utf8(input.bytes(length).ok()?).ok();
        }
    }
    None
}

impl<'a> FromIterator<(&'a str, Value<'a>)> for Properties {
    fn from_iter<I: IntoIterator<Item = (&'a str, Value<'a>)>>(entries: I) -> Self {
        let mut list = PropertyList::default();
        entries.into_iter().for_each(|(name, value)| list.push(name, &value));
        list.finish()
    }
}

impl Properties {
    pub(crate) fn from_packed(packed: &[u8]) -> Self {
        Self((!packed.is_empty()).then(|| packed.into()))
    }

    pub(crate) fn packed(&self) -> &[u8] {
        self.0.as_deref().unwrap_or_default()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (&str, Value<'_>)> {
        let mut input = Input(self.packed());
        std::iter::from_fn(move || {
            input.0.first()?;
            let name = counted(&mut input)?;
            let value = match input.0.strip_prefix(&[HEADER]) {
                Some(rest) => {
                    input.0 = rest;
                    Value::Header(counted(&mut input)?)
                }
                None => input.value().ok()?,
            };
            Some((name, value))
        })
    }

    /// The first property of this name, whatever its type.
    pub(crate) fn get(&self, name: &str) -> Option<Value<'_>> {
        self.iter().find(|(other, _)| *other == name).map(|(_, value)| value)
    }

    /// A field of the message, or a STOMP header. A typed property of the same name is neither.
    pub(crate) fn header(&self, name: &str) -> Option<&str> {
        self.iter().find_map(|entry| match entry {
            (other, Value::Header(text)) if other == name => Some(text),
            _ => None,
        })
    }

    /// Removes the properties whose names `keeps` turns down.
    pub(crate) fn retain(&mut self, keeps: impl Fn(&str) -> bool) {
        if !self.iter().all(|(name, _)| keeps(name)) {
            *self = self.iter().filter(|(name, _)| keeps(name)).collect();
        }
    }

    /// These properties, with `headers` added or put in place of their namesakes.
    pub(crate) fn with(&self, headers: &[(&str, &str)]) -> Self {
        let kept = self.iter().filter(|(name, _)| headers.iter().all(|(changed, _)| changed != name));
        headers.iter().map(|(name, text)| (*name, Value::Header(text))).chain(kept).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn entries_keep_their_order_types_and_repeats() {
        let long = "é".repeat(20_000);
        let entries = [
            ("type", Value::Text("typed".into())),
            ("type", Value::Header("a\0b")),
            (&long, Value::Header(&long)),
            ("n", Value::Text(long.as_str().into())),
            ("n", Value::Short(3)),
        ];
        let properties = Properties::from_iter(entries.clone());
        assert!(properties.iter().eq(entries));
        assert_eq!((properties.header("type"), properties.header("n")), (Some("a\0b"), None));
    }
}
