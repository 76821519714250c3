//! Under `drop-oldest` nothing refuses a flood, and each of its tasks is written twice. So a key
//! that is evicting waits for a turn, which keeps short the commits that all keys wait for.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::{Pool, WhenFull};

/// The most tasks of evicting keys that are on their way to the disk at once.
const MOST: usize = 32;

pub struct EvictingWrites(Arc<Semaphore>);

impl Default for EvictingWrites {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(MOST)))
    }
}

impl EvictingWrites {
    /// Waits for a turn, if a new task of this key would evict another.
    pub async fn turn(&self, pool: &Pool, key: Option<&str>) -> Option<OwnedSemaphorePermit> {
        let (key, config) = (key?, pool.config());
        if config.when_full != WhenFull::DropOldest || !config.is_fair_to_keys() {
            return None;
        }
        let own = pool.key_stats(key);
        let evicts = own.queue.is_some_and(|cap| own.queued >= cap)
            || own.queued > 1 && pool.stats().queued >= config.queue;
        evicts.then(|| self.0.clone())?.acquire_owned().await.ok()
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;
    use crate::Config;

    #[tokio::test]
    async fn a_key_that_evicts_has_only_32_writes_under_way_and_keeps_no_other_waiting() {
        let config = Config::new(0).when_full(WhenFull::DropOldest);
        for config in [config.clone().queue(100).queue_per_key(2), config.queue(3).fair_keys(true)]
        {
            let (pool, writes) =
                (Pool::builder(config).build().unwrap(), EvictingWrites::default());
            let reserve = |key| pool.task().named_key(key).try_reserve().unwrap();
            let _queued = ["flood", "flood", "quiet"].map(reserve);
            let turn = |key| writes.turn(&pool, key).now_or_never();
            let mut turns = Vec::from_iter((0..100).map_while(|_| turn(Some("flood")).flatten()));
            assert!(turns.len() == 32 && turn(Some("flood")).is_none());
            assert!([Some("quiet"), None].into_iter().all(|key| matches!(turn(key), Some(None))));
            turns.pop();
            assert!(turn(Some("flood")).is_some());
        }
    }
}
