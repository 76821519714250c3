//! `hotpool cancel`

use std::time::Duration;

use anyhow::Result;
use futures_util::{StreamExt, stream};
use hyper::Method;

use super::client::{Client, segment};
use super::exit::Exit;
use super::list::Pages;
use super::options::GlobalOptions;
use super::term;
use crate::daemon::wire::{Pool, StateName, Task, Timestamp};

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
    let Some(pool) = args.pool else { return each(&args.ids, cancel, options).await };
    client.get::<Pool>(&format!("/v1/pools/{}", segment(&pool))).await?;
    let (mut cancelled, began) = (0, Timestamp::now());
    // A task that changes its state meanwhile can slip between two lists, so they are read until
    // they show nothing twice. Waiting tasks go first, or they would start in the freed slots.
    let (states, mut empty) = ([StateName::Scheduled, StateName::Queued, StateName::Running], 0);
    for (step, state) in states.into_iter().cycle().enumerate() {
        let mut pages = Pages::new(Some(pool.clone()), Some(state));
        empty += 1;
        while let Some(mut tasks) = pages.next(&client, usize::MAX).await? {
            // After the first round, tasks that keep arriving must not keep the command going.
            tasks.retain(|task| step < states.len() || task.accepted_at <= began);
            let mut results = stream::iter(&tasks).map(|task| cancel(&task.id)).buffered(AT_ONCE);
            while let Some(result) = results.next().await {
                empty = 0;
                match result {
                    Ok(_) => cancelled += 1,
                    // It has ended by itself.
                    Err(error) if Exit::of(&error) == Exit::Refused => {}
                    Err(error) => return Err(error),
                }
            }
        }
        if empty == 2 * states.len() {
            break;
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
