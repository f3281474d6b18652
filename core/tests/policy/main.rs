//! Tenant policy, through the same calls that brokers make.

mod admission;
mod bridges;
mod copies;
mod files;
mod foreign;
mod groups;
mod link_names;
mod live;
mod messages;
mod plain;
mod properties;
mod renewals;
mod replies;
mod settings;
mod shares;
mod table;
mod tickets;

use std::sync::Arc;

use tenantry_core::bundle::{Author, PolicyRecord, PolicyUpdate, RegionUpdate, Update};
use tenantry_core::ca::{LeafSpec, RegionCa};
use tenantry_core::policy::{Action, Destination, PolicyFile, Principal, Reason, Role, Settings, TenantPolicy};
use tenantry_core::record::{Record, Revocations};
use tenantry_core::{Bundle, Identity, Leaf, SigningKey, Uid, statement};

const NOW: u64 = 1_800_000_000;
const LIFETIME: u64 = 3600;

/// The regions `east`, which is the broker's own, and `west`.
struct Mesh {
    cas: [RegionCa; 2],
    keys: [SigningKey; 2],
}

impl Mesh {
    const REGIONS: [&str; 2] = ["east", "west"];

    fn new() -> Self {
        Self {
            cas: Self::REGIONS.map(|name| RegionCa::generate(&name.parse().unwrap(), NOW, 100 * LIFETIME).unwrap()),
            keys: Self::REGIONS.map(|_| SigningKey::generate().unwrap()),
        }
    }

    /// A leaf for `tenant|region|agent`, which a space and its groups may follow.
    fn leaf(&self, identity: &str) -> Leaf {
        self.leaf_for(identity, &SigningKey::generate().unwrap())
    }

    fn leaf_for(&self, identity: &str, key: &SigningKey) -> Leaf {
        let (identity, groups) = identity.split_once(' ').unwrap_or((identity, ""));
        let identity: Identity = identity.parse().unwrap();
        let uid = Uid::random().unwrap();
        let spec = LeafSpec { identity: &identity, uid: &uid, key: key.public(), hosts: &[], lifetime: LIFETIME };
        self.cas[usize::from(identity.region.as_str() == "west")]
            .issue_in_groups(spec, &groups.parse().unwrap(), NOW)
            .unwrap()
    }

    fn bundle(&self, west_scope: &str, revoked: &[&Leaf]) -> Bundle {
        let nodes = revoked.iter().map(|leaf| (leaf.uid().clone(), NOW + 2 * LIFETIME)).collect();
        let revoked = Revocations { nodes, ..Revocations::default() };
        let regions = (0..2).map(|index| {
            let (region, cas) = (Self::REGIONS[index].parse().unwrap(), vec![self.cas[index].certificate().clone()]);
            let (record, key) = (Record::new(region, 1, cas, revoked.clone(), LIFETIME), &self.keys[index]);
            let scope = Some(west_scope.parse().unwrap());
            RegionUpdate::new(record.region.clone(), key.public().fingerprint(), scope, record.sign(key).ok())
        });
        let update = Update { since: 0, cursor: 1, regions: regions.collect(), policies: None };
        let empty = Bundle::new("east".parse().unwrap(), self.keys[0].public().fingerprint());
        empty.apply(&statement::sign_with_key(&update, &self.keys[0]).unwrap(), NOW).unwrap().0
    }

    fn policy(&self, settings: &[(&str, &str)]) -> TenantPolicy {
        policy(settings, self.bundle("acme,globex,cresco-system", &[]))
    }

    /// A broker of `east`, which has applied these policy files.
    fn governed(&self, files: &[&str]) -> TenantPolicy {
        self.change(&self.policy(&[]), &files.iter().map(|file| record("east", file)).collect::<Vec<_>>())
    }

    /// An update that brings these records, each signed by the region that it names. `east` follows `west`.
    fn policy_update(&self, bundle: &Bundle, records: &[PolicyRecord]) -> PolicyUpdate {
        let (since, cursor) = (bundle.policies().cursor(), bundle.policies().cursor() + 1);
        let sign = |record: &PolicyRecord| {
            let key = &self.keys[usize::from(record.region.as_str() == "west")];
            statement::sign_with_key(record, key).unwrap().into()
        };
        let follows = Some(Author { region: "west".parse().unwrap(), key: self.keys[1].public().fingerprint() });
        let signed = records.iter().map(sign).collect();
        PolicyUpdate { since, cursor, head: cursor, follows, signed, ..PolicyUpdate::default() }
    }

    fn signed_update(&self, policies: PolicyUpdate) -> String {
        let update = Update { since: 1, cursor: 1, regions: Vec::new(), policies: Some(policies) };
        statement::sign_with_key(&update, &self.keys[0]).unwrap()
    }

    /// The same broker after these records have arrived.
    fn change(&self, before: &TenantPolicy, records: &[PolicyRecord]) -> TenantPolicy {
        let update = self.signed_update(self.policy_update(before.bundle(), records));
        let (bundle, skipped) = before.bundle().apply(&update, NOW).unwrap();
        assert_eq!(skipped, []);
        TenantPolicy::new(before.settings().clone().into(), bundle.into())
    }

    fn admit(&self, policy: &TenantPolicy, identity: &str) -> Principal {
        policy.admit(&[self.leaf(identity).der()], NOW).unwrap()
    }
}

fn record(region: &str, file: &str) -> PolicyRecord {
    let PolicyFile { subject, rules, .. } = PolicyFile::parse(file.as_bytes()).unwrap();
    PolicyRecord { policy: Some(rules), ..PolicyRecord::new(region.parse().unwrap(), subject) }
}

/// A record with no policy, to be made a suspension or a tombstone.
fn blank(region: &str, tenant: &str) -> PolicyRecord {
    PolicyRecord::new(region.parse().unwrap(), tenant.parse().unwrap())
}

fn policy(settings: &[(&str, &str)], bundle: Bundle) -> TenantPolicy {
    TenantPolicy::new(Arc::new(Settings::new(settings.iter().copied()).unwrap()), Arc::new(bundle))
}

/// Checks rows of a destination, whether it may be read, and whether it may be written.
#[track_caller]
fn check(policy: &TenantPolicy, who: &Principal, rows: &[(&str, bool, bool)]) {
    for &(name, read, write) in rows {
        let allowed = |action| policy.decide(who, action, Destination::parse(name)).is_allowed();
        assert_eq!((allowed(Action::Read), allowed(Action::Write)), (read, write), "{name} for {who}");
        assert!(!allowed(Action::Delete) || read, "deleting {name} for {who}");
        assert!(!allowed(Action::Create) || read || write, "creating {name} for {who}");
    }
}

fn reason(policy: &TenantPolicy, who: &Principal, action: Action, name: &str) -> Reason {
    policy.decide(who, action, Destination::parse(name)).reason()
}
