//! The route that copies the journal.

use axum::body::Body;
use hyper::header::CONTENT_LENGTH;

use super::context::Daemon;
use super::reply::{self, Answer};
use super::request::Request;
use super::tasks::Octets;

/// Get a copy of the journal
#[utoipa::path(
    get, path = "/v1/backup", tag = "operate",
    responses((status = 200, body = Octets, content_type = "application/vnd.sqlite3", description = "A `journal.db` with every task that was acknowledged before the request. It is whole only if it has its `Content-Length`.")),
)]
pub async fn backup(api: Daemon, request: Request) -> Answer {
    request.no_query("it has no options")?;
    let backup = api.engine.tasks.backup().await?;
    let mut response = reply::of_type("application/vnd.sqlite3", Body::from_stream(backup.blocks));
    response.headers_mut().insert(CONTENT_LENGTH, backup.bytes.into());
    Ok(response)
}
