//! A pool's keys as the API shows them.

use crate::KeyStats;
use crate::daemon::engine::PoolView;
use crate::daemon::wire::{Hold, Key};

/// How many of the busiest keys are listed, and of the held ones.
pub const LISTED: usize = 10;

pub fn describe(view: &PoolView, keys: Vec<KeyStats>) -> Vec<Key> {
    let describe = |stats: KeyStats| {
        let KeyStats { name, running, queued, scheduled, blocked, queue, held_for, waits_for } =
            stats;
        let key = name.unwrap_or_default();
        let hold = held_for.map(|left| Hold {
            reason: view.key_hold_reason(&key),
            remaining_seconds: Some(left.as_secs_f64()),
        });
        let waits_for = waits_for.map(String::from);
        Key { key, running, queued, scheduled, blocked, queue, waits_for, hold }
    };
    keys.into_iter().map(describe).collect()
}
