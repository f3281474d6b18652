//! Enrolment over a host program's own handshake.

use std::ffi::c_char;

use tenantry_core::host_ca::HostCa;
use tenantry_node::{hosted, now};

use crate::convert::{guard, handle, owned, owned_text, path, raw_text, release, text, texts};
use crate::error::Error;

/// A region's CA inside this program. The program decides who gets which name.
pub struct Authority(HostCa);

/// A new CA, which rolls over by itself each year.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenantry_ca_generate(region: *const c_char, error: *mut *mut Error) -> *mut Authority {
    // SAFETY: the header's rules.
    unsafe { guard(error, || Ok(owned(Authority(HostCa::generate(text("region", region)?, now())?)))) }
}

/// The CA that tenantry_ca_to_pem stored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenantry_ca_from_pem(
    region: *const c_char,
    pem: *const c_char,
    error: *mut *mut Error,
) -> *mut Authority {
    // SAFETY: the header's rules.
    unsafe { guard(error, || Ok(owned(Authority(HostCa::from_pem(text("region", region)?, raw_text("pem", pem)?)?)))) }
}

/// The CA's certificate and private key, as PEM. Keep it secret.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenantry_ca_to_pem(ca: *const Authority, error: *mut *mut Error) -> *mut c_char {
    // SAFETY: the header's rules.
    unsafe { guard(error, || Ok(owned_text(handle("ca", ca)?.0.to_pem().as_str()))) }
}

/// Certifies the key of a PEM request as `identity`, "tenant|region|agent", for `lifetime` seconds. It returns PEM.
///
/// Nothing else is taken from the request. Only a broker, whose tenant is "_broker", has `hosts`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenantry_ca_issue(
    ca: *const Authority,
    request: *const c_char,
    identity: *const c_char,
    hosts: *const *const c_char,
    count: usize,
    lifetime: u64,
    error: *mut *mut Error,
) -> *mut c_char {
    // SAFETY: the header's rules.
    unsafe {
        guard(error, || {
            let (request, identity) = (raw_text("request", request)?, text("identity", identity)?);
            let leaf = handle("ca", ca)?.0.issue(request, identity, &texts("hosts", hosts, count)?, lifetime, now())?;
            Ok(owned_text(leaf.to_pem()))
        })
    }
}

/// What tenantry_install needs to trust this CA, less the `count` enrolments whose UIDs are `revoked`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenantry_ca_bundle(
    ca: *const Authority,
    revoked: *const *const c_char,
    count: usize,
    error: *mut *mut Error,
) -> *mut c_char {
    // SAFETY: the header's rules.
    unsafe { guard(error, || handle("ca", ca)?.0.bundle(&texts("revoked", revoked, count)?, now()).map(owned_text)) }
}

/// Releases a CA.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenantry_ca_free(ca: *mut Authority) {
    // SAFETY: the header's rules.
    unsafe { release(ca) }
}

/// Makes a key in `dir`, and returns a PEM request for tenantry_ca_issue.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenantry_certificate_request(dir: *const c_char, error: *mut *mut Error) -> *mut c_char {
    // SAFETY: the header's rules.
    unsafe { guard(error, || hosted::request(path("dir", dir)?).map(owned_text)) }
}

/// Installs in `dir` the certificate that answers its request, and the CA's bundle. With a NULL certificate, only the
/// bundle changes. Both must come by a channel that you trust.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenantry_install(
    dir: *const c_char,
    certificate: *const c_char,
    bundle: *const c_char,
    error: *mut *mut Error,
) -> bool {
    // SAFETY: the header's rules.
    unsafe {
        guard(error, || {
            let certificate = raw_text("certificate", certificate).ok();
            hosted::install(path("dir", dir)?, certificate, raw_text("bundle", bundle)?).map(|_| true)
        })
    }
}
