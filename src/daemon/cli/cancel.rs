//! `hotpool cancel`

use std::time::Duration;

use anyhow::Result;
use futures_util::{StreamExt, stream};
use hyper::Method;

use super::client::{Client, query, segment};
use super::exit::Exit;
use super::filter::{self, FilterFlags};
use super::options::GlobalOptions;
use super::term;
use crate::daemon::wire::{Cancelled, StateName, Task};

/// Requests under way at once, so that their outcomes share syncs of the journal.
const AT_ONCE: usize = 32;

/// Cancel tasks, waiting or running
#[derive(clap::Args)]
#[command(after_help = "Examples:
  hotpool cancel ID
  hotpool cancel --pool checksum
  hotpool cancel --pool mail --key alice --state scheduled")]
pub struct Args {
    /// Tasks to cancel
    #[arg(value_name = "ID", required_unless_present_any = ["pool", "label", "key"])]
    #[arg(conflicts_with_all = ["pool", "filter"])]
    ids: Vec<String>,
    /// Cancel every unfinished task of this pool, or those that match
    #[arg(long)]
    pool: Option<String>,
    #[command(flatten)]
    filter: FilterFlags,
}

pub async fn run(args: Args, options: &GlobalOptions) -> Result<()> {
    let client = Client::find(options).await?;
    let cancel = async |id: &str| {
        let path = format!("/v1/tasks/{}?wait=20s", segment(id));
        let mut task: Task =
            client.send(Method::DELETE, &path, &[], Vec::new()).await?.json().await?;
        // It may be taking all of a long `kill_grace`.
        while !task.state.is_final() {
            tokio::time::sleep(Duration::from_millis(50)).await;
            task = client.get(&path).await?;
        }
        match task.state {
            StateName::Cancelled => Ok(task),
            state => Err(Exit::Refused.because(format!("task {id} ended first: {state}"))),
        }
    };
    if !args.ids.is_empty() {
        return each(&args.ids, cancel, options).await;
    }
    let (mut all, filter) = (Cancelled::default(), query(&args.filter));
    for pool in filter::pools(&client, args.pool, true).await? {
        let path = format!("/v1/pools/{}/cancel?wait=20s&{filter}", segment(&pool));
        let Cancelled { cancelled, stopping } = client.post(&path, Vec::new()).await?;
        (all.cancelled, all.stopping) = (all.cancelled + cancelled, all.stopping + stopping);
    }
    if options.json {
        return Ok(term::json(&all)?);
    }
    let rest = match all.stopping {
        0 => String::new(),
        count => format!("; {count} more told to stop, and still within kill_grace"),
    };
    Ok(term::say(&format!("{} cancelled{rest}", term::count(all.cancelled, "task")))?)
}

/// Acts on each task and prints its state. One that is refused does not stop the others.
pub async fn each(
    ids: &[String],
    act: impl AsyncFn(&str) -> Result<Task>,
    options: &GlobalOptions,
) -> Result<()> {
    let mut results = stream::iter(ids).map(|id| act(id)).buffered(AT_ONCE);
    let mut failure: Option<anyhow::Error> = None;
    while let Some(result) = results.next().await {
        match result {
            Ok(task) if options.json => term::json(&task)?,
            Ok(task) => term::say(&format!("{} {}", term::line(&task.id), task.state))?,
            Err(error) => {
                if let Some(earlier) = failure.replace(error) {
                    super::exit::report(Err(earlier), options.json);
                }
            }
        }
    }
    failure.map_or(Ok(()), Err)
}
