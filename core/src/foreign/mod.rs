//! The CAs of other PKIs that a region has bound to its tenants.
//!
//! Removals and revocations are kept by the CA's key, and only ever grow. So a receiver, or a region that was restored
//! from a backup, can merge two lists in either order without taking one of them back.

mod certificate;
mod changes;
mod crl;
mod error;
mod names;
mod verify;

use std::collections::BTreeMap;
use std::sync::Arc;

pub use certificate::{ForeignCertificate, MAX_FOREIGN_CHAIN};
pub use changes::{Binding, Revocation};
pub use crl::{Crl, MAX_CRL};
pub use error::ForeignError;
pub use names::{CommonName, MAX_COMMON_NAME, MAX_SERIAL, Serial};
use serde::{Deserialize, Serialize};
pub use verify::{ClientPeer, ForeignPeer};

pub use crate::names::CaName;
use crate::{Fingerprint, Region, Result, Tenant};

/// The most foreign CAs that one region lists at a time.
pub const MAX_FOREIGN_CAS: usize = 256;
/// The most bytes of a record that foreign CAs and their CRLs may take.
pub const MAX_BYTES: usize = 1 << 20;

/// The foreign CAs in a region's record.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ForeignCas {
    /// Every CA that was ever added, by the fingerprint of its key.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    cas: BTreeMap<Fingerprint, Arc<ForeignCa>>,
    /// The key that first had each name in each tenant. A later CA of that name gets other identities.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    first_keys: BTreeMap<Tenant, BTreeMap<CaName, Fingerprint>>,
    /// When a restored region ended all CAs of a tenant, in milliseconds. That covers those which it had lost.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    ended_tenants: BTreeMap<Tenant, u64>,
}

/// A foreign CA that is listed, or once was.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ForeignCa {
    name: CaName,
    tenant: Tenant,
    /// It is present for as long as the CA is listed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    certificate: Option<ForeignCertificate>,
    /// When the CA was last added, in milliseconds.
    added: u64,
    /// When it was last removed, in milliseconds, or 0.
    removed: u64,
    /// Whether its revocations were dropped after its removal, so that it can never be listed again.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    barred: bool,
    /// The revoked serial numbers. This set and the next are maps, because a merge patch repeats a whole array.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    serials: BTreeMap<Serial, bool>,
    /// The revoked common names.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    agents: BTreeMap<CommonName, bool>,
}

impl ForeignCa {
    /// The name that the operator gave it.
    pub fn name(&self) -> &CaName {
        &self.name
    }

    /// The tenant whose agents its leaves are.
    pub fn tenant(&self) -> &Tenant {
        &self.tenant
    }

    /// The revoked serial numbers.
    pub fn revoked_serials(&self) -> impl ExactSizeIterator<Item = &Serial> {
        self.serials.keys()
    }

    /// The revoked common names.
    pub fn revoked_agents(&self) -> impl ExactSizeIterator<Item = &CommonName> {
        self.agents.keys()
    }

    fn remove(&mut self, at_millis: u64) {
        (self.removed, self.certificate) = (self.removed.max(self.added).max(at_millis), None);
    }

    /// Adds what `other`, which has the same key, knows of removal and revocation.
    fn remember(&mut self, other: &Self) {
        self.removed = self.removed.max(other.removed);
        self.barred |= other.barred;
        if self.barred || self.removed >= self.added {
            self.certificate = None;
        }
        if self.barred {
            (self.serials, self.agents) = Default::default();
        } else {
            self.serials.extend(other.serials.clone());
            self.agents.extend(other.agents.clone());
        }
    }
}

impl ForeignCas {
    /// Whether there is nothing to publish.
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// The CAs that are listed now, with their certificates.
    pub fn listed(&self) -> impl Iterator<Item = (&ForeignCa, &ForeignCertificate)> {
        self.cas.iter().filter_map(|(key, ca)| Some((&**ca, ca.certificate.as_ref().filter(|it| it.key() == *key)?)))
    }

    /// Whether a CA was ever bound to `tenant`, which may therefore have messages at a broker.
    pub fn has_ever_served(&self, tenant: &Tenant) -> bool {
        self.first_keys.contains_key(tenant)
    }

    /// The CA that is listed as `name`.
    pub fn named(&self, name: &CaName) -> Result<(&ForeignCa, &ForeignCertificate)> {
        self.listed()
            .find(|(ca, _)| ca.name == *name)
            .ok_or_else(|| ForeignError::NoSuchCa { name: name.clone() }.into())
    }

    /// What the identities of a CA that `region` lists have in place of a region, such as `east_@corp`.
    pub fn origin(&self, region: &Region, ca: &ForeignCa, key: Fingerprint) -> Region {
        let first = self.first_keys.get(&ca.tenant).and_then(|names| names.get(&ca.name));
        names::origin(region, &ca.name, (first != Some(&key)).then_some(key))
    }

    pub(crate) fn check_limits(&self) -> Result<()> {
        if self.listed().count() > MAX_FOREIGN_CAS { Err(ForeignError::TooManyCas.into()) } else { Ok(()) }
    }

    /// These CAs as a receiver keeps them: with every removal and revocation of `earlier`. A CA that only `earlier`
    /// lists is not listed.
    #[must_use]
    pub fn remembering(mut self, earlier: &Self) -> Self {
        for (key, old) in &earlier.cas {
            match self.cas.get_mut(key) {
                Some(new) if new == old => {}
                Some(new) => Arc::make_mut(new).remember(old),
                None if old.removed == 0 && old.serials.is_empty() && old.agents.is_empty() => {}
                None => drop(self.cas.insert(*key, ForeignCa { certificate: None, ..ForeignCa::clone(old) }.into())),
            }
        }
        self.keep_first_keys(earlier);
        self
    }

    fn keep_first_keys(&mut self, earlier: &Self) {
        for (tenant, names) in &earlier.first_keys {
            self.first_keys.entry(tenant.clone()).or_default().extend(names.clone());
        }
    }
}
