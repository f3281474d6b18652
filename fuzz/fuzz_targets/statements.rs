//! The input as a signature, as a certificate, and as the signed claims of each kind of statement.

#![no_main]

use tenantry_core::blazingmq::{Gate, GateSettings};
use tenantry_core::message::Freshness;
use tenantry_core::{Fingerprint, ca};
use tenantry_fuzz::{BODY, DEST, NODE, NOW};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let verify = |signature: &str| NODE.verifier.verify(Fingerprint::of(BODY), signature, DEST, Freshness::at(NOW));
    let text = String::from_utf8_lossy(data);
    if let Ok(signer) = verify(&text) {
        assert!(["acme", "cresco-system"].contains(&signer.identity().tenant.as_str()));
    }
    let _ = NODE.verifier.policy().bundle().verify(&[data], NOW);
    let _ = ca::requested_key(data);

    if text.starts_with('{') {
        let (claims, proof) = text.split_once('~').unwrap_or((&text, "0~"));
        let _ = verify(&NODE.sign("tenantry-msg", data));
        let _ = verify(&format!("{}~{proof}", NODE.sign("tenantry-batch", claims.as_bytes())));
        let settings = [("identityDir", "unused"), ("audience", DEST), ("allowed_tenants", "*")];
        let (gate, login) =
            (Gate::new(GateSettings::new(&settings, false).unwrap(), NOW), NODE.sign("tenantry-login", data));
        if gate.authenticate(&NODE.verifier, login.as_bytes(), NOW).is_ok() {
            assert!(gate.authenticate(&NODE.verifier, login.as_bytes(), NOW).is_err());
        }
    }
});
