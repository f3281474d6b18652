//! Reading certificates. Nothing here decides trust: [`Bundle::verify`](crate::Bundle::verify) does.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use x509_parser::certificate::X509Certificate;
use x509_parser::x509::{X509Name, X509Version};

use crate::error::{area_errors, check_size};
use crate::text::{self, Quoted, serde_as_text, timestamp};
use crate::{Error, Fingerprint, Groups, Identity, PublicKey, Result, SigningKey, Uid};

/// The most bytes in one certificate or certificate request.
pub const MAX_CERTIFICATE: usize = 16 << 10;
/// The most certificates in a chain.
pub const MAX_CHAIN: usize = 4;

const CN: &[u64] = &[2, 5, 4, 3];
const O: &[u64] = &[2, 5, 4, 10];
const OU: &[u64] = &[2, 5, 4, 11];
pub(crate) const UID: &[u64] = &[0, 9, 2342, 19200300, 100, 1, 1];

area_errors! {
    /// Why a certificate cannot be read, or does not hold at some time.
    Certificate: CertificateError {
        NotPem => Malformed("no complete BEGIN CERTIFICATE block was found; give a PEM file"),
        NotBase64 => Malformed("the certificate is not base64"),
        NotDer => Malformed("the certificate is not valid X.509 DER"),
        Subject { label: &'static str, problem: &'static str } =>
            Malformed("the certificate's subject has {problem} {label}; it needs exactly one"),
        Name { label: &'static str, error: Error } => Malformed("the certificate's {label}: {error}"),
        Version1 => Malformed("it is an X.509 version 1 certificate, which no region issues; enrol with a token"),
        NotACa => WrongPurpose("the certificate is not a CA's"),
        OtherKey => InvalidArgument("the private key does not belong to the certificate"),
        NotYetValid { whose: Identity, not_before: u64, at: u64 } => Clock(
            "the certificate of {whose} starts at {}, and this clock says {}; set the clock on both machines",
            timestamp(*not_before),
            timestamp(*at),
        ),
        Expired { whose: Identity, not_after: u64, at: u64 } => Expired(
            "the certificate of {whose} expired at {}, and this clock says {}; renew it with `tenantry refresh`",
            timestamp(*not_after),
            timestamp(*at),
        ),
    }
}

pub(crate) fn parse(der: &[u8]) -> Result<X509Certificate<'_>> {
    check_size("the certificate", der.len(), MAX_CERTIFICATE)?;
    match x509_parser::parse_x509_certificate(der) {
        Ok(([], certificate)) => Ok(certificate),
        _ => Err(CertificateError::NotDer.into()),
    }
}

fn attribute<'a>(subject: &'a X509Name<'_>, label: &'static str, oid: &[u64]) -> Result<&'a str> {
    let mut found = subject
        .iter_attributes()
        .filter(|attribute| attribute.attr_type().iter().is_some_and(|arcs| arcs.eq(oid.iter().copied())));
    let problem = match (found.next().map(|attribute| attribute.as_str()), found.next()) {
        (Some(Ok(value)), None) => return Ok(value),
        (None, _) => "no",
        (Some(_), Some(_)) => "more than one",
        (Some(Err(_)), None) => "an unreadable",
    };
    Err(CertificateError::Subject { label, problem }.into())
}

pub(crate) fn common_name<'a>(subject: &'a X509Name<'_>) -> Result<&'a str> {
    attribute(subject, "CN", CN)
}

fn name<T: FromStr<Err = Error>>(subject: &X509Name<'_>, label: &'static str, oid: &[u64]) -> Result<T> {
    let malformed = |error| CertificateError::Name { label, error }.into();
    attribute(subject, label, oid)?.parse().map_err(malformed)
}

fn identity(subject: &X509Name<'_>) -> Result<Identity> {
    Ok(Identity { tenant: name(subject, "O", O)?, region: name(subject, "OU", OU)?, agent: name(subject, "CN", CN)? })
}

/// The identity and validity that a certificate of any PKI claims.
pub(crate) fn claims(der: &[u8]) -> Result<(Identity, Validity)> {
    let certificate = parse(der)?;
    Ok((identity(certificate.subject())?, Validity::of(&certificate)))
}

/// A certificate's subject and fingerprint for a log line, whatever the bytes hold.
pub fn describe(der: &[u8]) -> String {
    let subject = parse(der).map_or_else(|_| "unreadable".to_owned(), |parsed| parsed.subject().to_string());
    format!("subject {} fingerprint {}", Quoted(&subject), Fingerprint::of(der))
}

/// The DER of every certificate in a PEM file. There is at least one.
pub fn certificates_from_pem(file: &[u8]) -> Result<Vec<Vec<u8>>> {
    let blocks = text::pem_blocks(file)?.into_iter().filter(|block| block.tag() == "CERTIFICATE");
    let certificates: Vec<_> = blocks.map(pem::Pem::into_contents).collect();
    if certificates.is_empty() {
        return Err(CertificateError::NotPem.into());
    }
    Ok(certificates)
}

/// When a certificate holds, in Unix seconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Validity {
    /// The first second at which it holds.
    pub not_before: u64,
    /// The last second at which it holds.
    pub not_after: u64,
}

impl Validity {
    pub(crate) fn of(certificate: &X509Certificate<'_>) -> Self {
        let seconds = |time: x509_parser::time::ASN1Time| u64::try_from(time.timestamp()).unwrap_or(0);
        let validity = certificate.validity();
        Self { not_before: seconds(validity.not_before), not_after: seconds(validity.not_after) }
    }

    /// Whether `at` lies within.
    pub fn contains(self, at: u64) -> bool {
        (self.not_before..=self.not_after).contains(&at)
    }

    pub(crate) fn check(self, whose: &Identity, at: u64) -> Result<()> {
        if at < self.not_before {
            return Err(CertificateError::NotYetValid { whose: whose.clone(), not_before: self.not_before, at }.into());
        }
        if at > self.not_after {
            return Err(CertificateError::Expired { whose: whose.clone(), not_after: self.not_after, at }.into());
        }
        Ok(())
    }
}

/// A well-formed leaf certificate. What it says is only a claim until a bundle has verified it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Leaf {
    der: Arc<[u8]>,
    identity: Identity,
    uid: Uid,
    groups: Groups,
    key: PublicKey,
    validity: Validity,
}

impl Leaf {
    /// Reads a DER certificate. Subject attributes may come in any order; a missing or repeated one is refused.
    pub fn from_der(der: &[u8]) -> Result<Self> {
        let certificate = parse(der)?;
        if certificate.version() != X509Version::V3 {
            return Err(CertificateError::Version1.into());
        }
        Ok(Self {
            identity: identity(certificate.subject())?,
            uid: name(certificate.subject(), "UID", UID)?,
            groups: Groups::of(&certificate)?,
            key: PublicKey::from_spki(certificate.public_key())?,
            validity: Validity::of(&certificate),
            der: der.into(),
        })
    }

    /// Reads the first certificate of a PEM file.
    pub fn from_pem(file: &[u8]) -> Result<Self> {
        Self::from_der(&certificates_from_pem(file)?[0])
    }

    /// The certificate as DER.
    pub fn der(&self) -> &[u8] {
        &self.der
    }

    /// The certificate as PEM.
    pub fn to_pem(&self) -> String {
        text::to_pem("CERTIFICATE", &self.der)
    }

    /// Whom the subject names.
    pub fn identity(&self) -> &Identity {
        &self.identity
    }

    /// The enrolment that this leaf belongs to.
    pub fn uid(&self) -> &Uid {
        &self.uid
    }

    /// The groups that the agent's token fixed.
    pub fn groups(&self) -> &Groups {
        &self.groups
    }

    /// The certified key.
    pub fn key(&self) -> &PublicKey {
        &self.key
    }

    /// When the leaf holds.
    pub fn validity(&self) -> Validity {
        self.validity
    }
}

/// A well-formed CA certificate. It prints and parses as the base64 of its DER.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CaCertificate {
    der: Arc<[u8]>,
    key: Fingerprint,
    validity: Validity,
}

impl CaCertificate {
    /// Reads a DER certificate that has the CA bit and a P-256 key.
    pub fn from_der(der: &[u8]) -> Result<Self> {
        let certificate = parse(der)?;
        if !certificate.is_ca() {
            return Err(CertificateError::NotACa.into());
        }
        let key = PublicKey::from_spki(certificate.public_key())?.fingerprint();
        Ok(Self { der: der.into(), key, validity: Validity::of(&certificate) })
    }

    /// The certificate as DER.
    pub fn der(&self) -> &[u8] {
        &self.der
    }

    /// The certificate as PEM.
    pub fn to_pem(&self) -> String {
        text::to_pem("CERTIFICATE", &self.der)
    }

    /// The fingerprint of the CA's key, which identifies the CA.
    pub fn key(&self) -> Fingerprint {
        self.key
    }

    /// When the CA holds.
    pub fn validity(&self) -> Validity {
        self.validity
    }
}

/// Prints and parses a certificate type as the base64 of its DER, as in a JWS `x5c`.
macro_rules! as_base64 {
    ($type:ty) => {
        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(&STANDARD.encode(&self.der))
            }
        }

        impl FromStr for $type {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self> {
                Self::from_der(&STANDARD.decode(text).map_err(|_| CertificateError::NotBase64)?)
            }
        }

        serde_as_text!($type);
    };
}

as_base64!(Leaf);
as_base64!(CaCertificate);

/// A leaf together with its private key.
#[derive(Clone, Debug)]
pub struct Credential {
    leaf: Leaf,
    key: Arc<SigningKey>,
    chain: Arc<[Vec<u8>]>,
}

impl Credential {
    /// Pairs a leaf with its key, refusing any other key.
    pub fn new(leaf: Leaf, key: Arc<SigningKey>) -> Result<Self> {
        if leaf.key() != key.public() {
            return Err(CertificateError::OtherKey.into());
        }
        Ok(Self { leaf, key, chain: [].into() })
    }

    /// The same, with the DER certificates that lead from the leaf to a root.
    #[must_use]
    pub fn with_chain(self, chain: impl IntoIterator<Item = Vec<u8>>) -> Self {
        Self { chain: chain.into_iter().take(MAX_CHAIN - 1).collect(), ..self }
    }

    /// The certificates that lead from the leaf to a company's or a fabric's root, if there is one.
    pub fn chain(&self) -> &[Vec<u8>] {
        &self.chain
    }

    /// What the holder presents in a TLS handshake: the DER of the leaf, and then its [chain](Self::chain).
    pub fn certificates(&self) -> impl Iterator<Item = &[u8]> {
        std::iter::once(self.leaf.der()).chain(self.chain.iter().map(Vec::as_slice))
    }

    /// The certificate.
    pub fn leaf(&self) -> &Leaf {
        &self.leaf
    }

    /// The private key.
    pub fn key(&self) -> &Arc<SigningKey> {
        &self.key
    }
}
