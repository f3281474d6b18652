//! The optional fabric root: an offline key that certifies each region's name, key and widest tenant set.

use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, KeyUsagePurpose};
use serde::{Deserialize, Serialize};

use crate::ca::{BACKDATE, RegionCa, ca_params, fresh_params, issuer, self_sign};
use crate::cert::CaCertificate;
use crate::error::check_version;
use crate::statement::{self, Claims};
use crate::{ErrorKind, Fingerprint, KeySigner, PublicKey, Region, Result, SigningKey, TenantSet, text};

/// A root's statement about one region.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Certified {
    /// The region's name.
    pub region: Region,
    /// The fingerprint of its region key.
    pub key: Fingerprint,
    /// The most that any global can grant it.
    pub tenants: TenantSet,
}

impl Claims for Certified {
    const TYP: &'static str = "tenantry-certified";
    const LIMIT: usize = 16 << 10;
}

impl Certified {
    /// Reads a statement that `root` signed about this name and key.
    pub fn verify(signed: &str, root: Fingerprint, region: &Region, key: Fingerprint) -> Result<Self> {
        let certified: Self = statement::verify_pinned(signed, root)?;
        if certified.region != *region || certified.key != key {
            return Err(ErrorKind::Untrusted.because(format!(
                "the root certified region '{}' with key {}, not '{region}' with key {key}; certify this one",
                certified.region, certified.key
            )));
        }
        Ok(certified)
    }

    /// Whether some root, no matter which, signed `signed` about this name and key.
    pub fn is_about(signed: &str, region: &Region, key: Fingerprint) -> bool {
        statement::read_key_signed::<Self>(signed).is_ok_and(|(_, it)| it.region == *region && it.key == key)
    }
}

/// What a root hands to a region.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Endorsement {
    /// The format version, 1.
    version: u32,
    /// The signed [`Certified`], for services that pin the root.
    pub statement: String,
    /// The region key's X.509 certificate, for stock clients that trust the root.
    pub certificate: CaCertificate,
}

const LABEL: &str = "TENANTRY ENDORSEMENT";

impl Endorsement {
    /// The endorsement as one PEM block.
    pub fn to_pem(&self) -> Result<String> {
        let failed = |error| ErrorKind::Internal.because(format!("cannot encode the endorsement: {error}"));
        Ok(text::to_pem(LABEL, &serde_json::to_vec(self).map_err(failed)?))
    }

    /// Reads the first endorsement of a PEM file.
    pub fn from_pem(file: &[u8]) -> Result<Self> {
        let block = text::pem_blocks(file)?.into_iter().find(|block| block.tag() == LABEL);
        let found: Self = block.and_then(|block| serde_json::from_slice(block.contents()).ok()).ok_or_else(|| {
            ErrorKind::Malformed.because("no whole endorsement was found; give what `tenantry root certify` printed")
        })?;
        check_version("the endorsement", found.version).map(|()| found)
    }

    /// Refuses an endorsement of anything but this name and key, and returns the root that signed it.
    pub fn check(&self, region: &Region, key: Fingerprint) -> Result<Fingerprint> {
        let (root, _) = statement::read_key_signed::<Certified>(&self.statement)?;
        Certified::verify(&self.statement, root, region, key)?;
        if self.certificate.key() != key {
            return Err(ErrorKind::Untrusted.because("the X.509 certificate is for another key; certify again"));
        }
        Ok(root)
    }

    /// The PEM certificates that lead from a leaf of `ca` to the root.
    pub fn chain(&self, region_key: &dyn KeySigner, ca: &RegionCa<impl KeySigner>) -> Result<String> {
        let validity = ca.certificate().validity();
        let issued = validity.not_before + BACKDATE;
        let params = ca_params(ca.region(), ca.key().public(), issued, validity.not_after)?;
        Ok(sign(params, ca.key().public(), &self.certificate, region_key)?.to_pem() + &self.certificate.to_pem())
    }
}

/// A root's key and its self-signed certificate.
pub struct Root {
    /// The private key.
    pub key: SigningKey,
    /// The certificate.
    pub certificate: CaCertificate,
}

impl Root {
    /// A new root whose certificate ends `lifetime` seconds from `now`.
    pub fn generate(now: u64, lifetime: u64) -> Result<Self> {
        let key = SigningKey::generate()?;
        let params = params("Tenantry root", key.public(), 2, now, now.saturating_add(lifetime))?;
        let certificate = self_sign(&params, &key)?;
        Ok(Self { key, certificate })
    }

    /// Certifies a region, and cross-signs its key until the root's own end.
    pub fn certify(&self, region: &Region, key: &PublicKey, tenants: TenantSet, now: u64) -> Result<Endorsement> {
        if self.certificate.key() != self.key.public().fingerprint() {
            return Err(ErrorKind::InvalidArgument.because("the root's key does not belong to its certificate"));
        }
        let mut params = params("Tenantry region", key, 1, now, self.certificate.validity().not_after)?;
        params.distinguished_name.push(DnType::OrganizationalUnitName, region.as_str());
        let certified = Certified { region: region.clone(), key: key.fingerprint(), tenants };
        Ok(Endorsement {
            version: 1,
            statement: statement::sign_with_key(&certified, &self.key)?,
            certificate: sign(params, key, &self.certificate, &self.key)?,
        })
    }
}

fn params(title: &str, key: &PublicKey, depth: u8, now: u64, not_after: u64) -> Result<CertificateParams> {
    let mut params = fresh_params(now, not_after)?;
    params.distinguished_name.push(DnType::CommonName, format!("{title} {}", &key.fingerprint().to_string()[..16]));
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(depth));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    Ok(params)
}

fn sign(
    mut params: CertificateParams,
    key: &PublicKey,
    by: &CaCertificate,
    with: &dyn KeySigner,
) -> Result<CaCertificate> {
    params.use_authority_key_identifier_extension = true;
    let issuer = issuer(by, with)?;
    CaCertificate::from_der(params.signed_by(key, &issuer).map_err(|error| issuer.key().explain(error))?.der())
}
