//! Copies a journal of format 1 into an empty one of the present format.

use base64::prelude::{BASE64_STANDARD, Engine as _};
use bytes::Bytes;
use rusqlite::types::FromSqlError;
use rusqlite::{Connection, Result, Row};
use serde::Deserialize;

use super::bodies::{Apart, Body};
use super::tables::{Store, each};
use super::{columns, deliveries};
use crate::daemon::backend::format_1;
use crate::daemon::task::{Idempotency, Task, TaskState};

/// The columns that [`columns::task`] reads. Format 1 had one for each option.
const TASK: &str = "seq, pool, accepted, attempts, started, json_object('class', class, 'key', key,
    'callback', callback, 'content_type', content_type, 'traceparent', traceparent), error, stderr";

/// The output in the JSON that format 1 kept for a callback.
#[derive(Deserialize)]
struct Output {
    output: Option<String>,
    output_base64: Option<String>,
}

pub fn from_format_1(old: &Connection, new: &mut Store) -> Result<()> {
    (new.prefix, new.tally.last_seq) =
        old.query_one("SELECT prefix, last_seq FROM meta", [], |row| row.try_into())?;
    // A new journal's age is the wall clock's reading, so a time that is past can stand for an age.
    let now = new.clock.age;

    let sql =
        format!("SELECT {TASK}, since, since + delay, crashes, cancelling, payload FROM live");
    each(old, &sql, |row| {
        let (seq, state) = (row.get(0)?, TaskState::after(columns::wait(row, 8)?));
        let task = columns::task(row, new.id(seq), state)?;
        let task = Task { crashes: row.get(10)?, cancelling: row.get(11)?, ..task };
        new.add_live(seq, &task, &bytes(row, 12)?)
    })?;

    let sql =
        format!("SELECT {TASK}, state, ended, output_cut, turn, payload, output FROM finished");
    each(old, &sql, |row| {
        let state =
            TaskState::Ended { how: row.get(8)?, at: row.get(9)?, output_cut: row.get(10)? };
        let (seq, turn, age) = (row.get(0)?, row.get(11)?, now.min(row.get(9)?));
        let task = columns::task(row, new.id(seq), state)?;
        let payload = match task.can_be_retried() {
            true => new.add_body(Apart::Payload(seq), &bytes(row, 12)?)?,
            false => Body::NONE,
        };
        let output = new.add_body(Apart::Output { turn }, &bytes(row, 13)?)?;
        new.put_finished(seq, (turn, age), &task, &payload, &output)
    })?;

    each(old, "SELECT key, digest, seq, at FROM keys ORDER BY n", |row| {
        let (key, digest, seq, at) = row.try_into()?;
        new.put_key(&Idempotency { key, digest, has_time: false }, seq, now.min(at))
    })?;

    let sql = "SELECT turn, pool, name, attempts, length(body), since, since + delay, seq, body
        FROM callbacks";
    each(old, sql, |row| {
        let (task, output) =
            outcome(row.get_ref(8)?.as_blob()?).ok_or(FromSqlError::InvalidType)?;
        let pending = deliveries::pending(row)?;
        new.tally.last_turn = new.tally.last_turn.max(pending.turn);
        let output = new.add_body(Apart::Output { turn: pending.turn }, &output.into())?;
        new.add_delivery(&pending, row.get(7)?, &task, output)
    })?;
    new.save_meta()
}

fn bytes(row: &Row, column: usize) -> Result<Bytes> {
    Ok(row.get::<_, Option<Vec<u8>>>(column)?.unwrap_or_default().into())
}

fn outcome(json: &[u8]) -> Option<(Task, Vec<u8>)> {
    let output = match serde_json::from_slice(json).ok()? {
        Output { output_base64: Some(base64), .. } => BASE64_STANDARD.decode(base64).ok()?,
        Output { output, .. } => output?.into_bytes(),
    };
    Some((format_1::task(json)?, output))
}
