//! The standalone STOMP broker.
//!
//! Bytes come in through `link` (TLS) and `stomp` (the wire format). `guard` puts every question of trust and policy
//! to the core. `engine` routes, under the lock in `hub`, and `store` commits its batches. `uplink` is a STOMP client
//! of another broker that uses the same parts.

#![forbid(unsafe_code)]

mod address;
mod config;
mod engine;
mod guard;
mod hub;
mod link;
mod message;
mod metrics;
mod port;
mod selector;
mod server;
mod stomp;
mod store;
mod trust;
mod uplink;

pub use config::Config;
pub use server::{Broker, Options};
