//! The public keys of groups between services. A region sends its own to its globals, and a global sends all that it
//! holds to its peers and regions, for the tenants that each edge carries.
//!
//! A service stores what is signed, and judges the signer's key and scope only when a sender asks. So a change of scope
//! counts at once, and nothing has to be fetched again.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tenantry_core::group_key::PublishedKey;
use tenantry_core::{Fingerprint, TenantSet, statement};
use tenantry_node::audit::{Event, Kind};

use crate::error::{Error, Result};
use crate::store::{Publications, Store};
use crate::view::Change;

/// The most publications in one request or reply.
const PAGE: u32 = 256;

/// Signed publications for a neighbour, with a cursor of the global.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct KeyPage {
    pub(crate) cursor: u64,
    pub(crate) signed: Vec<Arc<str>>,
}

impl KeyPage {
    /// The next publications after the cursor `since` that are for `tenants`, and by `author` if one is given.
    pub(crate) fn read(
        store: &dyn Store,
        since: u64,
        author: Option<Fingerprint>,
        tenants: &TenantSet,
    ) -> Result<Self> {
        store.atomically(|| {
            let mut page =
                Self { cursor: if since > store.publication_cursor()? { 0 } else { since }, signed: Vec::new() };
            while page.signed.is_empty() {
                let mut found = store.publications(Publications::After { since: page.cursor, limit: PAGE })?;
                let Some(last) = found.last() else { break };
                page.cursor = last.changed;
                found.retain(|it| {
                    author.is_none_or(|key| key == it.author) && tenants.contains(it.claims.group.tenant.as_str())
                });
                page.signed = found.into_iter().map(|it| it.signed).collect();
            }
            Ok(page)
        })
    }
}

/// Reads a publication, which `author` must have signed if one is given.
fn read(signed: &str, author: Option<Fingerprint>) -> Result<(Fingerprint, PublishedKey)> {
    let (key, claims) = statement::read_key_signed::<PublishedKey>(signed)?;
    // The store's integers are signed, and an author must have room to go on counting.
    if author.is_some_and(|author| author != key) || claims.sequence > i64::MAX.cast_unsigned() / 2 {
        return Err(Error::GroupKeyForged { key });
    }
    Ok((key, claims))
}

impl Change<'_> {
    /// Takes each publication for `tenants` that is newer than the one held. A bad one is skipped alone.
    pub(crate) fn merge_group_keys(
        &mut self,
        signed: &[Arc<str>],
        author: Option<Fingerprint>,
        tenants: &TenantSet,
    ) -> Result<()> {
        let (before, mut refusal) = (self.store.publication_cursor()?, None);
        for signed in signed.iter().take(PAGE as usize) {
            match read(signed, author) {
                Ok((key, claims)) if tenants.contains(claims.group.tenant.as_str()) => {
                    self.merge_group_key(key, claims, signed)?
                }
                Ok(_) => {}
                Err(error) => refusal = Some(error),
            }
        }
        if let Some(refusal) = refusal {
            self.audit(Event::new(Kind::Refused).action("merge").reason(format!("ignored a group's key: {refusal}")));
        }
        if self.store.publication_cursor()? == before { Ok(()) } else { self.announce_publications() }
    }

    fn merge_group_key(&mut self, author: Fingerprint, claims: PublishedKey, signed: &Arc<str>) -> Result<()> {
        let held = self.store.publications(Publications::One(author, &claims.group))?.pop().map(|it| it.claims);
        if held.as_ref().is_some_and(|held| held.sequence >= claims.sequence) {
            return Ok(());
        }
        if author == self.view.fingerprint() {
            // The region signed this and lost it in a restore. It says again what it has now, so that other regions stop
            // sealing to a key that it could neither hand out nor replace.
            return self.publish_group_key(&claims.group, held.and_then(|held| held.key), claims.sequence);
        }
        self.hold_publication(author, claims, signed.clone())
    }
}
