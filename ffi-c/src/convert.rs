//! From C's pointers to Rust's values, and back.

use std::ffi::{CStr, CString, OsStr, c_char};
use std::os::unix::ffi::OsStrExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use tenantry_core::{ErrorKind, Result};

use crate::error::Error;
use crate::node::Setting;

/// Runs the body of an exported function. A failure or a panic gives the default, false or NULL, and sets `*error`.
///
/// `error` is NULL or can be written.
pub(crate) unsafe fn guard<T: Default>(error: *mut *mut Error, body: impl FnOnce() -> Result<T>) -> T {
    let panicked = |_| Err(ErrorKind::Internal.because("Tenantry panicked; report what is on standard error"));
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(panicked).unwrap_or_else(|failure| {
        if !error.is_null() {
            // SAFETY: it is not NULL, so the caller promises that it can be written.
            unsafe { error.write(owned(Error::new(&failure))) };
        }
        T::default()
    })
}

fn null(name: &str) -> tenantry_core::Error {
    ErrorKind::InvalidArgument.because(format!("the argument '{name}' is NULL"))
}

/// Hands `value` to the caller, who returns it to [`release`].
pub(crate) fn owned<T>(value: T) -> *mut T {
    Box::into_raw(Box::new(value))
}

/// `pointer` is NULL, or came from [`owned`] and is not used again.
pub(crate) unsafe fn release<T>(pointer: *mut T) {
    // SAFETY: the caller promises that the box is ours alone.
    unsafe { guard(std::ptr::null_mut(), || Ok((!pointer.is_null()).then(|| drop(Box::from_raw(pointer))))) };
}

/// `text` with U+FFFD for each NUL, which a signer can put into its message's id.
pub(crate) fn c_string(text: impl Into<Vec<u8>>) -> CString {
    CString::new(text)
        .unwrap_or_else(|error| c_string(String::from_utf8_lossy(&error.into_vec()).replace('\0', "\u{fffd}")))
}

/// Hands `text` to the caller, who returns it to `tenantry_string_free`.
pub(crate) fn owned_text(text: impl Into<Vec<u8>>) -> *mut c_char {
    c_string(text).into_raw()
}

/// `pointer` is NULL, or valid during `'a`.
pub(crate) unsafe fn handle<'a, T>(name: &str, pointer: *const T) -> Result<&'a T> {
    // SAFETY: the caller's promise.
    unsafe { pointer.as_ref() }.ok_or_else(|| null(name))
}

/// `pointer` is NULL, or points to `count` items that stay unchanged during `'a`.
pub(crate) unsafe fn items<'a, T>(name: &str, pointer: *const T, count: usize) -> Result<&'a [T]> {
    if count == 0 {
        return Ok(&[]);
    }
    if pointer.is_null() {
        return Err(null(name));
    }
    if count > isize::MAX as usize / size_of::<T>() {
        return Err(ErrorKind::TooLarge.because(format!("the length of '{name}' is more than memory can hold")));
    }
    // SAFETY: the caller's promise, and the two checks above.
    Ok(unsafe { std::slice::from_raw_parts(pointer, count) })
}

/// `pointer` is NULL, or points to bytes that end in NUL and stay unchanged during `'a`. Likewise for those below.
pub(crate) unsafe fn raw_text<'a>(name: &str, pointer: *const c_char) -> Result<&'a [u8]> {
    // SAFETY: the caller's promise.
    (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) }.to_bytes()).ok_or_else(|| null(name))
}

pub(crate) unsafe fn text<'a>(name: &str, pointer: *const c_char) -> Result<&'a str> {
    let not_utf8 = |_| ErrorKind::InvalidArgument.because(format!("the argument '{name}' is not UTF-8"));
    // SAFETY: the caller's promise.
    str::from_utf8(unsafe { raw_text(name, pointer) }?).map_err(not_utf8)
}

pub(crate) unsafe fn optional_text<'a>(name: &str, pointer: *const c_char) -> Result<Option<&'a str>> {
    // SAFETY: the caller's promise.
    (!pointer.is_null()).then(|| unsafe { text(name, pointer) }).transpose()
}

pub(crate) unsafe fn path<'a>(name: &str, pointer: *const c_char) -> Result<&'a Path> {
    // SAFETY: the caller's promise.
    Ok(Path::new(OsStr::from_bytes(unsafe { raw_text(name, pointer) }?)))
}

pub(crate) unsafe fn texts(name: &str, pointer: *const *const c_char, count: usize) -> Result<Vec<String>> {
    // SAFETY: the caller promises it of the array and of each of its items.
    unsafe { items(name, pointer, count)?.iter().map(|&item| text(name, item).map(str::to_owned)).collect() }
}

pub(crate) unsafe fn pairs<'a>(pointer: *const Setting, count: usize) -> Result<Vec<(&'a str, &'a str)>> {
    // SAFETY: the caller promises it of the array and of each of its items.
    unsafe {
        let settings = items("settings", pointer, count)?;
        settings.iter().map(|setting| Ok((text("name", setting.name)?, text("value", setting.value)?))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::{TENANTRY_ERROR_INTERNAL, tenantry_error_code};

    #[test]
    fn a_panic_is_an_internal_error_and_never_true() {
        let mut error = std::ptr::null_mut();
        // SAFETY: `error` can be written, and what is written to it is released once.
        unsafe {
            assert!(guard(&raw mut error, || Ok(true)) && error.is_null());
            assert!(!guard::<bool>(&raw mut error, || panic!("on purpose")));
            assert_eq!(tenantry_error_code(error), TENANTRY_ERROR_INTERNAL);
            release(error);
        }
    }
}
