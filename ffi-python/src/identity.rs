//! Who someone is: a name, a verified holder of that name, and the verified signer of a message.

use pyo3::prelude::*;

use crate::call;

/// A node's name. It prints as `tenant|region|agent`, and is equal to any other with that name.
#[pyclass(module = "tenantry", frozen, subclass, eq, hash)]
#[derive(PartialEq, Hash)]
pub(crate) struct Identity(pub(crate) tenantry_core::Identity);

#[pymethods]
impl Identity {
    #[new]
    fn new(py: Python<'_>, text: &str) -> PyResult<Self> {
        call::quick(py, || text.parse().map(Self))
    }

    #[getter]
    fn tenant(&self) -> &str {
        self.0.tenant.as_str()
    }

    #[getter]
    fn region(&self) -> &str {
        self.0.region.as_str()
    }

    #[getter]
    fn agent(&self) -> &str {
        self.0.agent.as_str()
    }

    /// `name` within this identity's tenant: `T.<tenant>.<name>`.
    fn qualify(&self, name: &str) -> String {
        self.0.qualify(name)
    }

    /// The destination to sign for and verify against under plain names: `/queue/orders` becomes
    /// `/queue/T.<tenant>.orders`. A name that starts with `T.`, and a temporary one, stay as they are.
    fn signed_name(&self, destination: &str) -> String {
        self.0.signed_name(destination)
    }

    /// The queue that this identity's tenant may write and only this identity may read.
    fn inbox(&self) -> String {
        self.0.inbox()
    }

    fn __str__(&self) -> String {
        self.0.to_string()
    }

    fn __repr__(this: &Bound<'_, Self>) -> PyResult<String> {
        Ok(format!("<{} {}>", this.get_type().name()?, this.get().0))
    }
}

/// The holder of a certificate that was verified.
#[pyclass(module = "tenantry", frozen, subclass, extends = Identity)]
pub(crate) struct Peer(pub(crate) tenantry_core::Peer);

impl Peer {
    fn initializer(peer: tenantry_core::Peer) -> PyClassInitializer<Self> {
        PyClassInitializer::from(Identity(peer.identity().clone())).add_subclass(Self(peer))
    }

    pub(crate) fn wrap(py: Python<'_>, peer: tenantry_core::Peer) -> PyResult<Py<Self>> {
        Py::new(py, Self::initializer(peer))
    }
}

#[pymethods]
impl Peer {
    /// The enrolment, which survives renewal.
    #[getter]
    fn uid(&self) -> &str {
        self.0.leaf().uid().as_str()
    }

    /// The certificate, as PEM.
    #[getter]
    fn certificate(&self) -> String {
        self.0.leaf().to_pem()
    }
}

/// Who signed a message that verified.
#[pyclass(module = "tenantry", frozen, extends = Peer)]
pub(crate) struct Signer(pub(crate) tenantry_core::message::Signer);

impl Signer {
    pub(crate) fn wrap(py: Python<'_>, signer: tenantry_core::message::Signer) -> PyResult<Py<Self>> {
        Py::new(py, Peer::initializer(signer.peer().clone()).add_subclass(Self(signer)))
    }
}

#[pymethods]
impl Signer {
    /// When it says that it signed, in seconds since the Unix epoch.
    #[getter]
    fn issued_at(&self) -> u64 {
        self.0.issued_at()
    }

    /// What the signer made unique to this message. Keep it with `uid` to detect a replay.
    #[getter]
    fn message_id(&self) -> &str {
        self.0.id()
    }
}
