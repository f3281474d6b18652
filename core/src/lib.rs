//! Tenantry's trust and policy decisions.
//!
//! This crate does no I/O and reads no clock: every `now` is an argument, in seconds since the Unix epoch. A value
//! that has passed a check has a type that only the check can construct, such as [`Peer`] and [`policy::Principal`].

#![forbid(unsafe_code)]

pub mod admin;
pub mod blazingmq;
pub mod bundle;
pub mod ca;
pub mod cert;
pub mod company;
mod error;
pub mod foreign;
pub mod group_key;
mod groups;
pub mod host_ca;
pub mod jwt;
pub mod keys;
pub mod login;
pub mod mesh;
pub mod message;
pub mod names;
pub mod policy;
pub mod record;
pub mod root;
pub mod seal;
pub mod statement;
pub mod text;
pub mod ticket;

pub use bundle::{Bundle, Peer};
pub use cert::{Credential, Leaf};
pub use error::{Cause, Error, ErrorKind, Result};
pub use groups::{Group, Groups, MAX_GROUPS_IN_LEAF};
pub use keys::{Fingerprint, KeySigner, PublicKey, SigningKey};
pub use names::{Agent, Identity, Region, Tenant, TenantSet, Uid};
