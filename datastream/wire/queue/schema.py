"""The tables of a queue's database. A start compares their SQL with the file's, so any change is a new version."""

from datastream.sample.versions import StoredFormat

DATABASE = "state.sqlite"
QUEUE_STATE = StoredFormat(newest=3)
"""The database's `user_version`. Versions 1 and 2 were journals."""

SCHEMA = """\
-- The state of a queue's folder. A `record` is 16 hex digits, the XXH3-64 of what follows, and then JSON.
-- The other columns are only for finding records. A `lane` is an adapter's tenant as JSON, or null as JSON.

-- The folder's counts, and the channels, image processor and origin of its samples.
CREATE TABLE facts (name TEXT PRIMARY KEY, record TEXT NOT NULL) WITHOUT ROWID;

-- One queue for each adapter: its run and its counts.
CREATE TABLE lanes (lane TEXT PRIMARY KEY, record TEXT NOT NULL) WITHOUT ROWID;

-- A hash of each put's key, and one of its samples and options.
CREATE TABLE keys (key TEXT PRIMARY KEY, content TEXT NOT NULL) WITHOUT ROWID;

-- The files in puts/. Each is needed by no group, and no open group, outside its two ranges of numbers.
CREATE TABLE files (
    number INTEGER PRIMARY KEY,
    first_group INTEGER,
    last_group INTEGER,
    first_open INTEGER,
    last_open INTEGER,
    record TEXT NOT NULL
);
CREATE INDEX files_by_last_group ON files (last_group);

-- Groups that lack rollouts or scores. One that is complete, or has timed out, moves to `groups`.
CREATE TABLE open_groups (
    number INTEGER PRIMARY KEY,
    lane TEXT NOT NULL,
    address TEXT UNIQUE,
    opened_at REAL NOT NULL,
    record TEXT NOT NULL
);

-- The score of each rollout that was ever pending, by a hash of its tenant and its id.
CREATE TABLE scores (rollout TEXT PRIMARY KEY, record TEXT NOT NULL) WITHOUT ROWID;

-- `step` is the serial of the step that took the group, or that reported its rewards.
CREATE TABLE groups (
    number INTEGER PRIMARY KEY,
    lane TEXT NOT NULL,
    source TEXT NOT NULL,
    fate TEXT NOT NULL,
    step INTEGER,
    record TEXT NOT NULL
);
CREATE INDEX waiting_groups ON groups (lane, source, number) WHERE fate = 'waiting';
CREATE INDEX unlogged_groups ON groups (lane) WHERE step IS NULL AND (fate = 'evaluation' OR fate = 'passed_over');

-- `advantages` are those that a trainer reported: an Arrow IPC stream with a row for each sample.
CREATE TABLE steps (
    serial INTEGER PRIMARY KEY,
    lane TEXT NOT NULL,
    number INTEGER NOT NULL,
    id TEXT NOT NULL,
    is_held INTEGER NOT NULL,
    record TEXT NOT NULL,
    advantages BLOB
);
CREATE UNIQUE INDEX held_steps ON steps (lane, number) WHERE is_held = 1;

-- Where groups are in the dataset.
CREATE TABLE copies (first_group INTEGER PRIMARY KEY, record TEXT NOT NULL);
"""
