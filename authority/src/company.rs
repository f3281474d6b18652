//! Making a region's CA an intermediate under a company's root.

use tenantry_core::company::{self, ChainError};
use tenantry_core::record::Revocations;
use tenantry_core::{Cause, Result};

use crate::error::{self, Error};
use crate::issuer::Stage;
use crate::view::Change;
use crate::{Authority, Role};

impl Authority {
    /// A PEM request for the certificate of the region's next CA. Its key stays the same until it is adopted.
    pub fn request_ca(&self) -> Result<String> {
        self.upgrade()?;
        self.change(|change| {
            change.view.require(Role::Region)?;
            let key = change.view.state.requested_key.clone().map_or_else(|| change.generate_key("CA"), Ok)?;
            change.edit(|state, _| Ok(state.requested_key.replace(key.clone())))?;
            Ok(company::request(&change.view.state.name, &change.view.vault.signer(&key)?, change.now)?)
        })
    }

    /// Signs from now on with the CA that a company has certified in `chain`, and returns when that CA ends.
    pub fn adopt_ca(&self, chain: &[u8]) -> Result<u64> {
        self.change(|change| {
            change.view.require(Role::Region)?;
            if !change.adopt_requested(chain)? {
                change.extend_adopted(chain)?;
            }
            change.publish(&Revocations::default())?;
            Ok(change.view.issuing_ca()?.ca.certificate().validity().not_after)
        })
    }
}

impl Change<'_> {
    /// Switches to the key of the open request, and says whether `chain` is for that key.
    fn adopt_requested(&mut self, chain: &[u8]) -> error::Result<bool> {
        let Some(key) = self.view.state.requested_key.clone() else { return Ok(false) };
        let adopted = match company::adopt(&self.view.state.name, self.view.vault.signer(&key)?, chain, self.now) {
            Err(error) if error.cause() == Some(&Cause::Company(ChainError::OtherKey)) => return Ok(false),
            outcome => outcome?,
        };
        self.note("adopt CA", adopted.ca.certificate().key());
        self.list_ca(adopted.ca.certificate(), Stage::Keyed { key, from: self.now }, Some(adopted.chain))?;
        self.edit(|state, _| Ok(state.requested_key.take()))?;
        self.switch().map(|()| true)
    }

    /// Takes a later certificate for the adopted key that signs now.
    fn extend_adopted(&mut self, chain: &[u8]) -> error::Result<()> {
        let view = self.view.clone();
        if !view.state.is_under_company() {
            return Err(tenantry_core::Error::from(ChainError::OtherKey).into());
        }
        let current = &view.issuing_ca()?.ca;
        let adopted = company::adopt(&view.state.name, current.key().clone(), chain, self.now)?;
        let (old, new) = (current.certificate(), adopted.ca.certificate());
        if !adopted.succeeds(old) || new.validity().not_after < old.validity().not_after {
            return Err(Error::ChainDoesNotSucceed);
        }
        self.note("adopt CA", new.key());
        self.edit(|state, _| {
            for ca in state.cas.iter_mut().filter(|ca| ca.certificate == *old) {
                (ca.certificate, ca.company_chain) = (new.clone(), Some(adopted.chain.clone()));
            }
            Ok(())
        })
    }
}
