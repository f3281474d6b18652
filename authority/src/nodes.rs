//! Enrolment and renewal.
//!
//! A request takes three steps. It is decided from what the store holds, its leaf is signed, and the result is
//! stored. Only the last step is a write transaction, so no request waits for another's signature. If the store or
//! the issuing CA changed in between, the last step fails with [`Error::Conflict`] and the request is decided again.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tenantry_core::ca::{BACKDATE, LeafSpec};
use tenantry_core::group_key::TenantGroup;
use tenantry_core::text::timestamp;
use tenantry_core::{Agent, Fingerprint, Groups, Identity, Leaf, PublicKey, Tenant, Uid};
use tenantry_node::audit::{Event, Kind};
use tenantry_node::wire::Enforcement;

use crate::error::{Error, Result};
use crate::group_keys::groups_of;
use crate::store::{Enrolment, Nodes, Store};
use crate::tokens::{self, Grant, StoredToken};
use crate::view::{Change, View};
use crate::workloads::Attested;

/// One enrolment.
#[derive(Clone, Debug, Serialize, Deserialize)]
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
    /// An agent's groups.
    pub groups: Groups,
    /// Whether others may share its name.
    pub replica: bool,
    /// Whether it administers its tenant, or the region if that is `_authority`. Its leaf then names `_authority`.
    pub administrator: bool,
    /// For a workload, the subject of its JWTs.
    pub subject: Option<String>,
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
    /// For a broker, its latest report: how much of a policy it enforces, and the policy cursor that it has reached.
    #[serde(skip)]
    pub(crate) enforcement: Option<(Enforcement, u64)>,
}

impl NodeInfo {
    /// Whether `key` is its own, now or before its last rekey.
    fn has_held(&self, key: &PublicKey) -> bool {
        self.key == key.fingerprint() || self.previous_key == Some(key.fingerprint().to_string())
    }

    fn is_lapsed(&self, view: &View, now: u64) -> bool {
        self.not_after < view.state.lapsed_before(now)
    }

    /// Refuses a node that is revoked or past its grace period.
    pub(crate) fn check_active(&self, view: &View, now: u64) -> Result<()> {
        if self.revoked.is_some() {
            return Err(Error::NodeRevoked(self.identity.clone()));
        }
        if self.is_lapsed(view, now) {
            return Err(Error::NodeLapsed { identity: self.identity.clone(), not_after: self.not_after });
        }
        Ok(())
    }

    /// Refuses all but a current administrator, who has proved `key`.
    pub(crate) fn check_administrator(&self, key: Fingerprint, view: &View, now: u64) -> Result<()> {
        self.check_active(view, now)?;
        match self.identity.clone() {
            identity if !self.administrator => Err(Error::NotAnAdministrator(identity)),
            identity if self.key != key => Err(Error::KeyReplaced(identity)),
            identity if self.not_after < now => Err(Error::LeafExpired(identity)),
            // Until a restored region has its newest record back, it does not know who is revoked.
            _ if view.state.recovery.is_some() => Err(Error::Recovering),
            _ => Ok(()),
        }
    }

    /// Like [`check_active`](Self::check_active), but a workload has no grace period, since its platform may have
    /// deleted it.
    pub(crate) fn check_present(&self, view: &View, now: u64) -> Result<()> {
        self.check_active(view, now)?;
        if self.subject.is_some() && self.not_after < now {
            Err(Error::LeafExpired(self.identity.clone()))
        } else {
            Ok(())
        }
    }
}

/// The enrolment of the node whose key signed a request. The leaf is not verified: its UID only selects the row whose
/// stored key must match.
pub(crate) fn signer_of(store: &dyn Store, view: &View, leaf: &Leaf) -> Result<NodeInfo> {
    let node = store.nodes(&view.state.name, Nodes::WithUid(leaf.uid()))?.pop();
    let unknown = || Error::KeyUnknown { region: view.state.name.clone(), identity: leaf.identity().clone() };
    node.filter(|node| node.has_held(leaf.key())).ok_or_else(unknown)
}

/// A request to enrol, with its proof of possession checked.
pub(crate) struct Applicant {
    /// The digest of the token's secret.
    pub(crate) token: String,
    pub(crate) agent: Option<Agent>,
    pub(crate) key: PublicKey,
    pub(crate) attested: Option<Attested>,
}

/// The decision to issue a leaf for `key` to `node`.
pub(crate) struct Approval {
    node: NodeInfo,
    key: PublicKey,
    /// The token to spend. Without one, the node is registered already.
    token: Option<StoredToken>,
    /// The groups of the key's earlier enrolment that this one lacks.
    leaves: BTreeSet<TenantGroup>,
    /// Whether an operator has meant the token for this name, so that it overrides an earlier revocation.
    lifts_bars: bool,
    /// The id under which a workload's subject may be barred.
    subject_bar: Option<String>,
    event: Event,
}

/// A signed leaf, which must be stored before anyone is given it.
pub(crate) struct SignedLeaf {
    approval: Approval,
    /// The revision that it was decided and signed under.
    view: Arc<View>,
    signed_at: u64,
    issue: Issue,
}

/// A new leaf, with what is sent beside it.
pub(crate) struct Issue {
    pub(crate) leaf: Leaf,
    pub(crate) chain: String,
    pub(crate) warning: Option<String>,
}

pub(crate) fn approve_enrolment(store: &dyn Store, view: &View, applicant: &Applicant, now: u64) -> Result<Approval> {
    let Applicant { token: digest, agent: asked, key, attested } = applicant;
    let event = Event::new(Kind::Enrolled).token(tokens::id(digest));
    let holder = store.nodes(&view.state.name, Nodes::WithKey(key.fingerprint()))?.pop();
    let retry = holder.as_ref().filter(|node| {
        // A workload's token is no secret, so its retry is decided in full, by its JWT.
        node.token == *digest
            && node.subject.is_none()
            && node.key == key.fingerprint()
            && asked.as_ref().is_none_or(|asked| *asked == node.identity.agent)
            && !node.is_lapsed(view, now)
    });
    if let Some(node) = retry {
        node.check_active(view, now)?;
        return Ok(Approval::renewal(node.clone(), *key, event));
    }

    // The store refuses an issuer's token that has changed since the JWT was checked.
    let token = attested.as_ref().map_or_else(|| StoredToken::usable(store, digest, now), |it| Ok(it.token.clone()))?;
    let mut node = new_node(view, &token, applicant)?;
    let event = node.subject.iter().fold(event, |event, subject| event.reason(format!("by the JWT of {subject}")));
    let earlier = holder.as_ref().map(|it| groups_of(&it.identity.tenant, &it.groups)).unwrap_or_default();
    let leaves = &earlier - &groups_of(&node.identity.tenant, &node.groups);
    let is_same = |holder: &NodeInfo| {
        (&holder.identity, holder.key, &holder.subject, holder.administrator)
            == (&node.identity, node.key, &node.subject, node.administrator)
    };
    match holder {
        Some(holder) if holder.revoked.is_some() => return Err(Error::KeyRevoked),
        Some(holder) if holder.is_lapsed(view, now) => {}
        // The node enrolled with an earlier token and never got the reply, so it keeps that enrolment.
        Some(holder) if is_same(&holder) => node.uid = holder.uid,
        Some(_) => return Err(Error::KeyInUse),
        None => {}
    }
    let (lifts_bars, subject_bar) = match attested.as_ref().map(|it| &it.workload) {
        None => (token.names_agent(), None),
        Some(workload) if !workload.chooses_name() => (true, None),
        // Of the names that were revoked, such a workload can get only the one that its subject gives, or has held.
        Some(workload) => {
            let holders = store.nodes(&view.state.name, Nodes::Named(&node.identity.tenant, &node.identity.agent))?;
            let is_own = workload.agent(None).is_ok_and(|agent| agent == node.identity.agent);
            (is_own || holders.iter().all(|holder| holder.subject == node.subject), view.state.subject_bar(&node))
        }
    };
    Ok(Approval { node, key: *key, token: Some(token), leaves, lifts_bars, subject_bar, event })
}

/// Approves a new leaf for the node that signed with the key of `leaf`, for the key `next` if that is given.
pub(crate) fn approve_renewal(
    store: &dyn Store,
    view: &View,
    leaf: &Leaf,
    next: Option<&PublicKey>,
    attested: Option<&Attested>,
    now: u64,
) -> Result<Approval> {
    let node = signer_of(store, view, leaf)?;
    node.check_active(view, now)?;
    if let Some(subject) = &node.subject {
        let Attested { token, workload } = attested.ok_or(Error::JwtMissing)?;
        let has_same_rights =
            token.issuer().is_some_and(|it| it.tenant == node.identity.tenant && it.groups == node.groups);
        if workload.subject() != subject || token.digest != node.token || !has_same_rights {
            return Err(Error::OtherWorkload(node.identity));
        }
    }
    let key = *next.unwrap_or(leaf.key());
    // This is also the one request that a replaced key may make: it repeats a rekey whose reply was lost.
    if key.fingerprint() == node.key {
        return Ok(Approval::renewal(node, key, Event::new(Kind::Renewed)));
    }
    if leaf.key().fingerprint() != node.key {
        return Err(Error::KeyReplaced(node.identity));
    }
    if !store.nodes(&view.state.name, Nodes::WithKey(key.fingerprint()))?.is_empty() {
        return Err(Error::KeyInUse);
    }
    Ok(Approval::renewal(node, key, Event::new(Kind::Rekeyed)))
}

/// The node that `token` makes. The applicant chooses only its key, and its name if the token fixes none.
fn new_node(view: &View, token: &StoredToken, applicant: &Applicant) -> Result<NodeInfo> {
    let (asked, workload) = (applicant.agent.as_ref(), applicant.attested.as_ref().map(|it| &it.workload));
    let (tenant, fixed, hosts, replica, groups, administrator) = match (token.grant.clone(), workload) {
        (Grant::Node { tenant, agent, hosts, replicas, groups, admin }, _) => {
            (tenant, agent, hosts, replicas, groups, admin)
        }
        // A workload that restarts has a new key, and its replicas have the same subject, so all of them share a name.
        (Grant::Workloads(issuer), Some(workload)) => {
            (issuer.tenant, Some(workload.agent(asked)?), Vec::new(), true, issuer.groups, false)
        }
        (Grant::Workloads(_), None) => return Err(Error::JwtMissing),
        (Grant::Service { .. }, _) => return Err(Error::TokenIsInvitation),
    };
    let agent = match (fixed, asked) {
        (Some(fixed), Some(asked)) if fixed != *asked => {
            return Err(Error::TokenForOtherAgent { fixed, asked: asked.clone() });
        }
        (Some(fixed), _) => fixed,
        (None, Some(asked)) => asked.clone(),
        (None, None) => return Err(Error::AgentMissing),
    };
    Ok(NodeInfo {
        identity: Identity { tenant, region: view.state.name.clone(), agent },
        uid: Uid::random()?,
        key: applicant.key.fingerprint(),
        hosts,
        groups,
        replica,
        administrator,
        subject: workload.map(|workload| workload.subject().to_owned()),
        not_after: 0,
        revoked: None,
        not_before: 0,
        previous_key: None,
        token: token.digest.clone(),
        fetched: view.state.last_revocation,
        enforcement: None,
    })
}

impl Approval {
    fn renewal(node: NodeInfo, key: PublicKey, event: Event) -> Self {
        Self { node, key, token: None, leaves: BTreeSet::new(), lifts_bars: false, subject_bar: None, event }
    }

    pub(crate) fn sign(self, view: Arc<View>, now: u64) -> Result<SignedLeaf> {
        if view.state.recovery.is_some() {
            return Err(Error::Recovering);
        }
        let NodeInfo { identity, uid, hosts, groups, .. } = &self.node;
        // No broker admits a leaf that names `_authority`, so an administrator's cannot pass for an agent's.
        let identity = &match self.node.administrator {
            true => Identity { tenant: Tenant::authority(), ..identity.clone() },
            false => identity.clone(),
        };
        // Leaves are backdated, so one that is issued just after its tenant was revoked would start before the
        // revocation's cut-off and count as revoked.
        let revoked = &view.record()?.revoked.tenants;
        let cutoff = [&identity.tenant, &self.node.identity.tenant]
            .into_iter()
            .filter_map(|it| revoked.get(it))
            .map(|it| it.cutoff)
            .max()
            .map(|cutoff| cutoff + BACKDATE + 1);
        let signed_at = cutoff.unwrap_or(0).max(now);
        let (issuer, lifetime) = (view.issuing_ca()?, view.state.settings.leaf_ttl);
        let leaf = issuer.ca.issue_in_groups(
            LeafSpec { identity, uid, key: &self.key, hosts, lifetime },
            groups,
            signed_at,
        )?;
        let end = leaf.validity().not_after;
        let warning = (end < signed_at + lifetime)
            .then(|| format!("the leaf of {identity} is shortened to end with its CA, at {}", timestamp(end)));
        let issue = Issue { leaf, chain: issuer.chain()?, warning };
        Ok(SignedLeaf { approval: self, view, signed_at, issue })
    }
}

impl SignedLeaf {
    pub(crate) fn tenant(&self) -> &Tenant {
        &self.approval.node.identity.tenant
    }

    /// Whether storing it changes more than its node, because groups that the node leaves need new keys.
    pub(crate) fn changes_groups(&self) -> bool {
        !self.approval.leaves.is_empty()
    }
}

impl Change<'_> {
    pub(crate) fn store_leaf(&mut self, signed: SignedLeaf, remote: IpAddr) -> Result<Issue> {
        let SignedLeaf {
            approval: Approval { node, token, leaves, lifts_bars, subject_bar, event, .. },
            view,
            signed_at,
            issue,
        } = signed;
        if !self.view.issues_like(&view, &node.identity.tenant)? {
            return Err(Error::Conflict);
        }
        let (leaf, lapsed_before) = (&issue.leaf, view.state.lapsed_before(self.now));
        if !leaves.is_empty() {
            self.leaving_room(|change| change.shut_out_of(leaves))?;
        }
        match &token {
            Some(token) => {
                let name_bar = view.state.name_bar(&node.identity);
                let bars = [&*name_bar, subject_bar.as_deref().unwrap_or_default()];
                self.store.enrol(&Enrolment {
                    node: &node,
                    leaf,
                    token,
                    bars,
                    lifts_bars,
                    now: signed_at,
                    lapsed_before,
                })?;
            }
            None => self.store.renew(&node, leaf, self.now)?,
        }
        self.audit(issue.warning.iter().fold(event.remote(remote).leaf(leaf).identity(&node.identity), Event::reason));
        Ok(issue)
    }
}
