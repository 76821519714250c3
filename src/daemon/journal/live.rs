//! Accepted tasks that have not ended.

use std::time::Duration;

use bytes::Bytes;
use rusqlite::params;

use super::{Result, Seq, Store, millis};
use crate::daemon::wire::{State, Task, Timestamp};

/// What was submitted.
#[derive(Default)]
pub struct Row {
    pub seq: Seq,
    pub accepted: i64,
    /// Times in a row that the daemon died while this task ran.
    pub crashes: u32,
    pub class: Option<String>,
    pub key: Option<String>,
    pub callback: Option<String>,
    pub content_type: Option<String>,
    pub traceparent: Option<String>,
    pub payload: Bytes,
}

impl Row {
    /// About the bytes that it takes in memory.
    pub fn size(&self) -> usize {
        let texts = [&self.class, &self.key, &self.callback, &self.content_type, &self.traceparent];
        let texts: usize = texts.into_iter().flatten().map(String::len).sum();
        size_of::<Self>() + 64 + texts + self.payload.len()
    }

    /// The task as it stands when just accepted.
    pub fn task(&self, id: String, pool: &str) -> Task {
        Task {
            class: self.class.clone(),
            key: self.key.clone(),
            callback: self.callback.clone(),
            ..Task::queued(id, pool.into(), Timestamp::from_millis(self.accepted))
        }
    }
}

/// A delay or backoff, in a form that survives a restart.
#[derive(Debug, Clone, Copy)]
pub struct Wait {
    pub(super) since: i64,
    pub(super) delay: i64,
}

impl Wait {
    pub fn new(since: i64, delay: Duration) -> Self {
        Self { since, delay: millis(delay.saturating_add(Duration::from_nanos(999_999))) }
    }

    pub fn due(self) -> Option<Timestamp> {
        (self.delay > 0).then(|| Timestamp::from_millis(self.since + self.delay))
    }

    /// What is left of it: never more than the whole, even if the clock has stepped back.
    pub fn left(self, now: i64) -> Duration {
        Duration::from_millis((self.since + self.delay - now).min(self.delay).max(0) as u64)
    }

    /// How long ago it ran out.
    pub fn overdue(self, now: i64) -> Duration {
        Duration::from_millis((now - self.since - self.delay).max(0) as u64)
    }
}

/// What the scheduler needs to take a task back.
pub struct Unfinished<'a> {
    pub seq: Seq,
    pub pool: &'a str,
    pub class: Option<&'a str>,
    pub key: Option<&'a str>,
    pub wait: Wait,
    pub attempts: u32,
    pub cancelling: bool,
}

impl Store {
    pub fn accept(&self, pool: &str, row: &Row, wait: Wait) -> Result<()> {
        let Row { seq, accepted, class, key, callback, content_type, traceparent, .. } = row;
        let (Wait { since, delay }, payload) = (wait, &row.payload[..]);
        let sql = "INSERT INTO live (seq, pool, accepted, since, delay, class, key, callback,
            content_type, traceparent, payload) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)";
        #[rustfmt::skip]
        let values = params![
            seq, pool, accepted, since, delay, class, key, callback, content_type, traceparent,
            payload
        ];
        self.run(sql, values).map(drop)
    }

    /// Records a failed attempt that another will follow.
    pub fn back_off(&self, tried: &super::End, wait: Wait) -> Result<()> {
        let super::End { seq, attempts, started, error, stderr, .. } = tried;
        let sql = "UPDATE live SET attempts = ?, started = ?, error = ?, stderr = ?, since = ?,
            delay = ?, crashes = 0 WHERE seq = ?";
        self.run(sql, (attempts, started, error, stderr, wait.since, wait.delay, seq)).map(drop)
    }

    /// Marks a task so that it does not run again after a restart. Returns its pool, if it is live.
    pub fn mark_cancelling(&self, seq: Seq) -> Result<Option<String>> {
        self.run("UPDATE live SET cancelling = 1 WHERE seq = ?", [seq])?;
        self.first("SELECT pool FROM live WHERE seq = ?", [seq], |row| row.get(0))
    }

    pub(super) fn count_crash(&self, tasks: &[Seq]) -> Result<()> {
        let sql = "UPDATE live SET crashes = crashes + 1
            WHERE seq IN (SELECT value FROM json_each(?))";
        self.run(sql, [format!("{tasks:?}")]).map(drop)
    }

    pub fn row(&self, seq: Seq) -> Result<Option<Row>> {
        let sql = "SELECT accepted, crashes, class, key, callback, content_type, traceparent,
            payload FROM live WHERE seq = ?";
        self.first(sql, [seq], |row| {
            Ok(Row {
                seq,
                accepted: row.get(0)?,
                crashes: row.get(1)?,
                class: row.get(2)?,
                key: row.get(3)?,
                callback: row.get(4)?,
                content_type: row.get(5)?,
                traceparent: row.get(6)?,
                payload: row.get::<_, Vec<u8>>(7)?.into(),
            })
        })
    }

    /// A live task, shown as queued: only the scheduler knows better.
    pub fn live(&self, seq: Seq) -> Result<Option<Task>> {
        let sql = "SELECT pool, accepted, since, delay, attempts, started, class, key, callback,
            error, stderr FROM live WHERE seq = ?";
        self.first(sql, [seq], |row| {
            Ok(Task {
                state: State::Queued,
                due_at: Wait { since: row.get(2)?, delay: row.get(3)? }.due(),
                attempts: row.get(4)?,
                started_at: row.get::<_, Option<i64>>(5)?.map(Timestamp::from_millis),
                class: row.get(6)?,
                key: row.get(7)?,
                callback: row.get(8)?,
                error: row.get(9)?,
                stderr: row.get(10)?,
                ..Task::queued(self.ids.of(seq), row.get(0)?, Timestamp::from_millis(row.get(1)?))
            })
        })
    }

    /// Visits every live task, oldest first.
    pub fn each_unfinished(&self, mut visit: impl FnMut(Unfinished)) -> Result<()> {
        let sql = "SELECT seq, pool, class, key, since, delay, attempts, cancelling FROM live
            ORDER BY seq";
        let mut statement = self.db.prepare(sql)?;
        let mut rows = statement.query([])?;
        while let Some(row) = rows.next()? {
            visit(Unfinished {
                seq: row.get(0)?,
                pool: row.get_ref(1)?.as_str()?,
                class: row.get_ref(2)?.as_str_or_null()?,
                key: row.get_ref(3)?.as_str_or_null()?,
                wait: Wait { since: row.get(4)?, delay: row.get(5)? },
                attempts: row.get(6)?,
                cancelling: row.get(7)?,
            });
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_clock_that_steps_back_never_lengthens_a_wait() {
        const HOUR: i64 = 3_600_000;
        let wait = Wait::new(10 * HOUR, Duration::from_secs(5));
        assert_eq!(wait.left(10 * HOUR + 2000), Duration::from_secs(3));
        assert_eq!(wait.left(9 * HOUR), Duration::from_secs(5));
        assert_eq!(wait.overdue(9 * HOUR), Duration::ZERO);
        assert_eq!(wait.left(10 * HOUR + 7000), Duration::ZERO);
        assert_eq!(wait.overdue(10 * HOUR + 7000), Duration::from_secs(2));
    }
}
