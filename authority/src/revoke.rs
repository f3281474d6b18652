//! Revoking nodes and tenants, and pruning what has expired.

use tenantry_core::admin::Mandate;
use tenantry_core::ca::BACKDATE;
use tenantry_core::record::{Revocations, TenantRevocation, VoidedTokens};
use tenantry_core::{Agent, Tenant, Uid};
use tenantry_node::audit::{Event, Kind};

use crate::Settings;
use crate::error::{Error, Result};
use crate::group_keys::groups_of_all;
use crate::nodes::NodeInfo;
use crate::store::{Nodes, Tokens};
use crate::view::Change;

/// The most revoked nodes of one tenant that the record lists before the tenant's own administrators can add no more.
const TENANT_ENTRIES: usize = 2000;

/// What to revoke. The tenant `_broker` stands for the region's brokers, and `_authority` for its administrators.
#[derive(Clone, Debug)]
pub enum Target {
    /// Every node that holds this name.
    Agent(Tenant, Agent),
    /// Every node and token of this tenant.
    Tenant(Tenant),
    /// One enrolment.
    Uid(Uid),
}

impl Change<'_> {
    /// The nodes that `target` names and that are not revoked yet. A target that names nothing at all is an error.
    pub(crate) fn targets(&self, target: &Target) -> Result<Vec<NodeInfo>> {
        self.view.record()?;
        if let Target::Agent(tenant, _) | Target::Tenant(tenant) = target {
            self.mandate.check_tenant(tenant.as_str())?;
        }
        let mut found = self.nodes(match target {
            Target::Agent(tenant, agent) => Nodes::Named(tenant, agent),
            Target::Tenant(tenant) => Nodes::OfTenant(tenant),
            Target::Uid(uid) => Nodes::WithUid(uid),
        })?;
        found.retain(|node| self.mandate.covers(node.identity.tenant.as_str()));
        if found.is_empty() {
            self.check_target_without_nodes(target)?;
        }
        found.retain(|node| node.revoked.is_none());
        Ok(found)
    }

    /// Refuses a target that matches no node, unless there is still something to revoke for it.
    fn check_target_without_nodes(&self, target: &Target) -> Result<()> {
        let mut tenants = self.view.state.tenants(self.store)?;
        tenants.retain(|tenant| self.mandate.covers(tenant.as_str()));
        let similar_tenant = |typed: &Tenant| {
            let similar = tenants.iter().find(|it| *it != typed && it.as_str().eq_ignore_ascii_case(typed.as_str()));
            similar.map(|tenant| format!("tenant '{tenant}'"))
        };
        let (target, similar) = match target {
            // The tenant has tokens or a foreign CA.
            Target::Tenant(tenant) if tenants.contains(tenant) => return Ok(()),
            // A restore may have lost the enrolment, whose leaf is still valid.
            Target::Uid(_) if self.view.state.was_restored() && self.mandate == Mandate::Region => return Ok(()),
            Target::Tenant(tenant) => (format!("node or token of tenant '{tenant}'"), similar_tenant(tenant)),
            Target::Uid(uid) => (format!("UID {uid}"), None),
            Target::Agent(tenant, agent) => {
                let mut agents = self.nodes(Nodes::OfTenant(tenant))?.into_iter().map(|node| node.identity.agent);
                let similar = agents.find(|it| it.as_str().eq_ignore_ascii_case(agent.as_str()));
                let similar = similar.map(|agent| format!("agent '{agent}'")).or_else(|| similar_tenant(tenant));
                (format!("agent '{agent}' of tenant '{tenant}'"), similar)
            }
        };
        Err(Error::NoSuchTarget { region: self.view.state.name.clone(), target, similar })
    }

    pub(crate) fn nodes(&self, which: Nodes<'_>) -> Result<Vec<NodeInfo>> {
        self.store.nodes(&self.view.state.name, which)
    }

    pub(crate) fn revoke(&mut self, target: &Target) -> Result<Vec<NodeInfo>> {
        match target {
            Target::Agent(tenant, agent) => self.store.hold_name(tenant, agent)?,
            Target::Tenant(tenant) if self.mandate.covers(tenant.as_str()) => self.store.hold_tenant(tenant)?,
            Target::Tenant(_) | Target::Uid(_) => {}
        }
        let nodes = self.targets(target)?;
        let (mut added, mut bars) = (Revocations::default(), VoidedTokens::default());
        if let Target::Tenant(tenant) = target {
            let (cutoff, until) = (self.now.saturating_sub(BACKDATE), self.listed_until(self.last_leaf()?));
            // A leaf that was issued while the clock was ahead starts after the cut-off, so it needs its own entry. So does
            // an administrator's, which does not name the tenant.
            added.nodes.extend(
                nodes
                    .iter()
                    .filter(|node| node.not_before > cutoff || node.administrator)
                    .map(|node| (node.uid.clone(), until)),
            );
            added.tenants.insert(tenant.clone(), TenantRevocation { cutoff, until });
            self.store.revoke_nodes_of(tenant, self.now)?;
            // A tenant's administrator could not add its issuers or its foreign CAs again, so those stay.
            let (mut tokens, is_region) =
                (self.store.tokens(Tokens::OfTenant(tenant))?, self.mandate == Mandate::Region);
            tokens.retain(|token| is_region || token.is_visible(&self.mandate));
            tokens
                .iter()
                .filter_map(|token| token.issuer())
                .for_each(|issuer| self.note("remove issuer", &issuer.name));
            self.void_tokens(&tokens)?;
            if is_region {
                self.end_foreign_cas_of(tenant)?;
            }
            self.audit(Event::new(Kind::Revoked).identity(format!("{tenant}|{}|*", self.view.state.name)));
        } else {
            self.check_tenant_entries(nodes.len())?;
            bars = self.bars_to_list(&nodes)?;
            for node in &nodes {
                added.nodes.insert(node.uid.clone(), self.revoke_node(node)?);
            }
            if let Target::Uid(uid) = target
                && nodes.is_empty()
                && self.view.state.was_restored()
                && self.mandate == Mandate::Region
            {
                added.nodes.insert(uid.clone(), self.listed_until(self.last_leaf()?));
                self.audit(Event::new(Kind::Revoked).uid(uid));
            }
        }
        added.group_keys = self.replace_group_keys(groups_of_all(&nodes))?;
        if added != Revocations::default() {
            self.publish_after(0, &added, &bars)?;
        }
        Ok(nodes)
    }

    fn check_tenant_entries(&self, added: usize) -> Result<()> {
        let Mandate::Tenant(tenant) = &self.mandate else { return Ok(()) };
        let listed = &self.view.record()?.revoked.nodes;
        let entries = self.nodes(Nodes::OfTenant(tenant))?.iter().filter(|node| listed.contains_key(&node.uid)).count();
        if entries + added > TENANT_ENTRIES { Err(Error::TooManyRevocations { limit: TENANT_ENTRIES }) } else { Ok(()) }
    }

    /// How long the record must list the revocation of a leaf that ends at `leaf_end`: until nothing that it signed
    /// can verify, and it could not renew even at a region that was restored from an earlier backup.
    pub(crate) fn listed_until(&self, leaf_end: u64) -> u64 {
        (leaf_end + self.view.state.settings.retention()).max(self.view.state.earlier_grace_until)
    }

    /// Revokes a node's key, bars its name, and returns how long the record must list it.
    pub(crate) fn revoke_node(&self, node: &NodeInfo) -> Result<u64> {
        self.store.revoke_node(&node.uid, self.now)?;
        self.bar(node)?;
        self.audit(Event::new(Kind::Revoked).identity(&node.identity).uid(&node.uid));
        Ok(self.listed_until(node.not_after.max(self.now + self.view.state.settings.leaf_ttl)))
    }

    /// Keeps every revocation in force after a region's settings have changed from `before`.
    pub(crate) fn adjust_revocations(&mut self, before: &Settings) -> Result<()> {
        let (settings, last_leaf, now) = (self.view.state.settings.clone(), self.last_leaf()?, self.now);
        self.edit(|state, _| {
            if settings.grace < before.grace {
                state.earlier_grace_until = state.earlier_grace_until.max(last_leaf + before.grace);
            }
            // The nodes that had lapsed by the time of a restore may have been revoked after the backup, with entries
            // that have expired since. The region cannot tell which, so a longer grace period revives none of them.
            if settings.grace > before.grace && state.was_restored() {
                let recovered = if state.recovery.is_some() { now } else { now.min(state.restore_cursor / 1000) };
                state.lapsed_for_good_before = state.lapsed_for_good_before.max(recovered.saturating_sub(before.grace));
            }
            Ok(())
        })?;

        let longer = settings.retention().saturating_sub(before.retention());
        let older_messages = settings.max_message_age.saturating_sub(before.max_message_age);
        let mut extended = Revocations::default();
        if longer > 0 || older_messages > 0 {
            extended = self.view.record()?.revoked.clone();
            extended.nodes.values_mut().for_each(|until| *until += longer);
            extended.tenants.values_mut().for_each(|tenant| tenant.until += longer);
            extended.cas.values_mut().for_each(|until| *until += older_messages);
            self.list_expired_again(&mut extended)?;
        }
        if settings.max_message_age != before.max_message_age || extended != Revocations::default() {
            self.publish(&extended)?;
        }
        Ok(())
    }

    /// Adds the revoked nodes whose entries have expired, and would not have under the current settings.
    fn list_expired_again(&self, listed: &mut Revocations) -> Result<()> {
        let settings = &self.view.state.settings;
        let since = self.now.min(self.store.prune_time()?).saturating_sub(settings.retention() + settings.leaf_ttl);
        for node in self.nodes(Nodes::RevokedAndLiveSince(since))? {
            if listed.tenants.get(&node.identity.tenant).is_none_or(|tenant| node.not_before > tenant.cutoff) {
                let leaf_end = node.not_after.max(node.revoked.unwrap_or(0) + settings.leaf_ttl);
                listed.nodes.entry(node.uid).or_insert(self.listed_until(leaf_end));
            }
        }
        Ok(())
    }

    /// Deletes the nodes, tokens and revocations that had expired by `prune_time`. Revoked keys are kept for good.
    pub(crate) fn prune(&mut self, prune_time: u64) -> Result<()> {
        self.store.advance_prune_time(prune_time)?;
        let settings = &self.view.state.settings.clone();
        let horizon = prune_time.saturating_sub(settings.retention());
        // A member that the region forgets can no longer be revoked, so it must not keep a current key.
        self.shut_out_of(groups_of_all(&self.nodes(Nodes::MembersEndedBefore(horizon))?))?;
        self.store.prune_nodes(horizon)?;
        self.store.prune_tokens(horizon)?;
        let Ok(record) = self.view.record() else { return Ok(()) };
        // A sequence number is the time at which its record was signed, in milliseconds.
        self.store.prune_merged(horizon.saturating_sub(settings.leaf_ttl) * 1000)?;
        // Every new record leaves expired revocations out. One is published just for that only when an entry has been
        // expired for a whole leaf lifetime, because each record wakes every node.
        let mut live = record.revoked.clone();
        live.merge(&Revocations::default(), prune_time.saturating_sub(settings.leaf_ttl));
        if live != record.revoked {
            self.publish(&Revocations::default())?;
        }
        Ok(())
    }
}
