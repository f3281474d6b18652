//! Just enough MQTT 3.1.1.

use std::thread;
use std::time::{Duration, Instant};

use crate::wire::{Client, Result, Target};
use crate::{BUFFER, or_exit};

const PUBLISH_AT_QOS_1: u8 = 0x32;
const PUBACK: u8 = 0x40;

fn string(text: &str) -> Vec<u8> {
    [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat()
}

fn topic(destination: &str) -> Vec<u8> {
    string(&destination.trim_start_matches("/topic/").replace('.', "/"))
}

fn packet(first: u8, parts: &[&[u8]]) -> Vec<u8> {
    let rest = parts.concat();
    let length = rest.len();
    let length = if length < 128 { vec![length as u8] } else { vec![length as u8 | 0x80, (length >> 7) as u8] };
    [vec![first], length, rest].concat()
}

/// It has an id at QoS 1, and none at QoS 0.
pub(crate) fn publish(destination: &str, id: Option<u16>, body: &[u8]) -> Vec<u8> {
    match id {
        Some(id) => packet(PUBLISH_AT_QOS_1, &[&topic(destination), &id.to_be_bytes(), body]),
        None => packet(0x30, &[&topic(destination), body]),
    }
}

impl Client {
    /// The next packet's first byte, and what follows its length.
    fn packet(&mut self) -> Result<(u8, Vec<u8>)> {
        let mut start = [0; 2];
        self.read_exact(&mut start)?;
        let mut high = [0];
        if start[1] >= 0x80 {
            self.read_exact(&mut high)?;
        }
        let mut rest = vec![0; usize::from(start[1] & 0x7f) | usize::from(high[0]) << 7];
        self.read_exact(&mut rest).map(|()| (start[0], rest))
    }

    /// Sends a packet, and checks the code that ends its answer.
    fn ask(&mut self, packet: &[u8], code: u8) -> Result<()> {
        self.write(packet)?;
        let (_, answer) = self.packet()?;
        if answer.last() == Some(&code) { Ok(()) } else { Err(format!("the broker refused: {answer:?}").into()) }
    }

    pub(crate) fn connect_mqtt(&mut self, is_clean: bool) -> Result<()> {
        let (flags, id) = ([4, u8::from(is_clean) << 1, 0, 0], format!("{:x}", fastrand::u64(..)));
        self.ask(&packet(0x10, &[&string("MQTT"), &flags, &string(&id)]), 0)
    }

    pub(crate) fn subscribe_mqtt(&mut self, destination: &str, qos: u8) -> Result<()> {
        self.ask(&packet(0x82, &[&[0, 1], &topic(destination), &[qos]]), qos)
    }
}

/// One publisher keeps `window` messages waiting for their PUBACK, and one subscriber acknowledges each.
pub(crate) fn at_least_once(target: &Target, to: &str, time: Duration, window: u16, is_clean: bool) -> Result<f64> {
    let (mut subscriber, mut publisher) = (target.dial(BUFFER)?, target.connect(BUFFER)?);
    subscriber.connect_mqtt(is_clean)?;
    subscriber.subscribe_mqtt(to, 1)?;
    let messages: Vec<_> = (1..=window).map(|id| publish(to, Some(id), &[b'x'; 256])).collect();
    let start = Instant::now();
    let mut produce = || -> Result<()> {
        let (mut next, mut waiting) = (messages.iter().map(Vec::as_slice).cycle(), 0);
        while start.elapsed() < time {
            publisher.write(&next.by_ref().take((window - waiting).into()).collect::<Vec<_>>().concat())?;
            waiting = window;
            while waiting == window || publisher.has_more() {
                publisher.packet()?;
                waiting -= 1;
            }
        }
        publisher.write(&publish(to, Some(window + 1), b"last"))?;
        (0..=waiting).try_for_each(|_| publisher.packet().map(drop))
    };
    thread::scope(|scope| {
        scope.spawn(|| or_exit(produce()));
        let (mut count, mut acks, at) = (0, Vec::new(), topic(to).len());
        loop {
            let (_, message) = or_exit(subscriber.packet());
            acks.extend([PUBACK, 2, message[at], message[at + 1]]);
            count += 1;
            if message.ends_with(b"last") {
                return Ok(f64::from(count) / start.elapsed().as_secs_f64());
            }
            if !subscriber.has_more() {
                or_exit(subscriber.write(&std::mem::take(&mut acks)));
            }
        }
    })
}
