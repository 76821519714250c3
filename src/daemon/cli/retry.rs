//! `hotpool retry`

use std::cell::{Cell, RefCell};
use std::pin::pin;
use std::time::{Duration, Instant};

use anyhow::Result;
use futures_util::TryFutureExt;
use futures_util::future::join;
use indicatif::{ProgressBar, ProgressStyle};
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::client::{Client, Reconnect, query, segment};
use super::exit::{self, Exit};
use super::filter::{self, FilterFlags};
use super::options::GlobalOptions;
use super::outcomes::{Awaited, Printer};
use super::{cancel, term, wait};
use crate::daemon::backend::States;
use crate::daemon::service::signals::StopSignals;
use crate::daemon::wire::{Retried, Span, StateName, Task};

/// Without `--wait`, it gives up on a pool that has had no room for this long.
const NO_ROOM: Duration = Duration::from_secs(5);
/// The pause after a request that found no room, which a pool may say at once.
const PAUSE: Duration = Duration::from_millis(50);
/// The wait, after Ctrl-C, for the request under way and for the outcomes that are ready.
const LAST_ANSWERS: Duration = Duration::from_secs(3);

/// Queue tasks again that ended without success, under the same ids
#[derive(clap::Args)]
#[command(after_help = "Examples:
  hotpool retry ID
  hotpool retry --failed checksum
  hotpool retry --pool checksum --label run-1f0c9a7be3d2 --wait
  hotpool retry --pool mail --state expired,dropped --since 2h")]
pub struct Args {
    /// Tasks to retry
    #[arg(value_name = "ID", required_unless_present_any = ["failed", "pool", "filter"])]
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
    /// Give up waiting after this long, such as 30s; the tasks that were queued go on
    #[arg(long, value_name = "DURATION", requires = "wait")]
    timeout: Option<Span>,
    #[command(flatten)]
    filter: FilterFlags,
}

pub async fn run(args: Args, options: &GlobalOptions) -> Result<()> {
    args.filter.check_scope(args.pool.is_some() || args.failed.is_some())?;
    let (began, client) = (Instant::now(), Client::find(options).await?);
    if !args.ids.is_empty() {
        return wait::within(args.timeout, began, by_id(&client, &args, options)).await;
    }
    let named = args.pool.clone().or(args.failed.clone());
    let pools = filter::pools(&client, named, false).await?;
    let progress = ProgressBar::new(0);
    let what = if args.wait { "ended" } else { "queued again" };
    let template = format!("{{wide_bar}} {{human_pos}}/{{human_len}} {what} in {{elapsed}}");
    progress.set_style(ProgressStyle::with_template(&template)?);
    let run = Run {
        client: &client,
        args: &args,
        printer: Printer::new(options.json, true, progress),
        done: RefCell::default(),
        has_lost_answer: Cell::new(false),
    };
    // From here on a signal no longer ends the process, so every wait must listen for one.
    let mut signals = StopSignals::new()?;
    let result = run.until_interrupted(&pools, began, &mut signals).await;
    run.printer.progress.finish_and_clear();
    tokio::select! {
        biased;
        concluded = conclude(&run, result, &pools, began, options) => concluded,
        interrupted = interruption(&mut signals) => interrupted,
    }
}

async fn interruption(signals: &mut StopSignals) -> Result<()> {
    signals.next().await;
    Err(Exit::Interrupted.because("interrupted"))
}

/// Says what a retry by a filter did, and waits for any tasks that it has lost sight of.
async fn conclude(
    run: &Run<'_>,
    result: Result<()>,
    pools: &[String],
    began: Instant,
    options: &GlobalOptions,
) -> Result<()> {
    let Run { client, args, .. } = *run;
    let named = args.pool.clone().or(args.failed.clone());
    let (done, tally) = (run.done.take(), run.printer.tally.get());
    let at_least = if run.has_lost_answer.get() { "at least " } else { "" };
    let mut summary = format!("{at_least}{} queued again", term::count(done.retried, "task"));
    if args.wait {
        summary += &format!(
            ": {} succeeded, {} did not",
            tally.succeeded,
            tally.ended() - tally.succeeded
        );
    }
    if done.skipped > 0 {
        summary += &format!("; {} skipped, as retried or superseded already", done.skipped);
    }
    let same_tasks = args.filter.only_terms();
    if let Err(error) = result {
        if done.retried == 0 && !matches!(Exit::of(&error), Exit::Interrupted | Exit::TimedOut) {
            return Err(error);
        }
        let (left, wait) = (done.remaining, same_tasks.command("wait", named.as_deref()));
        let rest = format!(
            "{left} not yet retried; repeat this for those\nto wait for the queued: {wait}"
        );
        return Err(Exit::of(&error).because(format!("{error:#}\n{summary}; {rest}")));
    }
    if done.retried + done.remaining == 0 {
        args.filter.check_terms(client, named.as_deref()).await?;
    }
    if done.retried + done.remaining == 0 && args.filter.state.is_empty() {
        let others = States::of(&[StateName::Cancelled, StateName::Dropped, StateName::Expired]);
        let others = args.filter.in_states(others).quick_count(client, named.as_deref()).await?;
        if others.total > 0 {
            let tasks = term::count(others.total, "task");
            term::warn(&format!("none failed; --state cancelled,dropped,expired retries {tasks}"));
        }
    }
    if args.wait {
        if tally.succeeded < done.retried {
            return Err(Exit::TaskFailed.because(summary));
        }
        term::warn(&summary);
    } else if options.json {
        term::json(&done)?;
    } else {
        term::say(&summary)?;
    }
    if args.wait && run.has_lost_answer.get() {
        let unknown = "more may have been queued as the connection broke";
        if same_tasks.is_empty() {
            return Err(Exit::TryLater.because(format!("{unknown}, and were not waited for")));
        }
        term::warn(&format!("{unknown}; waiting for all that match, without their outputs"));
        let rest = wait::until_none_left(client, named.as_deref(), &same_tasks, false);
        wait::within(args.timeout, began, rest).await?;
    }
    if done.remaining > 0 {
        let (rest, advice) = (done.remaining, "repeat this later, or with --wait");
        return Err(Exit::TryLater.because(format!("no room for {rest} more; {advice}")));
    }
    if named.is_none() {
        check_none_outside(client, &args.filter, pools).await?;
    }
    Ok(())
}

/// Fails if the newest of the tasks that still match include some of a pool that was not asked.
async fn check_none_outside(client: &Client, filter: &FilterFlags, pools: &[String]) -> Result<()> {
    let states = if filter.state.is_empty() { &[StateName::Failed] } else { &*filter.state };
    let left = filter.in_states(States::of(states)).pages(None).next(client, usize::MAX).await?;
    let Some(task) = left.into_iter().flatten().find(|task| !pools.contains(&task.pool)) else {
        return Ok(());
    };
    let pool = term::line(&task.pool);
    let why =
        format!("tasks of pool {pool} match too, but it is not in the file; put it back first");
    Err(Exit::Refused.because(why))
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

/// A retry by a filter, and what is known of it so far.
struct Run<'a> {
    client: &'a Client,
    args: &'a Args,
    printer: Printer,
    done: RefCell<Retried>,
    /// Whether a request failed in a way that does not say what it had done.
    has_lost_answer: Cell<bool>,
}

impl Run<'_> {
    async fn until_interrupted(
        &self,
        pools: &[String],
        began: Instant,
        signals: &mut StopSignals,
    ) -> Result<()> {
        let (sender, receiver) = mpsc::unbounded_channel();
        let stop = CancellationToken::new();
        let retry = async {
            let result = self.retry_all(pools, sender, &stop).await;
            if result.is_err() || stop.is_cancelled() {
                self.printer.last_call.cancel();
            }
            result
        };
        let follow = self.printer.follow(self.client, receiver);
        let follow = follow.inspect_err(|_| stop.cancel());
        let mut both = pin!(join(retry, follow));
        let given_up = tokio::select! {
            (retried, followed) = &mut both => return followed.and(retried),
            given_up = wait::within(self.args.timeout, began, interruption(signals)) => given_up,
        };
        // The request under way is heard out, so that its tasks are counted.
        stop.cancel();
        self.printer.last_call.cancel();
        if timeout(LAST_ANSWERS, both).await.is_err() {
            self.has_lost_answer.set(true);
        }
        given_up
    }

    /// Asks for a little work at a time, so that there is progress to show.
    async fn retry_all(
        &self,
        pools: &[String],
        awaited: mpsc::UnboundedSender<Awaited>,
        stop: &CancellationToken,
    ) -> Result<()> {
        let (Args { wait, filter, .. }, progress) = (self.args, &self.printer.progress);
        let (filter, mut reconnect) = (query(filter), Reconnect::default());
        for pool in pools {
            let path = format!("/v1/pools/{}/retry?wait=1s&ids={wait}&{filter}", segment(pool));
            let (mut after, mut last_room) = (None::<String>, Instant::now());
            let (left_elsewhere, mut has_warned) = (self.done.borrow().remaining, false);
            while !stop.is_cancelled() {
                let path = format!("{path}&{}", query(&[("after", &after)]));
                let answer = self.client.post::<Retried>(&path, Vec::new()).await;
                let Some(step) = reconnect.ride(answer).await? else {
                    self.has_lost_answer.set(true);
                    last_room = Instant::now();
                    continue;
                };
                let (retried, remaining) = self.add(&step, left_elsewhere);
                progress.set_length(retried + remaining);
                if !wait {
                    progress.set_position(retried);
                }
                for id in step.ids.into_iter().flatten() {
                    // Whoever has stopped listening says why.
                    let _ = awaited.send(Awaited { line: None, id });
                }
                if step.retried > 0 {
                    last_room = Instant::now();
                }
                after = step.next;
                let is_stalled = last_room.elapsed() >= NO_ROOM;
                if after.is_none() || !wait && is_stalled {
                    break;
                } else if is_stalled && !std::mem::replace(&mut has_warned, true) {
                    let notice = format!("{pool}: waiting for room for {} more", step.remaining);
                    progress.suspend(|| term::warn(&notice));
                }
                if step.retried == 0 {
                    tokio::time::sleep(PAUSE).await;
                }
            }
        }
        Ok(())
    }

    /// Counts one answer, and gives the tasks that are retried and remaining in all.
    fn add(&self, step: &Retried, left_elsewhere: u64) -> (u64, u64) {
        let mut all = self.done.borrow_mut();
        all.retried += step.retried;
        all.skipped += step.skipped;
        all.remaining = left_elsewhere + step.remaining;
        (all.retried, all.remaining)
    }
}
