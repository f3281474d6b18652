//! The tables `policies`, `policy_audiences` and `policy_texts`.

use rusqlite::{Params, Row};
use tenantry_core::policy::Subject;
use tenantry_core::{Fingerprint, Tenant, Uid};
use tenantry_node::wire::{self, Enforcement};

use super::{Sqlite, failed, parsed};
use crate::error::{Error, Result};
use crate::store::{Policies, PolicyHead, PolicyStore, Store, StoredPolicy};

/// What a store of the first release lacks. That release ignores all of it, so adding it changes no version.
///
/// `policy_audiences` lists, for each policy, the tenants whose agents hear of its changes. It lets an agent's poll
/// read those alone.
pub(super) const SCHEMA: &str = "
    CREATE TABLE policies (
        changed INTEGER PRIMARY KEY, author TEXT NOT NULL, tenant TEXT NOT NULL, sequence INTEGER NOT NULL,
        source TEXT, signed TEXT NOT NULL, UNIQUE (author, tenant)
    );
    CREATE INDEX policies_by_author ON policies (author, changed);
    CREATE TABLE policy_audiences (
        author TEXT NOT NULL, tenant TEXT NOT NULL, audience TEXT NOT NULL, changed INTEGER NOT NULL,
        PRIMARY KEY (tenant, author, audience)
    ) WITHOUT ROWID;
    CREATE INDEX policy_audiences_by_change ON policy_audiences (audience, changed);
    CREATE TABLE policy_texts (tenant TEXT PRIMARY KEY, text TEXT NOT NULL);
    ALTER TABLE nodes ADD COLUMN agent_groups TEXT NOT NULL DEFAULT '';
    ALTER TABLE nodes ADD COLUMN enforcement TEXT NOT NULL DEFAULT 'null';
";

fn read(row: &Row<'_>) -> rusqlite::Result<StoredPolicy> {
    Ok(StoredPolicy {
        author: parsed(row, "author")?,
        tenant: parsed(row, "tenant")?,
        sequence: row.get("sequence")?,
        changed: row.get("changed")?,
        source: row.get::<_, Option<String>>("source")?.map(|_| parsed(row, "source")).transpose()?,
        signed: row.get_ref("signed")?.as_str()?.into(),
    })
}

impl Sqlite {
    fn scan(&self, sql: &str, params: impl Params, take: &mut dyn FnMut(StoredPolicy) -> bool) -> Result<()> {
        let mut statement = self.connection.prepare_cached(sql).map_err(failed)?;
        for policy in statement.query_map(params, read).map_err(failed)? {
            if !take(policy.map_err(failed)?) {
                break;
            }
        }
        Ok(())
    }
}

impl PolicyStore for Sqlite {
    fn policy_head(&self) -> Result<PolicyHead> {
        let json = self.meta::<String>("policies")?;
        json.map_or(Ok(PolicyHead::default()), |json| wire::from_json("its policies' head", json))
            .map_err(Error::damaged)
    }

    fn set_policy_head(&self, head: &PolicyHead) -> Result<()> {
        self.bar_first_release()?;
        self.set_meta("policies", wire::to_json(head)?)
    }

    fn policy(&self, author: Fingerprint, tenant: &Subject) -> Result<Option<StoredPolicy>> {
        let sql = "SELECT * FROM policies WHERE author = ? AND tenant = ?";
        Ok(self.rows(sql, (author.to_string(), tenant.as_str()), read)?.pop())
    }

    fn policies_since(
        &self,
        which: Policies<'_>,
        since: u64,
        take: &mut dyn FnMut(StoredPolicy) -> bool,
    ) -> Result<()> {
        let Ok(since) = i64::try_from(since) else { return Ok(()) };
        match which {
            Policies::All => self.scan("SELECT * FROM policies WHERE changed > ? ORDER BY changed", [since], take),
            Policies::SignedBy(authors) => self.scan(
                "SELECT * FROM policies WHERE changed IN (
                     SELECT changed FROM policies WHERE author IN (SELECT value FROM json_each(?)) AND changed > ?
                 ) ORDER BY changed",
                (wire::to_json(&authors)?, since),
                take,
            ),
            Policies::Concerning(tenant) => self.scan(
                "SELECT * FROM policies WHERE changed IN (
                     SELECT changed FROM policy_audiences WHERE audience IN (?, '*') AND changed > ?
                 ) ORDER BY changed",
                (tenant.as_str(), since),
                take,
            ),
        }
    }

    fn save_policy(&self, policy: &StoredPolicy, guests: &[&str]) -> Result<()> {
        let StoredPolicy { author, tenant, sequence, changed, source, signed } = policy;
        let (author, tenant, source) = (author.to_string(), tenant.as_str(), source.map(|it| it.to_string()));
        self.run(
            "REPLACE INTO policies VALUES (?, ?, ?, ?, ?, ?)",
            (changed, &author, tenant, sequence, source, &**signed),
        )?;
        self.run(
            "UPDATE policy_audiences SET changed = ? WHERE author = ? AND tenant = ?",
            (changed, &author, tenant),
        )?;
        let add = "INSERT OR IGNORE INTO policy_audiences VALUES (?, ?, ?, ?)";
        guests.iter().chain([&tenant]).try_for_each(|it| self.run(add, (&author, tenant, it, changed)).map(drop))
    }

    fn policy_text(&self, subject: &Subject) -> Result<Option<String>> {
        self.value("SELECT text FROM policy_texts WHERE tenant = ?", [subject.as_str()])
    }

    fn set_policy_text(&self, subject: &Subject, text: Option<&str>) -> Result<()> {
        match text {
            Some(text) => self.run("REPLACE INTO policy_texts VALUES (?, ?)", [subject.as_str(), text]).map(drop),
            None => self.run("DELETE FROM policy_texts WHERE tenant = ?", [subject.as_str()]).map(drop),
        }
    }

    fn partners(&self, tenant: &Tenant, limit: u32) -> Result<Vec<Subject>> {
        let sql = "SELECT tenant FROM policy_audiences WHERE audience IN (?1, '*') AND tenant != audience
                   UNION ALL SELECT audience FROM policy_audiences WHERE tenant = ?1 AND tenant != audience LIMIT ?2";
        self.rows(sql, (tenant.as_str(), limit), |row| parsed(row, "tenant"))
    }

    fn delete_policies_not_by(&self, author: Fingerprint) -> Result<()> {
        self.run("DELETE FROM policies WHERE author != ?", [author.to_string()]).map(drop)
    }

    fn note_enforcement(&self, broker: &Uid, report: Option<(Enforcement, u64)>) -> Result<()> {
        self.run("UPDATE nodes SET enforcement = ? WHERE uid = ?", (wire::to_json(&report)?, broker.as_str())).map(drop)
    }
}
