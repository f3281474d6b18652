//! Just enough OpenWire 12 for a topic, in the loose encoding and with no cache.

use crate::wire::{Client, Result};

const WIRE_FORMAT_INFO: u8 = 1;
const CONNECTION_INFO: u8 = 3;
const CONSUMER_INFO: u8 = 5;
const CONNECTION_ERROR: u8 = 16;
const MESSAGE_DISPATCH: u8 = 21;
const MESSAGE_ACK: u8 = 22;
const BYTES_MESSAGE: u8 = 24;
const RESPONSE: u8 = 30;
const EXCEPTION_RESPONSE: u8 = 31;
const TOPIC: u8 = 101;
const MESSAGE_ID: u8 = 110;
const CONNECTION_ID: u8 = 120;
const CONSUMER_ID: u8 = 122;
const PRODUCER_ID: u8 = 123;
const STANDARD_ACK: u8 = 2;
/// That of ActiveMQ's client, for a topic.
const PREFETCH: u32 = 32_766;
/// The messages that one acknowledgement covers.
const ACK_EVERY: u32 = 1000;

fn string(text: &str) -> Vec<u8> {
    [&[1][..], &(text.len() as u16).to_be_bytes(), text.as_bytes()].concat()
}

fn object(kind: u8, fields: &[&[u8]]) -> Vec<u8> {
    [&[1, kind][..], &fields.concat()].concat()
}

fn topic(destination: &str) -> Vec<u8> {
    object(TOPIC, &[&string(destination.trim_start_matches("/topic/"))])
}

fn frame(kind: u8, fields: &[&[u8]]) -> Vec<u8> {
    let fields = fields.concat();
    [&(fields.len() as u32 + 1).to_be_bytes()[..], &[kind], &fields].concat()
}

/// A zero among the fields is a null, a false or part of a number.
fn command(kind: u8, needs_response: bool, fields: &[&[u8]]) -> Vec<u8> {
    frame(kind, &[&[0, 0, 0, 0, needs_response.into()], &fields.concat()])
}

fn after_string(input: &[u8]) -> &[u8] {
    if input[0] == 0 { &input[1..] } else { &input[3 + usize::from(u16::from_be_bytes([input[1], input[2]]))..] }
}

fn after_object(input: &[u8]) -> &[u8] {
    match input {
        [1, CONSUMER_ID | PRODUCER_ID, rest @ ..] => &after_string(rest)[16..],
        [1, MESSAGE_ID, rest @ ..] => &after_object(after_string(rest))[16..],
        [1, _, rest @ ..] => after_string(rest),
        _ => &input[1..],
    }
}

/// Acknowledges the message of a dispatch, and the `count` that end with it.
fn ack(dispatch: &[u8], count: u32) -> Vec<u8> {
    let first_object = |input: &[u8]| input[..input.len() - after_object(input).len()].to_vec();
    let consumer = &dispatch[6..];
    let message = &after_object(after_object(consumer))[7..];
    // The producer, the destination, the transaction and the original destination come before the id.
    let id = first_object((0..4).fold(message, |rest, _| after_object(rest)));
    command(
        MESSAGE_ACK,
        false,
        &[&[0; 2], &first_object(consumer), &[STANDARD_ACK, 0], &id, &count.to_be_bytes(), &[0]],
    )
}

/// What a connection remembers.
#[derive(Default)]
pub(crate) struct State {
    id: String,
    /// The latest frame, without its length.
    frame: Vec<u8>,
    unacknowledged: u32,
}

impl State {
    fn own_id(&self, kind: u8) -> Vec<u8> {
        object(kind, &[&string(&self.id), &1u64.to_be_bytes(), &1u64.to_be_bytes()])
    }

    /// A message that is not persistent.
    pub(crate) fn message(&self, destination: &str, body: &[u8]) -> Vec<u8> {
        let producer = self.own_id(PRODUCER_ID);
        let id = object(MESSAGE_ID, &[&[0], &producer, &[0; 16]]);
        let content = [&[1][..], &(body.len() as u32).to_be_bytes(), body].concat();
        command(BYTES_MESSAGE, false, &[&producer, &topic(destination), &[0; 2], &id, &[0; 27], &content, &[0; 38]])
    }
}

impl Client {
    /// Reads the next frame, and gives its type.
    fn next_command(&mut self) -> Result<u8> {
        let (mut length, mut frame) = ([0; 4], std::mem::take(&mut self.openwire.frame));
        self.read_exact(&mut length)?;
        frame.resize(u32::from_be_bytes(length) as usize, 0);
        self.read_exact(&mut frame)?;
        if matches!(frame[0], CONNECTION_ERROR | EXCEPTION_RESPONSE) {
            return Err(format!("the broker refused: {}", frame.escape_ascii()).into());
        }
        self.openwire.frame = frame;
        Ok(self.openwire.frame[0])
    }

    fn ask_openwire(&mut self, kind: u8, fields: &[&[u8]]) -> Result<()> {
        self.write(&command(kind, true, fields))?;
        while self.next_command()? != RESPONSE {}
        Ok(())
    }

    pub(crate) fn connect_openwire(&mut self) -> Result<()> {
        self.write(&frame(WIRE_FORMAT_INFO, &[b"ActiveMQ", &12u32.to_be_bytes(), &[0]]))?;
        self.openwire.id = format!("ID:load-{:x}", fastrand::u64(..));
        let id = string(&self.openwire.id);
        self.ask_openwire(CONNECTION_INFO, &[&object(CONNECTION_ID, &[&id]), &id, &[0; 9]])
    }

    pub(crate) fn subscribe_openwire(&mut self, destination: &str) -> Result<()> {
        let id = self.openwire.own_id(CONSUMER_ID);
        self.ask_openwire(CONSUMER_INFO, &[&id, &[0], &topic(destination), &PREFETCH.to_be_bytes(), &[0; 18]])
    }

    pub(crate) fn count_openwire(&mut self) -> Result<u64> {
        if self.next_command()? != MESSAGE_DISPATCH {
            return Ok(0);
        }
        self.openwire.unacknowledged = (self.openwire.unacknowledged + 1) % ACK_EVERY;
        if self.openwire.unacknowledged == 0 {
            self.write(&ack(&self.openwire.frame, ACK_EVERY))?;
        }
        Ok(1)
    }
}
