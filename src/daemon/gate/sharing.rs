//! Workers for the requests of a pool that has a handler too.
//!
//! The two share the pool's limits, and each has a downstream with a health of its own. The
//! handler's breaker limits the pool, and the gate's limits a second pool, the line, of which each
//! running request also has a worker: its turn. A request gets the two in one of two ways.
//!
//! - While both downstreams are well, it waits in the pool's queue like a task, and then simply
//!   takes a turn.
//! - Otherwise it waits for its turn in the line, which applies its key's limits. It then waits for
//!   a worker outside the pool's queue and the handler's limits, as `sched/passing.rs` describes.
//!   The line gives a turn to only one request that has no worker, so the rest stay under its order,
//!   its bounds and its holds.
//!
//! Either way, both pools count the request against its key.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use tokio::task::coop::unconstrained;
use tokio::time::Instant;

use crate::daemon::engine::{GateState, Lasting, PoolMember};
use crate::sched::Pass;
use crate::{Config, Error, Permit, Pool, TaskBuilder};

/// The name under which the line waits until the request ahead has a worker.
pub const AWAITS_WORKER: &str = "worker";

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

    fn is_held_in(self, pool: &Pool) -> bool {
        self.key.is_some_and(|key| pool.key_stats(key).held_for.is_some())
    }
}

/// A running request's turn. It must be dropped before the request's worker, or a task could take
/// that worker in spite of the handler's breaker.
pub struct LineTurn {
    permit: Option<Permit>,
    lasting: Arc<Lasting>,
}

impl Drop for LineTurn {
    fn drop(&mut self) {
        let Lasting { breaker, gate, .. } = &*self.lasting;
        let _as_one_step = gate.with_workers.lock();
        breaker.leave_out(-1);
        count_workers(gate, -1);
        drop(self.permit.take());
    }
}

/// Adds to the requests that have workers, and leaves the line room for one more.
fn count_workers(gate: &GateState, more: isize) {
    let count = gate.with_workers.lock();
    count.set(count.get().saturating_add_signed(more));
    gate.line_cap.get().inspect(|limiter| limiter.cap(Some(count.get() + 1)));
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
        let gate = &member.resources.lasting.gate;
        let line = gate.line.get_or_init(|| build().expect(CHECKED));
        gate.line_cap.get_or_init(|| line.limiter(AWAITS_WORKER));
        count_workers(gate, 0);
        if *line.config() != config {
            line.reconfigure(config).expect(CHECKED);
        }
        Some(Self { member: member.clone(), line: line.clone() })
    }

    /// Waits for a worker and for a turn, which a `probe` has already. It keeps `is_probe` true
    /// while the request has the one turn that a hold on the gate, or on its key, allows.
    pub async fn acquire(
        &self,
        labels: KeyAndClass<'_>,
        mut probe: Option<Permit>,
        is_probe: &AtomicBool,
        accepted: impl Fn(),
    ) -> Result<(LineTurn, Permit), Error> {
        let (since, has_had_place) = (Instant::now(), AtomicBool::new(false));
        let note_place = || {
            has_had_place.store(true, Relaxed);
            accepted();
        };
        // A request that moves from one queue to the other is not refused for lack of room.
        let wait_in = |pool| {
            let task = labels.on(pool);
            let task = if has_had_place.load(Relaxed) { task.beyond_queue() } else { task };
            task.acquire_noting(note_place)
        };
        loop {
            if probe.is_some() {
                note_place();
            } else {
                // Trouble is looked for first, so that no worker is begun only to be given back.
                let worker = tokio::select! {
                    biased;
                    () = self.until_trouble(labels) => None,
                    worker = wait_in(&self.member.pool) => Some(worker?.set_aside()),
                };
                match worker {
                    // A request from the line has taken the key's place meanwhile.
                    Some(worker) if labels.key.is_some() && worker.is_over_per_key() => continue,
                    Some(worker) => return self.take_turn(labels, worker),
                    None => {}
                }
            }
            let through_line = async {
                let turn = match probe.take() {
                    Some(turn) => turn,
                    None => wait_in(&self.line).await?,
                };
                // Once the trouble is over, each gives its turn to the next, and so all return.
                if !self.is_in_trouble(labels) {
                    return Ok(None);
                }
                self.pass_tasks(labels, turn, is_probe, since).await
            };
            if let Some(both) = self.in_whole_steps(through_line).await? {
                return Ok(both);
            }
            is_probe.store(false, Relaxed);
        }
    }

    /// Lets no other request find the line full while this one has a turn and is about to take a
    /// free worker.
    async fn in_whole_steps<F: Future>(&self, future: F) -> F::Output {
        let (gate, mut future) = (&self.member.resources.lasting.gate, pin!(unconstrained(future)));
        poll_fn(|cx| {
            let _as_one_step = gate.with_workers.lock();
            future.as_mut().poll(cx)
        })
        .await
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

    /// A turn for a request that has been through the pool's queue, and so has kept to the limits.
    fn take_turn(
        &self,
        labels: KeyAndClass<'_>,
        worker: Permit,
    ) -> Result<(LineTurn, Permit), Error> {
        let _as_one_step = self.member.resources.lasting.gate.with_workers.lock();
        // A reload may have taken the class out of the file since the request was accepted.
        let take = |labels: KeyAndClass<'_>| labels.on(&self.line).acquire_regardless();
        let turn = take(labels).or_else(|_| take(KeyAndClass { class: None, ..labels }))?;
        Ok(self.join(turn, worker))
    }

    /// Waits for a worker. It gives `None` if the line would by then no longer give this turn.
    async fn pass_tasks(
        &self,
        labels: KeyAndClass<'_>,
        turn: Permit,
        is_probe: &AtomicBool,
        since: Instant,
    ) -> Result<Option<(LineTurn, Permit)>, Error> {
        let (PoolMember { pool, resources, .. }, line) = (&*self.member, self.line.stats());
        let _counted = resources.lasting.gate.passing.token();
        // A held key gets a turn only for its probe, but a pause may be asked for at any time after.
        let needs_probe =
            || labels.key.is_some_and(|key| resources.lasting.gate.breaker.needs_probe(key));
        let probes_key = labels.is_held_in(&self.line) && needs_probe();
        let pass = Pass {
            waited_millis: since.elapsed().as_millis().try_into().unwrap_or(u32::MAX),
            behind: (line.queued + line.blocked).try_into().unwrap_or(u16::MAX),
            is_probe: is_probe.fetch_or(probes_key, Relaxed),
        };
        let worker = labels.on(pool).acquire_past_downstream(pass).await?.set_aside();
        let line = self.line.stats();
        let is_outdated = line.running > line.limit
            || line.held_for.is_some()
            || turn.is_over_per_key()
            || labels.is_held_in(&self.line) && !(probes_key && needs_probe());
        Ok((!is_outdated).then(|| self.join(turn, worker)))
    }

    fn join(&self, turn: Permit, worker: Permit) -> (LineTurn, Permit) {
        let lasting = self.member.resources.lasting.clone();
        lasting.breaker.leave_out(1);
        count_workers(&lasting.gate, 1);
        (LineTurn { permit: Some(turn), lasting }, worker)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use futures_util::FutureExt;

    use super::*;

    /// Keys `a` and `b` have backlogs, and `a` has as many requests as its line would let through.
    /// Gives what starts while 60 calls end, the oldest first.
    fn starts(config: Config) -> Vec<&'static str> {
        let (is_one_at_a_time, pool) = (config.per_key.is_some(), Pool::new(config).unwrap());
        let task = |key| (key, pool.task().named_key(key).acquire().boxed_local());
        let mut waiting = Vec::from_iter(["b", "a"].repeat(60).into_iter().map(task));
        let (mut running, mut started) = (VecDeque::new(), Vec::new());
        for _ in 0..60 {
            for _ in 0..2 {
                let is_in_the_way = waiting.iter().any(|(name, _)| *name == "request")
                    || is_one_at_a_time && running.iter().any(|(name, _)| *name == "request");
                if !is_in_the_way {
                    let pass = Pass { waited_millis: 0, behind: 0, is_probe: false };
                    let request = pool.task().named_key("a").acquire_past_downstream(pass);
                    waiting.push(("request", request.boxed_local()));
                }
                waiting.retain_mut(|(name, worker)| {
                    let Some(worker) = unconstrained(worker).now_or_never() else { return true };
                    running.push_back((*name, worker.unwrap()));
                    started.push(*name);
                    false
                });
            }
            running.pop_front();
        }
        started
    }

    #[tokio::test]
    async fn requests_that_pass_tasks_neither_use_their_keys_turn_nor_give_it_more() {
        for (workers, per_key) in [(1, None), (2, None), (1, Some(1)), (2, Some(1))] {
            let fair = Config { fair_keys: true, queue: 200, ..Config::new(workers) };
            let started = starts(Config { per_key, ..fair });
            let counts = ["a", "b", "request"]
                .map(|name| started.iter().filter(|other| **other == name).count());
            assert!(counts.iter().all(|count| *count >= 8), "{workers} {per_key:?}: {started:?}");
        }
    }
}
