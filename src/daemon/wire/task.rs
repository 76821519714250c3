//! Tasks: submitting them, listing them and learning how they ended.

use std::fmt;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::{Code, Problem, Span, Timestamp};

/// Where a task stands. The last five are final.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum State {
    /// Delayed, or backing off before a retry.
    Scheduled,
    /// Waiting for a worker.
    Queued,
    Running,
    Succeeded,
    Failed,
    Cancelled,
    /// Evicted under `drop-oldest`.
    Dropped,
    /// Waited longer than `queue_timeout`.
    Expired,
}

impl State {
    pub fn is_final(self) -> bool {
        !matches!(self, Self::Scheduled | Self::Queued | Self::Running)
    }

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
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

/// A task, without its payload and output.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Task {
    /// Opaque, safe in a URL, and never reused.
    pub id: String,
    pub pool: String,
    pub state: State,
    /// Attempts started so far.
    pub attempts: u32,
    /// Why the last attempt failed, or why the task ended without success.
    pub error: Option<String>,
    pub accepted_at: Timestamp,
    /// When a scheduled task is due.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub due_at: Option<Timestamp>,
    /// When the last attempt started.
    pub started_at: Option<Timestamp>,
    pub ended_at: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub class: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
    /// The callback that is told of the outcome.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub callback: Option<String>,
    /// What the last attempt wrote to stderr.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stderr: Option<String>,
    /// Whether the output was longer than `max_output`, and was cut there.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub output_cut: bool,
}

impl Task {
    /// A task that has only just been accepted.
    pub fn queued(id: String, pool: String, accepted_at: Timestamp) -> Self {
        Self {
            id,
            pool,
            state: State::Queued,
            attempts: 0,
            error: None,
            accepted_at,
            due_at: None,
            started_at: None,
            ended_at: None,
            class: None,
            key: None,
            callback: None,
            stderr: None,
            output_cut: false,
        }
    }
}

/// The options of a submit.
#[derive(Debug, Clone, Default, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct SubmitQuery {
    /// One of the pool's `classes`.
    pub class: Option<String>,
    /// Tasks with one key obey `per_key`.
    pub key: Option<String>,
    /// Start no sooner than this from now.
    pub delay: Option<Span>,
    /// Hold the answer up to this long for the task to end.
    pub wait: Option<Span>,
    /// One of the pool's `callbacks`.
    pub callback: Option<String>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct WaitQuery {
    /// Hold the answer up to this long for the task to end, or the pool to empty. A daemon that
    /// is stopping may answer sooner.
    pub wait: Option<Span>,
}

/// One task of a batch. It has `payload` or `payload_base64`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct BatchLine {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub payload: Option<String>,
    /// For bytes that are not UTF-8.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub payload_base64: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub class: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub delay: Option<Span>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub callback: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub idempotency_key: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub content_type: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub traceparent: Option<String>,
}

/// What became of one line of a batch: its `id`, once it is on disk, or its `error` and `code`.
///
/// Blank lines get no answer. Once a line is refused for want of room or storage, so is every
/// later one, so that sending them again keeps their order.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct BatchResult {
    /// The line's number in the request, from 1.
    pub line: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub code: Option<Code>,
}

impl BatchResult {
    pub fn new(line: u64, result: Result<String, Problem>) -> Self {
        match result {
            Ok(id) => Self { line, id: Some(id), error: None, code: None },
            Err(Problem { detail, code, .. }) => {
                Self { line, id: None, error: Some(detail), code: Some(code) }
            }
        }
    }
}

/// Asks how many tasks ended. Each is answered in this order, as soon as it has ended.
///
/// A daemon that stops ends the answer early: ask the next one for the rest.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct OutcomesRequest {
    #[schema(max_items = 10_000)]
    pub ids: Vec<String>,
    /// Whether to send each task's output too.
    #[serde(default)]
    pub output: bool,
}

/// How one task ended.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Outcome {
    pub id: String,
    /// Null if the id is unknown, or no longer retained.
    pub task: Option<Task>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub output: Option<String>,
    /// In place of `output`, where the bytes are not UTF-8.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub output_base64: Option<String>,
}

impl Outcome {
    pub fn of(task: Task, output: &[u8]) -> Self {
        let (output, output_base64) = encode_bytes(output);
        Self { id: task.id.clone(), task: Some(task), output, output_base64 }
    }
}

/// Bytes as JSON carries them: as text if they are UTF-8, else as base64.
pub fn encode_bytes(bytes: &[u8]) -> (Option<String>, Option<String>) {
    match std::str::from_utf8(bytes) {
        Ok(text) => (Some(text.into()), None),
        Err(_) => (None, Some(BASE64_STANDARD.encode(bytes))),
    }
}

/// The reverse of [`encode_bytes`]. With neither field, there are no bytes.
pub fn decode_bytes(
    text: Option<String>,
    base64: Option<String>,
) -> Result<Vec<u8>, base64::DecodeError> {
    match base64 {
        Some(base64) => BASE64_STANDARD.decode(base64),
        None => Ok(text.unwrap_or_default().into_bytes()),
    }
}

/// Which tasks to list, newest first.
#[derive(Debug, Clone, Default, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct ListQuery {
    pub pool: Option<String>,
    pub state: Option<State>,
    /// The most tasks in the page. Default 100.
    #[param(minimum = 1, maximum = 1000)]
    pub limit: Option<u32>,
    /// The `next` of the page before.
    pub after: Option<String>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
pub struct TaskPage {
    pub tasks: Vec<Task>,
    /// The `after` of the next page; null on the last. A page may be short and still have a next.
    pub next: Option<String>,
}

/// What became of a pool's failed tasks.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
pub struct Retried {
    /// Tasks put back in the queue.
    pub retried: u64,
    /// Tasks still failed, for want of room.
    pub remaining: u64,
}
