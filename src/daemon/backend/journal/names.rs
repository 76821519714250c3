//! A pool's unfinished tasks by `unique` name.
//!
//! The tasks of a name stand in a line, oldest first. Only the first has a place in the pool, so no
//! two run together. Only the last takes a newer payload, so the newest payload runs last.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::store::Seq;
use crate::daemon::task::{Options, Task, Timestamp, Wait};

/// What a task that is on disk needs in order to take a place in its pool.
pub struct Waiting {
    pub seq: Seq,
    pub options: Options,
    pub wait: Wait,
    pub attempts: u32,
}

impl Waiting {
    pub fn of(seq: Seq, task: &Task) -> Self {
        let wait = task.state.wait().expect("only a waiting task is stored as live");
        Self { seq, options: task.options.clone(), wait, attempts: task.attempts }
    }
}

struct InLine {
    seq: Seq,
    /// Whether an attempt has read its payload, or is about to.
    is_taken: bool,
    /// Whether a merge into it has been decided, so that a row in memory may be stale.
    is_merged: bool,
}

#[derive(Default)]
pub struct Names {
    lines: BTreeMap<Arc<str>, Vec<InLine>>,
    of_task: BTreeMap<Seq, Arc<str>>,
    /// The tasks that are on disk, and not the first of their line.
    behind: BTreeMap<Seq, Waiting>,
}

impl Names {
    pub fn is_empty(&self) -> bool {
        self.lines.is_empty()
    }

    /// How many of the tasks that are behind another are due, and how many are not.
    pub fn count_behind(&self, now: Timestamp) -> (usize, usize) {
        let due = self.behind.values().filter(|task| task.wait.left(now).is_zero()).count();
        (due, self.behind.len() - due)
    }

    pub fn has(&self, seq: Seq) -> bool {
        self.of_task.contains_key(&seq)
    }

    /// The newest task of a name, and whether an attempt has taken its payload.
    pub fn last(&self, name: &str) -> Option<(Seq, bool)> {
        self.lines.get(name)?.last().map(|last| (last.seq, last.is_taken))
    }

    /// Puts a task at the end of its name's line, unless it is in line already.
    pub fn join(&mut self, name: &str, seq: Seq) {
        if !self.has(seq) {
            let name = self.of_task.entry(seq).or_insert(name.into()).clone();
            self.lines.entry(name).or_default().push(InLine {
                seq,
                is_taken: false,
                is_merged: false,
            });
        }
    }

    /// The line that a task is in, which is empty if it is in none.
    fn line(&self, seq: Seq) -> &[InLine] {
        self.of_task.get(&seq).and_then(|name| self.lines.get(name)).map_or(&[], Vec::as_slice)
    }

    fn line_of(&mut self, seq: Seq) -> Option<(&mut Vec<InLine>, usize)> {
        let line = self.lines.get_mut(self.of_task.get(&seq)?)?;
        let place = line.iter().position(|task| task.seq == seq)?;
        Some((line, place))
    }

    pub fn set_taken(&mut self, seq: Seq, is_taken: bool) {
        if let Some((line, place)) = self.line_of(seq) {
            line[place].is_taken = is_taken;
        }
    }

    pub fn note_merge(&mut self, seq: Seq) {
        if let Some((line, place)) = self.line_of(seq) {
            line[place].is_merged = true;
        }
    }

    pub fn is_merged(&self, seq: Seq) -> bool {
        self.line(seq).iter().any(|task| task.seq == seq && task.is_merged)
    }

    /// Whether another task of its name waits for its end.
    pub fn is_followed(&self, seq: Seq) -> bool {
        self.line(seq).last().is_some_and(|last| last.seq != seq)
    }

    /// Keeps a task until it is the first of its name, or gives it back if it is.
    pub fn hold(&mut self, task: Waiting) -> Option<Waiting> {
        let Some((_, 1..)) = self.line_of(task.seq) else { return Some(task) };
        self.behind.insert(task.seq, task);
        None
    }

    /// Takes a task out of its line, and returns the one whose turn has come with that.
    pub fn leave(&mut self, seq: Seq) -> Option<Waiting> {
        let (line, place) = self.line_of(seq)?;
        line.remove(place);
        let first = line.first().map(|task| task.seq);
        self.behind.remove(&seq);
        if let Some(name) = self.of_task.remove(&seq).filter(|_| first.is_none()) {
            self.lines.remove(&name);
        }
        self.behind.remove(&first?)
    }
}
