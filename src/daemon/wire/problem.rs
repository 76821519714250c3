//! Errors, as RFC 9457 problems.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::daemon::task::TaskError;

/// Why a request, or one line of a batch, was refused.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Code {
    /// 400: a query, header or body that cannot be read.
    BadRequest,
    /// 401: the token is missing or wrong.
    Unauthorized,
    /// 403: the token does not allow it, or the request came from another site's page.
    Forbidden,
    /// 404: no such route.
    NotFound,
    /// 404.
    UnknownPool,
    /// 404: never accepted, or no longer retained.
    UnknownTask,
    /// 405.
    MethodNotAllowed,
    /// 408: the client stopped sending.
    SlowClient,
    /// 409: the task's state does not allow it.
    WrongState,
    /// 413: past a stated limit of size.
    TooLarge,
    /// 422: an unknown class or callback, or a payload that the handler cannot take.
    InvalidTask,
    /// 422: the idempotency key came before with another payload.
    IdempotencyMismatch,
    /// 422: the file was refused, and the previous settings still apply.
    InvalidConfig,
    /// 429: no room in the pool.
    Full,
    /// Only for a line of a batch: no room for its key. Other keys' lines go on.
    KeyFull,
    /// 500.
    Internal,
    /// 503: too many connections.
    Overloaded,
    /// 503: the daemon is stopping.
    Stopping,
    /// 503: the journal or the shared backlog cannot be reached or written.
    Unavailable,
}

impl Code {
    /// The HTTP status that goes with it.
    pub fn status(self) -> u16 {
        match self {
            Self::BadRequest => 400,
            Self::Unauthorized => 401,
            Self::Forbidden => 403,
            Self::NotFound | Self::UnknownPool | Self::UnknownTask => 404,
            Self::MethodNotAllowed => 405,
            Self::SlowClient => 408,
            Self::WrongState => 409,
            Self::TooLarge => 413,
            Self::InvalidTask | Self::IdempotencyMismatch | Self::InvalidConfig => 422,
            Self::Full | Self::KeyFull => 429,
            Self::Internal => 500,
            Self::Overloaded | Self::Stopping | Self::Unavailable => 503,
        }
    }

    /// Whether the same request may succeed a little later.
    pub fn is_transient(self) -> bool {
        matches!(self.status(), 429 | 503)
    }
}

/// An error, sent as `application/problem+json`. A 429 or 503 comes with `Retry-After`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema, thiserror::Error)]
#[error("{detail}")]
pub struct Problem {
    /// The status's name.
    pub title: String,
    pub status: u16,
    /// The cause, for programs.
    pub code: Code,
    /// The cause, for people.
    pub detail: String,
}

impl Problem {
    pub fn new(code: Code, detail: impl Into<String>) -> Self {
        let status = code.status();
        let title = hyper::StatusCode::from_u16(status).ok().and_then(|s| s.canonical_reason());
        Self { title: title.unwrap_or_default().into(), status, code, detail: detail.into() }
    }
}

impl From<TaskError> for Problem {
    fn from(error: TaskError) -> Self {
        let code = match error {
            TaskError::UnknownPool(_) | TaskError::RemovedPool(_) => Code::UnknownPool,
            TaskError::UnknownTask(_) => Code::UnknownTask,
            TaskError::WrongState(_) => Code::WrongState,
            TaskError::TooLarge(_) => Code::TooLarge,
            TaskError::Invalid(_) => Code::InvalidTask,
            TaskError::IdempotencyMismatch => Code::IdempotencyMismatch,
            TaskError::BadCursor => Code::BadRequest,
            TaskError::Full(_) | TaskError::KeyFull(_) => Code::Full,
            TaskError::Stopping => Code::Stopping,
            TaskError::Unavailable(_) => Code::Unavailable,
            TaskError::Unreadable(_) => Code::Internal,
        };
        Self::new(code, error.to_string())
    }
}
