//! STOMP 1.0 to 1.2, as ActiveMQ speaks it.

mod connect;
mod deliver;
mod draft;
mod frame;
mod names;
mod oversized;
mod peer;
mod session;
mod subscriptions;
mod wrapping;

pub(crate) use connect::{first_frame, heart_beat, open, refuse};
pub(crate) use deliver::write_content;
pub(crate) use draft::Draft;
pub(crate) use frame::{Frame, FrameLimits, Parser, Version, Writer};
pub(crate) use names::{members, rename_members, spell};
pub(crate) use peer::{Framed, Peer};
pub(crate) use session::Session;
pub(crate) use wrapping::{WRAPS, for_link};
