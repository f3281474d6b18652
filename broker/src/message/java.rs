//! Java's side of a message: its strings, and the typed values of which OpenWire makes properties and map bodies.

use std::borrow::Cow;
use std::fmt::{self, Write};

use simd_cesu8::mutf8;
use tenantry_core::{Error, ErrorKind, Result};

/// The most levels of maps and lists within one value.
const MAX_DEPTH: usize = 32;

/// A property's value. A number keeps the width that its sender gave it.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Value<'a> {
    /// Text with no type: a STOMP header, or one of the message's own fields, such as its correlation id.
    Header(&'a str),
    Text(Cow<'a, str>),
    Null,
    Bool(bool),
    Byte(i8),
    Short(i16),
    Int(i32),
    Long(i64),
    Float(f32),
    Double(f64),
    /// A character, a byte array, a map or a list, as OpenWire encodes it.
    Encoded(&'a [u8]),
}

/// The codes of the types.
mod code {
    pub(super) const NULL: u8 = 0;
    pub(super) const BOOL: u8 = 1;
    pub(super) const BYTE: u8 = 2;
    pub(super) const CHAR: u8 = 3;
    pub(super) const SHORT: u8 = 4;
    pub(super) const INT: u8 = 5;
    pub(super) const LONG: u8 = 6;
    pub(super) const DOUBLE: u8 = 7;
    pub(super) const FLOAT: u8 = 8;
    pub(super) const STRING: u8 = 9;
    pub(super) const BYTES: u8 = 10;
    pub(super) const MAP: u8 = 11;
    pub(super) const LIST: u8 = 12;
    pub(super) const LONG_STRING: u8 = 13;
}

/// Reads Java's modified UTF-8, or standard UTF-8. What is neither, such as half of a surrogate pair, becomes U+FFFD.
pub(crate) fn text(bytes: &[u8]) -> Cow<'_, str> {
    str::from_utf8(bytes).map_or_else(|_| mutf8::decode_lossy(bytes), Cow::Borrowed)
}

/// Big-endian input. Nothing is allocated on the word of a length in it.
pub(crate) struct Input<'a>(pub(crate) &'a [u8]);

pub(crate) fn malformed(why: impl fmt::Display) -> Error {
    ErrorKind::Malformed.because(format!("malformed frame: {why}"))
}

impl<'a> Input<'a> {
    #[inline]
    pub(crate) fn bytes(&mut self, length: usize) -> Result<&'a [u8]> {
        self.0.split_off(..length).ok_or_else(|| malformed("it ends within a value"))
    }

    #[inline]
    pub(crate) fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        Ok(self.bytes(N)?.try_into().unwrap_or([0; N]))
    }

    #[inline]
    pub(crate) fn byte(&mut self) -> Result<u8> {
        self.array().map(u8::from_be_bytes)
    }

    #[inline]
    pub(crate) fn short(&mut self) -> Result<u16> {
        self.array().map(u16::from_be_bytes)
    }

    #[inline]
    pub(crate) fn int(&mut self) -> Result<i32> {
        self.array().map(i32::from_be_bytes)
    }

    /// Bytes that follow their length in two bytes.
    #[inline]
    pub(crate) fn short_run(&mut self) -> Result<&'a [u8]> {
        let length = self.short()?;
        self.bytes(length.into())
    }

    /// Bytes that follow their length in four bytes.
    #[inline]
    pub(crate) fn long_run(&mut self) -> Result<&'a [u8]> {
        let length = self.int()?;
        self.bytes(length.cast_unsigned() as usize)
    }

    /// Gives each entry of a map to `entry`, in order.
    pub(crate) fn map(&mut self, mut entry: impl FnMut(Cow<'a, str>, Value<'a>) -> Result<()>) -> Result<()> {
        (0..self.int()?).try_for_each(|_| entry(text(self.short_run()?), self.value()?))
    }

    pub(crate) fn value(&mut self) -> Result<Value<'a>> {
        self.value_at(0)
    }

    fn value_at(&mut self, depth: usize) -> Result<Value<'a>> {
        let start = self.0;
        match self.byte()? {
            code::NULL => return Ok(Value::Null),
            code::BOOL => return Ok(Value::Bool(self.byte()? != 0)),
            code::BYTE => return Ok(Value::Byte(self.byte()?.cast_signed())),
            code::SHORT => return Ok(Value::Short(self.short()?.cast_signed())),
            code::INT => return Ok(Value::Int(self.int()?)),
            code::LONG => return Ok(Value::Long(i64::from_be_bytes(self.array()?))),
            code::FLOAT => return Ok(Value::Float(f32::from_be_bytes(self.array()?))),
            code::DOUBLE => return Ok(Value::Double(f64::from_be_bytes(self.array()?))),
            code::STRING => return Ok(Value::Text(text(self.short_run()?))),
            code::LONG_STRING => return Ok(Value::Text(text(self.long_run()?))),
            code::CHAR => _ = self.short()?,
            code::BYTES => _ = self.long_run()?,
            code::MAP | code::LIST if depth == MAX_DEPTH => {
                return Err(malformed(format!("a value is nested more than {MAX_DEPTH} deep")));
            }
            container @ (code::MAP | code::LIST) => {
                for _ in 0..self.int()? {
                    if container == code::MAP {
                        self.short_run()?;
                    }
                    self.value_at(depth + 1)?;
                }
            }
            other => return Err(malformed(format!("a value has the unknown type {other}"))),
        }
        Ok(Value::Encoded(&start[..start.len() - self.0.len()]))
    }
}

/// Appends a map. A name of more than 65,535 bytes cannot be written, and its entry is left out.
pub(crate) fn write_map<'a>(entries: impl Iterator<Item = (&'a str, Value<'a>)>, out: &mut Vec<u8>) {
    let (start, mut count) = (out.len(), 0u32);
    out.extend([0; 4]);
    for (name, value) in entries {
        let name = mutf8::encode(name);
        let Ok(length) = u16::try_from(name.len()) else { continue };
        out.extend(length.to_be_bytes());
        out.extend_from_slice(&name);
        value.write(out);
        count += 1;
    }
    out[start..start + 4].copy_from_slice(&count.to_be_bytes());
}

impl Value<'_> {
    /// Appends the value as OpenWire encodes it. ActiveMQ's client writes a string here as modified UTF-8 but reads it
    /// as standard UTF-8, so that is what it is given.
    pub(crate) fn write(&self, out: &mut Vec<u8>) {
        let mut put = |code, bytes: &[u8]| {
            out.push(code);
            out.extend_from_slice(bytes);
        };
        match self {
            Self::Null => put(code::NULL, &[]),
            Self::Bool(value) => put(code::BOOL, &[(*value).into()]),
            Self::Byte(value) => put(code::BYTE, &value.to_be_bytes()),
            Self::Short(value) => put(code::SHORT, &value.to_be_bytes()),
            Self::Int(value) => put(code::INT, &value.to_be_bytes()),
            Self::Long(value) => put(code::LONG, &value.to_be_bytes()),
            Self::Float(value) => put(code::FLOAT, &value.to_be_bytes()),
            Self::Double(value) => put(code::DOUBLE, &value.to_be_bytes()),
            Self::Encoded(bytes) => out.extend_from_slice(bytes),
            Self::Header(_) | Self::Text(_) => {
                let text = self.as_str().unwrap_or_default();
                match i16::try_from(text.len()) {
                    Ok(length) => put(code::STRING, &length.to_be_bytes()),
                    Err(_) => put(code::LONG_STRING, &(text.len() as u32).to_be_bytes()),
                }
                out.extend_from_slice(text.as_bytes());
            }
        }
    }

    pub(crate) fn as_str(&self) -> Option<&str> {
        match self {
            Self::Header(text) => Some(text),
            Self::Text(text) => Some(text),
            _ => None,
        }
    }

    /// The value as a protocol with no types shows it.
    pub(crate) fn to_text(&self) -> Cow<'_, str> {
        self.as_str().map_or_else(|| self.to_string().into(), Cow::Borrowed)
    }

    /// A whole number, also one that is written as text.
    pub(crate) fn as_integer(&self) -> Option<i64> {
        match *self {
            Self::Byte(value) => Some(value.into()),
            Self::Short(value) => Some(value.into()),
            Self::Int(value) => Some(value.into()),
            Self::Long(value) => Some(value),
            _ => self.as_str()?.trim().parse().ok(),
        }
    }

    pub(crate) fn is_true(&self) -> bool {
        *self == Self::Bool(true) || self.as_str().is_some_and(|text| text.trim().eq_ignore_ascii_case("true"))
    }
}

/// Writes a float as Java does, given its shortest digits in Rust's scientific and plain notations.
fn write_float(f: &mut fmt::Formatter<'_>, value: f64, scientific: &str, plain: &str) -> fmt::Result {
    let with_point = |digits: &str| [digits, if digits.contains('.') { "" } else { ".0" }].concat();
    match scientific.split_once('e') {
        None => f.write_str(&plain.replace("inf", "Infinity")),
        Some(_) if value == 0.0 || (1e-3..1e7).contains(&value.abs()) => f.write_str(&with_point(plain)),
        Some((digits, exponent)) => write!(f, "{}E{exponent}", with_point(digits)),
    }
}

/// Writes a map or a list, which `input` holds after its type, as Java's `toString` does. Each byte is read once, and
/// the first that cannot be read ends it.
fn write_container(f: &mut fmt::Formatter<'_>, input: &mut Input<'_>, is_map: bool, depth: usize) -> fmt::Result {
    f.write_char(if is_map { '{' } else { '[' })?;
    for index in 0..input.int().unwrap_or(0) {
        let name = if is_map { input.short_run().map(Some) } else { Ok(None) };
        let (Ok(name), [code, rest @ ..]) = (name, input.0) else { break };
        f.write_str(if index > 0 { ", " } else { "" })?;
        name.map_or(Ok(()), |name| write!(f, "{}=", text(name)))?;
        if matches!(*code, code::MAP | code::LIST) && depth < MAX_DEPTH {
            input.0 = rest;
            write_container(f, input, *code == code::MAP, depth + 1)?;
        } else if let Ok(value) = input.value_at(depth) {
            fmt::Display::fmt(&value, f)?;
        } else {
            input.0 = &[];
        }
    }
    f.write_char(if is_map { '}' } else { ']' })
}

/// As Java's `String.valueOf`, except that a byte array is shown in hexadecimal.
impl fmt::Display for Value<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Header(text) => f.write_str(text),
            Self::Text(text) => f.write_str(text),
            Self::Null => f.write_str("null"),
            Self::Bool(value) => write!(f, "{value}"),
            Self::Byte(_) | Self::Short(_) | Self::Int(_) | Self::Long(_) => {
                write!(f, "{}", self.as_integer().unwrap_or_default())
            }
            Self::Float(value) => write_float(f, (*value).into(), &format!("{value:e}"), &value.to_string()),
            Self::Double(value) => write_float(f, *value, &format!("{value:e}"), &value.to_string()),
            Self::Encoded([code::CHAR, high, low]) => {
                f.write_str(&String::from_utf16_lossy(&[u16::from_be_bytes([*high, *low])]))
            }
            Self::Encoded([container @ (code::MAP | code::LIST), rest @ ..]) => {
                write_container(f, &mut Input(rest), *container == code::MAP, 1)
            }
            Self::Encoded(bytes) => f.write_str(&hex::encode(bytes.get(5..).unwrap_or_default())),
        }
    }
}

/// The body of a map message as Java's `toString` shows a map. It ends early at anything that cannot be read.
pub(crate) fn map_as_text(body: &[u8]) -> String {
    fmt::from_fn(|f| write_container(f, &mut Input(body), true, 0)).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_value_is_read_as_it_was_written_and_shown_as_java_shows_it() {
        let list = [code::LIST, 0, 0, 0, 2, code::CHAR, 0, b'x', code::BYTES, 0, 0, 0, 2, 0, 255];
        let values = [
            (Value::Null, "null"),
            (Value::Bool(true), "true"),
            (Value::Byte(-1), "-1"),
            (Value::Short(-300), "-300"),
            (Value::Int(7), "7"),
            (Value::Long(i64::MIN), "-9223372036854775808"),
            (Value::Float(0.1), "0.1"),
            (Value::Float(3.0), "3.0"),
            (Value::Double(1e10), "1.0E10"),
            (Value::Double(-1.25e-5), "-1.25E-5"),
            (Value::Double(f64::NEG_INFINITY), "-Infinity"),
            (Value::Text("a\0😀".into()), "a\0😀"),
            (Value::Encoded(&list), "[x, 00ff]"),
        ];
        for (value, shown) in values {
            let mut map = Vec::new();
            write_map([("n", value.clone())].into_iter(), &mut map);
            assert_eq!(Input(&map[7..]).value().unwrap(), value);
            assert_eq!(map_as_text(&map), format!("{{n={shown}}}"));
            assert!((0..map.len()).all(|cut| Input(&map[..cut]).map(|_, _| Ok(())).is_err()));
        }
    }

    #[test]
    fn nesting_is_limited() {
        let nested = |depth| [[code::LIST, 0, 0, 0, 1].repeat(depth), vec![code::NULL]].concat();
        assert!(Input(&nested(MAX_DEPTH)).value().is_ok());
        assert!(Input(&nested(MAX_DEPTH + 1)).value().unwrap_err().to_string().contains("nested"));
        let shown = |depth| map_as_text(&[&[0, 0, 0, 1, 0, 1, b'n'], &nested(depth)[..]].concat());
        let brackets = |inner| format!("{{n={}{inner}{}}}", "[".repeat(MAX_DEPTH), "]".repeat(MAX_DEPTH));
        assert_eq!([shown(MAX_DEPTH), shown(100_000)], [brackets("null"), brackets("")]);
    }
}
