//! Join tokens and invitations. Only the digest of a secret is stored.

use rusqlite::Row;
use serde::{Deserialize, Serialize};
use tenantry_core::text::{Quoted, timestamp};
use tenantry_core::{Agent, ErrorKind, Fingerprint, Region, Result, Tenant, TenantSet, ca};
use tenantry_node::audit::{Event, Kind};
use tenantry_node::token::{Admits, Token};
use tenantry_node::wire;
use zeroize::Zeroizing;

use crate::Role;
use crate::settings::LONGEST;
use crate::store::{self, Store};
use crate::view::Change;

/// The lifetime of a token, unless another is given.
const DEFAULT_TTL: u64 = 600;
/// How many digits of the digest make a token's id.
const ID: usize = 12;

/// What a join token allows.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TokenSpec {
    /// The tenant, or `_broker`.
    pub tenant: Tenant,
    /// The only name that it gives.
    pub agent: Option<Agent>,
    /// A broker's host names and addresses.
    pub hosts: Vec<String>,
    /// Whether several nodes may share a name.
    pub replicas: bool,
    /// How many nodes it admits. `None` is no limit.
    pub uses: Option<u32>,
    /// For how many seconds. `None` is no limit.
    pub ttl: Option<u64>,
}

impl TokenSpec {
    /// One agent of `tenant`, within ten minutes.
    pub fn tenant(tenant: Tenant) -> Self {
        Self { tenant, agent: None, hosts: Vec::new(), replicas: false, uses: Some(1), ttl: Some(DEFAULT_TTL) }
    }

    /// One broker that serves at `hosts`, within ten minutes.
    pub fn broker(hosts: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { hosts: hosts.into_iter().map(Into::into).collect(), ..Self::tenant(Tenant::broker()) }
    }
}

/// Whom a stored token admits.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Grant {
    Node { tenant: Tenant, agent: Option<Agent>, hosts: Vec<String>, replicas: bool },
    Service { role: Role, name: Region, tenants: TenantSet },
}

/// A token that can still be used.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TokenInfo {
    /// Names it in lists and in the audit log. It is no secret.
    pub id: String,
    /// Whom it admits, in words.
    pub admits: String,
    /// How many uses are left, if they are limited.
    pub uses: Option<u32>,
    /// Its last second, if it has one.
    pub expires: Option<u64>,
}

pub(crate) struct StoredToken {
    pub(crate) serial: u64,
    pub(crate) digest: String,
    pub(crate) grant: Grant,
    uses: Option<u32>,
    expires: Option<u64>,
}

impl StoredToken {
    fn read(row: &Row<'_>) -> rusqlite::Result<Self> {
        Ok(Self {
            serial: row.get("serial")?,
            digest: row.get("digest")?,
            grant: store::decoded(row, "admits")?,
            uses: row.get("uses")?,
            expires: row.get("expires")?,
        })
    }

    /// The token with this digest, if it can be used.
    pub(crate) fn usable(store: &Store, digest: &str, now: u64) -> Result<Self> {
        let token = store.rows("SELECT * FROM tokens WHERE digest = ?", [digest], Self::read)?.pop();
        let token = token.ok_or_else(|| {
            ErrorKind::Denied.because("the token is unknown here: it is wrong, revoked or long past; ask for a new one")
        })?;
        token.check(now).map(|()| token)
    }

    pub(crate) fn is_spent(store: &Store, digest: &str) -> Result<bool> {
        Ok(store.value::<u32>("SELECT uses FROM tokens WHERE digest = ?", [digest])? == Some(0))
    }

    fn check(&self, now: u64) -> Result<()> {
        if self.uses == Some(0) {
            return Err(ErrorKind::Denied.because("the token is spent; ask for a new one, with --uses for several"));
        }
        self.expires.filter(|expires| *expires < now).map_or(Ok(()), |expires| {
            Err(ErrorKind::Expired.because(format!("the token expired at {}; ask for a new one", timestamp(expires))))
        })
    }

    pub(crate) fn spend(&self, store: &Store) -> Result<()> {
        store.run("UPDATE tokens SET uses = uses - 1 WHERE serial = ? AND uses IS NOT NULL", [self.serial]).map(drop)
    }
}

impl Grant {
    pub(crate) fn describe(&self) -> String {
        match self {
            Self::Service { role, name, tenants } => format!("{} {name} for {tenants}", role.name()),
            Self::Node { tenant, agent, hosts, replicas } => {
                let agent = agent.as_ref().map_or("*", Agent::as_str);
                let hosts = if hosts.is_empty() { String::new() } else { format!(" at {}", hosts.join(",")) };
                format!("{tenant}/{agent}{hosts}{}", if *replicas { " as replicas" } else { "" })
            }
        }
    }
}

pub(crate) fn digest(secret: &str) -> String {
    Fingerprint::of(secret.as_bytes()).to_string()
}

pub(crate) fn id(digest: &str) -> &str {
    digest.get(..ID).unwrap_or(digest)
}

pub(crate) fn list(store: &Store, now: u64) -> Result<Vec<TokenInfo>> {
    let tokens = store.rows("SELECT * FROM tokens ORDER BY serial", [], StoredToken::read)?;
    let info = |StoredToken { digest, grant, uses, expires, .. }| TokenInfo {
        id: id(&digest).to_owned(),
        admits: grant.describe(),
        uses,
        expires,
    };
    Ok(tokens.into_iter().filter(|token| token.check(now).is_ok()).map(info).collect())
}

impl Change<'_> {
    pub(crate) fn create_token(&self, spec: &TokenSpec) -> Result<Zeroizing<String>> {
        self.view.require(Role::Region)?;
        let TokenSpec { tenant, agent, hosts, replicas, uses, ttl } = spec.clone();
        if !tenant.is_broker() {
            Tenant::ordinary(tenant.as_str())?;
        }
        if tenant.is_broker() == hosts.is_empty() {
            return Err(ErrorKind::InvalidArgument.because("a broker needs at least one --host, and an agent has none"));
        }
        ca::check_hosts(&hosts)?;
        self.store_token(&Grant::Node { tenant, agent, hosts, replicas }, uses, ttl)
    }

    pub(crate) fn store_token(&self, grant: &Grant, uses: Option<u32>, ttl: Option<u64>) -> Result<Zeroizing<String>> {
        if uses == Some(0) || ttl.is_some_and(|ttl| !(1..=LONGEST).contains(&ttl)) {
            let message =
                "a token needs at least one use, and a lifetime between 1 s and 100 years; or say 'unlimited'";
            return Err(ErrorKind::InvalidArgument.because(message));
        }
        let (admits, tenant) = match grant {
            Grant::Node { tenant, .. } => (Admits::Node, Some(tenant.as_str())),
            Grant::Service { role: Role::Region, .. } => (Admits::Region, None),
            Grant::Service { role: Role::Global, .. } => (Admits::Global, None),
        };
        let token = Token::generate(admits, self.view.endpoint())?;
        let digest = digest(&token.secret());
        self.store.run(
            "INSERT INTO tokens (digest, tenant, admits, uses, expires, created) VALUES (?, ?, ?, ?, ?, ?)",
            (&digest, tenant, wire::to_json(grant)?, uses, ttl.map(|ttl| self.now + ttl), self.millis),
        )?;
        self.audit(Event::new(Kind::Changed).action("create token").token(id(&digest)).reason(grant.describe()));
        Ok(token.reveal())
    }

    /// Voids the invitations of one region or global, and says whether there were any.
    pub(crate) fn void_invitations(&self, role: Role, name: &Region) -> Result<bool> {
        let sql = "DELETE FROM tokens WHERE admits ->> '$.service.role' = ? AND admits ->> '$.service.name' = ?";
        Ok(self.store.run(sql, [role.name(), name.as_str()])? > 0)
    }

    /// Voids a token, given whole or by its id, and returns the id.
    pub(crate) fn revoke_token(&self, token: &str) -> Result<String> {
        let id = match token.trim() {
            given if given.len() <= 2 * ID => given.to_owned(),
            whole => id(&digest(&whole.parse::<Token>()?.secret())).to_owned(),
        };
        if self.store.run("DELETE FROM tokens WHERE substr(digest, 1, ?) = ?", (ID, &id))? == 0 {
            let message = format!("no token has the id {}; `tenantry token list` shows them", Quoted(&id));
            return Err(ErrorKind::InvalidArgument.because(message));
        }
        self.audit(Event::new(Kind::Changed).action("revoke token").token(&id));
        Ok(id)
    }
}
