//! The operations on the keys of groups.

use std::sync::Arc;

use tenantry_core::group_key::{PublishedKey, TenantGroup};
use tenantry_core::{Fingerprint, Tenant};
use zeroize::Zeroizing;

use crate::error::Result;

/// One of a region's private keys for a group, present or past.
pub(crate) struct StoredGroupKey {
    /// That of its public half.
    pub(crate) fingerprint: Fingerprint,
    pub(crate) group: TenantGroup,
    /// The seed, encrypted unless the service keeps its keys in the clear.
    pub(crate) seed: Zeroizing<Vec<u8>>,
    /// Which of the seed's keys it is.
    pub(crate) number: u64,
}

/// The newest statement that one region key has signed about one group.
pub(crate) struct Publication {
    pub(crate) author: Fingerprint,
    /// The cursor at which it was stored here.
    pub(crate) changed: u64,
    pub(crate) claims: PublishedKey,
    pub(crate) signed: Arc<str>,
}

/// Which publications to read.
#[derive(Clone, Copy)]
pub(crate) enum Publications<'a> {
    One(Fingerprint, &'a TenantGroup),
    OfGroup(&'a TenantGroup),
    OfTenant(Fingerprint, &'a Tenant),
    SignedBy(Fingerprint),
    /// The first `limit` that changed after the cursor `since`, oldest first.
    After {
        since: u64,
        limit: u32,
    },
}

/// A region's private keys for groups, and the public halves of every region that it has heard from.
pub(crate) trait GroupKeyStore {
    /// The private key whose public half has this fingerprint.
    fn group_key(&self, fingerprint: Fingerprint) -> Result<Option<StoredGroupKey>>;

    fn group_keys(&self) -> Result<Vec<StoredGroupKey>>;

    /// Stores a private key, or its seed under another encryption.
    fn save_group_key(&self, key: &StoredGroupKey) -> Result<()>;

    fn delete_group_keys(&self, tenant: &Tenant) -> Result<()>;

    fn publications(&self, which: Publications<'_>) -> Result<Vec<Publication>>;

    /// The cursor of the newest publication, or 0.
    fn publication_cursor(&self) -> Result<u64>;

    /// Replaces what the same author said about the same group.
    fn save_publication(&self, publication: &Publication) -> Result<()>;
}
