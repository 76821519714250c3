//! [`Pool`]: the scheduler, driven on tokio.

mod blocking;
mod builder;
mod callback;
mod calling;
mod cancel;
mod claim;
mod context;
mod error;
mod express;
mod generation;
mod half;
mod job;
mod limiter;
mod map;
#[cfg(all(test, feature = "model"))]
mod model;
mod node;
mod reservation;
mod retrying;
mod runtime;
mod shared;
mod shutdown;
mod submit;
mod task;
mod timer;
mod work;
mod worker;

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

pub use builder::Builder;
pub use error::{BuildError, Error, Refused};
pub use generation::Swap;
pub use job::{Attempt, Job, Stop, Verdict};
pub use limiter::Limiter;
pub use map::Map;
pub use reservation::Reservation;
pub use shutdown::ShutdownReport;
pub use submit::TaskBuilder;
pub use task::Task;

use crate::sched::{OwnerId, Patience, Phase};
use crate::{Config, InvalidConfig, Stats, Ticket};
use shared::Shared;

/// Keeps concurrent work within limits that can change while the work runs.
///
/// Clones are cheap and share one pool. When the last is dropped, the pool finishes the tasks that
/// it has accepted, as in [`shutdown`](Self::shutdown), for as long as the runtime lives.
/// Timeouts, rates and delays need a runtime with its time driver enabled.
#[derive(Clone)]
pub struct Pool(Arc<Owner>);

struct Owner(Arc<Shared>);

impl Drop for Owner {
    fn drop(&mut self) {
        self.0.with(|state, _| state.sched.orphan());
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
    /// A pool on the current tokio runtime.
    pub fn new(config: Config) -> Result<Self, BuildError> {
        Self::builder(config).build()
    }

    /// For a pool with a name, resources or a runtime of its own.
    pub fn builder(config: Config) -> Builder {
        Builder::new(config)
    }

    #[inline]
    fn shared(&self) -> &Arc<Shared> {
        &self.0.0
    }

    /// Begins a task with a class, key, timeout or delay, or one of the rarer kinds.
    #[inline]
    pub fn task(&self) -> TaskBuilder<'_> {
        TaskBuilder::new(self.shared())
    }

    /// Waits for a worker, then for the future's value. The future is polled in place, so it may
    /// borrow, and dropping this cancels it. A full pool follows `when_full`; a closed one refuses.
    #[inline]
    pub fn run<F: Future>(&self, future: F) -> impl Future<Output = Result<F::Output, Error>> {
        self.task().run(future)
    }

    /// Waits for room only, and returns the task's handle; dropping the handle detaches the task.
    /// A full pool follows `when_full`; a closed one refuses. Dropping this while it waits
    /// withdraws the task.
    #[inline]
    pub fn submit<F>(
        &self,
        future: F,
    ) -> impl Future<Output = Result<Task<F::Output>, Error>> + Send
    where
        F: Future<Output: Send> + Send + 'static,
    {
        submit::submit_plain(self.shared(), Patience::AsConfigured, future)
    }

    /// Like [`submit`](Self::submit), but never waits, so it works on any thread. A pool that is
    /// closed, or full and not set to `drop-oldest`, hands the future back.
    #[inline]
    pub fn try_submit<F>(&self, future: F) -> Result<Task<F::Output>, Refused<F>>
    where
        F: Future<Output: Send> + Send + 'static,
    {
        self.task().try_submit(future)
    }

    /// Like [`submit`](Self::submit), for a closure that blocks or burns CPU. It holds its worker
    /// until it really returns, even if it is cancelled, timed out or detached.
    pub async fn submit_blocking<T: Send + 'static>(
        &self,
        closure: impl FnOnce() -> T + Send + 'static,
    ) -> Result<Task<T>, Error> {
        self.task().submit_blocking(closure).await
    }

    /// Swaps in a generation with these settings, unless they are the present ones.
    ///
    /// Waiting tasks and submitters keep their order and pass to it, even beyond a smaller
    /// `queue`. Running tasks finish where they are, and count against the new `workers`. A grow
    /// takes effect before this returns. On an error nothing changes; a closed pool stays closed.
    pub fn reconfigure(&self, config: Config) -> Result<Swap, InvalidConfig> {
        config.check()?;
        Ok(self.shared().swap(config, None))
    }

    /// Like [`reconfigure`](Self::reconfigure), but always swaps, and gives the new generation
    /// resources, such as a client or started processes, which a [`Job`] gets from its
    /// [`Attempt`]. The pool drops the old generation's once its last running task has stopped.
    pub fn reconfigure_with(
        &self,
        config: Config,
        resources: Arc<impl Any + Send + Sync>,
    ) -> Result<Swap, InvalidConfig> {
        config.check()?;
        Ok(self.shared().swap(config, Some(resources)))
    }

    /// Starts no task for this long, as a downstream's `Retry-After` asks. It replaces any earlier
    /// hold, so zero lifts one. The pool still accepts, and swaps do not lift it.
    pub fn hold(&self, duration: Duration) {
        self.shared()
            .with(|state, turn| state.sched.hold(OwnerId::BUILT_IN, duration, &mut turn.now));
    }

    /// Sets or lifts a second limit below `workers`, which swaps leave alone: 1 probes a
    /// downstream with one task at a time. Running tasks are not interrupted.
    pub fn cap(&self, cap: Option<usize>) {
        self.shared().with(|state, turn| state.sched.cap(OwnerId::BUILT_IN, cap, &mut turn.now));
    }

    /// A cap and a hold of their own for one part of the program, which no other part can lift.
    /// [`Stats`] gives `owner` as the cause while they bind. [`hold`](Self::hold) and
    /// [`cap`](Self::cap) belong to one built-in owner, `program`.
    pub fn limiter(&self, owner: &'static str) -> Limiter {
        Limiter::new(self.shared(), owner)
    }

    /// Cancels one of this pool's tasks, as [`Task::cancel`] does. False if it has ended.
    pub fn cancel(&self, ticket: Ticket) -> bool {
        self.shared().cancel(ticket)
    }

    /// Where one of this pool's tasks is, or `None` once it has ended.
    pub fn state(&self, ticket: Ticket) -> Option<State> {
        match self.shared().with(|state, _| state.sched.entry(ticket).map(|entry| entry.phase()))? {
            Phase::Scheduled => Some(State::Scheduled),
            Phase::Blocked | Phase::Queued => Some(State::Queued),
            Phase::Running | Phase::CallerRunning => Some(State::Running),
            Phase::Ended(_) => None,
        }
    }

    /// The pool's gauges, counters and times at one instant. It costs the same whatever the backlog.
    pub fn stats(&self) -> Stats {
        self.shared().with(|state, turn| state.sched.stats(&mut turn.now))
    }

    /// The name given to [`Builder::name`].
    pub fn name(&self) -> &str {
        &self.shared().name
    }

    /// The current generation's number, from 1.
    pub fn generation(&self) -> u64 {
        self.shared().generation.load().number
    }

    /// The current generation's settings.
    pub fn config(&self) -> Arc<Config> {
        self.shared().generation.load().config.clone()
    }

    /// The current generation's resources, if it has some of this type.
    pub fn resources<R: Any + Send + Sync>(&self) -> Option<Arc<R>> {
        self.shared().generation.load().resources.clone()?.downcast().ok()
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
