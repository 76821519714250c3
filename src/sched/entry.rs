//! What the scheduler knows about one task.

use super::list::{Id, Linked, Links};
use super::{Clock, Histogram, Time};

/// Names one task in one pool, for [`Pool::cancel`](crate::Pool::cancel) and
/// [`Pool::state`](crate::Pool::state). It owns nothing, and names nothing once the task has ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Ticket(
    // One word, since a value that is written in halves and read whole stalls the processor.
    pub(crate) u64,
);

impl Ticket {
    #[inline]
    pub(super) fn new(id: Id, version: u32) -> Self {
        Self(u64::from(version) << 32 | u64::from(id))
    }

    #[inline]
    pub(super) fn id(self) -> Id {
        self.0 as Id
    }

    /// Tells apart the tasks that have had one id.
    #[inline]
    pub(super) fn version(self) -> u32 {
        (self.0 >> 32) as u32
    }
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
    SubmitTimeout,
    Closed,
    UnknownClass,
}

/// The list of all tasks in the same phase: a class's blocked or queued, or a generation's running.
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
    /// When it began to wait. While running, when its `queue_timeout` began to count.
    pub(super) arrived: Time,
    /// When it entered its phase; while scheduled, when it will leave it.
    pub(super) since: Time,
    /// How many tasks its times stand for. With 0 they are only estimates.
    pub(super) sample: u8,
    /// It is backing off, and keeps its key's place meanwhile.
    pub(super) holds_key: bool,
    /// It was queued again with its `queue_timeout` still counting, so it is older than its place.
    pub(super) put_back: bool,
    pub(super) links: [Links; 2],
}

impl<T> Entry<T> {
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

    /// `estimate` serves as the time of the start if the task is not one of those timed.
    #[inline]
    pub(super) fn time_start(
        &mut self,
        waits: &mut Histogram,
        estimate: Time,
        clock: &mut impl Clock,
    ) {
        let queued_at = std::mem::replace(&mut self.since, estimate);
        if self.sample > 0 {
            self.since = clock.now();
            waits.record(self.since.nanos_since(self.arrived), self.sample);
        }
        self.arrived = queued_at;
    }

    /// The nanoseconds that the attempt ran, if it was timed.
    #[inline]
    pub(super) fn time_stop(&self, runs: &mut Histogram, clock: &mut impl Clock) -> Option<u64> {
        let nanos = (self.sample > 0).then(|| clock.now().nanos_since(self.since))?;
        runs.record(nanos, self.sample);
        Some(nanos)
    }
}

impl<T, const N: usize> Linked<N> for Entry<T> {
    #[inline]
    fn links(&mut self) -> &mut Links {
        &mut self.links[N]
    }
}
