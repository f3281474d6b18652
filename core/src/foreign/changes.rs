//! What a region's operator does to its foreign CAs. A change that is refused leaves them as they were.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use super::{
    CaName, CommonName, Crl, ForeignCa, ForeignCas, ForeignCertificate, ForeignError, MAX_BYTES, MAX_FOREIGN_CAS,
    Serial,
};
use crate::bundle::RegionTrust;
use crate::names::NameError;
use crate::text::Excerpt;
use crate::{Region, Result, Tenant};

/// The bytes beyond [`MAX_BYTES`] that only revocations by hand may take, so that a large CRL cannot prevent one.
const RESERVE: usize = 256 << 10;

/// A CA to list.
#[derive(Clone, Debug)]
pub struct Binding {
    /// Its name within the region.
    pub name: CaName,
    /// The tenant whose agents its leaves become.
    pub tenant: Tenant,
    /// Its certificate.
    pub certificate: ForeignCertificate,
    /// What it has revoked.
    pub crl: Option<Crl>,
}

/// Which certificates of a CA to revoke.
#[derive(Clone, Debug)]
pub enum Revocation {
    /// The one with this serial number.
    Serial(Serial),
    /// All that have one of these common names, future ones included.
    Agents(Vec<CommonName>),
}

impl fmt::Display for Revocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Serial(serial) => write!(f, "serial number {serial}"),
            Self::Agents(names) => {
                write!(f, "agent {}", names.iter().map(ToString::to_string).collect::<Vec<_>>().join(" and "))
            }
        }
    }
}

impl Binding {
    /// Refuses a CA that belongs to `region`, or that `region` binds to another tenant within its scope.
    pub fn check_against(&self, region: &Region, trust: &RegionTrust) -> Result<()> {
        let key = self.certificate.key();
        if trust.has_key(key) {
            return Err(ForeignError::RegionsCa { subject: Excerpt::of(&self.certificate.subject()) }.into());
        }
        let listed = trust.record.as_ref().and_then(|record| record.foreign_cas.cas.get(&key));
        match listed.filter(|ca| ca.certificate.is_some() && ca.tenant != self.tenant && trust.speaks_for(&ca.tenant)) {
            Some(ca) => Err(ca.already_bound(region).into()),
            None => Ok(()),
        }
    }
}

impl ForeignCa {
    fn already_bound(&self, region: &Region) -> ForeignError {
        ForeignError::AlreadyBound { name: self.name.clone(), tenant: self.tenant.clone(), region: region.clone() }
    }

    /// Takes `certificate` unless the one that it holds ends later.
    fn renew(&mut self, certificate: &ForeignCertificate) {
        if self.certificate.as_ref().is_none_or(|held| held.validity().not_after <= certificate.validity().not_after) {
            self.certificate = Some(certificate.clone());
        }
    }
}

impl ForeignCas {
    /// Lists a CA in `region`. One that is listed with this name and tenant takes the CRL, and a renewed certificate.
    pub fn add(&mut self, region: &Region, binding: &Binding, now_millis: u64) -> Result<()> {
        let Binding { name, tenant, certificate, crl } = binding;
        let key = certificate.key();
        if !tenant.is_ordinary() {
            return Err(NameError::ServiceMarker { marker: tenant.clone() }.into());
        }
        certificate.check_usable(now_millis / 1000)?;
        if crl.as_ref().is_some_and(|crl| crl.issuer != key) {
            return Err(ForeignError::CrlOfOtherCa { subject: Excerpt::of(&certificate.subject()) }.into());
        }
        let mut ca = match self.cas.get(&key).map(Arc::as_ref) {
            Some(ca) if ca.barred => return Err(ForeignError::RevocationsDropped.into()),
            Some(ca) if ca.certificate.is_some() && ca.name == *name && ca.tenant == *tenant => ca.clone(),
            Some(ca) if ca.certificate.is_some() => return Err(ca.already_bound(region).into()),
            _ if self.named(name).is_ok() => return Err(ForeignError::NameTaken { name: name.clone() }.into()),
            known => {
                // The clock may have gone back, and an addition must still come after the removal that it undoes.
                let removed = known.map_or(0, |ca| ca.removed);
                let added = now_millis.max(removed.max(self.end_of(tenant)).saturating_add(1));
                let (serials, agents) = known.map(|ca| (ca.serials.clone(), ca.agents.clone())).unwrap_or_default();
                let (name, tenant) = (name.clone(), tenant.clone());
                ForeignCa { name, tenant, certificate: None, added, removed, barred: false, serials, agents }
            }
        };
        ca.renew(certificate);
        ca.serials.extend(crl.iter().flat_map(|crl| &crl.serials).map(|serial| (serial.clone(), true)));

        let mut next = self.clone();
        next.cas.insert(key, ca.into());
        next.first_keys.entry(tenant.clone()).or_default().entry(name.clone()).or_insert(key);
        next.check_limits()?;
        self.replace_within(next, MAX_BYTES)
    }

    /// Ends the CA that is listed as `name`. Its revocations stay, in case it is added again.
    pub fn remove(&mut self, name: &CaName, now_millis: u64) -> Result<()> {
        self.named(name)?;
        self.remove_where(|ca| ca.name == *name, now_millis);
        Ok(())
    }

    /// Ends every CA of `tenant`, and returns their names. A region that was ever restored may have lost some, which
    /// [`merge_lost`](Self::merge_lost) then ends too.
    pub fn end_tenant(&mut self, tenant: &Tenant, was_restored: bool, now_millis: u64) -> Vec<CaName> {
        if was_restored && tenant.is_ordinary() {
            self.ended_tenants.insert(tenant.clone(), now_millis.max(self.end_of(tenant)));
        }
        self.remove_where(|ca| ca.tenant == *tenant, now_millis)
    }

    /// The revocation of the certificate in a PEM or DER file, which the CA `name` must have signed.
    pub fn revocation_of(&self, name: &CaName, file: &[u8]) -> Result<Revocation> {
        self.named(name)?.1.serial_in(name, file).map(Revocation::Serial)
    }

    /// Revokes certificates of the CA `name`, for good.
    pub fn revoke(&mut self, name: &CaName, revocation: &Revocation) -> Result<()> {
        let (ca, certificate) = self.named(name)?;
        let (mut ca, mut next) = (ca.clone(), self.clone());
        match revocation {
            Revocation::Serial(serial) => drop(ca.serials.insert(serial.clone(), true)),
            Revocation::Agents(names) => ca.agents.extend(names.iter().map(|name| (name.clone(), true))),
        }
        next.cas.insert(certificate.key(), ca.into());
        self.replace_within(next, MAX_BYTES + RESERVE)
    }

    /// Merges the CAs of a record that the region signed, and then lost in a restore. For each CA the latest addition
    /// or removal holds, and every revocation does.
    pub fn merge_lost(&mut self, lost: &Self) {
        for (key, old) in &lost.cas {
            let ca = Arc::make_mut(self.cas.entry(*key).or_insert_with(|| old.clone()));
            let other = if old.added > ca.added { &std::mem::replace(ca, ForeignCa::clone(old)) } else { &**old };
            if let Some(certificate) = other.certificate.as_ref().filter(|_| other.added == ca.added) {
                ca.renew(certificate);
            }
            ca.remember(other);
        }
        self.keep_first_keys(lost);
        for (tenant, &at) in &lost.ended_tenants {
            self.ended_tenants.insert(tenant.clone(), at.max(self.end_of(tenant)));
        }

        // Of two CAs with one name, the operator added the newer one in the belief that the name was free.
        let mut newest_first: Vec<_> = self.cas.values_mut().filter(|ca| ca.certificate.is_some()).collect();
        newest_first.sort_by_key(|ca| Reverse(ca.added));
        let mut names = BTreeSet::new();
        for ca in newest_first {
            let has_ended = self.ended_tenants.get(&ca.tenant).is_some_and(|&at| at >= ca.added);
            if has_ended || names.len() == MAX_FOREIGN_CAS || !names.insert(ca.name.clone()) {
                Arc::make_mut(ca).remove(0);
            }
        }
    }

    fn end_of(&self, tenant: &Tenant) -> u64 {
        self.ended_tenants.get(tenant).copied().unwrap_or(0)
    }

    fn remove_where(&mut self, is_meant: impl Fn(&ForeignCa) -> bool, now_millis: u64) -> Vec<CaName> {
        let meant = self.cas.values_mut().filter(|ca| ca.certificate.is_some() && is_meant(ca));
        let remove = |ca: &mut Arc<ForeignCa>| {
            Arc::make_mut(ca).remove(now_millis);
            ca.name.clone()
        };
        meant.map(remove).collect()
    }

    /// Becomes `next` if that fits in `limit` bytes. To make room, removed CAs give up their revocations, those with
    /// the most first.
    fn replace_within(&mut self, mut next: Self, limit: usize) -> Result<()> {
        while next != *self && serde_json::to_vec(&next).map_or(usize::MAX, |json| json.len()) > limit {
            let count = |ca: &ForeignCa| ca.serials.len() + ca.agents.len();
            let removed = next.cas.values_mut().filter(|ca| ca.certificate.is_none() && count(ca) > 0);
            let ca = Arc::make_mut(removed.max_by_key(|ca| count(ca)).ok_or(ForeignError::NoRoom)?);
            (ca.barred, ca.serials, ca.agents) = (true, Default::default(), Default::default());
        }
        *self = next;
        Ok(())
    }
}
