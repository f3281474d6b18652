//! Issuers: platforms whose JWTs enrol a tenant's workloads, with no shared secret.
//!
//! An issuer's rule is stored as a standing token. So it ends with its tenant's tokens, and a restore treats it alike.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use tenantry_core::jwt::{JwtRule, KeySet, MAX_JWT, Workload};
use tenantry_core::text::Quoted;
use tenantry_core::{Agent, ErrorKind, Groups, Tenant};
use tenantry_node::audit::{Event, Kind};
use tenantry_node::token::Token;
use tenantry_node::{client, files, wire};
use zeroize::Zeroizing;

use crate::error::{Error, Result};
use crate::group_keys::groups_of;
use crate::store::{Store, Tokens};
use crate::tokens::{self, Grant, NewToken, StoredToken};
use crate::view::{Change, View};
use crate::{Authority, Role};

const MAX_CLAIM: usize = 512;

/// A rule by which the holders of JWTs enrol. The field names are part of the store format.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Issuer {
    /// What operators call it. It has the grammar of an agent's name.
    pub name: Agent,
    /// The tenant of its workloads.
    pub tenant: Tenant,
    /// Their groups.
    pub groups: Groups,
    /// Which JWTs it accepts.
    #[serde(flatten)]
    pub rule: JwtRule,
    /// Where its keys come from.
    pub keys: IssuerKeys,
}

/// Where an issuer's keys come from.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum IssuerKeys {
    /// The operator gave them.
    Given(KeySet),
    /// Each server fetches them, by the OpenID discovery document under `iss`.
    Discovered {
        /// The PEM certificates to trust there, in place of the system's.
        roots: Option<String>,
        /// A file with a bearer token, for a platform that shows the document only to its own.
        token_file: Option<PathBuf>,
    },
}

/// A JWT that the issuer with this token has accepted.
pub(crate) struct Attested {
    pub(crate) token: StoredToken,
    pub(crate) workload: Workload,
}

impl Issuer {
    /// The issuer's keys as they are now. Discovery blocks for up to 20 s.
    pub(crate) fn fetch_keys(&self) -> Result<KeySet> {
        #[derive(Deserialize)]
        struct Discovery {
            issuer: String,
            jwks_uri: String,
        }
        let (roots, token_file) = match &self.keys {
            IssuerKeys::Given(keys) => return Ok(keys.clone()),
            IssuerKeys::Discovered { roots, token_file } => (roots.as_ref().map(String::as_bytes), token_file),
        };
        let fetch = || {
            let bearer = token_file.as_ref().map(|file| files::read_line(file, MAX_JWT)).transpose()?;
            let get = |url: &str| client::fetch(url, roots, bearer.as_ref().map(|token| token.trim()));
            let url = format!("{}/.well-known/openid-configuration", self.rule.iss.trim_end_matches('/'));
            let Discovery { issuer, jwks_uri } = wire::from_json("the discovery document", get(&url)?)?;
            if issuer != self.rule.iss {
                return Err(ErrorKind::Untrusted.because(format!("the document is that of issuer {}", Quoted(&issuer))));
            }
            KeySet::parse(&get(&jwks_uri)?)
        };
        fetch().map_err(|cause| Error::DiscoveryFailed { issuer: self.name.clone(), cause })
    }
}

impl View {
    fn issuer_token(&self, name: &Agent) -> Token {
        let mut token = Token::for_issuer(name.as_str(), self.endpoint());
        token.more_urls.clone_from(&self.state.settings.more_urls);
        token
    }

    fn stored_issuer(&self, store: &dyn Store, name: &Agent) -> Result<StoredToken> {
        let stored = store.token(&tokens::digest(&self.issuer_token(name).secret()))?;
        stored.ok_or_else(|| Error::NoSuchIssuer(name.clone()))
    }
}

impl Authority {
    /// Adds an issuer. One of the same name and rule only gets the new keys.
    pub fn add_issuer(&self, issuer: &Issuer) -> tenantry_core::Result<()> {
        if [&issuer.rule.iss, &issuer.rule.audience].iter().any(|text| !(1..=MAX_CLAIM).contains(&text.len())) {
            return Err(Error::ClaimOutOfRange { limit: MAX_CLAIM }.into());
        }
        self.upgrade()?;
        issuer.fetch_keys()?;
        self.change(|change| change.add_issuer(issuer))
    }

    /// The issuers, oldest first.
    pub fn issuers(&self) -> tenantry_core::Result<Vec<Issuer>> {
        let tokens = self.read(|store, view| view.require(Role::Region).and_then(|()| store.tokens(Tokens::All)))?;
        Ok(tokens.iter().filter_map(StoredToken::issuer).cloned().collect())
    }

    /// Removes an issuer. Its workloads can no longer renew, and lapse when their leaves end.
    pub fn remove_issuer(&self, name: &Agent) -> tenantry_core::Result<()> {
        self.change(|change| {
            change.void_tokens(&[change.view.stored_issuer(change.store, name)?])?;
            change.note("remove issuer", name);
            Ok(())
        })
    }

    /// The token with which an issuer's workloads enrol. It holds the region's URLs and pin, and no secret.
    pub fn issuer_token(&self, name: &Agent) -> tenantry_core::Result<Zeroizing<String>> {
        self.read(|store, view| {
            let stored = view.stored_issuer(store, name)?;
            if !stored.grant.tenant().is_some_and(|tenant| self.mandate().covers(tenant.as_str())) {
                return Err(Error::NoSuchIssuer(name.clone()));
            }
            Ok(view.issuer_token(name).reveal())
        })
    }
}

impl Change<'_> {
    fn add_issuer(&mut self, issuer: &Issuer) -> Result<()> {
        self.view.require(Role::Region)?;
        self.check_not_removed(&Tenant::ordinary(issuer.tenant.as_str())?)?;
        let digest = tokens::digest(&self.view.issuer_token(&issuer.name).secret());
        if let Some(stored) = self.store.token(&digest)? {
            match stored.issuer() {
                Some(old) if old == issuer => return Ok(()),
                // A backup holds the old keys, which a restore must not bring back.
                Some(old) if Issuer { keys: issuer.keys.clone(), ..old.clone() } == *issuer => {
                    self.list_as_voided(&[stored])?
                }
                _ => return Err(Error::IssuerExists(issuer.name.clone())),
            }
        }
        self.ensure_group_keys(&groups_of(&issuer.tenant, &issuer.groups))?;
        let voided = self.view.record()?.voided_tokens.as_ref().and_then(|voided| voided.get(tokens::id(&digest)));
        let (grant, created_millis) = (Grant::Workloads(issuer.clone().into()), voided.unwrap_or(0).max(self.millis));
        self.store.add_token(&NewToken {
            digest: &digest,
            grant: &grant,
            uses: None,
            expires: None,
            created_millis,
        })?;
        self.audit(Event::new(Kind::Changed).action("add issuer").token(tokens::id(&digest)).reason(grant.describe()));
        Ok(())
    }
}
