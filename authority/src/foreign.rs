//! The CAs of other PKIs that a region binds to its tenants. The rules are in [`tenantry_core::foreign`].

use serde::Serialize;
use tenantry_core::bundle::RegionTrust;
use tenantry_core::foreign::{
    Binding, CaName, CommonName, ForeignCa, ForeignCas, ForeignCertificate, Revocation, Serial,
};
use tenantry_core::record::{Record, Revocations};
use tenantry_core::{Fingerprint, Tenant};
use tenantry_node::audit::{Event, Kind};

use crate::error::Result;
use crate::store::Store;
use crate::view::{Change, State};
use crate::{Authority, Role};

/// A foreign CA that a region lists.
#[derive(Clone, Debug, Serialize)]
pub struct ForeignCaInfo {
    /// The name that the operator gave it.
    pub name: CaName,
    /// The tenant whose agents its leaves are.
    pub tenant: Tenant,
    /// The form of its leaves' identities, such as `acme|east_@corp|CN`.
    pub identities: String,
    /// Its subject.
    pub subject: String,
    /// The fingerprint of its key.
    pub key: Fingerprint,
    /// The last second at which it holds.
    pub not_after: u64,
    /// The revoked serial numbers.
    pub revoked_serials: Vec<Serial>,
    /// The revoked common names.
    pub revoked_agents: Vec<CommonName>,
}

impl State {
    /// The tenants that have a node, a token or a foreign CA here, in order.
    pub(crate) fn tenants(&self, store: &dyn Store) -> Result<Vec<Tenant>> {
        let mut tenants = store.tenants()?;
        tenants.extend(self.foreign_cas.listed().map(|(ca, _)| ca.tenant().clone()));
        tenants.sort();
        tenants.dedup();
        Ok(tenants)
    }

    fn describe_foreign(&self, (ca, certificate): (&ForeignCa, &ForeignCertificate)) -> ForeignCaInfo {
        ForeignCaInfo {
            name: ca.name().clone(),
            tenant: ca.tenant().clone(),
            identities: format!("{}|{}|CN", ca.tenant(), self.foreign_cas.origin(&self.name, ca, certificate.key())),
            subject: certificate.subject(),
            key: certificate.key(),
            not_after: certificate.validity().not_after,
            revoked_serials: ca.revoked_serials().cloned().collect(),
            revoked_agents: ca.revoked_agents().cloned().collect(),
        }
    }
}

impl Authority {
    /// Lists a foreign CA. One that is already listed with this name and tenant takes the CRL.
    pub fn add_foreign_ca(&self, binding: &Binding) -> tenantry_core::Result<ForeignCaInfo> {
        self.change(|change| change.add_foreign_ca(binding))
    }

    /// The foreign CAs, by name.
    pub fn foreign_cas(&self) -> tenantry_core::Result<Vec<ForeignCaInfo>> {
        self.read(|_, view| {
            view.require(Role::Region)?;
            let mut cas: Vec<_> = view.state.foreign_cas.listed().map(|ca| view.state.describe_foreign(ca)).collect();
            cas.sort_by(|one, other| one.name.cmp(&other.name));
            Ok(cas)
        })
    }

    /// Ends a foreign CA, and with it all of its certificates.
    pub fn remove_foreign_ca(&self, name: &CaName) -> tenantry_core::Result<()> {
        self.change(|change| {
            let millis = change.millis;
            change.edit_foreign_cas(|cas| cas.remove(name, millis))?;
            change.note("remove foreign CA", name);
            Ok(())
        })
    }

    /// The revocation of the certificate in a PEM or DER file, which the CA `name` must have signed.
    pub fn foreign_revocation_of(&self, name: &CaName, file: &[u8]) -> tenantry_core::Result<Revocation> {
        self.read(|_, view| Ok(view.state.foreign_cas.revocation_of(name, file)?))
    }

    /// Revokes certificates of a foreign CA.
    pub fn revoke_foreign(&self, name: &CaName, revocation: &Revocation) -> tenantry_core::Result<()> {
        self.change(|change| {
            change.edit_foreign_cas(|cas| cas.revoke(name, revocation))?;
            change.audit(Event::new(Kind::Revoked).reason(format!("{revocation} of the foreign CA '{name}'")));
            Ok(())
        })
    }
}

impl Change<'_> {
    fn add_foreign_ca(&mut self, binding: &Binding) -> Result<ForeignCaInfo> {
        let (view, millis) = (self.view.clone(), self.millis);
        view.require(Role::Region)?;
        self.check_not_removed(&binding.tenant)?;
        for (region, member) in view.mesh.regions() {
            let record = member.record.as_ref().and_then(|held| Record::verify(&held.signed, region, member.key).ok());
            let trust = RegionTrust { key: member.key, scope: member.scope.clone(), record: record.map(Into::into) };
            binding.check_against(region, &trust)?;
        }
        let has_changed = self.edit_foreign_cas(|cas| cas.add(&view.state.name, binding, millis))?;
        let ca = self.view.state.describe_foreign(self.view.state.foreign_cas.named(&binding.name)?);
        if has_changed {
            let (name, key, tenant, revoked) = (&ca.name, ca.key, &ca.tenant, ca.revoked_serials.len());
            self.note(
                "add foreign CA",
                format!("{name}, key {key}, tenant {tenant}, revoked serial numbers {revoked}"),
            );
        }
        Ok(ca)
    }

    /// Ends the foreign CAs of a tenant that is removed, or revoked as a whole. The caller publishes the record.
    pub(crate) fn end_foreign_cas_of(&mut self, tenant: &Tenant) -> Result<()> {
        let (was_restored, millis) = (self.view.state.was_restored(), self.millis);
        let ended = self.edit(|state, _| Ok(state.foreign_cas.end_tenant(tenant, was_restored, millis)))?;
        ended.iter().for_each(|name| self.note("remove foreign CA", name));
        Ok(())
    }

    /// Merges the foreign CAs of a record that the region lost. The caller publishes the record.
    pub(crate) fn merge_lost_foreign_cas(&mut self, lost: &Record) -> Result<()> {
        if !lost.foreign_cas.is_empty() {
            self.store.bar_first_release()?;
        }
        self.edit(|state, _| {
            state.foreign_cas.merge_lost(&lost.foreign_cas);
            Ok(())
        })
    }

    /// Publishes what `edit` does, and returns whether it did anything. Giving the same CRL again wakes no node.
    fn edit_foreign_cas(&mut self, edit: impl FnOnce(&mut ForeignCas) -> tenantry_core::Result<()>) -> Result<bool> {
        self.view.require(Role::Region)?;
        let mut cas = self.view.state.foreign_cas.clone();
        edit(&mut cas)?;
        if cas == self.view.state.foreign_cas {
            return Ok(false);
        }
        // The first release would drop the CAs from the state, and their revocations with them.
        self.store.bar_first_release()?;
        self.edit(|state, _| {
            state.foreign_cas = cas;
            Ok(())
        })?;
        self.publish(&Revocations::default())?;
        // `status` then names the brokers that have yet to fetch the change.
        let sequence = self.view.record()?.sequence;
        self.edit(|state, _| {
            state.last_revocation = sequence;
            Ok(true)
        })
    }
}
