//! Outcomes that wait to be delivered to a callback.

use std::time::Duration;

use bytes::Bytes;

use super::{End, Result, Seq, Store, Wait};
use crate::daemon::wire::{Outcome, Task};

/// One outcome for one callback.
pub struct Delivery {
    /// Tells this end of the task from any other, should the task be retried.
    pub turn: i64,
    pub name: String,
    pub attempts: u32,
    pub wait: Wait,
}

impl Store {
    pub(super) fn add_delivery(
        &self,
        turn: i64,
        name: &str,
        task: Task,
        end: &End,
    ) -> Result<Delivery> {
        let (pool, outcome) = (task.pool.clone(), Outcome::of(task, &end.output));
        let body = serde_json::to_vec(&outcome).expect("an outcome is plain data");
        let sql = "INSERT INTO callbacks VALUES (?, ?, ?, ?, 0, ?, 0, ?)";
        self.run(sql, (turn, end.seq, pool, name, end.ended, body))?;
        let wait = Wait::new(end.ended, Duration::ZERO);
        Ok(Delivery { turn, name: name.into(), attempts: 0, wait })
    }

    /// The task that a delivery is about, and the JSON to send.
    pub fn delivery(&self, turn: i64) -> Result<Option<(Seq, Bytes)>> {
        self.first("SELECT seq, body FROM callbacks WHERE turn = ?", [turn], |row| {
            Ok((row.get(0)?, row.get::<_, Vec<u8>>(1)?.into()))
        })
    }

    pub fn delay_delivery(&self, turn: i64, attempts: u32, wait: Wait) -> Result<()> {
        let sql = "UPDATE callbacks SET attempts = ?, since = ?, delay = ? WHERE turn = ?";
        self.run(sql, (attempts, wait.since, wait.delay, turn)).map(drop)
    }

    pub fn forget_delivery(&self, turn: i64) -> Result<()> {
        self.run("DELETE FROM callbacks WHERE turn = ?", [turn]).map(drop)
    }

    /// Visits every delivery, with its pool, oldest first.
    pub fn each_delivery(&self, mut visit: impl FnMut(&str, Delivery)) -> Result<()> {
        let sql = "SELECT pool, turn, name, attempts, since, delay FROM callbacks ORDER BY turn";
        let mut statement = self.db.prepare(sql)?;
        let mut rows = statement.query([])?;
        while let Some(row) = rows.next()? {
            let (turn, name, attempts) = (row.get(1)?, row.get(2)?, row.get(3)?);
            let wait = Wait { since: row.get(4)?, delay: row.get(5)? };
            visit(row.get_ref(0)?.as_str()?, Delivery { turn, name, attempts, wait });
        }
        Ok(())
    }
}
