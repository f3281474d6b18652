//! Judging the certificate of a broker's client, which a region or a foreign CA may have issued.

use x509_parser::certificate::X509Certificate;

use super::certificate::{ForeignLeaf, excerpt};
use super::{CaName, ForeignCa, ForeignCas, ForeignCertificate, ForeignError, MAX_FOREIGN_CHAIN, Serial};
use crate::bundle::RegionTrust;
use crate::{Bundle, Cause, Error, ErrorKind, Fingerprint, Identity, Peer, Region, Result, Tenant, cert};

/// A client's certificate that a bundle has accepted.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ClientPeer {
    /// A region issued it.
    Enrolled(Peer),
    /// A foreign CA issued it.
    Foreign(ForeignPeer),
}

/// A certificate that a listed CA signed within its region's scope, and that was neither revoked nor expired when it
/// was judged. It is not a [`Peer`], so it can only connect: it signs no message or ticket, and is never a server.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ForeignPeer {
    identity: Identity,
    leaf: ForeignLeaf,
    ca: CaName,
    issuer: Fingerprint,
    not_after: u64,
}

impl ForeignPeer {
    /// Who the client is.
    pub fn identity(&self) -> &Identity {
        &self.identity
    }

    /// The name under which its CA is listed.
    pub fn ca(&self) -> &CaName {
        &self.ca
    }

    /// The certificate's serial number.
    pub fn serial(&self) -> &Serial {
        &self.leaf.serial
    }

    /// The last second at which both the certificate and its CA hold.
    pub fn not_after(&self) -> u64 {
        self.not_after
    }
}

impl RegionTrust {
    /// Whether `key` is the region's own, or that of a CA which it has or has distrusted.
    pub(super) fn has_key(&self, key: Fingerprint) -> bool {
        let record = self.record.as_deref();
        self.key == key
            || record.is_some_and(|it| it.cas.iter().any(|ca| ca.key() == key) || it.revoked.cas.contains_key(&key))
    }

    pub(super) fn speaks_for(&self, tenant: &Tenant) -> bool {
        tenant.is_ordinary() && self.scope.as_ref().is_some_and(|scope| scope.contains(tenant.as_str()))
    }
}

/// What one region says of one CA.
#[derive(Clone, Copy)]
struct Listing<'a> {
    region: &'a Region,
    cas: &'a ForeignCas,
    ca: &'a ForeignCa,
    in_scope: bool,
}

impl<'a> Listing<'a> {
    fn of((region, trust): (&'a Region, &'a RegionTrust), key: Fingerprint) -> Option<Self> {
        let cas = &trust.record.as_ref()?.foreign_cas;
        let ca = cas.cas.get(&key).filter(|ca| ca.certificate.as_ref().is_none_or(|it| it.key() == key))?;
        Some(Self { region, cas, ca, in_scope: trust.speaks_for(&ca.tenant) })
    }

    fn counts(&self) -> bool {
        self.in_scope && self.ca.certificate.is_some()
    }

    /// Why it does not [count](Self::counts).
    fn refusal(&self) -> ForeignError {
        let (name, region) = (self.ca.name.clone(), self.region.clone());
        match self.ca.certificate {
            Some(_) => ForeignError::OutOfScope { name, region, tenant: self.ca.tenant.clone() },
            None => ForeignError::Removed { name, region },
        }
    }
}

impl Bundle {
    /// Judges the DER chain of a broker's client, leaf first. Only the leaf counts.
    ///
    /// A leaf that a region signed is judged as that region's alone, even if the region's CA is under a listed one.
    pub fn verify_client(&self, chain: &[impl AsRef<[u8]>], now: u64) -> Result<ClientPeer> {
        let refusal = match self.verify(chain, now) {
            Ok(peer) => return Ok(ClientPeer::Enrolled(peer)),
            Err(refusal) => refusal,
        };
        let leaf = chain.first().filter(|_| chain.len() <= MAX_FOREIGN_CHAIN).map(|leaf| cert::parse(leaf.as_ref()));
        let Some(Ok(leaf)) = leaf else { return Err(refusal) };
        match self.verify_foreign(&leaf, now) {
            Some(verdict) => verdict.map(ClientPeer::Foreign),
            // Where foreign CAs are in use, it would mislead to say which of a region's attributes the subject lacks.
            None if refusal.kind() != ErrorKind::Untrusted && self.is_stranger(&leaf) => {
                Err(ForeignError::UnknownIssuer { issuer: excerpt(leaf.issuer()) }.into())
            }
            None => Err(refusal),
        }
    }

    fn is_stranger(&self, leaf: &X509Certificate<'_>) -> bool {
        crate::Leaf::from_der(leaf.as_raw()).is_err() && self.foreign_lists().any(|(_, cas)| !cas.cas.is_empty())
    }

    fn foreign_lists(&self) -> impl Iterator<Item = (&RegionTrust, &ForeignCas)> {
        self.regions().filter_map(|(_, trust)| Some((trust, &trust.record.as_ref()?.foreign_cas)))
    }

    /// There is no verdict unless a trusted region lists a CA with the name of the leaf's issuer.
    fn verify_foreign(&self, leaf: &X509Certificate<'_>, now: u64) -> Option<Result<ForeignPeer>> {
        let listed = self.foreign_lists().filter(|(trust, _)| trust.scope.is_some()).flat_map(|(_, cas)| cas.listed());
        let mut keys: Vec<_> = listed.filter(|(_, it)| it.is_named_by(leaf)).map(|(_, it)| it.key()).collect();
        keys.sort();
        keys.dedup();
        keys.retain(|key| !self.regions().any(|(_, trust)| trust.has_key(*key)));

        // CAs with different keys may share a subject. The refusal by the one that did sign says the most.
        let rank = |refusal: &Error| match refusal.cause() {
            Some(Cause::Foreign(ForeignError::NotSignedByCa { .. })) => 0,
            Some(Cause::Foreign(ForeignError::OutOfScope { .. })) => 1,
            _ => 2,
        };
        let mut refusals = Vec::new();
        for key in keys {
            match self.verify_under(key, leaf, now) {
                Ok(peer) => return Some(Ok(peer)),
                Err(refusal) => refusals.push(refusal),
            }
        }
        refusals.into_iter().max_by_key(rank).map(Err)
    }

    fn verify_under(&self, issuer: Fingerprint, leaf: &X509Certificate<'_>, now: u64) -> Result<ForeignPeer> {
        let unknown = || ForeignError::UnknownIssuer { issuer: excerpt(leaf.issuer()) };
        let listings = self.listings(issuer);
        let (Listing { region, cas, ca, .. }, certificate) = self.governing(&listings, unknown)?;
        let leaf = certificate.check_leaf(&ca.name, leaf)?;
        let identity = Identity::foreign(ca.tenant.clone(), cas.origin(region, ca, issuer), &leaf.name);
        let not_after = leaf.validity.not_after.min(certificate.validity().not_after);
        let peer = ForeignPeer { identity, leaf, ca: ca.name.clone(), issuer, not_after };
        self.recheck_foreign(&peer, now).map(|()| peer)
    }

    /// Judges a foreign peer again, against this bundle and at the time `at`, with no signature check.
    pub fn recheck_foreign(&self, peer: &ForeignPeer, at: u64) -> Result<()> {
        let (who, leaf, listings) = (&peer.identity, &peer.leaf, self.listings(peer.issuer));
        let rebound = || ForeignError::Rebound { who: who.clone() };
        let (Listing { region, cas, ca, .. }, certificate) = self.governing(&listings, rebound)?;
        if ca.tenant != who.tenant || cas.origin(region, ca, peer.issuer) != who.region {
            return Err(rebound().into());
        }
        // A region's revocations outlast its listing, so that they still hold when another region lists the CA.
        let has_a_say = |it: &&Listing<'_>| it.region == self.region() || it.in_scope && it.ca.tenant == who.tenant;
        let revokes =
            |it: &Listing<'_>| it.ca.serials.contains_key(&leaf.serial) || it.ca.agents.contains_key(&leaf.name);
        if listings.iter().filter(has_a_say).any(revokes) {
            return Err(ForeignError::Revoked { who: who.clone(), serial: leaf.serial.clone() }.into());
        }
        certificate.check_time(at)?;
        if at > peer.not_after {
            return Err(ForeignError::LeafEnded { who: who.clone(), at: peer.not_after }.into());
        }
        leaf.validity.check(who, at)
    }

    /// What regions say of the CA with this key: the own region first, and then the others by name. If the own region
    /// lists the CA, no other has a say.
    fn listings(&self, key: Fingerprint) -> Vec<Listing<'_>> {
        let own = self.get(self.region().as_str()).and_then(|trust| Listing::of((self.region(), trust), key));
        if let Some(own) = own.filter(Listing::counts) {
            return vec![own];
        }
        let mut listings: Vec<_> = self.regions().filter_map(|region| Listing::of(region, key)).collect();
        listings.sort_by_key(|it| (it.region != self.region(), it.region));
        listings
    }

    /// The listing that gives the CA's leaves their identity here.
    fn governing<'a>(
        &self,
        listings: &[Listing<'a>],
        unlisted: impl FnOnce() -> ForeignError,
    ) -> Result<(Listing<'a>, &'a ForeignCertificate)> {
        let mut counting = listings.iter().filter(|it| it.counts());
        let Some((first, certificate)) = counting.next().and_then(|it| Some((*it, it.ca.certificate.as_ref()?))) else {
            return Err(listings.first().map_or_else(unlisted, Listing::refusal).into());
        };
        // A CA's certificate is public, so listing it proves nothing about whose it is.
        if let Some(other) = counting.find(|it| it.ca.tenant != first.ca.tenant) {
            return Err(ForeignError::Contested { one: first.region.clone(), other: other.region.clone() }.into());
        }
        // The revocations of a CA that was barred here are gone, so another region's listing must not revive it.
        match listings.iter().find(|it| it.region == self.region() && it.ca.barred) {
            Some(own) => Err(own.refusal().into()),
            None => Ok((first, certificate)),
        }
    }
}
