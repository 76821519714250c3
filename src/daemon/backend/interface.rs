//! What the engine asks of a backend.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::future::BoxFuture;
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout_at};

use super::batch_order::BatchOrder;
use super::filter::{Count, Filter};
use crate::config::Settings;
use crate::daemon::budget::{Payload, SpillError};
use crate::daemon::live::{Cursor, Piece};
use crate::daemon::task::{
    Idempotency, Options, Result, Task, TaskError, TaskId, Timestamp, input_of,
};

/// About the most bytes that one `find` or `list` brings back, before its last task.
pub const READ_BYTES: usize = 2 << 20;

/// A store of tasks that hands them to a [`Runner`](super::runner::Runner).
///
/// 1. A task is acknowledged, and may start, only once it is stored.
/// 2. An outcome is shown only once it is stored.
#[async_trait]
pub trait Backend: Send + Sync {
    /// Follows a file whose pools are in effect already, and gives them their stored tasks.
    async fn apply(&self, settings: &Settings) -> Result<()>;

    /// Returns once each task has its place, in order, or has been refused. Its reply may follow.
    /// A payload stays loaded only once its task has a place, and only the last may be spooled.
    async fn accept(&self, pool: &str, submissions: Vec<Submission>);

    /// Takes one or more ids from the front, as many as are cheap to read together.
    async fn find(
        &self,
        ids: &mut VecDeque<TaskId>,
        want: Want,
    ) -> Result<Vec<(TaskId, Option<Found>)>>;

    /// The unfinished tasks, newest first, then the finished, last to end first.
    async fn list(&self, filter: &Filter, after: Option<&str>, limit: usize) -> Result<Page>;

    /// Counts all that `list` would give.
    async fn count(&self, filter: &Filter) -> Result<Count>;

    /// `None` unless the task and its payload are kept.
    async fn payload(&self, id: &TaskId) -> Result<Option<Bytes>>;

    /// Ends a waiting task, or has a running one stopped. No crash undoes it.
    async fn cancel(&self, id: &TaskId) -> Result<()>;

    /// Cancels the pool's unfinished tasks that match, even if the caller goes away meanwhile.
    async fn cancel_all(&self, pool: &str, filter: &Filter) -> Result<Cancelled>;

    /// Queues a task that ended without success again. `None` if somebody else was first.
    async fn retry(&self, task: Task) -> Result<Option<Task>>;

    /// Retries the tasks that match and had ended by the first round, in the order of their ends,
    /// until the pool has no room.
    async fn retry_all(&self, pool: &str, filter: &Filter, round: Round<'_>) -> Result<Retried>;

    /// Whether every task of the pool is known to have its outcome stored.
    async fn is_drained(&self, pool: &str) -> bool;

    /// What the pool on this machine cannot see, if there is or may be any.
    fn shared_backlog(&self, _pool: &str) -> Option<SharedBacklog> {
        None
    }

    /// Makes the value in this machine's file the total of all machines. `None` if the pool is
    /// not shared.
    async fn set_total(&self, _pool: &str, _key: TotalKey) -> Option<TotalChange> {
        None
    }

    /// More of a task's live log, from a machine whose log is not `own`.
    async fn log_elsewhere(
        &self,
        _id: &TaskId,
        _own: u64,
        _cursors: &BTreeMap<u64, Cursor>,
    ) -> Option<Piece> {
        None
    }

    /// Why it lets none of the pool's tasks start, while it does not.
    fn hold_reason(&self, _pool: &str) -> Option<&'static str> {
        None
    }

    /// The outcomes that wait for the pool's callbacks.
    fn undelivered(&self, pool: &str) -> Undelivered;

    /// The deliveries that were given up, each with its position, from after a position.
    async fn given_up(&self, pool: &str, after: u64, limit: usize) -> Result<Vec<(u64, GivenUp)>>;

    /// Has one of those wait for its callback again. False if somebody else was first.
    async fn resend(&self, pool: &str, position: u64) -> Result<bool>;

    /// The pools that the file does not name, each with its count of unfinished tasks.
    fn orphaned(&self) -> Vec<(String, u64)>;

    /// Stores what is left to store, once nothing runs any more.
    async fn close(&self);
}

/// A task before it is accepted.
#[derive(Debug, Default)]
pub struct NewTask {
    pub payload: Payload,
    pub options: Options,
    pub delay: Duration,
    /// How long it waits for room, in place of the pool's `submit_timeout`.
    pub submit_timeout: Option<Duration>,
    /// Whether it joins a full queue at once, within `max_scheduled`.
    pub is_follow_up: bool,
    pub idempotency_key: Option<String>,
}

impl From<SpillError> for TaskError {
    fn from(error: SpillError) -> Self {
        Self::Unavailable(error.to_string())
    }
}

pub struct Submission {
    pub task: NewTask,
    pub reply: Reply,
    pub deadline: Deadline,
}

/// When a submitter stops waiting, if it has said so.
#[derive(Clone, Copy, Default)]
pub struct Deadline(pub Option<Instant>);

impl Deadline {
    pub fn has_passed(self) -> bool {
        self.0.is_some_and(|deadline| deadline <= Instant::now())
    }

    /// `None` if it passes first. What is ready at once is never too late.
    pub async fn bound<T>(self, wait: impl Future<Output = T>) -> Option<T> {
        match self.0 {
            Some(deadline) => timeout_at(deadline, wait).await.ok(),
            None => Some(wait.await),
        }
    }
}

impl Submission {
    pub async fn idempotency(&self, pool: &str) -> Result<Option<Idempotency>> {
        let Some(key) = &self.task.idempotency_key else { return Ok(None) };
        let caller = self.task.options.caller.as_deref();
        Ok(Some(Idempotency::new(pool, caller, key, &self.task.payload.load().await?)))
    }

    pub fn refuse_all(submissions: Vec<Self>, why: &TaskError) {
        submissions.into_iter().for_each(|submission| submission.reply.send(Err(why.clone())));
    }
}

/// How much a submitter needs to know.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Detail {
    Id,
    Task,
    TaskAndEnd,
}

pub enum Accepted {
    /// The new task's id, or that of the task that had its idempotency key first.
    Id(TaskId),
    Task(Box<Found>),
}

impl Accepted {
    pub fn into_id(self) -> TaskId {
        match self {
            Self::Id(id) => id,
            Self::Task(found) => found.task.id,
        }
    }
}

/// The way to answer one submit.
pub struct Reply {
    detail: Detail,
    sender: oneshot::Sender<Result<Accepted>>,
    batch: Option<InBatch>,
}

/// A task's batch, and its key.
type InBatch = (Arc<BatchOrder>, Option<String>);

impl Reply {
    pub fn new(
        detail: Detail,
        batch: Option<InBatch>,
    ) -> (Self, impl Future<Output = Result<Accepted>> + Send + Unpin + use<>) {
        let (sender, answer) = oneshot::channel();
        let answer =
            futures_util::FutureExt::map(answer, |sent| sent.unwrap_or(Err(TaskError::Stopping)));
        (Self { detail, sender, batch }, answer)
    }

    pub fn is_batch(&self) -> bool {
        self.batch.is_some()
    }

    /// The refusal of an earlier task of the batch, which holds for this one too.
    pub fn earlier_refusal(&self) -> Result<()> {
        self.batch
            .as_ref()
            .and_then(|(order, key)| order.refusal(key.as_deref()))
            .map_or(Ok(()), Err)
    }

    pub fn send(self, answer: Result<Accepted>) {
        if let (Err(error), Some((order, key))) = (&answer, &self.batch) {
            order.note(key.as_deref(), error);
        }
        let _ = self.sender.send(answer);
    }

    /// As much as the submitter wants to know of a task that has just been stored.
    pub fn accepted(&self, task: &Task, payload: &[u8], end: impl FnOnce() -> End) -> Accepted {
        if self.detail == Detail::Id {
            return Accepted::Id(task.id.clone());
        }
        let end = (self.detail == Detail::TaskAndEnd).then(end);
        let task = Task { input: Some(input_of(payload)), ..task.clone() };
        Accepted::Task(Box::new(Found { task, output: Bytes::new(), end }))
    }
}

/// What to fetch beside a task.
#[derive(Clone, Copy, Default)]
pub struct Want {
    pub output: bool,
    pub end: bool,
    /// Whether somebody waits for just this task, which is worth a write of its own.
    pub urgent: bool,
}

pub struct Found {
    pub task: Task,
    pub output: Bytes,
    /// Present if it was wanted, and the task has not ended.
    pub end: Option<End>,
}

/// Gives a task and its output once its outcome is stored.
pub type End = BoxFuture<'static, Option<(Task, Bytes)>>;

#[derive(Default)]
pub struct Page {
    pub tasks: Vec<Task>,
    /// Where the next page starts, unless this is the last.
    pub next: Option<String>,
    /// Whether a pool was left out, since its tasks could not be reached.
    pub is_partial: bool,
}

/// What a bulk cancel has done.
#[derive(Default)]
pub struct Cancelled {
    /// Tasks that were waiting, and are now stored as cancelled.
    pub ended: u64,
    /// Tasks that had a worker, or have ended by themselves meanwhile.
    pub stopping: Vec<TaskId>,
}

/// One request's part of a bulk retry.
#[derive(Clone, Copy)]
pub struct Round<'a> {
    /// The `next` of the round before.
    pub after: Option<&'a str>,
    pub deadline: Deadline,
    /// If ids are wanted, the most that there may be. The round ends with that many.
    pub most_ids: Option<usize>,
}

#[derive(Default)]
pub struct Retried {
    pub retried: u64,
    pub ids: Vec<TaskId>,
    /// Tasks that the round came to and could not retry, for another cause than want of room.
    pub skipped: u64,
    /// Tasks that are left for the next round.
    pub remaining: u64,
    /// Where the next round starts. It has no `~`.
    pub next: String,
}

impl Retried {
    /// Counts what [`Backend::retry`] gave.
    pub fn note(&mut self, round: &Round, task: Option<Task>) {
        *if task.is_some() { &mut self.retried } else { &mut self.skipped } += 1;
        self.ids.extend(round.most_ids.and(task).map(|task| task.id));
    }
}

/// A backlog that several machines work on, at the last look.
pub struct SharedBacklog {
    pub connected: bool,
    /// Why tasks are refused or do not start, although there is a connection.
    pub error: Option<String>,
    pub unfinished: u64,
    /// Those that no machine has taken.
    pub waiting: u64,
    /// Those that have been set aside for a delay or a backoff.
    pub scheduled: u64,
    /// This machine's submitters that wait for room in it.
    pub blocked: usize,
    pub machines: MachineList,
    /// The busiest keys on all machines, and the number of keys, if the pool keeps keys apart.
    pub keys: Option<(Vec<crate::KeyStats>, usize)>,
}

impl SharedBacklog {
    /// The name under which a pool is limited to its share of the totals.
    pub const OWNER: &str = "share";
}

/// The machines that work on a shared backlog, and the limits on them all.
#[derive(Default)]
pub struct MachineList {
    pub total_workers: Option<usize>,
    /// Starts a second.
    pub total_rate: Option<f64>,
    /// Whether this machine starts nothing, since it has no word of its share.
    pub lacks_lease: bool,
    /// Whether it no longer shares the pool, and for want of a share runs only its own tasks.
    pub is_on_its_own: bool,
    /// Whether it has been without news of the others for too long.
    pub is_stale: bool,
    pub each: Vec<Machine>,
    /// A sentence for each way in which their files differ.
    pub differences: Vec<String>,
}

impl MachineList {
    /// Why this machine's share is no larger.
    pub fn limit_reason(&self) -> String {
        if self.lacks_lease {
            return "it has no word of its share, and starts nothing until it has".into();
        }
        let workers = self.total_workers.map(|workers| format!("total_workers is {workers}"));
        let rate = self.total_rate.map(|rate| format!("total_rate is {rate}/s"));
        Vec::from_iter(workers.into_iter().chain(rate)).join(" and ") + " for all machines"
    }
}

pub struct Machine {
    pub name: String,
    pub is_this: bool,
    pub workers: usize,
    /// Its own `rate`, in starts a second.
    pub rate: Option<f64>,
    /// The workers that it could put to use now.
    pub wants: usize,
    /// The tasks that are submitted to it each second, accepted or not.
    pub arrivals: f64,
    pub is_held: bool,
    pub share: Option<usize>,
    pub rate_share: Option<f64>,
    pub running: usize,
    /// For how long it has not reported, if that is too long.
    pub silent: Option<Duration>,
    /// For how much longer its share is kept for it, if it is silent.
    pub reserved_for: Option<Duration>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum TotalKey {
    Workers,
    Rate,
}

/// What became of a change to a total, with a sentence that says so.
pub enum TotalChange {
    InForce(String),
    /// NATS is not known to have it yet.
    Unconfirmed(String),
    /// Another change crossed it.
    Overruled(String),
}

#[derive(Clone, Copy, Default)]
pub struct Undelivered {
    pub count: u64,
    pub bytes: u64,
}

impl Undelivered {
    /// Why no task starts once it [`fills`](Self::fills) its room.
    pub const FULL: &str = "outcomes that wait for a callback have filled backlog_size; \
        bring back its receiver, or raise backlog_size";
    /// Outcomes may always take this much.
    const LEAST_ROOM: u64 = 64 << 20;

    pub fn fills(self, backlog_size: u64) -> bool {
        self.bytes > backlog_size.max(Self::LEAST_ROOM)
    }
}

impl std::iter::Sum for Undelivered {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), |a, b| Self {
            count: a.count + b.count,
            bytes: a.bytes + b.bytes,
        })
    }
}

/// An outcome that its callback never took. NATS stores it under these names.
#[derive(Serialize, Deserialize)]
pub struct GivenUp {
    pub task: TaskId,
    pub callback: String,
    /// Why the last try failed.
    pub error: String,
    pub at: Timestamp,
}
