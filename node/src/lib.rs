//! An identity directory that keeps itself fresh, with no async runtime.
//!
//! [`enroll`] fills a directory, and [`Node`] opens it. A node renews its leaf and follows its region's bundle on its
//! own thread; users read the result through [`Node::snapshot`], or through TLS configurations that follow it.
//!
//! # Logging
//!
//! A node logs renewals, refused handshakes, and losing or regaining its region. The lines go to `tracing`. A plugin
//! or binding that has no subscriber calls [`set_logger`] to send them to its host's log instead.

pub mod audit;
pub mod client;
mod directory;
mod enrol;
pub mod files;
mod fork;
mod groups;
mod handback;
mod home;
pub mod hosted;
mod keeper;
mod log;
pub mod logins;
mod node;
mod policies;
mod renewals;
mod shared;
pub mod signing;
pub mod tls;
pub mod token;
pub mod wire;

use std::time::{SystemTime, UNIX_EPOCH};

pub use enrol::{Enrolment, enroll, enroll_again, enroll_named, is_enrolled};
pub use handback::read_bundle;
pub use keeper::Backoff;
pub use log::set_logger;
pub use node::{Node, Options, Snapshot};
pub use renewals::Renewals;
pub use token::read_token;

/// The wall clock, in seconds since the Unix epoch.
pub fn now() -> u64 {
    now_millis() / 1000
}

/// The wall clock, in milliseconds since the Unix epoch.
pub fn now_millis() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_millis() as u64)
}
