//! `hotpool wait`

use anyhow::Result;

use super::client::{Client, Reconnect, segment};
use super::exit::Exit;
use super::list::Pages;
use super::options::GlobalOptions;
use super::outcomes::Printer;
use super::term;
use crate::daemon::wire::{Pool, Span, StateName, Timestamp};

/// Wait for tasks and print their output, or wait for a pool to empty
#[derive(clap::Args)]
#[command(after_help = "Examples:
  hotpool wait \"$(hotpool submit checksum /etc/passwd)\"
  hotpool wait --pool checksum --timeout 10m")]
pub struct Args {
    /// Tasks to wait for; the command fails unless all succeed
    #[arg(value_name = "ID", required_unless_present = "pool", conflicts_with = "pool")]
    ids: Vec<String>,
    /// Wait until this pool has no unfinished task; the command fails if any does not succeed
    #[arg(long)]
    pool: Option<String>,
    /// Give up after this long, such as 30s; the tasks go on
    #[arg(long, value_name = "DURATION")]
    timeout: Option<Span>,
}

pub async fn run(args: Args, options: &GlobalOptions) -> Result<()> {
    let client = Client::find(options).await?;
    let wait = async {
        match &args.pool {
            Some(pool) => until_empty(&client, pool, options.json).await,
            None => Printer::wait_for(&client, &args.ids, options.json).await,
        }
    };
    let Some(limit) = args.timeout else { return wait.await };
    let late = |_| Err(Exit::TimedOut.because(format!("still unfinished after {limit}")));
    tokio::time::timeout(limit.0, wait).await.unwrap_or_else(late)
}

async fn until_empty(client: &Client, name: &str, json: bool) -> Result<()> {
    let (path, since) = (format!("/v1/pools/{}", segment(name)), Timestamp::now());
    let before: Pool = client.get(&path).await?;
    let first_daemon = client.status().await?.started_at;
    let (path, mut reconnect) = (format!("{path}?wait=20s"), Reconnect::default());
    let (pool, daemon) = loop {
        let look =
            async { Ok((client.get::<Pool>(&path).await?, client.status().await?.started_at)) };
        match reconnect.ride(look.await).await? {
            Some((pool, daemon)) if pool.unfinished() == 0 => break (pool, daemon),
            // A daemon that is stopping answers at once.
            _ => tokio::time::sleep(std::time::Duration::from_millis(50)).await,
        }
    };
    if json {
        term::json(&pool)?;
    }
    // Totals count what one daemon saw since its start, and a list what is still retained.
    let mut count = unsuccessful(&pool);
    if daemon == first_daemon {
        count = count.saturating_sub(unsuccessful(&before));
    }
    if daemon != first_daemon || pool.shared.is_some() {
        count = count.max(listed_since(client, name, since).await?);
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

/// Counts the tasks that have ended without success since then.
async fn listed_since(client: &Client, pool: &str, since: Timestamp) -> Result<u64> {
    let mut count = 0;
    for state in [StateName::Failed, StateName::Cancelled, StateName::Dropped, StateName::Expired] {
        let mut pages = Pages::new(Some(pool.into()), Some(state));
        while let Some(tasks) = pages.next(client, usize::MAX).await? {
            count += tasks.iter().filter(|task| task.ended_at >= Some(since)).count() as u64;
        }
    }
    Ok(count)
}
