//! Verifying a signature: its signer, body, destination and age, in one call.

use std::sync::{Arc, Mutex};

use super::cache::Cache;
use super::merkle::ProofChecker;
use super::{Batch, BodyKind, MAX_SIGNATURE, MAX_SKEW, Message, PROOF_SEPARATOR, SignatureError, bare_name};
use crate::error::check_size;
use crate::group_key::TenantGroup;
use crate::policy::{Destination, TenantPolicy};
use crate::statement::{Claims, Parts, SIGNATURE_TEXT};
use crate::text::{self, Excerpt};
use crate::{Fingerprint, Identity, Leaf, Peer, Result, Tenant};

const CACHED_SIGNERS: usize = 4096;
const CACHED_BATCHES: usize = 1024;

/// When a signature is judged, and how old it may be.
#[derive(Clone, Copy, Debug)]
pub struct Freshness {
    /// The verifier's clock.
    pub now: u64,
    /// The most seconds since signing. It can only lower the maximum that the signer's region states.
    pub max_age: Option<u64>,
}

impl Freshness {
    /// At `now`, with the region's maximum age.
    pub fn at(now: u64) -> Self {
        Self { now, max_age: None }
    }
}

/// Who signed a message that verified.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Signer {
    peer: Arc<Peer>,
    issued_at: u64,
    id: String,
    body_kind: Option<BodyKind>,
}

impl Signer {
    /// The signer's identity.
    pub fn identity(&self) -> &Identity {
        self.peer.identity()
    }

    /// The certificate that it signed with.
    pub fn leaf(&self) -> &Leaf {
        self.peer.leaf()
    }

    /// The signer as a peer, for a policy decision, which judges its leaf again as of now.
    pub fn peer(&self) -> &Peer {
        &self.peer
    }

    /// When it says that it signed: the claim `iat`.
    pub fn issued_at(&self) -> u64 {
        self.issued_at
    }

    /// The claim `jti`, which the signer makes unique to the message. In a batch, `.` and the index follow it.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// The claim `body_kind`, if the signer made it.
    pub fn body_kind(&self) -> Option<BodyKind> {
        self.body_kind
    }
}

/// A batch statement whose signature held.
struct KnownBatch {
    statement: Box<str>,
    peer: Arc<Peer>,
    claims: Batch,
    root: Vec<u8>,
    checker: Mutex<ProofChecker>,
}

/// Verifies signatures under one bundle. A message from a known signer costs one signature check, and a further
/// message of a known batch costs none.
///
/// Make another when the bundle changes, so that what it remembers goes with the bundle that vouched for it.
pub struct Verifier {
    policy: TenantPolicy,
    /// The signers that were verified, keyed by the statement's header, which holds both the purpose and the leaf.
    signers: Cache<(&'static str, Arc<Peer>)>,
    /// The batches that were verified, keyed by the statement's signature.
    batches: Cache<KnownBatch>,
}

impl Verifier {
    /// A verifier that trusts the policy's bundle, and takes its settings' word on who is a superuser.
    pub fn new(policy: TenantPolicy) -> Self {
        Self { policy, signers: Cache::new(CACHED_SIGNERS), batches: Cache::new(CACHED_BATCHES) }
    }

    /// The policy that it verifies under.
    pub fn policy(&self) -> &TenantPolicy {
        &self.policy
    }

    /// Verifies a single or batch signature of the body with this SHA-256 digest. It does not detect a replay.
    pub fn verify(&self, digest: Fingerprint, signature: &str, destination: &str, when: Freshness) -> Result<Signer> {
        check_size("the signature", signature.len(), MAX_SIGNATURE)?;
        // A signature that was saved in a file may have gained a byte-order mark and line ends.
        let signature = signature.trim_start_matches('\u{feff}').trim_ascii();
        match signature.split_once(PROOF_SEPARATOR) {
            Some((statement, place)) => self.verify_in_batch(digest, statement, place, destination, when),
            None => self.verify_single::<Message>(digest, signature, destination, when).map(|(signer, _)| signer),
        }
    }

    /// Verifies a statement of kind `C`, whose claims are a message's. It also returns the claim `sealed_to`.
    pub(crate) fn verify_single<C: Claims + Into<Message>>(
        &self,
        digest: Fingerprint,
        statement: &str,
        destination: &str,
        when: Freshness,
    ) -> Result<(Signer, Vec<TenantGroup>)> {
        let (peer, claims) = self.read::<C>(statement)?;
        let Message { sha256, dest, iat, jti, body_kind, sealed_to } = claims.into();
        if sha256 != text::encode(digest.0) {
            return Err(SignatureError::OtherBody.into());
        }
        Ok((self.judge(Signer { peer, issued_at: iat, id: jti, body_kind }, &dest, destination, when)?, sealed_to))
    }

    fn verify_in_batch(
        &self,
        digest: Fingerprint,
        statement: &str,
        place: &str,
        destination: &str,
        when: Freshness,
    ) -> Result<Signer> {
        let batch = self.batch(statement)?;
        let Batch { count, dest, iat, jti, .. } = &batch.claims;
        let (number, proof) = place.split_once(PROOF_SEPARATOR).ok_or(SignatureError::BadProof)?;
        // An index may have only one spelling, or a replay could pass for a new message under another id.
        let canonical = number == "0" || number.starts_with(|c| matches!(c, '1'..='9'));
        let index = number.parse().ok().filter(|_| canonical).ok_or(SignatureError::BadProof)?;
        let proof = text::decode("the batch proof", proof)?;
        let root = match batch.checker.try_lock() {
            Ok(mut checker) => checker.root(digest.0, index, *count, &proof),
            Err(_) => ProofChecker::default().root(digest.0, index, *count, &proof),
        };
        if root.ok_or(SignatureError::BadProof)? != *batch.root {
            return Err(SignatureError::OtherBody.into());
        }
        let signer =
            Signer { peer: Arc::clone(&batch.peer), issued_at: *iat, id: [jti, number].join("."), body_kind: None };
        self.judge(signer, dest, destination, when)
    }

    fn batch(&self, statement: &str) -> Result<Arc<KnownBatch>> {
        let key = statement.get(statement.len().saturating_sub(SIGNATURE_TEXT)..).unwrap_or_default();
        if let Some(known) = self.batches.get(key).filter(|known| *known.statement == *statement) {
            return Ok(known);
        }
        let (peer, claims) = self.read::<Batch>(statement)?;
        let root = text::decode("the batch's root", &claims.root)?;
        let batch = Arc::new(KnownBatch { statement: statement.into(), peer, claims, root, checker: Mutex::default() });
        self.batches.put(key, &batch);
        Ok(batch)
    }

    /// The claims of a statement that a trusted leaf signed. The caller must still judge that leaf at some time.
    pub(crate) fn read<C: Claims>(&self, statement: &str) -> Result<(Arc<Peer>, C)> {
        let parts = Parts::split::<C>(statement)?;
        if let Some((typ, peer)) = self.signers.get(parts.header).as_deref()
            && *typ == C::TYP
        {
            return Ok((Arc::clone(peer), parts.claims(peer.leaf().key())?));
        }
        let leaf = parts.leaf::<C>()?;
        let claims = parts.claims(leaf.key())?;
        let start = leaf.validity().not_before;
        let peer = Arc::new(self.policy.bundle().verify_leaf(leaf, start)?);
        // No scope limits this marker, and a tenant's administrator chooses the name beside it.
        if peer.identity().tenant == Tenant::authority() {
            return Err(SignatureError::ByAuthority { signer: peer.identity().clone() }.into());
        }
        self.signers.put(parts.header, &Arc::new((C::TYP, Arc::clone(&peer))));
        Ok((peer, claims))
    }

    fn judge(&self, signer: Signer, signed_for: &str, destination: &str, when: Freshness) -> Result<Signer> {
        let name = bare_name(destination)?;
        if name != signed_for {
            let (signed_for, expected) = (Excerpt::of(signed_for), Excerpt::of(&name));
            return Err(SignatureError::OtherDestination { signed_for, expected }.into());
        }
        self.recheck(&signer, when)?;

        let who = signer.identity();
        let is_denied = |member: Destination<'_>| {
            member.name.starts_with("T.") && !self.policy.may_sign(who, signer.leaf().groups(), member.name)
        };
        if Destination::queue(&name).members().any(is_denied) && !self.policy.is_superuser_peer(&signer.peer) {
            return Err(SignatureError::NotPermitted { signer: who.clone(), destination: Excerpt::of(&name) }.into());
        }
        Ok(signer)
    }

    /// Whether a message of this signer still holds: its leaf as of signing, and its age.
    pub fn recheck(&self, signer: &Signer, when: Freshness) -> Result<()> {
        let (bundle, iat) = (self.policy.bundle(), signer.issued_at);
        check_not_ahead(iat, when.now)?;
        bundle.recheck(&signer.peer, iat).map_err(|error| error.context("at the time of signing"))?;
        let (_, record) = bundle.trusted(&signer.identity().region)?;
        let (age, most) = (when.now.saturating_sub(iat), record.max_message_age.min(when.max_age.unwrap_or(u64::MAX)));
        if age > most {
            return Err(SignatureError::TooOld { age, limit: most }.into());
        }
        Ok(())
    }
}

/// Refuses a statement from further in the future than two clocks may differ.
pub(crate) fn check_not_ahead(iat: u64, now: u64) -> Result<()> {
    if iat > now.saturating_add(MAX_SKEW) {
        return Err(SignatureError::FromTheFuture { dated: iat, now }.into());
    }
    Ok(())
}
