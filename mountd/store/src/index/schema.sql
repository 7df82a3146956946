-- Format 2. A change here, or to what the blobs hold, needs a new number and a migration.

-- One row for each path that sync knows, recently deleted ones included.
CREATE TABLE IF NOT EXISTS entries (
    id INTEGER PRIMARY KEY,
    dir TEXT NOT NULL,
    name TEXT NOT NULL,
    rev INTEGER NOT NULL,
    -- 0 local, 1 the host, 2 unknown, 3 the remnant of a directory that the host deleted.
    origin INTEGER NOT NULL,
    -- 0 deleted, 1 file, 2 directory, 3 symlink.
    kind INTEGER NOT NULL,
    mode INTEGER NOT NULL,
    size INTEGER NOT NULL,
    mtime_ms INTEGER NOT NULL,
    -- A file's chunk hashes, or a symlink's target.
    data BLOB NOT NULL,
    -- What stat said. The inode and the change time are 0 when they are not known.
    inode INTEGER NOT NULL,
    mtime_ns INTEGER NOT NULL,
    ctime_ns INTEGER NOT NULL,
    has_other_links INTEGER NOT NULL,
    -- Earlier versions that the host may know, 64 bytes each: rev, the next rev and mtime_ms (8
    -- each, little-endian), mode (4), origin (2), kind (2), and the hash of the content.
    history BLOB NOT NULL
) STRICT;
CREATE UNIQUE INDEX IF NOT EXISTS entries_by_path ON entries (dir, name);
CREATE INDEX IF NOT EXISTS entries_by_rev ON entries (rev);
CREATE INDEX IF NOT EXISTS entries_by_inode ON entries (inode) WHERE inode != 0;
CREATE INDEX IF NOT EXISTS entries_with_other_links ON entries (id) WHERE has_other_links;
CREATE INDEX deleted_by_rev ON entries (rev) WHERE kind = 0;

-- Where a chunk can be read, by the first eight bytes of its hash.
CREATE TABLE IF NOT EXISTS chunks (
    prefix INTEGER NOT NULL,
    entry INTEGER NOT NULL,
    position INTEGER NOT NULL,
    PRIMARY KEY (prefix, entry, position)
) STRICT, WITHOUT ROWID;

-- JSON: 'ledger' always; 'intent' while a push is being applied.
CREATE TABLE IF NOT EXISTS state (key TEXT PRIMARY KEY, value BLOB NOT NULL) STRICT;

-- The steps of that push, as JSON arrays, in order.
CREATE TABLE steps (page BLOB NOT NULL) STRICT;

PRAGMA user_version = 2;
