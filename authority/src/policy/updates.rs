//! What a region tells a node about policies.

use tenantry_core::bundle::{PolicyRecord, PolicyUpdate};
use tenantry_core::{Tenant, TenantSet};
use tenantry_node::wire::PolicyPosition;

use super::page;
use crate::error::Result;
use crate::store::{Policies, Store};

/// An agent whose tenant has this many partners is told of every region, which is cheaper than choosing among them.
const MAX_PARTNERS: u32 = 256;

/// The tenants on the other side of a tenant's shares.
pub(crate) fn partners(store: &dyn Store, tenant: &Tenant) -> Result<TenantSet> {
    let partners = store.partners(tenant, MAX_PARTNERS)?;
    let named = partners.iter().map(|partner| partner.tenant().cloned()).collect::<Option<_>>();
    Ok(named.filter(|_| partners.len() < MAX_PARTNERS as usize).map_or(TenantSet::All, TenantSet::Only))
}

/// The next changes for a node at `position`, if it lacks any.
///
/// An agent of the tenant `only` gets that tenant's policies and the `*` ones, and of others only the shares that they
/// give it. With no such tenant the node gets every policy.
///
/// With `even_if_empty`, a node that lacks no policy is still brought up to the region's cursor and checkpoint.
pub(crate) fn update_for_node(
    store: &dyn Store,
    position: &PolicyPosition,
    only: Option<&Tenant>,
    even_if_empty: bool,
) -> Result<Option<PolicyUpdate>> {
    store.atomically(|| {
        let head = store.policy_head()?;
        let starts_over = position.only.as_ref() != only;
        let since = if starts_over { 0 } else { position.since };
        let (policies, more) = page(store, only.map_or(Policies::All, Policies::Concerning), since, |_| true)?;
        let is_news = !policies.is_empty() || since < head.follows_since || (starts_over && head.cursor > 0);
        let is_news = is_news || even_if_empty && since < head.cursor;
        // After a restore a node may be ahead of its region, and then keeps what it has.
        if !(is_news || position.incomplete) || head.cursor < position.since {
            return Ok(None);
        }

        let cursor = policies.last().filter(|_| more).map_or(head.cursor, |last| last.changed);
        let (head, follows, checkpoint, only) = (head.cursor, head.follows, head.checkpoint, only.cloned());
        let mut update = PolicyUpdate { since, cursor, head, follows, only, checkpoint, ..PolicyUpdate::default() };
        for policy in policies {
            match update.only.as_ref().filter(|guest| policy.tenant.tenant().is_some_and(|owner| owner != *guest)) {
                None => update.signed.push(policy.signed),
                Some(guest) => {
                    let record = policy.record()?;
                    let (sequence, policy) = (record.sequence, record.rules().map(|rules| rules.extract_for(guest)));
                    update.extracts.push(PolicyRecord {
                        sequence,
                        policy,
                        ..PolicyRecord::new(record.region, record.tenant)
                    });
                }
            }
        }
        Ok(Some(update))
    })
}
