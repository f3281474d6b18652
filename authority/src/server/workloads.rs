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

/// The discovered keys of each issuer, by its token's digest and the time at which its rule was stored.
#[derive(Default)]
pub(super) struct Discovery(Mutex<HashMap<String, (u64, Arc<tokio::sync::Mutex<Discovered>>)>>);

#[derive(Default)]
struct Discovered {
    keys: Option<(Instant, Arc<KeySet>)>,
    /// When the last fetch ended, and why it failed.
    attempt: Option<(Instant, Option<Error>)>,
}

impl Discovered {
    /// The keys, after a fetch unless one has ended since the time `wanted`.
    async fn as_of(&mut self, wanted: Option<Instant>, issuer: &Issuer) -> Result<Arc<KeySet>> {
        let last = self.attempt.as_ref().map(|(ended, _)| *ended);
        if last.is_none() || last < wanted {
            sleep_until(last.map_or_else(Instant::now, |last| last + PAUSE)).await;
            let fetched = tokio::task::block_in_place(|| issuer.fetch_keys());
            let failure = fetched.map(|keys| self.keys = Some((Instant::now(), keys.into()))).err();
            failure.as_ref().inspect(|error| tracing::warn!("{error}"));
            self.attempt = Some((Instant::now(), failure));
        }
        let usable = self.keys.as_ref().filter(|(fetched, _)| fetched.elapsed() < USABLE);
        let failure = || self.attempt.as_ref().and_then(|(_, failure)| failure.clone()).unwrap_or(Error::Conflict);
        usable.map(|(_, keys)| keys.clone()).ok_or_else(failure)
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
        let keys = async |wanted| discovered.lock().await.as_of(wanted, issuer).await;
        let mut verdict = verify(&*keys(arrived.checked_sub(FRESH)).await?);
        if verdict.as_ref().is_err_and(|error| matches!(error.cause(), Some(Cause::Jwt(JwtError::UnknownKey { .. })))) {
            verdict = verify(&*keys(Some(arrived)).await?);
        }
        Ok(Attested { workload: verdict?, token })
    }
}
