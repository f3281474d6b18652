//! MQTT 3.1.1 and 5.
//!
//! `codec` reads and writes packets, and presents both versions as version 5. `topics` and `convert` translate names and
//! messages. The session takes publications, `subscriptions` keeps its filters, and `outbound` its deliveries. `notes`
//! is what a persistent session stores.

mod codec;
mod connect;
mod convert;
mod notes;
mod outbound;
mod reasons;
mod session;
mod subscriptions;
mod topics;

pub(crate) use connect::open;
pub(crate) use session::Session;
