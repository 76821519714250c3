//! Tasks that have ended, and their retention.

use std::time::Duration;

use bytes::Bytes;
use rusqlite::{Connection, params};

use super::{Delivery, Result, Row, Seq, Store, millis};
use crate::daemon::wire::{State, Task, Timestamp};

/// The final states, in the order of their numbers in the journal.
const STATES: [State; 5] =
    [State::Succeeded, State::Failed, State::Cancelled, State::Dropped, State::Expired];
/// What a finished task takes on disk beyond its texts and bytes, with its index entry.
const OVERHEAD: usize = 64;

/// How a task ended.
pub struct End {
    pub seq: Seq,
    pub state: State,
    pub attempts: u32,
    /// When the last attempt started.
    pub started: Option<i64>,
    pub ended: i64,
    pub error: Option<String>,
    pub stderr: Option<String>,
    pub output: Bytes,
    pub output_cut: bool,
}

impl End {
    /// The end of a task that was not running.
    pub fn new(seq: Seq, state: State, error: Option<String>) -> Self {
        let (output, ended) = (Bytes::new(), super::now());
        let (started, stderr) = (None, None);
        Self { seq, state, attempts: 0, started, ended, error, stderr, output, output_cut: false }
    }

    /// The bytes of its output and texts.
    pub fn size(&self) -> usize {
        self.output.len() + lengths([&self.error, &self.stderr])
    }

    /// The task as it stands after this end.
    pub fn close(&self, task: Task) -> Task {
        Task {
            state: self.state,
            attempts: self.attempts,
            error: self.error.clone(),
            stderr: self.stderr.clone(),
            output_cut: self.output_cut,
            due_at: None,
            started_at: self.started.map(Timestamp::from_millis),
            ended_at: Some(Timestamp::from_millis(self.ended)),
            ..task
        }
    }
}

/// How long finished tasks are kept, and in how many bytes.
#[derive(Clone, Copy)]
pub struct Retention {
    pub age: Duration,
    pub bytes: u64,
}

/// Running totals, which save a scan.
#[derive(Clone, Copy)]
pub(super) struct Tally {
    last_turn: i64,
    /// The size of the tasks that succeeded, and of the others.
    bytes: [i64; 2],
}

impl Tally {
    pub(super) fn count(db: &Connection) -> Result<Self> {
        let sql = "SELECT max(ifnull(max(turn), 0), ifnull((SELECT max(turn) FROM callbacks), 0)),
            ifnull(sum(size * (state = 0)), 0), ifnull(sum(size * (state > 0)), 0) FROM finished";
        db.query_one(sql, [], |row| {
            Ok(Self { last_turn: row.get(0)?, bytes: [row.get(1)?, row.get(2)?] })
        })
    }

    pub(super) fn total(&self) -> u64 {
        (self.bytes[0] + self.bytes[1]) as u64
    }
}

impl Store {
    /// Moves a live task to the finished. `row` saves a read. A task that was not running gets the
    /// record of its earlier attempts written into `end`. Returns the callback now due, if any.
    pub fn end(
        &mut self,
        pool: &str,
        row: Option<&Row>,
        end: &mut End,
    ) -> Result<Option<Delivery>> {
        let read;
        let row = match row {
            Some(row) => row,
            None => {
                let sql = "SELECT attempts, started, stderr FROM live WHERE seq = ?";
                let tried = self.first(sql, [end.seq], |row| row.try_into())?;
                let Some(found) = self.row(end.seq)?.zip(tried) else { return Ok(None) };
                (read, (end.attempts, end.started, end.stderr)) = found;
                &read
            }
        };
        let Row { seq, accepted, class, key, callback, .. } = row;
        let End { attempts, started, ended, error, stderr, output_cut, .. } = &*end;
        let state = number(end.state);
        let (content_type, traceparent, payload) = match end.state {
            State::Succeeded => (&None, &None, None),
            _ => (&row.content_type, &row.traceparent, Some(&row.payload[..])),
        };
        let texts = 2 * pool.len() + lengths([class, key, callback, content_type, traceparent]);
        let size = (OVERHEAD + texts + end.size() + payload.map_or(0, <[u8]>::len)) as i64;
        self.tally.last_turn += 1;
        self.tally.bytes[usize::from(state > 0)] += size;
        let (turn, output) = (self.tally.last_turn, &end.output[..]);
        let sql = "INSERT INTO finished VALUES (?,?,?,?,?,?,?,?,?,?,?,?,?,?,?,?,?,?,?)";
        #[rustfmt::skip]
        self.run(sql, params![
            seq, pool, state, turn, size, accepted, started, ended, attempts, output_cut, class,
            key, callback, content_type, traceparent, error, stderr, output, payload
        ])?;
        self.run("DELETE FROM live WHERE seq = ?", [seq])?;
        let deliver = |name: &String| {
            let task = end.close(row.task(self.ids.of(*seq), pool));
            self.add_delivery(turn, name, task, end)
        };
        callback.as_ref().map(deliver).transpose()
    }

    /// Makes a task that ended without success live again, if it is still here.
    pub fn revive(&mut self, seq: Seq, now: i64) -> Result<bool> {
        let sql = "INSERT INTO live (seq, pool, accepted, since, delay, class, key, callback,
                content_type, traceparent, payload)
            SELECT seq, pool, accepted, ?, 0, class, key, callback, content_type, traceparent,
                payload FROM finished WHERE seq = ? AND state > 0";
        Ok(self.run(sql, [now, seq])? && self.forget(seq, i64::MAX)?)
    }

    pub fn finished(&self, seq: Seq) -> Result<Option<Task>> {
        let sql = "SELECT pool, accepted, state, started, ended, attempts, output_cut, class, key,
            callback, error, stderr FROM finished WHERE seq = ?";
        self.first(sql, [seq], |row| {
            let state: u8 = row.get(2)?;
            let unknown = rusqlite::Error::IntegralValueOutOfRange(2, state.into());
            Ok(Task {
                state: *STATES.get(usize::from(state)).ok_or(unknown)?,
                started_at: row.get::<_, Option<i64>>(3)?.map(Timestamp::from_millis),
                ended_at: Some(Timestamp::from_millis(row.get(4)?)),
                attempts: row.get(5)?,
                output_cut: row.get(6)?,
                class: row.get(7)?,
                key: row.get(8)?,
                callback: row.get(9)?,
                error: row.get(10)?,
                stderr: row.get(11)?,
                ..Task::queued(self.ids.of(seq), row.get(0)?, Timestamp::from_millis(row.get(1)?))
            })
        })
    }

    /// A finished task's output; nothing for any other.
    pub fn output(&self, seq: Seq) -> Result<Bytes> {
        let sql = "SELECT output FROM finished WHERE seq = ?";
        Ok(self.first(sql, [seq], |row| row.get::<_, Vec<u8>>(0))?.unwrap_or_default().into())
    }

    /// The turn of the task that ended last.
    pub fn last_turn(&self) -> i64 {
        self.tally.last_turn
    }

    /// The turns and numbers of the last tasks to end before turn `before`, latest first.
    pub fn latest(
        &self,
        pool: Option<&str>,
        state: Option<State>,
        before: i64,
        limit: usize,
    ) -> Result<Vec<(i64, Seq)>> {
        let sql = "SELECT turn, seq FROM finished WHERE pool = ? AND state = ? AND turn < ?
            ORDER BY turn DESC";
        let states = state.as_ref().map_or(&STATES[..], std::slice::from_ref);
        let mut found = self.gather(sql, pool, states, before, limit)?;
        found.reverse();
        found.truncate(limit);
        Ok(found)
    }

    /// The turns and numbers of the first tasks to end after turn `after`, earliest first.
    pub fn earliest(
        &self,
        pool: Option<&str>,
        states: &[State],
        after: i64,
        limit: usize,
    ) -> Result<Vec<(i64, Seq)>> {
        let sql = "SELECT turn, seq FROM finished WHERE pool = ? AND state = ? AND turn > ?
            ORDER BY turn";
        let mut found = self.gather(sql, pool, states, after, limit)?;
        found.truncate(limit);
        Ok(found)
    }

    /// Up to `limit` entries from each matching run of the index, sorted.
    fn gather(
        &self,
        sql: &str,
        pool: Option<&str>,
        states: &[State],
        turn: i64,
        limit: usize,
    ) -> Result<Vec<(i64, Seq)>> {
        let mut pools = Vec::from_iter(pool.map(String::from));
        if pool.is_none() {
            let next = "SELECT pool FROM finished WHERE pool > ? ORDER BY pool LIMIT 1";
            while let Some(pool) =
                self.first(next, [pools.last().map_or("", |last| last)], |row| row.get(0))?
            {
                pools.push(pool);
            }
        }
        let mut statement = self.db.prepare_cached(sql)?;
        let mut found = Vec::new();
        for pool in &pools {
            for &state in states {
                let rows =
                    statement.query_map((pool, number(state), turn), |row| row.try_into())?;
                for row in rows.take(limit) {
                    found.push(row?);
                }
            }
        }
        found.sort_unstable();
        Ok(found)
    }

    /// How many of a pool's tasks had failed by a turn.
    pub fn count_failed(&self, pool: &str, by: i64) -> Result<u64> {
        let sql = "SELECT count(*) FROM finished WHERE pool = ? AND state = ? AND turn <= ?";
        let count =
            self.first(sql, (pool, number(State::Failed), by), |row| row.get::<_, i64>(0))?;
        Ok(count.unwrap_or(0) as u64)
    }

    /// Deletes about `most` of what is past `retention`, and says whether more may be.
    pub(super) fn prune(&mut self, retention: Retention, now: i64, most: usize) -> Result<bool> {
        // Going a little under the size makes room for many more ends at the cost of one commit.
        let over = self.tally.total() > retention.bytes;
        let target = if over { retention.bytes - retention.bytes / 32 } else { u64::MAX };
        let (mut more, mut highest) = (self.prune_keys(retention.age, now, most)?, 0);
        for (kind, states) in [&STATES[..1], &STATES[1..]].into_iter().enumerate() {
            // Most calls delete nothing, so the first look is a short one.
            for limit in [1, most] {
                let mut deleted = 0;
                for (_, seq) in self.earliest(None, states, 0, limit)? {
                    // Each kind may keep half, so a flood of successes cannot push out the failures.
                    let crowded =
                        self.tally.total() > target && self.tally.bytes[kind] as u64 > target / 2;
                    let ended_by = if crowded { i64::MAX } else { now - millis(retention.age) };
                    if !self.forget(seq, ended_by)? {
                        break;
                    }
                    (deleted, highest) = (deleted + 1, highest.max(seq));
                }
                more |= deleted == most;
                if deleted < limit {
                    break;
                }
            }
        }
        self.run("UPDATE meta SET last_seq = ?1 WHERE last_seq < ?1", [highest])?;
        Ok(more)
    }

    /// Deletes a finished task, if it had ended by the given time.
    fn forget(&mut self, seq: Seq, ended_by: i64) -> Result<bool> {
        let sql = "SELECT state > 0, size FROM finished WHERE seq = ? AND ended <= ?";
        let found = self.first(sql, [seq, ended_by], |row| <(bool, i64)>::try_from(row))?;
        let Some((unsuccessful, size)) = found else { return Ok(false) };
        self.tally.bytes[usize::from(unsuccessful)] -= size;
        self.run("DELETE FROM finished WHERE seq = ?", [seq])
    }
}

/// A state's number in the journal, or one that matches no row if the state is not final.
fn number(state: State) -> u8 {
    STATES.iter().take_while(|other| **other != state).count() as u8
}

fn lengths<const N: usize>(texts: [&Option<String>; N]) -> usize {
    texts.into_iter().flatten().map(String::len).sum()
}
