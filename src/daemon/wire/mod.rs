//! What the HTTP API and callbacks say. These types convert from the task model, and are never
//! stored. Every error is a [`Problem`].

mod pool;
mod problem;
mod status;
mod submit;
mod task;
mod time;

pub use pool::*;
pub use problem::*;
pub use status::*;
pub use submit::*;
pub use task::*;
pub use time::*;

pub use super::task::{StateName, Timestamp};

/// The most ids in one [`OutcomesRequest`].
pub const MAX_OUTCOME_IDS: usize = 10_000;
/// The most tasks in one [`TaskPage`].
pub const MAX_PAGE: u32 = 1000;
/// The tasks in a [`TaskPage`] whose query gives no `limit`.
pub const DEFAULT_PAGE: u32 = 100;
