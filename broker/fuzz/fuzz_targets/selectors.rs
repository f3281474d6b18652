//! Any text parses or is refused, and no message is selected by both a selector and its negation.

#![no_main]
#![allow(dead_code)]

#[path = "../../src/address.rs"]
mod address;
#[path = "../../src/message.rs"]
mod message;
#[path = "../../src/selector/mod.rs"]
mod selector;

use std::sync::Arc;

use message::{Envelope, Message, Properties};
use selector::Selector;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Ok(data) = str::from_utf8(data) else { return };
    let (text, value) = data.split_once('\0').unwrap_or((data, ""));
    let Ok(Some(selector)) = Selector::parse(text) else { return };
    let envelope = Envelope { destination: address::Address::queue("q"), producer: 1, sender: None, stamp: None };
    let message = Message {
        envelope: Arc::new(envelope),
        sequence: 1,
        received: 1,
        timestamp: u64::MAX,
        expires: 0,
        priority: 4,
        persistent: true,
        text: true,
        reply_to: None,
        properties: Properties::default().with(&[("a", value), ("n", "7"), ("x", "-2.5"), ("t", "true")]),
        body: Arc::default(),
    };
    let selected = selector.matches(&message, 0, &mut 0);
    if let Ok(Some(negation)) = Selector::parse(&format!("NOT ({text})")) {
        assert!(!(selected && negation.matches(&message, 0, &mut 0)));
    }
});
