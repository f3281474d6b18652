//! The table `tokens`.

use tenantry_core::Tenant;
use tenantry_node::wire;

use super::service::{meta_number, set_meta};
use super::{Database, Row, values};
use crate::error::{Error, Result};
use crate::store::{TokenStore, Tokens};
use crate::tokens::{Grant, ID_LENGTH, NewToken, StoredToken};

fn read(row: &dyn Row) -> Result<StoredToken> {
    Ok(StoredToken {
        serial: row.number("serial")?,
        digest: row.text("digest")?.into(),
        grant: row.json("admits")?,
        uses: row.optional_number("uses")?.map(u32::try_from).transpose().map_err(Error::damaged)?,
        expires: row.optional_number("expires")?,
        created_millis: row.number("created")?,
    })
}

/// The highest serial that a token has ever had. Before the store counted them itself, SQLite did, and the only trace
/// of a deleted token's serial is then in the bars on names.
pub(super) fn last_serial(database: &impl Database) -> Result<u64> {
    let counted = match meta_number(database, "last_token")? {
        None => database.number("SELECT max(last_token) AS value FROM barred_names", &[])?,
        counted => counted,
    };
    Ok(counted.max(database.number("SELECT max(serial) AS value FROM tokens", &[])?).unwrap_or(0))
}

impl<D: Database> TokenStore for D {
    fn add_token(&self, token: &NewToken<'_>) -> Result<()> {
        let mut admits = wire::to_json(token.grant)?;
        if matches!(token.grant, Grant::Node { groups, .. } if !groups.is_empty()) {
            // A service of the first release that still runs would ignore the groups, and issue a leaf with the whole
            // subtree. It cannot read a grant under this other name.
            admits = admits.replacen("\"node\"", "\"node_in_groups\"", 1);
            self.bar_first_release()?;
        }
        let serial = last_serial(self)? + 1;
        set_meta(self, "last_token", serial)?;
        let sql = "INSERT INTO tokens (serial, digest, tenant, admits, uses, expires, created)
                   VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7)
                   ON CONFLICT (digest) DO UPDATE SET admits = excluded.admits, created = excluded.created";
        let (tenant, uses) = (token.grant.tenant().map(Tenant::to_string), token.uses.map(u64::from));
        self.run(sql, values![serial, token.digest, tenant, admits, uses, token.expires, token.created_millis])
            .map(drop)
    }

    fn tokens(&self, which: Tokens<'_>) -> Result<Vec<StoredToken>> {
        match which {
            Tokens::All => self.rows("SELECT * FROM tokens ORDER BY serial", &[], read),
            Tokens::WithDigest(digest) => self.rows("SELECT * FROM tokens WHERE digest = ?1", values![digest], read),
            Tokens::WithId(id) if id.len() == ID_LENGTH && id.bytes().all(|byte| byte.is_ascii_hexdigit()) => {
                self.rows("SELECT * FROM tokens WHERE digest > ?1 AND digest < ?2", values![id, format!("{id}g")], read)
            }
            Tokens::WithId(_) => Ok(Vec::new()),
            Tokens::OfTenant(tenant) => {
                self.rows("SELECT * FROM tokens WHERE tenant = ?1 ORDER BY serial", values![tenant.as_str()], read)
            }
        }
    }

    fn spend_token(&self, token: &StoredToken) -> Result<()> {
        let which = values![token.serial, token.created_millis];
        let spent = match token.uses {
            Some(_) => {
                self.run("UPDATE tokens SET uses = uses - 1 WHERE serial = ?1 AND created = ?2 AND uses > 0", which)?
                    > 0
            }
            None => self.exists(
                &format!("SELECT 1 FROM tokens WHERE serial = ?1 AND created = ?2 {}", D::ROW_LOCKS[0]),
                which,
            )?,
        };
        if spent { Ok(()) } else { Err(Error::Conflict) }
    }

    fn delete_token(&self, token: &StoredToken) -> Result<()> {
        self.run("DELETE FROM tokens WHERE serial = ?1", values![token.serial]).map(drop)
    }

    fn prune_tokens(&self, time: u64) -> Result<()> {
        self.run("DELETE FROM tokens WHERE expires < ?1 OR uses = 0 AND created < ?2", values![time, time * 1000])
            .map(drop)
    }
}
