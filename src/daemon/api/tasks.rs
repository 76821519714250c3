//! The routes about single tasks and their outcomes.

use futures_util::StreamExt;
use hyper::StatusCode;
use hyper::header::{HeaderValue, X_CONTENT_TYPE_OPTIONS};

use super::context::Daemon;
use super::headers;
use super::reply::{self, Answer, Response};
use super::request::{self, MAX_BODY, Name, Request};
use crate::daemon::backend::{Filter, Page};
use crate::daemon::task::TaskId;
use crate::daemon::wire::{
    BatchLine, Code, DEFAULT_PAGE, ListQuery, MAX_OUTCOME_IDS, MAX_PAGE, Outcome, OutcomesRequest,
    Problem, Retried, SubmitQuery, Task, TaskPage, WaitQuery,
};

/// Any bytes.
#[derive(utoipa::ToSchema)]
#[schema(value_type = String, format = Binary)]
struct Octets(#[expect(dead_code, reason = "only its schema is used")] Vec<u8>);

/// 200 for a task that has ended, else 202.
fn progress(task: Task) -> Response {
    reply::json(if task.state.is_final() { StatusCode::OK } else { StatusCode::ACCEPTED }, &task)
}

/// Submit a task
#[utoipa::path(
    post, path = "/v1/pools/{pool}/tasks", tag = "tasks",
    params(
        ("pool" = String, Path),
        SubmitQuery,
        ("Idempotency-Key" = Option<String>, Header, nullable = false, description = "The same key and payload give the same task."),
    ),
    request_body(content = Option<Octets>, content_type = "application/octet-stream", description = "The payload, of any type."),
    responses(
        (status = 200, body = Task, description = "The task has ended."),
        (status = 202, body = Task, description = "The task is on disk."),
    ),
)]
pub async fn submit(api: Daemon, Name(pool): Name, request: Request) -> Answer {
    let limit = api.engine.intake.max_payload(&pool)?;
    let query: SubmitQuery = request.query()?;
    let wait = query.wait.map(Into::into);
    let options = BatchLine {
        idempotency_key: headers::idempotency_key(&request.head.headers)?,
        content_type: headers::first(&request.head.headers, "content-type")?,
        traceparent: headers::first(&request.head.headers, "traceparent")?,
        ..query.into()
    };
    let task = options.into_task(request.bytes(limit, "the pool's max_payload").await?);
    Ok(progress(api.engine.intake.submit(&pool, task, wait).await?.into()))
}

/// Show a task, or wait for it
#[utoipa::path(
    get, path = "/v1/tasks/{id}", tag = "tasks", params(("id" = String, Path), WaitQuery),
    responses((status = 200, body = Task, description = "The task, ended or not.")),
)]
pub async fn show(api: Daemon, Name(id): Name, request: Request) -> Answer {
    let query: WaitQuery = request.query()?;
    let task = api.engine.tasks.show(&TaskId(id), query.wait.map(Into::into)).await?;
    Ok(reply::ok(&Task::from(task)))
}

/// Get a task's output
#[utoipa::path(
    get, path = "/v1/tasks/{id}/output", tag = "tasks", params(("id" = String, Path), WaitQuery),
    responses((status = 200, body = Octets, content_type = "application/octet-stream", description = "The output, byte for byte.")),
)]
pub async fn output(api: Daemon, Name(id): Name, request: Request) -> Answer {
    let query: WaitQuery = request.query()?;
    let output = api.engine.tasks.output(&TaskId(id), query.wait.map(Into::into)).await?;
    let mut response = reply::of_type("application/octet-stream", output);
    response.headers_mut().insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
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
    Ok(progress(api.engine.tasks.cancel(&TaskId(id), query.wait.map(Into::into)).await?.into()))
}

/// Run again a task that ended without success
#[utoipa::path(
    post, path = "/v1/tasks/{id}/retry", tag = "tasks", params(("id" = String, Path)),
    responses((status = 202, body = Task, description = "The task is back in its pool, under the same id.")),
)]
pub async fn retry(api: Daemon, Name(id): Name, request: Request) -> Answer {
    request.no_query("it has no options")?;
    Ok(progress(api.engine.tasks.retry(&TaskId(id)).await?.into()))
}

/// Run a pool's failed tasks again
#[utoipa::path(
    post, path = "/v1/pools/{pool}/retry", tag = "tasks", params(("pool" = String, Path)),
    responses((status = 200, body = Retried, description = "How many were put back.")),
)]
pub async fn retry_failed(api: Daemon, Name(pool): Name, request: Request) -> Answer {
    request.no_query("it retries every failed task of the pool")?;
    let done = api.engine.tasks.retry_failed(&pool).await?;
    Ok(reply::ok(&Retried { retried: done.retried, remaining: done.remaining }))
}

/// List tasks
#[utoipa::path(
    get, path = "/v1/tasks", tag = "tasks", params(ListQuery),
    responses((status = 200, body = TaskPage, description = "Unfinished tasks, then finished ones, each newest first.")),
)]
pub async fn list(api: Daemon, request: Request) -> Answer {
    let ListQuery { pool, state, limit, after } = request.query()?;
    let limit = limit.unwrap_or(DEFAULT_PAGE);
    if !(1..=MAX_PAGE).contains(&limit) {
        return Err(request::bad(format!("limit is {limit}, expected 1 to {MAX_PAGE}")));
    }
    let Page { tasks, next } =
        api.engine.tasks.list(&Filter { pool, state }, after.as_deref(), limit as usize).await?;
    Ok(reply::ok(&TaskPage { tasks: tasks.into_iter().map(Task::from).collect(), next }))
}

/// Wait for many tasks
#[utoipa::path(
    post, path = "/v1/outcomes", tag = "tasks", request_body = OutcomesRequest,
    responses((status = 200, body = Outcome, content_type = "application/x-ndjson", description = "A line for each id, in order.")),
)]
pub async fn outcomes(api: Daemon, request: Request) -> Answer {
    request.no_query("its options are fields of the body")?;
    let client = request.client.clone();
    let body = request.bytes(MAX_BODY, "the limit").await?;
    let asked: OutcomesRequest = request::object(&body, r#"{"ids":["…"]}"#)?;
    if asked.ids.len() > MAX_OUTCOME_IDS {
        let detail = format!("ask for at most {MAX_OUTCOME_IDS} ids at a time");
        return Err(Problem::new(Code::TooLarge, detail));
    }
    let ended =
        api.engine.tasks.outcomes(asked.ids.into_iter().map(TaskId).collect(), asked.output);
    let outcomes = ended.map(move |(id, ended)| match ended {
        Some((task, output)) => Outcome::of(task, asked.output.then_some(&output)),
        None => Outcome::unknown(id),
    });
    Ok(reply::lines(client, outcomes))
}
