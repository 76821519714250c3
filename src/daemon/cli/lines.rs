//! `submit --lines`: a task for each line of input, sent as fast as the pool takes them.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use hyper::Method;
use indicatif::{ProgressBar, ProgressStyle};
use sha2::{Digest, Sha256};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::client::{Client, Reconnect, new_idempotency_key, segment};
use super::exit::Exit;
use super::filter::FilterFlags;
use super::flags::TaskFlags;
use super::input::{Line, read_lines};
use super::outcomes::{Awaited, Printer};
use super::term;
use crate::daemon::backend::States;
use crate::daemon::task::MAX_LABELS;
use crate::daemon::wire::{BatchLine, BatchResult, Code, Room, encode_bytes};

const MAX_BATCH: usize = 4096;
const MAX_BATCH_BYTES: usize = 4 << 20;
/// The most tasks that are accepted ahead of the one whose output is printed next.
const MAX_AHEAD: u64 = 100_000;
/// What a finished task may take up beside its output.
const TASK_OVERHEAD: usize = 64 << 10;
/// A batch holds what the pool takes in about this long, so that Ctrl-C need not wait longer.
const BATCH_TIME: Duration = Duration::from_millis(50);
/// How long Ctrl-C waits to learn the fate of lines already sent: just over the default
/// `submit_timeout`.
const LAST_ANSWERS: Duration = Duration::from_secs(6);
/// How long it then waits to learn which tasks have ended.
const LAST_OUTCOMES: Duration = Duration::from_secs(1);

pub struct Args {
    pub pool: String,
    pub wait: bool,
    pub null: bool,
    pub paths: bool,
    pub task: TaskFlags,
}

struct Run<'a> {
    client: &'a Client,
    args: &'a Args,
    json: bool,
    /// Starts each line's idempotency key, so that a line that is sent again runs once.
    key: String,
    /// What every line is sent with, the run's own label among it.
    template: BatchLine,
    /// Chooses the run's tasks.
    tasks: FilterFlags,
    /// How many of those had ended without success before it began, under the same key.
    earlier: Cell<u64>,
    printer: Printer,
    accepted: Cell<u64>,
    refused: Cell<u64>,
    /// Lines that have been read, and neither accepted nor refused for good.
    unsettled: RefCell<VecDeque<Line>>,
    /// How many of those the daemon may have.
    sent: Cell<usize>,
    /// The number of the last line that was settled.
    settled: Cell<u64>,
    all_submitted: Cell<bool>,
    stop: CancellationToken,
}

pub async fn run(client: &Client, args: &Args, json: bool) -> Result<()> {
    if args.task.labels.len() >= MAX_LABELS {
        let most = MAX_LABELS - 1;
        return Err(Exit::Usage.because(format!("--lines takes {most} labels, and adds its own")));
    }
    let key = args.task.idempotency_key.clone().unwrap_or_else(new_idempotency_key);
    let label = label_of_run(&key);
    let mut template =
        BatchLine { content_type: args.task.content_type.clone(), ..args.task.query().into() };
    template.labels.insert(0, label.clone());
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut signalled =
        async || tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {} };
    let progress = if args.wait { ProgressBar::new(0) } else { ProgressBar::hidden() };
    let style = "{wide_bar} {human_pos}/{human_len} ended in {elapsed}";
    progress.set_style(ProgressStyle::with_template(style)?);
    let run = Run {
        client,
        args,
        json,
        key,
        template,
        tasks: FilterFlags { label: Some(label), ..FilterFlags::default() },
        earlier: Cell::new(0),
        printer: Printer::new(json, true, progress),
        accepted: Cell::new(0),
        refused: Cell::new(0),
        unsettled: RefCell::default(),
        sent: Cell::new(0),
        settled: Cell::new(0),
        all_submitted: Cell::new(false),
        stop: CancellationToken::new(),
    };
    let (sender, receiver) = mpsc::unbounded_channel();
    let mut feed = Box::pin(run.feed(sender));
    let mut follow = Box::pin(run.printer.follow(client, receiver));
    // Even if the input fails, the tasks that were accepted are seen to their end.
    let (mut fed, mut interrupted) = (None, false);
    let followed = loop {
        tokio::select! {
            result = &mut feed, if fed.is_none() => fed = Some(result),
            result = &mut follow => break result,
            () = signalled() => {
                interrupted = true;
                break Err(Exit::Interrupted.because("interrupted"));
            }
        }
    };
    run.printer.progress.finish_and_clear();
    if fed.is_none() {
        run.stop.cancel();
        tokio::select! {
            result = &mut feed => fed = Some(result),
            () = sleep(LAST_ANSWERS) => {}
            () = signalled() => {}
        }
    }
    if interrupted {
        run.printer.last_call.cancel();
        tokio::select! {
            _ = &mut follow => {}
            () = sleep(LAST_OUTCOMES) => {}
            () = signalled() => {}
        }
    }
    let (accepted, refused) = (run.accepted.get(), run.refused.get());
    let tally = run.printer.tally.get();
    let unsuccessful = refused + run.earlier.get() + tally.ended() - tally.succeeded;
    match followed.and(fed.unwrap_or(Ok(()))) {
        Ok(()) if unsuccessful == 0 => Ok(()),
        Ok(()) => Err(Exit::TaskFailed.because(run.summary())),
        Err(error) if accepted + refused == 0 && Exit::of(&error) != Exit::Interrupted => {
            Err(error)
        }
        Err(error) => Err(Exit::of(&error).because(format!("{error:#}\n{}", run.summary()))),
    }
}

/// It follows from the key, so that a run that is repeated has the label that its tasks have.
fn label_of_run(key: &str) -> String {
    let hash = Sha256::digest(key);
    hash[..6].iter().fold("run-".into(), |label, byte| format!("{label}{byte:02x}"))
}

impl Run<'_> {
    async fn feed(&self, accepted: mpsc::UnboundedSender<Awaited>) -> Result<()> {
        let path = format!("/v1/pools/{}", segment(&self.args.pool));
        let pool = self.client.room(&self.args.pool, None).await?;
        if self.args.task.idempotency_key.is_some() {
            let unsuccessful = self.tasks.in_states(States::UNSUCCESSFUL);
            let count = unsuccessful.quick_count(self.client, Some(&self.args.pool));
            self.earlier.set(count.await?.total);
        }
        let mut input =
            read_lines(if self.args.null { 0 } else { b'\n' }, pool.max_payload, self.args.paths);
        let (mut reconnect, mut pace, mut failure) = (Reconnect::default(), Pace::new(&pool), None);
        loop {
            if self.unsettled.borrow().is_empty() {
                let Some(next) = self.stop.run_until_cancelled(input.recv()).await else { break };
                match next.map(|line| line.map_err(|error| failure = Some(error))) {
                    Some(line) => self.unsettled.borrow_mut().extend(line),
                    None => {
                        self.all_submitted.set(failure.is_none());
                        return failure.map_or(Ok(()), Err).context("cannot read the input");
                    }
                }
            }
            let step = async {
                let pool = self.client.room(&self.args.pool, self.template.key.as_deref()).await?;
                // A line with its own limit waits for room in the daemon, which times that.
                let is_harmless = matches!(&*pool.when_full, "block" | "reject");
                let least = usize::from(is_harmless && self.args.task.submit_timeout.is_some());
                let room = pace.room(&pool).max(least).min(self.room_for_outputs(&pool));
                if room == 0 || self.stop.is_cancelled() {
                    return Ok(false);
                }
                let batch =
                    self.batch(room, || input.try_recv().ok()?.map_err(|e| failure = Some(e)).ok());
                self.send(&path, batch?, &accepted).await
            };
            if self.stop.is_cancelled() {
                break;
            }
            match reconnect.ride(step.await).await? {
                Some(true) => pace.pause = Duration::ZERO,
                Some(false) => sleep(pace.back_off()).await,
                None => {}
            }
        }
        Ok(())
    }

    /// How many more tasks may be accepted, so that the daemon would still have every output if
    /// they all ended before one was fetched.
    fn room_for_outputs(&self, pool: &Room) -> usize {
        let (accepted, printer) = (self.accepted.get(), &self.printer);
        if !self.args.wait {
            return usize::MAX;
        }
        if printer.is_full() {
            return 0;
        }
        // Tasks that succeeded keep half of `retain_size`.
        let fitting = |output: usize| (pool.retain_size / 2) as usize / (output + TASK_OVERHEAD);
        // A pool too wide for the worst case is kept busy, and judged by its outputs so far.
        let likely = fitting(printer.longest.get().unwrap_or(pool.max_output));
        let most =
            fitting(pool.max_output).max(likely.min(2 * pool.workers)).max(pool.workers).max(1);
        let unfetched = ((accepted - printer.fetched()) as usize).saturating_sub(pool.scheduled);
        let unprinted = accepted - printer.printed.get();
        most.saturating_sub(unfetched).min(MAX_AHEAD.saturating_sub(unprinted) as usize)
    }

    /// The body of a request with up to `room` lines: those left over, then those that `more` has.
    fn batch(
        &self,
        room: usize,
        mut more: impl FnMut() -> Option<Line>,
    ) -> Result<(usize, Vec<u8>)> {
        let (mut line, mut unsettled) = (self.template.clone(), self.unsettled.borrow_mut());
        let (mut count, mut body) = (0, Vec::new());
        while count < room && body.len() < MAX_BATCH_BYTES {
            if count == unsettled.len() {
                unsettled.extend(more());
            }
            let Some(Line { number, payload: Some(payload) }) = unsettled.get(count) else { break };
            (line.payload, line.payload_base64) = encode_bytes(payload);
            line.idempotency_key = Some(format!("{}:{number}", self.key));
            serde_json::to_writer(&mut body, &line)?;
            body.push(b'\n');
            count += 1;
        }
        Ok((count, body))
    }

    /// Sends a batch, and says whether the pool had room for all of it.
    async fn send(
        &self,
        pool: &str,
        (count, body): (usize, Vec<u8>),
        accepted: &mpsc::UnboundedSender<Awaited>,
    ) -> Result<bool> {
        if count == 0 {
            if self.unsettled.borrow().is_empty() {
                return Ok(true);
            }
            let error = Some("the line is longer than the pool's max_payload".into());
            let result = BatchResult { line: 0, id: None, error, code: Some(Code::TooLarge) };
            return self.printer.print(self.settle(result, accepted)).await.map(|()| true);
        }
        self.sent.set(count);
        let answer = self.client.send(Method::POST, &format!("{pool}/batch"), &[], body).await;
        let refused = |error: &anyhow::Error| Exit::of(error) != Exit::Unreachable;
        let mut answer =
            answer.inspect_err(|error| self.sent.set(if refused(error) { 0 } else { count }))?;
        while let Some(results) = answer.lines::<BatchResult>().await? {
            let (mut output, mut later) = (Vec::new(), None);
            for result in results {
                if result.code.is_some_and(Code::is_transient) {
                    // Every line after it is refused in the same way.
                    self.sent.set(0);
                    later = Some(result);
                    break;
                }
                self.sent.update(|sent| sent.saturating_sub(1));
                output.extend(self.settle(result, accepted));
            }
            self.printer.progress.set_length(self.accepted.get());
            self.printer.print(output).await?;
            match later {
                Some(BatchResult { code: Some(Code::Full | Code::KeyFull), error, .. }) => {
                    return match self.args.task.submit_timeout {
                        Some(_) => Err(Exit::TryLater.because(error.unwrap_or_default())),
                        None => Ok(false),
                    };
                }
                Some(result) => {
                    return Err(Exit::TryLater.for_now(result.error.unwrap_or_default()));
                }
                None => {}
            }
        }
        if self.sent.get() > 0 {
            Err(Exit::Unreachable.for_now("the daemon hung up"))
        } else {
            Ok(true)
        }
    }

    /// Takes the answer to the first unsettled line, and gives what to print for it.
    fn settle(
        &self,
        mut result: BatchResult,
        accepted: &mpsc::UnboundedSender<Awaited>,
    ) -> Vec<u8> {
        let Some(line) = self.unsettled.borrow_mut().pop_front() else { return Vec::new() };
        result.line = line.number;
        self.settled.set(line.number);
        let tally = if result.id.is_some() { &self.accepted } else { &self.refused };
        tally.update(|count| count + 1);
        let text = match result.id {
            Some(id) if self.args.wait => {
                let _ = accepted.send(Awaited { line: Some(line.number), id });
                return Vec::new();
            }
            _ if self.json => term::json_text(&result),
            Some(id) => id,
            None => {
                let error = term::line(&result.error.unwrap_or_default());
                self.warn(&format!("line {}: {error}", line.number));
                return Vec::new();
            }
        };
        (text + "\n").into_bytes()
    }

    fn warn(&self, text: &str) {
        self.printer.progress.suspend(|| term::warn(text));
    }

    /// What became of every line.
    fn summary(&self) -> String {
        let (accepted, tally, pool) =
            (self.accepted.get(), self.printer.tally.get(), &self.args.pool);
        let mut text = format!("{} accepted", term::count(accepted, "line"));
        if self.args.wait {
            let succeeded = tally.succeeded + tally.cut;
            text += &format!(": {succeeded} succeeded, {} did not", tally.ended() - succeeded);
            if tally.cut > 0 {
                text += &format!(", {} cut at max_output", term::count(tally.cut, "output"));
            }
            if accepted > tally.ended() {
                text += &format!(", {} left with the daemon", accepted - tally.ended());
            }
        }
        if self.refused.get() > 0 {
            text += &format!("; {} refused", term::count(self.refused.get(), "line"));
        }
        let unprinted = tally.ended() - self.printer.printed.get();
        if unprinted > 0 {
            let lines = term::count(unprinted, "line");
            text +=
                &format!("\nnot printed, since output keeps the input's order: {lines} that ended");
        }
        let mut next = self.settled.get() + 1;
        if let Some(last) = self.unsettled.borrow().iter().take(self.sent.get()).next_back() {
            text +=
                &format!("\nlines {next} to {} were sent, and may have been accepted", last.number);
            next = last.number + 1;
        }
        if !self.all_submitted.get() {
            text += &format!("\nthe input from line {next} on was not submitted");
        }
        if self.earlier.get() > 0 {
            text += &format!(
                "\n{} had ended without success under this idempotency key, which runs no line twice",
                term::count(self.earlier.get(), "line")
            );
        }
        let mut advise = |what: &str, verb: &str, tasks: &FilterFlags| {
            text += &format!("\n  to {what}: {}", tasks.command(verb, Some(pool)));
        };
        let goes_on = accepted > tally.ended() || self.sent.get() > 0;
        if goes_on {
            advise("wait for this run's tasks, which go on", "wait", &self.tasks);
            advise("cancel them", "cancel", &self.tasks);
        }
        if goes_on || tally.failed + self.earlier.get() > 0 {
            let unsuccessful = self.tasks.in_states(States::UNSUCCESSFUL);
            advise("list those that did not succeed", "list", &unsuccessful);
            advise("run those again", "retry --wait", &unsuccessful);
        }
        text
    }
}

/// Sizes batches to what the pool can take.
struct Pace {
    at: Instant,
    /// Tasks that had left the pool by then.
    ended: u64,
    /// Their rate over the last stretch of time, and over the one before.
    per_second: [f64; 2],
    pause: Duration,
}

impl Pace {
    fn new(pool: &Room) -> Self {
        Self { at: Instant::now(), ended: pool.ended, per_second: [0.0; 2], pause: Duration::ZERO }
    }

    fn room(&mut self, pool: &Room) -> usize {
        if self.at.elapsed() >= BATCH_TIME {
            let gone = pool.ended.saturating_sub(self.ended);
            self.per_second = [gone as f64 / self.at.elapsed().as_secs_f64(), self.per_second[0]];
            (self.at, self.ended) = (Instant::now(), pool.ended);
        }
        // An idle worker is no sure place, since `rate` or `per_key` may keep a line from it. So it
        // is counted only where a wrong guess does no harm, or there is no other place.
        let may_guess = matches!(&*pool.when_full, "block" | "reject") || pool.queue == 0;
        let idle = if may_guess && pool.queued == 0 { pool.idle } else { 0 };
        let free = pool.queue.saturating_sub(pool.queued) + idle;
        // Lines beyond the free places wait their turn under "block". Under any other policy they
        // would be refused, evict earlier lines or pass the limit, so they stay here.
        // A wait that runs out counts as a refusal, so lines wait only where tasks keep ending,
        // or where others who wait would take every place.
        let steady = self.per_second[0].min(self.per_second[1]) * BATCH_TIME.as_secs_f64();
        let waiting = steady as usize + usize::from(pool.blocked > 0);
        (free + if pool.when_full == "block" { waiting } else { 0 }).min(MAX_BATCH)
    }

    fn back_off(&mut self) -> Duration {
        self.pause = (self.pause * 2).clamp(Duration::from_millis(1), BATCH_TIME);
        self.pause
    }
}
