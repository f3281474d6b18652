//! Errors, and the values that calls hand over.

use std::ffi::{CString, c_char};
use std::ptr::null;

use crate::convert::{c_string, release};

/// An argument or setting breaks a rule of its grammar.
pub const TENANTRY_ERROR_INVALID_ARGUMENT: u32 = 1;
/// Encoded input cannot be parsed.
pub const TENANTRY_ERROR_MALFORMED: u32 = 2;
/// Input is past a stated limit.
pub const TENANTRY_ERROR_TOO_LARGE: u32 = 3;
/// Input has a format version that this release does not know.
pub const TENANTRY_ERROR_UNSUPPORTED_VERSION: u32 = 4;
/// A signature does not match its key or its content.
pub const TENANTRY_ERROR_BAD_SIGNATURE: u32 = 5;
/// No trusted CA or pinned key vouches for the input.
pub const TENANTRY_ERROR_UNTRUSTED: u32 = 6;
/// The issuing region may not speak for this tenant.
pub const TENANTRY_ERROR_OUT_OF_SCOPE: u32 = 7;
/// The node or its tenant is revoked.
pub const TENANTRY_ERROR_REVOKED: u32 = 8;
/// A certificate, token or statement is too old.
pub const TENANTRY_ERROR_EXPIRED: u32 = 9;
/// A certificate or statement is dated in the future, so one of two clocks is wrong.
pub const TENANTRY_ERROR_CLOCK: u32 = 10;
/// A statement or certificate was made for another purpose.
pub const TENANTRY_ERROR_WRONG_PURPOSE: u32 = 11;
/// A statement was made for another destination or audience.
pub const TENANTRY_ERROR_WRONG_DESTINATION: u32 = 12;
/// Policy or a service refuses the request.
pub const TENANTRY_ERROR_DENIED: u32 = 13;
/// Input was already used, or is older than what is already known.
pub const TENANTRY_ERROR_REPLAYED: u32 = 14;
/// None of this node's keys opens a sealed message.
pub const TENANTRY_ERROR_NOT_RECIPIENT: u32 = 15;
/// A file or store cannot be read or written.
pub const TENANTRY_ERROR_IO: u32 = 16;
/// A service cannot be reached, or asks for a later retry.
pub const TENANTRY_ERROR_UNAVAILABLE: u32 = 17;
/// A fault in Tenantry itself, a caught panic included.
pub const TENANTRY_ERROR_INTERNAL: u32 = 18;

/// Why a call failed.
pub struct Error {
    code: u32,
    name: CString,
    message: CString,
}

impl Error {
    pub(crate) fn new(error: &tenantry_core::Error) -> Self {
        Self { code: error.kind() as u32, name: c_string(error.kind().name()), message: c_string(error.to_string()) }
    }
}

/// Bytes that a call made.
pub struct Bytes(pub(crate) Vec<u8>);

/// One of the TENANTRY_ERROR_ numbers. A later release may add more.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenantry_error_code(error: *const Error) -> u32 {
    // SAFETY: the header's rules.
    unsafe { error.as_ref() }.map_or(0, |error| error.code)
}

/// The name that every language gives this kind of error, such as "revoked".
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenantry_error_name(error: *const Error) -> *const c_char {
    // SAFETY: the header's rules.
    unsafe { error.as_ref() }.map_or(null(), |error| error.name.as_ptr())
}

/// The cause and the remedy, for people. It never holds a secret.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenantry_error_message(error: *const Error) -> *const c_char {
    // SAFETY: the header's rules.
    unsafe { error.as_ref() }.map_or(null(), |error| error.message.as_ptr())
}

/// Releases an error.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenantry_error_free(error: *mut Error) {
    // SAFETY: the header's rules.
    unsafe { release(error) }
}

/// Releases a `char *` that a call returned. Do not shorten the text before that.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenantry_string_free(text: *mut c_char) {
    if !text.is_null() {
        // SAFETY: by the header's rules it came from `owned_text`, and is not used again.
        drop(unsafe { CString::from_raw(text) });
    }
}

/// The first of the bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenantry_bytes_data(bytes: *const Bytes) -> *const u8 {
    // SAFETY: the header's rules.
    unsafe { bytes.as_ref() }.map_or(null(), |bytes| bytes.0.as_ptr())
}

/// How many bytes there are.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenantry_bytes_length(bytes: *const Bytes) -> usize {
    // SAFETY: the header's rules.
    unsafe { bytes.as_ref() }.map_or(0, |bytes| bytes.0.len())
}

/// Releases bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenantry_bytes_free(bytes: *mut Bytes) {
    // SAFETY: the header's rules.
    unsafe { release(bytes) }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_header_numbers_every_kind_as_the_core_does() {
        for &kind in tenantry_core::ErrorKind::ALL {
            let line = format!("#define TENANTRY_ERROR_{} {}\n", kind.name().to_uppercase(), kind as u32);
            assert!(include_str!("../include/tenantry.h").contains(&line), "add to src/error.rs: {line}");
        }
    }
}
