//! What a handler is given for one attempt, and what it gives back.

use std::io;
use std::time::{Duration, Instant};

use bytes::Bytes;
use rustix::io::Errno;

use super::capture::Captured;
use crate::daemon::task::{Options, OutputEnd};
use crate::sched::HoldBy;
use crate::{Config, Feedback};

/// One attempt of a task.
pub struct Request<'a> {
    pub id: &'a str,
    /// Counts from 1.
    pub attempt: u32,
    pub payload: Bytes,
    pub options: &'a Options,
    /// The handler enforces it, from the moment when it hands the task over.
    pub timeout: Option<Duration>,
}

/// What came of an attempt.
#[derive(Debug)]
pub struct Reply {
    pub outcome: Outcome,
    /// The first `max_output` bytes.
    pub output: Captured,
    /// The last 64 KiB of a command's output, if that was longer.
    pub output_end: Option<Box<OutputEnd>>,
    /// The last 64 KiB.
    pub stderr: Captured,
    /// When the attempt began.
    pub began: Instant,
}

/// How an attempt ended. The breaker decides what that means for the task and the pool.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Outcome {
    Succeeded,
    /// Another attempt would fail in the same way.
    Fatal(String),
    /// The task failed, and another attempt may succeed.
    Retry(String),
    /// A worker failed the task in its own words, which may quote the payload.
    Reported {
        error: String,
        retry: bool,
        /// Its downstream did not take the task, and asked for this pause.
        pause: Option<Duration>,
    },
    /// The downstream failed on this task, which may be the fault of either.
    Unavailable(String),
    /// The task ran past its `timeout`, which may be the fault of either too.
    TimedOut(String),
    /// The downstream did not take the task.
    Refused(String),
    /// The downstream did not take the task, and asked for a pause.
    Hold(Duration, String),
    /// The task was never handed over, so it is not to blame.
    Unreachable(String),
    /// The command cannot be started, whatever the task.
    Unstartable(String),
    /// This machine cannot start a task for now.
    Starved(Duration, String),
    /// No worker process came free in time, and the task has not begun.
    Unstarted,
    /// The `stop` future fired, and whatever the attempt started has ended.
    Stopped,
    /// The task has not begun, and belongs to the handler that replaced this one.
    Retired,
}

impl Outcome {
    /// What went wrong, for the task's record.
    pub fn error(&self) -> Option<&str> {
        match self {
            Self::Fatal(error)
            | Self::Retry(error)
            | Self::Reported { error, .. }
            | Self::Unavailable(error)
            | Self::TimedOut(error)
            | Self::Refused(error)
            | Self::Hold(_, error)
            | Self::Unreachable(error)
            | Self::Unstartable(error)
            | Self::Starved(_, error) => Some(error),
            Self::Succeeded | Self::Unstarted | Self::Stopped | Self::Retired => None,
        }
    }

    /// What went wrong, for the log and the status: it quotes no payload and no secret.
    pub fn cause(&self) -> Option<&str> {
        match self {
            Self::Reported { pause: Some(_), .. } => Some("the worker asked for a pause"),
            Self::Reported { .. } => Some("the worker reported an error"),
            _ => self.error(),
        }
    }

    /// What an adaptive pool with these settings should make of it, for a call with this key.
    pub fn feedback(&self, config: &Config, key: Option<&str>) -> Feedback {
        match self {
            Self::Refused(_) | Self::Hold(..) | Self::Reported { pause: Some(_), .. }
                if key.is_some() && config.hold_by == HoldBy::Key =>
            {
                Feedback::Unrelated
            }
            Self::Reported { pause: Some(_), .. }
            | Self::Unavailable(_)
            | Self::TimedOut(_)
            | Self::Refused(_)
            | Self::Hold(..)
            | Self::Unreachable(_)
            | Self::Starved(..) => Feedback::Overloaded,
            Self::Succeeded | Self::Fatal(_) | Self::Reported { retry: false, .. } => {
                Feedback::Answered
            }
            Self::Retry(_) | Self::Reported { .. } => Feedback::Failed,
            Self::Unstartable(_) | Self::Unstarted | Self::Stopped | Self::Retired => {
                Feedback::Unrelated
            }
        }
    }

    /// The outcome for an error that means the machine, not the task, has run out of something.
    pub(super) fn starved_by(error: &io::Error) -> Option<Self> {
        let lack = match Errno::from_io_error(error)? {
            Errno::MFILE | Errno::NFILE => "file descriptors",
            Errno::AGAIN => "processes",
            Errno::NOMEM | Errno::NOBUFS | Errno::NOSPC => "memory",
            _ => return None,
        };
        Some(Self::Starved(Duration::from_millis(100), format!("out of {lack}: {error}")))
    }
}

impl From<Outcome> for Reply {
    fn from(outcome: Outcome) -> Self {
        let (output, stderr) = Default::default();
        Self { outcome, output, output_end: None, stderr, began: Instant::now() }
    }
}
