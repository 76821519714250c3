//! Reads a task as format 1 stored it in JSON: in NATS, and in a journal's undelivered outcomes.

use serde::Deserialize;

use crate::daemon::task::{Ending, Options, StateName, Task, TaskId, TaskState, Timestamp, Wait};

#[derive(Deserialize)]
struct Outer {
    task: Inner,
    queued_at: Option<Timestamp>,
    #[serde(default)]
    crashes: u32,
    #[serde(default)]
    cancelling: bool,
    content_type: Option<String>,
    traceparent: Option<String>,
}

#[derive(Deserialize)]
struct Inner {
    id: TaskId,
    pool: String,
    state: StateName,
    /// A running attempt is among them.
    attempts: u32,
    error: Option<String>,
    stderr: Option<String>,
    accepted_at: Timestamp,
    due_at: Option<Timestamp>,
    started_at: Option<Timestamp>,
    ended_at: Option<Timestamp>,
    #[serde(default)]
    output_cut: bool,
    #[serde(flatten)]
    options: Options,
}

pub fn task(json: &[u8]) -> Option<Task> {
    let Outer { task, queued_at, crashes, cancelling, content_type, traceparent } =
        serde_json::from_slice(json).ok()?;
    let Inner { id, pool, error, stderr, accepted_at, started_at, output_cut, .. } = task;
    let since = queued_at.unwrap_or(accepted_at);
    let ended = |how| Some(TaskState::Ended { how, at: task.ended_at?, output_cut });
    let state = match task.state {
        StateName::Scheduled => TaskState::Scheduled(Wait { since, due: task.due_at? }),
        StateName::Queued => TaskState::Queued { since },
        StateName::Running => TaskState::Running { since: started_at?, queued_since: started_at? },
        StateName::Succeeded => ended(Ending::Succeeded)?,
        StateName::Failed => ended(Ending::Failed)?,
        StateName::Cancelled => ended(Ending::Cancelled)?,
        StateName::Dropped => ended(Ending::Dropped)?,
        StateName::Expired => ended(Ending::Expired)?,
    };
    let attempts = task.attempts.saturating_sub(u32::from(task.state == StateName::Running));
    let options = Options { content_type, traceparent, ..task.options };
    #[rustfmt::skip]
    let task = Task {
        id, pool, options, accepted_at, state, attempts, started_at, error, stderr, crashes, cancelling,
        output_end: None,
        keep_payload: false, input: None,
    };
    Some(task)
}
