//! `hotpool submit`

use std::ffi::OsString;
use std::io::{IsTerminal, Read};
use std::os::unix::ffi::OsStringExt;

use anyhow::{Context, Result};
use hyper::Method;

use super::client::{Client, query, segment};
use super::exit::Exit;
use super::outcomes::Printer;
use super::{Options, lines, term};
use crate::daemon::wire::{Pool, Span, SubmitQuery, Task};

/// Submit a task, or one for each line of input
///
/// Prints the task's id once it is on disk or, with --wait, its output.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  hotpool submit checksum /etc/passwd --wait
  hotpool submit mail --key alice --delay 5m < message.json
  find /usr/bin -type f | hotpool submit checksum --lines --wait")]
pub struct Args {
    /// The pool's name
    pub pool: String,
    /// The payload [default: standard input]
    payload: Option<OsString>,
    /// Wait for the end, print the output, and fail if the task did
    #[arg(short, long)]
    pub wait: bool,
    /// Submit each line of standard input that is not blank, waiting for room as needed
    #[arg(short, long, conflicts_with = "payload")]
    lines: bool,
    /// Like --lines, but each payload ends with a NUL, as from `find -print0`
    #[arg(short = '0', long, conflicts_with = "payload")]
    pub null: bool,
    /// One of the pool's classes
    #[arg(long)]
    pub class: Option<String>,
    /// Tasks with one key obey the pool's per_key
    #[arg(long)]
    pub key: Option<String>,
    /// Start no sooner than this from now, such as 30s
    #[arg(long, value_name = "DURATION")]
    pub delay: Option<Span>,
    /// One of the pool's callbacks, which is told the outcome
    #[arg(long, value_name = "NAME")]
    pub callback: Option<String>,
    /// Makes the command safe to repeat. With --lines, each line's key is KEY:NUMBER
    #[arg(long, value_name = "KEY")]
    pub idempotency_key: Option<String>,
    /// The payload's media type, which a url pool passes on
    #[arg(long, value_name = "TYPE")]
    pub content_type: Option<String>,
}

pub async fn run(args: Args, options: &Options) -> Result<()> {
    let client = Client::find(options).await?;
    if args.lines || args.null {
        return lines::run(&client, &args, options.json).await;
    }
    let Args { pool, payload, class, key, delay, callback, .. } = args;
    let pool = format!("/v1/pools/{}", segment(&pool));
    let payload = match payload {
        Some(payload) => payload.into_vec(),
        None if std::io::stdin().is_terminal() => {
            return Err(Exit::Usage.because("give a payload as an argument, or on standard input"));
        }
        None => read_payload(client.get::<Pool>(&pool).await?.max_payload)?,
    };
    let query = query(&SubmitQuery { class, key, delay, callback, wait: None });
    let headers =
        [("idempotency-key", &args.idempotency_key), ("content-type", &args.content_type)];
    let headers: Vec<_> =
        headers.iter().filter_map(|(name, value)| Some((*name, value.as_deref()?))).collect();
    let answer =
        client.send(Method::POST, &format!("{pool}/tasks?{query}"), &headers, payload).await?;
    let task: Task = answer.json().await?;
    if !args.wait {
        return Ok(if options.json {
            term::json(&task)
        } else {
            term::say(&term::line(&task.id))
        }?);
    }
    let id = &task.id;
    tokio::select! {
        result = Printer::wait_for(&client, std::slice::from_ref(id), options.json) => result,
        _ = tokio::signal::ctrl_c() => Err(Exit::Interrupted.because(format!(
            "interrupted; the task goes on: see `hotpool wait {id}` or `hotpool cancel {id}`"
        ))),
    }
}

fn read_payload(limit: usize) -> Result<Vec<u8>> {
    let mut payload = Vec::new();
    let mut input = std::io::stdin().take(limit as u64 + 1);
    input.read_to_end(&mut payload).context("cannot read the input")?;
    if payload.len() > limit {
        let message = format!("the payload is over the pool's max_payload of {limit} bytes");
        return Err(Exit::Refused.because(message));
    }
    Ok(payload)
}
