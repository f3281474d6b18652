//! Join tokens and invitations. Only the digest of a secret is stored.

use serde::{Deserialize, Serialize};
use tenantry_core::admin::Mandate;
use tenantry_core::record::{Revocations, VoidedTokens};
use tenantry_core::{Agent, Fingerprint, Groups, Region, Tenant, TenantSet, ca};
use tenantry_node::audit::{Event, Kind};
use tenantry_node::token::{Admits, Token};
use zeroize::Zeroizing;

use crate::Role;
use crate::error::{Error, Result};
use crate::group_keys::groups_of;
use crate::settings::LONGEST;
use crate::store::{Store, Tokens};
use crate::view::Change;
use crate::workloads::Issuer;

/// The lifetime of a token, unless another is given.
const DEFAULT_TTL: u64 = 600;
/// How many digits of the digest make a token's id.
pub(crate) const ID_LENGTH: usize = 12;

/// What a join token allows.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct TokenSpec {
    /// The tenant; or `_broker`; or, for an administrator of the region, `_authority`.
    pub tenant: Tenant,
    /// The only name that it gives.
    pub agent: Option<Agent>,
    /// A broker's host names and addresses.
    #[serde(default)]
    pub hosts: Vec<String>,
    /// An agent's groups.
    #[serde(default)]
    pub groups: Groups,
    /// Whether several nodes may share a name.
    #[serde(default)]
    pub replicas: bool,
    /// Whether it admits administrators, whose certificates no broker accepts.
    #[serde(default)]
    pub admin: bool,
    /// How many nodes it admits. `None` is no limit.
    #[serde(default = "one_use")]
    pub uses: Option<u32>,
    /// For how many seconds. `None` is no limit.
    #[serde(default = "default_ttl")]
    pub ttl: Option<u64>,
}

fn one_use() -> Option<u32> {
    Some(1)
}

fn default_ttl() -> Option<u64> {
    Some(DEFAULT_TTL)
}

impl TokenSpec {
    /// One agent of `tenant`, within ten minutes.
    pub fn tenant(tenant: Tenant) -> Self {
        Self {
            tenant,
            agent: None,
            hosts: Vec::new(),
            groups: Groups::NONE,
            replicas: false,
            admin: false,
            uses: one_use(),
            ttl: default_ttl(),
        }
    }

    /// One administrator of `tenant`, or else of the region, within ten minutes.
    pub fn administrator(tenant: Option<Tenant>) -> Self {
        Self { admin: true, ..Self::tenant(tenant.unwrap_or_else(Tenant::authority)) }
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
    #[serde(alias = "node_in_groups")]
    Node {
        tenant: Tenant,
        agent: Option<Agent>,
        hosts: Vec<String>,
        replicas: bool,
        #[serde(default, skip_serializing_if = "Groups::is_empty")]
        groups: Groups,
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        admin: bool,
    },
    Workloads(Box<Issuer>),
    Service {
        role: Role,
        name: Region,
        tenants: TenantSet,
    },
}

/// A token that can still be used.
#[derive(Clone, Debug, Serialize, Deserialize)]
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

pub(crate) struct NewToken<'a> {
    pub(crate) digest: &'a str,
    pub(crate) grant: &'a Grant,
    pub(crate) uses: Option<u32>,
    pub(crate) expires: Option<u64>,
    pub(crate) created_millis: u64,
}

#[derive(Clone)]
pub(crate) struct StoredToken {
    /// Orders tokens by when they were made, whatever the clock did.
    pub(crate) serial: u64,
    pub(crate) digest: String,
    pub(crate) grant: Grant,
    pub(crate) uses: Option<u32>,
    pub(crate) expires: Option<u64>,
    pub(crate) created_millis: u64,
}

impl StoredToken {
    /// The token with this digest, if it can be used.
    pub(crate) fn usable(store: &dyn Store, digest: &str, now: u64) -> Result<Self> {
        let token = store.token(digest)?.ok_or(Error::TokenUnknown)?;
        token.check(now).map(|()| token)
    }

    /// Whether it admits only one agent's name.
    pub(crate) fn names_agent(&self) -> bool {
        matches!(self.grant, Grant::Node { agent: Some(_), .. })
    }

    pub(crate) fn issuer(&self) -> Option<&Issuer> {
        if let Grant::Workloads(issuer) = &self.grant { Some(issuer) } else { None }
    }

    /// Whether its uses are unlimited. A backup says all that there is to know of such a token, unless it was voided.
    pub(crate) fn is_standing(&self) -> bool {
        self.uses.is_none()
    }

    /// Whether `token list` and `token revoke` show it to someone with this mandate. Issuers have commands of their own.
    pub(crate) fn is_visible(&self, mandate: &Mandate) -> bool {
        self.issuer().is_none() && mandate.covers(self.grant.tenant().map_or("", Tenant::as_str))
    }

    fn check(&self, now: u64) -> Result<()> {
        match (self.uses, self.expires) {
            (Some(0), _) => Err(Error::TokenSpent),
            (_, Some(at)) if at < now => Err(Error::TokenExpired { at }),
            _ => Ok(()),
        }
    }
}

impl Grant {
    pub(crate) fn tenant(&self) -> Option<&Tenant> {
        match self {
            Self::Node { tenant, .. } => Some(tenant),
            Self::Workloads(issuer) => Some(&issuer.tenant),
            Self::Service { .. } => None,
        }
    }

    pub(crate) fn describe(&self) -> String {
        match self {
            Self::Service { role, name, tenants } => format!("{} {name} for {tenants}", role.name()),
            Self::Workloads(issuer) => {
                format!("{}: {} of {} as {}", issuer.name, issuer.rule.subject, issuer.rule.iss, issuer.tenant)
            }
            Self::Node { tenant, agent, admin: true, .. } => {
                format!("administrator {} of {}", agent.as_ref().map_or("*", Agent::as_str), Mandate::of(tenant))
            }
            Self::Node { tenant, agent, hosts, replicas, groups, .. } => {
                let agent = agent.as_ref().map_or("*", Agent::as_str);
                let hosts = if hosts.is_empty() { String::new() } else { format!(" at {}", hosts.join(",")) };
                let groups = if groups.is_empty() { String::new() } else { format!(" in {groups}") };
                format!("{tenant}/{agent}{hosts}{groups}{}", if *replicas { " as replicas" } else { "" })
            }
        }
    }
}

pub(crate) fn digest(secret: &str) -> String {
    Fingerprint::of(secret.as_bytes()).to_string()
}

pub(crate) fn id(digest: &str) -> &str {
    digest.get(..ID_LENGTH).unwrap_or(digest)
}

pub(crate) fn list(store: &dyn Store, mandate: &Mandate, now: u64) -> Result<Vec<TokenInfo>> {
    let tokens = store.tokens(if let Mandate::Tenant(own) = mandate { Tokens::OfTenant(own) } else { Tokens::All })?;
    let info = |StoredToken { digest, grant, uses, expires, .. }| TokenInfo {
        id: id(&digest).to_owned(),
        admits: grant.describe(),
        uses,
        expires,
    };
    Ok(tokens.into_iter().filter(|token| token.is_visible(mandate) && token.check(now).is_ok()).map(info).collect())
}

impl Change<'_> {
    pub(crate) fn create_token(&mut self, spec: &TokenSpec) -> Result<Zeroizing<String>> {
        self.view.require(Role::Region)?;
        let TokenSpec { tenant, agent, hosts, groups, replicas, admin, uses, ttl } = spec.clone();
        if admin && (tenant.is_broker() || replicas || !groups.is_empty()) {
            return Err(Error::AdministratorWithRole);
        }
        if tenant.is_broker() && !groups.is_empty() {
            return Err(Error::BrokerWithGroups);
        }
        if !(tenant.is_broker() || admin && tenant == Tenant::authority()) {
            self.check_not_removed(&Tenant::ordinary(tenant.as_str())?)?;
        }
        if tenant.is_broker() == hosts.is_empty() {
            return Err(Error::HostsDoNotFitRole);
        }
        ca::check_hosts(&hosts)?;
        self.ensure_group_keys(&groups_of(&tenant, &groups))?;
        self.store_token(&Grant::Node { tenant, agent, hosts, replicas, groups, admin }, uses, ttl)
    }

    pub(crate) fn store_token(&self, grant: &Grant, uses: Option<u32>, ttl: Option<u64>) -> Result<Zeroizing<String>> {
        if uses == Some(0) || ttl.is_some_and(|ttl| !(1..=LONGEST).contains(&ttl)) {
            return Err(Error::TokenLimitsOutOfRange);
        }
        let admits = match grant {
            Grant::Node { .. } | Grant::Workloads(_) => Admits::Node,
            Grant::Service { role: Role::Region, .. } => Admits::Region,
            Grant::Service { role: Role::Global, .. } => Admits::Global,
        };
        let mut token = Token::generate(admits, self.view.endpoint())?;
        token.more_urls.clone_from(&self.view.state.settings.more_urls);
        let (digest, expires) = (digest(&token.secret()), ttl.map(|ttl| self.now + ttl));
        self.store.add_token(&NewToken { digest: &digest, grant, uses, expires, created_millis: self.millis })?;
        self.audit(Event::new(Kind::Changed).action("create token").token(id(&digest)).reason(grant.describe()));
        Ok(token.reveal())
    }

    /// Voids the invitations of one region or global whose serial is below `before`, and says whether there were any.
    pub(crate) fn void_invitations(&mut self, role: Role, name: &Region, before: u64) -> Result<bool> {
        let mut invitations = self.store.tokens(Tokens::All)?;
        invitations.retain(|token| {
            token.serial < before
                && matches!(&token.grant, Grant::Service { role: r, name: n, .. } if (*r, n) == (role, name))
        });
        self.void_tokens(&invitations).map(|()| !invitations.is_empty())
    }

    pub(crate) fn void_tokens(&mut self, tokens: &[StoredToken]) -> Result<()> {
        tokens.iter().try_for_each(|token| self.store.delete_token(token))?;
        self.list_as_voided(tokens)
    }

    /// Lists the standing ones among `tokens` in the record, from which a restored region learns that they are void.
    pub(crate) fn list_as_voided(&mut self, tokens: &[StoredToken]) -> Result<()> {
        let standing = tokens.iter().filter(|token| token.is_standing());
        let Some(created) = standing.clone().map(|token| token.created_millis).max() else { return Ok(()) };
        let mut voided = VoidedTokens::default();
        voided.add(standing.map(|token| id(&token.digest).to_owned()), self.millis.max(created + 1));
        if self.store.is_current()? { self.publish_after(0, &Revocations::default(), &voided) } else { Ok(()) }
    }

    /// Voids a token, given whole or by its id, and returns the id.
    pub(crate) fn revoke_token(&mut self, token: &str) -> Result<String> {
        let id = match token.trim() {
            given if given.len() <= 2 * ID_LENGTH => given.to_ascii_lowercase(),
            whole => id(&digest(&whole.parse::<Token>()?.secret())).to_owned(),
        };
        let mut tokens = self.store.tokens(Tokens::WithId(&id))?;
        tokens.retain(|token| token.is_visible(&self.mandate));
        if tokens.is_empty() {
            return Err(Error::NoSuchToken { id });
        }
        self.void_tokens(&tokens)?;
        self.audit(Event::new(Kind::Changed).action("revoke token").token(&id));
        Ok(id)
    }
}
