//! Keeps an upstream's limit true while its gate passes to another pool, as in a rename.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use crate::KeyStats;
use crate::daemon::engine::PoolMember;

/// The name under which a pool leaves workers to the requests of the one before it.
const OWNER: &str = "previous gate";
/// The pause between two counts of those requests.
const LOOK: Duration = Duration::from_millis(10);

/// The pools that have lost their gates and may still have requests, the earliest first.
#[derive(Clone, Default)]
pub struct Handover(Arc<Mutex<Vec<Arc<PoolMember>>>>);

impl Handover {
    /// Takes in the pools that a reload has taken a gate from, and those that it has given one.
    pub fn note(&self, left: Vec<Arc<PoolMember>>, came: Vec<Arc<PoolMember>>) {
        {
            let mut draining = self.0.lock();
            draining.extend(left);
            draining.retain(|old| workers_of(old) > 0 && !came.iter().any(|it| is_same(it, old)));
        }
        for new in came.into_iter().filter(|new| self.taken_from(new) > 0) {
            let (this, limiter) = (self.clone(), new.pool.limiter(OWNER));
            let follow = move || {
                let (taken, keys) = (this.taken_from(&new), this.keys_before(&new));
                let line = new.resources.lasting.gate.line.get();
                line.into_iter().chain([&new.pool]).for_each(|it| it.set_running_elsewhere(&keys));
                limiter.cap(Some(new.pool.config().workers.saturating_sub(taken)));
                taken > 0
            };
            follow();
            tokio::spawn(async move {
                while follow() {
                    tokio::time::sleep(LOOK).await;
                }
            });
        }
    }

    /// The pools before this one that may still have requests at its upstream.
    fn before(&self, new: &PoolMember) -> Vec<Arc<PoolMember>> {
        let mut draining = self.0.lock();
        draining.retain(|old| workers_of(old) > 0);
        let earlier = draining.iter().take_while(|old| !is_same(old, new));
        earlier.filter(|old| upstream(old) == upstream(new)).cloned().collect()
    }

    /// The keys whose requests run in those pools.
    fn keys_before(&self, new: &PoolMember) -> Vec<KeyStats> {
        let keys_of = |old: &Arc<PoolMember>| {
            let line = old.resources.lasting.gate.line.get();
            let pool = line.filter(|_| !old.settings.is_only_gate()).unwrap_or(&old.pool);
            pool.keys(workers_of(old)).busiest
        };
        self.before(new).iter().flat_map(keys_of).collect()
    }

    /// The workers that those pools may yet use.
    fn taken_from(&self, new: &PoolMember) -> usize {
        let taken = |old: &Arc<PoolMember>| {
            // Two pools cannot share these limits, so they do not start requests at the same time.
            let goes_first = !old.resources.lasting.gate.waiting.is_empty()
                && (has_rate_or_key_limits(old) || has_rate_or_key_limits(new));
            if goes_first { usize::MAX } else { workers_of(old) }
        };
        self.before(new).iter().map(taken).fold(0, usize::saturating_add)
    }
}

fn is_same(one: &PoolMember, other: &PoolMember) -> bool {
    Arc::ptr_eq(&one.resources.lasting, &other.resources.lasting)
}

fn upstream(member: &PoolMember) -> Option<&str> {
    member.settings.gate.as_ref().map(|gate| &*gate.upstream.url)
}

fn has_rate_or_key_limits(member: &PoolMember) -> bool {
    let config = member.pool.config();
    config.rate.or(config.rate_per_key).is_some()
        || config.per_key.is_some()
        || config.keys.values().any(|key| key.per_key.is_some() || key.rate_per_key.is_some())
}

/// The most of a pool's unfinished requests that can run at once.
fn workers_of(member: &PoolMember) -> usize {
    let gate = &member.resources.lasting.gate;
    // One that waits for room is not accepted yet. One that is queued counts twice, which is safe.
    let (waiting, requests, stats) =
        (gate.waiting.len(), *gate.requests.lock(), member.pool.stats());
    let unfinished = waiting + requests.accepted.saturating_sub(requests.ended()) as usize;
    unfinished.min(stats.workers.max(stats.running))
}
