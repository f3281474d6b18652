//! Any bytes are read as OpenWire commands or are refused. Properties and bodies that are accepted reach a receiver
//! with the same meaning.

#![no_main]
#![allow(dead_code, unused_imports)]

#[path = "../../src/address.rs"]
mod address;
#[path = "../../src/openwire/commands.rs"]
mod commands;
#[path = "../../src/openwire/decode.rs"]
mod decode;
#[path = "../../src/message/mod.rs"]
mod message;

use commands::Command;
use decode::{Decoder, WireFormat, peek};
use message::java::{self, Input};
use message::{BodyKind, Format, Properties, PropertyList};

const MAX_BODY: usize = 1000;

fn read_properties(map: &[u8]) -> Option<Properties> {
    let (mut list, mut count) = (PropertyList::default(), 0);
    let entries = Input(map).map(|name, value| {
        list.push(&name, &value);
        count += 1;
        Ok(())
    });
    entries.ok().map(|()| list.finish()).inspect(|properties| assert_eq!(properties.iter().count(), count))
}

fn check_properties(map: &[u8]) {
    let shown = java::map_as_text(map);
    let Some(properties) = read_properties(map) else { return };
    let mut written = Vec::new();
    java::write_map(properties.iter(), &mut written);
    assert_eq!((read_properties(&written), java::map_as_text(&written)), (Some(properties), shown));
}

fn check_body(kind: BodyKind, is_deflated: bool, content: &[u8]) {
    let Ok((format, body)) = Format::of_content(kind, is_deflated, content, MAX_BODY) else { return };
    assert!(body.len().max(format.inflated_size()) <= MAX_BODY + 4);
    let (length, rest) = format.content(body);
    let sent_on: Vec<_> = length.into_iter().flat_map(u32::to_be_bytes).chain(rest.iter().copied()).collect();
    let (again, same) = Format::of_content(kind, is_deflated, &sent_on, 2 * MAX_BODY).unwrap();
    assert_eq!(again.decode(same), format.decode(body));
}

fn check_frames(format: WireFormat, mut input: &[u8]) {
    let mut decoder = Decoder::default();
    decoder.format = format;
    while let Ok(Some((kind, length))) = peek(input, 2 * MAX_BODY) {
        let (frame, rest) = input.split_at(length);
        assert_eq!(peek(&frame[..length - 1], 2 * MAX_BODY).unwrap(), None);
        let Ok((command, _)) = commands::read(&mut decoder, kind, frame) else { return };
        if let Command::Message(sent) = command {
            check_properties(sent.properties);
            sent.kind.into_iter().for_each(|kind| check_body(kind, sent.is_compressed, sent.content));
        }
        input = rest;
    }
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let [part, option, input @ ..] = data else { return };
    let (is_set, choice) = (option & 1 != 0, usize::from(option >> 1));
    // Properties and bodies lie deep within a frame, so they are also given the input directly.
    match part % 4 {
        0 => check_properties(input),
        1 => check_body(BodyKind::ALL[choice % BodyKind::ALL.len()], is_set, input),
        _ => check_frames(WireFormat { is_tight: is_set, cache: [0, 2, 1024][choice % 3] }, input),
    }
});
