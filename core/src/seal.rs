//! Sealing: a signed body that only its recipients can read. `docs/formats.md` gives the layout.

use std::collections::BTreeMap;

use hpke::aead::AesGcm256;
use hpke::kdf::HkdfSha256;
pub(crate) use hpke::kem::DhP256HkdfSha256 as Kem;
use hpke::{Deserializable, OpModeR, OpModeS, Serializable};
use p256::pkcs8::DecodePrivateKey;
use ring::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use crate::error::{area_errors, check_size, check_version};
use crate::group_key::TenantGroup;
use crate::message::{BodyKind, Freshness, MAX_SIGNATURE, Message, Sender, Signer, Verifier, bare_name};
use crate::statement::{self, Claims};
use crate::{Fingerprint, Identity, Leaf, PublicKey, Region, Result, SigningKey, Tenant, keys};

/// The most bytes in a body that is sealed.
pub const MAX_BODY: usize = 1 << 30;
/// The most recipients of one message.
pub const MAX_RECIPIENTS: usize = 1024;
/// The most groups that one message is sealed to.
pub const MAX_GROUPS: usize = 64;
/// The most bytes in a sealed message.
pub const MAX_SEALED: usize = MAX_BODY + (1 << 20);

const MAGIC: &[u8; 4] = b"\x89TNS";
const VERSION: u8 = 1;
const ENCAPSULATED: usize = 65;
const TAG: usize = 16;
/// A recipient's entry: its key's fingerprint, HPKE's encapsulated key, and the wrapped content key.
const SLOT: usize = 32 + ENCAPSULATED + 32 + TAG;

area_errors! {
    /// Why a message cannot be sealed or opened.
    Seal: SealError {
        NoRecipient => InvalidArgument("there is no recipient; name at least one"),
        TooManyRecipients { count: usize } => TooLarge("there are {count} recipients; the limit is {MAX_RECIPIENTS}"),
        TooManyGroups { count: usize } => TooLarge("there are {count} groups; the limit is {MAX_GROUPS}"),
        NoGroupKey { group: TenantGroup } => Untrusted(
            "no trusted region has a key for group '{group}'; check the name, and that a token was made with that group"
        ),
        GroupKeyRevoked { group: TenantGroup, region: Region } => Unavailable(
            "region '{region}' has revoked its key for group '{group}', and the new one has not arrived; try again"
        ),
        StaleListing { group: TenantGroup } =>
            Expired("the region's list of the keys of group '{group}' is not current; check this clock and any proxy"),
        TenantRemoved { tenant: Tenant } => Revoked("tenant '{tenant}' is removed, so its groups have no keys"),
        GroupKeyForAnother => Malformed("a group's key is damaged, or was wrapped to another node's key"),
        KeyOffCurve => Malformed("a recipient's key is not on the curve P-256"),
        CannotEncrypt => Internal("cannot encrypt the message"),
        NotSealed => Malformed("this is not a sealed message; pass it unchanged, as bytes and not as text"),
        CutShort => Malformed("the sealed message is cut short or damaged"),
        NotRecipient { signer: Identity } => NotRecipient("{signer} did not seal this to any key of this node"),
        SealedByAnother { signer: Identity } =>
            BadSignature("{signer} signed a message that it did not seal for this destination"),
    }
}

/// A message's claims about the encrypted part.
#[derive(Serialize, Deserialize)]
#[serde(transparent)]
struct Sealed(Message);

impl Claims for Sealed {
    const TYP: &'static str = "tenantry-sealed";
    const LIMIT: usize = MAX_SIGNATURE;
}

impl From<Sealed> for Message {
    fn from(sealed: Sealed) -> Self {
        sealed.0
    }
}

/// A key that a [`Verifier`] has found fit to seal to.
#[derive(Clone, Copy, Debug)]
pub struct RecipientKey(pub(crate) PublicKey);

/// What the signature of a sealed message says about it, besides what any signature says.
#[derive(Clone, Debug, Default)]
pub struct Label {
    /// How the body is to be read.
    pub body_kind: Option<BodyKind>,
    /// The groups whose keys are among the recipients.
    pub groups: Vec<TenantGroup>,
}

/// Encrypts a short secret with HPKE. The result is the encapsulated key, and then the ciphertext.
pub(crate) fn encrypt_to(recipient: &PublicKey, context: &[u8], secret: &[u8]) -> Result<Vec<u8>> {
    let key = Deserializable::from_bytes(recipient.as_bytes()).map_err(|_| SealError::KeyOffCurve)?;
    let (encapsulated, wrapped) =
        hpke::single_shot_seal::<AesGcm256, HkdfSha256, Kem>(&OpModeS::Base, &key, context, secret, &[])
            .map_err(|_| SealError::CannotEncrypt)?;
    Ok([&encapsulated.to_bytes()[..], &wrapped].concat())
}

/// The secret that [`encrypt_to`] encrypted to the public half of `key`.
pub(crate) fn decrypt_with(key: &SigningKey, context: &[u8], encrypted: &[u8]) -> Option<Zeroizing<Vec<u8>>> {
    let scalar = Zeroizing::new(p256::SecretKey::from_pkcs8_der(key.pkcs8()).ok()?.to_bytes());
    let key = Deserializable::from_bytes(&scalar).ok()?;
    let (encapsulated, wrapped) = encrypted.split_at_checked(ENCAPSULATED)?;
    let encapsulated = Deserializable::from_bytes(encapsulated).ok()?;
    hpke::single_shot_open::<AesGcm256, HkdfSha256, Kem>(&OpModeR::Base, &key, &encapsulated, context, wrapped, &[])
        .ok()
        .map(Zeroizing::new)
}

/// The key of one message. It encrypts once, so its nonce is fixed.
struct ContentKey(Zeroizing<[u8; 32]>);

impl ContentKey {
    /// GCM alone would let a sender give two recipients different keys that both open one ciphertext.
    fn commitment(&self) -> [u8; 32] {
        Fingerprint::of(&Zeroizing::new([b"tenantry-seal-key\0", &self.0[..]].concat())).0
    }

    fn cipher(&self) -> Result<(LessSafeKey, Nonce)> {
        let key = UnboundKey::new(&AES_256_GCM, &*self.0).map_err(|_| SealError::CannotEncrypt)?;
        Ok((LessSafeKey::new(key), Nonce::assume_unique_for_key([0; 12])))
    }

    /// The slot from which `recipient` gets this key.
    fn wrap(&self, recipient: &PublicKey, context: &[u8]) -> Result<Vec<u8>> {
        Ok([&recipient.fingerprint().0[..], &encrypt_to(recipient, context, &*self.0)?].concat())
    }

    fn from_slot(slot: &[u8; SLOT], key: &SigningKey, context: &[u8]) -> Option<Self> {
        Some(Self(Zeroizing::new(decrypt_with(key, context, &slot[32..])?[..].try_into().ok()?)))
    }
}

/// What the encryption is bound to, so that nobody else can sign it as theirs or for another destination.
fn context(sender: &Leaf, destination: &str) -> Result<[u8; 32]> {
    let (identity, key) = (sender.identity(), sender.key().fingerprint());
    Ok(Fingerprint::of(format!("tenantry-seal\0{identity}\0{key}\0{}", bare_name(destination)?).as_bytes()).0)
}

fn length(count: usize) -> Result<[u8; 2]> {
    u16::try_from(count).map(u16::to_be_bytes).map_err(|_| SealError::CannotEncrypt.into())
}

impl Sender {
    /// Encrypts `body` to each recipient, and signs the result. The sender can open it only if it is one of them.
    pub fn seal(&self, body: &[u8], destination: &str, recipients: &[RecipientKey], now: u64) -> Result<Vec<u8>> {
        self.seal_as(body, Label::default(), destination, recipients, now)
    }

    /// Like [`seal`](Self::seal), and signs `label` too.
    pub fn seal_as(
        &self,
        body: &[u8],
        label: Label,
        destination: &str,
        recipients: &[RecipientKey],
        now: u64,
    ) -> Result<Vec<u8>> {
        check_size("the body", body.len(), MAX_BODY)?;
        check_groups(label.groups.len())?;
        let recipients: BTreeMap<_, _> = recipients.iter().map(|RecipientKey(key)| (key.fingerprint(), key)).collect();
        check_recipients(recipients.len())?;
        let credential = self.credential_at(now)?;
        let context = context(credential.leaf(), destination)?;
        let key = ContentKey(Zeroizing::new(keys::random()?));

        // There is room for the statement too, so that a large body is never copied to a second buffer.
        let mut sealed = Vec::with_capacity(2048 + destination.len() * 2 + recipients.len() * SLOT + body.len());
        sealed.extend(length(recipients.len())?);
        for recipient in recipients.values() {
            sealed.extend(key.wrap(recipient, &context)?);
        }
        sealed.extend(key.commitment());
        let start = sealed.len();
        sealed.extend_from_slice(body);
        let (cipher, nonce) = key.cipher()?;
        let tag = cipher.seal_in_place_separate_tag(nonce, Aad::from(context), &mut sealed[start..]);
        sealed.extend_from_slice(tag.map_err(|_| SealError::CannotEncrypt)?.as_ref());

        let claims = Self::claims(Fingerprint::of(&sealed), destination, now)?;
        let claims = Sealed(Message { body_kind: label.body_kind, sealed_to: label.groups, ..claims });
        let statement = statement::sign(&claims, credential)?;
        sealed.splice(..0, [&MAGIC[..], &[VERSION], &length(statement.len())?, statement.as_bytes()].concat());
        Ok(sealed)
    }
}

/// Refuses no recipients, and more than [`MAX_RECIPIENTS`].
pub fn check_recipients(count: usize) -> Result<()> {
    match count {
        0 => Err(SealError::NoRecipient.into()),
        1..=MAX_RECIPIENTS => Ok(()),
        _ => Err(SealError::TooManyRecipients { count }.into()),
    }
}

/// Refuses more than [`MAX_GROUPS`].
pub fn check_groups(count: usize) -> Result<()> {
    if count > MAX_GROUPS { Err(SealError::TooManyGroups { count }.into()) } else { Ok(()) }
}

impl Verifier {
    /// The key of a certificate that is trusted at `now`.
    pub fn recipient(&self, leaf: Leaf, now: u64) -> Result<RecipientKey> {
        Ok(RecipientKey(*self.policy().bundle().verify_leaf(leaf, now)?.leaf().key()))
    }

    /// The key of a signer whose message would still verify, even if its leaf has expired since.
    pub fn recipient_of(&self, signer: &Signer, now: u64) -> Result<RecipientKey> {
        self.recheck(signer, Freshness::at(now))?;
        Ok(RecipientKey(*signer.leaf().key()))
    }

    /// Verifies a sealed message as a signature is verified, then opens it with whichever of `keys` it is sealed to.
    pub fn unseal<'a>(
        &self,
        sealed: &[u8],
        destination: &str,
        keys: impl IntoIterator<Item = &'a SigningKey>,
        when: Freshness,
    ) -> Result<(Vec<u8>, Signer)> {
        self.verify_sealed(sealed, destination, when)?.open(keys)
    }

    /// The first half of [`unseal`](Self::unseal), for a caller that may have to fetch a key.
    pub fn verify_sealed<'a>(&self, sealed: &'a [u8], destination: &str, when: Freshness) -> Result<Verified<'a>> {
        check_size("the sealed message", sealed.len(), MAX_SEALED)?;
        let framed = sealed.strip_prefix(MAGIC).ok_or(SealError::NotSealed)?;
        let (&version, framed) = framed.split_first().ok_or(SealError::CutShort)?;
        check_version("the sealed message", version.into())?;
        let (statement, signed) = counted(framed, 1).ok_or(SealError::CutShort)?;
        let statement = str::from_utf8(statement).map_err(|_| SealError::CutShort)?;
        let (slots, rest) = counted(signed, SLOT).ok_or(SealError::CutShort)?;
        let (commitment, ciphertext) = rest.split_first_chunk::<32>().ok_or(SealError::CutShort)?;
        let (signer, groups) = self.verify_single::<Sealed>(Fingerprint::of(signed), statement, destination, when)?;
        let context = context(signer.leaf(), destination)?;
        Ok(Verified { signer, groups, context, slots: slots.as_chunks().0, commitment, ciphertext })
    }
}

/// A sealed message whose signature holds, and which is not opened yet.
pub struct Verified<'a> {
    signer: Signer,
    groups: Vec<TenantGroup>,
    context: [u8; 32],
    slots: &'a [[u8; SLOT]],
    commitment: &'a [u8; 32],
    ciphertext: &'a [u8],
}

impl Verified<'_> {
    /// Whether its signer says that it is sealed to a group that `leaf` names.
    pub fn is_for_group_of(&self, leaf: &Leaf) -> bool {
        self.groups.iter().any(|group| group.has_member(leaf))
    }

    /// The fingerprints of the keys that it is sealed to.
    pub fn recipients(&self) -> impl Iterator<Item = Fingerprint> {
        self.slots.iter().take(MAX_RECIPIENTS).filter_map(|slot| slot.first_chunk().copied().map(Fingerprint))
    }

    /// Opens it with whichever of `keys` it is sealed to.
    pub fn open<'k>(self, keys: impl IntoIterator<Item = &'k SigningKey>) -> Result<(Vec<u8>, Signer)> {
        let Self { signer, context, slots, commitment, ciphertext, .. } = self;
        let slot_of = |key: &'k SigningKey| {
            let fingerprint = key.public().fingerprint();
            slots.iter().find(|slot| slot.starts_with(&fingerprint.0)).map(|slot| (slot, key))
        };
        let (slot, key) = keys
            .into_iter()
            .find_map(slot_of)
            .ok_or_else(|| SealError::NotRecipient { signer: signer.identity().clone() })?;
        let not_theirs = || SealError::SealedByAnother { signer: signer.identity().clone() };
        let key = ContentKey::from_slot(slot, key, &context).filter(|key| key.commitment() == *commitment);
        let (cipher, nonce) = key.ok_or_else(not_theirs)?.cipher()?;
        let mut body = ciphertext.to_vec();
        let length = cipher.open_in_place(nonce, Aad::from(context), &mut body).map_err(|_| not_theirs())?.len();
        body.truncate(length);
        Ok((body, signer))
    }
}

/// Splits off a two-byte count and that many items of `size` bytes.
fn counted(bytes: &[u8], size: usize) -> Option<(&[u8], &[u8])> {
    let (count, rest) = bytes.split_first_chunk()?;
    rest.split_at_checked(usize::from(u16::from_be_bytes(*count)) * size)
}
