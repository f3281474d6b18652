//! Message signatures, which prove a body's origin and destination after any number of brokers.

mod cache;
mod merkle;
mod verify;

use std::borrow::Cow;

use serde::{Deserialize, Serialize};
pub(crate) use verify::check_not_ahead;
pub use verify::{Freshness, Signer, Verifier};

use crate::error::{area_errors, check_size};
use crate::group_key::TenantGroup;
use crate::policy::{Destination, Kind, MAX_DESTINATION};
use crate::statement::{self, Claims};
use crate::text::{Excerpt, timestamp};
use crate::{Credential, Fingerprint, Identity, Result, blazingmq, keys, text};

/// The message property that carries a signature.
pub const SIGNATURE_PROPERTY: &str = "tenantry_signature";
/// The most bytes in a signature or a login.
pub const MAX_SIGNATURE: usize = 16 << 10;
/// The most messages in a batch.
pub const MAX_BATCH: usize = 1 << 16;
/// How many seconds a signer's clock may be ahead of a verifier's.
pub const MAX_SKEW: u64 = 60;

/// What joins a batch's statement, a message's index and its proof. No statement holds it.
const PROOF_SEPARATOR: char = '~';

area_errors! {
    /// Why a message cannot be signed, or why its signature does not hold.
    Signature: SignatureError {
        ByAuthority { signer: crate::Identity } =>
            WrongPurpose("{signer} is a service or an administrator, and signs no messages; sign as an agent"),
        NoDestination => InvalidArgument("the destination is empty; name a queue or topic"),
        BatchTooLarge { count: usize } => TooLarge("the batch has {count} bodies; the limit is {MAX_BATCH}"),
        BadProof => Malformed("the batch proof does not fit its index; it may be cut short"),
        OtherBody => BadSignature("the signature is for another body; the message was altered, or re-encoded"),
        OtherKind { signed: String, found: String } =>
            BadSignature("the signature is for another kind of body ({signed}, not {found}); the message was altered"),
        OtherDestination { signed_for: Excerpt, expected: Excerpt } =>
            WrongDestination("the message was signed for {signed_for}, not {expected}"),
        NotPermitted { signer: Identity, destination: Excerpt } => Denied(
            "{signer} signed for {destination}, which is outside its tenant's subtree and shares, or its groups' rights"
        ),
        TooOld { age: u64, limit: u64 } => Expired("the signature is {age} s old; the limit is {limit} s"),
        FromTheFuture { dated: u64, now: u64 } => Clock(
            "the statement is dated {}, and this clock says {}; set the clock on both machines",
            timestamp(*dated),
            timestamp(*now),
        ),
    }
}

/// How a signer says that its body is to be read. A body of plain bytes has no kind.
///
/// The kind is signed so that no broker can pass off the bytes of one message as, for example, a serialised object.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BodyKind {
    /// UTF-8.
    Text,
    /// The entries of a JMS map message.
    Map,
    /// The values of a JMS stream message.
    Stream,
    /// A serialised Java object.
    Object,
    /// No body at all.
    None,
}

impl BodyKind {
    /// Every kind, in the order in which the bindings number them.
    pub const ALL: [Self; 5] = [Self::Text, Self::Map, Self::Stream, Self::Object, Self::None];
}

/// The claims about one body.
#[derive(Serialize, Deserialize)]
pub(crate) struct Message {
    pub(crate) sha256: String,
    pub(crate) dest: String,
    pub(crate) iat: u64,
    pub(crate) jti: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) body_kind: Option<BodyKind>,
    /// The groups that a sealed message is for. They tell a member that it should ask its region for a key.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) sealed_to: Vec<TenantGroup>,
}

impl Claims for Message {
    const TYP: &'static str = "tenantry-msg";
    const LIMIT: usize = MAX_SIGNATURE;
}

/// The claims about many bodies. `count` fixes the tree's shape, so no inner node can pose as a body's digest.
#[derive(Serialize, Deserialize)]
struct Batch {
    root: String,
    count: usize,
    dest: String,
    iat: u64,
    jti: String,
}

impl Claims for Batch {
    const TYP: &'static str = "tenantry-batch";
    const LIMIT: usize = MAX_SIGNATURE;
}

/// The name that a signature binds: without `/queue/`, `topic://` or the like, so that every protocol agrees on it.
pub(crate) fn bare_name(destination: &str) -> Result<Cow<'_, str>> {
    let name = Destination::parse(destination).name;
    // A responder on another broker knows a temporary destination by its link name, and its creator does not.
    let name = crate::policy::LinkName::parse(name).map_or(name, |link| link.local());
    check_size("the destination", name.len(), MAX_DESTINATION)?;
    if name.is_empty() {
        return Err(SignatureError::NoDestination.into());
    }
    Ok(blazingmq::destination_name(name).map_or(Cow::Borrowed(name), Cow::Owned))
}

impl Identity {
    /// The destination that this identity signs for, and verifies against, under plain names. Each name in it gets its
    /// tenant-qualified form, and keeps any prefix such as `/queue/`. A temporary destination stays as it is.
    pub fn signed_name(&self, destination: &str) -> String {
        let qualify = |member: &str| {
            let Destination { kind, name } = Destination::parse(member);
            if kind == Kind::Temporary || name.is_empty() || name.starts_with("/remote-temp-") {
                return member.to_owned();
            }
            [&member[..member.len() - name.len()], &self.qualify_plain(name)].concat()
        };
        destination.split(',').map(|member| qualify(member.trim_ascii())).collect::<Vec<_>>().join(",")
    }
}

/// A fresh `jti`.
pub(crate) fn unique_id() -> Result<String> {
    Ok(text::encode(keys::random::<16>()?))
}

/// The SHA-256 digest of a body that arrives in pieces. Write them to it.
pub struct BodyDigest(ring::digest::Context);

impl BodyDigest {
    /// The digest of all that was written.
    pub fn finish(self) -> Fingerprint {
        let mut digest = [0; 32];
        digest.copy_from_slice(self.0.finish().as_ref());
        Fingerprint(digest)
    }
}

impl Default for BodyDigest {
    fn default() -> Self {
        Self(ring::digest::Context::new(&ring::digest::SHA256))
    }
}

impl std::io::Write for BodyDigest {
    fn write(&mut self, piece: &[u8]) -> std::io::Result<usize> {
        self.0.update(piece);
        Ok(piece.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

/// A credential that is ready to sign messages.
#[derive(Debug)]
pub struct Sender {
    credential: Credential,
    header: String,
}

impl Sender {
    /// Prepares to sign with `credential`.
    pub fn new(credential: Credential) -> Result<Self> {
        Ok(Self { header: statement::leaf_header::<Message>(credential.leaf())?, credential })
    }

    /// The credential, unless nothing that it signed at `now` could verify.
    pub(crate) fn credential_at(&self, now: u64) -> Result<&Credential> {
        let leaf = self.credential.leaf();
        leaf.validity().check(leaf.identity(), now)?;
        Ok(&self.credential)
    }

    /// The claims that this sender makes about the body with this digest.
    pub(crate) fn claims(digest: Fingerprint, destination: &str, now: u64) -> Result<Message> {
        let dest = bare_name(destination)?.into_owned();
        let (sha256, jti) = (text::encode(digest.0), unique_id()?);
        Ok(Message { sha256, dest, iat: now, jti, body_kind: None, sealed_to: Vec::new() })
    }

    /// Signs the body that has this SHA-256 digest.
    pub fn sign(&self, digest: Fingerprint, destination: &str, now: u64) -> Result<String> {
        self.sign_as(digest, None, destination, now)
    }

    /// Like [`sign`](Self::sign), and states the body's kind.
    pub fn sign_as(&self, digest: Fingerprint, kind: Option<BodyKind>, destination: &str, now: u64) -> Result<String> {
        let claims = Message { body_kind: kind, ..Self::claims(digest, destination, now)? };
        statement::sign_with_header(&self.header, &claims, self.credential_at(now)?.key())
    }

    /// Signs many bodies with one signature. Each result verifies alone, as one from [`sign`](Self::sign) does.
    pub fn sign_batch(&self, bodies: &[impl AsRef<[u8]>], destination: &str, now: u64) -> Result<Vec<String>> {
        let (count, dest) = (bodies.len(), bare_name(destination)?.into_owned());
        if count > MAX_BATCH {
            return Err(SignatureError::BatchTooLarge { count }.into());
        }
        let credential = self.credential_at(now)?;
        let tree = merkle::Tree::new(bodies.iter().map(|body| Fingerprint::of(body.as_ref()).0).collect());
        let Some(root) = tree.root() else { return Ok(Vec::new()) };
        let claims = Batch { root: text::encode(root), count, dest, iat: now, jti: unique_id()? };
        let statement = statement::sign(&claims, credential)?;
        let separator = PROOF_SEPARATOR.to_string();
        let signature =
            |index: usize| [&*statement, &index.to_string(), &text::encode(tree.proof(index))].join(&separator);
        Ok((0..count).map(signature).collect())
    }
}
