//! `hotpool submit`

use std::ffi::OsString;
use std::io::{IsTerminal, Read};
use std::os::unix::ffi::OsStringExt;

use anyhow::{Context, Result};
use hyper::Method;

use super::client::{Client, Reconnect, new_idempotency_key, query, segment};
use super::exit::{Exit, may_pass};
use super::flags::TaskFlags;
use super::options::GlobalOptions;
use super::outcomes::Printer;
use super::{input, lines, term};
use crate::daemon::wire::Task;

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
    pool: String,
    /// The payload [default: standard input]
    payload: Option<OsString>,
    /// Wait for the end, print the output, and fail if the task did
    #[arg(short, long)]
    wait: bool,
    /// Submit each line of standard input that is not blank, waiting for room as needed
    #[arg(short, long, conflicts_with = "payload")]
    lines: bool,
    /// Like --lines, but each payload ends with a NUL, as from `find -print0`
    #[arg(short = '0', long, conflicts_with = "payload")]
    null: bool,
    /// Each payload is a path: make it absolute, since the pool runs in a folder of its own
    #[arg(long)]
    paths: bool,
    #[command(flatten)]
    task: TaskFlags,
}

pub async fn run(args: Args, options: &GlobalOptions) -> Result<()> {
    let client = Client::find(options).await?;
    if args.lines || args.null {
        let Args { pool, wait, null, paths, task, .. } = args;
        return lines::run(&client, &lines::Args { pool, wait, null, paths, task }, options.json)
            .await;
    }
    let Args { pool, payload, .. } = args;
    let payload = match payload {
        Some(payload) => payload.into_vec(),
        None if std::io::stdin().is_terminal() => {
            return Err(Exit::Usage.because("give a payload as an argument, or on standard input"));
        }
        None => read_payload(client.room(&pool, None).await?.max_payload)?,
    };
    let payload = match args.paths {
        true => input::absolute(payload.strip_suffix(b"\n").unwrap_or(&payload))
            .map_err(|error| Exit::Usage.because(format!("the payload is not a path: {error}")))?,
        false => payload,
    };
    let labels = Vec::from_iter(args.task.labels.iter().map(|label| ("label", label)));
    let query = [query(&args.task.query()), query(&labels)].join("&");
    let given = args.task.idempotency_key.is_some();
    let key = args.task.idempotency_key.unwrap_or_else(new_idempotency_key);
    let mut headers = vec![("idempotency-key", key.as_str())];
    headers.extend(args.task.content_type.as_deref().map(|kind| ("content-type", kind)));
    let (path, mut reconnect, mut unsure) =
        (format!("/v1/pools/{}/tasks?{query}", segment(&pool)), Reconnect::default(), false);
    let task: Task = loop {
        let sent = async {
            client.send(Method::POST, &path, &headers, payload.clone()).await?.json().await
        };
        let sent = sent.await;
        // A refusal is reported at once. Only a lost answer leaves the task's fate unknown.
        unsure |= sent
            .as_ref()
            .is_err_and(|error| Exit::of(error) == Exit::Unreachable && may_pass(error));
        if !unsure {
            break sent?;
        }
        let repeat = if given { String::new() } else { format!(" with --idempotency-key {key}") };
        let advice = || format!("the task may have been accepted, so repeat the command{repeat}");
        if let Some(task) = reconnect.ride(sent).await.with_context(advice)? {
            break task;
        }
    };
    if !args.wait {
        return Ok(if options.json {
            term::json(&task)
        } else {
            term::say(&term::line(&task.id))
        }?);
    }
    let id = &task.id;
    tokio::select! {
        result = Printer::wait_for(&client, std::slice::from_ref(id), options.json) => {
            result.map_err(|error| match Exit::of(&error) {
                Exit::Unreachable | Exit::TryLater => {
                    error.context(format!("the task was accepted: see `hotpool wait {id}`"))
                }
                _ => error,
            })
        }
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
