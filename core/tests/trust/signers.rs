//! A CA and a region key that are reachable only through the signer interface.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use tenantry_core::ca::{self, LeafSpec, RegionCa};
use tenantry_core::keys::Signature;
use tenantry_core::{ErrorKind, KeySigner, PublicKey, Result, SigningKey, Uid};
use x509_parser::parse_x509_certificate;

use crate::{DAY, NOW, parse};

/// A key that cannot be read, and that can be taken away.
struct Removable {
    key: SigningKey,
    removed: AtomicBool,
}

impl KeySigner for Removable {
    fn public(&self) -> &PublicKey {
        self.key.public()
    }

    fn sign(&self, message: &[u8]) -> Result<Signature> {
        if self.removed.load(Relaxed) {
            return Err(ErrorKind::Unavailable.because("the token was removed"));
        }
        self.key.sign(message)
    }
}

#[test]
fn an_opaque_signer_issues_and_its_own_error_reaches_the_caller() {
    let signer = Removable { key: SigningKey::generate().unwrap(), removed: false.into() };
    let ca = RegionCa::self_signed(&parse("east"), &signer, NOW, DAY).unwrap();
    let (identity, uid, key) = (parse("acme|east|a1"), Uid::random().unwrap(), SigningKey::generate().unwrap());
    let spec = LeafSpec { identity: &identity, uid: &uid, key: key.public(), hosts: &[], lifetime: 60 };

    let leaf = ca.issue(spec, NOW).unwrap();
    let [leaf, issuer] = [leaf.der(), ca.certificate().der()].map(|der| parse_x509_certificate(der).unwrap().1);
    leaf.verify_signature(Some(issuer.public_key())).unwrap();
    assert_eq!(ca::requested_key(ca::request(&signer).unwrap().as_bytes()).unwrap(), *signer.public());

    signer.removed.store(true, Relaxed);
    for error in [ca.issue(spec, NOW).unwrap_err(), ca::request(&signer).unwrap_err()] {
        assert_eq!(error, ErrorKind::Unavailable.because("the token was removed"));
    }
}

#[test]
fn der_drops_leading_zeros_and_keeps_integers_positive() {
    let mut signature = Signature([0; 64]);
    (signature.0[31], signature.0[32]) = (5, 0x80);
    assert_eq!(signature.to_der(), [&[0x30, 38, 2, 1, 5, 2, 33, 0, 0x80][..], &[0; 31]].concat());
}
