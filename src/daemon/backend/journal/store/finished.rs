//! Tasks that have ended.

use bytes::Bytes;
use rusqlite::{Result, Row};

use super::bodies::{Apart, Body};
use super::columns::{self, int, time};
use super::rows::{FINISHED, Stored, report_damage};
use super::tables::{OVERHEAD, PAGE, Seq, Store};
use super::terms;
use crate::daemon::task::{Task, TaskState};

pub struct FinishedRow {
    pub task: Task,
    pub turn: i64,
    /// The journal's age when the task ended.
    pub(super) age: i64,
    pub output: Body,
    pub payload: Body,
}

impl FinishedRow {
    /// The bytes that count against `retain_size`.
    pub(super) fn size(&self) -> usize {
        size(&self.task, &self.payload, &self.output)
    }
}

fn size(task: &Task, payload: &Body, output: &Body) -> usize {
    OVERHEAD + task.pool.len() + task.size() + terms::size(task) + payload.size() + output.size()
}

impl Store {
    /// Moves a task that has ended from the live to the finished. Returns its turn and its output.
    /// It has no `payload` if its row was damaged.
    pub fn finish(
        &mut self,
        seq: Seq,
        task: &Task,
        payload: Option<&Body>,
        output: &Bytes,
    ) -> Result<Option<(i64, Body)>> {
        self.ended.push(seq);
        // Damage to a row's number can give it that of another task, whose outcome must stand.
        if payload.is_none() && self.finished(seq)?.sound().is_some() {
            return Ok(None);
        }
        let kept = payload.filter(|_| task.needs_payload());
        if kept.is_none() {
            self.forget_body(Apart::Payload(seq), payload)?;
        }
        let none = Body::NONE;
        let (turn, payload) = (self.tally.last_turn + 1, kept.unwrap_or(&none));
        let output = self.add_body(Apart::Output { turn }, output)?;
        self.put_finished(seq, (turn, self.clock.age), task, payload, &output)?;
        Ok(Some((turn, output)))
    }

    pub(super) fn put_finished(
        &mut self,
        seq: Seq,
        (turn, age): (i64, i64),
        task: &Task,
        payload: &Body,
        output: &Body,
    ) -> Result<()> {
        let TaskState::Ended { how, at, output_cut } = task.state else {
            unreachable!("only a task that has ended is stored as finished")
        };
        self.tally.last_seq = self.tally.last_seq.max(seq);
        self.tally.last_turn = self.tally.last_turn.max(turn);
        self.tally.bytes[usize::from(task.can_be_retried())] += size(task, payload, output) as i64;
        let end = [columns::ending(how), int(turn), time(at), int(age), int(output_cut)];
        let output_end = task.output_end.as_deref().map(columns::json);
        self.add_terms(seq, turn, task)?;
        let options = columns::options_json(&task.options);
        let task = columns::of_task(seq, task, &options);
        let output_end = [columns::text(&output_end)];
        let checked = [&task[..], &end, &output_end, &output.columns(), &payload.columns()];
        self.put(&FINISHED, &checked, &[output.inline(), payload.inline()])
    }

    /// Makes a task live again as `task`, if it is still here as one that ended without success,
    /// and no newer one of its `unique` name has ended.
    pub fn revive(&mut self, seq: Seq, task: &Task) -> Result<bool> {
        let row = self.finished(seq)?.sound().filter(|row| row.task.can_be_retried());
        let Some(row) = row else { return Ok(false) };
        if self.is_superseded(seq, task)? {
            return Ok(false);
        }
        self.delete_ended()?;
        self.put_live(seq, task, &row.payload)?;
        self.forget_outcome(seq, &row).map(|()| true)
    }

    /// Deletes a finished task, all but a payload that is kept apart.
    pub(super) fn forget_outcome(&mut self, seq: Seq, row: &FinishedRow) -> Result<()> {
        self.tally.bytes[usize::from(row.task.can_be_retried())] -= row.size() as i64;
        self.count_written(row.size().min(PAGE));
        self.run(&FINISHED.delete, [seq])?;
        self.forget_terms(seq, row.turn, &row.task)?;
        if row.task.options.callback.is_some() && self.outlives_its_task(row.turn)? {
            return Ok(());
        }
        self.forget_body(Apart::Output { turn: row.turn }, Some(&row.output))
    }

    pub fn finished(&self, seq: Seq) -> Result<Stored<FinishedRow>> {
        let found = self.get(&FINISHED, seq, |row| self.read_finished(row))?;
        if let Stored::Damaged = found {
            report_damage(format_args!("the outcome of task {} is lost", self.id(seq)));
        }
        Ok(found)
    }

    pub(super) fn read_finished(&self, row: &Row) -> Result<FinishedRow> {
        let state =
            TaskState::Ended { how: row.get(8)?, at: row.get(10)?, output_cut: row.get(12)? };
        Ok(FinishedRow {
            task: Task {
                output_end: row.get(13)?,
                ..columns::task(row, self.id(row.get(0)?), state)?
            },
            turn: row.get(9)?,
            age: row.get(11)?,
            output: Body::read(row, 14, 19)?,
            payload: Body::read(row, 16, 20)?,
        })
    }

    /// The output of the task that ended at a turn. If it is damaged, the task is made to say so.
    pub fn output(&self, turn: i64, output: &Body, task: &mut Task) -> Result<Option<Bytes>> {
        let output = self.body(Apart::Output { turn }, output)?;
        if output.is_none() {
            report_damage(format_args!("the output of task {} is lost", task.id));
            task.lose_output("its output is damaged in the journal");
        }
        Ok(output)
    }
}
