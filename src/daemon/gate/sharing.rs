//! Workers for the requests of a pool that has a handler too.
//!
//! The two share the pool's limits, and each has a downstream with a health of its own. The
//! handler's breaker limits the pool, and the gate's limits a second pool, the line, of which each
//! running request also has a worker: its turn. While both are well, a request waits in the pool's
//! queue, and its turn is there for the taking. Otherwise it waits for its turn first, and then
//! passes the tasks that are held back.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use crate::daemon::engine::{Lasting, PoolMember};
use crate::{Config, Error, Permit, Pool, TaskBuilder};

/// How often a waiting request looks for a change that does not wake it.
const LOOK: Duration = Duration::from_millis(50);

/// A request's key and class.
#[derive(Clone, Copy)]
pub struct Claim<'a> {
    pub key: Option<&'a str>,
    pub class: Option<&'a str>,
}

impl<'a> Claim<'a> {
    pub fn on(self, pool: &'a Pool) -> TaskBuilder<'a> {
        let task = self.key.map_or(pool.task(), |key| pool.task().named_key(key));
        self.class.map_or(task, |class| task.class(class))
    }

    fn is_held_in(self, pool: &Pool) -> bool {
        self.key.is_some_and(|key| pool.key_stats(key).held_for.is_some())
    }
}

/// A running request's place in the line. It must be dropped before the request's worker, or a
/// task could take that worker in spite of the handler's breaker.
pub struct Turn {
    _permit: Permit,
    lasting: Arc<Lasting>,
}

impl Drop for Turn {
    fn drop(&mut self) {
        self.lasting.breaker.leave_out(-1);
    }
}

pub struct Sharing {
    member: Arc<PoolMember>,
    pub line: Pool,
    /// A key's rate is spent in both pools, so a turn cannot be counted on to be there.
    has_key_rates: bool,
}

impl Sharing {
    /// Brings the pool's line up to date with its settings. `None` for a pool with only a gate.
    pub fn new(member: &Arc<PoolMember>) -> Option<Self> {
        const CHECKED: &str = "settings are checked when they are read";
        if member.settings.is_only_gate() {
            return None;
        }
        let config = Config { adaptive: false, rate: None, ..member.settings.config.clone() };
        let has_key_rates = config.rate_per_key.is_some()
            || config.keys.values().any(|key| key.rate_per_key.is_some());
        let build = || Pool::builder(config.clone()).name(member.pool.name()).build();
        let line = member.resources.lasting.gate.line.get_or_init(|| build().expect(CHECKED));
        if *line.config() != config {
            line.reconfigure(config).expect(CHECKED);
        }
        Some(Self { member: member.clone(), line: line.clone(), has_key_rates })
    }

    /// Waits for a turn, unless one is given, and for a worker.
    pub async fn acquire(
        &self,
        claim: Claim<'_>,
        mut turn: Option<Permit>,
        accepted: impl Fn(),
    ) -> Result<(Turn, Permit), Error> {
        let lasting = &self.member.resources.lasting;
        loop {
            if turn.is_none() && self.needs_turn_first(claim) {
                turn = Some(claim.on(&self.line).acquire_noting(&accepted).await?);
            }
            let worker = if lasting.breaker.is_limiting() {
                accepted();
                self.pass_tasks(claim).await
            } else {
                self.queue(claim, &mut turn, &accepted).await
            };
            let Some(worker) = worker.transpose()? else { continue };
            if let Some(_permit) = turn.take().or_else(|| claim.on(&self.line).try_acquire().ok()) {
                lasting.breaker.leave_out(1);
                return Ok((Turn { _permit, lasting: lasting.clone() }, worker));
            }
            // Those who have the turns may be waiting for this worker.
            drop(worker);
            sleep(LOOK).await;
        }
    }

    fn needs_turn_first(&self, claim: Claim<'_>) -> bool {
        let Lasting { breaker, gate, .. } = &*self.member.resources.lasting;
        self.has_key_rates
            || breaker.is_limiting()
            || gate.breaker.is_limiting()
            || claim.is_held_in(&self.member.pool)
            || claim.is_held_in(&self.line)
    }

    /// Waits among the tasks. It gives `None` once the handler's breaker holds those back.
    async fn queue(
        &self,
        claim: Claim<'_>,
        turn: &mut Option<Permit>,
        accepted: impl Fn(),
    ) -> Option<Result<Permit, Error>> {
        let PoolMember { pool, resources, .. } = &*self.member;
        let queued = Claim { key: claim.key.filter(|_| !claim.is_held_in(pool)), ..claim };
        let held_back = async {
            while !resources.lasting.breaker.is_limiting() && !queued.is_held_in(pool) {
                // Otherwise those in the line would go through the queue only a few at a time.
                turn.take_if(|_| !self.needs_turn_first(claim));
                sleep(LOOK).await;
            }
        };
        tokio::select! {
            biased;
            worker = queued.on(pool).acquire_noting(accepted) => Some(worker),
            () = held_back => None,
        }
    }

    /// Takes a worker that the tasks may not use. If there is none, it waits a moment for one to
    /// come free, and gives `None`.
    async fn pass_tasks(&self, claim: Claim<'_>) -> Option<Result<Permit, Error>> {
        let PoolMember { pool, resources, .. } = &*self.member;
        match (Claim { key: None, ..claim }).on(pool).try_acquire_past_downstream() {
            Err(Error::Full) => {
                let gate = &resources.lasting.gate;
                let _counted = gate.passing.token();
                let _ = timeout(LOOK, gate.worker_freed.notified()).await;
                None
            }
            worker => Some(worker),
        }
    }
}
