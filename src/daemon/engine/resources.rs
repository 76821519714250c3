//! What the engine keeps with each pool.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use parking_lot::{Mutex, ReentrantMutex};
use tokio_util::task::TaskTracker;

use super::start::HandlerStart;
use crate::daemon::handler::Breaker;
use crate::reload::Member;
use crate::{Limiter, Pool, Totals};

/// A pool with its current generation.
pub type PoolMember = Member<Resources>;

/// What belongs to one generation of a pool.
pub struct Resources {
    pub handler: Arc<HandlerStart>,
    pub lasting: Arc<Lasting>,
}

/// What each generation passes on to the next.
#[derive(Default)]
pub struct Lasting {
    /// For the handler's downstream.
    pub breaker: Breaker,
    /// Counts tasks as their backend stores them. The pool's own totals cannot, since it sees a
    /// shared task only for one attempt.
    pub totals: Mutex<Totals>,
    /// The tasks that have lately been submitted here each second, accepted or not.
    pub arrivals: Mutex<f64>,
    pub gate: GateState,
    stop: OnceLock<Limiter>,
    is_paused_by_total: AtomicBool,
}

impl Lasting {
    /// Lets no more of the pool's tasks start.
    pub fn stop(&self, pool: &Pool) {
        self.stop.get_or_init(|| pool.limiter("stop")).cap(Some(0));
    }

    /// Whether `total_workers` is 0, which need not be in this machine's file.
    pub fn is_paused_by_total(&self) -> bool {
        self.is_paused_by_total.load(Relaxed)
    }

    pub fn set_paused_by_total(&self, is_paused: bool) {
        self.is_paused_by_total.store(is_paused, Relaxed);
    }

    pub fn is_stopped(&self) -> bool {
        self.stop.get().is_some()
    }
}

/// What a pool's gate keeps from one generation to the next.
pub struct GateState {
    /// For the upstream.
    pub breaker: Breaker,
    pub requests: Mutex<Totals>,
    /// The address that it last had.
    pub address: Mutex<Option<String>>,
    /// Counts the running requests that wait for their clients, or are endless streams.
    pub idle: TaskTracker,
    /// Counts the requests that wait, for a worker or for room in the queue.
    pub waiting: TaskTracker,
    /// What `breaker` limits if the pool has a handler too, so that it holds back no task.
    pub line: OnceLock<Pool>,
    /// Counts the requests that are through the line, and wait for a worker outside the queue.
    pub passing: TaskTracker,
    /// The line's requests that have workers, and the cap that lets just one more through.
    pub with_workers: ReentrantMutex<Cell<usize>>,
    pub line_cap: OnceLock<Limiter>,
}

impl Default for GateState {
    fn default() -> Self {
        let (requests, address, idle, waiting, line, passing) = Default::default();
        let (breaker, (with_workers, line_cap)) = (Breaker::for_gate(), Default::default());
        Self { breaker, requests, address, idle, waiting, line, passing, with_workers, line_cap }
    }
}

impl GateState {
    /// The requests that are queued, and that wait for room, where the pool does not see them.
    pub fn waiting_aside(&self) -> (usize, usize) {
        self.line.get().map(Pool::stats).map_or((0, 0), |line| (line.queued, line.blocked))
    }
}
