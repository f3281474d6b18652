//! Administration as a list of operations, which run alike on a service's directory and over HTTPS.
//!
//! `openapi.json` describes the routes, and the service serves it.

mod operations;

use std::path::Path;

pub use operations::*;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tenantry_core::admin::Mandate;
use tenantry_core::statement::{self, Claims};
use tenantry_core::{Fingerprint, Result, Uid};
use tenantry_node::{Node, Options, now, wire};
use zeroize::Zeroizing;

use crate::error::{self, Error};
use crate::store::{Nodes, Store};
use crate::view::View;
use crate::{Authority, NodeInfo};

pub(crate) const DESCRIPTION: &str = include_str!("openapi.json");
pub(crate) const PREFIX: &str = "/v1/admin/";

/// One thing that an administrator can ask of a region.
pub trait Operation: Serialize + DeserializeOwned {
    /// Its route, below `/v1/admin/`.
    const ROUTE: &'static str;
    /// What it gives back.
    type Reply: Serialize + DeserializeOwned;

    /// Carries it out, within the mandate of whoever `region` acts for.
    fn run(self, region: &Authority) -> Result<Self::Reply>;
}

/// Signed by an administrator's key, in the `Authorization` header. It takes the place of a client certificate, which
/// would not pass a TLS-terminating proxy.
#[derive(Serialize, Deserialize)]
pub(crate) struct Signed {
    pub(crate) iat: u64,
    /// The region's key.
    pub(crate) aud: Fingerprint,
    pub(crate) route: String,
    /// The digest of the request's body.
    pub(crate) sha256: Fingerprint,
    /// Any text that the administrator has not used before. A change is made only once for it.
    pub(crate) jti: String,
}

impl Claims for Signed {
    const TYP: &'static str = "tenantry-admin";
    const LIMIT: usize = wire::MAX_REQUEST;
}

/// The administrator behind one request.
pub(crate) struct Actor {
    pub(crate) node: NodeInfo,
    pub(crate) mandate: Mandate,
    /// Identifies the request.
    pub(crate) request: Fingerprint,
}

impl Actor {
    /// Refuses an administrator who has been revoked, or has changed keys, since the request arrived.
    pub(crate) fn check_again(&self, store: &dyn Store, view: &View) -> error::Result<()> {
        let node = store.nodes(&view.state.name, Nodes::WithUid(&self.node.uid))?.pop();
        node.ok_or_else(|| Error::NodeRevoked(self.node.identity.clone()))?.check_administrator(
            self.node.key,
            view,
            now(),
        )
    }
}

impl std::fmt::Display for Actor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} {}", self.node.identity, self.node.uid)
    }
}

/// A way to administer a region.
#[derive(Debug)]
pub enum Administration {
    /// In its directory, with every right.
    Local(Authority),
    /// Over the network, as the administrator that this identity is.
    Remote(Box<Node>),
}

impl Administration {
    /// Opens an administrator's identity directory, and renews its leaf if that is due.
    pub fn remote(identity: &Path) -> Result<Self> {
        let node = Node::open_with(identity, Options { no_refresh: true, ..Options::default() })?;
        // This also learns new addresses. If it fails, the operation will fail too, and say why.
        let _ = node.refresh();
        Ok(Self::Remote(node.into()))
    }

    /// Carries out one operation.
    pub fn call<O: Operation>(&self, operation: O) -> Result<O::Reply> {
        let node = match self {
            Self::Local(region) => return operation.run(region),
            Self::Remote(node) => node,
        };
        let (route, body) = (format!("{PREFIX}{}", O::ROUTE), Zeroizing::new(wire::to_json(&operation)?));
        let (snapshot, sha256, jti) = (node.snapshot(), Fingerprint::of(body.as_bytes()), Uid::random()?.to_string());
        let signed = Signed { iat: now(), aud: snapshot.bundle.key(), route: route.clone(), sha256, jti };
        let reply =
            node.client()?.for_secrets().upload(&route, &statement::sign(&signed, &snapshot.credential)?, &body, 0)?;
        wire::from_json("the region's reply", Zeroizing::new(reply))
    }
}
