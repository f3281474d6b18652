//! A message's body. It is kept as its sender encoded it, and is converted only for a receiver that needs that.

use std::borrow::Cow;
use std::io::{self, Read};

use flate2::bufread::ZlibDecoder;
use simd_cesu8::mutf8;
use tenantry_core::{ErrorKind, Result};

use super::java;

/// The kinds of body that JMS has. The numbers are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum BodyKind {
    Bytes = 0,
    Text = 1,
    Map = 2,
    Stream = 3,
    /// A serialised Java object, which the broker never reads.
    Object = 4,
    None = 5,
}

impl BodyKind {
    pub(crate) const ALL: [Self; 6] = [Self::Bytes, Self::Text, Self::Map, Self::Stream, Self::Object, Self::None];

    pub(crate) fn name(self) -> &'static str {
        ["bytes", "text", "map", "stream", "object", "none"][self as usize]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Encoding {
    /// The bytes themselves. Text is meant to be UTF-8.
    Plain,
    /// Text as OpenWire carries it: a length and Java's modified UTF-8, or no bytes at all for a null text.
    JavaText,
    /// OpenWire's compressed form of a body that has this many bytes.
    Deflated(u32),
}

/// How the bytes of a body are to be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Format {
    pub(crate) kind: BodyKind,
    pub(crate) encoding: Encoding,
}

impl Format {
    pub(crate) const BYTES: Self = Self::plain(BodyKind::Bytes);
    pub(crate) const TEXT: Self = Self::plain(BodyKind::Text);

    pub(crate) const fn plain(kind: BodyKind) -> Self {
        Self { kind, encoding: Encoding::Plain }
    }

    /// The format of OpenWire's `content`, and the part of it to keep. A compressed body is inflated once and the
    /// result thrown away, so that no receiver is given one that is broken or that grows past `limit`.
    pub(crate) fn of_content(kind: BodyKind, is_deflated: bool, content: &[u8], limit: usize) -> Result<(Self, &[u8])> {
        let too_large = || {
            ErrorKind::TooLarge
                .because(format!("the body has more than {limit} bytes, the limit set by max_body_bytes"))
        };
        // The length in front of a text does not count.
        let limit = limit + if kind == BodyKind::Text { 4 } else { 0 };
        if content.len() > limit {
            return Err(too_large());
        }
        if is_deflated && !content.is_empty() {
            let size = io::copy(&mut inflater(kind, content).take(limit as u64 + 1), &mut io::sink());
            let size = size.map_err(|_| ErrorKind::Malformed.because("the compressed body cannot be inflated"))?;
            if size > limit as u64 {
                return Err(too_large());
            }
            return Ok((Self { kind, encoding: Encoding::Deflated(size as u32) }, content));
        }
        Ok(match content.split_first_chunk() {
            _ if kind != BodyKind::Text => (Self::plain(kind), content),
            Some((length, text))
                if u32::from_be_bytes(*length) as usize == text.len() && str::from_utf8(text).is_ok() =>
            {
                (Self::TEXT, text)
            }
            _ => (Self { kind, encoding: Encoding::JavaText }, content),
        })
    }

    /// The bytes that inflating the body would add to those that are kept.
    pub(crate) fn inflated_size(self) -> usize {
        if let Encoding::Deflated(size) = self.encoding { size as usize } else { 0 }
    }

    /// The body with no compression, and a text as UTF-8.
    #[inline]
    pub(crate) fn decode(self, body: &[u8]) -> Cow<'_, [u8]> {
        if self.encoding == Encoding::Plain { body.into() } else { self.convert(body).into() }
    }

    fn convert(self, body: &[u8]) -> Vec<u8> {
        let from_java = |content: &[u8]| java::text(content.get(4..).unwrap_or_default()).into_owned().into_bytes();
        match self.encoding {
            Encoding::Plain => body.into(),
            Encoding::JavaText => from_java(body),
            Encoding::Deflated(size) => {
                let mut content = Vec::with_capacity(size as usize);
                // The body was inflated with no error when it arrived.
                _ = inflater(self.kind, body).take(size.into()).read_to_end(&mut content);
                if self.kind == BodyKind::Text { from_java(&content) } else { content }
            }
        }
    }

    /// The two parts of OpenWire's `content`: the length that a plain text needs in front, and the rest.
    pub(crate) fn content(self, body: &[u8]) -> (Option<u32>, Cow<'_, [u8]>) {
        if self != Self::TEXT {
            return (None, body.into());
        }
        let text: Cow<[u8]> = match is_same_in_java(body) {
            true => body.into(),
            false => mutf8::encode(&String::from_utf8_lossy(body)).into_owned().into(),
        };
        (Some(text.len() as u32), text)
    }
}

/// Whether bytes are UTF-8 that Java's modified UTF-8 writes alike, which is so with no NUL and nothing past U+FFFF.
fn is_same_in_java(text: &[u8]) -> bool {
    str::from_utf8(text).is_ok_and(|text| !mutf8::needs_encoded(text))
}

/// A compressed bytes message states its length before the zlib stream. The other kinds do not.
fn inflater(kind: BodyKind, content: &[u8]) -> ZlibDecoder<&[u8]> {
    ZlibDecoder::new(if kind == BodyKind::Bytes { content.get(4..).unwrap_or_default() } else { content })
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use flate2::Compression;
    use flate2::write::ZlibEncoder;

    use super::*;

    fn deflate(content: &[u8]) -> Vec<u8> {
        let mut encoder = ZlibEncoder::new(Vec::new(), Compression::fast());
        encoder.write_all(content).unwrap();
        encoder.finish().unwrap()
    }

    #[test]
    fn any_text_survives_the_way_through_openwire_with_or_without_compression() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let text: String = (0..rng.usize(..6)).map(|_| rng.choice(['a', '\0', 'é', '€', '😀']).unwrap()).collect();
            let (length, rest) = Format::TEXT.content(text.as_bytes());
            let content = [&length.unwrap().to_be_bytes(), &*rest].concat();
            for (is_deflated, content) in [(true, deflate(&content)), (false, content)] {
                let (format, kept) = Format::of_content(BodyKind::Text, is_deflated, &content, 100).unwrap();
                assert_eq!(format.decode(kept), text.as_bytes());
            }
        }
    }

    #[test]
    fn a_compressed_body_is_refused_if_it_is_broken_or_grows_past_the_limit() {
        let content = deflate(&[0; 1000]);
        let read = |content, limit| Format::of_content(BodyKind::Object, true, content, limit).map_err(|it| it.kind());
        assert_eq!(read(&content, 1000).unwrap().0.inflated_size(), 1000);
        assert_eq!(read(&content, 999), Err(ErrorKind::TooLarge));
        assert_eq!(read(&content[..content.len() - 6], 1000), Err(ErrorKind::Malformed));
    }
}
