//! Outcomes that wait to be delivered to a callback, and those that were given up.

use bytes::Bytes;
use rusqlite::{Result, params};

use super::columns;
use super::tables::{Seq, Store, each};
use crate::daemon::backend::interface::GivenUp;
use crate::daemon::task::{Task, Timestamp, Wait};

/// What an outbox needs to schedule a delivery.
pub struct PendingDelivery {
    /// Tells this end of the task from any other, should the task be retried.
    pub turn: i64,
    pub pool: String,
    pub callback: String,
    pub attempts: u32,
    /// The bytes of the outcome.
    pub size: u32,
    pub wait: Wait,
}

const PENDING: &str = "turn, pool, callback, attempts, size, since, due";

/// Reads a row that starts with the columns [`PENDING`].
pub(super) fn pending(row: &rusqlite::Row) -> Result<PendingDelivery> {
    let (turn, pool, callback, attempts, size) = row.try_into()?;
    Ok(PendingDelivery { turn, pool, callback, attempts, size, wait: columns::wait(row, 5)? })
}

impl Store {
    /// With no `output` of its own, the delivery uses that of the finished task `seq`.
    pub fn add_delivery(
        &self,
        pending: &PendingDelivery,
        seq: Seq,
        task: &Task,
        output: Option<&[u8]>,
    ) -> Result<()> {
        let PendingDelivery { turn, pool, callback, attempts, size, wait } = pending;
        let sql = "INSERT INTO deliveries (turn, seq, pool, callback, attempts, size, first_try,
            since, due, task, output) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)";
        let Wait { since, due } = wait;
        let values =
            params![turn, seq, pool, callback, attempts, size, since, since, due, task, output];
        self.run(sql, values).map(drop)
    }

    /// The task that a delivery is about, its output, and when it was first tried.
    pub fn delivery(&self, turn: i64) -> Result<Option<(Task, Bytes, Timestamp)>> {
        let sql = "SELECT task, ifnull(output, (SELECT output FROM finished WHERE seq = own.seq)),
            first_try FROM deliveries AS own WHERE turn = ?";
        self.first(sql, [turn], |row| {
            Ok((row.get(0)?, row.get::<_, Vec<u8>>(1)?.into(), row.get(2)?))
        })
    }

    pub fn delay_delivery(&self, turn: i64, attempts: u32, wait: Wait) -> Result<()> {
        let sql = "UPDATE deliveries SET attempts = ?, since = ?, due = ? WHERE turn = ?";
        self.run(sql, (attempts, wait.since, wait.due, turn)).map(drop)
    }

    pub fn forget_delivery(&self, turn: i64) -> Result<()> {
        self.run("DELETE FROM deliveries WHERE turn = ?", [turn]).map(drop)
    }

    pub fn give_up_delivery(&self, turn: i64, error: &str, now: Timestamp) -> Result<()> {
        let sql = "UPDATE deliveries SET given_up = ?, error = ? WHERE turn = ?";
        self.run(sql, (now, error, turn)).map(drop)
    }

    /// Readies a delivery for the deletion of its finished task. One that still waits gets a copy
    /// of the output, and one that was given up goes too.
    pub(super) fn detach_delivery(&self, turn: i64) -> Result<()> {
        self.run("DELETE FROM deliveries WHERE turn = ? AND given_up NOT NULL", [turn])?;
        let sql = "UPDATE deliveries SET output = (SELECT output FROM finished
            WHERE seq = deliveries.seq) WHERE turn = ? AND output IS NULL";
        self.run(sql, [turn]).map(drop)
    }

    /// Forgets up to `most` deliveries that were given up before a time, and says whether any were.
    pub(super) fn prune_given_up(&self, before: Timestamp, most: usize) -> Result<bool> {
        let sql = "DELETE FROM deliveries WHERE turn IN
            (SELECT turn FROM deliveries WHERE given_up < ? LIMIT ?)";
        self.run(sql, (before, most as i64))
    }

    /// A pool's deliveries that were given up, oldest first from after a turn, each with its turn.
    pub fn given_up(&self, pool: &str, after: i64, limit: usize) -> Result<Vec<(u64, GivenUp)>> {
        let sql = "SELECT turn, task ->> 'id', callback, error, given_up FROM deliveries
            WHERE pool = ? AND turn > ? AND given_up NOT NULL ORDER BY turn LIMIT ?";
        let mut statement = self.db.prepare_cached(sql)?;
        let rows = statement.query_map((pool, after, limit as i64), |row| {
            let (turn, task, callback, error, at): (i64, _, _, _, _) = row.try_into()?;
            let task = crate::daemon::task::TaskId(task);
            Ok((turn as u64, GivenUp { task, callback, error, at }))
        })?;
        rows.collect()
    }

    /// Has a delivery that was given up wait again, with all its tries.
    pub fn resend(&self, turn: i64, now: Timestamp) -> Result<Option<PendingDelivery>> {
        let sql = format!(
            "UPDATE deliveries SET given_up = NULL, error = NULL, attempts = 0, first_try = ?1,
            since = ?1, due = ?1 WHERE turn = ?2 AND given_up NOT NULL RETURNING {PENDING}"
        );
        self.first(&sql, (now, turn), pending)
    }

    /// Visits every delivery that waits, oldest first.
    pub fn each_delivery(&self, mut visit: impl FnMut(PendingDelivery)) -> Result<()> {
        let sql = format!("SELECT {PENDING} FROM deliveries WHERE given_up IS NULL ORDER BY turn");
        each(&self.db, &sql, |row| pending(row).map(&mut visit))
    }
}
