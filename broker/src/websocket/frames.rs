//! A WebSocket's frames. Their payload goes to the inner protocol as it arrives, so a message is never buffered here,
//! and that protocol's limits on size and time are the only ones needed.

use std::io::Cursor;

use tungstenite::protocol::CloseFrame;
use tungstenite::protocol::frame::coding::{CloseCode, Control, Data, OpCode};
use tungstenite::protocol::frame::{Frame, FrameHeader};

const MAX_HEADER: usize = 14;
const MAX_CONTROL_PAYLOAD: u64 = 125;

#[derive(Default)]
pub(crate) struct WebSocket {
    /// Whether output goes as text wherever it is UTF-8.
    pub(crate) prefers_text: bool,
    /// Whether a text message has come, and whether one ends the connection.
    has_had_text: bool,
    refuses_text: bool,
    /// While a text message arrives, the bytes of its last character, if that is not whole yet.
    text: Option<Vec<u8>>,
    /// The start of a header, or of a control frame's payload.
    held: Vec<u8>,
    frame: Option<Arriving>,
    /// Whether a message has begun and has not had its last frame.
    is_in_message: bool,
    pong: Option<Vec<u8>>,
    /// Why no more is read.
    ending: Option<CloseCode>,
}

/// A frame whose header has been read.
struct Arriving {
    opcode: OpCode,
    /// It is turned so that its first byte masks the next byte of the payload.
    mask: [u8; 4],
    left: u64,
}

fn bytes_of(frame: Frame) -> Vec<u8> {
    let mut bytes = Vec::new();
    _ = frame.format(&mut bytes);
    bytes
}

/// Whether the next part of a text is UTF-8. A last character that is not whole is left in `partial`.
fn is_text(partial: &mut Vec<u8>, part: &[u8]) -> bool {
    partial.extend_from_slice(part);
    *partial = match str::from_utf8(partial) {
        Ok(_) => Vec::new(),
        Err(error) if error.error_len().is_none() => partial[error.valid_up_to()..].to_vec(),
        Err(_) => return false,
    };
    true
}

/// The code that answers a Close frame.
fn answer_to_close(payload: &[u8]) -> CloseCode {
    match payload.split_first_chunk() {
        None if payload.is_empty() => CloseCode::Normal,
        Some((code, reason)) if CloseCode::from(u16::from_be_bytes(*code)).is_allowed() => {
            str::from_utf8(reason).map_or(CloseCode::Invalid, |_| CloseCode::Normal)
        }
        _ => CloseCode::Protocol,
    }
}

impl WebSocket {
    /// Makes a text message end the connection, as MQTT asks, and says whether there has been none so far.
    pub(crate) fn refuse_text(&mut self) -> bool {
        self.refuses_text = true;
        self.ending = self.ending.or(self.has_had_text.then_some(CloseCode::Unsupported));
        !self.has_had_text
    }

    /// Adds the payload in `bytes` to `input`, and says whether more may come.
    pub(crate) fn receive(&mut self, mut bytes: &[u8], input: &mut Vec<u8>) -> bool {
        while self.ending.is_none() && !bytes.is_empty() {
            if self.frame.is_none() {
                self.ending = self.read_header(&mut bytes).err();
            }
            self.ending = self.ending.or_else(|| self.read_payload(&mut bytes, input).err());
        }
        self.ending.is_none()
    }

    fn read_header(&mut self, bytes: &mut &[u8]) -> Result<(), CloseCode> {
        let earlier = self.held.len();
        self.held.extend(bytes.iter().take(MAX_HEADER - earlier));
        let mut cursor = Cursor::new(&self.held);
        let Some((header, length)) = FrameHeader::parse(&mut cursor).map_err(|_| CloseCode::Protocol)? else {
            *bytes = &bytes[self.held.len() - earlier..];
            return Ok(());
        };
        *bytes = &bytes[cursor.position() as usize - earlier..];
        self.held.clear();
        let FrameHeader { is_final, rsv1, rsv2, rsv3, opcode, mask } = header;
        let is_in_order = match opcode {
            OpCode::Control(_) => is_final && length <= MAX_CONTROL_PAYLOAD,
            OpCode::Data(data) => std::mem::replace(&mut self.is_in_message, !is_final) == (data == Data::Continue),
        };
        // No extension is agreed, so no frame is compressed.
        let mask = mask.filter(|_| is_in_order && !(rsv1 || rsv2 || rsv3)).ok_or(CloseCode::Protocol)?;
        if opcode == OpCode::Data(Data::Text) {
            if self.refuses_text {
                return Err(CloseCode::Unsupported);
            }
            (self.has_had_text, self.text) = (true, Some(Vec::new()));
        }
        self.frame = Some(Arriving { opcode, mask, left: length });
        Ok(())
    }

    fn read_payload(&mut self, bytes: &mut &[u8], input: &mut Vec<u8>) -> Result<(), CloseCode> {
        let Some(frame) = &mut self.frame else { return Ok(()) };
        let (part, rest) = bytes.split_at(frame.left.min(bytes.len() as u64) as usize);
        let is_data = matches!(frame.opcode, OpCode::Data(_));
        let (out, mask) = (if is_data { input } else { &mut self.held }, frame.mask);
        let start = out.len();
        out.extend(part.iter().enumerate().map(|(at, byte)| byte ^ mask[at % 4]));
        frame.mask.rotate_left(part.len() % 4);
        (frame.left, *bytes) = (frame.left - part.len() as u64, rest);
        let ends_message = is_data && frame.left == 0 && !self.is_in_message;
        if let Some(partial) = self.text.as_mut().filter(|_| is_data)
            && (!is_text(partial, &out[start..]) || ends_message && !partial.is_empty())
        {
            out.truncate(start);
            return Err(CloseCode::Invalid);
        }
        self.text.take_if(|_| ends_message);
        let Some(Arriving { opcode, .. }) = self.frame.take_if(|frame| frame.left == 0) else { return Ok(()) };
        match (opcode, std::mem::take(&mut self.held)) {
            (OpCode::Control(Control::Ping), payload) => self.pong = Some(payload),
            (OpCode::Control(Control::Close), payload) => return Err(answer_to_close(&payload)),
            _ => {}
        }
        Ok(())
    }

    /// Makes a message of what `buffer` holds from `start` on, unless that is nothing.
    pub(crate) fn frame(&self, buffer: &mut Vec<u8>, start: usize) {
        let payload = &buffer[start..];
        let data = if self.prefers_text && str::from_utf8(payload).is_ok() { Data::Text } else { Data::Binary };
        let mut header = Vec::with_capacity(MAX_HEADER);
        if !payload.is_empty() {
            _ = FrameHeader { opcode: OpCode::Data(data), ..FrameHeader::default() }
                .format(payload.len() as u64, &mut header);
            buffer.splice(start..start, header);
        }
    }

    pub(crate) fn take_pong(&mut self) -> Option<Vec<u8>> {
        self.pong.take().map(|payload| bytes_of(Frame::pong(payload)))
    }

    pub(crate) fn closing_frame(&self) -> Vec<u8> {
        let code = self.ending.unwrap_or(CloseCode::Normal);
        let reason = match code {
            CloseCode::Normal => "",
            CloseCode::Invalid => "a text is not UTF-8",
            CloseCode::Unsupported => "MQTT must be sent in binary messages",
            _ => "a frame breaks RFC 6455",
        };
        bytes_of(Frame::close(Some(CloseFrame { code, reason: reason.into() })))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn masked(mut frame: Frame, rng: &mut fastrand::Rng) -> Vec<u8> {
        frame.header_mut().mask = Some(rng.u32(..).to_be_bytes());
        bytes_of(frame)
    }

    #[test]
    fn the_payload_is_the_same_however_messages_and_bytes_are_split() {
        let mut rng = fastrand::Rng::with_seed(1);
        let (mut wire, mut expected, mut is_in_message) = (Vec::new(), Vec::new(), false);
        for number in 0..200u8 {
            let part: Vec<_> =
                (0..[0, 1, 125, 126, 70_000][rng.usize(..4 + usize::from(number < 9))]).map(|_| rng.u8(..)).collect();
            let (data, is_final) = (if is_in_message { Data::Continue } else { Data::Binary }, rng.bool());
            wire.extend(masked(Frame::message(part.clone(), OpCode::Data(data), is_final), &mut rng));
            wire.extend(masked(Frame::ping(vec![number]), &mut rng));
            expected.extend(part);
            is_in_message = !is_final;
        }
        for piece in [1, 3, 13, 1000, wire.len()] {
            let (mut web, mut input) = (WebSocket::default(), Vec::new());
            assert!(wire.chunks(piece).all(|bytes| web.receive(bytes, &mut input)));
            assert!(input == expected && web.take_pong() == Some(bytes_of(Frame::pong(vec![199]))));
        }
    }

    #[test]
    fn a_frame_that_breaks_the_protocol_ends_the_input() {
        let rng = &mut fastrand::Rng::with_seed(1);
        let data = |data, is_final| Frame::message(vec![1], OpCode::Data(data), is_final);
        let mut compressed = data(Data::Text, true);
        compressed.header_mut().rsv1 = true;
        for wire in [
            bytes_of(data(Data::Text, true)),
            masked(compressed, rng),
            masked(data(Data::Continue, true), rng),
            masked(data(Data::Reserved(3), true), rng),
            masked(Frame::ping(vec![0; 126]), rng),
            [masked(Frame::message(vec![], OpCode::Data(Data::Text), false), rng), masked(data(Data::Text, true), rng)]
                .concat(),
        ] {
            let (mut web, mut input) = (WebSocket::default(), Vec::new());
            assert!(!web.receive(&wire, &mut input) && input.is_empty());
            assert_eq!(web.closing_frame()[2..4], 1002u16.to_be_bytes());
        }
    }
}
