//! The native half of the Python package `tenantry`: conversions only. `_native.pyi` documents it for Python.

#![forbid(unsafe_code)]

mod call;
mod host;
mod identity;
mod node;

#[pyo3::pymodule(name = "_native")]
mod native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::host::{CertificateAuthority, certificate_request, install};
    #[pymodule_export]
    use crate::identity::{Identity, Peer, Signer};
    #[pymodule_export]
    use crate::node::{Node, enroll};

    #[pymodule_export]
    const SIGNATURE_PROPERTY: &str = tenantry_core::message::SIGNATURE_PROPERTY;
    #[pymodule_export]
    const MAX_SEALED: usize = tenantry_core::seal::MAX_SEALED;
    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_init]
    fn init(_module: &Bound<'_, PyModule>) -> PyResult<()> {
        tenantry_node::set_logger(crate::call::hold_log_line);
        Ok(())
    }
}
