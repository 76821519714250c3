//! One owner's cap and hold on a pool.

use std::sync::{Arc, Weak};
use std::time::Duration;

use super::dispatcher::Dispatcher;
use crate::sched::OwnerId;
#[cfg(feature = "daemon")]
use crate::sched::{Allowed, Headroom};

/// One owner's say in how many tasks a pool may start, from [`Pool::limiter`](crate::Pool::limiter).
///
/// Of all owners, the lowest cap and the latest hold win, and [`Stats`](crate::Stats) names them.
/// Both outlive swaps, and dropping this lifts both. It does not keep the pool open.
#[must_use = "dropping a limiter lifts its cap and its hold"]
pub struct Limiter {
    pool: Weak<Dispatcher>,
    id: OwnerId,
    owner: &'static str,
}

impl Limiter {
    pub(super) fn new(pool: &Arc<Dispatcher>, owner: &'static str) -> Self {
        let id = pool.turn(|state, _| state.sched.add_owner(owner));
        Self { pool: Arc::downgrade(pool), id, owner }
    }

    /// Sets or lifts this owner's limit below `workers`. Running tasks are not interrupted.
    pub fn cap(&self, cap: Option<usize>) {
        if let Some(pool) = self.pool.upgrade() {
            pool.turn(|state, _| state.sched.cap(self.id, cap));
        }
    }

    /// While this is set, each start takes the task that lies this far along the untried tasks of
    /// its class, if any, from 0 (the oldest) to 1 (the newest). That tells a run of bad tasks from
    /// an outage. Each start then walks that queue, so use it with a cap of 1.
    #[cfg(feature = "daemon")]
    pub(crate) fn probe_at(&self, depth: Option<f64>) {
        if let Some(pool) = self.pool.upgrade() {
            pool.turn(|state, _| state.sched.probe_at(self.id, depth));
        }
    }

    /// Says whether the cap leaves room for just one probe, which no adaptive limit stops.
    #[cfg(feature = "daemon")]
    pub(crate) fn set_probing(&self, is_probing: bool) {
        if let Some(pool) = self.pool.upgrade() {
            pool.turn(|state, _| state.sched.set_probing(self.id, is_probing));
        }
    }

    /// Lifts the hold of every key.
    #[cfg(feature = "daemon")]
    pub(crate) fn lift_key_holds(&self) {
        if let Some(pool) = self.pool.upgrade() {
            pool.turn(|state, _| state.sched.lift_key_holds());
        }
    }

    /// Sets the cap. With `allowed`, tasks also keep to that rate, and none starts after `until`. A
    /// pool has room for only one such lease.
    #[cfg(feature = "daemon")]
    pub(crate) fn lease(
        &self,
        cap: Option<usize>,
        allowed: Option<Allowed>,
        until: std::time::Instant,
    ) {
        // This clock is read after the pool's, so a pause between the two only shortens the lease.
        let left = || until.saturating_duration_since(std::time::Instant::now());
        if let Some(pool) = self.pool.upgrade() {
            pool.turn(|state, _| state.sched.lease(self.id, cap, allowed, left()));
        }
    }

    /// What the pool could use, and what the lease allows until `soon` from now.
    #[cfg(feature = "daemon")]
    pub(crate) fn headroom(&self, soon: Duration) -> Headroom {
        let pool = self.pool.upgrade();
        let look =
            |pool: Arc<Dispatcher>| pool.turn(|state, _| state.sched.headroom(self.id, soon));
        pool.map(look).unwrap_or_default()
    }

    /// Whether both are on one pool.
    #[cfg(feature = "daemon")]
    pub(crate) fn is_beside(&self, other: &Self) -> bool {
        self.pool.ptr_eq(&other.pool)
    }

    /// Starts no task for this long. It replaces this owner's earlier hold, so zero lifts that.
    pub fn hold(&self, duration: Duration) {
        if let Some(pool) = self.pool.upgrade() {
            pool.turn(|state, _| state.sched.hold(self.id, duration));
        }
    }
}

#[cfg(feature = "daemon")]
impl super::handle::Pool {
    /// Whether it needs a [lease](Limiter::lease), and that has not been renewed in time.
    pub(crate) fn has_lost_lease(&self) -> bool {
        self.dispatcher().turn(|state, _| state.sched.has_lost_lease())
    }
}

impl Drop for Limiter {
    fn drop(&mut self) {
        if let Some(pool) = self.pool.upgrade() {
            pool.turn(|state, _| state.sched.remove_owner(self.id));
        }
    }
}

impl std::fmt::Debug for Limiter {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Limiter").field("owner", &self.owner).finish_non_exhaustive()
    }
}
