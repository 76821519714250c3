//! What waits for the journal's thread, and whether that can write.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Instant;

use parking_lot::{Condvar, Mutex, MutexGuard};
use tokio::sync::oneshot;

use super::company::Company;
use crate::daemon::backend::journal::file::JournalFile;
use crate::daemon::backend::journal::store::{Result, Retention, Store};
use crate::daemon::task::TaskError;

/// What a write counts for, beyond its own bytes.
const WRITE_BYTES: usize = 512;
/// The fewest background writes that a commit takes, if there are so many.
const BACKGROUND_WRITES: usize = 4096;

/// A change to the journal, and what follows from it.
pub trait Write: Send {
    /// Makes the change. It may be called again if the commit fails.
    fn apply(&mut self, store: &mut Store) -> Result<()>;

    /// Runs once the change is on disk, in the order of the writes, and before any later read.
    fn synced(self: Box<Self>) {}

    /// Whether [`apply`](Self::apply) may run beside the `synced` of earlier writes, since it looks
    /// at nothing that those change.
    fn is_self_contained(&self) -> bool {
        false
    }

    /// Runs in its place for a request that could not be written.
    fn refused(self: Box<Self>, _why: TaskError) {}

    /// The bytes that it holds, and adds to the journal.
    fn bytes(&self) -> usize {
        0
    }
}

impl<F: FnMut(&mut Store) -> Result<()> + Send> Write for F {
    fn apply(&mut self, store: &mut Store) -> Result<()> {
        self(store)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// Somebody waits for it, and can be refused.
    Request,
    /// Something has happened, so it is tried until it works.
    Record,
    /// A record that later writes may overtake, so that a flood of them delays nobody.
    Background,
}

pub struct Queued {
    pub write: Box<dyn Write>,
    pub bytes: usize,
    pub kind: Kind,
    /// Rises in the order of arrival.
    pub number: u64,
}

impl Queued {
    pub fn is_new_task(&self) -> bool {
        self.kind == Kind::Request && self.bytes > WRITE_BYTES
    }
}

pub type Read = Box<dyn FnOnce(&mut JournalFile) + Send>;

pub struct InboxState {
    writes: VecDeque<Queued>,
    background: VecDeque<Queued>,
    arrivals: u64,
    pub reads: Vec<Read>,
    /// Whether the writes are to be committed at once.
    pub at_once: bool,
    pub company: Company,
    thread: Thread,
    pub retention: Retention,
    /// Why nothing can be written, while it cannot.
    unwritable: Option<String>,
    /// Why new tasks are refused although the backlog goes on, while they are.
    no_new_tasks: Option<String>,
    pub closing: Option<oneshot::Sender<()>>,
    pub closed: bool,
}

impl InboxState {
    pub fn unwritten(&self) -> usize {
        self.writes.len() + self.background.len()
    }

    fn lane(&mut self, kind: Kind) -> &mut VecDeque<Queued> {
        if kind == Kind::Background { &mut self.background } else { &mut self.writes }
    }

    fn refusal(&self, queued: &Queued) -> Option<TaskError> {
        let unwritable_now = self.unwritable.as_ref().filter(|_| queued.kind == Kind::Request);
        unwritable_now
            .or(self.no_new_tasks.as_ref().filter(|_| queued.is_new_task()))
            .map(unwritable)
    }
}

/// What the thread is doing, which says whether it must be woken.
#[derive(Clone, Copy, PartialEq)]
enum Thread {
    Busy,
    /// It will look again by the time of its next commit.
    Lingering,
    Asleep,
}

pub struct Inbox {
    pub state: Mutex<InboxState>,
    wake: Condvar,
    /// The bytes of the writes that wait, but for those in the background.
    pub bytes: AtomicUsize,
    /// These say without the lock that there is a reason in `unwritable`, and in either field.
    failing: AtomicBool,
    refusing: AtomicBool,
}

impl Inbox {
    pub fn new(retention: Retention) -> Self {
        let state = Mutex::new(InboxState {
            writes: VecDeque::new(),
            background: VecDeque::new(),
            arrivals: 0,
            reads: Vec::new(),
            at_once: false,
            company: Company::new(),
            thread: Thread::Busy,
            retention,
            unwritable: None,
            no_new_tasks: None,
            closing: None,
            closed: false,
        });
        let (wake, bytes, failing, refusing) = Default::default();
        Self { state, wake, bytes, failing, refusing }
    }

    pub fn push(&self, write: Box<dyn Write>, kind: Kind, urgent: bool) {
        let bytes = if kind == Kind::Background { 0 } else { WRITE_BYTES + write.bytes() };
        let mut state = self.state.lock();
        let queued = Queued { write, bytes, kind, number: state.arrivals };
        if let Some(why) = state.closed.then_some(TaskError::Stopping).or(state.refusal(&queued)) {
            // Unlocked first: a refused write may give back a place in a pool.
            drop(state);
            return queued.write.refused(why);
        }
        self.bytes.fetch_add(bytes, Relaxed);
        state.lane(kind).push_back(queued);
        state.arrivals += 1;
        let is_sooner = urgent && state.company.arrive();
        self.rouse(state, is_sooner);
    }

    pub fn rouse(&self, mut state: MutexGuard<InboxState>, urgent: bool) {
        if state.thread == Thread::Asleep || urgent && state.thread == Thread::Lingering {
            state.thread = Thread::Busy;
            drop(state);
            self.wake.notify_one();
        }
    }

    /// Waits until there is something to do, and says whether that includes a commit.
    pub fn wait(
        &self,
        next_commit: Instant,
        next_upkeep: Instant,
    ) -> (MutexGuard<'_, InboxState>, bool) {
        let mut state = self.state.lock();
        loop {
            let now = Instant::now();
            let awaited = state.company.due(now).filter(|_| state.unwritable.is_none());
            let next_commit = awaited.map_or(next_commit, |due| due.min(next_commit));
            let due = now >= next_commit;
            let commit = match state.unwritable {
                Some(_) => due,
                None => state.unwritten() > 0 && (due || state.at_once),
            };
            if commit || state.closed || !state.reads.is_empty() || now >= next_upkeep {
                state.thread = Thread::Busy;
                let commit = commit || state.closed;
                return (state, commit);
            }
            state.writes.shrink_to(1024);
            state.background.shrink_to(1024);
            let (thread, until) =
                if due { (Thread::Asleep, next_upkeep) } else { (Thread::Lingering, next_commit) };
            state.thread = thread;
            self.wake.wait_until(&mut state, until);
        }
    }

    /// Takes about `most` bytes of writes, and then as many of those in the background. Gives the
    /// number that somebody waits for.
    pub fn take(&self, most: usize, group: &mut Vec<Queued>) -> usize {
        let (mut state, mut bytes) = (self.state.lock(), 0);
        while let Some(queued) = state.writes.pop_front_if(|_| bytes < most) {
            bytes += queued.bytes;
            group.push(queued);
        }
        let next = state.writes.front().map_or(u64::MAX, |queued| queued.number);
        let is_due = |queued: &mut Queued| queued.number < next;
        let background = std::iter::from_fn(|| state.background.pop_front_if(is_due));
        group.extend(background.take(group.len().max(BACKGROUND_WRITES)));
        // What did not fit in the group follows it at once.
        state.at_once = state.unwritten() > 0;
        state.company.leave()
    }

    /// Returns writes that were taken and not made.
    pub fn put_back(&self, writes: impl DoubleEndedIterator<Item = Queued>) {
        let mut state = self.state.lock();
        for queued in writes.rev() {
            state.lane(queued.kind).push_front(queued);
            state.at_once = true;
        }
    }

    pub fn is_failing(&self) -> bool {
        self.failing.load(Relaxed)
    }

    /// Why new tasks are refused, while they are.
    pub fn error(&self) -> Option<String> {
        let state = self.refusing.load(Relaxed).then(|| self.state.lock())?;
        state.unwritable.clone().or_else(|| state.no_new_tasks.clone())
    }

    /// Refuses every request, or does so no longer. Says whether that is a change.
    pub fn set_unwritable(&self, why: Option<&str>) -> bool {
        self.set_reason(|state| &mut state.unwritable, why)
    }

    /// The same for new tasks alone.
    pub fn set_no_new_tasks(&self, why: Option<&str>) -> bool {
        self.set_reason(|state| &mut state.no_new_tasks, why)
    }

    fn set_reason(
        &self,
        field: fn(&mut InboxState) -> &mut Option<String>,
        why: Option<&str>,
    ) -> bool {
        let (mut state, mut refused) = (self.state.lock(), Vec::new());
        if field(&mut state).as_deref() == why {
            return false;
        }
        *field(&mut state) = why.map(String::from);
        self.failing.store(state.unwritable.is_some(), Relaxed);
        self.refusing.store(state.unwritable.is_some() || state.no_new_tasks.is_some(), Relaxed);
        for queued in std::mem::take(&mut state.writes) {
            match state.refusal(&queued) {
                Some(why) => refused.push((queued, why)),
                None => state.writes.push_back(queued),
            }
        }
        drop(state);
        for (queued, why) in refused {
            self.bytes.fetch_sub(queued.bytes, Relaxed);
            queued.write.refused(why);
        }
        true
    }
}

pub fn unwritable(cause: impl std::fmt::Display) -> TaskError {
    TaskError::Unavailable(format!("the journal cannot be written: {cause}"))
}
