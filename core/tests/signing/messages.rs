use std::collections::HashSet;
use std::io::Write;

use tenantry_core::ErrorKind::{BadSignature, Clock, Denied, Expired, InvalidArgument, Malformed, TooLarge};
use tenantry_core::message::{BodyDigest, Freshness, MAX_BATCH, MAX_SIGNATURE};
use tenantry_core::{Fingerprint, text};

use super::*;

fn digest() -> Fingerprint {
    Fingerprint::of(b"body")
}

#[test]
fn time_limits_hold_to_the_second() {
    let region = Region::new();
    let (signature, verifier) = (region.sender("acme").sign(digest(), DEST, NOW).unwrap(), region.verifier(&[]));
    let at = |now, max_age| refusal(verifier.verify(digest(), &signature, DEST, Freshness { now, max_age }));
    assert_eq!(verifier.verify(digest(), &signature, DEST, Freshness::at(NOW + 5)).unwrap().issued_at(), NOW);
    assert_eq!((at(NOW - 60, None), at(NOW - 61, None)), (None, Some(Clock)));
    assert_eq!((at(NOW + 14 * DAY, None), at(NOW + 14 * DAY + 1, None)), (None, Some(Expired)));
    assert_eq!((at(NOW + 5, Some(5)), at(NOW + 6, Some(5))), (None, Some(Expired)));
    assert_eq!(at(NOW + 14 * DAY + 1, Some(u64::MAX)), Some(Expired), "a verifier cannot raise the region's limit");
}

#[test]
fn a_leaf_signs_only_while_it_holds() {
    let sender = Region::new().sender("acme");
    let at = |now| refusal(sender.sign(digest(), DEST, now));
    assert_eq!(
        [at(NOW - 61), at(NOW - 60), at(NOW + DAY), at(NOW + DAY + 1)],
        [Some(Clock), None, None, Some(Expired)]
    );
    assert_eq!(refusal(sender.sign_batch(&[b"body"], DEST, NOW + DAY + 1)), Some(Expired));
}

#[test]
fn no_spelling_of_a_destination_reaches_another_tenant() {
    let region = Region::new();
    let (sender, verifier) = (region.sender("acme"), region.verifier(&[]));
    let sign = |dest| sender.sign(digest(), dest, NOW).unwrap();
    let at = |dest| refusal(verifier.verify(digest(), &sign(dest), dest, Freshness::at(NOW)));
    for own in ["T.acme.x", "T.acme.x,T.acme.y", "orders", "bmq://T.acme.~dv/x?id=app"] {
        assert_eq!(at(own), None, "{own}");
    }
    let foreign = ["T.globex.x", "T.acme2.x", "T.ACME.x", "T.*.x", " T.globex.x", "T.acme.x, topic://T.globex.x"];
    for foreign in foreign.into_iter().chain(["bmq://T.globex/x", "/topic/T.globex.x"]) {
        assert_eq!(at(foreign), Some(Denied), "{foreign}");
    }
}

#[test]
fn each_limit_admits_its_last_value_and_refuses_the_next() {
    let region = Region::new();
    let (sender, verifier) = (region.sender("acme"), region.verifier(&[]));
    // Control characters take the most room in JSON.
    let longest = "\u{1}".repeat(1024);
    let signature = sender.sign(digest(), &longest, NOW).unwrap();
    let padded = |size: usize| format!("{signature}{}", " ".repeat(size - signature.len()));
    let verify = |signature: &str| refusal(verifier.verify(digest(), signature, &longest, Freshness::at(NOW)));
    assert_eq!((verify(&padded(MAX_SIGNATURE)), verify(&padded(MAX_SIGNATURE + 1))), (None, Some(TooLarge)));
    assert_eq!(refusal(sender.sign(digest(), &"x".repeat(1025), NOW)), Some(TooLarge));
    assert_eq!(refusal(sender.sign(digest(), "/queue/", NOW)), Some(InvalidArgument));

    let mut bodies = vec![b"body"; MAX_BATCH];
    let last = sender.sign_batch(&bodies, DEST, NOW).unwrap().pop().unwrap();
    assert_eq!(refusal(verifier.verify(digest(), &last, DEST, Freshness::at(NOW))), None);
    bodies.push(b"body");
    assert_eq!(refusal(sender.sign_batch(&bodies, DEST, NOW)), Some(TooLarge));
    assert!(sender.sign_batch(&bodies[..0], DEST, NOW).unwrap().is_empty());
}

#[test]
fn in_a_batch_of_any_size_each_signature_fits_its_own_body_alone() {
    let region = Region::new();
    let (sender, verifier, mut random) = (region.sender("acme"), region.verifier(&[]), fastrand::Rng::with_seed(4));
    let mut ids = HashSet::new();
    for count in (1..=18).chain([31, 33, 255, 256, 257]) {
        let bodies: Vec<_> = (0..count).map(|n: usize| n.to_string()).collect();
        let signatures = sender.sign_batch(&bodies, DEST, NOW).unwrap();
        let verify = |body: &str, n: usize| {
            verifier.verify(Fingerprint::of(body.as_bytes()), &signatures[n], DEST, Freshness::at(NOW))
        };
        let mut order: Vec<_> = (0..count).collect();
        random.shuffle(&mut order);
        for n in order {
            assert!(ids.insert(verify(&bodies[n], n).unwrap().id().to_owned()));
            assert_eq!(refusal(verify(&(n + 1).to_string(), n)), Some(BadSignature));
        }
    }
}

#[test]
fn an_inner_node_of_a_batch_is_not_a_body() {
    let region = Region::new();
    let bodies = [b"a", b"b", b"c", b"d"];
    let signatures = region.sender("acme").sign_batch(&bodies, DEST, NOW).unwrap();
    let (statement, proof) = signatures[0].split_once("~0~").unwrap();
    let inner = [&[1][..], &Fingerprint::of(b"a").0, &Fingerprint::of(b"b").0].concat();
    let shorter = format!("{statement}~0~{}", text::encode(&text::decode("proof", proof).unwrap()[32..]));
    let outcome = region.verifier(&[]).verify(Fingerprint::of(&inner), &shorter, DEST, Freshness::at(NOW));
    assert_eq!(refusal(outcome), Some(Malformed));
}

#[test]
fn no_changed_or_missing_character_goes_unnoticed_by_a_warm_cache() {
    let region = Region::new();
    let (sender, verifier, mut random) = (region.sender("acme"), region.verifier(&[]), fastrand::Rng::with_seed(5));
    let batch = sender.sign_batch(&[b"else", b"body", b"more"], DEST, NOW).unwrap().remove(1);
    for good in [sender.sign(digest(), DEST, NOW).unwrap(), batch] {
        let verify = |signature: &str| verifier.verify(digest(), signature, DEST, Freshness::at(NOW));
        verify(&good).unwrap();
        for _ in 0..150 {
            let (at, mut bad) = (random.usize(..good.len()), good.clone().into_bytes());
            bad[at] ^= 1 << random.u8(..7);
            assert!(verify(&String::from_utf8(bad).unwrap()).is_err(), "changed at {at}");
            assert!(verify(&good[..at]).is_err(), "cut at {at}");
        }
        verify(&good).unwrap();
    }
}

#[test]
fn a_digest_of_pieces_is_that_of_the_whole() {
    let mut pieces = BodyDigest::default();
    [&b"bo"[..], b"", b"dy"].iter().for_each(|piece| pieces.write_all(piece).unwrap());
    assert_eq!(pieces.finish(), digest());
}

#[test]
fn a_reply_signed_for_a_link_name_verifies_at_the_temporary_destination_itself() {
    let region = Region::new();
    let signature = region.sender("acme").sign(digest(), "tenantry|acme|west|a1|ID:host-1:1:1", NOW).unwrap();
    let at = |dest| refusal(region.verifier(&[]).verify(digest(), &signature, dest, Freshness::at(NOW)));
    assert_eq!([at("ID:host-1:1:1"), at("ID:host-1:1:2")], [None, Some(tenantry_core::ErrorKind::WrongDestination)]);
}
