//! Why a task was refused, or gave no value.

use std::fmt;

use crate::sched::{End, InvalidConfig, KeyLimit};

/// Why a task was refused, or ended without a value.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Refused: the queue is full and the submit may not wait, or `max_waiters` or
    /// `max_scheduled` is reached.
    #[error("the pool is full")]
    Full,
    /// Refused: the task's key is at a limit of its own. Other keys may still have room.
    #[error("the task's key is full: {0}")]
    KeyFull(KeyLimit),
    /// Refused: no room came within `submit_timeout`.
    #[error("the pool had no room within submit_timeout")]
    SubmitTimeout,
    /// Refused: the pool is closed or shut down.
    #[error("the pool is closed")]
    Closed,
    /// Refused: the pool's settings name no such class.
    #[error("the pool has no class {0:?}")]
    UnknownClass(String),
    /// The task never ran, because a task of the same pool waited for it while holding the worker,
    /// key or room that it needed.
    #[error(
        "the task can never start: the tasks that it waits behind are waiting for it; submit a task's children with beyond_queue, and give those that it awaits a pool of their own"
    )]
    Deadlock,
    /// A newer task evicted it under `drop-oldest`. It never started.
    #[error("the task was dropped from a full queue")]
    Dropped,
    /// No worker came within `queue_timeout`.
    #[error("the task got no worker within queue_timeout")]
    Expired,
    /// It was cancelled: by its handle, by a shutdown, or by the end of the runtime.
    #[error("the task was cancelled")]
    Cancelled,
    /// Its last attempt ran past `timeout`.
    #[error("the task timed out")]
    TimedOut,
    /// A [`Job`](crate::Job) reported failure, and had no retry left.
    #[error("the task failed")]
    Failed,
    /// It panicked, with this message. [`TaskBuilder::resume_panic`](crate::TaskBuilder::resume_panic)
    /// gives the payload itself.
    #[error("the task panicked: {0}")]
    Panicked(String),
}

impl Error {
    /// Whether the pool had no capacity for the task, which therefore never ran. The answer to
    /// give upstream is "try later", such as HTTP 429.
    pub fn is_overload(&self) -> bool {
        matches!(
            self,
            Self::Full | Self::KeyFull(_) | Self::SubmitTimeout | Self::Dropped | Self::Expired
        )
    }

    pub(super) fn from_end(end: End, class: Option<&str>) -> Self {
        match end {
            End::Succeeded | End::Failed => unreachable!("whoever ran the task knows how it went"),
            End::Cancelled => Self::Cancelled,
            End::Dropped => Self::Dropped,
            End::Expired => Self::Expired,
            End::Deadlock => Self::Deadlock,
            End::Full => Self::Full,
            End::KeyFull(limit) => Self::KeyFull(limit),
            End::SubmitTimeout => Self::SubmitTimeout,
            End::Closed => Self::Closed,
            End::UnknownClass => Self::UnknownClass(class.unwrap_or_default().into()),
        }
    }
}

/// A refusal by [`Pool::try_submit`](crate::Pool::try_submit), with the future, never polled.
/// `?` turns it into its [`Error`], and drops the future.
pub struct Refused<F> {
    /// Why.
    pub error: Error,
    /// The future that was offered.
    pub future: F,
}

impl<F> fmt::Debug for Refused<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Refused").field(&self.error).finish()
    }
}

impl<F> fmt::Display for Refused<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<F> std::error::Error for Refused<F> {}

impl<F> From<Refused<F>> for Error {
    fn from(refused: Refused<F>) -> Self {
        refused.error
    }
}

/// Why a pool could not be built.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum BuildError {
    /// A setting is out of range.
    #[error(transparent)]
    Config(#[from] InvalidConfig),
    /// There is no runtime to run tasks on.
    #[error(
        "no tokio runtime on this thread; build the pool inside one, or pass one to Builder::runtime"
    )]
    NoRuntime,
    /// The settings have a timeout or a rate, and the runtime has no time driver.
    #[error(
        "the tokio runtime has no time driver, which timeouts and rates need; call enable_time on its builder"
    )]
    NoTimers,
}
