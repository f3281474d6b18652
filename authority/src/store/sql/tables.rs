//! The list of tables, by which a store is copied and its rows are given checksums.

use super::{Database, Value};
use crate::error::Result;

/// Rows are inserted this many at a time, which stays below both databases' limits on parameters.
const ROWS_AT_ONCE: usize = 200;
const BYTES_AT_ONCE: usize = 8 << 20;

pub(crate) struct Table {
    pub(crate) name: &'static str,
    /// The columns that tell its rows apart. The first is no secret, and names a row in errors.
    pub(crate) key: &'static [&'static str],
    /// Every column, in order. `#` marks a number, and `@` bytes.
    columns: &'static str,
}

const fn table(name: &'static str, key: &'static [&'static str], columns: &'static str) -> Table {
    Table { name, key, columns }
}

pub(crate) const TABLES: [Table; 13] = [
    table("meta", &["name"], "name value"),
    table("mesh", &["id"], "id #changed entry"),
    table("sequences", &["sequence"], "#sequence"),
    table("tokens", &["serial"], "#serial digest tenant admits #uses #expires #created"),
    table(
        "nodes",
        &["uid"],
        "uid tenant agent key previous_key token hosts #replica @leaf #enrolled #not_before #not_after #revoked \
         #fetched agent_groups enforcement subject #administrator",
    ),
    table("barred_names", &["tenant", "agent"], "tenant agent #last_token"),
    table("policies", &["changed"], "#changed author tenant #sequence source signed"),
    table("policy_audiences", &["tenant", "author", "audience"], "author tenant audience #changed"),
    table("policy_texts", &["tenant"], "tenant text"),
    table("group_keys", &["fingerprint"], "fingerprint tenant name @seed #number"),
    table("group_publications", &["changed"], "#changed tenant name author region #sequence key signed"),
    table("record_patches", &["region", "changed"], "region #changed patch"),
    table("requests", &["id"], "id tenant #time"),
];

impl Table {
    pub(crate) fn columns(&self) -> impl Iterator<Item = &'static str> + use<> {
        self.columns.split(' ').map(|column| column.trim_start_matches(['#', '@']))
    }
}

/// Moving whole tables between stores.
pub(crate) trait Copying {
    /// Gives `take` all rows of a table, several at a time.
    fn export(&self, table: &Table, take: &mut dyn FnMut(&[Value<'_>]) -> Result<()>) -> Result<()>;

    /// Inserts rows, whose cells follow each other in `cells`.
    fn import(&self, table: &Table, cells: &[Value<'_>]) -> Result<()>;
}

impl<D: Database> Copying for D {
    fn export(&self, table: &Table, take: &mut dyn FnMut(&[Value<'_>]) -> Result<()>) -> Result<()> {
        let (mut cells, mut rows, mut bytes) = (Vec::new(), 0, 0);
        // Nodes that share a name are listed in the order of their enrolment.
        let order = if table.name == "nodes" { "ORDER BY rowid" } else { "" };
        self.scan(&format!("SELECT * FROM {} {order}", table.name), &[], &mut |row| {
            for column in table.columns.split(' ') {
                cells.push(match column.split_at(1) {
                    ("#", name) => row.optional_number(name)?.into(),
                    ("@", name) => Value::Blob(row.blob(name)?.into_owned().into()),
                    _ => row.optional_text(column)?.inspect(|text| bytes += text.len()).map(String::from).into(),
                });
            }
            rows += 1;
            if rows == ROWS_AT_ONCE || bytes > BYTES_AT_ONCE {
                take(&std::mem::take(&mut cells))?;
                (rows, bytes) = (0, 0);
            }
            Ok(true)
        })?;
        if cells.is_empty() { Ok(()) } else { take(&cells) }
    }

    fn import(&self, table: &Table, cells: &[Value<'_>]) -> Result<()> {
        let columns: Vec<_> = table.columns().collect();
        let placeholders: Vec<_> = (1..=cells.len()).map(|number| format!("?{number}")).collect();
        let rows: Vec<_> = placeholders.chunks(columns.len()).map(|row| format!("({})", row.join(","))).collect();
        self.run(&format!("INSERT INTO {} ({}) VALUES {}", table.name, columns.join(","), rows.join(",")), cells)
            .map(drop)
    }
}
