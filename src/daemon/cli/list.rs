//! `hotpool list`

use anyhow::Result;

use super::client::{Client, query};
use super::options::GlobalOptions;
use super::term;
use crate::daemon::wire::{ListQuery, MAX_PAGE, StateName, Task, TaskPage};

/// List tasks, newest first
#[derive(clap::Args)]
#[command(after_help = "Examples:
  hotpool list --state failed
  hotpool list checksum --all --json")]
pub struct Args {
    /// Only this pool's
    pool: Option<String>,
    /// The same as POOL
    #[arg(long = "pool", value_name = "POOL", conflicts_with = "pool", hide = true)]
    named_pool: Option<String>,
    /// Only those in this state
    #[arg(short, long)]
    state: Option<StateName>,
    /// The most to list
    #[arg(short = 'n', long, default_value_t = 50, value_name = "N")]
    limit: usize,
    /// List every one
    #[arg(short, long, conflicts_with = "limit")]
    all: bool,
}

/// A list, a page at a time.
pub struct Pages(Option<ListQuery>);

impl Pages {
    pub fn new(pool: Option<String>, state: Option<StateName>) -> Self {
        Self(Some(ListQuery { pool, state, limit: None, after: None }))
    }

    /// Up to `most` more tasks, which may be none, or `None` after the last.
    pub async fn next(&mut self, client: &Client, most: usize) -> Result<Option<Vec<Task>>> {
        let Some(mut asked) = self.0.take() else { return Ok(None) };
        asked.limit = Some(most.min(MAX_PAGE as usize) as u32);
        let page: TaskPage = client.get(&format!("/v1/tasks?{}", query(&asked))).await?;
        self.0 = page.next.map(|next| ListQuery { after: Some(next), ..asked });
        Ok(Some(page.tasks))
    }
}

pub async fn run(args: Args, options: &GlobalOptions) -> Result<()> {
    let client = Client::find(options).await?;
    let mut pages = Pages::new(args.pool.or(args.named_pool), args.state);
    let (mut left, mut rows) = (if args.all { usize::MAX } else { args.limit }, Vec::new());
    // One beyond the limit tells whether the list is whole.
    while let Some(tasks) = pages.next(&client, left.saturating_add(1)).await? {
        for task in tasks.iter().take(left) {
            if options.json { term::json(task)? } else { rows.push(row(task)) }
        }
        let Some(still) = left.checked_sub(tasks.len()) else {
            term::warn(&format!("these are the newest {}; --all lists the rest", args.limit));
            break;
        };
        left = still;
    }
    if !options.json {
        term::say(&term::table(["ID", "POOL", "STATE", "ATTEMPTS", "AGE", "ERROR"], &rows))?;
    }
    Ok(())
}

fn row(task: &Task) -> [String; 6] {
    let error = term::line(task.error.as_deref().unwrap_or_default());
    [
        term::line(&task.id),
        term::line(&task.pool),
        match &task.progress {
            Some(progress) => {
                let state = format!("{} {}", task.state, term::line(&progress.to_string()));
                console::truncate_str(&state, 40, "…").into()
            }
            None => task.state.to_string(),
        },
        task.attempts.to_string(),
        term::age(task.accepted_at),
        console::truncate_str(&error, 80, "…").into(),
    ]
}

impl clap::ValueEnum for StateName {
    fn value_variants<'a>() -> &'a [Self] {
        &Self::ALL
    }

    fn to_possible_value(&self) -> Option<clap::builder::PossibleValue> {
        Some(self.as_str().into())
    }
}
