//! The journal's thread: commits writes in groups, runs reads, and rides out a full disk.
//!
//! It owns the only connection, and runs reads between groups. So a read sees only what is synced,
//! and sees memory as [`Write::synced`] left it.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};
use tokio::sync::oneshot;

use super::store::{Result, Retention, Store};
use crate::daemon::task::{TaskError, Timestamp};

/// How long a write that nobody waits for may wait for company.
const LINGER: Duration = Duration::from_millis(2);
/// The time between tries while the journal cannot be written.
const RETRY: Duration = Duration::from_millis(250);
/// The time between looks for tasks past their retention.
const PRUNE: Duration = Duration::from_secs(1);
/// The most in one commit, which bounds the write-ahead log.
const GROUP_BYTES: usize = 4 << 20;
/// With this much still to be written, the journal is behind.
const BEHIND_BYTES: usize = 32 << 20;
/// What a write counts for, beyond its own bytes.
const WRITE_BYTES: usize = 512;

/// A change to the journal, and what follows from it.
pub trait Write: Send {
    /// Makes the change. It is called again if the commit fails, unless the write is a request.
    fn apply(&mut self, store: &mut Store) -> Result<()>;

    /// Runs on the journal's thread once the change is on disk, before any later read.
    fn synced(self: Box<Self>) {}

    /// Runs in its place for a request that could not be written.
    fn refused(self: Box<Self>, _why: TaskError) {}

    /// The bytes of payload and output that it holds.
    fn bytes(&self) -> usize {
        0
    }
}

impl<F: FnMut(&mut Store) -> Result<()> + Send> Write for F {
    fn apply(&mut self, store: &mut Store) -> Result<()> {
        self(store)
    }
}

struct Queued {
    write: Box<dyn Write>,
    bytes: usize,
    is_request: bool,
}

type Read = Box<dyn FnOnce(&Store) + Send>;

struct Inbox {
    writes: VecDeque<Queued>,
    reads: Vec<Read>,
    /// Whether somebody waits for `writes` to be on disk.
    urgent: bool,
    thread: Thread,
    retention: Retention,
    error: Option<String>,
    closing: Option<oneshot::Sender<()>>,
    closed: bool,
}

/// What the thread is doing, which says whether it must be woken.
#[derive(Clone, Copy, PartialEq)]
enum Thread {
    Busy,
    /// It will look again within `LINGER`.
    Lingering,
    Asleep,
}

/// A handle on the journal's thread.
pub struct Writer {
    inbox: Mutex<Inbox>,
    wake: Condvar,
    unwritten: AtomicUsize,
    failing: AtomicBool,
}

impl Writer {
    /// Starts the thread. It runs within the caller's runtime, so writes may spawn tasks.
    pub fn start(store: Store, retention: Retention) -> std::io::Result<Arc<Self>> {
        let inbox = Mutex::new(Inbox {
            writes: VecDeque::new(),
            reads: Vec::new(),
            urgent: false,
            thread: Thread::Busy,
            retention,
            error: None,
            closing: None,
            closed: false,
        });
        let (wake, unwritten, failing) = Default::default();
        let journal = Arc::new(Self { inbox, wake, unwritten, failing });
        let (shared, runtime) = (journal.clone(), tokio::runtime::Handle::current());
        std::thread::Builder::new().name("journal".into()).spawn(move || {
            let _runtime = runtime.enter();
            // Without this thread every request would hang, whereas a restart recovers everything.
            if catch_unwind(AssertUnwindSafe(|| shared.serve(store))).is_err() {
                std::process::abort();
            }
        })?;
        Ok(journal)
    }

    /// Writes for somebody who can be refused: if the commit fails, it is not tried again.
    pub fn request(&self, write: impl Write + 'static) {
        self.push(Box::new(write), true, true);
    }

    /// Writes down something that has happened, trying until it works. Unless it is `urgent`, it
    /// waits a moment to share another write's sync.
    pub fn record(&self, write: impl Write + 'static, urgent: bool) {
        self.push(Box::new(write), false, urgent);
    }

    /// Reads what is on disk. The read is queued at once, even if the future is never polled.
    pub fn read<T, F>(&self, read: F) -> impl Future<Output = Result<T, TaskError>> + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce(&Store) -> Result<T> + Send + 'static,
    {
        let (reply, answer) = oneshot::channel();
        let mut inbox = self.inbox.lock();
        if !inbox.closed {
            inbox.reads.push(Box::new(move |store| drop(reply.send(read(store)))));
            self.rouse(inbox, true);
        }
        async {
            let result = answer.await.map_err(|_| TaskError::Stopping)?;
            result.map_err(|e| TaskError::Unavailable(format!("the journal cannot be read: {e}")))
        }
    }

    /// Has the next read commit what lingers before it runs.
    pub fn fresh(&self) -> &Self {
        self.inbox.lock().urgent = true;
        self
    }

    pub fn retain(&self, retention: Retention) {
        self.inbox.lock().retention = retention;
    }

    /// Why the journal cannot be written, while it cannot.
    pub fn error(&self) -> Option<String> {
        self.failing.load(Relaxed).then(|| self.inbox.lock().error.clone())?
    }

    /// How long to hold back work, if outcomes are piling up in memory.
    pub fn pause(&self) -> Option<Duration> {
        let behind = || (self.unwritten.load(Relaxed) > BEHIND_BYTES).then_some(10 * LINGER);
        self.failing.load(Relaxed).then_some(RETRY).or_else(behind)
    }

    /// Commits what is left, if it can, and closes the file.
    pub async fn close(&self) {
        let (reply, closed) = oneshot::channel();
        {
            let mut inbox = self.inbox.lock();
            if inbox.closed {
                return;
            }
            (inbox.closing, inbox.closed) = (Some(reply), true);
            self.rouse(inbox, true);
        }
        let _ = closed.await;
    }

    fn push(&self, write: Box<dyn Write>, is_request: bool, urgent: bool) {
        let bytes = WRITE_BYTES + write.bytes();
        let mut inbox = self.inbox.lock();
        let failure = inbox.error.as_ref().filter(|_| is_request).map(unwritable);
        if let Some(why) = inbox.closed.then_some(TaskError::Stopping).or(failure) {
            // Unlocked first: a refused write may give back a place in a pool.
            drop(inbox);
            return write.refused(why);
        }
        self.unwritten.fetch_add(bytes, Relaxed);
        inbox.writes.push_back(Queued { write, bytes, is_request });
        inbox.urgent |= urgent;
        self.rouse(inbox, urgent);
    }

    fn rouse(&self, mut inbox: MutexGuard<Inbox>, urgent: bool) {
        if inbox.thread == Thread::Asleep || urgent && inbox.thread == Thread::Lingering {
            inbox.thread = Thread::Busy;
            drop(inbox);
            self.wake.notify_one();
        }
    }

    fn serve(&self, mut store: Store) {
        let (mut group, mut next_commit, mut next_prune) = (vec![], Instant::now(), Instant::now());
        loop {
            let (mut inbox, commit) = self.wait(next_commit, next_prune);
            let mut bytes = 0;
            while commit && bytes < GROUP_BYTES {
                let Some(queued) = inbox.writes.pop_front() else { break };
                bytes += queued.bytes;
                group.push(queued);
            }
            // What did not fit in the group follows it at once.
            inbox.urgent = !inbox.writes.is_empty() && (commit || inbox.urgent);
            let (reads, retention) = (std::mem::take(&mut inbox.reads), inbox.retention);
            let (closed, count) = (inbox.closed, group.len());
            drop(inbox);

            if commit {
                let worked = self.commit(&mut store, &mut group);
                // From the end of the sync, so that on a slow disk too a lone client pays for one.
                next_commit = Instant::now() + if worked { LINGER } else { RETRY };
            }
            reads.into_iter().for_each(|read| read(&store));
            let failing = self.failing.load(Relaxed);
            if closed {
                let mut inbox = self.inbox.lock();
                if failing || inbox.writes.is_empty() {
                    let (lost, reply) = (inbox.writes.len(), inbox.closing.take());
                    drop((inbox, store));
                    if lost > 0 {
                        tracing::error!(
                            "{lost} records could not be written; their tasks run again"
                        );
                    }
                    return drop(reply);
                }
            } else if Instant::now() >= next_prune || store.retained_bytes() > retention.bytes {
                // Twice the group, so that pruning keeps ahead of any load.
                let prune = |store: &mut Store| {
                    store.prune(retention, Timestamp::now(), 512.max(2 * count))
                };
                let more =
                    !failing && store.commit(prune).inspect_err(|e| self.fail(e)) == Ok(true);
                next_prune = Instant::now() + if more { LINGER } else { PRUNE };
            }
        }
    }

    /// Waits until there is something to do, and says whether that includes a commit.
    fn wait(&self, next_commit: Instant, next_prune: Instant) -> (MutexGuard<'_, Inbox>, bool) {
        let mut inbox = self.inbox.lock();
        loop {
            let (now, failing) = (Instant::now(), inbox.error.is_some());
            let due = now >= next_commit;
            let commit =
                if failing { due } else { !inbox.writes.is_empty() && (due || inbox.urgent) };
            if commit || inbox.closed || !inbox.reads.is_empty() || now >= next_prune {
                inbox.thread = Thread::Busy;
                let commit = commit || inbox.closed;
                return (inbox, commit);
            }
            inbox.writes.shrink_to(1024);
            let (thread, until) =
                if due { (Thread::Asleep, next_prune) } else { (Thread::Lingering, next_commit) };
            inbox.thread = thread;
            self.wake.wait_until(&mut inbox, until);
        }
    }

    /// Commits the group and empties it. On failure its records go back to the inbox.
    fn commit(&self, store: &mut Store, group: &mut Vec<Queued>) -> bool {
        let failing = self.failing.load(Relaxed);
        let result = store.commit(|store| group.iter_mut().try_for_each(|q| q.write.apply(store)));
        if let Err(error) = result {
            let mut inbox = self.inbox.lock();
            group.drain(..).rev().for_each(|queued| inbox.writes.push_front(queued));
            drop(inbox);
            self.fail(&error);
            return false;
        }
        self.unwritten.fetch_sub(group.iter().map(|queued| queued.bytes).sum(), Relaxed);
        group.drain(..).for_each(|queued| queued.write.synced());
        if failing {
            if store.probe().is_err() {
                return false;
            }
            self.inbox.lock().error = None;
            self.failing.store(false, Relaxed);
            tracing::info!("the journal can be written again");
        }
        true
    }

    /// Refuses every request, now and until a commit works.
    fn fail(&self, error: &rusqlite::Error) {
        let mut inbox = self.inbox.lock();
        let first = inbox.error.replace(error.to_string()).is_none();
        self.failing.store(true, Relaxed);
        let refused: VecDeque<_>;
        (refused, inbox.writes) = inbox.writes.drain(..).partition(|queued| queued.is_request);
        drop(inbox);
        self.unwritten.fetch_sub(refused.iter().map(|queued| queued.bytes).sum(), Relaxed);
        refused.into_iter().for_each(|queued| queued.write.refused(unwritable(error)));
        if first {
            tracing::error!(
                "the journal cannot be written: {error}; refusing and starting no tasks"
            );
        }
    }
}

pub fn unwritable(cause: impl std::fmt::Display) -> TaskError {
    TaskError::Unavailable(format!("the journal cannot be written: {cause}"))
}
