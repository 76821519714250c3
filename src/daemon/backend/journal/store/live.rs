//! Accepted tasks that have not ended. One that is running is stored as it was before it started.

use bytes::Bytes;
use rusqlite::{Result, params};

use super::columns;
use super::tables::{Seq, Store, each};
use crate::daemon::task::{Options, Task, TaskState, Wait};

/// All that is needed to run a task.
pub struct LiveRow {
    pub task: Task,
    pub payload: Bytes,
}

impl LiveRow {
    /// About the bytes that it takes in memory.
    pub fn size(&self) -> usize {
        size_of::<Self>() + 64 + self.task.size() + self.payload.len()
    }
}

/// What the scheduler needs to take a task back.
pub struct Unfinished<'a> {
    pub seq: Seq,
    pub pool: &'a str,
    pub options: Options,
    pub wait: Wait,
    pub attempts: u32,
    pub cancelling: bool,
}

fn wait_of(task: &Task) -> Wait {
    task.state.wait().expect("only a waiting task is stored as live")
}

impl Store {
    pub fn add_live(&self, seq: Seq, task: &Task, payload: &[u8]) -> Result<()> {
        let sql = "INSERT INTO live (seq, pool, accepted, since, due, attempts, crashes, cancelling,
            started, options, error, stderr, payload) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)";
        let Task { pool, accepted_at, attempts, crashes, cancelling, started_at, .. } = task;
        let (Task { options, error, stderr, .. }, Wait { since, due }) = (task, wait_of(task));
        #[rustfmt::skip]
        let values = params![
            seq, pool, accepted_at, since, due, attempts, crashes, cancelling,
            started_at, options, error, stderr, payload
        ];
        self.run(sql, values).map(drop)
    }

    /// Records an attempt that another will follow.
    pub fn update_live(&self, seq: Seq, task: &Task) -> Result<()> {
        let sql = "UPDATE live SET since = ?, due = ?, attempts = ?, crashes = ?, started = ?,
            error = ?, stderr = ? WHERE seq = ?";
        let Task { attempts, crashes, started_at, error, stderr, .. } = task;
        let Wait { since, due } = wait_of(task);
        self.run(sql, (since, due, attempts, crashes, started_at, error, stderr, seq)).map(drop)
    }

    /// Marks a task so that it does not run again after a restart. Returns its pool, if it is live.
    pub fn mark_cancelling(&self, seq: Seq) -> Result<Option<String>> {
        self.run("UPDATE live SET cancelling = 1 WHERE seq = ?", [seq])?;
        self.first("SELECT pool FROM live WHERE seq = ?", [seq], |row| row.get(0))
    }

    pub fn count_crash(&self, tasks: &[Seq]) -> Result<()> {
        let sql = "UPDATE live SET crashes = crashes + 1
            WHERE seq IN (SELECT value FROM json_each(?))";
        self.run(sql, [format!("{tasks:?}")]).map(drop)
    }

    pub fn live(&self, seq: Seq) -> Result<Option<Task>> {
        let sql = "SELECT pool, accepted, attempts, started, options, error, stderr, since, due,
            crashes, cancelling FROM live WHERE seq = ?";
        self.first(sql, [seq], |row| {
            let task = columns::task(row, self.id(seq), TaskState::after(columns::wait(row, 7)?))?;
            Ok(Task { crashes: row.get(9)?, cancelling: row.get(10)?, ..task })
        })
    }

    pub fn live_row(&self, seq: Seq) -> Result<Option<LiveRow>> {
        let sql = "SELECT payload FROM live WHERE seq = ?";
        let payload = self.first(sql, [seq], |row| row.get::<_, Vec<u8>>(0))?;
        let row = |(task, payload): (_, Vec<u8>)| LiveRow { task, payload: payload.into() };
        Ok(self.live(seq)?.zip(payload).map(row))
    }

    /// Visits every live task, oldest first.
    pub fn each_unfinished(&self, mut visit: impl FnMut(Unfinished)) -> Result<()> {
        let sql = "SELECT seq, pool, options, since, due, attempts, cancelling FROM live
            ORDER BY seq";
        each(&self.db, sql, |row| {
            visit(Unfinished {
                seq: row.get(0)?,
                pool: row.get_ref(1)?.as_str()?,
                options: row.get(2)?,
                wait: columns::wait(row, 3)?,
                attempts: row.get(5)?,
                cancelling: row.get(6)?,
            });
            Ok(())
        })
    }
}
