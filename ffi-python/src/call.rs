//! The one way into Rust: it catches panics, turns errors into exceptions, and passes log lines on.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::{PyBytes, PyMemoryView, PyString};
use tenantry_core::bundle::MAX_BUNDLE;
use tenantry_core::{Error, ErrorKind, Result};

/// From this many bytes on, work is done without the GIL. Below it, getting the GIL back can cost more than the work.
const LARGE: usize = 64 << 10;
const MAX_HELD_LINES: usize = 256;

/// A node's thread never enters Python, where it could meet a fork or the interpreter's end. Its lines wait here.
static LINES: Mutex<Vec<(bool, String)>> = Mutex::new(Vec::new());
static HAS_LINES: AtomicBool = AtomicBool::new(false);

pub(crate) fn hold_log_line(warning: bool, line: &str) {
    if let Ok(mut lines) = LINES.try_lock() {
        if lines.len() == MAX_HELD_LINES {
            lines.remove(0);
        }
        lines.push((warning, line.to_owned()));
        HAS_LINES.store(true, Relaxed);
    }
}

fn log_held_lines(py: Python<'_>) -> PyResult<()> {
    HAS_LINES.store(false, Relaxed);
    let lines = LINES.try_lock().map(|mut lines| std::mem::take(&mut *lines)).unwrap_or_default();
    let logger = py.import("logging")?.call_method1("getLogger", ("tenantry",))?;
    for (warning, line) in lines {
        logger.call_method1(if warning { "warning" } else { "info" }, ("%s", line))?;
    }
    Ok(())
}

fn exception(py: Python<'_>, error: &Error) -> PyErr {
    let arguments = (error.kind().name(), error.to_string());
    let made = py.import("tenantry._errors").and_then(|module| module.call_method1("of_kind", arguments));
    made.map_or_else(|failure| failure, PyErr::from_value)
}

/// Runs `work`, which goes over about `size` bytes.
pub(crate) fn sized<T: Send>(py: Python<'_>, size: usize, work: impl FnOnce() -> Result<T> + Send) -> PyResult<T> {
    let guarded = || {
        let panicked = |_| Err(ErrorKind::Internal.because("Tenantry panicked; report what is on standard error"));
        catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(panicked)
    };
    let outcome = if size < LARGE { guarded() } else { py.detach(guarded) };
    if HAS_LINES.load(Relaxed) {
        log_held_lines(py)?;
    }
    outcome.map_err(|error| exception(py, &error))
}

/// Runs `work`, which takes microseconds.
pub(crate) fn quick<T: Send>(py: Python<'_>, work: impl FnOnce() -> Result<T> + Send) -> PyResult<T> {
    sized(py, 0, work)
}

/// Runs `work`, which may wait for a disk or the network.
pub(crate) fn slow<T: Send>(py: Python<'_>, work: impl FnOnce() -> Result<T> + Send) -> PyResult<T> {
    sized(py, LARGE, work)
}

/// The content of any buffer. All but `bytes` are copied, since another thread could change them meanwhile.
pub(crate) fn bytes(buffer: &Bound<'_, PyAny>) -> PyResult<PyBackedBytes> {
    match buffer.cast::<PyBytes>() {
        Ok(bytes) => Ok(bytes.clone().into()),
        Err(_) => Ok(PyMemoryView::from(buffer)?.call_method0("tobytes")?.cast_into::<PyBytes>()?.into()),
    }
}

/// Like [`bytes`], but refuses more than `limit` of them before it copies any.
pub(crate) fn bytes_within(what: &str, buffer: &Bound<'_, PyAny>, limit: usize) -> PyResult<PyBackedBytes> {
    let size: usize = PyMemoryView::from(buffer)?.getattr("nbytes")?.extract()?;
    if size > limit {
        let error = ErrorKind::TooLarge.because(format!("{what} has {size} bytes; the limit is {limit}"));
        return Err(exception(buffer.py(), &error));
    }
    bytes(buffer)
}

/// PEM or JSON, given as text or as it was read from a file.
pub(crate) fn document(given: &Bound<'_, PyAny>) -> PyResult<PyBackedBytes> {
    match given.cast::<PyString>() {
        Ok(text) => Ok(text.encode_utf8()?.into()),
        Err(_) => bytes_within("the document", given, MAX_BUNDLE),
    }
}

/// A sequence of texts, if one is given. PyO3's own conversion reserves the length that a sequence claims, or aborts.
pub(crate) fn texts(given: Option<&Bound<'_, PyAny>>) -> PyResult<Vec<String>> {
    let Some(given) = given else { return Ok(Vec::new()) };
    if given.is_instance_of::<PyString>() {
        return Err(PyTypeError::new_err("give a list of str, not one str"));
    }
    // Asking for the length refuses a generator, which might never end.
    given.len()?;
    let mut texts = Vec::new();
    for text in given.try_iter()? {
        texts.push(text?.extract()?);
    }
    Ok(texts)
}
