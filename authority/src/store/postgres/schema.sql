CREATE SCHEMA tenantry;
-- Names and digests are compared and ordered by their bytes, as in SQLite, whatever the database's locale.
CREATE TABLE meta (name TEXT COLLATE "C" PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE mesh (id TEXT COLLATE "C" PRIMARY KEY, changed BIGINT NOT NULL, entry TEXT NOT NULL);
CREATE INDEX ON mesh (changed);
CREATE TABLE sequences (sequence BIGINT PRIMARY KEY);
CREATE TABLE tokens (
    serial BIGINT PRIMARY KEY, digest TEXT COLLATE "C" NOT NULL UNIQUE, tenant TEXT COLLATE "C", admits TEXT NOT NULL,
    uses BIGINT, expires BIGINT, created BIGINT NOT NULL
);
CREATE INDEX ON tokens (tenant);
CREATE TABLE nodes (
    uid TEXT COLLATE "C" PRIMARY KEY, tenant TEXT COLLATE "C" NOT NULL, agent TEXT COLLATE "C" NOT NULL,
    key TEXT COLLATE "C" NOT NULL UNIQUE, previous_key TEXT COLLATE "C", token TEXT NOT NULL, hosts TEXT NOT NULL,
    replica BIGINT NOT NULL, leaf BYTEA NOT NULL, enrolled BIGINT NOT NULL, not_before BIGINT NOT NULL,
    not_after BIGINT NOT NULL, revoked BIGINT, fetched BIGINT NOT NULL DEFAULT 0,
    agent_groups TEXT NOT NULL DEFAULT '', enforcement TEXT NOT NULL DEFAULT 'null', subject TEXT NOT NULL DEFAULT '',
    administrator BIGINT NOT NULL DEFAULT 0, rowid BIGINT GENERATED ALWAYS AS IDENTITY
);
CREATE INDEX ON nodes (tenant, agent);
CREATE INDEX ON nodes (previous_key) WHERE previous_key IS NOT NULL;
CREATE TABLE barred_names (
    tenant TEXT COLLATE "C", agent TEXT COLLATE "C", last_token BIGINT NOT NULL, PRIMARY KEY (tenant, agent)
);
CREATE TABLE policies (
    changed BIGINT PRIMARY KEY, author TEXT COLLATE "C" NOT NULL, tenant TEXT COLLATE "C" NOT NULL,
    sequence BIGINT NOT NULL, source TEXT, signed TEXT NOT NULL, UNIQUE (author, tenant)
);
CREATE INDEX ON policies (author, changed);
CREATE TABLE policy_audiences (
    author TEXT COLLATE "C", tenant TEXT COLLATE "C", audience TEXT COLLATE "C", changed BIGINT NOT NULL,
    PRIMARY KEY (tenant, author, audience)
);
CREATE INDEX ON policy_audiences (audience, changed);
CREATE TABLE policy_texts (tenant TEXT COLLATE "C" PRIMARY KEY, text TEXT NOT NULL);
CREATE TABLE group_keys (
    fingerprint TEXT COLLATE "C" PRIMARY KEY, tenant TEXT COLLATE "C" NOT NULL, name TEXT NOT NULL,
    seed BYTEA NOT NULL, number BIGINT NOT NULL
);
CREATE INDEX ON group_keys (tenant);
CREATE TABLE group_publications (
    changed BIGINT PRIMARY KEY, tenant TEXT COLLATE "C" NOT NULL, name TEXT COLLATE "C" NOT NULL,
    author TEXT COLLATE "C" NOT NULL, region TEXT NOT NULL, sequence BIGINT NOT NULL, key TEXT, signed TEXT NOT NULL,
    UNIQUE (tenant, name, author)
);
CREATE TABLE record_patches (region TEXT COLLATE "C", changed BIGINT, patch TEXT NOT NULL, PRIMARY KEY (region, changed));
CREATE TABLE requests (id TEXT COLLATE "C" PRIMARY KEY, tenant TEXT COLLATE "C" NOT NULL, time BIGINT NOT NULL);
CREATE TABLE format (version BIGINT NOT NULL);
