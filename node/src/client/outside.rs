//! Servers that are not Tenantry's, such as a database or a platform that issues JWTs.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WantsClientCert, verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{
    CertificateError, ClientConfig, ConfigBuilder, DigitallySignedStruct, OtherError, RootCertStore, SignatureScheme,
};
use tenantry_core::cert::certificates_from_pem;
use tenantry_core::{ErrorKind, Result};

use super::{Proxy, REPLY, Server, Url};
use crate::{files, tls};

/// How much of a server's certificate is checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ServerCheck {
    /// Nothing, so the connection is encrypted but may lead anywhere.
    Nothing,
    /// That a trusted CA signed it.
    Issuer,
    /// That too, and that it lists the host that was dialled.
    IssuerAndName,
}

#[derive(Debug)]
struct Verifier {
    check: ServerCheck,
    roots: RootCertStore,
    /// The certificates that the operator gave. A server may present one of these itself, as a self-signed one does.
    given: Vec<Vec<u8>>,
    algorithms: WebPkiSupportedAlgorithms,
}

/// TLS that trusts the PEM certificates `roots`, or else the system's.
pub fn tls_for_outside(
    roots: Option<&[u8]>,
    check: ServerCheck,
) -> Result<ConfigBuilder<ClientConfig, WantsClientCert>> {
    let (given, mut store) =
        (roots.map(certificates_from_pem).transpose()?.unwrap_or_default(), RootCertStore::empty());
    store.add_parsable_certificates(given.iter().map(|der| der.as_slice().into()));
    if roots.is_none() && check != ServerCheck::Nothing {
        store.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    }
    let provider = tls::provider();
    let verifier = Verifier { check, roots: store, given, algorithms: provider.signature_verification_algorithms };
    let builder = ClientConfig::builder_with_provider(provider.into()).with_safe_default_protocol_versions();
    let builder = builder.map_err(|error| ErrorKind::Internal.because(format!("cannot configure TLS: {error}")))?;
    Ok(builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier)))
}

/// Gets a document of at most 1 MiB over HTTPS. No redirect is followed.
pub fn fetch(url: &str, roots: Option<&[u8]>, bearer: Option<&str>) -> Result<Vec<u8>> {
    let address: Url = url.split('?').next().unwrap_or_default().parse()?;
    let tls = tls_for_outside(roots, ServerCheck::IssuerAndName)?.with_no_client_auth();
    let server = Server::new(&address, tls, Proxy::from_environment(&address)?, Arc::new(|| false))?;
    let mut request = server.agent.get(url);
    if let Some(bearer) = bearer {
        request = request.header("authorization", format!("Bearer {bearer}"));
    }
    let mut response =
        request.config().timeout_global(Some(REPLY)).build().call().map_err(|it| server.unreachable(it))?;
    if !response.status().is_success() {
        return Err(ErrorKind::Unavailable.because(format!("{address} answered {}", response.status())));
    }
    response.body_mut().with_config().limit(files::MAX_TEXT as u64).read_to_vec().map_err(|it| server.unreachable(it))
}

impl Verifier {
    fn verify(
        &self,
        leaf: &CertificateDer<'_>,
        rest: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        now: UnixTime,
    ) -> Result<(), rustls::Error> {
        if self.check == ServerCheck::Nothing || self.given.iter().any(|given| **given == **leaf) {
            return Ok(());
        }
        let leaf = ParsedCertificate::try_from(leaf)?;
        verify_server_cert_signed_by_trust_anchor(&leaf, &self.roots, rest, now, self.algorithms.all)?;
        if self.check == ServerCheck::IssuerAndName { verify_server_name(&leaf, name) } else { Ok(()) }
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        rest: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        self.verify(leaf, rest, name, now).map(|()| ServerCertVerified::assertion()).map_err(|reason| {
            let refusal = ErrorKind::Untrusted.because(format!("the server's certificate was refused ({reason})"));
            CertificateError::Other(OtherError(Arc::new(refusal))).into()
        })
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
