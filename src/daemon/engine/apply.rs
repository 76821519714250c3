//! Puts settings into effect.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use parking_lot::{Mutex, RwLock};

use super::backends::Backends;
use super::resources::{PoolMember, Resources};
use super::runner::TaskRunner;
use super::start::{HandlerStart, QUICK_START};
use crate::config::{PoolSettings, Settings, UrlSettings};
use crate::daemon::handler::{Callback, Context};
use crate::reload::{PoolChange, Refusal};

pub struct Applier {
    runner: Arc<TaskRunner>,
    backends: Arc<Backends>,
    pub context: Context,
    pub stop_timeout: Mutex<Duration>,
    /// By pool, the handlers that are being started for its next generation.
    next: Mutex<BTreeMap<String, Arc<HandlerStart>>>,
    /// Written to while the pools change.
    pub swap: RwLock<()>,
    runtime: tokio::runtime::Handle,
}

impl Applier {
    pub fn new(runner: Arc<TaskRunner>, backends: Arc<Backends>, context: Context) -> Self {
        let (stop_timeout, next, swap) = Default::default();
        Self {
            runner,
            backends,
            context,
            stop_timeout,
            next,
            swap,
            runtime: tokio::runtime::Handle::current(),
        }
    }

    /// Makes the pools of a daemon that is starting. Each accepts tasks at once, and is held until
    /// its own handler has started.
    pub async fn open(&self, settings: &Settings) -> Result<(), Refusal> {
        self.context.hide(&settings.secret_variables);
        let begin = |(name, pool): (&String, _)| (name.clone(), self.begin(name, pool, true));
        *self.next.lock() = settings.pools.iter().map(begin).collect();
        self.apply(settings, &[], || {}).await.map(drop)
    }

    /// Gives the pools a moment to start, and logs those that need longer.
    pub async fn await_quick_starts(&self) {
        let members = self.runner.pools.members();
        join_all(members.iter().map(async |(name, member)| {
            if tokio::time::timeout(QUICK_START, member.resources.handler.tried()).await.is_err() {
                tracing::info!(pool = name, "{name}: starting; it accepts tasks meanwhile");
            }
        }))
        .await;
    }

    fn begin(&self, name: &str, settings: &PoolSettings, persist: bool) -> Arc<HandlerStart> {
        let _runtime = self.runtime.enter();
        let member = self.runner.pools.get(name);
        let previous = member.as_ref().and_then(|member| member.resources.handler.get());
        HandlerStart::begin(name, settings, persist, previous, &self.context, &self.runner.shutdown)
    }

    /// The pool's present handler, if its next generation can go on with that.
    fn kept(
        &self,
        name: &str,
        settings: &PoolSettings,
        restart: bool,
    ) -> Option<Arc<HandlerStart>> {
        let handler = self.runner.pools.get(name)?.resources.handler.clone();
        (!restart && handler.fits(settings)).then_some(handler)
    }

    /// Starts the handler that a pool needs under `new`, unless it has one or one is under way.
    pub fn prepare(
        &self,
        new: &Settings,
        name: &str,
        restart: bool,
        waker: &Waker,
    ) -> Poll<Result<(), String>> {
        let settings = &new.pools[name];
        if let Some(cause) = settings.missing.as_ref().filter(|_| restart) {
            return Poll::Ready(Err(cause.clone()));
        }
        if self.kept(name, settings, restart).is_some() {
            self.abandon(name);
            return Poll::Ready(Ok(()));
        }
        // A pool that has lacked something since the start has no handler to go on with. As at the
        // start, it takes the new one at once and is held until that works.
        let old = self.runner.pools.get(name);
        let is_first = !restart && old.is_some_and(|old| old.settings.missing.is_some());
        let mut next = self.next.lock();
        if !next.get(name).is_some_and(|start| start.fits(settings)) {
            self.context.hide(&new.secret_variables);
            next.insert(name.into(), self.begin(name, settings, is_first));
        }
        next[name].retune(settings);
        if is_first { Poll::Ready(Ok(())) } else { next[name].poll(waker) }
    }

    pub fn abandon(&self, name: &str) {
        self.next.lock().remove(name);
    }

    /// Changes every pool that differs, or none. Their handlers have been prepared.
    /// `with_pools` changes what must change together with them.
    pub async fn apply(
        &self,
        new: &Settings,
        restart: &[String],
        with_pools: impl FnOnce(),
    ) -> Result<Vec<PoolChange>, Refusal> {
        let TaskRunner { pools, outboxes, shutdown, .. } = &*self.runner;
        if shutdown.stopping.is_cancelled() {
            return Err(Refusal { pool: None, cause: "the daemon is stopping".into() });
        }
        let (mut resources, mut callbacks) = (BTreeMap::new(), Vec::new());
        let (before, plan) = (pools.members(), pools.plan(new, restart));
        for (name, settings) in plan {
            let (old, restart) = (before.get(name), restart.iter().any(|pool| pool == name));
            let refuse = |cause| Refusal { pool: Some(name.into()), cause };
            let had_handler = old.is_some_and(|old| !old.settings.is_only_gate());
            if had_handler
                && settings.is_only_gate()
                && let tasks @ 1.. = self.backends.journal.unfinished(name)
            {
                return Err(refuse(format!(
                    "would have no handler for its {tasks} unfinished tasks: let them end or cancel \
                     them first"
                )));
            }
            for (key, callback) in settings.callbacks.iter().filter(|_| settings.missing.is_none())
            {
                let old = old.filter(|old| old.settings.missing.is_none());
                match Callback::new(callback) {
                    Ok(target) => callbacks.push((name, key, target, callback.retries)),
                    // Only a save that brings in the fault is refused for it.
                    Err(error)
                        if before.is_empty()
                            || old.is_some_and(|old| {
                                old.settings.callbacks.get(key) == Some(callback)
                            }) =>
                    {
                        tracing::error!(pool = name, "{name}: callback {key}: {error:#}");
                    }
                    Err(error) => return Err(refuse(format!("{error:#}"))),
                }
            }
            let handler = self.kept(name, settings, restart);
            let handler = handler.or_else(|| self.next.lock().get(name).cloned());
            let handler = handler.ok_or_else(|| refuse("its handler was not prepared".into()))?;
            let lasting = old.map(|old| old.resources.lasting.clone()).unwrap_or_default();
            resources.insert(name.to_owned(), Arc::new(Resources { handler, lasting }));
        }

        if let Some(nats) = &self.backends.nats {
            nats.reserve(new).await.map_err(|cause| Refusal { pool: None, cause })?;
        }

        self.context.hide(&new.secret_variables);
        for (name, key, target, retries) in callbacks {
            outboxes.aim(name, key, target, retries);
        }
        let changes = {
            let _swapping = self.swap.write();
            let changes = pools.commit(new, resources);
            with_pools();
            changes
        };
        for (name, member) in pools.members().iter() {
            let handler = &member.resources.handler;
            handler.retune(&member.settings);
            let old = before.get(name);
            if old.is_some_and(|old| gate_of(old).is_some_and(|it| Some(it) != gate_of(member))) {
                member.resources.lasting.gate.breaker.reset();
            }
            if old.is_some_and(|old| Arc::ptr_eq(&old.resources.handler, handler)) {
                continue;
            }
            self.abandon(name);
            handler.serve(&member.pool);
            if let Some(old) = old {
                old.resources.handler.retire();
                if old.settings.handler == member.settings.handler {
                    let health = handler.get().and_then(|handler| handler.health());
                    old.resources.lasting.breaker.restart(&member.pool, health);
                } else {
                    old.resources.lasting.breaker.reset();
                }
                // A restart, which gives a gate new connections, lifts its hold as well.
                if restart.contains(name) {
                    old.resources.lasting.gate.breaker.reset();
                }
            }
        }
        *self.stop_timeout.lock() = new.service.stop_timeout;
        let applied = Vec::from_iter(self.backends.all().map(|backend| backend.apply(new)));
        if let Err(error) = try_join_all(applied).await {
            tracing::error!("a returning pool may lack part of its backlog: {error}");
        }
        Ok(changes)
    }
}

/// What a gate's breaker depends on: the upstream, and whether it may limit the whole pool.
fn gate_of(member: &PoolMember) -> Option<(&UrlSettings, bool)> {
    member.settings.gate.as_ref().map(|gate| (&gate.upstream, member.settings.is_only_gate()))
}
