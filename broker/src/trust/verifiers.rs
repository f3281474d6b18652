//! The TLS checks on clients that a node's own configuration does not cover.

use std::io;
use std::sync::Arc;

use rustls::client::danger::HandshakeSignatureValid;
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{CertificateError, DigitallySignedStruct, DistinguishedName, OtherError, SignatureScheme};
use tenantry_core::{Error, ErrorKind, cert};
use tenantry_node::tls;
use x509_parser::prelude::{FromDer, X509Certificate, X509Version};

type Checked<T> = Result<T, rustls::Error>;

fn parse<'a>(certificate: &'a CertificateDer<'_>) -> Checked<X509Certificate<'a>> {
    X509Certificate::from_der(certificate).map(|(_, parsed)| parsed).map_err(|_| CertificateError::BadEncoding.into())
}

/// The reason for which one of Tenantry's own checks ended a handshake, if one did.
pub(super) fn own_refusal(error: &io::Error) -> Option<Error> {
    match error.get_ref()?.downcast_ref()? {
        rustls::Error::InvalidCertificate(CertificateError::Other(OtherError(ours))) => ours.downcast_ref().cloned(),
        _ => None,
    }
}

/// Lets any client through the handshake while policy is not enforced.
///
/// A client with a certificate must still prove its key. That key is read here, because rustls reads only version 3
/// certificates, and the clients of a broker from before Tenantry often have version 1.
#[derive(Debug)]
pub(super) struct AnyClient(WebPkiSupportedAlgorithms);

impl AnyClient {
    pub(super) fn new() -> Self {
        Self(tls::provider().signature_verification_algorithms)
    }
}

impl ClientCertVerifier for AnyClient {
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Checked<ClientCertVerified> {
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Checked<HandshakeSignatureValid> {
        let certificate = parse(certificate)?;
        let key = &certificate.public_key().subject_public_key.data;
        let schemes = self.0.mapping.iter().filter(|(scheme, _)| *scheme == signed.scheme);
        let mut algorithms = schemes.flat_map(|(_, algorithms)| *algorithms);
        match algorithms.any(|algorithm| algorithm.verify_signature(key, message, signed.signature()).is_ok()) {
            true => Ok(HandshakeSignatureValid::assertion()),
            false => Err(CertificateError::BadSignature.into()),
        }
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Checked<HandshakeSignatureValid> {
        verify_tls13_signature_with_raw_key(message, &parse(certificate)?.public_key().raw.into(), signed, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}

/// Checks clients against an existing PKI's CAs, and names the certificate and the cause when it refuses one.
#[derive(Debug)]
pub(super) struct CompanyClients(pub(super) Arc<dyn ClientCertVerifier>);

impl ClientCertVerifier for CompanyClients {
    fn client_auth_mandatory(&self) -> bool {
        self.0.client_auth_mandatory()
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        leaf: &CertificateDer<'_>,
        others: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Checked<ClientCertVerified> {
        self.0.verify_client_cert(leaf, others, now).map_err(|error| {
            let cause = match parse(leaf) {
                Ok(parsed) if parsed.version() != X509Version::V3 => {
                    "it is an X.509 version 1 certificate; issue it again with an extension, which makes it version 3"
                        .into()
                }
                _ => error.to_string(),
            };
            let why =
                ErrorKind::Untrusted.because(format!("the TLS handshake refused {}: {cause}", cert::describe(leaf)));
            CertificateError::Other(OtherError(Arc::new(why))).into()
        })
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Checked<HandshakeSignatureValid> {
        self.0.verify_tls12_signature(message, certificate, signed)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Checked<HandshakeSignatureValid> {
        self.0.verify_tls13_signature(message, certificate, signed)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_verify_schemes()
    }
}
