//! An identity directory, and all that can be done with it.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use arc_swap::ArcSwapOption;
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use tenantry_core::message::MAX_BATCH;
use tenantry_core::policy::{Action, Settings};
use tenantry_core::seal::{MAX_BODY, MAX_SEALED, check_recipients};
use tenantry_core::ticket::Terms;
use tenantry_core::{ErrorKind, Fingerprint, Region, Result};
use tenantry_node::Options;
use tenantry_node::signing::Recipient;

use crate::call::{self, bytes, bytes_within, document};
use crate::identity::{Identity, Peer, Signer};

/// Enrols `directory` with a join token. A directory that is already enrolled is left as it is.
#[pyfunction]
#[pyo3(signature = (directory, token, agent = None))]
pub(crate) fn enroll(py: Python<'_>, directory: PathBuf, token: &str, agent: Option<&str>) -> PyResult<Identity> {
    call::slow(py, || tenantry_node::enroll_named(&directory, token, agent).map(Identity))
}

/// The base of `tenantry.Node`.
#[pyclass(module = "tenantry._native", frozen, subclass)]
pub(crate) struct Node(ArcSwapOption<tenantry_node::Node>);

impl Node {
    /// A call that is under way keeps its node, even if another thread closes it.
    fn node(&self) -> Result<Arc<tenantry_node::Node>> {
        self.0.load_full().ok_or_else(|| ErrorKind::InvalidArgument.because("the node is closed; open another"))
    }
}

fn fingerprint(digest: &[u8]) -> Result<Fingerprint> {
    let wrong = |_| ErrorKind::InvalidArgument.because("a SHA-256 digest has 32 bytes; pass digest(), not hexdigest()");
    digest.try_into().map(Fingerprint).map_err(wrong)
}

fn recipient(given: &Bound<'_, PyAny>) -> PyResult<Recipient> {
    if let Ok(signer) = given.cast::<Signer>() {
        return Ok(Recipient::Signer(signer.get().0.clone()));
    }
    if let Ok(peer) = given.cast::<Peer>() {
        return Ok(Recipient::Certificate(peer.get().0.leaf().clone()));
    }
    if let Ok(identity) = given.cast::<Identity>() {
        return Ok(Recipient::Identity(identity.get().0.clone()));
    }
    let text = document(given)?;
    call::quick(given.py(), || String::from_utf8_lossy(&text).parse())
}

#[pymethods]
impl Node {
    #[new]
    #[pyo3(signature = (directory, *, token_file = None, agent = None, refresh = true, settings = None))]
    fn new(
        py: Python<'_>,
        directory: PathBuf,
        token_file: Option<PathBuf>,
        agent: Option<&str>,
        refresh: bool,
        settings: Option<BTreeMap<String, String>>,
    ) -> PyResult<Self> {
        call::slow(py, || {
            let settings = Settings::new(settings.iter().flatten().map(|(name, value)| (&**name, &**value)))?;
            let options = Options { token_file, agent: agent.map(str::parse).transpose()?, no_refresh: !refresh };
            let node = tenantry_node::Node::open_with(directory, options)?.with_settings(settings.into());
            Ok(Self(ArcSwapOption::from_pointee(node)))
        })
    }

    /// Stops keeping the directory fresh. Closing twice is harmless; any other use afterwards raises.
    fn close(&self) {
        self.0.store(None);
    }

    /// Who this node is.
    #[getter]
    fn identity(&self, py: Python<'_>) -> PyResult<Identity> {
        call::quick(py, || Ok(Identity(self.node()?.identity())))
    }

    /// The current certificate, as PEM.
    #[getter]
    fn certificate(&self, py: Python<'_>) -> PyResult<String> {
        call::quick(py, || Ok(self.node()?.snapshot().credential.leaf().to_pem()))
    }

    /// The identity directory, as an absolute path.
    #[getter]
    fn directory(&self, py: Python<'_>) -> PyResult<PathBuf> {
        call::quick(py, || Ok(self.node()?.dir().to_owned()))
    }

    /// Fetches the bundle now, and renews the certificate if that is due or asked for.
    #[pyo3(signature = (*, renew = false, rekey = false))]
    fn refresh(&self, py: Python<'_>, renew: bool, rekey: bool) -> PyResult<()> {
        call::slow(py, || match (rekey, renew) {
            (true, _) => self.node()?.rekey(),
            (false, true) => self.node()?.renew(),
            (false, false) => self.node()?.refresh(),
        })
    }

    /// Raises if the certificate is expired or revoked, the region is unreachable, or the directory is damaged.
    fn check_health(&self, py: Python<'_>) -> PyResult<()> {
        call::slow(py, || self.node()?.health())
    }

    /// Judges a PEM chain, leaf first: its issuer, that issuer's scope, revocation and time.
    fn verify_chain(&self, py: Python<'_>, pem: &Bound<'_, PyAny>) -> PyResult<Py<Peer>> {
        let pem = document(pem)?;
        Peer::wrap(py, call::sized(py, pem.len(), || self.node()?.verify_chain(&pem))?)
    }

    /// Raises unless a broker would let `peer` "read" or "write" `destination` now.
    ///
    /// Tenant policy counts. An agent is told only its own tenant's, so once the region has any, it denies every peer
    /// of another tenant.
    fn authorize(&self, py: Python<'_>, peer: &Peer, action: &str, destination: &str) -> PyResult<()> {
        call::quick(py, || {
            let action = match action {
                "read" => Action::Read,
                "write" => Action::Write,
                _ => return Err(ErrorKind::InvalidArgument.because("the action is 'read' or 'write'")),
            };
            self.node()?.authorize(&peer.0, action, destination)
        })
    }

    /// The signature of `body` for `destination`.
    fn sign(&self, py: Python<'_>, body: &Bound<'_, PyAny>, destination: &str) -> PyResult<String> {
        let body = bytes(body)?;
        call::sized(py, body.len(), || self.node()?.sign(&body, destination))
    }

    /// Like `sign`, for the body that has this SHA-256 digest.
    fn sign_digest(&self, py: Python<'_>, digest: &Bound<'_, PyAny>, destination: &str) -> PyResult<String> {
        let digest = bytes(digest)?;
        call::quick(py, || self.node()?.sign_digest(fingerprint(&digest)?, destination))
    }

    /// One signature for each body, at the cost of one in all. Each verifies alone.
    fn sign_batch(&self, py: Python<'_>, bodies: &Bound<'_, PyAny>, destination: &str) -> PyResult<Vec<String>> {
        // An iterator may never end, so only one item past the limit is taken from it.
        let bodies = bodies.try_iter()?.take(MAX_BATCH + 1).map(|body| bytes(&body?)).collect::<PyResult<Vec<_>>>()?;
        if bodies.len() > MAX_BATCH {
            let message = format!("the batch has too many bodies; the limit is {MAX_BATCH}");
            return call::quick(py, || Err(ErrorKind::TooLarge.because(message)));
        }
        // Each signature takes about as long to make as a kibibyte takes to digest.
        let size = bodies.iter().map(|body| body.len() + 1024).sum();
        call::sized(py, size, || self.node()?.sign_batch(&bodies, destination))
    }

    /// Who signed `body` for `destination`, at most `max_age` seconds ago. It raises if nobody trusted did.
    #[pyo3(signature = (body, signature, destination, *, max_age = None))]
    fn verify(
        &self,
        py: Python<'_>,
        body: &Bound<'_, PyAny>,
        signature: &str,
        destination: &str,
        max_age: Option<u64>,
    ) -> PyResult<Py<Signer>> {
        let body = bytes(body)?;
        Signer::wrap(py, call::sized(py, body.len(), || self.node()?.verify(&body, signature, destination, max_age))?)
    }

    /// Like `verify`, for the body that has this SHA-256 digest.
    #[pyo3(signature = (digest, signature, destination, *, max_age = None))]
    fn verify_digest(
        &self,
        py: Python<'_>,
        digest: &Bound<'_, PyAny>,
        signature: &str,
        destination: &str,
        max_age: Option<u64>,
    ) -> PyResult<Py<Signer>> {
        let digest = bytes(digest)?;
        let verify = || self.node()?.verify_digest(fingerprint(&digest)?, signature, destination, max_age);
        Signer::wrap(py, call::quick(py, verify)?)
    }

    /// Encrypts and signs `body`. Each recipient is "region/agent", "group:name", "group:tenant/name", an `Identity`,
    /// PEM, a `Peer` or a `Signer`.
    fn seal(
        &self,
        py: Python<'_>,
        body: &Bound<'_, PyAny>,
        destination: &str,
        recipients: &Bound<'_, PyAny>,
    ) -> PyResult<Py<PyBytes>> {
        let count = recipients.len()?;
        call::quick(py, || check_recipients(count))?;
        let recipients: Vec<Bound<'_, PyAny>> = recipients.extract()?;
        let recipients = recipients.iter().map(recipient).collect::<PyResult<Vec<_>>>()?;
        let body = bytes_within("the body", body, MAX_BODY)?;
        Ok(PyBytes::new(py, &call::slow(py, || self.node()?.seal(&body, destination, &recipients))?).unbind())
    }

    /// The body and the signer of a message that was sealed to this node, or to one of its groups.
    #[pyo3(signature = (sealed, destination, *, max_age = None))]
    fn unseal(
        &self,
        py: Python<'_>,
        sealed: &Bound<'_, PyAny>,
        destination: &str,
        max_age: Option<u64>,
    ) -> PyResult<(Py<PyBytes>, Py<Signer>)> {
        let sealed = bytes_within("the sealed message", sealed, MAX_SEALED)?;
        let unseal = || self.node()?.unseal(&sealed, destination, max_age);
        // Only a member of a group may have to wait for its region.
        let is_member = call::quick(py, || Ok(!self.node()?.snapshot().credential.leaf().groups().is_empty()))?;
        let (body, signer) = if is_member { call::slow(py, unseal) } else { call::sized(py, sealed.len(), unseal) }?;
        Ok((PyBytes::new(py, &body).unbind(), Signer::wrap(py, signer)?))
    }

    /// A password for a client that has no certificate, good for `ttl` seconds or until this node's certificate ends.
    ///
    /// With no `holder` the name is random, and with no `groups` the ticket has this node's rights.
    #[pyo3(signature = (holder = None, *, groups = None, ttl = 300))]
    fn ticket(&self, py: Python<'_>, holder: Option<&str>, groups: Option<Vec<String>>, ttl: u64) -> PyResult<String> {
        call::quick(py, || self.node()?.ticket(&Terms::new(holder, &groups.unwrap_or_default(), ttl)?))
    }

    /// A BlazingMQ credential for the broker that calls itself `audience`. Make a new one for each use.
    fn login(&self, py: Python<'_>, audience: &str) -> PyResult<String> {
        call::quick(py, || self.node()?.login(audience))
    }

    /// A number that rises with each change, and the PEM of the CAs that may vouch for a broker of `region`.
    fn _trust(&self, py: Python<'_>, region: Option<&str>) -> PyResult<(u64, String)> {
        call::quick(py, || {
            let snapshot = self.node()?.snapshot();
            let region: Region = region.map_or_else(|| Ok(snapshot.bundle.region().clone()), str::parse)?;
            let record = snapshot.bundle.get(region.as_str()).and_then(|trust| trust.record.as_ref());
            let unknown = || ErrorKind::Untrusted.because(format!("region '{region}' is not known here"));
            Ok((snapshot.generation, record.ok_or_else(unknown)?.cas.iter().map(|ca| ca.to_pem()).collect()))
        })
    }

    fn _verify_server(&self, py: Python<'_>, der: &[u8], host: &str, region: Option<&str>) -> PyResult<()> {
        call::quick(py, || {
            self.node()?.verify_server(der, host, region.map(str::parse).transpose()?.as_ref()).map(drop)
        })
    }
}
