//! The input as a sealed message, and as the encrypted part under a valid signature. Only the true body ever comes out.

#![no_main]

use serde_json::json;
use tenantry_core::message::Freshness;
use tenantry_core::{Fingerprint, text};
use tenantry_fuzz::{BODY, DEST, NODE, NOW};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let unseal = |sealed: &[u8]| NODE.verifier.unseal(sealed, DEST, [&NODE.key], Freshness::at(NOW));
    if let Ok((body, _)) = unseal(data) {
        assert_eq!(body, BODY);
    }
    // No seed was sealed by this node, so nothing that it signs afresh may open.
    let claims = json!({"sha256": text::encode(Fingerprint::of(data).0), "dest": DEST, "iat": NOW, "jti": ""});
    let statement = NODE.sign("tenantry-sealed", claims.to_string().as_bytes());
    let length = (statement.len() as u16).to_be_bytes();
    assert!(unseal(&[b"\x89TNS\x01", &length[..], statement.as_bytes(), data].concat()).is_err());
});
