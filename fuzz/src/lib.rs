//! The node of `tests/vectors.json`. Its key signs the fuzzer's input, so that the code behind a signature is reached.

use std::sync::{Arc, LazyLock};

use ring::rand::SystemRandom;
use ring::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair};
use serde_json::{Value, json};
use tenantry_core::message::Verifier;
use tenantry_core::policy::{Settings, TenantPolicy};
use tenantry_core::{Bundle, Leaf, SigningKey, text};

pub const NOW: u64 = 1_750_000_000;
pub const DEST: &str = "T.acme.orders";
/// The body of the vectors.
pub const BODY: &[u8] = b"order 1\0\xff\r\n";

pub struct Fixture {
    pub leaf: Leaf,
    pub key: SigningKey,
    pub verifier: Verifier,
    pair: EcdsaKeyPair,
}

pub static NODE: LazyLock<Fixture> = LazyLock::new(|| {
    let vectors: Value = serde_json::from_str(include_str!("../../tests/vectors.json")).unwrap();
    let file = |name: &str| vectors["directory"][name].as_str().unwrap().as_bytes();
    let (key, bundle) =
        (SigningKey::from_pem(file("key.pem")).unwrap(), Bundle::from_json(file("bundle.json")).unwrap());
    Fixture {
        leaf: Leaf::from_pem(file("cert.pem")).unwrap(),
        verifier: Verifier::new(TenantPolicy::new(Arc::new(Settings::new([]).unwrap()), Arc::new(bundle))),
        pair: EcdsaKeyPair::from_pkcs8(&ECDSA_P256_SHA256_FIXED_SIGNING, key.pkcs8(), &SystemRandom::new()).unwrap(),
        key,
    }
});

impl Fixture {
    /// A statement with any payload. Its header names both the leaf and the bare key.
    pub fn sign(&self, typ: &str, payload: &[u8]) -> String {
        let (x, y) = self.key.public().as_bytes()[1..].split_at(32);
        let jwk = json!({"kty": "EC", "crv": "P-256", "x": text::encode(x), "y": text::encode(y)});
        let header = json!({"alg": "ES256", "typ": typ, "x5c": [self.leaf], "jwk": jwk});
        let signed = format!("{}.{}", text::encode(header.to_string()), text::encode(payload));
        format!("{signed}.{}", text::encode(self.pair.sign(&SystemRandom::new(), signed.as_bytes()).unwrap()))
    }
}
