//! `hotpool cancel`

use anyhow::Result;
use futures_util::{StreamExt, stream};
use hyper::Method;

use super::client::{Client, segment};
use super::exit::Exit;
use super::list::Pages;
use super::options::GlobalOptions;
use super::term;
use crate::daemon::wire::{Pool, StateName, Task};

/// Requests under way at once, so that their outcomes share syncs of the journal.
const AT_ONCE: usize = 32;

/// Cancel tasks, waiting or running
#[derive(clap::Args)]
#[command(after_help = "Examples:
  hotpool cancel ID
  hotpool cancel --pool checksum")]
pub struct Args {
    /// Tasks to cancel
    #[arg(value_name = "ID", required_unless_present = "pool", conflicts_with = "pool")]
    ids: Vec<String>,
    /// Cancel every unfinished task of this pool, whoever submitted it
    #[arg(long)]
    pool: Option<String>,
}

pub async fn run(args: Args, options: &GlobalOptions) -> Result<()> {
    let client = Client::find(options).await?;
    let cancel = async |id: &str| {
        let path = format!("/v1/tasks/{}?wait=20s", segment(id));
        client.send(Method::DELETE, &path, &[], Vec::new()).await?.json::<Task>().await
    };
    let Some(pool) = args.pool else { return each(&args.ids, cancel, options).await };
    client.get::<Pool>(&format!("/v1/pools/{}", segment(&pool))).await?;
    let mut cancelled = 0;
    // Waiting tasks first, or they would start in the slots that running ones give up.
    for state in [StateName::Scheduled, StateName::Queued, StateName::Running] {
        let mut pages = Pages::new(Some(pool.clone()), Some(state));
        while let Some(tasks) = pages.next(&client, usize::MAX).await? {
            let mut results = stream::iter(&tasks).map(|task| cancel(&task.id)).buffered(AT_ONCE);
            while let Some(result) = results.next().await {
                match result {
                    Ok(task) => cancelled += u64::from(task.state == StateName::Cancelled),
                    // It has ended by itself.
                    Err(error) if Exit::of(&error) == Exit::Refused => {}
                    Err(error) => return Err(error),
                }
            }
        }
    }
    if options.json {
        return Ok(term::json(&serde_json::json!({ "cancelled": cancelled }))?);
    }
    Ok(term::say(&format!("{} cancelled", term::count(cancelled, "task")))?)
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
