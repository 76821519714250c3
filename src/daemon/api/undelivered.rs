//! The routes about outcomes whose delivery to a callback was given up.

use super::context::Daemon;
use super::reply::{self, Answer};
use super::request::{Name, Request};
use crate::daemon::wire::{PageQuery, Retried, UndeliveredPage, page_limit};

/// List the outcomes whose delivery was given up
#[utoipa::path(
    get, path = "/v1/pools/{pool}/undelivered", tag = "callbacks", params(("pool" = String, Path), PageQuery),
    responses((status = 200, body = UndeliveredPage, description = "Oldest first.")),
)]
pub async fn list_undelivered(api: Daemon, Name(pool): Name, request: Request) -> Answer {
    let PageQuery { limit, after } = request.query()?;
    let (page, next) =
        api.engine.given_up.list(&pool, after.as_deref(), page_limit(limit)?).await?;
    let undelivered = page.into_iter().map(Into::into).collect();
    reply::json(api.spool(), UndeliveredPage { undelivered, next }).await
}

/// Send those outcomes again
#[utoipa::path(
    post, path = "/v1/pools/{pool}/undelivered/retry", tag = "callbacks", params(("pool" = String, Path)),
    responses((status = 200, body = Retried, description = "How many wait for their callback again.")),
)]
pub async fn resend_undelivered(api: Daemon, Name(pool): Name, request: Request) -> Answer {
    request.no_query("it sends every one of the pool again")?;
    let retried = api.engine.given_up.resend(&pool).await?;
    reply::json(api.spool(), Retried { retried, ..Retried::default() }).await
}
