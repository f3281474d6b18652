//! Certificates, records, bundles and the mesh.

mod bundles;
mod certificates;
mod host_ca;
mod mesh;
mod names;
mod patches;
mod signers;
mod simulation;
mod statements;

use std::str::FromStr;

use tenantry_core::bundle::{RegionUpdate, Update};
use tenantry_core::ca::{LeafSpec, RegionCa};
use tenantry_core::record::{Record, Revocations};
use tenantry_core::{Bundle, Error, ErrorKind, Fingerprint, Leaf, Result, SigningKey, Uid, statement};

const NOW: u64 = 1_800_000_000;
const DAY: u64 = 86_400;

fn parse<T: FromStr<Err = Error>>(text: &str) -> T {
    text.parse().unwrap()
}

#[track_caller]
fn kind<T>(outcome: Result<T>) -> ErrorKind {
    outcome.err().expect("a refusal").kind()
}

/// A region's keys and its newest record.
struct Issuer {
    key: SigningKey,
    ca: RegionCa,
    record: Record,
}

impl Issuer {
    fn new(name: &str) -> Self {
        let ca = RegionCa::generate(&parse(name), NOW, 365 * DAY).unwrap();
        let (cas, revoked) = (vec![ca.certificate().clone()], Revocations::default());
        let record = Record::new(parse(name), 1, cas, revoked, DAY);
        Self { key: SigningKey::generate().unwrap(), ca, record }
    }

    fn pin(&self) -> Fingerprint {
        self.key.public().fingerprint()
    }

    fn issue_at(&self, tenant: &str, hosts: &[&str], now: u64) -> Result<Leaf> {
        let (identity, key) = (parse(&format!("{tenant}|{}|a1", self.record.region)), SigningKey::generate()?);
        let hosts: Vec<_> = hosts.iter().map(ToString::to_string).collect();
        let spec =
            LeafSpec { identity: &identity, uid: &Uid::random()?, key: key.public(), hosts: &hosts, lifetime: DAY };
        self.ca.issue(spec, now)
    }

    fn issue(&self, tenant: &str) -> Leaf {
        self.issue_at(tenant, &[], NOW).unwrap()
    }

    fn signed(&self) -> String {
        self.record.sign(&self.key).unwrap()
    }

    fn entry(&self, scope: &str) -> RegionUpdate {
        let region = self.record.region.clone();
        RegionUpdate::new(region, self.pin(), Some(parse(scope)), Some(self.signed()))
    }

    fn update(&self, since: u64, cursor: u64, regions: Vec<RegionUpdate>) -> String {
        statement::sign_with_key(&Update { since, cursor, regions, policies: None }, &self.key).unwrap()
    }

    /// The bundle of one of this region's nodes, which trusts `others` too.
    fn bundle(&self, mut others: Vec<RegionUpdate>) -> Bundle {
        others.push(self.entry("*"));
        let empty = Bundle::new(self.record.region.clone(), self.pin());
        let (bundle, skipped) = empty.apply(&self.update(0, 1, others), NOW).unwrap();
        assert_eq!(skipped, []);
        bundle
    }

    /// `bundle` after one more update, with the errors of the records that were skipped.
    fn advance(&self, bundle: &Bundle, regions: Vec<RegionUpdate>, now: u64) -> (Bundle, Vec<Error>) {
        bundle.apply(&self.update(bundle.cursor(), bundle.cursor() + 1, regions), now).unwrap()
    }
}
