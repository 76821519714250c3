//! Tasks: showing them, and learning how they ended.

use base64::prelude::{BASE64_STANDARD, Engine as _};
use serde::{Deserialize, Serialize};
use utoipa::openapi::{ObjectBuilder, RefOr, Schema, Type};
use utoipa::{IntoParams, PartialSchema, ToSchema};

use super::time::Span;
use crate::daemon::live::Progress;
use crate::daemon::task::{self, Options, StateName, TaskState, Timestamp};

impl PartialSchema for StateName {
    fn schema() -> RefOr<Schema> {
        let names = ObjectBuilder::new().schema_type(Type::String);
        let names = names.enum_values(Some(Self::ALL.map(Self::as_str)));
        names.description(Some("Where a task stands. The last five are final.")).into()
    }
}

impl ToSchema for StateName {
    fn name() -> std::borrow::Cow<'static, str> {
        "State".into()
    }
}

/// A task, without its output and the most of its payload.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Task {
    /// Opaque, safe in a URL, and never reused.
    pub id: String,
    pub pool: String,
    pub state: StateName,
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
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub labels: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unique: Option<String>,
    /// The payload's first 200 characters, while the payload is kept. Bytes that are not UTF-8
    /// show as U+FFFD.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub input: Option<String>,
    /// The callback that is told of the outcome.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub callback: Option<String>,
    /// The name of the token that it was submitted with, unless that was the owner's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub caller: Option<String>,
    /// What its worker last reported, while it runs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub progress: Option<Progress>,
    /// What the last attempt wrote to stderr.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stderr: Option<String>,
    /// Whether the output was longer than `max_output`, and was cut there.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub output_cut: bool,
}

impl From<task::Task> for Task {
    fn from(task: task::Task) -> Self {
        let Options { class, key, callback, caller, labels, unique, .. } = task.options;
        let mut shown = Self {
            id: task.id.0,
            pool: task.pool,
            state: task.state.name(),
            attempts: task.attempts,
            error: task.error,
            accepted_at: task.accepted_at,
            due_at: None,
            started_at: task.started_at,
            ended_at: None,
            class,
            key,
            labels,
            unique,
            input: task.input,
            callback,
            caller,
            progress: None,
            stderr: task.stderr,
            output_cut: false,
        };
        match task.state {
            TaskState::Scheduled(wait) => shown.due_at = Some(wait.due),
            TaskState::Queued { .. } => {}
            TaskState::Running { since, .. } => {
                (shown.attempts, shown.started_at) = (task.attempts + 1, Some(since));
            }
            TaskState::Ended { at, output_cut, .. } => {
                (shown.ended_at, shown.output_cut) = (Some(at), output_cut);
            }
        }
        shown
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct WaitQuery {
    /// Hold the answer up to this long for the task to end, or the pool to empty. A daemon that
    /// is stopping may answer sooner.
    pub wait: Option<Span>,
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
    /// Wait no longer than this in all. A task that has not ended by then is given as it stands.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wait: Option<super::Span>,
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
    pub fn of(task: Task, output: Option<&[u8]>) -> Self {
        let (output, output_base64) = output.map(encode_bytes).unwrap_or_default();
        Self { id: task.id.clone(), task: Some(task), output, output_base64 }
    }

    pub fn unknown(id: task::TaskId) -> Self {
        Self { id: id.0, task: None, output: None, output_base64: None }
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
