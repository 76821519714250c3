//! What the scheduler knows about one task.

use super::list::{Id, Linked, Links};
use super::time::Time;

/// Names one task in one pool, for [`Pool::cancel`](crate::Pool::cancel) and
/// [`Pool::state`](crate::Pool::state). It owns nothing, and names nothing in another pool or once
/// the task has ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ticket {
    pub(crate) pool: u32,
    pub(super) id: Id,
    /// Tells apart the tasks that have had one id.
    pub(super) version: u32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    /// Its submitter waits for room. Not accepted yet.
    Blocked,
    Scheduled,
    Queued,
    Running,
    /// Running outside the limit, under `caller-runs`.
    CallerRunning,
    /// Kept only until its owner has learnt why.
    Ended(End),
}

/// How a task ended, or why it was refused.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum End {
    Succeeded,
    Failed,
    Cancelled,
    Dropped,
    Expired,
    Deadlock,
    Full,
    KeyFull(KeyLimit),
    SubmitTimeout,
    Closed,
    UnknownClass,
}

/// Which of its key's limits a task was refused by.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum KeyLimit {
    /// The key's queued tasks are at `queue_per_key`.
    #[error("its queued tasks are at queue_per_key")]
    Queue,
    /// The queue is nearly full, and the key has as many of its places as are still free.
    #[error("the queue is nearly full, and its tasks have their share of it")]
    QueueShare,
    /// The key has as many of the places under `max_waiters` as are still free.
    #[error("its submitters that wait for room have their share of max_waiters")]
    Waiters,
    /// The key has as many of the places under `max_scheduled` as are still free.
    #[error("its delayed and retried tasks have their share of max_scheduled")]
    Scheduled,
}

/// The list of all tasks in the same phase: a class's blocked or its queued.
pub const BY_PHASE: usize = 0;
/// The line that a waiting task must get to the head of: its key's, or its class's keyless one.
pub const BY_LINE: usize = 1;

pub struct Entry<T> {
    /// Whatever the scheduler's user keeps with the task.
    pub load: T,
    pub(super) phase: Phase,
    pub(super) version: u32,
    pub(super) class: u16,
    pub(super) key: Option<Id>,
    /// Attempts that have ended and count against `retries`.
    pub(super) attempts: u32,
    /// While waiting, its place in the order of arrival. While running, its generation.
    pub(super) order: u64,
    /// When it began to wait or, once it has `begun`, to run.
    pub(super) arrived: Time,
    /// When its `submit_timeout` or `queue_timeout` began to count; while scheduled, when it is due.
    pub(super) since: Time,
    /// While running, its place in its generation's cohort.
    pub(super) place: Option<Id>,
    /// Its code has been polled in this attempt.
    pub(super) begun: bool,
    /// It is backing off, and keeps its key's place meanwhile.
    pub(super) holds_key: bool,
    /// It was queued again with its `queue_timeout` still counting, so it is older than its place.
    pub(super) put_back: bool,
    pub(super) links: [Links; 2],
}

impl<T> Entry<T> {
    #[inline]
    pub(super) fn new(load: T, version: u32, class: u16, key: Option<Id>, arrived: Time) -> Self {
        Self {
            load,
            phase: Phase::Blocked,
            version,
            class,
            key,
            attempts: 0,
            order: 0,
            arrived,
            since: arrived,
            place: None,
            begun: false,
            holds_key: false,
            put_back: false,
            links: Default::default(),
        }
    }

    #[inline]
    pub fn phase(&self) -> Phase {
        self.phase
    }

    /// The number of the attempt that runs now, or runs next.
    pub fn attempt(&self) -> u32 {
        self.attempts.saturating_add(1)
    }

    /// The generation that a running task started in.
    #[inline]
    pub fn generation(&self) -> u64 {
        self.order
    }

    #[inline]
    pub fn is_running(&self) -> bool {
        matches!(self.phase, Phase::Running | Phase::CallerRunning)
    }
}

impl<T, const N: usize> Linked<N> for Entry<T> {
    #[inline]
    fn links(&mut self) -> &mut Links {
        &mut self.links[N]
    }
}
