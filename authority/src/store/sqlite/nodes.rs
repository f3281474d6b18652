//! The tables `nodes` and `barred_names`.

use rusqlite::{Params, Row, named_params};
use tenantry_core::{Agent, Identity, Leaf, Region, Tenant, Uid};
use tenantry_node::wire;

use super::{Sqlite, decoded, parsed};
use crate::error::{Error, Result};
use crate::nodes::NodeInfo;
use crate::store::{Enrolment, NodeCounts, NodeStore, Nodes, TokenStore};

fn read(region: &Region, row: &Row<'_>) -> rusqlite::Result<NodeInfo> {
    Ok(NodeInfo {
        identity: Identity { tenant: parsed(row, "tenant")?, region: region.clone(), agent: parsed(row, "agent")? },
        uid: parsed(row, "uid")?,
        key: parsed(row, "key")?,
        hosts: decoded(row, "hosts")?,
        groups: parsed(row, "agent_groups")?,
        replica: row.get("replica")?,
        not_after: row.get("not_after")?,
        revoked: row.get("revoked")?,
        not_before: row.get("not_before")?,
        previous_key: row.get("previous_key")?,
        token: row.get("token")?,
        fetched: row.get("fetched")?,
        enforcement: decoded(row, "enforcement")?,
    })
}

impl Sqlite {
    fn select_nodes(&self, region: &Region, clause: &'static str, params: impl Params) -> Result<Vec<NodeInfo>> {
        self.rows(&format!("SELECT * FROM nodes {clause}"), params, |row| read(region, row))
    }

    /// Takes the key from a lapsed node that holds it, and fails if any other node does.
    fn claim_key(&self, &Enrolment { node, lapsed_before, .. }: &Enrolment<'_>) -> Result<()> {
        for holder in self.nodes(&node.identity.region, Nodes::WithKey(node.key))? {
            match holder.revoked {
                None if holder.uid == node.uid => {}
                None if holder.not_after < lapsed_before => {
                    self.run("DELETE FROM nodes WHERE uid = ?", [holder.uid.as_str()])?;
                }
                _ => return Err(Error::Conflict),
            }
        }
        Ok(())
    }

    fn claim_name(&self, &Enrolment { node, token, lapsed_before, .. }: &Enrolment<'_>) -> Result<()> {
        let (tenant, agent) = (node.identity.tenant.as_str(), node.identity.agent.as_str());
        let barred = "SELECT last_token FROM barred_names WHERE tenant = ? AND agent = ?";
        if self.value::<u64>(barred, (tenant, agent))?.is_some_and(|last| !token.names_agent() || token.serial <= last)
        {
            return Err(Error::NameBarred(node.identity.clone()));
        }
        let holder = "SELECT 1 FROM nodes WHERE tenant = ? AND agent = ? AND uid != ? AND revoked IS NULL
                      AND not_after >= ? AND NOT (replica AND ?) LIMIT 1";
        if self.exists(holder, (tenant, agent, node.uid.as_str(), lapsed_before, node.replica))? {
            return Err(Error::NameInUse(node.identity.clone()));
        }
        Ok(())
    }
}

// `not_before` and `not_after` only ever rise. A revocation must cover every leaf that the node was given, also when
// the clock or the leaf lifetime has gone down since.
impl NodeStore for Sqlite {
    fn nodes(&self, region: &Region, which: Nodes<'_>) -> Result<Vec<NodeInfo>> {
        match which {
            Nodes::All => self.select_nodes(region, "ORDER BY tenant, agent, rowid", []),
            Nodes::WithUid(uid) => self.select_nodes(region, "WHERE uid = ?", [uid.as_str()]),
            Nodes::WithKey(key) => self.select_nodes(region, "WHERE key = ?1 OR previous_key = ?1", [key.to_string()]),
            Nodes::Named(tenant, agent) => {
                self.select_nodes(region, "WHERE tenant = ? AND agent = ?", [tenant.as_str(), agent.as_str()])
            }
            Nodes::OfTenant(tenant) => self.select_nodes(region, "WHERE tenant = ?", [tenant.as_str()]),
            Nodes::EnrolledBy(tenant, time) => {
                let clause = "WHERE tenant = ? AND enrolled <= ? AND revoked IS NULL";
                self.select_nodes(region, clause, (tenant.as_str(), time))
            }
            Nodes::RevokedAndLiveSince(time) => {
                self.select_nodes(region, "WHERE revoked IS NOT NULL AND max(revoked, not_after) >= ?", [time])
            }
            Nodes::MembersEndedBefore(time) => {
                self.select_nodes(region, "WHERE revoked IS NULL AND not_after < ? AND agent_groups != ''", [time])
            }
            Nodes::FirstToExpire { now, limit } => {
                let clause = "WHERE revoked IS NULL AND not_after >= ? ORDER BY not_after LIMIT ?";
                self.select_nodes(region, clause, (now, limit))
            }
            Nodes::BrokersBehind { now, sequence } => {
                let clause = "WHERE tenant = ? AND revoked IS NULL AND not_after >= ? AND fetched < ? ORDER BY agent";
                self.select_nodes(region, clause, (Tenant::broker().as_str(), now, sequence))
            }
        }
    }

    fn leaves(&self, tenant: &Tenant, agent: &Agent, now: u64) -> Result<Vec<Leaf>> {
        let sql = "SELECT leaf FROM nodes WHERE tenant = ? AND agent = ? AND revoked IS NULL AND not_after >= ?";
        let found = self.rows(sql, (tenant.as_str(), agent.as_str(), now), |row| row.get::<_, Vec<u8>>(0))?;
        found.iter().map(|der| Leaf::from_der(der).map_err(Error::damaged)).collect()
    }

    fn latest_leaf(&self, node: &Uid) -> Result<Option<Leaf>> {
        let der = self.value::<Vec<u8>>("SELECT leaf FROM nodes WHERE uid = ? AND revoked IS NULL", [node.as_str()])?;
        der.map(|der| Leaf::from_der(&der).map_err(Error::damaged)).transpose()
    }

    fn tenants(&self) -> Result<Vec<Tenant>> {
        let sql =
            "SELECT DISTINCT tenant FROM nodes UNION SELECT tenant FROM tokens WHERE tenant IS NOT NULL ORDER BY 1";
        self.rows(sql, [], |row| parsed(row, "tenant"))
    }

    fn count_nodes(&self, now: u64) -> Result<NodeCounts> {
        let sql = "SELECT count(*) FILTER (WHERE revoked IS NULL AND not_after >= ?1),
                          count(*) FILTER (WHERE revoked IS NULL AND not_after < ?1), count(revoked) FROM nodes";
        let (valid, expired, revoked) =
            self.rows(sql, [now], |row| <(u64, u64, u64)>::try_from(row))?.pop().unwrap_or_default();
        Ok(NodeCounts { valid, expired, revoked })
    }

    fn last_leaf_end(&self) -> Result<Option<u64>> {
        self.value("SELECT max(not_after) FROM nodes", [])
    }

    fn enrol(&self, enrolment: &Enrolment<'_>) -> Result<()> {
        let Enrolment { node, leaf, token, now, .. } = enrolment;
        self.spend_token(token)?;
        self.claim_key(enrolment)?;
        self.claim_name(enrolment)?;
        let changed = self.run(
            "INSERT INTO nodes
                 (uid, tenant, agent, key, token, hosts, replica, leaf, not_before, not_after, enrolled, fetched,
                  agent_groups)
             VALUES (:uid, :tenant, :agent, :key, :token, :hosts, :replica, :leaf, :start, :end, :now, :fetched, :groups)
             ON CONFLICT (uid) DO UPDATE SET token = :token, hosts = :hosts, replica = :replica, leaf = :leaf,
                 agent_groups = :groups, not_before = max(not_before, :start), not_after = max(not_after, :end)
             WHERE key = :key AND revoked IS NULL",
            named_params! {
                ":uid": node.uid.as_str(),
                ":tenant": node.identity.tenant.as_str(),
                ":agent": node.identity.agent.as_str(),
                ":key": node.key.to_string(),
                ":token": token.digest,
                ":hosts": wire::to_json(&node.hosts)?,
                ":groups": node.groups.to_string(),
                ":replica": node.replica,
                ":leaf": leaf.der(),
                ":start": leaf.validity().not_before,
                ":end": leaf.validity().not_after,
                ":now": now,
                ":fetched": node.fetched,
            },
        )?;
        if changed == 0 { Err(Error::Conflict) } else { Ok(()) }
    }

    fn renew(&self, node: &NodeInfo, leaf: &Leaf, now: u64) -> Result<()> {
        let Identity { tenant, region, agent } = &node.identity;
        // Raising the grace period lets a lapsed node renew again, and its name may have been given away meanwhile.
        let successor = "SELECT 1 FROM nodes WHERE tenant = ? AND agent = ? AND uid != ? AND enrolled > ?
                         AND NOT (replica AND ?) LIMIT 1";
        let same_name = (tenant.as_str(), agent.as_str(), node.uid.as_str(), node.not_after, node.replica);
        if node.not_after < now && self.exists(successor, same_name)? {
            return Err(Error::NodeSuperseded(node.identity.clone()));
        }
        let key = leaf.key().fingerprint();
        if key != node.key && !self.nodes(region, Nodes::WithKey(key))?.is_empty() {
            return Err(Error::Conflict);
        }
        let changed = self.run(
            "UPDATE nodes SET key = :new, previous_key = CASE WHEN key = :new THEN previous_key ELSE key END,
                 leaf = :leaf, not_before = max(not_before, :start), not_after = max(not_after, :end)
             WHERE uid = :uid AND key = :old AND revoked IS NULL",
            named_params! {
                ":uid": node.uid.as_str(),
                ":old": node.key.to_string(),
                ":new": key.to_string(),
                ":leaf": leaf.der(),
                ":start": leaf.validity().not_before,
                ":end": leaf.validity().not_after,
            },
        )?;
        if changed == 0 { Err(Error::Conflict) } else { Ok(()) }
    }

    fn note_fetched(&self, broker: &Uid, sequence: u64) -> Result<()> {
        self.run("UPDATE nodes SET fetched = ? WHERE uid = ?", (sequence, broker.as_str())).map(drop)
    }

    fn revoke_node(&self, node: &Uid, now: u64) -> Result<()> {
        self.run("UPDATE nodes SET revoked = ?, leaf = x'' WHERE uid = ?", (now, node.as_str())).map(drop)
    }

    fn revoke_nodes_of(&self, tenant: &Tenant, now: u64) -> Result<()> {
        let sql = "UPDATE nodes SET revoked = ?, leaf = x'' WHERE tenant = ? AND revoked IS NULL";
        self.run(sql, (now, tenant.as_str())).map(drop)
    }

    fn bar_name(&self, tenant: &Tenant, agent: &Agent) -> Result<()> {
        let sql = "REPLACE INTO barred_names SELECT ?, ?, coalesce(max(serial), 0) FROM tokens";
        self.run(sql, [tenant.as_str(), agent.as_str()]).map(drop)
    }

    fn prune_nodes(&self, time: u64) -> Result<()> {
        self.run("DELETE FROM nodes WHERE revoked IS NULL AND not_after < ?", [time]).map(drop)
    }
}
