//! STOMP frames on the wire: a resumable parser that slices its input, and a writer.

use std::borrow::Cow;
use std::ops::Range;

use memchr::{memchr, memchr2};
use tenantry_core::text::Quoted;
use tenantry_core::{Error, ErrorKind, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Version {
    V1_0,
    V1_1,
    V1_2,
}

impl Version {
    pub(crate) const ALL: [Self; 3] = [Self::V1_0, Self::V1_1, Self::V1_2];

    pub(crate) fn name(self) -> &'static str {
        ["1.0", "1.1", "1.2"][self as usize]
    }
}

/// The most that one frame may hold.
#[derive(Clone, Copy, Debug)]
pub(crate) struct FrameLimits {
    pub(crate) body: usize,
    pub(crate) headers: usize,
    /// Bytes in one header, name and colon included.
    pub(crate) header: usize,
}

impl Default for FrameLimits {
    fn default() -> Self {
        Self { body: 10 << 20, headers: 1000, header: 10 << 10 }
    }
}

impl FrameLimits {
    /// With room for the headers that brokers add, so that a message that was accepted once can cross a bridge. If the
    /// bridge `wraps` messages, the body also has room for their properties.
    pub(crate) fn for_bridge(self, wraps: bool) -> Self {
        Self {
            body: if wraps { self.frame() } else { self.body },
            headers: self.headers + 32,
            header: self.header * 2 + 4096,
        }
    }

    /// The most bytes in a frame of a protocol that states a frame's length first.
    pub(crate) fn frame(self) -> usize {
        self.body + self.headers * self.header + (512 << 10)
    }

    /// Checks the number of a message's typed properties, and the bytes of all of them together.
    pub(crate) fn check_properties(self, count: usize, bytes: usize) -> Result<()> {
        if count > self.headers {
            return Err(too_large("properties", self.headers, "max_headers"));
        }
        if bytes > self.headers * self.header {
            return Err(too_large(
                "bytes of properties",
                self.headers * self.header,
                "max_headers and max_header_bytes",
            ));
        }
        Ok(())
    }

    pub(crate) fn check_body(self, bytes: usize) -> Result<()> {
        if bytes > self.body { Err(too_large("bytes in its body", self.body, "max_body_bytes")) } else { Ok(()) }
    }
}

/// Reads each byte of a frame once, however the frame is split.
pub(crate) struct Parser {
    pub(crate) limits: FrameLimits,
    /// Decides how headers are decoded. Until a version is agreed, they are taken as they are.
    pub(crate) version: Option<Version>,
    /// All offsets count from the frame's first byte.
    command: Option<usize>,
    headers: Vec<(Range<usize>, Range<usize>)>,
    /// Whether the command is one whose `content-length` counts.
    has_body: bool,
    length: Option<usize>,
    body: Option<usize>,
    scanned: usize,
}

pub(crate) struct Frame<'a> {
    pub(crate) command: &'a str,
    pub(crate) body: &'a [u8],
    /// Whether `content-length` gave the body's size.
    pub(crate) counted: bool,
    head: &'a str,
    headers: &'a [(Range<usize>, Range<usize>)],
    decoding: Decoding,
}

/// How a frame's headers are read. As on ActiveMQ, STOMP 1.0 has its values unescaped and trimmed.
#[derive(Clone, Copy)]
struct Decoding {
    /// The version whose escapes apply, unless the frame holds no backslash.
    escapes: Option<Version>,
    trims: bool,
}

impl Decoding {
    #[inline]
    fn name(self, text: &str) -> Cow<'_, str> {
        let text = text.trim_ascii();
        self.escapes.filter(|version| *version > Version::V1_0).map_or(text.into(), |version| unescape(text, version))
    }

    #[inline]
    fn value(self, text: &str) -> Cow<'_, str> {
        let text = if self.trims { text.trim_ascii() } else { text };
        self.escapes.map_or(text.into(), |version| unescape(text, version))
    }
}

fn malformed(why: impl std::fmt::Display) -> Error {
    ErrorKind::Malformed.because(format!("malformed frame: {why}"))
}

fn too_large(what: &str, limit: usize, setting: &str) -> Error {
    ErrorKind::TooLarge.because(format!("the frame has more than {limit} {what}, the limit set by {setting}"))
}

impl Parser {
    pub(crate) fn new(limits: FrameLimits) -> Self {
        Self {
            limits,
            version: None,
            command: None,
            headers: Vec::new(),
            has_body: false,
            length: None,
            body: None,
            scanned: 0,
        }
    }

    /// Forgets the frame that it was half-way through.
    pub(crate) fn reset(&mut self) {
        *self = Self { version: self.version, ..Self::new(self.limits) };
    }

    /// The frame at the start of `input`, if it is whole, and the number of bytes that the caller must now drop.
    ///
    /// After `None`, the next call's input must start with the bytes that were not dropped.
    pub(crate) fn parse<'a>(&'a mut self, input: &'a [u8]) -> Result<(Option<Frame<'a>>, usize)> {
        // Line ends between frames are heart-beats.
        let skipped = input.iter().take_while(|byte| matches!(byte, b'\n' | b'\r' | 0)).count();
        let input = &input[skipped..];
        let Some(start) = self.head(input)? else { return Ok((None, skipped)) };
        let Some(end) = self.end_of_body(input, start)? else { return Ok((None, skipped)) };
        let head = str::from_utf8(&input[..start]).map_err(|_| malformed("a header is not UTF-8"))?;
        let escapes = self.version.filter(|_| memchr(b'\\', head.as_bytes()).is_some());
        let decoding = Decoding { escapes, trims: self.version == Some(Version::V1_0) };
        let command = head[..self.command.take().unwrap_or_default()].trim_ascii();
        let counted = self.length.take().is_some();
        (self.body, self.scanned) = (None, 0);
        let frame = Frame { command, body: &input[start..end], counted, head, headers: &self.headers, decoding };
        Ok((Some(frame), skipped + end + 1))
    }

    /// Reads lines up to the blank one, and gives the offset after it.
    fn head(&mut self, input: &[u8]) -> Result<Option<usize>> {
        while self.body.is_none() {
            let (start, unread) = (self.scanned, &input[self.scanned..]);
            let found = memchr2(b'\n', 0, unread);
            let line = &unread[..found.unwrap_or(unread.len())];
            let line = line.strip_suffix(b"\r").unwrap_or(line);
            if self.command.is_none() && line.len() > 64 {
                return Err(malformed("it does not start with a STOMP command"));
            }
            if line.len() > self.limits.header {
                return Err(too_large("bytes in one header", self.limits.header, "max_header_bytes"));
            }
            let Some(end) = found else { return Ok(None) };
            if unread[end] == 0 {
                return Err(malformed("a NUL byte comes before the blank line that ends the headers"));
            }
            self.scanned += end + 1;
            if self.command.is_none() {
                self.command = Some(line.len());
                // Clients repeat a message's `content-length` on its ACK, which has no body.
                self.has_body = matches!(line.trim_ascii(), b"SEND" | b"MESSAGE" | b"ERROR");
                self.headers.clear();
            } else if line.is_empty() {
                self.body = Some(self.scanned);
            } else {
                self.header(start, line)?;
            }
        }
        Ok(self.body)
    }

    fn header(&mut self, start: usize, line: &[u8]) -> Result<()> {
        let quoted = || Quoted(&String::from_utf8_lossy(line)).to_string();
        // As on ActiveMQ, a line with no colon is a name with an empty value.
        let colon = line.iter().position(|byte| *byte == b':').unwrap_or(line.len());
        let value = line.len().min(colon + 1);
        if self.headers.len() == self.limits.headers {
            return Err(too_large("headers", self.limits.headers, "max_headers"));
        }
        if self.has_body && self.length.is_none() && line[..colon].trim_ascii() == b"content-length" {
            let length = str::from_utf8(line[value..].trim_ascii()).ok().and_then(|text| text.parse().ok());
            self.length = Some(length.ok_or_else(|| malformed(format!("{} is not a number of bytes", quoted())))?);
        }
        self.headers.push((start..start + colon, start + value..start + line.len()));
        Ok(())
    }

    fn end_of_body(&mut self, input: &[u8], start: usize) -> Result<Option<usize>> {
        let length = self.length.unwrap_or_else(|| {
            self.scanned += memchr(0, &input[self.scanned..]).unwrap_or(input.len() - self.scanned);
            self.scanned - start
        });
        self.limits.check_body(length)?;
        match input.get(start + length) {
            None => Ok(None),
            Some(0) => Ok(Some(start + length)),
            Some(_) => Err(malformed("no NUL follows the body; content-length must count its bytes")),
        }
    }
}

impl<'a> Frame<'a> {
    /// Every header, repeats included.
    #[inline]
    pub(crate) fn headers(&self) -> impl Iterator<Item = (Cow<'a, str>, Cow<'a, str>)> + use<'a> {
        let (head, decoding) = (self.head, self.decoding);
        self.headers
            .iter()
            .map(move |(name, value)| (decoding.name(&head[name.clone()]), decoding.value(&head[value.clone()])))
    }

    /// The first header of this name.
    pub(crate) fn get(&self, name: &str) -> Option<Cow<'a, str>> {
        let found = self.headers.iter().find(|(other, _)| self.head[other.clone()].trim_ascii() == name);
        found.map(|(_, value)| self.decoding.value(&self.head[value.clone()]))
    }

    pub(crate) fn require(&self, name: &str) -> Result<Cow<'a, str>> {
        let missing = || ErrorKind::InvalidArgument.because(format!("{} needs a '{name}' header", self.command));
        self.get(name).ok_or_else(missing)
    }

    pub(crate) fn is_set(&self, name: &str) -> bool {
        self.get(name).is_some_and(|value| value.trim().eq_ignore_ascii_case("true"))
    }
}

/// A backslash that starts no escape stays as it is, as in ActiveMQ.
#[inline(never)]
pub(super) fn unescape(text: &str, version: Version) -> Cow<'_, str> {
    if !text.contains('\\') {
        return Cow::Borrowed(text);
    }
    let (mut plain, mut unread) = (String::with_capacity(text.len()), text);
    while let Some((before, after)) = unread.split_once('\\') {
        let (c, length) = match after.bytes().next() {
            Some(b'n') => ('\n', 1),
            Some(b'c') => (':', 1),
            Some(b'\\') => ('\\', 1),
            Some(b'r') if version == Version::V1_2 => ('\r', 1),
            _ => ('\\', 0),
        };
        plain.push_str(before);
        plain.push(c);
        unread = &after[length..];
    }
    Cow::Owned(plain + unread)
}

/// Appends frames to a buffer.
pub(crate) struct Writer<'a> {
    pub(crate) out: &'a mut Vec<u8>,
    pub(crate) version: Version,
}

impl Writer<'_> {
    /// Appends text that needs no escaping.
    #[inline]
    pub(crate) fn raw(&mut self, text: &str) -> &mut Self {
        self.out.extend_from_slice(text.as_bytes());
        self
    }

    /// Appends `start`, a number and a line end.
    #[inline]
    pub(crate) fn number(&mut self, start: &str, number: u64) -> &mut Self {
        self.raw(start).raw(itoa::Buffer::new().format(number)).raw("\n")
    }

    /// Appends a header. STOMP 1.0 defines no escapes, but line breaks, and colons in a name, are escaped there too,
    /// because they would let the text forge another header.
    pub(crate) fn header(&mut self, name: &str, value: &str) -> &mut Self {
        self.escaped(name, true).raw(":").escaped(value, false).raw("\n")
    }

    fn escaped(&mut self, text: &str, is_name: bool) -> &mut Self {
        let mut done = 0;
        for (at, byte) in text.bytes().enumerate() {
            let escape = match byte {
                b'\n' => "\\n",
                b'\r' => "\\r",
                // No version has an escape for this, which only other protocols can put in a property.
                0 => "\\0",
                b':' if is_name || self.version > Version::V1_0 => "\\c",
                b'\\' if self.version > Version::V1_0 => "\\\\",
                _ => continue,
            };
            self.raw(&text[done..at]).raw(escape);
            done = at + 1;
        }
        self.raw(&text[done..])
    }

    /// Ends the headers, and the frame.
    #[inline]
    pub(crate) fn body(&mut self, body: &[u8]) {
        self.out.push(b'\n');
        self.out.extend_from_slice(body);
        self.raw("\0\n");
    }

    /// Appends a whole frame with no body.
    pub(crate) fn frame(&mut self, command: &str, headers: &[(&str, &str)]) {
        self.raw(command).raw("\n");
        for (name, value) in headers {
            self.header(name, value);
        }
        self.body(b"");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    type Owned = (String, Vec<(String, String)>, Vec<u8>);

    fn parse_in_pieces(input: &[u8], piece: usize, limits: FrameLimits) -> Result<Vec<Owned>> {
        let (mut parser, mut start, mut frames) = (Parser::new(limits), 0, Vec::new());
        parser.version = Some(Version::V1_2);
        for end in (piece..input.len()).step_by(piece).chain([input.len()]) {
            loop {
                let (frame, used) = parser.parse(&input[start..end])?;
                start += used;
                let Some(frame) = frame else { break };
                let headers = frame.headers().map(|(name, value)| (name.into(), value.into())).collect();
                frames.push((frame.command.into(), headers, frame.body.into()));
            }
        }
        Ok(frames)
    }

    #[test]
    fn what_is_written_is_read_however_it_is_split() {
        let mut rng = fastrand::Rng::with_seed(3);
        let (mut wire, mut expected) = (Vec::new(), Vec::<Owned>::new());
        for number in 0..200 {
            let mut text =
                || (0..rng.usize(..6)).map(|_| rng.choice(['a', ':', '\\', '\n', '\r', 'é']).unwrap()).collect();
            let mut headers: Vec<(String, String)> = vec![("x".to_owned() + &text() as &String, text())];
            let mut body: Vec<u8> = (0..rng.usize(..9)).map(|_| rng.u8(..12)).collect();
            if number % 2 == 0 {
                headers.push(("content-length".into(), body.len().to_string()));
            } else {
                body.retain(|byte| *byte != 0);
            }
            let mut writer = Writer { out: &mut wire, version: Version::V1_2 };
            writer.raw("\r\nSEND\r\n");
            headers.iter().for_each(|(name, value)| _ = writer.header(name, value));
            writer.body(&body);
            expected.push(("SEND".into(), headers, body));
        }
        for piece in [1, 2, 7, 100, usize::MAX] {
            assert_eq!(parse_in_pieces(&wire, piece, FrameLimits::default()).unwrap(), expected);
        }
    }

    #[test]
    fn bad_frames_name_the_cause() {
        let limits = FrameLimits { body: 4, headers: 2, header: 20 };
        assert_eq!(parse_in_pieces(b"SEND\na:345678901234567890\nb:\n\n1234\0", 1, limits).unwrap().len(), 1);
        for (input, cause) in [
            (&b"SEND\n\n12345"[..], "max_body_bytes"),
            (b"SEND\ncontent-length:5\n\n", "max_body_bytes"),
            (b"SEND\na:\nb:\nc:\n", "max_headers"),
            (b"SEND\na:3456789012345678901", "max_header_bytes"),
            (b"SEND\ncontent-length:-1\n", "number of bytes"),
            (b"SEND\ncontent-length:1\n\n12\0", "no NUL follows"),
            (b"SEND\na:\0\n", "NUL byte"),
            (b"SEND\na:\xff\n\n\0", "UTF-8"),
        ] {
            for piece in [1, 100] {
                let error = parse_in_pieces(input, piece, limits).unwrap_err().to_string();
                assert!(error.contains(cause), "{error}");
            }
        }
    }

    #[test]
    fn only_a_frame_with_a_body_is_counted_and_a_header_may_lack_its_colon() {
        let input = b"ACK\ncontent-length:9\nflag\n\n\0SEND\ncontent-length:1\n\n\0\0";
        let frames = parse_in_pieces(input, 1, FrameLimits::default()).unwrap();
        assert_eq!((&frames[0].1[1], &frames[0].2), (&("flag".into(), String::new()), &Vec::new()));
        assert_eq!(frames[1].2, [0]);
    }

    #[test]
    fn version_1_0_cannot_be_given_a_forged_header() {
        let mut out = Vec::new();
        Writer { out: &mut out, version: Version::V1_0 }.header("JMSXUserID:a", "b:\\\nJMSXUserID:c");
        assert_eq!(out, b"JMSXUserID\\ca:b:\\\\nJMSXUserID:c\n");
    }
}
