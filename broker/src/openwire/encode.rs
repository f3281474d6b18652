//! Writing OpenWire's fields, in the encoding that was agreed. `decode` describes the two.

use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;
use simd_cesu8::mutf8;

use super::decode::{Local, WireFormat, code};
use crate::address::Address;

/// The bytes that every tight frame has for its flags. The largest frame that the broker writes needs 14.
const FLAG_BYTES: usize = 16;
/// The most objects that the broker keeps in a client's cache.
const MAX_CACHED: usize = 127;

/// An object that the client may have in its cache.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Cacheable {
    Destination(Address),
    /// One of the client's own consumers.
    Consumer(Local),
    /// The producer of this number, under an id that the broker makes up.
    Producer(u64),
}

pub(super) struct Encoder {
    pub(super) format: WireFormat,
    /// The client's id for its connection.
    pub(super) connection: Box<str>,
    /// The package of the client's JMS exceptions.
    pub(super) jms_package: &'static str,
    /// What the client has at each index. An object's hash gives its index, so that nothing has to be evicted in order.
    cache: Vec<Option<Cacheable>>,
}

impl Encoder {
    pub(super) fn new(format: WireFormat, jms_package: &'static str) -> Self {
        Self { format, connection: "".into(), jms_package, cache: Vec::new() }
    }

    /// Appends a frame of a command, whose own fields `fill` writes.
    #[inline]
    pub(super) fn frame(&mut self, out: &mut Vec<u8>, kind: u8, fill: impl FnOnce(&mut Writer<'_>)) {
        let start = out.len();
        out.extend_from_slice(&[0, 0, 0, 0, kind]);
        if self.format.is_tight {
            out.push(FLAG_BYTES as u8);
            out.extend_from_slice(&[0; FLAG_BYTES]);
        }
        let mut writer = Writer { out, flags: 0, next_flag: 0, encoder: self };
        fill(writer.command());
        let flags = writer.flags;
        if self.format.is_tight {
            out[start + 6..start + 6 + FLAG_BYTES].copy_from_slice(&flags.to_le_bytes());
        }
        let length = (out.len() - start - 4) as u32;
        out[start..start + 4].copy_from_slice(&length.to_be_bytes());
    }
}

pub(super) struct Writer<'a> {
    pub(super) out: &'a mut Vec<u8>,
    flags: u128,
    next_flag: u32,
    encoder: &'a mut Encoder,
}

impl Writer<'_> {
    /// The fields that every command starts with: no id, and no wish for a response.
    #[inline]
    pub(super) fn command(&mut self) -> &mut Self {
        self.int(0).flag(false)
    }

    #[inline]
    pub(super) fn raw(&mut self, bytes: &[u8]) -> &mut Self {
        self.out.extend_from_slice(bytes);
        self
    }

    #[inline]
    pub(super) fn flag(&mut self, flag: bool) -> &mut Self {
        if !self.encoder.format.is_tight {
            return self.raw(&[flag.into()]);
        }
        self.flags |= u128::from(flag) << self.next_flag;
        self.next_flag += 1;
        self
    }

    #[inline]
    fn tight_flag(&mut self, flag: bool) -> &mut Self {
        if self.encoder.format.is_tight { self.flag(flag) } else { self }
    }

    /// Writes this many fields as false or null. They must be neither numbers nor cached.
    #[inline]
    pub(super) fn unset(&mut self, fields: usize) -> &mut Self {
        (0..fields).fold(self, |writer, _| writer.flag(false))
    }

    #[inline]
    pub(super) fn int(&mut self, number: i32) -> &mut Self {
        self.raw(&number.to_be_bytes())
    }

    #[inline]
    pub(super) fn long(&mut self, number: u64) -> &mut Self {
        if number == 0 && self.encoder.format.is_tight {
            return self.unset(2);
        }
        self.tight_flag(true).tight_flag(true).raw(&number.to_be_bytes())
    }

    /// A string of more than 65,535 bytes in Java's encoding cannot be written, and is cut.
    #[inline]
    pub(super) fn string(&mut self, text: Option<&str>) -> &mut Self {
        let Some(text) = text else { return self.flag(false) };
        let is_ascii =
            text.len() <= i16::MAX as usize && text.bytes().fold(true, |all, byte| all & matches!(byte, 1..0x80));
        let mut bytes = if is_ascii { text.as_bytes().into() } else { mutf8::encode(text) };
        if bytes.len() > u16::MAX.into() {
            bytes = mutf8::encode(&text[..text.floor_char_boundary(i16::MAX as usize)]);
        }
        self.flag(true).tight_flag(is_ascii).raw(&(bytes.len() as u16).to_be_bytes()).raw(&bytes)
    }

    /// Writes a run of bytes that `fill` appends. An empty one is null.
    #[inline]
    pub(super) fn bytes(&mut self, is_empty: bool, fill: impl FnOnce(&mut Vec<u8>)) -> &mut Self {
        if !is_empty {
            let start = self.flag(true).int(0).out.len();
            fill(self.out);
            let length = (self.out.len() - start) as u32;
            self.out[start - 4..start].copy_from_slice(&length.to_be_bytes());
            return self;
        }
        self.flag(false)
    }

    /// Starts an object within the frame.
    #[inline]
    pub(super) fn object(&mut self, kind: u8) -> &mut Self {
        self.flag(true).raw(&[kind])
    }

    /// Starts a message within the frame. The tight encoding has a flag for one that was marshalled apart.
    #[inline]
    pub(super) fn message(&mut self, kind: u8) -> &mut Self {
        self.object(kind).tight_flag(false).command()
    }

    pub(super) fn destination(&mut self, address: &Address) -> &mut Self {
        self.object(code::QUEUE + address.kind as u8).string(Some(&address.name))
    }

    /// One of the client's own consumers or producers. A producer's two numbers come in the other order.
    pub(super) fn own_id(&mut self, kind: u8, (session, own): Local) -> &mut Self {
        let (connection, (first, second)) = (
            std::mem::take(&mut self.encoder.connection),
            if kind == code::PRODUCER_ID { (own, session) } else { (session, own) },
        );
        self.object(kind).string(Some(&connection)).long(first.cast_unsigned()).long(second.cast_unsigned());
        self.encoder.connection = connection;
        self
    }

    /// Starts a field that may be cached, for an object that is not to be.
    #[inline]
    pub(super) fn uncached(&mut self) -> &mut Self {
        if self.encoder.format.cache > 0 { self.flag(true).raw(&[0xff, 0xff]) } else { self }
    }

    /// A null in a field that may be cached.
    #[inline]
    pub(super) fn null(&mut self) -> &mut Self {
        self.uncached().flag(false)
    }

    #[inline]
    pub(super) fn cached(&mut self, object: &Cacheable) -> &mut Self {
        let size = self.encoder.format.cache.min(MAX_CACHED);
        if size > 0 {
            let (index, cache) = (FxBuildHasher.hash_one(object) as u32 as usize % size, &mut self.encoder.cache);
            cache.resize(size, None);
            let is_new = cache[index].as_ref() != Some(object);
            if !is_new {
                return self.flag(false).raw(&(index as u16).to_be_bytes());
            }
            cache[index] = Some(object.clone());
            self.flag(true).raw(&(index as u16).to_be_bytes());
        }
        match object {
            Cacheable::Destination(address) => self.destination(address),
            Cacheable::Consumer(local) => self.own_id(code::CONSUMER_ID, *local),
            Cacheable::Producer(number) => {
                self.object(code::PRODUCER_ID).string(Some(&format!("ID:{number:016x}"))).long(0).long(0)
            }
        }
    }

    /// A class with no package is one of JMS's.
    pub(super) fn exception(&mut self, class: &str, message: &str) -> &mut Self {
        let package = if class.contains('.') { "" } else { self.encoder.jms_package };
        self.flag(true).string(Some(&[package, class].concat())).string(Some(message))
    }
}
