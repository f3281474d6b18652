use tenantry_core::bundle::RegionUpdate;
use tenantry_core::ca::BACKDATE;
use tenantry_core::record::{MAX_CAS, Record, Revocations, TenantRevocation, next_sequence};
use tenantry_core::{Bundle, ErrorKind, Fingerprint};

use crate::{DAY, Issuer, NOW, kind, parse};

#[test]
fn a_revocation_bars_one_node_and_closes_its_connection() {
    let mut east = Issuer::new("east");
    let (bundle, revoked, other) = (east.bundle(vec![]), east.issue("acme"), east.issue("acme"));
    let connected = bundle.verify_leaf(revoked.clone(), NOW).unwrap();
    east.record.revoked.nodes.insert(revoked.uid().clone(), NOW + DAY);
    east.record.sequence += 1;
    let (bundle, _) = east.advance(&bundle, vec![east.entry("*")], NOW);
    assert_eq!(kind(bundle.verify_leaf(revoked, NOW)), ErrorKind::Revoked);
    assert_eq!(kind(bundle.recheck(&connected, NOW)), ErrorKind::Revoked);
    assert!(bundle.verify_leaf(other, NOW).is_ok());
}

#[test]
fn a_tenant_is_revoked_up_to_its_cutoff() {
    let mut east = Issuer::new("east");
    east.record.revoked.tenants.insert(parse("acme"), TenantRevocation { cutoff: NOW - BACKDATE, until: NOW + DAY });
    let bundle = east.bundle(vec![]);
    assert_eq!(kind(bundle.verify_leaf(east.issue("acme"), NOW)), ErrorKind::Revoked);
    assert!(bundle.verify_leaf(east.issue_at("acme", &[], NOW + 1).unwrap(), NOW).is_ok());
    assert!(bundle.verify_leaf(east.issue("globex"), NOW).is_ok());
}

#[test]
fn a_region_revokes_no_other_regions_nodes() {
    let (east, mut west) = (Issuer::new("east"), Issuer::new("west"));
    let leaf = east.issue("acme");
    west.record.revoked.nodes.insert(leaf.uid().clone(), NOW + DAY);
    west.record.revoked.tenants.insert(parse("acme"), TenantRevocation { cutoff: NOW, until: NOW + DAY });
    west.record.revoked.cas.insert(east.ca.certificate().key(), NOW + DAY);
    assert!(east.bundle(vec![west.entry("*")]).verify_leaf(leaf, NOW).is_ok());
}

#[test]
fn no_later_or_earlier_record_takes_a_revocation_back_before_its_end() {
    let (east, mut west) = (Issuer::new("east"), Issuer::new("west"));
    let (leaf, before) = (west.issue("acme"), west.entry("acme"));
    west.record.revoked.nodes.insert(leaf.uid().clone(), NOW + 100);
    west.record.sequence = 5;
    let stored = east.bundle(vec![west.entry("acme")]).to_json().unwrap();
    let bundle = Bundle::from_json(&stored).unwrap();

    let (replayed, skipped) = east.advance(&bundle, vec![before], NOW);
    assert_eq!(skipped[0].kind(), ErrorKind::Replayed);
    assert_eq!(kind(replayed.verify_leaf(leaf.clone(), NOW)), ErrorKind::Revoked);

    (west.record.revoked, west.record.sequence) = (Revocations::default(), 6);
    let (restored, _) = east.advance(&bundle, vec![west.entry("acme")], NOW + 100);
    assert_eq!(kind(restored.verify_leaf(leaf.clone(), NOW)), ErrorKind::Revoked);
    let (ended, _) = east.advance(&bundle, vec![west.entry("acme")], NOW + 101);
    assert!(ended.verify_leaf(leaf, NOW).is_ok());
}

#[test]
fn a_distrusted_ca_does_not_come_back() {
    let mut east = Issuer::new("east");
    let (leaf, bundle) = (east.issue("acme"), east.bundle(vec![]));
    let connected = bundle.verify_leaf(leaf.clone(), NOW).unwrap();
    east.record.revoked.cas.insert(east.ca.certificate().key(), NOW + DAY);
    east.record.sequence += 1;
    let (bundle, _) = east.advance(&bundle, vec![east.entry("*")], NOW);
    assert_eq!(kind(bundle.recheck(&connected, NOW)), ErrorKind::Untrusted);

    (east.record.revoked, east.record.sequence) = (Revocations::default(), 9);
    let (bundle, _) = east.advance(&bundle, vec![east.entry("*")], NOW);
    assert_eq!(kind(bundle.verify_leaf(leaf, NOW)), ErrorKind::Untrusted);
}

#[test]
fn a_bad_record_is_skipped_alone_and_holds_no_withdrawal_off() {
    let [east, west, south] = ["east", "west", "south"].map(Issuer::new);
    let bundle = east.bundle(vec![west.entry("acme,globex")]);
    for bad in [Issuer::new("west").signed(), south.signed(), "nonsense".into()] {
        let narrowed = RegionUpdate { record: Some(bad), ..west.entry("acme") };
        let (bundle, skipped) = east.advance(&bundle, vec![narrowed, south.entry("acme")], NOW);
        assert!(skipped.len() == 1 && skipped[0].to_string().contains("region 'west'"));
        assert!(bundle.verify_leaf(south.issue("acme"), NOW).is_ok());
        assert!(bundle.verify_leaf(west.issue("acme"), NOW).is_ok());
        assert_eq!(kind(bundle.verify_leaf(west.issue("globex"), NOW)), ErrorKind::OutOfScope);
    }
}

#[test]
fn a_region_that_is_left_out_of_a_complete_update_loses_its_scope_and_stays_known() {
    let (east, west) = (Issuer::new("east"), Issuer::new("west"));
    let bundle = east.bundle(vec![west.entry("acme")]);
    let (partial, _) = bundle.apply(&east.update(1, 2, vec![east.entry("*")]), NOW).unwrap();
    assert!(partial.verify_leaf(west.issue("acme"), NOW).is_ok());
    let (complete, _) = bundle.apply(&east.update(0, 2, vec![east.entry("*")]), NOW).unwrap();
    assert_eq!(kind(complete.verify_leaf(west.issue("acme"), NOW)), ErrorKind::Untrusted);
    assert!(complete.get("west").is_some());
}

#[test]
fn a_new_region_key_ends_the_old_keys_cas() {
    let (east, mut old, new) = (Issuer::new("east"), Issuer::new("west"), Issuer::new("west"));
    old.record.sequence = new.record.sequence + 1;
    let bundle = east.bundle(vec![old.entry("acme")]);
    let (waiting, _) = east.advance(&bundle, vec![RegionUpdate { record: None, ..new.entry("acme") }], NOW);
    assert_eq!(kind(waiting.verify_leaf(old.issue("acme"), NOW)), ErrorKind::Untrusted);
    let (bundle, _) = east.advance(&waiting, vec![new.entry("acme")], NOW);
    assert!(bundle.verify_leaf(new.issue("acme"), NOW).is_ok());
}

#[test]
fn an_update_must_come_from_the_own_region_and_follow_on() {
    let (east, west) = (Issuer::new("east"), Issuer::new("west"));
    let (bundle, _) = east.bundle(vec![]).apply(&east.update(1, 10, vec![]), NOW).unwrap();
    assert_eq!(kind(bundle.apply(&west.update(10, 11, vec![]), NOW)), ErrorKind::Untrusted);
    assert_eq!(kind(bundle.apply(&east.update(0, 9, vec![]), NOW)), ErrorKind::Replayed);
    assert_eq!(kind(bundle.apply(&east.update(11, 12, vec![]), NOW)), ErrorKind::Replayed);

    let (bundle, skipped) = east.advance(&bundle, vec![Issuer::new("east").entry("*")], NOW);
    assert_eq!((skipped.len(), bundle.get("east").unwrap().key), (1, east.pin()));
}

#[test]
fn a_stored_bundle_names_damage_and_later_versions() {
    let json = String::from_utf8(Issuer::new("east").bundle(vec![]).to_json().unwrap()).unwrap();
    assert_eq!(kind(Bundle::from_json(&json.as_bytes()[..json.len() / 2])), ErrorKind::Malformed);
    let later = json.replace("\"version\":1", "\"version\":2");
    assert_eq!(kind(Bundle::from_json(later.as_bytes())), ErrorKind::UnsupportedVersion);
}

#[test]
fn a_record_lists_a_limited_number_of_cas() {
    let mut east = Issuer::new("east");
    east.record.cas = vec![east.ca.certificate().clone(); MAX_CAS];
    assert!(east.record.sign(&east.key).is_ok());
    east.record.cas.push(east.ca.certificate().clone());
    assert_eq!(kind(east.record.sign(&east.key)), ErrorKind::TooLarge);
}

#[test]
fn a_sequence_rises_whatever_the_clock_does() {
    assert_eq!((next_sequence(5, 1000), next_sequence(1000, 1000), next_sequence(1000, 5)), (1000, 1001, 1001));
}

#[test]
fn merging_revocations_keeps_the_later_end_and_cutoff() {
    let uid = Issuer::new("east").issue("acme").uid().clone();
    let until = |time| Revocations {
        nodes: [(uid.clone(), time)].into(),
        tenants: [(parse("acme"), TenantRevocation { cutoff: time, until: time })].into(),
        cas: [].into(),
        group_keys: [(Fingerprint::of(b"key"), time)].into(),
    };
    for (first, second) in [(NOW + 1, NOW + 2), (NOW + 2, NOW + 1)] {
        let mut merged = until(first);
        merged.merge(&until(second), NOW);
        assert_eq!(merged, until(NOW + 2));
    }
}

#[test]
fn a_record_counts_only_for_the_region_that_it_names() {
    let west = Issuer::new("west");
    assert!(Record::verify(&west.signed(), &parse("west"), west.pin()).is_ok());
    assert_eq!(kind(Record::verify(&west.signed(), &parse("east"), west.pin())), ErrorKind::Untrusted);
}

#[test]
fn a_repeated_update_is_no_error_and_the_own_record_is_kept_as_signed() {
    let (east, west) = (Issuer::new("east"), Issuer::new("west"));
    let entries = vec![east.entry("*"), west.entry("acme")];
    let (update, own) = (east.update(0, 1, entries.clone()), entries[0].record.as_deref());
    let (bundle, skipped) = east.bundle(vec![west.entry("acme")]).apply(&update, NOW).unwrap();
    assert_eq!((skipped, bundle.own_record(), bundle.regions().count()), (vec![], own, 2));
}

#[test]
fn a_revocation_of_a_tenant_or_a_ca_lasts_to_its_end() {
    let (tenant, ca) = (TenantRevocation { cutoff: NOW, until: NOW }, Issuer::new("east").pin());
    let revoked =
        Revocations { tenants: [(parse("acme"), tenant)].into(), cas: [(ca, NOW)].into(), ..Default::default() };
    for (now, left) in [(NOW, revoked.clone()), (NOW + 1, Revocations::default())] {
        let mut merged = revoked.clone();
        merged.merge(&Revocations::default(), now);
        assert_eq!(merged, left);
    }
}
