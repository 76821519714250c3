//! What memory holds about a pool's unfinished tasks. The journal holds the rest.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use tokio::sync::oneshot;

use super::live_terms::LiveTerms;
use super::names::Names;
use super::quota::Account;
use super::store::{LiveRow, Seq};
use crate::Ticket;
use crate::daemon::backend::filter::{Count, Filter, States};
use crate::daemon::task::{Options, StateName, Task, Timestamp};

/// The most bytes of one pool's rows that are kept in memory. Other pools may leave it less.
const CACHE_BYTES: u64 = 4 << 20;

/// The ways to a search's tasks are compared by their length up to this many.
const LONG: usize = 2048;

/// Where an unfinished task is.
#[derive(Clone, Copy)]
pub enum Place {
    /// Only in the journal, since its pool is not running.
    Parked,
    /// Only in the journal, until the task before it with its `unique` name has ended.
    Behind,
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
    /// It gets no output if it must read that from the journal.
    pub reply: oneshot::Sender<Box<(Task, Option<Bytes>)>>,
    pub wants_output: bool,
    /// Whether the end deserves a sync of its own.
    pub urgent: bool,
}

pub struct LiveTasks {
    /// Each with the bytes that it counts for in `backlog`.
    places: BTreeMap<Seq, (Place, u32)>,
    backlog: Arc<Account>,
    /// Tasks that were delayed or backing off, until they start. Each is due so many microseconds
    /// after `epoch`.
    delayed: BTreeMap<Seq, u64>,
    epoch: Instant,
    pub terms: LiveTerms,
    pub names: Names,
    running: BTreeMap<Seq, Running>,
    watchers: HashMap<Seq, Vec<Watcher>>,
    cache: BTreeMap<Seq, Box<LiveRow>>,
    cached: Arc<Account>,
}

impl LiveTasks {
    pub fn new(backlog: Arc<Account>, cached: Arc<Account>) -> Self {
        let (places, delayed, terms, names, running, watchers, cache) = Default::default();
        Self {
            places,
            backlog,
            delayed,
            epoch: Instant::now(),
            terms,
            names,
            running,
            watchers,
            cache,
            cached,
        }
    }

    pub fn len(&self) -> u64 {
        self.places.len() as u64
    }

    pub fn place(&self, seq: Seq) -> Option<Place> {
        self.places.get(&seq).map(|(place, _)| *place)
    }

    /// What a live task counts for in the backlog.
    pub fn bytes(&self, seq: Seq) -> u32 {
        self.places.get(&seq).map_or(0, |(_, bytes)| *bytes)
    }

    pub fn running(&self, seq: Seq) -> Option<Running> {
        self.running.get(&seq).copied()
    }

    /// Moves a task that is live.
    pub fn set_place(&mut self, seq: Seq, place: Place) {
        self.places.entry(seq).and_modify(|entry| entry.0 = place);
    }

    /// Follows a change in the size of a live task's row.
    pub fn set_bytes(&mut self, seq: Seq, bytes: u32) {
        if let Some(place) = self.place(seq) {
            self.enter(seq, place, bytes, Duration::ZERO);
        }
    }

    pub fn enter(&mut self, seq: Seq, place: Place, bytes: u32, delay: Duration) {
        self.backlog.add(bytes.into());
        if let Some((_, before)) = self.places.insert(seq, (place, bytes)) {
            self.backlog.remove(before.into());
        }
        self.delay(seq, delay);
    }

    fn delay(&mut self, seq: Seq, delay: Duration) {
        if !delay.is_zero() {
            self.delayed.insert(seq, self.after(delay));
        }
    }

    fn after(&self, delay: Duration) -> u64 {
        self.epoch.elapsed().saturating_add(delay).as_micros().try_into().unwrap_or(u64::MAX)
    }

    /// Whether a live task's delay or backoff has yet to end.
    pub fn is_scheduled(&self, seq: Seq) -> bool {
        self.delayed.get(&seq).is_some_and(|due| *due > self.after(Duration::ZERO))
    }

    pub fn start(&mut self, seq: Seq, running: Running) {
        self.delayed.remove(&seq);
        self.running.insert(seq, running);
    }

    /// Notes that a task that had a worker waits again.
    pub fn put_back(&mut self, seq: Seq, delay: Duration) {
        self.running.remove(&seq);
        self.names.set_taken(seq, false);
        self.delay(seq, delay);
    }

    /// Notes that a task has ended, and says whether somebody is in a hurry to know.
    pub fn ending(&mut self, seq: Seq) -> bool {
        self.set_place(seq, Place::Ending);
        self.watchers.get(&seq).is_some_and(|all| all.iter().any(|watcher| watcher.urgent))
    }

    /// Forgets a task whose end is on disk, and returns who waits for it.
    pub fn remove(&mut self, seq: Seq, options: Option<&Options>) -> Vec<Watcher> {
        self.terms.remove(seq, options);
        self.backlog.remove(self.places.remove(&seq).map_or(0, |(_, bytes)| bytes.into()));
        self.delayed.remove(&seq);
        self.running.remove(&seq);
        self.take_row(seq);
        self.watchers.remove(&seq).unwrap_or_default()
    }

    pub fn is_watched(&self, seq: Seq) -> bool {
        self.watchers.contains_key(&seq)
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

    /// The tasks within a range that have the filter's terms and one of its states, newest first.
    pub fn matching(
        &self,
        filter: &Filter,
        within: Range<Seq>,
    ) -> impl Iterator<Item = (Seq, StateName)> + use<'_> {
        type Tasks<'a> = Box<dyn Iterator<Item = Seq> + 'a>;
        fn newest<'a, T>(all: &'a BTreeMap<Seq, T>, within: &Range<Seq>) -> Tasks<'a> {
            Box::new(all.range(within.clone()).rev().map(|(seq, _)| *seq))
        }
        let (states, now) = (filter.states, self.after(Duration::ZERO));
        let terms = Vec::from_iter(filter.terms().map(|term| self.terms.tasks_with(term)));
        // Way N goes through the tasks with term N, and the last way through those in a state.
        let unfinished = States::UNFINISHED.iter().filter(|state| states.has(*state));
        let unfinished = Vec::from_iter(unfinished);
        let way = |n: usize| match (terms.get(n), &*unfinished) {
            (Some(term), _) => Box::new(term.newest(&within)) as Tasks,
            (None, []) => Box::new(std::iter::empty()),
            (None, [StateName::Scheduled]) => newest(&self.delayed, &within),
            (None, [StateName::Running]) => newest(&self.running, &within),
            (None, _) => newest(&self.places, &within),
        };
        let ways = (0..=terms.len()).filter(|_| !terms.is_empty());
        let shortest = ways.min_by_key(|n| way(*n).take(LONG).count()).unwrap_or(0);
        let (tasks, mut others) = (way(shortest), terms.clone());
        if shortest < others.len() {
            others.remove(shortest);
        }
        let state = move |seq: Seq| match self.delayed.get(&seq) {
            Some(due) if *due > now => StateName::Scheduled,
            _ if self.running.contains_key(&seq) => StateName::Running,
            _ => StateName::Queued,
        };
        let tasks = tasks.filter(move |seq| others.iter().all(|term| term.contains(*seq)));
        tasks.map(move |seq| (seq, state(seq))).filter(move |(_, state)| states.has(*state))
    }

    /// Counts what [`matching`](Self::matching) gives.
    pub fn count(&self, filter: &Filter, within: Range<Seq>) -> Count {
        let mut count = Count::default();
        if filter.terms().next().is_some() || filter.has_times() {
            self.matching(filter, within).for_each(|(_, state)| count.add(state, 1));
            return count;
        }
        let now = self.after(Duration::ZERO);
        let scheduled = self.delayed.values().filter(|due| **due > now).count() as u64;
        let running = self.running.len() as u64;
        let all = [scheduled, self.len().saturating_sub(scheduled + running), running];
        for (state, tasks) in States::UNFINISHED.iter().zip(all) {
            count.add(state, if filter.states.has(state) { tasks } else { 0 });
        }
        count
    }

    pub fn take_row(&mut self, seq: Seq) -> Option<Box<LiveRow>> {
        self.cache.remove(&seq).inspect(|row| self.cached.remove(row.size() as u64))
    }

    fn cache_room(&self) -> usize {
        self.cached.room().min(CACHE_BYTES.saturating_sub(self.cached.used())) as usize
    }

    /// Keeps a waiting task's row if there is room, which there is unless the backlog is long. As
    /// much again is left for reading ahead.
    pub fn offer_row(&mut self, seq: Seq, mut row: Box<LiveRow>) {
        self.take_row(seq);
        if self.cached.used() as usize + 2 * row.size() <= self.cache_room() {
            // The submitter's own bytes count against the budget for requests until they are freed.
            row.payload = Bytes::copy_from_slice(&row.payload);
            self.keep_row(seq, row);
        }
    }

    /// The bytes, up to `wanted`, that may be read ahead. If wrong guesses have filled the cache,
    /// it starts afresh.
    pub fn room_to_read_ahead(&mut self, wanted: usize) -> usize {
        if self.cache_room() < wanted.min(self.cached.used() as usize / 2) {
            self.cached.remove(self.cached.used());
            self.cache.clear();
        }
        self.cache_room().min(wanted)
    }

    /// Keeps a row for which there is room.
    pub fn keep_row(&mut self, seq: Seq, row: Box<LiveRow>) {
        self.take_row(seq);
        self.cached.add(row.size() as u64);
        self.cache.insert(seq, row);
    }

    /// The waiting tasks next in line after `seq` whose rows are not in memory.
    pub fn ahead(&self, seq: Seq, limit: usize) -> Vec<Seq> {
        let mut next = Vec::from_iter(self.places.range(seq + 1..).take(limit).map(|task| *task.0));
        next.retain(|seq| !self.cache.contains_key(seq) && !self.delayed.contains_key(seq));
        next.retain(|seq| !self.running.contains_key(seq));
        next
    }
}
