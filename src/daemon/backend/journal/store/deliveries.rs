//! Outcomes that wait to be delivered to a callback.

use bytes::Bytes;
use rusqlite::Result;

use super::columns;
use super::tables::{Store, each};
use crate::daemon::task::{Task, Wait};

/// What an outbox needs to schedule a delivery.
pub struct PendingDelivery {
    /// Tells this end of the task from any other, should the task be retried.
    pub turn: i64,
    pub pool: String,
    pub callback: String,
    pub attempts: u32,
    pub wait: Wait,
}

impl Store {
    pub fn add_delivery(
        &self,
        pending: &PendingDelivery,
        task: &Task,
        output: &[u8],
    ) -> Result<()> {
        let PendingDelivery { turn, pool, callback, attempts, wait } = pending;
        let sql =
            "INSERT INTO deliveries (turn, pool, callback, attempts, since, due, task, output)
            VALUES (?, ?, ?, ?, ?, ?, ?, ?)";
        self.run(sql, (turn, pool, callback, attempts, wait.since, wait.due, task, output))
            .map(drop)
    }

    /// The task that a delivery is about, and its output.
    pub fn delivery(&self, turn: i64) -> Result<Option<(Task, Bytes)>> {
        self.first("SELECT task, output FROM deliveries WHERE turn = ?", [turn], |row| {
            Ok((row.get(0)?, row.get::<_, Vec<u8>>(1)?.into()))
        })
    }

    pub fn delay_delivery(&self, turn: i64, attempts: u32, wait: Wait) -> Result<()> {
        let sql = "UPDATE deliveries SET attempts = ?, since = ?, due = ? WHERE turn = ?";
        self.run(sql, (attempts, wait.since, wait.due, turn)).map(drop)
    }

    pub fn forget_delivery(&self, turn: i64) -> Result<()> {
        self.run("DELETE FROM deliveries WHERE turn = ?", [turn]).map(drop)
    }

    /// Visits every delivery, oldest first.
    pub fn each_delivery(&self, mut visit: impl FnMut(PendingDelivery)) -> Result<()> {
        let sql = "SELECT turn, pool, callback, attempts, since, due FROM deliveries ORDER BY turn";
        each(&self.db, sql, |row| pending(row).map(&mut visit))
    }
}

/// Reads a row that starts with `turn, pool, callback, attempts, since, due`.
pub(super) fn pending(row: &rusqlite::Row) -> Result<PendingDelivery> {
    let (turn, pool, callback, attempts) = row.try_into()?;
    Ok(PendingDelivery { turn, pool, callback, attempts, wait: columns::wait(row, 4)? })
}
