//! Accepted tasks that have not ended. One that is running is stored as it was before it started.

use std::time::Duration;

use bytes::Bytes;
use rusqlite::{Result, Row};

use super::bodies::{Apart, Body};
use super::columns::{self, int, time};
use super::rows::{LIVE, Stored};
use super::tables::{OVERHEAD, Seq, Store, each};
use crate::daemon::task::{Options, Task, TaskState, Timestamp, Wait};

/// All that is needed to run a task.
pub struct LiveRow {
    pub task: Task,
    pub payload: Bytes,
}

impl LiveRow {
    pub fn backlog_bytes(&self) -> u32 {
        backlog_bytes(self.task.size(), self.payload.len())
    }

    /// About the bytes that it takes in memory.
    pub fn size(&self) -> usize {
        size_of::<Self>() + 64 + self.task.size() + self.payload.len()
    }
}

/// What counts against `backlog_size` for a task with this many bytes of texts and of payload.
pub fn backlog_bytes(texts: usize, payload: usize) -> u32 {
    (OVERHEAD + texts + payload) as u32
}

/// What the scheduler needs to take a task back.
pub struct Unfinished<'a> {
    pub seq: Seq,
    pub pool: &'a str,
    pub options: Options,
    pub wait: Wait,
    pub attempts: u32,
    pub cancelling: bool,
    /// See [`backlog_bytes`].
    pub bytes: u32,
}

impl Store {
    pub fn add_live(&self, seq: Seq, task: &Task, payload: &Bytes) -> Result<()> {
        self.put_live(seq, task, &self.add_body(Apart::Payload(seq), payload)?)
    }

    pub(super) fn put_live(&self, seq: Seq, task: &Task, payload: &Body) -> Result<()> {
        let Wait { since, due } = task.state.wait().expect("only a waiting task is stored as live");
        let state = [time(since), time(due), int(task.crashes), int(task.cancelling)];
        let options = columns::options_json(&task.options);
        let task = columns::of_task(seq, task, &options);
        self.put(&LIVE, &[&task, &state, &payload.columns()], &[payload.inline()])
    }

    /// Changes a task, and returns it. A damaged row stays as it is, to be noticed later.
    fn change_live(&self, seq: Seq, change: impl FnOnce(&mut Task)) -> Result<Option<Task>> {
        let Some((mut task, payload)) = self.live(seq)?.sound() else { return Ok(None) };
        change(&mut task);
        self.put_live(seq, &task, &payload).map(|()| Some(task))
    }

    /// Records an attempt that another will follow, or a change of options.
    pub fn update_live(&self, seq: Seq, task: &Task) -> Result<()> {
        let update = |old: &mut Task| *old = Task { cancelling: old.cancelling, ..task.clone() };
        self.change_live(seq, update).map(drop)
    }

    /// Stores a live task with another payload than the `old` one.
    pub fn replace_payload(&self, seq: Seq, task: &Task, old: &Body, new: &Bytes) -> Result<()> {
        self.forget_body(Apart::Payload(seq), Some(old))?;
        self.add_live(seq, task, new)
    }

    /// Marks a task so that it does not run again after a restart. Returns its pool, if it is live.
    pub fn mark_cancelling(&self, seq: Seq) -> Result<Option<String>> {
        let marked = self.change_live(seq, |task| task.cancelling = true)?;
        Ok(marked.or(self.damaged_live(seq)?).map(|task| task.pool))
    }

    pub fn count_crash(&self, tasks: &[Seq]) -> Result<()> {
        tasks.iter().try_for_each(|seq| self.change_live(*seq, |task| task.crashes += 1).map(drop))
    }

    pub fn live(&self, seq: Seq) -> Result<Stored<(Task, Body)>> {
        self.get(&LIVE, seq, |row| {
            let task = columns::task(row, self.id(seq), TaskState::after(columns::wait(row, 8)?))?;
            let task = Task { crashes: row.get(10)?, cancelling: row.get(11)?, ..task };
            Ok((task, Body::read(row, 12, 15)?))
        })
    }

    /// A task and its payload, unless either is damaged or lost, or they have over `most` bytes.
    pub fn live_row(&self, seq: Seq, most: usize) -> Result<Option<LiveRow>> {
        let Some((task, payload)) = self.live(seq)?.sound() else { return Ok(None) };
        if task.size() + payload.size() > most {
            return Ok(None);
        }
        Ok(self.body(Apart::Payload(seq), &payload)?.map(|payload| LiveRow { task, payload }))
    }

    /// What can be made out of a damaged row: enough to say that the task failed, but not to run it.
    pub fn damaged_live(&self, seq: Seq) -> Result<Option<Task>> {
        self.first(&LIVE.select, [seq], |row| {
            let accepted = row.get(2).unwrap_or(Timestamp::now());
            let (options, wait) =
                (row.get(5).unwrap_or_default(), Wait::new(accepted, Duration::ZERO));
            Ok(Task::new(self.id(seq), damaged_pool(row), options, wait))
        })
    }

    /// Visits every live task, oldest first. Returns the damaged ones, each with its likely pool.
    pub fn each_unfinished(&self, mut visit: impl FnMut(Unfinished)) -> Result<Vec<(Seq, String)>> {
        let mut damaged = Vec::new();
        each(&self.db, "SELECT * FROM live", |row| {
            let seq = row.get(0)?;
            if !LIVE.is_sound(row) {
                damaged.push((seq, damaged_pool(row)));
                return Ok(());
            }
            let text = |column| Result::<_>::Ok(row.get_ref(column)?.as_str().unwrap_or_default());
            let (pool, options) = (text(1)?, row.get::<_, Options>(5)?);
            let texts = pool.len() + options.size() + text(6)?.len() + text(7)?.len();
            visit(Unfinished {
                seq,
                pool,
                options,
                wait: columns::wait(row, 8)?,
                attempts: row.get(3)?,
                cancelling: row.get(11)?,
                bytes: backlog_bytes(texts, row.get::<_, u32>(12)? as usize),
            });
            Ok(())
        })?;
        Ok(damaged)
    }
}

fn damaged_pool(row: &Row) -> String {
    let name = row.get_ref_unwrap(1).as_str().ok();
    let is_plain = |name: &&str| name.len() <= 128 && name.bytes().all(|b| b.is_ascii_graphic());
    name.filter(is_plain).filter(|name| !name.is_empty()).unwrap_or("unknown").into()
}
