//! Signatures, sealing and logins, with the clock in the test's hands.

mod logins;
mod messages;
mod sealing;

use std::sync::Arc;

use tenantry_core::host_ca::HostCa;
use tenantry_core::message::{Sender, Verifier};
use tenantry_core::policy::{Settings, TenantPolicy};
use tenantry_core::{Bundle, Credential, ErrorKind, Result, SigningKey, ca};

const NOW: u64 = 1_800_000_000;
const DAY: u64 = 86_400;
const DEST: &str = "T.acme.orders";

/// The region `east`, whose leaves hold for a day from [`NOW`].
struct Region(HostCa);

impl Region {
    fn new() -> Self {
        Self(HostCa::generate("east", NOW).unwrap())
    }

    fn credential(&self, tenant: &str, agent: &str) -> Credential {
        let key = SigningKey::generate().unwrap();
        let request = ca::request(&key).unwrap();
        let leaf = self.0.issue(request.as_bytes(), &format!("{tenant}|east|{agent}"), &[], DAY, NOW).unwrap();
        Credential::new(leaf, Arc::new(key)).unwrap()
    }

    fn sender(&self, tenant: &str) -> Sender {
        Sender::new(self.credential(tenant, "a1")).unwrap()
    }

    fn verifier(&self, revoked: &[&Credential]) -> Verifier {
        let revoked: Vec<_> = revoked.iter().map(|it| it.leaf().uid().to_string()).collect();
        let bundle = Bundle::from_json(self.0.bundle(&revoked, NOW).unwrap().as_bytes()).unwrap();
        Verifier::new(TenantPolicy::new(Arc::new(Settings::new([]).unwrap()), Arc::new(bundle)))
    }
}

/// The kind of the error, or `None` for success.
fn refusal<T>(outcome: Result<T>) -> Option<ErrorKind> {
    outcome.err().map(|error| error.kind())
}
