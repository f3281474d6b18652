//! Opening a node, and what it knows of itself.

use std::ffi::{c_char, c_void};

use tenantry_core::{ErrorKind, Identity};

use crate::convert::{c_string, guard, handle, optional_text, owned, owned_text, pairs, path, release, text};
use crate::error::Error;

/// tenantry_node_refresh renews the certificate only if that is due.
pub const TENANTRY_RENEW_IF_DUE: u32 = 0;
/// tenantry_node_refresh renews the certificate now.
pub const TENANTRY_RENEW_NOW: u32 = 1;
/// tenantry_node_refresh renews the certificate now, with a new key.
pub const TENANTRY_RENEW_REKEY: u32 = 2;

/// An identity directory, kept fresh by a thread.
pub struct Node(pub(crate) tenantry_node::Node);

/// One option or setting.
#[repr(C)]
pub struct Setting {
    /// Its name.
    pub name: *const c_char,
    /// Its value.
    pub value: *const c_char,
}

/// Takes one line of the log. It is called on any thread, must return quickly, and must not call Tenantry.
pub type Logger = Option<unsafe extern "C" fn(context: *mut c_void, warning: bool, line: *const c_char)>;

/// The library's version, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn tenantry_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Sends every node's log to `logger`, or nowhere if that is NULL, as at first.
///
/// A call that has begun may still reach the previous logger, so `context` must last as long as the process.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenantry_set_logger(logger: Logger, context: *mut c_void) {
    let context = context.expose_provenance();
    tenantry_node::set_logger(move |warning, line| {
        if let Some(logger) = logger {
            // SAFETY: the caller promises that any thread may call the logger with this context, at any time.
            unsafe { logger(std::ptr::with_exposed_provenance_mut(context), warning, c_string(line).as_ptr()) };
        }
    });
}

/// Enrols `dir` with a join token. `agent` may be NULL if the token fixes it. An enrolled directory is left as it is.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenantry_enroll(
    dir: *const c_char,
    token: *const c_char,
    agent: *const c_char,
    error: *mut *mut Error,
) -> bool {
    // SAFETY: the header's rules.
    unsafe {
        guard(error, || {
            let (token, agent) = (text("token", token)?, optional_text("agent", agent)?);
            tenantry_node::enroll_named(path("dir", dir)?, token, agent).map(|_| true)
        })
    }
}

/// Opens an identity directory, which needs no network.
///
/// The settings, of which there may be none: "token_file" and "agent", to enrol a new directory first; "refresh",
/// which with "false" starts no thread; and a broker's, such as "broker_superuser_tenants".
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenantry_node_open(
    dir: *const c_char,
    settings: *const Setting,
    count: usize,
    error: *mut *mut Error,
) -> *mut Node {
    // SAFETY: the header's rules.
    unsafe {
        guard(error, || Ok(owned(Node(tenantry_node::Node::open_named(path("dir", dir)?, &pairs(settings, count)?)?))))
    }
}

/// Releases a node. Its thread ends shortly afterwards.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenantry_node_free(node: *mut Node) {
    // SAFETY: the header's rules.
    unsafe { release(node) }
}

/// Fetches the bundle now, and renews as `renew`, a TENANTRY_RENEW_ value, says.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenantry_node_refresh(node: *const Node, renew: u32, error: *mut *mut Error) -> bool {
    // SAFETY: the header's rules.
    unsafe {
        guard(error, || {
            let Node(node) = handle("node", node)?;
            match renew {
                TENANTRY_RENEW_IF_DUE => node.refresh()?,
                TENANTRY_RENEW_NOW => node.renew()?,
                TENANTRY_RENEW_REKEY => node.rekey()?,
                _ => return Err(ErrorKind::InvalidArgument.because("'renew' is not a TENANTRY_RENEW_ value")),
            }
            Ok(true)
        })
    }
}

/// Fails if the certificate is expired or revoked, the region is unreachable, or the directory is damaged.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenantry_node_health(node: *const Node, error: *mut *mut Error) -> bool {
    // SAFETY: the header's rules.
    unsafe { guard(error, || handle("node", node)?.0.health().map(|()| true)) }
}

/// Who the node is: "tenant|region|agent".
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenantry_node_identity(node: *const Node, error: *mut *mut Error) -> *mut c_char {
    // SAFETY: the header's rules.
    unsafe { guard(error, || Ok(owned_text(handle("node", node)?.0.identity().to_string()))) }
}

/// The node's current certificate, as PEM.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenantry_node_certificate(node: *const Node, error: *mut *mut Error) -> *mut c_char {
    // SAFETY: the header's rules.
    unsafe { guard(error, || Ok(owned_text(handle("node", node)?.0.snapshot().credential.leaf().to_pem()))) }
}

/// `name` within the tenant of `identity`: `T.<tenant>.<name>`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenantry_qualify(
    identity: *const c_char,
    name: *const c_char,
    error: *mut *mut Error,
) -> *mut c_char {
    // SAFETY: the header's rules.
    unsafe {
        guard(error, || Ok(owned_text(text("identity", identity)?.parse::<Identity>()?.qualify(text("name", name)?))))
    }
}

/// The queue that the tenant of `identity` may write, and only `identity` may read.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenantry_inbox(identity: *const c_char, error: *mut *mut Error) -> *mut c_char {
    // SAFETY: the header's rules.
    unsafe { guard(error, || Ok(owned_text(text("identity", identity)?.parse::<Identity>()?.inbox()))) }
}
