//! Any text parses or is refused, and no message is selected by both a selector and its negation.

#![no_main]
#![allow(dead_code, unused_imports)]

#[path = "../../src/address.rs"]
mod address;
#[path = "../../src/message/mod.rs"]
mod message;
#[path = "../../src/selector/mod.rs"]
mod selector;

use std::sync::Arc;

use message::{Content, Envelope, Message, Value};
use selector::Selector;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Ok(data) = str::from_utf8(data) else { return };
    let (text, value) = data.split_once('\0').unwrap_or((data, ""));
    let envelope = Envelope { destination: address::Address::queue("q"), producer: 1, sender: None, stamp: None };
    let headers =
        [("a", value), ("n", "7"), ("x", "-2.5"), ("t", "true")].map(|(name, text)| (name, Value::Header(text)));
    let typed = [
        ("s", Value::Text(value.into())),
        ("l", Value::Long(i64::MIN)),
        ("d", Value::Double(f64::NAN)),
        ("b", Value::Bool(true)),
        ("z", Value::Null),
    ];
    let properties = headers.into_iter().chain(typed).collect();
    let content = Content { timestamp: u64::MAX, persistent: true, properties, ..Content::bytes(1, &[]) };
    let message = Message::new(Arc::new(envelope), 1, None, content);
    for parse in [Selector::parse, Selector::parse_jms] {
        let Ok(Some(selector)) = parse(text) else { continue };
        let selected = selector.matches(&message, 0, &mut 0);
        if let Ok(Some(negation)) = parse(&format!("NOT ({text})")) {
            assert!(!(selected && negation.matches(&message, 0, &mut 0)));
        }
    }
});
