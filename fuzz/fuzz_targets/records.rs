//! The input as a stored bundle, a signed update and a signed record. Whatever is accepted can be stored and read back.

#![no_main]

use serde_json::json;
use tenantry_core::Bundle;
use tenantry_fuzz::{NODE, NOW};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let key = NODE.key.public().fingerprint();
    let east = json!({"region": "east", "key": key, "scope": "*", "record": NODE.sign("tenantry-record", data)});
    let update = json!({"since": 0, "cursor": 1, "regions": [east]}).to_string();
    let apply = |update: &[u8]| {
        let empty = Bundle::new("east".parse().unwrap(), key);
        empty.apply(&NODE.sign("tenantry-bundle", update), NOW).map(|(bundle, _)| bundle)
    };
    for bundle in [Bundle::from_json(data), apply(data), apply(update.as_bytes())].into_iter().flatten() {
        assert_eq!(Bundle::from_json(&bundle.to_json().unwrap()).unwrap(), bundle);
        let _ = bundle.verify_leaf(NODE.leaf.clone(), NOW);
    }
});
