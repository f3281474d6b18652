//! Checking a workload's JWT, with the keys that its issuer publishes.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tenantry_core::Cause;
use tenantry_core::jwt::{JwtError, KeySet};
use tenantry_node::now;
use tokio::time::{Instant, sleep_until};

use super::Service;
use crate::error::{Error, Result};
use crate::lock;
use crate::workloads::{Attested, Issuer, IssuerKeys};

/// Keys are fetched again at this age, so one that the issuer has withdrawn counts no longer than this.
const FRESH: Duration = Duration::from_secs(60);
/// While the issuer cannot be reached, its last keys serve until this age.
const USABLE: Duration = Duration::from_secs(3600);
/// The least time between two fetches, however many JWTs name an unknown key.
const PAUSE: Duration = Duration::from_secs(1);

/// What is known of each issuer, by its token's digest. The number is the time at which its rule was stored.
#[derive(Default)]
pub(super) struct Discovery(Mutex<HashMap<String, (u64, Arc<Discovered>)>>);

#[derive(Default)]
struct Discovered {
    /// The keys, with the time at which they were fetched.
    keys: Mutex<Option<(Instant, Arc<KeySet>)>>,
    /// When the last fetch ended, and how. It is locked during a fetch.
    attempt: tokio::sync::Mutex<Option<(Instant, Result<()>)>>,
}

impl Discovered {
    fn younger_than(&self, age: Duration) -> Option<Arc<KeySet>> {
        lock(&self.keys).clone().filter(|(fetched, _)| fetched.elapsed() < age).map(|(_, keys)| keys)
    }

    /// The keys as they were known. While one request fetches them again, others go on with the old ones.
    async fn current(&self, issuer: &Issuer) -> Result<Arc<KeySet>> {
        let known = self.younger_than(if self.attempt.try_lock().is_ok() { FRESH } else { USABLE });
        if let Some(keys) = known {
            Ok(keys)
        } else {
            self.fetched_since(Instant::now().checked_sub(FRESH), issuer).await
        }
    }

    /// The keys, after a fetch unless one has ended since the time `wanted`.
    async fn fetched_since(&self, wanted: Option<Instant>, issuer: &Issuer) -> Result<Arc<KeySet>> {
        let mut attempt = self.attempt.lock().await;
        let last = attempt.as_ref().map(|(ended, _)| *ended);
        let has_none = self.younger_than(USABLE).is_none() && last.is_none_or(|last| last.elapsed() >= PAUSE);
        if has_none || last < wanted {
            sleep_until(last.map_or_else(Instant::now, |last| last + PAUSE)).await;
            let fetched =
                tokio::task::block_in_place(|| issuer.fetch_keys()).inspect_err(|error| tracing::warn!("{error}"));
            *attempt =
                Some((Instant::now(), fetched.map(|keys| *lock(&self.keys) = Some((Instant::now(), keys.into())))));
        }
        let failure = || attempt.clone().and_then(|(_, outcome)| outcome.err()).unwrap_or(Error::Conflict);
        self.younger_than(USABLE).ok_or_else(failure)
    }
}

impl Service {
    /// Checks `jwt` by the rule of the issuer whose token has this digest.
    pub(super) async fn attest(&self, digest: &str, jwt: &str) -> Result<Attested> {
        let token = self.read(|store| store.token(digest))?.ok_or(Error::IssuerUnknown)?;
        let issuer = token.issuer().ok_or(Error::IssuerUnknown)?;
        let verify = |keys: &KeySet| issuer.rule.verify(jwt, keys, now());
        if let IssuerKeys::Given(keys) = &issuer.keys {
            return Ok(Attested { workload: verify(keys)?, token });
        }
        let discovered = {
            let mut issuers = lock(&self.discovery.0);
            let entry = issuers.entry(digest.into()).or_default();
            if entry.0 != token.created_millis {
                *entry = (token.created_millis, Arc::default());
            }
            entry.1.clone()
        };
        let arrived = Instant::now();
        let mut verdict = verify(&*discovered.current(issuer).await?);
        if verdict.as_ref().is_err_and(|error| matches!(error.cause(), Some(Cause::Jwt(JwtError::UnknownKey { .. })))) {
            verdict = verify(&*discovered.fetched_since(Some(arrived), issuer).await?);
        }
        Ok(Attested { workload: verdict?, token })
    }
}
