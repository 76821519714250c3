//! `hotpool retry`

use std::time::{Duration, Instant};

use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};
use tokio::sync::mpsc;

use super::client::{Client, query, segment};
use super::exit::{self, Exit};
use super::filter::{self, FilterFlags};
use super::options::GlobalOptions;
use super::outcomes::{Awaited, Printer};
use super::{cancel, term};
use crate::daemon::backend::States;
use crate::daemon::wire::{Retried, StateName, Task};

/// Without `--wait`, it gives up on a pool that has had no room for this long.
const NO_ROOM: Duration = Duration::from_secs(5);
/// The pause after a request that found no room, which a pool may say at once.
const PAUSE: Duration = Duration::from_millis(50);

/// Queue tasks again that ended without success, under the same ids
#[derive(clap::Args)]
#[command(after_help = "Examples:
  hotpool retry ID
  hotpool retry --failed checksum
  hotpool retry --pool checksum --label run-1f0c9a7be3d2 --wait
  hotpool retry --pool mail --state expired,dropped --since 2h")]
pub struct Args {
    /// Tasks to retry
    #[arg(value_name = "ID", required_unless_present_any = ["failed", "pool", "label", "key"])]
    #[arg(conflicts_with_all = ["failed", "pool", "filter"])]
    ids: Vec<String>,
    /// Retry this pool's failed tasks or, with --state, its cancelled, dropped or expired ones
    #[arg(long)]
    pool: Option<String>,
    /// The same as --pool POOL --state failed
    #[arg(long, value_name = "POOL", conflicts_with_all = ["pool", "state"])]
    failed: Option<String>,
    /// Wait for room and for the tasks, print their outputs, and fail unless all succeed
    #[arg(short, long)]
    wait: bool,
    #[command(flatten)]
    filter: FilterFlags,
}

pub async fn run(args: Args, options: &GlobalOptions) -> Result<()> {
    let client = Client::find(options).await?;
    if !args.ids.is_empty() {
        return by_id(&client, &args, options).await;
    }
    let named = args.pool.clone().or(args.failed.clone());
    let pools = filter::pools(&client, named.clone(), false).await?;
    let progress = ProgressBar::new(0);
    let what = if args.wait { "ended" } else { "queued again" };
    let template = format!("{{wide_bar}} {{human_pos}}/{{human_len}} {what} in {{elapsed}}");
    progress.set_style(ProgressStyle::with_template(&template)?);
    let printer = Printer::new(options.json, true, progress.clone());
    let (sender, receiver) = mpsc::unbounded_channel();
    let retry = retry_all(&client, &args, &pools, &progress, sender);
    let result = tokio::try_join!(retry, printer.follow(&client, receiver));
    progress.finish_and_clear();
    let (done, ()) = result?;
    let mut summary = format!("{} queued again", term::count(done.retried, "task"));
    if done.skipped > 0 {
        summary += &format!("; {} skipped, as retried or superseded already", done.skipped);
    }
    if done.retried + done.remaining == 0 && args.filter.state.is_empty() {
        let others = States::of(&[StateName::Cancelled, StateName::Dropped, StateName::Expired]);
        let others = args.filter.in_states(others).quick_count(&client, named.as_deref()).await?;
        if others.total > 0 {
            let tasks = term::count(others.total, "task");
            term::warn(&format!("none failed; --state cancelled,dropped,expired retries {tasks}"));
        }
    }
    if args.wait {
        let succeeded = printer.tally.get().succeeded;
        summary += &format!(": {succeeded} succeeded, {} did not", done.retried - succeeded);
        if succeeded < done.retried {
            return Err(Exit::TaskFailed.because(summary));
        }
        term::warn(&summary);
    } else if options.json {
        term::json(&done)?;
    } else {
        term::say(&summary)?;
    }
    if done.remaining > 0 {
        let rest = term::count(done.remaining, "task");
        let advice = "repeat this later, or with --wait";
        return Err(Exit::TryLater.because(format!("no room for {rest} more; {advice}")));
    }
    Ok(())
}

async fn by_id(client: &Client, args: &Args, options: &GlobalOptions) -> Result<()> {
    let retry = async |id: &str| {
        client.post::<Task>(&format!("/v1/tasks/{}/retry", segment(id)), Vec::new()).await
    };
    if !args.wait {
        return cancel::each(&args.ids, retry, options).await;
    }
    let (mut ids, mut refusal) = (Vec::new(), None);
    for id in &args.ids {
        match retry(id).await {
            Ok(task) => ids.push(task.id),
            Err(error) => {
                refusal = Some(Exit::of(&error).quietly());
                exit::report(Err(error), options.json);
            }
        }
    }
    Printer::wait_for(client, &ids, options.json).await.and(refusal.map_or(Ok(()), Err))
}

/// Asks for a second's work at a time, so that there is progress to show.
async fn retry_all(
    client: &Client,
    args: &Args,
    pools: &[String],
    progress: &ProgressBar,
    awaited: mpsc::UnboundedSender<Awaited>,
) -> Result<Retried> {
    let (mut all, filter) = (Retried::default(), query(&args.filter));
    for pool in pools {
        let path = format!("/v1/pools/{}/retry?wait=1s&ids={}&{filter}", segment(pool), args.wait);
        let (mut after, mut last_room) = (None::<String>, Instant::now());
        all.remaining += loop {
            let path = format!("{path}&{}", query(&[("after", &after)]));
            let done: Retried = client.post(&path, Vec::new()).await?;
            (all.retried, all.skipped) = (all.retried + done.retried, all.skipped + done.skipped);
            for id in done.ids.into_iter().flatten() {
                awaited.send(Awaited { line: None, id })?;
            }
            progress.set_length(all.retried + done.remaining);
            if !args.wait {
                progress.set_position(all.retried);
            }
            if done.retried > 0 {
                last_room = Instant::now();
            }
            after = done.next;
            if after.is_none() || !args.wait && last_room.elapsed() >= NO_ROOM {
                break done.remaining;
            } else if done.retried == 0 {
                tokio::time::sleep(PAUSE).await;
            }
        };
    }
    Ok(all)
}
