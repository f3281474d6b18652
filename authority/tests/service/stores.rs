//! Which database the tests run on, and what only one of the two does.
//!
//! Every test of this suite runs on SQLite, and again on PostgreSQL when `TENANTRY_TEST_POSTGRES` is the URL of a
//! server's database `postgres`. `tests/trust/test_postgres.py` starts such a server.

use std::process::Command;

use super::*;

fn psql(url: &str, sql: &str) {
    let done = Command::new("psql").args(["--no-psqlrc", "--command", sql, url]).output().unwrap();
    assert!(done.status.success(), "{}", String::from_utf8_lossy(&done.stderr));
}

/// The URL of a new, empty database, unless the suite runs on SQLite.
pub(crate) fn new_database() -> Option<String> {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    let server = std::env::var("TENANTRY_TEST_POSTGRES").ok()?;
    let name = format!("suite_{}_{}", std::process::id(), NEXT.fetch_add(1, Relaxed));
    psql(&server, &format!("CREATE DATABASE {name}"));
    Some(server.replace("/postgres?", &format!("/{name}?")))
}

impl Service {
    /// Sets the time up to which a stopped service prunes. This also pins how docs/formats.md defines a checksum.
    pub(crate) fn set_prune_time(&self, time: u64) {
        let update = format!("UPDATE meta SET value = {time} WHERE name = 'settled'");
        if let Some(url) = &self.database {
            return psql(url, &format!("SET search_path = tenantry; {update}"));
        }
        let cells = [&[3][..], &7u64.to_be_bytes(), b"settled", &[1], &time.to_be_bytes()].concat();
        let checksum = 1 << 32 | u64::from(crc32fast::hash(&cells));
        let sql = format!("{update}; UPDATE meta SET meta_checksum = {checksum} WHERE name = 'settled'");
        rusqlite::Connection::open(self.dir().join("authority.db")).unwrap().execute_batch(&sql).unwrap();
    }
}

#[test]
fn the_suite_runs_on_the_database_that_it_was_given() {
    let expected = if std::env::var_os("TENANTRY_TEST_POSTGRES").is_some() { "postgresql" } else { "sqlite" };
    assert_eq!(Service::region("east").status().unwrap().store, expected);
}

#[test]
fn a_changed_byte_in_any_table_is_named_and_stops_the_service() {
    let mut east = Service::on_sqlite();
    east.apply(&["tenant = 'acme'\n[groups.workers]"]);
    let token = east.token("acme", |spec| spec.groups = parse("workers"));
    east.revoke_node(&east.try_enrol(&token, "a1").unwrap());
    east.administrator(None).call(tenantry_authority::TokenSpec::tenant(parse("acme"))).unwrap();
    east.stop();
    let file = east.dir().join("authority.db");
    let whole = fs::read(&file).unwrap();
    let tables = rusqlite::Connection::open(&file).unwrap();
    let names = "SELECT name FROM sqlite_schema WHERE type = 'table' AND name != 'sqlite_sequence'";
    let names: Vec<String> =
        tables.prepare(names).unwrap().query_map([], |row| row.get(0)).unwrap().flatten().collect();
    drop(tables);
    assert_eq!(names.len(), 13);

    for table in names {
        let store = rusqlite::Connection::open(&file).unwrap();
        let columns =
            store.prepare(&format!("SELECT * FROM {table}")).unwrap().column_names().collect::<Vec<_>>().join(" ");
        let column = columns.rsplit(' ').nth(1).unwrap();
        let damage =
            format!("UPDATE {table} SET {column} = iif(typeof({column}) = 'integer', -{column} - 1, {column} || ' ')");
        assert!(store.execute(&damage, []).unwrap() > 0, "{table} is empty");
        drop(store);
        for refusal in [message(east.serve(Listen::default())), message(east.backup(&east.path()))] {
            assert!(refusal.contains("damaged") && refusal.contains(&format!("the table {table} whose")), "{refusal}");
        }
        fs::write(&file, &whole).unwrap();
    }
    east.start();
}

#[test]
fn a_row_that_is_damaged_under_a_running_service_admits_nobody() {
    let east = Service::on_sqlite();
    let (token, revoked, intact) = (east.standing_token("acme"), east.enrol("acme", "a1"), east.enrol("acme", "a2"));
    east.revoke_node(&revoked);
    let damage = "UPDATE tokens SET admits = replace(admits, 'acme', 'acmf'); UPDATE nodes SET revoked = NULL";
    rusqlite::Connection::open(east.dir().join("authority.db")).unwrap().execute_batch(damage).unwrap();
    assert!(message(east.try_enrol(&token, "a3")).contains("the table tokens whose serial is '1' fails its checksum"));
    assert!(message(revoked.renew()).contains(&format!("whose uid is '{}'", leaf(&revoked).uid())));
    // Writing to the row would give it a new checksum.
    assert!(message(east.revoke(&Target::Tenant(parse("acme")))).contains("checksum"));
    intact.renew().unwrap();
}
