//! A token that parses is revealed as one that parses the same.

#![no_main]

use tenantry_core::{Fingerprint, text};
use tenantry_node::token::Token;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let checksummed = format!("tenantry1_{}", text::encode([data, &Fingerprint::of(data).0[..4]].concat()));
    for token in [&*String::from_utf8_lossy(data), &checksummed].map(str::parse::<Token>).into_iter().flatten() {
        let again: Token = token.reveal().parse().unwrap();
        assert_eq!((again.admits, again.secret(), again.endpoint), (token.admits, token.secret(), token.endpoint));
    }
});
