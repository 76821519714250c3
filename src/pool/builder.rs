//! Building a pool with more than its settings.

use std::any::Any;
use std::sync::Arc;

use tokio::runtime::Handle;

use super::dispatcher::{Dispatcher, Spawners};
use super::error::BuildError;
use super::generation::Resources;
use super::handle::Pool;
use super::runtime::Executor;
use super::{timer, worker};
use crate::sched::Config;

/// A pool that is yet to be built, from [`Pool::builder`].
#[derive(Debug)]
#[must_use = "call build"]
pub struct Builder {
    config: Config,
    name: String,
    resources: Resources,
    runtime: Option<Handle>,
}

impl Pool {
    /// A pool on the current tokio runtime.
    pub fn new(config: Config) -> Result<Self, BuildError> {
        Self::builder(config).build()
    }

    /// For a pool with a name, resources or a runtime of its own.
    pub fn builder(config: Config) -> Builder {
        Builder { config, name: "pool".into(), resources: None, runtime: None }
    }
}

impl Builder {
    /// Names the pool in logs and metrics. Default `pool`.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.name = name.into();
        self
    }

    /// Gives the first generation resources; see [`Pool::reconfigure_with`].
    pub fn resources(mut self, resources: Arc<impl Any + Send + Sync>) -> Self {
        self.resources = Some(resources);
        self
    }

    /// Runs the tasks on this runtime rather than the current one. If it shuts down, the pool
    /// closes and its tasks end as cancelled; an idle or paused pool may find out only at its next start.
    pub fn runtime(mut self, runtime: Handle) -> Self {
        self.runtime = Some(runtime);
        self
    }

    /// Builds the pool. It spawns nothing until it has tasks.
    pub fn build(self) -> Result<Pool, BuildError> {
        self.config.check()?;
        let executor = Executor::new(self.runtime).ok_or(BuildError::NoRuntime)?;
        let Config { timeout, queue_timeout, submit_timeout, rate, rate_per_key, .. } = self.config;
        let timed = timeout.or(queue_timeout).or(submit_timeout).is_some()
            || rate.or(rate_per_key).is_some();
        if timed && !executor.has_timers() {
            return Err(BuildError::NoTimers);
        }
        let spawners = Spawners { worker: worker::spawn, timer: timer::spawn };
        let Self { name, config, resources, .. } = self;
        Ok(Pool::from_dispatcher(Dispatcher::new(name, config, resources, executor, spawners)))
    }
}
