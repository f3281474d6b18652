//! The tables of a SQLite store, in the order in which releases added them.

pub(super) const FIRST: &str = "
    CREATE TABLE meta (name TEXT PRIMARY KEY, value NOT NULL) WITHOUT ROWID;
    CREATE TABLE mesh (id TEXT PRIMARY KEY, changed INTEGER NOT NULL, entry TEXT NOT NULL);
    CREATE INDEX mesh_by_change ON mesh (changed);
    CREATE TABLE sequences (sequence INTEGER PRIMARY KEY);
    CREATE TABLE tokens (
        serial INTEGER PRIMARY KEY AUTOINCREMENT, digest TEXT NOT NULL UNIQUE, tenant TEXT, admits TEXT NOT NULL,
        uses INTEGER, expires INTEGER, created INTEGER NOT NULL
    );
    CREATE TABLE nodes (
        uid TEXT NOT NULL UNIQUE, tenant TEXT NOT NULL, agent TEXT NOT NULL, key TEXT NOT NULL UNIQUE,
        previous_key TEXT, token TEXT NOT NULL, hosts TEXT NOT NULL, replica INTEGER NOT NULL, leaf BLOB NOT NULL,
        enrolled INTEGER NOT NULL, not_before INTEGER NOT NULL, not_after INTEGER NOT NULL, revoked INTEGER,
        fetched INTEGER NOT NULL DEFAULT 0
    );
    CREATE INDEX nodes_by_name ON nodes (tenant, agent);
    CREATE INDEX nodes_by_previous_key ON nodes (previous_key) WHERE previous_key IS NOT NULL;
    CREATE TABLE barred_names (
        tenant TEXT NOT NULL, agent TEXT NOT NULL, last_token INTEGER NOT NULL, PRIMARY KEY (tenant, agent)
    ) WITHOUT ROWID;
";

/// What a store of the first release lacks, each part with the name of a table that shows whether it is there. That
/// release ignores all of it, so adding it changes no version.
pub(super) const ADDITIONS: [(&str, &str); 3] =
    [("policies", POLICIES), ("group_keys", GROUP_KEYS), ("requests", ADMINISTRATION)];

const POLICIES: &str = "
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

const GROUP_KEYS: &str = "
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

const ADMINISTRATION: &str = "
    CREATE TABLE record_patches (
        region TEXT NOT NULL, changed INTEGER NOT NULL, patch TEXT NOT NULL, PRIMARY KEY (region, changed)
    );
    CREATE TABLE requests (id TEXT PRIMARY KEY, tenant TEXT NOT NULL, time INTEGER NOT NULL) WITHOUT ROWID;
    ALTER TABLE nodes ADD COLUMN subject TEXT NOT NULL DEFAULT '';
    ALTER TABLE nodes ADD COLUMN administrator INTEGER NOT NULL DEFAULT 0;
";
