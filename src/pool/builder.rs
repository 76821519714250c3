//! Building a pool with more than its settings.

use std::any::Any;
use std::sync::Arc;

use tokio::runtime::Handle;

use super::generation::Resources;
use super::runtime::Executor;
use super::shared::Shared;
use super::{BuildError, Owner, Pool};
use crate::Config;

/// A pool that is yet to be built, from [`Pool::builder`].
#[derive(Debug)]
#[must_use = "call build"]
pub struct Builder {
    config: Config,
    name: String,
    resources: Resources,
    runtime: Option<Handle>,
}

impl Builder {
    pub(super) fn new(config: Config) -> Self {
        Self { config, name: "pool".into(), resources: None, runtime: None }
    }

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
    /// closes and its tasks end as cancelled; an idle or paused pool finds out at its next start.
    pub fn runtime(mut self, runtime: Handle) -> Self {
        self.runtime = Some(runtime);
        self
    }

    /// Builds the pool. It spawns nothing until it has tasks.
    pub fn build(self) -> Result<Pool, BuildError> {
        self.config.check()?;
        let executor = Executor::new(self.runtime).ok_or(BuildError::NoRuntime)?;
        Ok(Pool(Arc::new(Owner(Arc::new(Shared::new(
            self.name,
            self.config,
            self.resources,
            executor,
        ))))))
    }
}
