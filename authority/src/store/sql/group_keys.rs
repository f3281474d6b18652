//! The tables `group_keys` and `group_publications`.

use tenantry_core::group_key::{PublishedKey, TenantGroup};
use tenantry_core::{Fingerprint, Tenant};

use super::{Database, Row, Value, values};
use crate::error::Result;
use crate::store::{GroupKeyStore, Publication, Publications, StoredGroupKey};

fn group(row: &dyn Row) -> Result<TenantGroup> {
    Ok(TenantGroup { tenant: row.parsed("tenant")?, group: row.parsed("name")? })
}

fn read_key(row: &dyn Row) -> Result<StoredGroupKey> {
    Ok(StoredGroupKey {
        fingerprint: row.parsed("fingerprint")?,
        group: group(row)?,
        seed: row.blob("seed")?.into_owned().into(),
        number: row.number("number")?,
    })
}

fn read_publication(row: &dyn Row) -> Result<Publication> {
    let (region, sequence, key) = (row.parsed("region")?, row.number("sequence")?, row.optional_parsed("key")?);
    Ok(Publication {
        author: row.parsed("author")?,
        changed: row.number("changed")?,
        claims: PublishedKey { region, group: group(row)?, sequence, key },
        signed: row.text("signed")?.into(),
    })
}

impl<D: Database> GroupKeyStore for D {
    fn group_key(&self, fingerprint: Fingerprint) -> Result<Option<StoredGroupKey>> {
        Ok(self.rows("SELECT * FROM group_keys WHERE fingerprint = ?1", values![fingerprint], read_key)?.pop())
    }

    fn group_keys(&self) -> Result<Vec<StoredGroupKey>> {
        self.rows("SELECT * FROM group_keys", &[], read_key)
    }

    fn save_group_key(&self, key: &StoredGroupKey) -> Result<()> {
        // The first release would revoke a member and leave its key in use.
        self.bar_first_release()?;
        let StoredGroupKey { fingerprint, group: TenantGroup { tenant, group }, seed, number } = key;
        let sql = "INSERT INTO group_keys (fingerprint, tenant, name, seed, number) VALUES (?1, ?2, ?3, ?4, ?5)
                   ON CONFLICT (fingerprint) DO UPDATE SET seed = excluded.seed";
        self.run(sql, values![*fingerprint, tenant.as_str(), group.as_str(), &seed[..], *number]).map(drop)
    }

    fn delete_group_keys(&self, tenant: &Tenant) -> Result<()> {
        self.run("DELETE FROM group_keys WHERE tenant = ?1", values![tenant.as_str()]).map(drop)
    }

    fn publications(&self, which: Publications<'_>) -> Result<Vec<Publication>> {
        let select = |clause: &'static str, params: &[Value<'_>]| {
            self.rows(&format!("SELECT * FROM group_publications WHERE {clause}"), params, read_publication)
        };
        match which {
            Publications::One(author, TenantGroup { tenant, group }) => {
                select("tenant = ?1 AND name = ?2 AND author = ?3", values![tenant.as_str(), group.as_str(), author])
            }
            Publications::OfGroup(TenantGroup { tenant, group }) => {
                select("tenant = ?1 AND name = ?2 ORDER BY author", values![tenant.as_str(), group.as_str()])
            }
            Publications::OfTenant(author, tenant) => {
                select("tenant = ?1 AND author = ?2", values![tenant.as_str(), author])
            }
            Publications::SignedBy(author) => select("author = ?1", values![author]),
            Publications::After { since, limit } => {
                select("changed > ?1 ORDER BY changed LIMIT ?2", values![since, u64::from(limit)])
            }
        }
    }

    fn publication_cursor(&self) -> Result<u64> {
        Ok(self.number("SELECT max(changed) AS value FROM group_publications", &[])?.unwrap_or(0))
    }

    fn save_publication(&self, publication: &Publication) -> Result<()> {
        let Publication { author, changed, claims: PublishedKey { region, group, sequence, key }, signed } =
            publication;
        let (tenant, name, key) = (group.tenant.as_str(), group.group.as_str(), key.map(|key| key.to_string()));
        self.run(
            "DELETE FROM group_publications WHERE tenant = ?1 AND name = ?2 AND author = ?3",
            values![tenant, name, *author],
        )?;
        let sql = "INSERT INTO group_publications (changed, tenant, name, author, region, sequence, key, signed)
                   VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8)";
        self.run(sql, values![*changed, tenant, name, *author, region.as_str(), *sequence, key, &**signed]).map(drop)
    }
}
