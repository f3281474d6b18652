//! A region's record: its signed list of CAs and revocations.

mod patch;
mod tokens;

use std::collections::BTreeMap;

pub use patch::{Patch, RecordChanges};
use serde::{Deserialize, Serialize};
pub use tokens::{MAX_VOIDED_TOKENS, VoidedTokens};

use crate::cert::CaCertificate;
use crate::foreign::ForeignCas;
use crate::statement::{self, Claims};
use crate::{ErrorKind, Fingerprint, KeySigner, Leaf, Region, Result, Tenant, Uid};

/// The most CAs in one record, which bounds the cost of verifying a leaf.
pub const MAX_CAS: usize = 64;

/// The sequence number that follows `previous`. The clock keeps it rising even after a restore from backup.
pub fn next_sequence(previous: u64, now_millis: u64) -> u64 {
    previous.saturating_add(1).max(now_millis)
}

/// The revocation of every leaf that one tenant had at some moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TenantRevocation {
    /// Leaves whose `notBefore` is at or before this time are revoked.
    pub cutoff: u64,
    /// When the entry expires. By then those leaves cannot renew, and nothing that they signed verifies.
    pub until: u64,
}

/// What a region has revoked. An entry expires once what it revokes could neither renew nor verify anyway.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Revocations {
    /// Revoked enrolments, each with the time at which its entry expires.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub nodes: BTreeMap<Uid, u64>,
    /// Revoked tenants; `_broker` stands for the region's brokers.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub tenants: BTreeMap<Tenant, TenantRevocation>,
    /// Distrusted CA keys, each with the time at which its entry expires.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub cas: BTreeMap<Fingerprint, u64>,
    /// The keys of groups that a former member holds, each with the time at which its entry expires.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub group_keys: BTreeMap<Fingerprint, u64>,
}

impl Revocations {
    /// Adds `other`'s entries, keeping the later expiry and cut-off, and drops own entries that expired before `now`.
    pub fn merge(&mut self, other: &Self, now: u64) {
        fn merge_ends<K: Ord + Clone>(into: &mut BTreeMap<K, u64>, from: &BTreeMap<K, u64>, now: u64) {
            into.retain(|_, until| *until >= now);
            for (key, &until) in from {
                into.entry(key.clone()).and_modify(|kept| *kept = until.max(*kept)).or_insert(until);
            }
        }
        merge_ends(&mut self.nodes, &other.nodes, now);
        merge_ends(&mut self.cas, &other.cas, now);
        merge_ends(&mut self.group_keys, &other.group_keys, now);
        self.tenants.retain(|_, revocation| revocation.until >= now);
        for (tenant, new) in &other.tenants {
            let kept = self.tenants.entry(tenant.clone()).or_insert(*new);
            *kept = TenantRevocation { cutoff: kept.cutoff.max(new.cutoff), until: kept.until.max(new.until) };
        }
    }

    /// Whether `leaf` is revoked, alone or with its tenant.
    pub fn bars(&self, leaf: &Leaf) -> bool {
        let with_tenant = self.tenants.get(&leaf.identity().tenant);
        self.nodes.contains_key(leaf.uid()) || with_tenant.is_some_and(|it| leaf.validity().not_before <= it.cutoff)
    }
}

/// Where a service is reached, in its own words.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Addresses {
    /// Its URLs, any of which will do.
    pub urls: Vec<String>,
    /// Whether they are TLS-terminating proxies.
    pub behind_proxy: bool,
    /// When an operator last changed them, in milliseconds, or 0.
    pub changed: u64,
}

/// A region's own statement of its CAs and revocations.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    /// The region's name.
    pub region: Region,
    /// Rises with every change; see [`next_sequence`].
    pub sequence: u64,
    /// The CAs whose leaves may still verify.
    pub cas: Vec<CaCertificate>,
    /// What the region has revoked.
    pub revoked: Revocations,
    /// The most seconds for which a message signed by one of the region's nodes verifies.
    pub max_message_age: u64,
    /// Where the region is reached. The first release and host programs give none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub addresses: Option<Addresses>,
    /// The standing tokens that were voided last. A record without this says nothing about tokens.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub voided_tokens: Option<VoidedTokens>,
    /// The CAs of other PKIs whose leaves connect as agents of a tenant.
    #[serde(default, skip_serializing_if = "ForeignCas::is_empty")]
    pub foreign_cas: ForeignCas,
}

impl Claims for Record {
    const TYP: &'static str = "tenantry-record";
    const LIMIT: usize = 4 << 20;
}

impl Record {
    /// A record of CAs and revocations alone.
    pub fn new(region: Region, sequence: u64, cas: Vec<CaCertificate>, revoked: Revocations, max_age: u64) -> Self {
        let (addresses, voided_tokens, foreign_cas) = Default::default();
        Self { region, sequence, cas, revoked, max_message_age: max_age, addresses, voided_tokens, foreign_cas }
    }

    /// Signs the record with the region key.
    pub fn sign(&self, region_key: &dyn KeySigner) -> Result<String> {
        self.check_limits()?;
        statement::sign_with_key(&patch::Ordered::of(self)?, region_key)
    }

    /// Reads a record of `region` that the key with fingerprint `pin` signed.
    pub fn verify(compact: &str, region: &Region, pin: Fingerprint) -> Result<Self> {
        let record: Self = statement::verify_pinned(compact, pin)?;
        if record.region != *region {
            let message = format!("the record is that of region '{}', not '{region}'", record.region);
            return Err(ErrorKind::Untrusted.because(message));
        }
        record.check_limits()?;
        Ok(record)
    }

    /// Reads a record that the key in its own header signed. The caller must still check that it trusts that key.
    pub(crate) fn read(compact: &str) -> Result<(Fingerprint, Self)> {
        let (key, record) = statement::read_key_signed::<Self>(compact)?;
        record.check_limits()?;
        Ok((key, record))
    }

    fn check_limits(&self) -> Result<()> {
        if self.cas.len() > MAX_CAS {
            let message = format!("the record lists {} CAs; the limit is {MAX_CAS}", self.cas.len());
            return Err(ErrorKind::TooLarge.because(message));
        }
        self.foreign_cas.check_limits()
    }

    /// This record as a receiver keeps it: with every revocation of `earlier` that has not ended, and without the
    /// CAs that those distrust. So no later record, even one signed after a restore, takes a revocation back.
    #[must_use]
    pub fn remembering(mut self, earlier: &Revocations, now: u64) -> Self {
        let mut revoked = earlier.clone();
        revoked.merge(&self.revoked, now);
        self.cas.retain(|ca| !revoked.cas.contains_key(&ca.key()));
        Self { revoked, ..self }
    }
}
