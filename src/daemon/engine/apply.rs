//! Puts settings into effect, and gives pools the backlog that the journal holds for them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use crate::Pool;
use crate::config::{HandlerSettings, PoolSettings, Settings};
use crate::reload::{Apply, PoolChange, Refusal};
use futures_util::future::try_join_all;

use super::book::Place;
use super::desk::Desk;
use super::submit::describe;
use super::{Core, Engine, Resources, lock, retention};
use crate::daemon::handler::{Callback, Handler};
use crate::daemon::journal::{self, Store, Unfinished};

/// Longer than any recovery. Pools start nothing until they have all of their backlog, since the
/// most urgent task may be the last one read.
const RECOVERY: Duration = Duration::from_secs(86_400);

/// What a pool's next generation needs, ready for use.
struct Prepared<'a> {
    name: &'a str,
    handler: Arc<Handler>,
    callbacks: Vec<(&'a str, Callback, u32)>,
}

impl Apply for Engine {
    async fn apply(
        &mut self,
        new: &Arc<Settings>,
        restart: &[String],
    ) -> Result<Vec<PoolChange>, Refusal> {
        let changes = self.swap(new, restart).await?;
        let mut returned = self.0.desks(None);
        returned.retain(|desk| desk.is_parked() && new.pools.contains_key(&desk.name));
        if !returned.is_empty() {
            let core = self.0.clone();
            let read = self.0.journal.read(move |store| core.recover(store, Some(returned)));
            if let Err(problem) = read.await {
                tracing::error!("a returning pool may lack part of its backlog: {problem}");
            }
        }
        // A desk that only this map refers to has no pool, task or delivery.
        lock(&self.0.desks).retain(|_, desk| Arc::strong_count(desk) > 1 || desk.book().len() > 0);
        Ok(changes)
    }
}

impl Engine {
    pub(super) async fn start(&self, settings: &Settings) -> anyhow::Result<()> {
        if let Err(Refusal { pool, cause }) = self.swap(settings, &[]).await {
            anyhow::bail!("pools.{}: {cause}", pool.unwrap_or_default());
        }
        let core = self.0.clone();
        let read = self.0.journal.read(move |store| {
            core.recover(store, None)?;
            store.each_delivery(|pool, delivery| core.desk(pool).deliver(delivery))
        });
        Ok(read.await?)
    }

    /// Prepares every pool that changes, and only then changes any.
    async fn swap(&self, new: &Settings, restart: &[String]) -> Result<Vec<PoolChange>, Refusal> {
        let core = &self.0;
        let prepare =
            core.pools.plan(new, restart).into_iter().map(|(name, settings)| async move {
                let restart = restart.iter().any(|pool| pool == name);
                let refusal =
                    |error| Refusal { pool: Some(name.into()), cause: format!("{error:#}") };
                self.prepare(name, settings, restart).await.map_err(refusal)
            });
        let prepared = try_join_all(prepare).await?;
        if self.is_stopping() {
            return Err(Refusal { pool: None, cause: "the daemon is stopping".into() });
        }
        let (mut resources, mut replaced) = (BTreeMap::new(), Vec::new());
        for Prepared { name, handler, callbacks } in prepared {
            let desk = core.desk(name);
            for (name, callback, retries) in callbacks {
                desk.aim(name, callback, retries);
            }
            let old = core.pools.get(name);
            replaced.extend(old.filter(|old| !Arc::ptr_eq(&old.resources.handler, &handler)));
            resources.insert(name.to_owned(), Arc::new(Resources { handler, desk }));
        }
        let changes = core.pools.commit(new, resources);
        for old in replaced {
            old.resources.handler.retire();
            old.resources.desk.breaker.reset(&old.pool);
        }
        core.apply_shared(new);
        core.journal.retain(retention(new));
        *lock(&core.stop_timeout) = new.service.stop_timeout;
        Ok(changes)
    }

    async fn prepare<'a>(
        &self,
        name: &'a str,
        settings: &'a PoolSettings,
        restart: bool,
    ) -> anyhow::Result<Prepared<'a>> {
        let (context, workers) = (&self.0.context, settings.config.workers);
        let mut callbacks = Vec::new();
        for (name, callback) in &settings.callbacks {
            callbacks.push((name.as_str(), Callback::new(callback)?, callback.retries));
        }
        let kept = self.0.pools.get(name).filter(|old| {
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

impl Core {
    /// Hands live tasks to their pools, oldest first, and parks those that have none. With
    /// `returned`, only the parked tasks of those desks are touched.
    fn recover(
        self: &Arc<Self>,
        store: &Store,
        returned: Option<Vec<Arc<Desk>>>,
    ) -> journal::Result<()> {
        let (at_start, now) = (returned.is_none(), journal::now());
        let mut desks = BTreeMap::new();
        for desk in returned.unwrap_or_else(|| self.desks(None)) {
            let pool = desk.pool().inspect(|pool| pool.hold(RECOVERY));
            desks.insert(desk.name.clone(), (desk, pool));
        }
        let result = store.each_unfinished(|task| {
            if at_start && !desks.contains_key(task.pool) {
                desks.insert(task.pool.into(), (self.desk(task.pool), None));
            }
            if let Some((desk, pool)) = desks.get(task.pool)
                && (at_start || matches!(desk.book().place(task.seq), Some(Place::Parked)))
            {
                restore(desk, pool.as_ref(), &task, now);
            }
        });
        for (name, (desk, pool)) in desks {
            let tasks = desk.book().len();
            desk.set_parked(pool.is_none());
            match pool.inspect(|pool| pool.hold(Duration::ZERO)) {
                _ if tasks == 0 => {}
                Some(_) => {
                    tracing::info!(pool = name, "{name}: recovered {tasks} from the journal")
                }
                None => tracing::warn!(
                    pool = name,
                    "{name}: not in the file; keeping its backlog of {tasks} until it returns"
                ),
            }
        }
        result
    }
}

fn restore(desk: &Arc<Desk>, pool: Option<&Pool>, task: &Unfinished, now: i64) {
    let delay = task.wait.left(now);
    match pool {
        _ if task.cancelling => desk.clone().end_cancelled(task.seq),
        None => desk.book().enter(task.seq, Place::Parked, !delay.is_zero()),
        Some(pool) => {
            let described = describe(pool, task.class, task.key, delay);
            let reservation = described.restore(task.attempts, task.wait.overdue(now));
            desk.enqueue(task.seq, reservation, !delay.is_zero(), None);
        }
    }
}

pub fn handler_of(settings: &PoolSettings) -> &HandlerSettings {
    settings.handler.as_ref().expect("the daemon's settings give every pool a handler")
}
