//! This machine's part in one pool.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::admit::Admission;
use super::backlog::Backlog;
use super::connection::{AGAIN, PATIENCE};
use super::deliveries::Deliveries;
use super::dispatch::Dispatcher;
use super::lines::Lines;
use super::machines::Machines;
use super::remembered::Memory;
use super::streams::Stream;
use super::upkeep::Upkeep;
use super::wanted::Wanted;
use super::{live, status, sweep, tidy, totals};
use crate::KeyStats;
use crate::daemon::backend::interface::{
    MachineList, SharedBacklog, TotalChange, TotalKey, Undelivered,
};

/// How often the backlog is counted, if it is shared or has tasks left, and if not.
const LOOK: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(5));

/// Another machine's word on what it has in hand is up to about this many looks late.
const LATE_LOOKS: usize = 4;

/// The most keys that are shown.
const BUSIEST: usize = 10;
/// The pause between two reports on the keys, for each key.
const REST_PER_KEY: Duration = Duration::from_micros(100);

/// What the last looks at the backlog found.
#[derive(Default)]
struct Looks {
    is_reachable: bool,
    /// Why the last failed, although there is a connection.
    error: Option<String>,
    /// For each, the messages that had been taken and that no machine had in hand.
    set_aside: VecDeque<u64>,
    logged: Vec<String>,
    keys: Option<(Vec<KeyStats>, usize)>,
}

/// Every pool has one if NATS is configured, since a pool that is no longer shared still finishes
/// its shared backlog.
pub struct NatsPool {
    pub backlog: Arc<Backlog>,
    pub admission: Admission,
    pub lines: Arc<Lines>,
    machines: Arc<Machines>,
    looks: Mutex<Looks>,
    reconfigured: Notify,
}

impl NatsPool {
    pub fn start(backlog: Backlog) -> Arc<Self> {
        let (backlog, (looks, reconfigured)) = (Arc::new(backlog), Default::default());
        let (lines, machines) = (Lines::new(backlog.clone()), Machines::start(&backlog));
        let admission = Admission::new(backlog.clone(), lines.clone());
        let pool = Arc::new(Self { backlog, admission, lines, machines, looks, reconfigured });
        tokio::spawn(pool.clone().supervise());
        pool
    }

    pub fn reconfigure(&self, wanted: Wanted) {
        self.backlog.reconfigure(wanted);
        self.backlog.freed.notify_one();
        self.machines.changed.notify_one();
        self.reconfigured.notify_one();
    }

    /// Keeps the backlog's counts fresh, and starts pulling once there is something to pull.
    async fn supervise(self: Arc<Self>) {
        let (backlog, mut is_started, mut callbacks) = (&self.backlog, false, BTreeSet::new());
        loop {
            let (looked, wanted) = (backlog.refresh().await, backlog.wanted.load_full());
            // This starts the clock of a new connection.
            backlog.streams().connection.age();
            if looked.is_err() {
                backlog.forget_last_cancel();
            }
            let pause = match (backlog.is_active(), &looked) {
                (true, Err(_)) => AGAIN,
                (false, Ok(())) if !backlog.is_remembered() => LOOK.1,
                _ => LOOK.0,
            };
            self.note_look(looked.err().map(|error| error.to_string()));
            if backlog.is_active() && !std::mem::replace(&mut is_started, true) {
                Dispatcher::start(backlog, self.lines.clone());
                tokio::spawn(self.clone().watch_keys());
                tokio::spawn(tidy::keep_tidy(backlog.clone(), self.lines.clone()));
                tokio::spawn(live::serve(backlog.streams().clone(), backlog.runner.live()));
                tokio::spawn(Upkeep::run(backlog.clone()));
                tokio::spawn(sweep::keep_clear(backlog.clone(), Stream::Tasks));
                tokio::spawn(sweep::keep_clear(backlog.clone(), Stream::Callbacks));
            }
            backlog.freed.notify_one();
            self.machines.changed.notify_one();
            if backlog.is_active() || backlog.undelivered().count > 0 && backlog.is_ours() {
                let names = wanted.pool.callbacks.keys();
                for name in names.filter(|name| callbacks.insert(name.to_string())) {
                    Deliveries::start(backlog, name.clone());
                }
            }
            let _ = tokio::time::timeout(pause, self.reconfigured.notified()).await;
        }
    }

    /// Keeps the report on keys fresh. It lists them all, so it is made less often the more there are.
    async fn watch_keys(self: Arc<Self>) {
        loop {
            let wanted = self.backlog.wanted.load_full();
            let has_lines = wanted.is_shared() && wanted.pool.config.is_fair_to_keys();
            let keys = if has_lines { self.lines.busiest(BUSIEST).await.ok() } else { None };
            let count = keys.as_ref().map_or(0, |(_, count)| *count as u32);
            self.looks.lock().keys = keys;
            tokio::time::sleep(LOOK.0.max(REST_PER_KEY * count)).await;
        }
    }

    fn note_look(&self, error: Option<String>) {
        let (backlog, pool, is_reachable) = (&self.backlog, self.backlog.name(), error.is_none());
        let is_shared = backlog.wanted.load().is_shared();
        let (counts, is_submitting) = {
            let capacity = backlog.capacity.lock();
            (capacity.counts, capacity.in_flight > 0 || capacity.blocked > 0)
        };
        let (in_others_hands, others) = {
            let table = &backlog.share.coordinator.lock().table;
            let others = table.machines.iter().filter(|(id, _)| **id != backlog.share.id);
            others.fold((0, false), |(sum, _), (_, entry)| (sum + entry.load.pulled, true))
        };
        let is_empty = is_reachable && counts.messages + backlog.undelivered().count == 0;
        let is_empty = is_empty && !is_shared && !is_submitting;
        {
            let mut looks = self.looks.lock();
            // The connection logs its own absence.
            let is_connected = backlog.streams().connection.is_connected();
            looks.error = error.filter(|_| is_shared && is_connected);
            looks.is_reachable = is_reachable;
            let in_hand = backlog.in_hand.look() + in_others_hands;
            looks.set_aside.push_front(counts.taken.saturating_sub(in_hand));
            looks.set_aside.truncate(if others { LATE_LOOKS } else { 1 });
        }
        backlog.note_empty(is_empty);
        self.machines.remember_totals();
        let found = Vec::from_iter(self.error().into_iter().chain(self.machine_list().differences));
        let logged = std::mem::replace(&mut self.looks.lock().logged, found.clone());
        for trouble in found.iter().filter(|trouble| !logged.contains(trouble)) {
            tracing::warn!(pool, "{pool}: {trouble}");
        }
    }

    pub async fn set_total(&self, key: TotalKey) -> Option<TotalChange> {
        totals::set(&self.backlog, &self.machines, key).await
    }

    /// Why tasks are refused or do not start, apart from the absence of NATS.
    fn error(&self) -> Option<String> {
        let storage = self.backlog.streams().connection.check_storage().err();
        let storage = storage.filter(|_| self.backlog.is_active()).map(|error| error.to_string());
        let table = self.backlog.troubles.lock().table.clone().filter(|_| self.backlog.is_active());
        let cluster = self.backlog.check_cluster(false).err().map(|error| error.to_string());
        let callbacks = self.backlog.has_full_callbacks().then(|| Undelivered::FULL.into());
        cluster.or(storage).or_else(|| self.looks.lock().error.clone()).or(table).or(callbacks)
    }

    fn machine_list(&self) -> MachineList {
        if !self.backlog.is_active() {
            return MachineList::default();
        }
        let mut machines = status::machines(self.backlog.name(), &self.backlog.share);
        machines.differences.extend(self.backlog.troubles.lock().retention.clone());
        machines
    }

    /// `None` for a local pool with nothing left in NATS.
    pub fn status(&self) -> Option<SharedBacklog> {
        let backlog = Some(&self.backlog).filter(|backlog| backlog.is_active())?;
        let (error, machines) = (self.error(), self.machine_list());
        let (looks, capacity) = (self.looks.lock(), backlog.capacity.lock());
        let set_aside = looks.set_aside.iter().min().copied().unwrap_or(0);
        Some(SharedBacklog {
            connected: backlog.streams().connection.is_connected() && looks.is_reachable,
            error,
            unfinished: capacity.counts.messages,
            waiting: capacity.counts.waiting(),
            // NATS goes on counting a cancelled task as taken until its delay is over.
            scheduled: set_aside.min(capacity.counts.messages),
            blocked: capacity.waiters(),
            machines,
            keys: looks.keys.clone(),
        })
    }

    /// Gives up this machine's share, and remembers what it leaves behind.
    pub async fn close(&self) {
        let backlog = &self.backlog;
        backlog.close();
        if backlog.is_ours() {
            let count = tokio::time::timeout(PATIENCE, backlog.count());
            let (count, ()) = tokio::join!(count, self.machines.leave());
            let left = count.ok().and_then(Result::ok);
            backlog.remembered.update(|memory| Some(Memory { backlog: left, ..memory? }));
            self.machines.remember_totals();
        }
    }
}
