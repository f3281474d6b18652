//! A region CA in a host program, which enrols nodes over a handshake of its own. Everything in and out is text.

use zeroize::Zeroizing;

use crate::bundle::{RegionUpdate, Update};
use crate::ca::{self, LeafSpec, RegionCa};
use crate::cert::{CaCertificate, certificates_from_pem};
use crate::record::{Record, Revocations};
use crate::{Bundle, ErrorKind, Identity, Leaf, Region, Result, SigningKey, Uid, statement};

const DAY: u64 = 24 * 60 * 60;
/// The seconds for which a leaf holds, unless its issuer says otherwise.
pub const LEAF_LIFETIME: u64 = DAY;
const CA_LIFETIME: u64 = 365 * DAY;
const MAX_MESSAGE_AGE: u64 = 14 * DAY;

/// A region's CA and its key.
pub struct HostCa {
    region: Region,
    ca: RegionCa,
}

impl HostCa {
    /// A new CA that holds for a year.
    pub fn generate(region: &str, now: u64) -> Result<Self> {
        let region = region.parse()?;
        Ok(Self { ca: RegionCa::generate(&region, now, CA_LIFETIME)?, region })
    }

    /// The CA of `region` from PEM that holds its certificate and its private key.
    pub fn from_pem(region: &str, pem: &[u8]) -> Result<Self> {
        let region: Region = region.parse()?;
        let certificate = CaCertificate::from_der(&certificates_from_pem(pem)?[0])?;
        Ok(Self { ca: RegionCa::new(region.clone(), certificate, SigningKey::from_pem(pem)?)?, region })
    }

    /// The certificate and the private key, for [`from_pem`](Self::from_pem).
    pub fn to_pem(&self) -> Zeroizing<String> {
        Zeroizing::new(self.certificate() + &self.ca.key().to_pem())
    }

    /// The certificate alone, as PEM.
    pub fn certificate(&self) -> String {
        self.ca.certificate().to_pem()
    }

    /// Certifies the key of a PEM request as `tenant|region|agent`, under a new UID. Nothing else is taken from the
    /// request. Only a broker, whose tenant is `_broker`, has `hosts`.
    pub fn issue(&self, request: &[u8], identity: &str, hosts: &[String], lifetime: u64, now: u64) -> Result<Leaf> {
        let identity: Identity = identity.parse()?;
        if !identity.tenant.is_ordinary() && !identity.tenant.is_broker() {
            return Err(ErrorKind::InvalidArgument.because("a host program issues only to tenants and to _broker"));
        }
        if lifetime == 0 {
            return Err(ErrorKind::InvalidArgument.because("the lifetime is 0; give the leaf's seconds"));
        }
        let key = ca::requested_key(request)?;
        self.ca.issue(LeafSpec { identity: &identity, uid: &Uid::random()?, key: &key, hosts, lifetime }, now)
    }

    /// The `bundle.json` of a node that trusts this CA alone, and none of the enrolments with the `revoked` UIDs.
    pub fn bundle(&self, revoked: &[String], now: u64) -> Result<String> {
        let (key, certificate) = (self.ca.key(), self.ca.certificate());
        let until = certificate.validity().not_after + MAX_MESSAGE_AGE;
        let nodes = revoked.iter().map(|uid| Ok((uid.parse()?, until))).collect::<Result<_>>()?;
        let record = Record {
            region: self.region.clone(),
            sequence: now * 1000,
            cas: vec![certificate.clone()],
            revoked: Revocations { nodes, ..Revocations::default() },
            max_message_age: MAX_MESSAGE_AGE,
        };
        let pin = key.public().fingerprint();
        let own = RegionUpdate { region: self.region.clone(), key: pin, scope: None, record: Some(record.sign(key)?) };
        let update = statement::sign_with_key(
            &Update { since: 0, cursor: record.sequence, regions: vec![own], policies: None },
            key,
        )?;
        let (bundle, _) = Bundle::new(self.region.clone(), pin).apply(&update, now)?;
        Ok(String::from_utf8_lossy(&bundle.to_json()?).into_owned())
    }
}
