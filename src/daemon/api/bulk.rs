//! The routes that act on all of a pool's tasks that match a filter.

use axum::body::HttpBody;
use tokio::time::Instant;

use super::context::Daemon;
use super::reply::{self, Answer};
use super::request::{Name, Request, bad};
use crate::daemon::backend::{Deadline, Round, States};
use crate::daemon::wire::{
    CancelQuery, Cancelled, MAX_OUTCOME_IDS, Problem, Retried, RetryQuery, StateName,
};

/// A filter that is sent as a body, as `curl -d` does, must not pass for one that takes every task.
fn no_filter_in_body(request: &Request) -> Result<(), Problem> {
    match request.body.size_hint().upper() {
        Some(bytes) if bytes <= "{}".len() as u64 => Ok(()),
        _ => Err(bad("this path takes no body; give the filter in the query")),
    }
}

/// Cancel a pool's unfinished tasks, or those that match
#[utoipa::path(
    post, path = "/v1/pools/{pool}/cancel", tag = "tasks", params(("pool" = String, Path), CancelQuery),
    responses((status = 200, body = Cancelled, description = "The cancels are on disk.")),
)]
pub async fn cancel_all(api: Daemon, Name(pool): Name, request: Request) -> Answer {
    no_filter_in_body(&request)?;
    let query: CancelQuery = request.query()?;
    let (filter, wait) = (query.filter(States::UNFINISHED)?, query.wait.map(Into::into));
    let (cancelled, stopping) =
        api.engine.tasks.cancel_all(&pool, filter, wait.unwrap_or_default()).await?;
    reply::json(api.spool(), Cancelled { cancelled, stopping }).await
}

/// Run a pool's failed tasks again, or those that match
#[utoipa::path(
    post, path = "/v1/pools/{pool}/retry", tag = "tasks", params(("pool" = String, Path), RetryQuery),
    responses((status = 200, body = Retried, description = "How many were put back.")),
)]
pub async fn retry_all(api: Daemon, Name(pool): Name, request: Request) -> Answer {
    no_filter_in_body(&request)?;
    let query: RetryQuery = request.query()?;
    let round = Round {
        after: query.after.as_deref(),
        deadline: Deadline(query.wait.map(|wait| Instant::now() + wait.0)),
        most_ids: (query.ids == Some(true)).then_some(MAX_OUTCOME_IDS),
    };
    let filter = query.filter(States::of(&[StateName::Failed]))?;
    let done = api.engine.tasks.retry_all(&pool, filter, round).await?;
    let answer = Retried {
        retried: done.retried,
        remaining: done.remaining,
        skipped: done.skipped,
        next: Some(done.next).filter(|_| done.remaining > 0),
        ids: round.most_ids.map(|_| done.ids.into_iter().map(|id| id.0).collect()),
    };
    reply::json(api.spool(), answer).await
}
