//! The broker's side of a BlazingMQ login. The plugin is these calls and little else.

use std::ffi::{CString, c_char};
use std::ptr::null;

use tenantry_core::ErrorKind;
use tenantry_core::blazingmq::{GateSettings, Request};
use tenantry_node::logins::LoginJournal;
use tenantry_node::{Options, now};

use crate::convert::{c_string, guard, handle, items, owned, pairs, release, text};
use crate::error::Error;
use crate::node::Setting;

/// To connect as a client.
pub const TENANTRY_BMQ_CLIENT: u32 = 1;
/// To connect as a proxy or a cluster node.
pub const TENANTRY_BMQ_PEER: u32 = 2;
/// To open an admin session, or run a command in one.
pub const TENANTRY_BMQ_ADMIN: u32 = 3;
/// To read a queue.
pub const TENANTRY_BMQ_READ: u32 = 4;
/// To write a queue.
pub const TENANTRY_BMQ_WRITE: u32 = 5;

const NO_JOURNAL: &str = "stateDir is not set and identityDir is read-only: used logins are not stored, so a recent \
    one can be used once more after a restart";

/// One BlazingMQ broker's settings, identity and memory of logins.
pub struct Gate {
    gate: tenantry_core::blazingmq::Gate,
    node: tenantry_node::Node,
    journal: Option<LoginJournal>,
    warnings: Vec<CString>,
}

/// A client whose login was accepted.
pub struct Session {
    session: tenantry_core::blazingmq::Session,
    principal: CString,
}

/// Checks the plugin's settings and opens its identity directory, which a thread then keeps fresh.
///
/// It fails for a broker that `admits_anonymous` clients, unless the setting "allow_anonymous" accepts that.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenantry_bmq_open(
    settings: *const Setting,
    count: usize,
    admits_anonymous: bool,
    error: *mut *mut Error,
) -> *mut Gate {
    // SAFETY: the header's rules.
    unsafe {
        guard(error, || {
            let settings = GateSettings::new(&pairs(settings, count)?, admits_anonymous)?;
            let options = Options { token_file: settings.token_file.as_ref().map(Into::into), ..Options::default() };
            let node = tenantry_node::Node::open_with(&settings.identity_dir, options)?;
            node.report_enforcement(tenantry_node::wire::Enforcement::Logins);
            let mut warnings: Vec<_> = settings.warnings().into_iter().map(c_string).collect();
            let (journal, history) = match LoginJournal::directory(&settings, &node) {
                Some(directory) if settings.single_use() => {
                    LoginJournal::open(&directory, now()).map(|(journal, history)| (Some(journal), Some(history)))?
                }
                None if settings.single_use() => {
                    warnings.push(c_string(NO_JOURNAL));
                    (None, None)
                }
                _ => (None, None),
            };
            Ok(owned(Gate {
                node: node.with_settings(settings.policy.clone()),
                journal,
                warnings,
                gate: tenantry_core::blazingmq::Gate::with_history(settings, history, now()),
            }))
        })
    }
}

/// One line, counting from 0, on what the settings leave unenforced, or NULL past the last.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenantry_bmq_warning(broker: *const Gate, index: usize) -> *const c_char {
    // SAFETY: the header's rules.
    unsafe { broker.as_ref() }.and_then(|broker| broker.warnings.get(index)).map_or(null(), |line| line.as_ptr())
}

/// Checks a login: chain, scope, revocation, audience, time, tenant and single use. Do not send the error to the client.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenantry_bmq_authenticate(
    broker: *const Gate,
    login: *const u8,
    length: usize,
    error: *mut *mut Error,
) -> *mut Session {
    // SAFETY: the header's rules.
    unsafe {
        guard(error, || {
            let Gate { gate, node, journal, .. } = handle("broker", broker)?;
            node.check_current()?;
            let session = gate.authenticate(&*node.verifier()?, items("login", login, length)?, now())?;
            journal.as_ref().map_or(Ok(()), |journal| journal.record(session.login(), now()))?;
            Ok(owned(Session { principal: c_string(session.principal().to_string()), session }))
        })
    }
}

/// True only if `session` may do `request`, a TENANTRY_BMQ_ value.
///
/// `session` is NULL for a client that did not log in here. `uri` names the queue to read or write, and is else ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenantry_bmq_authorize(
    broker: *const Gate,
    session: *const Session,
    request: u32,
    uri: *const c_char,
    error: *mut *mut Error,
) -> bool {
    // SAFETY: the header's rules.
    unsafe {
        guard(error, || {
            let request = match request {
                TENANTRY_BMQ_CLIENT => Request::Client,
                TENANTRY_BMQ_PEER => Request::Peer,
                TENANTRY_BMQ_ADMIN => Request::Admin,
                TENANTRY_BMQ_READ => Request::Read(text("uri", uri)?),
                TENANTRY_BMQ_WRITE => Request::Write(text("uri", uri)?),
                _ => return Err(ErrorKind::InvalidArgument.because("the request is of an unknown kind")),
            };
            let (Gate { gate, node, .. }, session) = (handle("broker", broker)?, session.as_ref());
            gate.authorize(node.verifier()?.policy(), session.map(|it| &it.session), request).map(|()| true)
        })
    }
}

/// Releases a broker's state.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenantry_bmq_free(broker: *mut Gate) {
    // SAFETY: the header's rules.
    unsafe { release(broker) }
}

/// Who logged in: "tenant|region|agent". It stays the same across renewals.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenantry_bmq_session_principal(session: *const Session) -> *const c_char {
    // SAFETY: the header's rules.
    unsafe { session.as_ref() }.map_or(null(), |session| session.principal.as_ptr())
}

/// The milliseconds until the client must log in again: at least 6,000, and never past its certificate's end.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenantry_bmq_session_lifetime_ms(session: *const Session) -> u64 {
    // SAFETY: the header's rules.
    unsafe { session.as_ref() }.map_or(0, |session| session.session.lifetime_ms())
}

/// Releases a session.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenantry_bmq_session_free(session: *mut Session) {
    // SAFETY: the header's rules.
    unsafe { release(session) }
}
