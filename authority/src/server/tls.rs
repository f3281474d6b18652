//! The service's side of TLS. It presents its own key, which callers pin.

use std::fmt;
use std::sync::{Arc, Mutex};

use rustls::server::{ClientHello, NoClientAuth, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use rustls::{SignatureAlgorithm, SignatureScheme};
use tenantry_core::ca::{LeafSpec, RegionCa};
use tenantry_core::{Identity, KeySigner, Tenant, Uid};
use tenantry_node::{now, tls};
use tokio_rustls::TlsAcceptor;

use super::{Service, lock};
use crate::error::Result;
use crate::view::View;

pub(super) fn acceptor(service: &Arc<Service>) -> Result<TlsAcceptor> {
    let view = service.view();
    let own = OwnCertificate { service: service.clone(), made: (view.clone(), certify(&view)?).into() };
    Ok(Arc::new(tls::server(Arc::new(NoClientAuth), Arc::new(own))?).into())
}

/// A certificate for the service's key. A region's CA signs it, so that `curl --cacert ca.pem` works. A global has no
/// CA, and uses one that it makes for the purpose.
fn certify(view: &View) -> Result<Arc<CertifiedKey>> {
    let name = &view.state.name;
    let identity =
        Identity { tenant: Tenant::authority(), region: name.clone(), agent: view.state.role.name().parse()? };
    let (uid, hosts) = (Uid::random()?, [view.state.settings.url.host().to_owned()]);
    let lifetime = view.state.settings.ca_ttl;
    let spec = LeafSpec { identity: &identity, uid: &uid, key: view.key.public(), hosts: &hosts, lifetime };
    let leaf = view.issuing_ca().and_then(|issuer| Ok(issuer.ca.issue(spec, now())?));
    let leaf = leaf.or_else(|_| RegionCa::generate(name, now(), lifetime)?.issue(spec, now()))?;
    Ok(Arc::new(CertifiedKey::new(vec![leaf.der().to_vec().into()], Arc::new(HandshakeKey(view.key.clone())))))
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

/// A [`KeySigner`] in the form that rustls takes.
#[derive(Clone)]
struct HandshakeKey(Arc<dyn KeySigner>);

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
        Ok(self.0.sign(message).map_err(failed)?.to_der())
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
