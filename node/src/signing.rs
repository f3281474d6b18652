//! Signing, verifying and sealing with a node's current identity.

/// What a node remembers between signatures.
#[derive(Default)]
pub(crate) struct State;
