//! A task's log, read only as fast as the client takes it.

use super::context::Daemon;
use super::reply::{self, Answer, Blocks, Json};
use super::request::{Name, Request};
use crate::daemon::budget::Spool;
use crate::daemon::engine::LogReader;
use crate::daemon::task::TaskId;
use crate::daemon::wire::{LogLine, LogsQuery};

/// Get or follow what a task has printed
#[utoipa::path(
    get, path = "/v1/tasks/{id}/logs", tag = "tasks", params(("id" = String, Path), LogsQuery),
    responses((status = 200, body = LogLine, content_type = "application/x-ndjson", description = "A line for each piece of text, and then one with the task.")),
)]
pub async fn logs(api: Daemon, Name(id): Name, request: Request) -> Answer {
    let LogsQuery { follow } = request.query()?;
    let reader = api.engine.logs(&TaskId(id), follow == Some(true)).await?;
    Ok(reply::lines(request.client, move |client| send(api, reader, client)))
}

async fn send(api: Daemon, mut reader: LogReader, client: Blocks) -> Option<()> {
    let mut unread = api.spool();
    while let Some(chunks) = reader.next().await {
        pass_on(chunks.into_iter().map(LogLine::Printed).collect(), &mut unread, &client).await?;
    }
    let task = Box::new(api.show(reader.into_task()?));
    pass_on(vec![LogLine::End { task }], &mut unread, &client).await
}

async fn pass_on(lines: Vec<LogLine>, unread: &mut Spool, client: &Blocks) -> Option<()> {
    unread.push(Vec::from_iter(lines.into_iter().map(Json))).await.ok()?;
    reply::pass_on(unread, client).await
}
