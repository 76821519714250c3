//! Copies a journal of format 1 into an empty one of the present format.

use base64::prelude::{BASE64_STANDARD, Engine as _};
use rusqlite::types::FromSqlError;
use rusqlite::{Connection, Result};
use serde::Deserialize;

use super::tables::{Store, each};
use super::{columns, deliveries};
use crate::daemon::backend::format_1;
use crate::daemon::task::{Task, TaskState};

/// The columns that [`columns::task`] reads. Format 1 had one for each option.
const TASK: &str = "pool, accepted, attempts, started, json_object('class', class, 'key', key,
    'callback', callback, 'content_type', content_type, 'traceparent', traceparent), error, stderr";

/// The output in the JSON that format 1 kept for a callback.
#[derive(Deserialize)]
struct Output {
    output: Option<String>,
    output_base64: Option<String>,
}

pub fn from_format_1(old: &Connection, new: &mut Store) -> Result<()> {
    let (prefix, last_seq): (String, i64) =
        old.query_one("SELECT prefix, last_seq FROM meta", [], |row| row.try_into())?;
    new.run("UPDATE meta SET prefix = ?, last_seq = ?", (&prefix, last_seq))?;

    let sql =
        format!("SELECT {TASK}, since, since + delay, seq, crashes, cancelling, payload FROM live");
    each(old, &sql, |row| {
        let (seq, state) = (row.get(9)?, TaskState::after(columns::wait(row, 7)?));
        let task = columns::task(row, new.id(seq), state)?;
        let task = Task { crashes: row.get(10)?, cancelling: row.get(11)?, ..task };
        new.add_live(seq, &task, row.get_ref(12)?.as_blob()?)
    })?;

    let sql = format!(
        "SELECT {TASK}, state, ended, output_cut, seq, turn, payload, output FROM finished"
    );
    each(old, &sql, |row| {
        let state = TaskState::Ended { how: row.get(7)?, at: row.get(8)?, output_cut: row.get(9)? };
        let (seq, payload) =
            (row.get(10)?, row.get_ref(12)?.as_blob_or_null()?.unwrap_or_default());
        let task = columns::task(row, new.id(seq), state)?;
        new.add_finished(seq, row.get(11)?, &task, payload, row.get_ref(13)?.as_blob()?)
    })?;

    each(old, "SELECT n, key, digest, seq, at FROM keys", |row| {
        let values: (i64, [u8; 32], [u8; 32], i64, i64) = row.try_into()?;
        new.run("INSERT INTO keys (n, key, digest, seq, at) VALUES (?, ?, ?, ?, ?)", values)
            .map(drop)
    })?;

    each(
        old,
        "SELECT turn, pool, name, attempts, length(body), since, since + delay, seq, body
        FROM callbacks",
        |row| {
            let (task, output) =
                outcome(row.get_ref(8)?.as_blob()?).ok_or(FromSqlError::InvalidType)?;
            new.add_delivery(&deliveries::pending(row)?, row.get(7)?, &task, Some(&output))
        },
    )
}

fn outcome(json: &[u8]) -> Option<(Task, Vec<u8>)> {
    let output = match serde_json::from_slice(json).ok()? {
        Output { output_base64: Some(base64), .. } => BASE64_STANDARD.decode(base64).ok()?,
        Output { output, .. } => output?.into_bytes(),
    };
    Some((format_1::task(json)?, output))
}
