//! Tasks that have ended.

use bytes::Bytes;
use rusqlite::{Result, params};

use super::columns;
use super::tables::{Seq, Store};
use crate::daemon::task::{Ending, Task, TaskState, Timestamp};

/// What a finished task takes on disk beyond its texts and bytes, with its index entry.
const OVERHEAD: usize = 64;

impl Store {
    /// Moves a task that has ended from the live to the finished, and returns its turn.
    pub fn finish(&mut self, seq: Seq, task: &Task, payload: &[u8], output: &[u8]) -> Result<i64> {
        let turn = self.tally.last_turn + 1;
        self.add_finished(seq, turn, task, payload, output)?;
        self.run("DELETE FROM live WHERE seq = ?", [seq]).map(|_| turn)
    }

    pub(super) fn add_finished(
        &mut self,
        seq: Seq,
        turn: i64,
        task: &Task,
        payload: &[u8],
        output: &[u8],
    ) -> Result<()> {
        let Task { pool, accepted_at, attempts, started_at, options, error, stderr, .. } = task;
        let TaskState::Ended { how, at, output_cut } = task.state else {
            unreachable!("only a task that has ended is stored as finished")
        };
        let payload = task.can_be_retried().then_some(payload);
        let bytes = pool.len() + task.size() + output.len() + payload.map_or(0, <[u8]>::len);
        let size = (OVERHEAD + bytes) as i64;
        self.tally.last_turn = self.tally.last_turn.max(turn);
        self.tally.bytes[usize::from(task.can_be_retried())] += size;
        let sql = "INSERT INTO finished (seq, pool, ending, turn, size, accepted, ended, attempts,
            output_cut, started, options, error, stderr, output, payload)
            VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)";
        #[rustfmt::skip]
        let values = params![
            seq, pool, how, turn, size, accepted_at, at, attempts,
            output_cut, started_at, options, error, stderr, output, payload
        ];
        self.run(sql, values).map(drop)
    }

    /// Makes a task live again as `task`, if it is still here as one that ended without success.
    pub fn revive(&mut self, seq: Seq, task: &Task) -> Result<bool> {
        let sql = "SELECT payload FROM finished WHERE seq = ? AND ending > 0";
        let Some(payload) = self.first(sql, [seq], |row| row.get::<_, Vec<u8>>(0))? else {
            return Ok(false);
        };
        self.add_live(seq, task, &payload)?;
        self.forget(seq, None)
    }

    /// Deletes a finished task, unless it ended after `ended_by`.
    pub(super) fn forget(&mut self, seq: Seq, ended_by: Option<Timestamp>) -> Result<bool> {
        let sql =
            "SELECT ending > 0, size, (SELECT turn FROM deliveries WHERE turn = finished.turn)
            FROM finished WHERE seq = ? AND ended <= ifnull(?, ended)";
        let found =
            self.first(sql, (seq, ended_by), |row| <(bool, i64, Option<i64>)>::try_from(row))?;
        let Some((unsuccessful, size, delivery)) = found else { return Ok(false) };
        delivery.map(|turn| self.detach_delivery(turn)).transpose()?;
        self.tally.bytes[usize::from(unsuccessful)] -= size;
        self.run("DELETE FROM finished WHERE seq = ?", [seq])
    }

    pub fn finished(&self, seq: Seq) -> Result<Option<Task>> {
        let sql = "SELECT pool, accepted, attempts, started, options, error, stderr, ending, ended,
            output_cut FROM finished WHERE seq = ?";
        self.first(sql, [seq], |row| {
            let (how, at, output_cut) = (row.get(7)?, row.get(8)?, row.get(9)?);
            columns::task(row, self.id(seq), TaskState::Ended { how, at, output_cut })
        })
    }

    /// A finished task's output; nothing for any other.
    pub fn output(&self, seq: Seq) -> Result<Bytes> {
        let sql = "SELECT output FROM finished WHERE seq = ?";
        Ok(self.first(sql, [seq], |row| row.get::<_, Vec<u8>>(0))?.unwrap_or_default().into())
    }

    /// The turns and numbers of the last tasks to end before turn `before`, latest first.
    pub fn latest(
        &self,
        pool: Option<&str>,
        endings: &[Ending],
        before: i64,
        limit: usize,
    ) -> Result<Vec<(i64, Seq)>> {
        let sql = "SELECT turn, seq FROM finished WHERE pool = ? AND ending = ? AND turn < ?
            ORDER BY turn DESC";
        let mut found = self.gather(sql, pool, endings, before, limit)?;
        found.reverse();
        found.truncate(limit);
        Ok(found)
    }

    /// The turns and numbers of the first tasks to end after turn `after`, earliest first.
    pub fn earliest(
        &self,
        pool: Option<&str>,
        endings: &[Ending],
        after: i64,
        limit: usize,
    ) -> Result<Vec<(i64, Seq)>> {
        let sql = "SELECT turn, seq FROM finished WHERE pool = ? AND ending = ? AND turn > ?
            ORDER BY turn";
        let mut found = self.gather(sql, pool, endings, after, limit)?;
        found.truncate(limit);
        Ok(found)
    }

    /// Up to `limit` entries from each matching run of the index, sorted.
    fn gather(
        &self,
        sql: &str,
        pool: Option<&str>,
        endings: &[Ending],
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
            for ending in endings {
                let rows = statement.query_map((pool, ending, turn), |row| row.try_into())?;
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
        let sql = "SELECT count(*) FROM finished WHERE pool = ? AND ending = ? AND turn <= ?";
        let count = self.first(sql, (pool, Ending::Failed, by), |row| row.get::<_, i64>(0))?;
        Ok(count.unwrap_or(0) as u64)
    }
}
