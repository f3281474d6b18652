use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tenantry_core::ErrorKind::{BadSignature, Expired, InvalidArgument, Revoked, TooLarge, WrongPurpose};
use tenantry_core::message::Freshness;
use tenantry_core::statement::{self, Claims};
use tenantry_core::{Fingerprint, text};

use super::*;

#[derive(Serialize, Deserialize)]
struct Resigned(Value);

impl Claims for Resigned {
    const TYP: &'static str = "tenantry-sealed";
    const LIMIT: usize = 1 << 14;
}

/// `acme|east|a1` has sealed "secret" to `a2`.
struct Scene {
    region: Region,
    verifier: Verifier,
    a1: Credential,
    a2: Credential,
    sealed: Vec<u8>,
}

impl Scene {
    fn new() -> Self {
        let region = Region::new();
        let (verifier, a1, a2) =
            (region.verifier(&[]), region.credential("acme", "a1"), region.credential("acme", "a2"));
        let to = verifier.recipient(a2.leaf().clone(), NOW).unwrap();
        let sealed = Sender::new(a1.clone()).unwrap().seal(b"secret", DEST, &[to], NOW).unwrap();
        Self { region, verifier, a1, a2, sealed }
    }

    fn open(&self, sealed: &[u8], dest: &str) -> Result<Vec<u8>> {
        Ok(self.verifier.unseal(sealed, dest, [&**self.a2.key()], Freshness::at(NOW))?.0)
    }

    /// The statement, and the encrypted part that it signs.
    fn parts(&self) -> (&str, &[u8]) {
        let (statement, rest) = self.sealed[7..].split_at(u16::from_be_bytes([self.sealed[5], self.sealed[6]]).into());
        (str::from_utf8(statement).unwrap(), rest)
    }

    fn resigned(&self, encrypted: &[u8], by: &Credential, dest: &str) -> Vec<u8> {
        let claims =
            json!({"sha256": text::encode(Fingerprint::of(encrypted).0), "dest": dest, "iat": NOW, "jti": "x"});
        let statement = statement::sign(&Resigned(claims), by).unwrap();
        [&self.sealed[..5], &(statement.len() as u16).to_be_bytes(), statement.as_bytes(), encrypted].concat()
    }
}

#[test]
fn nobody_can_sign_a_sealed_body_as_theirs_or_for_elsewhere() {
    let scene = Scene::new();
    let open = |by: &Credential, dest| scene.open(&scene.resigned(scene.parts().1, by, dest), dest);
    assert_eq!(open(&scene.a1, DEST).unwrap(), b"secret");
    assert_eq!(refusal(open(&scene.region.credential("acme", "thief"), DEST)), Some(BadSignature));
    assert_eq!(refusal(open(&scene.region.credential("acme", "a1"), DEST)), Some(BadSignature), "a replica");
    assert_eq!(refusal(open(&scene.a1, "T.acme.elsewhere")), Some(BadSignature));
}

#[test]
fn even_the_sender_cannot_change_the_key_commitment_or_the_ciphertext() {
    let scene = Scene::new();
    let encrypted = scene.parts().1;
    for from_end in [1, 16 + 1, 16 + 6 + 1, 16 + 6 + 32 + 1, 16 + 6 + 32 + 48 + 1] {
        let mut changed = encrypted.to_vec();
        changed[encrypted.len() - from_end] ^= 1;
        assert_eq!(refusal(scene.open(&scene.resigned(&changed, &scene.a1, DEST), DEST)), Some(BadSignature));
    }
}

#[test]
fn a_sealed_statement_is_no_signature_of_its_ciphertext() {
    let scene = Scene::new();
    scene.open(&scene.sealed, DEST).unwrap();
    let (statement, encrypted) = scene.parts();
    let outcome = scene.verifier.verify(Fingerprint::of(encrypted), statement, DEST, Freshness::at(NOW));
    assert_eq!(refusal(outcome), Some(WrongPurpose));
}

#[test]
fn every_truncation_and_any_flipped_bit_is_refused() {
    let (scene, mut random) = (Scene::new(), fastrand::Rng::with_seed(6));
    (0..scene.sealed.len()).for_each(|end| assert!(scene.open(&scene.sealed[..end], DEST).is_err(), "cut at {end}"));
    for _ in 0..100 {
        let (at, mut bad) = (random.usize(..scene.sealed.len()), scene.sealed.clone());
        bad[at] ^= 1 << random.u8(..8);
        assert!(scene.open(&bad, DEST).is_err(), "changed at {at}");
    }
}

#[test]
fn a_recipient_must_be_trusted_and_a_signer_may_have_expired() {
    let Scene { region, verifier, a1, a2, sealed } = Scene::new();
    let (_, signer) = verifier.unseal(&sealed, DEST, [&**a2.key()], Freshness::at(NOW)).unwrap();
    assert_eq!(refusal(verifier.recipient(a1.leaf().clone(), NOW + 2 * DAY)), Some(Expired));
    assert_eq!(refusal(verifier.recipient_of(&signer, NOW + 2 * DAY)), None);
    assert_eq!(refusal(verifier.recipient_of(&signer, NOW + 15 * DAY)), Some(Expired));
    let later = region.verifier(&[&a1]);
    assert_eq!(refusal(later.recipient(a1.leaf().clone(), NOW)), Some(Revoked));
    assert_eq!(refusal(later.recipient_of(&signer, NOW)), Some(Revoked));
}

#[test]
fn recipients_are_counted_once_and_within_limits() {
    let scene = Scene::new();
    let (sender, to) = (scene.region.sender("acme"), scene.verifier.recipient(scene.a2.leaf().clone(), NOW).unwrap());
    let twice = sender.seal(b"", DEST, &[to, to], NOW).unwrap();
    assert!(scene.open(&twice, DEST).unwrap().is_empty());
    assert!(twice.len() < scene.sealed.len() + 100, "a second slot has 145 bytes");
    assert_eq!(refusal(sender.seal(b"", DEST, &[], NOW)), Some(InvalidArgument));
    let counts = [1024, 1025].map(|count| refusal(tenantry_core::seal::check_recipients(count)));
    assert_eq!(counts, [None, Some(TooLarge)]);
}
