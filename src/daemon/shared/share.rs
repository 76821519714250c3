//! This machine's part in one pool.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crate::Stats;
use crate::config::PoolSettings;
use arc_swap::{ArcSwap, ArcSwapOption};
use futures_util::StreamExt;
use tokio::sync::Notify;

use super::admit::Door;
use super::feed::Feed;
use super::intake::Intake;
use super::job::Tally;
use super::layout::Stream;
use super::link::{AGAIN, Result, away};
use super::store::Store;
use super::{Daemon, Host, lock};
use crate::daemon::attempt::log_failure;
use crate::daemon::wire::{self, State, Task};

/// How often the backlog is counted, if it is shared or has tasks left, and if not.
const LOOK: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(5));

/// Every pool has one if NATS is configured, since a pool that is no longer shared still finishes
/// its shared backlog.
pub struct Share {
    pub(super) store: Store,
    pub(super) daemon: Arc<Daemon>,
    pub(super) host: Arc<dyn Host>,
    pub(super) settings: ArcSwap<PoolSettings>,
    /// The settings that the streams were last made to fit, and over which connection, since NATS
    /// may come back without its data.
    provided: ArcSwapOption<(Arc<PoolSettings>, u64)>,
    providing: tokio::sync::Mutex<()>,
    pub(super) sources: ArcSwap<Vec<String>>,
    pub(super) door: Mutex<Door>,
    /// Held by the first of the submitters that wait for room.
    pub(super) turn: tokio::sync::Mutex<()>,
    pub(super) intake: Mutex<Intake>,
    pub(super) freed: Notify,
    pub(super) tally: Mutex<Tally>,
    pub(super) brisk_until: AtomicI64,
    pub(super) undelivered: AtomicU64,
    /// Whether the last look at the backlog succeeded.
    reachable: AtomicBool,
    reconfigured: Notify,
    /// Whether the pool has left the file.
    left: AtomicBool,
}

impl Share {
    pub(super) fn start(
        store: Store,
        daemon: Arc<Daemon>,
        host: Arc<dyn Host>,
        settings: PoolSettings,
    ) -> Arc<Self> {
        let share = Arc::new(Self {
            store,
            daemon,
            host,
            settings: ArcSwap::from_pointee(settings),
            provided: Default::default(),
            providing: Default::default(),
            sources: Default::default(),
            door: Default::default(),
            turn: Default::default(),
            intake: Default::default(),
            freed: Notify::new(),
            tally: Default::default(),
            brisk_until: Default::default(),
            undelivered: Default::default(),
            reachable: Default::default(),
            reconfigured: Notify::new(),
            left: Default::default(),
        });
        tokio::spawn(share.clone().supervise());
        share
    }

    pub(super) fn leave(&self) {
        self.left.store(true, Relaxed);
    }

    pub(super) fn reconfigure(&self, settings: PoolSettings) {
        // A pool that was forgotten meanwhile has begun to count afresh.
        if self.left.swap(false, Relaxed)
            && self.host.pool().is_some_and(|pool| pool.generation() == 1)
        {
            *lock(&self.tally) = Tally::default();
        }
        self.settings.store(Arc::new(settings));
        self.reconfigured.notify_one();
        self.freed.notify_one();
    }

    /// Keeps the streams in shape and the counts fresh, and starts pulling once there is a backlog.
    async fn supervise(self: Arc<Self>) {
        let (mut logged, mut pulling, mut callbacks) = (None, false, BTreeSet::new());
        loop {
            let (looked, pool) = (self.look().await, &self.store.pool);
            self.reachable.store(looked.is_ok(), Relaxed);
            let settings = self.settings.load_full();
            // The link logs its own absence.
            let trouble =
                looked.err().filter(|_| settings.shared && self.store.link.is_connected());
            if let Some(problem) = trouble.as_ref().filter(|_| trouble != logged) {
                tracing::warn!(pool, "{pool}: {problem}");
            }
            logged = trouble;
            if self.is_pulling() && !std::mem::replace(&mut pulling, true) {
                Feed::start(&self, Stream::Tasks, self.clone());
                tokio::spawn(self.clone().hear_cancels());
            }
            for name in
                settings.callbacks.keys().filter(|_| self.is_pulling() || self.undelivered() > 0)
            {
                if callbacks.insert(name.clone()) {
                    self.deliver(name.clone());
                }
            }
            let pause = match self.is_pulling() {
                true if !self.reachable.load(Relaxed) => AGAIN,
                false if self.reachable.load(Relaxed) => LOOK.1,
                _ => LOOK.0,
            };
            let _ = tokio::time::timeout(pause, self.reconfigured.notified()).await;
        }
    }

    async fn look(&self) -> Result<()> {
        let settings = self.settings.load_full();
        let shared = settings.shared && !self.left.load(Relaxed);
        if shared {
            self.provide().await?;
        }
        let sources = self.store.sources().await?;
        if shared && sources.is_empty() {
            // Somebody has deleted the stream.
            self.provided.store(None);
            self.provide().await?;
        } else {
            self.sources.store(Arc::new(sources));
        }
        self.count().await?;
        if !settings.callbacks.is_empty() {
            let census = self.store.census(Stream::Callbacks, &[]).await?;
            self.undelivered.store(census.unwrap_or_default().messages, Relaxed);
        }
        Ok(())
    }

    /// Makes the streams fit the settings, unless they do.
    pub(super) async fn provide(&self) -> Result<()> {
        let fits = || {
            self.provided.load().as_deref().is_some_and(|(settings, connection)| {
                Arc::ptr_eq(settings, &self.settings.load())
                    && *connection == self.store.link.connection()
            })
        };
        if fits() {
            return Ok(());
        }
        let providing = tokio::time::timeout(super::link::PATIENCE, self.providing.lock()).await;
        let _providing = providing.map_err(|_| away("its streams are not ready"))?;
        if !fits() {
            let (settings, retention) = (self.settings.load_full(), self.daemon.retention());
            self.store.link.get().await?;
            let connection = self.store.link.connection();
            self.store.provide(&settings, retention).await?;
            self.sources.store(Arc::new(self.store.sources().await?));
            self.count().await?;
            self.provided.store(Some(Arc::new((settings, connection))));
            self.reachable.store(true, Relaxed);
        }
        Ok(())
    }

    /// Counts the backlog, and returns its unfinished tasks.
    pub async fn count(&self) -> Result<u64> {
        let began = Instant::now();
        let census =
            self.store.census(Stream::Tasks, &self.sources.load_full()).await?.unwrap_or_default();
        let mut door = lock(&self.door);
        if door.counted.is_none_or(|counted| counted < began) {
            (door.census, door.counted, door.last) = (census, Some(began), census.last);
        }
        Ok(census.messages)
    }

    async fn hear_cancels(self: Arc<Self>) {
        loop {
            let subject = self.store.topic("cancel", "message");
            if let Ok(client) = self.store.link.client().await
                && let Ok(mut hints) = client.subscribe(subject).await
            {
                while let Some(hint) = hints.next().await {
                    let seq = str::from_utf8(&hint.payload).ok().and_then(|text| text.parse().ok());
                    if let Some(nudge) =
                        seq.and_then(|seq| lock(&self.intake).held.get(&seq).cloned())
                    {
                        nudge.notify_one();
                    }
                }
            }
            tokio::time::sleep(AGAIN).await;
        }
    }

    pub(super) fn is_pulling(&self) -> bool {
        self.settings.load().shared || self.backlog() > 0
    }

    /// Whether NATS has, or is about to have, streams for this pool.
    pub fn is_in_use(&self) -> bool {
        self.settings.load().shared || !self.sources.load().is_empty()
    }

    /// The unfinished tasks on all machines, at the last look.
    pub fn backlog(&self) -> u64 {
        lock(&self.door).census.messages
    }

    /// `None` for a local pool with nothing left in NATS.
    pub fn status(&self) -> Option<wire::Shared> {
        let connected = self.store.link.is_connected() && self.reachable.load(Relaxed);
        self.is_pulling().then(|| wire::Shared { connected, backlog: self.backlog() })
    }

    /// Adds the shared backlog and its tasks to figures that were just read from the pool.
    pub fn correct(&self, stats: &mut Stats) {
        lock(&self.tally).correct(&mut stats.totals);
        let door = lock(&self.door);
        stats.queued += door.census.waiting() as usize;
        stats.blocked += door.blocked;
    }

    /// Counts an outcome that this daemon recorded.
    pub(super) fn count_end(&self, task: &Task) {
        if task.state == State::Failed {
            log_failure(&task.pool, &task.id, task.attempts);
        }
        let own = &mut lock(&self.tally).own;
        *match task.state {
            State::Succeeded => &mut own.succeeded,
            State::Cancelled => &mut own.cancelled,
            State::Expired => &mut own.expired,
            _ => &mut own.failed,
        } += 1;
    }
}
