//! What a region tells a node about its bundle.

use std::collections::HashMap;
use std::sync::{Mutex, OnceLock};

use hyper::body::Bytes;
use tenantry_core::bundle::Update;
use tenantry_core::record::RecordChanges;
use tenantry_core::{Bundle, Leaf, Region, Tenant, TenantSet, statement};
use tenantry_node::now;
use tenantry_node::wire::{PolicyPosition, Position};

use super::{Current, Service, lock, waiting_if};
use crate::error::Result;
use crate::policy::{partners, update_for_node};
use crate::store::Store;
use crate::view::View;

/// The most bytes of signed updates that are kept for one revision.
const CACHE: usize = 128 << 20;
/// Among more regions than this, only the records above `LARGE_RECORD` bytes are worth a look for patches.
const FEW_REGIONS: usize = 8;
const LARGE_RECORD: usize = 8 << 10;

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

/// All that an update depends on.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Asker {
    /// The cursor of the node's bundle.
    pub(super) since: u64,
    /// The one tenant that it hears about, unless it hears about all.
    pub(super) only: Option<Tenant>,
    /// Its tenant policies, if it asks for them.
    pub(super) policies: Option<PolicyPosition>,
    /// Whether it takes a record as changes.
    pub(super) patches: bool,
    /// Whether its poll ends now. Another tenant's change wakes no agent, but the agent then hears the new checkpoint.
    pub(super) is_last: bool,
}

impl Asker {
    pub(super) fn new(tenant: &Tenant, position: Position, policies: Option<&PolicyPosition>) -> Self {
        let Position { since, patches, .. } = position;
        Self { since, only: Some(tenant.clone()), policies: policies.cloned(), patches, is_last: false }
    }
}

/// Replaces each record in `update` by its changes, where the store has them all.
fn patch(store: &dyn Store, update: &mut Update, view: &View) -> Result<()> {
    let least = if update.regions.len() > FEW_REGIONS { LARGE_RECORD } else { 0 };
    for entry in &mut update.regions {
        let Some(signed) = entry.record.as_ref().filter(|signed| signed.len() > least) else { continue };
        let newest = view.mesh.regions().get(&entry.region).and_then(|it| it.record.as_ref()).map(|it| it.sequence);
        let patches = store.patches(&entry.region, update.since, view.mesh.cursor())?;
        let is_unbroken = patches.windows(2).all(|pair| pair[0].sequence() == pair[1].base);
        if is_unbroken && patches.last().is_some_and(|last| Some(last.sequence()) == newest) {
            (entry.changes, entry.record) = (Some(RecordChanges::new(patches, signed)), None);
        }
    }
    Ok(())
}

impl Current {
    /// The signed update for a node, or `None` if it is up to date.
    pub(super) fn update(&self, service: &Service, asker: Asker) -> Result<Option<Bytes>> {
        let Asker { since, only, policies, patches, is_last } = asker;
        let View { state, mesh, key, policies: head, .. } = &*self.view;
        let only =
            only.as_ref().filter(|it| !it.is_broker() && !state.settings.full_bundle_tenants.contains(it.as_str()));
        let may_lack = |it: &&PolicyPosition| {
            it.incomplete || head.cursor > it.since || head.cursor > 0 && it.only.as_ref() != only
        };
        let policies = policies.as_ref().filter(may_lack);
        if since >= mesh.cursor() && policies.is_none() {
            return Ok(None);
        }
        let since = if since < state.restore_cursor { 0 } else { since };
        let position = Asker {
            since,
            only: only.filter(|_| mesh.regions().len() > 1 || policies.is_some()).cloned(),
            policies: policies.cloned(),
            patches: patches && since > 0,
            is_last: is_last && policies.is_some(),
        };
        // Whoever holds the lock may be waiting for a database on the network.
        let wait = |_| waiting_if(service.authority.stores.is_shared(), || lock(&self.updates.signed));
        let mut cache = self.updates.signed.try_lock().unwrap_or_else(wait);
        if let Some(signed) = cache.by_position.get(&position) {
            return Ok(signed.clone());
        }
        let policies =
            policies.map(|it| service.read(|store| update_for_node(store, it, only, is_last))).transpose()?.flatten();
        let partners = match only.filter(|_| mesh.regions().len() > 1 && head.cursor > 0) {
            Some(tenant) => service.read(|store| partners(store, tenant))?,
            None => TenantSet::NONE,
        };
        let regions = mesh.update_with_partners(since, position.only.as_ref(), &partners, policies.is_some());
        let mut update = Update { cursor: mesh.cursor().max(since), policies, ..regions };
        self.warn_of_left_out(&update, position.only.as_ref());
        if position.patches && !update.regions.is_empty() {
            service.read(|store| patch(store, &mut update, &self.view))?;
        }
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
    pub(super) fn own_update(&self, since: u64) -> Result<String> {
        let update = Update { since, ..self.view.mesh.update_of(&self.view.state.name) };
        Ok(statement::sign_with_key(&update, &self.view.key)?)
    }

    /// Verifies a leaf against this region's own CAs and revocations.
    pub(super) fn verify(&self, leaf: &Leaf) -> Result<()> {
        let empty = Bundle::new(self.view.state.name.clone(), self.view.fingerprint());
        let own = self.updates.own.get_or_init(|| Ok(empty.apply(&self.own_update(0)?, 0)?.0));
        own.as_ref().map_err(Clone::clone)?.verify_leaf(leaf.clone(), now())?;
        Ok(())
    }
}
