//! Where a service's private keys are kept. The rest of the crate sees a key only as a [`KeySigner`].

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tenantry_core::{KeySigner, SigningKey};
use zeroize::Zeroizing;

use crate::error::{Error, Result};

/// What the store holds for one private key. In store format 1 that is the key itself, as PEM.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct StoredKey(Zeroizing<String>);

impl StoredKey {
    pub(crate) fn generate() -> Result<Self> {
        Ok(Self(SigningKey::generate()?.to_pem()))
    }

    pub(crate) fn signer(&self) -> Result<Arc<dyn KeySigner>> {
        Ok(Arc::new(SigningKey::from_pem(self.0.as_bytes()).map_err(Error::damaged)?))
    }
}
