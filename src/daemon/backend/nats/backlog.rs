//! One pool's backlog as this daemon knows it: its settings, its streams, and its latest counts.

use std::sync::Arc;
use std::time::{Instant, SystemTime};

use arc_swap::{ArcSwap, ArcSwapOption};
use parking_lot::Mutex;

use super::connection::{PATIENCE, away};
use super::notes::{CANCELLED, Notes};
use super::streams::{Counts, Stream, Streams};
use crate::config::{PoolSettings, ServiceSettings};
use crate::daemon::backend::interface::Undelivered;
use crate::daemon::backend::runner::Runner;
use crate::daemon::task::{Result, Timestamp};

/// What this daemon's file says, or last said, of the pool.
pub struct Wanted {
    pub pool: PoolSettings,
    pub service: ServiceSettings,
    /// Whether the pool has left the file.
    pub left: bool,
}

/// What this daemon knows of the room in the backlog.
#[derive(Default)]
pub struct Capacity {
    pub counts: Counts,
    /// When that count began.
    pub counted: Option<Instant>,
    /// The highest number that a message is known to have.
    pub last: u64,
    /// This daemon's messages that have no number yet.
    pub in_flight: u64,
    /// Submitters that found no room.
    pub blocked: usize,
}

pub struct Backlog {
    pub notes: Notes,
    pub runner: Arc<dyn Runner>,
    pub wanted: ArcSwap<Wanted>,
    pub consumers: ArcSwap<Vec<String>>,
    pub capacity: Mutex<Capacity>,
    /// The outcomes that waited for the pool's callbacks at the last look.
    undelivered: Mutex<Undelivered>,
    /// When a waiting task was last cancelled, by NATS's clock, once that has been looked up.
    last_cancel: Mutex<Option<Timestamp>>,
    /// The settings that the streams were last made to fit, and over which connection, since NATS
    /// may come back without its data.
    provided: ArcSwapOption<(Arc<Wanted>, u64)>,
    providing: tokio::sync::Mutex<()>,
}

impl Backlog {
    pub fn new(notes: Notes, runner: Arc<dyn Runner>, wanted: Wanted) -> Self {
        let (consumers, capacity, undelivered, last_cancel, provided, providing) =
            Default::default();
        let wanted = ArcSwap::from_pointee(wanted);
        Self {
            notes,
            runner,
            wanted,
            consumers,
            capacity,
            undelivered,
            last_cancel,
            provided,
            providing,
        }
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
        *self.undelivered.lock()
    }

    /// Whether a message stored at this time may belong to a task that was cancelled.
    pub fn may_be_cancelled(&self, published: Timestamp) -> bool {
        self.last_cancel.lock().is_none_or(|last| published <= last)
    }

    /// Has every message checked until the next look, since a cancel may have been marked.
    pub fn forget_last_cancel(&self) {
        *self.last_cancel.lock() = None;
    }

    /// Whether it has tasks or is to get some. A pool that is no longer shared finishes its backlog.
    pub fn is_active(&self) -> bool {
        self.wanted.load().pool.shared || self.unfinished() > 0
    }

    /// Whether NATS has, or is about to have, streams for this pool.
    pub fn exists(&self) -> bool {
        self.wanted.load().pool.shared || !self.consumers.load().is_empty()
    }

    /// Keeps the streams in shape and the counts fresh.
    pub async fn refresh(&self) -> Result<()> {
        let wanted = self.wanted.load_full();
        let shared = wanted.pool.shared && !wanted.left;
        if shared {
            self.provide().await?;
        }
        let consumers = self.streams().consumers().await?;
        if shared && consumers.is_empty() {
            // Somebody has deleted the stream.
            self.provided.store(None);
            self.provide().await?;
        } else {
            self.consumers.store(Arc::new(consumers));
        }
        self.count().await?;
        // Outcomes may wait for a callback that the file no longer names.
        if self.exists() {
            let counts = self.streams().count(Stream::Callbacks, &[]).await?;
            *self.undelivered.lock() = Undelivered { count: counts.messages, bytes: counts.bytes };
            let mark = self.streams().last(Stream::Notes, CANCELLED).await?;
            let at = mark.map_or(SystemTime::UNIX_EPOCH, |mark| mark.time.into());
            *self.last_cancel.lock() = Some(at.into());
        }
        Ok(())
    }

    /// Makes the streams fit the settings, unless they do.
    pub async fn provide(&self) -> Result<()> {
        let (streams, connection) = (self.streams(), &self.streams().connection);
        let fits = || {
            self.provided.load().as_deref().is_some_and(|(wanted, number)| {
                Arc::ptr_eq(wanted, &self.wanted.load()) && *number == connection.number()
            })
        };
        if fits() {
            return Ok(());
        }
        let providing = tokio::time::timeout(PATIENCE, self.providing.lock()).await;
        let _providing = providing.map_err(|_| away("its streams are not ready"))?;
        if !fits() {
            connection.client().await?;
            let (wanted, number) = (self.wanted.load_full(), connection.number());
            streams.provide(&wanted.pool, &wanted.service).await?;
            self.consumers.store(Arc::new(streams.consumers().await?));
            self.count().await?;
            self.provided.store(Some(Arc::new((wanted, number))));
        }
        Ok(())
    }

    /// Counts the backlog, and returns its unfinished tasks.
    pub async fn count(&self) -> Result<u64> {
        let began = Instant::now();
        let counts = self.streams().count(Stream::Tasks, &self.consumers.load_full()).await?;
        let mut capacity = self.capacity.lock();
        if capacity.counted.is_none_or(|counted| counted < began) {
            (capacity.counts, capacity.counted, capacity.last) = (counts, Some(began), counts.last);
        }
        Ok(counts.messages)
    }
}
