//! `hotpool list`

use anyhow::Result;

use super::client::Client;
use super::filter::FilterFlags;
use super::options::GlobalOptions;
use super::term;
use crate::daemon::task::STDERR_CUT;
use crate::daemon::wire::{Count, Task};

const HEADING: [&str; 8] = ["ID", "POOL", "STATE", "ATTEMPTS", "AGE", "LABELS", "INPUT", "ERROR"];

/// List tasks, newest first
#[derive(clap::Args)]
#[command(after_help = "Examples:
  hotpool list --state failed --since 1h
  hotpool list --label order-1234
  hotpool list checksum --all --json")]
pub struct Args {
    /// Only this pool's
    pool: Option<String>,
    /// The same as POOL
    #[arg(long = "pool", value_name = "POOL", conflicts_with = "pool", hide = true)]
    named_pool: Option<String>,
    /// The most to list
    #[arg(short = 'n', long, default_value_t = 50, value_name = "N")]
    limit: usize,
    /// List every one
    #[arg(short, long, conflicts_with = "limit")]
    all: bool,
    /// Print only how many there are
    #[arg(long, conflicts_with_all = ["limit", "all"])]
    count: bool,
    #[command(flatten)]
    filter: FilterFlags,
}

pub async fn run(args: Args, options: &GlobalOptions) -> Result<()> {
    let (client, pool) = (Client::find(options).await?, args.pool.or(args.named_pool));
    if args.count {
        return Ok(term::json(&args.filter.count(&client, pool.as_deref()).await?)?);
    }
    let mut pages = args.filter.pages(pool.as_deref());
    let (mut left, mut rows) = (if args.all { usize::MAX } else { args.limit }, Vec::new());
    let mut is_cut = false;
    // One beyond the limit tells whether the list is whole.
    while !is_cut && let Some(tasks) = pages.next(&client, left.saturating_add(1)).await? {
        for task in tasks.iter().take(left) {
            if options.json { term::json(task)? } else { rows.push(row(task)) }
        }
        (is_cut, left) = (tasks.len() > left, left.saturating_sub(tasks.len()));
    }
    if !options.json {
        term::say(&fitted(rows, term::width().unwrap_or(usize::MAX)))?;
    }
    if let Err(partial) = pages.check_whole() {
        term::warn(&format!("this list is not whole: {partial}"));
    }
    if is_cut {
        let Count { total, exact, .. } = args.filter.quick_count(&client, pool.as_deref()).await?;
        let (limit, about) = (args.limit, if exact { "" } else { "at least " });
        term::warn(&format!(
            "these are the newest {limit} of {about}{total}; --all lists the rest"
        ));
    }
    Ok(())
}

fn row(task: &Task) -> [String; 8] {
    let cut = |text: &str, width| console::truncate_str(&term::line(text), width, "…").into();
    [
        term::line(&task.id),
        term::line(&task.pool),
        match &task.progress {
            Some(progress) => cut(&format!("{} {progress}", task.state), 40),
            None => task.state.to_string(),
        },
        task.attempts.to_string(),
        term::age(task.accepted_at),
        cut(&task.labels.join(","), 60),
        term::input(task.input.as_deref().unwrap_or_default(), term::INPUT_WIDTH),
        cut(&cause(task), 160),
    ]
}

/// The table within a width. If it is too wide, each error gets a line of its own, the columns that
/// say least are left out until the inputs have some room, and the inputs are cut to that.
fn fitted(rows: Vec<[String; 8]>, width: usize) -> String {
    const LEAST_INPUT: usize = 24;
    let whole = term::table(HEADING, &rows);
    if whole.lines().all(|line| console::measure_text_width(line) <= width) {
        return whole;
    }
    let mut rows =
        Vec::from_iter([HEADING.map(String::from)].into_iter().chain(rows).map(Vec::from));
    let errors = Vec::from_iter(rows.iter_mut().filter_map(Vec::pop));
    let mut spare = ["ATTEMPTS", "AGE", "POOL", "LABELS"].into_iter();
    let room = loop {
        let input = rows[0].len() - 1;
        let before = (0..input).map(|column| term::column_width(&rows, column) + term::GAP.len());
        let room = width.saturating_sub(before.sum());
        let is_enough = room >= LEAST_INPUT.min(term::column_width(&rows, input));
        let Some(name) = spare.next().filter(|_| !is_enough) else { break room };
        let column = rows[0].iter().position(|it| it == name).expect("it is in the heading");
        rows.iter_mut().for_each(|row| drop(row.remove(column)));
    };
    for input in rows.iter_mut().filter_map(|row| row.last_mut()) {
        *input = term::input(input, room);
    }
    let mut lines = Vec::new();
    for (number, (line, error)) in term::aligned(&rows).into_iter().zip(errors).enumerate() {
        lines.push(line);
        if number > 0 && !error.is_empty() {
            lines.push(console::truncate_str(&format!("  {error}"), width, "…").into());
        }
    }
    lines.join("\n")
}

/// An exit code alone does not say why. Some programs give the cause on their first line of stderr,
/// and some on their last, so both follow the error.
fn cause(task: &Task) -> String {
    let Some(error) = &task.error else { return String::new() };
    let stderr = task.stderr.as_deref().unwrap_or_default();
    let lines = stderr.lines().map(str::trim);
    let mut lines = lines.filter(|line| !line.is_empty() && !error.contains(line));
    match (lines.next(), lines.next_back()) {
        (_, Some(last)) if stderr.starts_with(STDERR_CUT) => format!("{error}: {last}"),
        (Some(first), Some(last)) => {
            format!("{error}: {} … {last}", console::truncate_str(first, 60, ""))
        }
        (Some(only), None) => format!("{error}: {only}"),
        (None, _) => error.clone(),
    }
}
