//! The table `tokens`.

use rusqlite::Row;
use tenantry_node::wire;

use super::{Sqlite, decoded};
use crate::error::{Error, Result};
use crate::store::{Store, TokenStore, Tokens};
use crate::tokens::{Grant, ID_LENGTH, NewToken, StoredToken};

fn read(row: &Row<'_>) -> rusqlite::Result<StoredToken> {
    Ok(StoredToken {
        serial: row.get("serial")?,
        digest: row.get("digest")?,
        grant: decoded(row, "admits")?,
        uses: row.get("uses")?,
        expires: row.get("expires")?,
    })
}

impl TokenStore for Sqlite {
    fn add_token(&self, token: &NewToken<'_>) -> Result<()> {
        let tenant = match token.grant {
            Grant::Node { tenant, .. } => Some(tenant.as_str()),
            Grant::Service { .. } => None,
        };
        let sql = "INSERT INTO tokens (digest, tenant, admits, uses, expires, created) VALUES (?, ?, ?, ?, ?, ?)";
        let mut admits = wire::to_json(token.grant)?;
        if matches!(token.grant, Grant::Node { groups, .. } if !groups.is_empty()) {
            // A service of the first release that still runs would ignore the groups, and issue a leaf with the whole
            // subtree. It cannot read a grant under this other name.
            admits = admits.replacen("\"node\"", "\"node_in_groups\"", 1);
            self.bar_first_release()?;
        }
        self.run(sql, (token.digest, tenant, admits, token.uses, token.expires, token.created_millis)).map(drop)
    }

    fn token(&self, digest: &str) -> Result<Option<StoredToken>> {
        Ok(self.rows("SELECT * FROM tokens WHERE digest = ?", [digest], read)?.pop())
    }

    fn tokens(&self) -> Result<Vec<StoredToken>> {
        self.rows("SELECT * FROM tokens ORDER BY serial", [], read)
    }

    fn spend_token(&self, token: &StoredToken) -> Result<()> {
        let spent = match token.uses {
            Some(_) => self.run("UPDATE tokens SET uses = uses - 1 WHERE serial = ? AND uses > 0", [token.serial])? > 0,
            None => self.exists("SELECT 1 FROM tokens WHERE serial = ?", [token.serial])?,
        };
        if spent { Ok(()) } else { Err(Error::Conflict) }
    }

    fn delete_tokens(&self, which: Tokens<'_>) -> Result<usize> {
        match which {
            Tokens::All => self.run("DELETE FROM tokens", []),
            Tokens::WithId(id) => self.run("DELETE FROM tokens WHERE substr(digest, 1, ?) = ?", (ID_LENGTH, id)),
            Tokens::OfTenant(tenant) => self.run("DELETE FROM tokens WHERE tenant = ?", [tenant.as_str()]),
            Tokens::Invitations { role, name, before } => self.run(
                "DELETE FROM tokens WHERE admits ->> '$.service.role' = ?1 AND admits ->> '$.service.name' = ?2
                 AND (?3 IS NULL OR serial < ?3)",
                (role.name(), name.as_str(), before),
            ),
            Tokens::CreatedBefore(millis) => self.run("DELETE FROM tokens WHERE created < ?", [millis]),
            Tokens::EndedBefore(time) => {
                self.run("DELETE FROM tokens WHERE expires < ?1 OR uses = 0 AND created < ?1 * 1000", [time])
            }
        }
    }
}
