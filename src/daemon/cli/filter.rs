//! The flags that choose tasks, and the requests that read what they choose.

use std::collections::HashSet;

use anyhow::Result;
use serde::{Serialize, Serializer};

use super::client::{Client, query};
use super::exit::Exit;
use super::term;
use crate::daemon::backend::States;
use crate::daemon::wire::{Code, Count, MAX_PAGE, Moment, Problem, StateName, Task, TaskPage};

#[derive(Clone, Default, clap::Args, Serialize)]
#[group(id = "filter")]
#[command(next_help_heading = "Which tasks")]
pub struct FilterFlags {
    /// Only those in this state, or in one of several with commas between them
    #[arg(short, long, value_delimiter = ',')]
    #[serde(skip_serializing_if = "Vec::is_empty", serialize_with = "with_commas")]
    pub state: Vec<StateName>,
    /// Only those that have this label
    #[arg(long, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub label: Option<String>,
    /// Only those that have this key
    #[arg(long)]
    pub key: Option<String>,
    /// Only those that ended or, if unfinished, were accepted since then: 15m, 2027-01-04 (in UTC) or 2027-01-04T15:00:00+01:00
    #[arg(long, value_name = "TIME")]
    pub since: Option<Moment>,
    /// The same for before then
    #[arg(long, value_name = "TIME")]
    pub until: Option<Moment>,
}

fn with_commas<S: Serializer>(states: &[StateName], serializer: S) -> Result<S::Ok, S::Error> {
    States::of(states).serialize(serializer)
}

impl FilterFlags {
    pub fn is_empty(&self) -> bool {
        query(self).is_empty()
    }

    /// Fails if the tasks are chosen only by state or time, which would reach every pool.
    pub fn check_scope(&self, has_pool: bool) -> Result<()> {
        if has_pool || self.is_empty() || !self.only_terms().is_empty() {
            return Ok(());
        }
        Err(Exit::Usage.because("--state, --since and --until also need --pool, --label or --key"))
    }

    pub fn in_states(&self, states: States) -> Self {
        Self { state: states.iter().collect(), ..self.clone() }
    }

    /// The conditions that a task meets for life.
    pub fn only_terms(&self) -> Self {
        Self { label: self.label.clone(), key: self.key.clone(), ..Self::default() }
    }

    /// Fails if no task at all has the label and the key, since a mistyped one must not pass for
    /// work that is done.
    pub async fn check_terms(&self, client: &Client, pool: Option<&str>) -> Result<()> {
        let terms = self.only_terms();
        if terms.is_empty() {
            return Ok(());
        }
        let mut pages = terms.pages(pool);
        while let Some(tasks) = pages.next(client, 1).await? {
            if !tasks.is_empty() {
                return Ok(());
            }
        }
        pages.check_whole()?;
        Err(Exit::Refused.because("no task matches, or none is retained any more"))
    }

    /// The command that does `verb` to these tasks, as a shell takes it.
    pub fn command(&self, verb: &str, pool: Option<&str>) -> String {
        let states = Vec::from_iter(self.state.iter().map(|state| state.as_str())).join(",");
        let flags = [
            ("pool", pool.map(String::from)),
            ("label", self.label.clone()),
            ("key", self.key.clone()),
            ("state", Some(states).filter(|states| !states.is_empty())),
            ("since", self.since.map(|since| since.to_string())),
            ("until", self.until.map(|until| until.to_string())),
        ];
        let flag = |(name, value): (&str, Option<String>)| {
            let value = term::line(&value?);
            let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.,:".contains(c);
            Some(match value.chars().all(is_plain) && value.starts_with(|c| c != '-') {
                true => format!(" --{name} {value}"),
                false => format!(" --{name}='{}'", value.replace('\'', r"'\''")),
            })
        };
        format!("hotpool {verb}{}", String::from_iter(flags.into_iter().filter_map(flag)))
    }

    fn list_path(&self, pool: Option<&str>) -> String {
        format!("/v1/tasks?{}&{}", query(self), query(&[("pool", pool)]))
    }

    pub fn pages(&self, pool: Option<&str>) -> Pages {
        Pages { path: self.list_path(pool), after: Some(None), is_partial: false }
    }

    /// The daemon's count, which may be partial.
    pub async fn quick_count(&self, client: &Client, pool: Option<&str>) -> Result<Count> {
        let page: TaskPage =
            client.get(&format!("{}&limit=1&count=true", self.list_path(pool))).await?;
        Ok(page.count.unwrap_or_default())
    }

    pub async fn count(&self, client: &Client, pool: Option<&str>) -> Result<u64> {
        if let Count { total, exact: true, .. } = self.quick_count(client, pool).await? {
            return Ok(total);
        }
        let (mut pages, mut ids) = (self.pages(pool), HashSet::new());
        while let Some(tasks) = pages.next(client, usize::MAX).await? {
            ids.extend(tasks.into_iter().map(|task| task.id));
        }
        pages.check_whole().map(|()| ids.len() as u64)
    }
}

/// A list, a page at a time.
pub struct Pages {
    path: String,
    /// `None` after the last page.
    after: Option<Option<String>>,
    is_partial: bool,
}

impl Pages {
    /// Up to `most` more tasks, which may be none, or `None` after the last.
    pub async fn next(&mut self, client: &Client, most: usize) -> Result<Option<Vec<Task>>> {
        let Some(after) = &self.after else { return Ok(None) };
        let (limit, after) = (most.min(MAX_PAGE as usize), query(&[("after", after)]));
        let page: TaskPage = client.get(&format!("{}&limit={limit}&{after}", self.path)).await?;
        self.after = page.next.map(Some);
        self.is_partial |= page.partial;
        Ok(Some(page.tasks))
    }

    /// Fails, as a request that may pass later does, if a page has left out some pools.
    pub fn check_whole(&self) -> Result<()> {
        let why = "the shared pools cannot be searched while NATS is away";
        if self.is_partial { Err(Problem::new(Code::Unavailable, why).into()) } else { Ok(()) }
    }
}

/// The pool that is named or, with none, all those of the file and, if wanted, those that have
/// left it with tasks.
pub async fn pools(
    client: &Client,
    named: Option<String>,
    with_removed: bool,
) -> Result<Vec<String>> {
    if let Some(pool) = named {
        return Ok(vec![pool]);
    }
    let status = client.status().await?;
    let known = status.pools.into_iter().map(|(name, pool)| (name, pool.removed));
    let all = known.chain(status.orphaned.into_iter().map(|orphaned| (orphaned.pool, true)));
    let wanted = all.filter(|(_, is_removed)| with_removed || !is_removed).map(|(name, _)| name);
    Ok(std::collections::BTreeSet::from_iter(wanted).into_iter().collect())
}

impl clap::ValueEnum for StateName {
    fn value_variants<'a>() -> &'a [Self] {
        &Self::ALL
    }

    fn to_possible_value(&self) -> Option<clap::builder::PossibleValue> {
        Some(self.as_str().into())
    }
}
