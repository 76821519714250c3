//! What the HTTP API takes and answers, shared by the engine, the server and the CLI.
//!
//! | Request | Takes | Answers |
//! |---|---|---|
//! | `POST /v1/pools/{pool}/tasks` | the payload, [`SubmitQuery`], `Idempotency-Key` | [`Task`]: 202, or 200 once ended |
//! | `POST /v1/pools/{pool}/batch` | a [`BatchLine`] a line | a [`BatchResult`] a line, in order, streamed |
//! | `POST /v1/outcomes` | [`OutcomesRequest`] | an [`Outcome`] a line, in order, streamed |
//! | `GET /v1/tasks` | [`ListQuery`] | [`TaskPage`] |
//! | `GET /v1/tasks/{id}` | [`WaitQuery`] | [`Task`], in whatever state it has reached |
//! | `GET /v1/tasks/{id}/output` | [`WaitQuery`] | the bytes; 409 before the end |
//! | `DELETE /v1/tasks/{id}` | [`WaitQuery`] | [`Task`]: 200 once ended, 202 while it stops |
//! | `POST /v1/tasks/{id}/retry` | | 202 and [`Task`], under the same id; 409 unless it ended without success |
//! | `POST /v1/pools/{pool}/retry` | | [`Retried`] |
//! | `GET /v1/pools/{pool}` | [`WaitQuery`], to wait for it to empty | [`Pool`], empty or not |
//! | `GET /v1/pools/{pool}/history` | | [`History`] |
//! | `GET /v1/status` | | [`Status`] |
//! | `POST /v1/reload` | [`ReloadRequest`], or no body | [`Reload`], or 422 |
//! | `POST /v1/check` | the text of a `pool.toml` | [`Check`], or 422 |
//! | `GET /healthz`, `/metrics`, `/openapi.json`, `/` | | [`Health`], Prometheus text, the spec, the dashboard |
//!
//! Every error is a [`Problem`]. A dashboard link that signs in is `http://LISTEN/#token=TOKEN`.

mod pool;
mod problem;
mod status;
mod task;
mod time;

pub use pool::*;
pub use problem::*;
pub use status::*;
pub use task::*;
pub use time::*;

/// The longest `key`, `class`, `callback`, idempotency key, content type or `traceparent`, in bytes.
pub const MAX_NAME: usize = 256;
/// The most ids in one [`OutcomesRequest`].
pub const MAX_OUTCOME_IDS: usize = 10_000;
/// The most tasks in one [`TaskPage`].
pub const MAX_PAGE: u32 = 1000;
/// The tasks in a [`TaskPage`] whose query gives no `limit`.
pub const DEFAULT_PAGE: u32 = 100;
