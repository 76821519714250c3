//! Deletes finished tasks that are too old, or take up too much.

use std::time::Duration;

use rusqlite::Result;

use super::bodies::Apart;
use super::finished::FinishedRow;
use super::rows::{FINISHED, Stored};
use super::tables::{Seq, Store};
use super::turns::Order;
use crate::config::Settings;
use crate::daemon::backend::filter::{Filter, States};
use crate::daemon::task::{StateName, Timestamp};

/// The oldest tasks are looked up this many at a time, since a look visits every pool.
const LOOK_AHEAD: usize = 16_384;

/// How long finished tasks are kept, and in how many bytes.
#[derive(Clone, Copy)]
pub struct Retention {
    pub age: Duration,
    pub bytes: u64,
}

impl Retention {
    pub fn of(settings: &Settings) -> Self {
        Self { age: settings.service.retain, bytes: settings.service.retain_size }
    }
}

/// About the most that one commit may delete and write.
#[derive(Clone, Copy)]
pub struct Portion {
    pub rows: usize,
    pub bytes: usize,
}

impl Store {
    /// Deletes a portion of what is past `retention`, and says whether more may be.
    pub fn prune(&mut self, retention: Retention, portion: Portion) -> Result<bool> {
        // Going a little under the size makes room for many more ends at the cost of one commit.
        let over = self.retained_bytes() > retention.bytes;
        let target = if over { retention.bytes - retention.bytes / 32 } else { u64::MAX };
        let tasks = self.prune_tasks(target, self.clock.before(retention.age), portion)?;
        let oldest = self.clock.wall() - retention.age;
        Ok(tasks | self.prune_given_up(retention.bytes, oldest, portion)?)
    }

    /// The bytes that [`shed`](Self::shed) can free.
    pub fn sheddable_bytes(&self, floor: u64) -> Result<u64> {
        Ok(self.histories()?.iter().map(|bytes| bytes.saturating_sub(floor)).sum())
    }

    /// Deletes about `bytes` of the oldest history before its time, to make room on a full disk.
    /// It takes from the largest of finished tasks, keys, and deliveries that were given up, unless
    /// that is down to `floor`. Says whether it deleted anything.
    pub fn shed(&mut self, bytes: usize, floor: u64) -> Result<bool> {
        let [tasks, keys, given_up] = self.histories()?;
        let (largest, before) = (tasks.max(keys).max(given_up), self.tally);
        let target = largest.saturating_sub(bytes as u64).max(floor);
        let portion = Portion { rows: LOOK_AHEAD, bytes };
        if largest <= floor {
            return Ok(false);
        } else if largest == tasks {
            self.prune_tasks(target, i64::MIN, portion)?;
        } else if largest == given_up {
            self.prune_given_up(target, Timestamp::from_millis(0), portion)?;
        } else {
            return self.shed_keys(bytes);
        }
        Ok(self.tally != before)
    }

    fn histories(&self) -> Result<[u64; 3]> {
        Ok([self.retained_bytes(), self.key_bytes()?, self.tally.given_up_bytes.max(0) as u64])
    }

    /// Deletes the tasks that ended at `oldest_age` or before, and those above `target` bytes.
    fn prune_tasks(&mut self, target: u64, oldest_age: i64, portion: Portion) -> Result<bool> {
        let mut more = false;
        for kind in 0..2 {
            let (mut rows, most_written) = (0, self.written() + portion.bytes);
            while let Some((turn, seq)) = self.oldest(kind)? {
                if rows == portion.rows || self.written() >= most_written {
                    more = true;
                    break;
                }
                // Each kind may keep half, so a flood of successes cannot push out the failures.
                let crowded =
                    self.retained_bytes() > target && self.tally.bytes[kind] as u64 > target / 2;
                match self.finished(seq)? {
                    Stored::Sound(row) if row.turn == turn => {
                        if !crowded && row.age > oldest_age {
                            break;
                        }
                        // Only this task keeps a retry from running an older payload of its name.
                        if let Some((turn, older)) = self.superseded(seq, row.turn, &row.task)? {
                            self.forget_superseded(turn, older)?;
                            rows += 1;
                            continue;
                        }
                        self.forget_task(seq, &row)?;
                    }
                    Stored::Damaged => self.forget_damaged(turn, seq)?,
                    Stored::Sound(_) | Stored::Missing => {}
                }
                self.oldest[kind].queue.pop_front();
                rows += 1;
            }
        }
        Ok(more)
    }

    /// The first to have ended of the tasks that succeeded (0), or of the others (1).
    fn oldest(&mut self, kind: usize) -> Result<Option<(i64, Seq)>> {
        if self.oldest[kind].queue.is_empty() && self.tally.bytes[kind] != 0 {
            let states = [States::of(&[StateName::Succeeded]), States::UNSUCCESSFUL][kind];
            let turns = self.oldest[kind].up_to + 1..i64::MAX;
            let runs = self.runs(&Filter { states, ..Filter::default() }, turns.clone())?;
            let next = self.merge(&runs, Order::Earliest, turns, LOOK_AHEAD)?;
            match next.last() {
                Some((turn, _)) => self.oldest[kind].up_to = *turn,
                // Damaged rows, whose sizes are unknown, have left these bytes behind.
                None => self.tally.bytes[kind] = 0,
            }
            self.oldest[kind].queue = next.into();
        }
        Ok(self.oldest[kind].queue.front().copied())
    }

    fn forget_task(&mut self, seq: Seq, row: &FinishedRow) -> Result<()> {
        self.forget_body(Apart::Payload(seq), Some(&row.payload))?;
        self.forget_outcome(seq, row)
    }

    fn forget_superseded(&mut self, turn: i64, seq: Seq) -> Result<()> {
        match self.finished(seq)? {
            Stored::Sound(row) if row.turn == turn => self.forget_task(seq, &row),
            Stored::Damaged => self.forget_damaged(turn, seq),
            Stored::Sound(_) | Stored::Missing => self.forget_terms_of_damaged(turn),
        }
    }

    fn forget_damaged(&mut self, turn: i64, seq: Seq) -> Result<()> {
        self.run(&FINISHED.delete, [seq])?;
        self.forget_terms_of_damaged(turn)?;
        self.forget_body(Apart::Payload(seq), None)?;
        if !self.outlives_its_task(turn)? {
            self.forget_body(Apart::Output { turn }, None)?;
        }
        Ok(())
    }

    /// Forgets the deliveries that were given up before `oldest`, and those above `target` bytes.
    fn prune_given_up(&mut self, target: u64, oldest: Timestamp, portion: Portion) -> Result<bool> {
        let most_written = self.written() + portion.bytes;
        for _ in 0..portion.rows {
            let crowded = self.tally.given_up_bytes.max(0) as u64 > target;
            let before = if crowded { Timestamp::from_millis(i64::MAX) } else { oldest };
            if !self.forget_given_up(before)? {
                return Ok(false);
            } else if self.written() >= most_written {
                break;
            }
        }
        Ok(true)
    }
}
