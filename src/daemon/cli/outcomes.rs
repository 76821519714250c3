//! Waits for tasks, and prints how each ended, in the order given.
//!
//! The daemon keeps a finished task only for a while. So each outcome is fetched soon after its
//! task ends, whatever the tasks before it and the reader of the output are doing.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::io::IsTerminal;
use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures_util::future::try_join_all;
use hyper::Method;
use indicatif::ProgressBar;
use serde::Serialize;
use tokio::sync::{Notify, mpsc};
use tokio_util::sync::CancellationToken;

use super::client::{Client, Reconnect};
use super::exit::Exit;
use super::reorder::Reorder;
use super::term;
use crate::daemon::wire::{
    MAX_OUTCOME_IDS, Outcome, OutcomesRequest, Span, StateName, decode_bytes,
};

/// How long a request waits for a task before it passes on to those after it: briefly while most
/// of them have ended, and otherwise longer.
const BRIEF_WAIT: Duration = Duration::from_millis(10);
const USUAL_WAIT: Duration = Duration::from_millis(250);
/// The wait for the last task, which is in nobody's way. It is below the usual limits of proxies.
const LAST_WAIT: Duration = Duration::from_secs(20);
/// Outputs are gathered into writes of about this size.
const WRITE_SIZE: usize = 256 << 10;
const CANNOT_HOLD: &str =
    "cannot keep outputs in a temporary file; set TMPDIR to a folder with room";

/// A task, and the line of input that it came from.
pub struct Awaited {
    pub line: Option<u64>,
    pub id: String,
}

#[derive(Serialize)]
struct Row<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    line: Option<u64>,
    #[serde(flatten)]
    outcome: &'a Outcome,
}

/// The tasks that are known to have ended, by how, whether or not they have been printed.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub succeeded: u64,
    /// They succeeded, and lost the end of their output to `max_output`.
    pub cut: u64,
    pub failed: u64,
    pub unknown: u64,
}

impl Tally {
    pub fn ended(self) -> u64 {
        self.succeeded + self.cut + self.failed + self.unknown
    }
}

/// Describes the bytes to print for a task: its output, and after that any remark for stderr.
struct Printout {
    output_length: usize,
}

/// Says which lines of stdout an output took, so that a failed task's can be told from the rest.
fn place_of(lines: Range<usize>) -> String {
    match lines.len() {
        0 => String::new(),
        1 => format!("\n  what it printed is line {} of the output", lines.end),
        _ => format!(
            "\n  what it printed is lines {} to {} of the output",
            lines.start + 1,
            lines.end
        ),
    }
}

pub struct Printer {
    json: bool,
    /// Whether outputs follow one another, so that each must end its line.
    many: bool,
    pub progress: ProgressBar,
    pub tally: Cell<Tally>,
    /// The outcomes whose turn to be printed has come.
    pub printed: Cell<u64>,
    /// Has [`follow`](Self::follow) ask once more what has ended, and then return.
    pub last_call: CancellationToken,
    /// The longest output so far.
    pub longest: Cell<Option<usize>>,
    /// The lines of stdout so far.
    lines: Cell<usize>,
    fetched: RefCell<Reorder<Printout>>,
    more_fetched: Notify,
}

impl Printer {
    pub fn new(json: bool, many: bool, progress: ProgressBar) -> Self {
        let (tally, printed, last_call, longest, lines, more_fetched) = Default::default();
        let fetched = Reorder::new().into();
        Self {
            json,
            many,
            progress,
            tally,
            printed,
            last_call,
            longest,
            lines,
            fetched,
            more_fetched,
        }
    }

    /// The outcomes that no longer depend on the daemon.
    pub fn fetched(&self) -> u64 {
        self.fetched.borrow().arrived()
    }

    /// Whether so much waits to be printed that no more should be submitted.
    pub fn is_full(&self) -> bool {
        self.fetched.borrow().is_full()
    }

    /// Waits for these tasks, and fails unless all succeeded with their output whole.
    pub async fn wait_for(client: &Client, ids: &[String], json: bool) -> Result<()> {
        let (sender, receiver) = mpsc::unbounded_channel();
        for id in ids {
            sender.send(Awaited { line: None, id: id.clone() })?;
        }
        drop(sender);
        let printer = Self::new(json, ids.len() > 1, ProgressBar::hidden());
        printer.follow(client, receiver).await?;
        match printer.tally.get() {
            tally if tally.succeeded == tally.ended() => Ok(()),
            Tally { unknown: 0, .. } => Err(Exit::TaskFailed.quietly()),
            _ => Err(Exit::Refused.quietly()),
        }
    }

    /// Prints the outcome of every task that arrives, until the channel closes.
    pub async fn follow(
        &self,
        client: &Client,
        tasks: mpsc::UnboundedReceiver<Awaited>,
    ) -> Result<()> {
        let fetched = Cell::new(None);
        let fetch = async {
            // What was fetched before an error is still printed.
            fetched.set(Some(self.fetch_all(client, tasks).await));
            self.more_fetched.notify_one();
            Ok(())
        };
        let print = async {
            loop {
                self.more_fetched.notified().await;
                let last = fetched.take();
                self.print_fetched().await?;
                if let Some(result) = last {
                    return result;
                }
            }
        };
        tokio::try_join!(fetch, print).map(drop)
    }

    async fn fetch_all(
        &self,
        client: &Client,
        mut tasks: mpsc::UnboundedReceiver<Awaited>,
    ) -> Result<()> {
        let (mut awaited, mut turns) = (BTreeMap::new(), 0..);
        let (mut reconnect, mut wait) = (Reconnect::default(), USUAL_WAIT);
        loop {
            let mut new = Vec::new();
            if awaited.is_empty() || !tasks.is_empty() {
                tasks.recv_many(&mut new, usize::MAX).await;
            }
            awaited.extend(new.into_iter().zip(&mut turns).map(|(task, turn)| (turn, task)));
            if awaited.is_empty() {
                return Ok(());
            }
            let is_last = self.last_call.is_cancelled();
            if is_last {
                wait = BRIEF_WAIT;
            } else if awaited.len() == 1 && tasks.is_closed() {
                wait = LAST_WAIT;
            }
            let (began, ended) = (Instant::now(), RefCell::new(Vec::new()));
            let asked = Vec::from_iter(&awaited);
            let asks =
                asked.chunks(MAX_OUTCOME_IDS).map(|tasks| self.ask(client, tasks, wait, &ended));
            let asks = try_join_all(asks);
            if is_last {
                return asks.await.map(drop);
            }
            let result = self.last_call.run_until_cancelled(asks).await.transpose();
            let ended = ended.into_inner();
            for turn in &ended {
                awaited.remove(turn);
            }
            if ended.is_empty() {
                // A daemon that is stopping answers at once.
                tokio::time::sleep(BRIEF_WAIT.saturating_sub(began.elapsed())).await;
            } else {
                reconnect = Reconnect::default();
            }
            // Asking about many tasks is work for the daemon, so it is done less often.
            let by_number = Duration::from_micros(100) * awaited.len() as u32;
            wait =
                if ended.len() >= awaited.len() { BRIEF_WAIT } else { USUAL_WAIT.max(by_number) };
            reconnect.ride(result).await?;
        }
    }

    /// Asks about these tasks once, and adds the turn of each that has ended to `ended`.
    async fn ask(
        &self,
        client: &Client,
        tasks: &[(&u64, &Awaited)],
        wait: Duration,
        ended: &RefCell<Vec<u64>>,
    ) -> Result<()> {
        let ids = tasks.iter().map(|(_, task)| task.id.clone()).collect();
        let request =
            serde_json::to_vec(&OutcomesRequest { ids, output: true, wait: Some(Span(wait)) })?;
        let mut answer = client.send(Method::POST, "/v1/outcomes", &[], request).await?;
        let mut tasks = tasks.iter();
        while let Some(outcomes) = answer.lines::<Outcome>().await? {
            for (outcome, (turn, task)) in outcomes.into_iter().zip(&mut tasks) {
                if outcome.task.as_ref().is_none_or(|task| task.state.is_final()) {
                    let (printout, bytes) = self.count_and_render(task.line, outcome)?;
                    self.longest.set(self.longest.get().max(Some(bytes.len())));
                    self.fetched
                        .borrow_mut()
                        .insert(**turn, printout, bytes)
                        .context(CANNOT_HOLD)?;
                    ended.borrow_mut().push(**turn);
                }
            }
            self.progress.set_position(self.fetched());
            self.more_fetched.notify_one();
        }
        match tasks.next() {
            None => Ok(()),
            Some(_) => Err(Exit::TryLater.for_now("the daemon is stopping, or too busy to wait")),
        }
    }

    fn count_and_render(&self, line: Option<u64>, outcome: Outcome) -> Result<(Printout, Vec<u8>)> {
        let (count, remark): (fn(&mut Tally) -> &mut u64, _) = match &outcome.task {
            None => (|tally| &mut tally.unknown, Some("is unknown, or no longer retained".into())),
            Some(task) if task.state != StateName::Succeeded => {
                let error = task.error.as_ref().map(|error| format!(": {}", term::line(error)));
                let stderr = term::indented(task.stderr.as_deref().unwrap_or_default());
                let remark = format!("{}{}{stderr}", task.state, error.unwrap_or_default());
                (|tally| &mut tally.failed, Some(remark))
            }
            Some(task) if task.output_cut => {
                (|tally| &mut tally.cut, Some("had its output cut at the pool's max_output".into()))
            }
            Some(_) => (|tally| &mut tally.succeeded, None),
        };
        let input = outcome.task.as_ref().and_then(|task| task.input.as_deref());
        let input = input.filter(|input| self.many && remark.is_some() && !input.trim().is_empty());
        let input = input.map(|input| term::input(input, term::INPUT_WIDTH));
        let mut bytes = match self.json {
            true => term::json_text(&Row { line, outcome: &outcome }).into_bytes(),
            false => decode_bytes(outcome.output, outcome.output_base64)?,
        };
        if (self.many || self.json) && bytes.last().is_some_and(|last| *last != b'\n') {
            bytes.push(b'\n');
        }
        let mut tally = self.tally.get();
        *count(&mut tally) += 1;
        self.tally.set(tally);
        let printout = Printout { output_length: bytes.len() };
        if let Some(remark) = remark.filter(|_| !self.json) {
            let source = line.map(|line| format!("line {line}")).or(input);
            let source = source.map(|source| source + ": ").unwrap_or_default();
            bytes.extend(format!("{source}task {} {remark}", term::line(&outcome.id)).bytes());
        }
        Ok((printout, bytes))
    }

    /// Prints every outcome whose turn has come.
    async fn print_fetched(&self) -> Result<()> {
        let mut output = Vec::new();
        let next = || self.fetched.borrow_mut().pop().context(CANNOT_HOLD);
        while let Some((Printout { output_length }, bytes)) = next()? {
            self.printed.update(|printed| printed + 1);
            let (printed, remark) = bytes.split_at(output_length);
            output.extend_from_slice(printed);
            let before = self.lines.get();
            self.lines.set(before + memchr::memchr_iter(b'\n', printed).count());
            if output.len() >= WRITE_SIZE || !remark.is_empty() {
                self.print(std::mem::take(&mut output)).await?;
            }
            if !remark.is_empty() {
                let mut remark = String::from_utf8_lossy(remark).into_owned();
                remark.extend(self.many.then(|| place_of(before..self.lines.get())));
                self.progress.suspend(|| term::warn(&remark));
            }
        }
        self.print(output).await
    }

    /// Off the runtime's thread, so that a slow reader holds up neither submits nor Ctrl-C.
    pub async fn print(&self, output: Vec<u8>) -> Result<()> {
        if !output.is_empty() {
            let progress = self.progress.clone();
            let print = move || match std::io::stdout().is_terminal() {
                true => progress.suspend(|| term::output(&output)),
                false => term::output(&output),
            };
            tokio::task::spawn_blocking(print).await??;
        }
        Ok(())
    }
}
