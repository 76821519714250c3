//! The scheduler behind its lock, and the acting on what it decides once the lock is released.

use std::collections::{BTreeMap, VecDeque};
use std::hash::RandomState;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::task::Waker;
use std::time::Duration;

use arc_swap::ArcSwap;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::callback::Callbacks;
use super::calling::{Call, Coming};
use super::generation::{Generation, Resources, Swap};
use super::node::Runner;
use super::runtime::{Executor, Mutex};
use super::work::Work;
use super::{context, timer, worker};
use crate::sched::{Clock, Lane, Phase, Sched, Ticket, Time, Waiter};
use crate::{Config, Error};

/// Who has a task's code.
pub enum Load {
    /// Its submitter, who is woken when the task's phase changes.
    Submitter(Option<Waker>),
    /// The pool, until a worker takes it.
    Pool(Work),
    /// A worker, who is woken if the task is cancelled.
    Worker(Waker),
    /// A worker or submitter that has been asked to stop.
    Stopping,
}

pub struct State {
    pub sched: Sched<Load>,
    /// Tasks that hold a slot and have yet to meet a worker.
    pub ready: VecDeque<Ticket>,
    pub lane: Lane<Runner, Waker>,
    /// The entries of submitters that waited in the lane when it was emptied.
    pub moved: BTreeMap<Waiter, Ticket>,
    pub coming: Coming,
    pub timer: timer::Timer,
    /// Somebody waits on [`Shared::idle`].
    pub idle_awaited: bool,
    /// Ended tasks whose outcome is on its way, and that no running task stands in for.
    pub delivering: usize,
    /// The runtime has shut down, so nothing more can be spawned.
    pub stranded: bool,
    pub current: Arc<Generation>,
    draining: BTreeMap<u64, (Arc<Generation>, Time)>,
}

pub struct Shared {
    state: Aligned<Mutex<State>>,
    /// The current generation, for readers that take no lock. Stored only under the lock.
    pub generation: ArcSwap<Generation>,
    /// Counts cancellations of running tasks, so that a worker can tell without the lock that its
    /// own is not among them.
    pub stops: AtomicU64,
    pub executor: Executor,
    pub name: String,
    pub epoch: Instant,
    pub keys: RandomState,
    pub idle: Notify,
    pub timer: Notify,
    pub callbacks: Callbacks,
}

/// Keeps the lock's cache lines apart from those that are only read.
#[repr(align(128))]
struct Aligned<T>(T);

/// The clock, read at most once for each turn of the lock.
pub struct Now<'a> {
    epoch: &'a Instant,
    read: Option<Time>,
}

impl Clock for Now<'_> {
    #[inline]
    fn now(&mut self) -> Time {
        *self.read.get_or_insert_with(|| Time::default() + self.epoch.elapsed())
    }
}

/// One turn of the lock, and what is left to do after it. No user code runs during a turn, and
/// that includes wakers and destructors.
pub struct Turn<'a> {
    pub now: Now<'a>,
    pub call: Option<Call>,
    /// The usual single wake, kept apart so that it allocates nothing.
    waker: Option<Waker>,
    effects: Vec<Effect>,
}

pub enum Effect {
    Wake(Waker),
    End(Work, Error),
    Drained(Arc<Generation>, Duration),
    Idle,
    StartTimer,
    WakeTimer,
}

impl Turn<'_> {
    #[inline]
    pub fn wake(&mut self, waker: Waker) {
        match self.waker {
            None => self.waker = Some(waker),
            Some(_) => self.later(Effect::Wake(waker)),
        }
    }

    #[cold]
    pub fn later(&mut self, effect: Effect) {
        self.effects.push(effect);
    }
}

impl Shared {
    pub fn new(name: String, config: Config, resources: Resources, executor: Executor) -> Self {
        let sched = Sched::new(config.clone(), &mut Time::default());
        let current = Arc::new(Generation { number: 1, config: Arc::new(config), resources });
        Self {
            generation: ArcSwap::new(current.clone()),
            state: Aligned(Mutex::new(State {
                sched,
                ready: VecDeque::new(),
                lane: Lane::default(),
                moved: BTreeMap::new(),
                coming: Coming::default(),
                timer: timer::Timer::Stopped,
                idle_awaited: false,
                delivering: 0,
                stranded: false,
                current,
                draining: BTreeMap::new(),
            })),
            stops: AtomicU64::new(0),
            executor,
            name,
            epoch: Instant::now(),
            keys: RandomState::new(),
            idle: Notify::new(),
            timer: Notify::new(),
            callbacks: Callbacks::default(),
        }
    }

    /// Takes a turn of the lock with every task in the scheduler, then does whatever followed.
    #[inline]
    pub fn with<R>(self: &Arc<Self>, change: impl FnOnce(&mut State, &mut Turn) -> R) -> R {
        self.concluding(true, change)
    }

    #[inline]
    pub fn concluding<R>(
        self: &Arc<Self>,
        empty_lane: bool,
        change: impl FnOnce(&mut State, &mut Turn) -> R,
    ) -> R {
        self.in_lane(|state, turn| {
            if empty_lane && state.lane.is_open() {
                state.empty_lane(turn);
            }
            let result = change(state, turn);
            state.conclude(turn);
            result
        })
    }

    /// Takes a turn of the lock that leaves the lane as it is, and concludes nothing by itself.
    #[inline]
    pub fn in_lane<R>(self: &Arc<Self>, change: impl FnOnce(&mut State, &mut Turn) -> R) -> R {
        let now = Now { epoch: &self.epoch, read: None };
        let mut turn = Turn { now, call: None, waker: None, effects: Vec::new() };
        let mut state = self.state.0.lock();
        let result = change(&mut state, &mut turn);

        drop(state);
        if turn.call.is_some() || turn.waker.is_some() || turn.effects.capacity() > 0 {
            self.act(turn);
        } else {
            // There is nothing in it to drop, and the call that would find so is measurable.
            std::mem::forget(turn);
        }
        result
    }

    #[inline(never)]
    fn act(self: &Arc<Self>, turn: Turn) {
        if let Some(waker) = turn.waker {
            waker.wake();
        }
        match turn.call {
            Some(call) => worker::call(self, call),
            None => context::woke(self),
        }
        if turn.effects.is_empty() {
            return;
        }
        let mut ended = 0;
        for effect in turn.effects {
            match effect {
                Effect::Wake(waker) => waker.wake(),
                Effect::End(work, error) => {
                    work.end(Err(error));
                    ended += 1;
                }
                Effect::Drained(generation, took) => {
                    let (pool, number) = (&self.name, generation.number);
                    let how = match took.is_zero() {
                        true => ", with nothing running".into(),
                        false => format!(" in {took:.1?}"),
                    };
                    tracing::info!(%pool, generation = number, "{pool}: generation {number} drained{how}");
                    super::work::contain(|| drop(generation));
                }
                Effect::Idle => self.idle.notify_waiters(),
                Effect::StartTimer => timer::start(self),
                Effect::WakeTimer => self.timer.notify_one(),
            }
        }
        context::woke(self);
        if ended > 0 {
            self.delivered(ended);
        }
    }

    /// Takes so many outcomes off [`State::delivering`].
    pub fn delivered(self: &Arc<Self>, outcomes: usize) {
        self.in_lane(|state, turn| {
            state.delivering -= outcomes;
            state.announce_idle(turn);
        });
    }

    /// Publishes the next generation. With no `resources` it keeps the present ones, and does
    /// nothing if the settings are the same too.
    pub fn swap(self: &Arc<Self>, config: Config, resources: Resources) -> Swap {
        let published = Arc::new(config.clone());
        let swap = self.with(|state, turn| {
            let (generation, carried) = (state.current.number, state.sched.waiting());
            if resources.is_none() && state.current.config == published {
                return Swap { generation, carried, draining: 0 };
            }
            let swap = Swap {
                generation: generation + 1,
                carried,
                draining: state.sched.running_in_current(),
            };
            let resources = resources.or_else(|| state.current.resources.clone());
            let next =
                Arc::new(Generation { number: swap.generation, config: published, resources });
            self.generation.store(next.clone());
            let old = std::mem::replace(&mut state.current, next);
            state.draining.insert(generation, (old, turn.now.now()));
            state.sched.reconfigure(config, &mut turn.now);
            swap
        });
        context::free_woken(self);
        swap
    }
}

impl State {
    /// The generation that a running task started in.
    #[inline]
    pub fn generation(&self, number: u64) -> &Arc<Generation> {
        if number == self.current.number { &self.current } else { &self.draining[&number].0 }
    }

    /// Tasks that wait only for a worker to come.
    #[inline]
    pub fn startable(&self) -> usize {
        self.ready.len() + self.lane.startable(&self.sched)
    }

    /// Passes on each change of phase to whoever has the task.
    #[inline(always)]
    pub fn dispatch(&mut self, turn: &mut Turn) {
        if self.sched.has_changes() {
            self.dispatch_each(turn);
        }
    }

    fn dispatch_each(&mut self, turn: &mut Turn) {
        while let Some(ticket) = self.sched.next_change() {
            let Some(entry) = self.sched.entry_mut(ticket) else { continue };
            match (entry.phase(), &mut entry.load) {
                (_, Load::Submitter(waker)) => {
                    waker.take().into_iter().for_each(|waker| turn.wake(waker))
                }
                (Phase::Ended(end), Load::Pool(_)) => {
                    if let Load::Pool(work) = self.sched.release(ticket) {
                        self.end_later(work, Error::from_end(end, None), turn);
                    }
                }
                (Phase::Running, Load::Pool(_)) => self.ready.push_back(ticket),
                _ => {}
            }
        }
    }

    #[inline]
    pub fn conclude(&mut self, turn: &mut Turn) {
        self.dispatch(turn);
        if self.stranded {
            self.cancel_all_waiting(turn);
        } else {
            if turn.call.is_none() {
                turn.call = self.coming.call_for(self.startable());
            }
            if self.sched.is_over() {
                self.timer.dismiss(turn);
            } else if let Some(deadline) = self.sched.deadline() {
                self.timer.bring_forward(deadline, turn);
            }
        }
        while let Some(number) = self.sched.next_drained() {
            self.retire(number, turn);
        }
        self.announce_idle(turn);
    }

    /// Delivers this outcome once the lock is released.
    #[cold]
    pub fn end_later(&mut self, work: Work, error: Error, turn: &mut Turn) {
        self.delivering += 1;
        turn.later(Effect::End(work, error));
    }

    /// Every accepted task has ended, and its outcome is delivered.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.sched.is_idle() && self.lane.is_empty() && self.delivering == 0
    }

    #[inline]
    fn announce_idle(&mut self, turn: &mut Turn) {
        if self.idle_awaited && self.is_idle() {
            self.idle_awaited = false;
            turn.later(Effect::Idle);
        }
    }

    #[cold]
    fn retire(&mut self, number: u64, turn: &mut Turn) {
        if let Some((generation, replaced)) = self.draining.remove(&number) {
            let took = turn.now.now().since(replaced);
            turn.later(Effect::Drained(generation, took));
        }
    }
}
