//! Waits for tasks, and prints how each ended, in the order given.

use std::cell::Cell;
use std::collections::VecDeque;
use std::io::IsTerminal;

use anyhow::Result;
use hyper::Method;
use indicatif::ProgressBar;
use serde::Serialize;
use tokio::sync::mpsc;

use super::client::{Client, Reconnect};
use super::exit::Exit;
use super::term;
use crate::daemon::wire::{MAX_OUTCOME_IDS, Outcome, OutcomesRequest, StateName, decode_bytes};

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

pub struct Printer {
    json: bool,
    /// Whether outputs follow one another, so that each must end its line.
    many: bool,
    pub progress: ProgressBar,
    pub succeeded: Cell<u64>,
    pub failed: Cell<u64>,
    pub unknown: Cell<u64>,
}

impl Printer {
    pub fn new(json: bool, many: bool, progress: ProgressBar) -> Self {
        let (succeeded, failed, unknown) = Default::default();
        Self { json, many, progress, succeeded, failed, unknown }
    }

    pub fn ended(&self) -> u64 {
        self.succeeded.get() + self.failed.get() + self.unknown.get()
    }

    /// Waits for these tasks, and fails unless all succeeded.
    pub async fn wait_for(client: &Client, ids: &[String], json: bool) -> Result<()> {
        let (sender, receiver) = mpsc::unbounded_channel();
        for id in ids {
            sender.send(Awaited { line: None, id: id.clone() })?;
        }
        drop(sender);
        let printer = Self::new(json, ids.len() > 1, ProgressBar::hidden());
        printer.follow(client, receiver).await?;
        match (printer.unknown.get(), printer.failed.get()) {
            (0, 0) => Ok(()),
            (0, _) => Err(Exit::TaskFailed.quietly()),
            _ => Err(Exit::Refused.quietly()),
        }
    }

    /// Prints the outcome of every task that arrives, until the channel closes.
    pub async fn follow(
        &self,
        client: &Client,
        mut tasks: mpsc::UnboundedReceiver<Awaited>,
    ) -> Result<()> {
        let (mut reconnect, mut next) = (Reconnect::default(), Vec::new());
        while tasks.recv_many(&mut next, MAX_OUTCOME_IDS).await > 0 {
            let mut awaited: VecDeque<_> = next.drain(..).collect();
            while !awaited.is_empty() {
                let asked = self.ask(client, &mut awaited, &mut reconnect).await;
                reconnect.ride(asked).await?;
            }
        }
        Ok(())
    }

    async fn ask(
        &self,
        client: &Client,
        awaited: &mut VecDeque<Awaited>,
        reconnect: &mut Reconnect,
    ) -> Result<()> {
        let ids = awaited.iter().map(|task| task.id.clone()).collect();
        let request = serde_json::to_vec(&OutcomesRequest { ids, output: true })?;
        let mut answer = client.send(Method::POST, "/v1/outcomes", &[], request).await?;
        while let Some(outcomes) = answer.lines::<Outcome>().await? {
            *reconnect = Reconnect::default();
            let mut output = Vec::new();
            for outcome in outcomes {
                let line = awaited.pop_front().and_then(|task| task.line);
                self.add(line, outcome, &mut output).await?;
            }
            self.print(output).await?;
            self.progress.set_position(self.ended());
        }
        if awaited.is_empty() {
            Ok(())
        } else {
            Err(Exit::TryLater.because("the daemon is stopping"))
        }
    }

    async fn add(&self, line: Option<u64>, outcome: Outcome, output: &mut Vec<u8>) -> Result<()> {
        let (tally, remark) = match &outcome.task {
            None => (&self.unknown, Some("is unknown, or no longer retained".into())),
            Some(task) if task.state == StateName::Succeeded => (
                &self.succeeded,
                task.output_cut.then(|| "had its output cut at max_output".into()),
            ),
            Some(task) => {
                let error = task.error.as_ref().map(|error| format!(": {}", term::line(error)));
                let stderr = term::indented(task.stderr.as_deref().unwrap_or_default());
                (&self.failed, Some(format!("{}{}{stderr}", task.state, error.unwrap_or_default())))
            }
        };
        tally.update(|count| count + 1);
        if self.json {
            output.extend(term::json_text(&Row { line, outcome: &outcome }).bytes().chain(*b"\n"));
            return Ok(());
        }
        let bytes = decode_bytes(outcome.output, outcome.output_base64)?;
        output.extend_from_slice(&bytes);
        if self.many && bytes.last().is_some_and(|last| *last != b'\n') {
            output.push(b'\n');
        }
        if let Some(remark) = remark {
            self.print(std::mem::take(output)).await?;
            let line = line.map(|line| format!("line {line}: ")).unwrap_or_default();
            let id = term::line(&outcome.id);
            self.progress.suspend(|| term::warn(&format!("{line}task {id} {remark}")));
        }
        Ok(())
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
