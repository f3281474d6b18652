//! The region and global services, and their store.
//!
//! An [`Authority`] is a service's directory. Its methods work whether or not the service is serving, from any
//! process, and take effect without a restart.
//!
//! ```no_run
//! use tenantry_authority::{Authority, Listen, Settings, TokenSpec};
//!
//! let region = Authority::init_region("east", &"east".parse()?, Settings::new("https://127.0.0.1:7443".parse()?))?;
//! let server = region.serve(Listen::default())?;
//! let token = region.create_token(&TokenSpec::tenant("acme".parse()?))?;
//! tenantry_node::enroll("ids/a1".as_ref(), &token, Some(&"a1".parse()?))?;
//! drop(server);
//! # Ok::<(), tenantry_core::Error>(())
//! ```

#![forbid(unsafe_code)]

mod admin;
pub mod api;
mod audit;
mod backup;
mod bars;
mod change;
mod company;
mod error;
mod federation;
mod foreign;
mod group_keys;
mod issuer;
mod keys;
mod network;
mod nodes;
mod placement;
mod policy;
mod recovery;
mod revoke;
mod server;
mod settings;
mod status;
mod store;
mod tokens;
mod view;
mod workloads;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use admin::Authority;
pub use backup::Restore;
pub use foreign::ForeignCaInfo;
pub use keys::{Keys, PASSPHRASE_VARIABLE};
pub use nodes::NodeInfo;
pub use placement::Placement;
pub use policy::{Applied, BrokerState, BrokerStatus, Preview, Removed, TenantInfo};
pub use recovery::Resumed;
pub use revoke::Target;
pub use server::{Listen, Server, Signals};
pub use settings::Settings;
pub use status::{CaStatus, Census, Contact, PeerStatus, RegionStatus, Status};
pub use tokens::{TokenInfo, TokenSpec};
pub use view::Role;
pub use workloads::{Issuer, IssuerKeys};

/// Takes a lock, whether or not a thread has panicked under it.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
