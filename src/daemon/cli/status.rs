//! `hotpool status`

use std::io::IsTerminal;
use std::time::Duration;

use anyhow::Result;
use console::style;
use indicatif::HumanBytes;

use super::client::{Client, segment};
use super::exit::Exit;
use super::machines;
use super::options::GlobalOptions;
use super::term;
use crate::daemon::wire::{Adaptive, Key, Latency, LimitedBy, Pool, Status};
use crate::reload::after_refusal;
use crate::sched::ADAPTIVE_OWNER;

/// Show what each pool is doing, and what to change
#[derive(clap::Args)]
#[command(after_help = "Examples:
  hotpool status --watch
  hotpool status --json | jq .pools.checksum.queued")]
pub struct Args {
    /// Only this pool
    pool: Option<String>,
    /// Show it again every second, until Ctrl-C
    #[arg(short, long)]
    watch: bool,
}

pub async fn run(args: Args, options: &GlobalOptions) -> Result<()> {
    let client = Client::find(options).await?;
    // The pool's own route is refused in an overload, so it is asked only to explain a wrong name.
    if let Some(pool) = &args.pool
        && !client.status().await?.pools.contains_key(pool)
    {
        client.get::<Pool>(&format!("/v1/pools/{}", segment(pool))).await?;
    }
    let redraw = args.watch && !options.json && std::io::stdout().is_terminal();
    loop {
        let text = match client.status().await {
            Ok(mut status) => {
                status.pools.retain(|name, _| args.pool.as_ref().is_none_or(|only| only == name));
                if options.json { term::json_text(&status) } else { render(&status) }
            }
            Err(error) if !args.watch || Exit::of(&error) == Exit::Denied => return Err(error),
            Err(error) if options.json => {
                term::json_text(&serde_json::json!({ "error": error.to_string() }))
            }
            Err(error) => style(term::line(&error.to_string())).red().bold().to_string(),
        };
        if redraw {
            // Home, then each line over the old one, so that nothing flickers.
            term::say(&format!(
                "\x1b[H{}\x1b[J",
                text.lines().map(|line| format!("\x1b[2K{line}\n")).collect::<String>()
            ))?;
        } else {
            term::say(&text)?;
        }
        if !args.watch {
            return Ok(());
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

fn render(status: &Status) -> String {
    let alarm = |title: &str, text: &str| {
        format!("{}{}\n", style(title).red().bold(), term::indented(text))
    };
    let mut lines = Vec::new();
    if let Some(error) = &status.config.error {
        lines.push(alarm(&format!("THE FILE WAS REFUSED; {}", after_refusal(error)), error));
    }
    if let Some(error) = &status.journal_error {
        lines.push(alarm("THE JOURNAL CANNOT BE WRITTEN; submits are refused", error));
    }
    if let Some(loss) = &status.journal_loss {
        lines.push(alarm("UNFINISHED TASKS WERE LOST", loss));
    }
    let hidden = status.hidden_backlogs.iter();
    lines.extend(hidden.map(|notice| alarm("A SHARED BACKLOG IS OUT OF SIGHT", notice)));
    if status.stopping {
        lines.push(alarm(
            "STOPPING",
            "running tasks are finishing; the backlog waits for the next start",
        ));
    }
    let heading = [
        "POOL",
        "RUNNING",
        "QUEUED",
        "IN/S",
        "OUT/S",
        "WAIT P50/P99",
        "RUN P50/P99",
        "OK",
        "FAILED",
        "REFUSED",
    ];
    lines.push(term::table(heading, &Vec::from_iter(status.pools.values().map(row))));
    lines.push(String::new());
    for pool in status.pools.values() {
        let name = term::line(&pool.name);
        lines.extend(notes(pool).iter().map(|note| format!("{name}: {}", term::line(note))));
        let advice = pool.advice.iter().map(|advice| style(term::line(advice)).yellow());
        lines.extend(advice.map(|advice| format!("{name}: {advice}")));
    }
    let dropped = (status.log_lines_dropped > 0).then(|| {
        format!(
            "{} dropped, since stderr was not read fast enough",
            term::count(status.log_lines_dropped, "log line")
        )
    });
    let warnings = status.config.pending.iter().chain(&status.config.warnings).chain(&dropped);
    lines.extend(warnings.map(|warning| style(term::line(warning)).yellow().to_string()));
    let (bytes, size) = (status.backlog_bytes, status.backlog_size);
    let backlog =
        format!("the backlog takes {} of backlog_size, {}", HumanBytes(bytes), HumanBytes(size));
    if bytes > size / 2 {
        lines.push(style(format!("{backlog}; at that, submits are refused")).yellow().to_string());
    } else if bytes >= 1 << 20 {
        lines.push(backlog);
    }
    for orphan in &status.orphaned {
        let (name, tasks) = (term::line(&orphan.pool), term::count(orphan.tasks, "task"));
        lines.push(format!("{name}: not in the file; keeping {tasks} until it returns"));
    }
    if let Some(last) = status.config.reloads.iter().rfind(|reload| !reload.changes.is_empty()) {
        let age = term::age(last.at);
        let changes = last.changes.iter().map(|change| term::line(&change.summary));
        lines.extend(changes.map(|change| format!("reloaded {age} ago: {change}")));
    }
    let Status { version, pid, config, .. } = status;
    let footer = format!(
        "hotpool {version}, pid {pid}, up {}, {}",
        term::age(status.started_at),
        config.path
    );
    lines.push(style(term::line(&footer)).dim().to_string());
    lines.join("\n")
}

fn row(pool: &Pool) -> [String; 10] {
    let (recent, totals) = (&pool.recent, &pool.totals);
    let rate = |rate: f64| format!("{rate:.*}", usize::from(rate > 0.0 && rate < 10.0));
    let times = |times: Option<Latency>| match times {
        Some(times) => {
            format!("{}/{}", term::seconds(times.p50_seconds), term::seconds(times.p99_seconds))
        }
        None => "-".into(),
    };
    let queued = pool.queued.saturating_sub(pool.queued_at_gate);
    let red_if = |bad: bool, text: String| if bad { style(text).red().to_string() } else { text };
    [
        term::line(&pool.name),
        format!("{}/{}", pool.running, pool.workers),
        red_if(queued >= pool.queue.max(1), format!("{queued}/{}", pool.queue)),
        rate(recent.accepted_per_second),
        rate(recent.ended_per_second),
        times(recent.wait),
        times(recent.run),
        totals.succeeded.to_string(),
        red_if(recent.failed_per_second > 0.0, totals.failed.to_string()),
        red_if(recent.rejected_per_second > 0.0, totals.rejected.to_string()),
    ]
}

/// What the table has no column for.
fn notes(pool: &Pool) -> Vec<String> {
    let mut notes = Vec::from_iter(pool.gate.iter().map(|address| format!("gate on {address}")));
    if let Some(hold) = &pool.hold {
        let until = hold.remaining_seconds.map(|left| format!(" for {} more", term::seconds(left)));
        notes.push(format!("HELD{}: {}", until.unwrap_or_default(), hold.reason));
    } else if let Some(LimitedBy { owner, reason }) = &pool.limited_by
        && !pool.paused
        && owner != ADAPTIVE_OWNER
    {
        let reason = reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
        notes.push(format!(
            "LIMITED to {} of {} workers by the {owner}{reason}",
            pool.limit, pool.workers
        ));
    }
    if let Some(Adaptive { limit, reason, moved_seconds_ago, .. }) = &pool.adaptive {
        let ago = moved_seconds_ago.map(|ago| format!(" ({} ago)", term::seconds(ago)));
        notes.push(format!("adaptive limit {limit}: {reason}{}", ago.unwrap_or_default()));
    }
    if pool.removed && pool.paused {
        notes.push(format!(
            "removed from the file while paused; put it back to run its backlog, \
             or end that with `hotpool cancel --pool {}`",
            pool.name
        ));
    } else if pool.removed {
        notes.push("removed from the file, and finishing its backlog".into());
    }
    notes.extend(pool.old_generations.iter().map(|old| {
        let (tasks, oldest) =
            (term::count(old.running as u64, pool.noun()), term::seconds(old.oldest_seconds));
        format!(
            "generation {} is draining {tasks}, the oldest running for {oldest}",
            old.generation
        )
    }));
    let callbacks = &pool.callbacks;
    let failing = callbacks.failing.iter();
    notes.extend(failing.map(|(name, cause)| format!("callback {name} IS FAILING: {cause}")));
    if callbacks.undelivered > 0 {
        let outcomes = term::count(callbacks.undelivered, "outcome");
        let size = indicatif::HumanBytes(callbacks.undelivered_bytes);
        notes.push(format!("{outcomes} ({size}) not yet delivered to a callback"));
    }
    if callbacks.given_up > 0 {
        let (outcomes, name) = (term::count(callbacks.given_up, "outcome"), &pool.name);
        notes.push(format!("gave up on delivering {outcomes}; see `hotpool undelivered {name}`"));
    }
    notes.extend(pool.shared.iter().flat_map(machines::notes));
    let counts = [
        (pool.queued_at_gate as u64, "in the gate's own queue"),
        (pool.scheduled as u64, "delayed or backing off"),
        (pool.blocked as u64, "waiting for room"),
        (pool.caller_running as u64, "running on their callers' time"),
        (pool.totals.dropped, "dropped"),
        (pool.totals.expired, "expired"),
        (pool.totals.cancelled, "cancelled"),
    ];
    let counts = counts.iter().filter(|(count, _)| *count > 0);
    let counts: Vec<_> = counts.map(|(count, what)| format!("{count} {what}")).collect();
    notes.extend((!counts.is_empty()).then(|| counts.join(", ")));
    notes.extend(key_notes(pool));
    notes
}

/// A line for each of the first few keys that are held, and of the busiest.
fn key_notes(pool: &Pool) -> Vec<String> {
    const SHOWN: usize = 5;
    let mut notes = Vec::from_iter(pool.held_keys.iter().take(SHOWN).filter_map(|key| {
        let hold = key.hold.as_ref()?;
        let left = term::seconds(hold.remaining_seconds?);
        Some(format!("key {:?} HELD for {left} more: {}", key.key, hold.reason))
    }));
    if pool.held_key_count > SHOWN {
        notes.push(format!("{} keys are held in all", pool.held_key_count));
    }
    notes.extend(pool.keys.iter().take(SHOWN).map(busy_key));
    if pool.key_count > SHOWN {
        notes.push(format!("{} keys have tasks in all", pool.key_count));
    }
    notes
}

fn busy_key(key: &Key) -> String {
    let queue = key.queue.map(|queue| format!("/{queue}")).unwrap_or_default();
    let mut note =
        format!("key {:?}: {} running, {}{queue} queued", key.key, key.running, key.queued);
    let others = [(key.scheduled, "delayed or backing off"), (key.blocked, "waiting for room")];
    note.extend(
        others
            .iter()
            .filter(|(count, _)| *count > 0)
            .map(|(count, what)| format!(", {count} {what}")),
    );
    note.extend(key.waits_for.iter().map(|limit| format!("; waits for {limit}")));
    note
}
