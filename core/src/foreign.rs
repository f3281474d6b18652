//! The CAs of other PKIs that a region has bound to its tenants.

use serde::{Deserialize, Serialize};

/// The foreign CAs in a region's record.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ForeignCas {}

impl ForeignCas {
    /// Whether it lists none.
    pub fn is_empty(&self) -> bool {
        true
    }
}
