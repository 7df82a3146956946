-- Format 1. A change here, or to the packs, needs a new number and a migration.

-- The id that the next snapshot gets. Until then it stands for the workspace as it was last seen.
CREATE TABLE draft (id INTEGER NOT NULL, has_lost_chunks INTEGER NOT NULL) STRICT;
INSERT INTO draft VALUES (1, 0);

CREATE TABLE snapshots (
    id INTEGER PRIMARY KEY,
    name TEXT UNIQUE,
    taken_ms INTEGER NOT NULL,
    -- 0 a request, 1 a job's start, 2 a job's end, 3 before a restore.
    occasion INTEGER NOT NULL,
    job TEXT,
    -- MOUNT_IGNORE's patterns then, as a JSON array.
    ignored TEXT NOT NULL
) STRICT;

-- What a path holds in the snapshots from `first` to just before `until`.
CREATE TABLE versions (
    id INTEGER PRIMARY KEY,
    path TEXT NOT NULL,
    first INTEGER NOT NULL,
    -- 2^62 while the draft has it.
    until INTEGER NOT NULL,
    -- These four are as in the index.
    kind INTEGER NOT NULL,
    mode INTEGER NOT NULL,
    size INTEGER NOT NULL,
    data BLOB NOT NULL,
    mtime_ns INTEGER NOT NULL,
    -- 0 seen, 1 counted among its chunks' users, 2 with all of them stored.
    stage INTEGER NOT NULL
) STRICT;
CREATE UNIQUE INDEX versions_by_path ON versions (path, until);
CREATE INDEX versions_by_first ON versions (first);
CREATE INDEX versions_by_until ON versions (until) WHERE until < 1 << 62;
CREATE INDEX unstored_versions ON versions (id) WHERE stage < 2;

-- Paths that were there and were not captured, nor anything below them.
CREATE TABLE omissions (
    path TEXT NOT NULL,
    first INTEGER NOT NULL,
    until INTEGER NOT NULL,
    is_cache INTEGER NOT NULL
) STRICT;
CREATE INDEX omissions_by_until ON omissions (until);

-- Files named ID.pack, which hold chunks one after another.
CREATE TABLE packs (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    length INTEGER NOT NULL DEFAULT 0,
    -- How much of it is known to have reached the disk.
    flushed INTEGER NOT NULL DEFAULT 0,
    live INTEGER NOT NULL DEFAULT 0
) STRICT;

CREATE TABLE chunks (
    id INTEGER PRIMARY KEY,
    hash BLOB NOT NULL UNIQUE,
    size INTEGER NOT NULL,
    users INTEGER NOT NULL,
    -- 0 while it is not stored.
    pack INTEGER NOT NULL DEFAULT 0,
    start INTEGER NOT NULL DEFAULT 0
) STRICT;
CREATE INDEX chunks_by_pack ON chunks (pack);
CREATE TRIGGER chunk_moved AFTER UPDATE OF pack ON chunks BEGIN
    UPDATE packs SET live = live - old.size WHERE id = old.pack;
    UPDATE packs SET live = live + new.size WHERE id = new.pack;
END;
CREATE TRIGGER chunk_dropped AFTER DELETE ON chunks BEGIN
    UPDATE packs SET live = live - old.size WHERE id = old.pack;
END;

-- The runs of undoable jobs, by the snapshots at their start and end.
CREATE TABLE runs (
    before INTEGER PRIMARY KEY,
    after INTEGER,
    job TEXT NOT NULL,
    token INTEGER NOT NULL,
    is_running INTEGER NOT NULL
) STRICT;
CREATE INDEX runs_by_job ON runs (job);
CREATE INDEX running ON runs (before) WHERE is_running;

-- Who else may have written during a run.
CREATE TABLE overlaps (run INTEGER NOT NULL, who TEXT NOT NULL, PRIMARY KEY (run, who))
    STRICT, WITHOUT ROWID;

PRAGMA user_version = 1;
