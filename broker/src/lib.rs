//! The standalone broker.
//!
//! Bytes come in through `transport` (TLS, and perhaps a `websocket`). `front` tells the protocols apart, and `pump`
//! runs each connection for its front end: `stomp`, `openwire` or `mqtt`. A front end reaches the `engine`, which routes,
//! only through an `engine::Connection`, whose operations take addresses that only the `guard` can make. The guard puts
//! every question of trust and policy to the core. The `store` commits the engine's batches. The `uplink` is a STOMP
//! client of another broker, built from the same parts, as is the `client` of the `tenantry` command. Its `proxy` shares
//! the transport and that client's routes.

#![forbid(unsafe_code)]

mod address;
pub mod client;
mod config;
mod engine;
mod front;
mod guard;
mod listener;
mod message;
mod metrics;
mod mqtt;
mod openwire;
pub mod proxy;
mod pump;
mod selector;
mod server;
mod stomp;
pub mod store;
mod transport;
mod trust;
mod uplink;
mod watchdog;
mod websocket;

pub use config::Config;
pub use server::{Broker, Options};
