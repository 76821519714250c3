//! What memory holds about a pool's unfinished tasks. The journal holds the rest.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use bytes::Bytes;
use tokio::sync::oneshot;

use super::store::{LiveRow, Seq};
use crate::Ticket;
use crate::daemon::task::{StateName, Task, Timestamp};

/// New tasks keep their rows in memory up to this many bytes, and reading ahead may double it.
const CACHE_BYTES: usize = 2 << 20;

/// Where an unfinished task is.
#[derive(Clone, Copy)]
pub enum Place {
    /// Only in the journal, since its pool is not running.
    Parked,
    Pool(Ticket),
    /// In the pool, which has been told to cancel it.
    Cancelling,
    /// Its outcome is on the way to the disk.
    Ending,
}

/// An attempt under way.
#[derive(Clone, Copy)]
pub struct Running {
    pub earlier_attempts: u32,
    pub since: Timestamp,
}

/// A request that waits for a task to end.
pub struct Watcher {
    pub reply: oneshot::Sender<Box<(Task, Bytes)>>,
    /// Whether the end deserves a sync of its own.
    pub urgent: bool,
}

#[derive(Default)]
pub struct LiveTasks {
    places: BTreeMap<Seq, Place>,
    /// Tasks that were delayed or backing off, until they start.
    delayed: BTreeSet<Seq>,
    running: BTreeMap<Seq, Running>,
    watchers: HashMap<Seq, Vec<Watcher>>,
    cache: BTreeMap<Seq, Box<LiveRow>>,
    cached_bytes: usize,
}

impl LiveTasks {
    pub fn len(&self) -> u64 {
        self.places.len() as u64
    }

    pub fn place(&self, seq: Seq) -> Option<Place> {
        self.places.get(&seq).copied()
    }

    pub fn running(&self, seq: Seq) -> Option<Running> {
        self.running.get(&seq).copied()
    }

    pub fn enter(&mut self, seq: Seq, place: Place, delayed: bool) {
        self.places.insert(seq, place);
        if delayed {
            self.delayed.insert(seq);
        }
    }

    pub fn start(&mut self, seq: Seq, running: Running) {
        self.delayed.remove(&seq);
        self.running.insert(seq, running);
    }

    /// Notes that a task that had a worker waits again.
    pub fn put_back(&mut self, seq: Seq, delayed: bool) {
        self.running.remove(&seq);
        if delayed {
            self.delayed.insert(seq);
        }
    }

    /// Notes that a task has ended, and says whether somebody is in a hurry to know.
    pub fn ending(&mut self, seq: Seq) -> bool {
        self.places.insert(seq, Place::Ending);
        self.watchers.get(&seq).is_some_and(|all| all.iter().any(|watcher| watcher.urgent))
    }

    /// Forgets a task whose end is on disk, and returns who waits for it.
    pub fn remove(&mut self, seq: Seq) -> Vec<Watcher> {
        self.places.remove(&seq);
        self.delayed.remove(&seq);
        self.running.remove(&seq);
        self.take_row(seq);
        self.watchers.remove(&seq).unwrap_or_default()
    }

    pub fn watch(&mut self, seq: Seq, watcher: Watcher) {
        self.watchers.entry(seq).or_default().push(watcher);
    }

    /// Forgets those who have stopped waiting for a task.
    pub fn sweep(&mut self, seq: Seq) {
        let Some(watchers) = self.watchers.get_mut(&seq) else { return };
        watchers.retain(|watcher| !watcher.reply.is_closed());
        if watchers.is_empty() {
            self.watchers.remove(&seq);
        }
    }

    /// The newest tasks below `before` that may be in `state`.
    pub fn candidates(&self, state: Option<StateName>, before: Seq, limit: usize) -> Vec<Seq> {
        fn newest<'a>(all: impl DoubleEndedIterator<Item = &'a Seq>, limit: usize) -> Vec<Seq> {
            all.rev().take(limit).copied().collect()
        }
        match state {
            Some(StateName::Scheduled) => newest(self.delayed.range(..before), limit),
            Some(StateName::Running) => newest(self.running.range(..before).map(|t| t.0), limit),
            _ => newest(self.places.range(..before).map(|task| task.0), limit),
        }
    }

    pub fn take_row(&mut self, seq: Seq) -> Option<Box<LiveRow>> {
        self.cache.remove(&seq).inspect(|row| self.cached_bytes -= row.size())
    }

    /// Keeps a waiting task's row if there is room, which there is unless the backlog is long.
    pub fn offer_row(&mut self, seq: Seq, mut row: Box<LiveRow>) {
        self.take_row(seq);
        if self.cached_bytes + row.size() <= CACHE_BYTES {
            // The submitter's own bytes count against the budget for requests until they are freed.
            row.payload = Bytes::copy_from_slice(&row.payload);
            self.keep_row(seq, row);
        }
    }

    /// Keeps a row that was read ahead. If wrong guesses have filled the cache, it starts afresh.
    pub fn keep_row(&mut self, seq: Seq, row: Box<LiveRow>) {
        self.take_row(seq);
        if self.cached_bytes + row.size() > 2 * CACHE_BYTES {
            (self.cache, self.cached_bytes) = Default::default();
        }
        self.cached_bytes += row.size();
        self.cache.insert(seq, row);
    }

    /// The waiting tasks next in line after `seq` whose rows are not in memory.
    pub fn ahead(&self, seq: Seq, limit: usize) -> Vec<Seq> {
        let mut next = Vec::from_iter(self.places.range(seq + 1..).take(limit).map(|task| *task.0));
        next.retain(|seq| !self.cache.contains_key(seq) && !self.delayed.contains(seq));
        next.retain(|seq| !self.running.contains_key(seq));
        next
    }
}
