//! Reading OpenWire's fields, in either of its encodings.
//!
//! The *loose* encoding writes each flag as a byte in its place. The *tight* one gathers a frame's flags as bits at its
//! start, and uses further bits to shorten numbers. With the *cache*, an id or a destination is sent once with an index,
//! and later as that index alone.

use std::borrow::Cow;
use std::sync::Arc;

use tenantry_core::policy::MAX_DESTINATION;
use tenantry_core::{ErrorKind, Result};

use crate::address::{Address, Kind};
use crate::message::java::{Input, malformed, text};

/// The most bytes in a connection's id.
const MAX_ID: usize = 512;
/// A message's id holds a producer's, and a transaction's a connection's. No other object holds one.
const MAX_DEPTH: u8 = 2;

/// The type codes of the objects that commands hold.
pub(super) mod code {
    /// That of each kind of destination, in the order of `Kind`, follows this one.
    pub(crate) const QUEUE: u8 = 100;
    pub(crate) const TEMP_TOPIC: u8 = 103;
    pub(crate) const MESSAGE_ID: u8 = 110;
    pub(crate) const LOCAL_TRANSACTION: u8 = 111;
    pub(crate) const XA_TRANSACTION: u8 = 112;
    pub(crate) const CONNECTION_ID: u8 = 120;
    pub(crate) const SESSION_ID: u8 = 121;
    pub(crate) const CONSUMER_ID: u8 = 122;
    pub(crate) const PRODUCER_ID: u8 = 123;
    pub(crate) const BROKER_ID: u8 = 124;
}

/// What the two ends have agreed on.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct WireFormat {
    pub(super) is_tight: bool,
    /// How many objects the cache holds, or 0 if it is not used.
    pub(super) cache: usize,
}

/// A consumer's or a producer's numbers within its connection: that of its session, and its own.
pub(super) type Local = (i64, i64);

#[derive(Debug)]
pub(super) struct ProducerId {
    pub(super) connection: Arc<str>,
    pub(super) local: Local,
    /// The id as a message's id starts with it.
    pub(super) text: Arc<str>,
    /// The engine's number for the producer, if this broker made up the id.
    pub(super) number: Option<u64>,
}

#[derive(Clone, Debug, Default)]
pub(super) enum Object {
    #[default]
    Null,
    /// It may be a composite, and has not been checked.
    Destination(Address),
    Connection(Arc<str>),
    Session(Arc<str>, i64),
    Consumer(Arc<str>, Local),
    Producer(Arc<ProducerId>),
    Message(Arc<ProducerId>, u64),
    /// A local transaction: its connection, and its number as text.
    Transaction(Arc<str>, Arc<str>),
    XaTransaction,
    Broker,
}

/// One direction of a connection, with the objects that it has cached.
#[derive(Default)]
pub(super) struct Decoder {
    pub(super) format: WireFormat,
    cache: Vec<Object>,
}

/// The type of the frame at the start of `input`, and its length with its prefix, if all of it is there.
#[inline]
pub(super) fn peek(input: &[u8], limit: usize) -> Result<Option<(u8, usize)>> {
    let Some((length, rest)) = input.split_first_chunk() else { return Ok(None) };
    let length = u32::from_be_bytes(*length) as usize;
    if length > limit {
        let why = format!("the frame has {length} bytes; the limit is {limit}, which follows from max_body_bytes");
        return Err(ErrorKind::TooLarge.because(why));
    }
    let frame = rest.get(..length).map(|frame| frame.first().ok_or_else(|| malformed("it is empty")));
    Ok(frame.transpose()?.map(|kind| (*kind, 4 + length)))
}

impl Decoder {
    /// Starts to read a whole frame, after its type.
    #[inline]
    pub(super) fn read<'a>(&mut self, frame: &'a [u8]) -> Result<Reader<'a, '_>> {
        let (mut input, mut flags) = (Input(frame.get(5..).unwrap_or_default()), &[][..]);
        if self.format.is_tight {
            let length = match input.byte()? {
                0xc0 => input.byte()?.into(),
                0x80 => input.short()?,
                length => length.into(),
            };
            flags = input.bytes(length.into())?;
        }
        Ok(Reader { input, flags, next_flag: 0, depth: 0, decoder: self })
    }
}

pub(super) struct Reader<'a, 'd> {
    pub(super) input: Input<'a>,
    flags: &'a [u8],
    next_flag: usize,
    depth: u8,
    decoder: &'d mut Decoder,
}

impl<'a> Reader<'a, '_> {
    #[inline]
    pub(super) fn flag(&mut self) -> Result<bool> {
        if !self.decoder.format.is_tight {
            return Ok(self.input.byte()? != 0);
        }
        let byte = self.flags.get(self.next_flag / 8).ok_or_else(|| malformed("it has too few flags"))?;
        self.next_flag += 1;
        Ok(byte >> ((self.next_flag - 1) % 8) & 1 != 0)
    }

    #[inline]
    pub(super) fn long(&mut self) -> Result<i64> {
        Ok(match if self.decoder.format.is_tight { (self.flag()?, self.flag()?) } else { (true, true) } {
            (false, false) => 0,
            (false, true) => self.input.short()?.into(),
            (true, false) => self.input.int()?.cast_unsigned().into(),
            (true, true) => i64::from_be_bytes(self.input.array()?),
        })
    }

    #[inline]
    fn raw_string(&mut self) -> Result<Option<&'a [u8]>> {
        if !self.flag()? {
            return Ok(None);
        }
        // The tight encoding also says whether the string is ASCII, which is read like any other.
        if self.decoder.format.is_tight {
            self.flag()?;
        }
        self.input.short_run().map(Some)
    }

    #[inline]
    pub(super) fn string(&mut self) -> Result<Option<Cow<'a, str>>> {
        Ok(self.raw_string()?.map(text))
    }

    #[inline]
    pub(super) fn bytes(&mut self) -> Result<&'a [u8]> {
        if self.flag()? { self.input.long_run() } else { Ok(&[]) }
    }

    /// The message of an exception. No stack trace follows it, because the broker agrees to none.
    pub(super) fn exception(&mut self) -> Result<Option<Cow<'a, str>>> {
        if self.flag()? { self.raw_string().and_then(|_class| self.string()) } else { Ok(None) }
    }

    #[inline]
    pub(super) fn skip_array(&mut self) -> Result<()> {
        if self.flag()? { (0..self.input.short()?).try_for_each(|_| self.nested().map(drop)) } else { Ok(()) }
    }

    #[inline]
    pub(super) fn cached(&mut self) -> Result<Object> {
        if self.decoder.format.cache == 0 {
            return self.nested();
        }
        let (is_new, index) = (self.flag()?, usize::from(self.input.short()?));
        if !is_new {
            return self
                .decoder
                .cache
                .get(index)
                .cloned()
                .ok_or_else(|| malformed("it names an object that is not cached"));
        }
        let (object, Decoder { format, cache }) = (self.nested()?, &mut *self.decoder);
        // An index of -1 says that the object is not to be cached.
        if index < format.cache {
            cache.resize(cache.len().max(index + 1), Object::Null);
            cache[index] = object.clone();
        }
        Ok(object)
    }

    #[inline]
    pub(super) fn nested(&mut self) -> Result<Object> {
        if !self.flag()? {
            return Ok(Object::Null);
        }
        if self.depth == MAX_DEPTH {
            return Err(malformed("its objects are nested too deeply"));
        }
        self.depth += 1;
        let object = self.object();
        self.depth -= 1;
        object
    }

    fn id(&mut self) -> Result<Arc<str>> {
        let id = self.string()?.filter(|id| (1..=MAX_ID).contains(&id.len()));
        id.map(Into::into)
            .ok_or_else(|| malformed(format!("a connection's id is missing, or has more than {MAX_ID} bytes")))
    }

    fn object(&mut self) -> Result<Object> {
        Ok(match self.input.byte()? {
            kind @ code::QUEUE..=code::TEMP_TOPIC => {
                // A name that is too long is cut, so that the cache stays small. It is still refused when it is used.
                let name = self.string()?.unwrap_or_default();
                let name = &name[..name.floor_char_boundary(MAX_DESTINATION + 4)];
                Object::Destination(Address::new(Kind::ALL[usize::from(kind - code::QUEUE)], name))
            }
            code::CONNECTION_ID => Object::Connection(self.id()?),
            code::SESSION_ID => Object::Session(self.id()?, self.long()?),
            code::CONSUMER_ID => Object::Consumer(self.id()?, (self.long()?, self.long()?)),
            code::PRODUCER_ID => {
                let (connection, own, session) = (self.id()?, self.long()?, self.long()?);
                let number = connection.strip_prefix("ID:").and_then(|digits| u64::from_str_radix(digits, 16).ok());
                let text = format!("{connection}:{session}:{own}").into();
                Object::Producer(ProducerId { connection, local: (session, own), text, number }.into())
            }
            code::MESSAGE_ID => match (self.raw_string()?, self.cached()?, self.long()?, self.long()?) {
                (_, Object::Producer(producer), sequence, _) => Object::Message(producer, sequence.cast_unsigned()),
                _ => return Err(malformed("a message's id names no producer")),
            },
            code::LOCAL_TRANSACTION => match (self.long()?, self.cached()?) {
                (number, Object::Connection(connection)) => {
                    Object::Transaction(connection, itoa::Buffer::new().format(number).into())
                }
                _ => return Err(malformed("a transaction's id names no connection")),
            },
            code::XA_TRANSACTION => (self.input.int()?, self.bytes()?, self.bytes()?, Object::XaTransaction).3,
            code::BROKER_ID => (self.raw_string()?, Object::Broker).1,
            other => {
                return Err(malformed(format!("it holds an object of type {other}, which this broker does not read")));
            }
        })
    }
}
