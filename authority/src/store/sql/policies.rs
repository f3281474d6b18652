//! The tables `policies`, `policy_audiences` and `policy_texts`.
//!
//! `policy_audiences` lists, for each policy, the tenants whose agents hear of its changes. It lets an agent's poll
//! read those alone.

use tenantry_core::policy::Subject;
use tenantry_core::{Fingerprint, Tenant, Uid};
use tenantry_node::wire::{self, Enforcement};

use super::service::{meta_json, set_meta};
use super::{Database, Row, Value, values};
use crate::error::Result;
use crate::store::{Policies, PolicyHead, PolicyStore, StoredPolicy};

fn read(row: &dyn Row) -> Result<StoredPolicy> {
    Ok(StoredPolicy {
        author: row.parsed("author")?,
        tenant: row.parsed("tenant")?,
        sequence: row.number("sequence")?,
        changed: row.number("changed")?,
        source: row.optional_parsed("source")?,
        signed: row.text("signed")?.into(),
    })
}

impl<D: Database> PolicyStore for D {
    fn policy_head(&self) -> Result<PolicyHead> {
        Ok(meta_json(self, "policies")?.unwrap_or_default())
    }

    fn set_policy_head(&self, head: &PolicyHead) -> Result<()> {
        self.bar_first_release()?;
        set_meta(self, "policies", wire::to_json(head)?)
    }

    fn policy(&self, author: Fingerprint, tenant: &Subject) -> Result<Option<StoredPolicy>> {
        let sql = "SELECT * FROM policies WHERE author = ?1 AND tenant = ?2";
        Ok(self.rows(sql, values![author, tenant.as_str()], read)?.pop())
    }

    fn policies_since(
        &self,
        which: Policies<'_>,
        since: u64,
        take: &mut dyn FnMut(StoredPolicy) -> bool,
    ) -> Result<()> {
        let mut select = |clause: &str, params: &[Value<'_>]| {
            let sql = format!("SELECT * FROM policies WHERE {clause} ORDER BY changed");
            self.scan(&sql, params, &mut |row| read(row).map(&mut *take))
        };
        match which {
            Policies::All => select("changed > ?1", values![since]),
            Policies::SignedBy(first, second) => select(
                "changed IN (SELECT changed FROM policies WHERE author IN (?2, ?3) AND changed > ?1)",
                values![since, first, second],
            ),
            Policies::Concerning(tenant) => select(
                "changed IN (SELECT changed FROM policy_audiences WHERE audience IN (?2, '*') AND changed > ?1)",
                values![since, tenant.as_str()],
            ),
        }
    }

    fn policy_total(&self, author: Fingerprint) -> Result<u64> {
        let sql = "SELECT CAST(sum(sequence) AS BIGINT) AS value FROM policies WHERE author = ?1";
        Ok(self.number(sql, values![author])?.unwrap_or(0))
    }

    fn save_policy(&self, policy: &StoredPolicy, guests: &[&str]) -> Result<()> {
        let StoredPolicy { author, ref tenant, sequence, changed, source, ref signed } = *policy;
        let (tenant, source) = (tenant.as_str(), source.map(|it| it.to_string()));
        self.run("DELETE FROM policies WHERE author = ?1 AND tenant = ?2", values![author, tenant])?;
        self.run(
            "INSERT INTO policies (changed, author, tenant, sequence, source, signed) VALUES (?1, ?2, ?3, ?4, ?5, ?6)",
            values![changed, author, tenant, sequence, source, &**signed],
        )?;
        let touch = "UPDATE policy_audiences SET changed = ?1 WHERE author = ?2 AND tenant = ?3";
        self.run(touch, values![changed, author, tenant])?;
        let add = "INSERT INTO policy_audiences (author, tenant, audience, changed) VALUES (?1, ?2, ?3, ?4)
                   ON CONFLICT DO NOTHING";
        guests.iter().chain([&tenant]).try_for_each(|it| self.run(add, values![author, tenant, *it, changed]).map(drop))
    }

    fn policy_text(&self, subject: &Subject) -> Result<Option<String>> {
        let sql = "SELECT * FROM policy_texts WHERE tenant = ?1";
        Ok(self.rows(sql, values![subject.as_str()], |row| row.text("text").map(String::from))?.pop())
    }

    fn set_policy_text(&self, subject: &Subject, text: Option<&str>) -> Result<()> {
        self.run("DELETE FROM policy_texts WHERE tenant = ?1", values![subject.as_str()])?;
        let add = "INSERT INTO policy_texts (tenant, text) VALUES (?1, ?2)";
        text.map_or(Ok(()), |text| self.run(add, values![subject.as_str(), text]).map(drop))
    }

    fn partners(&self, tenant: &Tenant, limit: u32) -> Result<Vec<Subject>> {
        let sql = "SELECT tenant FROM policy_audiences WHERE audience IN (?1, '*') AND tenant != audience
                   UNION ALL SELECT audience FROM policy_audiences WHERE tenant = ?1 AND tenant != audience LIMIT ?2";
        self.rows(sql, values![tenant.as_str(), u64::from(limit)], |row| row.parsed("tenant"))
    }

    fn delete_policies_not_by(&self, author: Fingerprint) -> Result<()> {
        self.run("DELETE FROM policies WHERE author != ?1", values![author]).map(drop)
    }

    fn note_enforcement(&self, broker: &Uid, report: Option<(Enforcement, u64)>) -> Result<()> {
        let sql = "UPDATE nodes SET enforcement = ?1 WHERE uid = ?2";
        self.run(sql, values![wire::to_json(&report)?, broker.as_str()]).map(drop)
    }
}
