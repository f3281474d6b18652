//! The tables `nodes` and `barred_names`.

use tenantry_core::{Agent, Identity, Leaf, Region, Tenant, Uid};
use tenantry_node::wire;

use super::tokens::last_serial;
use super::{Database, Row, Value, values};
use crate::error::{Error, Result};
use crate::nodes::NodeInfo;
use crate::store::{Enrolment, NodeCounts, NodeStore, Nodes, TokenStore};

/// Another node than `?3` holds the name `?1`, `?2`, and may not share it with a node that is a replica if `?4`, has the
/// subject `?5` and has the token `?6`. Workloads share a name only with those of the same issuer and subject.
const RIVAL: &str = "SELECT 1 FROM nodes WHERE tenant = ?1 AND agent = ?2 AND uid != ?3
                     AND NOT (replica = 1 AND ?4 = 1 AND subject = ?5 AND (subject = '' OR token = ?6))";

fn read(region: &Region, row: &dyn Row) -> Result<NodeInfo> {
    Ok(NodeInfo {
        identity: Identity { tenant: row.parsed("tenant")?, region: region.clone(), agent: row.parsed("agent")? },
        uid: row.parsed("uid")?,
        key: row.parsed("key")?,
        hosts: row.json("hosts")?,
        groups: row.parsed("agent_groups")?,
        replica: row.number("replica")? == 1,
        administrator: row.number("administrator")? == 1,
        subject: Some(row.text("subject")?.into_owned()).filter(|subject| !subject.is_empty()),
        not_after: row.number("not_after")?,
        revoked: row.optional_number("revoked")?,
        not_before: row.number("not_before")?,
        previous_key: row.optional_text("previous_key")?.map(String::from),
        token: row.text("token")?.into(),
        fetched: row.number("fetched")?,
        enforcement: row.json("enforcement")?,
    })
}

fn read_leaf(row: &dyn Row) -> Result<Leaf> {
    Leaf::from_der(&row.blob("leaf")?).map_err(Error::damaged)
}

/// Whether `node` has a rival for its name that also meets `condition`, in which `?7` is `time`.
fn has_rival(database: &impl Database, node: &NodeInfo, condition: &str, time: u64) -> Result<bool> {
    let (Identity { tenant, agent, .. }, subject) = (&node.identity, node.subject.as_deref().unwrap_or_default());
    let params = values![tenant.as_str(), agent.as_str(), node.uid.as_str(), node.replica, subject, &*node.token, time];
    database.exists(&format!("{RIVAL} AND {condition} LIMIT 1"), params)
}

/// Takes the key from a lapsed node that holds it, and fails if any other node does.
fn claim_key(database: &impl Database, &Enrolment { node, lapsed_before, .. }: &Enrolment<'_>) -> Result<()> {
    for holder in database.nodes(&node.identity.region, Nodes::WithKey(node.key))? {
        let delete = "DELETE FROM nodes WHERE uid = ?1 AND revoked IS NULL AND not_after < ?2";
        let is_own = holder.uid == node.uid && holder.revoked.is_none();
        if !is_own && database.run(delete, values![holder.uid.as_str(), lapsed_before])? == 0 {
            return Err(Error::Conflict);
        }
    }
    Ok(())
}

/// A bar that is known only by its id has no tenant.
fn bar(database: &impl Database, tenant: &str, agent: &str) -> Result<()> {
    let sql = "INSERT INTO barred_names (tenant, agent, last_token) VALUES (?1, ?2, ?3)
               ON CONFLICT (tenant, agent) DO UPDATE SET last_token = excluded.last_token";
    database.run(sql, values![tenant, agent, last_serial(database)?]).map(drop)
}

fn claim_name(database: &impl Database, enrolment: &Enrolment<'_>) -> Result<()> {
    let Enrolment { node, token, lapsed_before, bars: [name, subject], lifts_bars, .. } = *enrolment;
    let Identity { tenant, agent, .. } = &node.identity;
    let sql = "SELECT * FROM barred_names WHERE tenant = ?1 AND agent = ?2
               UNION ALL SELECT * FROM barred_names WHERE tenant = '' AND agent = ?3
               UNION ALL SELECT * FROM barred_names WHERE tenant = '' AND agent = ?4";
    let barred =
        database.rows(sql, values![tenant.as_str(), agent.as_str(), name, subject], |row| row.number("last_token"))?;
    match barred.into_iter().max() {
        Some(last) if !lifts_bars || token.serial <= last => Err(match node.subject {
            None => Error::NameBarred(node.identity.clone()),
            Some(_) => Error::WorkloadBarred(node.identity.clone()),
        }),
        _ if has_rival(database, node, "revoked IS NULL AND not_after >= ?7", lapsed_before)? => {
            Err(Error::NameInUse(node.identity.clone()))
        }
        _ => Ok(()),
    }
}

// `not_before` and `not_after` only ever rise. A revocation must cover every leaf that the node was given, also when
// the clock or the leaf lifetime has gone down since.
impl<D: Database> NodeStore for D {
    fn nodes(&self, region: &Region, which: Nodes<'_>) -> Result<Vec<NodeInfo>> {
        let select = |clause: &'static str, params: &[Value<'_>]| {
            self.rows(&format!("SELECT * FROM nodes {clause}"), params, |row| read(region, row))
        };
        match which {
            Nodes::All => select("ORDER BY tenant, agent, rowid", &[]),
            Nodes::WithUid(uid) => select("WHERE uid = ?1", values![uid.as_str()]),
            Nodes::WithKey(key) => select("WHERE key = ?1 OR previous_key = ?1", values![key]),
            Nodes::Named(tenant, agent) => {
                select("WHERE tenant = ?1 AND agent = ?2 ORDER BY rowid", values![tenant.as_str(), agent.as_str()])
            }
            Nodes::OfTenant(tenant) => select("WHERE tenant = ?1 ORDER BY agent, rowid", values![tenant.as_str()]),
            Nodes::EnrolledBy(tenant, time) => {
                select("WHERE tenant = ?1 AND enrolled <= ?2 AND revoked IS NULL", values![tenant.as_str(), time])
            }
            Nodes::EnrolledWith { token, after } => {
                select("WHERE token = ?1 AND enrolled > ?2 AND revoked IS NULL", values![token, after])
            }
            Nodes::RevokedAndLiveSince(time) => {
                select("WHERE revoked IS NOT NULL AND greatest(revoked, not_after) >= ?1", values![time])
            }
            Nodes::MembersEndedBefore(time) => {
                select("WHERE revoked IS NULL AND not_after < ?1 AND agent_groups != ''", values![time])
            }
            Nodes::FirstToExpire { now, limit } => select(
                "WHERE revoked IS NULL AND not_after >= ?1 ORDER BY not_after LIMIT ?2",
                values![now, u64::from(limit)],
            ),
            Nodes::BrokersBehind { now, sequence } => select(
                "WHERE tenant = ?1 AND revoked IS NULL AND not_after >= ?2 AND fetched < ?3 ORDER BY agent",
                values![Tenant::broker().as_str(), now, sequence],
            ),
        }
    }

    fn leaves(&self, tenant: &Tenant, agent: &Agent, now: u64) -> Result<Vec<Leaf>> {
        let sql = "SELECT * FROM nodes WHERE tenant = ?1 AND agent = ?2 AND revoked IS NULL AND not_after >= ?3
                   AND administrator = 0 ORDER BY rowid";
        self.rows(sql, values![tenant.as_str(), agent.as_str(), now], read_leaf)
    }

    fn latest_leaves(&self, nodes: &[&Uid]) -> Result<Vec<Leaf>> {
        // The list is padded, so that only a few statements are ever prepared.
        let uids = nodes.iter().map(|uid| uid.as_str()).chain(std::iter::repeat(""));
        let params: Vec<_> = uids.take(nodes.len().next_power_of_two()).map(Value::from).collect();
        let list = (1..=params.len()).map(|number| format!("?{number}")).collect::<Vec<_>>().join(",");
        self.rows(&format!("SELECT * FROM nodes WHERE uid IN ({list}) AND revoked IS NULL"), &params, read_leaf)
    }

    fn tenants(&self) -> Result<Vec<Tenant>> {
        let sql =
            "SELECT DISTINCT tenant FROM nodes UNION SELECT tenant FROM tokens WHERE tenant IS NOT NULL ORDER BY 1";
        self.rows(sql, &[], |row| row.parsed("tenant"))
    }

    fn count_nodes(&self, now: u64) -> Result<NodeCounts> {
        let sql = "SELECT count(*) FILTER (WHERE revoked IS NULL AND not_after >= ?1) AS valid,
                          count(*) FILTER (WHERE revoked IS NULL AND not_after < ?1) AS expired,
                          count(revoked) AS revoked FROM nodes";
        let read = |row: &dyn Row| {
            Ok(NodeCounts {
                valid: row.number("valid")?,
                expired: row.number("expired")?,
                revoked: row.number("revoked")?,
            })
        };
        Ok(self.rows(sql, values![now], read)?.pop().unwrap_or_default())
    }

    fn last_leaf_end(&self) -> Result<Option<u64>> {
        self.number("SELECT max(not_after) AS value FROM nodes", &[])
    }

    fn enrol(&self, enrolment: &Enrolment<'_>) -> Result<()> {
        let Enrolment { node, leaf, token, now, .. } = *enrolment;
        let Identity { tenant, agent, .. } = &node.identity;
        self.spend_token(token)?;
        self.hold_name(tenant, agent)?;
        claim_key(self, enrolment)?;
        claim_name(self, enrolment)?;
        let changed = self.run(
            "INSERT INTO nodes (uid, tenant, agent, key, token, hosts, replica, leaf, not_before, not_after, enrolled,
                                fetched, agent_groups, subject, administrator)
             VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11, ?12, ?13, ?14, ?15)
             ON CONFLICT (uid) DO UPDATE SET token = ?5, hosts = ?6, replica = ?7, leaf = ?8, agent_groups = ?13,
                 not_before = greatest(nodes.not_before, ?9), not_after = greatest(nodes.not_after, ?10)
             WHERE nodes.key = ?4 AND nodes.revoked IS NULL",
            values![
                node.uid.as_str(),
                tenant.as_str(),
                agent.as_str(),
                node.key,
                token.digest.as_str(),
                wire::to_json(&node.hosts)?,
                node.replica,
                leaf.der(),
                leaf.validity().not_before,
                leaf.validity().not_after,
                now,
                node.fetched,
                node.groups.to_string(),
                node.subject.as_deref().unwrap_or_default(),
                node.administrator,
            ],
        )?;
        if changed == 0 { Err(Error::Conflict) } else { Ok(()) }
    }

    fn renew(&self, node: &NodeInfo, leaf: &Leaf, now: u64) -> Result<()> {
        let Identity { tenant, region, agent } = &node.identity;
        // Raising the grace period lets a lapsed node renew again, and its name may have been given away meanwhile.
        if node.not_after < now {
            self.hold_name(tenant, agent)?;
            if has_rival(self, node, "enrolled > ?7", node.not_after)? {
                return Err(Error::NodeSuperseded(node.identity.clone()));
            }
        }
        let (key, validity) = (leaf.key().fingerprint(), leaf.validity());
        let params = values![node.uid.as_str(), node.key, leaf.der(), validity.not_before, validity.not_after];
        let changed = self.run(
            "UPDATE nodes SET leaf = ?3, not_before = greatest(not_before, ?4), not_after = greatest(not_after, ?5)
             WHERE uid = ?1 AND key = ?2 AND revoked IS NULL",
            params,
        )?;
        if changed == 0 || key != node.key && !self.nodes(region, Nodes::WithKey(key))?.is_empty() {
            return Err(Error::Conflict);
        }
        if key != node.key {
            self.run("UPDATE nodes SET key = ?2, previous_key = key WHERE uid = ?1", values![node.uid.as_str(), key])?;
        }
        Ok(())
    }

    fn note_fetched(&self, broker: &Uid, sequence: u64) -> Result<()> {
        self.run("UPDATE nodes SET fetched = ?1 WHERE uid = ?2", values![sequence, broker.as_str()]).map(drop)
    }

    fn hold_name(&self, tenant: &Tenant, agent: &Agent) -> Result<()> {
        self.lock(&format!("{tenant}/{agent}"))
    }

    fn hold_tenant(&self, tenant: &Tenant) -> Result<()> {
        // An enrolment locks its token before its node, so the tokens come first here too.
        ["tokens", "nodes"].into_iter().filter(|_| !D::ROW_LOCKS[1].is_empty()).try_for_each(|table| {
            let sql = format!("SELECT 1 FROM {table} WHERE tenant = ?1 {}", D::ROW_LOCKS[1]);
            self.exists(&sql, values![tenant.as_str()]).map(drop)
        })
    }

    fn revoke_node(&self, node: &Uid, now: u64) -> Result<()> {
        let sql = "UPDATE nodes SET revoked = ?1, leaf = ?2 WHERE uid = ?3";
        self.run(sql, values![now, &b""[..], node.as_str()]).map(drop)
    }

    fn revoke_nodes_of(&self, tenant: &Tenant, now: u64) -> Result<()> {
        let sql = "UPDATE nodes SET revoked = ?1, leaf = ?2 WHERE tenant = ?3 AND revoked IS NULL";
        self.run(sql, values![now, &b""[..], tenant.as_str()]).map(drop)
    }

    fn bar_name(&self, tenant: &Tenant, agent: &Agent) -> Result<()> {
        bar(self, tenant.as_str(), agent.as_str())
    }

    fn bar_id(&self, id: &str) -> Result<()> {
        bar(self, "", id)
    }

    fn prune_nodes(&self, time: u64) -> Result<()> {
        self.run("DELETE FROM nodes WHERE revoked IS NULL AND not_after < ?1", values![time]).map(drop)
    }
}
