//! Many tasks' outcomes in one answer, each read only when the client is ready for it.

use std::collections::VecDeque;

use tokio::time::Instant;

use super::context::Daemon;
use super::lines::{Line, Lines};
use super::reply::{self, Answer, Blocks, Json};
use super::request::{self, Request};
use crate::daemon::budget::Spool;
use crate::daemon::engine::Outcomes;
use crate::daemon::task::{MAX_NAME, Scope, TaskId};
use crate::daemon::wire::{Code, MAX_OUTCOME_IDS, Outcome, OutcomesRequest, Problem};

/// The most ids that are taken from the spool at once.
const PAGE: usize = 400;

/// Wait for many tasks
#[utoipa::path(
    post, path = "/v1/outcomes", tag = "tasks", request_body = OutcomesRequest,
    responses((status = 200, body = Outcome, content_type = "application/x-ndjson", description = "A line for each id, in order.")),
)]
pub async fn outcomes(api: Daemon, mut request: Request) -> Answer {
    request.no_query("its options are fields of the body")?;
    // Parsed, a short id takes several times its text.
    let (text, _permit) = request.other_body(api.spool()).await?.load(8).await?;
    let OutcomesRequest { ids, output, wait } = request::object(&text, r#"{"ids":["…"]}"#)?;
    if ids.len() > MAX_OUTCOME_IDS || ids.iter().any(|id| id.len() > MAX_NAME) {
        let detail =
            format!("ask for at most {MAX_OUTCOME_IDS} ids at a time, of {MAX_NAME} bytes each");
        return Err(Problem::new(Code::TooLarge, detail));
    }
    let deadline = wait.map(|wait| Instant::now() + wait.0);
    let mut spool = api.spool();
    spool.push(Vec::from_iter(ids.into_iter().map(Json))).await?;
    let scope = request.caller.scope();
    Ok(reply::lines(request.client, move |blocks| {
        send(api, spool, scope, output, deadline, blocks)
    }))
}

/// Returns once the ids have run out, or earlier if it cannot go on.
async fn send(
    api: Daemon,
    mut ids: Spool,
    scope: Scope,
    output: bool,
    deadline: Option<Instant>,
    client: Blocks,
) -> Option<()> {
    let (mut lines, mut unread) = (Lines::new(api.engine.budget, usize::MAX), api.spool());
    loop {
        let mut page = VecDeque::new();
        while page.len() < PAGE {
            match lines.next().await {
                Some((_, Ok(Line::Short(id)))) => {
                    page.push_back(TaskId(serde_json::from_slice(&id).ok()?));
                }
                Some(_) => return None,
                None if page.is_empty() => lines.feed(ids.pop().await.ok()??.into()),
                None => break,
            }
        }
        let mut outcomes =
            Outcomes::new(api.engine.tasks.clone(), page, scope.clone(), output, deadline);
        while let Some((ended, permit)) = outcomes.next().await.ok()? {
            let lines = ended.into_iter().map(|(id, ended)| match ended {
                Some((task, bytes)) => Json(Outcome::of(api.show(task), output.then_some(&bytes))),
                None => Json(Outcome::unknown(id)),
            });
            unread.push(Vec::from_iter(lines)).await.ok()?;
            drop(permit);
            reply::pass_on(&mut unread, &client).await?;
        }
    }
}
