//! A broker's questions to its region about whether connected clients have renewed.
//!
//! They have a thread of their own, so that a slow region delays neither the broker nor the node's bundle.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::thread;
use std::time::Duration;

use tenantry_core::policy::{Expiring, Principal, RenewalWatch, TenantPolicy};
use tenantry_core::{ErrorKind, Fingerprint, Peer, Result, statement};

use crate::client::Client;
use crate::shared::Shared;
use crate::wire::{self, AskRenewals, Found, MAX_EXPIRING};
use crate::{Node, hosted, log, now, now_millis};

const TICK: Duration = Duration::from_millis(100);

/// Finds the newer leaves of a broker's connected clients. Its thread ends when it, or its node, is dropped.
pub struct Renewals(Arc<Mutex<RenewalWatch>>);

impl Renewals {
    /// Starts asking the region of the broker `node`, whenever a connected leaf nears its end.
    pub fn start(node: &Node) -> Result<Self> {
        let renewals = Self(Arc::default());
        let (node, watch) = (node.shared.clone(), Arc::downgrade(&renewals.0));
        let spawned = thread::Builder::new().name("tenantry-renewals".into()).spawn(move || run(&node, &watch));
        spawned.map_err(|error| ErrorKind::Internal.because(format!("cannot start a thread: {error}")))?;
        Ok(renewals)
    }

    /// See [`RenewalWatch::renewed`]. It never waits for the region.
    pub fn renewed(&self, policy: &TenantPolicy, who: &Principal) -> Option<Principal> {
        lock(&self.0).renewed(policy, who, now_millis())
    }
}

fn lock(watch: &Mutex<RenewalWatch>) -> MutexGuard<'_, RenewalWatch> {
    watch.lock().unwrap_or_else(PoisonError::into_inner)
}

fn run(node: &Arc<Shared>, watch: &Weak<Mutex<RenewalWatch>>) {
    let mut is_failing = false;
    while let Some(watch) = watch.upgrade().filter(|_| !node.is_stopped()) {
        let question = lock(&watch).question(now_millis());
        // A host program's CA has no service to ask.
        if !question.is_empty() && !hosted::is_hosted(node.directory.path()) {
            let answer = |part| ask(node, part).map(|newer| lock(&watch).answer(&newer));
            let outcome = question.chunks(MAX_EXPIRING).try_for_each(answer);
            match (std::mem::replace(&mut is_failing, outcome.is_err()), outcome) {
                (false, Err(error)) => log::warn(&format!(
                    "cannot ask the region which clients have renewed, so their connections close at expiry; a \
                     region of release 0.1.0 must be upgraded for that: {error}"
                )),
                (true, Ok(())) => log::info("the region says again which clients have renewed"),
                _ => {}
            }
        }
        thread::sleep(TICK);
    }
}

/// The newer leaves that the region names, and that this node's bundle accepts.
fn ask(node: &Arc<Shared>, leaves: &[Expiring]) -> Result<Vec<Peer>> {
    let body = wire::to_json(&leaves)?;
    let claims = AskRenewals { iat: now(), digest: Fingerprint::of(body.as_bytes()) };
    let statement = statement::sign(&claims, &node.snapshot().credential)?;
    let asker = node.clone();
    let client = Client::interruptible(node.endpoints(), Arc::new(move || asker.is_stopped()))?;
    let Found { leaves } = wire::from_json("the region's reply", client.upload("/v1/renewals", &statement, &body, 0)?)?;
    let bundle = node.snapshot().bundle.clone();
    Ok(leaves.into_iter().filter_map(|leaf| bundle.verify_leaf(leaf, now()).ok()).collect())
}
