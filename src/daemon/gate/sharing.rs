//! Workers for the requests of a pool that has a handler too.
//!
//! The two share the pool's limits, and each has a downstream with a health of its own. The
//! handler's breaker limits the pool, and the gate's limits a second pool, the line, of which each
//! running request also has a worker: its turn. A request gets the two in one of two ways.
//!
//! - While both downstreams are well, it waits in the pool's queue like a task, and its turn is
//!   there for the taking.
//! - Otherwise it waits for its turn in the line, which applies its key's limits. It then waits for
//!   a worker outside the pool's queue and the handler's limits, as `sched/passing.rs` describes.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use tokio::time::Instant;

use crate::daemon::engine::{Lasting, PoolMember};
use crate::{Config, Error, Permit, Pool, TaskBuilder};

#[derive(Clone, Copy)]
pub struct KeyAndClass<'a> {
    pub key: Option<&'a str>,
    pub class: Option<&'a str>,
}

impl<'a> KeyAndClass<'a> {
    pub fn on(self, pool: &'a Pool) -> TaskBuilder<'a> {
        let task = self.key.map_or(pool.task(), |key| pool.task().named_key(key));
        self.class.map_or(task, |class| task.class(class))
    }

    fn without_key(self) -> Self {
        Self { key: None, ..self }
    }

    fn is_held_in(self, pool: &Pool) -> bool {
        self.key.is_some_and(|key| pool.key_stats(key).held_for.is_some())
    }
}

/// A running request's turn. It must be dropped before the request's worker, or a task could take
/// that worker in spite of the handler's breaker.
pub struct LineTurn {
    _permit: Permit,
    lasting: Arc<Lasting>,
}

impl Drop for LineTurn {
    fn drop(&mut self) {
        self.lasting.breaker.leave_out(-1);
    }
}

pub struct Sharing {
    member: Arc<PoolMember>,
    pub line: Pool,
}

impl Sharing {
    /// Brings the pool's line up to date with its settings. `None` for a pool with only a gate.
    pub fn new(member: &Arc<PoolMember>) -> Option<Self> {
        const CHECKED: &str = "settings are checked when they are read";
        if member.settings.is_only_gate() {
            return None;
        }
        let config = Config { adaptive: false, rate: None, ..member.settings.config.clone() };
        let build = || Pool::builder(config.clone()).name(member.pool.name()).build();
        let line = member.resources.lasting.gate.line.get_or_init(|| build().expect(CHECKED));
        if *line.config() != config {
            line.reconfigure(config).expect(CHECKED);
        }
        Some(Self { member: member.clone(), line: line.clone() })
    }

    /// Waits for a worker and for a turn, which a `probe` has already.
    pub async fn acquire(
        &self,
        labels: KeyAndClass<'_>,
        probe: Option<Permit>,
        accepted: impl Fn(),
    ) -> Result<(LineTurn, Permit), Error> {
        let (since, has_had_place) = (Instant::now(), AtomicBool::new(false));
        if let Some(turn) = probe {
            accepted();
            return self.pass_tasks(labels, turn, since).await;
        }
        // A request that moves from one queue to the other is not refused for lack of room.
        let wait_in = |pool| {
            let task = labels.on(pool);
            let task = if has_had_place.load(Relaxed) { task.beyond_queue() } else { task };
            task.acquire_noting(|| {
                has_had_place.store(true, Relaxed);
                accepted();
            })
        };
        loop {
            // Trouble is looked for first, so that no worker is begun only to be given back.
            let worker = tokio::select! {
                biased;
                () = self.until_trouble(labels) => None,
                worker = wait_in(&self.member.pool) => Some(worker?.set_aside()),
            };
            let has_had_worker = worker.is_some();
            if let Some(both) = worker.and_then(|it| Some(self.join(self.free_turn(labels)?, it))) {
                return Ok(both);
            }
            let turn = wait_in(&self.line).await?;
            // Once the trouble is over, each gives its turn to the next, and so all return together.
            if has_had_worker || self.is_in_trouble(labels) {
                return self.pass_tasks(labels, turn, since).await;
            }
        }
    }

    fn is_in_trouble(&self, labels: KeyAndClass<'_>) -> bool {
        let Lasting { breaker, gate, .. } = &*self.member.resources.lasting;
        breaker.is_limiting()
            || gate.breaker.is_limiting()
            || labels.is_held_in(&self.member.pool)
            || labels.is_held_in(&self.line)
    }

    async fn until_trouble(&self, labels: KeyAndClass<'_>) {
        let Lasting { breaker, gate, .. } = &*self.member.resources.lasting;
        loop {
            let (of_handler, of_gate) = (breaker.new_limit(), gate.breaker.new_limit());
            if self.is_in_trouble(labels) {
                return;
            }
            tokio::select! {
                biased;
                () = of_handler => {}
                () = of_gate => {}
            }
        }
    }

    /// A turn for a request that has been through the pool's queue, and so has kept to its key's
    /// limits. The line counts it against those too if it can, in case trouble comes.
    fn free_turn(&self, labels: KeyAndClass<'_>) -> Option<Permit> {
        let take = |labels: KeyAndClass<'_>| labels.on(&self.line).try_acquire().ok();
        take(labels)
            .or_else(|| (!labels.is_held_in(&self.line)).then(|| take(labels.without_key()))?)
    }

    async fn pass_tasks(
        &self,
        labels: KeyAndClass<'_>,
        turn: Permit,
        since: Instant,
    ) -> Result<(LineTurn, Permit), Error> {
        let PoolMember { pool, resources, .. } = &*self.member;
        let _counted = resources.lasting.gate.passing.token();
        let worker = labels.without_key().on(pool).acquire_past_downstream(since.elapsed()).await?;
        Ok(self.join(turn, worker))
    }

    fn join(&self, turn: Permit, worker: Permit) -> (LineTurn, Permit) {
        let lasting = self.member.resources.lasting.clone();
        lasting.breaker.leave_out(1);
        (LineTurn { _permit: turn, lasting }, worker)
    }
}
