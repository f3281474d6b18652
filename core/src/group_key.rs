//! The keys of groups: how a region makes one, publishes its public half, and hands the private half to a member.
//!
//! Each region in which a group has members keeps a key of its own for it, so no private key ever leaves its region.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use hpke::{Kem as _, Serializable};
use p256::pkcs8::EncodePrivateKey;
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use crate::message::check_not_ahead;
use crate::seal::{self, Kem, MAX_RECIPIENTS, RecipientKey, SealError};
use crate::statement::{self, Claims};
use crate::text::{self, Quoted, serde_as_text};
use crate::{Bundle, Error, ErrorKind, Group, Leaf, PublicKey, Region, Result, SigningKey, Tenant, keys};

/// What the encryption of a private half is bound to, so that it cannot pass for a slot of a sealed message.
const WRAPPING: &[u8] = b"tenantry-group-key";

/// A group of one tenant. It prints and parses as `acme/workers`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TenantGroup {
    /// The tenant.
    pub tenant: Tenant,
    /// The group's name within it.
    pub group: Group,
}

impl TenantGroup {
    /// Whether `leaf` names this group.
    pub fn has_member(&self, leaf: &Leaf) -> bool {
        leaf.identity().tenant == self.tenant && leaf.groups().iter().any(|group| *group == self.group)
    }
}

impl FromStr for TenantGroup {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (tenant, group) = text.split_once('/').ok_or_else(|| {
            ErrorKind::InvalidArgument.because(format!("{} is not a tenant's group: give TENANT/GROUP", Quoted(text)))
        })?;
        Ok(Self { tenant: Tenant::ordinary(tenant)?, group: group.parse()? })
    }
}

impl fmt::Display for TenantGroup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.tenant, self.group)
    }
}

serde_as_text!(TenantGroup);

/// The secret from which a region derives a group's successive keys. No member ever gets it.
///
/// Because keys are derived, a region that is restored from a backup can make again those that it made since.
#[derive(Clone)]
pub struct Seed(pub Zeroizing<[u8; 32]>);

impl Seed {
    /// A new random seed.
    pub fn generate() -> Result<Self> {
        Ok(Self(Zeroizing::new(keys::random()?)))
    }

    /// The key with this number. It tells nothing about the others.
    pub fn key(&self, number: u64) -> Result<SigningKey> {
        let (private, _) = Kem::derive_keypair(&Zeroizing::new([&self.0[..], &number.to_be_bytes()].concat()));
        let pkcs8 = p256::SecretKey::from_slice(&Zeroizing::new(private.to_bytes())).ok().map(|it| it.to_pkcs8_der());
        SigningKey::from_pkcs8(pkcs8.and_then(Result::ok).ok_or(SealError::CannotEncrypt)?.as_bytes())
    }
}

/// A group's private key, encrypted to one member's own key.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(transparent)]
pub struct WrappedKey(String);

impl WrappedKey {
    /// Encrypts `key` to `member`.
    pub fn new(key: &SigningKey, member: &PublicKey) -> Result<Self> {
        Ok(Self(text::encode(seal::encrypt_to(member, WRAPPING, key.pkcs8())?)))
    }

    /// The group's key, if it was encrypted to `member`.
    pub fn open(&self, member: &SigningKey) -> Result<SigningKey> {
        let opened = seal::decrypt_with(member, WRAPPING, &text::decode("a group's key", &self.0)?);
        SigningKey::from_pkcs8(&opened.ok_or(SealError::GroupKeyForAnother)?)
    }
}

/// A region's statement of its current key for one group.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PublishedKey {
    /// The region that signs it, and keeps the private half.
    pub region: Region,
    /// Whose key it is.
    pub group: TenantGroup,
    /// Rises with every change.
    pub sequence: u64,
    /// The public half, unless the region no longer has a key for the group.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub key: Option<PublicKey>,
}

impl Claims for PublishedKey {
    const TYP: &'static str = "tenantry-group-key";
    const LIMIT: usize = 2 << 10;
}

/// A region's answer to a sender: what it and other regions have published for one group.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GroupListing {
    /// When the region answered.
    pub iat: u64,
    /// The group that was asked about.
    pub group: TenantGroup,
    /// Each [`PublishedKey`], as its region signed it.
    pub published: Vec<Arc<str>>,
}

impl Claims for GroupListing {
    const TYP: &'static str = "tenantry-group-listing";
    const LIMIT: usize = 2 * MAX_RECIPIENTS * PublishedKey::LIMIT;
}

/// The keys that a [`Bundle`] has found fit for sealing to one group.
#[derive(Clone, Debug)]
pub struct GroupRecipients {
    /// One key for each region that has one.
    pub keys: Vec<RecipientKey>,
    /// Whether a key was left out because the bundle does not trust its region for the tenant. A later bundle may.
    pub is_partial: bool,
}

impl Bundle {
    /// Reads a listing of `group` that the own region signed at most `max_age` seconds ago.
    pub fn read_listing(&self, signed: &str, group: &TenantGroup, now: u64, max_age: u64) -> Result<GroupListing> {
        let listing: GroupListing = statement::verify_pinned(signed, self.key())?;
        check_not_ahead(listing.iat, now)?;
        if listing.group != *group || now.saturating_sub(listing.iat) > max_age {
            return Err(SealError::StaleListing { group: group.clone() }.into());
        }
        Ok(listing)
    }

    /// The keys in a listing whose regions may speak for the group's tenant.
    ///
    /// A key that its region has revoked is an error. Sealing to it would let a revoked member read, and leaving it out
    /// would lock out that region's other members.
    pub fn group_recipients(&self, listing: &GroupListing) -> Result<GroupRecipients> {
        let (group, mut found) = (&listing.group, GroupRecipients { keys: Vec::new(), is_partial: false });
        if self.is_removed(group.tenant.as_str()) {
            return Err(SealError::TenantRemoved { tenant: group.tenant.clone() }.into());
        }
        for signed in &listing.published {
            let (author, PublishedKey { region, group: named, key, .. }) = statement::read_key_signed(signed)?;
            let Some(key) = key.filter(|_| named == *group) else { continue };
            let is_pinned = self.get(region.as_str()).is_some_and(|trust| trust.key == author);
            match self.trusted(&region).ok().filter(|(scope, _)| is_pinned && scope.contains(group.tenant.as_str())) {
                None => found.is_partial = true,
                Some((_, record)) if record.revoked.group_keys.contains_key(&key.fingerprint()) => {
                    return Err(SealError::GroupKeyRevoked { group: group.clone(), region }.into());
                }
                Some(_) => found.keys.push(RecipientKey(key)),
            }
        }
        Ok(found)
    }
}
