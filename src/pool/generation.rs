//! One set of a pool's settings and resources.

use std::any::Any;
use std::sync::Arc;

use crate::sched::Config;

pub type Resources = Option<Arc<dyn Any + Send + Sync>>;

/// The pool holds it until a swap has replaced it and its last running task has stopped.
pub struct Generation {
    pub number: u64,
    pub config: Arc<Config>,
    pub resources: Resources,
}

/// What [`Pool::reconfigure`](crate::Pool::reconfigure) did.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Swap {
    /// The generation that is now current.
    pub generation: u64,
    /// Queued and scheduled tasks that passed to it.
    pub carried: usize,
    /// Tasks that go on running in the generation that it replaced.
    pub draining: usize,
}
