//! The connection, and the totals that are kept beside it.

use std::cell::Cell;
use std::collections::VecDeque;
use std::time::{Duration, Instant};

use rusqlite::types::ValueRef;
use rusqlite::{Connection, Params, Result, Row};

use super::clock::Clock;
use super::columns::int;
use super::rows::{self, META, Stored, Table};
use crate::daemon::task::{TaskId, Timestamp};

/// A task's number in this journal, which rises in the order of acceptance.
pub type Seq = i64;

/// The size of SQLite's pages, each of which a commit writes whole.
pub const PAGE: usize = 4096;
/// What a task takes on disk beyond its texts and bytes, with its index entry.
pub const OVERHEAD: usize = 80;
/// How often the clock is saved while nothing else is.
const SAVE_CLOCK: Duration = Duration::from_secs(600);

pub struct Store {
    pub db: Connection,
    /// Drawn when the journal was made. It starts every task's id.
    pub prefix: String,
    pub(super) tally: Tally,
    pub(super) clock: Clock,
    /// The instant up to which the clock has been advanced, and its age when it was last saved.
    clock_read: (Instant, i64),
    /// About the bytes that the transaction under way has written.
    written: Cell<usize>,
    /// Tasks that have ended in that transaction, and whose live rows are yet to be deleted.
    pub(super) ended: Vec<Seq>,
    /// The next to be deleted of the tasks that succeeded, and of the others.
    pub(super) oldest: [Oldest; 2],
    /// The number of the newest idempotency key, once it has been looked up.
    pub(super) last_key: Option<i64>,
    corruption: Cell<bool>,
    /// Whether a backup is reading the journal's own file, which has not changed since it began.
    pub is_frozen: Cell<bool>,
}

/// Running totals, which save a scan.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Tally {
    pub last_seq: Seq,
    pub last_turn: i64,
    /// The size of the finished tasks that succeeded, and of the others.
    pub bytes: [i64; 2],
    pub given_up_bytes: i64,
}

#[derive(Default)]
pub(super) struct Oldest {
    /// Turns and numbers. Some of these tasks may have been retried since.
    pub queue: VecDeque<(i64, Seq)>,
    /// The last turn that has been in the queue.
    pub up_to: i64,
}

impl Store {
    /// Makes the tables in an empty database.
    pub fn create(db: Connection, header: &str) -> Result<Self> {
        let prefix = std::iter::repeat_with(|| fastrand::digit(36)).take(8).collect();
        let mut store = Self::of(db, (prefix, Tally::default(), Clock::new(Timestamp::now())));
        store.commit(|store| {
            store.db.execute_batch(include_str!("schema.sql"))?;
            store.db.execute_batch(header)?;
            store.save_meta()
        })?;
        Ok(store)
    }

    /// Takes over a database that has the tables of the present format.
    pub fn new(db: Connection) -> Result<Self> {
        let read = |row: &Row| {
            let tally = Tally {
                last_seq: row.get(2)?,
                last_turn: row.get(3)?,
                bytes: [row.get(4)?, row.get(5)?],
                given_up_bytes: row.get(6)?,
            };
            let clock = Clock { age: row.get(7)?, wall_offset: row.get(8)?, doubted: row.get(9)? };
            Ok((row.get(1)?, tally, clock))
        };
        let copy =
            |n: i64| db.query_row(&META.select, [n], |row| META.read(row, read)).ok()?.sound();
        let meta = copy(1).or_else(|| copy(2));
        let meta = meta.ok_or_else(|| rows::corruption("its table `meta` cannot be read"))?;
        Ok(Self::of(db, meta))
    }

    fn of(db: Connection, (prefix, tally, clock): (String, Tally, Clock)) -> Self {
        db.set_prepared_statement_cache_capacity(64);
        let (written, ended, oldest, last_key, corruption, is_frozen) = Default::default();
        let clock_read = (Instant::now(), clock.age);
        Self {
            db,
            prefix,
            tally,
            clock,
            clock_read,
            written,
            ended,
            oldest,
            last_key,
            corruption,
            is_frozen,
        }
    }

    /// Writes the totals and the clock. A commit that changes the totals does so by itself.
    pub fn save_meta(&mut self) -> Result<()> {
        let Tally { last_seq, last_turn, bytes, given_up_bytes } = self.tally;
        let Clock { age, wall_offset, doubted } = self.clock;
        let totals = [last_seq, last_turn, bytes[0], bytes[1], given_up_bytes].map(int);
        let clock = [age, wall_offset, doubted].map(int);
        self.clock_read.1 = age;
        [1, 2].into_iter().try_for_each(|copy| {
            self.put(&META, &[&[int(copy), self.prefix.as_str().into()], &totals, &clock], &[])
        })
    }

    /// Saves the totals as if many more tasks had come. A journal that is restored from this state
    /// then gives out no id that this one has given out since.
    pub fn save_with_gap_in_numbers(&mut self) -> Result<()> {
        let beyond = self.last_seq()? + (1 << 32);
        let own = std::mem::replace(&mut self.tally.last_seq, beyond);
        let saved = self.commit(Self::save_meta);
        self.tally.last_seq = own;
        saved
    }

    pub fn id(&self, seq: Seq) -> TaskId {
        TaskId::local(&self.prefix, seq)
    }

    /// The highest number that a task has had.
    pub fn last_seq(&self) -> Result<Seq> {
        Ok(self.number("SELECT max(seq) FROM live")?.max(self.tally.last_seq))
    }

    /// The turn of the task that ended last.
    pub fn last_turn(&self) -> i64 {
        self.tally.last_turn
    }

    /// The bytes that count against `retain_size`.
    pub fn retained_bytes(&self) -> u64 {
        (self.tally.bytes[0] + self.tally.bytes[1]).max(0) as u64
    }

    /// Runs `change` as one synced transaction, or not at all.
    pub fn commit<T>(&mut self, change: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let (tally, ran) = (self.tally, self.clock_read.0.elapsed().as_millis() as u64);
        self.clock_read.0 += Duration::from_millis(ran);
        self.clock.advance(ran as i64, Timestamp::now());
        self.written.set(0);
        let result = self.run("BEGIN", []).and_then(|_| {
            let value = change(self)?;
            self.delete_ended()?;
            let is_unsaved =
                self.clock.doubted > 0 && self.clock_read.1 < self.clock.before(SAVE_CLOCK);
            if self.tally != tally || is_unsaved {
                self.save_meta()?;
            }
            self.run("COMMIT", []).map(|_| value)
        });
        if result.is_err() {
            self.tally = tally;
            (self.ended, self.oldest, self.last_key) = Default::default();
            // After some errors SQLite has rolled back by itself.
            let _ = self.run("ROLLBACK", []);
        }
        self.note(result)
    }

    /// Tasks mostly end in runs of consecutive numbers, and one statement deletes a run.
    pub(super) fn delete_ended(&mut self) -> Result<()> {
        self.ended.sort_unstable();
        for run in self.ended.chunk_by(|a, b| a + 1 == *b) {
            self.run("DELETE FROM live WHERE seq BETWEEN ? AND ?", [run[0], run[run.len() - 1]])?;
        }
        self.ended.clear();
        Ok(())
    }

    /// About the bytes that the last transaction, or the one under way, has written.
    pub fn written(&self) -> usize {
        self.written.get()
    }

    pub(super) fn count_written(&self, bytes: usize) {
        self.written.set(self.written.get() + bytes);
    }

    /// Remembers it if a result shows that the file's structure is damaged.
    pub fn note<T>(&self, result: Result<T>) -> Result<T> {
        result.inspect_err(|error| {
            self.corruption.set(self.is_corrupt() || rows::is_corruption(error))
        })
    }

    pub fn is_corrupt(&self) -> bool {
        self.corruption.get()
    }

    /// Writes that many bytes, and deletes them again.
    pub fn probe(&mut self, bytes: usize) -> Result<()> {
        self.commit(|store| store.run("INSERT INTO probe VALUES (randomblob(?))", [bytes as i64]))?;
        self.commit(|store| store.run("DELETE FROM probe", [])).map(drop)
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

    /// The number that a query gives, or 0 if it gives none.
    pub fn number(&self, sql: &str) -> Result<i64> {
        Ok(self.first(sql, [], |row| row.get::<_, Option<i64>>(0))?.flatten().unwrap_or(0))
    }

    pub(super) fn put(
        &self,
        table: &Table,
        checked: &[&[ValueRef]],
        bodies: &[ValueRef],
    ) -> Result<()> {
        table.put(&self.db, checked, bodies).map(|bytes| self.count_written(OVERHEAD + bytes))
    }

    pub(super) fn get<T>(
        &self,
        table: &Table,
        key: i64,
        read: impl FnOnce(&Row) -> Result<T>,
    ) -> Result<Stored<T>> {
        let found = self.first(&table.select, [key], |row| table.read(row, read))?;
        Ok(found.unwrap_or(Stored::Missing))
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
