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
mod audit;
mod error;
mod federation;
mod group_keys;
mod issuer;
mod keys;
mod network;
mod nodes;
mod policy;
mod recovery;
mod revoke;
mod server;
mod settings;
mod status;
mod store;
mod tokens;
mod view;

pub use admin::Authority;
pub use nodes::NodeInfo;
pub use policy::{Applied, BrokerState, BrokerStatus, Preview, Removed, TenantInfo};
pub use revoke::Target;
pub use server::{Listen, Server, Signals};
pub use settings::Settings;
pub use status::{CaStatus, Census, Contact, PeerStatus, RegionStatus, Status};
pub use tokens::{TokenInfo, TokenSpec};
pub use view::Role;
