//! Judging a leaf: its issuer, its issuer's scope, revocation and time, in one call.

use std::time::Duration;

use rustls_pki_types::{CertificateDer, ServerName, UnixTime};
use webpki::{EndEntityCert, KeyUsage};

use super::Bundle;
use crate::cert::{CaCertificate, MAX_CHAIN};
use crate::record::Record;
use crate::text::Quoted;
use crate::{Error, ErrorKind, Fingerprint, Identity, Leaf, Region, Result, TenantSet};

/// A leaf that a trusted CA signed within its scope, and that was neither revoked nor expired when it was judged.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Peer {
    leaf: Leaf,
    issuer: Fingerprint,
}

impl Peer {
    /// Who the peer is.
    pub fn identity(&self) -> &Identity {
        self.leaf.identity()
    }

    /// The peer's certificate.
    pub fn leaf(&self) -> &Leaf {
        &self.leaf
    }

    /// The fingerprint of the CA key that signed the leaf.
    pub fn issuer(&self) -> Fingerprint {
        self.issuer
    }
}

/// Which region may vouch for a server.
#[derive(Clone, Copy, Debug)]
pub enum ServerRegion<'a> {
    /// The node's own.
    Own,
    /// This one.
    Named(&'a Region),
    /// Any trusted region. Only a bridge uses this, since it carries no more than the peer's region is allowed.
    Any,
}

impl Bundle {
    /// Judges a DER chain, leaf first. Regions have no intermediate CAs, so only the leaf counts.
    pub fn verify(&self, chain: &[impl AsRef<[u8]>], now: u64) -> Result<Peer> {
        self.verify_leaf(leaf_of(chain)?, now)
    }

    /// Judges a leaf's validity at the time `at`, and its scope and revocation as they are now.
    pub fn verify_leaf(&self, leaf: Leaf, at: u64) -> Result<Peer> {
        self.verify_for(leaf, KeyUsage::client_auth(), at)
    }

    /// Judges the chain of a broker that was dialled as `host`.
    pub fn verify_server(
        &self,
        chain: &[impl AsRef<[u8]>],
        host: &str,
        from: ServerRegion<'_>,
        now: u64,
    ) -> Result<Peer> {
        let leaf = leaf_of(chain)?;
        let identity = leaf.identity();
        if !identity.tenant.is_broker() {
            let message = format!("the server is {identity}, not a broker; enrol it with a --broker token");
            return Err(ErrorKind::WrongPurpose.because(message));
        }
        let wanted = match from {
            ServerRegion::Own => &self.region,
            ServerRegion::Named(region) => region,
            ServerRegion::Any => &identity.region,
        };
        if identity.region != *wanted {
            let message = format!("the server is {identity}, not of region '{wanted}'; name its region to connect");
            return Err(ErrorKind::OutOfScope.because(message));
        }
        let peer = self.verify_for(leaf, KeyUsage::server_auth(), now)?;
        let der = CertificateDer::from(peer.leaf.der());
        let name = ServerName::try_from(host.trim_start_matches('[').trim_end_matches(']'));
        let certificate = EndEntityCert::try_from(&der);
        if !name.is_ok_and(|name| certificate.is_ok_and(|it| it.verify_is_valid_for_subject_name(&name).is_ok())) {
            return Err(ErrorKind::Untrusted.because(format!(
                "the certificate of {} does not list the host {}; dial a host that its token named with --host",
                peer.identity(),
                Quoted(host),
            )));
        }
        Ok(peer)
    }

    /// Judges a peer again, against this bundle and at the time `at`, with no signature check or allocation.
    pub fn recheck(&self, peer: &Peer, at: u64) -> Result<()> {
        let identity = peer.identity();
        let (scope, record) = self.trusted(&identity.region)?;
        let ca = record.cas.iter().find(|ca| ca.key() == peer.issuer).ok_or_else(|| unknown_issuer(identity))?;
        if identity.tenant.is_ordinary() && !scope.contains(identity.tenant.as_str()) {
            return Err(ErrorKind::OutOfScope.because(format!(
                "region '{}' may not speak for tenant '{}' here; a global must grant it that tenant",
                identity.region, identity.tenant,
            )));
        }
        if record.revoked.bars(&peer.leaf) {
            return Err(ErrorKind::Revoked.because(format!("{identity} is revoked; enrol again with a new token")));
        }
        peer.leaf.validity().check(identity, at)?;
        // A leaked CA key can date a leaf at will, so the CA's own end counts too.
        if at > ca.validity().not_after {
            return Err(ErrorKind::Expired.because(format!("the CA of {identity} has ended; renew the certificate")));
        }
        Ok(())
    }

    /// The scope and record of a region that is trusted.
    pub(crate) fn trusted(&self, region: &Region) -> Result<(&TenantSet, &Record)> {
        let trust = self.get(region.as_str()).and_then(|it| Some((it.scope.as_ref()?, it.record.as_deref()?)));
        trust.ok_or_else(|| {
            ErrorKind::Untrusted.because(format!("region '{region}' is not trusted here; join both to a global"))
        })
    }

    fn verify_for(&self, leaf: Leaf, usage: KeyUsage, at: u64) -> Result<Peer> {
        // Only the CAs of the region that the subject names are tried, which binds each CA to its region's name.
        let (_, record) = self.trusted(&leaf.identity().region)?;
        let issuer = record.cas.iter().rev().find(|ca| signed_by(&leaf, ca, usage));
        let peer = Peer { issuer: issuer.ok_or_else(|| unknown_issuer(leaf.identity()))?.key(), leaf };
        self.recheck(&peer, at)?;
        Ok(peer)
    }
}

fn leaf_of(chain: &[impl AsRef<[u8]>]) -> Result<Leaf> {
    match chain {
        [] => Err(ErrorKind::Untrusted.because("no certificate was presented; connect with key.pem and cert.pem")),
        [leaf, rest @ ..] if rest.len() < MAX_CHAIN => Leaf::from_der(leaf.as_ref()),
        _ => Err(ErrorKind::TooLarge.because(format!("the chain has more than {MAX_CHAIN} certificates"))),
    }
}

/// Validates the path at the leaf's first second, so that time is judged in one place, with one message.
fn signed_by(leaf: &Leaf, ca: &CaCertificate, usage: KeyUsage) -> bool {
    let (leaf_der, ca_der) = (CertificateDer::from(leaf.der()), CertificateDer::from(ca.der()));
    let (Ok(certificate), Ok(anchor)) = (EndEntityCert::try_from(&leaf_der), webpki::anchor_from_trusted_cert(&ca_der))
    else {
        return false;
    };
    let start = UnixTime::since_unix_epoch(Duration::from_secs(leaf.validity().not_before));
    certificate.verify_for_usage(&[webpki::ring::ECDSA_P256_SHA256], &[anchor], &[], start, usage, None, None).is_ok()
}

fn unknown_issuer(identity: &Identity) -> Error {
    ErrorKind::Untrusted.because(format!(
        "no current CA of region '{}' signed the certificate of {identity} for this use; renew it, or enrol again",
        identity.region,
    ))
}
