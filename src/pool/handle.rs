//! The handle to a pool: its settings, its controls and its figures.

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use super::dispatcher::Dispatcher;
use super::generation::{Generation, Swap};
use super::limiter::Limiter;
use crate::sched::{Config, InvalidConfig, OwnerId, Phase, Stats, Ticket};

/// Keeps concurrent work within limits that can change while the work runs.
///
/// Clones are cheap and share one pool. When the last is dropped, the pool finishes the tasks that
/// it has accepted, as in [`shutdown`](Self::shutdown), for as long as the runtime lives.
/// Timeouts need a runtime with its time driver enabled.
#[derive(Clone)]
pub struct Pool(Arc<Owner>);

struct Owner(Arc<Dispatcher>);

impl Drop for Owner {
    /// An idle pool lets its resources go here, rather than when its parked workers have ended.
    fn drop(&mut self) {
        let _last_generation = self.0.turn(|state, _| {
            state.sched.shut_down(Duration::MAX);
            let (number, config) = (state.current.number, state.current.config.clone());
            let bare = Generation { number, config, resources: None };
            state.sched.is_idle().then(|| self.0.publish(state, bare))
        });
    }
}

/// Where an unfinished task is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum State {
    /// Delayed, or backing off.
    Scheduled,
    /// Waiting for a worker.
    Queued,
    /// It has a worker, or runs under `caller-runs`.
    Running,
}

impl Pool {
    pub(super) fn from_dispatcher(dispatcher: Arc<Dispatcher>) -> Self {
        Self(Arc::new(Owner(dispatcher)))
    }

    #[inline]
    pub(super) fn dispatcher(&self) -> &Arc<Dispatcher> {
        &self.0.0
    }

    /// Swaps in a generation with these settings, unless they are the present ones.
    ///
    /// Waiting tasks and submitters keep their order and pass to it, even beyond a smaller
    /// `queue`. Running tasks finish where they are, and count against the new `workers`. A grow
    /// takes effect before this returns. On an error nothing changes; a closed pool stays closed.
    pub fn reconfigure(&self, config: Config) -> Result<Swap, InvalidConfig> {
        config.check()?;
        Ok(self.dispatcher().swap(config, None))
    }

    /// Like [`reconfigure`](Self::reconfigure), but always swaps, and gives the new generation
    /// resources, such as a client or started processes, which a [`Job`](crate::Job) gets from its
    /// [`Attempt`](crate::Attempt). The pool drops the old generation's once its last running task has stopped.
    pub fn reconfigure_with(
        &self,
        config: Config,
        resources: Arc<impl Any + Send + Sync>,
    ) -> Result<Swap, InvalidConfig> {
        config.check()?;
        Ok(self.dispatcher().swap(config, Some(resources)))
    }

    /// Starts no task for this long, as a downstream's `Retry-After` asks. It replaces any earlier
    /// hold, so zero lifts one. The pool still accepts, and swaps do not lift it.
    pub fn hold(&self, duration: Duration) {
        self.dispatcher().turn(|state, _| state.sched.hold(OwnerId::BUILT_IN, duration));
    }

    /// Sets or lifts a second limit below `workers`, which swaps leave alone: 1 probes a
    /// downstream with one task at a time. Running tasks are not interrupted.
    pub fn cap(&self, cap: Option<usize>) {
        self.dispatcher().turn(|state, _| state.sched.cap(OwnerId::BUILT_IN, cap));
    }

    /// A cap and a hold of their own for one part of the program, which no other part can lift.
    /// [`Stats`] gives `owner` as the cause while they bind. [`hold`](Self::hold) and
    /// [`cap`](Self::cap) belong to one built-in owner, `program`.
    pub fn limiter(&self, owner: &'static str) -> Limiter {
        Limiter::new(self.dispatcher(), owner)
    }

    /// Cancels one of this pool's tasks, as [`Task::cancel`](crate::Task::cancel) does. False if it has ended.
    pub fn cancel(&self, ticket: Ticket) -> bool {
        self.dispatcher().cancel(ticket)
    }

    /// Where one of this pool's tasks is, or `None` once it has ended.
    pub fn state(&self, ticket: Ticket) -> Option<State> {
        match self
            .dispatcher()
            .turn(|state, _| state.sched.entry(ticket).map(|entry| entry.phase()))?
        {
            Phase::Scheduled => Some(State::Scheduled),
            Phase::Blocked | Phase::Queued => Some(State::Queued),
            Phase::Running | Phase::CallerRunning => Some(State::Running),
            Phase::Ended(_) => None,
        }
    }

    /// The pool's gauges, counters and times at one instant. It costs the same whatever the backlog.
    pub fn stats(&self) -> Stats {
        self.dispatcher().turn(|state, _| state.stats())
    }

    /// The name given to [`Builder::name`](crate::Builder::name).
    pub fn name(&self) -> &str {
        &self.dispatcher().name
    }

    /// The current generation's number, from 1.
    pub fn generation(&self) -> u64 {
        self.dispatcher().generation.load().number
    }

    /// The current generation's settings.
    pub fn config(&self) -> Arc<Config> {
        self.dispatcher().generation.load().config.clone()
    }

    /// The current generation's resources, if it has some of this type.
    pub fn resources<R: Any + Send + Sync>(&self) -> Option<Arc<R>> {
        self.dispatcher().generation.load().resources.clone()?.downcast().ok()
    }
}

impl std::fmt::Debug for Pool {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Pool")
            .field("name", &self.name())
            .field("generation", &self.generation())
            .finish()
    }
}
