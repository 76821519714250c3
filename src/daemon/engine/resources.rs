//! What the engine keeps with each pool.

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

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
    pub breaker: Breaker,
    /// Counts tasks as their backend stores them. The pool's own totals cannot, since it sees a
    /// shared task only for one attempt.
    pub totals: Mutex<Totals>,
    /// The same for the requests of its gate.
    pub requests: Mutex<Totals>,
    /// The address that its gate last had.
    pub gate: Mutex<Option<String>>,
    stop: OnceLock<Limiter>,
}

impl Lasting {
    /// Lets no more of the pool's tasks start.
    pub fn stop(&self, pool: &Pool) {
        self.stop.get_or_init(|| pool.limiter("stop")).cap(Some(0));
    }

    pub fn is_stopped(&self) -> bool {
        self.stop.get().is_some()
    }
}
