//! Records as changes, and the list of voided tokens.

use tenantry_core::Cause;
use tenantry_core::record::{Addresses, MAX_VOIDED_TOKENS, Patch, RecordChanges, TenantRevocation, VoidedTokens};

use super::*;

impl Issuer {
    /// Changes the record at random, and returns the patch with the signed result.
    fn change(&mut self, random: &mut fastrand::Rng, earlier: &str) -> (Patch, String) {
        let record = &mut self.record;
        record.sequence += random.u64(1..1000);
        match random.u8(0..7) {
            0 | 1 => drop(record.revoked.nodes.insert(Uid::random().unwrap(), NOW + random.u64(..DAY))),
            2 => drop(record.revoked.nodes.pop_first()),
            3 => drop(
                record.revoked.tenants.insert(parse("acme"), TenantRevocation { cutoff: record.sequence, until: NOW }),
            ),
            4 => record.cas.push(RegionCa::generate(&record.region, NOW, DAY).unwrap().certificate().clone()),
            5 => record.voided_tokens.get_or_insert_default().add([random.u32(..).to_string()], record.sequence),
            _ => {
                record.addresses =
                    random.bool().then(|| Addresses { urls: vec!["\"é\n".into()], behind_proxy: true, changed: 1 })
            }
        }
        let signed = self.signed();
        (Patch::between(earlier, &signed).unwrap(), signed)
    }

    fn as_changes(&self, patches: Vec<Patch>, signed: &str) -> RegionUpdate {
        RegionUpdate { record: None, changes: Some(RecordChanges::new(patches, signed)), ..self.entry("*") }
    }
}

#[test]
fn patches_lead_to_the_same_bundle_as_whole_records() {
    for seed in 0..20 {
        let (mut random, mut regions) = (fastrand::Rng::with_seed(seed), ["east", "west"].map(Issuer::new));
        let mut whole = regions[0].bundle(vec![regions[1].entry("*")]);
        let (mut patched, mut signed) = (whole.clone(), regions.each_ref().map(Issuer::signed));
        for _ in 0..10 {
            let (at, mut patches) = (random.usize(..2), Vec::new());
            for _ in 0..random.u8(1..4) {
                let (patch, later) = regions[at].change(&mut random, &signed[at]);
                (patches, signed[at]) = ([patches, vec![patch]].concat(), later);
            }
            let entry = RegionUpdate { record: Some(signed[at].clone()), ..regions[at].entry("*") };
            whole = regions[0].advance(&whole, vec![entry], NOW).0;
            patched = regions[0].advance(&patched, vec![regions[at].as_changes(patches, &signed[at])], NOW).0;
            assert_eq!(patched, whole, "seed {seed}");
        }
    }
}

#[test]
fn changes_that_do_not_give_the_signed_record_leave_the_cursor_where_it_is() {
    let (mut east, mut west, mut random) = (Issuer::new("east"), Issuer::new("west"), fastrand::Rng::with_seed(1));
    let bundle = east.bundle(vec![west.entry("*")]);
    let ((first, middle), skipped) = (east.change(&mut random, &east.signed()), west.signed());
    let (second, signed) = east.change(&mut random, &middle);
    let (_, skipped) = west.change(&mut random, &skipped);
    let (foreign, latest) = west.change(&mut random, &skipped);
    let apply = |entry| bundle.apply(&east.update(1, 2, vec![entry]), NOW);
    for entry in [
        east.as_changes(vec![second.clone()], &signed),
        east.as_changes(vec![first.clone()], &signed),
        west.as_changes(vec![foreign], &latest),
    ] {
        assert!(matches!(apply(entry).unwrap_err().cause(), Some(Cause::Update(_))));
    }
    assert_eq!(apply(east.as_changes(vec![first, second], &signed)).unwrap().0.own_record(), Some(&*signed));
}

#[test]
fn a_list_of_voided_tokens_says_when_it_has_dropped_one_that_a_backup_lacks() {
    let (mut list, mut backups) = (VoidedTokens::default(), Vec::new());
    for time in 1..=3 {
        backups.push(list.clone());
        list.add([time.to_string()], time);
    }
    list.add((1..MAX_VOIDED_TOKENS).map(|number| format!("more{number}")), 4);
    assert_eq!(["2", "3"].map(|id| list.get(id)), [None, Some(3)]);
    assert_eq!([0, 1, 2].map(|voided| list.continues(&backups[voided], 5000)), [false, false, true]);
    // What the restored region has voided since says nothing about the time that it lost.
    backups[0].add(["later".into()], 6000);
    assert!(!list.continues(&backups[0], 5000));
}
