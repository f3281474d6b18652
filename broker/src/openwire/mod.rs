//! OpenWire, as ActiveMQ's Java clients speak it.
//!
//! `decode` and `encode` know the wire format, and `commands` what a client's frames hold. The session turns those into
//! requests: `produce` for messages, `consume` for consumers and acknowledgements. `dispatch` writes what comes back.

mod commands;
mod connect;
mod consume;
mod decode;
mod dispatch;
mod encode;
mod produce;
mod session;
#[cfg(test)]
mod tests;

pub(crate) use connect::open;
pub(crate) use session::Session;
