//! What a reload did, and what the file's state is.

use std::fmt;
use std::path::PathBuf;
use std::time::SystemTime;

use crate::config::{Change, ConfigError};

/// Stands in the cause of a refusal after which a pool has no worker process.
pub(crate) const LEFT_NO_WORKER: &str = "failed and left no worker";

/// What is the case after a refusal, given as text since that is all that a client has of it.
pub(crate) fn after_refusal(refusal: &str) -> &'static str {
    match refusal.contains(LEFT_NO_WORKER) {
        true => "the new settings were not applied",
        false => "still running the previous settings",
    }
}

/// What an accepted reload changed. It displays as a line for each pool.
#[derive(Debug, Clone, PartialEq, Default)]
#[non_exhaustive]
pub struct Report {
    /// The SHA-256 of the file, in hex.
    pub hash: String,
    /// Changes under `[service]`.
    pub service: Vec<Change>,
    /// The pools that were touched.
    pub pools: Vec<PoolChange>,
    /// What is amiss, although the file was accepted.
    pub warnings: Vec<ConfigError>,
}

impl Report {
    /// Whether nothing changed.
    pub fn is_empty(&self) -> bool {
        self.service.is_empty() && self.pools.is_empty()
    }

    /// One line for the service, if it changed, and one for each pool.
    pub fn lines(&self) -> Vec<String> {
        let service = self.service.iter().map(|change| format!("service: {change}"));
        service.chain(self.pools.iter().map(PoolChange::to_string)).collect()
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_empty() {
            f.write_str("no change")
        } else {
            f.write_str(&self.lines().join("\n"))
        }
    }
}

/// What a reload did to one pool. It displays as
/// `thumbnails: workers 8 -> 16, generation 3, 412 queued tasks carried over`.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct PoolChange {
    /// The pool's name.
    pub pool: String,
    /// What happened to it.
    pub action: Action,
    /// The settings that differ.
    pub changes: Vec<Change>,
    /// Its generation afterwards. `None` in a preview.
    pub generation: Option<u64>,
    /// Queued tasks that passed to that generation, or that a removed pool has yet to run.
    pub carried: usize,
    /// Tasks left running in the generation before.
    pub draining: usize,
    /// Whether it was removed while paused, so that its backlog waits for its return.
    pub(super) paused: bool,
    /// What its figures count.
    pub(super) noun: &'static str,
}

impl PoolChange {
    /// An action with no changed settings and no figures.
    pub fn new(pool: &str, action: Action) -> Self {
        let (pool, changes) = (pool.to_owned(), Vec::new());
        Self {
            pool,
            action,
            changes,
            generation: None,
            carried: 0,
            draining: 0,
            paused: false,
            noun: "task",
        }
    }
}

/// What happened to a pool.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Action {
    /// It is new in the file.
    Added,
    /// Its settings differ.
    Changed,
    /// It got a new generation on request.
    Restarted,
    /// It left the file, so it accepts no more and finishes its backlog.
    Removed,
    /// It came back to the file, and carries on.
    Returned,
}

impl Action {
    /// The name in lower case.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Added => "added",
            Self::Changed => "changed",
            Self::Restarted => "restarted",
            Self::Removed => "removed",
            Self::Returned => "returned",
        }
    }
}

impl fmt::Display for PoolChange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let action = (self.action != Action::Changed).then(|| self.action.as_str().to_owned());
        let mut parts = Vec::from_iter(action);
        parts.extend(self.changes.iter().map(Change::to_string));
        let removed = self.action == Action::Removed;
        if let Some(generation) = self.generation.filter(|_| !removed) {
            parts.push(format!("generation {generation}"));
        }
        if self.carried > 0 {
            let tasks = format!("{}{}", self.noun, if self.carried == 1 { "" } else { "s" });
            let fate = match removed {
                true if self.paused => "kept until it returns, since it is paused",
                true => "left to finish",
                false => "carried over",
            };
            parts.push(format!("{} queued {tasks} {fate}", self.carried));
        }
        write!(f, "{}: {}", self.pool, parts.join(", "))
    }
}

/// What asked for a reload.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Trigger {
    /// The file changed.
    File,
    /// SIGHUP.
    Signal,
    /// A call of [`Reloader::reload`](super::Reloader::reload).
    Request,
}

impl Trigger {
    /// The name in lower case.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::File => "file",
            Self::Signal => "signal",
            Self::Request => "request",
        }
    }
}

/// A reload that changed something or was refused.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Record {
    /// When it ended.
    pub at: SystemTime,
    /// What asked for it.
    pub trigger: Trigger,
    /// What it changed, or why it changed nothing.
    pub result: Result<Report, ConfigError>,
}

/// The state of the watched file.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Status {
    /// The file's absolute path, with symlinks kept.
    pub path: PathBuf,
    /// The SHA-256 of the applied file, in hex.
    pub hash: String,
    /// When that file was applied.
    pub applied_at: SystemTime,
    /// Why the file now on disk was refused, if it was.
    pub error: Option<ConfigError>,
    /// Reloads that changed something.
    pub applied: u64,
    /// Reloads that were refused.
    pub refused: u64,
    /// The last 50 of both, oldest first.
    pub history: Vec<Record>,
    /// The saves that wait for something to start, oldest first.
    pub pending: Vec<Pending>,
    /// What is amiss in the latest file that was accepted.
    pub warnings: Vec<ConfigError>,
}

/// A save or a restart that is not yet in effect. It displays as a sentence.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Pending {
    /// When it began.
    pub since: SystemTime,
    /// The pools that are not yet ready for it.
    pub pools: Vec<String>,
}

impl fmt::Display for Pending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (seconds, pools) =
            (self.since.elapsed().unwrap_or_default().as_secs(), self.pools.join(", "));
        write!(
            f,
            "a reload has waited {seconds}s for the workers of {pools}; later saves do not wait for it"
        )
    }
}
