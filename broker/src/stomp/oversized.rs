//! Reads past a frame that is too large to keep, so that the frames behind it can still be read.

use memchr::memchr;

use super::frame::{Version, unescape};

/// The most bytes that are kept of one header. The two that matter here are short.
const MAX_LINE: usize = 4096;

#[derive(Clone, Copy, Default)]
enum Part {
    #[default]
    Command,
    Headers,
    /// A body of which this many bytes are left, not counting its NUL.
    Counted(usize),
    /// A body that ends at the next NUL.
    Open,
}

/// Takes one frame from its first byte on, in any number of pieces, and keeps only its `ack` header.
#[derive(Default)]
pub(super) struct Skipper {
    part: Part,
    line: Vec<u8>,
    length: Option<usize>,
    pub(super) ack: Option<String>,
}

impl Skipper {
    /// Gives the number of bytes of `input` that belonged to the frame, if its end was among them.
    pub(super) fn skip(&mut self, input: &[u8], version: Version) -> Option<usize> {
        let mut at = 0;
        loop {
            let unread = &input[at..];
            match self.part {
                Part::Command | Part::Headers => {
                    let end = memchr(b'\n', unread);
                    let piece = &unread[..end.unwrap_or(unread.len())];
                    self.line.extend(piece.iter().take(MAX_LINE - self.line.len()));
                    at += end? + 1;
                    self.end_line(version);
                }
                Part::Counted(left) if left > unread.len() => {
                    self.part = Part::Counted(left - unread.len());
                    return None;
                }
                Part::Counted(left) => (at, self.part) = (at + left, Part::Open),
                Part::Open => return Some(at + memchr(0, unread)? + 1),
            }
        }
    }

    fn end_line(&mut self, version: Version) {
        let line = std::mem::take(&mut self.line);
        let line = String::from_utf8_lossy(&line);
        match (self.part, line.trim_end_matches('\r')) {
            (Part::Command, "") => {}
            (Part::Command, _) => self.part = Part::Headers,
            (_, "") => self.part = self.length.map_or(Part::Open, Part::Counted),
            (_, header) => match header.split_once(':') {
                Some(("ack", id)) if self.ack.is_none() => self.ack = Some(unescape(id, version).into()),
                Some(("content-length", length)) => self.length = self.length.or(length.trim().parse().ok()),
                _ => {}
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frame_is_skipped_to_its_very_end_however_it_is_split() {
        let long = "x".repeat(3 * MAX_LINE);
        for frame in [
            format!("\n\nMESSAGE\nlong:{long}\nack:ID\\c7\nack:second\n\nack:in the body\n\0"),
            format!("MESSAGE\r\ncontent-length:5\r\nack:ID\\c7\r\n{long}:\r\n\r\n\0a\0\n\0\0"),
        ] {
            let input = format!("{frame}\nMESSAGE\nack:next\n\n\0");
            for piece in [1, 3, 1000, input.len()] {
                let mut skipper = Skipper::default();
                let mut pieces = input.as_bytes().chunks(piece).enumerate();
                let end = pieces.find_map(|(index, it)| Some(index * piece + skipper.skip(it, Version::V1_2)?));
                assert_eq!((end, skipper.ack.as_deref()), (Some(frame.len()), Some("ID:7")));
            }
        }
    }
}
