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
    #[arg(value_name = "ID", required_unless_present_any = ["pool", "filter"])]
    #[arg(conflicts_with_all = ["pool", "filter"])]
    ids: Vec<String>,
    /// Cancel every unfinished task of this pool, or those that match
    #[arg(long)]
    pool: Option<String>,
    #[command(flatten)]
    filter: FilterFlags,
}

pub async fn run(args: Args, options: &GlobalOptions) -> Result<()> {
    args.filter.check_scope(args.pool.is_some())?;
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
    // No pool may go on running its tasks because another is slow to stop, or cannot be reached.
    let cancel_in = async |pool: String| {
        let path = format!("/v1/pools/{}/cancel?wait=20s&{filter}", segment(&pool));
        client.post::<Cancelled>(&path, Vec::new()).await
    };
    let pools = filter::pools(&client, args.pool.clone(), true).await?;
    let mut answers = stream::iter(pools).map(cancel_in).buffer_unordered(AT_ONCE);
    let mut failure = Failure::default();
    while let Some(answer) = answers.next().await {
        if let Some(Cancelled { cancelled, stopping }) = failure.note(answer, options) {
            (all.cancelled, all.stopping) = (all.cancelled + cancelled, all.stopping + stopping);
        }
    }
    if failure.0.is_none() && all.cancelled + all.stopping == 0 {
        args.filter.check_terms(&client, args.pool.as_deref()).await?;
    }
    let rest = match all.stopping {
        0 => String::new(),
        count => format!("; {count} more told to stop, and still within kill_grace"),
    };
    if failure.0.is_none() || all.cancelled + all.stopping > 0 {
        match options.json {
            true => term::json(&all)?,
            false => term::say(&format!("{} cancelled{rest}", term::count(all.cancelled, "task")))?,
        }
    }
    failure.0.map_or(Ok(()), Err)
}

/// The last of a command's errors, which decides its exit code. The earlier ones are printed.
#[derive(Default)]
struct Failure(Option<anyhow::Error>);

impl Failure {
    fn note<T>(&mut self, result: Result<T>, options: &GlobalOptions) -> Option<T> {
        let report = |earlier| super::exit::report(Err(earlier), options.json);
        result.map_err(|error| self.0.replace(error).map(report)).ok()
    }
}

/// Acts on each task and prints its state. One that is refused does not stop the others.
pub async fn each(
    ids: &[String],
    act: impl AsyncFn(&str) -> Result<Task>,
    options: &GlobalOptions,
) -> Result<()> {
    let mut results = stream::iter(ids).map(|id| act(id)).buffered(AT_ONCE);
    let mut failure = Failure::default();
    while let Some(result) = results.next().await {
        match failure.note(result, options) {
            Some(task) if options.json => term::json(&task)?,
            Some(task) => term::say(&format!("{} {}", term::line(&task.id), task.state))?,
            None => {}
        }
    }
    failure.0.map_or(Ok(()), Err)
}
