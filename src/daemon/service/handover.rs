//! Keeps an upstream's limit true while its gate passes to another pool, as in a rename.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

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
                let taken = this.taken_from(&new);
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

    /// The workers that pools before this one may yet use at its upstream.
    fn taken_from(&self, new: &PoolMember) -> usize {
        let mut draining = self.0.lock();
        draining.retain(|old| workers_of(old) > 0);
        let earlier = draining.iter().take_while(|old| !is_same(old, new));
        earlier.filter(|old| upstream(old) == upstream(new)).map(|old| workers_of(old)).sum()
    }
}

fn is_same(one: &PoolMember, other: &PoolMember) -> bool {
    Arc::ptr_eq(&one.resources.lasting, &other.resources.lasting)
}

fn upstream(member: &PoolMember) -> Option<&str> {
    member.settings.gate.as_ref().map(|gate| &*gate.upstream.url)
}

/// The most of a pool's unfinished requests that can run at once.
fn workers_of(member: &PoolMember) -> usize {
    let (requests, stats) = (*member.resources.lasting.gate.requests.lock(), member.pool.stats());
    let unfinished = requests.accepted.saturating_sub(requests.ended()) as usize;
    unfinished.min(stats.workers.max(stats.running))
}
