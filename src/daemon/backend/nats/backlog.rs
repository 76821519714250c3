//! One pool's backlog as this daemon knows it: its settings, its streams, and its latest counts.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant, SystemTime};

use arc_swap::{ArcSwap, ArcSwapOption};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::connection::{PATIENCE, away};
use super::notes::{CANCELLED, Notes};
use super::old_cluster::{OldCluster, needs_atomic_swap};
use super::provide;
use super::remembered::{Memory, Remembered};
use super::share::{Gauge, Identity, Share};
use super::streams::{Counts, Stream, Streams};
use super::wanted::Wanted;
use crate::daemon::backend::interface::Undelivered;
use crate::daemon::backend::runner::Runner;
use crate::daemon::task::{Result, TaskError, Timestamp};

/// What this daemon knows of the room in the backlog.
#[derive(Default)]
pub struct Capacity {
    pub counts: Counts,
    /// When that count began.
    pub counted: Option<Instant>,
    /// The bytes of the tasks with keys that this daemon has sent since.
    pub uncounted: u64,
    /// The highest number that a message is known to have.
    pub last: u64,
    /// This daemon's messages that have no number yet.
    pub in_flight: u64,
    /// Submitters that found no room.
    pub blocked: usize,
    /// Those that wait for room in a key's line, or behind another of their key or name.
    pub blocked_apart: usize,
}

impl Capacity {
    pub fn waiters(&self) -> usize {
        self.blocked + self.blocked_apart
    }
}

/// What is amiss although NATS answers.
#[derive(Clone, Default, PartialEq)]
pub struct Troubles {
    /// Why the table of machines could not be read or stored.
    pub table: Option<String>,
    /// Why the streams do not have the limits that the files ask for.
    pub retention: Option<String>,
}

/// When a waiting task was last cancelled.
#[derive(Default)]
struct LastCancel {
    /// By NATS's clock, with the connection over which that was looked up.
    known: Option<(Timestamp, u64)>,
    /// Counts the times that it was forgotten, each of which voids a look that is under way.
    forgotten: u64,
}

pub struct Backlog {
    pub notes: Notes,
    pub runner: Arc<dyn Runner>,
    pub wanted: ArcSwap<Wanted>,
    pub consumers: ArcSwap<Vec<String>>,
    pub capacity: Mutex<Capacity>,
    pub share: Share,
    pub remembered: Remembered,
    /// Whether this machine's last daemon shared the pool and did not stop cleanly.
    pub follows_crash: bool,
    pub troubles: Mutex<Troubles>,
    /// The messages that this daemon has in hand.
    pub in_hand: Gauge,
    /// Fires when this machine may have room for more tasks.
    pub freed: Notify,
    /// The stream of the callbacks at the last look.
    callbacks: Mutex<Counts>,
    /// Its messages for each callback.
    by_callback: Mutex<HashMap<String, usize>>,
    old_cluster: ArcSwapOption<OldCluster>,
    last_cancel: Mutex<LastCancel>,
    closed: AtomicBool,
    /// Whether a pool that is no longer shared had nothing left at the last look.
    was_empty: AtomicBool,
    /// The settings that the streams were last made to fit, and over which connection, since NATS
    /// may come back without its data.
    provided: ArcSwapOption<(Arc<Wanted>, u64)>,
    providing: tokio::sync::Mutex<()>,
}

impl Backlog {
    pub fn new(notes: Notes, runner: Arc<dyn Runner>, wanted: Wanted, who: Identity) -> Self {
        let remembered = Remembered::load(&wanted.service.state_dir, &notes.0.pool);
        let backlog = Self {
            notes,
            runner,
            wanted: ArcSwap::from_pointee(wanted),
            consumers: Default::default(),
            capacity: Default::default(),
            share: Share::new(who, remembered.get().unwrap_or_default()),
            follows_crash: remembered.get().is_some_and(|it| it.backlog.is_none()),
            remembered,
            troubles: Default::default(),
            in_hand: Default::default(),
            freed: Default::default(),
            callbacks: Default::default(),
            by_callback: Default::default(),
            old_cluster: Default::default(),
            last_cancel: Default::default(),
            closed: Default::default(),
            was_empty: Default::default(),
            provided: Default::default(),
            providing: Default::default(),
        };
        backlog.follow_wanted();
        backlog
    }

    pub fn reconfigure(&self, wanted: Wanted) {
        self.wanted.store(Arc::new(wanted));
        self.follow_wanted();
    }

    fn follow_wanted(&self) {
        let wanted = self.wanted.load();
        let file = wanted.file(&self.streams().connection.settings);
        self.remembered.update(|memory| {
            let memory = memory.or_else(|| wanted.is_shared().then(Memory::default));
            memory.map(|it| Memory {
                backlog: None,
                finished: it.finished.filter(|_| !wanted.is_shared()),
                retention: it.retention.max(file.retention),
                ..it
            })
        });
        self.share.reconfigure(file, self.runner.pool_to_limit(self.name()));
    }

    /// Follows the end of the last task that will run here.
    pub fn close(&self) {
        self.closed.store(true, Relaxed);
    }

    pub fn is_closed(&self) -> bool {
        self.closed.load(Relaxed)
    }

    pub fn streams(&self) -> &Streams {
        &self.notes.0
    }

    pub fn name(&self) -> &str {
        &self.streams().pool
    }

    /// The unfinished tasks on all machines, at the last look.
    pub fn unfinished(&self) -> u64 {
        self.capacity.lock().counts.messages
    }

    pub fn undelivered(&self) -> Undelivered {
        let counts = self.callbacks.lock();
        Undelivered { count: counts.messages, bytes: counts.bytes }
    }

    /// The outcomes that waited for one callback at the last look.
    pub fn undelivered_to(&self, callback: &str) -> u64 {
        self.by_callback.lock().get(callback).map_or(0, |count| *count as u64)
    }

    /// Whether no task may start until some outcomes are delivered. If none of them is for a callback
    /// in this daemon's file, there is nothing to wait for.
    pub fn has_full_callbacks(&self) -> bool {
        let wanted = self.wanted.load();
        self.undelivered().fills(wanted.service.backlog_size)
            && wanted.pool.callbacks.keys().any(|name| self.undelivered_to(name) > 0)
    }

    /// Whether no shared task may start here, for a cause that the local pool knows nothing of.
    pub fn is_barred(&self) -> bool {
        self.check_cluster(false).is_err()
            || self.has_full_callbacks()
            || self.share.member(|member| member.is_on_its_own())
    }

    /// Fails if this NATS cannot keep what the pool's settings promise, or a task's `unique` name.
    pub fn check_cluster(&self, is_unique: bool) -> Result<()> {
        let Some(cluster) = &*self.old_cluster.load() else { return Ok(()) };
        match needs_atomic_swap(self.name(), &self.wanted.load().pool) {
            Some(what) => Err(TaskError::Unavailable(cluster.refusal(&what))),
            None if is_unique => Err(TaskError::Invalid(cluster.refusal("unique"))),
            None => Ok(()),
        }
    }

    /// The consumers of the tasks, or of the callbacks that this daemon's file names.
    pub fn consumers_of(&self, stream: Stream) -> Vec<String> {
        match stream {
            Stream::Callbacks => self.wanted.load().pool.callbacks.keys().cloned().collect(),
            _ => self.consumers.load().to_vec(),
        }
    }

    /// The shortest and the longest `ack_wait` among those, at the last look.
    pub fn ack_waits(&self, stream: Stream) -> (Duration, Duration) {
        let (own, found) = match stream {
            Stream::Callbacks => (self.ack_wait(), self.callbacks.lock().ack_waits),
            _ => (self.ack_wait(), self.capacity.lock().counts.ack_waits),
        };
        found.unwrap_or((own, own))
    }

    fn ack_wait(&self) -> Duration {
        self.streams().connection.settings.ack_wait
    }

    /// Whether a message stored at this time may belong to a task that was cancelled.
    pub fn may_be_cancelled(&self, published: Timestamp) -> bool {
        let (known, present) = (self.last_cancel.lock().known, self.streams().connection.number());
        known.is_none_or(|(last, connection)| published <= last || connection != present)
    }

    /// Has every message checked until the next look, since a cancel may have been marked.
    pub fn forget_last_cancel(&self) {
        let mut last = self.last_cancel.lock();
        (last.known, last.forgotten) = (None, last.forgotten + 1);
    }

    /// Whether this daemon shares the pool, or has yet to see the end of the backlog from when it
    /// did. Any other has only a pool of the same name, and must leave the shared one alone.
    pub fn is_ours(&self) -> bool {
        self.remembered.get().is_some_and(|memory| memory.finished.is_none())
    }

    /// The same, or whether outcomes from that time may still be retained.
    pub fn is_remembered(&self) -> bool {
        self.remembered.get().is_some()
    }

    /// Takes in a look at the backlog. Two that find it empty end this daemon's part in a pool that
    /// it no longer shares, and the pool is forgotten once its outcomes or its streams are gone.
    pub fn note_empty(&self, is_empty: bool) {
        self.remembered.update(|memory| {
            let (wanted, now) = (self.wanted.load(), Timestamp::now());
            let is_over = self.was_empty.swap(is_empty, Relaxed) && is_empty && !wanted.is_shared();
            let finished = memory?.finished.or(is_over.then_some(now));
            let is_deleted = is_empty && self.consumers.load().is_empty();
            let is_stale = |at| wanted.left || is_deleted || now.since(at) >= wanted.service.retain;
            Some(Memory { finished, ..memory? }).filter(|_| !finished.is_some_and(is_stale))
        });
    }

    /// Has this daemon see to the backlog again, since it is adding to it. This comes before that,
    /// in case it dies, and after, in case a look has found the backlog empty meanwhile.
    pub fn reopen(&self) {
        self.remembered.update(|memory| {
            self.was_empty.store(false, Relaxed);
            Some(Memory { finished: None, ..memory.unwrap_or_default() })
        });
    }

    /// Whether it has tasks or is to get some. A pool that is no longer shared finishes its backlog.
    pub fn is_active(&self) -> bool {
        self.wanted.load().pool.shared || self.unfinished() > 0 && self.is_ours()
    }

    /// Whether NATS has, or is about to have, streams for this pool that are this daemon's to use.
    pub fn exists(&self) -> bool {
        self.wanted.load().pool.shared || self.is_remembered() && !self.consumers.load().is_empty()
    }

    /// Keeps the streams in shape and the counts fresh.
    pub async fn refresh(&self) -> Result<()> {
        let wanted = self.wanted.load_full();
        let shared = wanted.is_shared();
        if shared {
            self.provide().await?;
        }
        let consumers = self.streams().consumers().await?;
        if shared && consumers.is_empty() {
            // Somebody has deleted the stream.
            self.doubt_streams();
            self.provide().await?;
        } else {
            self.consumers.store(Arc::new(consumers));
        }
        self.count().await?;
        // Outcomes may wait for a callback that the file no longer names.
        if self.exists() {
            let names = self.consumers_of(Stream::Callbacks);
            let counts = self.streams().count(Stream::Callbacks, &names).await?;
            *self.callbacks.lock() = counts;
            let by_callback = match counts.messages {
                0 => HashMap::new(),
                _ => self.streams().subjects(Stream::Callbacks, ">").await?,
            };
            *self.by_callback.lock() = by_callback;
            let (forgotten, connection) =
                (self.last_cancel.lock().forgotten, self.streams().connection.number());
            let mark = self.streams().last(Stream::Notes, CANCELLED).await?;
            let at = mark.map_or(SystemTime::UNIX_EPOCH, |mark| mark.time.into());
            let mut last = self.last_cancel.lock();
            last.known = (last.forgotten == forgotten).then(|| (at.into(), connection));
        }
        Ok(())
    }

    /// Has the next use of the streams make any that somebody has deleted.
    pub fn doubt_streams(&self) {
        self.provided.store(None);
    }

    /// Makes the streams and consumers that the settings need, unless they are known to exist.
    pub async fn provide(&self) -> Result<()> {
        if self.is_provided() { Ok(()) } else { Box::pin(self.make_streams()).await }
    }

    fn is_provided(&self) -> bool {
        self.provided.load().as_deref().is_some_and(|(wanted, number)| {
            Arc::ptr_eq(wanted, &self.wanted.load())
                && *number == self.streams().connection.number()
        })
    }

    async fn make_streams(&self) -> Result<()> {
        let (streams, connection) = (self.streams(), &self.streams().connection);
        let providing = tokio::time::timeout(PATIENCE, self.providing.lock()).await;
        let _providing = providing.map_err(|_| away("its streams are not ready"))?;
        if !self.is_provided() {
            connection.client().await?;
            let (wanted, number) = (self.wanted.load_full(), connection.number());
            provide::provide(streams, &wanted.pool, wanted.retention(&connection.settings)).await?;
            self.old_cluster.store(OldCluster::of(streams).await?.map(Arc::new));
            self.consumers.store(Arc::new(streams.consumers().await?));
            self.count().await?;
            self.provided.store(Some(Arc::new((wanted, number))));
        }
        Ok(())
    }

    /// Counts the backlog, and returns its unfinished tasks.
    pub async fn count(&self) -> Result<u64> {
        let began = Instant::now();
        let counts =
            Box::pin(self.streams().count(Stream::Tasks, &self.consumers.load_full())).await?;
        let mut capacity = self.capacity.lock();
        if capacity.counted.is_none_or(|counted| counted < began) {
            (capacity.counts, capacity.counted, capacity.last) = (counts, Some(began), counts.last);
            capacity.uncounted = 0;
        }
        Ok(counts.messages)
    }
}
