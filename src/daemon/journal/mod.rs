//! The journal: accepted tasks and their outcomes, in SQLite.
//!
//! One thread owns the only connection. It commits [`Write`]s in groups and runs reads between
//! groups, so a read sees only what is synced, and sees memory as [`Write::synced`] left it.

mod callbacks;
mod finished;
mod keys;
mod live;
mod open;
mod slots;
mod writer;

use std::time::{Duration, SystemTime, UNIX_EPOCH};

pub use callbacks::Delivery;
pub use finished::{End, Retention};
pub use keys::{Idempotency, Known, MOST_KEYS, SHORTEST_MEMORY};
pub use live::{Row, Unfinished, Wait};
pub use open::{Ids, Opened, Store};
pub use rusqlite::Result;
pub use slots::{Slot, Slots};
pub use writer::{Journal, Write};

/// A task's number in this journal, which rises in the order of acceptance.
pub type Seq = i64;

/// The wall clock, in milliseconds since the Unix epoch.
pub fn now() -> i64 {
    millis(SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default())
}

fn millis(duration: Duration) -> i64 {
    // Halved, so that adding a date cannot overflow.
    duration.as_millis().min(i64::MAX as u128 / 2) as i64
}
