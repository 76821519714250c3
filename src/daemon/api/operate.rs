//! The routes for whoever operates the daemon: status, reloads, metrics and health.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::config::ConfigError;
use crate::reload::{Report, Trigger};
use bytes::Bytes;
use prometheus_client::encoding::prometheus_text;

use super::context::{ApiContext, Daemon};
use super::headers;
use super::narrow;
use super::reply::{self, Answer};
use super::request::{self, Name, Request, bad};
use crate::daemon::backend::{TotalChange, TotalKey};
use crate::daemon::budget::{BLOCK, Charge, Priority};
use crate::daemon::wire::{
    Change, Check, Code, ConfigStatus, Health, History, HistoryQuery, Orphaned, Pool, Problem,
    Reload, ReloadRequest, Room, RoomQuery, Status, Timestamp, TotalQuery, TotalSet, TotalState,
    WaitQuery, encode_bytes,
};

/// Show a pool, or wait for it to empty
#[utoipa::path(
    get, path = "/v1/pools/{pool}", tag = "operate", params(("pool" = String, Path), WaitQuery),
    responses((status = 200, body = Pool, description = "The pool, empty or not.")),
)]
pub async fn pool(api: Daemon, Name(name): Name, request: Request) -> Answer {
    let query: WaitQuery = request.query()?;
    let before = api.engine.pool(&name)?;
    if let Some(wait) = query.wait {
        api.engine.tasks.drained(&name, wait.into()).await?;
    }
    // A removed pool is forgotten as it empties.
    reply::json(api.spool(), api.monitor.describe(&api.engine.pool(&name).unwrap_or(before))).await
}

/// Show how much a pool can take
#[utoipa::path(
    get, path = "/v1/pools/{pool}/room", tag = "tasks", params(("pool" = String, Path), RoomQuery),
    responses((status = 200, body = Room, description = "What a submitter needs to pace itself.")),
)]
pub async fn room(api: Daemon, Name(name): Name, request: Request) -> Answer {
    let view = api.engine.pool(&name)?;
    let (RoomQuery { key }, mut pool) = (request.query()?, api.monitor.describe(&view));
    let config = view.pool.config();
    if api.engine.intake.is_follow_up(&name, headers::parent(&request.head.headers).as_deref()) {
        pool.queue += config.max_scheduled.saturating_sub(pool.scheduled);
    } else if config.is_fair_to_keys() {
        let own = key.map(|key| view.pool.key_stats(key));
        // Other keys may fill the queue with tasks that cannot start, and they keep no task out.
        let comes_first = match &own {
            Some(own) => own.queued == 0,
            None => config.rate.is_none() && pool.hold.is_none() && pool.running < pool.limit,
        };
        let free = pool.queue.saturating_sub(pool.queued).max(comes_first.into());
        let own_free = own.and_then(|own| Some(own.queue?.saturating_sub(own.queued)));
        pool.queue = pool.queued + free.min(own_free.unwrap_or(free));
    }
    reply::json(api.spool(), Room::of(pool, api.reloader.settings().service.retain_size)).await
}

/// Make this machine's value of a total hold on all machines
#[utoipa::path(
    post, path = "/v1/pools/{pool}/totals", tag = "operate", params(("pool" = String, Path), TotalQuery),
    responses((status = 200, body = TotalSet, description = "Whether the value is in force.")),
)]
pub async fn set_total(api: Daemon, Name(name): Name, request: Request) -> Answer {
    // It puts the file's value in force, as a reload does.
    request.caller.require_all_pools()?;
    let TotalQuery { key } = request.query()?;
    let total = match key.as_str() {
        "total_workers" => TotalKey::Workers,
        "total_rate" => TotalKey::Rate,
        _ => return Err(bad(format!("key is {key:?}, expected total_workers or total_rate"))),
    };
    api.engine.pool(&name)?;
    if let Some(error) = &api.reloader.status().error {
        let why = format!("{key} was not changed, since the file is refused: {error}");
        return Err(Problem::new(Code::InvalidConfig, why));
    }
    let (state, summary) = match api.engine.set_total(&name, total).await {
        Some(TotalChange::InForce(summary)) => (TotalState::InForce, summary),
        Some(TotalChange::Unconfirmed(summary)) => (TotalState::Unconfirmed, summary),
        Some(TotalChange::Overruled(summary)) => (TotalState::Overruled, summary),
        None => (
            TotalState::NotShared,
            format!("{name}: it is not shared here, so any other machines keep their {key}"),
        ),
    };
    reply::json(api.vital_spool(), TotalSet { state, summary }).await
}

/// Get a pool's last five minutes
#[utoipa::path(
    get, path = "/v1/pools/{pool}/history", tag = "operate", params(("pool" = String, Path), HistoryQuery),
    responses((status = 200, body = History, description = "A point a second.")),
)]
pub async fn history(api: Daemon, Name(name): Name, request: Request) -> Answer {
    let HistoryQuery { last } = request.query()?;
    api.engine.pool(&name)?;
    let mut history = api.monitor.history(&name);
    history.points.drain(..history.points.len().saturating_sub(last.unwrap_or(usize::MAX)));
    reply::json(api.vital_spool(), history).await
}

/// Show every pool, and the state of the file
#[utoipa::path(
    get, path = "/v1/status", tag = "operate",
    responses((status = 200, body = Status, description = "The daemon as it is now.")),
)]
pub async fn status(api: Daemon, Request { caller, .. }: Request) -> Answer {
    let file = api.reloader.status();
    let reloads = file.history.iter().map(|r| record(r.at.into(), r.trigger, &r.result));
    let pools = api.engine.pools().into_iter().map(|view| api.monitor.describe(&view));
    let service = &api.reloader.settings().service;
    let (backlog_bytes, backlog_size) = api.engine.backlog();
    let token_file = service.token_path();
    let base64 = |path: &Path| encode_bytes(path.as_os_str().as_bytes()).1;
    let mut status = Status {
        version: env!("CARGO_PKG_VERSION").into(),
        pid: std::process::id(),
        started_at: api.started_at,
        stopping: api.engine.is_stopping(),
        listen: api.listen.map(|address| address.to_string()),
        tls: api.listen.is_some() && service.tls.is_some(),
        token_file: api.listen.map(|_| token_file.display().to_string()),
        retain_size: service.retain_size,
        backlog_bytes,
        backlog_size,
        log_lines_dropped: crate::daemon::stderr::dropped(),
        journal_error: api.engine.journal_error(),
        journal_loss: api.engine.journal_loss(),
        hidden_backlogs: api.engine.hidden_backlogs(),
        config: ConfigStatus {
            path: file.path.display().to_string(),
            path_base64: base64(&file.path),
            hash: file.hash.clone(),
            error: file.error.as_ref().map(ToString::to_string),
            reloads: reloads.collect(),
            pending: sentences(&file.pending),
            warnings: sentences(&file.warnings),
        },
        pools: pools.map(|pool| (pool.name.clone(), pool)).collect(),
        orphaned: api.engine.orphaned().map(|(pool, tasks)| Orphaned { pool, tasks }).collect(),
    };
    if caller.pools.is_some() {
        narrow::status(&mut status, &file, &caller.scope());
    }
    reply::json(api.vital_spool(), status).await
}

/// Read the file now, and wait for the swap
#[utoipa::path(
    post, path = "/v1/reload", tag = "operate", request_body = Option<ReloadRequest>,
    responses((status = 200, body = Reload, description = "What changed.")),
)]
pub async fn reload(api: Daemon, mut request: Request) -> Answer {
    const EXAMPLE: &str = r#"{"restart":["POOL"]}"#;
    request.no_query("`restart` is a field of the body")?;
    let (body, _charge) = vital_body(&api, &mut request).await?;
    let asked: ReloadRequest = match request::trimmed(&body) {
        b"" | b"null" => ReloadRequest::default(),
        body => request::object(body, EXAMPLE)?,
    };
    let report = api.reloader.reload(asked.restart).await.map_err(|error| refused(&api, error))?;
    reply::json(api.vital_spool(), record(Timestamp::now(), Trigger::Request, &Ok(report))).await
}

/// Say what a file would change, and change nothing
#[utoipa::path(
    post, path = "/v1/check", tag = "operate",
    request_body(content = String, content_type = "text/plain", description = "The text of a pool.toml."),
    responses((status = 200, body = Check, description = "The file is good.")),
)]
pub async fn check(api: Daemon, mut request: Request) -> Answer {
    let (body, _charge) = vital_body(&api, &mut request).await?;
    let text = String::from_utf8(body).map_err(|_| bad("the file is not UTF-8"))?;
    let report = api.reloader.preview(text).await.map_err(|error| refused(&api, error))?;
    reply::json(
        api.vital_spool(),
        Check { changes: changes(&report), warnings: sentences(&report.warnings) },
    )
    .await
}

/// Get the metrics
#[utoipa::path(
    get, path = "/metrics", tag = "operate",
    responses((status = 200, body = String, content_type = "text/plain", description = "Prometheus text.")),
)]
pub async fn metrics(api: Daemon, Request { caller, .. }: Request) -> Answer {
    let registry = super::metrics::registry(&api.engine, &api.reloader, caller.scope());
    let mut text = String::new();
    prometheus_text::encode(&mut text, &registry)
        .map_err(|_| Problem::new(Code::Internal, "the metrics could not be written"))?;
    reply::spooled(api.vital_spool(), "text/plain; version=0.0.4; charset=utf-8", Bytes::from(text))
        .await
}

/// Ask whether the daemon takes tasks
#[utoipa::path(
    get, path = "/healthz", tag = "operate",
    responses((status = 200, body = Health, description = "It does.")),
)]
pub async fn health(api: Daemon) -> Answer {
    still_running(&api)?;
    if api.engine.journal_error().is_some() {
        // The cause may name a path, and this answer needs no token.
        return Err(Problem::new(Code::Unavailable, "the journal cannot be written"));
    }
    reply::json(api.vital_spool(), Health { status: "ok".into() }).await
}

/// A body that may have to wait for a slow reload, and so can have no permit.
async fn vital_body(
    api: &ApiContext,
    request: &mut Request,
) -> Result<(Vec<u8>, Option<Charge>), Problem> {
    let body = request.other_body(api.vital_spool()).await?;
    let charge = api.engine.budget.try_charge(body.len(), Priority::Operator);
    if charge.is_none() && body.len() > BLOCK {
        return Err(Problem::new(Code::Overloaded, "too many large requests are under way"));
    }
    Ok((body.to_vec().await?, charge))
}

fn still_running(api: &ApiContext) -> Result<(), Problem> {
    if api.engine.is_stopping() {
        return Err(Problem::new(Code::Stopping, "the daemon is stopping"));
    }
    Ok(())
}

fn refused(api: &ApiContext, error: ConfigError) -> Problem {
    let invalid = || Problem::new(Code::InvalidConfig, error.to_string());
    still_running(api).err().unwrap_or_else(invalid)
}

fn record(at: Timestamp, trigger: Trigger, result: &Result<Report, ConfigError>) -> Reload {
    let report = result.as_ref().ok();
    Reload {
        at,
        trigger: trigger.as_str().into(),
        hash: report.map(|report| report.hash.clone()).unwrap_or_default(),
        error: result.as_ref().err().map(ToString::to_string),
        changes: report.map(changes).unwrap_or_default(),
        warnings: report.map(|report| sentences(&report.warnings)).unwrap_or_default(),
    }
}

fn sentences(all: &[impl ToString]) -> Vec<String> {
    all.iter().map(ToString::to_string).collect()
}

fn changes(report: &Report) -> Vec<Change> {
    let service = report.service.iter().map(|_| (None, None));
    let pools = report.pools.iter().map(|change| (Some(change.pool.clone()), change.generation));
    let changes = service.chain(pools).zip(report.lines());
    changes.map(|((pool, generation), summary)| Change { pool, summary, generation }).collect()
}
