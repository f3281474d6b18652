//! Reading a foreign CA's certificate revocation list.

use x509_parser::oid_registry::{OID_PKCS1_SHA1WITHRSA, OID_SHA1_WITH_RSA, OID_X509_EXT_ISSUER};
use x509_parser::revocation_list::CertificateRevocationList;
use x509_parser::x509::ReasonCode;

use super::certificate::excerpt;
use super::{ForeignCertificate, ForeignError, Serial};
use crate::error::check_size;
use crate::{Fingerprint, Result, text};

/// The most bytes in a CRL file.
pub const MAX_CRL: usize = 1 << 20;

/// The serial numbers in a CRL whose signature has been checked.
#[derive(Clone, Debug)]
pub struct Crl {
    pub(super) issuer: Fingerprint,
    pub(super) serials: Vec<Serial>,
    next_update: Option<u64>,
}

fn parse(der: &[u8]) -> Result<CertificateRevocationList<'_>> {
    match x509_parser::parse_x509_crl(der) {
        Ok(([], list)) => Ok(list),
        _ => Err(ForeignError::NotACrl.into()),
    }
}

impl Crl {
    /// Reads a PEM or DER file that `ca` signed. A PEM file may also hold the CRLs of other CAs, which are skipped.
    pub fn from_file(file: &[u8], ca: &ForeignCertificate) -> Result<Self> {
        check_size("the CRL", file.len(), MAX_CRL)?;
        let blocks;
        let mut lists = if let Ok(list) = parse(file) {
            vec![list]
        } else {
            blocks = text::pem_blocks(file)?;
            let lists = blocks.iter().filter(|block| block.tag() == "X509 CRL");
            lists.map(|block| parse(block.contents())).collect::<Result<_>>()?
        };
        if lists.is_empty() {
            return Err(ForeignError::NotACrl.into());
        }
        let certificate = ca.parsed()?;
        let subject = excerpt(certificate.subject());
        lists.retain(|list| list.issuer().as_raw() == certificate.subject().as_raw());
        if lists.is_empty() {
            return Err(ForeignError::CrlOfOtherCa { subject }.into());
        }

        let mut crl = Self { issuer: ca.key(), serials: Vec::new(), next_update: None };
        for list in lists {
            let uses_sha1 = [OID_PKCS1_SHA1WITHRSA, OID_SHA1_WITH_RSA].contains(&list.signature_algorithm.algorithm);
            if uses_sha1 || list.verify_signature(certificate.public_key()).is_err() {
                return Err(ForeignError::CrlSignature { subject }.into());
            }
            crl.next_update = crl.next_update.max(list.next_update().and_then(|at| at.timestamp().try_into().ok()));
            for entry in list.iter_revoked_certificates() {
                if entry.extensions().iter().any(|extension| extension.oid == OID_X509_EXT_ISSUER) {
                    return Err(ForeignError::IndirectCrl.into());
                }
                // A delta CRL gives this reason for a certificate that is not revoked.
                if entry.reason_code().is_none_or(|(_, reason)| reason != ReasonCode::RemoveFromCRL) {
                    crl.serials.push(Serial::from_bytes(entry.raw_serial())?);
                }
            }
        }
        Ok(crl)
    }

    /// The time by which the CA promised a newer list.
    pub fn next_update(&self) -> Option<u64> {
        self.next_update
    }
}
