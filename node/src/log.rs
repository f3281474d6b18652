//! Where the node's log lines go.

use std::sync::Arc;

use arc_swap::ArcSwapOption;

type Logger = Box<dyn Fn(bool, &str) + Send + Sync>;

static LOGGER: ArcSwapOption<Logger> = ArcSwapOption::const_empty();

/// Sends the log lines of every node in this process to `logger(warning, line)` instead of `tracing`.
///
/// It is called on any thread, a node's own included. It must return quickly and must not call a node.
pub fn set_logger(logger: impl Fn(bool, &str) + Send + Sync + 'static) {
    LOGGER.store(Some(Arc::new(Box::new(logger))));
}

pub(crate) fn info(line: &str) {
    match LOGGER.load_full() {
        Some(logger) => logger(false, line),
        None => tracing::info!("{line}"),
    }
}

pub(crate) fn warn(line: &str) {
    match LOGGER.load_full() {
        Some(logger) => logger(true, line),
        None => tracing::warn!("{line}"),
    }
}
