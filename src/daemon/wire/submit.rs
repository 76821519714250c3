//! Submitting tasks, singly and in batches.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::problem::{Code, Problem};
use super::time::Span;
use crate::daemon::backend::NewTask;
use crate::daemon::budget::Payload;
use crate::daemon::task::{Options, TaskId, fit_tracestate};

/// The options of a submit.
#[derive(Debug, Clone, Default, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct SubmitQuery {
    /// One of the pool's `classes`.
    pub class: Option<String>,
    /// Tasks with one key obey `per_key`.
    pub key: Option<String>,
    /// Merges with a waiting task of this name, and never runs beside one.
    #[param(min_length = 1)]
    pub unique: Option<String>,
    /// Start no sooner than this from now.
    pub delay: Option<Span>,
    /// Hold the answer up to this long in all, for room in the pool and for the task to end.
    pub wait: Option<Span>,
    /// One of the pool's `callbacks`.
    pub callback: Option<String>,
    /// The longest that an attempt may take, in place of the pool's.
    pub timeout: Option<Span>,
    /// The attempts that may follow one that failed, in place of the pool's.
    #[param(maximum = 1_000_000)]
    pub retries: Option<u32>,
    /// The longest wait for room, in place of the pool's. `0s` never waits.
    pub submit_timeout: Option<Span>,
    /// The key `label`, which may be repeated, and so is read and written apart.
    #[serde(skip)]
    pub labels: Vec<String>,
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
    pub unique: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub delay: Option<Span>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub callback: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout: Option<Span>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retries: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub submit_timeout: Option<Span>,
    /// Texts to find the task by.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schema(max_items = 8)]
    pub labels: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub idempotency_key: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub content_type: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub traceparent: Option<String>,
    /// Kept only beside a `traceparent`, and cut to 512 bytes by whole entries.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tracestate: Option<String>,
}

impl From<SubmitQuery> for BatchLine {
    fn from(query: SubmitQuery) -> Self {
        let SubmitQuery {
            class,
            key,
            unique,
            delay,
            wait: _,
            callback,
            timeout,
            retries,
            submit_timeout,
            labels,
        } = query;
        Self {
            class,
            key,
            unique,
            delay,
            callback,
            timeout,
            retries,
            submit_timeout,
            labels,
            ..Self::default()
        }
    }
}

impl BatchLine {
    /// The task with these options and the given payload.
    pub fn into_task(self, payload: Payload) -> NewTask {
        let Self { class, key, callback, content_type, traceparent, retries, .. } = self;
        let timeout = self.timeout.map(Into::into);
        let tracestate =
            traceparent.as_ref().and(self.tracestate.as_deref()).and_then(fit_tracestate);
        let (mut labels, mut seen) = (self.labels, BTreeSet::new());
        if labels.len() > 1 {
            labels.retain(|label| seen.insert(label.clone()));
        }
        NewTask {
            payload,
            options: Options {
                class,
                key,
                callback,
                content_type,
                traceparent,
                tracestate,
                timeout,
                retries,
                labels,
                unique: self.unique,
                caller: None,
            },
            delay: self.delay.map(Into::into).unwrap_or_default(),
            submit_timeout: self.submit_timeout.map(Into::into),
            is_follow_up: false,
            idempotency_key: self.idempotency_key,
        }
    }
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
    pub fn new(line: u64, result: Result<TaskId, Problem>) -> Self {
        match result {
            Ok(id) => Self { line, id: Some(id.0), error: None, code: None },
            Err(Problem { detail, code, .. }) => {
                Self { line, id: None, error: Some(detail), code: Some(code) }
            }
        }
    }
}
