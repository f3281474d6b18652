use tenantry_core::bundle::Update;
use tenantry_core::cert::{self, CaCertificate};
use tenantry_core::record::Record;
use tenantry_core::root::{Certified, Endorsement, Root};
use tenantry_core::statement::{self, Claims};
use tenantry_core::{ErrorKind, text};

use crate::{DAY, Issuer, NOW, kind, parse};

fn with_header(signed: &str, old: &str, new: &str) -> String {
    let (header, rest) = signed.split_once('.').unwrap();
    let header = String::from_utf8(text::decode("header", header).unwrap()).unwrap();
    format!("{}.{rest}", text::encode(header.replace(old, new)))
}

#[test]
fn one_kind_of_statement_cannot_stand_in_for_another() {
    let east = Issuer::new("east");
    assert_eq!(statement::verify_pinned::<Record>(&east.signed(), east.pin()).unwrap(), east.record);
    assert_eq!(kind(statement::verify_pinned::<Update>(&east.signed(), east.pin())), ErrorKind::WrongPurpose);
}

#[test]
fn only_es256_of_a_known_version_is_read() {
    let east = Issuer::new("east");
    for (old, new, expected) in [
        ("ES256", "none", ErrorKind::Malformed),
        ("ES256", "HS256", ErrorKind::Malformed),
        ("\"v\":1", "\"crit\":[\"b64\"]", ErrorKind::Malformed),
        ("\"v\":1", "\"v\":2", ErrorKind::UnsupportedVersion),
        ("\"v\":1", "\"v\": 1", ErrorKind::BadSignature),
    ] {
        let changed = with_header(&east.signed(), old, new);
        assert_eq!(kind(statement::verify_pinned::<Record>(&changed, east.pin())), expected, "{new}");
    }
}

#[test]
fn no_changed_or_shortened_statement_verifies() {
    let east = Issuer::new("east");
    let signed = east.signed();
    for at in 0..signed.len() {
        let other = if &signed[at..=at] == "A" { "B" } else { "A" };
        let changed = [&signed[..at], other, &signed[at + 1..]].concat();
        assert!(statement::verify_pinned::<Record>(&changed, east.pin()).is_err(), "byte {at}");
        assert!(statement::verify_pinned::<Record>(&signed[..at], east.pin()).is_err(), "cut at {at}");
    }
    let huge = "A".repeat(Record::LIMIT + 1);
    assert_eq!(kind(statement::verify_pinned::<Record>(&huge, east.pin())), ErrorKind::TooLarge);
}

#[test]
fn a_key_in_a_header_must_be_p256() {
    let east = Issuer::new("east");
    for (old, new) in [("\"EC\"", "\"OKP\""), ("P-256", "P-384")] {
        let changed = with_header(&east.signed(), old, new);
        assert_eq!(kind(statement::verify_pinned::<Record>(&changed, east.pin())), ErrorKind::Malformed, "{new}");
    }
}

#[test]
fn an_endorsement_holds_for_one_name_and_key() {
    let (root, west, other) = (Root::generate(NOW, DAY).unwrap(), Issuer::new("west"), Issuer::new("west"));
    let [ours, theirs] =
        [&west, &other].map(|it| root.certify(&parse("west"), it.key.public(), parse("acme"), NOW).unwrap());
    let mut ours = Endorsement::from_pem(ours.to_pem().unwrap().as_bytes()).unwrap();
    assert_eq!(ours.check(&parse("west"), west.pin()), Ok(root.certificate.key()));
    assert!(Certified::is_about(&ours.statement, &parse("west"), west.pin()));
    for (name, key) in [(parse("south"), west.pin()), (parse("west"), other.pin())] {
        assert_eq!(kind(ours.check(&name, key)), ErrorKind::Untrusted);
        assert!(!Certified::is_about(&ours.statement, &name, key));
    }
    ours.certificate = theirs.certificate;
    assert_eq!(kind(ours.check(&parse("west"), west.pin())), ErrorKind::Untrusted);
}

#[test]
fn an_endorsed_chain_holds_the_regions_ca_for_as_long_and_then_the_endorsement() {
    let (root, west) = (Root::generate(NOW, DAY).unwrap(), Issuer::new("west"));
    let endorsement = root.certify(&parse("west"), west.key.public(), parse("acme"), NOW).unwrap();
    let chain = cert::certificates_from_pem(endorsement.chain(&west.key, &west.ca).unwrap().as_bytes()).unwrap();
    let (ca, own) = (CaCertificate::from_der(&chain[0]).unwrap(), west.ca.certificate());
    assert_eq!((ca.key(), ca.validity()), (own.key(), own.validity()));
    assert_eq!(chain[1..], [endorsement.certificate.der()]);
}
