//! The routes that a region serves to its nodes.

use std::net::IpAddr;
use std::time::Duration;

use hyper::body::Bytes;
use tenantry_core::bundle::PolicyRecord;
use tenantry_core::record::Record;
use tenantry_core::statement::{self, Claims};
use tenantry_core::{ErrorKind, Leaf, ca};
use tenantry_node::now;
use tenantry_node::wire::{
    self, Enforcement, Enrol, Found, Issued, Lookup, LostPolicies, MAX_WAIT, PolicyPosition, Poll, Position, Renew,
};
use tokio::time::{Instant, sleep_until, timeout_at};
use zeroize::Zeroizing;

use super::http::{MAX_SKEW, Request, check_clock};
use super::updates::Asker;
use super::{Service, waiting_if};
use crate::error::{Error, Result};
use crate::nodes::{self, Applicant, Approval, Issue, NodeInfo, SignedLeaf};
use crate::store::Store;
use crate::tokens::{self, StoredToken};
use crate::view::{Change, Effects, View};

/// For this long after it starts, a restored region takes records from nodes and does not count their reports. Every
/// running node retries within this time, so revoked nodes cannot make the region resume by reporting first.
pub(super) const COLLECT_RECORDS: Duration = Duration::from_secs(3);

/// How often a request is decided again when the region changes under it.
const ATTEMPTS: usize = 8;

impl Service {
    pub(super) async fn enrol(&self, request: Request) -> Result<Bytes> {
        let remote = request.remote;
        let applicant = request.text().await.and_then(|body| self.applicant(&body));
        let (mut applicant, policies, jwt) = applicant.map_err(|error| self.failures.limit(remote, error))?;
        if let Some(jwt) = jwt {
            applicant.attested = Some(self.attest(&applicant.token, &jwt).await?);
        }
        let approve = |store: &dyn Store, view: &View| nodes::approve_enrolment(store, view, &applicant, now());
        let issued = self.issue(remote, Position::default(), policies.as_ref(), approve).await;
        issued.map_err(|error| match error {
            Error::TokenUnknown | Error::TokenSpent | Error::TokenExpired { .. } => self.failures.limit(remote, error),
            other => other,
        })
    }

    /// The applicant, where its policies start if it asks for any, and its JWT.
    fn applicant(&self, body: &str) -> Result<(Applicant, Option<PolicyPosition>, Option<Zeroizing<String>>)> {
        let Enrol { secret, agent, csr, iat, policies, jwt } = wire::from_json("the request", body)?;
        iat.map_or(Ok(()), check_clock)?;
        let token = tokens::digest(&secret);
        match ca::requested_key(csr.as_bytes()) {
            Ok(key) => {
                Ok((Applicant { token, agent, key, attested: None }, policies.then(PolicyPosition::default), jwt))
            }
            // If the token is bad too, that is the error to report.
            Err(error) => self.read(|store| StoredToken::usable(store, &token, now())).and(Err(error.into())),
        }
    }

    pub(super) async fn renew(&self, request: Request) -> Result<Bytes> {
        let remote = request.remote;
        let (leaf, Renew { iat, csr, jwt, position }) = statement::read_self_signed(request.text().await?.trim())?;
        check_clock(iat)?;
        let node = self.caller(&leaf, position).await?;
        node.as_ref().map_or(Ok(()), |node| node.check_active(&self.view(), now()))?;
        let attested = match (node.filter(|node| node.subject.is_some()), jwt) {
            (Some(node), Some(jwt)) => Some(self.attest(&node.token, &jwt).await?),
            _ => None,
        };
        let next = csr.map(|csr| ca::requested_key(csr.as_bytes())).transpose()?;
        let approve = |store: &dyn Store, view: &View| {
            nodes::approve_renewal(store, view, &leaf, next.as_ref(), attested.as_ref(), now())
        };
        self.issue(remote, position, None, approve).await
    }

    /// Signs and stores the leaf that `approve` allows. A request that it refuses never reaches the writer thread.
    async fn issue(
        &self,
        remote: IpAddr,
        position: Position,
        policies: Option<&PolicyPosition>,
        approve: impl Fn(&dyn Store, &View) -> Result<Approval>,
    ) -> Result<Bytes> {
        for _ in 0..ATTEMPTS {
            let (approval, view) = self.read_current(|store, view| Ok((approve(store, view)?, view.clone())))?;
            let signed = waiting_if(view.state.custody.is_token(), || approval.sign(view, now()))?;
            let tenant = signed.tenant().clone();
            match self.store_leaf(signed, remote).await {
                Err(Error::Conflict | Error::StoreMoved) => {}
                stored => return self.issued(stored?, Asker::new(&tenant, position, policies)),
            }
        }
        Err(Error::Conflict)
    }

    /// SQLite has one writer, which commits many leaves with one sync. With PostgreSQL each has its own transaction.
    async fn store_leaf(&self, signed: SignedLeaf, remote: IpAddr) -> Result<Issue> {
        if !self.authority.stores.is_shared() || signed.changes_groups() {
            return self.write(move |change| change.store_leaf(signed, remote)).await;
        }
        let (effects, view) = (Effects::default(), self.view());
        let work = |change: &mut Change<'_>| change.store_leaf(signed, remote);
        let issue = self.read(|store| store.issue(|| Change::run(store, &view, &effects, work)))?;
        effects.take_events().into_iter().for_each(|event| self.record_event(event));
        Ok(issue)
    }

    fn issued(&self, Issue { leaf, chain, warning }: Issue, asker: Asker) -> Result<Bytes> {
        let current = self.current();
        let update = current.update(self, asker)?;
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
        let (mut is_last, mut has_waited) = (wait == 0, false);
        loop {
            let current = changes.borrow_and_update().clone();
            let asker = Asker { is_last, ..Asker::new(tenant, position, policies.as_ref()) };
            if let Some(update) = current.update(self, asker)? {
                return Ok(update);
            }
            drop(current);
            // The clock is checked only when there is no update, so a broker with a wrong clock still gets revocations.
            if !has_waited {
                check_clock(iat)?;
            }
            if is_last {
                return Ok(Bytes::new());
            }
            is_last = !matches!(timeout_at(deadline, changes.changed()).await, Ok(Ok(())));
            has_waited = true;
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
        node.check_present(&self.view(), now())?;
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

    /// Merges policies that the region lost in a restore. They bear its signature, so any node may bring them.
    pub(super) async fn policies(&self, request: Request) -> Result<Bytes> {
        let (leaf, Poll { .. }) = statement::read_self_signed(request.statement()?)?;
        let body = match self.known(&leaf) {
            Ok(_) => request.upload(2 * PolicyRecord::LIMIT).await?,
            Err(_) => request.text().await?,
        };
        let (LostPolicies { checkpoint, signed }, view) = (wire::from_json("the request", body)?, self.view());
        // Only what is newer than the store's, and really the region's, is worth the time of the thread that writes.
        let mut lost = Vec::new();
        for policy in signed {
            let PolicyRecord { tenant, sequence, .. } = PolicyRecord::from_stored(&policy)?;
            if self.read(|store| store.policy(view.fingerprint(), &tenant))?.is_none_or(|held| held.sequence < sequence)
            {
                statement::verify_pinned::<PolicyRecord>(&policy, view.fingerprint())?;
                lost.push(policy);
            }
            tokio::task::yield_now().await;
        }
        if !lost.is_empty() || checkpoint.is_some() && view.state.recovery.is_some() {
            self.write(move |change| change.merge_lost_policies(&lost, checkpoint.as_deref())).await?;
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
    async fn caller(&self, leaf: &Leaf, position: Position) -> Result<Option<NodeInfo>> {
        let Position { sequence, policy_cursor, handed_back, .. } = position;
        // A refresh that follows `tenantry revoke` must see the revocation, which another process wrote.
        self.catch_up()?;
        let view = self.view();
        let merged = || self.read(|store| store.is_merged(sequence));
        if sequence != 0 && sequence != view.record()?.sequence && !merged()? {
            return Err(Error::RecordUnknown { region: view.state.name.clone(), sequence });
        }
        let is_lost = |cursor| cursor > view.policies.cursor || view.state.has_lost_policies_of(cursor);
        if !handed_back && policy_cursor.is_some_and(is_lost) {
            return Err(Error::PoliciesUnknown);
        }
        if view.state.recovery.is_some() {
            sleep_until(self.started + COLLECT_RECORDS).await;
        }
        let Some(node) = self.known(leaf)? else { return Ok(None) };
        let uid = node.uid.clone();
        if sequence != 0 && node.revoked.is_none() && view.state.recovery.is_some() {
            let uid = uid.clone();
            self.write(move |change| {
                policy_cursor.map_or(Ok(()), |_| change.note_checkpoint(0))?;
                change.note_node_is_current(uid)
            })
            .await?;
        }
        if node.identity.tenant.is_broker() && node.fetched < view.state.last_revocation.min(sequence) {
            // The reply does not wait for this write, so a broker still gets its bundle when the disk is full.
            self.write_later(move |change| change.store.note_fetched(&uid, sequence));
        }
        Ok(Some(node))
    }
}
