//! Holding a key, and looking at keys.

use std::hash::{BuildHasher, Hash};
use std::time::Duration;

use super::handle::Pool;
use crate::sched::{KeyReport, KeyStats};

impl Pool {
    /// Starts none of this key's tasks for this long, as a `Retry-After` for one tenant asks. It
    /// replaces the key's earlier hold, so zero lifts that. The hold outlives swaps and the key's
    /// tasks, and the pool still accepts more of them. While any key is held, keys take turns.
    pub fn hold_key(&self, key: impl Hash, duration: Duration) {
        self.hold_hashed(self.dispatcher().keys.hash_one(key), None, duration);
    }

    /// Like [`hold_key`](Self::hold_key), and the pool keeps the text for [`keys`](Self::keys).
    pub fn hold_named_key(&self, key: &str, duration: Duration) {
        self.hold_hashed(self.dispatcher().keys.hash_one(key), Some(key), duration);
    }

    /// Holds a key, lets one of its tasks start after `pause`, and holds it for `patience` more.
    #[cfg(feature = "daemon")]
    pub(crate) fn probe_key(&self, key: &str, pause: Duration, patience: Duration) {
        let hash = self.dispatcher().keys.hash_one(key);
        self.dispatcher()
            .turn(|state, _| state.sched.hold_key(hash, Some(key), pause + patience, Some(pause)));
    }

    /// Counts the running tasks of these keys of another pool against `per_key`, until the next call.
    #[cfg(feature = "daemon")]
    pub(crate) fn set_running_elsewhere(&self, keys: &[KeyStats]) {
        let hasher = &self.dispatcher().keys;
        let by_key =
            keys.iter().filter_map(|it| Some((hasher.hash_one(it.name.as_ref()?), it.running)));
        self.dispatcher().turn(|state, _| state.sched.set_running_elsewhere(by_key));
    }

    fn hold_hashed(&self, hash: u64, name: Option<&str>, duration: Duration) {
        self.dispatcher().turn(|state, _| state.sched.hold_key(hash, name, duration, None));
    }

    /// The busiest and the held keys, at most so many of each. It costs the same however many keys
    /// there are.
    pub fn keys(&self, most: usize) -> KeyReport {
        self.dispatcher().turn(|state, _| state.sched.keys(most))
    }

    /// One key's figures, which are all 0 if it has no task.
    pub fn key_stats(&self, key: impl Hash) -> KeyStats {
        let hash = self.dispatcher().keys.hash_one(key);
        self.dispatcher().turn(|state, _| state.sched.key(hash))
    }
}
