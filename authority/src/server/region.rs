//! The routes that a region serves to its nodes.

use std::collections::HashMap;
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use hyper::body::Bytes;
use tenantry_core::bundle::Update;
use tenantry_core::record::Record;
use tenantry_core::statement::{self, Claims};
use tenantry_core::{Bundle, ErrorKind, Leaf, Region, Result, Tenant, ca};
use tenantry_node::now;
use tenantry_node::wire::{self, Enrol, Found, Issued, Lookup, MAX_WAIT, Poll, Position, Renew};
use tokio::time::{Instant, sleep_until, timeout_at};

use super::http::{MAX_SKEW, Request, check_clock};
use super::{Current, Service, lock};
use crate::nodes::{self, Applicant, Issue, NodeInfo};
use crate::recovery;
use crate::tokens::{self, StoredToken};
use crate::view::View;

/// The most bytes of signed updates that are kept for one revision.
const CACHE: usize = 128 << 20;

/// How long a restored region only collects records. Every running node retries within this, so a revoked one cannot
/// end the wait by being first.
const HEARING: Duration = Duration::from_secs(3);

/// The signed updates of one revision, so that each is signed once however many nodes wait for it.
#[derive(Default)]
pub(super) struct Updates {
    signed: Mutex<Signed>,
    own: OnceLock<Result<Bundle>>,
    warned: OnceLock<()>,
}

#[derive(Default)]
struct Signed {
    by_position: HashMap<(u64, Option<Tenant>), Option<Bytes>>,
    bytes: usize,
}

impl Current {
    /// What a node of `tenant` at the cursor `since` lacks, if anything.
    fn update(&self, since: u64, tenant: &Tenant) -> Result<Option<Bytes>> {
        let View { state, mesh, key, .. } = &*self.view;
        if since >= mesh.cursor() {
            return Ok(None);
        }
        let since = if since < state.floor { 0 } else { since };
        let everything = tenant.is_broker() || state.settings.full_bundle_tenants.contains(tenant.as_str());
        let position = (since, (!everything && mesh.regions().len() > 1).then(|| tenant.clone()));
        let mut cache = lock(&self.updates.signed);
        if let Some(signed) = cache.by_position.get(&position) {
            return Ok(signed.clone());
        }
        let update = mesh.update(since, position.1.as_ref());
        self.warn_of_left_out(&update, position.1.as_ref());
        let signed = (!update.regions.is_empty()).then(|| statement::sign_with_key(&update, key).map(Bytes::from));
        let signed = signed.transpose()?;
        if cache.bytes > CACHE {
            *cache = Signed::default();
        }
        cache.bytes += 256 + signed.as_ref().map_or(0, Bytes::len);
        cache.by_position.insert(position, signed.clone());
        Ok(signed)
    }

    /// Logs, once for each revision, the regions that are trusted for `tenant` and yet have no scope in its `update`.
    fn warn_of_left_out(&self, update: &Update, tenant: Option<&Tenant>) {
        let trusted = |region: &Region| {
            let scope = self.view.mesh.regions().get(region).and_then(|member| member.scope.as_ref());
            scope.is_some_and(|scope| tenant.is_none_or(|tenant| scope.contains(tenant.as_str())))
        };
        let mut left_out = update.regions.iter().filter(|it| it.scope.is_none() && trusted(&it.region));
        let Some(first) = left_out.next() else { return };
        self.updates.warned.get_or_init(|| {
            tracing::warn!(
                "other regions' records are past what a node is sent, so nodes stop trusting the largest: region '{}' \
                 and {} more; have a global withdraw the excess",
                first.region,
                left_out.count(),
            );
        });
    }

    /// A signed update that holds the region's own record and nothing else.
    fn own_update(&self, since: u64) -> Result<String> {
        let update = Update { since, ..self.view.mesh.update_of(&self.view.state.name) };
        statement::sign_with_key(&update, &self.view.key)
    }

    /// Judges a leaf by this region's own CAs and revocations.
    fn verify(&self, leaf: &Leaf) -> Result<()> {
        let empty = Bundle::new(self.view.state.name.clone(), self.view.fingerprint());
        let own = self.updates.own.get_or_init(|| Ok(empty.apply(&self.own_update(0)?, 0)?.0));
        own.as_ref().map_err(Clone::clone)?.verify_leaf(leaf.clone(), now()).map(drop)
    }
}

impl Service {
    pub(super) async fn enrol(&self, request: Request) -> Result<Bytes> {
        let remote = request.remote;
        let screened = request.text().await.and_then(|body| self.screen(&body, remote));
        let applicant = screened.map_err(|error| self.failures.limit(remote, error))?;
        let issue = self.write(move |change| change.enrol(&applicant)).await?;
        self.issued(issue, 0)
    }

    /// Turns away whoever has no usable token before the writer hears of it.
    fn screen(&self, body: &str, remote: std::net::IpAddr) -> Result<Applicant> {
        let Enrol { secret, agent, csr, iat } = wire::from_json("the request", body)?;
        iat.map_or(Ok(()), check_clock)?;
        let (token, view) = (tokens::digest(&secret), self.view());
        let usable = self.read(|store| StoredToken::usable(store, &token, now()));
        let key = ca::requested_key(csr.as_bytes());
        if let Err(refusal) = usable {
            let Ok(key) = &key else { return Err(refusal) };
            let retry = (key.fingerprint().to_string(), &token);
            if self.read(|store| nodes::select(store, &view, "WHERE key = ? AND token = ?", retry))?.is_empty() {
                return Err(refusal);
            }
        }
        Ok(Applicant { token, agent, key: key?, remote })
    }

    pub(super) async fn renew(&self, request: Request) -> Result<Bytes> {
        let remote = request.remote;
        let (leaf, Renew { iat, csr, position }) = statement::read_self_signed(request.text().await?.trim())?;
        check_clock(iat)?;
        let node = self.caller(&leaf, position).await?;
        node.map_or_else(|| self.enrolled(&leaf), Ok)?.check_standing(&self.view(), now())?;
        let next = csr.map(|csr| ca::requested_key(csr.as_bytes())).transpose()?;
        let issue = self.write(move |change| change.renew(&leaf, next.as_ref(), remote)).await?;
        self.issued(issue, position.since)
    }

    fn issued(&self, Issue { leaf, chain, warning }: Issue, since: u64) -> Result<Bytes> {
        let current = self.current();
        let update = current.update(since, &leaf.identity().tenant)?;
        let update = update.map(|signed| String::from_utf8_lossy(&signed).into_owned());
        wire::to_json(&Issued { region: current.view.state.name.clone(), leaf, chain, update, warning })
            .map(Bytes::from)
    }

    pub(super) async fn bundle(&self, request: Request) -> Result<Bytes> {
        let (leaf, Poll { iat, wait, position }) = statement::read_self_signed(request.text().await?.trim())?;
        let mut changes = self.current.subscribe();
        let node = self.caller(&leaf, position).await?;
        let current = self.current();
        if let Some(Err(refusal)) = node.as_ref().map(|node| node.check_standing(&current.view, now())) {
            if refusal.kind() == ErrorKind::Expired {
                check_clock(iat)?;
            }
            // A revoked node gets the record that says so, and nothing of other regions.
            let unaware = refusal.kind() == ErrorKind::Revoked && position.sequence < current.view.record()?.sequence;
            return if unaware { current.own_update(position.since).map(Bytes::from) } else { Err(refusal) };
        }
        if position.since > current.view.mesh.cursor().max((now() + MAX_SKEW) * 1000) {
            return Err(ErrorKind::Clock.because(
                "the node's bundle dates from a time when the region's clock was ahead, which a restore has lost; \
                 delete the node's bundle.json and start it again",
            ));
        }
        let tenant = &node.as_ref().map_or(leaf.identity(), |node| &node.identity).tenant;
        let deadline = Instant::now() + Duration::from_secs(wait.min(MAX_WAIT));
        let _waiting = self.counters.waiting();
        loop {
            let current = changes.borrow_and_update().clone();
            if let Some(update) = current.update(position.since, tenant)? {
                return Ok(update);
            }
            drop(current);
            // Only now, so that a wrong clock keeps no revocation from a broker.
            check_clock(iat)?;
            if wait == 0 || !matches!(timeout_at(deadline, changes.changed()).await, Ok(Ok(()))) {
                return Ok(Bytes::new());
            }
        }
    }

    pub(super) async fn lookup(&self, request: Request) -> Result<Bytes> {
        let (leaf, Lookup { iat, agent }) = statement::read_self_signed(request.text().await?.trim())?;
        check_clock(iat)?;
        let node = self.enrolled(&leaf)?;
        node.check_standing(&self.view(), now())?;
        let leaves = self.read(|store| nodes::leaves(store, &node.identity.tenant, &agent, now()))?;
        wire::to_json(&Found { leaves }).map(Bytes::from)
    }

    /// Takes back a record of the region's own. It bears the region's signature, so any node may bring it.
    pub(super) async fn record(&self, request: Request) -> Result<Bytes> {
        let (leaf, Poll { .. }) = statement::read_self_signed(request.statement()?)?;
        // The sender may hold a leaf of a CA that the restore lost, so a stranger may send what fits a request.
        let signed = match self.known(&leaf) {
            Ok(_) => request.upload(Record::LIMIT).await?,
            Err(_) => request.text().await?,
        };
        let view = self.view();
        let record = Record::verify(signed.trim(), &view.state.name, view.fingerprint())?;
        if !self.read(|store| recovery::is_merged(store, record.sequence))? {
            self.write(move |change| change.take_back(&record)).await?;
        }
        Ok(Bytes::from_static(b"{}"))
    }

    fn enrolled(&self, leaf: &Leaf) -> Result<NodeInfo> {
        self.read(|store| nodes::signer_of(store, &self.view(), leaf))
    }

    /// The signer's enrolment, or `None` if a restore lost that and its leaf still holds. Such a node may follow
    /// the bundle, so that it misses no revocation, but not renew.
    fn known(&self, leaf: &Leaf) -> Result<Option<NodeInfo>> {
        match self.enrolled(leaf) {
            Err(error) if error.kind() == ErrorKind::Untrusted => match self.current().verify(leaf) {
                Ok(()) => Ok(None),
                Err(revoked) if revoked.kind() == ErrorKind::Revoked => Err(revoked),
                Err(_) => Err(error),
            },
            outcome => outcome.map(Some),
        }
    }

    /// Like [`known`](Self::known), and takes note of how much the caller knows.
    async fn caller(&self, leaf: &Leaf, Position { sequence, .. }: Position) -> Result<Option<NodeInfo>> {
        // So that a refresh right after `tenantry revoke` has returned always sees the revocation.
        self.catch_up()?;
        let view = self.view();
        let merged = || self.read(|store| recovery::is_merged(store, sequence));
        if sequence != 0 && sequence != view.record()?.sequence && !merged()? {
            return Err(ErrorKind::Replayed.because(format!(
                "region '{}' does not know its own record {sequence}, and may have been restored; post it to /v1/record",
                view.state.name
            )));
        }
        if view.state.recovery.is_some() {
            sleep_until(self.started + HEARING).await;
        }
        let Some(node) = self.known(leaf)? else { return Ok(None) };
        let uid = node.uid.clone();
        if sequence != 0 && node.revoked.is_none() && view.state.recovery.is_some() {
            let uid = uid.clone();
            self.write(move |change| change.witness(uid)).await?;
        }
        if node.identity.tenant.is_broker() && node.fetched < view.state.last_revocation.min(sequence) {
            // Only a report, so it is not waited for, and a full disk does not keep the bundle from a broker.
            self.write_later(move |change| {
                change.store.run("UPDATE nodes SET fetched = ? WHERE uid = ?", (sequence, uid.as_str())).map(drop)
            });
        }
        Ok(Some(node))
    }
}
