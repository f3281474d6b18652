//! STOMP 1.0 to 1.2, as ActiveMQ speaks it.

mod connect;
mod deliver;
mod draft;
mod frame;
mod names;
mod oversized;
mod pump;
mod session;
mod subscriptions;

pub(crate) use connect::{first_frame, heart_beat, serve};
pub(crate) use deliver::write_content;
pub(crate) use draft::Draft;
pub(crate) use frame::{Frame, FrameLimits, Parser, Version, Writer};
pub(crate) use names::{members, spell};
pub(crate) use pump::{HeartBeat, Protocol, pump};
