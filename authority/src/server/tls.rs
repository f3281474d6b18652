//! The service's side of TLS. It presents its own key, which callers pin.

use std::fmt;
use std::sync::{Arc, Mutex};

use rustls::client::danger::HandshakeSignatureValid;
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use rustls::{DigitallySignedStruct, DistinguishedName, SignatureAlgorithm, SignatureScheme};
use tenantry_core::ca::{LeafSpec, RegionCa};
use tenantry_core::cert::certificates_from_pem;
use tenantry_core::{Identity, KeySigner, Tenant, Uid};
use tenantry_node::{now, tls};
use tokio_rustls::TlsAcceptor;

use super::{Service, lock, waiting_if};
use crate::error::Result;
use crate::view::View;

pub(super) fn acceptor(service: &Arc<Service>) -> Result<TlsAcceptor> {
    let view = service.view();
    let own = OwnCertificate { service: service.clone(), made: (view.clone(), certify(&view)?).into() };
    Ok(Arc::new(tls::server(Arc::new(AnyKey(tls::provider().signature_verification_algorithms)), Arc::new(own))?)
        .into())
}

/// Lets a client prove the key of any certificate, or of none. Only the routes for administrators look at it, and they
/// judge the key by the region's own row for it.
#[derive(Debug)]
struct AnyKey(WebPkiSupportedAlgorithms);

type Checked<T> = std::result::Result<T, rustls::Error>;
type Der<'a> = CertificateDer<'a>;

impl ClientCertVerifier for AnyKey {
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(&self, _: &Der<'_>, _: &[Der<'_>], _: UnixTime) -> Checked<ClientCertVerified> {
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        text: &[u8],
        der: &Der<'_>,
        by: &DigitallySignedStruct,
    ) -> Checked<HandshakeSignatureValid> {
        verify_tls12_signature(text, der, by, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        text: &[u8],
        der: &Der<'_>,
        by: &DigitallySignedStruct,
    ) -> Checked<HandshakeSignatureValid> {
        verify_tls13_signature(text, der, by, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}

/// A certificate for the service's key. A region's CA signs it, so that `curl --cacert ca.pem` works. A global has no
/// CA, and uses one that it makes for the purpose.
fn certify(view: &View) -> Result<Arc<CertifiedKey>> {
    let name = &view.state.name;
    let identity =
        Identity { tenant: Tenant::authority(), region: name.clone(), agent: view.state.role.name().parse()? };
    let (uid, hosts) =
        (Uid::random()?, view.state.settings.urls().map(|url| url.host().to_owned()).collect::<Vec<_>>());
    let lifetime = view.state.settings.ca_ttl;
    let spec = LeafSpec { identity: &identity, uid: &uid, key: view.key.public(), hosts: &hosts, lifetime };
    let issued = view.issuing_ca().and_then(|issuer| Ok(issuer.ca.issue(spec, now())?.to_pem() + &issuer.chain()?));
    let chain =
        issued.or_else(|_| RegionCa::generate(name, now(), lifetime)?.issue(spec, now()).map(|it| it.to_pem()))?;
    let chain = certificates_from_pem(chain.as_bytes())?.into_iter().map(Into::into).collect();
    Ok(Arc::new(CertifiedKey::new(chain, Arc::new(HandshakeKey(view.key.clone(), view.state.custody.is_token())))))
}

/// Makes the certificate again whenever the service's CAs or settings change.
struct OwnCertificate {
    service: Arc<Service>,
    made: Mutex<(Arc<View>, Arc<CertifiedKey>)>,
}

impl ResolvesServerCert for OwnCertificate {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let (view, mut made) = (self.service.view(), lock(&self.made));
        if made.0.revision != view.revision {
            let certified = if made.0.state == view.state { made.1.clone() } else { certify(&view).ok()? };
            *made = (view, certified);
        }
        Some(made.1.clone())
    }
}

impl fmt::Debug for OwnCertificate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("OwnCertificate")
    }
}

/// A [`KeySigner`] in the form that rustls takes, and whether it is in a token.
#[derive(Clone)]
struct HandshakeKey(Arc<dyn KeySigner>, bool);

const SCHEME: SignatureScheme = SignatureScheme::ECDSA_NISTP256_SHA256;

impl rustls::sign::SigningKey for HandshakeKey {
    fn choose_scheme(&self, offered: &[SignatureScheme]) -> Option<Box<dyn rustls::sign::Signer>> {
        offered.contains(&SCHEME).then(|| Box::new(self.clone()) as _)
    }

    fn algorithm(&self) -> SignatureAlgorithm {
        SignatureAlgorithm::ECDSA
    }
}

impl rustls::sign::Signer for HandshakeKey {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, rustls::Error> {
        let failed = |error| rustls::Error::Other(rustls::OtherError(Arc::new(error)));
        Ok(waiting_if(self.1, || self.0.sign(message)).map_err(failed)?.to_der())
    }

    fn scheme(&self) -> SignatureScheme {
        SCHEME
    }
}

impl fmt::Debug for HandshakeKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "HandshakeKey({})", self.0.public().fingerprint())
    }
}
