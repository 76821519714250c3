//! What the HTTP API and callbacks say. These types convert from the task model, and are never
//! stored. Every error is a [`Problem`].

mod access;
mod callback;
mod logs;
mod pool;
mod problem;
mod search;
mod status;
mod submit;
mod task;
mod time;

pub use access::*;
pub use callback::*;
pub use logs::*;
pub use pool::*;
pub use problem::*;
pub use search::*;
pub use status::*;
pub use submit::*;
pub use task::*;
pub use time::*;

pub use super::task::{StateName, Timestamp};

/// The most ids in one [`OutcomesRequest`].
pub const MAX_OUTCOME_IDS: usize = 10_000;
/// The most tasks in one [`TaskPage`].
pub const MAX_PAGE: u32 = 1000;

/// How many a page holds, given the `limit` of its query.
pub fn page_limit(limit: Option<u32>) -> Result<usize, Problem> {
    match limit.unwrap_or(100) {
        limit @ 1..=MAX_PAGE => Ok(limit as usize),
        limit => Err(Problem::new(
            Code::BadRequest,
            format!("limit is {limit}, expected 1 to {MAX_PAGE}"),
        )),
    }
}
