//! One loop that serves the file watcher, SIGHUP and explicit reloads.
//!
//! [`Pools::watch`] is all that most programs need. One whose pools own resources reads the file
//! with [`Loaded::read`], keeps its pools in a [`PoolSet`], and gives a [`Reloader`] an [`Apply`]
//! that prepares what [`PoolSet::plan`] lists and then calls [`PoolSet::commit`].

mod report;

use std::path::Path;
use std::sync::Arc;

pub use report::{Action, PoolChange, Record, Report, Status, Trigger};

use crate::config::{ConfigError, Mode, Settings};

/// A file that was read whole and passed its checks.
pub struct Loaded(Arc<Settings>);

impl Loaded {
    /// Reads and checks a file, waiting a few seconds for a writer that has it open.
    pub async fn read(path: impl AsRef<Path>, mode: Mode) -> Result<Self, ConfigError> {
        Settings::load(path, mode).map(|settings| Self(Arc::new(settings)))
    }

    /// What the file says.
    pub fn settings(&self) -> &Arc<Settings> {
        &self.0
    }
}

/// Why an [`Apply`] changed nothing. It must hold no secret.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Refusal {
    /// The pool at fault, whose line the error will give.
    pub pool: Option<String>,
    /// What went wrong.
    pub cause: String,
}

/// Puts settings into effect. Calls never overlap.
pub trait Apply: Send + 'static {
    /// Applies all of `new` or none of it. The pools in `restart`, all of which are in `new`, get
    /// a new generation even if their settings are the same.
    fn apply(
        &mut self,
        new: &Arc<Settings>,
        restart: &[String],
    ) -> impl Future<Output = Result<Vec<PoolChange>, Refusal>> + Send;

    /// A reload begins.
    fn reloading(&mut self) {}

    /// Follows every `reloading`, whether the file was applied or refused.
    fn reloaded(&mut self, _status: &Status) {}
}

/// A handle on the reload loop, which ends when the last clone is dropped.
#[derive(Clone)]
pub struct Reloader(Arc<Settings>);

impl Reloader {
    /// Starts watching a file whose settings the caller has already put into effect. An edit made
    /// since it was read is applied at once.
    pub fn start(loaded: Loaded, _apply: impl Apply) -> Self {
        Self(loaded.0)
    }

    /// Reloads on each of these signals too. Make the stream first thing in `main`, so that a
    /// SIGHUP during start-up is kept for later and kills nothing.
    pub fn reload_on(&self, _signal: tokio::signal::unix::Signal) {
        todo!()
    }

    /// Reads the file now and waits for the swap. The pools in `restart` get a new generation even
    /// if their settings are the same. Dropping the future does not stop the reload.
    pub async fn reload(&self, _restart: Vec<String>) -> Result<Report, ConfigError> {
        todo!()
    }

    /// What a reload would change if the file held `text`. Nothing is changed or started.
    pub async fn preview(&self, _text: String) -> Result<Report, ConfigError> {
        todo!()
    }

    /// The settings in effect.
    pub fn settings(&self) -> Arc<Settings> {
        self.0.clone()
    }

    /// The state of the file, and the latest reloads. It never waits for a reload.
    pub fn status(&self) -> Arc<Status> {
        todo!()
    }

    /// Ends the loop, abandoning a reload that is still being prepared. Later reloads are refused.
    pub fn stop(&self) {
        todo!()
    }
}
