//! How the model's values stand in columns.

use rusqlite::types::{Assign, FromSql, FromSqlError, FromSqlResult, ToSql, ValueRef};
use rusqlite::{Result, Row};

use crate::daemon::task::{Ending, Options, OutputEnd, Task, TaskId, TaskState, Timestamp, Wait};

/// In the order of their numbers in the journal.
pub const ENDINGS: [Ending; 5] =
    [Ending::Succeeded, Ending::Failed, Ending::Cancelled, Ending::Dropped, Ending::Expired];

/// Reads a row that starts with `seq, pool, accepted, attempts, started, options, error, stderr`.
pub fn task(row: &Row, id: TaskId, state: TaskState) -> Result<Task> {
    let accepted = row.get(2)?;
    Ok(Task {
        state,
        attempts: row.get(3)?,
        started_at: row.get(4)?,
        error: row.get(6)?,
        stderr: row.get(7)?,
        ..Task::new(id, row.get(1)?, row.get(5)?, Wait { since: accepted, due: accepted })
    })
}

/// The columns that [`task`] reads. `options` comes from [`options_json`].
pub fn of_task<'a>(seq: i64, task: &'a Task, options: &'a Option<String>) -> [ValueRef<'a>; 8] {
    [
        int(seq),
        task.pool.as_str().into(),
        time(task.accepted_at),
        int(task.attempts),
        task.started_at.map_or(ValueRef::Null, time),
        text(options),
        text(&task.error),
        text(&task.stderr),
    ]
}

pub fn options_json(options: &Options) -> Option<String> {
    (*options != Options::default()).then(|| json(options))
}

pub fn json(value: &impl serde::Serialize) -> String {
    serde_json::to_string(value).expect("the model is plain data")
}

/// Reads the columns `since, due`, of which the first has this index.
pub fn wait(row: &Row, index: usize) -> Result<Wait> {
    Ok(Wait { since: row.get(index)?, due: row.get(index + 1)? })
}

pub fn int(number: impl Into<i64>) -> ValueRef<'static> {
    ValueRef::Integer(number.into())
}

pub fn time(at: Timestamp) -> ValueRef<'static> {
    int(at.millis())
}

pub fn text(text: &Option<String>) -> ValueRef<'_> {
    text.as_deref().map_or(ValueRef::Null, ValueRef::from)
}

pub fn ending(how: Ending) -> ValueRef<'static> {
    int(ENDINGS.iter().take_while(|other| **other != how).count() as i64)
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

impl FromSql for Ending {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        let number = value.as_i64()?;
        ENDINGS.get(number as usize).copied().ok_or(FromSqlError::OutOfRange(number))
    }
}

impl FromSql for Options {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        let json = value.as_str_or_null()?;
        json.map_or(Ok(Self::default()), serde_json::from_str).map_err(FromSqlError::other)
    }
}

impl FromSql for Box<OutputEnd> {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        serde_json::from_str(value.as_str()?).map_err(FromSqlError::other)
    }
}

impl FromSql for Task {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        serde_json::from_str(value.as_str()?).map_err(FromSqlError::other)
    }
}
