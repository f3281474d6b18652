use rcgen::{CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, KeyPair};
use tenantry_core::bundle::ServerRegion;
use tenantry_core::ca::{self, BACKDATE, MAX_HOSTS};
use tenantry_core::cert::{MAX_CERTIFICATE, MAX_CHAIN, describe};
use tenantry_core::{Agent, ErrorKind, Identity, Leaf, Region, SigningKey, Tenant, Uid};

use crate::{DAY, Issuer, NOW, kind, parse};

const CN: &[u64] = &[2, 5, 4, 3];
const O: &[u64] = &[2, 5, 4, 10];
const OU: &[u64] = &[2, 5, 4, 11];
const UID: &[u64] = &[0, 9, 2342, 19200300, 100, 1, 1];
const SOME_UID: &str = "0b7e1c0a-3f5d-4c1e-9a2b-6d8f0e1a2b3c";

/// What the holder of a CA key can sign without this crate's help.
fn forge(by: &Issuer, subject: impl IntoIterator<Item = (DnType, &'static str)>) -> Vec<u8> {
    forge_for(by, subject, ExtendedKeyUsagePurpose::ClientAuth)
}

fn forge_for(
    by: &Issuer,
    subject: impl IntoIterator<Item = (DnType, &'static str)>,
    usage: ExtendedKeyUsagePurpose,
) -> Vec<u8> {
    let mut params = CertificateParams::new(["mq.example".into()]).unwrap();
    params.distinguished_name = DistinguishedName::new();
    subject.into_iter().for_each(|(attribute, value)| params.distinguished_name.push(attribute, value));
    params.extended_key_usages = vec![usage];
    let key = KeyPair::try_from(by.ca.key().pkcs8()).unwrap();
    let issuer = rcgen::Issuer::from_ca_cert_der(&by.ca.certificate().der().into(), key).unwrap();
    params.signed_by(SigningKey::generate().unwrap().public(), &issuer).unwrap().der().to_vec()
}

fn subject(tenant: &'static str, region: &'static str) -> Vec<(DnType, &'static str)> {
    [(CN, "a1"), (OU, region), (O, tenant), (UID, SOME_UID)]
        .map(|(oid, value)| (DnType::CustomDnType(oid.into()), value))
        .into()
}

#[test]
fn every_attribute_order_gives_one_identity() {
    let east = Issuer::new("east");
    let bundle = east.bundle(vec![]);
    for order in 0..24 {
        let mut rest = subject("acme", "east");
        let shuffled = [order % 4, order / 4 % 3, order / 12, 0].map(|pick| rest.remove(pick));
        assert_eq!(bundle.verify(&[forge(&east, shuffled)], NOW).unwrap().identity().to_string(), "acme|east|a1");
    }
}

#[test]
fn a_missing_or_repeated_attribute_is_refused() {
    let east = Issuer::new("east");
    let bundle = east.bundle(vec![]);
    for left_out in 0..4 {
        let mut short = subject("acme", "east");
        short.remove(left_out);
        assert!(bundle.verify(&[forge(&east, short)], NOW).unwrap_err().to_string().contains("subject has no"));
    }
    for second in [DnType::OrganizationName, DnType::OrganizationalUnitName, DnType::CommonName] {
        let twice = subject("acme", "east").into_iter().chain([(second, "globex")]);
        assert!(bundle.verify(&[forge(&east, twice)], NOW).unwrap_err().to_string().contains("more than one"));
    }
}

#[test]
fn the_grammar_holds_when_verifying_too() {
    let east = Issuer::new("east");
    let bundle = east.bundle(vec![]);
    for tenant in ["acme.x", "acme ", "a_b", "*", "T", "ActiveMQ", "_root", "ácme", "a|b"] {
        let refusal = bundle.verify(&[forge(&east, subject(tenant, "east"))], NOW).unwrap_err();
        assert!(refusal.to_string().contains("is not a tenant name"), "{tenant}");
    }
}

#[test]
fn names_have_a_grammar_and_a_length() {
    let (longest, too_long) = ("a".repeat(63), "a".repeat(64));
    for good in ["a", "0", "a-b", "ACME", &longest] {
        assert!(good.parse::<Tenant>().is_ok() && good.parse::<Region>().is_ok() && good.parse::<Agent>().is_ok());
    }
    for bad in ["", "-a", "_a", "a.b", "a b", "a\n", "é", &too_long] {
        assert!(bad.parse::<Tenant>().is_err() && bad.parse::<Region>().is_err() && bad.parse::<Agent>().is_err());
    }
    assert!("a_b".parse::<Agent>().is_ok() && "a_b".parse::<Region>().is_err());
    assert!(Tenant::ordinary("_broker").is_err());
    assert!("acme|east".parse::<Identity>().is_err() && "acme|east|a1|x".parse::<Identity>().is_err());
}

#[test]
fn a_ca_speaks_for_its_own_region_and_its_scope_only() {
    let (east, west, south) = (Issuer::new("east"), Issuer::new("west"), Issuer::new("south"));
    let bundle = east.bundle(vec![west.entry("acme")]);
    assert!(bundle.verify_leaf(east.issue("cresco-system"), NOW).is_ok());
    assert!(bundle.verify_leaf(west.issue("acme"), NOW).is_ok());
    assert!(bundle.verify(&[forge(&west, subject("acme", "west"))], NOW).is_ok());

    for tenant in ["globex", "acme2", "ACME", "cresco-system"] {
        assert_eq!(kind(bundle.verify_leaf(west.issue(tenant), NOW)), ErrorKind::OutOfScope);
    }
    assert_eq!(kind(bundle.verify(&[forge(&west, subject("acme", "east"))], NOW)), ErrorKind::Untrusted);
    assert_eq!(kind(bundle.verify_leaf(south.issue("acme"), NOW)), ErrorKind::Untrusted);
    assert_eq!(kind(bundle.verify_leaf(Issuer::new("east").issue("acme"), NOW)), ErrorKind::Untrusted);
}

#[test]
fn a_leaf_holds_from_a_minute_before_its_issue_to_its_last_second() {
    let east = Issuer::new("east");
    let (bundle, leaf) = (east.bundle(vec![]), east.issue("acme"));
    for at in [NOW - BACKDATE, NOW - 45, NOW + DAY] {
        assert!(bundle.verify_leaf(leaf.clone(), at).is_ok());
    }
    assert_eq!(kind(bundle.verify_leaf(leaf.clone(), NOW + DAY + 1)), ErrorKind::Expired);
    assert_eq!(kind(bundle.verify_leaf(leaf.clone(), NOW - BACKDATE - 1)), ErrorKind::Clock);
    let within = [NOW - BACKDATE - 1, NOW - BACKDATE, NOW + DAY, NOW + DAY + 1].map(|at| leaf.validity().contains(at));
    assert_eq!(within, [false, true, true, false]);
    assert!(bundle.verify_leaf(leaf, NOW - 600).unwrap_err().to_string().contains("clock"));
}

#[test]
fn no_leaf_outlives_its_ca() {
    let (east, end) = (Issuer::new("east"), NOW + 365 * DAY);
    assert_eq!(east.issue_at("acme", &[], end - 10).unwrap().validity().not_after, end);
    assert_eq!(kind(east.issue_at("acme", &[], end)), ErrorKind::Clock);

    let (bundle, until_4096) = (east.bundle(vec![]), [forge(&east, subject("acme", "east"))]);
    assert!(bundle.verify(&until_4096, end).is_ok());
    assert_eq!(kind(bundle.verify(&until_4096, end + 1)), ErrorKind::Expired);
}

#[test]
fn only_a_broker_of_the_named_region_can_serve_its_hosts() {
    let (east, west) = (Issuer::new("east"), Issuer::new("west"));
    let bundle = east.bundle(vec![west.entry("acme")]);
    let serve = |leaf: &Leaf, host, from| bundle.verify_server(&[leaf.der()], host, from, NOW);
    let [ours, theirs] = [&east, &west].map(|it| it.issue_at("_broker", &["mq.example", "::1"], NOW).unwrap());
    let named = parse("west");

    assert!(serve(&ours, "mq.example", ServerRegion::Own).is_ok());
    assert!(serve(&ours, "[::1]", ServerRegion::Own).is_ok());
    assert_eq!(kind(serve(&ours, "other.example", ServerRegion::Own)), ErrorKind::Untrusted);
    assert_eq!(kind(serve(&theirs, "mq.example", ServerRegion::Own)), ErrorKind::OutOfScope);
    assert!(serve(&theirs, "mq.example", ServerRegion::Named(&named)).is_ok());
    assert!(serve(&theirs, "mq.example", ServerRegion::Any).is_ok());
    assert_eq!(kind(serve(&east.issue("acme"), "a1", ServerRegion::Own)), ErrorKind::WrongPurpose);
    assert_eq!(kind(east.issue_at("acme", &["mq.example"], NOW)), ErrorKind::InvalidArgument);
}

#[test]
fn chains_certificates_and_hosts_have_limits() {
    let east = Issuer::new("east");
    let (bundle, leaf) = (east.bundle(vec![]), east.issue("acme"));
    assert!(bundle.verify(&[leaf.der(); MAX_CHAIN], NOW).is_ok());
    assert_eq!(kind(bundle.verify(&[leaf.der(); MAX_CHAIN + 1], NOW)), ErrorKind::TooLarge);
    assert_eq!(kind(bundle.verify(&Vec::<&[u8]>::new(), NOW)), ErrorKind::Untrusted);
    assert_eq!(kind(Leaf::from_der(&[0x30; MAX_CERTIFICATE + 1])), ErrorKind::TooLarge);
    assert!(east.issue_at("_broker", &["mq"; MAX_HOSTS], NOW).is_ok());
    assert_eq!(kind(east.issue_at("_broker", &["mq"; MAX_HOSTS + 1], NOW)), ErrorKind::TooLarge);
    assert_eq!(kind(east.issue_at("_broker", &["mq:61617"], NOW)), ErrorKind::InvalidArgument);
}

#[test]
fn no_changed_byte_of_a_leaf_verifies() {
    let east = Issuer::new("east");
    let (bundle, leaf) = (east.bundle(vec![]), east.issue("acme"));
    for at in 0..leaf.der().len() {
        let mut der = leaf.der().to_vec();
        der[at] ^= 1 << (at % 8);
        assert!(bundle.verify(&[&der], NOW).is_err(), "byte {at}");
        assert!(bundle.verify(&[&leaf.der()[..at]], NOW).is_err(), "cut at {at}");
    }
}

#[test]
fn a_request_must_be_signed_by_its_own_key() {
    let key = SigningKey::generate().unwrap();
    let request = ca::request(&key).unwrap();
    assert_eq!(ca::requested_key(request.as_bytes()).unwrap(), *key.public());

    let mut der = pem::parse(&request).unwrap().into_contents();
    let at = der.windows(65).position(|window| window == key.public().as_bytes()).unwrap();
    der[at..at + 65].copy_from_slice(SigningKey::generate().unwrap().public().as_bytes());
    let swapped = tenantry_core::text::to_pem("CERTIFICATE REQUEST", &der);
    assert_eq!(kind(ca::requested_key(swapped.as_bytes())), ErrorKind::BadSignature);
}

#[test]
fn pem_files_read_the_same_however_they_were_saved() {
    let (leaf, key) = (Issuer::new("east").issue("acme"), SigningKey::generate().unwrap());
    let saved = |pem: &str| {
        let spaced = pem.replace('\n', "\n\n");
        [
            pem.replace('\n', "\r\n"),
            format!("\u{feff}{pem}"),
            format!("Bag: é\n\n{pem}\nbye"),
            pem.trim().into(),
            spaced,
        ]
    };
    for file in saved(&leaf.to_pem()) {
        assert_eq!(Leaf::from_pem(file.as_bytes()).as_ref(), Ok(&leaf), "{file:?}");
    }
    for file in saved(&key.to_pem()) {
        assert_eq!(SigningKey::from_pem(file.as_bytes()).unwrap().public(), key.public());
    }
}

#[test]
fn a_leaf_counts_only_for_the_use_that_it_states() {
    let east = Issuer::new("east");
    let uses = |usage| {
        let (bundle, chain) = (east.bundle(vec![]), [forge_for(&east, subject("_broker", "east"), usage)]);
        (bundle.verify(&chain, NOW).is_ok(), bundle.verify_server(&chain, "mq.example", ServerRegion::Own, NOW).is_ok())
    };
    assert_eq!(uses(ExtendedKeyUsagePurpose::ClientAuth), (true, false));
    assert_eq!(uses(ExtendedKeyUsagePurpose::ServerAuth), (false, true));
}

#[test]
fn a_uid_is_a_uuid_in_lower_case() {
    assert!(SOME_UID.parse::<Uid>().is_ok());
    for bad in [&SOME_UID[1..], &SOME_UID.to_uppercase(), &SOME_UID.replace('b', "\n")] {
        assert!(bad.parse::<Uid>().is_err(), "{bad}");
    }
}

#[test]
fn any_bytes_can_be_described_for_a_log() {
    let leaf = Issuer::new("east").issue("acme");
    assert!(describe(leaf.der()).contains("O=acme") && describe(b"junk").contains("unreadable"));
}
