//! A region CA in a host program, which enrols nodes over a handshake of its own. Everything in and out is text.
//!
//! The CA rolls over by the clock. Each later key is derived from the first, so the host stores nothing new, and every
//! process that holds the same PEM comes to the same keys. Nodes keep the first key as their pin.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use zeroize::Zeroizing;

use crate::bundle::{RegionUpdate, Update};
use crate::ca::{self, BACKDATE, LeafSpec, RegionCa};
use crate::cert::{CaCertificate, Validity, certificates_from_pem};
use crate::group_key::Seed;
use crate::record::{MAX_CAS, Record, Revocations};
use crate::{Bundle, ErrorKind, Fingerprint, Identity, Leaf, Region, Result, SigningKey, Uid, statement};

const DAY: u64 = 24 * 60 * 60;
/// The seconds for which a leaf holds, unless its issuer says otherwise.
pub const LEAF_LIFETIME: u64 = DAY;
const CA_LIFETIME: u64 = 365 * DAY;
/// How long before a CA's end its successor is published. The successor signs from half-way through this time.
const CA_OVERLAP: u64 = 30 * DAY;
const MAX_MESSAGE_AGE: u64 = 14 * DAY;

/// A region's CA and its key.
pub struct HostCa {
    region: Region,
    first: Arc<RegionCa>,
    /// The later CAs that have been needed, by number. They are kept because each signing gives other bytes.
    later: Mutex<BTreeMap<u64, Arc<RegionCa>>>,
}

impl HostCa {
    /// A new CA. It and each of its successors hold for a year.
    pub fn generate(region: &str, now: u64) -> Result<Self> {
        let region = region.parse()?;
        Ok(Self { first: RegionCa::generate(&region, now, CA_LIFETIME)?.into(), region, later: Mutex::default() })
    }

    /// The CA of `region` from PEM that holds its certificate and its private key.
    pub fn from_pem(region: &str, pem: &[u8]) -> Result<Self> {
        let region: Region = region.parse()?;
        let certificate = CaCertificate::from_der(&certificates_from_pem(pem)?[0])?;
        let first = RegionCa::new(region.clone(), certificate, SigningKey::from_pem(pem)?)?.into();
        Ok(Self { first, region, later: Mutex::default() })
    }

    /// The first certificate and its private key, for [`from_pem`](Self::from_pem). It never changes.
    pub fn to_pem(&self) -> Zeroizing<String> {
        Zeroizing::new(self.first.certificate().to_pem() + &self.first.key().to_pem())
    }

    /// The PEM certificates that a stock client must trust at the time `now`: one, or two during a rollover.
    pub fn certificates(&self, now: u64) -> Result<String> {
        let current = self.published(now)?.into_iter().filter(|ca| now <= ca.validity().not_after);
        Ok(current.map(|ca| ca.to_pem()).collect())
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
        let signing = self.ca(self.newest(now.saturating_sub(self.overlap() / 2)))?;
        signing.issue(LeafSpec { identity: &identity, uid: &Uid::random()?, key: &key, hosts, lifetime }, now)
    }

    /// The `bundle.json` of a node that trusts this CA alone, and none of the enrolments with the `revoked` UIDs.
    pub fn bundle(&self, revoked: &[String], now: u64) -> Result<String> {
        let (key, cas) = (self.first.key(), self.published(now)?);
        let until = cas.iter().map(|ca| ca.validity().not_after).max().unwrap_or(now) + MAX_MESSAGE_AGE;
        let nodes = revoked.iter().map(|uid| Ok((uid.parse()?, until))).collect::<Result<_>>()?;
        let revoked = Revocations { nodes, ..Revocations::default() };
        let record = Record::new(self.region.clone(), now * 1000, cas, revoked, MAX_MESSAGE_AGE);
        let pin = key.public().fingerprint();
        let own = RegionUpdate::new(self.region.clone(), pin, None, Some(record.sign(key)?));
        let update = Update { since: 0, cursor: record.sequence, regions: vec![own], policies: None };
        let (bundle, _) = Bundle::new(self.region.clone(), pin).apply(&statement::sign_with_key(&update, key)?, now)?;
        Ok(String::from_utf8_lossy(&bundle.to_json()?).into_owned())
    }

    /// When the first CA was made, and for how many seconds each CA holds.
    fn schedule(&self) -> (u64, u64) {
        let Validity { not_before, not_after } = self.first.certificate().validity();
        (not_before + BACKDATE, not_after.saturating_sub(not_before + BACKDATE).max(2))
    }

    fn overlap(&self) -> u64 {
        CA_OVERLAP.min(self.schedule().1 / 2)
    }

    /// The number of the newest CA that is published at this time. The first is 0.
    fn newest(&self, time: u64) -> u64 {
        let (start, lifetime) = self.schedule();
        time.saturating_sub(start) / (lifetime - self.overlap())
    }

    /// The CAs whose leaves or signatures may verify at this time, oldest first.
    fn published(&self, now: u64) -> Result<Vec<CaCertificate>> {
        let (newest, mut cas) = (self.newest(now), Vec::new());
        let oldest = self.newest(now.saturating_sub(self.schedule().1 + MAX_MESSAGE_AGE));
        for number in oldest.max(newest.saturating_sub(MAX_CAS as u64 - 1))..=newest {
            cas.push(self.ca(number)?.certificate().clone());
        }
        cas.retain(|ca| now <= ca.validity().not_after + MAX_MESSAGE_AGE);
        self.later.lock().unwrap_or_else(PoisonError::into_inner).retain(|number, _| *number >= oldest);
        Ok(cas)
    }

    fn ca(&self, number: u64) -> Result<Arc<RegionCa>> {
        let mut later = self.later.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(ca) = if number == 0 { Some(&self.first) } else { later.get(&number) } {
            return Ok(ca.clone());
        }
        let material = Zeroizing::new([b"tenantry-host-ca", &self.first.key().scalar()?[..]].concat());
        let key = Seed(Zeroizing::new(Fingerprint::of(&material).0)).key(number)?;
        let (start, lifetime) = self.schedule();
        let ca = RegionCa::self_signed(&self.region, key, start + number * (lifetime - self.overlap()), lifetime)?;
        Ok(later.entry(number).or_insert(ca.into()).clone())
    }
}
