-- Format 2. Times are milliseconds since the Unix epoch, and an `age` is read from the journal's own
-- clock (clock.rs).
--
-- A row's `checksum` covers the columns before it. A payload or an output has a checksum of its
-- own, so that damage to it leaves the task's story true. It stands last in its row if it is small,
-- and else in `payloads` or `outputs`, where no change of the task's state has to copy it.
--
-- There are no constraints, since SQLite would take a damaged row for a damaged file.

-- Two copies of one row, since every task's id depends on it.
CREATE TABLE meta (
    copy               INTEGER PRIMARY KEY,
    prefix             TEXT,     -- random; starts every task id
    last_seq           INTEGER,  -- no lower than the number of any task that has ended
    last_turn          INTEGER,
    succeeded_bytes    INTEGER,  -- these two count against `retain_size`
    unsuccessful_bytes INTEGER,
    given_up_bytes     INTEGER,
    age                INTEGER,
    wall_offset        INTEGER,
    doubted            INTEGER,
    checksum           INTEGER
);

-- Accepted tasks that have not ended.
CREATE TABLE live (
    seq              INTEGER PRIMARY KEY,
    pool             TEXT,
    accepted         INTEGER,
    attempts         INTEGER,
    started          INTEGER,
    options          TEXT,     -- a JSON object, if it has any
    error            TEXT,
    stderr           TEXT,
    since            INTEGER,
    due              INTEGER,  -- later than `since` for a delay or a backoff
    crashes          INTEGER,  -- times in a row that the daemon died while it ran
    cancelling       INTEGER,
    payload_size     INTEGER,
    payload_checksum INTEGER,
    checksum         INTEGER,
    payload          BLOB
);

-- Tasks that have ended. One that succeeded has its payload only under `keep_payload`.
CREATE TABLE finished (
    seq              INTEGER PRIMARY KEY,
    pool             TEXT,
    accepted         INTEGER,
    attempts         INTEGER,
    started          INTEGER,
    options          TEXT,
    error            TEXT,
    stderr           TEXT,
    ending           INTEGER,  -- succeeded 0, failed 1, cancelled 2, dropped 3, expired 4
    turn             INTEGER,  -- rises in the order of ending, whatever the clock does
    ended            INTEGER,
    age              INTEGER,
    output_cut       INTEGER,
    output_end       TEXT,     -- JSON: the last that a command printed, if its output was cut
    output_size      INTEGER,
    output_checksum  INTEGER,
    payload_size     INTEGER,
    payload_checksum INTEGER,
    checksum         INTEGER,
    output           BLOB,
    payload          BLOB
);
CREATE INDEX finished_in_turn ON finished (pool, ending, turn);

-- An index of the finished tasks by label, key, caller and `unique` name. It has no
-- checksums, since a task that it leads to is checked against its own row.
CREATE TABLE terms (
    pool   TEXT,
    term   TEXT,  -- "l:LABEL", "k:KEY", "c:CALLER" or "u:CALLER/NAME"
    ending INTEGER,
    turn   INTEGER,
    seq    INTEGER,
    PRIMARY KEY (pool, term, ending, turn)
) WITHOUT ROWID;

CREATE TABLE payloads (seq INTEGER PRIMARY KEY, bytes BLOB);

-- A finished task and its delivery share one, which goes with the last of them.
CREATE TABLE outputs (turn INTEGER PRIMARY KEY, bytes BLOB);

-- Idempotency keys, oldest first. They outlive tasks that retention deletes early.
CREATE TABLE keys (
    n        INTEGER PRIMARY KEY,
    key      BLOB UNIQUE,  -- SHA-256 of the pool and the key, in part overwritten (task/idempotency.rs)
    digest   BLOB,         -- SHA-256 of the payload
    seq      INTEGER,
    age      INTEGER,
    checksum INTEGER
);

-- Outcomes that wait for their callback, and those that were given up.
CREATE TABLE deliveries (
    turn            INTEGER PRIMARY KEY,
    pool            TEXT,
    callback        TEXT,
    attempts        INTEGER,
    size            INTEGER,
    since           INTEGER,
    due             INTEGER,
    seq             INTEGER,
    first_try       INTEGER,
    given_up        INTEGER,
    error           TEXT,  -- why it was given up
    task            TEXT,  -- as JSON
    output_size     INTEGER,
    output_checksum INTEGER,
    checksum        INTEGER,
    output          BLOB
);
CREATE INDEX given_up_in_turn ON deliveries (pool, turn) WHERE given_up NOT NULL;
CREATE INDEX given_up_by_age ON deliveries (given_up) WHERE given_up NOT NULL;

-- Written and deleted again, to learn whether the disk takes writes.
CREATE TABLE probe (filler BLOB);
