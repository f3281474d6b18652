//! A thread for each global that this service joined. It pushes what changed here, and long-polls for the rest.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use tenantry_core::mesh::Batch;
use tenantry_core::{Fingerprint, TenantSet};
use tenantry_node::client::Client;
use tenantry_node::wire::MAX_WAIT;
use tenantry_node::{Backoff, now};

use super::region::COLLECT_RECORDS;
use super::{Service, spawn};
use crate::Role;
use crate::error::Result;
use crate::federation::{Answer, Offer};
use crate::group_keys::KeyPage;
use crate::policy::{PolicyOffer, PolicyPage, Sender};
use crate::status::Contact;
use crate::view::{Link, View};

const TICK: Duration = Duration::from_millis(50);

/// Keeps one thread running for each link, until the service stops.
pub(super) fn supervise(service: &Arc<Service>) {
    let mut threads = HashMap::<Fingerprint, JoinHandle<()>>::new();
    while !service.is_stopped() {
        threads.retain(|_, thread| !thread.is_finished());
        for link in &service.view().state.links {
            if !threads.contains_key(&link.endpoint.key) {
                let (service, link, key) = (service.clone(), link.clone(), link.endpoint.key);
                let started = spawn("tenantry-link", move || follow(&service, &link));
                threads.extend(started.inspect_err(|error| tracing::error!("{error}")).map(|thread| (key, thread)));
            }
        }
        thread::sleep(TICK);
    }
    threads.into_values().for_each(|thread| drop(thread.join()));
}

/// Follows `link` until it changes.
fn follow(service: &Arc<Service>, link: &Link) {
    let (mut backoff, mut session, mut reported) = (Backoff::default(), None, None);
    while !service.is_stopped() && service.view().state.links.contains(link) {
        if !backoff.is_over() {
            thread::sleep(TICK);
            continue;
        }
        // A failure ends the session, so the next one sends and fetches everything, whatever either end has lost.
        let outcome = session.take().map_or_else(|| Session::new(service, link), Ok).and_then(|mut current| {
            current.exchange(service, link)?;
            session = Some(current);
            Ok(())
        });
        let outcome = outcome.map_err(tenantry_core::Error::from);
        backoff.note(&outcome);
        let state = Some(outcome.as_ref().err().map(|error| error.kind()));
        if reported != state && !service.is_stopped() {
            reported = state;
            report(service, link, outcome);
        }
    }
}

fn report(service: &Service, link: &Link, outcome: tenantry_core::Result<()>) {
    match &outcome {
        Ok(()) => tracing::info!("in touch with global '{}'", link.name),
        Err(error) => tracing::warn!("out of touch with global '{}', so its last records serve: {error}", link.name),
    }
    let (global, contact) =
        (link.endpoint.key, Contact { since: now(), error: outcome.err().map(|it| it.to_string()) });
    service.write_later(move |change| change.store.set_contact(global, Some(&contact)));
}

struct Session {
    client: Client,
    /// During a long poll, the revision that it started from; otherwise 0. A newer revision interrupts the poll.
    waiting_on: Arc<AtomicU64>,
    /// The global's cursor.
    since: u64,
    /// Our cursor, as far as the global has acknowledged; for a region, the sequence of its record.
    pushed: u64,
    /// The keys whose records the global lacks, and has asked for.
    wanted: BTreeSet<Fingerprint>,
    /// The revision that the global has heard about.
    told: u64,
    policies: PolicyCursors,
    group_keys: KeyCursors,
}

/// How far the public keys of groups have travelled each way in a session.
#[derive(Default)]
struct KeyCursors {
    /// Our cursor, as far as the global has acknowledged.
    pushed: u64,
    /// The global's cursor, once it has answered and shown that it relays them.
    since: Option<u64>,
}

impl KeyCursors {
    /// The next offer, and where it leaves `pushed`. A region offers only its own keys.
    fn offer(&self, service: &Service, view: &View, link: &Link) -> Result<(KeyPage, u64)> {
        let Some(since) = self.since else { return Ok((KeyPage::default(), 0)) };
        let page = service.read(|store| match view.grants().map(|own| own.peers.get(&link.name)) {
            Ok(Some(edge)) => KeyPage::read(store, self.pushed, None, &edge.tenants),
            Ok(None) => Ok(KeyPage::default()),
            Err(_) => KeyPage::read(store, self.pushed, Some(view.fingerprint()), &link.tenants),
        })?;
        Ok((KeyPage { cursor: since, signed: page.signed }, page.cursor))
    }
}

/// How far policies have travelled each way in a session.
#[derive(Default)]
struct PolicyCursors {
    /// Whether the global relays policies, once it has answered.
    relayed: Option<bool>,
    /// Our cursor, as far as the global has acknowledged.
    pushed: u64,
    /// The global's cursor.
    since: u64,
    /// What was asked for and accepted up to `since`. When that changes, everything is fetched again.
    wanted: (Vec<Fingerprint>, Option<TenantSet>),
}

impl PolicyCursors {
    /// The next offer, and where it leaves `pushed`.
    fn offer(&mut self, service: &Service, view: &View, link: &Link) -> Result<(PolicyOffer, u64)> {
        let wanted = (view.wanted_authors(), view.followed_scope().cloned());
        if wanted != self.wanted {
            (self.since, self.wanted) = (0, wanted);
        }
        let page = service.read(|store| match view.grants().map(|own| own.peers.get(&link.name)) {
            _ if self.relayed != Some(true) => Ok(PolicyPage::default()),
            Ok(Some(edge)) => PolicyPage::for_peer(store, self.pushed, link.endpoint.key, &edge.tenants),
            Ok(None) => Ok(PolicyPage::default()),
            Err(_) => PolicyPage::of_region(store, self.pushed, view.fingerprint()),
        })?;
        Ok((PolicyOffer { since: self.since, authors: self.wanted.0.clone(), signed: page.signed }, page.cursor))
    }

    fn note_answer(&mut self, view: &View, link: &Link, page: Option<&PolicyPage>, pushed: u64) {
        if page.is_none() && self.relayed.is_none() && view.policies.cursor > 0 {
            tracing::warn!("global '{}' is too old to relay tenant policies; upgrade it", link.name);
        }
        (self.relayed, self.since, self.pushed) = (Some(page.is_some()), page.map_or(0, |page| page.cursor), pushed);
    }
}

impl Session {
    fn new(service: &Arc<Service>, link: &Link) -> Result<Self> {
        let (waiting_on, endpoints) = (Arc::new(AtomicU64::new(0)), service.view().endpoints_of(link));
        let (service, revision) = (service.clone(), waiting_on.clone());
        let interrupt = move || service.is_stopped() || ![0, service.view().revision].contains(&revision.load(SeqCst));
        let client = Client::interruptible(endpoints, Arc::new(interrupt))?;
        Ok(Self {
            client,
            waiting_on,
            since: 0,
            pushed: 0,
            wanted: BTreeSet::new(),
            told: 0,
            policies: PolicyCursors::default(),
            group_keys: KeyCursors::default(),
        })
    }

    /// What the global lacks, and where that leaves `pushed`.
    fn outgoing(&self, view: &View, link: &Link) -> (Batch, u64) {
        if view.state.role == Role::Global {
            return (view.mesh.gossip(link.endpoint.key, self.pushed, &self.wanted), view.mesh.cursor());
        }
        // A region sends nothing until the global has answered once. After a restore, the global holds a record with
        // revocations that the region lost, and a newer record from the region would replace it.
        let own = view.mesh.regions().get(&view.state.name).and_then(|own| own.record.as_ref());
        match own.filter(|own| self.since > 0 && (own.sequence != self.pushed || !self.wanted.is_empty())) {
            Some(own) => (Batch { globals: Vec::new(), regions: vec![own.signed.clone()] }, own.sequence),
            None => (Batch::default(), self.pushed),
        }
    }

    fn exchange(&mut self, service: &Service, link: &Link) -> Result<()> {
        let view = service.view();
        let (records, pushed) = self.outgoing(&view, link);
        let (policies, pushed_policies) = self.policies.offer(service, &view, link)?;
        let (group_keys, pushed_keys) = self.group_keys.offer(service, &view, link)?;
        // Only a request that carries no changes is a long poll, because a long poll can be interrupted at any time.
        let is_empty = records.is_empty() && policies.signed.is_empty() && group_keys.signed.is_empty();
        let is_recovering = view.state.recovery.is_some();
        let wait = if is_empty && self.told == view.revision && !is_recovering { MAX_WAIT } else { 0 };
        let misses = view.mesh.misses(&view.state.viewpoint(view.fingerprint()));
        let offer = Offer {
            since: self.since,
            wait,
            misses,
            records,
            certificate: view.certificate(),
            leave: link.leaving,
            policies: Some(policies),
            group_keys: Some(group_keys),
        };
        self.waiting_on.store(if wait > 0 { view.revision } else { 0 }, SeqCst);
        let answer = match view.sync(&self.client, &offer) {
            Err(_) if wait > 0 && service.view().revision != view.revision => return Ok(()),
            answer => answer?,
        };
        let link = link.clone();
        let Answer::Records { cursor, misses, records, policies, group_keys } = answer else {
            if !link.leaving {
                tracing::warn!("global '{}' has withdrawn this service; it takes a new invitation to join", link.name);
            }
            return service.write_blocking(move |change| change.remove_link(&link));
        };
        // If one end keeps asking for a record and then refusing it, the pause below prevents a busy loop.
        let stuck = !misses.is_empty() && misses == self.wanted && !offer.records.is_empty();
        let news = !records.is_empty();
        self.policies.note_answer(&view, &link, policies.as_ref(), pushed_policies);
        let relays_policies = policies.is_some();
        let policies = policies.map(|page| page.signed).unwrap_or_default();
        // A restored region waits for the last page of its policies, and for nodes that have a newer record than the global.
        let has_all = is_recovering && policies.is_empty() && service.started.elapsed() >= COLLECT_RECORDS;
        self.group_keys = KeyCursors { pushed: pushed_keys, since: group_keys.as_ref().map(|page| page.cursor) };
        let group_keys = group_keys.map(|page| page.signed).unwrap_or_default();
        if news || !policies.is_empty() || !group_keys.is_empty() || has_all {
            service.write_blocking(move |change| {
                change.merge(&records, link.endpoint.key)?;
                change.merge_policies(&policies, Sender::Global(link.endpoint.key))?;
                change.merge_group_keys(&group_keys, None, &TenantSet::All)?;
                if has_all && relays_policies {
                    change.note_checkpoint(0)?;
                }
                if has_all { change.resume_unless_awaiting(&format!("global {}", link.name), false) } else { Ok(()) }
            })?;
        }
        if stuck || is_recovering || (news && service.view().revision == view.revision) {
            thread::sleep(2 * TICK);
        }
        (self.since, self.pushed, self.wanted, self.told) = (cursor, pushed, misses, view.revision);
        Ok(())
    }
}
