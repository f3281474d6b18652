//! The tables `group_keys` and `group_publications`.

use rusqlite::{Params, Row};
use tenantry_core::group_key::{PublishedKey, Seed, TenantGroup};
use tenantry_core::{Fingerprint, Tenant};

use super::{Sqlite, parsed};
use crate::error::Result;
use crate::store::{GroupKeyStore, Publication, Publications, Store, StoredGroupKey};

pub(super) const SCHEMA: &str = "
    CREATE TABLE group_keys (
        fingerprint TEXT PRIMARY KEY, tenant TEXT NOT NULL, name TEXT NOT NULL, seed BLOB NOT NULL,
        number INTEGER NOT NULL
    ) WITHOUT ROWID;
    CREATE INDEX group_keys_by_tenant ON group_keys (tenant);
    CREATE TABLE group_publications (
        changed INTEGER PRIMARY KEY, tenant TEXT NOT NULL, name TEXT NOT NULL, author TEXT NOT NULL,
        region TEXT NOT NULL, sequence INTEGER NOT NULL, key TEXT, signed TEXT NOT NULL, UNIQUE (tenant, name, author)
    );
";

fn group(row: &Row<'_>) -> rusqlite::Result<TenantGroup> {
    Ok(TenantGroup { tenant: parsed(row, "tenant")?, group: parsed(row, "name")? })
}

impl Sqlite {
    fn select_publications(&self, clause: &'static str, params: impl Params) -> Result<Vec<Publication>> {
        self.rows(&format!("SELECT * FROM group_publications WHERE {clause}"), params, |row| {
            let key = row.get::<_, Option<String>>("key")?.map(|_| parsed(row, "key")).transpose()?;
            let (region, sequence) = (parsed(row, "region")?, row.get("sequence")?);
            Ok(Publication {
                author: parsed(row, "author")?,
                changed: row.get("changed")?,
                claims: PublishedKey { region, group: group(row)?, sequence, key },
                signed: row.get_ref("signed")?.as_str()?.into(),
            })
        })
    }
}

impl GroupKeyStore for Sqlite {
    fn group_key(&self, fingerprint: Fingerprint) -> Result<Option<StoredGroupKey>> {
        let read = |row: &Row<'_>| {
            let seed = Seed(row.get::<_, [u8; 32]>("seed")?.into());
            Ok(StoredGroupKey { group: group(row)?, seed, number: row.get("number")? })
        };
        Ok(self.rows("SELECT * FROM group_keys WHERE fingerprint = ?", [fingerprint.to_string()], read)?.pop())
    }

    fn add_group_key(&self, fingerprint: Fingerprint, key: &StoredGroupKey) -> Result<bool> {
        // The first release would revoke a member and leave its key in use.
        self.bar_first_release()?;
        let StoredGroupKey { group: TenantGroup { tenant, group }, seed, number } = key;
        let row = (fingerprint.to_string(), tenant.as_str(), group.as_str(), &seed.0[..], number);
        Ok(self.run("INSERT OR IGNORE INTO group_keys VALUES (?, ?, ?, ?, ?)", row)? > 0)
    }

    fn delete_group_keys(&self, tenant: &Tenant) -> Result<()> {
        self.run("DELETE FROM group_keys WHERE tenant = ?", [tenant.as_str()]).map(drop)
    }

    fn publications(&self, which: Publications<'_>) -> Result<Vec<Publication>> {
        match which {
            Publications::One(author, TenantGroup { tenant, group }) => {
                let params = (tenant.as_str(), group.as_str(), author.to_string());
                self.select_publications("tenant = ? AND name = ? AND author = ?", params)
            }
            Publications::OfGroup(TenantGroup { tenant, group }) => {
                self.select_publications("tenant = ? AND name = ? ORDER BY author", [tenant.as_str(), group.as_str()])
            }
            Publications::OfTenant(author, tenant) => {
                self.select_publications("tenant = ? AND author = ?", (tenant.as_str(), author.to_string()))
            }
            Publications::SignedBy(author) => self.select_publications("author = ?", [author.to_string()]),
            Publications::After { since, limit } => {
                self.select_publications("changed > ? ORDER BY changed LIMIT ?", (since, limit))
            }
        }
    }

    fn publication_cursor(&self) -> Result<u64> {
        Ok(self.value("SELECT max(changed) FROM group_publications", [])?.unwrap_or(0))
    }

    fn save_publication(&self, publication: &Publication) -> Result<()> {
        let Publication { author, changed, claims: PublishedKey { region, group, sequence, key }, signed } =
            publication;
        let (author, key) = (author.to_string(), key.map(|key| key.to_string()));
        let row =
            (changed, group.tenant.as_str(), group.group.as_str(), author, region.as_str(), sequence, key, &**signed);
        self.run("REPLACE INTO group_publications VALUES (?, ?, ?, ?, ?, ?, ?, ?)", row).map(drop)
    }
}
