//! A region's CA as an intermediate under a company's own root.
//!
//! The company certifies the key that signs leaves, so a certificate with a path length of 0 will do. Tenantry's own
//! verifiers go on trusting that key through the region's record, and never through the company's root.

use rcgen::{DistinguishedName, DnType, DnValue, KeyIdMethod};
use x509_parser::certificate::X509Certificate;
use x509_parser::der_parser::asn1_rs::Tag;
use x509_parser::error::X509Error;
use x509_parser::extensions::ParsedExtension;
use x509_parser::x509::AttributeTypeAndValue;

use crate::ca::{self, RegionCa};
use crate::cert::{self, CaCertificate, MAX_CHAIN, certificates_from_pem};
use crate::error::area_errors;
use crate::text::{self, Excerpt, timestamp};
use crate::{KeySigner, PublicKey, Region, Result};

/// The most certificates in the file that a company returns, with its root and any repeats.
const MAX_RETURNED: usize = 16;

area_errors! {
    /// Why a region cannot adopt a chain.
    Company: ChainError {
        OtherKey => InvalidArgument(
            "no certificate in the chain is for the key of this region's request; have the output of \
             `tenantry region csr` signed, and give what comes back"
        ),
        NotACa { subject: Excerpt } => WrongPurpose(
            "the certificate of {subject} may not sign certificates; ask for basicConstraints CA:TRUE and keyUsage \
             keyCertSign"
        ),
        WrongUsage { subject: Excerpt } => WrongPurpose(
            "the certificate of {subject} limits its extended key usage; ask for both clientAuth and serverAuth, or none"
        ),
        NotValidNow { subject: Excerpt, from: u64, to: u64 } => Expired(
            "the certificate of {subject} holds from {} to {}, which is not now; ask for a current one",
            timestamp(*from),
            timestamp(*to),
        ),
        Unrelated { subject: Excerpt } => Untrusted(
            "the certificate of {subject} did not sign any other in the chain; give the region's certificate and its \
             issuers only"
        ),
        PathTooLong { subject: Excerpt } => Untrusted(
            "the path length of {subject} allows no further CA below it; have the request signed by a CA that may"
        ),
        TooLong => TooLarge(
            "the chain has too many certificates; at most {} may stand between a leaf and the root", MAX_CHAIN - 1
        ),
        SelfSigned => InvalidArgument("the certificate is self-signed; give the one that the company's CA issued"),
        UnusableSubject => InvalidArgument(
            "the company's CA changed the subject to one with a repeated or unusual attribute, which cannot be written \
             into leaves; have it keep the subject of the request"
        ),
    }
}

/// A PEM request for a CA certificate for `key`.
pub fn request(region: &Region, key: &dyn KeySigner, now: u64) -> Result<String> {
    let mut params = ca::ca_params(region, key.public(), now, now)?;
    params.serial_number = None;
    ca::sign_request(&params, key)
}

/// A CA that a company has certified.
pub struct Adopted<K: KeySigner> {
    /// The CA. Its certificate is a self-signed twin of the company's, so that `ca.pem` needs no root beside it.
    pub ca: RegionCa<K>,
    /// The PEM certificates that lead from a leaf to the company's root, without that root.
    pub chain: String,
}

impl<K: KeySigner> Adopted<K> {
    /// Whether the leaves of `earlier`, a certificate of the same key, verify under this CA too.
    pub fn succeeds(&self, earlier: &CaCertificate) -> bool {
        let name = |ca: &CaCertificate| cert::parse(ca.der()).map(|it| (it.subject().as_raw().to_vec(), key_id(&it)));
        name(earlier) == name(self.ca.certificate())
    }
}

/// A leaf names its issuer's key by this identifier, and OpenSSL refuses an issuer that has another.
fn key_id(certificate: &X509Certificate<'_>) -> Option<Vec<u8>> {
    certificate.extensions().iter().find_map(|extension| match extension.parsed_extension() {
        ParsedExtension::SubjectKeyIdentifier(id) => Some(id.0.to_vec()),
        _ => None,
    })
}

/// Checks the PEM certificates that answer a [`request`]. They may come in any order, and with or without the root.
pub fn adopt<K: KeySigner>(region: &Region, key: K, file: &[u8], now: u64) -> Result<Adopted<K>> {
    let mut ders = certificates_from_pem(file)?;
    if ders.len() > MAX_RETURNED {
        return Err(ChainError::TooLong.into());
    }
    ders.sort();
    ders.dedup();
    let path = path_from(key.public(), ders.iter().map(|der| cert::parse(der)).collect::<Result<_>>()?)?;
    let mut end = u64::MAX;
    for (below, certificate) in path.iter().enumerate() {
        end = end.min(check(certificate, below, now)?);
    }
    let chain: Vec<_> = path.iter().filter(|it| it.subject() != it.issuer()).collect();
    if chain.len() >= MAX_CHAIN {
        return Err(ChainError::TooLong.into());
    }
    let chain = chain.iter().map(|it| text::to_pem("CERTIFICATE", it.as_raw())).collect();

    let mut params = ca::ca_params(region, key.public(), now, end)?;
    params.distinguished_name = DistinguishedName::new();
    for attribute in path[0].subject().iter_attributes() {
        let (kind, value) = copy(attribute).ok_or(ChainError::UnusableSubject)?;
        params.distinguished_name.push(kind, value);
    }
    if let Some(id) = key_id(&path[0]) {
        params.key_identifier_method = KeyIdMethod::PreSpecified(id);
    }
    let twin = ca::self_sign(&params, &key)?;
    if cert::parse(twin.der())?.subject().as_raw() != path[0].subject().as_raw() {
        return Err(ChainError::UnusableSubject.into());
    }
    Ok(Adopted { ca: RegionCa::new(region.clone(), twin, key)?, chain })
}

fn subject(certificate: &X509Certificate<'_>) -> Excerpt {
    Excerpt::of(&certificate.subject().to_string())
}

/// The certificate of `key`, and then each issuer in turn.
fn path_from<'a>(key: &PublicKey, mut others: Vec<X509Certificate<'a>>) -> Result<Vec<X509Certificate<'a>>> {
    let own = others.iter().position(|it| PublicKey::from_spki(it.public_key()).is_ok_and(|it| it == *key));
    let mut path = vec![others.remove(own.ok_or(ChainError::OtherKey)?)];
    if path[0].subject() == path[0].issuer() {
        return Err(ChainError::SelfSigned.into());
    }
    while let Some(issuer) = others.iter().position(|issuer| has_signed(issuer, &path[path.len() - 1])) {
        path.push(others.remove(issuer));
    }
    others.first().map_or(Ok(path), |stray| Err(ChainError::Unrelated { subject: subject(stray) }.into()))
}

/// A signature that ring cannot check, such as one by a P-521 key, is taken on its names alone. No trust rests on it
/// here: the check only catches a wrong file before the company's own verifiers do.
fn has_signed(issuer: &X509Certificate<'_>, certificate: &X509Certificate<'_>) -> bool {
    let verdict = || certificate.verify_signature(Some(issuer.public_key()));
    issuer.subject() == certificate.issuer()
        && matches!(verdict(), Ok(()) | Err(X509Error::SignatureUnsupportedAlgorithm))
}

/// Checks a CA that has `below` other CAs under it, and returns its last second.
fn check(certificate: &X509Certificate<'_>, below: usize, now: u64) -> Result<u64> {
    let subject = subject(certificate);
    let constraints = certificate.basic_constraints().ok().flatten().map(|it| it.value);
    let may_sign = certificate.key_usage().is_ok_and(|usage| usage.is_none_or(|it| it.value.key_cert_sign()));
    // An old root may be of version 1, which has no extensions.
    let is_old_root = below > 0 && certificate.extensions().is_empty() && certificate.subject() == certificate.issuer();
    let is_ca = may_sign && constraints.is_some_and(|it| it.ca);
    if !is_old_root && !is_ca {
        return Err(ChainError::NotACa { subject }.into());
    }
    if constraints.and_then(|it| it.path_len_constraint).is_some_and(|most| below > most as usize) {
        return Err(ChainError::PathTooLong { subject }.into());
    }
    let usage = certificate.extended_key_usage().ok().flatten().map(|it| it.value);
    if usage.is_some_and(|it| !(it.any || it.client_auth && it.server_auth)) {
        return Err(ChainError::WrongUsage { subject }.into());
    }
    let seconds = |time: x509_parser::time::ASN1Time| u64::try_from(time.timestamp()).unwrap_or(0);
    let (from, to) = (seconds(certificate.validity().not_before), seconds(certificate.validity().not_after));
    if from > now + ca::BACKDATE || to <= now + 1 {
        return Err(ChainError::NotValidNow { subject, from, to }.into());
    }
    Ok(to)
}

fn copy(attribute: &AttributeTypeAndValue<'_>) -> Option<(DnType, DnValue)> {
    let kind = DnType::from_oid(&attribute.attr_type().iter()?.collect::<Vec<_>>());
    let text = attribute.as_str().ok()?;
    let value = match attribute.attr_value().tag() {
        Tag::Utf8String => DnValue::Utf8String(text.into()),
        Tag::PrintableString => DnValue::PrintableString(text.try_into().ok()?),
        Tag::Ia5String => DnValue::Ia5String(text.try_into().ok()?),
        _ => return None,
    };
    Some((kind, value))
}
