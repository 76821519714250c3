//! Outcomes that wait to be delivered to a callback, and those that were given up.

use std::time::Duration;

use bytes::Bytes;
use rusqlite::types::ValueRef;
use rusqlite::{Result, Row};

use super::bodies::{Apart, Body, INLINE};
use super::columns::{self, int, text, time};
use super::rows::{DELIVERIES, Stored, report_damage};
use super::tables::{PAGE, Seq, Store, each};
use crate::daemon::backend::interface::GivenUp;
use crate::daemon::task::{Task, Timestamp, Wait};

/// What an outbox needs to schedule a delivery.
#[derive(Clone)]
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

/// Reads a row that starts with `turn, pool, callback, attempts, size, since, due`.
pub(super) fn pending(row: &Row) -> Result<PendingDelivery> {
    let (turn, pool, callback, attempts, size) = row.try_into()?;
    Ok(PendingDelivery { turn, pool, callback, attempts, size, wait: columns::wait(row, 5)? })
}

struct DeliveryRow {
    pending: PendingDelivery,
    seq: Seq,
    first_try: Timestamp,
    given_up: Option<Timestamp>,
    error: Option<String>,
    task: Task,
    output: Body,
}

impl DeliveryRow {
    fn given_up_bytes(&self) -> i64 {
        self.given_up.map_or(0, |_| self.pending.size.into())
    }
}

impl Store {
    pub fn add_delivery(
        &self,
        pending: &PendingDelivery,
        seq: Seq,
        task: &Task,
        output: Body,
    ) -> Result<()> {
        let (first_try, pending, task) = (pending.wait.since, pending.clone(), task.clone());
        let (given_up, error) = (None, None);
        self.put_delivery(&DeliveryRow { pending, seq, first_try, given_up, error, task, output })
    }

    fn put_delivery(&self, row: &DeliveryRow) -> Result<()> {
        let PendingDelivery { turn, pool, callback, attempts, size, wait } = &row.pending;
        let task = serde_json::to_string(&row.task).expect("a task is plain data");
        let values = [
            int(*turn),
            pool.as_str().into(),
            callback.as_str().into(),
            int(*attempts),
            int(*size),
            time(wait.since),
            time(wait.due),
            int(row.seq),
            time(row.first_try),
            row.given_up.map_or(ValueRef::Null, time),
            text(&row.error),
            task.as_str().into(),
        ];
        self.put(&DELIVERIES, &[&values, &row.output.columns()], &[row.output.inline()])
    }

    fn delivery_row(&self, turn: i64) -> Result<Stored<DeliveryRow>> {
        self.get(&DELIVERIES, turn, |row| {
            Ok(DeliveryRow {
                pending: pending(row)?,
                seq: row.get(7)?,
                first_try: row.get(8)?,
                given_up: row.get(9)?,
                error: row.get(10)?,
                task: row.get(11)?,
                output: Body::read(row, 12, 15)?,
            })
        })
    }

    /// Changes a delivery, and returns it. A damaged row stays as it is, to be noticed later.
    fn change_delivery(
        &mut self,
        turn: i64,
        change: impl FnOnce(&mut DeliveryRow),
    ) -> Result<Option<PendingDelivery>> {
        let Some(mut row) = self.delivery_row(turn)?.sound() else { return Ok(None) };
        self.tally.given_up_bytes -= row.given_up_bytes();
        change(&mut row);
        self.tally.given_up_bytes += row.given_up_bytes();
        self.put_delivery(&row).map(|()| Some(row.pending))
    }

    /// The task that a delivery is about, its output, and when it was first tried.
    pub fn delivery(&self, turn: i64) -> Result<Option<(Task, Bytes, Timestamp)>> {
        let Some(mut row) = self.delivery_row(turn)?.sound() else { return Ok(None) };
        let output = self.output(turn, &row.output, &mut row.task)?.unwrap_or_default();
        Ok(Some((row.task, output, row.first_try)))
    }

    pub fn delay_delivery(&mut self, turn: i64, attempts: u32, wait: Wait) -> Result<()> {
        let delay =
            |row: &mut DeliveryRow| (row.pending.attempts, row.pending.wait) = (attempts, wait);
        self.change_delivery(turn, delay).map(drop)
    }

    pub fn give_up_delivery(&mut self, turn: i64, error: &str, now: Timestamp) -> Result<()> {
        let give_up =
            |row: &mut DeliveryRow| (row.given_up, row.error) = (Some(now), Some(error.into()));
        self.change_delivery(turn, give_up).map(drop)
    }

    /// Has a delivery that was given up wait again, with all its tries.
    pub fn resend(&mut self, turn: i64, now: Timestamp) -> Result<Option<PendingDelivery>> {
        if self.delivery_row(turn)?.sound().is_none_or(|row| row.given_up.is_none()) {
            return Ok(None);
        }
        self.change_delivery(turn, |row| {
            (row.given_up, row.error, row.first_try) = (None, None, now);
            (row.pending.attempts, row.pending.wait) = (0, Wait::new(now, Duration::ZERO));
        })
    }

    /// Forgets a delivery of this size that has just been sent. A small one is all in its row, which
    /// need not be read.
    pub fn forget_sent_delivery(&mut self, turn: i64, size: usize) -> Result<()> {
        if size > INLINE {
            return self.forget_delivery(turn);
        }
        self.count_written(size);
        self.run(&DELIVERIES.delete, [turn]).map(drop)
    }

    pub fn forget_delivery(&mut self, turn: i64) -> Result<()> {
        let (seq, output) = match self.delivery_row(turn)? {
            Stored::Missing => return Ok(()),
            Stored::Sound(row) => {
                self.tally.given_up_bytes -= row.given_up_bytes();
                self.count_written(PAGE.min(row.pending.size as usize));
                (row.seq, Some(row.output))
            }
            Stored::Damaged => {
                let seq =
                    self.first(&DELIVERIES.select, [turn], |row| Ok(row.get(7).unwrap_or(0)))?;
                let id = self.id(seq.unwrap_or(0));
                report_damage(format_args!(
                    "a callback is not told of an outcome, likely that of task {id}"
                ));
                (seq.unwrap_or(0), None)
            }
        };
        self.run(&DELIVERIES.delete, [turn])?;
        let shared = "SELECT 1 FROM finished WHERE seq = ? AND turn = ?";
        if output.as_ref().is_none_or(Body::is_apart)
            && self.first(shared, [seq, turn], |_| Ok(()))?.is_none()
        {
            self.forget_body(Apart::Output { turn }, output.as_ref())?;
        }
        Ok(())
    }

    /// Whether a delivery stays as its finished task is deleted. One that was given up goes too.
    pub(super) fn outlives_its_task(&mut self, turn: i64) -> Result<bool> {
        match self.delivery_row(turn)? {
            Stored::Sound(DeliveryRow { given_up: None, .. }) => Ok(true),
            _ => self.forget_delivery(turn).map(|()| false),
        }
    }

    /// Forgets the delivery that was given up first, if that was before a time. Says if it did.
    pub(super) fn forget_given_up(&mut self, before: Timestamp) -> Result<bool> {
        let sql = "SELECT turn FROM deliveries WHERE given_up < ? ORDER BY given_up LIMIT 1";
        let Some(turn) = self.first(sql, [before], |row| row.get(0))? else { return Ok(false) };
        self.forget_delivery(turn).map(|()| true)
    }

    /// A pool's deliveries that were given up, oldest first from after a turn, each with its turn.
    pub fn given_up(&self, pool: &str, after: i64, limit: usize) -> Result<Vec<(u64, GivenUp)>> {
        let sql = "SELECT turn FROM deliveries WHERE pool = ? AND turn > ? AND given_up NOT NULL
            ORDER BY turn";
        let (mut statement, mut found) = (self.db.prepare_cached(sql)?, Vec::new());
        let mut turns = statement.query_map((pool, after), |row| row.get(0))?;
        while found.len() < limit
            && let Some(turn) = turns.next().transpose()?
        {
            if let Some(row) = self.delivery_row(turn)?.sound()
                && let Some((at, error)) = row.given_up.zip(row.error)
            {
                let (task, callback) = (row.task.id, row.pending.callback);
                found.push((turn as u64, GivenUp { task, callback, error, at }));
            }
        }
        Ok(found)
    }

    /// Visits every delivery that waits, oldest first. Returns the turns of the damaged ones.
    pub fn each_delivery(&self, mut visit: impl FnMut(PendingDelivery)) -> Result<Vec<i64>> {
        let mut damaged = Vec::new();
        each(&self.db, "SELECT * FROM deliveries", |row| {
            if !DELIVERIES.is_sound(row) {
                damaged.push(row.get(0)?);
            } else if row.get_ref(9)? == ValueRef::Null {
                visit(pending(row)?);
            }
            Ok(())
        })?;
        Ok(damaged)
    }
}
