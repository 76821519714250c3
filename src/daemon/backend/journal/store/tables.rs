//! The connection, and the totals that are kept beside it.

use rusqlite::{Connection, Params, Result, Row};

use crate::daemon::task::TaskId;

/// A task's number in this journal, which rises in the order of acceptance.
pub type Seq = i64;

pub struct Store {
    pub(super) db: Connection,
    pub(super) tally: Tally,
    /// Drawn when the journal was made. It starts every task's id.
    pub prefix: String,
}

/// Running totals, which save a scan.
#[derive(Clone, Copy)]
pub(super) struct Tally {
    pub last_turn: i64,
    /// The size of the finished tasks that succeeded, and of the others.
    pub bytes: [i64; 2],
}

impl Store {
    /// Takes over a database that has the tables of the present format.
    pub(super) fn new(db: Connection) -> Result<Self> {
        db.set_prepared_statement_cache_capacity(40);
        let sql = "SELECT max(ifnull(max(turn), 0), ifnull((SELECT max(turn) FROM deliveries), 0)),
            ifnull(sum(size * (ending = 0)), 0), ifnull(sum(size * (ending > 0)), 0) FROM finished";
        let tally = db.query_one(sql, [], |row| {
            Ok(Tally { last_turn: row.get(0)?, bytes: [row.get(1)?, row.get(2)?] })
        })?;
        let prefix = db.query_one("SELECT prefix FROM meta", [], |row| row.get(0))?;
        Ok(Self { db, tally, prefix })
    }

    pub fn id(&self, seq: Seq) -> TaskId {
        TaskId::local(&self.prefix, seq)
    }

    /// The highest number that a task has had.
    pub fn last_seq(&self) -> Result<Seq> {
        let sql = "SELECT max(last_seq, ifnull((SELECT max(seq) FROM live), 0),
            ifnull((SELECT max(seq) FROM finished), 0)) FROM meta";
        self.db.query_one(sql, [], |row| row.get(0))
    }

    /// The turn of the task that ended last.
    pub fn last_turn(&self) -> i64 {
        self.tally.last_turn
    }

    /// The bytes that count against `retain_size`.
    pub fn retained_bytes(&self) -> u64 {
        (self.tally.bytes[0] + self.tally.bytes[1]) as u64
    }

    /// Runs `change` as one synced transaction, or not at all.
    pub fn commit<T>(&mut self, change: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let tally = self.tally;
        let result = self.run("BEGIN", []).and_then(|_| change(self));
        let result = result.and_then(|value| self.run("COMMIT", []).map(|_| value));
        if result.is_err() {
            self.tally = tally;
            // After some errors SQLite has rolled back by itself.
            let _ = self.run("ROLLBACK", []);
        }
        result
    }

    /// Whether there is room for more than a few tasks.
    pub fn probe(&mut self) -> Result<()> {
        self.run("INSERT INTO probe VALUES (randomblob(262144))", [])?;
        self.run("DELETE FROM probe", []).map(drop)
    }

    /// Runs a statement, and says whether it changed a row.
    pub(super) fn run(&self, sql: &str, params: impl Params) -> Result<bool> {
        Ok(self.db.prepare_cached(sql)?.execute(params)? > 0)
    }

    pub(super) fn first<T>(
        &self,
        sql: &str,
        params: impl Params,
        read: impl FnOnce(&Row) -> Result<T>,
    ) -> Result<Option<T>> {
        self.db.prepare_cached(sql)?.query(params)?.next()?.map(read).transpose()
    }
}

/// Visits each row that a query gives.
pub(super) fn each(
    db: &Connection,
    sql: &str,
    visit: impl FnMut(&Row) -> Result<()>,
) -> Result<()> {
    db.prepare(sql)?.query_map([], visit)?.collect()
}
