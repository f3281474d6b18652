//! Enrolment over a host program's own handshake.

use std::path::PathBuf;

use pyo3::prelude::*;
use tenantry_core::host_ca::{HostCa, LEAF_LIFETIME};
use tenantry_node::{hosted, now};

use crate::call::{self, document, texts};
use crate::identity::Identity;

/// A region's CA inside this program. The program decides who gets which name.
#[pyclass(module = "tenantry", frozen)]
pub(crate) struct CertificateAuthority(HostCa);

#[pymethods]
impl CertificateAuthority {
    /// A new CA, which rolls over by itself each year.
    #[staticmethod]
    fn generate(py: Python<'_>, region: &str) -> PyResult<Self> {
        call::quick(py, || HostCa::generate(region, now()).map(Self))
    }

    /// The CA that `to_pem` stored.
    #[staticmethod]
    fn from_pem(py: Python<'_>, region: &str, pem: &Bound<'_, PyAny>) -> PyResult<Self> {
        let pem = document(pem)?;
        call::quick(py, || HostCa::from_pem(region, &pem).map(Self))
    }

    /// The certificate and the private key. Keep it secret.
    fn to_pem(&self) -> String {
        self.0.to_pem().to_string()
    }

    /// The certificate that a stock client must trust now, as PEM. During a rollover there are two.
    #[getter]
    fn certificate(&self, py: Python<'_>) -> PyResult<String> {
        call::quick(py, || self.0.certificates(now()))
    }

    /// Certifies the key of a PEM request as `tenant|region|agent`. Nothing else is taken from the request.
    #[pyo3(signature = (request, identity, *, hosts = None, lifetime = None))]
    fn issue(
        &self,
        py: Python<'_>,
        request: &Bound<'_, PyAny>,
        identity: &str,
        hosts: Option<&Bound<'_, PyAny>>,
        lifetime: Option<u64>,
    ) -> PyResult<String> {
        let (request, hosts, lifetime) = (document(request)?, texts(hosts)?, lifetime.unwrap_or(LEAF_LIFETIME));
        call::quick(py, || Ok(self.0.issue(&request, identity, &hosts, lifetime, now())?.to_pem()))
    }

    /// What `install` needs to trust this CA, less the enrolments whose UIDs are `revoked`.
    #[pyo3(signature = (*, revoked = None))]
    fn bundle(&self, py: Python<'_>, revoked: Option<&Bound<'_, PyAny>>) -> PyResult<String> {
        let revoked = texts(revoked)?;
        call::slow(py, || self.0.bundle(&revoked, now()))
    }
}

/// Makes a key in `directory`, and returns a PEM request for `CertificateAuthority.issue`.
#[pyfunction]
pub(crate) fn certificate_request(py: Python<'_>, directory: PathBuf) -> PyResult<String> {
    call::slow(py, || hosted::request(&directory))
}

/// Installs a CA's bundle in `directory`, with the certificate that answers `certificate_request` if one is given.
#[pyfunction]
#[pyo3(signature = (directory, *, bundle, certificate = None))]
pub(crate) fn install(
    py: Python<'_>,
    directory: PathBuf,
    bundle: &Bound<'_, PyAny>,
    certificate: Option<&Bound<'_, PyAny>>,
) -> PyResult<Identity> {
    let (bundle, certificate) = (document(bundle)?, certificate.map(document).transpose()?);
    call::slow(py, || hosted::install(&directory, certificate.as_deref(), &bundle).map(Identity))
}
