//! TLS configurations that follow a node's leaf and bundle.
//!
//! None of them resumes a session, since a resumed session skips the certificate checks.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{ResolvesClientCert, Resumption};
use rustls::crypto::{CryptoProvider, WebPkiSupportedAlgorithms, ring, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{ClientHello, NoServerSessionStorage, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use rustls::{
    CertificateError, CipherSuite, ClientConfig, ConfigBuilder, DigitallySignedStruct, DistinguishedName, NamedGroup,
    OtherError, RootCertStore, ServerConfig, SignatureScheme, WantsVerifier,
};
use tenantry_core::bundle::ServerRegion;
use tenantry_core::{Error, ErrorKind, Fingerprint, PublicKey, Region, Result, SigningKey, cert};

use crate::client::Endpoint;
use crate::shared::Shared;
use crate::{Node, log, now};

const REFUSALS_LOGGED_A_SECOND: u64 = 20;

impl Node {
    /// For a broker's listener: presents the current leaf, and requires a client that the current bundle accepts.
    ///
    /// It sends no list of CAs, and logs each refusal with the subject, fingerprint and reason, at most 20 a second.
    pub fn server_config(&self) -> Result<Arc<ServerConfig>> {
        self.server(true)
    }

    /// Like [`server_config`](Self::server_config), but a client may present no certificate at all.
    pub fn server_config_optional_client(&self) -> Result<Arc<ServerConfig>> {
        self.server(false)
    }

    /// For dialling a broker: presents the current leaf, and accepts a broker that a region of `from` certified.
    pub fn client_config(&self, from: ServerRegion<'_>) -> Result<Arc<ClientConfig>> {
        let region = match from {
            ServerRegion::Own => Some(self.snapshot().bundle.region().clone()),
            ServerRegion::Named(region) => Some(region.clone()),
            ServerRegion::Any => None,
        };
        let verifier = Arc::new(Servers::Brokers(self.shared.clone(), region));
        let builder = client_builder()?.dangerous().with_custom_certificate_verifier(verifier);
        let mut config = builder.with_client_cert_resolver(Arc::new(OwnLeaf(self.shared.clone())));
        config.resumption = Resumption::disabled();
        Ok(Arc::new(config))
    }

    fn server(&self, mandatory: bool) -> Result<Arc<ServerConfig>> {
        let identity = self.snapshot().credential.leaf().identity().clone();
        if !identity.tenant.is_broker() {
            let message = format!("{identity} is not a broker, so it cannot serve; enrol with a --broker token");
            return Err(ErrorKind::WrongPurpose.because(message));
        }
        let clients = Clients { node: self.shared.clone(), mandatory, second: 0.into(), refusals: 0.into() };
        Ok(server(Arc::new(clients), Arc::new(OwnLeaf(self.shared.clone())))?.into())
    }
}

/// A server configuration on ring that resumes no session.
pub fn server(clients: Arc<dyn ClientCertVerifier>, own: Arc<dyn ResolvesServerCert>) -> Result<ServerConfig> {
    // rustls picks P-384 whenever both ends have it, which doubles the cost of a handshake whose keys are P-256.
    let mut provider = provider();
    provider.kx_groups.retain(|group| group.name() != NamedGroup::secp384r1);
    let builder = ServerConfig::builder_with_provider(provider.into());
    let builder = builder.with_safe_default_protocol_versions().map_err(cannot_configure)?;
    let mut config = builder.with_client_cert_verifier(clients).with_cert_resolver(own);
    config.session_storage = Arc::new(NoServerSessionStorage {});
    config.send_tls13_tickets = 0;
    Ok(config)
}

/// A DER certificate and its key, in the form that rustls presents.
pub fn certified(certificate: &[u8], key: &SigningKey) -> Result<Arc<CertifiedKey>> {
    certified_chain(std::iter::once(certificate), key)
}

fn certified_chain<'a>(chain: impl Iterator<Item = &'a [u8]>, key: &SigningKey) -> Result<Arc<CertifiedKey>> {
    let key = ring::sign::any_ecdsa_type(&PrivateKeyDer::Pkcs8(key.pkcs8().into())).map_err(cannot_configure)?;
    Ok(Arc::new(CertifiedKey::new(chain.map(|der| der.to_vec().into()).collect(), key)))
}

/// Why this end refused the other's certificate, with its subject and fingerprint, if that ended the handshake.
pub fn refusal(error: &io::Error) -> Option<Error> {
    let rustls::Error::InvalidCertificate(reason) = error.get_ref()?.downcast_ref()? else {
        return None;
    };
    Some(match reason {
        CertificateError::Other(OtherError(ours)) if ours.is::<Error>() => ours.downcast_ref::<Error>()?.clone(),
        other => ErrorKind::Untrusted.because(format!(
            "the certificate was refused ({other}); a proxy's CA must be in the system roots or in SSL_CERT_FILE"
        )),
    })
}

/// For dialling a service. Its key is pinned, so no CA key can pose as it, and no clock is involved.
pub(crate) fn for_service(endpoint: &Endpoint) -> Result<ClientConfig> {
    let builder = if endpoint.behind_proxy {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        client_builder()?.with_root_certificates(roots)
    } else {
        client_builder()?.dangerous().with_custom_certificate_verifier(Arc::new(Servers::Pinned(endpoint.key)))
    };
    Ok(builder.with_no_client_auth())
}

/// The one provider of Tenantry's TLS: ring.
#[allow(deprecated, reason = "rustls marks it because ring has no post-quantum key exchange")]
pub fn provider() -> CryptoProvider {
    // A client sends a key share for the first group, so that is one which every server here takes.
    let kx_groups = vec![ring::kx_group::X25519, ring::kx_group::SECP256R1, ring::kx_group::SECP384R1];
    let mut provider = CryptoProvider { kx_groups, ..ring::default_provider() };
    // This suite is as strong as the P-256 keys, and processors have instructions for its hash.
    provider.cipher_suites.sort_by_key(|suite| suite.suite() != CipherSuite::TLS13_AES_128_GCM_SHA256);
    provider
}

fn client_builder() -> Result<ConfigBuilder<ClientConfig, WantsVerifier>> {
    let builder = ClientConfig::builder_with_provider(provider().into());
    builder.with_safe_default_protocol_versions().map_err(cannot_configure)
}

fn cannot_configure(error: rustls::Error) -> Error {
    ErrorKind::Internal.because(format!("cannot configure TLS: {error}"))
}

fn refuse(certificate: &[u8], reason: Error) -> (String, rustls::Error) {
    let error = reason.context(format!("refused {}", cert::describe(certificate)));
    (error.to_string(), CertificateError::Other(OtherError(Arc::new(error))).into())
}

fn algorithms() -> WebPkiSupportedAlgorithms {
    provider().signature_verification_algorithms
}

fn chain<'a>(leaf: &'a CertificateDer<'_>, rest: &'a [CertificateDer<'_>]) -> Vec<&'a [u8]> {
    std::iter::once(leaf.as_ref()).chain(rest.iter().map(AsRef::as_ref)).collect()
}

/// The part that both verifier traits share: the peer must prove its certificate's key.
macro_rules! handshake_signatures {
    () => {
        handshake_signatures!(verify_tls12_signature, verify_tls13_signature);

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            algorithms().supported_schemes()
        }
    };
    ($($verify:ident),*) => {$(
        fn $verify(
            &self,
            message: &[u8],
            certificate: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, rustls::Error> {
            $verify(message, certificate, signature, &algorithms())
        }
    )*};
}

#[derive(Debug)]
struct OwnLeaf(Arc<Shared>);

impl OwnLeaf {
    fn current(&self) -> Option<Arc<CertifiedKey>> {
        let credential = &self.0.snapshot().credential;
        certified_chain(credential.certificates(), credential.key()).ok()
    }
}

impl ResolvesServerCert for OwnLeaf {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        self.current()
    }
}

impl ResolvesClientCert for OwnLeaf {
    fn resolve(&self, _: &[&[u8]], _: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        self.current()
    }

    fn has_certs(&self) -> bool {
        true
    }
}

#[derive(Debug)]
struct Clients {
    node: Arc<Shared>,
    mandatory: bool,
    second: AtomicU64,
    refusals: AtomicU64,
}

impl ClientCertVerifier for Clients {
    handshake_signatures!();

    fn client_auth_mandatory(&self) -> bool {
        self.mandatory
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        leaf: &CertificateDer<'_>,
        rest: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, rustls::Error> {
        let now = now();
        let Err(reason) = self.node.snapshot().bundle.verify_client(&chain(leaf, rest), now) else {
            return Ok(ClientCertVerified::assertion());
        };
        let (line, error) = refuse(leaf, reason);
        if self.second.swap(now, Relaxed) != now {
            self.refusals.store(0, Relaxed);
        }
        if self.refusals.fetch_add(1, Relaxed) < REFUSALS_LOGGED_A_SECOND {
            log::warn(&line);
        }
        Err(error)
    }
}

#[derive(Debug)]
enum Servers {
    /// The brokers of one region, or of any that is trusted.
    Brokers(Arc<Shared>, Option<Region>),
    Pinned(Fingerprint),
}

impl ServerCertVerifier for Servers {
    handshake_signatures!();

    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        rest: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let verdict = match self {
            Self::Brokers(node, region) => {
                let from = region.as_ref().map_or(ServerRegion::Any, ServerRegion::Named);
                node.snapshot().bundle.verify_server(&chain(leaf, rest), &name.to_str(), from, now()).map(drop)
            }
            Self::Pinned(pin) if PublicKey::from_certificate(leaf).is_ok_and(|key| key.fingerprint() == *pin) => Ok(()),
            Self::Pinned(pin) => Err(ErrorKind::Untrusted.because(format!(
                "its key is not the pinned {pin}; another service has this address, or a proxy ends TLS here and the \
                 service was not declared --behind-proxy"
            ))),
        };
        verdict.map(|()| ServerCertVerified::assertion()).map_err(|reason| refuse(leaf, reason).1)
    }
}
