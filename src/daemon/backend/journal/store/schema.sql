-- Format 2. Times are milliseconds since the Unix epoch. Large columns come last, so that reading
-- the others leaves their overflow pages alone.

CREATE TABLE meta (
    prefix   TEXT NOT NULL,     -- random; starts every task id
    last_seq INTEGER NOT NULL   -- no lower than any number that retention has deleted
) STRICT;

-- Accepted tasks that have not ended.
CREATE TABLE live (
    seq        INTEGER PRIMARY KEY,
    pool       TEXT NOT NULL,
    accepted   INTEGER NOT NULL,
    since      INTEGER NOT NULL,
    due        INTEGER NOT NULL,  -- later than `since` for a delay or a backoff
    attempts   INTEGER NOT NULL,
    crashes    INTEGER NOT NULL,  -- times in a row that the daemon died while it ran
    cancelling INTEGER NOT NULL,
    started    INTEGER,
    options    TEXT,              -- a JSON object, if it has any
    error      TEXT,
    stderr     TEXT,
    payload    BLOB NOT NULL
) STRICT;

-- Tasks that have ended. One that succeeded keeps no payload.
CREATE TABLE finished (
    seq        INTEGER PRIMARY KEY,
    pool       TEXT NOT NULL,
    ending     INTEGER NOT NULL,  -- succeeded 0, failed 1, cancelled 2, dropped 3, expired 4
    turn       INTEGER NOT NULL,  -- rises in the order of ending, whatever the clock does
    size       INTEGER NOT NULL,  -- the bytes that count against `retain_size`
    accepted   INTEGER NOT NULL,
    ended      INTEGER NOT NULL,
    attempts   INTEGER NOT NULL,
    output_cut INTEGER NOT NULL,
    started    INTEGER,
    options    TEXT,
    error      TEXT,
    stderr     TEXT,
    output     BLOB NOT NULL,
    payload    BLOB
) STRICT;
CREATE INDEX finished_in_turn ON finished (pool, ending, turn);

-- Idempotency keys, oldest first. They outlive tasks that retention deletes early.
CREATE TABLE keys (
    n      INTEGER PRIMARY KEY,
    key    BLOB NOT NULL UNIQUE,  -- SHA-256 of the pool and the key
    digest BLOB NOT NULL,         -- SHA-256 of the payload
    seq    INTEGER NOT NULL,
    at     INTEGER NOT NULL
) STRICT;

-- Outcomes that wait for their callback, and those that were given up.
CREATE TABLE deliveries (
    turn      INTEGER PRIMARY KEY,
    seq       INTEGER NOT NULL,
    pool      TEXT NOT NULL,
    callback  TEXT NOT NULL,
    attempts  INTEGER NOT NULL,
    size      INTEGER NOT NULL,
    first_try INTEGER NOT NULL,
    since     INTEGER NOT NULL,
    due       INTEGER NOT NULL,
    given_up  INTEGER,
    error     TEXT,               -- why it was given up
    task      TEXT NOT NULL,      -- as JSON
    output    BLOB                -- null for as long as `finished` has it
) STRICT;
CREATE INDEX given_up_in_turn ON deliveries (pool, turn) WHERE given_up NOT NULL;
CREATE INDEX given_up_by_age ON deliveries (given_up) WHERE given_up NOT NULL;

-- Written and deleted again, to learn whether a full disk has room.
CREATE TABLE probe (filler BLOB) STRICT;
