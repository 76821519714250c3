//! Tells that an idempotency key is new without a read of the journal, where that is certain.
//!
//! The keys that the CLI and the packages make begin with the second in which they were made. Once
//! a read has found no key of some second, every later one of that second is noted here as it is
//! stored. Any other key is looked up.

use std::collections::{HashMap, VecDeque};

use parking_lot::Mutex;

use super::store::{Result, Seq, Store};
use crate::daemon::task::Idempotency;

/// The seconds that are followed, and the most runs in one.
const SECONDS: usize = 4;
const RUNS: usize = 16_384;

/// For each run of lines, or lone key, the highest line that has been stored.
type Runs = HashMap<u64, u32>;

/// The second that was used last comes first.
#[derive(Default)]
pub struct RecentKeys(Mutex<VecDeque<(u32, Runs)>>);

impl RecentKeys {
    /// The caller holds the key's guard, so no task with that key is on its way to the disk.
    pub fn is_surely_new(&self, key: &Idempotency) -> bool {
        let ((second, run, line), mut all) = (key.parts(), self.0.lock());
        let Some(place) = all.iter().position(|(own, _)| *own == second) else { return false };
        all.swap(0, place);
        all[0].1.get(&run).is_none_or(|highest| line > *highest)
    }

    /// Begins to follow the key's second, if the journal has no key of that yet.
    pub fn follow(&self, store: &Store, key: &Idempotency) -> Result<()> {
        let (second, ..) = key.parts();
        if key.has_time && !store.has_key_of(second)? {
            let mut all = self.0.lock();
            all.retain(|(own, _)| *own != second);
            all.truncate(SECONDS - 1);
            all.push_front((second, Runs::new()));
        }
        Ok(())
    }

    /// Stores a key. Every key must go this way.
    pub fn add(&self, store: &mut Store, key: &Idempotency, seq: Seq) -> Result<()> {
        let ((second, run, line), mut all) = (key.parts(), self.0.lock());
        if let Some((_, runs)) = all.iter_mut().find(|(own, _)| *own == second) {
            runs.entry(run).and_modify(|highest| *highest = line.max(*highest)).or_insert(line);
        }
        all.retain(|(_, runs)| runs.len() <= RUNS);
        drop(all);
        store.add_key(key, seq)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn a_key_that_is_stored_never_passes_for_new_and_most_others_do() {
        let db = rusqlite::Connection::open_in_memory().unwrap();
        let (mut store, mut recent) = (Store::create(db, "").unwrap(), RecentKeys::default());
        let (mut random, mut stored, mut spared) = (fastrand::Rng::with_seed(1), HashSet::new(), 0);
        for step in 0..6000 {
            // Some clients' clocks are off, and now and then the daemon restarts.
            let second = step / 100 + if random.u8(..40) == 0 { random.u32(..9) } else { 4 };
            recent = if random.u32(..500) == 0 { RecentKeys::default() } else { recent };
            let line = if random.bool() { format!(":{}", random.u8(1..4)) } else { String::new() };
            let text = format!("hotpool~{second:08x}~{:032x}{line}", random.u8(..60));
            let key = Idempotency::new("p", None, &text, b"");
            if recent.is_surely_new(&key) {
                assert!(!stored.contains(&text), "{text}");
                spared += 1;
            } else {
                recent.follow(&store, &key).unwrap();
            }
            if stored.insert(text) {
                recent.add(&mut store, &key, step.into()).unwrap();
            }
        }
        assert!(spared > stored.len() / 4, "{spared} of {}", stored.len());
    }
}
