//! A task, without its payload and output. Its serde form is part of both backends' formats.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::id::TaskId;
use super::options::Options;
use super::time::{Timestamp, Wait};

/// Begins a task's `stderr` if only the end of that was kept.
pub const STDERR_CUT: &str = "[earlier stderr was cut]\n";

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Task {
    pub id: TaskId,
    pub pool: String,
    pub options: Options,
    pub accepted_at: Timestamp,
    pub state: TaskState,
    /// Attempts that are over and that counted. One that is running is not among them.
    pub attempts: u32,
    /// When the last of those started.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub started_at: Option<Timestamp>,
    /// Why the last attempt failed, or why the task ended without success.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// What the last attempt wrote to stderr.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stderr: Option<String>,
    /// How a command's output ended, if the task has ended and `max_output` has cut that off.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub output_end: Option<Box<OutputEnd>>,
    /// Times in a row that a daemon died while it ran.
    pub crashes: u32,
    /// Whether somebody has asked to cancel it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub cancelling: bool,
    /// Whether its pool had `keep_payload` when its last attempt began.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub keep_payload: bool,
    /// The start of its payload, if that is kept. A backend adds it to the tasks that it shows.
    #[serde(skip)]
    pub input: Option<String>,
}

/// The last that a command printed, for its log.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct OutputEnd {
    /// The bytes that came before it.
    pub skipped: u64,
    pub text: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TaskState {
    /// Delayed, or backing off before a retry.
    Scheduled(Wait),
    /// Waiting for a worker. `queue_timeout` counts from `since`.
    Queued {
        since: Timestamp,
    },
    Running {
        since: Timestamp,
        queued_since: Timestamp,
    },
    /// `output_cut` says that the output was longer than could be kept.
    Ended {
        how: Ending,
        at: Timestamp,
        output_cut: bool,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ending {
    Succeeded,
    Failed,
    Cancelled,
    /// Evicted under `drop-oldest`.
    Dropped,
    /// Waited longer than `queue_timeout`.
    Expired,
}

impl TaskState {
    /// Scheduled, or queued if the wait has no length.
    pub fn after(wait: Wait) -> Self {
        if wait.due > wait.since {
            Self::Scheduled(wait)
        } else {
            Self::Queued { since: wait.since }
        }
    }

    /// The wait after which the task may start, unless it is running or has ended.
    pub fn wait(self) -> Option<Wait> {
        match self {
            Self::Scheduled(wait) => Some(wait),
            Self::Queued { since } => Some(Wait { since, due: since }),
            Self::Running { .. } | Self::Ended { .. } => None,
        }
    }

    pub fn name(self) -> StateName {
        match self {
            Self::Scheduled(_) => StateName::Scheduled,
            Self::Queued { .. } => StateName::Queued,
            Self::Running { .. } => StateName::Running,
            Self::Ended { how, .. } => how.into(),
        }
    }
}

impl Task {
    /// How and when it ended, if it has.
    pub fn end(&self) -> Option<(Ending, Timestamp)> {
        let TaskState::Ended { how, at, .. } = self.state else { return None };
        Some((how, at))
    }

    pub fn has_ended(&self) -> bool {
        self.end().is_some()
    }

    /// Whether it ended without success, so that its payload is kept and it can be retried.
    pub fn can_be_retried(&self) -> bool {
        self.end().is_some_and(|(how, _)| how != Ending::Succeeded)
    }

    /// Whether a backend that stores it as it now stands stores its payload too.
    pub fn needs_payload(&self) -> bool {
        self.keep_payload || self.state.name() != StateName::Succeeded
    }

    /// The bytes of its stored texts.
    pub fn size(&self) -> usize {
        let texts = [&self.error, &self.stderr].into_iter().flatten().map(String::len);
        let end = self.output_end.as_ref().map_or(0, |end| end.text.len());
        self.pool.len() + self.options.size() + end + texts.sum::<usize>()
    }
}

/// A state without its data, as users see it and filter by it. The last five are final.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StateName {
    Scheduled,
    Queued,
    Running,
    Succeeded,
    Failed,
    Cancelled,
    Dropped,
    Expired,
}

impl StateName {
    pub const ALL: [Self; 8] = {
        use StateName::*;
        [Scheduled, Queued, Running, Succeeded, Failed, Cancelled, Dropped, Expired]
    };

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Scheduled => "scheduled",
            Self::Queued => "queued",
            Self::Running => "running",
            Self::Succeeded => "succeeded",
            Self::Failed => "failed",
            Self::Cancelled => "cancelled",
            Self::Dropped => "dropped",
            Self::Expired => "expired",
        }
    }

    pub fn is_final(self) -> bool {
        !matches!(self, Self::Scheduled | Self::Queued | Self::Running)
    }
}

impl From<Ending> for StateName {
    fn from(ending: Ending) -> Self {
        match ending {
            Ending::Succeeded => Self::Succeeded,
            Ending::Failed => Self::Failed,
            Ending::Cancelled => Self::Cancelled,
            Ending::Dropped => Self::Dropped,
            Ending::Expired => Self::Expired,
        }
    }
}

impl fmt::Display for StateName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}
