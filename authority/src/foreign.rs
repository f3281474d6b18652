//! The CAs of other PKIs that are bound to a region's tenants.

use tenantry_core::Tenant;
use tenantry_core::record::Record;

use crate::error::Result;
use crate::view::Change;

impl Change<'_> {
    /// Takes a tenant's foreign CAs out of the state. The caller publishes the record.
    pub(crate) fn end_foreign_cas_of(&mut self, _tenant: &Tenant) -> Result<()> {
        Ok(())
    }

    /// Catches up with a record that the region lost in a restore. The caller publishes the record.
    pub(crate) fn merge_lost_foreign_cas(&mut self, _lost: &Record) -> Result<()> {
        Ok(())
    }
}
