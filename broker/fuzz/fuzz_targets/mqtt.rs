//! Any bytes are read as MQTT packets or are refused. A publication is written back as the same packet, and its topic
//! names one destination, which leads back to that topic.

#![no_main]
#![allow(dead_code, unused_imports)]

#[path = "../../src/address.rs"]
mod address;
#[path = "../../src/mqtt/codec.rs"]
mod codec;
#[path = "../../src/message/mod.rs"]
mod message;
#[path = "../../src/mqtt/topics.rs"]
mod topics;

use address::Kind;
use codec::{Codec, peek};
use rmqtt_codec::v5::Packet;

const MAX_PAYLOAD: usize = 1000;
const CONNECTS: [&[u8]; 2] = [b"\x10\x0d\0\x04MQTT\x04\x02\0\0\0\x01c", b"\x10\x0e\0\x04MQTT\x05\x02\0\0\0\0\x01c"];

fn check_name(text: &str) {
    let pattern = topics::pattern(text);
    if let Ok((pattern, _)) = &pattern {
        assert!(pattern.for_policy().members().eq([pattern.for_policy()]));
    }
    let Ok(address) = topics::destination(text) else { return };
    assert_eq!(topics::topic(&address), text);
    assert!(!address.is_wildcard() && address.for_policy().members().eq([address.for_policy()]));
    if let (Ok((pattern, None)), Kind::Topic) = (pattern, address.kind) {
        assert!(pattern.matches(&address));
    }
}

fn check_packets(mut codec: Codec, mut input: &[u8]) {
    while let Ok(Some((_, length))) = peek(input, MAX_PAYLOAD) {
        let (packet, rest) = input.split_at(length);
        assert_eq!(peek(&packet[..length - 1], MAX_PAYLOAD).unwrap(), None);
        _ = Codec::for_connect(packet).map(|mut codec| codec.read(packet));
        match codec.read(packet) {
            Ok(Packet::Publish(publish)) => {
                check_name(&publish.topic);
                let mut written = Vec::new();
                assert!(codec.write(Packet::Publish(publish.clone()), &mut written));
                assert_eq!(codec.read(&written).unwrap(), Packet::Publish(publish));
            }
            Ok(Packet::Subscribe(request)) => request.topic_filters.iter().for_each(|(filter, _)| check_name(filter)),
            Ok(_) => {}
            Err(_) => return,
        }
        input = rest;
    }
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let [part, input @ ..] = data else { return };
    match CONNECTS.get(usize::from(part % 3)) {
        Some(connect) => check_packets(Codec::for_connect(connect).unwrap(), input),
        None => check_name(&String::from_utf8_lossy(input)),
    }
});
