//! `hotpool logs`

use std::io::{IsTerminal, Write, stdout};

use anyhow::Result;
use hyper::Method;

use super::client::{Client, Reconnect, segment};
use super::exit::Exit;
use super::options::GlobalOptions;
use super::term;
use crate::daemon::wire::{Chunk, LogLine, StateName, Task};

/// Print what a task has printed, while it runs or afterwards
#[derive(clap::Args)]
#[command(after_help = "Examples:
  hotpool logs ID
  hotpool logs -f \"$(hotpool submit convert big.tiff)\"")]
pub struct Args {
    /// The task's id
    id: String,
    /// Go on until the task has ended, through its wait and its retries
    #[arg(short, long)]
    follow: bool,
}

pub async fn run(args: Args, options: &GlobalOptions) -> Result<()> {
    let client = Client::find(options).await?;
    let path = format!("/v1/tasks/{}/logs?follow={}", segment(&args.id), args.follow);
    let mut printer =
        Printer { json: options.json, attempt: 1, is_within_line: false, has_printed: false };
    let mut reconnect = Reconnect::default();
    let task = loop {
        let read = printer.print_all(&client, &path, &mut reconnect).await;
        if !args.follow {
            break read?;
        } else if let Some(task) = reconnect.ride(read).await? {
            break task;
        }
    };
    if options.json {
        return Ok(());
    }
    printer.end_line()?;
    if task.output_cut {
        term::warn("its output was cut at the pool's max_output");
    }
    if task.state != StateName::Succeeded {
        let error = task.error.filter(|error| error != task.state.as_str());
        let error = error.map(|error| format!(": {error}")).unwrap_or_default();
        let state = match task.state {
            StateName::Failed | StateName::Expired => "",
            StateName::Cancelled | StateName::Dropped => "was ",
            _ => "is ",
        };
        term::warn(&format!("the task {state}{}{error}", task.state));
    }
    Ok(())
}

struct Printer {
    json: bool,
    attempt: u32,
    is_within_line: bool,
    /// Whether it has printed text from the latest connection.
    has_printed: bool,
}

impl Printer {
    async fn print_all(
        &mut self,
        client: &Client,
        path: &str,
        reconnect: &mut Reconnect,
    ) -> Result<Box<Task>> {
        let mut body = client.send(Method::GET, path, &[], Vec::new()).await?;
        *reconnect = Reconnect::default();
        if std::mem::take(&mut self.has_printed) {
            self.end_line()?;
            term::warn("reconnected; the log begins again, as does a task that was interrupted");
        }
        while let Some(lines) = body.lines::<LogLine>().await? {
            for line in lines {
                if self.json {
                    term::json(&line)?;
                }
                match line {
                    LogLine::End { task } => return Ok(task),
                    LogLine::Printed(chunk) if !self.json => self.print(chunk)?,
                    LogLine::Printed(_) => {}
                }
            }
        }
        Err(Exit::Unreachable.for_now("the daemon stopped before the end of the log"))
    }

    fn print(&mut self, Chunk { attempt, text, skipped, .. }: Chunk) -> Result<()> {
        let is_new = std::mem::replace(&mut self.attempt, attempt) != attempt;
        let begins = is_new.then(|| format!("attempt {attempt}"));
        let gap = (skipped > 0).then(|| format!("{} skipped", term::count(skipped, "byte")));
        for notice in begins.iter().chain(&gap) {
            self.end_line()?;
            term::warn(notice);
        }
        self.has_printed = true;
        self.is_within_line = !text.ends_with('\n');
        stdout().write_all(term::block(&text).as_bytes())?;
        Ok(stdout().flush()?)
    }

    /// Keeps a notice, or the shell's prompt, off the task's last line.
    fn end_line(&mut self) -> Result<()> {
        if std::mem::take(&mut self.is_within_line) && stdout().is_terminal() {
            term::say("")?;
        }
        Ok(())
    }
}
