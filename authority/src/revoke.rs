//! Revoking nodes and tenants, and forgetting what can no longer matter.

use tenantry_core::ca::BACKDATE;
use tenantry_core::record::{Revocations, TenantRevocation};
use tenantry_core::{Agent, ErrorKind, Result, Tenant, Uid};
use tenantry_node::audit::{Event, Kind};

use crate::nodes::{self, NodeInfo};
use crate::view::Change;

/// What to revoke. The tenant `_broker` stands for the region's brokers.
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
        let (store, view) = (self.store, &*self.view);
        view.record()?;
        let (mut found, known, what) = match target {
            Target::Agent(tenant, agent) => {
                let found =
                    nodes::select(store, view, "WHERE tenant = ? AND agent = ?", [tenant.as_str(), agent.as_str()])?;
                (found, false, format!("agent '{agent}' of tenant '{tenant}'"))
            }
            Target::Tenant(tenant) => {
                let tokens = store.value::<u8>("SELECT 1 FROM tokens WHERE tenant = ? LIMIT 1", [tenant.as_str()])?;
                let found = nodes::select(store, view, "WHERE tenant = ?", [tenant.as_str()])?;
                (found, tokens.is_some(), format!("node or token of tenant '{tenant}'"))
            }
            // A region that was restored may have lost the enrolment, whose leaf still holds.
            Target::Uid(uid) => (
                nodes::select(store, view, "WHERE uid = ?", [uid.as_str()])?,
                view.state.was_restored(),
                format!("UID {uid}"),
            ),
        };
        if found.is_empty() && !known {
            let message = format!("region '{}' has no {what}; `tenantry list` shows its nodes", view.state.name);
            return Err(ErrorKind::InvalidArgument.because(message));
        }
        found.retain(|node| node.revoked.is_none());
        Ok(found)
    }

    pub(crate) fn revoke(&mut self, target: &Target) -> Result<Vec<NodeInfo>> {
        let nodes = self.targets(target)?;
        let mut added = Revocations::default();
        if let Target::Tenant(tenant) = target {
            let (cutoff, until) = (self.now.saturating_sub(BACKDATE), self.last_signature()?);
            // A leaf from before the clock was stepped back starts after the cut-off.
            added
                .nodes
                .extend(nodes.iter().filter(|node| node.not_before > cutoff).map(|node| (node.uid.clone(), until)));
            added.tenants.insert(tenant.clone(), TenantRevocation { cutoff, until });
            self.bar_tenant(tenant)?;
            self.audit(Event::new(Kind::Revoked).identity(format!("{tenant}|{}|*", self.view.state.name)));
        } else {
            for node in &nodes {
                added.nodes.insert(node.uid.clone(), self.bar(node)?);
            }
            if let Target::Uid(uid) = target
                && nodes.is_empty()
                && self.view.state.was_restored()
            {
                added.nodes.insert(uid.clone(), self.last_signature()?);
                self.audit(Event::new(Kind::Revoked).uid(uid));
            }
        }
        if added != Revocations::default() {
            self.publish(&added)?;
        }
        Ok(nodes)
    }

    /// A time after which nothing that any leaf issued so far has signed can verify, and none can renew.
    pub(crate) fn last_signature(&self) -> Result<u64> {
        Ok(self.last_leaf()? + self.view.state.settings.afterlife())
    }

    /// Bars a node's key and name, and returns how long the record must list it.
    pub(crate) fn bar(&self, node: &NodeInfo) -> Result<u64> {
        self.bar_key(node)?;
        self.store.run(
            "REPLACE INTO barred_names SELECT ?, ?, coalesce(max(serial), 0) FROM tokens",
            [node.identity.tenant.as_str(), node.identity.agent.as_str()],
        )?;
        self.audit(Event::new(Kind::Revoked).identity(&node.identity).uid(&node.uid));
        let settings = &self.view.state.settings;
        Ok(node.not_after.max(self.now + settings.leaf_ttl) + settings.afterlife())
    }

    pub(crate) fn bar_key(&self, node: &NodeInfo) -> Result<()> {
        self.store
            .run("UPDATE nodes SET revoked = ?, leaf = x'' WHERE uid = ?", (self.now, node.uid.as_str()))
            .map(drop)
    }

    /// Bars the keys of a tenant's nodes, and voids its tokens.
    fn bar_tenant(&self, tenant: &Tenant) -> Result<()> {
        let nodes = "UPDATE nodes SET revoked = ?, leaf = x'' WHERE tenant = ? AND revoked IS NULL";
        self.store.run(nodes, (self.now, tenant.as_str()))?;
        self.store.run("DELETE FROM tokens WHERE tenant = ?", [tenant.as_str()]).map(drop)
    }

    /// Forgets lapsed nodes, expired tokens and ended revocations. Revoked keys are kept for good.
    pub(crate) fn prune(&mut self, settled: u64) -> Result<()> {
        self.store.set("settled", settled.max(self.store.get("settled")?))?;
        let settings = &self.view.state.settings;
        let horizon = settled.saturating_sub(settings.afterlife());
        self.store.run("DELETE FROM nodes WHERE revoked IS NULL AND not_after < ?", [horizon])?;
        self.store.run("DELETE FROM tokens WHERE expires < ?1 OR uses = 0 AND created < ?1 * 1000", [horizon])?;
        let Ok(record) = self.view.record() else { return Ok(()) };
        let old = horizon.saturating_sub(settings.leaf_ttl);
        // The newest of the old ones stays, as the mark below which all count as merged.
        let sequences =
            "DELETE FROM sequences WHERE sequence < (SELECT max(sequence) FROM sequences WHERE sequence < ?)";
        self.store.run(sequences, [old * 1000])?;
        // Any other change drops them too, so a quiet region wakes its nodes for this once a leaf lifetime at most.
        let mut live = record.revoked.clone();
        live.merge(&Revocations::default(), settled.saturating_sub(settings.leaf_ttl));
        if live != record.revoked {
            self.publish(&Revocations::default())?;
        }
        Ok(())
    }
}
