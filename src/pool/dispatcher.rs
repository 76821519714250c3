//! Turns of a pool's lock, and the acting on what each decided once the lock is released.

use std::collections::BTreeMap;
use std::hash::RandomState;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant, SystemTime};

use arc_swap::ArcSwap;
use parking_lot::RwLock;
use tokio::sync::Notify;

use super::batch::Batches;
use super::callbacks::Callbacks;
use super::context;
use super::effects::{Effect, Effects};
use super::ending;
use super::generation::{Generation, Resources, Swap};
use super::inbox::Inbox;
use super::panic::contain;
use super::runtime::{Executor, Mutex, OwnCacheLines};
use super::state::DispatchState;
use super::workers::Workers;
use crate::sched::{Config, Feedback, Sched, Ticket, Time};

/// How to spawn the tokio tasks that serve a pool, which are built on this module.
pub struct Spawners {
    pub worker: fn(&Arc<Dispatcher>),
    pub timer: fn(&Arc<Dispatcher>),
}

/// What a pool's handles, workers and timer share.
pub struct Dispatcher {
    state: OwnCacheLines<Mutex<DispatchState>>,
    /// Twice the number of ended tasks whose outcomes are on their way, plus [`AWAITED`].
    undelivered: OwnCacheLines<AtomicU64>,
    /// The current generation, for readers that take no lock. Stored only under the lock.
    pub generation: ArcSwap<Generation>,
    /// Counts the turns that signalled a running task, so that whoever polls one can tell without
    /// the lock that there is no news for it.
    signals: AtomicU64,
    pub batches: Batches,
    pub inbox: Arc<Inbox>,
    pub executor: Executor,
    /// The number that this pool's tickets carry.
    pub id: u32,
    pub name: String,
    pub keys: RandomState,
    pub idle: Notify,
    /// What `idle` is for callers outside the pool, this is for its own tasks.
    pub others_done: Notify,
    pub timer: Notify,
    pub swapped: Arc<Notify>,
    pub callbacks: Callbacks,
    spawners: Spawners,
    has_other_threads: bool,
}

/// Every pool, by its id. Few handles ever need their pool, and a reference in each would make all
/// threads write to one count for every task.
static POOLS: RwLock<BTreeMap<u32, Weak<Dispatcher>>> = RwLock::new(BTreeMap::new());

impl Drop for Dispatcher {
    fn drop(&mut self) {
        POOLS.write().remove(&self.id);
    }
}

/// Somebody waits for the last outcomes to be delivered.
const AWAITED: u64 = 1;

/// Seconds since 1970, or 0 on tokio's paused time, so that a test runs alike at any time of day.
fn wall_clock() -> f64 {
    let (before, now) = (Instant::now(), tokio::time::Instant::now().into_std());
    let is_real = (before..=Instant::now()).contains(&now);
    if is_real { SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64() } else { 0.0 }
}

impl Dispatcher {
    pub fn new(
        name: String,
        config: Config,
        resources: Resources,
        executor: Executor,
        spawners: Spawners,
    ) -> Arc<Self> {
        static NEXT_ID: AtomicU32 = AtomicU32::new(0);
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        let sched = Sched::new(config.clone(), id).with_epoch(wall_clock());
        let workers = Workers::new(executor.other_threads());
        let current = Arc::new(Generation { number: 1, config: Arc::new(config), resources });
        let keys = sched.key_hasher();
        let batches = Batches::new(executor.other_threads());
        let inbox = Inbox::new(executor.other_threads());
        let state =
            DispatchState::new(sched, workers, batches.clone(), inbox.clone(), current.clone());
        let pool = Arc::new(Self {
            generation: ArcSwap::new(current),
            state: OwnCacheLines(Mutex::new(state)),
            batches,
            inbox,
            undelivered: OwnCacheLines(AtomicU64::new(0)),
            signals: AtomicU64::new(0),
            has_other_threads: executor.other_threads() > 0,
            executor,
            id,
            name,
            keys,
            idle: Notify::new(),
            others_done: Notify::new(),
            timer: Notify::new(),
            swapped: Arc::default(),
            callbacks: Callbacks::default(),
            spawners,
        });
        POOLS.write().insert(id, Arc::downgrade(&pool));
        pool
    }

    /// The pool that gave out this ticket. It lives for as long as the task is unfinished.
    #[cold]
    pub fn of(ticket: Ticket) -> Option<Arc<Self>> {
        POOLS.read().get(&ticket.pool)?.upgrade()
    }

    /// Takes a turn of the lock, then does whatever followed from it. The turn begins by closing
    /// the inbox and every batch, so that it sees all that submitters and workers have done.
    #[inline]
    pub fn turn<R>(
        self: &Arc<Self>,
        change: impl FnOnce(&mut DispatchState, &mut Effects) -> R,
    ) -> R {
        self.turn_at(self.executor.now(), |state, effects| {
            state.close_inbox(effects);
            state.close_batches(effects);
            change(state, effects)
        })
    }

    /// The same, for a caller that has read the clock already, and closes what it must.
    #[inline(always)]
    pub fn turn_at<R>(
        self: &Arc<Self>,
        now: Time,
        change: impl FnOnce(&mut DispatchState, &mut Effects) -> R,
    ) -> R {
        let mut effects = Effects::default();
        let mut state = self.state.0.lock();
        state.sched.set_time(now);
        let result = change(&mut state, &mut effects);
        self.conclude(&mut state, &mut effects);
        drop(state);
        if !effects.is_empty() {
            self.act(&mut effects);
        }
        result
    }

    fn conclude(&self, state: &mut DispatchState, effects: &mut Effects) {
        state.conclude(effects);
        if state.signalled {
            state.signalled = false;
            self.signals.fetch_add(1, Ordering::Relaxed);
        }
        self.will_deliver(effects.outcomes);
    }

    /// So many outcomes keep the pool from being idle, until each is [`delivered`](Self::delivered).
    #[inline]
    pub fn will_deliver(&self, outcomes: u32) {
        if outcomes > 0 {
            self.undelivered.0.fetch_add(2 * u64::from(outcomes), Ordering::Relaxed);
        }
    }

    #[inline(never)]
    fn act(self: &Arc<Self>, effects: &mut Effects) {
        for waker in effects.wakers.iter_mut().map_while(Option::take) {
            contain(|| waker.wake());
        }
        if !effects.rare.is_empty() {
            effects.rare.drain(..).for_each(|effect| _ = contain(|| self.apply(effect)));
        }
        for _ in 0..effects.workers_to_spawn {
            (self.spawners.worker)(self);
        }
        context::replace_woke(true);
        if context::current().is_some() {
            self.free_woken();
        }
    }

    #[inline(never)]
    fn apply(self: &Arc<Self>, effect: Effect) {
        match effect {
            Effect::Wake(waker) => waker.wake(),
            Effect::Discard(waker) => drop(waker),
            Effect::Admitted(sender) => drop(sender),
            Effect::End(work, error) => ending::end(self, work, error),
            Effect::Drained(generation, took) => {
                let (pool, number) = (&self.name, generation.number);
                let how = match took.is_zero() {
                    true => ", with nothing running".into(),
                    false => format!(" in {took:.1?}"),
                };
                tracing::info!(%pool, generation = number, "{pool}: generation {number} drained{how}");
            }
            Effect::Idle => self.idle.notify_waiters(),
            Effect::OthersDone => self.others_done.notify_waiters(),
            Effect::StartTimer => (self.spawners.timer)(self),
            Effect::WakeTimer => self.timer.notify_one(),
        }
    }

    /// Lets other threads take what this one woke, before it runs a task that may keep it long.
    ///
    /// tokio keeps the task that a thread woke last in a slot that no other thread steals from.
    /// Spawning an empty task pushes it out of there.
    #[inline]
    pub fn free_woken(&self) {
        if context::replace_woke(false) && self.has_other_threads {
            self.executor.spawn(async {});
        }
    }

    /// Read it under the lock, and later compare it without.
    #[inline]
    pub fn signals(&self) -> u64 {
        self.signals.load(Ordering::Relaxed)
    }

    /// One of the outcomes that a turn counted has been delivered.
    pub fn delivered(&self) {
        if self.undelivered.0.fetch_sub(2, Ordering::AcqRel) == 2 + AWAITED {
            self.undelivered.0.fetch_and(!AWAITED, Ordering::AcqRel);
            contain(|| self.idle.notify_waiters());
        }
    }

    /// Whether every accepted task has ended and has its outcome delivered. If not,
    /// [`idle`](Self::idle) is notified when that may have changed.
    pub fn poll_idle(self: &Arc<Self>) -> bool {
        self.turn(|state, _| {
            let is_idle = state.is_idle();
            state.idle_awaited |= !is_idle;
            is_idle && self.poll_delivered()
        })
    }

    /// The same for only the tasks that have ended.
    pub fn poll_delivered(&self) -> bool {
        self.undelivered.0.fetch_or(AWAITED, Ordering::AcqRel) < 2
    }

    pub fn cancel(self: &Arc<Self>, ticket: Ticket) -> bool {
        self.turn(|state, effects| state.cancel(ticket, effects))
    }

    pub fn report(self: &Arc<Self>, ticket: Ticket, feedback: Feedback, idle: Duration) {
        if self.generation.load().config.adaptive {
            self.turn(|state, _| state.sched.report(ticket, feedback, idle));
        }
    }

    /// The runtime dropped one of the pool's own tasks, so it has shut down.
    #[cold]
    pub fn lose_runtime(self: &Arc<Self>) {
        self.turn(|state, _| {
            state.runtime_gone = true;
            state.sched.shut_down(Duration::ZERO);
        });
    }

    /// Publishes the next generation. With no `resources` it keeps the present ones, and does
    /// nothing if the settings are the same too.
    pub fn swap(self: &Arc<Self>, config: Config, resources: Resources) -> Swap {
        let published = Arc::new(config.clone());
        let swap = self.turn(|state, effects| {
            let (generation, carried) = (state.current.number, state.sched.waiting());
            if resources.is_none() && state.current.config == published {
                return Swap { generation, carried, draining: 0 };
            }
            let (number, draining) = (generation + 1, state.sched.running_in_current());
            let resources = resources.or_else(|| state.current.resources.clone());
            let old = self.publish(state, Generation { number, config: published, resources });
            state.draining.insert(generation, (old, state.sched.now()));
            state.workers.shrink_to(config.workers, effects);
            state.sched.reconfigure(config);
            Swap { generation: number, carried, draining }
        });
        contain(|| self.swapped.notify_waiters());
        self.free_woken();
        swap
    }

    /// Returns the generation that it replaces, to be dropped after the turn.
    pub fn publish(&self, state: &mut DispatchState, next: Generation) -> Arc<Generation> {
        let next = Arc::new(next);
        self.generation.store(next.clone());
        std::mem::replace(&mut state.current, next)
    }
}
