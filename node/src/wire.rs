//! What nodes and services say to each other over HTTPS. docs/identity.md describes the routes.

use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tenantry_core::bundle::Policies;
use tenantry_core::group_key::{TenantGroup, WrappedKey};
use tenantry_core::statement::Claims;
use tenantry_core::text::Quoted;
use tenantry_core::{Agent, ErrorKind, Fingerprint, Leaf, Region, Result, Tenant};
use zeroize::Zeroizing;

/// The most bytes in a request that carries no record.
pub const MAX_REQUEST: usize = 64 << 10;
/// The most leaves in one [question](AskRenewals). A broker with more asks several.
pub const MAX_EXPIRING: usize = 20_000;
/// The most seconds for which a service holds a long poll.
pub const MAX_WAIT: u64 = 25;

/// `POST /v1/hello`: asks a service to sign a nonce. The reply is a [`Greeting`].
#[derive(Serialize, Deserialize)]
pub struct Hello {
    /// Any text of the caller's.
    pub nonce: String,
}

/// A service's proof that it holds its key.
#[derive(Serialize, Deserialize)]
pub struct Greeting {
    /// The caller's nonce.
    pub nonce: String,
}

/// `POST /v1/enroll`. The reply is [`Issued`].
#[derive(Serialize, Deserialize)]
pub struct Enrol {
    /// The token's secret.
    pub secret: Zeroizing<String>,
    /// The name to take, unless the token fixes it.
    pub agent: Option<Agent>,
    /// A PEM certificate request, of which only the key is used.
    pub csr: String,
    /// The node's clock, so that a wrong one is reported before the token is spent.
    pub iat: Option<u64>,
    /// Whether the reply's update is to hold tenant policies, which a node of the first release does not ask for.
    #[serde(default)]
    pub policies: bool,
    /// The workload's JWT, with the token of an issuer.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub jwt: Option<Zeroizing<String>>,
}

/// `POST /v1/renew`, signed by the node. The reply is [`Issued`].
#[derive(Serialize, Deserialize)]
pub struct Renew {
    /// The node's clock.
    pub iat: u64,
    /// A PEM certificate request for a new key, to rekey.
    pub csr: Option<String>,
    /// A current JWT, from a node that enrolled with one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub jwt: Option<Zeroizing<String>>,
    /// How much the node knows.
    #[serde(flatten)]
    pub position: Position,
}

/// `POST /v1/bundle`, signed by the node. The reply is a signed update, or empty if nothing changed.
#[derive(Serialize, Deserialize)]
pub struct Poll {
    /// The node's clock.
    pub iat: u64,
    /// How many seconds to wait for a change.
    pub wait: u64,
    /// How much the node knows.
    #[serde(flatten)]
    pub position: Position,
    /// Which tenant policies it has. A node that leaves this out is sent none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub policies: Option<PolicyPosition>,
    /// What the broker in this process enforces of them, and up to which cursor. Any other process that shares the
    /// directory leaves it out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub enforces: Option<(Enforcement, u64)>,
}

impl Poll {
    /// A poll that asks for no policies.
    pub fn new(iat: u64, wait: u64, position: Position) -> Self {
        Self { iat, wait, position, policies: None, enforces: None }
    }
}

/// Which tenant policies a node has.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PolicyPosition {
    /// Their cursor.
    pub since: u64,
    /// The one tenant that they are for, unless they are for all.
    pub only: Option<Tenant>,
    /// Whether it admits no tenant until it has an answer.
    pub incomplete: bool,
}

impl From<&Policies> for PolicyPosition {
    fn from(policies: &Policies) -> Self {
        Self { since: policies.cursor(), only: policies.only().cloned(), incomplete: policies.is_incomplete() }
    }
}

/// How much of a tenant policy a broker enforces.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Enforcement {
    /// Limits, groups, shares, suspension, removal and purges.
    Everything,
    /// Suspension and removal, which is all that a broker that asks only about logins can do.
    Logins,
    /// None of it, because the broker's settings switch enforcement off.
    #[serde(other)]
    Nothing,
}

/// How much a node knows.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Position {
    /// The cursor of its bundle.
    pub since: u64,
    /// The sequence of its own region's record. A region that does not know it was restored, and asks for it back.
    pub sequence: u64,
    /// Whether a record may come as changes to the one that the node holds.
    #[serde(default)]
    pub patches: bool,
    /// The cursor of its policies. A region that has lost that cursor in a restore asks for its policies back.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub policy_cursor: Option<u64>,
    /// Whether the node has just handed back all that it holds.
    #[serde(default)]
    pub handed_back: bool,
}

/// `POST /v1/policies`: policies that a region signed, and may have lost in a restore.
#[derive(Serialize, Deserialize)]
pub struct LostPolicies {
    /// The newest checkpoint that the node holds.
    pub checkpoint: Option<Arc<str>>,
    /// Some of the region's own policies.
    pub signed: Vec<Arc<str>>,
}

/// `POST /v1/lookup`, signed by the node. The reply is [`Found`].
#[derive(Serialize, Deserialize)]
pub struct Lookup {
    /// The node's clock.
    pub iat: u64,
    /// A name in the node's own tenant and region.
    pub agent: Agent,
}

/// The statement ahead of `POST /v1/renewals`, signed by a broker. The body is a JSON list of
/// [`Expiring`](tenantry_core::policy::Expiring) leaves, and the reply is [`Found`], with those that renew them.
#[derive(Serialize, Deserialize)]
pub struct AskRenewals {
    /// The broker's clock.
    pub iat: u64,
    /// The SHA-256 of the body.
    pub digest: Fingerprint,
}

/// The current leaves that a node asked for.
#[derive(Serialize, Deserialize)]
pub struct Found {
    /// One for each enrolment.
    pub leaves: Vec<Leaf>,
}

/// `POST /v1/group`, signed by a sender. The reply is a signed `GroupListing`.
#[derive(Serialize, Deserialize)]
pub struct GroupLookup {
    /// The node's clock.
    pub iat: u64,
    /// A group of the node's own tenant, or of one that shares something with it.
    pub group: TenantGroup,
}

/// `POST /v1/group-keys`, signed by a member of some groups. The reply is [`GroupKeys`].
#[derive(Serialize, Deserialize)]
pub struct GroupKeyRequest {
    /// The node's clock.
    pub iat: u64,
    /// The recipients of a message that the node cannot open yet.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub wanted: Vec<Fingerprint>,
}

/// Private keys of the caller's groups.
#[derive(Serialize, Deserialize)]
pub struct GroupKeys {
    /// The current key of each group.
    pub current: Vec<WrappedKey>,
    /// The earlier keys that were asked for.
    pub earlier: Vec<WrappedKey>,
}

/// A new leaf.
#[derive(Serialize, Deserialize)]
pub struct Issued {
    /// The region that issued it.
    pub region: Region,
    /// The leaf.
    pub leaf: Leaf,
    /// The PEM certificates that lead from the leaf to a fabric root, if there is one.
    pub chain: String,
    /// A signed update that holds the leaf's CA, unless the node has it all.
    pub update: Option<String>,
    /// What the node's operator should know.
    pub warning: Option<String>,
}

/// The body of every error reply.
#[derive(Serialize, Deserialize)]
pub struct Failure {
    /// The name of an [`ErrorKind`].
    pub error: String,
    /// The cause and the remedy.
    pub message: String,
}

macro_rules! statements {
    ($($type:ty = $typ:literal,)*) => {$(
        impl Claims for $type {
            const TYP: &'static str = $typ;
            const LIMIT: usize = MAX_REQUEST;
        }
    )*};
}

statements! {
    Greeting = "tenantry-hello",
    Renew = "tenantry-renew",
    Poll = "tenantry-poll",
    Lookup = "tenantry-lookup",
    GroupLookup = "tenantry-group-lookup",
    GroupKeyRequest = "tenantry-group-key-request",
    AskRenewals = "tenantry-renewals",
}

/// Encodes JSON.
pub fn to_json(value: &impl Serialize) -> Result<String> {
    serde_json::to_string(value).map_err(|error| ErrorKind::Internal.because(format!("cannot encode JSON: {error}")))
}

/// Decodes JSON. `what` names it in the error, which quotes none of it, since it may hold a secret.
pub fn from_json<T: DeserializeOwned>(what: &str, json: impl AsRef<[u8]>) -> Result<T> {
    serde_json::from_slice(json.as_ref()).map_err(|error| {
        let text = error.to_string();
        let place = format!("line {} column {}", error.line(), error.column());
        let detail = if text.starts_with("missing field") { Quoted(&text).to_string() } else { place };
        ErrorKind::Malformed.because(format!("{what} is not the JSON that was expected: {detail}"))
    })
}

/// Decodes a stored JSON object whose `version` must be 1.
pub(crate) fn from_stored_json<T: DeserializeOwned>(json: &[u8]) -> Result<T> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u32,
    }
    match from_json::<Versioned>("it", json)?.version {
        1 => from_json("it", json),
        other => Err(ErrorKind::UnsupportedVersion
            .because(format!("it has format version {other}, and this release reads 1; upgrade Tenantry"))),
    }
}
