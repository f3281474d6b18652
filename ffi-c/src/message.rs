//! Signing, verifying, sealing and logging in.

use std::ffi::{CString, c_char};
use std::ptr::null;

use tenantry_core::seal::check_recipients;
use tenantry_core::{ErrorKind, Fingerprint, Result};

use crate::convert::{c_string, guard, handle, items, owned, owned_text, raw_text, release, text};
use crate::error::{Bytes, Error};
use crate::node::Node;
use crate::peer::{Peer, Proof};

/// One body of a batch.
#[repr(C)]
pub struct Slice {
    /// Its first byte.
    pub data: *const u8,
    /// How many bytes it has.
    pub length: usize,
}

/// Whom a message is sealed to. Set one field, and leave the other NULL.
#[repr(C)]
pub struct Recipient {
    /// "region/agent" in the sender's own tenant and region, "group:name", "group:tenant/name", or a certificate in PEM.
    pub name: *const c_char,
    /// A verified peer or signer.
    pub peer: *const Peer,
}

/// The signatures of a batch.
pub struct Signatures(Vec<CString>);

fn age_limit(max_age: u64) -> Option<u64> {
    (max_age != 0).then_some(max_age)
}

/// The pointers follow the header's rules.
unsafe fn verify(
    node: *const Node,
    digest: Fingerprint,
    signature: *const c_char,
    destination: *const c_char,
    max_age: u64,
) -> Result<*mut Peer> {
    // SAFETY: the caller's promise.
    let (Node(node), signature, destination) =
        unsafe { (handle("node", node)?, raw_text("signature", signature)?, text("destination", destination)?) };
    // A signature comes from the sender, so one that is not UTF-8 counts as malformed, not as the caller's mistake.
    let signature = str::from_utf8(signature).map_err(|_| ErrorKind::Malformed.because("the signature is not text"))?;
    Ok(Peer::owned(Proof::Message(node.verify_digest(digest, signature, destination, age_limit(max_age))?)))
}

/// The signature of `body` for `destination`. It travels in the message property "tenantry_signature".
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenantry_sign(
    node: *const Node,
    body: *const u8,
    length: usize,
    destination: *const c_char,
    error: *mut *mut Error,
) -> *mut c_char {
    // SAFETY: the header's rules.
    unsafe {
        guard(error, || {
            let (body, destination) = (items("body", body, length)?, text("destination", destination)?);
            handle("node", node)?.0.sign(body, destination).map(owned_text)
        })
    }
}

/// Like tenantry_sign, for the body whose SHA-256 digest is the 32 bytes at `digest`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenantry_sign_digest(
    node: *const Node,
    digest: *const u8,
    destination: *const c_char,
    error: *mut *mut Error,
) -> *mut c_char {
    // SAFETY: the header's rules, and `digest` has 32 bytes.
    unsafe {
        guard(error, || {
            let digest = Fingerprint(*handle("digest", digest.cast())?);
            handle("node", node)?.0.sign_digest(digest, text("destination", destination)?).map(owned_text)
        })
    }
}

/// One signature for each of `count` bodies, at the cost of one in all. Each verifies alone.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenantry_sign_batch(
    node: *const Node,
    bodies: *const Slice,
    count: usize,
    destination: *const c_char,
    error: *mut *mut Error,
) -> *mut Signatures {
    // SAFETY: the header's rules, which hold for each slice too.
    unsafe {
        guard(error, || {
            let bodies = items("bodies", bodies, count)?.iter().map(|body| items("data", body.data, body.length));
            let bodies = bodies.collect::<Result<Vec<_>>>()?;
            let signatures = handle("node", node)?.0.sign_batch(&bodies, text("destination", destination)?)?;
            Ok(owned(Signatures(signatures.into_iter().map(c_string).collect())))
        })
    }
}

/// The signature of the body at `index`, or NULL past the last.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenantry_signatures_get(signatures: *const Signatures, index: usize) -> *const c_char {
    // SAFETY: the header's rules.
    unsafe { signatures.as_ref() }.and_then(|all| all.0.get(index)).map_or(null(), |signature| signature.as_ptr())
}

/// Releases a batch's signatures.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenantry_signatures_free(signatures: *mut Signatures) {
    // SAFETY: the header's rules.
    unsafe { release(signatures) }
}

/// Who signed `body` for `destination`, or NULL if nobody trusted did. It does not detect a replay.
///
/// `max_age` is the most seconds since signing. With 0, only the limit of the signer's region applies.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenantry_verify(
    node: *const Node,
    body: *const u8,
    length: usize,
    signature: *const c_char,
    destination: *const c_char,
    max_age: u64,
    error: *mut *mut Error,
) -> *mut Peer {
    // SAFETY: the header's rules.
    unsafe {
        guard(error, || verify(node, Fingerprint::of(items("body", body, length)?), signature, destination, max_age))
    }
}

/// Like tenantry_verify, for the body whose SHA-256 digest is the 32 bytes at `digest`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenantry_verify_digest(
    node: *const Node,
    digest: *const u8,
    signature: *const c_char,
    destination: *const c_char,
    max_age: u64,
    error: *mut *mut Error,
) -> *mut Peer {
    // SAFETY: the header's rules, and `digest` has 32 bytes.
    unsafe {
        guard(error, || verify(node, Fingerprint(*handle("digest", digest.cast())?), signature, destination, max_age))
    }
}

/// Encrypts `body` to each of `count` recipients, and signs the result. One given by name may cost a request.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenantry_seal(
    node: *const Node,
    body: *const u8,
    length: usize,
    destination: *const c_char,
    recipients: *const Recipient,
    count: usize,
    error: *mut *mut Error,
) -> *mut Bytes {
    // SAFETY: the header's rules, which hold for each recipient too.
    unsafe {
        guard(error, || {
            check_recipients(count)?;
            let convert = |given: &Recipient| match (given.name.is_null(), given.peer.as_ref()) {
                (true, Some(peer)) => Ok(peer.recipient()),
                (false, None) => text("name", given.name)?.parse(),
                _ => Err(ErrorKind::InvalidArgument.because("set exactly one of a recipient's 'name' and 'peer'")),
            };
            let recipients = items("recipients", recipients, count)?.iter().map(convert).collect::<Result<Vec<_>>>()?;
            let (body, destination) = (items("body", body, length)?, text("destination", destination)?);
            Ok(owned(Bytes(handle("node", node)?.0.seal(body, destination, &recipients)?)))
        })
    }
}

/// The body of a message that was sealed to this node or to one of its groups, verified as by tenantry_verify.
///
/// Unless `signer` is NULL, *signer is set to who sealed it, or to NULL on failure.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenantry_unseal(
    node: *const Node,
    sealed: *const u8,
    length: usize,
    destination: *const c_char,
    max_age: u64,
    signer: *mut *mut Peer,
    error: *mut *mut Error,
) -> *mut Bytes {
    // SAFETY: the header's rules.
    unsafe {
        guard(error, || {
            if !signer.is_null() {
                signer.write(std::ptr::null_mut());
            }
            let (sealed, destination) = (items("sealed", sealed, length)?, text("destination", destination)?);
            let (body, who) = handle("node", node)?.0.unseal(sealed, destination, age_limit(max_age))?;
            if !signer.is_null() {
                signer.write(Peer::owned(Proof::Message(who)));
            }
            Ok(owned(Bytes(body)))
        })
    }
}

/// A BlazingMQ credential for the broker that calls itself `audience`. Make a new one for each use.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenantry_login(
    node: *const Node,
    audience: *const c_char,
    error: *mut *mut Error,
) -> *mut c_char {
    // SAFETY: the header's rules.
    unsafe { guard(error, || handle("node", node)?.0.login(text("audience", audience)?).map(owned_text)) }
}
