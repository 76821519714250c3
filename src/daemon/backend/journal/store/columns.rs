//! How the model's values stand in columns.

use rusqlite::types::{Assign, FromSql, FromSqlError, FromSqlResult, ToSql, ValueRef};
use rusqlite::{Result, Row};

use crate::daemon::task::{Ending, Options, Task, TaskId, TaskState, Timestamp, Wait};

/// In the order of their numbers in the journal.
pub const ENDINGS: [Ending; 5] =
    [Ending::Succeeded, Ending::Failed, Ending::Cancelled, Ending::Dropped, Ending::Expired];

/// Reads a row that starts with `pool, accepted, attempts, started, options, error, stderr`.
pub fn task(row: &Row, id: TaskId, state: TaskState) -> Result<Task> {
    let accepted = row.get(1)?;
    Ok(Task {
        state,
        attempts: row.get(2)?,
        started_at: row.get(3)?,
        error: row.get(5)?,
        stderr: row.get(6)?,
        ..Task::new(id, row.get(0)?, row.get(4)?, Wait { since: accepted, due: accepted })
    })
}

/// Reads the columns `since, due`, of which the first has this index.
pub fn wait(row: &Row, index: usize) -> Result<Wait> {
    Ok(Wait { since: row.get(index)?, due: row.get(index + 1)? })
}

impl ToSql for Timestamp {
    fn to_sql(&self, to: Assign) -> Result<()> {
        self.millis().to_sql(to)
    }
}

impl FromSql for Timestamp {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        value.as_i64().map(Self::from_millis)
    }
}

impl ToSql for Ending {
    fn to_sql(&self, to: Assign) -> Result<()> {
        (ENDINGS.iter().take_while(|other| *other != self).count() as i64).to_sql(to)
    }
}

impl FromSql for Ending {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        let number = value.as_i64()?;
        ENDINGS.get(number as usize).copied().ok_or(FromSqlError::OutOfRange(number))
    }
}

impl ToSql for Options {
    fn to_sql(&self, to: Assign) -> Result<()> {
        let json = || serde_json::to_string(self).expect("options are plain data");
        (*self != Self::default()).then(json).to_sql(to)
    }
}

impl FromSql for Options {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        let json = value.as_str_or_null()?;
        json.map_or(Ok(Self::default()), serde_json::from_str).map_err(FromSqlError::other)
    }
}

impl ToSql for Task {
    fn to_sql(&self, to: Assign) -> Result<()> {
        serde_json::to_string(self).expect("a task is plain data").to_sql(to)
    }
}

impl FromSql for Task {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        serde_json::from_str(value.as_str()?).map_err(FromSqlError::other)
    }
}
