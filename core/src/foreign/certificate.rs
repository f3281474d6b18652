//! The certificate of a foreign CA, and the check that it signed a client's certificate.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use rustls_pki_types::{CertificateDer, SignatureVerificationAlgorithm, UnixTime};
use webpki::{EndEntityCert, KeyUsage, ring};
use x509_parser::certificate::X509Certificate;
use x509_parser::der_parser::num_bigint::BigUint;
use x509_parser::oid_registry::{OID_EC_P256, OID_NIST_EC_P384};
use x509_parser::public_key::PublicKey;
use x509_parser::x509::{X509Name, X509Version};

use super::{CaName, CommonName, ForeignError, Serial};
use crate::cert::{self, CertificateError, Validity, certificates_from_pem};
use crate::text::{Excerpt, serde_as_text};
use crate::{Error, Fingerprint, Result, ca};

/// The most certificates that a client of a foreign CA may present, which is also the most that Java accepts.
pub const MAX_FOREIGN_CHAIN: usize = 10;

static ALGORITHMS: &[&dyn SignatureVerificationAlgorithm] = &[
    ring::ECDSA_P256_SHA256,
    ring::ECDSA_P256_SHA384,
    ring::ECDSA_P384_SHA256,
    ring::ECDSA_P384_SHA384,
    ring::RSA_PKCS1_2048_8192_SHA256,
    ring::RSA_PKCS1_2048_8192_SHA384,
    ring::RSA_PKCS1_2048_8192_SHA512,
    ring::RSA_PKCS1_2048_8192_SHA256_ABSENT_PARAMS,
    ring::RSA_PKCS1_2048_8192_SHA384_ABSENT_PARAMS,
    ring::RSA_PKCS1_2048_8192_SHA512_ABSENT_PARAMS,
    ring::RSA_PSS_2048_8192_SHA256_LEGACY_KEY,
    ring::RSA_PSS_2048_8192_SHA384_LEGACY_KEY,
    ring::RSA_PSS_2048_8192_SHA512_LEGACY_KEY,
];

pub(super) fn excerpt(name: &X509Name<'_>) -> Excerpt {
    Excerpt::of(&name.to_string())
}

/// The DER of each certificate in a file, which is PEM or a single certificate in DER.
fn certificates_in(file: &[u8]) -> Result<Vec<Vec<u8>>> {
    if cert::parse(file).is_ok() { Ok(vec![file.to_vec()]) } else { certificates_from_pem(file) }
}

fn check_key(certificate: &X509Certificate<'_>) -> Result<()> {
    let key = certificate.public_key();
    let curve = key.algorithm.parameters.as_ref().and_then(|parameters| parameters.as_oid().ok());
    let is_supported = match key.parsed() {
        Ok(PublicKey::RSA(key)) => (2048..=8192).contains(&BigUint::from_bytes_be(key.modulus).bits()),
        // ring reads only uncompressed points, which start with 4.
        Ok(PublicKey::EC(point)) => {
            point.data().first() == Some(&4) && curve.is_some_and(|it| it == OID_EC_P256 || it == OID_NIST_EC_P384)
        }
        _ => false,
    };
    if is_supported {
        Ok(())
    } else {
        Err(ForeignError::UnsupportedKey { subject: excerpt(certificate.subject()) }.into())
    }
}

/// The certificate of a CA of another PKI. It prints and parses as the base64 of its DER.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ForeignCertificate {
    der: Arc<[u8]>,
    /// The DER of the subject, by which a leaf names its issuer.
    subject: Arc<[u8]>,
    key: Fingerprint,
    validity: Validity,
}

impl ForeignCertificate {
    /// Reads a PEM or DER file. Of a chain it takes the CA at the bottom, since only that one signs leaves.
    pub fn from_file(file: &[u8]) -> Result<Self> {
        let mut ders = certificates_in(file)?;
        ders.sort();
        ders.dedup();
        let all = ders.iter().map(|der| cert::parse(der)).collect::<Result<Vec<_>>>()?;
        let is_issuer = |ca: &X509Certificate<'_>| {
            all.iter().any(|other| other.subject() != ca.subject() && other.issuer() == ca.subject())
        };
        match all.iter().filter(|it| !is_issuer(it)).collect::<Vec<_>>()[..] {
            [lowest] => Self::from_der(lowest.as_raw()),
            _ => Err(ForeignError::SeveralCas.into()),
        }
    }

    fn from_der(der: &[u8]) -> Result<Self> {
        let certificate = cert::parse(der)?;
        Ok(Self {
            der: der.into(),
            subject: certificate.subject().as_raw().into(),
            key: Fingerprint::of(&certificate.public_key().subject_public_key.data),
            validity: Validity::of(&certificate),
        })
    }

    /// The fingerprint of the CA's key, which identifies the CA.
    pub fn key(&self) -> Fingerprint {
        self.key
    }

    /// When the CA holds.
    pub fn validity(&self) -> Validity {
        self.validity
    }

    /// The subject, as text. It may hold any character.
    pub fn subject(&self) -> String {
        self.parsed().map(|it| it.subject().to_string()).unwrap_or_default()
    }

    pub(super) fn parsed(&self) -> Result<X509Certificate<'_>> {
        cert::parse(&self.der)
    }

    /// Refuses a certificate that no client could connect under, and one that a region made.
    pub(super) fn check_usable(&self, now: u64) -> Result<()> {
        let certificate = self.parsed()?;
        let subject = excerpt(certificate.subject());
        let signs = certificate.key_usage().is_ok_and(|usage| usage.is_none_or(|it| it.value.key_cert_sign()));
        let for_clients =
            certificate.extended_key_usage().is_ok_and(|it| it.is_none_or(|it| it.value.any || it.value.client_auth));
        if !(certificate.is_ca() && signs && for_clients) {
            return Err(ForeignError::NotACa { subject }.into());
        }
        if certificate.subject().iter_common_name().any(|it| it.as_str() == Ok(&ca::common_name(self.key))) {
            return Err(ForeignError::RegionsCa { subject }.into());
        }
        check_key(&certificate)?;
        // A CA may be listed ahead of its first day, so that its clients can start then.
        self.check_time(now.max(self.validity.not_before))
    }

    pub(crate) fn check_time(&self, at: u64) -> Result<()> {
        let (Validity { not_before, not_after }, subject) = (self.validity, || Excerpt::of(&self.subject()));
        match at {
            _ if at < not_before => Err(ForeignError::CaNotYetValid { subject: subject(), from: not_before }.into()),
            _ if at > not_after => Err(ForeignError::CaEnded { subject: subject(), at: not_after }.into()),
            _ => Ok(()),
        }
    }

    pub(crate) fn is_named_by(&self, leaf: &X509Certificate<'_>) -> bool {
        *self.subject == *leaf.issuer().as_raw()
    }

    /// Checks that this CA, which is listed as `name`, signed `leaf` directly and for a TLS client. Time is judged
    /// elsewhere, so the path is validated at the leaf's first second.
    pub(crate) fn check_leaf(&self, name: &CaName, leaf: &X509Certificate<'_>) -> Result<ForeignLeaf> {
        if leaf.version() != X509Version::V3 {
            return Err(ForeignError::Version1.into());
        }
        let (leaf_der, ca_der) = (CertificateDer::from(leaf.as_raw()), CertificateDer::from(&*self.der));
        let (name, validity) = (name.clone(), Validity::of(leaf));
        let start = UnixTime::since_unix_epoch(Duration::from_secs(validity.not_before));
        let verdict = EndEntityCert::try_from(&leaf_der).and_then(|certificate| {
            let anchors = [webpki::anchor_from_trusted_cert(&ca_der)?];
            certificate
                .verify_for_usage(ALGORITHMS, &anchors, &[], start, KeyUsage::client_auth(), None, None)
                .map(drop)
        });
        let signs = leaf.key_usage().is_ok_and(|usage| usage.is_none_or(|it| it.value.digital_signature()));
        let refusal = match verdict {
            Ok(()) if signs => {
                check_key(leaf)?;
                let name = CommonName::escape(cert::common_name(leaf.subject())?)?;
                return Ok(ForeignLeaf { name, serial: Serial::from_bytes(leaf.raw_serial())?, validity });
            }
            Ok(()) | Err(webpki::Error::CaUsedAsEndEntity | webpki::Error::RequiredEkuNotFoundContext(_)) => {
                ForeignError::NotForClients { name }
            }
            Err(
                webpki::Error::UnknownIssuer
                | webpki::Error::InvalidSignatureForPublicKey
                | webpki::Error::UnsupportedSignatureAlgorithmForPublicKeyContext(_),
            ) => ForeignError::NotSignedByCa { name },
            Err(webpki::Error::UnsupportedSignatureAlgorithmContext(_)) => ForeignError::UnsupportedSignature { name },
            Err(other) => ForeignError::InvalidLeaf { name, problem: other.to_string() },
        };
        Err(refusal.into())
    }

    /// The serial number of the first certificate in a PEM or DER file, if this CA signed it.
    pub(super) fn serial_in(&self, name: &CaName, file: &[u8]) -> Result<Serial> {
        let ders = certificates_in(file)?;
        let leaf = cert::parse(&ders[0])?;
        if !self.is_named_by(&leaf) || leaf.verify_signature(Some(self.parsed()?.public_key())).is_err() {
            return Err(ForeignError::NotSignedByCa { name: name.clone() }.into());
        }
        Serial::from_bytes(leaf.raw_serial())
    }
}

impl fmt::Display for ForeignCertificate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&STANDARD.encode(&self.der))
    }
}

impl FromStr for ForeignCertificate {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::from_der(&STANDARD.decode(text).map_err(|_| CertificateError::NotBase64)?)
    }
}

serde_as_text!(ForeignCertificate);

/// All that counts of a certificate that a foreign CA signed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct ForeignLeaf {
    pub(super) name: CommonName,
    pub(super) serial: Serial,
    pub(super) validity: Validity,
}
