//! Puts settings into effect.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use parking_lot::Mutex;

use super::backends::Backends;
use super::resources::Resources;
use super::runner::TaskRunner;
use crate::config::{HandlerSettings, PoolSettings, Settings};
use crate::daemon::handler::{Callback, Context, Handler};
use crate::reload::{PoolChange, Refusal};

pub struct Applier {
    pub runner: Arc<TaskRunner>,
    pub backends: Arc<Backends>,
    pub context: Context,
    pub stop_timeout: Mutex<Duration>,
}

/// What a pool's next generation needs, ready for use.
struct Prepared<'a> {
    name: &'a str,
    handler: Arc<Handler>,
    callbacks: Vec<(&'a str, Callback, Option<u32>)>,
}

impl Applier {
    /// Prepares every pool that changes, and only then changes any.
    pub async fn apply(
        &self,
        new: &Settings,
        restart: &[String],
    ) -> Result<Vec<PoolChange>, Refusal> {
        let TaskRunner { pools, outboxes, shutdown, .. } = &*self.runner;
        self.context.hide(&new.secret_variables);
        let prepare = pools.plan(new, restart).into_iter().map(|(name, settings)| async move {
            let restart = restart.iter().any(|pool| pool == name);
            let refusal = |error| Refusal { pool: Some(name.into()), cause: format!("{error:#}") };
            self.prepare(name, settings, restart).await.map_err(refusal)
        });
        let prepared = try_join_all(prepare).await?;
        if shutdown.stopping.is_cancelled() {
            return Err(Refusal { pool: None, cause: "the daemon is stopping".into() });
        }
        let (mut resources, mut replaced) = (BTreeMap::new(), Vec::new());
        for Prepared { name, handler, callbacks } in prepared {
            for (callback_name, callback, retries) in callbacks {
                outboxes.aim(name, callback_name, callback, retries);
            }
            let old = pools.get(name);
            let lasting = old.as_ref().map(|old| old.resources.lasting.clone()).unwrap_or_default();
            replaced.extend(old.filter(|old| !Arc::ptr_eq(&old.resources.handler, &handler)));
            resources.insert(name.to_owned(), Arc::new(Resources { handler, lasting }));
        }
        let changes = pools.commit(new, resources);
        for old in replaced {
            old.resources.handler.retire();
            old.resources.lasting.breaker.reset();
        }
        *self.stop_timeout.lock() = new.service.stop_timeout;
        let applied = Vec::from_iter(self.backends.all().map(|backend| backend.apply(new)));
        if let Err(error) = try_join_all(applied).await {
            tracing::error!("a returning pool may lack part of its backlog: {error}");
        }
        Ok(changes)
    }

    async fn prepare<'a>(
        &self,
        name: &'a str,
        settings: &'a PoolSettings,
        restart: bool,
    ) -> anyhow::Result<Prepared<'a>> {
        let (context, workers) = (&self.context, settings.config.workers);
        let mut callbacks = Vec::new();
        for (name, callback) in &settings.callbacks {
            callbacks.push((name.as_str(), Callback::new(callback)?, callback.retries));
        }
        let kept = self.runner.pools.get(name).filter(|old| {
            let resized =
                old.resources.handler.is_sized() && old.settings.config.workers != workers;
            !restart && !resized && old.settings.handler == settings.handler
        });
        let handler = match kept {
            Some(old) => old.resources.handler.clone(),
            None => Arc::new(Handler::start(name, handler_of(settings), workers, context).await?),
        };
        Ok(Prepared { name, handler, callbacks })
    }
}

pub fn handler_of(settings: &PoolSettings) -> &HandlerSettings {
    settings.handler.as_ref().expect("the daemon's settings give every pool a handler")
}
