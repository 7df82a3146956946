-- Format 1. A change here, or to what the blobs hold, needs a new number and a migration.

-- One row for each path that sync knows, deleted ones included.
CREATE TABLE entries (
    id INTEGER PRIMARY KEY,
    dir TEXT NOT NULL,
    name TEXT NOT NULL,
    rev INTEGER NOT NULL,
    -- The session that pushed this version, or 0 for a local change.
    origin INTEGER NOT NULL,
    -- 0 deleted, 1 file, 2 directory, 3 symlink.
    kind INTEGER NOT NULL,
    mode INTEGER NOT NULL,
    size INTEGER NOT NULL,
    mtime_ms INTEGER NOT NULL,
    -- A file's chunk hashes, a symlink's target, or the digest of what was deleted.
    data BLOB NOT NULL,
    inode INTEGER NOT NULL,
    mtime_ns INTEGER NOT NULL,
    ctime_ns INTEGER NOT NULL,
    has_other_links INTEGER NOT NULL,
    -- What the host is known to have had at this path.
    history BLOB NOT NULL
) STRICT;
CREATE UNIQUE INDEX entries_by_path ON entries (dir, name);
CREATE INDEX entries_by_rev ON entries (rev);
CREATE INDEX entries_by_inode ON entries (inode) WHERE inode != 0;
CREATE INDEX entries_with_other_links ON entries (id) WHERE has_other_links;

-- Where a chunk can be read, by the first eight bytes of its hash.
CREATE TABLE chunks (
    prefix INTEGER NOT NULL,
    entry INTEGER NOT NULL,
    position INTEGER NOT NULL,
    PRIMARY KEY (prefix, entry, position)
) STRICT, WITHOUT ROWID;

-- 'ledger' (JSON) always; 'intent' while a push is being applied.
CREATE TABLE state (key TEXT PRIMARY KEY, value BLOB NOT NULL) STRICT;

PRAGMA user_version = 1;
