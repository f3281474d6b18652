//! The tables `meta`, `mesh` and `sequences`.

use rusqlite::ToSql;
use rusqlite::types::FromSql;
use tenantry_core::Fingerprint;
use tenantry_core::mesh::Entry;
use tenantry_node::wire;
use zeroize::Zeroizing;

use super::{Sqlite, decoded};
use crate::error::{Error, Result};
use crate::status::Contact;
use crate::store::ServiceStore;
use crate::view::State;

impl Sqlite {
    pub(super) fn meta<T: FromSql>(&self, name: &str) -> Result<Option<T>> {
        self.value("SELECT value FROM meta WHERE name = ?", [name])
    }

    fn required_meta<T: FromSql>(&self, name: &str) -> Result<T> {
        self.meta(name)?.ok_or_else(|| Error::damaged(format!("its {name} is missing")))
    }

    pub(super) fn set_meta(&self, name: &str, value: impl ToSql) -> Result<()> {
        self.run("REPLACE INTO meta VALUES (?, ?)", (name, value)).map(drop)
    }
}

impl ServiceStore for Sqlite {
    fn revision(&self) -> Result<u64> {
        self.required_meta("revision")
    }

    fn state(&self) -> Result<State> {
        wire::from_json("its state", Zeroizing::new(self.required_meta::<String>("state")?)).map_err(Error::damaged)
    }

    fn mesh_entries(&self, since: u64) -> Result<Vec<Entry>> {
        self.rows("SELECT entry FROM mesh WHERE changed > ?", [since], |row| decoded(row, "entry"))
    }

    fn save_revision(&self, revision: u64, state: &State, changed: &[Entry]) -> Result<()> {
        for entry in changed {
            self.run("REPLACE INTO mesh VALUES (?, ?, ?)", (entry.id(), entry.changed(), wire::to_json(entry)?))?;
        }
        self.set_meta("state", Zeroizing::new(wire::to_json(state)?).as_str())?;
        self.set_meta("revision", revision)
    }

    fn delete_records_of_globals(&self) -> Result<()> {
        self.run("DELETE FROM mesh WHERE id LIKE 'global/%'", []).map(drop)
    }

    fn prune_time(&self) -> Result<u64> {
        self.required_meta("settled")
    }

    fn advance_prune_time(&self, time: u64) -> Result<()> {
        self.set_meta("settled", time.max(self.meta("settled")?.unwrap_or(0)))
    }

    fn contact(&self, global: Fingerprint) -> Result<Option<Contact>> {
        let json = self.meta::<String>(&format!("contact/{global}"))?;
        json.map(|json| wire::from_json("a contact", json)).transpose().map_err(Error::damaged)
    }

    fn set_contact(&self, global: Fingerprint, contact: Option<&Contact>) -> Result<()> {
        let name = format!("contact/{global}");
        match contact {
            Some(contact) => self.set_meta(&name, wire::to_json(contact)?),
            None => self.run("DELETE FROM meta WHERE name = ?", [name]).map(drop),
        }
    }

    fn mark_merged(&self, sequence: u64) -> Result<()> {
        self.run("REPLACE INTO sequences VALUES (?)", [sequence]).map(drop)
    }

    fn is_merged(&self, sequence: u64) -> Result<bool> {
        let Ok(sequence) = i64::try_from(sequence) else { return Ok(false) };
        let sql =
            "SELECT ?1 < (SELECT min(sequence) FROM sequences) OR EXISTS (SELECT 1 FROM sequences WHERE sequence = ?1)";
        Ok(self.value(sql, [sequence])?.unwrap_or(false))
    }

    fn prune_merged(&self, sequence: u64) -> Result<()> {
        let sql = "DELETE FROM sequences WHERE sequence < (SELECT max(sequence) FROM sequences WHERE sequence < ?)";
        self.run(sql, [sequence]).map(drop)
    }
}
