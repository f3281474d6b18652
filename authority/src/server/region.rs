//! The routes that a region serves to its nodes.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use hyper::body::Bytes;
use tenantry_core::bundle::Update;
use tenantry_core::record::Record;
use tenantry_core::statement::{self, Claims};
use tenantry_core::{Bundle, ErrorKind, Leaf, Region, Tenant, TenantSet, ca};
use tenantry_node::now;
use tenantry_node::wire::{
    self, Enforcement, Enrol, Found, Issued, Lookup, MAX_WAIT, PolicyPosition, Poll, Position, Renew,
};
use tokio::time::{Instant, sleep_until, timeout_at};

use super::http::{MAX_SKEW, Request, check_clock};
use super::{Current, Service, lock};
use crate::error::{Error, Result};
use crate::nodes::{self, Applicant, Approval, Issue, NodeInfo};
use crate::policy::{partners, update_for_node};
use crate::store::Store;
use crate::tokens::{self, StoredToken};
use crate::view::View;

/// The most bytes of signed updates that are kept for one revision.
const CACHE: usize = 128 << 20;

/// For this long after it starts, a restored region takes records from nodes and does not count their reports. Every
/// running node retries within this time, so revoked nodes cannot make the region resume by reporting first.
const COLLECT_RECORDS: Duration = Duration::from_secs(3);

/// How often a request is decided again when the region changes under it.
const ATTEMPTS: usize = 8;

/// The signed updates of one revision, so that each is signed once however many nodes wait for it.
#[derive(Default)]
pub(super) struct Updates {
    signed: Mutex<Signed>,
    own: OnceLock<Result<Bundle>>,
    warned: OnceLock<()>,
}

#[derive(Default)]
struct Signed {
    by_position: HashMap<Asker, Option<Bytes>>,
    bytes: usize,
}

/// What an update depends on: a node's cursor, the one tenant that it hears about if not all, and its policies.
type Asker = (u64, Option<Tenant>, Option<PolicyPosition>);

impl Current {
    /// The signed update for a node of `tenant` whose bundle is at the cursor `since`, or `None` if it is up to date.
    /// If the node gave its position in `policies`, the update also holds the tenant policies that it lacks.
    fn update(
        &self,
        service: &Service,
        since: u64,
        policies: Option<&PolicyPosition>,
        tenant: &Tenant,
    ) -> Result<Option<Bytes>> {
        let View { state, mesh, key, policies: head, .. } = &*self.view;
        let only =
            Some(tenant).filter(|it| !it.is_broker() && !state.settings.full_bundle_tenants.contains(it.as_str()));
        let may_lack = |it: &&PolicyPosition| {
            it.incomplete || head.cursor > it.since || head.cursor > 0 && it.only.as_ref() != only
        };
        let policies = policies.filter(may_lack);
        if since >= mesh.cursor() && policies.is_none() {
            return Ok(None);
        }
        let since = if since < state.restore_cursor { 0 } else { since };
        let position =
            (since, only.filter(|_| mesh.regions().len() > 1 || policies.is_some()).cloned(), policies.cloned());
        let mut cache = lock(&self.updates.signed);
        if let Some(signed) = cache.by_position.get(&position) {
            return Ok(signed.clone());
        }
        let policies = policies.map(|it| service.read(|store| update_for_node(store, it, only))).transpose()?.flatten();
        let partners = match only.filter(|_| mesh.regions().len() > 1 && head.cursor > 0) {
            Some(tenant) => service.read(|store| partners(store, tenant))?,
            None => TenantSet::NONE,
        };
        let regions = mesh.update_with_partners(since, position.1.as_ref(), &partners, policies.is_some());
        let update = Update { cursor: mesh.cursor().max(since), policies, ..regions };
        self.warn_of_left_out(&update, position.1.as_ref());
        let is_news = !update.regions.is_empty() || update.policies.is_some();
        let signed = is_news.then(|| statement::sign_with_key(&update, key).map(Bytes::from));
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
        Ok(statement::sign_with_key(&update, &self.view.key)?)
    }

    /// Verifies a leaf against this region's own CAs and revocations.
    fn verify(&self, leaf: &Leaf) -> Result<()> {
        let empty = Bundle::new(self.view.state.name.clone(), self.view.fingerprint());
        let own = self.updates.own.get_or_init(|| Ok(empty.apply(&self.own_update(0)?, 0)?.0));
        own.as_ref().map_err(Clone::clone)?.verify_leaf(leaf.clone(), now())?;
        Ok(())
    }
}

impl Service {
    pub(super) async fn enrol(&self, request: Request) -> Result<Bytes> {
        let remote = request.remote;
        let applicant = request.text().await.and_then(|body| self.applicant(&body));
        let (applicant, policies) = applicant.map_err(|error| self.failures.limit(remote, error))?;
        let issued = self
            .issue(remote, 0, policies.as_ref(), |store, view| nodes::approve_enrolment(store, view, &applicant, now()))
            .await;
        issued.map_err(|error| match error {
            Error::TokenUnknown | Error::TokenSpent | Error::TokenExpired { .. } => self.failures.limit(remote, error),
            other => other,
        })
    }

    /// The applicant, and where its policies start if it asks for any.
    fn applicant(&self, body: &str) -> Result<(Applicant, Option<PolicyPosition>)> {
        let Enrol { secret, agent, csr, iat, policies } = wire::from_json("the request", body)?;
        iat.map_or(Ok(()), check_clock)?;
        let token = tokens::digest(&secret);
        match ca::requested_key(csr.as_bytes()) {
            Ok(key) => Ok((Applicant { token, agent, key }, policies.then(PolicyPosition::default))),
            // If the token is bad too, that is the error to report.
            Err(error) => self.read(|store| StoredToken::usable(store, &token, now())).and(Err(error.into())),
        }
    }

    pub(super) async fn renew(&self, request: Request) -> Result<Bytes> {
        let remote = request.remote;
        let (leaf, Renew { iat, csr, position }) = statement::read_self_signed(request.text().await?.trim())?;
        check_clock(iat)?;
        self.caller(&leaf, position).await?.map_or(Ok(()), |node| node.check_active(&self.view(), now()))?;
        let next = csr.map(|csr| ca::requested_key(csr.as_bytes())).transpose()?;
        let approve = |store: &dyn Store, view: &View| nodes::approve_renewal(store, view, &leaf, next.as_ref(), now());
        self.issue(remote, position.since, None, approve).await
    }

    /// Signs and stores the leaf that `approve` allows. A request that it refuses never reaches the writer thread.
    async fn issue(
        &self,
        remote: IpAddr,
        since: u64,
        policies: Option<&PolicyPosition>,
        approve: impl Fn(&dyn Store, &View) -> Result<Approval>,
    ) -> Result<Bytes> {
        for _ in 0..ATTEMPTS {
            let (approval, view) = self.read(|store| {
                store.atomically(|| {
                    let view = self.refresh_view(store)?;
                    Ok((approve(store, &view)?, view))
                })
            })?;
            let signed = approval.sign(view, now())?;
            match self.write(move |change| change.store_leaf(signed, remote)).await {
                Err(Error::Conflict) => {}
                stored => return self.issued(stored?, since, policies),
            }
        }
        Err(Error::Conflict)
    }

    fn issued(
        &self,
        Issue { leaf, chain, warning }: Issue,
        since: u64,
        policies: Option<&PolicyPosition>,
    ) -> Result<Bytes> {
        let current = self.current();
        let update = current.update(self, since, policies, &leaf.identity().tenant)?;
        let update = update.map(|signed| String::from_utf8_lossy(&signed).into_owned());
        Ok(wire::to_json(&Issued { region: current.view.state.name.clone(), leaf, chain, update, warning })?.into())
    }

    pub(super) async fn bundle(&self, request: Request) -> Result<Bytes> {
        let (leaf, Poll { iat, wait, position, policies, enforces }) =
            statement::read_self_signed(request.text().await?.trim())?;
        let mut changes = self.current.subscribe();
        let node = self.caller(&leaf, position).await?;
        let current = self.current();
        if let Some(Err(refusal)) = node.as_ref().map(|node| node.check_active(&current.view, now())) {
            if matches!(refusal, Error::NodeLapsed { .. }) {
                check_clock(iat)?;
            }
            // A revoked node gets the record that says so, and nothing of other regions.
            let unaware =
                matches!(refusal, Error::NodeRevoked(_)) && position.sequence < current.view.record()?.sequence;
            return if unaware { current.own_update(position.since).map(Bytes::from) } else { Err(refusal) };
        }
        if position.since > current.view.mesh.cursor().max((now() + MAX_SKEW) * 1000) {
            return Err(Error::BundleFromFuture);
        }
        if let Some(broker) = node.as_ref().filter(|node| node.identity.tenant.is_broker() && check_clock(iat).is_ok())
        {
            self.note_enforcement(broker, wait, policies.as_ref(), enforces);
        }
        let tenant = &node.as_ref().map_or(leaf.identity(), |node| &node.identity).tenant;
        let deadline = Instant::now() + Duration::from_secs(wait.min(MAX_WAIT));
        let _waiting = self.counters.long_poll();
        loop {
            let current = changes.borrow_and_update().clone();
            if let Some(update) = current.update(self, position.since, policies.as_ref(), tenant)? {
                return Ok(update);
            }
            drop(current);
            // The clock is checked only when there is no update, so a broker with a wrong clock still gets revocations.
            check_clock(iat)?;
            if wait == 0 || !matches!(timeout_at(deadline, changes.changed()).await, Ok(Ok(()))) {
                return Ok(Bytes::new());
            }
        }
    }

    /// Stores what a broker's poll says about policy. Commands such as `tenantry status` poll with the broker's key
    /// too, so a poll that says nothing changes nothing, unless it is the long poll of a node of the first release.
    fn note_enforcement(
        &self,
        broker: &NodeInfo,
        wait: u64,
        policies: Option<&PolicyPosition>,
        enforces: Option<(Enforcement, u64)>,
    ) {
        let report = match (policies, enforces) {
            (Some(_), Some(report)) => Some(report),
            (None, _) if wait > 0 => None,
            _ => return,
        };
        if report != broker.enforcement {
            let uid = broker.uid.clone();
            self.write_later(move |change| change.store.note_enforcement(&uid, report));
        }
    }

    pub(super) async fn lookup(&self, request: Request) -> Result<Bytes> {
        let (leaf, Lookup { iat, agent }) = statement::read_self_signed(request.text().await?.trim())?;
        check_clock(iat)?;
        let node = self.enrolled(&leaf)?;
        node.check_active(&self.view(), now())?;
        let leaves = self.read(|store| store.leaves(&node.identity.tenant, &agent, now()))?;
        Ok(wire::to_json(&Found { leaves })?.into())
    }

    /// Merges a record that the region lost in a restore. It bears the region's signature, so any node may bring it.
    pub(super) async fn record(&self, request: Request) -> Result<Bytes> {
        let (leaf, Poll { .. }) = statement::read_self_signed(request.statement()?)?;
        // An unknown sender may be a node whose CA the restore lost, so it is heard too, but with the small size limit.
        let signed = match self.known(&leaf) {
            Ok(_) => request.upload(Record::LIMIT).await?,
            Err(_) => request.text().await?,
        };
        let view = self.view();
        let record = Record::verify(signed.trim(), &view.state.name, view.fingerprint())?;
        if !self.read(|store| store.is_merged(record.sequence))? {
            self.write(move |change| change.merge_lost_record(&record)).await?;
        }
        Ok(Bytes::from_static(b"{}"))
    }

    fn enrolled(&self, leaf: &Leaf) -> Result<NodeInfo> {
        self.read(|store| nodes::signer_of(store, &self.view(), leaf))
    }

    /// The signer's enrolment. It is `None` if a restore lost the enrolment and the signer's certificate is still
    /// valid. Such a node may fetch the bundle, so that it misses no revocation, but may not renew.
    fn known(&self, leaf: &Leaf) -> Result<Option<NodeInfo>> {
        match self.enrolled(leaf) {
            Err(error @ Error::KeyUnknown { .. }) => match self.current().verify(leaf) {
                Ok(()) => Ok(None),
                Err(revoked) if revoked.kind() == ErrorKind::Revoked => Err(revoked),
                Err(_) => Err(error),
            },
            outcome => outcome.map(Some),
        }
    }

    /// Like [`known`](Self::known), and notes which record the caller has.
    async fn caller(&self, leaf: &Leaf, Position { sequence, .. }: Position) -> Result<Option<NodeInfo>> {
        // A refresh that follows `tenantry revoke` must see the revocation, which another process wrote.
        self.catch_up()?;
        let view = self.view();
        let merged = || self.read(|store| store.is_merged(sequence));
        if sequence != 0 && sequence != view.record()?.sequence && !merged()? {
            return Err(Error::RecordUnknown { region: view.state.name.clone(), sequence });
        }
        if view.state.recovery.is_some() {
            sleep_until(self.started + COLLECT_RECORDS).await;
        }
        let Some(node) = self.known(leaf)? else { return Ok(None) };
        let uid = node.uid.clone();
        if sequence != 0 && node.revoked.is_none() && view.state.recovery.is_some() {
            let uid = uid.clone();
            self.write(move |change| change.note_node_is_current(uid)).await?;
        }
        if node.identity.tenant.is_broker() && node.fetched < view.state.last_revocation.min(sequence) {
            // The reply does not wait for this write, so a broker still gets its bundle when the disk is full.
            self.write_later(move |change| change.store.note_fetched(&uid, sequence));
        }
        Ok(Some(node))
    }
}
