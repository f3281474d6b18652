//! The tables `meta`, `mesh`, `sequences`, `record_patches` and `requests`.

use serde::de::DeserializeOwned;
use tenantry_core::mesh::Entry;
use tenantry_core::record::Patch;
use tenantry_core::{Fingerprint, Region, Tenant};
use tenantry_node::wire;
use zeroize::Zeroizing;

use super::{Database, Value, values};
use crate::error::{Error, Result};
use crate::status::Contact;
use crate::store::ServiceStore;
use crate::view::State;

/// The most patches that are kept of one region's record.
const MAX_PATCHES: usize = 256;
const META: &str = "SELECT * FROM meta WHERE name = ?1";

pub(super) fn meta_number(database: &impl Database, name: &str) -> Result<Option<u64>> {
    database.number(META, values![name])
}

pub(super) fn meta_json<T: DeserializeOwned>(database: &impl Database, name: &str) -> Result<Option<T>> {
    Ok(database.rows(META, values![name], |row| row.json("value"))?.pop())
}

pub(super) fn set_meta<'a>(database: &impl Database, name: &'a str, value: impl Into<Value<'a>>) -> Result<()> {
    let sql = "INSERT INTO meta (name, value) VALUES (?1, ?2) ON CONFLICT (name) DO UPDATE SET value = excluded.value";
    let params = [name.into(), value.into()];
    // PostgreSQL prepares a statement for the types of its parameters, so numbers need a statement of their own.
    let sql = if matches!(params[1], Value::Integer(_)) { &format!("{sql} -- number") } else { sql };
    database.run(sql, &params).map(drop)
}

fn required<T>(name: &str, value: Option<T>) -> Result<T> {
    value.ok_or_else(|| Error::damaged(format!("its {name} is missing")))
}

impl<D: Database> ServiceStore for D {
    fn revision(&self) -> Result<u64> {
        required("revision", meta_number(self, "revision")?)
    }

    fn state(&self) -> Result<State> {
        required("state", meta_json(self, "state")?)
    }

    fn mesh_entries(&self, since: u64) -> Result<Vec<Entry>> {
        self.rows("SELECT * FROM mesh WHERE changed > ?1", values![since], |row| row.json("entry"))
    }

    fn save_revision(&self, revision: u64, state: &State, changed: &[Entry]) -> Result<()> {
        let sql = "INSERT INTO mesh (id, changed, entry) VALUES (?1, ?2, ?3)
                   ON CONFLICT (id) DO UPDATE SET changed = excluded.changed, entry = excluded.entry";
        for entry in changed {
            self.run(sql, values![entry.id(), entry.changed(), wire::to_json(entry)?])?;
        }
        set_meta(self, "state", Zeroizing::new(wire::to_json(state)?).as_str())?;
        set_meta(self, "revision", revision)
    }

    fn delete_records_of_globals(&self) -> Result<()> {
        self.run("DELETE FROM mesh WHERE id LIKE 'global/%'", &[]).map(drop)
    }

    fn prune_time(&self) -> Result<u64> {
        required("prune time", meta_number(self, "settled")?)
    }

    fn advance_prune_time(&self, time: u64) -> Result<()> {
        set_meta(self, "settled", time.max(meta_number(self, "settled")?.unwrap_or(0)))
    }

    fn contact(&self, global: Fingerprint) -> Result<Option<Contact>> {
        meta_json(self, &format!("contact/{global}"))
    }

    fn set_contact(&self, global: Fingerprint, contact: Option<&Contact>) -> Result<()> {
        let name = format!("contact/{global}");
        match contact {
            Some(contact) => set_meta(self, &name, wire::to_json(contact)?),
            None => self.run("DELETE FROM meta WHERE name = ?1", values![name]).map(drop),
        }
    }

    fn mark_merged(&self, sequence: u64) -> Result<()> {
        self.run("INSERT INTO sequences (sequence) VALUES (?1) ON CONFLICT DO NOTHING", values![sequence]).map(drop)
    }

    fn is_merged(&self, sequence: u64) -> Result<bool> {
        let sql = "SELECT 1 WHERE ?1 < (SELECT min(sequence) FROM sequences)
                   OR EXISTS (SELECT 1 FROM sequences WHERE sequence = ?1)";
        self.exists(sql, values![sequence])
    }

    fn prune_merged(&self, sequence: u64) -> Result<()> {
        let sql = "DELETE FROM sequences WHERE sequence < (SELECT max(sequence) FROM sequences WHERE sequence < ?1)";
        self.run(sql, values![sequence]).map(drop)
    }

    fn add_patch(&self, region: &Region, changed: u64, patch: &Patch, budget: usize) -> Result<()> {
        let (region, patch) = (region.as_str(), wire::to_json(patch)?);
        self.run(
            "INSERT INTO record_patches (region, changed, patch) VALUES (?1, ?2, ?3)",
            values![region, changed, patch],
        )?;
        let sql = "SELECT changed, CAST(length(patch) AS BIGINT) AS size FROM record_patches WHERE region = ?1
                   ORDER BY changed DESC";
        let kept = self.rows(sql, values![region], |row| Ok((row.number("changed")?, row.number("size")?)))?;
        let mut total = 0;
        let excess = kept.into_iter().enumerate().find(|(count, (_, size))| {
            total += size;
            *count >= MAX_PATCHES || total > budget as u64
        });
        let delete = "DELETE FROM record_patches WHERE region = ?1 AND changed <= ?2";
        excess.map_or(Ok(()), |(_, (changed, _))| self.run(delete, values![region, changed]).map(drop))
    }

    fn patches(&self, region: &Region, since: u64, until: u64) -> Result<Vec<Patch>> {
        let sql = "SELECT * FROM record_patches WHERE region = ?1 AND changed > ?2 AND changed <= ?3 ORDER BY changed";
        self.rows(sql, values![region.as_str(), since, until], |row| row.json("patch"))
    }

    fn note_request(&self, id: Fingerprint, tenant: &Tenant, now: u64, forget_before: u64) -> Result<Option<u64>> {
        self.run("DELETE FROM requests WHERE time < ?1", values![forget_before])?;
        let sql = "INSERT INTO requests (id, tenant, time) VALUES (?1, ?2, ?3) ON CONFLICT DO NOTHING";
        if self.run(sql, values![id, tenant.as_str(), now])? == 0 {
            return Ok(None);
        }
        self.number("SELECT count(*) AS value FROM requests WHERE tenant = ?1", values![tenant.as_str()])
    }
}
