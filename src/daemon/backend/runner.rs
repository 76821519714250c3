//! What a backend asks of the engine.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::interface::NewTask;
use crate::daemon::live::Live;
use crate::daemon::task::{Result, Task, TaskError, Timestamp};
use crate::{Attempt, Config, Error, Pool, Verdict, WhenFull};

/// Runs the tasks and deliveries that backends hand out, and keeps the counts.
#[async_trait]
pub trait Runner: Send + Sync {
    /// `None` once the pool has left the file and has nothing left to do.
    fn pool(&self, name: &str) -> Option<Pool>;

    /// The same, even for a pool with only a gate, which runs no task but does obey limits.
    fn pool_to_limit(&self, name: &str) -> Option<Pool>;

    /// Whether a pool holds back its starts, since its downstream is failing.
    fn is_held(&self, name: &str) -> bool;

    /// The tasks that have lately been submitted to a pool each second, accepted or not.
    fn arrivals(&self, name: &str) -> f64;

    /// Notes whether a pool's `total_workers` is 0, for which its gate has no request wait.
    fn note_paused_by_total(&self, name: &str, is_paused: bool);

    /// Says whether a pool takes this new task, if it has room. `undelivered` counts the outcomes
    /// that wait for the task's callback.
    async fn check(&self, pool: &str, task: &NewTask, undelivered: u64) -> Result<()>;

    /// Counts a submit that found no room, and gives the error to answer it with.
    fn refuse(&self, pool: &str, why: &Error) -> TaskError;

    /// Counts a task that is now stored as unfinished.
    fn accepted(&self, pool: &str);

    /// Notes whether more of a pool's tasks wait where the pool cannot see them.
    fn saw_backlog(&self, pool: &str, waiting: bool);

    /// Whether the pool's next start should be its newest task. A held pool asks for that, to tell
    /// an outage from a run of bad tasks at the head of its backlog.
    fn wants_newest(&self, pool: &str) -> bool;

    /// Takes a waiting task that has a worker to its next state, and returns the output. The
    /// verdict is never `Retry`, since the delay has been chosen.
    async fn attempt(
        &self,
        attempt: &Attempt,
        task: &mut Task,
        payload: &Bytes,
        handout: &mut dyn Handout,
    ) -> (Verdict, Bytes);

    /// Counts a task whose outcome is now stored.
    fn ended(&self, task: &Task);

    /// The pool whose limit and hold a callback's deliveries obey. It has no workers until the
    /// file names the callback.
    fn outbox(&self, pool: &str, callback: &str) -> Pool;

    /// Starts none of a callback's deliveries for at least this long.
    fn hold_outbox(&self, pool: &str, callback: &str, pause: Duration);

    /// Tries once to send an outcome.
    async fn deliver(&self, delivery: Delivery) -> Delivered;

    /// What the tasks that run here print and report.
    fn live(&self) -> Arc<Live>;

    fn shutdown(&self) -> &Shutdown;
}

/// The backend's side of one attempt.
#[async_trait]
pub trait Handout: Send {
    /// Notes that the task is running. False if it must not begin after all.
    async fn started(&mut self, task: &Task) -> bool;

    /// Returns once somebody has cancelled the task.
    async fn cancelled(&mut self);
}

/// An outcome for its task's callback.
pub struct Delivery {
    /// The same at every try, and different for each end of a task that is retried.
    pub id: String,
    pub task: Task,
    pub output: Bytes,
    /// Which try this is, from 1.
    pub number: u32,
    pub first_try: Timestamp,
}

/// What came of a try.
pub enum Delivered {
    Done,
    Again(Duration),
    /// It does not count.
    Interrupted,
    /// With the cause of the last failure.
    GivenUp(String),
}

/// The stages of a stop, in their order.
#[derive(Default)]
pub struct Shutdown {
    /// Nothing more starts.
    pub stopping: CancellationToken,
    /// What a stop waits for: work whose result has yet to reach its backend. Join it before
    /// reading `stopping`, so that a stop either waits for the work or prevents it.
    pub work: TaskTracker,
    /// Running attempts stop, and cost no retry.
    pub interrupt: CancellationToken,
    /// Nothing more will end.
    pub stopped: CancellationToken,
}

impl Shutdown {
    /// The tasks that a pool takes beyond `queue` during a stop, when no wait for room can end.
    /// Batches get half, so that one cannot shut out the follow-ups of the running tasks.
    pub fn extra_room(&self, config: &Config, is_batch: bool) -> usize {
        let would_wait = matches!(config.when_full, WhenFull::Block | WhenFull::CallerRuns);
        let room = config.max_waiters.max(config.workers) / (1 + usize::from(is_batch));
        if would_wait && self.stopping.is_cancelled() { room } else { 0 }
    }

    /// Waits for something to end, unless the daemon stops first.
    pub async fn unless_stopped<T>(&self, end: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            end = end => Some(end),
            () = self.stopped.cancelled() => None,
        }
    }
}
