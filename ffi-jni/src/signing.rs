//! Signatures, sealed messages and logins. Signatures cross as bytes, which costs far less than a Java string.

use std::sync::{Mutex, PoisonError};

use tenantry_core::message::{BodyKind, SignatureError, Signer};
use tenantry_core::ticket::Terms;
use tenantry_core::{ErrorKind, Fingerprint, Identity, Result};
use tenantry_node::Node;
use tenantry_node::signing::Recipient;

use crate::convert::Bytes;
use crate::handles::{Held, Maybe};

type Recipients = Mutex<Vec<Recipient>>;

java_objects! {
    /// What a signature that verified says.
    "Claims" struct Claims { identity: Bytes, issued_at: i64, id: Bytes, body_kind: i64 }
    "Verified" struct Verified { digest: Bytes, claims: Claims }
    "Opened" struct Opened { body: Bytes, claims: Claims, signer: Held<Signer> }
}

fn claims(signer: &Signer) -> Claims {
    Claims {
        identity: Bytes(signer.identity().to_string().into()),
        issued_at: signer.issued_at().cast_signed(),
        id: Bytes(signer.id().to_string().into()),
        body_kind: (0..).zip(body_kinds()).find(|(_, kind)| *kind == signer.body_kind()).map_or(0, |(at, _)| at),
    }
}

/// The kinds in the order of Java's `BodyKind`, which starts with plain bytes.
fn body_kinds() -> impl Iterator<Item = Option<BodyKind>> {
    std::iter::once(None).chain(BodyKind::ALL.map(Some))
}

fn body_kind(ordinal: i32) -> Result<Option<BodyKind>> {
    let found = (0..).zip(body_kinds()).find(|(at, _)| *at == ordinal);
    found
        .map(|(_, kind)| kind)
        .ok_or_else(|| ErrorKind::Internal.because("the jar knows a body kind that this library lacks"))
}

natives! {
    "sign" fn sign(node: Held<Node>, body: Bytes, kind: i32, destination: String) -> Bytes {
        Ok(Bytes(node.sign_as(&body.0, body_kind(kind)?, &destination)?.into()))
    }

    "signBatch" fn sign_batch(node: Held<Node>, bodies: Vec<Bytes>, destination: String) -> Vec<Bytes> {
        Ok(node.sign_batch(&bodies, &destination)?.into_iter().map(|signature| Bytes(signature.into())).collect())
    }

    "verify" fn verify(node: Held<Node>, body: Bytes, signature: Bytes, destination: String, max_age: i64) -> Verified {
        let digest = Fingerprint::of(&body.0);
        let signer = node.verify_digest(digest, signature.text()?, &destination, max_age.try_into().ok())?;
        Ok(Verified { digest: Bytes(digest.0.into()), claims: claims(&signer) })
    }

    "signerOf" fn signer_of(node: Held<Node>, digest: Bytes, signature: Bytes, destination: String) -> Held<Signer> {
        let digest = digest.0.try_into().map_err(|_| ErrorKind::Internal.because("a digest has 32 bytes"))?;
        node.verify_digest(Fingerprint(digest), signature.text()?, &destination, None).map(Held::new)
    }

    "signedName" fn signed_name(identity: String, destination: String) -> String {
        Ok(identity.parse::<Identity>()?.signed_name(&destination))
    }

    "refuseBodyKind" fn refuse_body_kind(signed: String, found: String) -> () {
        Err(SignatureError::OtherKind { signed, found }.into())
    }

    "recipientsNew" fn recipients_new() -> Held<Recipients> {
        Ok(Held::new(Recipients::default()))
    }

    "recipientsAdd" fn recipients_add(recipients: Held<Recipients>, text: String, signer: Maybe<Signer>) -> () {
        let recipient = signer.0.map_or_else(|| text.parse(), |signer| Ok(Recipient::Signer(Signer::clone(&signer))))?;
        recipients.lock().unwrap_or_else(PoisonError::into_inner).push(recipient);
        Ok(())
    }

    "seal" fn seal(node: Held<Node>, body: Bytes, kind: i32, destination: String, recipients: Held<Recipients>) -> Bytes {
        let recipients = recipients.lock().unwrap_or_else(PoisonError::into_inner);
        node.seal_as(&body.0, body_kind(kind)?, &destination, &recipients).map(Bytes)
    }

    "unseal" fn unseal(node: Held<Node>, sealed: Bytes, destination: String, max_age: i64) -> Opened {
        let (body, signer) = node.unseal(&sealed.0, &destination, max_age.try_into().ok())?;
        Ok(Opened { body: Bytes(body), claims: claims(&signer), signer: Held::new(signer) })
    }

    "ticket" fn ticket(node: Held<Node>, holder: Option<String>, groups: Vec<String>, seconds: i64) -> String {
        node.ticket(&Terms::new(holder.as_deref(), &groups, seconds.try_into().unwrap_or(0))?)
    }

    "login" fn login(node: Held<Node>, audience: String) -> String {
        node.login(&audience)
    }
}
