//! What an operator chooses about a service. Times are in seconds.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::num::NonZeroU32;

use serde::{Deserialize, Serialize};
use tenantry_core::record::Addresses;
use tenantry_core::{Fingerprint, Region, Tenant, TenantSet};
use tenantry_node::client::{MAX_URLS, Url};

use crate::error::{Error, Result};

const DAY: u64 = 86_400;
/// The longest time that any setting may name.
pub(crate) const LONGEST: u64 = 36_525 * DAY;

/// A service's settings. A global uses only the first six.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Settings {
    /// Where others reach the service.
    pub url: Url,
    /// Further URLs, any of which will do too.
    #[serde(default)]
    pub more_urls: Vec<Url>,
    /// Whether the URL is a TLS-terminating proxy.
    pub behind_proxy: bool,
    /// Where it listens, if not on loopback at the URL's port.
    pub listen: Option<SocketAddr>,
    /// The fabric root that must have certified every other region.
    pub root: Option<Fingerprint>,
    /// The most connections from one IPv4 address or IPv6 /64. With none, an address may use all that others do not.
    #[serde(default)]
    pub max_connections_per_address: Option<NonZeroU32>,
    /// How long a leaf holds.
    pub leaf_ttl: u64,
    /// How long after its leaf's end a node may still renew.
    pub grace: u64,
    /// How long a CA holds.
    pub ca_ttl: u64,
    /// How long before a CA's end its successor is published. At most half of `ca_ttl` is used.
    pub ca_overlap: u64,
    /// How long a signed message verifies.
    pub max_message_age: u64,
    /// The tenants whose agents are told of every region and every policy, as brokers are.
    pub full_bundle_tenants: TenantSet,
    /// The region whose tenant policies count where this one has none of its own.
    #[serde(default)]
    pub policy_from: Option<Region>,
}

impl Settings {
    /// The defaults, for a service at `url`.
    pub fn new(url: Url) -> Self {
        Self {
            url,
            more_urls: Vec::new(),
            behind_proxy: false,
            listen: None,
            root: None,
            max_connections_per_address: None,
            leaf_ttl: DAY,
            grace: 14 * DAY,
            ca_ttl: 365 * DAY,
            ca_overlap: 30 * DAY,
            max_message_age: 14 * DAY,
            full_bundle_tenants: TenantSet::Only(Tenant::ordinary("cresco-system").into_iter().collect()),
            policy_from: None,
        }
    }

    /// Every URL.
    pub fn urls(&self) -> impl Iterator<Item = &Url> {
        std::iter::once(&self.url).chain(&self.more_urls)
    }

    pub(crate) fn addresses(&self, changed: u64) -> Addresses {
        Addresses { urls: self.urls().map(Url::to_string).collect(), behind_proxy: self.behind_proxy, changed }
    }

    pub(crate) fn check(&self) -> Result<()> {
        if self.urls().count() > MAX_URLS {
            return Err(Error::TooManyUrls);
        }
        let times = [
            ("--leaf-ttl", self.leaf_ttl, 2),
            ("--grace", self.grace, 0),
            ("--ca-ttl", self.ca_ttl, 8),
            ("--ca-overlap", self.ca_overlap, 4),
            ("--max-message-age", self.max_message_age, 1),
        ];
        match times.into_iter().find(|(_, value, least)| !(*least..=LONGEST).contains(value)) {
            None => Ok(()),
            Some((flag, value, least)) => Err(Error::TimeOutOfRange { flag, value, least }),
        }
    }

    /// How long after a leaf's end its node must be remembered, because it may still renew, or a message that it
    /// signed may still verify.
    pub(crate) fn retention(&self) -> u64 {
        self.grace.max(self.max_message_age)
    }

    pub(crate) fn overlap(&self) -> u64 {
        self.ca_overlap.min(self.ca_ttl / 2)
    }

    pub(crate) fn address(&self) -> SocketAddr {
        let named = self.url.host().parse().ok().filter(IpAddr::is_loopback);
        self.listen.unwrap_or_else(|| (named.unwrap_or(Ipv4Addr::LOCALHOST.into()), self.url.port()).into())
    }
}
