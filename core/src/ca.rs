//! The region's certificate authority, and the requests that it answers.

use std::net::IpAddr;
use std::sync::{Mutex, PoisonError};

use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer,
    KeyUsagePurpose, SanType, SerialNumber,
};
use rustls_pki_types::DnsName;
use x509_parser::certification_request::X509CertificationRequest;
use x509_parser::prelude::FromDer;

use crate::cert::{self, CaCertificate, MAX_CERTIFICATE, Validity};
use crate::error::check_size;
use crate::text::{self, Quoted, timestamp};
use crate::{Error, ErrorKind, Identity, KeySigner, Leaf, PublicKey, Region, Result, SigningKey, Uid, keys};

/// How many seconds before its issue a certificate starts, so that a slow clock accepts it.
pub const BACKDATE: u64 = 60;
/// The most host names in one leaf.
pub const MAX_HOSTS: usize = 32;
/// A leaf travels in a message header. With the longest hosts it only just fits there, and has no room for the URI.
const MAX_HOST_BYTES_BESIDE_SPIFFE_ID: usize = 4096;

/// One CA key of a region, with its self-signed certificate.
pub struct RegionCa<K: KeySigner = SigningKey> {
    region: Region,
    certificate: CaCertificate,
    issuer: Issuer<'static, X509Signer<K>>,
}

/// Everything that goes into a leaf. The issuer chooses all of it but the key.
#[derive(Clone, Copy, Debug)]
pub struct LeafSpec<'a> {
    /// The subject. Its region must be the CA's.
    pub identity: &'a Identity,
    /// The enrolment.
    pub uid: &'a Uid,
    /// The key to certify.
    pub key: &'a PublicKey,
    /// Host names and addresses, which only brokers and services may have.
    pub hosts: &'a [String],
    /// Seconds from now until the leaf ends. It never outlives its CA.
    pub lifetime: u64,
}

impl RegionCa {
    /// A new CA, with a new key in memory, that ends `lifetime` seconds from `now`.
    pub fn generate(region: &Region, now: u64, lifetime: u64) -> Result<Self> {
        Self::self_signed(region, SigningKey::generate()?, now, lifetime)
    }
}

impl<K: KeySigner> RegionCa<K> {
    /// A new CA for `key` that ends `lifetime` seconds from `now`.
    pub fn self_signed(region: &Region, key: K, now: u64, lifetime: u64) -> Result<Self> {
        let params = ca_params(region, key.public(), now, now.saturating_add(lifetime))?;
        Self::new(region.clone(), self_sign(&params, &key)?, key)
    }

    /// A CA that was stored before.
    pub fn new(region: Region, certificate: CaCertificate, key: K) -> Result<Self> {
        if certificate.key() != key.public().fingerprint() {
            return Err(ErrorKind::InvalidArgument.because("the private key does not belong to the CA certificate"));
        }
        Ok(Self { region, issuer: issuer(&certificate, key)?, certificate })
    }

    pub(crate) fn region(&self) -> &Region {
        &self.region
    }

    /// The CA's certificate.
    pub fn certificate(&self) -> &CaCertificate {
        &self.certificate
    }

    /// The CA's private key.
    pub fn key(&self) -> &K {
        &self.issuer.key().key
    }

    /// Signs a leaf that starts [`BACKDATE`] seconds before `now`.
    pub fn issue(&self, spec: LeafSpec<'_>, now: u64) -> Result<Leaf> {
        self.issue_in_groups(spec, &crate::Groups::NONE, now)
    }

    /// Like [`issue`](Self::issue), for an agent in these groups.
    pub fn issue_in_groups(&self, spec: LeafSpec<'_>, groups: &crate::Groups, now: u64) -> Result<Leaf> {
        let Identity { tenant, region, agent } = spec.identity;
        if *region != self.region {
            let message = format!("the CA of region '{}' cannot issue for region '{region}'", self.region);
            return Err(ErrorKind::OutOfScope.because(message));
        }
        if tenant.is_ordinary() && !spec.hosts.is_empty() {
            return Err(ErrorKind::InvalidArgument.because("only a broker has host names; give an agent none"));
        }
        check_hosts(spec.hosts)?;
        let Validity { not_before, not_after } = self.certificate.validity();
        if now < not_before || now >= not_after {
            return Err(ErrorKind::Clock.because(format!(
                "the CA holds from {} to {}, and this clock says {}; set the clock, or rotate the CA",
                timestamp(not_before),
                timestamp(not_after),
                timestamp(now),
            )));
        }

        let mut params = fresh_params(now, now.saturating_add(spec.lifetime).min(not_after))?;
        params.distinguished_name.push(DnType::CommonName, agent.as_str());
        params.distinguished_name.push(DnType::OrganizationalUnitName, region.as_str());
        params.distinguished_name.push(DnType::OrganizationName, tenant.as_str());
        params.distinguished_name.push(DnType::CustomDnType(cert::UID.to_vec()), spec.uid.as_str());
        params.custom_extensions.extend(groups.extension());
        params.is_ca = IsCa::ExplicitNoCa;
        params.use_authority_key_identifier_extension = true;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature, KeyUsagePurpose::KeyAgreement];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        // Without a host name, some TLS clients would take the CN for one, so such a leaf cannot serve.
        if !spec.hosts.is_empty() {
            params.extended_key_usages.push(ExtendedKeyUsagePurpose::ServerAuth);
            params.subject_alt_names = CertificateParams::new(spec.hosts).map_err(cannot_sign)?.subject_alt_names;
        }
        let has_room = spec.hosts.iter().map(String::len).sum::<usize>() <= MAX_HOST_BYTES_BESIDE_SPIFFE_ID;
        if let Some(uri) = spiffe_id(spec.identity).filter(|_| has_room) {
            params.subject_alt_names.push(SanType::URI(uri.try_into().map_err(cannot_sign)?));
        }
        Leaf::from_der(params.signed_by(spec.key, &self.issuer).map_err(|it| self.issuer.key().explain(it))?.der())
    }
}

/// `spiffe://<region>/<tenant>/<agent>`, unless the region's name has a capital letter, which no trust domain may.
/// Services and administrators get none, because they are no workloads.
fn spiffe_id(Identity { tenant, region, agent }: &Identity) -> Option<String> {
    let is_workload = tenant.is_ordinary() || tenant.is_broker();
    let is_trust_domain = !region.as_str().contains(|c: char| c.is_ascii_uppercase());
    (is_workload && is_trust_domain).then(|| format!("spiffe://{region}/{tenant}/{agent}"))
}

/// Refuses a list that holds anything but DNS names and IP addresses, or more than [`MAX_HOSTS`].
pub fn check_hosts(hosts: &[String]) -> Result<()> {
    if hosts.len() > MAX_HOSTS {
        return Err(ErrorKind::TooLarge.because(format!("{} hosts were given; the limit is {MAX_HOSTS}", hosts.len())));
    }
    let is_dns = |host: &str| DnsName::try_from(host.strip_prefix("*.").unwrap_or(host)).is_ok();
    match hosts.iter().find(|host| host.parse::<IpAddr>().is_err() && !is_dns(host)) {
        None => Ok(()),
        Some(host) => Err(ErrorKind::InvalidArgument
            .because(format!("{} is not a host: give a DNS name or IP address, with no port", Quoted(host)))),
    }
}

/// The parameters of a region's CA, whether it signs itself or is cross-signed.
pub(crate) fn ca_params(region: &Region, key: &PublicKey, now: u64, not_after: u64) -> Result<CertificateParams> {
    let mut params = fresh_params(now, not_after)?;
    params.distinguished_name.push(DnType::OrganizationalUnitName, region.as_str());
    params.distinguished_name.push(DnType::CommonName, common_name(key.fingerprint()));
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    Ok(params)
}

/// The fingerprint keeps the subjects of successive CAs apart, for clients that look issuers up by name.
pub(crate) fn common_name(key: crate::Fingerprint) -> String {
    format!("Tenantry CA {}", &key.to_string()[..16])
}

/// Parameters that replace rcgen's defaults with an empty subject, a random serial and a stated validity.
pub(crate) fn fresh_params(now: u64, not_after: u64) -> Result<CertificateParams> {
    let mut serial: [u8; 16] = keys::random()?;
    serial[0] = serial[0] & 0x3f | 0x40;
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.serial_number = Some(SerialNumber::from_slice(&serial));
    params.not_before = text::date(now.saturating_sub(BACKDATE))?;
    params.not_after = text::date(not_after)?;
    Ok(params)
}

/// A [`KeySigner`] in the form that rcgen takes.
pub(crate) struct X509Signer<K> {
    key: K,
    /// The signer's latest error, which is kept here because rcgen's error type cannot carry it.
    failure: Mutex<Option<Error>>,
}

impl<K> X509Signer<K> {
    fn new(key: K) -> Self {
        Self { key, failure: Mutex::new(None) }
    }

    /// The signer's own error if it caused `error`, and otherwise rcgen's.
    pub(crate) fn explain(&self, error: rcgen::Error) -> Error {
        let failure = self.failure.lock().unwrap_or_else(PoisonError::into_inner).clone();
        failure.filter(|_| error == rcgen::Error::RemoteKeyError).unwrap_or_else(|| cannot_sign(error))
    }
}

impl<K: KeySigner> rcgen::PublicKeyData for X509Signer<K> {
    fn der_bytes(&self) -> &[u8] {
        self.key.public().as_bytes()
    }

    fn algorithm(&self) -> &'static rcgen::SignatureAlgorithm {
        &rcgen::PKCS_ECDSA_P256_SHA256
    }
}

impl<K: KeySigner> rcgen::SigningKey for X509Signer<K> {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, rcgen::Error> {
        self.key.sign(message).map(|signature| signature.to_der()).map_err(|error| {
            *self.failure.lock().unwrap_or_else(PoisonError::into_inner) = Some(error);
            rcgen::Error::RemoteKeyError
        })
    }
}

pub(crate) fn issuer<K: KeySigner>(certificate: &CaCertificate, key: K) -> Result<Issuer<'static, X509Signer<K>>> {
    Issuer::from_ca_cert_der(&certificate.der().into(), X509Signer::new(key)).map_err(cannot_sign)
}

pub(crate) fn self_sign(params: &CertificateParams, key: &dyn KeySigner) -> Result<CaCertificate> {
    let signer = X509Signer::new(key);
    CaCertificate::from_der(params.self_signed(&signer).map_err(|error| signer.explain(error))?.der())
}

fn cannot_sign(error: rcgen::Error) -> Error {
    ErrorKind::Internal.because(format!("cannot sign a certificate: {error}"))
}

/// A PEM certificate request that proves possession of `key` and asks for nothing else.
pub fn request(key: &dyn KeySigner) -> Result<String> {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    sign_request(&params, key)
}

pub(crate) fn sign_request(params: &CertificateParams, key: &dyn KeySigner) -> Result<String> {
    let signer = X509Signer::new(key);
    let request = params.serialize_request(&signer).map_err(|error| signer.explain(error))?;
    Ok(text::to_pem("CERTIFICATE REQUEST", request.der()))
}

/// The public key of a PEM certificate request whose signature holds. Whatever else it asks for is ignored.
pub fn requested_key(file: &[u8]) -> Result<PublicKey> {
    check_size("the certificate request", file.len(), MAX_CERTIFICATE)?;
    let malformed = || ErrorKind::Malformed.because("no PKCS#10 request was found; give a CERTIFICATE REQUEST in PEM");
    let block = text::pem_blocks(file)?.into_iter().find(|block| block.tag().ends_with("CERTIFICATE REQUEST"));
    let block = block.ok_or_else(malformed)?;
    let (_, request) = X509CertificationRequest::from_der(block.contents()).map_err(|_| malformed())?;
    let key = PublicKey::from_spki(&request.certification_request_info.subject_pki)?;
    request
        .verify_signature()
        .map_err(|_| ErrorKind::BadSignature.because("the certificate request is not signed by its own key"))?;
    Ok(key)
}
