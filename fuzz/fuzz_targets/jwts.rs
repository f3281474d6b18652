//! A workload's JWT, and the key set, pattern and template that judge it.

#![no_main]

use libfuzzer_sys::fuzz_target;
use tenantry_core::jwt::{JwtRule, KeySet};
use tenantry_core::text::encode;
use tenantry_core::{KeySigner, SigningKey};

static KEY: std::sync::LazyLock<(SigningKey, KeySet)> = std::sync::LazyLock::new(|| {
    let key = SigningKey::generate().unwrap();
    let [x, y] = [1..33, 33..65].map(|half| encode(&key.public().as_bytes()[half]));
    let set = format!(r#"{{"keys": [{{"kty": "EC", "crv": "P-256", "x": "{x}", "y": "{y}"}}]}}"#);
    (key, KeySet::parse(set.as_bytes()).unwrap())
});

fuzz_target!(|text: &str| {
    let _ = KeySet::parse(text.as_bytes());
    let [subject, agent, claims] = text.splitn(3, '\n').collect::<Vec<_>>()[..] else { return };
    let Ok(subject) = subject.parse() else { return };
    let rule = JwtRule { iss: "i".into(), audience: "a".into(), subject, agent: agent.parse().ok() };
    assert!(rule.verify(claims, &KEY.1, 1).is_err());

    // The claims are signed, so that they reach the checks behind the signature.
    let claims = format!(r#"{{"iss": "i", "aud": "a", "exp": 9, "sub": "s", {claims}}}"#);
    let signed = format!("{}.{}", encode(r#"{"alg": "ES256"}"#), encode(claims));
    let jwt = format!("{signed}.{}", encode(KEY.0.sign(signed.as_bytes()).unwrap().0));
    let _ = rule.verify(&jwt, &KEY.1, 1).map(|workload| workload.agent(None));
});
