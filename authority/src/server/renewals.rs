//! The route by which a broker asks whether its connected clients have renewed.

use std::collections::HashMap;

use hyper::body::Bytes;
use tenantry_core::policy::Expiring;
use tenantry_core::{Fingerprint, Leaf, statement};
use tenantry_node::now;
use tenantry_node::wire::{self, AskRenewals, Found, MAX_EXPIRING};

use super::Service;
use super::http::{Request, check_clock};
use crate::error::{Error, Result};
use crate::nodes;
use crate::store::Store;

/// The most bytes in a question. One leaf takes about 150.
const MAX_QUESTION: usize = MAX_EXPIRING * 200;
/// How many leaves are looked up before other requests get a turn at the store.
const STEP: usize = 250;

impl Service {
    /// Only a broker may ask, and only about a leaf whose UID and key it knows. The answer leaves out a node that is
    /// unknown, revoked, rekeyed or not yet renewed, and does not say which.
    pub(super) async fn renewals(&self, request: Request) -> Result<Bytes> {
        let digest = match self.check_asker(&request) {
            Ok(digest) => digest,
            Err(refusal) => {
                request.discard(MAX_QUESTION).await;
                return Err(refusal);
            }
        };
        let body = request.upload(MAX_QUESTION).await?;
        if Fingerprint::of(body.as_bytes()) != digest {
            return Err(Error::BodyNotSigned);
        }
        let question: Vec<Expiring> = wire::from_json("the request", body)?;
        if question.len() > MAX_EXPIRING {
            return Err(Error::TooManyLeaves { limit: MAX_EXPIRING });
        }
        self.counters.renewal_questions.inc();
        let mut leaves = Vec::new();
        for step in question.chunks(STEP) {
            leaves.extend(self.read(|store| newer_leaves(store, step))?);
            tokio::task::yield_now().await;
        }
        Ok(wire::to_json(&Found { leaves })?.into())
    }

    /// The digest of the body that an active broker has signed.
    fn check_asker(&self, request: &Request) -> Result<Fingerprint> {
        let (leaf, AskRenewals { iat, digest }) = statement::read_self_signed(request.statement()?)?;
        check_clock(iat)?;
        let view = self.view();
        let node = self.read(|store| nodes::signer_of(store, &view, &leaf))?;
        node.check_active(&view, now())?;
        if !node.identity.tenant.is_broker() {
            return Err(Error::NotABroker(node.identity));
        }
        Ok(digest)
    }
}

fn newer_leaves(store: &dyn Store, question: &[Expiring]) -> Result<Vec<Leaf>> {
    let latest = store.latest_leaves(&question.iter().map(|old| &old.uid).collect::<Vec<_>>())?;
    let latest: HashMap<_, _> = latest.iter().map(|leaf| (leaf.uid(), leaf)).collect();
    let newer = |old: &Expiring| latest.get(&old.uid).copied().filter(|leaf| old.is_renewed_by(leaf)).cloned();
    Ok(question.iter().filter_map(newer).collect())
}
