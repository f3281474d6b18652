//! Enrolment and renewal. A node is one row, which each renewal overwrites.

use rusqlite::{Params, Row};
use serde::Serialize;
use tenantry_core::ca::{BACKDATE, LeafSpec};
use tenantry_core::text::timestamp;
use tenantry_core::{Agent, ErrorKind, Fingerprint, Identity, Leaf, PublicKey, Region, Result, Tenant, Uid};
use tenantry_node::audit::{Event, Kind};
use tenantry_node::wire;

use crate::store::{self, Store};
use crate::tokens::{self, Grant, StoredToken};
use crate::view::{Change, View};

/// One enrolment.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct NodeInfo {
    /// Who it is.
    pub identity: Identity,
    /// Tells it from its replicas, and from earlier holders of the name.
    pub uid: Uid,
    /// The fingerprint of its key.
    pub key: Fingerprint,
    /// A broker's host names and addresses.
    pub hosts: Vec<String>,
    /// Whether others may share its name.
    pub replica: bool,
    /// The last second of its latest leaf.
    pub not_after: u64,
    /// When it was revoked.
    pub revoked: Option<u64>,
    #[serde(skip)]
    pub(crate) not_before: u64,
    #[serde(skip)]
    pub(crate) previous_key: Option<String>,
    /// The digest of the token that it enrolled with.
    #[serde(skip)]
    pub(crate) token: String,
    /// For a broker, the sequence of the record that it last reported.
    #[serde(skip)]
    pub(crate) fetched: u64,
}

impl NodeInfo {
    fn read(region: &Region, row: &Row<'_>) -> rusqlite::Result<Self> {
        let (tenant, agent) = (store::parsed(row, "tenant")?, store::parsed(row, "agent")?);
        Ok(Self {
            identity: Identity { tenant, region: region.clone(), agent },
            uid: store::parsed(row, "uid")?,
            key: store::parsed(row, "key")?,
            hosts: store::decoded(row, "hosts")?,
            replica: row.get("replica")?,
            not_after: row.get("not_after")?,
            revoked: row.get("revoked")?,
            not_before: row.get("not_before")?,
            previous_key: row.get("previous_key")?,
            token: row.get("token")?,
            fetched: row.get("fetched")?,
        })
    }

    /// Whether `key` is its own, now or before its last rekey.
    pub(crate) fn has_held(&self, key: &PublicKey) -> bool {
        self.key == key.fingerprint() || self.previous_key == Some(key.fingerprint().to_string())
    }

    fn is_lapsed(&self, view: &View, now: u64) -> bool {
        self.not_after + view.state.settings.grace < now
    }

    /// Refuses a node that is revoked or past its grace period.
    pub(crate) fn check_standing(&self, view: &View, now: u64) -> Result<()> {
        let Self { identity, .. } = self;
        if self.revoked.is_some() {
            return Err(ErrorKind::Revoked.because(format!(
                "{identity} is revoked; run `tenantry enroll --replace` with a new token made with --agent {}",
                identity.agent
            )));
        }
        if self.is_lapsed(view, now) {
            return Err(ErrorKind::Expired.because(format!(
                "{identity} expired at {} and is past its grace period; run `tenantry enroll --replace` with a new token",
                timestamp(self.not_after)
            )));
        }
        Ok(())
    }
}

/// The nodes that a constant SQL clause picks.
pub(crate) fn select(store: &Store, view: &View, clause: &'static str, params: impl Params) -> Result<Vec<NodeInfo>> {
    store.rows(&format!("SELECT * FROM nodes {clause}"), params, |row| NodeInfo::read(&view.state.name, row))
}

/// The enrolment of the node whose key signed a request. The leaf only says where to look.
pub(crate) fn signer_of(store: &Store, view: &View, leaf: &Leaf) -> Result<NodeInfo> {
    let node = select(store, view, "WHERE uid = ?", [leaf.uid().as_str()])?.pop();
    node.filter(|node| node.has_held(leaf.key())).ok_or_else(|| {
        ErrorKind::Untrusted.because(format!(
            "region '{}' does not know this key of {}: it was replaced, lapsed, or lost in a restore; run \
             `tenantry enroll --replace` with a new token",
            view.state.name,
            leaf.identity()
        ))
    })
}

/// The current leaves of one name.
pub(crate) fn leaves(store: &Store, tenant: &Tenant, agent: &Agent, now: u64) -> Result<Vec<Leaf>> {
    let sql = "SELECT leaf FROM nodes WHERE tenant = ? AND agent = ? AND revoked IS NULL AND not_after >= ?";
    let found = store.rows(sql, (tenant.as_str(), agent.as_str(), now), |row| row.get::<_, Vec<u8>>(0))?;
    found.iter().map(|der| Leaf::from_der(der)).collect()
}

/// A new leaf, with what goes out beside it.
pub(crate) struct Issue {
    pub(crate) leaf: Leaf,
    pub(crate) chain: String,
    pub(crate) warning: Option<String>,
}

/// A request to enrol, with its proof of possession checked.
pub(crate) struct Applicant {
    /// The digest of the token's secret.
    pub(crate) token: String,
    pub(crate) agent: Option<Agent>,
    pub(crate) key: PublicKey,
    pub(crate) remote: std::net::IpAddr,
}

impl Change<'_> {
    pub(crate) fn enrol(&self, applicant: &Applicant) -> Result<Issue> {
        let Applicant { token: digest, agent: asked, key, remote } = applicant;
        let event = Event::new(Kind::Enrolled).token(tokens::id(digest)).remote(remote);
        let holder = self.holder_of(key)?;
        let retry = holder.as_ref().filter(|node| {
            node.token == *digest
                && node.key == key.fingerprint()
                && asked.as_ref().is_none_or(|asked| *asked == node.identity.agent)
                && !node.is_lapsed(&self.view, self.now)
        });
        if let Some(node) = retry {
            node.check_standing(&self.view, self.now)?;
            return self.issue(node, key, event);
        }

        let token = StoredToken::usable(self.store, digest, self.now)?;
        let mut node = self.newcomer(&token, asked.as_ref(), key)?;
        match holder {
            Some(holder) if holder.revoked.is_some() => {
                let message = "this key is revoked for good; run `tenantry enroll --replace`, which makes a new one";
                return Err(ErrorKind::Revoked.because(message));
            }
            Some(holder) if holder.is_lapsed(&self.view, self.now) => {
                self.store.run("DELETE FROM nodes WHERE uid = ?", [holder.uid.as_str()])?;
            }
            // The reply to an earlier token was lost.
            Some(holder) if holder.identity == node.identity && holder.key == node.key => {
                node = NodeInfo { hosts: node.hosts, replica: node.replica, token: node.token, ..holder };
            }
            Some(_) => return Err(key_in_use()),
            None => {}
        }
        self.check_name(&node, &token)?;
        token.spend(self.store)?;
        self.issue(&node, key, event)
    }

    /// Renews the node that signed with the key of `leaf`, and moves it to `next` if that is given.
    pub(crate) fn renew(&self, leaf: &Leaf, next: Option<&PublicKey>, remote: std::net::IpAddr) -> Result<Issue> {
        let mut node = signer_of(self.store, &self.view, leaf)?;
        node.check_standing(&self.view, self.now)?;
        let key = next.unwrap_or(leaf.key());
        // A replaced key can do one thing: repeat the rekey whose reply was lost.
        if key.fingerprint() == node.key {
            return self.issue(&node, key, Event::new(Kind::Renewed).remote(remote));
        }
        if leaf.key().fingerprint() != node.key {
            return Err(ErrorKind::Untrusted.because(format!(
                "this key of {} was replaced by a rekey; if that was not you, revoke the node and enrol it again",
                node.identity
            )));
        }
        if self.holder_of(key)?.is_some() {
            return Err(key_in_use());
        }
        node.previous_key = Some(std::mem::replace(&mut node.key, key.fingerprint()).to_string());
        self.issue(&node, key, Event::new(Kind::Rekeyed).remote(remote))
    }

    fn holder_of(&self, key: &PublicKey) -> Result<Option<NodeInfo>> {
        let clause = "WHERE key = ?1 OR previous_key = ?1";
        Ok(select(self.store, &self.view, clause, [key.fingerprint().to_string()])?.pop())
    }

    /// The node that `token` makes. All that the applicant chooses is its key and, if the token leaves it, its name.
    fn newcomer(&self, token: &StoredToken, asked: Option<&Agent>, key: &PublicKey) -> Result<NodeInfo> {
        let Grant::Node { tenant, agent: fixed, hosts, replicas } = token.grant.clone() else {
            return Err(ErrorKind::WrongPurpose.because("this token is an invitation, not a join token"));
        };
        let agent = match (fixed, asked) {
            (Some(fixed), Some(asked)) if fixed != *asked => {
                let message = format!("the token is for agent '{fixed}', not '{asked}'; leave --agent out");
                return Err(ErrorKind::Denied.because(message));
            }
            (Some(fixed), _) => fixed,
            (None, Some(asked)) => asked.clone(),
            (None, None) => return Err(ErrorKind::InvalidArgument.because("the token names no agent; give --agent")),
        };
        Ok(NodeInfo {
            identity: Identity { tenant, region: self.view.state.name.clone(), agent },
            uid: Uid::random()?,
            key: key.fingerprint(),
            hosts,
            replica: replicas,
            not_after: 0,
            revoked: None,
            not_before: 0,
            previous_key: None,
            token: token.digest.clone(),
            fetched: self.view.state.last_revocation,
        })
    }

    fn check_name(&self, node: &NodeInfo, token: &StoredToken) -> Result<()> {
        let NodeInfo { identity, uid, replica, .. } = node;
        let (tenant, agent) = (identity.tenant.as_str(), identity.agent.as_str());
        let barred = "SELECT last_token FROM barred_names WHERE tenant = ? AND agent = ?";
        let named = matches!(token.grant, Grant::Node { agent: Some(_), .. });
        if self.store.value::<u64>(barred, (tenant, agent))?.is_some_and(|last| !named || token.serial <= last) {
            return Err(ErrorKind::Revoked.because(format!(
                "{identity} was revoked; only a new token made with --agent {agent} brings it back"
            )));
        }
        let rival = "SELECT 1 FROM nodes WHERE tenant = ? AND agent = ? AND uid != ? AND revoked IS NULL
                     AND not_after >= ? AND NOT (replica AND ?) LIMIT 1";
        let lapsed = self.now.saturating_sub(self.view.state.settings.grace);
        if self.store.value::<u8>(rival, (tenant, agent, uid.as_str(), lapsed, replica))?.is_some() {
            return Err(ErrorKind::Denied.because(format!(
                "{identity} is in use by another key; choose another name, revoke that node first, or enrol all \
                 that share the name with a --replicas token"
            )));
        }
        Ok(())
    }

    fn issue(&self, node: &NodeInfo, key: &PublicKey, event: Event) -> Result<Issue> {
        let NodeInfo { identity, uid, hosts, .. } = node;
        if self.view.state.recovery.is_some() {
            return Err(ErrorKind::Unavailable.because(
                "the region was restored, and issues nothing until a global or its nodes have given it its newest \
                 record; to end the wait, run `tenantry region resume` there",
            ));
        }
        // A leaf from the very second of its tenant's revocation must still start after the cut-off.
        let cutoff = self.view.record()?.revoked.tenants.get(&identity.tenant).map(|it| it.cutoff + BACKDATE + 1);
        let (signer, lifetime) = (self.view.signer()?, self.view.state.settings.leaf_ttl);
        let now = cutoff.unwrap_or(0).max(self.now);
        let leaf = signer.ca.issue(LeafSpec { identity, uid, key, hosts, lifetime }, now)?;
        let validity = leaf.validity();
        let warning = (validity.not_after < now + lifetime).then(|| {
            format!("the leaf of {identity} is shortened to end with its CA, at {}", timestamp(validity.not_after))
        });
        self.store.run(
            "INSERT INTO nodes
                 (uid, tenant, agent, key, previous_key, token, hosts, replica, leaf, not_before, not_after, enrolled,
                  fetched)
             VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11, ?12, ?13)
             ON CONFLICT (uid) DO UPDATE SET key = ?4, previous_key = ?5, token = ?6, hosts = ?7, replica = ?8,
                 leaf = ?9, not_before = ?10, not_after = ?11",
            (
                uid.as_str(),
                identity.tenant.as_str(),
                identity.agent.as_str(),
                node.key.to_string(),
                &node.previous_key,
                &node.token,
                wire::to_json(hosts)?,
                node.replica,
                leaf.der(),
                // Revocation must cover every leaf, also when the clock or the lifetime has gone down.
                node.not_before.max(validity.not_before),
                node.not_after.max(validity.not_after),
                now,
                node.fetched,
            ),
        )?;
        let event = event.leaf(&leaf);
        self.audit(warning.iter().fold(event, Event::reason));
        Ok(Issue { leaf, chain: signer.chain.clone(), warning })
    }
}

fn key_in_use() -> tenantry_core::Error {
    ErrorKind::Denied.because("this key already belongs to another enrolment; use a new directory, or a new key")
}
