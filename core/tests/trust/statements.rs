use tenantry_core::bundle::Update;
use tenantry_core::record::Record;
use tenantry_core::statement::{self, Claims};
use tenantry_core::{ErrorKind, text};

use crate::{Issuer, kind};

#[test]
fn one_kind_of_statement_cannot_stand_in_for_another() {
    let east = Issuer::new("east");
    assert_eq!(statement::verify_pinned::<Record>(&east.signed(), east.pin()).unwrap(), east.record);
    assert_eq!(kind(statement::verify_pinned::<Update>(&east.signed(), east.pin())), ErrorKind::WrongPurpose);
}

#[test]
fn only_es256_of_a_known_version_is_read() {
    let east = Issuer::new("east");
    let signed = east.signed();
    let (header, rest) = signed.split_once('.').unwrap();
    let header = String::from_utf8(text::decode("header", header).unwrap()).unwrap();
    for (old, new, expected) in [
        ("ES256", "none", ErrorKind::Malformed),
        ("ES256", "HS256", ErrorKind::Malformed),
        ("\"v\":1", "\"crit\":[\"b64\"]", ErrorKind::Malformed),
        ("\"v\":1", "\"v\":2", ErrorKind::UnsupportedVersion),
        ("\"v\":1", "\"v\": 1", ErrorKind::BadSignature),
    ] {
        let changed = format!("{}.{rest}", text::encode(header.replace(old, new)));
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
