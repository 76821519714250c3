//! The routes about single tasks.

use hyper::StatusCode;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use tokio::time::Instant;

use super::context::{ApiContext, Daemon};
use super::headers;
use super::reply::{self, Answer};
use super::request::{Name, Request, bad};
use crate::daemon::backend::{Filter, Page, States};
use crate::daemon::budget::Payload;
use crate::daemon::task::{self, TaskId, Timestamp};
use crate::daemon::wire::{
    BatchLine, Count, ListQuery, Problem, SubmitQuery, Task, TaskPage, WaitQuery, page_limit,
};

/// Any bytes.
#[derive(utoipa::ToSchema)]
#[schema(value_type = String, format = Binary)]
pub struct Octets(#[expect(dead_code, reason = "only its schema is used")] Vec<u8>);

/// 200 for a task that has ended, else 202.
async fn progress(api: &ApiContext, task: task::Task) -> Answer {
    let status = if task.has_ended() { StatusCode::OK } else { StatusCode::ACCEPTED };
    let mut response = reply::json(api.spool(), api.show(task)).await?;
    *response.status_mut() = status;
    Ok(response)
}

/// Takes each `label` out of the query, whose parser allows a key only once.
fn take_labels(request: &mut Request) -> Result<Vec<String>, Problem> {
    if !request.head.uri.query().is_some_and(|query| query.contains("label")) {
        return Ok(Vec::new());
    }
    let pairs: Vec<(String, String)> = request.query()?;
    let (labels, rest): (Vec<_>, Vec<_>) = pairs.into_iter().partition(|(key, _)| key == "label");
    let rest = serde_urlencoded::to_string(rest).expect("they are pairs of texts");
    let uri = format!("{}?{rest}", request.head.uri.path()).parse();
    request.head.uri = uri.map_err(|_| bad("the query is too long"))?;
    Ok(labels.into_iter().map(|(_, label)| label).collect())
}

/// Submit a task
#[utoipa::path(
    post, path = "/v1/pools/{pool}/tasks", tag = "tasks",
    params(
        ("pool" = String, Path),
        SubmitQuery,
        ("label" = Option<Vec<String>>, Query, nullable = false, max_items = 8, description = "Text to find the task by. It may be repeated."),
        ("Idempotency-Key" = Option<String>, Header, nullable = false, description = "The same key, bare or in quotes, and the same payload give the same task."),
        ("Hotpool-Parent" = Option<String>, Header, nullable = false, description = "`$HOTPOOL_PARENT`, from a running task. Its follow-ups pass a full queue."),
    ),
    request_body(content = Option<Octets>, content_type = "application/octet-stream", description = "The payload, of any type."),
    responses(
        (status = 200, body = Task, description = "The task has ended."),
        (status = 202, body = Task, description = "The task is on disk."),
    ),
)]
pub async fn submit(api: Daemon, Name(pool): Name, mut request: Request) -> Answer {
    let limit = api.engine.intake.max_payload(&pool)?;
    let labels = take_labels(&mut request)?;
    let query = SubmitQuery { labels, ..request.query()? };
    let deadline = query.wait.map(|wait| Instant::now() + wait.0);
    let options = BatchLine {
        idempotency_key: headers::idempotency_key(&request.head.headers)?,
        content_type: headers::first(&request.head.headers, &CONTENT_TYPE)?,
        traceparent: headers::first(&request.head.headers, &headers::TRACEPARENT)?,
        tracestate: headers::tracestate(&request.head.headers),
        ..query.into()
    };
    let body = request.body(api.spool(), limit, "the pool's max_payload").await?;
    let (caller, parent) = (request.caller.mark(), headers::parent(&request.head.headers));
    drop(request);
    let mut task = options.into_task(Payload::of_body(body).await?);
    task.options.caller = caller;
    task.is_follow_up = api.engine.intake.is_follow_up(&pool, parent.as_deref());
    progress(&api, api.engine.intake.submit(&pool, task, deadline).await?).await
}

/// Show a task, or wait for it
#[utoipa::path(
    get, path = "/v1/tasks/{id}", tag = "tasks", params(("id" = String, Path), WaitQuery),
    responses((status = 200, body = Task, description = "The task, ended or not.")),
)]
pub async fn show(api: Daemon, Name(id): Name, request: Request) -> Answer {
    let query: WaitQuery = request.query()?;
    let task = api.engine.tasks.show(&TaskId(id), query.wait.map(Into::into)).await?;
    reply::json(api.spool(), api.show(task)).await
}

/// Get a task's output
#[utoipa::path(
    get, path = "/v1/tasks/{id}/output", tag = "tasks", params(("id" = String, Path), WaitQuery),
    responses((status = 200, body = Octets, content_type = "application/octet-stream", description = "The output, byte for byte.", headers(
        ("Hotpool-State" = String, description = "How the task ended."),
        ("Hotpool-Output-Cut" = bool, description = "Whether the output was cut at `max_output`."),
    ))),
)]
pub async fn output(api: Daemon, Name(id): Name, request: Request) -> Answer {
    let query: WaitQuery = request.query()?;
    let (task, output, _permit) =
        api.engine.tasks.output(&TaskId(id), query.wait.map(Into::into)).await?;
    let mut response = reply::spooled(api.spool(), "application/octet-stream", output).await?;
    let Task { state, output_cut, .. } = task.into();
    let mut set =
        |name, value| response.headers_mut().insert(name, HeaderValue::from_static(value));
    set("x-content-type-options", "nosniff");
    set("hotpool-state", state.as_str());
    set("hotpool-output-cut", if output_cut { "true" } else { "false" });
    Ok(response)
}

/// Get a task's payload
#[utoipa::path(
    get, path = "/v1/tasks/{id}/payload", tag = "tasks", params(("id" = String, Path)),
    responses((status = 200, body = Octets, content_type = "application/octet-stream", description = "The payload, byte for byte.")),
)]
pub async fn payload(api: Daemon, Name(id): Name, request: Request) -> Answer {
    request.no_query("it has no options")?;
    let (payload, _permit) = api.engine.tasks.payload(&TaskId(id)).await?;
    let mut response = reply::spooled(api.spool(), "application/octet-stream", payload).await?;
    response.headers_mut().insert("x-content-type-options", HeaderValue::from_static("nosniff"));
    Ok(response)
}

/// Cancel a task
#[utoipa::path(
    delete, path = "/v1/tasks/{id}", tag = "tasks", params(("id" = String, Path), WaitQuery),
    responses(
        (status = 200, body = Task, description = "The task has ended, by this request or before it."),
        (status = 202, body = Task, description = "The task is being stopped."),
    ),
)]
pub async fn cancel(api: Daemon, Name(id): Name, request: Request) -> Answer {
    let query: WaitQuery = request.query()?;
    progress(&api, api.engine.tasks.cancel(&TaskId(id), query.wait.map(Into::into)).await?).await
}

/// Run again a task that ended without success
#[utoipa::path(
    post, path = "/v1/tasks/{id}/retry", tag = "tasks", params(("id" = String, Path)),
    responses((status = 202, body = Task, description = "The task is back in its pool, under the same id.")),
)]
pub async fn retry(api: Daemon, Name(id): Name, request: Request) -> Answer {
    request.no_query("it has no options")?;
    progress(&api, api.engine.tasks.retry(&TaskId(id)).await?).await
}

/// List tasks
#[utoipa::path(
    get, path = "/v1/tasks", tag = "tasks", params(ListQuery),
    responses((status = 200, body = TaskPage, description = "Unfinished tasks, then finished ones, each newest first.")),
)]
pub async fn list(api: Daemon, request: Request) -> Answer {
    let (query, engine): (ListQuery, _) = (request.query()?, &api.engine);
    query.pool.iter().try_for_each(|pool| request.caller.require_pool(pool))?;
    let (pool, scope, limit) =
        (query.pool.clone(), request.caller.scope(), page_limit(query.limit)?);
    let filter = Filter { pool, scope, ..query.filter(States::default())? };
    let counted_at = (query.count == Some(true)).then(Timestamp::now);
    let counted_since = counted_at.and(filter.since);
    let count = match counted_at {
        Some(_) => Some(Count::new(engine.tasks.count(&filter).await?, filter.states)),
        None => None,
    };
    let (Page { tasks, next, is_partial: partial }, _permit) =
        engine.tasks.list(&filter, query.after.as_deref(), limit).await?;
    let mut tasks = Vec::from_iter(tasks.into_iter().map(|task| api.show(task)));
    for stderr in tasks.iter_mut().flat_map(|task| &mut task.stderr) {
        let over = stderr.len().saturating_sub(query.max_stderr.unwrap_or(usize::MAX));
        stderr.drain(..stderr.ceil_char_boundary(over));
    }
    reply::json(api.spool(), TaskPage { tasks, next, partial, count, counted_at, counted_since })
        .await
}
