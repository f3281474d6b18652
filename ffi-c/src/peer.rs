//! Verified peers and signers, and policy decisions about them.

use std::ffi::{CString, c_char};
use std::ptr::null;
use std::sync::OnceLock;

use tenantry_core::ErrorKind;
use tenantry_core::message::Signer;
use tenantry_core::policy::Action;
use tenantry_node::signing::Recipient;

use crate::convert::{c_string, guard, handle, owned, raw_text, release, text};
use crate::error::Error;
use crate::node::Node;

/// To consume or browse.
pub const TENANTRY_READ: u32 = 1;
/// To send.
pub const TENANTRY_WRITE: u32 = 2;

/// The holder of a certificate that was verified, or the signer of a message that was.
pub struct Peer {
    proof: Proof,
    texts: OnceLock<Texts>,
    certificate: OnceLock<CString>,
}

pub(crate) enum Proof {
    Chain(tenantry_core::Peer),
    Message(Signer),
}

/// Made when first asked for, since many callers want only to know that a message holds.
struct Texts {
    identity: CString,
    tenant: CString,
    region: CString,
    agent: CString,
    uid: CString,
    message_id: Option<CString>,
}

impl Peer {
    pub(crate) fn owned(proof: Proof) -> *mut Self {
        owned(Self { proof, texts: OnceLock::new(), certificate: OnceLock::new() })
    }

    fn peer(&self) -> &tenantry_core::Peer {
        match &self.proof {
            Proof::Chain(peer) => peer,
            Proof::Message(signer) => signer.peer(),
        }
    }

    fn signer(&self) -> Option<&Signer> {
        match &self.proof {
            Proof::Chain(_) => None,
            Proof::Message(signer) => Some(signer),
        }
    }

    pub(crate) fn recipient(&self) -> Recipient {
        self.signer().cloned().map_or_else(|| Recipient::Certificate(self.peer().leaf().clone()), Recipient::Signer)
    }

    fn texts(&self) -> &Texts {
        let identity = self.peer().identity();
        self.texts.get_or_init(|| Texts {
            identity: c_string(identity.to_string()),
            tenant: c_string(identity.tenant.as_str()),
            region: c_string(identity.region.as_str()),
            agent: c_string(identity.agent.as_str()),
            uid: c_string(self.peer().leaf().uid().as_str()),
            message_id: self.signer().map(|signer| c_string(signer.id())),
        })
    }
}

/// `peer` is NULL or valid.
unsafe fn field(peer: *const Peer, pick: fn(&Texts) -> Option<&CString>) -> *const c_char {
    // SAFETY: the caller's promise.
    unsafe { peer.as_ref() }.and_then(|peer| pick(peer.texts())).map_or(null(), |text| text.as_ptr())
}

/// Judges a PEM chain, leaf first: its issuer, that issuer's scope, revocation and time.
///
/// A certificate is public, so the caller must know by other means, such as TLS, that the peer holds its key.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenantry_verify_chain(
    node: *const Node,
    pem: *const c_char,
    error: *mut *mut Error,
) -> *mut Peer {
    // SAFETY: the header's rules.
    unsafe {
        guard(error, || Ok(Peer::owned(Proof::Chain(handle("node", node)?.0.verify_chain(raw_text("pem", pem)?)?))))
    }
}

/// True only if a broker would now let `peer` do `action`, TENANTRY_READ or TENANTRY_WRITE, to `destination`.
///
/// A denial is TENANTRY_ERROR_DENIED, and its message gives the reason. Tenant policy counts. An agent is told only its
/// own tenant's, so once the region has any, it denies every peer of another tenant.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenantry_authorize(
    node: *const Node,
    peer: *const Peer,
    action: u32,
    destination: *const c_char,
    error: *mut *mut Error,
) -> bool {
    // SAFETY: the header's rules.
    unsafe {
        guard(error, || {
            let action = match action {
                TENANTRY_READ => Action::Read,
                TENANTRY_WRITE => Action::Write,
                _ => return Err(ErrorKind::InvalidArgument.because("'action' is TENANTRY_READ or TENANTRY_WRITE")),
            };
            let (peer, destination) = (handle("peer", peer)?.peer(), text("destination", destination)?);
            handle("node", node)?.0.authorize(peer, action, destination).map(|()| true)
        })
    }
}

/// Who the peer is: "tenant|region|agent".
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenantry_peer_identity(peer: *const Peer) -> *const c_char {
    // SAFETY: the header's rules.
    unsafe { field(peer, |texts| Some(&texts.identity)) }
}

/// The peer's tenant.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenantry_peer_tenant(peer: *const Peer) -> *const c_char {
    // SAFETY: the header's rules.
    unsafe { field(peer, |texts| Some(&texts.tenant)) }
}

/// The peer's region.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenantry_peer_region(peer: *const Peer) -> *const c_char {
    // SAFETY: the header's rules.
    unsafe { field(peer, |texts| Some(&texts.region)) }
}

/// The peer's agent name.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenantry_peer_agent(peer: *const Peer) -> *const c_char {
    // SAFETY: the header's rules.
    unsafe { field(peer, |texts| Some(&texts.agent)) }
}

/// The peer's enrolment, which survives renewal.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenantry_peer_uid(peer: *const Peer) -> *const c_char {
    // SAFETY: the header's rules.
    unsafe { field(peer, |texts| Some(&texts.uid)) }
}

/// What a signer made unique to its message, or NULL if the peer is no signer. With the UID it detects a replay.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenantry_peer_message_id(peer: *const Peer) -> *const c_char {
    // SAFETY: the header's rules.
    unsafe { field(peer, |texts| texts.message_id.as_ref()) }
}

/// When a signer says that it signed, in seconds since the Unix epoch, or 0 if the peer is no signer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenantry_peer_issued_at(peer: *const Peer) -> u64 {
    // SAFETY: the header's rules.
    unsafe { peer.as_ref() }.and_then(Peer::signer).map_or(0, Signer::issued_at)
}

/// The peer's certificate, as PEM.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenantry_peer_certificate(peer: *const Peer) -> *const c_char {
    // SAFETY: the header's rules.
    let peer = unsafe { peer.as_ref() };
    peer.map_or(null(), |peer| peer.certificate.get_or_init(|| c_string(peer.peer().leaf().to_pem())).as_ptr())
}

/// Releases a peer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenantry_peer_free(peer: *mut Peer) {
    // SAFETY: the header's rules.
    unsafe { release(peer) }
}
