//! `hotpool wait`

use std::time::{Duration, Instant};

use anyhow::Result;

use super::client::{Client, Reconnect, segment};
use super::exit::Exit;
use super::filter::FilterFlags;
use super::options::GlobalOptions;
use super::outcomes::Printer;
use super::term;
use crate::daemon::backend::States;
use crate::daemon::wire::{Code, Moment, Pool, Problem, Span, Task, Timestamp};

/// Between two looks, since a daemon that is stopping answers at once.
const PAUSE: Duration = Duration::from_millis(50);

/// Wait for tasks and print their output, or wait for a pool to empty
#[derive(clap::Args)]
#[command(after_help = "Examples:
  hotpool wait \"$(hotpool submit checksum /etc/passwd)\"
  hotpool wait --pool checksum --timeout 10m
  hotpool wait --label run-1f0c9a7be3d2")]
pub struct Args {
    /// Tasks to wait for; the command fails unless all succeed
    #[arg(value_name = "ID", required_unless_present_any = ["pool", "filter"])]
    #[arg(conflicts_with_all = ["pool", "filter"])]
    ids: Vec<String>,
    /// Wait until this pool has no unfinished task, or none that matches; the command fails if any does not succeed
    #[arg(long)]
    pool: Option<String>,
    /// Give up after this long, such as 30s; the tasks go on
    #[arg(long, value_name = "DURATION")]
    timeout: Option<Span>,
    #[command(flatten)]
    filter: FilterFlags,
}

pub async fn run(args: Args, options: &GlobalOptions) -> Result<()> {
    args.filter.check_scope(args.pool.is_some())?;
    let client = Client::find(options).await?;
    let wait = async {
        match &args.pool {
            pool if !args.filter.is_empty() => {
                until_none_left(&client, pool.as_deref(), &args.filter, options.json).await
            }
            Some(pool) => until_empty(&client, pool, options.json).await,
            None => Printer::wait_for(&client, &args.ids, options.json).await,
        }
    };
    within(args.timeout, Instant::now(), wait).await
}

/// Gives up on `work` once a `--timeout` that began at `since` has passed.
pub async fn within(
    limit: Option<Span>,
    since: Instant,
    work: impl Future<Output = Result<()>>,
) -> Result<()> {
    let Some(limit) = limit else { return work.await };
    let late = |_| Err(Exit::TimedOut.because(format!("still unfinished after {limit}")));
    tokio::time::timeout(limit.0.saturating_sub(since.elapsed()), work).await.unwrap_or_else(late)
}

/// A pool at one moment.
struct Look {
    /// The daemon forgets a pool that has left the file, as it empties or at a restart.
    pool: Result<Pool>,
    /// Whether it has been forgotten with a backlog.
    is_orphaned: bool,
    /// When the daemon started.
    daemon: Timestamp,
}

fn has_code(error: &anyhow::Error, code: Code) -> bool {
    error.downcast_ref::<Problem>().is_some_and(|problem| problem.code == code)
}

async fn look(client: &Client, name: &str, query: &str) -> Result<Look> {
    let pool = match client.get(&format!("/v1/pools/{}{query}", segment(name))).await {
        Err(error) if !has_code(&error, Code::UnknownPool) => return Err(error),
        pool => pool,
    };
    let status = client.status().await?;
    let is_orphaned = status.orphaned.iter().any(|orphaned| orphaned.pool == name);
    // It may have returned between the two requests.
    let pool = pool.or_else(|error| status.pools.get(name).cloned().ok_or(error));
    Ok(Look { pool, is_orphaned, daemon: status.started_at })
}

async fn until_empty(client: &Client, name: &str, json: bool) -> Result<()> {
    let (since, before) = (Timestamp::now(), look(client, name, "").await?);
    if before.is_orphaned {
        term::warn(&format!("{name} is not in the file, so its tasks wait for it to return"));
    } else if before.pool.is_err() {
        return before.pool.map(drop);
    }
    let mut reconnect = Reconnect::default();
    let is_empty = |look: &Look| {
        !look.is_orphaned && !look.pool.as_ref().is_ok_and(|pool| pool.unfinished() > 0)
    };
    let after = loop {
        match reconnect.ride(look(client, name, "?wait=20s").await).await? {
            Some(look) if is_empty(&look) => break look,
            _ => tokio::time::sleep(PAUSE).await,
        }
    };
    if json {
        term::json(&after.pool.as_ref().ok())?;
    }
    // Totals count what one daemon saw since its start, and a list what is still retained.
    let earlier = before.pool.as_ref().ok().filter(|_| after.daemon == before.daemon);
    let mut count = after.pool.as_ref().map_or(0, unsuccessful);
    count = count.saturating_sub(earlier.map_or(0, unsuccessful));
    if earlier.is_none() || !after.pool.is_ok_and(|pool| pool.shared.is_none()) {
        let since = FilterFlags { since: Some(Moment(since)), ..FilterFlags::default() };
        match since.in_states(States::UNSUCCESSFUL).count(client, Some(name)).await {
            // Nothing at all is left of a forgotten pool.
            Err(error) if has_code(&error, Code::UnknownPool) => {}
            listed => count = count.max(listed?),
        }
    }
    if count == 0 {
        return Ok(());
    }
    let tasks = term::count(count, "task");
    Err(Exit::TaskFailed.because(format!("{tasks} did not succeed: see `hotpool list {name}`")))
}

fn unsuccessful(Pool { totals, .. }: &Pool) -> u64 {
    totals.failed + totals.cancelled + totals.dropped + totals.expired
}

/// Waits until no task that matches is unfinished, and fails unless all that match have succeeded.
pub async fn until_none_left(
    client: &Client,
    pool: Option<&str>,
    filter: &FilterFlags,
    json: bool,
) -> Result<()> {
    let unfinished = States::UNFINISHED.iter();
    let named = unfinished.filter(|state| filter.state.is_empty() || filter.state.contains(state));
    let unfinished = FilterFlags { state: named.collect(), ..filter.clone() };
    if filter.state.iter().any(|state| state.is_final()) {
        return Err(Exit::Usage.because("--state must name states that a task can leave"));
    }
    // The newest is likely to end last, so that one wait is enough.
    let await_newest = async || {
        let mut pages = unfinished.pages(pool);
        while let Some(tasks) = pages.next(client, 1).await? {
            if let Some(task) = tasks.first() {
                let path = format!("/v1/tasks/{}?wait=2s", segment(&task.id));
                return match client.get::<Task>(&path).await {
                    // Only the list says whether any is left.
                    Err(error) if !has_code(&error, Code::UnknownTask) => Err(error),
                    _ => Ok(true),
                };
            }
        }
        pages.check_whole().map(|()| false)
    };
    // The tasks that were waited for have ended after any `until`.
    let ended = FilterFlags { until: None, ..filter.clone() };
    let count_at_end = async || {
        if await_newest().await? {
            return Ok(None);
        }
        let unsuccessful = ended.in_states(States::UNSUCCESSFUL).count(client, pool).await?;
        if unsuccessful == 0 {
            filter.check_terms(client, pool).await?;
        }
        Ok(Some(unsuccessful))
    };
    let mut reconnect = Reconnect::default();
    let unsuccessful = loop {
        match reconnect.ride(count_at_end().await).await?.flatten() {
            Some(unsuccessful) => break unsuccessful,
            None => tokio::time::sleep(PAUSE).await,
        }
    };
    if json {
        term::json(&serde_json::json!({ "unsuccessful": unsuccessful }))?;
    }
    if unsuccessful > 0 {
        let (tasks, list) =
            (term::count(unsuccessful, "task"), ended.in_states(States::UNSUCCESSFUL));
        let list = list.command("list", pool);
        return Err(Exit::TaskFailed.because(format!("{tasks} did not succeed: see `{list}`")));
    }
    Ok(())
}
