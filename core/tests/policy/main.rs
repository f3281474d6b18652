//! Tenant policy, through the same calls that brokers make.

mod admission;
mod bridges;
mod copies;
mod messages;
mod properties;
mod settings;
mod table;

use std::sync::Arc;

use tenantry_core::bundle::{RegionUpdate, Update};
use tenantry_core::ca::{LeafSpec, RegionCa};
use tenantry_core::policy::{Action, Destination, Principal, Reason, Role, Settings, TenantPolicy};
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

    fn leaf(&self, identity: &str) -> Leaf {
        let identity: Identity = identity.parse().unwrap();
        let key = SigningKey::generate().unwrap();
        let uid = Uid::random().unwrap();
        let spec = LeafSpec { identity: &identity, uid: &uid, key: key.public(), hosts: &[], lifetime: LIFETIME };
        self.cas[usize::from(identity.region.as_str() == "west")].issue(spec, NOW).unwrap()
    }

    fn bundle(&self, west_scope: &str, revoked: &[&Leaf]) -> Bundle {
        let nodes = revoked.iter().map(|leaf| (leaf.uid().clone(), NOW + 2 * LIFETIME)).collect();
        let revoked = Revocations { nodes, ..Revocations::default() };
        let regions = (0..2).map(|index| {
            let record = Record {
                region: Self::REGIONS[index].parse().unwrap(),
                sequence: 1,
                cas: vec![self.cas[index].certificate().clone()],
                revoked: revoked.clone(),
                max_message_age: LIFETIME,
            };
            RegionUpdate {
                region: record.region.clone(),
                key: self.keys[index].public().fingerprint(),
                scope: Some(west_scope.parse().unwrap()),
                record: Some(record.sign(&self.keys[index]).unwrap()),
            }
        });
        let update = Update { since: 0, cursor: 1, regions: regions.collect() };
        let empty = Bundle::new("east".parse().unwrap(), self.keys[0].public().fingerprint());
        empty.apply(&statement::sign_with_key(&update, &self.keys[0]).unwrap(), NOW).unwrap().0
    }

    fn policy(&self, settings: &[(&str, &str)]) -> TenantPolicy {
        policy(settings, self.bundle("acme,globex,cresco-system", &[]))
    }

    fn admit(&self, policy: &TenantPolicy, identity: &str) -> Principal {
        policy.admit(&[self.leaf(identity).der()], NOW).unwrap()
    }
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
