//! One owner's cap and hold on a pool.

use std::sync::{Arc, Weak};
use std::time::Duration;

use super::shared::Shared;
use crate::sched::OwnerId;

/// One owner's say in how many tasks a pool may start, from [`Pool::limiter`](crate::Pool::limiter).
///
/// Of all owners, the lowest cap and the latest hold win, and [`Stats`](crate::Stats) names them.
/// Both outlive swaps, and dropping this lifts both. It does not keep the pool open.
#[must_use = "dropping a limiter lifts its cap and its hold"]
pub struct Limiter {
    pool: Weak<Shared>,
    id: OwnerId,
    owner: &'static str,
}

impl Limiter {
    pub(super) fn new(shared: &Arc<Shared>, owner: &'static str) -> Self {
        let id = shared.with(|state, _| state.sched.add_owner(owner));
        Self { pool: Arc::downgrade(shared), id, owner }
    }

    /// Sets or lifts this owner's limit below `workers`. Running tasks are not interrupted.
    pub fn cap(&self, cap: Option<usize>) {
        if let Some(shared) = self.pool.upgrade() {
            shared.with(|state, turn| state.sched.cap(self.id, cap, &mut turn.now));
        }
    }

    /// While this is set, each task is taken that far along its class's queue, from 0 for the
    /// oldest to 1 for the newest, which tells a run of bad tasks from a downstream that is down.
    /// `per_key` keeps its order. Each start then walks the queue, so use it for few.
    pub fn probe_at(&self, place: Option<f64>) {
        if let Some(shared) = self.pool.upgrade() {
            shared.with(|state, _| state.sched.probe_at(self.id, place));
        }
    }

    /// Starts no task for this long. It replaces this owner's earlier hold, so zero lifts that.
    pub fn hold(&self, duration: Duration) {
        if let Some(shared) = self.pool.upgrade() {
            shared.with(|state, turn| state.sched.hold(self.id, duration, &mut turn.now));
        }
    }
}

impl Drop for Limiter {
    fn drop(&mut self) {
        if let Some(shared) = self.pool.upgrade() {
            shared.with(|state, turn| state.sched.remove_owner(self.id, &mut turn.now));
        }
    }
}

impl std::fmt::Debug for Limiter {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Limiter").field("owner", &self.owner).finish_non_exhaustive()
    }
}
